# extract_from_debian SUITE FOLDER PACKAGE...
# Makes a folder of the files of packages from one Debian release, without root and apart from the
# system's packages. FOLDER is an absolute path, and does not exist yet.
extract_from_debian() (
  suite=$1 folder=$2
  shift 2
  keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  command -v apt-get >/dev/null && [ -f "$keyring" ] || exit 1
  mirror=$({
    # shellcheck disable=SC2016 # apt fills in the field
    apt-get indextargets --no-release-info --format '$(REPO_URI)'
  } | grep '/debian/$' | sed -n 1p)
  [ -n "$mirror" ] || exit 1
  echo "Fetching $* from Debian $suite" >&2
  mkdir -p "$(dirname "$folder")"
  scratch=$(mktemp -d "$folder.XXXXXX") || exit 1
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" && mkdir -p state/partial || exit 1
  echo "deb [signed-by=$keyring] $mirror $suite main" >only.list
  cat >apt.conf <<CONF
APT::Sandbox::User "$(id -un)";
Dir::Cache "$scratch";
Dir::State::lists "$scratch/state";
Dir::Etc::sourcelist "$scratch/only.list";
Dir::Etc::sourceparts "/dev/null";
CONF
  apt-get -qq -c apt.conf update >&2 && apt-get -qq -c apt.conf download "$@" >&2 || exit 1
  for archive in *.deb; do
    dpkg-deb --extract "$archive" files || exit 1
  done
  mv files "$folder"
)

# unpack_from_debian SUITE PACKAGE PROGRAM TARGET
# Takes one program of a package.
unpack_from_debian() (
  mkdir -p "$(dirname "$4")"
  scratch=$(mktemp -d "$4.XXXXXX") || exit 1
  trap 'rm -rf "$scratch"' EXIT
  extract_from_debian "$1" "$scratch/files" "$2" && mv "$scratch"/files/usr/*bin/"$3" "$4"
)
