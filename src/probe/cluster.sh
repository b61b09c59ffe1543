# shellcheck shell=sh disable=SC2154
# What a master says of the cluster; read.sh comes first.

# ask_etcd PATH: asks this master's member with curl, for a host of kubeadm's, which has no etcdctl.
ask_etcd() {
  fetch --fail --cacert "$PKI/etcd/ca.crt" --cert "$PKI/etcd/healthcheck-client.crt" \
    --key "$PKI/etcd/healthcheck-client.key" --data '{}' "https://127.0.0.1:2379/v3/$1"
}

# etcdctl gives up on connecting after two seconds, which a busy master can take, so it gets a second try.
show_members() {
  section members
  etcd_client member list -w json || { is_kubeadms && ask_etcd cluster/member/list; } || etcd_client member list -w json
}

show_leader() {
  section leader
  etcd_client endpoint status -w json || { is_kubeadms && echo "[{\"Status\": $(ask_etcd maintenance/status)}]"; }
}

# The caller defines first_nodes and first_releases, which print the first page of each list.
show_nodes() { section nodes && first_nodes; }

show_releases() { section releases && first_releases; }

show_etcd_and_nodes() { side_by_side show_nodes 'side_by_side show_members show_leader'; }

# show_objects KINDS OPTION...: lists kpush's objects. The section `complete` marks success, since kubectl prints an
# empty list even when it fails.
show_objects() { section objects && kube --request-timeout 20s get "$@" && section complete && echo yes; }

# The caller defines list_more.
show_more() { list_more && section more-complete && echo yes; }
