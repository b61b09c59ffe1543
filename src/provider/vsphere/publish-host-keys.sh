#!/bin/sh
# Tells kpush this machine's public SSH host keys. vSphere forgets them when the machine is switched off.
set -eu
keys=$(cut -d ' ' -f 1,2 /etc/ssh/ssh_host_*_key.pub | tr '\n' ,)
vmware-rpctool "info-set @VARIABLE@ $keys"
