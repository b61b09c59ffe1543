# shellcheck shell=bash
# The images of a control plane, named and laid out as upstream's are: the programs are in /usr/local/bin, and there is no shell.

IMAGE_REPOSITORY=kpush.test

# control_plane KUBERNETES ETCD: prints the path of an archive of all five. Beside it is kube-proxy.tar, for workers.
control_plane() {
  local root kubernetes etcd folder
  root=$(rootfs)
  kubernetes=$(program kubernetes "$1")
  etcd=$(program etcd "$2")
  folder=$(cached "control-plane-$1-$2" "$(declare -f add_image pack add_program add_libraries add_firewall_tools)" \
    build_control_plane "$root" "$kubernetes" "v$1" "$etcd" "$2-0")
  echo "$folder/control-plane.tar"
}

# add_libraries FILES ROOT PROGRAM: copies the libraries that ROOT's PROGRAM needs, if it needs any.
add_libraries() {
  local library
  for library in $(chroot "$2" ldd "$3" 2>/dev/null | grep -o '/[^ ]*'); do
    install -D "$2$(chroot "$2" realpath "$library")" "$1$library"
  done
}

# add_program FILES PROGRAM. conda-forge's programs need the loader, and Debian's etcd the C library too. They get the machine's.
add_program() {
  local loader
  install -D "$2" "$1/usr/local/bin/${2##*/}"
  loader=$(readelf --program-headers "$2" 2>/dev/null | sed -n 's/.*interpreter: \(.*\)]/\1/p')
  if [[ $loader ]]; then install -D "$loader" "$1$loader"; fi
  add_libraries "$1" / "$2"
}

# add_firewall_tools FILES ROOT
add_firewall_tools() {
  local files=$1 root=$2 tool extensions=("$2"/usr/lib/*/xtables)
  for tool in xtables-nft-multi conntrack nft; do
    install -D "$root/usr/sbin/$tool" "$files/usr/sbin/$tool"
    add_libraries "$files" "$root" "/usr/sbin/$tool"
  done
  for tool in ip{,6}tables{,-restore,-save}; do ln -s xtables-nft-multi "$files/usr/sbin/$tool"; done
  (cd "$root" && cp -a --parents ".${extensions[0]#"$root"}" etc/protocols "$files")
  add_libraries "$files" "$root" "${extensions[0]#"$root"}/libxt_statistic.so"
}

build_control_plane() {
  local out=$1 scratch=$2 root=$3 kubernetes=$4 tag=$5 etcd=$6 etcd_tag=$7 name manifests
  local archive=$scratch/archive config='{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}'
  mkdir "$archive"
  for name in kube-{apiserver,controller-manager,scheduler,proxy}; do add_program "$scratch/$name" "$kubernetes/$name"; done
  for name in etcd etcdctl; do add_program "$scratch/etcd" "$etcd/$name"; done
  # Last, so that its loader and its C library are of one release.
  add_firewall_tools "$scratch/kube-proxy" "$root"
  for name in kube-{apiserver,controller-manager,scheduler,proxy} etcd; do install -d -m 1777 "$scratch/$name/tmp"; done

  # shellcheck disable=SC2317 # add_image calls it.
  image_name() { if [[ $1 == etcd ]]; then echo "$IMAGE_REPOSITORY/etcd:$etcd_tag"; else echo "$IMAGE_REPOSITORY/$1:$tag"; fi; }
  manifests=$(add_image "$archive" kube-proxy "$scratch/kube-proxy" "$config")
  echo "[$manifests]" >"$archive/manifest.json"
  (cd "$archive" && pack --file "$out/kube-proxy.tar" -- *)
  for name in kube-{apiserver,controller-manager,scheduler} etcd; do
    manifests+=,$(add_image "$archive" "$name" "$scratch/$name" "$config")
  done
  echo "[$manifests]" >"$archive/manifest.json"
  (cd "$archive" && pack --file "$out/control-plane.tar" -- *)
}
