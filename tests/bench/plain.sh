#!/bin/bash
# plain.sh IMAGES SSH-OPTION...: the least that makes bare hosts Ready, as a baseline. Its folder has
# ADDRESS.tar for each host, with the programs and the finished configuration; the first is the master.
set -euo pipefail
images=$1
shift
options=("$@" -oControlMaster=auto -oControlPath=%h.socket -oControlPersist=60)
addresses=()
for archive in *.tar; do addresses+=("${archive%.tar}"); done
master=${addresses[0]}
kubectl='kubectl --kubeconfig /etc/kubernetes/admin.conf'

# shellcheck source=tests/bench/hosts.sh
source "$(dirname "$0")/hosts.sh"

prepare() {
  on "$1" 'tar -C / -x; sysctl -q --system; systemctl daemon-reload' <"$1.tar"
  if [[ $1 == "$master" ]]; then on "$1" 'systemctl -q enable --now etcd kube-apiserver'; fi
  on "$1" 'systemctl -q enable --now containerd kpush-routes; ctr -n k8s.io images import - >/dev/null' <"$images"
}

start() {
  if [[ $1 == "$master" ]]; then more='kube-controller-manager kube-scheduler'; else more=; fi
  on "$1" "systemctl -q enable --now kpush-haproxy kubelet kube-proxy $more"
}

hang_up() { ssh "${options[@]}" -q -O exit "$1"; }

each prepare "${addresses[@]}"
on "$master" "until $kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.2; done"
each start "${addresses[@]}"
on "$master" "until [ \"\$($kubectl get nodes 2>/dev/null | grep -cw Ready)\" = ${#addresses[@]} ]; do sleep 0.2; done"
each hang_up "${addresses[@]}"
