# shellcheck shell=bash
# A hyperkube image laid out as upstream's were, for kpush to take its programs from.

# Prints a folder with the archive, image.tar, and a kubectl for the operator.
hyperkube() {
  local programs cni
  programs=$(program hyperkube "$1")
  cni=$(program cni-plugins "$CNI_VERSION")
  cached "hyperkube-image-$1" "$(declare -f add_image pack image_name)" build_hyperkube "$programs/hyperkube" "$cni"
}

build_hyperkube() {
  local out=$1 scratch=$2 hyperkube=$3 cni=$4 image
  mkdir -p "$scratch/archive" "$scratch/files/opt/cni/bin"
  install "$hyperkube" "$scratch/files/hyperkube"
  install "$cni"/* "$scratch/files/opt/cni/bin"
  image=$(add_image "$scratch/archive" hyperkube "$scratch/files" '{"Entrypoint":["/hyperkube"]}')
  echo "[$image]" >"$scratch/archive/manifest.json"
  (cd "$scratch/archive" && pack --file "$out/image.tar" -- *)
  ln -s "$hyperkube" "$out/kubectl"
}
