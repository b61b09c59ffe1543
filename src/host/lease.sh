# shellcheck shell=sh disable=SC2154
# Functions that write the lease, and the log of runs that travels with it; read.sh comes first. $$ is the run's long-lived shell on this host.

# The exit status which means that another run has the lease.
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

# remember_lease ID HOLDER: notes the lease on the disk, so that a reboot does not let an overtaken run write again.
# A host that kpush has never written to gets no folder for it, and a full disk must not stop a run.
remember_lease() {
  [ -d "$STATE" ] || return 0
  { read -r remembered _ <"$STATE/lease"; } 2>/dev/null && [ "$remembered" = "$1" ] && return
  { printf '%s 0 0 %s\n' "$1" "$2" >"$STATE/lease"; } 2>/dev/null || rm -f "$STATE/lease" 2>/dev/null || true
}

# take_lease ID HOLDER SEEN-ID: takes the lease if it is still the one that the probe saw. Finding the run's own ID is
# fine too: the answer to an earlier try was lost.
take_lease() {
  lock_lease
  if [ "$lease_id" != "$3" ] && [ "$lease_id" != "$1" ]; then
    show_lease
    exit $LOCKED
  fi
  write_lease "$1" $$ "$2" && remember_lease "$1" "$2"
}

# check_lease ID: exits if another run has the lease.
check_lease() {
  read_lease
  [ -z "$lease_id" ] || [ "$lease_id" = "$1" ] || {
    if [ -d "/proc/$lease_process" ]; then ended=''; else ended=', which has since ended'; fi
    echo "this run has lost the lock to $lease_holder$ended" >&2
    exit $LOCKED
  }
}

renew_lease() { lock_lease && check_lease "$1" && write_lease "$1" $$ "$2"; }

# release_lease ID HOLDER: ends the lease but leaves its id, so that a plan from before this run is seen to be stale.
release_lease() { lock_lease && check_lease "$1" && write_lease "$1" 0 "$2"; }

break_lease() {
  lock_lease
  [ -z "$lease_id" ] || { write_lease "broken-$lease_id" 0 "kpush unlock" && remember_lease "broken-$lease_id" "kpush unlock"; }
}

# before_writes ID: comes after lock_writes, which makes kpush's folder on a bare host.
before_writes() {
  check_lease "$1" && { [ -z "$lease_id" ] || remember_lease "$1" "$lease_holder"; } || return
  [ ! -e "$LEASE.history" ] || end_history </dev/null || true
}

# add_history FILE: merges the lines of standard input into the log of runs, and writes that to FILE. Lines start with
# their time, so the newest are kept. A full disk leaves the old file whole. The caller holds the lease's lock.
add_history() (
  umask 077
  export LC_ALL=C
  # Each echo ends a line that was torn, which would otherwise take the next one with it.
  { cat "$STATE/history"; echo; cat "$LEASE.history"; echo; cat; } 2>/dev/null |
    cut -b -1024 | grep -a '^{"began":".*}$' | sort -u | tail -n 2000 >"$1.new" &&
    [ -s "$1.new" ] && { sync "$1.new" || true; } && mv -f "$1.new" "$1" && return
  rm -f "$1.new"
  return 1
)

# Logs a run that has taken the lease, and prints the log. On a host without kpush's folder, the line waits beside the
# lease until the run's first write.
begin_history() {
  if [ -d "$STATE" ]; then
    add_history "$STATE/history" && rm -f "$LEASE.history"
    gzip -1 <"$STATE/history"
  else
    add_history "$LEASE.history"
  fi
  return 0
}

# Logs lines without making kpush's folder, which a reset may just have removed.
end_history() (
  if [ -d "$STATE" ]; then lock_lease && add_history "$STATE/history" || exit; fi
  rm -f "$LEASE.history"
)
