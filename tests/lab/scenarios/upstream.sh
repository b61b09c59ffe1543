#!/bin/bash
# upstream.sh ROOT KUBERNETES CNI-PLUGINS ETCD VERSION CONTAINERD VERSION RUNC VERSION CRICTL
# Lays the programs in those folders out under ROOT, with the paths and checksum files of upstream's releases.
set -euo pipefail
root=$1 kubernetes=$2 plugins=$3 etcd=$4 etcd_version=$5 containerd=$6 containerd_version=$7 runc=$8 runc_version=$9
arch=$(dpkg --print-architecture)

enter() { mkdir -p "$root/$1" && cd "$root/$1"; }

# pack ARCHIVE FOLDER PREFIX
pack() { tar --create --directory "$2" --transform "s|^\.|$3|" . | gzip --fast >"$1"; }

enter "release/v1.34.3/bin/linux/$arch"
for path in "$kubernetes"/*; do
  ln -s "$path" .
  sha256sum <"$path" | cut -c-64 >"${path##*/}.sha256"
done
echo v1.34.3 >"$root/release/stable-1.34.txt"

enter containernetworking/plugins/releases/download/v1.9.1
name=cni-plugins-linux-$arch-v1.9.1.tgz
pack "$name" "$plugins" .
sha256sum "$name" >"$name.sha256"

enter "etcd-io/etcd/releases/download/v$etcd_version"
name=etcd-v$etcd_version-linux-$arch
pack "$name.tar.gz" "$etcd" "$name"
sha256sum "$name.tar.gz" >SHA256SUMS

enter "containerd/containerd/releases/download/v$containerd_version"
name=containerd-static-$containerd_version-linux-$arch.tar.gz
pack "$name" "$containerd" bin
sha256sum "$name" >"$name.sha256sum"

enter "opencontainers/runc/releases/download/v$runc_version"
ln -s "$runc/runc" "runc.$arch"
sha256sum "runc.$arch" >runc.sha256sum

enter kubernetes-sigs/cri-tools/releases/download/v1.36.0
name=crictl-v1.36.0-linux-$arch.tar.gz
install -D "${10}" files/crictl
pack "$name" files .
sha256sum <"$name" | cut -c-64 >"$name.sha256"
