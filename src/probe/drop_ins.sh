# shellcheck shell=sh
# Lists units' drop-ins; read.sh comes first. The disk is read, since systemd may not have loaded one yet.

# show_drop_ins ROOT UNIT...: prints each drop-in with the names of its settings, but no values, which can be passwords.
show_drop_ins() {
  root=$1
  shift
  section drop-ins
  for unit; do
    # systemd also reads the folder for the unit's type, and one for each prefix of its name that ends in a dash.
    names="$unit ${unit##*.}" stem=${unit%.*}
    while [ "$stem" != "${stem%-*}" ]; do stem=${stem%-*} && names="$names $stem-.${unit##*.}"; done
    for folder in etc/systemd/system etc/systemd/system.control run/systemd/system usr/local/lib/systemd/system usr/lib/systemd/system; do
      for name in $names; do
        for path in "$root/$folder/$name.d/"*.conf; do
          [ -f "$path" ] || continue
          printf 'file %s %s\n' "$unit" "$path"
          while IFS='=' read -r key value || [ -n "$key" ]; do
            value=${value#"${value%%[![:space:]]*}"}
            case ${value%%[[:space:]]*} in '' | no | false | off | 0 | default | all) how=clears ;; *) how=sets ;; esac
            case $key in *[![:alpha:][:blank:]]*) ;; *) printf '%s %s\n' $how "$key" ;; esac
            key=''
          done <"$path"
        done
      done
    done
  done
}
