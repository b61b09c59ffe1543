//! The planner's inputs, and the questions that it asks of them.

use super::Scope;
use crate::compile::{Desired, api_server};
use crate::inventory::{Inventory, Role};
use crate::names::HostName;
use crate::observe::HostState;
use crate::observe::cluster::{ClusterState, Node};
use crate::observe::health::NodeAt;
use crate::playbook::release::Release;
use crate::playbook::{Library, Playbook};
use crate::settle::{Member, Settled};

pub struct Scene<'a> {
    pub inventory: &'a Inventory,
    pub library: &'a Library,
    pub release: Release,
    pub members: &'a [Member<'a>],
    /// The members that answered, masters first.
    pub sites: &'a [Site<'a>],
    pub cluster: &'a ClusterState,
    /// None when the playbooks need no cluster.
    pub settled: Option<&'a Settled>,
    pub scope: &'a Scope,
    pub drain: Drain,
    pub intent: Intent,
    /// The artifact whose version in `inventory` has not been saved yet.
    pub edited: Option<&'a str>,
}

pub struct Site<'a> {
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

impl<'a> Scene<'a> {
    pub fn masters(&self) -> impl Iterator<Item = &'a Site<'a>> + use<'a> {
        self.sites.iter().take_while(|site| site.member.host.role == Role::Master)
    }

    pub fn node(&self, name: &HostName) -> Option<&'a Node> {
        self.cluster.api.as_ref()?.nodes.get(name.as_str())
    }

    /// Whether the Node counts against its pool's budget.
    pub fn is_out(&self, name: &HostName) -> bool {
        self.node(name).is_some_and(Node::is_out)
    }

    pub fn budget(&self, pool: &str) -> usize {
        self.inventory.pools.get(pool).map_or(1, |pool| pool.max_unavailable)
    }

    pub fn node_at(&self, site: &Site<'_>) -> NodeAt {
        NodeAt { name: site.member.name.clone(), server: api_server(self.inventory) }
    }
}

impl Site<'_> {
    pub fn has(&self, path: &str) -> bool {
        self.state.files.contains_key(path) || self.state.programs.contains_key(path)
    }

    /// Whether any stamp owns the path.
    pub fn stamped(&self, path: &str) -> bool {
        self.state.stamps.values().any(|stamp| stamp.owns.files.contains(path))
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
        self.state.stamps.get("kubelet").is_some_and(|stamp| stamp.good().is_some())
    }
}
