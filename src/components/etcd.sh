# shellcheck shell=sh
# Removes a member's data. host/wipe.sh has the functions that this calls.

# wipe_etcd FOLDER BOOTSTRAP-FILE: removes only what kpush's etcd made in FOLDER, which a distribution's etcd uses too.
wipe_etcd() {
  empty "$1/member" "$1/restore" "$1"/removed-* "$1"/superseded-* || return
  remove_if_empty "$1" && rm -f "$2"
}
