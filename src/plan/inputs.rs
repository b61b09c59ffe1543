//! The planner's inputs, and the questions that it asks of them. They are only read, and no answer takes any I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{RestoreSource, Scope};
use crate::components::{apiserver, network};
use crate::decide::Decided;
use crate::inventory::{Engine, HostId, Inventory, Role};
use crate::kubeadm::takeover::Takeover;
use crate::names::HostName;
use crate::playbook::release::Release;
use crate::playbook::{Library, Playbook};
use crate::probe::HostState;
use crate::probe::cluster::{ClusterState, Node, Readiness};
use crate::probe::health::NodeAt;
use crate::render::Desired;
use crate::state::Member;
use crate::state::record::RecordedHost;

/// The cluster as it is, and as the inventory and the playbooks want it.
pub struct ClusterView<'a> {
    pub inventory: &'a Inventory,
    pub library: &'a Library,
    pub release: Release,
    /// Every host that stays in the cluster, whether or not it answered.
    pub members: &'a [Member<'a>],
    /// The members that answered, masters first.
    pub targets: &'a [TargetHost<'a>],
    /// What etcd and the API server reported to the probe.
    pub observed: &'a ClusterState,
    /// The next record and the keys, or None when only the user's playbooks run and need neither.
    pub decided: Option<&'a Decided>,
}

/// What the operator has asked of this run.
#[derive(Clone, Copy)]
pub struct RunOptions<'a> {
    pub scope: &'a Scope,
    pub drain: Drain,
    pub intent: Intent,
    pub restarts: Restarts,
    /// Whether the run changes only keys and certificates. The units that it keeps may need what the inventory has dropped,
    /// so it removes nothing.
    pub only_keys: bool,
    /// The hosts that are converged before all others.
    pub newcomers: &'a BTreeSet<HostId>,
    /// The hosts that this run removes. They are in neither `members` nor `targets` of the `ClusterView`.
    pub removals: &'a [Removal<'a>],
    /// The command's edit to the inventory, which does not reach the file until the plan saves it.
    pub edit: Option<&'a Edit>,
    /// The backup that this run restores.
    pub restore: Option<&'a RestoreSource>,
    /// The host whose maintenance this run ends.
    pub returning: Option<&'a HostName>,
    /// The hosts that have changed their pool, and have not been drained for that yet.
    pub changing_pool: &'a BTreeSet<HostName>,
    /// What this run takes over from kubeadm.
    pub takeover: Option<&'a Takeover>,
}

/// A host that answered: what it has, and what it should have.
pub struct TargetHost<'a> {
    pub member: &'a Member<'a>,
    pub state: &'a HostState,
    /// All playbooks that apply to this host, whatever the scope.
    pub playbooks: &'a [Arc<Playbook>],
    /// The rendered form of the host's playbooks that are within the scope.
    pub desired: &'a [Desired],
    /// The playbooks within the scope that have a stamp on this host but no longer apply to it.
    pub retiring: Vec<Arc<Playbook>>,
}

/// The purpose of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intent {
    #[default]
    Converge,
    Rollback,
    /// Adds hosts. The newcomers must answer, and may be hosts that were once removed.
    Add,
    /// Every certificate is issued anew, and nothing else changes.
    Renew,
    /// Ends the maintenance of the one host that `--limit` names.
    EndMaintenance,
}

/// Whether services that are running may be stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Restarts {
    #[default]
    Allowed,
    /// A change that needs a restart is reported, and left for another run.
    Deferred,
}

/// A command's edit to the inventory. Its kind decides when the plan saves the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// The named artifact has a new version. Saved once the canary has passed.
    Version(String),
    /// Hosts were added. Saved before the first change, so that any later run can finish one that stops.
    HostsAdded,
    /// Hosts were removed. Saved after the last change, since finishing a removal needs the host's SSH settings.
    HostsRemoved,
    /// A group has a new count of machines. Saved after the last change.
    Count,
}

/// The groups of hosts that a run with newcomers converges, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Newcomers,
    Masters,
    Pools,
}

/// A host that this run takes out of the cluster.
pub struct Removal<'a> {
    pub name: &'a HostName,
    /// The host's entry in the record, or None if an earlier run has already dropped it.
    pub recorded: Option<&'a RecordedHost>,
    /// Whether an earlier run has drained the host and recorded that it is leaving.
    pub begun: bool,
    /// The host as the inventory lists it, or None if it does not.
    pub member: Option<&'a Member<'a>>,
    /// The host to wipe, or None if it is dead.
    pub target: Option<TargetHost<'a>>,
}

/// Whether a node's pods are evicted before a change that would stop them.
#[derive(Clone, Copy, Debug)]
pub enum Drain {
    /// Pods stay where they are.
    Skip,
    Evict(Eviction),
}

impl Default for Drain {
    fn default() -> Self {
        Self::Evict(Eviction::default())
    }
}

/// What the operator has allowed a drain to destroy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Eviction {
    pub unmanaged_pods: bool,
    pub empty_dirs: bool,
    /// Whether to delete the pods whose disruption budget can never allow their eviction.
    pub stuck_budgets: bool,
}

impl RunOptions<'_> {
    /// The stage in which the host is converged. Without newcomers, or before the cluster is founded, all hosts are in
    /// the first stage.
    pub fn stage_of(&self, cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Stage {
        let founded = cluster.decided.is_some_and(|decided| decided.record.founded);
        match target.member.host.role {
            _ if !founded || self.newcomers.is_empty() || self.newcomers.contains(&target.member.id) => {
                Stage::Newcomers
            }
            Role::Master => Stage::Masters,
            Role::Worker => Stage::Pools,
        }
    }
}

impl<'a> ClusterView<'a> {
    /// Makes a view in which `decided` is not set yet.
    pub fn new(
        inventory: &'a Inventory,
        library: &'a Library,
        members: &'a [Member<'a>],
        targets: &'a [TargetHost<'a>],
        observed: &'a ClusterState,
    ) -> Self {
        let release = Release::of(&inventory.cluster.kubernetes);
        Self { inventory, library, release, members, targets, observed, decided: None }
    }

    pub fn masters(&self) -> impl Iterator<Item = &'a TargetHost<'a>> + use<'a> {
        self.targets.iter().take_while(|target| target.member.host.role == Role::Master)
    }

    pub fn node(&self, name: &HostName) -> Option<&'a Node> {
        self.observed.api.as_ref()?.nodes.get(name.as_str())
    }

    /// Whether the host was seen to count against its pool's budget, because its Node is out of service or is gone.
    pub fn is_out(&self, name: &HostName) -> bool {
        let was_node = || self.targets.iter().any(|target| target.member.name == *name && target.is_node());
        self.node(name).map_or_else(|| self.observed.api.is_some() && was_node(), Node::is_out)
    }

    /// How many of the pool's hosts may be out of service at once.
    pub fn budget(&self, pool: &str) -> usize {
        self.inventory.pools.get(pool).map_or(1, |pool| pool.max_unavailable)
    }

    /// What a gate asks of this host's Node, and which API server it asks.
    pub fn node_at(&self, target: &TargetHost<'_>) -> NodeAt {
        let name = target.member.name.clone();
        // Where pods install the CNI, a node cannot be Ready until they have run, so it only has to register.
        let by_pods = network::of(self.inventory.network.engine).comes_with_pods(&self.release);
        let is_ready = self.node(&name).is_some_and(|node| node.ready);
        let wanted = if by_pods && !is_ready { Readiness::Registered } else { Readiness::Ready };
        NodeAt { name, server: apiserver::url(self.inventory), wanted }
    }

    /// Whether the host's Node still has the taint that keeps pods off a newcomer.
    pub fn is_joining(&self, name: &HostName) -> bool {
        self.node(name).is_some_and(Node::is_joining)
    }

    pub fn has_ready_node(&self) -> bool {
        self.observed.api.iter().flat_map(|api| api.nodes.values()).any(|node| node.ready)
    }

    /// Whether pods can start by the end of the run. With the engine `none`, that takes the operator's own network.
    pub fn pods_can_run(&self) -> bool {
        self.inventory.network.engine != Engine::None || self.inventory.addons.has_network() || self.has_ready_node()
    }

    /// Whether the cluster may have objects even if its API cannot be read. Only one that this run founds has none.
    pub fn has_past(&self) -> bool {
        self.decided.is_some_and(|decided| decided.record.founded || decided.record.restoring.is_some())
    }
}

impl TargetHost<'_> {
    /// Whether the probe found a file or a program at this path.
    pub fn has(&self, path: &str) -> bool {
        self.state.files.contains_key(path) || self.state.programs.contains_key(path)
    }

    /// Whether any stamp owns the path.
    pub fn stamped(&self, path: &str) -> bool {
        self.state.stamps.values().any(|stamp| stamp.owns.files.contains(path))
    }

    pub fn is_pending(&self, playbook: &Playbook) -> bool {
        self.state.stamps.get(&playbook.name).is_some_and(|stamp| stamp.pending)
    }

    /// Whether any stamp owns the unit.
    pub fn runs_for_kpush(&self, unit: &str) -> bool {
        let stamps = self.state.stamps.values();
        let mut versions = stamps.flat_map(|stamp| stamp.last_good.iter().chain([&stamp.owns]));
        versions.any(|owns| owns.units.contains_key(unit) || owns.masked.contains(unit))
    }

    /// Whether any of the host's playbooks wants this path, unit or user. A program counts even if the inventory now leaves
    /// it to the host to provide.
    pub fn claims(&self, thing: &str) -> bool {
        self.playbooks.iter().chain(self.desired.iter().map(|desired| &desired.playbook)).any(|playbook| {
            playbook.files.iter().any(|file| file.path == thing)
                || playbook.artifacts.iter().any(|program| program.path == thing)
                || playbook.runs(thing)
                || playbook.masked.contains(thing)
                || playbook.users.iter().any(|user| user.name == thing)
                || playbook.directories.iter().any(|directory| directory.path == thing)
        })
    }

    /// Whether the host has been a node, so that its runtime may have pods.
    pub fn is_node(&self) -> bool {
        self.state.is_node()
    }
}
