#!/bin/sh
# What keepalived, its unit and kpush ask about the floating address. The first argument names the function.
# systemd empties $RUN whenever keepalived stops.
RUN=/run/kpush-keepalived
CONFIG=/etc/keepalived/kpush.conf
PKI=/etc/kubernetes/pki
RECORD=/var/lib/kpush/record.json
# How many seconds a master stays out after a hand-over, if kpush is killed before it can end that.
YIELD=30

now() { read -r uptime _ </proc/uptime && echo "${uptime%.*}"; }

is_held() { [ -n "$(ip -o address show to "$address")" ]; }

is_gone() { ! is_held; }

is_candidate() { grep -qsxE 'BACKUP|MASTER' $RUN/state; }

# await TENTHS COMMAND...: waits that many tenths of a second for the command to succeed.
await() {
  left=$1
  shift
  until "$@"; do
    [ $((left -= 1)) -gt 0 ] || return 1
    sleep 0.1
  done
}

bracketed() { case $1 in *:*) echo "[$1]" ;; *) echo "$1" ;; esac }

# ask NAME PATH CURL-OPTION...: asks an API server whose certificate must cover that name.
ask() {
  url=https://$1:6443$2
  shift 2
  set -- curl -q --silent --fail --globoff --http1.1 --noproxy '*' --output /dev/null \
    --cacert $PKI/ca.crt --cert $PKI/kpush.crt --key $PKI/kpush.key "$@" "$url"
  # Under AppArmor's profile, curl could not read the certificates.
  if [ -e /etc/apparmor.d/curl ] && aa-enabled --quiet 2>/dev/null; then set -- aa-exec --profile unconfined -- "$@"; fi
  "$@"
}

# Succeeds if a server answers at the address, and has the certificate of none of this master's peers. Its adverts would
# not be heard here, as when the cluster has been restored without this master. The first name is nobody's.
is_with_stranger() {
  is_gone || return 1
  for peer in nobody.invalid $(sed -n 's/^ *\([0-9a-f]*[.:][0-9a-f.:]*\)$/\1/p' $CONFIG); do
    [ "$peer" != "$address" ] || continue
    ask "$(bracketed "$peer")" /version --connect-timeout 1 --max-time 1 --connect-to "::$host:6443"
    case $? in 51 | 60) ;; *) return 1 ;; esac
  done
  echo "$address is served by a machine that is no peer of this master" >&2
}

# check PATH NAME: succeeds if this master, which has that name, may hold the address.
check() {
  if { read -r until <$RUN/yield; } 2>/dev/null && [ "$(now)" -lt "$until" ]; then return 1; fi
  if sed -n '/^  "maintenance": \[$/,/]/p' $RECORD | grep -qF "\"$2\""; then return 1; fi
  ask "$host" "$1" --max-time 3 --connect-to ::127.0.0.1:6443 && { is_candidate || ! is_with_stranger; }
}

# Resets the connections that were open to the address. Their clients would otherwise wait for answers that can no
# longer be sent.
reset_connections() {
  [ -n "$(ss -Htn src "$host")" ] || return 0
  # A client connects again at once, and must have heard of the new holder by then.
  sleep 0.5
  is_gone || return 0
  # The kernel sends nothing from an address that is not local, so a route makes it local for a moment.
  trap 'ip route delete local "$address" dev lo 2>/dev/null' EXIT
  trap 'exit 1' HUP INT TERM
  ip route replace local "$address" dev lo && ss -HtnK src "$host" >/dev/null
}

# entered INSTANCE NAME STATE PRIORITY: keepalived calls this whenever its state changes.
entered() {
  echo "$3" >$RUN/state
  [ "$3" = MASTER ] || reset_connections
}

# Takes the address off its interface, where a keepalived that was killed has left it.
end() {
  ip -o address show to "$address" | while read -r _ link _ range _; do ip address delete "$range" dev "$link"; done
  ip route delete local "$address" dev lo 2>/dev/null
  reset_connections
  return 0
}

# Makes this master unfit for a while, and waits until another serves at the address.
hand_over() {
  echo $(($(now) + YIELD)) >$RUN/yield.new && mv -f $RUN/yield.new $RUN/yield || return
  is_held || return 0
  await 60 is_gone && await 5 ask "$host" /version --max-time 1 && reset_connections
}

# Ends a hand-over, and waits until this master could take the address from the next one.
stand_by() {
  rm -f $RUN/yield && await 50 is_candidate
}

if [ "$1" = begin ]; then
  echo "$2" >$RUN/address
  exit
fi
# The unit's file may name another address by now.
{ read -r address <$RUN/address; } 2>/dev/null || exit
host=$(bracketed "$address")
case $1 in check | entered | end | hand_over | stand_by) "$@" ;; *) exit 2 ;; esac
