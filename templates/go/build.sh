#!/bin/sh
# Builds handler.wasm. Run it from the project's root.
set -eu

module=handler.wasm.module.$$
lines=$(mktemp -d)
trap 'rm -rf "$module" "$lines"' EXIT
trap 'exit 1' HUP INT TERM

# `caddis wrap` must see where hash/maphash draws a seed, so that package is not inlined.
compile() {
  GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared -trimpath -buildvcs=false \
    -gcflags=hash/maphash=-l "$@" -o "$module" .
}

# A Go error does not say where it was made, so the compiler gets copies of the sources that note it.
go run caddis/internal/lines/*.go "$lines"
# A mistake is reported from the sources as they were written.
compile -overlay "$lines/overlay.json" 2>/dev/null || compile
"${CADDIS:-caddis}" wrap caddis/component.wat "$module" --out handler.wasm
