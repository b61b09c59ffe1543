//! Which hooks a node has, and the steps that run them.

use std::net::IpAddr;

use serde_json::json;

use super::LABEL;
use crate::components::apiserver;
use crate::family::PerFamily;
use crate::inventory::{Hook, HookCommand, Hooks, Moment, Role};
use crate::names::{Digest, HostName, command_line};
use crate::plan::operations::reboot::START_TIMEOUT;
use crate::plan::{Action, ApiAction, ClusterView, Gate, Removal, Step};
use crate::playbook::Phase;
use crate::probe::cluster::{HookMark, Readiness};
use crate::probe::health::NodeAt;
use crate::state::Member;

/// One run of one hook.
#[derive(Clone, Debug)]
pub struct HookRun {
    pub node: HostName,
    pub moment: Moment,
    pub hook: Hook,
    /// What the hook is told. No such value becomes a part of its command, so text stays text.
    pub variables: Vec<(&'static str, String)>,
    /// A digest of all the node's hooks and what they are told, since a plan that has one of them may leave any to do.
    pub family: Digest,
}

impl HookRun {
    pub fn describe(&self) -> String {
        let command = match &self.hook.command {
            HookCommand::Local(words) => command_line(words),
            HookCommand::Host(text) => text.clone(),
        };
        format!("{} of {} ({command})", self.moment.key(), self.node)
    }
}

/// A node, as its hooks see it.
pub struct NodeHooks<'a> {
    cluster: &'a ClusterView<'a>,
    pub name: &'a HostName,
    address: &'a str,
    node_ips: PerFamily<IpAddr>,
    role: Role,
    pool: Option<String>,
    hooks: Hooks,
    /// Whether the host answered, so that hooks can run on it.
    pub answers: bool,
    /// False while the node leaves a pool that is not known, which no mark may then claim to name.
    knows_pool: bool,
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new(LABEL, Phase::Node, action, reason)
}

impl<'a> NodeHooks<'a> {
    /// The hooks that the inventory gives the host.
    pub fn listed(cluster: &'a ClusterView<'a>, member: &'a Member<'a>) -> Self {
        let Member { name, node_ips, host, state, .. } = member;
        // A machine that is off has no address now, and a balancer knows it by the one that it had.
        let is_off = host.machine.as_ref().is_some_and(|machine| !machine.has_address);
        let recorded = cluster.decided.filter(|_| is_off).and_then(|decided| decided.record.hosts.get(name));
        Self {
            cluster,
            name,
            address: recorded.map_or(&host.address, |recorded| &recorded.address),
            node_ips: *node_ips,
            role: host.role,
            pool: host.pool.clone(),
            hooks: host.hooks.clone(),
            answers: state.is_some(),
            knows_pool: true,
        }
    }

    /// The hooks of the place where the node serves now. Until it has moved to another pool, that is its old one.
    pub fn of(cluster: &'a ClusterView<'a>, member: &'a Member<'a>) -> Self {
        let (listed, groups) = (Self::listed(cluster, member), &cluster.inventory.group_hooks);
        let moves = cluster.decided.is_some_and(|decided| decided.record.changing_pool.contains(listed.name));
        if !moves || cluster.node(listed.name).is_none() || cluster.is_joining(listed.name) {
            return listed;
        }
        // A kubelet can write its own Node's annotations, so only the name of a pool in the inventory is believed.
        let is_known = |pool: &Option<String>| pool.as_ref().is_none_or(|it| cluster.inventory.pools.contains_key(it));
        let old = listed.mark().map(|mark| mark.pool.clone()).filter(is_known);
        let inherits = listed.hooks == groups.of(listed.role, listed.pool.as_ref());
        let hooks = if inherits { groups.of(listed.role, old.iter().flatten().next()) } else { listed.hooks.clone() };
        Self { hooks, knows_pool: old.is_some(), pool: old.unwrap_or(listed.pool.clone()), ..listed }
    }

    /// The hooks of a host that is to be removed, which the inventory may no longer list. None if it is no member.
    pub fn leaving(cluster: &'a ClusterView<'a>, removal: &'a Removal<'a>) -> Option<Self> {
        let recorded = removal.recorded?;
        let unlisted = || Self {
            cluster,
            name: removal.name,
            address: &recorded.address,
            node_ips: recorded.node_ips,
            role: recorded.role,
            pool: recorded.pool.clone(),
            hooks: cluster.inventory.group_hooks.of(recorded.role, recorded.pool.as_ref()),
            answers: false,
            knows_pool: true,
        };
        Some(removal.member.map_or_else(unlisted, |member| Self::of(cluster, member)))
    }

    pub fn is_empty(&self) -> bool {
        self.hooks.is_empty()
    }

    fn mark(&self) -> Option<&'a HookMark> {
        self.cluster.node(self.name)?.hooks.as_ref()
    }

    /// Whether the Node's mark fails to show that `after_ready` has passed here.
    pub fn lacks_mark(&self) -> bool {
        let has_passed = self.mark().is_some_and(|mark| mark.ready && mark.pool == self.pool);
        !self.is_empty() && self.knows_pool && !has_passed
    }

    /// Whether an earlier run has taken the node out, and none has put it back.
    pub fn was_taken_out(&self) -> bool {
        self.mark().is_some_and(|mark| !mark.ready)
    }

    /// Whether `before_drain` has a hook that cannot run, because the host did not answer.
    pub fn skips_any(&self) -> bool {
        self.runs(Moment::BeforeDrain).len() < self.hooks.at(Moment::BeforeDrain).len()
    }

    /// The steps that take the node out. Its mark goes first, so that `after_ready` is owed wherever they stop.
    pub fn out(&self) -> Vec<Step> {
        let has_node = !self.is_empty() && self.cluster.node(self.name).is_some();
        has_node.then(|| self.owing()).into_iter().chain(self.runs(Moment::BeforeDrain)).collect()
    }

    pub fn owing(&self) -> Step {
        step(ApiAction::OweHooks(self.name.clone()), "after_ready is owed from here on")
    }

    /// The steps that put the node back once it is Ready, and then mark it.
    pub fn back(&self) -> Vec<Step> {
        let (runs, inventory) = (self.runs(Moment::AfterReady), self.cluster.inventory);
        let gate = runs.first().map(|_| {
            let node = NodeAt { name: self.name.clone(), server: apiserver::url(inventory), wanted: Readiness::Ready };
            let timeout = inventory.rollout.gate_timeout.unwrap_or(START_TIMEOUT);
            step(Action::Gate(Gate { node: Some(node), timeout, ..Gate::default() }), "after_ready needs it Ready")
        });
        let mark = (!self.is_empty() && self.knows_pool).then(|| self.marking());
        gate.into_iter().chain(runs).chain(mark).collect()
    }

    pub fn marking(&self) -> Step {
        step(ApiAction::MarkHooks { node: self.name.clone(), pool: self.pool.clone() }, "no hook is owed")
    }

    fn runs(&self, moment: Moment) -> Vec<Step> {
        let run = |hook: &Hook| {
            let reason = match hook.command {
                HookCommand::Local(_) => "it runs on this machine",
                HookCommand::Host(_) if self.answers => "it runs on the host",
                HookCommand::Host(_) => return None,
            };
            let mut variables = vec![
                ("KPUSH_CLUSTER", self.cluster.inventory.cluster.name.clone()),
                ("KPUSH_HOST", self.name.to_string()),
                ("KPUSH_ADDRESS", self.address.to_owned()),
                ("KPUSH_NODE_IP", self.node_ips.primary().to_string()),
                ("KPUSH_NODE_IPS", self.node_ips.to_string()),
                ("KPUSH_ROLE", if self.role == Role::Master { "master" } else { "worker" }.to_owned()),
                ("KPUSH_POOL", self.pool.clone().unwrap_or_default()),
            ];
            let family = Digest::of(json!([self.hooks, variables]).to_string());
            variables.push(("KPUSH_HOOK", moment.key().to_owned()));
            let run = HookRun { node: self.name.clone(), moment, hook: hook.clone(), variables, family };
            Some(step(Action::Hook(Box::new(run)), reason))
        };
        self.hooks.at(moment).iter().filter_map(run).collect()
    }
}
