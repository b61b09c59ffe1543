# shellcheck shell=sh
# Lists units' drop-ins; read.sh comes first. The disk is read, since systemd may not have loaded one yet.

# show_drop_ins ROOT UNIT...: each file with the names of its settings. A value can be a password, so none is shown.
show_drop_ins() {
  root=$1
  shift
  section drop-ins
  for unit; do
    # systemd also applies the folder of the unit's type, and that of each start of its name up to a dash.
    names="$unit ${unit##*.}" stem=${unit%.*}
    while [ "$stem" != "${stem%-*}" ]; do stem=${stem%-*} && names="$names $stem-.${unit##*.}"; done
    for folder in etc/systemd/system etc/systemd/system.control run/systemd/system usr/local/lib/systemd/system usr/lib/systemd/system; do
      for name in $names; do
        for path in "$root/$folder/$name.d/"*.conf; do
          [ -f "$path" ] || continue
          printf 'file %s %s\n' "$unit" "$path"
          while IFS='=' read -r key _ || [ -n "$key" ]; do
            case $key in *[![:alpha:][:blank:]]*) ;; *) printf 'sets %s\n' "$key" ;; esac
            key=''
          done <"$path"
        done
      done
    done
  done
}
