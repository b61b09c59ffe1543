# shellcheck shell=bash
# The system of a QEMU guest: Debian 12 with its own kernel and initramfs, and what the lab needs.

# Prints the folder of its root filesystem.
guest() { cached guest "$(declare -f debian)" build_guest; }

build_guest() {
  local packages=(
    linux-image-amd64 systemd-sysv udev dbus kmod zstd
    mmdebstrap iproute2 mount openssh-client procps
  )
  debian "$DEBIAN_KEYRING" --variant=apt --include="${packages[*]}" --dpkgopt=force-unsafe-io bookworm "$1"
}

# guest_disk SYSTEM LAB-FOLDER: writes `disk` into that folder. Its /lab is laid out as in-guest expects.
guest_disk() {
  local folder=$2 root=$2/root
  cp -a --reflink=auto "$1" "$root"
  mkdir "$root/lab"
  cp -R "$HERE" "$root/lab/scripts"
  install "$KPUSH" "$root/lab/kpush"
  copy_lab "$folder" "$root"
  install_job "$root"
  truncate --size 12G "$folder/disk"
  mkfs.ext4 -q -d "$root" "$folder/disk"
  rm -rf --one-file-system "$root"
}

# The guest can build nothing, and the names of cache entries depend on the machine that asks for
# them. So it gets a finished lab, with every entry that the lab's inventory and hosts point to.
copy_lab() {
  local folder=$1 root=$2 seed=$2/lab/seed built=$2/lab/cache/built inventory entry host
  mkdir -p "$seed" "$built"
  cp -a "$folder"/{hosts,known_hosts,id_ed25519{,.pub}} "$seed"
  inventory=$(<"$folder/kpush.toml")
  inventory=${inventory//"$folder"//lab/cache/labs/qemu}
  echo "${inventory//"$CACHE/built"//lab/cache/built}" >"$seed/kpush.toml"
  for host in "$seed"/hosts/*; do
    entry=$(readlink "$host/rootfs")
    ln -sfn "/lab/cache/built/${entry##*/}" "$host/rootfs"
  done
  for entry in "$CACHE"/built/*; do
    if grep -qF "/built/${entry##*/}" "$seed/kpush.toml" <(readlink "$seed"/hosts/*/rootfs); then
      cp -a --reflink=auto "$entry" "$built"
    fi
  done
}

install_job() {
  local root=$1
  echo guest >"$root/etc/hostname"
  # The lab asks its owner for this one module. The rest must load on first use, as it promises.
  echo br_netfilter >"$root/etc/modules-load.d/lab.conf"
  cat >"$root/etc/systemd/system/lab.service" <<UNIT
[Unit]
Wants=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/lab/scripts/in-guest
Environment=HOME=/root TERM=dumb
StandardInput=tty
TTYPath=/dev/ttyS0
UNIT
  # As the default unit it has the console to itself: no login prompt starts.
  cat >"$root/etc/systemd/system/default.target" <<UNIT
[Unit]
Requires=lab.service
UNIT
}
