# shellcheck shell=bash disable=SC2154
# How the baselines reach their hosts. The caller sets `options`, which are those of ssh.

# shellcheck disable=SC2029 # The commands are meant to be expanded here.
on() { ssh "${options[@]}" "$1" "set -e; $2"; }

# each FUNCTION ADDRESS...: runs it for all at once.
each() {
  local address job jobs=()
  for address in "${@:2}"; do
    "$1" "$address" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
}
