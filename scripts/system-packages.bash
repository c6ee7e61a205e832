# Finds the programs that are missing. Installs them with apt where it may, and elsewhere names them.
missing=()
packages=()

# need WHAT DEBIAN_PACKAGES COMMAND_ON_MACOS CHECK...
need() {
  local what=$1 debian=$2 macos=$3 names
  shift 3
  if "$@" >/dev/null 2>&1; then
    return
  fi
  read -ra names <<<"$debian"
  packages+=("${names[@]}")
  missing+=("$what (Debian: apt-get install $debian; macOS: $macos)")
}

as_root() {
  if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

install_missing() {
  [ ${#missing[@]} -gt 0 ] || return 0
  if command -v apt-get >/dev/null && { [ "$(id -u)" -eq 0 ] || command -v sudo >/dev/null; }; then
    echo "Installing ${packages[*]}" >&2
    # One broken source among the machine's own is no reason to stop.
    as_root apt-get -qq update || true
    if as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get -qq install --no-install-recommends "${packages[@]}" >/dev/null; then
      return
    fi
  fi
  echo "Install these, then run make again:" >&2
  printf '  %s\n' "${missing[@]}" >&2
  return 1
}
