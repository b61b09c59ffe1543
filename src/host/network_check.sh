# shellcheck shell=sh disable=SC2154
# The short-lived pods of a network test, from a master; read.sh comes first.

CHECK_OBJECTS='--namespace kube-system pods,services,networkpolicies.networking.k8s.io'

# start_check ID: the timer removes the objects of a run that was killed before it could.
start_check() {
  # shellcheck disable=SC2086
  systemctl -q is-active "$1.timer" ||
    systemd-run --quiet --collect --unit "$1" --on-active 10min --setenv HOME=/run/kpush-kubectl \
      "$(command -v kubectl)" $KUBECTL_LOGIN \
      delete $CHECK_OBJECTS --selector "kpush/check=$1" --wait=false || return
  kube apply --validate=false --filename=- >&2
}

show_check() { kube --request-timeout 20s get --namespace kube-system pods,services --selector "kpush/check=$1" -o json; }

clear_check() {
  # shellcheck disable=SC2086
  kube delete $CHECK_OBJECTS --selector "kpush/check=$1" --grace-period=0 --force --wait=false >&2 || return
  systemctl stop "$1.timer" 2>/dev/null || true
}

# Runs in the pod. Its arguments come in threes: a number, then a URL and whether it is `denied`, or a name and its address.
# shellcheck disable=SC2016
PROBES='
while [ $# -gt 0 ]; do
  case $2/$3 in
    http:*/denied) ! timeout 3 wget -q -O /dev/null "$2" ;;
    http:*) timeout 3 wget -q -O /dev/null "$2" ;;
    *) timeout 3 nslookup -type=a "$2" | grep -q "^Address: $3\$" ;;
  esac 2>/dev/null && echo "passed $1" &
  shift 3
done
wait'

# probe_from POD ARGUMENT...: in the background. A pod that cannot be entered is reported with the reason.
probe_from() {
  (
    pod=$1
    shift
    if said=$(kube --request-timeout 30s exec --namespace kube-system "$pod" -- sh -c "$PROBES" probes "$@" 2>&1 </dev/null); then
      printf '%s\n' "$said"
    else
      printf 'silent %s %s\n' "$pod" "$(printf '%s' "$said" | tail -n 1 | head -c 300)"
    fi
  ) &
}

# probe NUMBER COMMAND...: in the background, on the master itself.
probe() { (number=$1 && shift && "$@" </dev/null >/dev/null 2>&1 && echo "passed $number") & }

has_logs() { kube --request-timeout 10s logs --namespace kube-system "$1" | grep -qx serving; }

is_reached() { direct_curl --fail --max-time 3 "http://$1:8080/small"; }

# is_masqueraded POD POD-ADDRESS OWN-ADDRESS: the API server answers plain HTTP with 400, which shows that the pod
# got through. The kernel remembers such a connection for a while, so that of an earlier try is forgotten first.
is_masqueraded() {
  conntrack -D -p tcp -s "$2" -d "$3" --dport 6443
  kube --request-timeout 30s exec --namespace kube-system "$1" -- timeout 3 wget -q -O /dev/null "http://$3:6443/" 2>&1 |
    grep -q ' 400 ' && seen=$(conntrack -L -p tcp -s "$2" -d "$3" --dport 6443) && [ -z "$seen" ]
}
