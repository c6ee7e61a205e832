#!/bin/sh
# Builds handler.wasm. Run it from the project's root.
set -eu

module=handler.wasm.module.$$
trap 'rm -f "$module"' EXIT
trap 'exit 1' HUP INT TERM

GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared -trimpath -buildvcs=false -o "$module" .
"${CADDIS:-caddis}" wrap caddis/component.wat "$module" --out handler.wasm
