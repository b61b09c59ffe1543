# shellcheck shell=bash
# What the benchmarks' peers need, and kpush does not.

# A virtual environment with the tools that kpush is measured against. Its scripts name the folder
# that it was made in, so they are run as `bin/python bin/TOOL`.
peers() { cached peers "$(<"$HERE/../bench/requirements.txt")" build_peers; }

build_peers() {
  /usr/bin/python3 -m venv "$1"
  "$1/bin/pip" install --quiet --requirement "$HERE/../bench/requirements.txt"
}

# An archive of Debian's Python, to unpack on hosts.
python() {
  local folder
  folder=$(cached python "$(declare -f debian)" build_python)
  echo "$folder/python.tar"
}

build_python() {
  debian "$DEBIAN_KEYRING" --variant=extract --include=python3 bookworm "$2/root"
  # As installing it would have done.
  chroot "$2/root" /usr/bin/python3 -m compileall -q /usr/lib/python3.11
  tar -C "$2/root" -cf "$1/python.tar" --exclude=usr/share lib usr
}
