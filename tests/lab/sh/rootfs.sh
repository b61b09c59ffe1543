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
    iproute2 iptables nftables conntrack ethtool socat haproxy keepalived containerd runc docker.io busybox-static
  )
  debian "$DEBIAN_KEYRING" --variant=minbase --include="${packages[*]}" \
    --dpkgopt=force-unsafe-io bookworm "$root"

  chroot "$root" systemctl --quiet disable containerd docker.service docker.socket haproxy keepalived nftables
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

# Debian 13 as a provider would deliver it: systemd, sshd and sudo, and none of the packages that
# kpush asks for. The entry holds `root`, and `packages`, an apt repository that has those.
trixie() {
  local bookworm
  bookworm=$(rootfs)
  cached trixie "$(declare -f debian debian_13 index_packages)" build_trixie "$bookworm"
}

# Debian 13 with those packages, and with what hardened hosts have. None of that is switched on.
hardened() {
  local bookworm
  bookworm=$(rootfs)
  cached hardened "$(declare -f debian debian_13)" build_hardened "$bookworm"
}

# debian_13 ROOT BOOKWORM ARGUMENT...: Debian 12's keyring knows trixie even where the machine's is too old.
debian_13() {
  local root=$1 bookworm=$2
  debian "$bookworm$DEBIAN_KEYRING" --variant=apt --include='systemd-sysv dbus mount openssh-server procps sudo' \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "${@:3}" trixie "$root"
  # The same units are masked as on Debian 12, and for the same reasons.
  find "$bookworm/etc/systemd/system" -maxdepth 1 -lname /dev/null -exec cp -P -t "$root/etc/systemd/system" {} +
  rm -f "$root"/usr/lib/sysctl.d/* "$root"/etc/ssh/ssh_host_* "$root/var/lib/dbus/machine-id"
  chroot "$root" useradd --create-home --shell /bin/bash --password '*' ops
  cp -p "$bookworm/etc/sudoers.d/ops" "$root/etc/sudoers.d"
}

build_hardened() {
  debian_13 "$1" "$3" --include='conntrack curl haproxy iproute2 iptables kmod firewalld ufw sudo-rs rust-coreutils'
  chroot "$1" systemctl --quiet disable haproxy firewalld
}

build_trixie() {
  local root=$1/root repository=$1/packages bookworm=$3
  local wanted='conntrack curl haproxy iproute2 iptables kmod'
  mkdir "$repository"
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  debian_13 "$root" "$bookworm" \
    --customize-hook='rm -f "$1"/var/cache/apt/archives/*.deb' \
    --customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get -qq --download-only install $wanted" \
    --customize-hook="sync-out /var/cache/apt/archives ${repository@Q}"
  rm -rf "$repository"/{lock,partial}
  (cd "$repository" && index_packages >Packages)
}

index_packages() {
  local file
  for file in *.deb; do
    # apt would take the %3a of an epoch for a colon.
    if [[ $file == *%* ]]; then mv "$file" "${file//%/_}" && file=${file//%/_}; fi
    dpkg-deb --field "$file"
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' "$file" "$(wc -c <"$file")" "$(sha256sum <"$file" | cut -c-64)"
  done
}
