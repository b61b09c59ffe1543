#!/bin/sh
# etcdctl. For a root who has named no endpoint and no certificate, it asks this master's member.
pki=/etc/kubernetes/pki/etcd

# etcdctl refuses a flag whose variable is set too.
names_no_cluster() {
  [ -z "$ETCDCTL_ENDPOINTS$ETCDCTL_CACERT$ETCDCTL_CERT$ETCDCTL_KEY$ETCDCTL_DISCOVERY_SRV" ] || return
  for word; do
    case ${word%%=*} in --) break ;; --endpoints | --cacert | --cert | --key | --discovery-srv | -d) return 1 ;; esac
  done
}

if [ -r $pki/healthcheck-client.key ] && names_no_cluster "$@"; then
  export ETCDCTL_ENDPOINTS=https://127.0.0.1:2379 ETCDCTL_CACERT=$pki/ca.crt
  export ETCDCTL_CERT=$pki/healthcheck-client.crt ETCDCTL_KEY=$pki/healthcheck-client.key
fi
exec /usr/local/libexec/kpush/etcdctl "$@"
