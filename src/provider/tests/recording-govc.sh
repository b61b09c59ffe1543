#!/bin/sh
# Notes its command line, and runs the real govc. It refuses the command that the file `broken` names.
echo "$*" >>command-lines
if [ "$1" = "$(cat broken 2>/dev/null)" ]; then
  echo "refused, with $GOVC_URL and $GOVC_PASSWORD" >&2
  exit 1
fi
exec "$KPUSH_TEST_GOVC" "$@"
