# shellcheck shell=bash
# What can be done to a host. $HOST is its folder, which holds its number, SSH host key and disk.

host_open() {
  check_name "$1"
  HOST=$LAB/hosts/$1
  [[ -d $HOST ]] || die "${LAB##*/} has no host called $1"
}

# each_host FUNCTION HOST...: all at once; fails if any does.
each_host() {
  local name job jobs=() status=0
  for name in "${@:2}"; do
    (
      host_open "$name"
      "$1"
    ) &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return "$status"
}

hosts_add() {
  local two_networks=false name root existing
  if [[ $1 == --private ]]; then two_networks=true && shift; fi
  root=$(rootfs)
  for name; do
    check_name "$name"
    existing=("$LAB"/hosts/*)
    ((${#existing[@]} < 240)) || die "${LAB##*/} has no address left"
    HOST=$LAB/hosts/$name
    mkdir "$HOST"
    echo $((11 + ${#existing[@]})) >"$HOST/number"
    ln -s "$root" "$HOST/rootfs"
    if $two_networks; then touch "$HOST/private"; fi
    ssh-keygen -q -t ed25519 -N '' -C '' -f "$HOST/ssh_host_ed25519_key"
    echo "$(public_address) $(<"$HOST/ssh_host_ed25519_key.pub")" >>"$LAB/known_hosts"
  done
}

public_address() { echo "$PUBLIC.$(<"$HOST/number")"; }

host_address() {
  if [[ ${1:-} != --private ]]; then
    public_address
  elif [[ -e $HOST/private ]]; then
    echo "$PRIVATE.$(<"$HOST/number")"
  else
    die "${HOST##*/} is not on the private network"
  fi
}

host_ssh() {
  operator_exec ssh -F none -i "$LAB/id_ed25519" -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes \
    -o UserKnownHostsFile="$LAB/known_hosts" -o StrictHostKeyChecking=yes -o ConnectTimeout=3 \
    "root@$(public_address)" "$@"
}

host_exec() {
  local init
  init=$(process_id "$HOST/init.pid") || die "${HOST##*/} is off"
  # Until systemd has taken over, that process still sees the machine's files.
  [[ $(<"/proc/$init/comm") == systemd ]] || die "${HOST##*/} is still booting"
  exec nsenter --target "$init" --ipc --mount --net --pid --uts --root --wd \
    /usr/bin/setpriv --bounding-set "$DROPPED_CAPABILITIES" \
    /usr/bin/env -i HOME=/root PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$@"
}

host_boot_id() { (host_ssh cat /proc/sys/kernel/random/boot_id </dev/null 2>/dev/null); }

# Succeeds once the host answers SSH with a boot id other than this one, or has given up.
host_settled() {
  local id
  process_alive "$HOST/supervisor.pid" || return 0
  id=$(host_boot_id) && [[ $id != "$1" ]]
}

host_await() {
  if ! await 180 host_settled "$1" || ! process_alive "$HOST/supervisor.pid"; then
    die "${HOST##*/} did not boot"$'\n'"$(tail "$HOST/boot.log")"
  fi
}

host_on() {
  local scope=()
  if ! process_alive "$HOST/supervisor.pid"; then
    host_off
    if cgroup_delegated; then scope=(systemd-run --quiet --scope --collect --property Delegate=yes); fi
    KPUSH_LAB_CACHE=$CACHE setsid --fork "${scope[@]}" "$SELF" supervise "${LAB##*/}" "${HOST##*/}" \
      </dev/null &>"$HOST/boot.log"
    await 20 test -s "$HOST/supervisor.pid" || true
  fi
  host_await none
}

# Pulls the plug: nothing on the host gets to shut down.
host_off() {
  local stage
  for stage in supervisor power init; do
    process_kill "$HOST/$stage.pid"
    rm -f "$HOST/$stage.pid"
  done
  cgroup_release
  network_leave
}

# An orderly reboot, as from the host's own shell.
host_reboot() {
  local before
  before=$(host_boot_id) || die "${HOST##*/} does not answer"
  # The command may be ended by the shutdown that it asks for.
  (host_exec systemctl --no-block reboot) || true
  host_await "$before"
}

host_wipe() {
  host_off
  rm -rf --one-file-system "$HOST/disk"
}

host_reinstall() {
  local folder
  folder=$(trixie)
  host_wipe
  ln -sfn "$folder/root" "$HOST/rootfs"
}

host_harden() {
  local folder
  folder=$(hardened)
  host_wipe
  ln -sfn "$folder" "$HOST/rootfs"
}
