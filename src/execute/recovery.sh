# shellcheck shell=sh disable=SC2154
# Functions for backup and restore; read.sh and write.sh come first. The snapshot and what is made of it stay
# in etcd's own folder: they hold secrets, and a rename does not leave its filesystem.

ETCD_DATA=/var/lib/etcd

# receive_snapshot OFFSET SIZE DIGEST: standard input is a whole backup, of which this stretch is kept.
receive_snapshot() {
  rm -rf "$ETCD_DATA/restore" && mkdir -p "$ETCD_DATA/restore" && new=$(mktemp "$ETCD_DATA/restore/.upload.XXXXXX") || return
  seen=$(tail -c "+$(($1 + 1))" | head -c "$2" | { tee "$new" || echo short; } | sha256sum)
  [ "${seen%% *}" = "$3" ] && mv -f "$new" "$ETCD_DATA/restore/snapshot.db" && return
  rm -f "$new"
  fail "the snapshot did not arrive whole"
}

# unpack_snapshot TOOL-DIGEST NAME PEER-URL PEERS TOKEN BUMP: with no digest, the host's own tool does it.
unpack_snapshot() {
  if [ -n "$1" ]; then
    verified "$1" && tool=$stored
  else
    tool=$(command -v etcdutl || command -v etcdctl) || fail "this host has neither etcdutl nor etcdctl"
  fi || return
  bump=$6
  set -- --name "$2" --initial-advertise-peer-urls "$3" --initial-cluster "$4" --initial-cluster-token "$5"
  case $(ETCDCTL_API=3 "$tool" snapshot restore --help 2>&1 </dev/null) in
    *--bump-revision*) set -- "$@" --bump-revision "$bump" --mark-compacted ;;
    *--initial-cluster-token*) ;;
    *) fail "this etcdctl cannot restore; from 3.6 that takes etcdutl, which kpush brings if the inventory gives etcd's version" || return ;;
  esac
  rm -rf "$ETCD_DATA/restore/data" || return
  ETCDCTL_API=3 "$tool" snapshot restore "$ETCD_DATA/restore/snapshot.db" --data-dir "$ETCD_DATA/restore/data" "$@" </dev/null &&
    rm -f "$ETCD_DATA/restore/snapshot.db"
}

# Even a member with no log may have the only copy of something.
supersede_etcd() {
  [ -e "$ETCD_DATA/member" ] || return 0
  aside=$(mktemp -d "$ETCD_DATA/superseded-$(date -u +%Y%m%dT%H%M%SZ)-XXXX") && mv -T "$ETCD_DATA/member" "$aside/member"
}

plant_etcd() {
  supersede_etcd && mv -T "$ETCD_DATA/restore/data/member" "$ETCD_DATA/member" && rm -rf "$ETCD_DATA/restore" && sync -- "$ETCD_DATA"
}

# save_snapshot PATH: etcdctl waits for ever for a member that is down, or that started without a quorum.
save_snapshot() {
  etcd_client --command-timeout 10s endpoint status >/dev/null </dev/null || return
  rm -rf "${1%/*}" && mkdir -p "${1%/*}" && etcd_client snapshot save "$1" </dev/null
}

# read_piece PATH NUMBER SIZE
read_piece() { dd if="$1" skip="$2" bs="$3" count=1 iflag=fullblock status=none; }
