# shellcheck shell=bash
# Runs on a host. Prints what an installer could take from it or leave on it, one thing to a line.

# Logs, systemd's own notes and container images are no installer's to put back.
find / -xdev \( -path /var/log/journal -o -path /var/lib/systemd -o -path /var/lib/containerd -o -path /opt/containerd \
  -o -path /tmp -o -path /var/tmp \) -prune -o -path '/var/log/*' -print -o -type f -printf '%p %m %s\n' -o -print
find /var/lib/kubelet -mindepth 1
cat /etc/hosts /etc/containerd/config.toml
cut -d' ' -f2 /proc/mounts | grep -v '^/run/user/'
systemctl list-units --state active,activating,failed --plain --no-legend '*.service' | cut -d' ' -f1 | grep -v -e '^systemd-' -e '^dbus' -e '^user'
pgrep -l 'kube|etcd|haproxy|shim|pause|coredns|httpd' || true
ip -o link | cut -d' ' -f2
ip route
ip netns
{ iptables-save && ip6tables-save; } | grep -E '^-A|^:\S+ - '
