# `make demo` needs only Rust. `make test` also needs Python, Node and Chromium with chromedriver.

TARGET := $(or $(CARGO_TARGET_DIR),target)
PLUGINS := -p price -p webhook -p checkout
GUESTS := --workspace --exclude caddis

.PHONY: build setup guests demo lint test chaos bench webhooks package

build: guests
	cargo build --locked --release

setup:
	@scripts/setup

guests: setup
	cargo build --locked --release --target wasm32-wasip2 $(PLUGINS) -p unruly -p totals

demo: guests
	cargo build --locked
	@scripts/demo $(TARGET)/debug/caddis

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked $(GUESTS) --all-targets -- -D warnings
	cargo clippy --locked $(GUESTS) --exclude caddis-sdk-macros --target wasm32-wasip2 -- -D warnings
	rustfmt --check --edition 2024 templates/rust/src/lib.rs
	scripts/lint-languages

# Most end-to-end tests wait, so more run at once than there are cores. Those that compile run apart.
test: lint guests
	cargo test --locked $(GUESTS)
	cargo test --locked -- --test-threads 4 --skip authoring::
	cargo test --locked --test e2e -- --test-threads 2 authoring::

# The fault suite at full size. CHAOS_SEED replays a run.
chaos: guests
	CHAOS_MESSAGES=$(or $(CHAOS_MESSAGES),250000) CHAOS_FAULTS=$(or $(CHAOS_FAULTS),50) \
		cargo test --locked --release --test e2e faults::survives -- --nocapture --test-threads 2

# SECTIONS="transform latency" runs only those.
bench: guests
	cargo bench --locked --bench bench -- $(SECTIONS)

# Real GitHub events through the webhook handler. Needs npm.
webhooks: guests
	cargo build --locked
	@scripts/webhooks $(TARGET)/debug/caddis

# Proves that `cargo install` works from git and from an archive.
package: setup
	@scripts/package
