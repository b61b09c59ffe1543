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

# Whoever changes the set of hosts holds this, and `provider` shares it while it lists them.
lock_hosts() {
  exec 6>"$LAB/hosts.lock"
  flock 6
}

# Prints the lowest number that no host has.
free_number() {
  local file number taken=()
  for file in "$LAB"/hosts/*/number; do taken[$(<"$file")]=1; done
  for number in {11..250}; do
    if [[ ! ${taken[number]:-} ]]; then echo "$number" && return; fi
  done
  die "${LAB##*/} has no address left"
}

# A host is put together aside and then moved, so it appears whole, with its mark, or not at all.
hosts_add() {
  local two_networks=false families='' mark='' name root known
  while [[ ${1:-} == --* ]]; do
    case $1 in
      --private) two_networks=true && shift ;;
      --dual | --ipv6) families=${1#--} && shift ;;
      --mark) mark=$2 && shift 2 ;;
      *) usage ;;
    esac
  done
  (($#)) || usage
  if [[ $families ]]; then command -v radvd >/dev/null || die "radvd is not installed: run \`make setup\`"; fi
  root=$(rootfs)
  lock_hosts
  for name; do
    check_name "$name"
    [[ ! -e $LAB/hosts/$name ]] || die "${LAB##*/} already has a host called $name"
    HOST=$LAB/new-host
    rm -rf "$HOST"
    mkdir "$HOST"
    free_number >"$HOST/number"
    cat /proc/sys/kernel/random/uuid >"$HOST/id"
    ln -s "$root" "$HOST/rootfs"
    if $two_networks; then touch "$HOST/private"; fi
    if [[ $families ]]; then echo "$families" >"$HOST/families"; fi
    ssh-keygen -q -t ed25519 -N '' -C '' -f "$HOST/ssh_host_ed25519_key"
    known=$LAB/known_hosts
    if [[ $mark ]]; then echo "$mark" >"$HOST/mark" && known=$HOST/known_hosts; fi
    echo "$(public_address) $(<"$HOST/ssh_host_ed25519_key.pub")" >>"$known"
    mv -T "$HOST" "$LAB/hosts/$name"
  done
  if [[ $families ]]; then router_update; fi
}

host_delete() {
  local bin
  host_wipe
  bin=$(mktemp -d "$LAB/deleted.XXXXXX")
  lock_hosts
  # What kpush has learnt of a provider's machine is left for kpush to forget.
  if [[ ! -e $HOST/mark ]]; then sed -i "/^$(public_address) /d" "$LAB/known_hosts"; fi
  mv "$HOST" "$bin"
  rm -rf --one-file-system "$bin"
}

host_address() {
  local network=public family flag
  family=$(ssh_family)
  for flag; do
    case $flag in
      --private) network=private ;;
      --ipv4 | --ipv6) family=${flag#--} ;;
      *) usage ;;
    esac
  done
  [[ $network == public || -e $HOST/private ]] || die "${HOST##*/} is not on the private network"
  "has_$family" || die "${HOST##*/} has no $family address"
  address_on "$network" "$family"
}

host_ssh() {
  operator_exec ssh -F none -i "$LAB/id_ed25519" -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes \
    -o UserKnownHostsFile="$LAB/known_hosts" -o GlobalKnownHostsFile="$HOST/known_hosts" \
    -o StrictHostKeyChecking=yes -o ConnectTimeout=3 "root@$(public_address)" "$@"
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

host_start() {
  local scope=()
  if ! process_alive "$HOST/supervisor.pid"; then
    host_off
    if cgroup_delegated; then scope=(systemd-run --quiet --scope --collect --property Delegate=yes); fi
    KPUSH_LAB_CACHE=$CACHE setsid --fork "${scope[@]}" "$SELF" supervise "${LAB##*/}" "${HOST##*/}" \
      </dev/null &>"$HOST/boot.log"
    await 20 test -s "$HOST/supervisor.pid" || true
  fi
}

host_on() {
  host_start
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
