# shellcheck shell=sh disable=SC2154
# Functions that change a host; read.sh comes first. A live file is only ever replaced by a
# rename, and content comes from standard input, so that no secret is on a command line.

# Waits for the host's write lock. A command outlives its connection, so a run that was killed may still be writing.
lock_writes() {
  if command -v flock >/dev/null; then
    exec 9>"$WRITE_LOCK" && flock -w 600 9 || exit
  fi
  [ -d "$STATE/store" ] || mkdir -p "$STATE/digests" "$STATE/stamps" "$STATE/store" || exit
}

# step NUMBER COMMAND...: runs one step, and exits if it fails. Its output goes to standard error, after its number.
step() {
  printf '\n@@step %s\n' "$1" >&2
  shift
  "$@" >&2 9>&- || exit
}

fail() {
  echo "$*" >&2
  return 1
}

# measure_disk FOLDER: sets $disk_size and $disk_free, in bytes, for the filesystem that holds FOLDER.
measure_disk() {
  blocks=$(stat -f -c '%S %b %a' -- "$1") || return
  # shellcheck disable=SC2086 # They are three numbers.
  set -- $blocks
  # shellcheck disable=SC2034 # The callers read them.
  disk_size=$(($1 * $2)) disk_free=$(($1 * $3))
}

megabytes() { echo "$(($1 / 1000000)).$(($1 / 100000 % 10)) MB"; }

# beside PATH: sets $new to a free temporary name in the same folder as PATH.
beside() {
  new=${1%/*}/.${1##*/}.kpush-new
  [ -d "${1%/*}/" ] || (umask 022 && mkdir -p -- "${1%/*}") || return
  if [ -e "$new" ] || [ -L "$new" ]; then rm -f -- "$new"; fi
}

# Fails, and leaves nothing of $new behind.
abandon() {
  rm -f -- "$new"
  return 1
}

# publish PATH: renames $new to PATH.
publish() {
  mv -fT -- "$new" "$1" || abandon || return
  relabel "$1"
}

has_selinux() { [ -e /sys/fs/selinux/enforce ]; }

# relabel PATH: gives a file its SELinux label, since a renamed file keeps that of the name it was made under.
relabel() {
  if has_selinux && command -v restorecon >/dev/null; then restorecon -- "$1"; fi
}

# receive SIZE: writes SIZE bytes of standard input to $new, and fails if a broken connection ends the input early. One
# dd copies, counts and syncs, since starting programs is most of what a small file costs.
receive() {
  report=$(dd of="$new" bs=64K count="$1" iflag=count_bytes,fullblock conv=fsync 2>&1) || fail "$report" || return
  case ${report##*records out?} in "$1 byte"*) ;; *) fail "the content did not arrive whole" ;; esac
}

set_mode() { chown -- "$3" "$1" && chmod -- "$2" "$1"; }

# put_file PATH MODE OWNER SIZE
put_file() {
  beside "$1" && true >"$new" || return
  # shellcheck disable=SC3067 # Both dash and bash have -G.
  if [ "$3" = root:root ] && [ -G "$new" ]; then chmod -- "$2" "$new"; else set_mode "$new" "$2" "$3"; fi &&
    receive "$4" || abandon || return
  publish "$1"
}

# put_link PATH TARGET
put_link() { beside "$1" && ln -s -- "$2" "$new" && publish "$1"; }

# put_block PATH BEGIN END SIZE: replaces the lines from BEGIN to END, or appends. An opening
# line that is never closed keeps what follows it.
put_block() {
  block=$(head -c "$4" && echo .) && block=${block%.} && [ "${#block}" -eq "$4" ] || return
  splice_block "$@"
}

# splice_block PATH BEGIN END: replaces the lines from BEGIN to END with $block, or appends it.
splice_block() {
  [ -e "$1" ] || [ -n "$block" ] || return 0
  [ -e "$1" ] || { beside "$1" && (umask 022 && : >"$1"); } || return
  target=$(readlink -f -- "$1") && beside "$target" || return
  cp -p -- "$target" "$new" || abandon || return
  held='' open=''
  {
    while IFS= read -r line || [ -n "$line" ]; do
      if [ "$line" = "$2" ]; then
        printf %s "$held" && held='' open=yes
      elif [ -n "$open" ] && [ "$line" = "$3" ]; then
        printf %s "$block" && held='' open='' block=''
      elif [ -n "$open" ]; then
        held="$held$line
"
      else
        printf '%s\n' "$line"
      fi || abandon || return
    done <"$target"
    printf %s%s "$held" "$block"
  } >"$new" && sync -d -- "$new" || abandon || return
  # A file that is a mount point, as /etc/hosts is in a container, cannot be renamed over.
  mv -fT -- "$new" "$target" 2>/dev/null || { overwrite "$target" && rm -f -- "$new"; } || abandon || return
  relabel "$target"
}

# overwrite PATH: copies $new over PATH in place. The file is first padded to its new size with blank lines, so that a
# full disk cannot cut it short.
overwrite() {
  had=$(wc -c <"$1") && needs=$(wc -c <"$new") || return
  if [ "$needs" -gt "$had" ] && ! yes '' | head -c $((needs - had)) >>"$1"; then
    truncate -s "$had" -- "$1"
    return 1
  fi
  cat -- "$new" 1<>"$1" && truncate -s "$needs" -- "$1"
}

# remember PATH DIGEST: caches a file's digest, so that later probes need not hash it. Call it after making any link to
# the file, since that changes the ctime by which the cache is checked.
remember() {
  identity=$(identity_of "$1") && echo "$2 $identity" >"$STATE/digests/${identity%% *}"
}

# copy_file FROM TO: a failed copy is removed, or it could later be put back as if it were whole.
copy_file() { cp -p -- "$1" "$2" || { rm -f -- "$2" && false; }; }

# link_or_copy FROM TO: makes a hard link, or else a copy. Under SELinux it always copies: links share one label, so
# relabelling /var would keep a live program from starting.
link_or_copy() {
  if ! has_selinux && ln -L -- "$1" "$2" 2>/dev/null; then return 0; fi
  copy_file "$1" "$2"
}

# verified DIGEST: sets $stored to the artifact's path in the store. If the file is damaged, it is removed and this
# fails.
verified() {
  stored=$STATE/store/$1
  [ "$(digest_of "$stored" "$(identity_of "$stored")")" = "$1" ] && return
  rm -f "$stored"
  fail "the stored copy was damaged and has been removed; the next run uploads it again"
}

# install_program PATH DIGEST
install_program() {
  verified "$2" || return
  # The stored copy shares its owner and its mode with the programs that were linked to it, and those may have changed.
  # shellcheck disable=SC3067 # Both dash and bash have -O and -G.
  { [ -O "$stored" ] && [ -G "$stored" ]; } || chown root:root "$stored" || return
  chmod 755 "$stored" || return
  # shellcheck disable=SC3013 # Both dash and bash have -ef.
  if [ ! "$stored" -ef "$1" ]; then
    beside "$1" && link_or_copy "$stored" "$new" && sync -d -- "$new" && publish "$1" || return
  fi
  remember "$stored" "$2" && remember "$1" "$2"
}

# copy_under FOLDER PATH: only a program from the store is linked, since it is large. A link to any other file would
# follow each change of its mode, and each edit in place.
copy_under() {
  mkdir -p -- "$1${2%/*}" && rm -f -- "$1$2" || return
  if [ -x "$2" ] && is_stored "$(identity_of "$2")"; then link_or_copy "$2" "$1$2"; else copy_file "$2" "$1$2"; fi
}

# copy_entry FROM TO: a link is copied as a link.
copy_entry() { cp -Pp -- "$1" "$2" || { rm -f -- "$2" && false; }; }

# save_entry FOLDER PATH
save_entry() { mkdir -p -- "$1${2%/*}" && rm -f -- "$1$2" && copy_entry "$2" "$1$2"; }

# put_entry COPY PATH
put_entry() { beside "$2" && copy_entry "$1" "$new" && publish "$2"; }

# preserve PATH...: saves the files that were there before kpush, for `remove` to put back.
preserve() {
  for path; do save_entry "$STATE/originals" "$path" || return; done
}

# archive TO PATH...: saves those of the paths that exist, for root's eyes only. An archive that is there already stays,
# since the files may have changed since.
archive() {
  to=$1
  shift
  [ ! -e "$to" ] || return 0
  for path; do
    shift
    if [ -e "$path" ]; then set -- "$@" "${path#/}"; fi
  done
  beside "$to" && (umask 077 && tar -C / -cf "$new" -- "$@" </dev/null) && sync -d -- "$new" || abandon || return
  publish "$to"
}

# remove PATH: puts back the file that was there before kpush, or deletes PATH if there was none. The saved original is
# kept, so that removing twice does no harm.
remove() {
  if [ -e "$STATE/originals$1" ] || [ -L "$STATE/originals$1" ]; then
    put_entry "$STATE/originals$1" "$1"
  else
    rm -f -- "$1" "${1%/*}/.${1##*/}.kpush-new"
  fi
}

# forget PLAYBOOK: deletes the files that were kept for the playbook's undo.
forget() { [ ! -e "$STATE/kept/$1" ] || rm -rf "$STATE/kept/$1"; }

# keep PLAYBOOK PATH...: copies files for an undo. A path that is kept already is skipped, since the older copy is the
# one from before the unfinished change.
keep() {
  kept=$STATE/kept/$1
  shift
  [ $# -gt 0 ] || return 0
  mkdir -p "$kept" && : >>"$kept/paths" || return
  for path; do
    while IFS= read -r known; do
      if [ "$known" = "$path" ]; then continue 2; fi
    done <"$kept/paths"
    if [ -L "$path" ]; then
      save_entry "$kept/links" "$path" || return
    elif [ -d "$path" ]; then
      echo "$path is a directory, which kpush never deletes or replaces; move it away" >&2
      return 1
    fi
    # What a link leads to is copied only if it is a plain file, in which a block may change.
    if [ -f "$path" ] || { [ -e "$path" ] && [ ! -L "$path" ]; }; then copy_under "$kept/files" "$path" || return; fi
    printf '%s\n' "$path" >>"$kept/paths" || return
  done
}

# read_block FILE BEGIN END: sets $block to the lines that put_block would replace, or to nothing.
read_block() {
  block='' held=''
  [ -e "$1" ] || return 0
  while IFS= read -r line || [ -n "$line" ]; do
    if [ "$line" = "$2" ]; then held=''; elif [ -z "$held" ]; then continue; fi
    held="$held$line
"
    if [ "$line" = "$3" ]; then block=$held && break; fi
  done <"$1"
}

# restore_block PATH BEGIN END: puts back only kpush's block, since others may have changed the rest of the file.
restore_block() {
  read_block "$kept/files$1" "$2" "$3" && splice_block "$@" || return
  if [ ! -e "$kept/files$1" ] && [ -e "$1" ] && [ ! -s "$1" ]; then rm -f -- "$(readlink -f -- "$1")"; fi
}

# restore PLAYBOOK BEGIN END SHARED-PATH...: puts back what `keep` saved, and of each SHARED-PATH only the block. A path
# that was listed without a copy did not exist, and is deleted.
restore() {
  kept=$STATE/kept/$1 begin=$2 end=$3
  shift 3
  [ -e "$kept/paths" ] || return 0
  while IFS= read -r path; do
    for shared; do
      [ "$shared" = "$path" ] || continue
      restore_block "$path" "$begin" "$end" </dev/null || return
      continue 2
    done
    # shellcheck disable=SC3013
    if [ -L "$kept/links$path" ]; then
      put_entry "$kept/links$path" "$path"
    elif [ ! -e "$kept/files$path" ]; then
      rm -f -- "$path"
    elif [ ! "$kept/files$path" -ef "$path" ]; then
      beside "$path" && link_or_copy "$kept/files$path" "$new" && publish "$path"
    fi || return
  done <"$kept/paths"
  paths=$(cat "$kept/paths") && rm -rf "$kept" || return
  printf '%s\n' "$paths" | while IFS= read -r path; do
    if [ -f "$path" ] && [ -x "$path" ]; then seen=$(sha256sum <"$path") && remember "$path" "${seen%% *}"; fi
  done
}

set_sysctl() { printf '%s\n' "$2" >"/proc/sys/$1"; }

# run_command TEXT [SECONDS]
run_command() {
  (umask 022 && ${2:+timeout --verbose --kill-after 10 "$2"} sh -c "$1") </dev/null
}

try_command() { run_command "$@" || true; }

# load_units UNIT...: reloads systemd, but only if it has a unit from another or an outdated file, or has given up
# looking for it. A reload reruns every generator, and costs more than all else in a small playbook.
load_units() {
  listing=$(systemctl show -p LoadState,FragmentPath,NeedDaemonReload -- "$@") || listing=''
  for unit; do
    case $listing in *"FragmentPath=/etc/systemd/system/$unit"*) ;; *) listing='' ;; esac
  done
  case $listing in
    '' | *NeedDaemonReload=yes* | *LoadState=[!l]*) systemctl daemon-reload ;;
  esac
}

# load_image STORE DIGEST
load_image() {
  verified "$2" || return
  case $1:$(head -c 2 "$stored" | od -An -tx1) in
    docker:*) docker load --input "$stored" ;;
    *'1f 8b') gzip -dc "$stored" | import_pinned - ;;
    *) import_pinned "$stored" ;;
  esac </dev/null
}

# import_pinned ARCHIVE: imports images into containerd and labels them as pinned, so that the kubelet never collects
# them. A host may have no way to pull one again.
import_pinned() {
  # Without --local, containerd 2 does not print the images' names. 1.6 has no such flag.
  if ctr images import --help </dev/null | grep -q -e --local; then set -- --local "$1"; fi
  imported=$(ctr --namespace k8s.io images import "$@") || return
  printf '%s\n' "$imported" | while read -r verb image _; do
    [ "$verb" != unpacking ] || ctr --namespace k8s.io images label "$image" io.cri-containerd.pinned=pinned || exit
  done
}

# purge DAEMON: removes the kubelet's containers, and the addresses and namespaces that they held. Other containers
# stay.
purge() {
  systemctl stop kubelet.service
  # Containers outlive their daemon, and only it can end them. A daemon that cannot start is gone, or never ran any.
  systemctl start "$1.service" || return 0
  if [ "$1" = docker ]; then
    for id in $(docker ps --all --quiet --filter label=io.kubernetes.pod.name); do docker rm --force "$id"; done
  else
    # Kill tasks first: the kill in `delete --force` can miss a sandbox, and then waits for ever. Deletion is tried
    # twice, since containerd may be deleting a task too.
    for id in $(ctr --namespace k8s.io tasks list --quiet); do ctr --namespace k8s.io tasks kill --signal KILL "$id"; done
    for _ in 1 2; do
      for id in $(ctr --namespace k8s.io containers list --quiet); do
        timeout 60 ctr --namespace k8s.io tasks delete --force "$id"
        ctr --namespace k8s.io containers delete "$id"
      done
    done
    for memory in /run/containerd/io.containerd.grpc.v1.cri/sandboxes/*/shm; do
      if [ -e "$memory" ]; then umount "$memory"; fi
    done
    for namespace in /run/netns/cni-*; do
      if [ -e "$namespace" ]; then ip netns delete "${namespace##*/}"; fi
    done
  fi </dev/null
  rm -rf /var/lib/cni/networks/kpush
}

# Moves aside the data of a former etcd member. The folder is deleted only if it has neither a log nor a database.
set_aside_etcd() {
  if [ -e /var/lib/etcd/member/wal ] || [ -e /var/lib/etcd/member/snap/db ]; then
    mv -T /var/lib/etcd/member "/var/lib/etcd/removed-$(date -u +%Y%m%dT%H%M%SZ)"
  else
    rm -rf /var/lib/etcd/member
  fi
}

# Kills the API server. One that has lost its etcd takes a minute to stop by itself, and holds its clients that long.
halt_api_server() {
  systemctl stop --no-block kube-apiserver.service 2>/dev/null
  systemctl kill --signal KILL kube-apiserver.service 2>/dev/null
  return 0
}

# tell_keepalived FUNCTION: runs a function of templates/kpush-keepalived.sh, if the host has that. It never fails.
tell_keepalived() { /usr/libexec/keepalived/kpush.sh "$1" </dev/null >/dev/null 2>&1 || true; }

# Reboots the host. Signals are ignored, so that the shutdown cannot end the command before it has answered.
reboot_host() { (trap '' HUP TERM && systemctl --no-block reboot) </dev/null; }
