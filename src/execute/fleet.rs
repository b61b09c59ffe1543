//! The one way to hosts. It has two implementations: SSH, and a cluster in memory for tests.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;

use super::lease::Claim;
use super::pods::{Answer, Ask};
use super::spread::{Offer, Pulled};
use crate::error::{Error, Result};
use crate::names::Blob;
use crate::observe::cluster::ClusterState;
use crate::observe::health::{Health, Question};
use crate::observe::objects::{ObjectName, Objects};
use crate::observe::search::Search;
use crate::observe::workloads::{Wanted, Workloads};
use crate::observe::{HostState, Request};
use crate::plan::{ApiAction, HostAction, Log, Seed};

/// A host is named by its place in the inventory. Each call is one attempt, and never waits for a condition.
pub trait Fleet {
    async fn probe(&self, host: usize, request: &Request) -> Result<HostState>;

    async fn health(&self, host: usize, question: &Question) -> Result<Health>;

    /// The last lines that a unit logged.
    async fn journal(&self, host: usize, unit: &str) -> Result<String>;

    /// The last warnings about a pod, or about a workload and its pods, and what one that is not ready has logged.
    async fn explain(&self, master: usize, name: &ObjectName, log: Log) -> Result<String>;

    async fn observe(&self, master: usize) -> Result<ClusterState>;

    /// kpush's objects of these kinds. A kind that the API does not serve has none; one that it cannot list is an error.
    async fn objects(&self, master: usize, kinds: &BTreeSet<String>) -> Result<Objects>;

    /// Like `objects`, whoever made them.
    async fn search(&self, master: usize, search: &Search) -> Result<Objects>;

    /// One step of the network test with this id. It needs no lease: each test has pods of its own.
    async fn trial(&self, master: usize, id: &str, ask: Ask<'_>) -> Result<Answer>;

    async fn workloads(&self, master: usize, wanted: Wanted<'_>) -> Result<Workloads>;

    /// The error is `Locked` when the lease is another run's. Once it is taken, every write checks it.
    async fn lease(&self, host: usize, claim: Claim<'_>) -> Result<()>;

    /// Puts `file` into the host's store, provided that it arrives with this digest.
    async fn stage(&self, host: usize, file: &Path, blob: &Blob, progress: &(dyn Fn(u64) + Send + Sync)) -> Result<()>;

    /// Opens the socket on which other hosts read this one's store or, with no offer, closes it.
    async fn share(&self, host: usize, offer: Option<&Offer<'_>>) -> Result<()>;

    /// Like `stage`, from a peer's socket. The peer sees the host by its `own` address.
    async fn pull(&self, host: usize, own: Ipv4Addr, peer: SocketAddrV4, blob: &Blob) -> Result<Pulled>;

    /// Puts a backup's snapshot beside a master's etcd data, provided that it arrives whole.
    async fn upload(&self, master: usize, seed: &Seed) -> Result<()>;

    /// One `PIECE` of a file, by its number. The last is shorter.
    async fn download(&self, host: usize, path: &str, piece: u64) -> Result<Vec<u8>>;

    /// Runs the actions in order, up to the first that fails, whose place comes with the error.
    async fn change(&self, host: usize, actions: &[&HostAction]) -> Result<(), (usize, Error)>;

    /// The error is `Unreachable` whenever another try, or another master, may succeed.
    async fn call(&self, master: usize, action: &ApiAction) -> Result<()>;
}
