//! Decides which of a plan's artifacts may be copied from host to host; the executor chooses the routes. Only public
//! artifacts qualify, since they cross the hosts' network in the clear.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::{Action, ClusterView, Plan, TargetHost};
use crate::components::versions::is_public;
use crate::inventory::Inventory;
use crate::names::{Digest, HostName};

/// The least size, in bytes, of a shared artifact. A smaller one is uploaded in the time that a socket takes to open.
const WORTH_SHARING: u64 = 1 << 20;

/// The artifacts that hosts may copy from each other, and the hosts' addresses.
#[derive(Clone, Debug, Default)]
pub struct Sharing {
    /// Each artifact that may be shared, with the hosts that have it already.
    pub holders: BTreeMap<Digest, Vec<HostName>>,
    /// The node address of each host that may send or receive an artifact.
    pub addresses: BTreeMap<HostName, IpAddr>,
}

pub fn of(cluster: &ClusterView<'_>, plan: &Plan) -> Sharing {
    let mut takers: BTreeMap<&Digest, usize> = BTreeMap::new();
    for step in plan.steps() {
        if let Action::Stage { blob, .. } = &step.action
            && blob.size >= WORTH_SHARING
        {
            *takers.entry(&blob.digest).or_default() += 1;
        }
    }
    if takers.is_empty() {
        return Sharing::default();
    }
    // A host outside the scope is left alone, whatever it has.
    let targets: Vec<&TargetHost<'_>> = cluster.targets.iter().filter(|target| !target.desired.is_empty()).collect();
    let public = public(cluster.inventory, &targets);
    let shared = takers.into_iter().filter(|(digest, _)| public.contains(digest)).filter_map(|(digest, takers)| {
        // Targets list masters first. Reversing them makes workers the preferred senders.
        let holders = targets.iter().rev().filter(|target| target.state.store.contains(digest));
        let holders: Vec<HostName> = holders.map(|target| target.member.name.clone()).collect();
        (takers + holders.len() > 1).then(|| (digest.clone(), holders))
    });
    let addresses = targets.iter().map(|target| (target.member.name.clone(), target.member.node_ip()));
    Sharing { holders: shared.collect(), addresses: addresses.collect() }
}

/// The digests of the public artifacts. Content that two artifacts share is public only if both are.
fn public<'a>(inventory: &Inventory, targets: &[&TargetHost<'a>]) -> BTreeSet<&'a Digest> {
    let (mut public, mut private) = (BTreeSet::new(), BTreeSet::new());
    for desired in targets.iter().flat_map(|target| target.desired) {
        let programs = desired.programs.iter().map(|it| (&it.blob, is_public(inventory, &it.artifact)));
        let images = desired.images.values().map(|(_, blob)| (blob, inventory.images.public));
        for (blob, is_public) in programs.chain(images) {
            if is_public { &mut public } else { &mut private }.insert(&blob.digest);
        }
    }
    &public - &private
}
