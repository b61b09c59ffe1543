# shellcheck shell=sh
# Functions that the contract suite runs on its lab host, between cases and between steps.

# The lab gives this variable to the first process of each of its hosts.
tr '\0' '\n' </proc/1/environ | grep -qx container=kpush-lab || {
  echo 'this is not a lab host'
  exit 1
}

UNITS='one.service two.service kubelet.service kube-apiserver.service containerd.service'

# Makes the host bare again, as far as any case's probe can tell.
# shellcheck disable=SC2086 # $UNITS is several words.
clean() {
  if [ -e /srv/contract/daemon ]; then
    systemctl kill --signal KILL kube-apiserver.service
    systemctl stop $UNITS
    for unit in $UNITS; do rm -f "/etc/systemd/system/$unit" /etc/systemd/system/*.wants/"$unit"; done
    rm -f /lib/systemd/system/one.service /lib/systemd/system/two.service
    systemctl daemon-reload && systemctl reset-failed || return
  fi
  if getent passwd clerk >/dev/null; then userdel clerk; fi
  ip route flush root 10.0.0.0/8 && ip -6 route flush root fd00::/16 &&
    rm -rf /run/flannel /var/lib/calico /etc/cni /var/log/pods.log &&
    rm -rf /srv/contract /run/kpush /etc/kubernetes /var/lib/kpush /var/lib/etcd /var/lib/cni /var/lib/kubelet/*
}

# A stand-in that has started ends by becoming sleep. Until systemd has reaped one that exited, it keeps its own name.
# shellcheck disable=SC2086 # $UNITS is several words.
is_settled() {
  jobs=$(systemctl list-jobs --no-legend) && [ -z "$jobs" ] || return
  for process in $(systemctl show -p MainPID --value $UNITS); do
    [ "$process" != 0 ] || continue
    read -r name <"/proc/$process/comm" || return
    case $name in sleep | containerd) ;; *) return 1 ;; esac
  done
}

settle() { until is_settled; do sleep 0.02; done; }
