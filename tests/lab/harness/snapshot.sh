# shellcheck shell=bash
# Runs on a host. Prints `KIND NAME<tab>STATE` for all that an installer might change, and
# leaves out what running services change by themselves.

# A ctime cannot be set back, so even a file rewritten with the same bytes shows. The backup timer may fire in any test.
find / -xdev -ignore_readdir_race \
  \( -path /var/log -o -path /var/lib/kpush/lease -o -path /var/lib/kpush/history -o -path /var/lib/\* ! -path /var/lib/kpush\* ! -path /var/lib/dpkg\* \) -prune \
  -o -path /var/lib/kpush/backups \
  -o -regex '/var/lib/kpush/backups/\(scheduled-.*\|\.draft\|index\|failures\)' -prune \
  -o -type d -printf 'file %p\t%m %U:%G\n' \
  -o -printf 'file %p\t%m %U:%G %s %C@\n'

# kubeadm's files for the kubelet are among what was left out above.
find /var/lib/kubelet -maxdepth 1 \( -name '*.yaml' -o -name '*.env' \) -printf 'file %p\t%m %U:%G %s %C@\n'

# Each start has its own invocation id, and ExecReload holds the time of the last reload.
systemctl show --state active --property Id,InvocationID,ExecReload '*.service' |
  awk -v RS= -F '\n' '{
    state = ""
    for (i = 1; i <= NF; i++) if ($i ~ /^Id=/) unit = substr($i, 4); else state = state " " $i
    sub(/\.service$/, "", unit)
    if (unit !~ /^(systemd-|dbus$)/) print "unit " unit "\t" state
  }'

ip route | awk '$2 == "via" { print "route " $1 "\t" $3 }'
sysctl net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables | sed 's/^/sysctl /; s/ = /\t/'
