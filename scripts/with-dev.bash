# Sourced by scripts that take the caddis binary as their argument. Runs `caddis dev` until the
# script ends, in the folder that a second argument names or else in the root, and puts `caddis` on PATH.
set -euo pipefail
PATH=$(cd "$(dirname "$1")" && pwd):$PATH
cd "${2:-$(dirname "${BASH_SOURCE[0]}")/..}"
unset NATS_URL
scratch=$(mktemp -d)
touch "$scratch/events" "$scratch/log"
caddis dev >"$scratch/events" 2>"$scratch/log" &
dev=$!
trap 'kill "$dev" 2>/dev/null; wait "$dev" || true; rm -rf "$scratch"' EXIT

# Waits until a file of the scratch folder has this many lines that match.
await() {
  local file=$scratch/$1 count=$2 pattern=$3
  for _ in $(seq 1200); do
    if [ "$(grep -cE "$pattern" "$file")" -ge "$count" ]; then
      return
    fi
    kill -0 "$dev" 2>/dev/null || break
    sleep 0.1
  done
  cat "$scratch/log" >&2
  echo "Gave up waiting for: $pattern" >&2
  return 1
}

# `caddis dev` takes another port if the file's is in use.
webhooks_url() {
  sed -nE 's|.*serving webhooks on (http://[0-9.:]+).*|\1|p' "$scratch/log"
}

await log 1 'ready;'
