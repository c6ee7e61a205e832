#!/bin/sh
# Builds handler.wasm. Run it from the project's root.
set -eu

if ! cmp -s package.json node_modules/.installed.json; then
  npm install --include=dev --omit-lockfile-registry-resolved --no-audit --no-fund \
    --loglevel=error >/dev/null
  cp package.json node_modules/.installed.json
fi

if [ -f src/handler.ts ]; then
  node_modules/.bin/tsc --noEmit >&2
fi

partial=handler.wasm.$$
trap 'rm -f "$partial"' EXIT
trap 'exit 1' HUP INT TERM

if ! report=$(node_modules/.bin/jco componentize src/caddis/component.js --wit wit --world-name dual-plugin \
  --bundle --bundle-config bundle.config.js --disable fetch-event --out "$partial" 2>&1); then
  # The compiler's own stack says nothing about the handler, and its paths start at src/caddis/.
  printf '%s\n' "$report" | sed -e '/^ *at .*node_modules/d' -e '/^ *at .*bundling.js/d' \
    -e '/SOURCEMAP_BROKEN/d' -e 's|\[ \.\./|[ src/|' >&2
  exit 1
fi
# Renamed when whole, so that a running host never loads half a file.
mv "$partial" handler.wasm
