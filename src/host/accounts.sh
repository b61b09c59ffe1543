# shellcheck shell=sh
# Functions that change users and directories; read.sh and write.sh come first. An empty argument leaves that setting alone.

has_user() { getent passwd "$1" >/dev/null; }

# add_user NAME person|service UID HOME: no password opens the account, though it is not locked, since sshd may refuse a
# locked account its key too.
add_user() {
  ! has_user "$1" || return 0
  name=$1 kind=$2 uid=$3 home=$4
  # A home outlasts its user. Whoever comes back gets the same uid, unless another user has taken it.
  if [ -z "$uid" ] && former=$(stat -c %u -- "${home:-/home/$name}" 2>/dev/null) && ! has_user "$former"; then uid=$former; fi
  # So do a user's other files, and nobody else may inherit them with the uid. useradd counts people's uids up from 1000,
  # and services' down from 999.
  above='' below=''
  if [ -e "$STATE/former-users" ]; then
    while read -r known former; do
      if [ -z "$uid" ] && [ "$known" = "$name" ] && ! has_user "$former"; then uid=$former; fi
      if [ "$former" -ge "${above:-1000}" ] && [ "$former" -lt 50000 ]; then above=$((former + 1)); fi
      if [ "$former" -le "${below:-999}" ] && [ "$former" -gt 300 ]; then below=$((former - 1)); fi
    done <"$STATE/former-users"
  fi
  set -- --password '*' ${uid:+--uid "$uid"} ${home:+--home-dir "$home"}
  set -- "$@" ${above:+--key "UID_MIN=$above"} ${below:+--key "SYS_UID_MAX=$below"}
  if getent group "$name" >/dev/null; then set -- "$@" --gid "$name"; else set -- "$@" --user-group; fi
  if [ "$kind" = service ]; then set -- "$@" --system --shell /usr/sbin/nologin; fi
  if [ "$kind" = person ] || [ -n "$home" ]; then set -- "$@" --create-home; else set -- "$@" --home-dir /nonexistent; fi
  (umask 022 && { [ -z "$home" ] || mkdir -p -- "${home%/*}/"; } && useradd "$@" -- "$name")
}

# change_user NAME SHELL GROUPS-TO-JOIN GROUP-TO-LEAVE...: does nothing for a user who has gone.
change_user() {
  has_user "$1" || return 0
  name=$1
  [ -z "$2" ] || usermod --shell "$2" -- "$name" || return
  [ -z "$3" ] || usermod --append --groups "$3" -- "$name" || return
  shift 3
  for group; do
    case ",$(getent group "$group" | cut -d: -f4)," in *",$name,"*) gpasswd --delete "$name" -- "$group" || return ;; esac
  done
}

# drop_user NAME INSISTS: userdel refuses a user who has processes, with the status 8.
drop_user() {
  has_user "$1" || return 0
  uid=$(id -u -- "$1") && mkdir -p "$STATE" && printf '%s %s\n' "$1" "$uid" >>"$STATE/former-users" || return
  userdel -- "$1" || { [ "$?:$2" = 8:false ]; return; }
  # etcd runs as root again, and neither the copies of its keys nor its data may go to whoever gets the uid next.
  [ "$1" = etcd ] || return 0
  rm -rf /run/kpush-etcd || return
  if [ -d /var/lib/etcd ]; then find /var/lib/etcd/ -uid "$uid" -exec chown -h root:root {} +; fi
}

# put_directory PATH MODE OWNER: a link is refused, since whoever owns its parent could make it lead anywhere.
put_directory() {
  [ ! -L "$1" ] || fail "$1 is a link" || return
  if [ ! -d "$1" ]; then
    (umask 022 && mkdir -p -- "${1%/*}/" && mkdir -m "${2:-755}" -- "$1") && relabel "$1" || return
  fi
  { [ -z "$3" ] || chown -h -- "$3" "$1"; } && { [ -z "$2" ] || chmod -- "$2" "$1"; }
}

drop_directory() { getent passwd | cut -d: -f6 | grep -Fxq -- "$1" || rmdir -- "$1" 2>/dev/null || true; }
