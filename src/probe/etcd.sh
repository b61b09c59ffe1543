# shellcheck shell=sh disable=SC2154
# What a master's own etcd shows of the cluster's history and of its own size; read.sh comes first.

show_own_status() { section etcd-status && etcd_client --command-timeout 3s endpoint status -w json; }

show_own_members() { section etcd-members && etcd_client --command-timeout 3s member list -w json; }

show_own_space() { section etcd-space && etcd_space_metrics; }

# Prints the backups that the index lists and whose snapshot is gone, as when someone has made room on the disk.
show_lost_backups() {
  section lost-backups
  [ -e "$STATE/backups/index" ] || return 0
  while read -r name _; do
    [ -s "$STATE/backups/$name/snapshot.db" ] || printf '%s\n' "$name"
  done <"$STATE/backups/index"
}

show_etcd() {
  show_lost_backups
  data=/var/lib/etcd/member
  [ -e $data/wal ] || return 0
  section etcd-written && stat -c %Y $data/wal/*.wal
  # Use curl to see whether etcd is up (7 is a refused connection), since etcdctl would wait for one that is down.
  fetch --output /dev/null http://127.0.0.1:2381/
  if [ $? != 7 ]; then
    side_by_side show_own_status 'side_by_side show_own_members show_own_space'
  else
    section etcd-status && timeout 5 etcdctl snapshot status $data/snap/db -w json
  fi
  # Look for why etcd stops only since this data was made, as an earlier reason was about other data.
  said=''
  if [ -e "$MANIFESTS/etcd.yaml" ]; then
    [ "$(pod_restarts etcd)" = 0 ] || said=$(pod_journal etcd 300)
  elif [ "$(systemctl show -p NRestarts --value etcd.service)" != 0 ]; then
    said=$(journalctl --quiet --no-pager --output cat --unit etcd.service --lines 300 --since "@$(stat -c %Y $data)")
  fi
  case $said in *'Was the raft log corrupted'* | *'conflict with committed entry'*) section etcd-rewound && echo yes ;; esac
  case $said in *'has been permanently removed from the cluster'*) section etcd-removed && echo yes ;; esac
} 2>/dev/null </dev/null
