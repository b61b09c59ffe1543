#!/bin/sh
# kubectl. For a root who has named no cluster, it is this cluster's administrator.
admin=/etc/kubernetes/admin.conf

names_no_cluster() {
  # `kubectl config` would write into kpush's file.
  [ -z "$KUBECONFIG" ] && [ ! -e "$HOME/.kube/config" ] && [ "$1" != config ] || return
  for word; do
    case $word in --) break ;; -s | -s=* | --server | --server=*) return 1 ;; esac
  done
}

if [ -r $admin ] && names_no_cluster "$@"; then export KUBECONFIG=$admin; fi
exec /usr/local/libexec/kpush/kubectl "$@"
