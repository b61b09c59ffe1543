#!/bin/bash
# proxy.sh LOG PORT: a stand-in for an HTTP proxy, on one connection. It notes the request's first
# line and credentials, and joins any CONNECT to that port of this machine, whatever host it names.
read -r method target _
while read -r name value && [[ $name != $'\r' ]]; do
  if [[ $name == Proxy-Authorization: ]]; then credentials=${value%$'\r'}; fi
done
echo "$method $target ${credentials:-}" >>"$1"
[[ $method == CONNECT ]] && exec 3<>"/dev/tcp/127.0.0.1/$2" || exit
printf 'HTTP/1.1 200 Joined\r\n\r\n'
cat <&3 &
cat >&3
kill $!
