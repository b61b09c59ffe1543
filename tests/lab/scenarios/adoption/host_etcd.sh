# shellcheck shell=bash
# Runs on a master of kubeadm's: moves its etcd out of the static pod and into a service, with the same flags and data.
mv /etc/kubernetes/manifests/etcd.yaml /root
mapfile -t flags < <(sed -n 's/^ *- --/--/p' /root/etcd.yaml)
while pgrep --exact etcd >/dev/null; do sleep 0.1; done
systemd-run --quiet --collect --unit etcd /root/etcd "${flags[@]}"
