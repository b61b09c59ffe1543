//! Plans a restore, and the stopping of a master from an earlier epoch. Every master has the snapshot unpacked beside
//! its data before anything stops; from there on, etcd is founded as in a first install.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fmt, io};

use super::backups;
use crate::components::etcd::peer_url;
use crate::components::pods;
use crate::components::versions::ETCD;
use crate::decide::epoch::kept_before;
use crate::inventory::{HostId, Inventory};
use crate::names::{Blob, Digest, HostName};
use crate::pki::leaf::{EXPIRED, FOREIGN, SUPERSEDED};
use crate::plan::diff::change::{Change, Impact};
use crate::plan::graph::Graph;
use crate::plan::pods::KUBELET;
use crate::plan::rollout::{Work, turn};
use crate::plan::{
    Action, ClusterView, Flag, HostAction, Intent, Loss, Part, Plan, Recovery, RunOptions, Step, TargetHost, Turn, Verb,
};
use crate::playbook::pods::COMPONENTS;
use crate::playbook::{Phase, supplied};
use crate::probe::vip;
use crate::state::backup_secrets::BackupSecrets;
use crate::state::record::Record;
use crate::state::stored::{epoch_of, record_on};

/// A backup's snapshot that is to be uploaded to a master, with what a restore from it needs.
#[derive(Clone, Debug)]
pub struct RestoreSource {
    pub source: Source,
    pub blob: Blob,
    /// When the backup was taken, for messages.
    pub taken: String,
    /// How far to raise etcd's revision, so that it is ahead of any that a client has seen.
    pub bump: u64,
    pub backup_secrets: BackupSecrets,
}

/// Where a snapshot is read from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A backup file on the operator's machine.
    File(Arc<dyn SnapshotReader>),
    /// The backup `name` on the master that is called `host` and has the id `id`.
    Master { id: HostId, host: String, name: String },
}

/// Reads byte ranges of the snapshot within a backup file, decrypted.
pub trait SnapshotReader: fmt::Debug + Send + Sync {
    fn read(&self, from: u64, length: u64) -> io::Result<Vec<u8>>;
}

/// What happens to a master's etcd data.
#[derive(Clone, Debug)]
pub enum DataAction {
    /// Saves a snapshot at this path for a backup, even without a quorum. The file lasts no longer than the connection.
    Save(&'static str),
    /// Like `Save`, but copies the database of a member that does not answer.
    Copy(&'static str),
    /// Removes what `Save` or `Copy` saved.
    Drop(&'static str),
    /// Keeps a backup of this name on the master.
    Keep(String),
    /// Like `Keep`, but overwrites the backup that this run has already kept under the name.
    Refresh(String),
    /// Keeps what was uploaded from another master as a backup of this name.
    Adopt(String),
    /// Removes the backup of this name.
    Prune(String),
    /// Makes a member's data out of the uploaded snapshot, beside the live data.
    Unpack {
        /// The digest of the etcdutl or etcdctl in the store, or None to use the host's own.
        tool: Option<Digest>,
        name: HostName,
        peer_url: String,
        /// The members of the restored cluster, in the form of etcd's `--initial-cluster`.
        peers: String,
        token: String,
        bump: u64,
    },
    /// Moves the live data aside, whatever state it is in.
    Supersede,
    /// Makes what was unpacked the live data.
    InstallData,
}

impl DataAction {
    pub fn describe(&self) -> (&'static str, &str) {
        match self {
            Self::Save(path) | Self::Copy(path) => ("snapshot", path),
            Self::Drop(path) => ("remove", path),
            Self::Keep(name) | Self::Refresh(name) | Self::Adopt(name) => ("back-up", name),
            Self::Prune(name) => ("prune-backup", name),
            Self::Unpack { .. } => ("unpack", "etcd's snapshot"),
            Self::Supersede => ("set-aside", "any old etcd data"),
            Self::InstallData => ("plant", "the restored etcd data"),
        }
    }
}

pub fn step(phase: Phase, action: impl Into<Action>, reason: &str) -> Step {
    Step::new("restore", phase, action, reason)
}

/// Plans the part of a restore that can fail without harm: each master gets the snapshot, unpacks it and backs up its
/// present data. Everything else waits for these turns.
pub fn unpack(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph, changes: &[Vec<Change>]) {
    let (Some(restore), Some(decided)) = (run.restore, cluster.decided) else { return };
    let record = &decided.record;
    let peers = record.masters().map(|(name, master)| format!("{name}={}", peer_url(master.node_ip())));
    let peers = Vec::from_iter(peers).join(",");
    for (target, changes) in cluster.masters().zip(changes) {
        let name = &target.member.name;
        graph.stage(cluster, target, changes);
        let tool = tool(cluster.inventory, target, record);
        let staged = |blob: &Blob| {
            target.state.store.contains(&blob.digest)
                || changes.iter().flat_map(|change| &change.blobs).any(|(staged, _)| staged == blob)
        };
        let stage = tool.filter(|(_, blob)| !staged(blob)).map(|(label, blob)| {
            step(Phase::Binaries, Action::Stage { blob: blob.clone(), label: label.clone() }, "it unpacks the snapshot")
        });
        let mut size = format!("{:.1} MB, taken at {}", restore.blob.size as f64 / 1e6, restore.taken);
        if let Source::Master { host, name, .. } = &restore.source {
            size += &format!(", from {name} on {host}");
        }
        let unpack = DataAction::Unpack {
            tool: tool.map(|(_, blob)| blob.digest.clone()),
            name: name.clone(),
            peer_url: peer_url(target.member.node_ip()),
            peers: peers.clone(),
            // etcd derives its ids from the token, so a member of another epoch is never taken for a peer.
            token: format!("{}-{}", record.id, record.epoch),
            bump: restore.bump,
        };
        let steps = stage.into_iter().chain([
            step(Phase::Etcd, Action::Upload(Box::new(restore.clone())), &size),
            step(Phase::Etcd, HostAction::Data(unpack), "beside any data that is there"),
        ]);
        graph.prerequisites.insert(graph.plan.push(Turn {
            host: Some(name.clone()),
            needs: graph.staged.get(name).into_iter().flatten().copied().collect(),
            parts: vec![Part::plain(steps.collect())],
            ..Turn::default()
        }));
    }
    keep_present(cluster, run, graph, restore, record);
    let sides = BTreeSet::from_iter(decided.given_up.values().map(|side| discarded(side)));
    let kept = record.restoring.as_ref().and_then(|restoring| restoring.kept.as_ref());
    graph.note(match recovery_hint(record) {
        _ if matches!(&restore.source, Source::Master { name, .. } if Some(name) == kept) => {
            format!("the cluster goes back to {}, which undoes the restore that did not finish", restore.taken)
        }
        None if !sides.is_empty() => format!(
            "the cluster goes back to {}; its masters disagree, so each side keeps a backup for `kpush restore --from-master`: {}",
            restore.taken,
            Vec::from_iter(sides).join(", ")
        ),
        Some(command) => format!("the cluster goes back to {}; {command} undoes that", restore.taken),
        None => format!("the cluster goes back to {}, and all that it has stored since is lost", restore.taken),
    });
    let departed = record.restoring.iter().flat_map(|restoring| &restoring.departed).map(HostName::as_str);
    let departed = Vec::from_iter(departed).join(", ");
    if !departed.is_empty() {
        graph.note(format!("the restored cluster is without {departed}; switch off any of those that still runs"));
    }
}

/// The command that undoes the restore that is under way, if the masters had anything to keep.
fn recovery_hint(record: &Record) -> Option<String> {
    Some(format!("`kpush restore --from-master {}`", record.restoring.as_ref()?.kept.as_ref()?))
}

/// Makes a failure name the command that undoes the restore, in each part that has no recovery of its own, from the
/// first turn that stops something.
pub fn name_way_back(record: &Record, plan: &mut Plan) {
    let Some(command) = recovery_hint(record) else { return };
    let parts = plan.turns.iter_mut().skip_while(|turn| !turn.disrupts).flat_map(|turn| &mut turn.parts);
    for part in parts.filter(|part| matches!(part.on_failure, Recovery::None)) {
        part.on_failure = Recovery::Unsafe(format!("the restore has begun, and {command} undoes it"));
    }
}

/// The name of the backup of a discarded history. All masters in `side` share that history and use this one name, so
/// that a restore can take the copy with the most writes.
fn discarded(side: &[String]) -> String {
    format!("discarded-{}", side.first().map_or("", String::as_str))
}

/// The name under which a master backs up its data before it is stopped, or None if it can have no data of its own.
fn kept_by(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    target: &TargetHost<'_>,
    record: &Record,
) -> Option<String> {
    if let Some(side) = cluster.decided.and_then(|decided| decided.given_up.get(&target.member.name)) {
        return Some(discarded(side));
    }
    // After a restore that never reached a quorum, the master's data is only the restored snapshot. Backing that up
    // would take the name of the backup from before the restore.
    if record_on(target.state).is_ok_and(|own| own.is_some_and(|own| own.restoring.is_some() && !own.founded)) {
        return None;
    }
    let kept = record.restoring.as_ref().and_then(|restoring| restoring.kept.clone()).filter(|_| run.restore.is_some());
    let epoch = epoch_of(target.state);
    let own = || format!("superseded-{}-{}", target.member.name, epoch.unwrap_or_default());
    Some(kept.filter(|kept| epoch.is_none_or(|epoch| kept_before(epoch) == *kept)).unwrap_or_else(own))
}

/// Adds the turns in which every master backs up its present data, before any is stopped. They wait for the uploads,
/// which may be reading a backup of the same name.
fn keep_present(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    restore: &RestoreSource,
    record: &Record,
) {
    let needed = match &restore.source {
        Source::Master { name, .. } => vec![name.as_str()],
        Source::File(_) => Vec::new(),
    };
    let uploads = graph.prerequisites.clone();
    for target in cluster.masters() {
        if let Some(name) = kept_by(cluster, run, target, record) {
            let turn =
                backups::turn(target, &name, "any data that it has is about to be replaced", &needed, uploads.clone());
            graph.prerequisites.insert(graph.plan.push(turn));
        }
    }
}

/// The name and blob of the program that unpacks the snapshot, or None if kpush does not install etcd. From etcd 3.6
/// only etcdutl can restore, and only those builds include it; older ones use etcdctl.
fn tool<'a>(inventory: &Inventory, target: &TargetHost<'_>, record: &'a Record) -> Option<(&'a String, &'a Blob)> {
    let component = record.components.get(ETCD).filter(|_| supplied(inventory, ETCD))?;
    let files = component.current.files.get(&target.member.arch)?;
    files.get_key_value("etcdutl").or_else(|| files.get_key_value("etcdctl"))
}

/// The steps that stop a master and set its data aside, if this run restores a backup or the master's history is
/// superseded. They must run before the master gets the new record, which would hide that its data is old.
pub fn stop_superseded(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    target: &TargetHost<'_>,
    record: &Record,
) -> Vec<Step> {
    let given_up = cluster.decided.and_then(|decided| decided.given_up.get(&target.member.name));
    let reason = match run.restore {
        None if given_up.is_some() => "its history is given up",
        Some(_) => "the backup replaces what it serves",
        None if epoch_of(target.state).is_some_and(|epoch| epoch < record.epoch) => {
            "it is from before the last restore"
        }
        None => return Vec::new(),
    };
    let stop = |unit: &str| step(Phase::Etcd, HostAction::Unit(Verb::Stop, unit.to_owned()), reason);
    // A master that is changing its form may have both.
    let has_pods = pods::may_be_on(cluster.inventory, target.state);
    let stops = |name: &str| {
        let service = Some(format!("{name}.service")).filter(|unit| !has_pods || target.runs_for_kpush(unit));
        service.into_iter().chain(has_pods.then(|| format!("{name}.pod"))).map(|unit| stop(&unit))
    };
    let [clients @ .., etcd] = COMPONENTS;
    // The kubelet goes first, so that it cannot start a pod again on data that is being moved.
    let clients = has_pods.then(|| stop(KUBELET)).into_iter().chain(clients.into_iter().flat_map(stops));
    // Back up after the API server has stopped, when the member has every write that this master acknowledged.
    let backup = kept_by(cluster, run, target, record).map(|name| match run.restore {
        Some(_) => backups::refresh(&name, "with the last writes"),
        None => backups::keep(&name, "its data is about to be set aside"),
    });
    let what = format!("the history that {} holds", target.member.name);
    // A restore needs no `--discard`, since the command itself says that the data is replaced.
    let loss = given_up.filter(|_| run.restore.is_none()).map(|names| Loss {
        flag: Flag::Discard,
        names: names.clone(),
        what,
    });
    let aside =
        step(Phase::Etcd, HostAction::Data(DataAction::Supersede), "it is kept under /var/lib/etcd").losing(loss);
    let halt = step(Phase::Etcd, HostAction::Halt, reason);
    // Its keepalived may lack today's masters as peers, and would take the floating address once its API is back.
    let keepalived = target.state.stamps.contains_key(vip::PLAYBOOK).then(|| stop(vip::UNIT));
    keepalived.into_iter().chain([halt]).chain(clients).chain(backup).chain(stops(etcd)).chain([aside]).collect()
}

/// Whether the work is for a service that is useless until it restarts, and so needs no budget: one whose watches are
/// from before a restore, or whose peers refuse its certificate.
pub fn needs_no_budget(cluster: &ClusterView<'_>, intent: Intent, work: &Work<'_>) -> bool {
    let changing: BTreeSet<&String> = work.changes.iter().map(|change| &change.playbook.name).collect();
    let desired = work.target.desired.iter().filter(|desired| changing.contains(&desired.playbook.name));
    let mut reasons = desired.flat_map(|desired| &desired.files).filter_map(|file| file.renewed);
    // Expiry counts only in a renewal. If the operator's clock is wrong, every certificate looks expired, and a plain
    // `up` must still have its canary.
    let renews = intent == Intent::Renew;
    let restores = cluster.decided.is_some_and(|decided| decided.record.restoring.is_some());
    let stale = reasons.any(|why| why == SUPERSEDED || (why == EXPIRED && renews) || (why == FOREIGN && restores));
    // A stopped run may have written the new certificates, and not yet started the service on them.
    let recovers = renews || restores;
    let half_done = work.changes.iter().any(|change| change.resumes)
        && work.changes.iter().all(|change| change.impact != Impact::Serving);
    (stale || (recovers && half_done)) && !turn::needs_drain(&work.changes)
}
