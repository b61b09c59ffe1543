#!/bin/sh
# Runs before etcd starts, and stops this master if the cluster has been restored without it.
# A restore puts its epoch into every certificate, so any kubelet that this master knows can tell it.
# Only a certificate from the cluster's own authority counts, and silence stops nothing.
state=/var/lib/kpush
own='' peers='' count=0

while read -r key value; do
  case $key in
    '"epoch":') own=${value%,} ;;
    '"node_ip":') value=${value#\"} count=$((count + 1)) && [ $count -le 32 ] && peers="$peers ${value%%\"*}" ;;
  esac
done <"$state/record.json"
[ -n "$own" ] || exit 0

ask() {
  said=$(curl -q --silent --verbose --noproxy '*' --max-time 2 --output /dev/null \
    --cacert /etc/kubernetes/pki/ca.crt "https://$1:10250/healthz" 2>&1) || return 0
  case $said in *kpush-epoch-*) said=${said#*kpush-epoch-} && echo "${said%%[!0-9]*} $1" ;; esac
}

newest=$(for peer in $peers; do ask "$peer" & done | sort -rn | head -n 1)
[ -n "$newest" ] && [ "${newest% *}" -gt "$own" ] || exit 0

echo "the cluster was restored without this master: it has epoch $own, and ${newest#* } has ${newest% *}"
set -- kubelet.service kube-proxy.service kube-controller-manager.service kube-scheduler.service kube-apiserver.service etcd.service
for unit; do systemctl -q --no-reload disable "$unit"; done
systemctl stop --no-block "$@"
