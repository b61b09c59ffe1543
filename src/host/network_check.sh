# shellcheck shell=sh disable=SC2154
# Functions that create, probe and remove the pods of a network check, on a master; read.sh comes first.

CHECK_OBJECTS='--namespace kube-system pods,services,configmaps,secrets,networkpolicies.networking.k8s.io'

# start_check ID: applies the objects on standard input. A timer removes them if the run is killed before it can.
start_check() {
  # shellcheck disable=SC2086
  systemctl -q is-active "$1.timer" ||
    systemd-run --quiet --collect --unit "$1" --on-active 10min --setenv HOME=/run/kpush-kubectl \
      "$(command -v kubectl)" $KUBECTL_LOGIN \
      delete $CHECK_OBJECTS --selector "kpush/check=$1" --wait=false || return
  kube apply --validate=false --filename=- >&2
}

show_check() { kube --request-timeout 20s get --namespace kube-system pods,services --selector "kpush/check=$1" -o json; }

show_policy_pods() { kube --request-timeout 20s get --namespace kube-system pods --selector k8s-app=kpush-policy -o json; }

clear_check() {
  # shellcheck disable=SC2086
  kube delete $CHECK_OBJECTS --selector "kpush/check=$1" --grace-period=0 --force --wait=false >&2 || return
  systemctl stop "$1.timer" 2>/dev/null || true
}

# The script that runs in a pod. Its arguments come in threes: a probe's number, and then either a URL and whether it
# should be `denied`, or a DNS name and its expected address. NAME@SERVER asks that server, and a
# server with `answers` need only reply.
# shellcheck disable=SC2016
PROBES='
while [ $# -gt 0 ]; do
  case $3 in *:*) type=aaaa ;; *) type=a ;; esac
  case $2/$3 in
    http:*/denied) ! timeout 3 wget -q -O /dev/null "$2" ;;
    http:*) timeout 3 wget -q -O /dev/null "$2" ;;
    */answers) timeout 3 nslookup -type=a kpush.invalid. "$2" | grep -q "^Server:" ;;
    *@*) timeout 3 nslookup -type=$type "${2%@*}" "${2#*@}" | grep -q "^Address: $3\$" ;;
    *) timeout 3 nslookup -type=$type "$2" | grep -q "^Address: $3\$" ;;
  esac 2>/dev/null && echo "passed $1" &
  shift 3
done
wait'

# probe_from POD ARGUMENT...: runs $PROBES in the pod, in the background. If exec fails, it prints the reason.
probe_from() {
  (
    pod=$1
    shift
    if said=$(kube --request-timeout 30s exec --namespace kube-system "$pod" -- sh -c "$PROBES" probes "$@" 2>&1 </dev/null); then
      printf '%s\n' "$said"
    else
      # The kubelet's URL has the whole script in its query, which would push out the cause.
      printf 'silent %s %s\n' "$pod" "$(printf '%s' "$said" | tail -n 1 | sed 's/?command=[^"]*//' | head -c 300)"
    fi
  ) &
}

# probe NUMBER COMMAND...: runs COMMAND on the master itself, in the background, and reports if it passed.
probe() { (number=$1 && shift && "$@" </dev/null >/dev/null 2>&1 && echo "passed $number") & }

has_logs() { kube --request-timeout 10s logs --namespace kube-system "$1" | grep -qx serving; }

is_reached() { direct_curl --fail --max-time 3 "$1"; }

# is_masqueraded POD POD-ADDRESS OWN-ADDRESS: passes if the pod reaches this master, and conntrack has no connection
# from the pod's own address. The API server's 400 for plain HTTP shows that the pod got through. conntrack keeps
# entries for a while, so those of an earlier try are deleted first.
is_masqueraded() {
  case $3 in *:*) master=[$3] ;; *) master=$3 ;; esac
  conntrack -D -p tcp -s "$2" -d "$3" --dport 6443
  kube --request-timeout 30s exec --namespace kube-system "$1" -- timeout 3 wget -q -O /dev/null "http://$master:6443/" 2>&1 |
    grep -q ' 400 ' && seen=$(conntrack -L -p tcp -s "$2" -d "$3" --dport 6443) && [ -z "$seen" ]
}
