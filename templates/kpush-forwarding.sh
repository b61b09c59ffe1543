#!/bin/sh
# Usage: forwarding.sh start|mend|stop. Turns IPv6 forwarding on, and changes for no link whether it heeds routers.
#
# A link whose accept_ra is 1 heeds router advertisements only while its own `forwarding` is 0, and each write of 1 to
# any `forwarding` deletes the default routes of all such links. So those that listen get accept_ra 2 first. networkd
# and NetworkManager listen by themselves, whatever the kernel forwards, and their links have accept_ra 0.
conf=/proc/sys/net/ipv6/conf
# The list outlasts a reboot, because a link that appears once forwarding is on no longer shows that it would listen.
list=/var/lib/kpush/listening-links

# is LINK/SETTING VALUE. The kernel answers only the first byte that `read` asks for, which is all of these values.
is() {
  value=''
  { read -r value <"$conf/$1"; } 2>/dev/null
  [ "$value" = "$2" ]
}

note_listeners() {
  : >>"$list" || return
  for path in "$conf"/*; do
    link=${path##*/}
    # No pod may become the host's router.
    case $link in all | default | lo | cni0 | veth* | cali* | flannel* | cilium* | lxc*) continue ;; esac
    if is "$link/forwarding" 0 && ! is "$link/accept_ra" 0; then
      grep -qxF -- "$link" "$list" || printf '%s\n' "$link" >>"$list" || return
    fi
  done
}

# change SETTING FROM TO: on each listed link that has the value FROM.
change() {
  while read -r link; do
    if is "$link/$1" "$2"; then echo "$3" >"$conf/$link/$1" || return; fi
  done <"$list"
}

forward() {
  change accept_ra 1 2 || return
  is all/forwarding 1 || echo 1 >"$conf/all/forwarding" || return
  change forwarding 0 1
}

case $1 in
  start) note_listeners && forward ;;
  mend) forward ;;
  # A link's own setting stops no packet. With 0 it keeps listening when nothing looks after its accept_ra any more.
  stop) change forwarding 1 0 ;;
esac
