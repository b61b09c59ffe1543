//! The steps of a restore, and of stopping a master from before one. Every master has the snapshot
//! unpacked beside its data before anything stops; from there it is a founding like the first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fmt, io};

use super::change::{Change, Impact};
use super::graph::Graph;
use super::rollout::Work;
use super::step::{Action, HostAction, Part, Plan, Recovery, Step, Turn, Verb};
use super::{Flag, Intent, Loss, Scene, Site, backups, etcd, turn};
use crate::names::{Blob, Digest, HostName};
use crate::playbook::{Phase, supplied};
use crate::settle::carried::Carried;
use crate::settle::epoch::{CONTROL_PLANE, kept_before};
use crate::settle::memory::{epoch_of, record_on};
use crate::settle::pki::{EXPIRED, SUPERSEDED};
use crate::settle::record::Record;
use crate::settle::versions::ETCD;

/// A backup's snapshot, on its way to a master. A new epoch starts from one.
#[derive(Clone, Debug)]
pub struct Seed {
    pub source: Source,
    pub blob: Blob,
    /// When it was taken, for people.
    pub taken: String,
    /// How far etcd's revision goes up, to get ahead of any that a client has seen.
    pub bump: u64,
    pub carried: Carried,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// A file on this machine.
    File(Arc<dyn Stretch>),
    /// The backup `name`, which `host` keeps. `place` is the host's in the inventory.
    Master { place: usize, host: String, name: String },
}

/// The snapshot within a backup's file, in the clear.
pub trait Stretch: fmt::Debug + Send + Sync {
    fn read(&self, from: u64, length: u64) -> io::Result<Vec<u8>>;
}

/// What happens to a master's etcd data.
#[derive(Clone, Debug)]
pub enum DataAction {
    /// Saves a snapshot for a backup, even without a quorum. It lasts no longer than the connection.
    Save(&'static str),
    /// Removes what `Save` saved.
    Drop(&'static str),
    /// Keeps a backup of this name on the master.
    Keep(String),
    /// The same, in place of the one that this run has kept.
    Refresh(String),
    /// Keeps what was uploaded from another master as a backup of this name.
    Adopt(String),
    /// Removes the backup of this name.
    Prune(String),
    /// Makes a member's data out of the uploaded snapshot, beside the live data.
    Unpack {
        /// A program in the store, or none for the host's own.
        tool: Option<Digest>,
        name: HostName,
        peer_url: String,
        /// As etcd's `--initial-cluster`.
        peers: String,
        token: String,
        bump: u64,
    },
    /// Moves the live data aside, whatever state it is in.
    Supersede,
    /// Makes what was unpacked the live data.
    Plant,
}

impl DataAction {
    pub(super) fn describe(&self) -> (&'static str, &str) {
        match self {
            Self::Save(path) => ("snapshot", path),
            Self::Drop(path) => ("remove", path),
            Self::Keep(name) | Self::Refresh(name) | Self::Adopt(name) => ("back-up", name),
            Self::Prune(name) => ("prune-backup", name),
            Self::Unpack { .. } => ("unpack", "etcd's snapshot"),
            Self::Supersede => ("set-aside", "any old etcd data"),
            Self::Plant => ("plant", "the restored etcd data"),
        }
    }
}

pub(super) fn step(phase: Phase, action: impl Into<Action>, reason: &str) -> Step {
    Step::new("restore", phase, action, reason)
}

/// For a restore, all that can fail without harm. Everything else waits for it.
pub fn unpack(scene: &Scene<'_>, graph: &mut Graph, changes: &[Vec<Change>]) {
    let (Some(seed), Some(settled)) = (scene.seed, scene.settled) else { return };
    let record = &settled.record;
    let peers = record.masters().map(|(name, master)| format!("{name}={}", etcd::peer_url(master.node_ip)));
    let peers = Vec::from_iter(peers).join(",");
    for (site, changes) in scene.masters().zip(changes) {
        let name = &site.member.name;
        graph.stage(scene, site, changes);
        let tool = tool(scene, site, record);
        let staged = |blob: &Blob| {
            site.state.store.contains(&blob.digest)
                || changes.iter().flat_map(|change| &change.blobs).any(|(staged, _)| staged == blob)
        };
        let stage = tool.filter(|(_, blob)| !staged(blob)).map(|(label, blob)| {
            step(Phase::Binaries, Action::Stage { blob: blob.clone(), label: label.clone() }, "it unpacks the snapshot")
        });
        let mut size = format!("{:.1} MB, taken at {}", seed.blob.size as f64 / 1e6, seed.taken);
        if let Source::Master { host, name, .. } = &seed.source {
            size += &format!(", from {name} on {host}");
        }
        let unpack = DataAction::Unpack {
            tool: tool.map(|(_, blob)| blob.digest.clone()),
            name: name.clone(),
            peer_url: etcd::peer_url(site.member.node_ip),
            peers: peers.clone(),
            // etcd's ids come from this, so no member of another epoch is ever taken for a peer.
            token: format!("{}-{}", record.id, record.epoch),
            bump: seed.bump,
        };
        let steps = stage.into_iter().chain([
            step(Phase::Etcd, Action::Upload(seed.clone()), &size),
            step(Phase::Etcd, HostAction::Data(unpack), "beside any data that is there"),
        ]);
        graph.groundwork.insert(graph.plan.push(Turn {
            host: Some(name.clone()),
            needs: graph.staged.get(name).into_iter().flatten().copied().collect(),
            parts: vec![Part::plain(steps.collect())],
            ..Turn::default()
        }));
    }
    keep_present(scene, graph, seed, record);
    let sides = BTreeSet::from_iter(settled.given_up.values().map(|side| discarded(side)));
    let kept = record.restoring.as_ref().and_then(|restoring| restoring.kept.as_ref());
    graph.note(match way_back(record) {
        _ if matches!(&seed.source, Source::Master { name, .. } if Some(name) == kept) => {
            format!("the cluster goes back to {}, which undoes the restore that did not finish", seed.taken)
        }
        None if !sides.is_empty() => format!(
            "the cluster goes back to {}; its masters disagree, so each side keeps a backup for `kpush restore --from-master`: {}",
            seed.taken,
            Vec::from_iter(sides).join(", ")
        ),
        Some(command) => format!("the cluster goes back to {}; {command} undoes that", seed.taken),
        None => format!("the cluster goes back to {}, and all that it has stored since is lost", seed.taken),
    });
    let departed = record.restoring.iter().flat_map(|restoring| &restoring.departed).map(HostName::as_str);
    let departed = Vec::from_iter(departed).join(", ");
    if !departed.is_empty() {
        graph.note(format!("the restored cluster is without {departed}; switch off any of those that still runs"));
    }
}

/// The command that undoes the restore that is under way, if the masters had anything to keep.
fn way_back(record: &Record) -> Option<String> {
    Some(format!("`kpush restore --from-master {}`", record.restoring.as_ref()?.kept.as_ref()?))
}

/// Has every failure name the backup, from the first turn that stops something.
pub(super) fn name_way_back(record: &Record, plan: &mut Plan) {
    let Some(command) = way_back(record) else { return };
    let parts = plan.turns.iter_mut().skip_while(|turn| !turn.disrupts).flat_map(|turn| &mut turn.parts);
    for part in parts.filter(|part| matches!(part.on_failure, Recovery::None)) {
        part.on_failure = Recovery::Unsafe(format!("the restore has begun, and {command} undoes it"));
    }
}

/// All masters of a side use one name, so that a restore can take the copy with the most writes.
fn discarded(side: &[String]) -> String {
    format!("discarded-{}", side.first().map_or("", String::as_str))
}

/// The name under which a master keeps what it has before it is stopped. None if it can have nothing of its own.
fn kept_by(scene: &Scene<'_>, site: &Site<'_>, record: &Record) -> Option<String> {
    if let Some(side) = scene.settled.and_then(|settled| settled.given_up.get(&site.member.name)) {
        return Some(discarded(side));
    }
    // A restore that never had a quorum has only planted a backup, and the one from before it must keep its name.
    if record_on(site.state).is_ok_and(|own| own.is_some_and(|own| own.restoring.is_some() && !own.founded)) {
        return None;
    }
    let kept = record.restoring.as_ref().and_then(|restoring| restoring.kept.clone()).filter(|_| scene.seed.is_some());
    let epoch = epoch_of(site.state);
    let own = || format!("superseded-{}-{}", site.member.name, epoch.unwrap_or_default());
    Some(kept.filter(|kept| epoch.is_none_or(|epoch| kept_before(epoch) == *kept)).unwrap_or_else(own))
}

/// Every master has a backup before any stops. The uploads come first, as they may read one of the same name.
fn keep_present(scene: &Scene<'_>, graph: &mut Graph, seed: &Seed, record: &Record) {
    let needed = match &seed.source {
        Source::Master { name, .. } => vec![name.as_str()],
        Source::File(_) => Vec::new(),
    };
    let uploads = graph.groundwork.clone();
    for site in scene.masters() {
        if let Some(name) = kept_by(scene, site, record) {
            let turn =
                backups::turn(site, &name, "any data that it has is about to be replaced", &needed, uploads.clone());
            graph.groundwork.insert(graph.plan.push(turn));
        }
    }
}

/// From 3.6 only etcdutl can restore, and only then does a build have it.
fn tool<'a>(scene: &Scene<'_>, site: &Site<'_>, record: &'a Record) -> Option<(&'a String, &'a Blob)> {
    let component = record.components.get(ETCD).filter(|_| supplied(scene.inventory, ETCD))?;
    let files = component.current.files.get(&site.member.arch)?;
    files.get_key_value("etcdutl").or_else(|| files.get_key_value("etcdctl"))
}

/// The steps that stop a master of an earlier epoch. They go before it gets the record, which ends the evidence.
pub fn stop_superseded(scene: &Scene<'_>, site: &Site<'_>, record: &Record) -> Vec<Step> {
    let given_up = scene.settled.and_then(|settled| settled.given_up.get(&site.member.name));
    let reason = match scene.seed {
        None if given_up.is_some() => "its history is given up",
        Some(_) => "the backup replaces what it serves",
        None if epoch_of(site.state).is_some_and(|epoch| epoch < record.epoch) => "it is from before the last restore",
        None => return Vec::new(),
    };
    let stop = |unit: &str| step(Phase::Etcd, HostAction::Unit(Verb::Stop, unit.to_owned()), reason);
    let [clients @ .., etcd] = CONTROL_PLANE;
    // Once its API server has stopped, the member has every write that this master acknowledged.
    let backup = kept_by(scene, site, record).map(|name| match scene.seed {
        Some(_) => backups::refresh(&name, "with the last writes"),
        None => backups::keep(&name, "its data is about to be set aside"),
    });
    let what = format!("the history that {} holds", site.member.name);
    // A restore itself names what it replaces.
    let loss =
        given_up.filter(|_| scene.seed.is_none()).map(|names| Loss { flag: Flag::Discard, names: names.clone(), what });
    let aside =
        step(Phase::Etcd, HostAction::Data(DataAction::Supersede), "it is kept under /var/lib/etcd").losing(loss);
    let halt = step(Phase::Etcd, HostAction::Halt, reason);
    [halt].into_iter().chain(clients.map(stop)).chain(backup).chain([stop(etcd), aside]).collect()
}

/// Whether this work is for a service that is of no use until it restarts, so that no budget protects it:
/// one whose watches are from before a restore, or whose peers refuse its certificate.
pub fn is_void(scene: &Scene<'_>, work: &Work<'_>) -> bool {
    let changing: BTreeSet<&String> = work.changes.iter().map(|change| &change.playbook.name).collect();
    let desired = work.site.desired.iter().filter(|desired| changing.contains(&desired.playbook.name));
    let mut reasons = desired.flat_map(|desired| &desired.files).filter_map(|file| file.renewed);
    // A laptop whose clock is wrong sees every certificate as expired, so `up` keeps its canary.
    let renews = scene.intent == Intent::Renew;
    let stale = reasons.any(|why| why == SUPERSEDED || (why == EXPIRED && renews));
    // A stopped run may have written the new certificates, and not yet started the service on them.
    let recovers = renews || scene.settled.is_some_and(|settled| settled.record.restoring.is_some());
    let half_done = work.changes.iter().any(|change| change.resumes)
        && work.changes.iter().all(|change| change.impact != Impact::Serving);
    (stale || (recovers && half_done)) && !turn::needs_drain(&work.changes)
}
