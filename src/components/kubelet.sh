# shellcheck shell=sh
# Removes what the kubelet and kube-proxy leave on a host. host/wipe.sh has the functions that this calls.

wipe_pods() {
  empty /var/lib/kubelet /var/log/pods /var/log/containers || return
  drop_rules KUBE- kpush && drop_rules CNI-HOSTPORT- kpush && drop_rules CNI-DN- kpush || return
  forget_network cni-loopback && rm -f /etc/kubernetes/kubelet-joining.env || return
  plugins=/usr/libexec/kubernetes/kubelet-plugins
  remove_if_empty /etc/kubernetes/manifests $plugins/volume/exec $plugins/volume $plugins ${plugins%/*}
}

# Has kube-proxy remove its rules, of whichever mode, and leave the kubelet's. It also fails over modes that this kernel
# lacks, so the result is judged by the rules that are left. A rerun may find the program gone, and the rules with it.
drop_service_rules() {
  command -v kube-proxy >/dev/null || return 0
  timeout 120 kube-proxy --cleanup </dev/null && return
  ! iptables-save 2>/dev/null | grep -q '^-A .*KUBE-SERVICES' || fail "kube-proxy could not remove its rules"
}
