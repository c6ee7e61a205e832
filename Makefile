# What a machine with Rust lacks is installed on Debian, and named elsewhere.

TARGET := $(or $(CARGO_TARGET_DIR),target)
PLUGINS := -p price -p webhook -p checkout -p window -p deliver -p payments
GUESTS := --workspace --exclude caddis

# The host that `demo`, `webhooks` and `payments` run. `cargo install` reuses the release build, and the tests the dev one.
PROFILE := release
CADDIS := $(TARGET)/$(PROFILE:dev=debug)/caddis

# Most end-to-end tests wait, so more run at once than there are cores.
TEST_THREADS := 8
SIM_SEEDS ?= 100000

# Where scripts/setup-tests puts a Node if the machine's is too old.
export PATH := $(abspath $(TARGET))/node/node_modules/.bin:$(PATH)

.PHONY: build setup setup-tests guests demo lint test test-units test-e2e test-authoring chaos bench webhooks payments package

build: guests
	cargo build --locked --profile $(PROFILE)

setup:
	@scripts/setup

setup-tests: setup
	@scripts/setup-tests

guests: setup
	cargo build --locked --release --target wasm32-wasip2 $(PLUGINS) -p unruly -p probe -p asks -p totals -p lookups -p balances -p inserts

demo: build
	@scripts/demo $(CADDIS)

lint: setup-tests
	cargo fmt --all --check
	scripts/cargo-deny --locked --workspace check --deny warnings licenses bans sources
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked $(GUESTS) --all-targets -- -D warnings
	cargo clippy --locked $(GUESTS) --exclude caddis-sdk-macros --target wasm32-wasip2 -- -D warnings
	rustfmt --check --edition 2024 templates/rust/src/lib.rs
	shellcheck --external-sources --shell bash .ci/run $$(find scripts -maxdepth 1 -type f)
	shellcheck templates/*/build.sh
	scripts/lint-languages

test: lint test-units test-e2e test-authoring

test-units: setup
	cargo test --locked --lib
	cargo test --locked $(GUESTS)

test-e2e: setup-tests guests
	cargo test --locked --test e2e -- --test-threads $(TEST_THREADS) --skip authoring::

# These compile a great deal, so they run apart from the tests that watch leases.
test-authoring: setup-tests guests
	cargo test --locked --test e2e -- --test-threads 3 authoring::

# The simulation and the fault suite at full size. CHAOS_SEED replays a run of the suite.
# CHAOS_MESSAGES and CHAOS_FAULTS are totals. CHAOS_ONLY=dedupe keeps the set-ups with that in their names.
chaos: guests
	SIM_SEEDS=$(SIM_SEEDS) SIM_MESSAGES=1000000 cargo test --locked --release --lib flow::simulation -- --nocapture
	CHAOS_MESSAGES=$(or $(CHAOS_MESSAGES),14100000) CHAOS_FAULTS=$(or $(CHAOS_FAULTS),1460) \
		cargo test --locked --release --test e2e faults::survives -- --nocapture

# SECTIONS="transform latency" runs only those. BENCH_ROUNDS=1 BENCH_SCALE=0.2 gives a quick look.
bench: guests
	@scripts/rivals >/dev/null
	cargo bench --locked --bench bench -- $(SECTIONS)

# Real GitHub events, signed and posted over HTTP, through the webhook handler. Needs npm.
webhooks: build
	@scripts/webhooks $(CADDIS)

# From a signed webhook through a handler into a PostgreSQL table. Needs curl and openssl.
payments: build
	@scripts/payments $(CADDIS)

# Installs Caddis from git and from an archive, and runs a message through each. Then it packages the SDKs.
package: setup
	@scripts/package
	@scripts/package-sdks
