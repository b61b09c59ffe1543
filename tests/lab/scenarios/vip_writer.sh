# shellcheck shell=bash
# Runs at the operator's seat: makes ConfigMaps in the namespace `floating` at URL ($1), until standard input ends. Each
# try has SECONDS ($2), and one that fails is followed at once by one more. Prints the time, the outcome and the name.
write() {
  curl --silent --globoff --max-time "$2" --cacert floating-ca.crt --cert floating.pem \
    --output /dev/null --write-out '%{http_code}' --header 'content-type: application/json' \
    --data "{\"metadata\":{\"name\":\"$name\"}}" "$1/api/v1/namespaces/floating/configmaps"
}

for ((number = 1; ; number++)); do
  name=write-$$-$number outcome=first
  first=$(write "$@")
  if [[ $first != 201 ]]; then
    # A conflict means that the first try was stored, and only its answer was lost.
    second=$(write "$@")
    case $second in 201 | 409) outcome=second ;; *) outcome="failed:$first:$second" ;; esac
  fi
  echo "$EPOCHREALTIME $outcome $name"
  status=0
  read -rt 0.2 || status=$?
  ((status > 128)) || break
done
