#!/bin/bash
# A stand-in for vagrant. A machine that runs is the file NAME.running.
set -euo pipefail
shopt -s nullglob

case $1 in
  status) for file in *.running; do echo "1,${file%.running},state,running"; done ;;
  up) touch "$2.running" ;;
  ssh-config) printf 'Host %s\n  User vagrant\n  UserKnownHostsFile /dev/null\n  IdentityFile "/a b/key"\n' "$2" ;;
  ssh) echo 'ssh-ed25519 AAAAC3 root@box' ;;
  destroy) rm -f "$3.running" ;;
  *) exit 1 ;;
esac
