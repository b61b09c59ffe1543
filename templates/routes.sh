#!/bin/sh
# Usage: routes.sh POD-NETWORK LIST, where LIST has a line "RANGE NODE-IP NAME" for each peer.
# Routes are replaced in place, so a good one never goes missing during a refresh.
set -eu
pods=$1 list=$2
# A reload and the unit's own round must not both add a rule.
exec 9<"${0%/*}"
if command -v flock >/dev/null; then flock 9; fi

# forward -s|-d: accepts the pods' packets as late as it can, so that kube-proxy's and other
# narrow rules still see them, but ahead of a rule that turns everything away.
forward() {
  set -- "$1" "$pods" -m comment --comment kpush -j ACCEPT
  rules=$(iptables -w -S FORWARD)
  # A rule's comment does not change what it does.
  rules=$(printf '%s\n' "$rules" | sed -E '/--comment kpush /!s/ -m comment --comment ("([^"\\]|\\.)*"|[^ ]+)//')
  place=0
  while read -r line; do
    case $line in
      "-A FORWARD $*") return ;;
      '-A FORWARD -j REJECT'* | '-A FORWARD -j DROP' | '-A FORWARD -j ufw-reject-forward') break ;;
    esac
    place=$((place + 1))
  done <<RULES
$rules
RULES
  iptables -w -D FORWARD "$@" 2>/dev/null || true
  iptables -w -I FORWARD $place "$@"
}

# Pods keep their address inside the cluster and borrow the node's outside it.
set -- POSTROUTING -s "$pods" ! -d "$pods" -m comment --comment kpush -j MASQUERADE
iptables -w -t nat -C "$@" 2>/dev/null || iptables -w -t nat -A "$@"
# Docker and some firewalls drop forwarded packets by default.
forward -s
forward -d

while read -r range via _; do
  echo "route replace $range via $via"
done <"$list" | ip -force -batch -

wanted=" $(cut -d' ' -f1 "$list" | tr '\n' ' ')"
ip -4 route show root "$pods" | while read -r range kind _; do
  case $wanted in
    *" $range "*) ;;
    *) if [ "$kind" = via ]; then ip route del "$range"; fi ;;
  esac
done
