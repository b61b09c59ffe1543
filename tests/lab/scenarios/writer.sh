# shellcheck shell=bash
# Runs on a host: makes ConfigMaps in the namespace `writes`, at the API's URL ($1), until
# standard input ends. Prints the name of each one that the API acknowledged.
cd /etc/kubernetes/pki || exit
for ((number = 1; ; number++)); do
  answer=$(curl --silent --max-time 5 --cacert ca.crt --cert /run/writer.pem \
    --output /dev/null --write-out '%{http_code}' --header 'content-type: application/json' \
    --data "{\"metadata\":{\"name\":\"write-$$-$number\"}}" \
    "$1/api/v1/namespaces/writes/configmaps") || true
  if [[ $answer == 201 ]]; then echo "write-$$-$number"; fi
  status=0
  read -rt 0.2 || status=$?
  ((status > 128)) || break
done
