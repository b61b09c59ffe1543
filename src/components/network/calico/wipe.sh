# shellcheck shell=sh
# Removes what Calico leaves on a host. host/wipe.sh has the functions that this calls.

# wipe_engine POD-NETWORK
wipe_engine() {
  drop_links vxlan.calico vxlan-v6.calico /sys/class/net/cali* && drop_rules cali- '"cali:*"' || return
  # The tunnel itself comes with the kernel's module, and cannot be deleted.
  case $1 in
    *.*) if [ -e /sys/class/net/tunl0 ]; then ip -4 address flush dev tunl0 to "$1" || return; fi ;;
  esac
  for name in $(ipset list -name 2>/dev/null); do
    case $name in cali[46]*) ipset destroy "$name" || return ;; esac
  done
  forget_network k8s-pod-network && empty /run/calico /var/lib/calico /var/log/calico /etc/cni/net.d/calico-tls || return
  for file in /etc/cni/net.d/10-calico.conflist /etc/cni/net.d/calico-kubeconfig /opt/cni/bin/calico /opt/cni/bin/calico-ipam; do
    remove $file || return
  done
  remove_if_empty /etc/calico/calico-node /etc/calico
}
