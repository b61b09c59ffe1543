# shellcheck shell=sh disable=SC2154
# Functions that fill and tidy the store; read.sh and write.sh come first. Nothing gets a digest's
# name but the very bytes that were hashed.

# OpenSSL uses the processor's instructions for SHA-256, and many builds of coreutils do not.
hash_input() {
  if printf '' | openssl dgst -sha256 -r >/dev/null 2>&1; then openssl dgst -sha256 -r; else sha256sum; fi
}

# find_earlier DIGEST: sets $earlier to what a broken transfer has left of it, or else to a file with nothing in it.
find_earlier() {
  for earlier in "$STATE/store/.upload.$1".*; do
    if [ -f "$earlier" ]; then return 0; fi
  done
  earlier=/dev/null
}

# arrived DIGEST: how many bytes that is.
arrived() { find_earlier "$1" && { stat -c %s "$earlier" || echo 0; }; }

# stage DIGEST SIZE OFFSET: the input goes on from OFFSET, after what has arrived. What is only short
# is kept. A broken transfer's writer may still be alive, so each one has a file of its own.
stage() {
  (umask 077 && mkdir -p "$STATE/digests" "$STATE/stamps" "$STATE/store") || return
  [ "$3" = 0 ] || [ "$(arrived "$1")" -ge "$3" ] || fail "the first part of the upload has gone" || return
  find_earlier "$1"
  {
    # A run has one transfer to a host at a time, so any other was abandoned.
    rm -f "$STATE"/store/.upload.*
    new=$(mktemp "$STATE/store/.upload.$1.XXXXXX") || return
    if [ "$3" = 0 ]; then seen=$(record_and_hash); else seen=$({ head -c "$3" <&7 && cat; } | record_and_hash); fi
  } 7<"$earlier"
  case $seen in
    "$1 "*) chmod 755 "$new" && mv -f "$new" "$STATE/store/$1" && remember "$STATE/store/$1" "$1" && return ;;
    *unwritten*) ;;
    *) [ "$(stat -c %s "$new")" -ge "$2" ] || fail "the transfer broke off" || return ;;
  esac
  rm -f "$new"
  fail "what arrived does not have the digest $1"
}

# Some releases of uutils' tee take a short first read for the end, so it gets full blocks.
record_and_hash() { { dd bs=64K iflag=fullblock status=none | { tee "$new" || echo unwritten >&6; } | hash_input; } 6>&1; }

# pull DIGEST SIZE OWN-ADDRESS PEER: from another host's share. A peer that is slower than most uplinks is given up.
pull() {
  command -v curl >/dev/null || exit 127
  offset=$(arrived "$1")
  direct_curl --show-error --fail --interface "$3" --connect-timeout 3 \
    --speed-limit 250000 --speed-time 15 --max-filesize "$2" "http://$4/$1/$offset" </dev/null |
    stage "$1" "$2" "$offset"
}

# discard DIGEST...: a live program that is a link to one stays.
discard() {
  for digest; do rm -f "$STATE/store/$digest" || return; done
  for note in "$STATE"/digests/*; do
    if [ -f "$note" ] && read -r digest _ <"$note"; then case " $* " in *" $digest "*) rm -f "$note" ;; esac fi
  done
}

# verify_version DIGEST NAME VERSION
verify_version() {
  verified "$1" || return
  said=$(check_version "$stored" "$3") || fail "this $2 says that it is $said; point the artifact's source at $3, as \`kpush upgrade --from\` does, or correct the version"
}
