# shellcheck shell=sh disable=SC2153,SC2154
# Functions that read what preflight checks; read.sh comes first. They run in routine probes too, so they start as few
# programs as they can.

show_conditions() {
  section conditions
  echo "clock $(date +%s)"
  { read -r value </proc/sys/kernel/random/boot_id && echo "boot $value"; } 2>/dev/null
  { read -r value </proc/sys/kernel/osrelease && echo "kernel $value"; } 2>/dev/null
  { read -r value </etc/machine-id && echo "machine $value"; } 2>/dev/null
  if [ -d /var/lib/kubelet ]; then value=/var/lib/kubelet; else value=/var/lib; fi
  for name in /var/lib/containerd /var/lib/docker /var/lib; do [ ! -d $name ] || break; done
  stat -f -c 'disk %a %b %S %n' /var/lib "$name" $value
  for name in /etc/cni/net.d/*; do
    case $name in *.conf | *.conflist | *.json) printf 'cni %s\n' "$name" ;; esac
  done
  if [ -e /sys/class/net/cni0 ] && [ ! -e "$STATE/stamps/kubelet.json" ]; then
    echo "bridge $(ip -o -4 address show dev cni0 2>/dev/null)"
  fi
  [ -e "$STATE/stamps/kubelet.json" ] || show_containerd /etc/containerd /run/containerd
  [ -e "$STATE/stamps/etcd.json" ] || show_foreign_etcd_data /var/lib/etcd
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    read -r value </sys/fs/cgroup/cgroup.controllers && echo "controllers $value"
  else
    while read -r name _ _ value; do
      if [ "$value" = 1 ]; then echo "controllers $name"; fi
    done </proc/cgroups
  fi
  # The kernel ends these two without a newline, which `read` reports as a failure.
  for name in enforce booleans/haproxy_connect_any; do
    [ -r /sys/fs/selinux/$name ] || continue
    value=$(cat /sys/fs/selinux/$name) && echo "selinux:${name#*/} ${value%% *}"
  done
  [ -e "$STATE/stamps/kubelet.json" ] || for name in IPv4 IPv6; do
    echo "unheard:$name $(unheard_datagrams $name 2>/dev/null)"
  done
  value=absent
  { read -r value </proc/sys/net/ipv6/conf/default/disable_ipv6; } 2>/dev/null
  echo "ipv6-disabled $value"
  show_firewall /etc
}

# show_foreign_etcd_data FOLDER: the entries that no etcd of kpush's has made, such as the `default` of Debian's etcd.
show_foreign_etcd_data() {
  for name in "$1"/*; do
    case ${name##*/} in '*' | lost+found | member | restore | removed-* | superseded-*) continue ;; esac
    printf 'etcd-data %s\n' "$name"
  done
}

# show_containerd ETC STATE: for a containerd that is already installed, where it keeps its data, which of its
# drop-ins turn off the plugin that the kubelet talks to, and who has containers in it.
show_containerd() {
  [ ! -f "$1/config.toml" ] ||
    sed -nE -e '/^\s*\[/q' -e "s/^\s*(root|state)\s*=\s*[\"']([^\"']+).*/containerd-folder \1 \2/p" "$1/config.toml"
  for name in "$1"/conf.d/*.toml; do
    if [ -f "$name" ] && sed 's/#.*//' "$name" | tr -d '\n' | grep -qE "disabled_plugins\s*=\s*\[[^]]*[\"'.]cri[\"'.]"; then
      printf 'containerd-without-cri %s\n' "$name"
    fi
  done
  for name in "$2"/io.containerd.runtime.v2.task/*/*; do
    [ ! -d "$name" ] || { name=${name%/*} && printf 'containerd-user %s\n' "${name##*/}"; }
  done
}

trusts_all() { printf 'trusts %s\n' 0.0.0.0/0 ::/0; }

# show_firewall ETC: prints the active firewall and the sources that it trusts. It reads the firewalls' files, since
# their own commands are slow to start.
show_firewall() {
  if [ -d "$1/firewalld" ] && systemctl -q is-active firewalld.service; then
    echo firewall firewalld
    if grep -qsE '<protocol value="(vrrp|112)"|<service name="vrrp"' "$1"/firewalld/zones/*.xml; then echo allows vrrp; fi
    if grep -qx DefaultZone=trusted "$1/firewalld/firewalld.conf"; then trusts_all; fi
    sed -n 's|.*<source address="\([0-9a-fA-F:./]*\)".*|trusts \1|p' "$1/firewalld/zones/trusted.xml"
  elif command -v ufw >/dev/null && grep -qx ENABLED=yes "$1/ufw/ufw.conf"; then
    echo firewall ufw
    if grep -qsE '^-A .* -p (vrrp|112) .*-j ACCEPT' "$1"/ufw/*.rules; then echo allows vrrp; fi
    if grep -qx 'DEFAULT_INPUT_POLICY="ACCEPT"' "$1/default/ufw"; then trusts_all; fi
    grep -qiE '^IPV6="?yes' "$1/default/ufw" || echo firewall-drops ipv6
    sed -n 's|^-A ufw6\?-user-input -s \([0-9a-f:./]*\) -j ACCEPT$|trusts \1|p' "$1/ufw/user.rules" "$1/ufw/user6.rules"
  fi 2>/dev/null
}

show_nft() {
  section nft
  nft --version 2>/dev/null || true
}

show_read_only() {
  section read-only
  for name; do
    while [ ! -e "$name/" ]; do name=${name%/*}; done
    [ -w "$name/" ] || printf '%s\n' "${name:-/}"
  done
}

# Prints the modules that can't be loaded. Without modprobe it prints none, as that package is about to be installed.
show_unloadable() {
  section unloadable
  command -v modprobe >/dev/null || return 0
  for name; do
    [ -d "/sys/module/$name" ] || has_module "$name" || modprobe -q -n "$name" || echo "$name"
  done
}

# show_listeners PLAYBOOK:PROTOCOL:PORT...: prints what listens on these ports. A playbook that has a stamp is skipped,
# since the listener is then its own service.
show_listeners() {
  section listeners
  wanted=''
  for port; do
    [ -e "$STATE/stamps/${port%%:*}.json" ] || wanted="$wanted ${port#*:}"
  done
  tables='tcp tcp6 udp udp6'
  # Skip UDP if a pod network's tunnel exists: it may hold the port, but the network will take that tunnel over.
  for name in ${TUNNELS:-}; do
    if [ -e "/sys/class/net/$name" ]; then tables='tcp tcp6'; fi
  done
  for table in $tables; do
    protocol=${table%6}
    case $wanted in *" $protocol:"*) [ -e "/proc/net/$table" ] || continue ;; *) continue ;; esac
    while read -r _ address _ state _; do
      # 0A is a listening socket, and those come first; 07 is one that is not connected.
      case $protocol:$state in tcp:0A | udp:07) ;; tcp:st | udp:*) continue ;; *) break ;; esac
      port=$((0x${address#*:}))
      case "$wanted " in *" $protocol:$port "*) ;; *) continue ;; esac
      holder=$(ss -Hlnp "--$protocol" "sport = :$port" 2>/dev/null | head -n 1)
      echo "$protocol $port ${address%:*} $holder"
    done <"/proc/net/$table"
  done
}
