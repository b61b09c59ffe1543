#!/bin/bash
# A stand-in for `gcloud compute instances`. An instance is NAME.instance in the current folder, and its guest
# attributes are NAME.keys. The file `expired` makes every call fail, and `create.flags` has the last creation's flags.
set -euo pipefail
shopt -s nullglob

fail() { echo "ERROR: $*" >&2 && exit 1; }

[[ $1:$2:$CLOUDSDK_COMPUTE_ALLOW_PARTIAL_ERROR == compute:instances:false ]] || fail "the stand-in does not do that"
[[ ! -e expired ]] || fail "Reauthentication failed."
file=$4.instance
case $3 in
  list) jq -s . /dev/null "${4#--filter=name~^}"*.instance ;;
  get-guest-attributes) cat "$4.keys" || fail "The resource 'hostkeys/' of type 'Guest Attribute' was not found." ;;
  create)
    for flag; do if [[ $flag == --description=* ]]; then mark=${flag#*=}; fi; done
    jq -n --arg name "$4" --arg mark "$mark" --arg id $$ '{name: $name, id: $id, description: $mark, status: "RUNNING",
      zone: "projects/p/zones/z", networkInterfaces: [{networkIP: "192.0.2.5"}]}' >"new.$$"
    ln "new.$$" "$file" || fail "The resource already exists"
    printf '%s\n' "${@:5}" >create.flags
    cat >user-data
    ;;
  start) sed -i s/TERMINATED/RUNNING/ "$file" ;;
  delete) [[ $6 == --keep-disks=data ]] && rm "$file" ;;
  *) fail "the stand-in does not do that" ;;
esac
