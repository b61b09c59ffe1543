# shellcheck shell=sh
# Removes what the routes network leaves on a host. host/wipe.sh has the functions that this calls.

wipe_engine() { drop_links cni0 && drop_rules KUBE- kpush && forget_network kpush; }
