# shellcheck shell=bash
# Runs on a host: asks for URL ($1) every INTERVAL ($2) seconds, until standard input ends.
# Prints when each request began and ended, and curl's exit status.
ask() {
  local began=$EPOCHREALTIME status=0
  curl --silent --http1.1 --fail --max-time 1 --cacert /etc/kubernetes/pki/ca.crt --output /dev/null "$1" || status=$?
  echo "$began $EPOCHREALTIME $status"
}

while true; do
  ask "$1"
  status=0
  read -rt "$2" || status=$?
  ((status > 128)) || break
done
ask "$1"
