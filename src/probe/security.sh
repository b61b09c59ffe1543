# shellcheck shell=sh disable=SC2154
# Reads what the security check judges; read.sh comes first. Free text is printed in base64, so that it stays on its line.

# pod_started PID: prints when the process started, in seconds by the host's clock. The kernel counts hundredths from the boot.
pod_started() {
  ticks=$(cut -d ' ' -f 22 "/proc/$1/stat" 2>/dev/null) && echo $(($(sed -n 's/^btime //p' /proc/stat) + ticks / 100))
}

# show_process NAME: prints how the unit's main process was started, or nothing if it has none.
show_process() {
  section "process $1"
  listing=$(TZ=UTC systemctl show -p MainPID,FragmentPath,DropInPaths,ExecMainStartTimestamp -- "$1.service") || return 0
  pid=$(printf '%s\n' "$listing" | sed -n 's/^MainPID=//p')
  if [ "$pid" = 0 ] && [ -e "$MANIFESTS/$1.yaml" ]; then
    find_pod "$1"
    [ -n "$pid" ] || return 0
    listing="FragmentPath=$MANIFESTS/$1.yaml
ExecMainStartTimestamp=@$(pod_started "$pid")"
  fi
  words=$(base64 -w0 2>/dev/null <"/proc/$pid/cmdline") || return 0
  printf '%s\nWords=%s\n' "$listing" "$words"
  echo "Started=$(date +%s -d "$(printf '%s\n' "$listing" | sed -n 's/^ExecMainStartTimestamp=//p')")"
  # etcd takes each of its flags from a variable too.
  echo "Variables=$(tr '\0' '\n' <"/proc/$pid/environ" | grep '^ETCD_' | base64 -w0)"
}

# show_documents PATH...: prints "MODIFIED CONTENT PATH" for each file that can be read.
show_documents() {
  section documents
  for path; do
    if [ -f "$path" ] && content=$(head -c 1048576 -- "$path" | base64 -w0); then
      printf '%s %s %s\n' "$(stat -L -c %Y -- "$path")" "$content" "$path"
    fi
  done
}

# show_permissions PATH...: prints "MODE OWNER PATH" for each path that exists, and for all in the folders of keys and networks.
show_permissions() {
  section permissions
  stat -L -c '%f %U:%G %n' -- "$@" 2>/dev/null
  find -L "$PKI" /var/lib/kubelet/pki /etc/cni/net.d -exec stat -L -c '%f %U:%G %n' -- {} + 2>/dev/null
}

# show_kubelets NODE...: asks each kubelet, through the API, for the configuration that it runs with.
show_kubelets() {
  for node; do
    section "kubelet $node"
    ask_api_server "/api/v1/nodes/$node/proxy/configz" --fail 2>/dev/null
  done
}

# show_list NAME PATH CURL-OPTION...
show_list() {
  section "$1"
  shift
  ask_api_server "$@" --fail --max-time 20 2>/dev/null
}

# show_review NAME ATTRIBUTES: asks whether a user in nothing but the groups that stand for everyone may do this. The API stores no review.
show_review() {
  everyone='["system:authenticated","system:unauthenticated","system:serviceaccounts"]'
  show_list "$1" /apis/authorization.k8s.io/v1/subjectaccessreviews --header 'Content-Type: application/json' \
    --data '{"spec":{"user":"system:anonymous","groups":'"$everyone"',"resourceAttributes":{"namespace":"kube-system",'"$2"'}}}'
}

show_policies() {
  only_names='Accept: application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1'
  show_list namespaces /api/v1/namespaces --header "$only_names"
  show_list network-policies /apis/networking.k8s.io/v1/networkpolicies --header "$only_names"
  show_list accounts '/api/v1/serviceaccounts?fieldSelector=metadata.name%3Ddefault'
  show_list bindings /apis/rbac.authorization.k8s.io/v1/clusterrolebindings
  for verb in get list watch; do show_review "$verb secrets" '"verb":"'$verb'","resource":"secrets"'; done
  show_review 'create pods' '"verb":"create","resource":"pods"'
}
