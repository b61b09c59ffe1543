# shellcheck shell=bash
# Runs on a host: until standard input ends, stores Secrets in the namespace `rotation` and reads the first one back,
# through the host's balancer and with the token that the pod named by $1 has at that moment. Each request has one
# retry. Prints the name of each Secret that the API acknowledged, and FAILED for each request that failed twice.
ask() {
  local token
  token=$(cat /var/lib/kubelet/pods/"$1"/volumes/kubernetes.io~projected/*/token)
  curl --silent --max-time 20 --cacert /etc/kubernetes/pki/ca.crt --output /dev/null --write-out '%{http_code}' \
    --header "authorization: Bearer $token" --header 'content-type: application/json' \
    "${@:3}" "https://127.0.0.1:6444/api/v1/namespaces/rotation/secrets$2" || true
}

twice() {
  local answer
  answer=$(ask "$@")
  [[ $answer == 20? ]] || answer=$(sleep 1 && ask "$@")
  # A conflict means that the first try was stored, and only its answer was lost.
  [[ $answer == 20? || $answer == 409 ]] || { echo "FAILED with $answer" && return 1; }
}

for ((number = 1; ; number++)); do
  if twice "$1" '' --data "{\"metadata\":{\"name\":\"write-$$-$number\"}}"; then echo "write-$$-$number"; fi
  twice "$1" /first || true
  status=0
  read -rt 1 || status=$?
  ((status > 128)) || break
done
