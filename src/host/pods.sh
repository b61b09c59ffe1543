# shellcheck shell=sh disable=SC2154
# Functions that start and stop static pods, and pull their images; read.sh, probe/pods.sh and write.sh come first.
# Nothing but a whole manifest is ever in the kubelet's folder.

# How many seconds a pod may take to end, which is its manifest's terminationGracePeriodSeconds.
POD_GRACE=90

# within SECONDS COMMAND...: waits for the command to succeed.
within() {
  tries=$(($1 * 5))
  shift
  until "$@"; do
    [ $((tries -= 1)) -gt 0 ] || return 1
    sleep 0.2
  done
}

# have_ended PID...: a process that has exited has no root, even before its parent has noticed.
have_ended() {
  for ending; do [ ! -e "/proc/$ending/root" ] || return 1; done
}

has_stopped_listening() {
  have_ended "$1" && return
  ask_api_server /livez --max-time 1 >/dev/null 2>&1
  [ $? = 7 ]
}

# cut_watches PID...: an API server of kubeadm's closes its port when it is told to end, and then waits a minute for
# watches that never do. Its other requests get five seconds.
cut_watches() {
  grep -qsx kube-apiserver "/proc/${1:-0}/comm" && [ -z "$(mark_of "$1")" ] || return 0
  if within $POD_GRACE has_stopped_listening "$1"; then within 5 have_ended "$1" || kill -KILL "$1" 2>/dev/null; fi
  return 0
}

# end_processes PID...: does what the kubelet would.
end_processes() {
  [ $# -gt 0 ] || return 0
  kill -TERM "$@" 2>/dev/null
  cut_watches "$@"
  within $POD_GRACE have_ended "$@" && return
  kill -KILL "$@" 2>/dev/null
  within 30 have_ended "$@" || fail "the process $* does not end"
}

kubelet_answers() { check_http http://127.0.0.1:10248/healthz >/dev/null 2>&1; }

kubelet_runs() { systemctl -q is-active kubelet.service && within 30 kubelet_answers; }

# A kubelet that has not heard from the API since it started ends no pod, and starts no successor of one. Whether it has
# cannot be asked, but if the API answers now, it soon will have. An object is read, as /healthz may repeat its last answer.
kubelet_has_api() {
  login=/var/lib/kubelet/pki/kubelet-client-current.pem
  server=$(sed -n 's/^ *server: *//p' /etc/kubernetes/kubelet.conf | head -n 1)
  ask_endpoint "$server/api/v1/namespaces/default/services/kubernetes" \
    --fail --max-time 2 --output /dev/null --cert $login --key $login 2>/dev/null
}

# A kubelet that loses a pod during its first look at it waits two minutes for that pod's volumes before it ends it.
kubelet_is_new() {
  started=$(systemctl show --value --property ActiveEnterTimestampMonotonic kubelet.service)
  IFS=. read -r uptime _ </proc/uptime
  [ $((uptime - ${started:-0} / 1000000)) -lt 20 ]
}

# behind_kubelet NAME COMMAND...: ends the pod and runs the command while the kubelet is stopped, so that it forgets the
# pod. Other containers run on meanwhile.
behind_kubelet() {
  component=$1
  shift
  systemctl stop kubelet.service || return
  # shellcheck disable=SC2046 # They are numbers.
  "$@" && end_processes $(pod_processes "$component")
  outcome=$?
  start_kubelet_for "$component" && return $outcome
}

# api_waits_for NAME: succeeds if the kubelet will have no API until it has started this pod.
api_waits_for() {
  case $1 in etcd | kube-apiserver) ;; *) return 1 ;; esac
  [ -e "$MANIFESTS/$1.yaml" ] && ! kubelet_has_api && has_no_process "$1"
}

uses_balancer() { grep -qs 'server: https://127.0.0.1:6444' /etc/kubernetes/kubelet.conf; }

# start_kubelet_for NAME. The kubelet calls the API before it starts a pod. Unless its connection is refused, each call
# takes up to a minute to fail, at an API server that has no etcd as at a balancer that has no API server. So whichever
# it would meet is taken away until the pod runs: neither serves anybody.
start_kubelet_for() {
  # kubeadm's API server knows only this host's etcd, and an outside balancer may lead to it while the others serve.
  if [ "$1" = etcd ] && ! uses_balancer; then
    for api in $(pod_processes kube-apiserver); do [ -n "$(mark_of "$api")" ] || kill -KILL "$api" 2>/dev/null; done
  fi
  if api_waits_for "$1"; then
    if uses_balancer && systemctl -q is-active kpush-haproxy.service; then
      systemctl stop kpush-haproxy.service && systemctl start kubelet.service && within 20 has_pod "$1"
      systemctl start kpush-haproxy.service kubelet.service
      return
    fi
    [ "$1" != etcd ] || check_api_server /healthz >/dev/null 2>&1 || kill_pod kube-apiserver
  fi
  systemctl start kubelet.service
}

# draft_manifest NAME: prints the source with a new mark. For an etcd that has no data, it adds the bootstrap file's
# settings, which win over those before them.
draft_manifest() {
  read -r mark </proc/sys/kernel/random/uuid || return
  set -- -e "s/\(name: KPUSH_START, value: \)\"\"/\1\"$mark\"/" "$POD_SOURCES/$1.yaml"
  if [ ! -e /etc/kubernetes/etcd-bootstrap.env ] || has_etcd_data; then
    sed "$@"
    return
  fi
  sed "$@" | while IFS= read -r line; do
    printf '%s\n' "$line"
    case $line in *'- { name: ETCD_INITIAL_CLUSTER_STATE, '*)
      sed "s/^\([^=]*\)=\(.*\)/${line%%-*}- { name: \1, value: \"\2\" } # first start/" /etc/kubernetes/etcd-bootstrap.env ;;
    esac
  done
}

publish_draft() { publish "$live"; }

# start_pod NAME: makes the source the live manifest, and returns when the former process has ended. While the kubelet
# is down that process is left to serve, since nothing would start another.
start_pod() {
  live=$MANIFESTS/$1.yaml
  [ -s "$POD_SOURCES/$1.yaml" ] || fail "$POD_SOURCES/$1.yaml is missing" || return
  # The kubelet would make the folder open to all.
  [ "$1" != etcd ] || [ -d /var/lib/etcd ] || mkdir -m 700 /var/lib/etcd || return
  mkdir -p "$MANIFESTS" && beside "$POD_SOURCES/$1.live" || return
  (umask 077 && draft_manifest "$1" >"$new") && sync -d -- "$new" || abandon || return
  former=$(pod_processes "$1")
  if ! kubelet_runs; then
    publish_draft
  elif [ "$(cat "$new")" = "$(cat "$live" 2>/dev/null)" ] || kubelet_is_new || ! kubelet_has_api; then
    # A manifest that has no place for a mark may be the same as before, and the kubelet would then do nothing.
    behind_kubelet "$1" publish_draft
  else
    publish_draft || return
    # shellcheck disable=SC2086 # They are numbers.
    cut_watches $former
    # shellcheck disable=SC2086 # They are numbers.
    within $((POD_GRACE + 60)) have_ended $former || fail "the kubelet has not ended the former $1" || return
    if api_waits_for "$1"; then behind_kubelet "$1" true; fi
  fi
}

has_no_process() { [ -z "$(pod_processes "$1")" ]; }

has_pod() { ! has_no_process "$1"; }

kill_pod() {
  for killed in $(pod_processes "$1"); do kill -KILL "$killed" 2>/dev/null; done
  return 0
}

# stop_pod NAME: removes the live manifest, and returns when the pod's process has ended.
stop_pod() {
  live=$MANIFESTS/$1.yaml
  if [ ! -e "$live" ] && has_no_process "$1"; then return 0; fi
  if kubelet_runs && kubelet_has_api; then
    rm -f -- "$live" || return
    if within $((POD_GRACE + 60)) has_no_process "$1"; then return 0; fi
  fi
  if systemctl -q is-active kubelet.service; then
    behind_kubelet "$1" rm -f -- "$live"
  else
    # shellcheck disable=SC2046 # They are numbers.
    rm -f -- "$live" && end_processes $(pod_processes "$1")
  fi
}

# halt_pod NAME: ends a pod that kpush runs at once.
halt_pod() {
  [ -e "$POD_SOURCES/$1.yaml" ] || return 0
  rm -f -- "$MANIFESTS/$1.yaml" || return
  kill_pod "$1"
}

# byte NUMBER
byte() { printf '%b' "\\0$(printf %o "$1")"; }

# first_field LENGTH: begins the first field of a protobuf message, whose content has fewer than 16384 bytes.
first_field() {
  byte 10
  if [ "$1" -lt 128 ]; then byte "$1"; else byte $(($1 % 128 + 128)) && byte $(($1 / 128)); fi
}

# ask_images METHOD IMAGE CURL-OPTION...: makes a gRPC call to containerd's ImageService. Both PullImage and ImageStatus
# take an ImageSpec as their first field, and that has the image's name as its own first.
ask_images() {
  method=$1 image=$2
  shift 2
  spec=$((${#image} + (${#image} < 128 ? 2 : 3)))
  request=$((spec + (spec < 128 ? 2 : 3)))
  {
    for part in 0 0 0 $((request / 256)) $((request % 256)); do byte "$part"; done
    first_field $spec && first_field ${#image} && printf %s "$image"
  } | direct_curl --show-error --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock \
    -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @- "$@" \
    "http://localhost/runtime.v1.ImageService/$method"
}

# For an image that the runtime lacks, the answer is an empty message, which has five bytes.
has_image() { [ "$(ask_images ImageStatus "$1" --max-time 30 | wc -c)" -gt 5 ]; }

# pull_image IMAGE: pulls as the kubelet would, so that the runtime's mirrors, logins and proxy apply.
pull_image() {
  has_image "$1" && return
  said=$(ask_images PullImage "$1" --max-time 1200 --dump-header - --output /dev/null)
  has_image "$1" && return
  printf '%s\n' "$said" | tr -d '\r' | sed -n 's/^grpc-message: //p'
  fail "$1 could not be pulled; see \`control_plane\`, \`etcd\`, \`mirrors\` and \`preload\` under [images]"
}
