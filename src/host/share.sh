# shellcheck shell=sh disable=SC2154
# A share: a socket on which, for the length of a run, the run's other hosts may read the store's
# public artifacts. read.sh comes first. All of it is under /run, and it ends with the run's lease.

SHARE=/run/kpush/share
SHARE_UNITS=/run/systemd/system/kpush-share

# open_share LEASE ADDRESS PEERS DIGESTS: opens the socket. Standard input is the script that its units run, which is
# read.sh and this file. No reload is needed, since systemd reads new units without one.
open_share() {
  close_share
  mkdir -p "$SHARE" && cat >"$SHARE/script" && printf '%s\n' "$1" "$3" "$4" >"$SHARE/terms" || return
  umask 022
  cat >"$SHARE_UNITS-watch.service" <<UNIT
[Unit]
Description=End of kpush's share
CollectMode=inactive-or-failed

[Service]
ExecStart=/bin/sh $SHARE/script watch_lease
ExecStopPost=/bin/sh $SHARE/script remove_share
UNIT
  cat >"$SHARE_UNITS.socket" <<UNIT
[Unit]
Description=Artifacts for the other hosts of a kpush run
DefaultDependencies=no
BindsTo=kpush-share-watch.service
After=kpush-share-watch.service
CollectMode=inactive-or-failed

[Socket]
ListenStream=$2
Accept=yes
MaxConnectionsPerSource=4
UNIT
  cat >"$SHARE_UNITS@.service" <<UNIT
[Unit]
Description=An artifact for another host
BindsTo=kpush-share.socket
CollectMode=inactive-or-failed

[Service]
ExecStart=/bin/sh $SHARE/script serve_artifact
StandardInput=socket
StandardError=journal
Slice=system.slice
CapabilityBoundingSet=
NoNewPrivileges=yes
UNIT
  systemctl -q start kpush-share.socket || { close_share && false; }
}

close_share() {
  [ -e "$SHARE" ] || return 0
  systemctl -q stop kpush-share.socket kpush-share-watch.service 2>/dev/null
  remove_share
}

remove_share() { rm -rf "$SHARE_UNITS-watch.service" "$SHARE_UNITS.socket" "$SHARE_UNITS@.service" "$SHARE"; }

# Returns once the run has ended, been killed, gone silent or lost its lease.
watch_lease() {
  read -r own <"$SHARE/terms" || return
  while case $(show_lease) in *"$own live "*) ;; *) false ;; esac do sleep 1; done
}

is_among() {
  for word in $2; do
    if [ "$word" = "$1" ]; then return 0; fi
  done
  return 1
}

# Answers `GET /DIGEST/OFFSET`. It checks the client's address itself before reading a byte, because systemd's
# `IPAddressAllow=` works only under cgroup v2.
serve_artifact() {
  { read -r _ && read -r peers && read -r digests; } <"$SHARE/terms" || return
  is_among "${REMOTE_ADDR:-}" "$peers" || return 0
  IFS='/ ' read -r _ digest offset _ || return 0
  # Closing with the headers unread would reset the connection.
  while read -r header && [ "${#header}" -gt 1 ]; do :; done
  case $offset in '' | *[!0-9]* | 0?* | ?????????????*) digest='' ;; esac
  if is_among "$digest" "$digests" && size=$(stat -c %s "$STATE/store/$digest") && [ "$offset" -le "$size" ]; then
    printf 'HTTP/1.0 200 OK\r\nContent-Length: %s\r\n\r\n' $((size - offset))
    exec dd if="$STATE/store/$digest" bs=256K skip="$offset" iflag=skip_bytes status=none
  fi
  printf 'HTTP/1.0 404 Not Found\r\n\r\n'
}
