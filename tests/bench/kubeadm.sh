#!/bin/bash
# kubeadm.sh install|add|upgrade VERSION SSH-OPTION...: the real kubeadm, driven as a careful script would, as a baseline.
# MASTERS, WORKERS and, for `add`, NEW have the hosts' addresses. The folder VERSION has the archives that installers.py
# makes. With PACKED=.gz their compressed copies are sent, as packages and registries would have them.
set -euo pipefail
shopt -s inherit_errexit
job=$1 version=$2
shift 2
options=("$@" -oControlMaster=auto -oControlPath=%h.socket -oControlPersist=600 '-oCiphers=^aes128-gcm@openssh.com')
read -ra masters <<<"${MASTERS:?}"
read -ra workers <<<"${WORKERS:?}"
first=${masters[0]}
everyone=("${masters[@]}" "${workers[@]}" ${NEW:+"$NEW"})
kubectl='kubectl --kubeconfig /etc/kubernetes/admin.conf'
# Several masters are reached through a balancer on each host, since one at the operator's seat would be across the link.
if ((${#masters[@]} > 1)); then endpoint=127.0.0.1:6444; else endpoint=$first:6443; fi
# The hosts are thrown away, and have no route out.
token=abcdef.0123456789abcdef
certificate_key=$(printf %064d 1)
registration='nodeRegistration: { imagePullPolicy: Never, ignorePreflightErrors: [SystemVerification, NumCPU, Mem] }'

# shellcheck source=tests/bench/hosts.sh
source "$(dirname "$0")/hosts.sh"

is_master() { [[ " $MASTERS " == *" $1 "* ]]; }

# send ADDRESS ARCHIVE COMMAND
send() { on "$1" "${PACKED:+gzip -d | }{ $3; }" <"$version/$2.tar${PACKED:-}"; }

import() { send "$1" "$2" 'ctr -n k8s.io images import - >/dev/null'; }

import_own() { if is_master "$1"; then import "$1" control-plane; else import "$1" kube-proxy; fi; }

# Each host's pod range follows from its address, so routes need not wait for the controller manager.
range() { echo "10.244.${1##*.}.0/24"; }

route() {
  local peer
  for peer in "${everyone[@]}"; do
    [[ $peer == "$1" ]] || echo "route replace $(range "$peer") via $peer"
  done | on "$1" 'ip -batch -'
}

balance() {
  local master
  {
    printf '%s\n' defaults 'mode tcp' 'timeout connect 2s' 'timeout client 1h' 'timeout server 1h' 'option redispatch 1' \
      'listen api' "bind $endpoint" 'option httpchk GET /readyz'
    for master in "${masters[@]}"; do echo "server $master $master:6443 check check-ssl verify none inter 2s downinter 250ms rise 1"; done
  } | on "$1" 'cat >/etc/haproxy/haproxy.cfg; systemctl -q enable --now haproxy'
}

start_runtime() {
  send "$1" settings 'tar -C / -x; sysctl -q --system; systemctl -q enable kubelet; systemctl -q enable --now containerd'
  route "$1"
  if ((${#masters[@]} > 1)); then balance "$1"; fi
}

prepare() {
  { send "$1" programs 'tar -C / -x' && send "$1" plugins 'tar -C / -x' && import "$1" images; } &
  import_own "$1"
  wait $!
}

give_kubectl() { send "$first" kubectl 'tar -C / -x'; }

init() {
  local upload=
  if ((${#masters[@]} > 1)); then upload=--upload-certs; fi
  on "$first" "cat >kubeadm.yaml; kubeadm init --config kubeadm.yaml $upload --skip-phases addon/coredns" <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{ token: "$token" }]
certificateKey: "$certificate_key"
$registration
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$version
controlPlaneEndpoint: "$endpoint"
# The kind of key that kpush makes. RSA's take seconds longer.
encryptionAlgorithm: ECDSA-P256
imageRepository: kpush.test
dns: { imageTag: lab }
etcd: { local: { imageTag: $ETCD-0 } }
networking: { podSubnet: 10.244.0.0/16 }
controllerManager: { extraArgs: [{ name: allocate-node-cidrs, value: "false" }] }
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The disk and the connection table are the machine's, as in kpush's inventory.
evictionHard: { memory.available: 10Mi, nodefs.available: 10Mi, imagefs.available: 10Mi }
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: { maxPerCore: 0 }
YAML
}

# The lab's CoreDNS may be too old for `disable`.
add_dns() {
  on "$first" "kubeadm init phase addon coredns --config kubeadm.yaml --print-manifest | sed '/^ *disable /d' | $kubectl create -f -"
}

# A node gets its network once kube-proxy has its rules, so that no CoreDNS starts without them and sits out a dial of 30 s.
connect() {
  on "$1" 'until iptables -t nat -S KUBE-SERVICES 2>/dev/null | grep -q 10.96.0.1/; do sleep 0.2; done
    cat >/etc/cni/net.d/new; mv /etc/cni/net.d/new /etc/cni/net.d/10-bridge.conflist' <<JSON
{ "cniVersion": "1.0.0", "name": "pods", "plugins": [
  { "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
    "ipam": { "type": "host-local", "subnet": "$(range "$1")" } },
  { "type": "portmap", "capabilities": { "portMappings": true } }
] }
JSON
}

join() {
  local role=
  if is_master "$1"; then role="controlPlane: { certificateKey: \"$certificate_key\" }"; fi
  connect "$1" &
  on "$1" 'cat >kubeadm.yaml; kubeadm join --config kubeadm.yaml' <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: { bootstrapToken: { apiServerEndpoint: "$endpoint", token: "$token", unsafeSkipCAVerification: true } }
$registration
$role
YAML
  wait $!
}

# A join that comes before the token's signature sits out five seconds.
await_signature() {
  on "$first" "until curl -sk https://127.0.0.1:6443/api/v1/namespaces/kube-public/configmaps/cluster-info | grep -q jws-kubeconfig; do sleep 0.2; done"
}

prepare_and_join() {
  start_runtime "$1"
  prepare "$1"
  until [[ -e founded ]]; do sleep 0.05; done
  join "$1"
}

await_nodes() { on "$first" "$kubectl wait --for=condition=Ready --timeout=5m nodes --all"; }

# The first master has the link to itself, and the others get their programs while it starts.
install() {
  rm -f founded
  start_runtime "$first"
  prepare "$first"
  each prepare_and_join "${everyone[@]:1}" &
  local others=$!
  give_kubectl &
  init
  wait $!
  { add_dns && connect "$first"; } &
  await_signature
  touch founded
  wait $!
  wait "$others"
  await_nodes
}

add() {
  each route "${masters[@]}" "${workers[@]}" &
  local routes=$!
  prepare_and_join "$NEW"
  wait "$routes"
  await_nodes
}

stage() {
  # This opens the connection that the two transfers share.
  on "$1" true
  send "$1" programs "mkdir -p /usr/bin/.next; tar -C /usr/bin/.next --strip-components=2 -x; mv /usr/bin/.next/kubeadm /usr/bin" &
  import_own "$1"
  wait $!
}

# The checks before an upgrade pull images and run one that the lab lacks. etcd and CoreDNS keep their versions, as with kpush.
upgrade_node() { on "$1" 'kubeadm upgrade node --etcd-upgrade=false --skip-phases preflight,addon/coredns'; }

# An API server that has just restarted refuses requests until it has read its roles.
insist() { on "$first" "for try in 1 2 3 4 5; do $kubectl $1 && exit; sleep 1; done; exit 1"; }

replace_kubelet() {
  local name
  name=$(on "$1" hostname)
  insist "drain $name --ignore-daemonsets"
  on "$1" 'mv /usr/bin/.next/kubelet /usr/bin; systemctl restart kubelet'
  insist "wait --timeout=5m --for=jsonpath={.status.nodeInfo.kubeletVersion}=v$version node/$name"
  insist "wait --timeout=5m --for=condition=Ready node/$name"
  insist "uncordon $name"
}

# One node is out at a time, as by kpush's default.
upgrade() {
  local address
  stage "$first"
  { each stage "${everyone[@]:1}" && give_kubectl; } &
  on "$first" "kubeadm upgrade apply v$version --yes --etcd-upgrade=false --skip-phases preflight,addon/coredns"
  wait $!
  each upgrade_node "${workers[@]}" &
  for address in "${masters[@]:1}"; do upgrade_node "$address"; done
  wait $!
  for address in "${everyone[@]}"; do replace_kubelet "$address"; done
  insist 'rollout status --timeout=5m -n kube-system daemonset/kube-proxy'
}

hang_up() { ssh "${options[@]}" -q -O exit "$1" || true; }

trap 'each hang_up "${everyone[@]}"' EXIT
"$job"
