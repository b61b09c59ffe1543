# shellcheck shell=bash
# Runs at the operator's seat: until standard input ends, has the kubectl at $1 store ConfigMaps in the namespace
# `rotation`, with the kubeconfig at $2 as it is at that moment. Each request has one retry, at the next of the servers
# that follow. Prints the name of each ConfigMap that the API acknowledged, and FAILED for each that failed twice.
kubectl=$1 kubeconfig=$2
servers=("${@:3}")

store() {
  said=$("$kubectl" --kubeconfig "$kubeconfig" --server "https://${servers[$1 % ${#servers[@]}]}:6443" \
    --request-timeout 20s create --raw /api/v1/namespaces/rotation/configmaps -f - 2>&1 \
    <<<"{\"metadata\":{\"name\":\"outside-$number\"}}") ||
    # The first try was stored, and only its answer was lost.
    [[ $said == *AlreadyExists* ]]
}

for ((number = 1; ; number++)); do
  if store $number || store $((number + 1)); then echo "outside-$number"; else echo "FAILED with $said"; fi
  status=0
  read -rt 1 || status=$?
  ((status > 128)) || break
done
