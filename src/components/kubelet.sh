# shellcheck shell=sh
# Removes what the kubelet and kube-proxy leave on a host. host/wipe.sh and proxy.sh have the functions that this calls.

wipe_pods() {
  empty /var/lib/kubelet /var/log/pods /var/log/containers || return
  drop_service_rules || return
  drop_rules KUBE- kpush && drop_rules CNI-HOSTPORT- kpush && drop_rules CNI-DN- kpush || return
  forget_network cni-loopback && rm -f /etc/kubernetes/kubelet-joining.env || return
  plugins=/usr/libexec/kubernetes/kubelet-plugins
  remove_if_empty /etc/kubernetes/manifests $plugins/volume/exec $plugins/volume $plugins ${plugins%/*}
}
