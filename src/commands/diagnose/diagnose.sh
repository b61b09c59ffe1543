# shellcheck shell=sh disable=SC2154
# Functions that describe a host for someone who cannot log in to it; read.sh comes first. None
# prints a command line, an environment, a pod's specification or a file that not all may read.

# show COMMAND...: prints the command as a heading and runs it, with a time limit so that a hang loses nothing else.
show() {
  printf '\n$ %s\n' "$*"
  timeout 10 "$@"
}

describe_system() {
  show date -u
  show uname -a
  show cat /etc/os-release /proc/uptime /proc/loadavg /proc/meminfo /proc/swaps
  show stat --file-system --format %T /sys/fs/cgroup
  show df -h -l -x overlay -x tmpfs
  show df -i -l -x overlay -x tmpfs
  show timedatectl show
  show systemctl --no-pager --failed
  show ls -lRA /etc/kubernetes /etc/cni/net.d /opt/cni/bin /usr/local/bin "$STATE"
}

describe_network() {
  show ip address
  show ip route
  show ip -6 route
  show cat /etc/resolv.conf
  show ss --listening --numeric --tcp --udp --processes
  show iptables-save
  show ip6tables-save
  show sysctl --all --pattern '^net\.ipv[46]\.conf\..*\.(forwarding|accept_ra)$'
  for family in $(nft list tables 2>/dev/null | sed -n 's/^table \(.*\) kube-proxy$/\1/p'); do
    show nft list table "$family" kube-proxy
  done
}

describe_units() {
  systemctl show -p Id,LoadState,ActiveState,SubState,Result,UnitFileState,NRestarts,ExecMainStatus,ActiveEnterTimestamp,DropInPaths -- "$@"
}

# describe_journal BYTES MATCH...: prints the last BYTES of the matching journal, without the partial first line.
describe_journal() {
  bytes=$1
  shift
  { echo && journalctl --quiet --no-pager --utc --output short-iso-precise --lines 2000 "$@"; } | tail -c "$bytes" | tail -n +2
}

describe_pods() { for name; do describe_pod "$name"; done; }

# describe_pod_log BYTES NAME: does the same for a static pod's log.
describe_pod_log() { { echo && pod_journal "$2" 2000; } | tail -c "$1" | tail -n +2; }

describe_file() {
  mode=$(stat -L -c %a -- "$1") || return
  case $mode in
    *[4-7]) cat -- "$1" ;;
    *) echo "left out: its mode is $mode" ;;
  esac
}

describe_etcd() {
  etcd_client member list -w table
  etcd_client endpoint status --cluster -w table
  etcd_client alarm list
}

describe_objects() { kube --request-timeout 15s get "$1" --all-namespaces -o wide; }
