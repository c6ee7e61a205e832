#!/bin/sh
# Builds handler.wasm. Run it from the project's root.
set -eu

if ! cmp -s requirements.txt .venv/installed.txt; then
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
  cp requirements.txt .venv/installed.txt
fi

# The compiler writes caches beside the source, so it gets a copy.
copy=$(mktemp -d)
partial=handler.wasm.$$
trap 'rm -rf "$copy" "$partial"' EXIT
trap 'exit 1' HUP INT TERM
cp -RL src/. "$copy"

if ! report=$(VIRTUAL_ENV=$PWD/.venv .venv/bin/componentize-py --quiet --wit-path wit --world dual-plugin \
  componentize --python-path "$copy" --output "$partial" caddis._component 2>&1); then
  # The compiler knows src/ as /0/.
  printf '%s\n' "$report" | sed -e 's|"/0/|"src/|' -e '/^Stack backtrace:/,$d' >&2
  exit 1
fi
# Renamed when whole, so that a running host never loads half a file.
mv "$partial" handler.wasm
