# shellcheck shell=sh
# Functions that show why a pod does not start; read.sh comes first. Each takes a namespace, and the name of a pod or of
# its workload.

show_warnings() {
  kube --request-timeout 10s get events --namespace "$1" --field-selector type=Warning --sort-by lastTimestamp \
    --no-headers -o custom-columns=:involvedObject.name,:reason,:message |
    grep "^$2[- ]" | tail -n 3 | tr -s ' ' | sed 's/^/event: /'
}

show_log() {
  kube --request-timeout 10s get pods --namespace "$1" --no-headers | grep "^$2[- ]" | while read -r pod ready _; do
    [ "${ready%/*}" != "${ready#*/}" ] || continue
    kube --request-timeout 10s logs --namespace "$1" --all-containers --tail 5 "$pod" </dev/null | sed "s/^/log: $pod /"
    break
  done
}
