# shellcheck shell=bash
# Prints each command line once, looking five times a second. With `net` it keeps to this network
# namespace, since the operator's seat sees all of the machine's processes.
own=
if [[ ${1:-} == net ]]; then own=$(stat --dereference --format %i /proc/self/ns/net); fi
while sleep 0.2; do
  ps -eww -o netns= -o args=
done | awk -v own="$own" '(own == "" || $1 == own) && !seen[$0]++ { print; fflush() }'
