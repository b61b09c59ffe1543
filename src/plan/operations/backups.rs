//! Plans the backups that masters keep automatically: their names, which copy is the best, and when one is pruned. Each
//! master saves its own copy, so no copy crosses the network until it is needed.

use std::collections::{BTreeMap, BTreeSet};

use super::restore::{DataAction, RestoreSource, Source};
use crate::inventory::{Backup, MaxSize, Schedule};
use crate::names::{Blob, is_word};
use crate::plan::graph::Graph;
use crate::plan::{Action, ClusterView, HostAction, Part, Removal, Step, TargetHost, Turn};
use crate::playbook::Phase;
use crate::probe::HostState;
use crate::probe::etcd::megabytes;
use crate::state::Member;
use crate::state::backup_secrets::BackupSecrets;

/// The folder on a master in which `src/host/recovery.sh` makes a subfolder for each backup.
pub const FOLDER: &str = "/var/lib/kpush/backups";
pub const INDEX_PATH: &str = "/var/lib/kpush/backups/index";
pub const SNAPSHOT: &str = "snapshot.db";
/// The files in a backup's folder beside the snapshot. A file that the master lacked is empty.
pub const COMPANIONS: [&str; 5] = ["about", "keys.json", "record.json", "known_tokens.csv", "encryption.yaml"];

/// The playbook that installs the backup timer, and the service that the timer starts.
pub const TIMER_PLAYBOOK: &str = "etcd.backup";
pub const TIMER_SERVICE: &str = "kpush-etcd-backup.service";
/// The file in which `src/host/scheduled_backup.sh` notes how many backups in a row have failed, and why.
pub const FAILURES_PATH: &str = "/var/lib/kpush/backups/failures";
/// The name prefix of the timer's backups. The timer prunes those itself, and no others.
const SCHEDULED: &str = "scheduled-";

/// The name prefixes of the kinds of backup that are pruned. Each kind is counted separately, so that upgrades never
/// push out the backup that undoes a restore.
const PRUNED: [&str; 3] = ["before-restore-", "before-kubernetes-", "before-etcd-"];
const KEPT_OF_A_KIND: usize = 3;
/// Separates the name from the time in a backup that was renamed because a later one took its name.
const DISPLACED: char = '_';

/// One master's copy of a backup, as a line of that master's index describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub name: String,
    /// When the backup was taken, in RFC 3339, by the master's clock.
    pub taken: String,
    pub quorum: bool,
    /// etcd's revision in the backup, or None for a copy of the database file that the master's etcdctl cannot read.
    pub revision: Option<u64>,
    /// When the member last wrote to its database, in RFC 3339.
    pub written: String,
    pub epoch: u64,
    pub blob: Blob,
}

impl Kept {
    pub fn all_on(state: &HostState) -> Vec<Self> {
        let listed = state.lines(INDEX_PATH).filter_map(Self::parse);
        listed.filter(|kept| !state.etcd.lost_backups.contains(&kept.name)).collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, taken, quorum, revision, written, epoch, size, digest] = Vec::from_iter(line.split(' '))[..] else {
            return None;
        };
        Some(Self {
            name: Some(name).filter(|name| is_word(name, "._+-") && !name.starts_with('.'))?.to_owned(),
            taken: taken.to_owned(),
            quorum: quorum == "quorum",
            revision: revision.parse().ok(),
            written: written.to_owned(),
            epoch: epoch.parse().unwrap_or(0),
            blob: Blob { digest: digest.parse().ok()?, size: size.parse().ok()? },
        })
    }

    pub fn is_scheduled(&self) -> bool {
        self.name.starts_with(SCHEDULED)
    }

    /// A key for comparing copies of one backup: the copy with the greater key has more of the cluster's writes.
    pub fn rank(&self) -> (u64, Option<u64>, Option<&str>) {
        (self.epoch, self.revision, self.revision.is_none().then_some(&self.written))
    }
}

/// A warning if the masters' timers will save nothing, because etcd alone is larger than `backup.max_size`.
pub fn over_bound(backup: &Backup, members: &[Member<'_>]) -> Option<String> {
    let MaxSize::Bytes(bound) = backup.max_size else { return None };
    let size = members.iter().filter_map(|member| member.state?.etcd.space).map(|space| space.size_bytes).max()?;
    (size > bound && backup.schedule != Schedule::Off).then(|| {
        format!(
            "scheduled backups will fail: etcd takes {}, and backup.max_size allows {}",
            megabytes(size),
            megabytes(bound)
        )
    })
}

pub fn path(name: &str, file: &str) -> String {
    format!("{FOLDER}/{name}/{file}")
}

/// The name of the backup that is taken before `component` moves to the build `label`.
pub fn before_upgrade(component: &str, label: &str) -> String {
    format!("before-{component}-{}", label.replace(':', "-"))
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("backup", Phase::Etcd, action, reason)
}

/// The step that saves the master's etcd data, keys, record, tokens and encryption keys under `name`, whatever state
/// etcd is in. It does nothing on a host without etcd data. An earlier backup of that name gets its time added to its
/// name.
pub fn keep(name: &str, reason: &str) -> Step {
    step(HostAction::Data(DataAction::Keep(name.to_owned())), reason)
}

/// The step that replaces a backup from earlier in this run with the member's latest state.
pub fn refresh(name: &str, reason: &str) -> Step {
    step(HostAction::Data(DataAction::Refresh(name.to_owned())), reason)
}

/// A master's turn to keep a backup and then prune older ones, except those that are `needed`.
pub fn turn(target: &TargetHost<'_>, name: &str, reason: &str, needed: &[&str], needs: BTreeSet<usize>) -> Turn {
    let prunes = outdated(Kept::all_on(target.state), name, needed).into_iter();
    let prunes = prunes.map(|old| step(HostAction::Data(DataAction::Prune(old)), "newer ones of its kind are kept"));
    let steps = [keep(name, reason)].into_iter().chain(prunes).collect();
    Turn { host: Some(target.member.name.clone()), needs, parts: vec![Part::plain(steps)], ..Turn::default() }
}

/// The names of the backups to prune once `new` is kept: the oldest of its kind, except those that are `needed`.
fn outdated(mut kept: Vec<Kept>, new: &str, needed: &[&str]) -> Vec<String> {
    let Some(kind) = PRUNED.into_iter().find(|kind| new.starts_with(kind)) else { return Vec::new() };
    kept.retain(|old| old.name.starts_with(kind) && old.name != new);
    kept.sort_by(|a, b| b.taken.cmp(&a.taken));
    // Backups that a resumed run renamed are counted separately, or retries would push the others out.
    let (displaced, named): (Vec<String>, Vec<String>) =
        kept.into_iter().map(|old| old.name).partition(|name| name.contains(DISPLACED));
    let old = [named, displaced].into_iter().flat_map(|names| names.into_iter().skip(KEPT_OF_A_KIND - 1));
    old.filter(|name| !needed.contains(&name.as_str())).collect()
}

/// Plans to copy the leaving masters' backups to the masters that stay, before anything is removed.
pub fn hand_over(cluster: &ClusterView<'_>, removals: &[Removal<'_>], graph: &mut Graph) {
    let mut best: BTreeMap<String, (&TargetHost<'_>, Kept)> = BTreeMap::new();
    for target in removals.iter().filter_map(|removal| removal.target.as_ref()) {
        for kept in Kept::all_on(target.state) {
            if best.get(&kept.name).is_none_or(|(_, known)| known.rank() < kept.rank()) {
                best.insert(kept.name.clone(), (target, kept));
            }
        }
    }
    let staying: Vec<(&TargetHost<'_>, Vec<Kept>)> =
        cluster.masters().map(|target| (target, Kept::all_on(target.state))).collect();
    // The masters that stay have timers and bounds of their own. So of the scheduled backups only the newest is handed
    // over, and only if none of those masters has one yet.
    let is_covered = staying.iter().flat_map(|(_, all)| all).any(Kept::is_scheduled);
    let newest = best.keys().rfind(|name| name.starts_with(SCHEDULED)).filter(|_| !is_covered).cloned();
    best.retain(|name, (_, kept)| !kept.is_scheduled() || Some(name) == newest.as_ref());
    let copy_in = |all: &'_ [Kept], name: &str| all.iter().find(|own| own.name == name).cloned();
    let mut turns = Vec::new();
    for (target, own) in &staying {
        let mut steps = Vec::new();
        for (name, (giver, kept)) in &best {
            let matched =
                staying.iter().filter_map(|(_, all)| copy_in(all, name)).any(|copy| copy.rank() >= kept.rank());
            if matched && copy_in(own, name).is_some() {
                continue;
            }
            let host = giver.member.name.to_string();
            let reason = format!("{host} has the backup {name}, and is leaving");
            let source = Source::Master { id: giver.member.id, host, name: name.clone() };
            let (blob, taken) = (kept.blob.clone(), kept.taken.clone());
            let restore = RestoreSource { source, blob, taken, bump: 0, backup_secrets: BackupSecrets::default() };
            steps.push(step(Action::Upload(Box::new(restore)), &reason));
            steps.push(step(HostAction::Data(DataAction::Adopt(name.clone())), &reason));
        }
        if !steps.is_empty() {
            let (host, needs) = (Some(target.member.name.clone()), graph.prerequisites.clone());
            turns.push(graph.plan.push(Turn { host, needs, parts: vec![Part::plain(steps)], ..Turn::default() }));
        }
    }
    graph.prerequisites.extend(turns);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::Digest;
    use crate::probe::{Facts, FileState};

    #[test]
    fn only_old_backups_of_the_same_kind_that_nothing_needs_are_pruned() {
        let names = "discarded-m1 before-restore-1 before-etcd-1 before-etcd-2 before-etcd-3 before-etcd-4 \
                     before-etcd-5_a before-etcd-5_b before-etcd-5_c before-etcd-5";
        let line = |(day, name)| format!("{name} 2027-01-1{day}T00:00:00Z quorum 7 - 1 544 {}", Digest::of(""));
        let kept: Vec<Kept> = names.split(' ').enumerate().map(|entry| Kept::parse(&line(entry)).unwrap()).collect();
        assert_eq!(outdated(kept.clone(), "before-etcd-5", &["before-etcd-1"]), ["before-etcd-2", "before-etcd-5_a"]);
        assert_eq!(outdated(kept, "discarded-m2", &[]), [""; 0]);
    }

    #[test]
    fn a_line_of_the_index_that_is_not_text_hides_no_other() {
        let line = format!("before-etcd-1 2027-01-10T00:00:00Z quorum 7 - 1 544 {}\n", Digest::of(""));
        let content = Some([b"\xff", line.as_bytes(), line.as_bytes()].concat());
        let mut state = HostState::bare(Facts::placeholder("m1", [198, 51, 100, 11].into()));
        state.files.insert(INDEX_PATH.to_owned(), FileState { mode: 0o600, owner: String::new(), content });
        assert_eq!(Kept::all_on(&state).len(), 1);
    }
}
