//! The steps of a restore, and of stopping a master from before one. Every master has the snapshot
//! unpacked beside its data before anything stops; from there it is a founding like the first.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::change::{Change, Impact};
use super::graph::Graph;
use super::rollout::Work;
use super::step::{Action, HostAction, Part, Step, Turn, Verb};
use super::{Flag, Intent, Loss, Scene, Site, etcd, turn};
use crate::names::{Blob, Digest, HostName};
use crate::playbook::{Phase, supplied};
use crate::settle::epoch::CONTROL_PLANE;
use crate::settle::memory::epoch_of;
use crate::settle::pki::{EXPIRED, SUPERSEDED};
use crate::settle::record::Record;
use crate::settle::versions::ETCD;

/// The snapshot that a new epoch starts from: a stretch of a file on this machine.
#[derive(Clone, Debug)]
pub struct Seed {
    pub file: PathBuf,
    pub offset: u64,
    pub blob: Blob,
    /// When it was taken, for people.
    pub taken: String,
    /// How far etcd's revision goes up, to get ahead of any that a client has seen.
    pub bump: u64,
}

/// What happens to a master's etcd data.
#[derive(Clone, Debug)]
pub enum DataAction {
    /// Saves a snapshot for a backup, even without a quorum.
    Save(&'static str),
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
    pub(super) fn describe(&self) -> (&'static str, &'static str) {
        match self {
            Self::Save(path) => ("snapshot", path),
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
        let size = format!("{:.1} MB, taken at {}", seed.blob.size as f64 / 1e6, seed.taken);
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
    graph.note(format!("the cluster goes back to {}, and all that it has stored since is lost", seed.taken));
    let departed = record.restoring.iter().flat_map(|restoring| &restoring.departed).map(HostName::as_str);
    let departed = Vec::from_iter(departed).join(", ");
    if !departed.is_empty() {
        graph.note(format!("the restored cluster is without {departed}; switch off any of those that still runs"));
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
    let stops = CONTROL_PLANE.map(|unit| HostAction::Unit(Verb::Stop, unit.to_owned()));
    let stops = [HostAction::Halt].into_iter().chain(stops).map(|action| step(Phase::Etcd, action, reason));
    let what = format!("the history that {} holds", site.member.name);
    let loss = given_up.map(|names| Loss { flag: Flag::Discard, names: names.clone(), what });
    stops
        .chain([
            step(Phase::Etcd, HostAction::Data(DataAction::Supersede), "it is kept under /var/lib/etcd").losing(loss)
        ])
        .collect()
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
