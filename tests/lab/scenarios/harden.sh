#!/bin/bash
# harden.sh FIREWALL PUBLIC-KEY: switches a host to that firewall, sudo-rs, uutils and an sshd with only FIPS algorithms.
set -euo pipefail

if [[ $1 == ufw ]]; then
  ufw allow 22/tcp
  ufw --force enable
else
  systemctl enable --now firewalld
fi

ln -sf sudo-rs /usr/bin/sudo

ssh-keygen -q -t ecdsa -b 384 -N '' -f /etc/ssh/ssh_host_ecdsa_key
echo "$2" >>/home/ops/.ssh/authorized_keys
cat >/etc/ssh/sshd_config.d/fips.conf <<SSHD
KexAlgorithms ecdh-sha2-nistp256,ecdh-sha2-nistp384
Ciphers aes256-gcm@openssh.com,aes256-ctr
MACs hmac-sha2-512,hmac-sha2-256
HostKeyAlgorithms ecdsa-sha2-nistp384
PubkeyAcceptedAlgorithms ecdsa-sha2-nistp256
SSHD
systemctl restart ssh

for program in /usr/lib/cargo/bin/coreutils/*; do
  if [[ -e /usr/bin/${program##*/} ]]; then ln -sf "$program" /usr/bin; fi
done
