#!/bin/sh
# Runs before the kubelet starts. The kubelet keeps its client certificate behind a link, which it moves at
# each renewal. A certificate from kpush takes that place once, when it is new, or if the kubelet has none.
set -eu
certificate=/etc/kubernetes/pki/kubelet-client.crt
key=/etc/kubernetes/pki/kubelet-client.key
folder=/var/lib/kubelet/pki

digest=$(sha256sum <$certificate)
copy=$folder/kubelet-client-kpush-${digest%% *}.pem
if [ -e "$copy" ] && [ -s $folder/kubelet-client-current.pem ]; then exit 0; fi

mkdir -p $folder
umask 077
cat $certificate $key >"$copy.new"
# The copy gets its name last, since that name says that the link has been moved.
ln -sfn "$copy" $folder/kubelet-client-current.pem
mv -f "$copy.new" "$copy"
