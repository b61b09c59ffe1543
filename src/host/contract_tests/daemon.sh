#!/bin/sh
# stand-in for daemon 1.2.3 amd64
# This program does on a real host what the simulator assumes of it. The simulator reads the version from the line
# above, and would take the whole marker below as an order to crash, hence the brackets.
#
#   daemon --version
#   daemon FILE [check]    exits with 1 if FILE has the marker, and otherwise idles unless it is only to check

if [ "$1" = --version ]; then exec sed -n 2p "$0"; fi
if grep -qs 'stand-in-[c]rashes' "$1"; then exit 1; fi
[ "${2-}" = check ] || exec sleep infinity
