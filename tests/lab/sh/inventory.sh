# shellcheck shell=bash
# An inventory for all of a lab's hosts. Every line is one `dotted.key = value`, so that a test
# can replace a setting, or a shell append one, without parsing TOML.

# What a lab uses unless a test asks for something else.
KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.5.16
CNI_VERSION=1.3.0

# ranges FAMILIES KEY IPV4 IPV6
ranges() {
  case $1 in
    ipv4) echo "network.$2 = \"$3\"" ;;
    ipv6) echo "network.$2 = \"$4\"" ;;
    dual) echo "network.$2 = [\"$3\", \"$4\"]" ;;
  esac
}

inventory() {
  local masters='' workers='' two_networks=false families=ipv4 entry kubernetes etcd cni archive
  kubernetes=$(program kubernetes "$KUBERNETES_VERSION")
  etcd=$(program etcd "$ETCD_VERSION")
  cni=$(program cni-plugins "$CNI_VERSION")
  archive=$(images)
  for HOST in "$LAB"/hosts/*; do
    entry="{ name = \"${HOST##*/}\", address = \"$(public_address)\" }"
    if [[ ${HOST##*/} == m* ]]; then masters+=${masters:+, }$entry; else workers+=${workers:+, }$entry; fi
    if [[ -e $HOST/private ]]; then two_networks=true; fi
    if has_ipv6 && [[ $families != ipv6 ]]; then families=$(<"$HOST/families"); fi
  done

  cat <<TOML
cluster.name = "lab"
cluster.kubernetes = "$KUBERNETES_VERSION"
network.engine = "routes"
# kube-router is not packaged.
network.policy = false
ssh.user = "root"
ssh.key = "$LAB/id_ed25519"
ssh.known_hosts = "$LAB/known_hosts"
ssh.host_keys = "strict"
masters.hosts = [$masters]
TOML
  if [[ $workers ]]; then echo "pools.web.hosts = [$workers]"; else echo 'masters.schedulable = true'; fi
  if [[ $families != ipv4 ]]; then
    ranges "$families" pods 10.244.0.0/16 fd00:10:244::/56
    ranges "$families" services 10.96.0.0/12 fd00:10:96::/112
  fi
  if $two_networks; then ranges "$families" nodes "$PRIVATE.0/24" "$PRIVATE6:/64"; fi
  cat <<TOML
artifacts.kubernetes = { path = "$kubernetes" }
artifacts.etcd = { version = "$ETCD_VERSION", path = "$etcd" }
artifacts.cni-plugins = { version = "$CNI_VERSION", path = "$cni" }
artifacts.containerd = "host"
artifacts.runc = "host"
artifacts.crictl = "host"
images.pause = "$(image_name pause)"
images.coredns = "$(image_name coredns)"
images.check = "$(image_name busybox)"
images.preload = ["$archive"]
# The connection table and the disk are the machine's, and that disk may be nearly full.
components.kube-proxy.config.conntrack.maxPerCore = 0
components.kubelet.config.evictionHard = { "memory.available" = "10Mi", "nodefs.available" = "10Mi", "imagefs.available" = "10Mi" }
components.kubelet.config.imageGCHighThresholdPercent = 100
components.kubelet.config.imageGCLowThresholdPercent = 99
TOML
}
