# shellcheck shell=sh disable=SC2154
# The work of a master's backup timer; read.sh, write.sh and recovery.sh come first. It writes only while no run holds
# this host, removes only its own backups, and removes one only once a newer one has been checked and saved.

# The exit status of an attempt that should be repeated shortly.
LATER=75
# An attempt is repeated this many times, after a pause of this many seconds. Together they make an hour.
RETRIES=720 PAUSE=5
# What a backup leaves free on its disk, beyond the room that etcd needs to defragment.
SPARE_BYTES=1000000000

# scheduled_backup KEEP MAX-SIZE: makes attempts until one has an outcome, and notes that outcome for `kpush status`.
# Each attempt is a process of its own, whose time limit is shorter than a run's wait for the write lock.
scheduled_backup() {
  if [ "$1" = attempt ]; then attempt_backup "$2" "$3"; return; fi
  # Being stopped, as at a shutdown, is no failure.
  trap 'exit 0' TERM
  while
    said=$(timeout --kill-after 20 540 "$0" attempt "$1" "$2" 2>&1 </dev/null)
    outcome=$?
    [ $outcome = $LATER ] && [ $((RETRIES -= 1)) -ge 0 ]
  do sleep "$PAUSE"; done
  case $outcome in 124 | 137) said='it took more than 9 minutes' ;; esac
  printf '%s\n' "$said"
  if [ $outcome = 0 ]; then rm -f "$STATE/backups/failures"; else note_failure "$said"; fi
  return $outcome
}

# note_failure OUTPUT: writes the line "COUNT REASON", where COUNT is the number of failures in a row.
note_failure() {
  { read -r count _ <"$STATE/backups/failures"; } 2>/dev/null
  case ${count-} in '' | 0* | *[!0-9]*) count=0 ;; esac
  [ -d "$STATE/backups" ] || mkdir -m 700 "$STATE/backups" || return
  printf '%s %s\n' $((count + 1)) "$(printf '%s\n' "$1" | tail -n 1 | head -c 300)" >"$STATE/backups/.failures" &&
    mv -f "$STATE/backups/.failures" "$STATE/backups/failures"
}

later() {
  echo "$1" >&2
  return $LATER
}

# attempt_backup KEEP MAX-SIZE
attempt_backup() {
  umask 077
  read_lease
  last_run=$lease_id
  [ "$(show_lease | tail -n 1 | cut -d ' ' -f 2)" != live ] || later "a run of kpush holds this host" || return
  lock_writes
  no_run_has_begun && is_worth_saving || return
  # Only the holder of the write lock may remove the draft, since a run's own backups use the same folder.
  trap 'rm -rf "$STATE/backups/.draft"' EXIT
  trap 'exit 1' TERM
  begin_backup && has_room_for_backup "$2" && fill_backup && draft_is_sound && no_run_has_begun || return
  newest=scheduled-$(date -u +%Y%m%dT%H%M%SZ)
  publish_backup "$newest" replace && prune_scheduled "$newest" "$1" && echo "saved $newest"
}

# A run that has taken the lease meanwhile may be about to read the backup that would be pruned.
no_run_has_begun() {
  read_lease
  [ "$lease_id" = "$last_run" ] || later "a run of kpush holds this host"
}

etcd_may_be_starting() { systemctl -q is-active etcd.service && read -r uptime _ </proc/uptime && [ "${uptime%.*}" -lt 600 ]; }

is_worth_saving() {
  # check-epoch.sh disables etcd on a master that a restore has left out.
  systemctl -q is-enabled etcd.service || fail "etcd is disabled, as on a master that a restore has left out" || return
  ! grep -qs '^  "restoring": {' "$STATE/record.json" || fail "a restore has not finished" || return
  check_etcd >/dev/null 2>&1 && return
  # A backup that was missed while the host was off is made up for at boot, when etcd may still be starting.
  if etcd_may_be_starting; then later "etcd is down or has no quorum"; else fail "etcd is down or has no quorum"; fi
}

# has_room_for_backup MAX-SIZE: MAX-SIZE is a number of bytes, or a percentage of the disk. Sets $bound to it in bytes.
has_room_for_backup() {
  size=$(member_status | sed -n 's/.*"dbSize": *\([0-9][0-9]*\).*/\1/p')
  [ -n "$size" ] || fail "etcd did not say how large it is" || return
  measure_disk "$STATE/backups" || return
  case $1 in *%) bound=$((disk_size * ${1%\%} / 100)) ;; *) bound=$1 ;; esac
  [ "$size" -le "$bound" ] || fail "etcd takes $(megabytes "$size"), and backup.max_size allows $(megabytes "$bound")" || return
  needed=$((size * 2 + SPARE_BYTES))
  [ "$disk_free" -ge "$needed" ] ||
    fail "it needs $(megabytes "$needed") free in $STATE/backups, and there are $(megabytes "$disk_free")"
}

# Fails unless a restore could use the draft, and it has all that the cluster had written.
draft_is_sound() {
  { read -r _ quorum _ <"$draft/about"; } 2>/dev/null && [ "$quorum" = quorum ] ||
    fail "etcd gave no snapshot, or lost its quorum meanwhile" || return
  seen=$(head -c -32 "$draft/snapshot.db" | sha256sum)
  [ "${seen%% *}" = "$(tail -c 32 "$draft/snapshot.db" | od -An -v -tx1 | tr -d ' \n')" ] ||
    fail "the snapshot does not match etcd's own digest" || return
  for file in keys.json record.json; do
    [ "$(tail -n 1 "$draft/$file")" = '}' ] || fail "$STATE/$file is missing or damaged" || return
  done
}

# prune_scheduled NEW KEEP: keeps NEW, and then the newest of the others for as long as they fit KEEP and $bound. NEW
# goes first whatever its name, since the clock may have been set back.
prune_scheduled() {
  count=0 total=0
  for name in "$1" $(cut -d ' ' -f 1 "$STATE/backups/index" | grep '^scheduled-' | grep -vx "$1" | sort -r); do
    size=$(wc -c <"$STATE/backups/$name/snapshot.db") || { prune_backup "$name" && continue; } || return
    count=$((count + 1)) total=$((total + size))
    if [ $count -gt 1 ] && { [ $count -gt "$2" ] || [ $total -gt "$bound" ]; }; then prune_backup "$name" || return; fi
  done
}
