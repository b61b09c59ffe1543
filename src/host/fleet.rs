//! The traits through which a run reaches hosts. `Remote` implements them over SSH, and `Simulated` for tests. Each
//! call is one attempt, and never waits for a condition.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use serde_json::Value;

use super::helm::{HelmJob, HelmState};
use super::network_check::{CheckAnswer, CheckStep};
use super::proof::ProofStep;
use crate::error::{Error, Result};
use crate::inventory::{HostId, Inventory, MachineGroup};
use crate::names::{Blob, Digest};
use crate::plan::{ApiAction, Applying, HookRun, HostAction, Log, RestoreSource};
use crate::probe::cluster::{ClusterState, Question};
use crate::probe::health::{Health, HealthRequest};
use crate::probe::objects::{ObjectName, Objects};
use crate::probe::search::Search;
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{HostState, Lease, Request};
use crate::project::Project;
use crate::provider::Listed;
use crate::render::chart::Chart;

/// All that a run can do to hosts. A function asks for only the parts that it uses.
pub trait Fleet: HostReader + ClusterReader + Transfers + Writer + Provision {}

impl<F: HostReader + ClusterReader + Transfers + Writer + Provision> Fleet for F {}

/// Reads one host.
pub trait HostReader {
    async fn probe(&self, host: HostId, request: &Request) -> Result<HostState>;

    async fn health(&self, host: HostId, question: &HealthRequest) -> Result<Health>;

    /// The last lines that a unit logged.
    async fn journal(&self, host: HostId, unit: &str) -> Result<String>;
}

/// Reads etcd and the API through a master. None of this needs the lease.
pub trait ClusterReader {
    async fn observe(&self, master: HostId, question: &Question) -> Result<ClusterState>;

    /// Lists kpush's objects of these kinds. A kind that the API does not serve has no objects, while one that it fails
    /// to list is an error.
    async fn objects(&self, master: HostId, kinds: &BTreeSet<String>) -> Result<Objects>;

    /// Finds the objects that `search` asks for, whether or not kpush made them.
    async fn search(&self, master: HostId, search: &Search) -> Result<Objects>;

    /// Those of these existing objects that the API would not change in place, each with its reason.
    async fn immutable(
        &self,
        master: HostId,
        objects: &[Value],
        server_side: bool,
        how: Applying,
    ) -> Result<BTreeMap<ObjectName, String>>;

    /// For each pod's template, why Pod Security's `restricted` would refuse it, or None if it would not.
    async fn violations(&self, master: HostId, templates: &[Value]) -> Result<Vec<Option<String>>>;

    /// The objects and hooks that the master's Helm renders for a chart, or else Helm's words, which may quote a value.
    async fn render_chart(&self, master: HostId, chart: &Chart, is_upgrade: bool)
    -> Result<Result<Vec<Value>, String>>;

    async fn helm_state(&self, master: HostId) -> Result<HelmState>;

    async fn workloads(&self, master: HostId, wanted: Wanted<'_>) -> Result<Workloads>;

    /// The last warning events about a pod, or about a workload and its pods. If `log` allows, the last log lines of a
    /// pod that is not ready follow.
    async fn explain(&self, master: HostId, name: &ObjectName, log: Log) -> Result<String>;
}

/// Moves large files: artifacts into hosts' stores, and etcd's snapshots to and from masters.
pub trait Transfers {
    /// Puts `file` into the host's store, provided that it arrives with this digest.
    async fn stage(&self, host: HostId, file: &Path, blob: &Blob, progress: &(dyn Fn(u64) + Send + Sync))
    -> Result<()>;

    /// Opens the socket on which other hosts read this one's store or, with no offer, closes it.
    async fn share(&self, host: HostId, offer: Option<&Offer<'_>>) -> Result<()>;

    /// Has the host fetch an artifact into its store from a peer's socket. The host connects from its `own` address,
    /// which is the one that the peer admits.
    async fn pull(&self, host: HostId, own: IpAddr, peer: SocketAddr, blob: &Blob) -> Result<Pulled>;

    /// Puts a backup's snapshot beside a master's etcd data, provided that it arrives whole.
    async fn upload(&self, master: HostId, restore: &RestoreSource) -> Result<()>;

    /// Reads piece number `piece` of a file. Each piece has `etcdctl::PIECE` bytes, except that the last may have
    /// fewer.
    async fn download(&self, host: HostId, path: &str, piece: u64) -> Result<Vec<u8>>;
}

/// Changes hosts and the cluster.
pub trait Writer {
    /// Takes, renews, releases or breaks the host's lease. The error is `Locked` when the lease is another run's. Once
    /// the lease is taken, every write checks it.
    async fn lease(&self, host: HostId, claim: Claim<'_>) -> Result<()>;

    /// Like `lease`, and adds `lines` to the master's log of runs in the same request. A take answers with that log.
    async fn lease_and_log(&self, master: HostId, claim: Claim<'_>, lines: &str) -> Result<Vec<u8>>;

    /// Adds `lines` to the master's log of runs, without a lease. A host that kpush has never written to keeps none.
    async fn log(&self, master: HostId, lines: &str) -> Result<()>;

    /// The user as whom kpush has logged in to the host, if it has.
    fn login(&self, host: HostId) -> Option<String>;

    /// Runs the actions on the host in order, and stops at the first that fails. The error comes with that one's index.
    async fn change(&self, host: HostId, actions: &[&HostAction]) -> Result<(), (usize, Error)>;

    /// Changes the API or etcd's membership through a master. The error is `Unreachable` whenever another try, or
    /// another master, may succeed.
    async fn call(&self, master: HostId, action: &ApiAction) -> Result<()>;

    /// Like `call`, but without the lease. It is only for objects that no plan has an opinion on, such as the binding
    /// of a new credential.
    async fn call_unlocked(&self, master: HostId, action: &ApiAction) -> Result<()>;

    /// Runs a hook's shell text on the host.
    async fn host_hook(&self, host: HostId, text: &str, run: &HookRun) -> Result<()>;

    /// Runs a hook's program on the operator's machine, in `folder`.
    async fn local_hook(&self, words: &[String], run: &HookRun, folder: &Path) -> Result<()>;

    /// Has the master start a change to a release, which `helm_state` then reports under this id.
    async fn start_helm(&self, master: HostId, id: &str, job: &HelmJob<'_>) -> Result<()>;

    /// Runs one step of an add-on's proof, and returns what it printed.
    async fn prove(&self, master: HostId, namespace: &str, step: ProofStep<'_>) -> Result<String>;

    /// Runs one step of the network check with this id. No lease is needed, since each check has pods of its own.
    async fn network_check(&self, master: HostId, id: &str, ask: CheckStep<'_>) -> Result<CheckAnswer>;
}

/// Makes and deletes machines, and reaches those that are new.
pub trait Provision: Sized {
    async fn list(&self, group: &MachineGroup, prefix: &str) -> Result<Vec<Listed>>;

    /// The project with the machines that its providers have now.
    async fn relist(&self, project: &Project) -> Result<Project> {
        project.relisted(async |group, prefix| self.list(group, prefix).await).await
    }

    /// Makes the machine, or finishes the one that has this name and mark.
    async fn create(&self, group: &MachineGroup, name: &str, mark: &str) -> Result<()>;

    async fn delete(&self, group: &MachineGroup, name: &str, mark: &str) -> Result<()>;

    /// A fleet of the inventory's hosts that shares this one's connections. The hosts in `again` are dialled even if
    /// they have refused before.
    async fn dial(&self, inventory: &Inventory, again: &BTreeSet<HostId>) -> Self;

    async fn first_boot(&self, host: HostId) -> Result<FirstBoot>;
}

/// How far cloud-init has got on a host that answers.
pub enum FirstBoot {
    Running,
    /// It has finished, or the host has none.
    Done,
    /// It has failed, with this report.
    Failed(String),
}

/// What to do with a host's lease.
#[derive(Clone, Copy, Debug)]
pub enum Claim<'a> {
    /// Takes the lease for `run`. Fails unless the host still has the lease id `seen` by the probe, since otherwise the
    /// plan is stale.
    Take {
        run: &'a Lease,
        seen: Option<&'a str>,
    },
    Renew(&'a Lease),
    Release(&'a Lease),
    /// Ends whatever lease there is.
    Break,
}

/// What a host's socket gives out, and to whom.
pub struct Offer<'a> {
    pub address: SocketAddr,
    pub peers: &'a BTreeSet<IpAddr>,
    pub digests: &'a BTreeSet<Digest>,
}

/// How a pull from a peer ended.
pub enum Pulled {
    Whole,
    /// The host has no program to fetch with.
    Unable,
    Failed(String),
}

/// The error for a lease that cannot be taken because the host now has `found`, and not the one that the probe saw.
pub fn overtaken(found: Option<&Lease>) -> Error {
    let what = match found {
        Some(lease) if lease.live => return held_by(&lease.holder),
        Some(lease) => format!("another run, which has ended, was here after the plan was made: {}", lease.holder),
        None => "it has rebooted since the plan was made".to_owned(),
    };
    Error::locked(what).help("run the command again, for a new plan")
}

pub fn held_by(holder: &str) -> Error {
    Error::locked(format!("the lock is held by {holder}"))
        .help("wait for it with --lock-timeout; it frees itself within a minute of its holder's end, and `kpush unlock` breaks it")
}

pub fn no_address() -> Error {
    Error::unreachable("its provider gives it no address, so it is off or has not started")
}
