# shellcheck shell=bash
# Runs on a host after a failure: the state and last words of containerd and each installed unit.
shopt -s nullglob
for file in /lib/systemd/system/containerd.service /etc/systemd/system/*.service; do
  [[ ! -L $file ]] || continue
  unit=${file##*/}
  echo "== $unit: $(systemctl show --property ActiveState,SubState,NRestarts "$unit" | paste -sd ' ')"
  journalctl --quiet --no-pager --no-hostname --lines 12 --unit "$unit" | cut -c-300
done
