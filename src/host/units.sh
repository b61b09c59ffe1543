# shellcheck shell=sh disable=SC2154
# Functions that change units, and return them to the state that they had before kpush; read.sh and write.sh come
# first.

# note_units UNIT...: saves each unit's state in a note for give_back. A note has a line "UNIT ENABLEMENT ACTIVITY", and
# then one such line for each socket or timer that triggers the unit.
note_units() {
  [ -d "$STATE/units" ] || mkdir -p "$STATE/units" || return
  for unit; do
    describe_unit "$unit" || return
    own=$description others=''
    for trigger in $triggers; do
      describe_unit "$trigger" && others=$others$description || return
    done
    printf %s%s "$own" "$others" >"$STATE/units/.new" && mv -f "$STATE/units/.new" "$STATE/units/$unit" || return
  done
}

# describe_unit UNIT: sets $description, which is its line of a note, and $triggers.
describe_unit() {
  listing=$(systemctl show -p UnitFileState,ActiveState,TriggeredBy -- "$1") || return
  enablement='' activity='' triggers=''
  while IFS='=' read -r key value; do
    case $key in UnitFileState) enablement=$value ;; ActiveState) activity=$value ;; TriggeredBy) triggers=$value ;; esac
  done <<EOF
$listing
EOF
  description="$1 ${enablement:-absent} $activity
"
}

# Enables a unit, and reloads systemd only if it still reports the unit as disabled, as it does for one already loaded.
enable_unit() {
  systemctl -q --no-reload enable -- "$1" || return
  [ "$(systemctl show -p UnitFileState --value -- "$1")" != disabled ] || systemctl daemon-reload
}

# Starts a unit by restarting it, since installing a package may already have started it with other files.
start_unit() {
  systemctl reset-failed -- "$1" 2>/dev/null
  timeout 300 systemctl restart -- "$1"
}

is_loaded() { [ "$(systemctl show -p LoadState --value -- "$1")" = loaded ]; }

# switch_off UNIT: stops and disables a unit. One that has lost its file runs on, and systemctl refuses to disable it,
# so its links are removed here. The status 5 means that systemd has no such unit.
switch_off() {
  if [ -e "$(systemctl show -p FragmentPath --value -- "$1")" ]; then
    systemctl -q disable --now -- "$1"
  else
    rm -f -- /etc/systemd/system/*.wants/"$1" /etc/systemd/system/*.requires/"$1" || return
    said=$(systemctl stop -- "$1" 2>&1) || [ $? = 5 ] || fail "$said"
  fi
}

# Stops and disables a unit, and first any socket or timer that triggers it, which would only start it again.
stop_unit() {
  for trigger in $(systemctl show -p TriggeredBy --value -- "$1"); do switch_off "$trigger"; done
  switch_off "$1" || return
  systemctl reset-failed -- "$1" 2>/dev/null || true
}

# give_back UNIT VERB: returns a unit to the state in its note. VERB is the systemctl verb to use if the unit ran before
# kpush. The note stays, so that a second try does the same.
give_back() {
  is_loaded "$1" || return 0
  if [ -e "$STATE/units/$1" ]; then
    note=$(cat "$STATE/units/$1") || return
  elif [ -e "$STATE/enabled/$1" ]; then
    # kpush's first release noted only that it had enabled a unit, and did so even in an undo. That is too little
    # evidence to stop sshd on.
    case $1 in ssh.* | sshd.*) note="$1 enabled active" ;; *) note="$1 disabled inactive" ;; esac
  else
    note="$1 enabled active"
  fi
  if [ "$note" = "$1 absent inactive" ]; then
    # A package brought the unit, and its triggers with it.
    stop_unit "$1"
    return
  fi
  # The unit goes before its triggers, since enabling or disabling it does the same to those it names under Also=.
  printf '%s\n' "$note" | while read -r unit enablement activity; do
    if [ "$unit" = "$1" ]; then verb=$2; else verb=start; fi
    put_unit "$unit" "$enablement" "$activity" "$verb" </dev/null || return
  done || return
  case $note in "$1 disabled inactive"*) stop_idle_triggers "$1" "$note" ;; esac
}

# stop_idle_triggers UNIT NOTE: stops the unit's triggers that are neither enabled nor in NOTE. A note can lack a
# trigger that the unit itself starts, because systemd lists only the triggers that it has loaded.
stop_idle_triggers() {
  for trigger in $(systemctl show -p TriggeredBy --value -- "$1"); do
    case $2 in *"$trigger "*) continue ;; esac
    systemctl -q is-enabled -- "$trigger" || systemctl stop -- "$trigger" "$1" || return
  done
}

# put_unit UNIT ENABLEMENT ACTIVITY VERB
put_unit() {
  is_loaded "$1" || return 0
  case $2 in
    enabled) systemctl -q enable -- "$1" ;;
    enabled-runtime) systemctl -q disable -- "$1" && systemctl -q --runtime enable -- "$1" ;;
    disabled | absent) systemctl -q disable -- "$1" ;;
  esac || return
  case $3 in inactive | failed | deactivating) set -- "$1" stop ;; *) set -- "$1" "$4" --no-block ;; esac
  systemctl reset-failed -- "$1" 2>/dev/null
  systemctl "$2" ${3:+"$3"} -- "$1"
}
