#!/bin/sh
# Serves one connection on standard input. It runs in a private mount namespace, where the
# accounts, sudoers and PAM rules are those in the folder given.
set -eu
mount -n -t tmpfs -o mode=755 tmpfs /run
mount -n -t tmpfs tmpfs /var/log
mkdir /run/sshd
for file in "$1"/etc/*; do
    [ ! -e "/etc/${file##*/}" ] || mount -n --bind "$file" "/etc/${file##*/}"
done
[ ! -e "$1/no-sudo" ] || mount -n --bind /dev/null /usr/bin/sudo
[ ! -e "$1/sh-is-bash" ] || mount -n --bind /bin/bash /bin/sh
if [ -e "$1/noexec-tmp" ]; then
    for folder in /tmp /var/tmp; do
        mount -n --rbind $folder $folder
        mount -n -o remount,bind,noexec $folder
    done
fi
exec /usr/sbin/sshd -i -f "$1/sshd_config" -E "$1/log"
