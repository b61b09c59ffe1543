# shellcheck shell=bash
# Things that are built once. An entry's name holds a hash of its recipe, and it appears
# whole or not at all.

# cached NAME RECIPE BUILDER [ARGUMENT...]: prints the entry's folder, after running
# `BUILDER OUT SCRATCH ARGUMENT...` if there is none. RECIPE is whatever else the result depends on.
cached() {
  local name=$1 recipe=$2 builder=$3 key entry
  shift 3
  key=$({ echo "$recipe" "$@" && declare -f "$builder"; } | sha256sum)
  entry=$CACHE/built/$name-${key:0:12}
  if [[ ! -d $entry ]]; then
    mkdir -p "$CACHE/built"
    (
      flock 9
      [[ ! -d $entry ]] || exit 0
      echo "lab: building $name"
      rm -rf --one-file-system "$CACHE/built/$name"-*.partial
      mkdir -p "$entry.partial"/{out,scratch}
      "$builder" "$entry.partial/out" "$entry.partial/scratch" "$@"
      mv "$entry.partial/out" "$entry"
      rm -rf --one-file-system "$entry.partial"
    ) 9>"$CACHE/built/.$name.lock" >&2
  fi
  echo "$entry"
}
