# shellcheck shell=bash
# A cluster that kpush did not make: the real kubeadm, and all that its owner would do around it.

# Where a host keeps the packages, so that they can be installed again.
HOST_DEBS=/var/cache/apt/archives

# kubeadm [--version VERSION] [--audit] [--encrypt] [HOST...]. The functions below see its variables.
kubeadm() {
  local version=$KUBERNETES_VERSION audit=false encrypt=false endpoint='' name everyone masters=() workers=()
  local packages plane common token certificate_key secret
  while [[ ${1:-} == --* ]]; do
    case $1 in
      --version) version=${2:?} && shift 2 ;;
      --audit) audit=true && shift ;;
      --encrypt) encrypt=true && shift ;;
      *) usage ;;
    esac
  done
  mapfile -t everyone < <(lab_hosts)
  (($#)) || set -- "${everyone[@]}"
  for name; do
    host_open "$name"
    if has_ipv6 || [[ -e $HOST/private ]]; then die "kubeadm's hosts must have one network, with IPv4 alone"; fi
    if [[ $name == m* ]]; then masters+=("$name"); else workers+=("$name"); fi
  done
  ((${#masters[@]})) || die "kubeadm needs a master, which is a host named m*"
  [[ ! -e $LAB/admin.conf ]] || die "kubeadm has already made a cluster of ${LAB##*/}"

  packages=$(debs "$version")
  plane=$(control_plane "$version" "$ETCD_VERSION")
  common=$(images)
  token=$(random_hex 3).$(random_hex 8) certificate_key=$(random_hex 32) secret=$(head -c 32 /dev/urandom | base64)
  ln -sfn "$(program kubernetes "$version")/kubectl" "$LAB/kubectl"

  each_host host_on "${everyone[@]}"
  each_host give_plugins "${everyone[@]}"
  each_host prepare_node "$@"
  if ((${#masters[@]} > 1)); then start_balancer; fi
  each_host kubeadm_init "${masters[0]}"
  edit_corefile
  for name in "${masters[@]:1}"; do each_host kubeadm_join "$name"; done
  each_host kubeadm_join "${workers[@]}"
  for name; do owner_kubectl wait --for=create --timeout=2m "node/$name" >/dev/null; done
  if ((${#workers[@]})); then
    owner_kubectl label nodes "${workers[@]}" node-role.kubernetes.io/web= >&2
  else
    owner_kubectl taint nodes --all node-role.kubernetes.io/control-plane- >&2
  fi
  pod_network
  owner_kubectl wait --for=condition=Ready --timeout=5m nodes --all >&2
  owner_kubectl rollout status --timeout=5m -n kube-system daemonset/kube-proxy deployment/coredns >&2
  echo "$LAB/admin.conf"
}

random_hex() { head -c "$1" /dev/urandom | od -An -v -tx1 | tr -d ' \n'; }

on_host() { (host_exec "$@"); }

# put PATH [MODE]: writes standard input to the host.
# shellcheck disable=SC2016 # The host's shell expands them.
put() { on_host sh -c 'install -D -m "$2" /dev/null "$1" && cat >"$1"' put "$1" "${2:-644}"; }

owner_kubectl() { as_operator "$LAB/kubectl" --kubeconfig "$LAB/admin.conf" --cache-dir "$LAB/kubectl-cache" "$@"; }

install_debs() {
  local name paths=()
  for name; do
    paths+=("$HOST_DEBS/$name.deb")
    put "${paths[-1]}" <"$packages/$name.deb"
  done
  on_host dpkg --install "${paths[@]}" >/dev/null
}

# The pod network is the owner's, so a host that will join later has its plugins too.
give_plugins() {
  on_host systemctl is-system-running --wait >/dev/null
  install_debs kubernetes-cni
}

prepare_node() {
  local archive=${plane%/*}/kube-proxy.tar
  install_debs kubelet kubeadm kubectl
  echo 'net.ipv4.ip_forward = 1' | put /etc/sysctl.d/k8s.conf
  on_host sysctl --quiet --load /etc/sysctl.d/k8s.conf
  # As most guides have it: the whole default file, with a few lines changed. The last is this owner's own.
  on_host containerd config default | sed -e 's/\(SystemdCgroup =\).*/\1 true/' \
    -e "s|\(sandbox_image =\).*|\1 \"$(image_name pause)\"|" \
    -e 's/\(max_container_log_line_size =\).*/\1 32768/' >"$HOST/containerd.toml"
  put /etc/containerd/config.toml <"$HOST/containerd.toml"
  on_host systemctl --quiet enable --now containerd
  if [[ ${HOST##*/} == m* ]]; then archive=$plane && give_api_files; fi
  for archive in "$common" "$archive"; do on_host ctr -n k8s.io images import - <"$archive" >/dev/null; done
}

give_api_files() {
  if $audit; then put /etc/kubernetes/audit/policy.yaml; fi <<YAML
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    resources: [{ group: "", resources: [secrets] }]
YAML
  if $encrypt; then put /etc/kubernetes/enc/enc.yaml 600; fi <<YAML
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - aescbc: { keys: [{ name: owners, secret: "$secret" }] }
      - identity: {}
YAML
}

# A balancer before all of the lab's masters, whoever has installed them, unless it has one.
balancer() {
  local masters endpoint
  mapfile -t masters < <(lab_hosts | grep ^m)
  process_alive "$LAB/balancer.pid" || start_balancer
}

# The owner's balancer is at the operator's seat, so that it outlasts any master. It is the hosts' own HAProxy.
start_balancer() {
  local name root
  root=$(rootfs)
  endpoint=$GATEWAY:6443
  {
    printf '%s\n' defaults 'mode tcp' 'timeout connect 2s' 'timeout client 1h' 'timeout server 1h' 'timeout check 10s' \
      'option redispatch 1' 'listen api' "bind $endpoint" 'option httpchk GET /readyz'
    for name in "${masters[@]}"; do
      host_open "$name"
      echo "server $name $(public_address):6443 check check-ssl verify none inter 1s fall 3 rise 1"
    done
  } >"$LAB/balancer.cfg"
  # shellcheck disable=SC2016 # The inner shell expands them.
  as_operator setsid --fork bash -c 'source "$1" && process_record $$ >"$2" && cd / && exec unshare --mount sh -c "$3" - "${@:4}"' \
    balancer "$HERE/sh/process.sh" "$LAB/balancer.pid" \
    'mount --bind "$2" "$1/etc/haproxy/haproxy.cfg" && exec chroot "$1" haproxy -db -f /etc/haproxy/haproxy.cfg' \
    "$root" "$LAB/balancer.cfg" </dev/null &>"$LAB/balancer.log"
  await 20 process_alive "$LAB/balancer.pid" || die "no balancer: $(<"$LAB/balancer.log")"
}

# The kernel and the cores are the machine's, and no registry can be reached.
registration() {
  echo 'nodeRegistration: { imagePullPolicy: Never, ignorePreflightErrors: [SystemVerification, NumCPU, Mem] }'
}

api_server_settings() {
  local flags='' volumes=''
  if $audit; then
    flags+='{ name: audit-policy-file, value: /etc/kubernetes/audit/policy.yaml },'
    flags+='{ name: audit-log-path, value: /var/log/kubernetes/audit/audit.log },'
    volumes+='{ name: audit, hostPath: /etc/kubernetes/audit, mountPath: /etc/kubernetes/audit, readOnly: true },'
    volumes+='{ name: audit-log, hostPath: /var/log/kubernetes/audit, mountPath: /var/log/kubernetes/audit, pathType: DirectoryOrCreate },'
  fi
  if $encrypt; then
    flags+='{ name: encryption-provider-config, value: /etc/kubernetes/enc/enc.yaml },'
    volumes+='{ name: enc, hostPath: /etc/kubernetes/enc, mountPath: /etc/kubernetes/enc, readOnly: true },'
  fi
  echo "apiServer: { certSANs: [api.kpush.test], extraArgs: [$flags], extraVolumes: [$volumes] }"
}

# run_kubeadm VERB [FLAG...]: with the configuration on standard input.
run_kubeadm() {
  put /root/kubeadm.yaml 600
  on_host kubeadm "$@" --config /root/kubeadm.yaml &>"$HOST/kubeadm.log" ||
    die "kubeadm $1 failed on ${HOST##*/}"$'\n'"$(tail -n 20 "$HOST/kubeadm.log")"
}

kubeadm_init() {
  run_kubeadm init ${endpoint:+--upload-certs} <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{ token: "$token" }]
certificateKey: "$certificate_key"
$(registration)
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$version
controlPlaneEndpoint: "$endpoint"
imageRepository: $IMAGE_REPOSITORY
dns: { imageTag: lab }
etcd: { local: { imageTag: $ETCD_VERSION-0 } }
networking: { podSubnet: 10.244.0.0/16 }
$(api_server_settings)
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
maxPods: 90
# The disk is the machine's, and may be nearly full.
evictionHard: { memory.available: 10Mi, nodefs.available: 10Mi, imagefs.available: 10Mi }
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# So is the connection table.
conntrack: { maxPerCore: 0 }
YAML
  (umask 077 && on_host cat /etc/kubernetes/admin.conf >"$LAB/admin.conf")
}

kubeadm_join() {
  local server role=
  server=$(sed -n 's|^ *server: https://||p' "$LAB/admin.conf")
  if [[ ${HOST##*/} == m* ]]; then role="controlPlane: { certificateKey: \"$certificate_key\" }"; fi
  run_kubeadm join <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: { bootstrapToken: { apiServerEndpoint: "$server", token: "$token", unsafeSkipCAVerification: true } }
$(registration)
$role
YAML
}

# The lab's CoreDNS may be too old for `disable`. The owner also adds a name, by which a test knows this Corefile.
edit_corefile() {
  owner_kubectl get configmap -n kube-system coredns -o yaml |
    sed -e '/^ *disable /d' -e 's/^\( *\)loop$/&\n\1hosts {\n\1   192.0.2.7 owner.kpush.test\n\1   fallthrough\n\1}/' |
    owner_kubectl replace -f - >&2
}

# The owner's pod network: a bridge on each Node, and a route to each other Node's range. Hosts that are off are left out.
pod_network() {
  local nodes name
  [[ -e $LAB/admin.conf ]] || die "kubeadm has made no cluster of ${LAB##*/}"
  await 120 read_nodes || die "a Node has no pod range or no address:"$'\n'"$nodes"
  while read -r name _; do
    host_open "$name"
    if process_alive "$HOST/init.pid"; then connect_node </dev/null; fi
  done <<<"$nodes"
}

read_nodes() {
  nodes=$(owner_kubectl get nodes --no-headers \
    -o 'custom-columns=NAME:.metadata.name,RANGE:.spec.podCIDR,IP:.status.addresses[?(@.type=="InternalIP")].address') &&
    [[ $nodes != *'<none>'* ]]
}

connect_node() {
  local name range address own routes=
  while read -r name range address; do
    if [[ $name == "${HOST##*/}" ]]; then own=$range; else routes+="ExecStart=ip route replace $range via $address"$'\n'; fi
  done <<<"$nodes"
  put /etc/cni/net.d/10-owner.conflist <<JSON
{
  "cniVersion": "1.0.0",
  "name": "owner",
  "plugins": [
    {
      "type": "bridge", "bridge": "owner0", "isDefaultGateway": true, "hairpinMode": true,
      "ipam": { "type": "host-local", "subnet": "$own", "dataDir": "/run/owner-addresses" }
    },
    { "type": "portmap", "capabilities": { "portMappings": true } }
  ]
}
JSON
  put /etc/systemd/system/owner-routes.service <<UNIT
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=true
$routes
[Install]
WantedBy=multi-user.target
UNIT
  on_host sh -c 'systemctl --quiet enable owner-routes && systemctl restart owner-routes'
}
