# shellcheck shell=sh disable=SC2154
# Functions that write the lease; read.sh comes first. $$ is the run's long-lived shell on this host.

# The exit status that says that the lease is another's.
LOCKED=73

lock_lease() {
  [ -d "${LEASE%/*}" ] || mkdir -p "${LEASE%/*}" || exit
  if command -v flock >/dev/null; then exec 8>"$LEASE.lock" && flock -w 10 8 || exit; fi
  read_lease
}

# write_lease ID PROCESS HOLDER
write_lease() {
  read -r now _ </proc/uptime && printf '%s %s %s %s\n' "$1" "$2" "${now%.*}" "$3" >"$LEASE.new" && mv -f "$LEASE.new" "$LEASE"
}

# take_lease ID HOLDER SEEN-ID: the run's own id is there if the answer to an earlier try was lost.
take_lease() {
  lock_lease
  if [ "$lease_id" != "$3" ] && [ "$lease_id" != "$1" ]; then
    show_lease
    exit $LOCKED
  fi
  write_lease "$1" $$ "$2"
}

# check_lease ID: a host that has rebooted has no lease, which is nobody else's either.
check_lease() {
  read_lease
  [ -z "$lease_id" ] || [ "$lease_id" = "$1" ] || {
    if [ -d "/proc/$lease_process" ]; then ended=''; else ended=', which has since ended'; fi
    echo "this run has lost the lock to $lease_holder$ended" >&2
    exit $LOCKED
  }
}

renew_lease() { lock_lease && check_lease "$1" && write_lease "$1" $$ "$2"; }

# The id stays, so that a plan from before this run is seen to be stale.
release_lease() { lock_lease && check_lease "$1" && write_lease "$1" 0 "$2"; }

break_lease() { lock_lease && { [ -z "$lease_id" ] || write_lease "broken-$lease_id" 0 "kpush unlock"; }; }
