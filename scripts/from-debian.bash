# unpack_from_debian SUITE PACKAGE PROGRAM TARGET
# Takes a program from one Debian release, without root and apart from the system's packages.
unpack_from_debian() (
  suite=$1 package=$2 program=$3 target=$4
  keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  command -v apt-get >/dev/null && [ -f "$keyring" ] || exit 1
  mirror=$({
    # shellcheck disable=SC2016 # apt fills in the field
    apt-get indextargets --no-release-info --format '$(REPO_URI)'
  } | grep '/debian/$' | sed -n 1p)
  [ -n "$mirror" ] || exit 1
  echo "Fetching $program from Debian $suite" >&2
  mkdir -p "$(dirname "$target")"
  scratch=$(mktemp -d "$target.XXXXXX") || exit 1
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
  apt-get -qq -c apt.conf update >&2 &&
    apt-get -qq -c apt.conf download "$package" >&2 &&
    dpkg-deb --extract "$package"_*.deb files &&
    mv files/usr/*bin/"$program" "$target"
)
