# shellcheck shell=sh
# Removes a member's data. host/wipe.sh has the functions that this calls.

wipe_etcd() { empty /var/lib/etcd && rm -f /etc/kubernetes/etcd-bootstrap.env; }
