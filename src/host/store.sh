# shellcheck shell=sh disable=SC2154
# Functions that fill and tidy the artifact store; read.sh and write.sh come first. A file is named after a digest only
# once its bytes have been hashed and match.

# Prints the SHA-256 of standard input. OpenSSL is preferred because it uses the processor's SHA instructions, which
# many builds of coreutils do not.
hash_input() {
  if printf '' | openssl dgst -sha256 -r >/dev/null 2>&1; then openssl dgst -sha256 -r; else sha256sum; fi
}

# find_earlier DIGEST: sets $earlier to the partial file that a broken transfer of it left, or else to /dev/null.
find_earlier() {
  for earlier in "$STATE/store/.upload.$1".*; do
    if [ -f "$earlier" ]; then return 0; fi
  done
  earlier=/dev/null
}

# arrived DIGEST: prints how many bytes of the artifact an earlier transfer left.
arrived() { find_earlier "$1" && { stat -c %s "$earlier" || echo 0; }; }

make_store() { (umask 077 && mkdir -p "$STATE/digests" "$STATE/stamps" "$STATE/store"); }

# make_room SIZE: fails unless an artifact of that size fits. What broken transfers left is given up first.
make_room() {
  make_store && measure_disk "$STATE/store" || return
  [ "$disk_free" -ge "$1" ] || { rm -f "$STATE"/store/.upload.* && measure_disk "$STATE/store"; } || return
  [ "$disk_free" -ge "$1" ] ||
    fail "it needs $(megabytes "$1") free in $STATE, and has $(megabytes "$disk_free"); make room there"
}

# before_upload DIGEST SIZE: as `arrived`, but fails now if the upload would, as that shows only after its last byte.
before_upload() {
  command -v gzip >/dev/null || fail "the host has no gzip; install it" || return
  make_room "$2" && arrived "$1"
}

# stage DIGEST SIZE OFFSET: stores an artifact, from the first OFFSET bytes of an earlier transfer and then standard
# input. A file that ends early is kept for the next try. Each try writes a new file, because the writer of a broken
# transfer may still be alive.
stage() {
  make_store || return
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
    *unwritten*) rm -f "$new" && fail "it could not be written to $STATE/store" || return ;;
    *) [ "$(stat -c %s "$new")" -ge "$2" ] || fail "the transfer broke off" || return ;;
  esac
  rm -f "$new"
  fail "what arrived does not have the digest $1"
}

# Copies standard input to $new and prints its digest. dd gives tee full blocks, because some releases of uutils' tee
# take a short first read for the end.
record_and_hash() { { dd bs=64K iflag=fullblock status=none | { tee "$new" || echo unwritten >&6; } | hash_input; } 6>&1; }

# pull DIGEST SIZE OWN-ADDRESS PEER: stores an artifact from another host's share. It gives up on a peer that is slower
# than most uplinks. Status 127 says that the fault is this host's, and not the peer's.
pull() {
  command -v curl >/dev/null && make_room "$2" || exit 127
  offset=$(arrived "$1")
  direct_curl --show-error --fail --interface "$3" --connect-timeout 3 \
    --speed-limit 250000 --speed-time 15 --max-filesize "$2" "http://$4/$1/$offset" </dev/null |
    stage "$1" "$2" "$offset"
}

# discard DIGEST...: removes artifacts from the store. An installed program that is a hard link to one stays.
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
