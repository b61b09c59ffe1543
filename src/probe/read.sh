# shellcheck shell=sh
# Functions that read a host. None of them writes to its disk.

STATE=/var/lib/kpush
PKI=/etc/kubernetes/pki
LEASE=/run/kpush/lease
WRITE_LOCK=/run/kpush.lock

is_kubeadms() { [ -e /var/lib/kubelet/kubeadm-flags.env ]; }

# borrow_login: on a master of kubeadm's, takes the administrator's certificate and key out of admin.conf. curl needs
# them as files, and /run is no disk.
borrow_login() {
  CLIENT=/run/kpush-kubectl/kubeadm
  (
    umask 077 && mkdir -p "${CLIENT%/*}" || exit
    for part in certificate:crt key:key; do
      copy=$(mktemp "$CLIENT.XXXXXX") || exit
      sed -n "s/^ *client-${part%:*}-data: *//p" /etc/kubernetes/admin.conf | head -n 1 | base64 -d >"$copy"
      mv -f "$copy" "$CLIENT.${part#*:}"
    done
  ) </dev/null 2>/dev/null
}

# Use kpush's own client certificate, which lasts as long as the authority, or the admin's on a master that lacks it.
CLIENT=$PKI/kpush
[ -e $CLIENT.crt ] || CLIENT=$PKI/admin
API_NAME=127.0.0.1
# kubeadm's certificate for the API does not name loopback, and a host that kpush has taken may still meet one. This name
# is in kpush's too.
if is_kubeadms || [ -e /var/lib/kpush/kubeadm.tar ]; then API_NAME=kubernetes; fi
if is_kubeadms; then
  # kpush's kubectl and etcdctl come before the scripts that put them on the PATH.
  PATH=/usr/local/libexec/kpush:$PATH
  if [ ! -e $CLIENT.crt ] && [ -e /etc/kubernetes/admin.conf ]; then borrow_login; fi
fi
KUBECTL_LOGIN="--kubeconfig /dev/null --server https://127.0.0.1:6443 --certificate-authority $PKI/ca.crt
  --client-certificate $CLIENT.crt --client-key $CLIENT.key"
[ $API_NAME = 127.0.0.1 ] || KUBECTL_LOGIN="$KUBECTL_LOGIN --tls-server-name $API_NAME"

section() { printf '\n@@%s\n' "$1"; }

# side_by_side COMMAND COMMAND: runs both at once, and prints the first one's output before the second's.
side_by_side() { eval "$1" | { second=$(eval "$2"); cat && printf '%s\n' "$second"; }; }

# digest_of PATH "INODE SIZE CTIME": hashes the file only if it changed since `remember` saw it.
digest_of() {
  if { read -r known_digest known_identity <"$STATE/digests/${2%% *}"; } 2>/dev/null &&
    [ "$known_identity" = "$2" ]; then
    echo "$known_digest"
  else
    known_digest=$(sha256sum <"$1") && echo "${known_digest%% *}"
  fi
}

identity_of() { stat -L -c '%i %s %.9Z' -- "$1"; }

show_facts() {
  section facts
  read -r value </proc/sys/kernel/hostname && echo "hostname $value"
  echo "arch $(uname -m)"
  read -r _ value _ </proc/meminfo && echo "memory $value"
  if [ -d /run/systemd/system ]; then systemctl --version | head -n 1; fi
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then echo "cgroup2 yes"; fi
  for value in dnf apt-get; do
    if command -v $value >/dev/null; then echo "packages $value"; fi
  done
  for value in /sys/class/net/*; do
    for prefix in veth ${POD_LINKS:-}; do
      # shellcheck disable=SC2254 # It is a pattern.
      case ${value##*/} in $prefix*) continue 2 ;; esac
    done
    if { read -r mtu <"$value/mtu"; } 2>/dev/null; then echo "mtu:${value##*/} $mtu"; fi
  done
  show_network
  section swaps && cat /proc/swaps 2>/dev/null
  section store && ls -i "$STATE/store" 2>/dev/null
  show_manifest_copies
}

# Prints the files that give a pod of the control plane a second time. The kubelet reads them whatever their endings.
show_manifest_copies() {
  section manifest-copies
  for path in /etc/kubernetes/manifests/*; do
    case ${path##*/} in '*' | etcd.yaml | kube-apiserver.yaml | kube-controller-manager.yaml | kube-scheduler.yaml) continue ;; esac
    grep -lsxE '  name: "?(etcd|kube-apiserver|kube-controller-manager|kube-scheduler)"?' "$path"
  done
}

# Prints the host's routes and addresses. $POD_LINKS has patterns for how the names of pod networks' interfaces start.
# Their routes are left out, since there is one to every other node and no plan depends on them.
show_network() {
  set -- -e '^$'
  for prefix in ${POD_LINKS:-}; do set -- "$@" -e "^$prefix" -e " ${prefix}[^ ]*\$"; done
  if [ -e "$STATE/stamps/host.json" ] && command -v grep >/dev/null; then
    section routes && grep -v "$@" /proc/net/route
    section addresses && grep -B 8 'host LOCAL' /proc/net/fib_trie
    # Each pod's interface has link-local and multicast entries.
    section routes6 && grep -sv "$@" -e '^f[ef]' /proc/net/ipv6_route
    section addresses6 && grep -sv '^fe80' /proc/net/if_inet6
  else
    section routes && cat /proc/net/route
    section addresses && cat /proc/net/fib_trie
    section routes6 && cat /proc/net/ipv6_route 2>/dev/null
    section addresses6 && cat /proc/net/if_inet6 2>/dev/null
  fi
}

# show_resolvers FILE...: prints each file that exists, with its name servers.
show_resolvers() {
  section resolvers
  for path; do
    [ -r "$path" ] || continue
    printf '\n%s' "$path"
    while read -r key value _ || [ -n "$key" ]; do
      if [ "$key" = nameserver ]; then printf ' %s' "$value"; fi
      key=''
    done <"$path"
  done
}

# A reboot empties /run. The copy on the disk then says whose lease was the last, and reads as one that has ended.
read_lease() {
  lease_id='' lease_holder=''
  { read -r lease_id lease_process lease_renewed lease_holder <"$LEASE" ||
    read -r lease_id lease_process lease_renewed lease_holder <"$STATE/lease"; } 2>/dev/null || true
}

# Succeeds if a run is writing or uploading now. Its heartbeat may queue behind that work, so the work itself must count
# as a sign of life.
is_writing() {
  [ ! -e "$WRITE_LOCK" ] || flock -n -E 75 "$WRITE_LOCK" true 2>/dev/null
  [ $? != 75 ] || return 0
  for written in $(stat -c %Y "$STATE"/store/.upload.* 2>/dev/null); do
    [ $(($(date +%s) - written)) -ge 60 ] || return 0
  done
  return 1
}

# Prints "ID live|ended HOLDER". A lease is live while its holder's shell runs, and the holder has renewed it within a
# minute or is writing.
show_lease() {
  section lease-of-kpush
  read_lease
  [ -n "$lease_id" ] || return 0
  read -r now _ </proc/uptime
  if [ -d "/proc/$lease_process" ] && { [ $((${now%.*} - lease_renewed)) -lt 60 ] || is_writing; }; then live=live; else live=ended; fi
  echo "$lease_id $live $lease_holder"
}

show_boot() { section boot && cat /proc/sys/kernel/random/boot_id; }

show_commands() {
  section commands
  for name; do
    if command -v "$name" >/dev/null; then echo "$name"; fi
  done
}

show_packages() {
  section packages
  if command -v apt-get >/dev/null; then
    dpkg-query -W -f '${db:Status-Status} ${Package} ${Version}\n' "$@"
  else
    rpm -q --qf 'installed %{NAME} %{VERSION}-%{RELEASE}\n' "$@"
  fi 2>/dev/null
}

show_users() {
  section users
  for name; do
    if entry=$(getent passwd "$name"); then printf '%s:%s\n' "$entry" "$(id -nG -- "$name")"; fi
  done
}

# Prints a line "PATH<tab>TARGET" for each path that is a symbolic link. Only the target's first line is shown.
show_links() {
  section links
  for path; do
    if [ -L "$path" ]; then printf '%s\t%s\n' "$path" "$(readlink -- "$path" | head -n 1)"; fi
  done
}

# has_module NAME: succeeds if the kernel has the module. One that is built in may have no folder in /sys/module.
has_module() {
  [ -d "/sys/module/$(echo "$1" | tr - _)" ] && return
  case $1 in
    br_netfilter) [ -d /proc/sys/net/bridge ] && return ;;
    ip_vs) [ -e /proc/net/ip_vs ] && return ;;
    nf_tables) grep -qsw nft_do_chain /proc/kallsyms && return ;;
    overlay) case $(cat /proc/filesystems) in *overlay*) return ;; esac ;;
  esac
  case $(cat "/lib/modules/$(uname -r)/modules.builtin" 2>/dev/null) in */"$1".ko*) return ;; esac
  return 1
}

show_modules() {
  section modules
  for name; do
    if [ -d "/sys/module/$name" ] || has_module "$name"; then echo "$name"; fi
  done
}

# Prints sysctls with head, since the shell's `read` takes one byte at a time and the kernel answers only the first
# read.
show_sysctls() {
  section sysctls
  (cd /proc/sys && head -v -n 1 -- "$@" 2>/dev/null)
}

show_programs() {
  section programs
  stat -L -c '%f %i %s %.9Z %n' -- "$@" 2>/dev/null | while read -r mode inode size changed path; do
    echo "$mode $(digest_of "$path" "$inode $size $changed" 2>/dev/null) $inode $path"
  done
}

# show_files LIMIT PATH...: lists these files and the stamps, and prints each of at most LIMIT bytes, with one stat and
# one cat in all. It must come last in a script, since its output is raw bytes.
show_files() {
  limit=$1
  shift
  section files
  listing=$(stat -L -c '%f %U:%G %s %n' -- "$@" "$STATE"/stamps/*.json 2>/dev/null)
  printf '%s\n' "$listing"
  section contents
  printf '%s\n' "$listing" | {
    set --
    while read -r mode _ size path; do
      case $mode in 8???) if [ "$size" -le "$limit" ]; then set -- "$@" "$path"; fi ;; esac
    done
    if [ $# -gt 0 ]; then cat -- "$@"; fi
  }
}

# is_stored "INODE SIZE CTIME": succeeds if the file may be a program from the store. A disk that was copied file by
# file has other inodes, so a matching size counts too.
is_stored() {
  [ ! -e "$STATE/digests/${1%% *}" ] || return 0
  size=${1#* }
  stat -c %s "$STATE"/store/* 2>/dev/null | grep -qx "${size%% *}"
}

show_units() {
  section units
  listing=$(TZ=UTC systemctl show -p Id,ActiveState,SubState,UnitFileState,MainPID,InvocationID,NRestarts,ExecMainStartTimestamp -- "$@") || return
  printf '%s\n' "$listing"
  section running
  printf '%s\n' "$listing" | while IFS='=' read -r key pid; do
    if [ "$key" = MainPID ] && [ "$pid" != 0 ] && identity=$(identity_of "/proc/$pid/exe" 2>/dev/null); then
      # Hash only programs that kpush installed, since nothing needs the digests of others.
      if is_stored "$identity"; then echo "$pid $(digest_of "/proc/$pid/exe" "$identity")"; fi
    fi
  done
}

# run_check NUMBER COMMAND...: runs a check in the background, once for each word of $TRIES until it passes, and prints
# "NUMBER STATUS LAST-LINE". One that passes gets no last line, which would take two more programs.
run_check() {
  (
    number=$1
    shift
    for _ in ${TRIES:-once}; do
      said=$("$@" 2>&1 </dev/null)
      status=$?
      # Do not retry a refused connection (curl's 7), a missing curl (127) or a user's command.
      case $1:$status in *:0 | *:7 | *:127 | check_command:*) break ;; esac
    done
    if [ "$status" = 0 ]; then said=''; else said=$(printf '%s' "$said" | tail -n 1 | head -c 300); fi
    printf '%s %s %s\n' "$number" "$status" "$said"
  ) &
}

# Runs curl with no proxy and outside AppArmor, whose profile for curl denies it the cluster's certificates and sockets.
direct_curl() {
  set -- curl -q --silent --noproxy '*' "$@"
  if [ -e /etc/apparmor.d/curl ] && aa-enabled --quiet 2>/dev/null; then set -- aa-exec --profile unconfined -- "$@"; fi
  "$@"
}

fetch() { direct_curl --show-error --max-time 4 "$@"; }

# Uses HTTP/1.1: Kubernetes hangs up on an anonymous client of HTTP/2, and curl may take that for a broken answer.
check_http() { fetch --http1.1 --fail --insecure --output /dev/null "$1"; }

# Ignores the NOSPACE alarm: a full database still has its quorum, and mending it takes a run of kpush.
check_etcd() {
  answer=$(fetch 'http://127.0.0.1:2381/health?exclude=NOSPACE') || return
  echo "$answer"
  case $answer in *'"health":"true"'*) ;; *) is_only_full >/dev/null 2>&1 ;; esac
}

# Succeeds if the member has a quorum, and only NOSPACE alarms. Early patch releases of 3.4 and 3.5 leave just one such
# alarm out of their health, though each member may raise its own. curl goes first, as etcdctl waits for a leader.
is_only_full() {
  fetch http://127.0.0.1:2381/metrics | grep -qx 'etcd_server_has_leader 1' &&
    alarms=$(etcd_client --command-timeout 2s alarm list </dev/null) &&
    [ -n "$alarms" ] && ! printf '%s\n' "$alarms" | grep -qv NOSPACE
}

# Prints the member's size, the part of it that is in use, and its quota. Before 3.6, etcdctl cannot tell the quota.
etcd_space_metrics() {
  fetch http://127.0.0.1:2381/metrics |
    grep -E '^etcd_(mvcc_db_total_size_in_(use_in_)?bytes|server_quota_backend_bytes) '
}

# ask_api_server PATH CURL-OPTION...
ask_api_server() {
  path=$1
  shift
  fetch --cacert $PKI/ca.crt --cert $CLIENT.crt --key $CLIENT.key --connect-to ::127.0.0.1: "$@" \
    "https://$API_NAME:6443$path"
}

# ask_endpoint URL CURL-OPTION...: asks the API where this host's services do, which may be at its balancer.
ask_endpoint() {
  endpoint=$1
  shift
  case $endpoint in https://127.0.0.1:6444/*) endpoint=https://$API_NAME${endpoint#https://127.0.0.1} ;; esac
  fetch --cacert $PKI/ca.crt --connect-to "$API_NAME:6444:127.0.0.1:" "$@" "$endpoint"
}

check_api_server() {
  answer=$(ask_api_server "$1") || return
  [ "$answer" = ok ] && return
  printf '%s\n' "$answer" | while read -r line; do
    case $line in '[-]'*) printf '%s; ' "$line" ;; esac
  done
  printf '%s did not say ok\n' "$1"
  return 1
}

# Passes on any answer through the balancer, since the API servers' health is for their own gates to judge.
check_balancer() { ask_endpoint https://127.0.0.1:6444/version --http1.1 --output /dev/null; }

# check_serves URL: passes if a server with a certificate from this cluster's authority answers with a status under 500.
check_serves() {
  answer=$(fetch --http1.1 --cacert $PKI/ca.crt --output /dev/null --write-out '%{http_code}' "$1/healthz") || return
  [ "$answer" -lt 500 ]
}

# check_follows ADDRESS:PORT EPOCH: passes if the kubelet there has a certificate of this epoch. A certificate that
# names no epoch is of epoch 1.
check_follows() {
  said=$(fetch --http1.1 --verbose --cacert $PKI/ca.crt --output /dev/null "https://$1/healthz" 2>&1) || return
  said=$(printf %s "$said" | grep -oE 'kpush-epoch-[0-9]+' | head -n 1)
  [ "${said:-kpush-epoch-1}" = "kpush-epoch-$2" ]
}

# check_version PROGRAM VERSION: fails, printing the program's own version, if that differs. A program that reports no
# version passes: it may be built without one, or be broken, which is for its gate to find.
check_version() {
  said=$(timeout 20 "$1" --version 2>/dev/null </dev/null | head -n 1 | grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | head -n 1)
  case $said in '' | 0.0.0 | "$2") return 0 ;; esac
  echo "$said"
  return 1
}

# check_runs UNIT VERSION: runs check_version on the program of the unit's main process.
check_runs() { check_version "/proc/$(systemctl show -p MainPID --value -- "$1")/exe" "$2"; }

# Asks kube-proxy at the address in its configuration. It fails at once if there is none, since curl would take the path
# for a host name and wait for the resolver. kube-proxy calls itself healthy for a minute even if the kernel takes none
# of its rules, so in the mode nftables its table must be there too, in each of the cluster's families.
check_kube_proxy() {
  address='' mode='' ranges=''
  while read -r key value; do
    value=${value#[\"\']} && value=${value%[\"\']}
    case $key in healthzBindAddress:) address=$value ;; mode:) mode=$value ;; clusterCIDR:) ranges=$value ;; esac
  done </etc/kubernetes/kube-proxy.yaml
  [ -n "$address" ] && check_http "http://$address/healthz" || return
  [ "$mode" = nftables ] || return 0
  for range in "${ranges%,*}" "${ranges#*,}"; do
    case $range in *:*) table=ip6 ;; *) table=ip ;; esac
    nft list tables | grep -qx "table $table kube-proxy" && continue
    echo "there is no nftables table $table kube-proxy" >&2
    return 1
  done
}

# Checks that Docker is active before pinging it, since a request to a stopped Docker's socket would start it.
check_docker() {
  systemctl is-active docker.service && fetch --fail --unix-socket /var/run/docker.sock http://localhost/_ping
}

# check_cri SOCKET VERSION: makes the gRPC call Status, with an empty request. Unlike a list call, Status reaches the
# real backend behind a proxy. The hexadecimal is "RuntimeReady" followed by true.
check_cri() {
  [ -S "$1" ] || { echo "the CRI call Status got no answer on $1" && return 7; }
  answer=$(printf '\000\000\000\000\000' | fetch --http2-prior-knowledge --unix-socket "$1" \
    -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @- \
    "http://localhost/runtime.$2.RuntimeService/Status" | od -An -v -tx1 | tr -d ' \n')
  case $answer in
    *52756e74696d6552656164791001*) return ;;
    '') echo "the CRI call Status got no answer on $1" ;;
    *) echo "the runtime on $1 says that it is not ready" ;;
  esac
  return 1
}

# check_reach ADDRESS PORT: fails if packets do not get to that port and back. Nothing need listen yet, since a refusal
# proves the path. Any other error, such as having no bash, proves nothing and so passes.
check_reach() {
  for _ in first second; do
    # shellcheck disable=SC2016 # The inner shell expands them.
    said=$(timeout 4 bash -c ': <"/dev/tcp/$0/$1"' "$1" "$2" 2>&1)
    case $?:$said in
      124:*) said='no answer' ;;
      # A firewall's "administratively prohibited" is this error in IPv6, and the next one in IPv4.
      *'connect: Permission denied'*) case $1 in *:*) said='prohibited' ;; *) return 0 ;; esac ;;
      *'No route to host'*) said='no route to host' ;;
      *'Network is unreachable'*) said='network is unreachable' ;;
      *) return 0 ;;
    esac
  done
  echo "$said"
  return 1
}

check_holds() { [ -n "$(ip -o address show to "$1")" ]; }

# check_resolves NAME ADDRESS: passes if the name is that address, or has it among its own.
check_resolves() { [ "$1" = "$2" ] || timeout 20 getent ahosts -- "$1" | cut -d' ' -f1 | grep -qxF -- "$2"; }

# check_vacant ADDRESS: fails if a neighbour has the address. One whose firewall drops the connection still answers the
# kernel's question for its link address, which is asked anew once the old answer has been dropped.
check_vacant() {
  ip neighbour flush to "$1" 2>/dev/null
  # shellcheck disable=SC2016 # The inner shell expands it.
  said=$(timeout 2 bash -c ': <"/dev/tcp/$0/6443"' "$1" 2>&1)
  case $?:$said in 0:* | *refused*) said='a connection to it is answered' ;; *) said='' ;; esac
  owner=$({ ip neighbour show to "$1" nud reachable || grep "^$1 .* 0x2 " /proc/net/arp; } 2>/dev/null |
    grep -oE ' ([0-9a-f]{2}:){5}[0-9a-f]{2}' | head -n 1)
  [ -z "$owner" ] || said="it is at the link address$owner"
  echo "$said"
  [ -z "$said" ]
}

# check_sends ADDRESS PORT COUNT: sends that many datagrams, each from a new socket, since a refusal ends the old one.
# It fails only if this host has no means to send them.
check_sends() {
  # shellcheck disable=SC2016 # The inner shell expands them.
  said=$(bash -c 'for ((n = 0; n < $2; n++)); do echo >"/dev/udp/$0/$1"; done; exit 0' "$@" 2>&1) || return
  case $said in *'No such file'*) return 1 ;; esac
}

# unheard_datagrams IPv4|IPv6: prints how many datagrams have got through the firewall to a port on which nothing
# listens.
unheard_datagrams() {
  case $1 in
    IPv4) while read -r protocol _ count _; do
      case $protocol$count in Udp:[0-9]*) echo "$count" ;; esac
    done </proc/net/snmp ;;
    IPv6) sed -n 's/^Udp6NoPorts[[:space:]]*//p' /proc/net/snmp6 ;;
  esac
}

# check_received FAMILY PORT COUNT: waits for unheard_datagrams to reach COUNT. A port that is in use adds nothing to
# that number, so it cannot be tested and passes.
check_received() {
  ! grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$2") " /proc/net/udp /proc/net/udp6 || return 0
  for pause in 0 1 2; do
    sleep $pause
    [ "$(unheard_datagrams "$1")" -lt "$3" ] || return 0
  done
  echo 'datagrams do not arrive'
  return 1
}

# check_digest PATH DIGEST: passes too if the file is too large to read in time, which proves nothing.
check_digest() {
  said=$(timeout 100 sha256sum -- "$1")
  [ $? = 124 ] || [ "${said%% *}" = "$2" ]
}

has_process() { grep -qsx "$1" /proc/[0-9]*/comm || { echo "$1 is not running" && false; }; }

check_no_pod() {
  found=$(grep -lsx "$1" /proc/[0-9]*/comm)
  for comm in $found; do
    if grep -qs kubepods "${comm%comm}cgroup"; then echo "it is still running" && return 1; fi
  done
}

PACKAGE_LOCKS='/var/lib/dpkg/lock-frontend /var/lib/dpkg/lock /var/lib/apt/lists/lock /var/cache/apt/archives/lock
  /var/lib/rpm/.rpm.lock /run/dnf/rpmtransaction.lock'
# dnf 4 writes its process id into these.
PACKAGE_PID_FILES='/var/cache/dnf/metadata_lock.pid /var/cache/dnf/download_lock.pid /var/lib/dnf/rpmdb_lock.pid'

# held_by PID FILE: fails, naming the process, if it is alive.
held_by() {
  { read -r name <"/proc/$1/comm"; } 2>/dev/null || return 0
  echo "$name (pid $1) holds $2"
  return 1
}

check_package_lock() {
  for lock in $PACKAGE_PID_FILES; do
    if pid=$(cat "$lock" 2>/dev/null) && [ -n "$pid" ]; then held_by "$pid" "$lock" || return; fi
  done
  table=$(cat /proc/locks 2>/dev/null)
  for lock in $PACKAGE_LOCKS; do
    inode=$(stat -L -c %i "$lock" 2>/dev/null) || continue
    printf '%s\n' "$table" | while read -r _ _ _ _ pid file _; do
      [ "${file##*:}" = "$inode" ] || continue
      # The table's device need not be the one that stat reports, so the open file itself decides.
      for open in /proc/"$pid"/fd/*; do
        # shellcheck disable=SC3013 # Both dash and bash have -ef.
        if [ "$open" -ef "$lock" ]; then held_by "$pid" "$lock" || exit; fi
      done
    done || return
  done
}

# Fails if an update waits for a reboot. Debian writes /run/reboot-required only if unattended-upgrades is installed, so
# a kernel that was installed after the boot counts too.
check_needs_no_reboot() {
  [ ! -e /run/reboot-required ] && read -r uptime _ </proc/uptime || return
  for installed in $(stat -c %Z /boot/vmlinuz-* 2>/dev/null); do
    [ $(($(date +%s) - installed)) -ge "${uptime%.*}" ] || return
  done
  if command -v dnf >/dev/null; then timeout 100 dnf needs-restarting -r; fi
}

# check_masquerades SCRIPT IPTABLES. An operator may have replaced the script with one that does not masquerade, and
# then no rule is expected.
check_masquerades() {
  ! grep -qs MASQUERADE "/usr/local/libexec/kpush/$1" || "$2" -w 5 -t nat -S POSTROUTING | grep -q 'kpush.* MASQUERADE'
}

check_command() { (umask 022 && timeout 60 sh -c "$1"); }

# show_node SERVER NAME: prints the Node and its Lease, fetched with the kubelet's own credentials and API address.
show_node() {
  while read -r key value; do
    case $key in client-certificate:) node_certificate=$value ;; client-key:) node_key=$value ;; esac
  done </etc/kubernetes/kubelet.conf
  for object in "node api/v1/nodes" "lease apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"; do
    section "${object% *}"
    ask_endpoint "$1/${object#* }/$2" --fail --cert "$node_certificate" --key "$node_key" 2>&1
  done
}

# Runs kubectl as kpush. HOME gives it a cache under /run, which is not on disk. Without a cache, a legacy kubectl lists
# the whole API again for each kind.
kube() {
  # shellcheck disable=SC2086 # They are several words.
  HOME=/run/kpush-kubectl NO_PROXY='*' kubectl $KUBECTL_LOGIN "$@"
}

etcd_client() {
  NO_PROXY='*' etcdctl --endpoints https://127.0.0.1:2379 --cacert $PKI/etcd/ca.crt \
    --cert $PKI/etcd/healthcheck-client.crt --key $PKI/etcd/healthcheck-client.key "$@"
}

# exit_if_api_down STATUS: call it after kubectl has failed. Exits with STATUS if the API server is unwell, or else with 1.
exit_if_api_down() { if check_api_server /healthz >&2; then exit 1; else exit "$1"; fi; }
