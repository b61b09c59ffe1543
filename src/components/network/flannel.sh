# shellcheck shell=sh
# Removes what flannel leaves on a host. host/wipe.sh has the functions that this calls.

# wipe_engine POD-NETWORK
wipe_engine() {
  drop_links flannel.1 flannel-v6.1 flannel-wg flannel-wg-v6 cni0 && drop_rules FLANNEL- '"flanneld*"' &&
    forget_network kpush && empty /run/flannel /var/lib/cni/flannel && drop_old_flannel_rules "$1"
}

# drop_old_flannel_rules POD-NETWORK: deletes the six rules of flannel 0.14. They have neither chains nor comments, so
# they are matched by their text.
drop_old_flannel_rules() {
  rules=$(iptables-save 2>/dev/null) || return 0
  printf '%s\n' "$rules" | while IFS= read -r line; do
    case ${line% --random-fully} in
      '*'* | COMMIT) printf '%s\n' "$line" ;;
      "-A FORWARD -"[sd]" $1 -j ACCEPT" | "-A POSTROUTING -s $1 -d $1 -j RETURN" | \
        "-A POSTROUTING -s $1 ! -d 224.0.0.0/4 -j MASQUERADE" | "-A POSTROUTING ! -s $1 -d $1 -j MASQUERADE" | \
        "-A POSTROUTING ! -s $1 -d "*[0-9]" -j RETURN") printf '%s\n' "-D${line#-A}" ;;
    esac
  done | iptables-restore --wait --noflush
}
