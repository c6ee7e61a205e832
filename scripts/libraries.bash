# install_libraries LISTS FOLDER
# Installs the requirements.txt, if there is one, and the package.json of one folder in another, unless they are there.
install_libraries() {
  local lists=$1 folder=$2
  if [ -f "$lists/requirements.txt" ] && ! cmp -s "$lists/requirements.txt" "$folder/requirements.installed"; then
    python3 -m venv "$folder/venv"
    "$folder/venv/bin/pip" install --quiet --disable-pip-version-check -r "$lists/requirements.txt" >&2
    cp "$lists/requirements.txt" "$folder/requirements.installed"
  fi
  if ! cmp -s "$lists/package.json" "$folder/package.installed"; then
    cp "$lists/package.json" "$folder/package.json"
    (cd "$folder" && npm install --no-package-lock --no-audit --no-fund --loglevel=error >/dev/null)
    cp "$lists/package.json" "$folder/package.installed"
  fi
}

# rival_go FOLDER ARGUMENT...
# Runs Go on the libraries of Debian that scripts/rivals put in that folder.
rival_go() {
  local folder=$1 usr=$1/debian/usr
  shift
  GOPATH=$usr/share/gocode GOCACHE=$folder/go-cache GO111MODULE=off \
    GOENV=off GOFLAGS=-trimpath CGO_ENABLED=0 "$(scripts/go)/go" "$@"
}
