//! The planner's inputs, and the questions that it asks of them.

use std::collections::BTreeSet;

use super::{RestoreSource, Scope};
use crate::components::{apiserver, network};
use crate::decide::Decided;
use crate::inventory::{HostId, Inventory, Role};
use crate::names::HostName;
use crate::playbook::release::Release;
use crate::playbook::{Library, Playbook};
use crate::probe::HostState;
use crate::probe::cluster::{ClusterState, Node, Readiness};
use crate::probe::health::NodeAt;
use crate::render::Desired;
use crate::state::Member;
use crate::state::record::RecordedHost;

/// The cluster as it is, and as the operator's folder wants it.
pub struct ClusterView<'a> {
    pub inventory: &'a Inventory,
    pub library: &'a Library,
    pub release: Release,
    /// Every host that stays in the cluster, whether or not it answered.
    pub members: &'a [Member<'a>],
    /// The members that answered, masters first.
    pub targets: &'a [TargetHost<'a>],
    /// What etcd and the API said.
    pub observed: &'a ClusterState,
    /// The next record and the keys. It is None when only the user's playbooks run, and need neither.
    pub decided: Option<&'a Decided>,
}

/// What the operator has asked of this run.
pub struct RunOptions<'a> {
    pub scope: &'a Scope,
    pub drain: Drain,
    pub intent: Intent,
    pub restarts: Restarts,
    /// The hosts that are converged before all others.
    pub newcomers: &'a BTreeSet<HostId>,
    /// The hosts that this run removes. They are in neither `members` nor `targets`.
    pub removals: &'a [Removal<'a>],
    /// How the inventory differs from its file, which the plan then saves.
    pub edit: Option<&'a Edit>,
    /// The backup that this run restores.
    pub restore: Option<&'a RestoreSource>,
}

/// A host that answered: what it has, and what it should have.
pub struct TargetHost<'a> {
    pub member: &'a Member<'a>,
    pub state: &'a HostState,
    /// All that are for this host, whatever the scope.
    pub playbooks: &'a [Playbook],
    /// Those within the scope.
    pub desired: &'a [Desired],
    /// Those within the scope that have a stamp here and are no longer for this host.
    pub retiring: Vec<Playbook>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intent {
    #[default]
    Converge,
    Rollback,
    /// The newcomers must answer, and may be hosts that were removed.
    Add,
    /// Every certificate is issued anew, and nothing else changes.
    Renew,
}

/// Whether services that are running may be stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Restarts {
    #[default]
    Allowed,
    /// What needs one is reported, and left for another run.
    Deferred,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Of this artifact. It is saved once the canary has passed.
    Version(String),
    /// Saved before the first change, so that a run that stops is finished by any later one.
    HostsAdded,
    /// Saved after the last change, since finishing a removal takes the host's SSH settings.
    HostsRemoved,
}

/// The order of a run that has newcomers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Newcomers,
    Masters,
    Pools,
}

pub struct Removal<'a> {
    pub name: &'a HostName,
    /// None once the record has let it go.
    pub recorded: Option<&'a RecordedHost>,
    /// An earlier run has drained it.
    pub begun: bool,
    /// None for a host that is dead.
    pub target: Option<TargetHost<'a>>,
}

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
    /// Pods under a budget that can never allow their eviction.
    pub stuck_budgets: bool,
}

impl RunOptions<'_> {
    /// Without newcomers, or without a cluster to add them to, all hosts are in one stage.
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
    /// A view that has no record yet.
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

    /// Whether the host was seen to count against its pool's budget: its Node is out, or has gone.
    pub fn is_out(&self, name: &HostName) -> bool {
        let was_node = || self.targets.iter().any(|target| target.member.name == *name && target.is_node());
        self.node(name).map_or_else(|| self.observed.api.is_some() && was_node(), Node::is_out)
    }

    pub fn budget(&self, pool: &str) -> usize {
        self.inventory.pools.get(pool).map_or(1, |pool| pool.max_unavailable)
    }

    pub fn node_at(&self, target: &TargetHost<'_>) -> NodeAt {
        let name = target.member.name.clone();
        // Where pods install the CNI, a node cannot be Ready before they have.
        let by_pods = network::of(self.inventory.network.engine).comes_with_pods(&self.release);
        let is_ready = self.node(&name).is_some_and(|node| node.ready);
        let wanted = if by_pods && !is_ready { Readiness::Registered } else { Readiness::Ready };
        NodeAt { name, server: apiserver::url(self.inventory), wanted }
    }

    pub fn has_ready_node(&self) -> bool {
        self.observed.api.iter().flat_map(|api| api.nodes.values()).any(|node| node.ready)
    }
}

impl TargetHost<'_> {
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
        stamps.flat_map(|stamp| stamp.last_good.iter().chain([&stamp.owns])).any(|owns| owns.units.contains_key(unit))
    }

    /// Whether any playbook wants this path or unit. A program that is now left to the host counts.
    pub fn claims(&self, thing: &str) -> bool {
        self.playbooks.iter().any(|playbook| {
            playbook.files.iter().any(|file| file.path == thing)
                || playbook.artifacts.iter().any(|program| program.path == thing)
                || playbook.units.iter().any(|unit| unit.name == thing)
        })
    }

    /// Whether the host has been a node, so that its runtime may have pods.
    pub fn is_node(&self) -> bool {
        self.state.is_node()
    }
}
