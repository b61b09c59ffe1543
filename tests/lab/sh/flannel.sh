# shellcheck shell=bash
# An image around a flanneld that the caller has, with the hosts' own iptables, which it runs.

# Prints the path of an archive of kpush.test/flannel:lab.
flannel() {
  local root folder
  root=$(rootfs)
  folder=$(cached flannel-image "$(sha256sum <"$1" && declare -f add_image pack image_name)" build_flannel "$1" "$root")
  echo "$folder/image.tar"
}

build_flannel() {
  local out=$1 scratch=$2 flanneld=$3 root=$4 files=$2/files program=/usr/sbin/xtables-nft-multi path image
  mkdir -p "$scratch/archive" "$files/usr/sbin"
  install -D "$flanneld" "$files/opt/bin/flanneld"
  # shellcheck disable=SC2016 # The inner shell expands it.
  chroot "$root" sh -c 'ls "$0" /usr/lib/*/xtables/* /usr/lib/*/libm.so.6; ldd "$0"' "$program" | grep -o '/[^ ]*' |
    while read -r path; do install -D "$root$(chroot "$root" realpath "$path")" "$files$path"; done
  for path in iptables{,-restore,-save} ip6tables{,-restore,-save}; do ln -s "$program" "$files/usr/sbin/$path"; done
  image=$(add_image "$scratch/archive" flannel "$files" '{"Env":["PATH=/usr/sbin"]}')
  echo "[$image]" >"$scratch/archive/manifest.json"
  (cd "$scratch/archive" && pack --file "$out/image.tar" -- *)
}
