#!/bin/sh
# Usage: routes.sh POD-NETWORK LIST, where LIST has a line "RANGE NODE-IP NAME" for each peer.
# Routes are replaced in place, so a good one never goes missing during a refresh.
set -eu
pods=$1 list=$2

rule() {
  table=$1
  shift
  iptables -w -t "$table" -C "$@" -m comment --comment kpush 2>/dev/null ||
    iptables -w -t "$table" -A "$@" -m comment --comment kpush
}

# Pods keep their address inside the cluster and borrow the node's outside it.
rule nat POSTROUTING -s "$pods" ! -d "$pods" -j MASQUERADE
# Docker and some firewalls drop forwarded packets by default.
rule filter FORWARD -s "$pods" -j ACCEPT
rule filter FORWARD -d "$pods" -j ACCEPT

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
