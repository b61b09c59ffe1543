# shellcheck shell=bash
# Answers one HTTP request as an API group with no resources, and says whom the front proxy named.
caller=
while IFS=$': \r' read -r name value _ && [[ $name ]]; do
  if [[ ${name,,} == x-remote-user ]]; then caller=$value; fi
done
body='{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"extension.kpush.test/v1","resources":[],"caller":"'$caller'"}'
printf 'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %s\r\nConnection: close\r\n\r\n%s' "${#body}" "$body"
