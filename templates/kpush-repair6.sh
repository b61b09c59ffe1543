#!/bin/sh
# Puts back what pods' IPv6 depends on, and changes nothing on a host that is sound. Forwarding has a unit of its own.

/lib/systemd/systemd-sysctl /etc/sysctl.d/zz-kpush-host.conf

# jumps TABLE CHAIN TARGET: a firewall that cannot be read just now counts as sound.
jumps() {
  rules=$(ip6tables -w 5 -t "$1" -S "$2") || return 0
  case $rules in *"-j $3"*) ;; *) return 1 ;; esac
}

# kube-proxy watches the canary chains of each family apart, and writes that family's rules again when they disappear.
if ip6tables -w 5 -t mangle -S KUBE-PROXY-CANARY >/dev/null 2>&1 &&
  ! { jumps nat OUTPUT KUBE-SERVICES && jumps filter FORWARD KUBE-FORWARD; }; then
  for table in mangle nat filter; do ip6tables -w 5 -t $table -X KUBE-PROXY-CANARY; done
fi

if [ -x "${0%/*}/proxy-rules.sh" ]; then "${0%/*}/proxy-rules.sh" repair; fi
