# shellcheck shell=bash
# kpush as it was at a commit of this repository. $KPUSH is today's debug build, whose compiled
# dependencies are borrowed, and $CARGO is the Cargo that built it.

# released COMMIT: prints the program's path.
released() {
  local entry
  [[ $1 =~ ^[0-9a-f]{40}$ ]] || die "$1 is not a commit's full name"
  entry=$(cached "kpush-${1:0:7}" "$(declare -f compile_released)" build_released "$1")
  echo "$entry/kpush"
}

build_released() {
  local out=$1 commit=$3 repository built owner work status=0
  repository=$(realpath "$HERE/../..")
  local git=(git -c "safe.directory=$repository" -C "$repository")
  "${git[@]}" cat-file -e "$commit^{commit}" ||
    die "$repository lacks the commit $commit: in a shallow clone, run \`git fetch --unshallow\`"
  built=$(dirname "${KPUSH:?set it to target/debug/kpush}")

  # Whoever built today's kpush builds this one too, so that root leaves no files in their Cargo home.
  owner=$(stat -c %u "$built")
  work=$built/../released.partial
  rm -rf "$work"
  install -d -o "$owner" "$work"
  "${git[@]}" archive "$commit" |
    setpriv --reuid "$owner" --regid "$(stat -c %g "$built")" --clear-groups \
      env HOME="$(getent passwd "$owner" | cut -d: -f6)" \
      bash -euo pipefail -c "$(declare -f compile_released)"'; compile_released "$@"' - "$work" "$built" &&
    install "$work/target/debug/kpush" "$out/kpush" || status=$?
  rm -rf "$work"
  return "$status"
}

# compile_released WORK BUILT: builds the sources on standard input, in a copy of BUILT's dependencies.
# In BUILT itself, Cargo would take the two kpushes for one and replace today's.
compile_released() {
  local cargo=${CARGO:-$(command -v cargo)}
  cd "$1" || return
  tar -x
  mkdir -p target/debug
  tar -c -C "$2" --format=posix --exclude='kpush-*' --exclude='libkpush-*' --exclude='lab-*' --exclude='cli-*' \
    .fingerprint build deps | tar -x -C target/debug
  # There are no examples. Asking for them gives the dependencies the features that `cargo test` built them with.
  PATH=${cargo%/*}:$PATH CARGO_INCREMENTAL=0 "$cargo" build --locked --target-dir target --bin kpush --examples
}
