//! The plan as a value. What is printed and what is executed are both this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use semver::Version;
use serde_json::Value;

use super::effect::Loss;
use crate::error::{Error, Result};
use crate::inventory::{Engine, HostId};
use crate::names::{Blob, Digest, HostName};
use crate::plan::operations::reboot::When;
use crate::plan::{Applying, DataAction, Dependents, NetworkCheck, RestoreSource, Sharing};
use crate::playbook::Phase;
use crate::probe::PackageManager;
use crate::probe::cluster::Owned;
use crate::probe::health::{Check, NodeAt};
use crate::probe::objects::ObjectName;
use crate::probe::stamp::Stamp;
use crate::render::Content;
use crate::text::Text;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// A turn waits only for earlier ones.
    pub turns: Vec<Turn>,
    pub notes: Vec<String>,
    /// The masters that may run kubectl, the likeliest first.
    pub masters: Vec<HostName>,
    /// Each host's place in the inventory.
    pub host_ids: BTreeMap<HostName, HostId>,
    /// The hosts that the cluster has and the inventory does not. Only a person can settle that.
    pub unlisted: Vec<HostName>,
    pub sharing: Sharing,
    /// It installs a whole new cluster.
    pub is_first: bool,
    /// The inventory's `gate_timeout`. Whoever lengthens it has an API that may be as slow.
    pub gate_timeout: Option<Duration>,
}

/// Steps that run in order, for one host.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// None for a turn of the cluster as a whole.
    pub host: Option<HostName>,
    /// Turns that must have succeeded.
    pub needs: BTreeSet<usize>,
    /// Turns that must have ended, one way or the other.
    pub follows: BTreeSet<usize>,
    pub parts: Vec<Part>,
    /// Its place in a rollout, such as `canary`.
    pub batch: Option<String>,
    /// It stops something that is serving.
    pub disrupts: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Part {
    pub steps: Vec<Step>,
    pub on_failure: Recovery,
}

#[derive(Clone, Debug, Default)]
pub enum Recovery {
    /// The next run picks up from there.
    #[default]
    None,
    Undo(Vec<Step>),
    /// Going back would not be safe, for this reason.
    Unsafe(String),
}

#[derive(Clone, Debug)]
pub struct Step {
    pub playbook: String,
    pub phase: Phase,
    pub action: Action,
    pub reason: String,
    /// What it destroys, which the operator must have agreed to.
    pub losses: Vec<Loss>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Puts an artifact into the host's store.
    Stage {
        blob: Blob,
        label: String,
    },
    /// Puts a backup's snapshot on a master.
    Upload(RestoreSource),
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
    /// Tests the pod network, with pods that it removes again.
    NetworkCheck(NetworkCheck),
    /// Reboots the host unless its boot id has changed already, and waits until it has.
    Reboot {
        boot: String,
        when: When,
        timeout: Duration,
    },
    /// Saves the edited inventory that the run was planned from.
    SaveInventory,
}

/// Runs on the turn's host.
#[derive(Clone, Debug)]
pub enum HostAction {
    Packages {
        manager: PackageManager,
        names: Vec<String>,
    },
    Module(String),
    Sysctl {
        key: String,
        value: String,
    },
    SwapOff,
    /// Saves files that were there before kpush, to be put back when kpush gives them up.
    Preserve(BTreeSet<String>),
    /// Saves the last good generation's copy of each path. `afresh` forgets any earlier ones.
    Keep {
        playbook: String,
        paths: BTreeSet<String>,
        afresh: bool,
        /// The units that are about to become kpush's, whose present state `GiveBack` returns to.
        units: BTreeSet<String>,
    },
    /// Puts back what `Keep` saved.
    Restore {
        playbook: String,
        /// The shared files, of which only the playbook's block goes back.
        blocks: BTreeSet<String>,
    },
    /// Writes a playbook's stamp, or with none removes it.
    Stamp {
        playbook: String,
        stamp: Option<Stamp>,
    },
    /// Writes the record or the keys.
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
    /// Writes a playbook's block in a shared file, or with no content removes it.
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
    /// Fails if the program in the store says that it is another version.
    Verify {
        name: String,
        digest: Digest,
        version: Version,
    },
    Remove(String),
    Run(String),
    DaemonReload,
    /// Has systemd read the files of units that are new, which seldom takes a reload.
    LoadUnits(BTreeSet<String>),
    LoadImage {
        store: &'static str,
        digest: Digest,
        label: String,
    },
    /// Stops the kubelet and removes the containers that this daemon holds for it.
    Purge(String),
    Unit(Verb, String),
    SetAsideEtcd,
    Data(DataAction),
    /// Ends a leaving master's API server at once.
    Halt,
    Wipe(Remains),
    /// Returns a unit to the state that it had before kpush. One that ran then gets this verb.
    GiveBack(Verb, String),
    /// Removes artifacts from the store.
    Discard(BTreeSet<Digest>),
    /// The order that `Action::Reboot` gives.
    Reboot,
}

/// What is on a host because of kpush, and is in no stamp.
#[derive(Clone, Copy, Debug)]
pub enum Remains {
    Keys,
    Pods,
    Network { engine: Engine, pods: Ipv4Net },
    Etcd,
    State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Enable,
    Start,
    Restart,
    Reload,
    /// Disables it too.
    Stop,
}

/// Runs on whichever master's API server is ready.
#[derive(Clone, Debug)]
pub enum ApiAction {
    Apply {
        objects: Vec<Value>,
        server_side: bool,
        how: Applying,
        diff: Option<Text>,
    },
    Prune(ObjectName, Dependents),
    /// Takes these keys out of a Secret.
    DropKeys(ObjectName, BTreeSet<String>),
    /// Gives a Node these labels and taints, and takes away others that kpush gave it.
    Node {
        name: HostName,
        wanted: Owned,
    },
    Cordon(HostName),
    /// `override_budgets` deletes the pods whose disruption budget can never allow an eviction.
    Drain {
        node: HostName,
        flags: Vec<&'static str>,
        override_budgets: bool,
        timeout: Duration,
    },
    /// Does nothing unless it was kpush that cordoned it.
    Uncordon(HostName),
    DeleteNode(HostName),
    AddLearner {
        name: HostName,
        peer_url: String,
    },
    Promote {
        name: HostName,
        peer_url: String,
    },
    RemoveMember {
        name: String,
        id: u64,
    },
}

/// Passes once everything in it has held, with no restart, for `hold`.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    /// Each must be active and, where a digest is given, running that program.
    pub units: BTreeMap<String, Option<Digest>>,
    pub checks: BTreeSet<Check>,
    /// Must be Ready, and have been heard from since the units started.
    pub node: Option<NodeAt>,
    pub timeout: Duration,
    pub hold: Duration,
}

/// A safety check, repeated just before a disruptive step.
#[derive(Clone, Debug)]
pub enum Guard {
    /// At least `need` of the other masters pass `check`.
    Masters { others: Vec<HostName>, check: Check, need: usize },
    /// Of the pool's members outside the batch, no more than `spare` are out. Every turn shares the lists.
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
    pub fn write_unseen(path: &str, content: Content) -> Self {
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

/// Whether the error about a pod that does not start has its log. A user's own program may print a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    Shown,
    Withheld,
}
