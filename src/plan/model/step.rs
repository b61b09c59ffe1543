//! The types of a plan: turns, steps and actions. The plan that is printed and the plan that is executed are one value.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use semver::Version;
use serde_json::Value;

use super::effect::Loss;
use crate::error::{Error, Result};
use crate::family::PerFamily;
use crate::inventory::{Engine, HostId};
use crate::names::{Blob, Digest, HostName};
use crate::plan::operations::reboot::When;
use crate::plan::{
    Applying, DataAction, Dependents, DnsGate, HelmAction, HookRun, MachineAction, NetworkCheck, RestoreSource,
    Sharing, SpaceAction,
};
use crate::playbook::Phase;
use crate::probe::PackageManager;
use crate::probe::accounts::{Account, Permissions};
use crate::probe::authority::Awaited;
use crate::probe::cluster::Owned;
use crate::probe::health::{Check, NodeAt};
use crate::probe::objects::ObjectName;
use crate::probe::stamp::Stamp;
use crate::render::Content;
use crate::state::credentials::Revocations;
use crate::text::Text;

/// Everything that a run will do, as a graph of turns.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The turns, which refer to each other by their index here. A turn waits only for earlier ones.
    pub turns: Vec<Turn>,
    pub notes: Vec<String>,
    /// Why the plan may not run now. Such a plan lacks some of its guards, and is only ever shown.
    pub blockers: Vec<Error>,
    /// The masters on which kubectl may be run, those with a healthy API server first.
    pub masters: Vec<HostName>,
    /// The `HostId` of each host that the plan names.
    pub host_ids: BTreeMap<HostName, HostId>,
    /// The hosts that the cluster has and the inventory does not. The operator must either list or remove them.
    pub unlisted: Vec<HostName>,
    pub sharing: Sharing,
    /// Whether the plan installs a whole new cluster.
    pub is_first: bool,
    /// Whether the command goes on with another plan, which can be made only once this one has run.
    pub has_sequel: bool,
    /// Whether no API server will answer for a while.
    pub interrupts_api: bool,
    /// The inventory's `gate_timeout`. A long one suggests a slow cluster, so the executor allows API calls as long.
    pub gate_timeout: Option<Duration>,
}

/// Steps that run in order, for one host.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// The host that the steps are for, or None for a turn of the cluster as a whole.
    pub host: Option<HostName>,
    /// The turns that must succeed before this one starts.
    pub needs: BTreeSet<usize>,
    /// The turns that must end before this one starts, whether they succeed or not.
    pub follows: BTreeSet<usize>,
    pub parts: Vec<Part>,
    /// The label of the turn's batch in a rollout, such as `canary`.
    pub batch: Option<String>,
    /// Whether the turn stops something that is serving.
    pub disrupts: bool,
}

/// Consecutive steps of a turn that share one response to failure.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub steps: Vec<Step>,
    pub on_failure: Recovery,
}

/// What happens when a step of a `Part` fails.
#[derive(Clone, Debug, Default)]
pub enum Recovery {
    /// Nothing is undone, and the next run picks up from there.
    #[default]
    None,
    Undo(Vec<Step>),
    /// Nothing is undone, because going back would be unsafe for the given reason.
    Unsafe(String),
}

/// One action, with the playbook that it belongs to and the reason that the plan shows for it.
#[derive(Clone, Debug)]
pub struct Step {
    pub playbook: String,
    pub phase: Phase,
    pub action: Action,
    pub reason: String,
    /// What the step destroys, which the operator must have agreed to.
    pub losses: Vec<Loss>,
}

/// What a step does. Large and rare actions are boxed, since a plan may have half a million steps.
#[derive(Clone, Debug)]
pub enum Action {
    /// Puts an artifact into the host's store.
    Stage {
        blob: Blob,
        label: String,
    },
    /// Puts a backup's snapshot on a master.
    Upload(Box<RestoreSource>),
    Host(HostAction),
    Api(ApiAction),
    Gate(Gate),
    Guard(Guard),
    /// Waits for workloads to roll out, and for the API to serve what it has been given.
    Await {
        log: Log,
        objects: Vec<ObjectName>,
        timeout: Duration,
    },
    /// Waits until deleted objects have gone, which their finalizers may hold up.
    AwaitGone {
        objects: Vec<ObjectName>,
        timeout: Duration,
    },
    /// Waits until the cluster has taken in a change of its authority.
    Until {
        awaited: Awaited,
        timeout: Duration,
    },
    /// Waits until a pod resolves a name, with pods that it removes again.
    DnsGate(Box<DnsGate>),
    Helm(HelmAction),
    Machine(MachineAction),
    /// Runs one of the operator's hooks for a node, on that host or on the operator's machine.
    Hook(Box<HookRun>),
    /// Tests the pod network, with pods that it removes again.
    NetworkCheck(Box<NetworkCheck>),
    /// Reboots the host unless its boot id is no longer `boot`, and waits until it has changed. With no `boot`, it always
    /// reboots.
    Reboot {
        boot: Option<String>,
        when: When,
        timeout: Duration,
    },
    /// Saves the edited inventory that the run was planned from.
    SaveInventory,
}

/// An action that runs on the turn's host.
#[derive(Clone, Debug)]
pub enum HostAction {
    Packages {
        manager: PackageManager,
        /// Each is a name, or `NAME=VERSION`.
        names: Vec<String>,
    },
    /// Gives a user what `account` sets, and takes it out of the groups in `leave`. A missing user is made only if `new`
    /// says how.
    User {
        name: String,
        account: Account,
        leave: BTreeSet<String>,
        new: Option<NewUser>,
    },
    /// Deletes a user, and none of its files. Unless it `insists`, one that has processes stays.
    DropUser {
        name: String,
        insists: bool,
    },
    /// Makes a directory if it is missing, and gives it the permissions that are set.
    Directory(String, Permissions),
    /// Deletes a directory if it is empty and is nobody's home.
    DropDirectory(String),
    Link {
        path: String,
        target: String,
    },
    /// Deletes a file or a link, where `Remove` would put back the one from before kpush.
    Delete(String),
    Module(String),
    Sysctl {
        key: String,
        value: String,
    },
    SwapOff,
    /// Saves files that were there before kpush, to be put back when kpush gives them up.
    Preserve(BTreeSet<String>),
    /// Saves those of the paths that exist in a tar archive, unless an earlier run has made it.
    Archive {
        to: &'static str,
        paths: BTreeSet<String>,
    },
    /// Saves a copy of each path as it was when the playbook last passed its gate, for an undo. `afresh` discards the
    /// copies that earlier runs saved.
    Keep {
        playbook: String,
        paths: BTreeSet<String>,
        afresh: bool,
        /// The units that kpush is about to take over. Their present state is noted, for `GiveBack` to return to.
        units: BTreeSet<String>,
    },
    /// Puts back what `Keep` saved.
    Restore {
        playbook: String,
        /// The shared files, of which only the playbook's block goes back.
        blocks: BTreeSet<String>,
    },
    /// Writes a playbook's stamp, or removes it if `stamp` is None.
    Stamp {
        playbook: String,
        stamp: Option<Arc<Stamp>>,
    },
    /// Writes one of kpush's own state files, such as the record or the keys.
    Record {
        path: &'static str,
        content: Content,
    },
    Write {
        path: String,
        content: Content,
        mode: u32,
        owner: String,
        diff: Option<Text>,
    },
    /// Writes a playbook's block in a shared file, or removes the block if `content` is None.
    Block {
        path: String,
        playbook: String,
        content: Option<Content>,
        diff: Option<Text>,
    },
    Chmod {
        path: String,
        mode: u32,
        owner: String,
    },
    Install {
        path: String,
        digest: Digest,
    },
    /// Fails if the program in the store reports a version other than `version`.
    Verify {
        name: String,
        digest: Digest,
        version: Version,
    },
    Remove(String),
    Run(Shell),
    DaemonReload,
    /// Has systemd read the files of new units, which seldom needs a full daemon-reload.
    LoadUnits(BTreeSet<String>),
    LoadImage {
        store: &'static str,
        digest: Digest,
        label: String,
    },
    /// Has containerd pull an image, unless it has it.
    Pull(String),
    /// Stops the kubelet and removes its containers from the named runtime.
    Purge(String),
    /// Removes the firewall rules that a stopped kube-proxy has left for Services.
    DropServiceRules,
    Unit(Verb, String),
    SetAsideEtcd,
    Data(DataAction),
    Space(SpaceAction),
    /// Ends a master's API server at once, so that clients do not wait on a server that is losing its etcd.
    Halt,
    /// Makes a master unfit to hold the floating address for half a minute, and waits until another serves at it. It never
    /// fails, since the step after it has been guarded, and may be a repair.
    HandOver(IpAddr),
    /// Ends a hand-over.
    StandBy(IpAddr),
    Wipe(Remains),
    /// Returns a unit to the state that it had before kpush. If the unit was running then, the verb is applied to it.
    GiveBack(Verb, String),
    /// Removes artifacts from the store.
    Discard(BTreeSet<Digest>),
    /// Tells the host to reboot. `Action::Reboot` sends this, and then waits for the host.
    Reboot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewUser {
    Person,
    Service,
}

/// A command of the operator's.
#[derive(Clone, Debug)]
pub struct Shell {
    pub command: String,
    pub timeout: Option<Duration>,
    /// Whether the steps after it go on if it fails, as those of an undo or a wipe must.
    pub may_fail: bool,
}

impl From<&str> for Shell {
    fn from(command: &str) -> Self {
        Self { command: command.to_owned(), timeout: None, may_fail: false }
    }
}

/// What a wipe removes beyond the stamps' contents: things that are on a host because of kpush, but that no stamp owns.
#[derive(Clone, Copy, Debug)]
pub enum Remains {
    Keys,
    Pods,
    Network { engine: Engine, pods: PerFamily<IpNet> },
    Etcd,
    State,
}

/// What to do to a systemd unit, or to a static pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Enable,
    Start,
    Restart,
    Reload,
    /// Stops the unit and disables it.
    Stop,
}

/// An action on the Kubernetes API or etcd's membership. It runs on whichever master's API server is ready.
#[derive(Clone, Debug)]
pub enum ApiAction {
    Apply {
        objects: Vec<Value>,
        server_side: bool,
        how: Applying,
        diff: Option<Text>,
        /// How long to keep trying while a webhook or a kind that the objects need is not ready.
        timeout: Duration,
    },
    Prune(ObjectName, Dependents),
    /// Gives somebody else's object a merge patch.
    Patch(ObjectName, Value),
    /// Takes these keys out of a Secret.
    DropKeys(ObjectName, BTreeSet<String>),
    /// Gives a Node these labels and taints, and takes away others that kpush gave it.
    Node {
        name: HostName,
        wanted: Owned,
    },
    Cordon(HostName),
    /// Evicts a node's pods. `override_budgets` deletes those whose disruption budget can never allow an eviction.
    Drain {
        node: HostName,
        flags: Vec<&'static str>,
        override_budgets: bool,
        timeout: Duration,
    },
    /// Evicts the pod that has this uid, as soon as its disruption budget allows. `version` is that of the API's `Eviction`.
    Evict {
        pod: ObjectName,
        uid: String,
        version: &'static str,
        timeout: Duration,
    },
    /// Uncordons the node, but only if it was kpush that cordoned it.
    Uncordon(HostName),
    /// Notes in a Node's mark that it is owed its `after_ready` hooks. One with no mark is owed them already.
    OweHooks(HostName),
    /// Marks a Node as having passed its `after_ready` hooks in this pool.
    MarkHooks {
        node: HostName,
        pool: Option<String>,
    },
    DeleteNode(HostName),
    /// Deletes whichever bindings of revoked credentials the cluster has by then. `what` says which the plan expects.
    Unbind {
        revoked: Revocations,
        what: String,
    },
    /// Has every Secret stored again, until each value in etcd begins with `prefix`.
    RewriteSecrets {
        prefix: String,
    },
    AddLearner {
        name: HostName,
        peer_url: String,
    },
    Promote {
        name: HostName,
        peer_url: String,
    },
    /// Changes the address at which future peers find etcd's only member.
    ReaddressMember {
        name: HostName,
        peer_url: String,
    },
    /// Deletes the node's pod of this DaemonSet in kube-system, which then makes a new one.
    RestartPod {
        node: HostName,
        daemon_set: &'static str,
    },
    RemoveMember {
        name: String,
        id: u64,
    },
}

/// A wait for health. It passes once all its conditions have held for `hold`, with no unit restarting.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    /// The units that must be active, each with the digest of the program that it must be running, if that matters.
    pub units: BTreeMap<String, Option<Digest>>,
    pub checks: BTreeSet<Check>,
    /// The Node that must reach the wanted readiness, and must have reported since the units started.
    pub node: Option<NodeAt>,
    pub timeout: Duration,
    pub hold: Duration,
}

/// A safety check, repeated just before a disruptive step.
#[derive(Clone, Debug)]
pub enum Guard {
    /// At least `need` of the other masters pass `check`.
    Masters { others: Vec<HostName>, check: Check, need: usize },
    /// At most one of these masters has the floating address.
    OneHolder { masters: Vec<HostName>, address: IpAddr },
    /// At most `spare` of the pool's members outside the batch are out of service. The lists are in `Arc`s because many
    /// turns have the same ones.
    Pool { pool: String, members: Arc<[HostName]>, batch: Arc<BTreeSet<HostName>>, spare: usize },
}

impl From<HostAction> for Action {
    fn from(action: HostAction) -> Self {
        Self::Host(action)
    }
}

impl From<ApiAction> for Action {
    fn from(action: ApiAction) -> Self {
        Self::Api(action)
    }
}

impl HostAction {
    /// Writes a file that is there only for a service's first start, and so has no diff.
    pub fn write_without_diff(path: &str, content: Content) -> Self {
        Self::Write { path: path.to_owned(), content, mode: 0o644, owner: "root:root".to_owned(), diff: None }
    }
}

impl Step {
    pub fn new(playbook: &str, phase: Phase, action: impl Into<Action>, reason: impl Into<String>) -> Self {
        Self { playbook: playbook.to_owned(), phase, action: action.into(), reason: reason.into(), losses: Vec::new() }
    }
}

impl Part {
    pub fn plain(steps: Vec<Step>) -> Self {
        Self { steps, on_failure: Recovery::None }
    }
}

impl Turn {
    /// Whether the turn only stands for those that it waits for.
    pub fn is_barrier(&self) -> bool {
        self.host.is_none() && self.parts.is_empty()
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.parts.iter().flat_map(|part| &part.steps)
    }
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.turns.iter().flat_map(Turn::steps)
    }

    pub fn id_of(&self, host: &HostName) -> Result<HostId> {
        self.host_ids.get(host).copied().ok_or_else(|| Error::failed(format!("the plan does not know {host}")))
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn push(&mut self, turn: Turn) -> usize {
        self.turns.push(turn);
        self.turns.len() - 1
    }
}

/// Whether the error about a pod that does not start includes the pod's log. A user's program may log a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    Shown,
    Withheld,
}
