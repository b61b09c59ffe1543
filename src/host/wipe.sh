# shellcheck shell=sh disable=SC2154
# Functions that remove what kpush's services made while they ran; read.sh and write.sh come first.
# Each can be run twice, and takes only what it knows by name.

mounts_under() { cut -d' ' -f2 /proc/mounts | while read -r path; do case $path in "$1"/*) printf '%b\n' "$path" ;; esac done; }

# empty FOLDER...: unmounts all that is under each folder, and deletes the folder. It fails if a volume stays mounted,
# since that holds somebody's data.
empty() {
  for folder; do
    [ -d "$folder" ] || continue
    real=$(readlink -f "$folder") || return
    mounts_under "$real" | sort -r | while read -r path; do umount "$path"; done
    [ -z "$(mounts_under "$real")" ] || fail "cannot unmount all that is under $folder" || return
    rm -rf --one-file-system "${real:?}"/* "$real"/.[!.]* || return
    remove_if_empty "$folder"
  done
}

remove_if_empty() { rmdir -- "$@" 2>/dev/null || true; }

# rule_removals PREFIX COMMENT: from iptables-save's output, the input for `iptables-restore --noflush` that
# removes the chains with this prefix, the jumps to them, and the rules whose comment matches this pattern.
rule_removals() {
  while IFS= read -r line; do
    # shellcheck disable=SC2254 # It is a pattern.
    case $line in
      '*'*) chains='' && printf '%s\n' "$line" ;;
      # Declaring a chain empties it.
      ":$1"*) chain=${line%% *} && chains="$chains ${chain#:}" && echo "$chain - [0:0]" ;;
      "-A $1"*) ;;
      -A*" -"[jg]" $1"* | -A*\ --comment\ $2\ *) printf '%s\n' "-D${line#-A}" ;;
      COMMIT) for chain in $chains; do echo "-X $chain"; done && echo COMMIT ;;
    esac
  done
}

# drop_rules PREFIX COMMENT: deletes the chains and rules that rule_removals selects. The host's other rules are never
# rewritten, and so cannot be lost.
drop_rules() {
  for family in iptables ip6tables; do
    rules=$("$family-save" 2>/dev/null) || continue
    printf '%s\n' "$rules" | rule_removals "$1" "$2" | "$family-restore" --wait --noflush || return
  done
}

drop_links() {
  for link; do
    if [ -e "/sys/class/net/${link##*/}" ]; then ip link delete "${link##*/}" || [ ! -e "/sys/class/net/${link##*/}" ] || return; fi
  done
}

# forget_network NAME: removes what the CNI library and host-local have stored about that network.
forget_network() { rm -rf "/var/lib/cni/networks/$1" "/var/lib/cni/results/$1-"* "/var/lib/cni/cache/results/$1-"*; }

# wipe_network POD-NETWORK...: removes what the pod network left, through the wipe_engine that its script in
# components/network defines. A CNI that the operator brought has no such script, and is theirs to remove.
wipe_network() {
  command -v wipe_engine >/dev/null || return 0
  for pods; do
    wipe_engine "$pods" || return
    case $pods in *:*) version=-6 ;; *) version=-4 ;; esac
    if command -v ip >/dev/null; then ip $version route flush root "$pods" || return; fi
  done
  remove_if_empty /var/lib/cni/networks /var/lib/cni/results /var/lib/cni/cache/results /var/lib/cni/cache /var/lib/cni
  remove_if_empty /etc/cni/net.d /etc/cni /opt/cni/bin /opt/cni
}

# Removes the keys, and all else in $STATE that the rest of the wipe does not need, since backups and the files kept for
# an undo hold keys too.
wipe_keys() {
  # An adoption leaves this kubeconfig of kubeadm's in place, since programs such as kube-vip may read it.
  if [ -e "$STATE/kubeadm.tar" ]; then rm -f /etc/kubernetes/super-admin.conf || return; fi
  for entry in "$STATE"/*; do
    case ${entry##*/} in
      stamps | originals | units | enabled | store | digests | lease | cluster.json | record.json | keys.json) ;;
      *) if [ -d "$entry" ]; then empty "$entry"; else rm -f -- "$entry"; fi || return ;;
    esac
  done
  # keys.json goes last, because a rerun repeats this step only while that file exists.
  rm -f "$STATE/keys.json"
}

# Removes kpush's own folders. The stamps go first: a rerun that found stamps but no originals would delete the files
# that were put back.
wipe_state() {
  remove_if_empty /etc/kubernetes/files/* /etc/kubernetes/files /etc/kubernetes/pods
  remove_if_empty "$PKI/etcd" "$PKI" /etc/kubernetes /usr/local/libexec/kpush/dockershim /usr/local/libexec/kpush /usr/local/libexec
  remove_if_empty /etc/needrestart/conf.d /etc/needrestart /etc/systemd/networkd.conf.d \
    /etc/systemd/system/cloud-init-local.service.d /etc/systemd/system/multi-user.target.d \
    /etc/systemd/system/kubelet.service.d
  empty "$STATE/stamps" /run/kpush-kubectl "$STATE"
}
