#!/bin/sh
# Runs before etcd starts, and stops this master if the cluster has been restored without it.
# A restore has the authority sign a name for each kubelet, made of the new epoch and that host's address.
# Only curl's own verification of that name counts. All that a peer says is a hint, and silence stops nothing.
record=/var/lib/kpush/record.json
own='' peers='' count=0

while read -r key value; do
  case $key in
    '"epoch":') own=${own:-${value%,}} ;;
    '"node_ip":') value=${value#\"} count=$((count + 1)) && [ $count -le 32 ] && peers="$peers ${value%%[\",]*}" ;;
  esac
done <$record
[ -n "$own" ] && written=$(stat -c %Y $record) || exit 0

# Without --capath, curl would also trust the authorities of the distribution.
dial() {
  set -- curl -q --silent --http1.1 --noproxy '*' --max-time 2 --output /dev/null \
    --cacert /etc/kubernetes/pki/ca.crt --capath /dev/null "$@"
  # Under AppArmor's profile, curl could not read the authority, and every peer would seem silent.
  if [ -e /etc/apparmor.d/curl ] && aa-enabled --quiet 2>/dev/null; then set -- aa-exec --profile unconfined -- "$@"; fi
  "$@"
}

ask() {
  case $1 in *:*) host=[$1] ;; *) host=$1 ;; esac
  said=$(dial --verbose "https://$host:10250/healthz" 2>&1 | head -c 65536)
  case $said in *kpush-epoch-[0-9]*) said=${said#*kpush-epoch-} ;; *) return 0 ;; esac
  epoch=${said%%[!0-9]*}
  # An epoch is the time of its restore. If kpush has written this master's record since then, that restore
  # was a rehearsal, on a host that has joined this cluster afterwards.
  { [ "$epoch" -gt "$own" ] && [ "$epoch" -ge "$written" ]; } 2>/dev/null || return 0
  name=$epoch.$(echo "$1" | tr : -)._restored.invalid
  if dial --resolve "$name:10250:$host" "https://$name:10250/healthz"; then echo "$epoch $1"; fi
}

newest=$(for peer in $peers; do ask "$peer" & done | sort -rn | head -n 1)
[ -n "$newest" ] || exit 0

echo "the cluster was restored without this master: it has epoch $own, and ${newest#* } has ${newest% *}"
set -- kubelet.service kube-proxy.service kube-controller-manager.service kube-scheduler.service kube-apiserver.service etcd.service
for unit; do systemctl -q --no-reload disable "$unit"; done
systemctl stop --no-block "$@"
