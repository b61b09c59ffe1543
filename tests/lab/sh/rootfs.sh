# shellcheck shell=bash
# The Debian root filesystem under every host. Hosts cannot reach a mirror, so it has all the
# packages that kpush asks for, with their services disabled. It holds no key.

DEBIAN_KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

rootfs() {
  cached rootfs "$(declare -f debian && cat "$HERE/sh/runc-unprivileged.sh")" build_rootfs
}

# debian KEYRING ARGUMENT...: mmdebstrap, from its default mirror. The keyring is named because
# Ubuntu's apt does not trust Debian. Its mounts are private, so an interrupted build leaves none.
debian() {
  unshare --mount mmdebstrap --quiet --mode=root --keyring="$1" "${@:2}"
}

build_rootfs() {
  local root=$1 runc
  local packages=(
    systemd systemd-sysv dbus openssh-server sudo ca-certificates curl procps kmod
    iproute2 iptables nftables conntrack ethtool socat haproxy containerd runc docker.io busybox-static
  )
  debian "$DEBIAN_KEYRING" --variant=minbase --include="${packages[*]}" \
    --dpkgopt=force-unsafe-io bookworm "$root"

  chroot "$root" systemctl --quiet disable containerd docker.service docker.socket haproxy nftables
  # The kernel, its devices and its clock belong to the machine.
  chroot "$root" systemctl --quiet mask \
    systemd-modules-load.service systemd-binfmt.service systemd-pstore.service modprobe@.service \
    systemd-random-seed.service systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount \
    dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount getty.target console-getty.service timers.target
  rm -f "$root"/usr/lib/sysctl.d/* "$root"/etc/ssh/ssh_host_* "$root/var/lib/dbus/machine-id"

  chroot "$root" useradd --create-home --shell /bin/bash --password '*' ops
  echo 'ops ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/ops"
  chmod 440 "$root/etc/sudoers.d/ops"

  runc=$(chroot "$root" realpath /usr/sbin/runc)
  mv "$root$runc" "$root/usr/libexec/runc"
  install "$HERE/sh/runc-unprivileged.sh" "$root$runc"
}
