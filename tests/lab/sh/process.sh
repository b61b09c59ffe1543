# shellcheck shell=bash
# Process ids that are safe to keep on disk. A record also holds the start time and the
# machine's boot id, so an id that has been reused is never signalled.

# Prints the record of a live process. A zombie counts as dead.
process_record() {
  local stat boot fields
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 1
  read -r boot </proc/sys/kernel/random/boot_id
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "${stat%% *} ${fields[19]} $boot"
}

# Prints the id in a record file, if that very process still runs.
process_id() {
  local record
  { read -r record <"$1"; } 2>/dev/null || return 1
  [[ $(process_record "${record%% *}") == "$record" ]] && echo "${record%% *}"
}

process_alive() { process_id "$1" >/dev/null; }

process_kill() {
  local pid
  if pid=$(process_id "$1"); then kill -KILL "$pid" 2>/dev/null || true; fi
}

# await SECONDS COMMAND...: repeats the command until it succeeds, or fails at the deadline.
await() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
}
