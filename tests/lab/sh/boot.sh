# shellcheck shell=bash
# From a folder to a running systemd, in three stages: supervise, power, boot.
# What the kernel does not divide by namespace is replaced by a private copy or taken away.

# Loading modules, setting the clock, raw devices and security policy would reach the machine.
DROPPED_CAPABILITIES=-sys_module,-sys_time,-sys_rawio,-mac_admin,-mac_override,-audit_control,-syslog

# Stays outside the host and plays its firmware: a host that reboots itself is booted again.
host_supervise() {
  local status
  cd /
  process_record $$ >"$HOST/supervisor.pid"
  # The provider's lock on this host was held until now, so that no second supervisor could start.
  exec 7>&-
  cgroup_prepare
  while true; do
    status=0
    "$SELF" power "${LAB##*/}" "${HOST##*/}" || status=$?
    cgroup_release
    network_leave
    # reboot(2) in a PID namespace ends its first process with SIGHUP.
    ((status == 128 + 1)) || break
  done
}

# Runs twice: outside the host, and then as its first process. The unshare that waits outside must stay
# out of the host's cgroup, since under v2 a cgroup with a process of its own hands no controller down.
host_power() {
  if (($$ != 1)); then
    process_record $$ >"$HOST/power.pid"
    exec unshare --ipc --mount --net --pid --uts --propagation private --kill-child \
      "$SELF" power "${LAB##*/}" "${HOST##*/}"
  fi
  cgroup_enter
  exec unshare --cgroup "$SELF" boot "${LAB##*/}" "${HOST##*/}"
}

host_boot() {
  local root=$HOST/root options=()
  # Debian 13's systemd takes cgroup v1 only when it is told to.
  if [[ $(cgroup_version) == 1 ]]; then
    options=(systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1)
  fi
  # /proc is still the machine's, so this is the id by which the machine knows us.
  local stat
  read -r stat </proc/self/stat
  process_record "${stat%% *}" >"$HOST/init.pid"
  network_join
  mount_disk "$root"
  [[ -e $HOST/disk/installed ]] || personalise "$root"
  mount_devices "$root/dev"
  mount -t sysfs -o ro sysfs "$root/sys"
  cgroup_mount "$root/sys/fs/cgroup"
  mount -t proc proc "$root/proc"
  shield_kernel "$root/proc" "$root/dev/.lab"

  cd "$root" || exit
  pivot_root . mnt
  PATH=/usr/sbin:/usr/bin
  umount --lazy /mnt
  mount --make-rshared /
  exec setpriv --bounding-set "$DROPPED_CAPABILITIES" env -i container=kpush-lab /sbin/init "${options[@]}"
}

mount_disk() {
  local root=$1 disk=$HOST/disk folder
  # `volatile` makes fsync free, so that a busy disk costs etcd no election. Its marker in the
  # work folder guards against a crash of the machine, which no lab survives anyway.
  rm -rf "$disk/work"
  mkdir -p "$root" "$disk"/{changes,work}
  mount -t overlay overlay "$root" \
    -o "volatile,index=off,lowerdir=$(readlink "$HOST/rootfs"),upperdir=$disk/changes,workdir=$disk/work"
  # Container layers are overlays themselves, and need an ordinary filesystem below them.
  for folder in containerd docker kubelet; do
    mkdir -p "$disk/$folder" "$root/var/lib/$folder"
    mount --bind "$disk/$folder" "$root/var/lib/$folder"
  done
}

# What an installer or cloud-init would do.
personalise() {
  local root=$1 name=${HOST##*/} home
  rm -f "$root"/etc/{hostname,resolv.conf,machine-id}
  echo "$name" >"$root/etc/hostname"
  printf '127.0.0.1\tlocalhost\n127.0.1.1\t%s\n' "$name" >"$root/etc/hosts"
  if has_ipv6; then printf '::1\tlocalhost ip6-localhost ip6-loopback\n' >>"$root/etc/hosts"; fi
  if has_ipv4; then echo "nameserver $GATEWAY"; else echo "nameserver $GATEWAY6"; fi >"$root/etc/resolv.conf"
  tr -d - </proc/sys/kernel/random/uuid >"$root/etc/machine-id"
  cp "$HOST"/ssh_host_ed25519_key{,.pub} "$root/etc/ssh"
  for home in "$root/root" "$root/home/ops"; do
    install -d -m 700 "$home/.ssh"
    install -m 600 "$LAB/id_ed25519.pub" "$home/.ssh/authorized_keys"
    chown -R --reference="$home" "$home/.ssh"
  done
  touch "$HOST/disk/installed"
}

# No disks, and the console and the kernel's log lead nowhere.
mount_devices() {
  local dev=$1 name major minor
  mount -t tmpfs -o mode=755 dev "$dev"
  while read -r name major minor; do mknod -m 666 "$dev/$name" c "$major" "$minor"; done <<NODES
null 1 3
console 1 3
kmsg 1 3
zero 1 5
full 1 7
random 1 8
urandom 1 9
tty 5 0
NODES
  mkdir "$dev/pts"
  mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts "$dev/pts"
  ln -s pts/ptmx "$dev/ptmx"
}

# Covers every sysctl outside net/ with an ordinary file, so that a host can write any of them
# and read its own value back. They are copied anew at each boot, as a kernel's would be reset.
shield_kernel() {
  local proc=$1 copies=$2 path name
  mkdir "$copies"
  for path in "$proc"/sys/*; do
    name=${path##*/}
    [[ $name != net ]] || continue
    # Some are write-only, and a few fail when read.
    cp -r --one-file-system "$path" "$copies" 2>/dev/null || true
    mount --bind "$copies/$name" "$path"
  done
  cat /proc/sys/kernel/random/uuid >"$copies/kernel/random/boot_id"
  for name in kernel/hostname kernel/random/uuid; do mount --bind "/proc/sys/$name" "$proc/sys/$name"; done
  # These are under net/, yet on some kernels there is one for all namespaces.
  for path in "$proc"/sys/net/netfilter/nf_conntrack_{max,buckets,expect_max}; do
    [[ -e $path ]] || continue
    cat "$path" >"$copies/${path##*/}"
    mount --bind "$copies/${path##*/}" "$path"
  done
  # `swapoff -a` goes by this list.
  if [[ -e $proc/swaps ]]; then
    head -n 1 "$proc/swaps" >"$copies/swaps"
    mount --bind -o ro "$copies/swaps" "$proc/swaps"
  fi
  if [[ -e $proc/sysrq-trigger ]]; then mount --bind /dev/null "$proc/sysrq-trigger"; fi
}
