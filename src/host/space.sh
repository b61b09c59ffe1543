# shellcheck shell=sh disable=SC2154
# Functions that win back room in this master's etcd; read.sh, write.sh and recovery.sh come first.

# compact_to REVISION: returns once this member has removed the history before REVISION. If that history was given up
# earlier, etcd reports an error, but only after this member has finished removing it.
compact_to() {
  said=$(etcd_client --command-timeout 10m compaction --physical "$1" 2>&1 </dev/null) && return
  case $said in *'required revision has been compacted'*) ;; *) fail "$said" ;; esac
}

compact_etcd() {
  revision=$(member_status | revision_in)
  [ -n "$revision" ] || fail "etcd did not say which revision it is at" || return
  compact_to "$revision"
}

# Sets $size, $in_use and $quota, in bytes. The quota is negative if it has been switched off.
measure_etcd() {
  metrics=$(etcd_space_metrics)
  size=$(metric etcd_mvcc_db_total_size_in_bytes) && in_use=$(metric etcd_mvcc_db_total_size_in_use_in_bytes) &&
    quota=$(metric etcd_server_quota_backend_bytes) && return
  fail "etcd did not report its size at http://127.0.0.1:2381/metrics"
}

# metric NAME: prints that value from $metrics as a whole number. etcd writes a large one as 2.147483648e+09.
metric() {
  value=$(printf '%s\n' "$metrics" | sed -n "s/^$1 //p") && [ -n "$value" ] && env LC_ALL=C printf '%.0f\n' "$value"
}

# Has etcd copy what is in use to a new file. Each member compacts at its own pace, so this first waits for this one.
defragment_etcd() {
  compact_to 1 && measure_etcd && measure_disk "$ETCD_DATA" || return
  # The margin is for one more file of etcd's log, which it must be able to make meanwhile.
  needed=$((in_use + 64000000))
  [ "$disk_free" -ge "$needed" ] ||
    fail "etcd needs $(megabytes "$needed") free in $ETCD_DATA to copy its database, and has $(megabytes "$disk_free")" || return
  etcd_client --command-timeout 15m defrag </dev/null
}

verify_under_quota() {
  measure_etcd || return
  [ "$quota" -gt 0 ] && [ "$size" -ge "$quota" ] || return 0
  echo "etcd still takes $(megabytes "$size"), and its quota is $(megabytes "$quota"), so any space alarm stays" >&2
  fail "raise quota-backend-bytes in the flags under [components.etcd], run \`kpush up\`, and then run this again"
}

# etcdctl can only clear all alarms at once, so this refuses if there is one that is not about space.
clear_space_alarm() {
  alarms=$(etcd_client --command-timeout 30s alarm list </dev/null) || return
  [ -n "$alarms" ] || return 0
  if others=$(printf '%s\n' "$alarms" | grep -v NOSPACE); then
    fail "etcd has another alarm, which would be cleared with it: $others"
  else
    etcd_client --command-timeout 30s alarm disarm </dev/null
  fi
}
