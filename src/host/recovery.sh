# shellcheck shell=sh disable=SC2154
# Functions for backup and restore; read.sh and write.sh come first. An uploaded snapshot and the data unpacked from it
# stay in etcd's own folder, because they hold secrets and must be renamed into place on one filesystem.

ETCD_DATA=/var/lib/etcd
KUBERNETES=/etc/kubernetes

begin_upload() { rm -rf "$ETCD_DATA/restore" && mkdir -p "$ETCD_DATA/restore"; }

# receive_piece FILE OFFSET SIZE: appends standard input, which ends early when the connection breaks.
receive_piece() {
  head -c "$3" >>"$ETCD_DATA/restore/$1" && [ "$(wc -c <"$ETCD_DATA/restore/$1")" -eq $(($2 + $3)) ] && return
  rm -rf "$ETCD_DATA/restore"
  fail "the snapshot did not arrive whole"
}

# end_upload DIGEST
end_upload() {
  seen=$(sha256sum <"$ETCD_DATA/restore/upload")
  [ "${seen%% *}" = "$1" ] && mv -f "$ETCD_DATA/restore/upload" "$ETCD_DATA/restore/snapshot.db" && return
  rm -rf "$ETCD_DATA/restore"
  fail "the snapshot did not arrive whole"
}

# unpack_snapshot TOOL-DIGEST NAME PEER-URL PEERS TOKEN BUMP: makes a member's data folder from the uploaded snapshot.
# It uses the stored tool with that digest or, if the digest is empty, the host's own etcdutl or etcdctl.
unpack_snapshot() {
  if [ -n "$1" ]; then
    verified "$1" && tool=$stored
  else
    tool=$(command -v etcdutl || command -v etcdctl) || fail "this host has neither etcdutl nor etcdctl"
  fi || return
  bump=$6
  set -- --name "$2" --initial-advertise-peer-urls "$3" --initial-cluster "$4" --initial-cluster-token "$5"
  case $(ETCDCTL_API=3 "$tool" snapshot restore --help 2>&1 </dev/null) in
    *--bump-revision*) set -- "$@" --bump-revision "$bump" --mark-compacted ;;
    *--initial-cluster-token*) ;;
    *) fail "this etcdctl cannot restore; from 3.6 that takes etcdutl, which kpush brings if the inventory gives etcd's version" || return ;;
  esac
  rm -rf "$ETCD_DATA/restore/data" || return
  ETCDCTL_API=3 "$tool" snapshot restore "$ETCD_DATA/restore/snapshot.db" --data-dir "$ETCD_DATA/restore/data" "$@" </dev/null &&
    rm -f "$ETCD_DATA/restore/snapshot.db"
}

# Moves the member's data aside. It is never deleted: even a member with no log may have the only copy of something.
supersede_etcd() {
  [ -e "$ETCD_DATA/member" ] || return 0
  aside=$(mktemp -d "$ETCD_DATA/superseded-$(date -u +%Y%m%dT%H%M%SZ)-XXXX") && mv -T "$ETCD_DATA/member" "$aside/member"
}

# Makes the unpacked snapshot the member's data. Without one it moves nothing, or a second try would set aside what the
# first had planted.
plant_etcd() {
  [ -d "$ETCD_DATA/restore/data/member" ] || fail "no snapshot has been unpacked" || return
  supersede_etcd && mv -T "$ETCD_DATA/restore/data/member" "$ETCD_DATA/member" && rm -rf "$ETCD_DATA/restore" && sync -d -- "$ETCD_DATA"
}

# Prints the member's status. Call it before `snapshot save`, which waits for ever on a member that is down or that
# started without a quorum.
member_status() { etcd_client --command-timeout 10s endpoint status -w json </dev/null; }

# begin_snapshot PATH: makes the folder for a snapshot. A background process removes it once $$, the run's shell, has
# ended.
begin_snapshot() {
  drop_snapshot "$1" && mkdir -p "${1%/*}" && ticket=$(mktemp "$1.XXXXXX") || return
  # shellcheck disable=SC2016 # The inner shell expands them.
  nohup sh -c 'while [ -e "$1" ] && kill -0 "$2"; do sleep 1; done; [ ! -e "$1" ] || rm -rf "${1%/*}"' sh "$ticket" $$ \
    </dev/null >/dev/null 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&- &
}

save_snapshot() {
  member_status >/dev/null && begin_snapshot "$1" && etcd_client snapshot save "$1" </dev/null && wc -c <"$1" >"$1.size"
}

# copy_snapshot PATH: does what save_snapshot does, for a member that is down.
copy_snapshot() {
  database=$ETCD_DATA/member/snap/db
  begin_snapshot "$1" && copy_database "$1" && wc -c <"$1" >"$1.size"
}

drop_snapshot() { rm -rf "${1%/*}"; }

revision_in() { sed -n 's/.*"revision": *\([0-9][0-9]*\).*/\1/p'; }

# copy_database PATH: makes a snapshot of the member's own file, by adding the digest that etcd would.
copy_database() {
  for last in '' '' yes; do
    cp -- "$database" "$1" || return
    seen=$(sha256sum <"$1") && [ "$seen" = "$(sha256sum <"$database")" ] && break
    [ -z "$last" ] || fail "etcd gives no snapshot, and keeps writing to $database" || return
  done
  for byte in $(echo "${seen%% *}" | sed 's/../0x& /g'); do printf '%b' "\\0$(printf %o "$byte")" || return; done >>"$1"
}

begin_backup() { draft=$STATE/backups/.draft && rm -rf "$draft" && (umask 077 && mkdir -p "$draft"); }

# keep_backup NAME [replace]: saves this master's etcd data, keys and record as the backup NAME, if it has any data.
keep_backup() {
  [ -e "$ETCD_DATA/member" ] || return 0
  begin_backup && (umask 077 && fill_backup) && { [ ! -e "$draft/about" ] || publish_backup "$@"; }
  outcome=$?
  rm -rf "$draft"
  return $outcome
}

# Writes a backup's files into $draft. The last, `about`, is the backup's line in the index without its name. It is not
# written if the member has no database.
fill_backup() {
  database=$ETCD_DATA/member/snap/db snapshot=$draft/snapshot.db quorum=alone
  if status=$(member_status) && etcd_client snapshot save "$snapshot" </dev/null; then
    if check_etcd >/dev/null; then quorum=quorum; fi
  else
    [ -s "$database" ] || return 0
    rm -f "$snapshot.part" && copy_database "$snapshot" || return
    # Read the revision from the file. From 3.6 only etcdutl can, and no tool can if the database is damaged.
    status=$(ETCDCTL_API=3 "$(command -v etcdutl || echo etcdctl)" snapshot status "$snapshot" -w json 2>/dev/null </dev/null)
  fi
  for file in "$STATE/keys.json" "$STATE/record.json" "$KUBERNETES/known_tokens.csv" "$KUBERNETES/encryption.yaml"; do
    if [ -e "$file" ]; then cat -- "$file"; fi >"$draft/${file##*/}" || return
  done
  revision=$(echo "$status" | revision_in)
  epoch=$(sed -n 's/^  "epoch": \([0-9]*\),$/\1/p' "$draft/record.json")
  written=$(date -u -r "$database" +%Y-%m-%dT%H:%M:%SZ 2>/dev/null)
  seen=$(sha256sum <"$snapshot") && size=$(wc -c <"$snapshot") || return
  echo "$(date -u +%Y-%m-%dT%H:%M:%SZ) $quorum ${revision:--} ${written:--} ${epoch:--} $((size)) ${seen%% *}" >"$draft/about"
}

# contents_of FOLDER: prints the digests of a backup's files, for comparing backups regardless of when they were taken.
contents_of() { (cd "$1" && sha256sum keys.json record.json known_tokens.csv encryption.yaml snapshot.db); }

# publish_backup NAME [replace]: renames $draft to NAME. Without `replace`, an earlier backup of that name with other
# contents is kept, with its time added to its name.
publish_backup() {
  named=$STATE/backups/$1
  for file in "$draft"/*; do dd if=/dev/null of="$file" conv=notrunc,fsync status=none || return; done
  if [ -e "$named" ]; then
    earlier=${named}_$(cut -d ' ' -f 1 "$named/about" | tr -cd 0-9TZ)
    while [ -e "$earlier" ]; do earlier=${earlier}+; done
    mv -T "$named" "$earlier" && mv -T "$draft" "$named" || return
    if [ "${2-}" = replace ] || [ "$(contents_of "$earlier")" = "$(contents_of "$named")" ]; then rm -rf "$earlier"; fi
  else
    mv -T "$draft" "$named" || return
  fi
  index_backups
}

# Rewrites the file that lists the backups. The probe needs it, since it reads files only by name.
index_backups() {
  for about in "$STATE"/backups/*/about; do
    folder=${about%/*}
    if [ -e "$about" ]; then echo "${folder##*/} $(cat "$about")"; fi
  done | dd of="$STATE/backups/.index" conv=fsync status=none && mv -f "$STATE/backups/.index" "$STATE/backups/index"
}

# adopt_backup NAME: keeps the backup that was uploaded from another master as this master's backup NAME.
adopt_backup() {
  begin_backup && mv "$ETCD_DATA"/restore/* "$draft" && rmdir "$ETCD_DATA/restore" && publish_backup "$1"
}

prune_backup() { rm -rf "$STATE/backups/${1:?}" && index_backups; }

# read_piece PATH NUMBER SIZE
read_piece() { dd if="$1" skip="$2" bs="$3" count=1 iflag=fullblock status=none; }
