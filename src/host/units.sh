# shellcheck shell=sh disable=SC2154
# Functions that change units, and that return them to the state that they had before kpush; read.sh comes first.

# note_units UNIT...: writes a line "UNIT ENABLEMENT ACTIVITY" for each, and then one for each socket or timer that triggers it.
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

# Until a reload, systemd goes on calling a unit disabled if it had it loaded as that.
enable_unit() {
  systemctl -q --no-reload enable -- "$1" || return
  [ "$(systemctl show -p UnitFileState --value -- "$1")" != disabled ] || systemctl daemon-reload
}

# A start is a restart too: installing a package may have started the unit on other files.
start_unit() {
  systemctl reset-failed -- "$1" 2>/dev/null
  timeout 300 systemctl restart -- "$1"
}

is_loaded() { [ "$(systemctl show -p LoadState --value -- "$1")" = loaded ]; }

# A socket or timer that triggers the unit would only start it again.
stop_unit() {
  for trigger in $(systemctl show -p TriggeredBy --value -- "$1"); do systemctl -q disable --now -- "$trigger"; done
  [ "$(systemctl show -p LoadState --value -- "$1")" = not-found ] || systemctl -q disable --now -- "$1" || return
  systemctl reset-failed -- "$1" 2>/dev/null || true
}

# give_back UNIT VERB: VERB is for a unit that ran before kpush. The note stays, so that a second try does the same.
give_back() {
  is_loaded "$1" || return 0
  if [ -e "$STATE/units/$1" ]; then
    note=$(cat "$STATE/units/$1") || return
  elif [ -e "$STATE/enabled/$1" ]; then
    # The first release noted only that it had enabled a unit, and did so in an undo too. That is too little to stop sshd on.
    case $1 in ssh.* | sshd.*) note="$1 enabled active" ;; *) note="$1 disabled inactive" ;; esac
  else
    note="$1 enabled active"
  fi
  if [ "$note" = "$1 absent inactive" ]; then
    # A package brought the unit, and its triggers with it.
    stop_unit "$1"
    return
  fi
  # Enabling or disabling a unit does the same to those that it names under Also=, so its triggers come after it.
  printf '%s\n' "$note" | while read -r unit enablement activity; do
    if [ "$unit" = "$1" ]; then verb=$2; else verb=start; fi
    put_unit "$unit" "$enablement" "$activity" "$verb" </dev/null || return
  done || return
  case $note in "$1 disabled inactive"*) stop_idle_triggers "$1" "$note" ;; esac
}

# stop_idle_triggers UNIT NOTE: systemd names only the triggers that it has loaded, so a note lacks one that the unit starts.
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
