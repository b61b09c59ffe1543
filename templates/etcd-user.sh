#!/bin/sh
# Runs as root before each start of an etcd that has a user of its own, and gives that user what it needs.
set -eu
umask 077
pki=/etc/kubernetes/pki/etcd files=/etc/kubernetes/files/etcd copies=/run/kpush-etcd data=/var/lib/etcd

# The unit shows etcd these copies in the place of the originals, which stay root's. The authority's key is not among them.
mkdir $copies/pki
cp $pki/*.crt $pki/server.key $pki/peer.key $copies/pki
if [ -d $files ]; then cp -R $files $copies/files; fi
chown -hR etcd:etcd $copies

# Root wrote the data if it comes from a restore, or from an etcd of the default profile.
mkdir -p $data
chown etcd:etcd $data
if [ -e $data/member ]; then chown -hR etcd:etcd $data/member; fi
