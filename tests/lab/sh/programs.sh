# shellcheck shell=bash
# Real releases, each as a folder of programs that an inventory can name as an artifact's path.
# They come from conda-forge and Debian where micromamba is on PATH, and otherwise from upstream
# through `kpush fetch`. $KPUSH is the kpush to run.

have_conda() { command -v micromamba >/dev/null; }

# conda-forge has no newer CoreDNS.
coredns_version() { if have_conda; then echo 1.8.4; else echo 1.12.1; fi; }

programs_in() {
  case $1 in
    kubernetes) echo kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl ;;
    etcd) echo etcd etcdctl ;;
    cni-plugins) echo bridge host-local loopback portmap macvlan tuning ;;
    containerd) echo containerd containerd-shim-runc-v2 ctr ;;
    hyperkube | kubeadm | coredns | runc | helm | tofu | traefik) echo "$1" ;;
    *) die "no release is called $1" ;;
  esac
}

# program NAME VERSION. The version `debian` takes containerd or runc out of the root filesystem, and
# `trixie` or `sid` takes whichever release that Debian has.
program() {
  local name=$1 version=$2 files source root=
  [[ $version =~ ^[0-9a-z.]+$ ]] || die "$version is not a version"
  files=$(programs_in "$name")
  if [[ $version == debian ]]; then
    source=from_rootfs root=$(rootfs)
  elif [[ $version == trixie || $version == sid ]]; then
    source=from_suite root=$(rootfs)
  elif ! have_conda; then
    source=from_upstream
  elif [[ $name-$version == etcd-3.5.* ]]; then
    source=from_trixie root=$(rootfs)
  else
    source=from_conda
  fi
  cached "$name-$version" "$(declare -f "$source" collect)" build_program \
    "$source" "$name" "$version" "$root" "$files"
}

build_program() {
  local out=$1 scratch=$2 source=$3 name=$4 version=$5 root=$6 files=$7
  "$source"
}

# The functions below see build_program's variables.

# Copies each of the release's programs from the first of these folders that has it.
collect() {
  local file folder
  for file in $files; do
    for folder; do
      if [[ -f $folder/$file ]]; then
        install "$folder/$file" "$out/$file"
        continue 2
      fi
    done
    die "$name $version has no $file"
  done
}

from_rootfs() { collect "$root/usr/libexec" "$root/usr/bin"; }

from_conda() {
  local packages=("$name==$version")
  case $name in
    kubernetes) packages=(kubernetes-{server,node,client}"==$version") ;;
    hyperkube) packages=("kubernetes==$version") ;;
    kubeadm) packages=("kubernetes-node==$version") ;;
    helm) packages=("kubernetes-helm==$version") ;;
    tofu) packages=("opentofu==$version") ;;
  esac
  micromamba create --quiet --yes --no-deps --root-prefix "$scratch/mamba" --prefix "$scratch/env" \
    --override-channels --channel conda-forge "${packages[@]}"
  collect "$scratch/env/lib/cni" "$scratch/env/bin"
}

# The root filesystem's keyring knows trixie even where the machine's is too old.
from_trixie() {
  debian "$root$DEBIAN_KEYRING" --variant=extract --include=etcd-server,etcd-client trixie "$scratch/trixie"
  collect "$scratch/trixie/usr/bin"
  [[ $("$out/etcd" --version) == "etcd Version: $version"$'\n'* ]] ||
    die "Debian trixie's etcd is not $version"
}

from_suite() {
  local debs=$name
  case $name in
    etcd) debs=etcd-server,etcd-client ;;
    cni-plugins) debs=containernetworking-plugins ;;
  esac
  # sid's index is good for a week, which a mirror that is a snapshot outlasts. Its signature is still checked.
  debian "$root$DEBIAN_KEYRING" --aptopt='Acquire::Check-Valid-Until false' --variant=extract --include="$debs" \
    "$version" "$scratch/root"
  collect "$scratch/root/usr/lib/cni" "$scratch/root/usr/bin"
}

from_upstream() {
  local kubernetes=$KUBERNETES_VERSION arch url='' artifact="$name = { version = \"$version\" }"
  arch=$(dpkg --print-architecture)
  case $name in
    kubernetes) kubernetes=$version artifact= ;;
    coredns) url='https://github.com/coredns/coredns/releases/download/v{version}/coredns_{version}_linux_{arch}.tgz' ;;
    helm) url='https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz' ;;
    tofu) url='https://github.com/opentofu/opentofu/releases/download/v{version}/tofu_{version}_linux_{arch}.tar.gz' ;;
    traefik) url='https://github.com/traefik/traefik/releases/download/v{version}/traefik_v{version}_linux_{arch}.tar.gz' ;;
    hyperkube | kubeadm) url="https://dl.k8s.io/release/v{version}/bin/linux/{arch}/$name" ;;
  esac
  # kpush fetches an artifact that it does not know only if a playbook installs it.
  if [[ $url ]]; then
    artifact="$name = { version = \"$version\", url = \"$url\" }"
    mkdir "$scratch/playbooks"
    cat >"$scratch/playbooks/lab-$name.toml" <<TOML
phase = "custom"
[[artifacts]]
artifact = "$name"
path = "/usr/local/bin/$name"
TOML
  fi
  cat >"$scratch/kpush.toml" <<TOML
cluster = { name = "fetch", kubernetes = "$kubernetes" }
network = { engine = "routes", cni_plugins = ["macvlan", "tuning"] }
masters.hosts = [{ name = "m1", address = "$PUBLIC.11" }]
[artifacts]
$artifact
TOML
  "${KPUSH:-kpush}" fetch -i "$scratch/kpush.toml" --arch "$arch" --out "$scratch/fetched"
  collect "$scratch/fetched/$arch/$name"
}
