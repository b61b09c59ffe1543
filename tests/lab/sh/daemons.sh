# shellcheck shell=bash
# Images around a network's daemon that the caller has, with the shell, iptables and ipset of upstream's.

# daemon NAME PROGRAM PATH: prints the path of an archive of kpush.test/NAME:lab, which starts PROGRAM at PATH.
daemon() {
  local root folder
  root=$(rootfs)
  folder=$(cached "$1-image" "$(sha256sum <"$2" && declare -f add_image pack image_name)" build_daemon "$@" "$root")
  echo "$folder/image.tar"
}

build_daemon() {
  local out=$1 scratch=$2 name=$3 program=$4 path=$5 root=$6 files=$2/files link image
  mkdir "$scratch/archive"
  debian "$root$DEBIAN_KEYRING" --variant=extract --include=dash,iptables,ipset bookworm "$files"
  rm -rf --one-file-system "${files:?}"/{dev,var,usr/share}
  install -D "$program" "$files$path"
  for link in iptables{,-restore,-save} ip6tables{,-restore,-save}; do ln -s xtables-nft-multi "$files/usr/sbin/$link"; done
  image=$(add_image "$scratch/archive" "$name" "$files" "{\"Env\":[\"PATH=/usr/sbin:/sbin\"],\"Entrypoint\":[\"$path\"]}")
  echo "[$image]" >"$scratch/archive/manifest.json"
  (cd "$scratch/archive" && pack --file "$out/image.tar" -- *)
}
