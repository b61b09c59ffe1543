#!/bin/sh
# Usage: repair.sh NODE-IP. Puts back what pods depend on in that address's family, and changes nothing on a host that
# is sound.
case $1 in *:*) tables=ip6tables ;; *) tables=iptables ;; esac

/lib/systemd/systemd-sysctl /etc/sysctl.d/zz-kpush-host.conf

# Forwarding can also be turned off for one interface, as networkd does when it configures a link again. Packets for
# pods arrive on the node's interface, and answers from outside the cluster on that of the default route. IPv6's
# forwarding has a unit of its own.
if [ $tables = iptables ]; then
  outward=$(ip -4 route show default | grep -o ' dev [^ ]*' | cut -d' ' -f3)
  for link in cni0 $(ip -o -4 address show to "$1" | cut -d' ' -f2) $outward; do
    setting=/proc/sys/net/ipv4/conf/$link/forwarding
    if grep -qsx 0 "$setting"; then echo 1 >"$setting"; fi
  done
fi

# jumps TABLE CHAIN TARGET: a firewall that cannot be read just now counts as sound.
jumps() {
  rules=$($tables -w 5 -t "$1" -S "$2") || return 0
  case $rules in *"-j $3"*) ;; *) return 1 ;; esac
}

# kube-proxy writes all of a family's rules again when its canary chains disappear. `iptables -F` empties the
# rules and leaves those chains, so Services would stay dead until its next full round, up to an hour later.
if $tables -w 5 -t mangle -S KUBE-PROXY-CANARY >/dev/null 2>&1 &&
  ! { jumps nat OUTPUT KUBE-SERVICES && jumps filter FORWARD KUBE-FORWARD; }; then
  for table in mangle nat filter; do $tables -w 5 -t $table -X KUBE-PROXY-CANARY; done
fi

if [ -x "${0%/*}/proxy-rules.sh" ]; then "${0%/*}/proxy-rules.sh" repair; fi
