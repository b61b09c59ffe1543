# shellcheck shell=sh
# Functions that read static pods; read.sh comes first. A pod's state comes from neither the kubelet nor the runtime,
# since it outlives both. NAME is a component, such as etcd.

MANIFESTS=/etc/kubernetes/manifests
POD_SOURCES=/etc/kubernetes/pods
POD_LOGS=/var/log/pods

# pod_processes NAME: prints the id of each process that is the component in a static pod. The kubelet mounts a file
# from the pod's own folder into each container, and only a static pod's id has no dashes.
pod_processes() {
  # shellcheck disable=SC2013 # They are paths without spaces.
  for comm in $(grep -lsx -- "$(printf %.15s "$1")" /proc/[0-9]*/comm); do
    process=${comm%/*}
    grep -qsE "/[0-9a-f]{32}/containers/$1/" "$process/mountinfo" || continue
    # A master may have a second etcd, as for events.
    if [ "$1" != etcd ] || grep -qszxE -e '--data-dir=/var/lib/etcd/?' "$process/cmdline"; then echo "${process##*/}"; fi
  done
}

# The mark of a start, in a manifest and in a process. Both are empty for a pod that kpush did not publish.
mark_in() { sed -n 's/^ *- { name: KPUSH_START, value: "\(.*\)" }$/\1/p' "$1"; }
mark_of() { tr '\0' '\n' <"/proc/$1/environ" | sed -n 's/^KPUSH_START=//p'; } 2>/dev/null

has_etcd_data() { [ -e /var/lib/etcd/member/wal ]; }

# is_published NAME: succeeds if the live manifest is its source, but for what a start adds. Once etcd has its data,
# the setting that lets it found a cluster is a difference.
is_published() {
  if has_etcd_data && grep -q 'value: "new" } # first start$' "$MANIFESTS/$1.yaml"; then return 1; fi
  seen=$(sed -e '/ # first start$/d' -e 's/\(name: KPUSH_START, value: \)".*"/\1""/' "$MANIFESTS/$1.yaml")
  [ "$seen" = "$(cat "$POD_SOURCES/$1.yaml" 2>/dev/null)" ]
}

# pod_logs NAME: prints the paths of the live pod's logs, oldest first. Each is numbered by the restarts before it.
pod_logs() {
  newest=$MANIFESTS/$1.yaml
  # A folder counts only if it has a log, since the removal of an ended pod's logs renews its date too.
  for log in "$POD_LOGS"/kube-system_"$1"-*/"$1"/*.log; do
    folder=${log%/*}
    # shellcheck disable=SC3013 # Both dash and bash have -nt.
    if [ "$folder" -nt "$newest" ]; then newest=$folder; fi
  done
  for log in "$newest"/*.log; do
    if [ -e "$log" ]; then echo "${log##*/} $log"; fi
  done | sort -n | cut -d ' ' -f 2
}

pod_restarts() {
  log=$(pod_logs "$1" | tail -n 1)
  # A pod whose folder is older than the manifest had its restarts under an earlier one.
  # shellcheck disable=SC3013 # Both dash and bash have -nt.
  [ "${log%/*/*}" -nt "$MANIFESTS/$1.yaml" ] || log=''
  log=${log##*/} && log=${log%.log}
  echo "${log:-0}"
}

# pod_journal NAME LINES: prints the end of the live pod's last two logs. If no container has started, the kubelet
# knows why.
pod_journal() {
  logs=$(pod_logs "$1" | tail -n 2)
  if [ -n "$logs" ]; then
    # shellcheck disable=SC2086 # They are paths without spaces.
    tail -q -n "$2" $logs | tail -n "$2"
  else
    journalctl --quiet --no-pager --output cat --lines 2000 --unit kubelet.service |
      grep -e "kube-system/$1-" -e "$MANIFESTS/$1" | tail -n "$2"
  fi
}

# find_pod NAME: sets $pid to the process of the live manifest, and $others to those of any other.
find_pod() {
  pid='' others=''
  for found in $(pod_processes "$1"); do
    if [ -e "$MANIFESTS/$1.yaml" ] && [ "$(mark_of "$found")" = "$(mark_in "$MANIFESTS/$1.yaml")" ]; then
      pid=$found
    else
      others="$others $found"
    fi
  done
}

# describe_pod NAME: prints a pod as `systemctl show` does a unit. One whose former process still runs is reloading,
# which no gate accepts, and no plan takes for down.
describe_pod() {
  find_pod "$1"
  live=$MANIFESTS/$1.yaml
  printf '%s\n' "Id=$1.pod" UnitFileState=static "InvocationID=$pid"
  if [ -n "$others" ]; then
    printf '%s\n' ActiveState=reloading 'SubState=its former process still runs' Stale=yes
  elif [ ! -e "$live" ]; then
    printf '%s\n' ActiveState=inactive SubState=dead
  elif [ -n "$pid" ]; then
    printf '%s\n' ActiveState=active SubState=running
  else
    printf '%s\n' ActiveState=activating 'SubState=waiting for the kubelet'
  fi
  if [ -e "$live" ]; then
    echo "NRestarts=$(pod_restarts "$1")"
    sed -n 's/^[ -]*image: *["'\'']\{0,1\}\([^"'\'' ]*\).*/Image=\1/p' "$live" | head -n 1
    is_published "$1" || echo Stale=yes
  fi
  echo
}

show_pods() {
  section pods
  for name; do describe_pod "$name"; done
}

# check_keeps_pods KUBELET NAME...: succeeds if each pod runs under an id that the kubelet at this address knows. The id
# is a hash that differs between releases, and a kubelet ends a pod whose id it does not know, some time after its start.
check_keeps_pods() {
  client=$PKI/apiserver-kubelet-client
  known=$(fetch --fail --insecure --cert "$client.crt" --key "$client.key" "https://$1/pods") || return
  shift
  for name; do
    [ -e "$MANIFESTS/$name.yaml" ] || continue
    find_pod "$name"
    id=$(sed -En "s|.*/([0-9a-f]{32})/containers/$name/.*|\\1|p" "/proc/${pid:-0}/mountinfo" 2>/dev/null | head -n 1)
    case $known in *"\"uid\":\"${id:-none}\""*) ;; *) echo "the kubelet has yet to start $name anew" && return 1 ;; esac
  done
}
