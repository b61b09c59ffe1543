# shellcheck shell=bash
# Labs as wholes. $LAB is one's folder, and all that it has on the machine can be found from there.

check_name() {
  [[ $1 =~ ^[a-z0-9][a-z0-9-]{0,62}$ ]] || die "'$1' is no name: use lower-case letters, digits and hyphens"
}

lab_open() {
  check_name "$1"
  LAB=$LABS/$1
  [[ -d $LAB ]] || die "there is no lab called $1"
}

lab_hosts() {
  local folder
  for folder in "$LAB"/hosts/*; do echo "${folder##*/}"; done
}

lab_check() {
  local tool
  ((EUID == 0)) || die "it needs root"
  for tool in mmdebstrap dpkg ip ssh ssh-keygen unshare nsenter setpriv flock findmnt; do
    command -v "$tool" >/dev/null || die "$tool is not installed: run \`make setup\`"
  done
  [[ -e $DEBIAN_KEYRING ]] || die "Debian's keyring is not installed: run \`make setup\`"
  unshare --cgroup --ipc --mount --net --pid --uts --fork true 2>/dev/null || die "it may not create namespaces"
  [[ -w $(cgroup_tree pids || cgroup_tree '') ]] || die "it may not create cgroups"
  # The kernel loads the rest on first use. This one alters how the machine's own bridges
  # treat packets, so the choice is left to its owner.
  [[ -d /proc/sys/net/bridge ]] || die "Kubernetes needs br_netfilter: run \`sudo modprobe br_netfilter\`"
}

# Keeps a sweep from meeting a lab that is half made, or two from removing the same one.
lock_labs() {
  mkdir -p "$LABS"
  chmod 700 "$LABS"
  exec 8>"$LABS/.lock"
  flock 8
}

# A lab with an owner is swept once that process has gone. Others stay until they are destroyed.
lab_create() {
  local name=$1 owner=
  check_name "$name"
  case $#:${2:-} in
    1:) ;;
    3:--owner) owner=$(process_record "$3") || die "there is no process $3" ;;
    *) usage ;;
  esac
  lab_check
  lab_sweep
  LAB=$LABS/$name
  [[ ! -e $LAB ]] || die "there is already a lab called $name"
  mkdir -p "$LAB"/{hosts,home}
  if [[ $owner ]]; then echo "$owner" >"$LAB/owner.pid"; fi
  cut -c-8 /proc/sys/kernel/random/uuid >"$LAB/id"
  ssh-keygen -q -t ed25519 -N '' -C '' -f "$LAB/id_ed25519"
  network_create
  echo "$LAB"
}

remove_lab() {
  local hosts
  mapfile -t hosts < <(lab_hosts)
  each_host host_off "${hosts[@]}"
  process_kill "$LAB/router.pid"
  process_kill "$LAB/balancer.pid"
  process_kill "$LAB/network.pid"
  # The small files go last, so that an interrupted removal is still known for what it is.
  rm -rf --one-file-system "$LAB/hosts" "$LAB"
}

lab_destroy() {
  local name
  lock_labs
  for name; do
    check_name "$name"
    LAB=$LABS/$name
    if [[ -d $LAB ]]; then remove_lab; fi
  done
}

lab_sweep() {
  lock_labs
  for LAB in "$LABS"/*; do
    if [[ -e $LAB/owner.pid ]] && ! process_alive "$LAB/owner.pid"; then
      echo "lab: removing ${LAB##*/}, whose owner has gone" >&2
      remove_lab
    fi
  done
}

lab_list() {
  local power
  for LAB in "$LABS"/*; do
    echo "${LAB##*/}"
    for HOST in "$LAB"/hosts/*; do
      if process_alive "$HOST/init.pid"; then power=on; else power=off; fi
      printf '  %-12s %-17s %s\n' "${HOST##*/}" "$(public_address)" "$power"
    done
  done
}
