# shellcheck shell=sh
# Keeps a host's rules for Services to those of kube-proxy's present mode. What is stale is read from the kernel and
# the mode from kube-proxy's file, so it does not matter how the host got there: by a switch, its undo or a killed run.

PROXY_CONFIG=/etc/kubernetes/kube-proxy.yaml
# The chains of the modes iptables and ipvs. The kubelet and network policy have others that start with KUBE-.
PROXY_CHAINS='KUBE-((EXTERNAL-)?SERVICES|NODEPORTS|NODE-PORT|LOAD-BALANCER|FORWARD|POSTROUTING|PROXY-CANARY'
PROXY_CHAINS="$PROXY_CHAINS|(PROXY|SOURCE-RANGES)-FIREWALL|IPVS-(OUT-)?FILTER|(SVC|SVL|SEP|EXT|XLB|FW)-[A-Z0-9]+)"

proxy_setting() { sed -n "s/^$1: *//p" $PROXY_CONFIG | tr -d "\"'"; }

# has_chain TABLE CHAIN: in either family.
has_chain() { iptables -w -t "$1" -S "$2" || ip6tables -w -t "$1" -S "$2"; } >/dev/null 2>&1

has_ipvs_rules() { [ -e /sys/class/net/kube-ipvs0 ] || has_chain nat KUBE-LOAD-BALANCER; }

# From iptables-save's output, the input for `iptables-restore --noflush` that removes kube-proxy's chains and the
# jumps to them. Declaring a chain empties it.
proxy_chain_removals() {
  sed -nE -e '/^\*/{p;s/.*//;h;d}' \
    -e "/^:$PROXY_CHAINS /{s/ .*//;s/\$/ - [0:0]/p;s/^:([^ ]*).*/-X \\1/;H;d}" \
    -e "/^-A $PROXY_CHAINS /d" \
    -e "/^-A .* -[jg] $PROXY_CHAINS\$/{s/^-A/-D/p;d}" \
    -e '/^COMMIT/{x;s/^\n//;/./p;x;p}'
}

# Only kube-proxy itself can remove virtual servers on a host without ipvsadm. It fails over modes that the kernel
# lacks, and leaves some chains, so its status says nothing.
drop_iptables_and_ipvs_rules() {
  if has_ipvs_rules && command -v kube-proxy >/dev/null; then timeout 60 kube-proxy --cleanup </dev/null; fi
  for tables in iptables ip6tables; do
    rules=$("$tables-save" 2>/dev/null) || continue
    printf '%s\n' "$rules" | proxy_chain_removals | "$tables-restore" --wait --noflush || return
    # A CNI plugin may have been told to use this chain too.
    if ! "$tables-save" | grep -q -e '-j KUBE-MARK-MASQ$' && "$tables" -w -t nat -F KUBE-MARK-MASQ 2>/dev/null; then
      "$tables" -w -t nat -X KUBE-MARK-MASQ || return
    fi
  done
  [ ! -e /sys/class/net/kube-ipvs0 ] || ip link delete kube-ipvs0
}

has_proxy_table() { nft list tables 2>/dev/null | grep -qx "table $1 kube-proxy"; }

drop_nftables_rules() {
  for table in ip ip6; do
    if has_proxy_table $table; then nft delete table $table kube-proxy || return; fi
  done
  for tables in iptables ip6tables; do
    rules=$("$tables" -w -S FORWARD 2>/dev/null | sed -n '/ --comment kpush-services /s/^-A/-D/p')
    [ -z "$rules" ] || printf '*filter\n%s\nCOMMIT\n' "$rules" | "$tables-restore" --wait --noflush || return
  done
}

drop_service_rules() { drop_iptables_and_ipvs_rules && drop_nftables_rules; }

# An nftables table cannot overrule a FORWARD policy of DROP, as Docker and ufw set it, so these rules do what
# KUBE-FORWARD does in the other modes. They leave out pods' packets, which the pod network and its policies judge.
forward_services() {
  bit=$(sed -n '/^nftables:/,/^[^ ]/s/^ *masqueradeBit: *//p' $PROXY_CONFIG)
  mark=$((1 << ${bit:-14}))
  for pods in $(proxy_setting clusterCIDR | tr , ' '); do
    case $pods in *:*) tables=ip6tables ;; *) tables=iptables ;; esac
    for match in "mark --mark $mark/$mark" 'conntrack --ctstate DNAT -m conntrack --ctstate RELATED,ESTABLISHED'; do
      # shellcheck disable=SC2086 # It is several words.
      set -- FORWARD ! -s "$pods" ! -d "$pods" -m $match -m comment --comment kpush-services -j ACCEPT
      $tables -w -C "$@" 2>/dev/null || $tables -w -I "$@" || return
    done
  done
}

# Runs before each start of kube-proxy, and removes nothing unless another mode has left rules. From 1.30 kube-proxy
# removes most of them on its way to or from nftables, but none between iptables and ipvs, which share their chains.
proxy_start() {
  case $(proxy_setting mode) in
    nftables) drop_iptables_and_ipvs_rules && forward_services ;;
    ipvs) drop_nftables_rules && if has_chain filter KUBE-EXTERNAL-SERVICES; then drop_iptables_and_ipvs_rules; fi ;;
    *) drop_nftables_rules && if has_ipvs_rules; then drop_iptables_and_ipvs_rules; fi ;;
  esac
}

# After `nft flush ruleset`, as in a reload of nftables.service, kube-proxy may write nothing for an hour. One that has
# not finished its first round, which is slow in a large cluster, is left to finish it.
proxy_repair() {
  [ "$(proxy_setting mode)" = nftables ] && systemctl -q is-active kube-proxy.service || return 0
  forward_services
  if has_proxy_table ip || has_proxy_table ip6; then return; fi
  curl -q --silent --globoff --noproxy '*' --max-time 4 "http://$(proxy_setting metricsBindAddress)/metrics" |
    grep -q '^kubeproxy_sync_proxy_rules_last_timestamp_seconds[^ ]* [1-9]' || return 0
  has_proxy_table ip || has_proxy_table ip6 || systemctl try-restart kube-proxy.service
}
