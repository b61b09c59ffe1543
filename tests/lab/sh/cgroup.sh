# shellcheck shell=bash
# A host's cgroups. Each is listed in $HOST/cgroups before it is made, under a name that holds
# the lab's random id, so whatever is inside one was started by that host.

# Prints 1 or 2. KPUSH_LAB_CGROUP=2 picks the unified tree on a machine that has both.
cgroup_version() {
  if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then echo 2; else echo "${KPUSH_LAB_CGROUP:-1}"; fi
}

cgroup_name() { echo "kpush-lab-$(<"$LAB/id")-${HOST##*/}"; }

# Under v2 a cgroup with processes cannot hand controllers down, so the caller's is of no use.
# Where systemd owns the tree, it is asked for a delegated one.
cgroup_delegated() { [[ -e /sys/fs/cgroup/cgroup.controllers && -d /run/systemd/system ]]; }

# Prints the mount point of the v1 tree with these controllers, or of the unified tree for none.
cgroup_tree() {
  if [[ $1 ]]; then
    findmnt --noheadings --first-only --output TARGET --types cgroup --options "$1"
  else
    findmnt --noheadings --first-only --output TARGET --types cgroup2
  fi
}

# Runs in the supervisor, once: under v2, steps aside into a leaf and passes the controllers on.
cgroup_prepare() {
  local own controllers controller
  cgroup_delegated || return 0
  own=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
  mkdir "$own/supervisor"
  echo $$ >"$own/supervisor/cgroup.procs"
  read -ra controllers <"$own/cgroup.controllers" || true
  for controller in "${controllers[@]}"; do echo "+$controller" >"$own/cgroup.subtree_control"; done
}

# Moves this process into a new cgroup in every tree.
cgroup_enter() {
  local memberships line controllers parent tree group
  mapfile -t memberships </proc/self/cgroup
  for line in "${memberships[@]}"; do
    IFS=: read -r _ controllers parent <<<"$line"
    tree=$(cgroup_tree "$controllers") || continue
    if cgroup_delegated; then
      [[ -z $controllers ]] || continue
      parent=${parent%/supervisor}
    elif [[ $tree == /sys/fs/cgroup ]]; then
      parent=
    fi
    parent=$tree${parent%/}
    group=$parent/$(cgroup_name)
    echo "$group" >>"$HOST/cgroups"
    mkdir "$group"
    # A v1 cpuset starts with no processors, and takes no process until it has some.
    if [[ ,$controllers, == *,cpuset,* ]]; then
      cp "$parent/cpuset.cpus" "$parent/cpuset.mems" "$group"
    fi
    echo $$ >"$group/cgroup.procs"
  done
}

# Mounts the trees at a folder, as seen from inside the host's cgroup namespace.
cgroup_mount() {
  local at=$1 controllers controller
  if [[ $(cgroup_version) == 2 ]]; then
    mount -t cgroup2 cgroup2 "$at"
    return
  fi
  mount -t tmpfs -o mode=755 cgroup "$at"
  while IFS=: read -r _ controllers _; do
    [[ $controllers ]] || continue
    mkdir "$at/${controllers#name=}"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$at/${controllers#name=}"
    if [[ $controllers == *,* ]]; then
      for controller in ${controllers//,/ }; do ln -s "$controllers" "$at/$controller"; done
    fi
  done </proc/self/cgroup
}

# One attempt at ending a cgroup's processes and removing it. A frozen process cannot die.
cgroup_remove() {
  local processes pid
  [[ -d $1 ]] || return 0
  {
    mapfile -t processes < <(find "$1" -name cgroup.procs -exec cat {} +)
    # Zero stands for a process that we cannot see, and to kill it means our own group.
    for pid in "${processes[@]}"; do ((pid == 0)) || kill -KILL "$pid"; done
    find "$1" -name freezer.state -exec sh -c 'for f; do echo THAWED >"$f"; done' sh {} +
    find "$1" -depth -type d -exec rmdir {} +
  } 2>/dev/null
  [[ ! -d $1 ]]
}

# Returns once nothing of the host runs.
cgroup_release() {
  local group
  [[ -e $HOST/cgroups ]] || return 0
  while read -r group; do
    await 60 cgroup_remove "$group" || die "$group still has processes"
  done <"$HOST/cgroups"
  rm "$HOST/cgroups"
}
