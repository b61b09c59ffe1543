#!/bin/sh
# kubectl. For a root who has named no cluster, it is this cluster's administrator.
admin=/etc/kubernetes/admin.conf

names_no_cluster() {
  [ -z "$KUBECONFIG" ] && [ ! -e "$HOME/.kube/config" ] && [ "$1" != config ] || return
  saw_config=''
  for word; do
    case $word in
      --) break ;;
      -s | -s=* | --server | --server=*) return 1 ;;
      # `kubectl config` would write into kpush's file. Flags may come before it, and an object may have its name.
      config) saw_config=yes ;;
      set | set-* | unset | use | use-context | delete-* | rename-context) [ -z "$saw_config" ] || return ;;
    esac
  done
}

if [ -r $admin ] && names_no_cluster "$@"; then export KUBECONFIG=$admin; fi
exec /usr/local/libexec/kpush/kubectl "$@"
