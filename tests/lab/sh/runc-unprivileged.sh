#!/bin/sh
# Stands in front of the hosts' runc. Pod sandboxes ask for a negative OOM score, which takes
# CAP_SYS_RESOURCE, and would rank a lab's pods above the machine's own work. They get zero.
bundle_follows=false
for word in "$@"; do
  if $bundle_follows; then
    sed -i 's/"oomScoreAdj": *-[0-9]*/"oomScoreAdj":0/' "$word/config.json"
    break
  fi
  if [ "$word" = --bundle ]; then bundle_follows=true; fi
done
exec /usr/libexec/runc "$@"
