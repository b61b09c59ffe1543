//! The promises that every single action must keep: the quorum, an API server, the pools' budgets, and the data.

use std::collections::BTreeMap;

use super::World;
use super::replica::History;
use crate::inventory::{Inventory, Role};
use crate::plan::{Action, HostAction, SpaceAction};

/// A promise that an action has broken.
#[derive(Clone, Debug)]
pub enum Breach {
    /// Too much is out of service.
    Outage(String),
    /// More than one master takes no pods. Masters have no budget, but a run takes out only one at a time.
    MastersOut,
    /// The last copy of this many acknowledged writes is gone.
    Loss(usize),
}

/// How much the cluster can spare, which is compared before and after each action.
pub(super) struct Margins {
    quorum: bool,
    api: bool,
    /// The hosts that are out of service, by pool. The masters are under None.
    out: BTreeMap<Option<String>, Vec<String>>,
    /// Whether the acting host holds a floating address that another master could take.
    could_hand_over: bool,
    /// What etcd's data on the acting host holds.
    data: Option<History>,
}

impl Margins {
    pub fn of(world: &World, inventory: &Inventory, address: &str) -> Self {
        let mut out: BTreeMap<Option<String>, Vec<String>> = BTreeMap::new();
        for host in &inventory.hosts {
            let Some(machine) = world.machines.get(&host.address) else { continue };
            if world.is_out(machine) {
                let pool = host.pool.clone().filter(|_| host.role == Role::Worker);
                out.entry(pool).or_default().push(machine.facts.hostname.clone());
            }
        }
        let quorum = world.quorum();
        let api = quorum.iter().any(|master| master.has_served && world.answers(master, "kube-apiserver.service"));
        let data = world.machines[address].etcd_data().map(|data| data.history.clone());
        // A founder's pod starts once more, before any API server does.
        let quorum = !quorum.is_empty() && (api || !world.machines[address].is_founding());
        Self { quorum, api, out, could_hand_over: world.could_hand_over(address), data }
    }

    /// What an action on the host at `address` has broken, given that these were the margins before it.
    /// `action` is None for what a provider does.
    pub fn breaches(
        &self,
        world: &mut World,
        inventory: &Inventory,
        address: &str,
        action: Option<&Action>,
    ) -> Vec<Breach> {
        let after = Self::of(world, inventory, address);
        let lost = self.data.as_ref().filter(|_| after.data.is_none()).map(|data| world.writes_lost_with(data));
        let mut breaches = Vec::from_iter(lost.filter(|lost| *lost > 0).map(Breach::Loss));
        if world.etcd.outage {
            return breaches;
        }
        let is_defragmenting = matches!(action, Some(Action::Host(HostAction::Space(SpaceAction::Defragment))));
        // A cluster that is being destroyed is owed no quorum, and one with fewer than three masters cannot keep it.
        if world.etcd.members.len() >= 3 && !world.etcd.members.is_subset(&world.departing) {
            let is_cut = self.could_hand_over && (!world.serves_api(&world.machines[address]) || is_defragmenting);
            breaches.extend(is_cut.then(|| Breach::Outage("the floating address was not handed over".into())));
            // A member answers nothing while it is being defragmented. A full etcd takes no writes anyway.
            let stalls = is_defragmenting
                && world.faults.etcd_alarms.is_empty()
                && world.quorum().len() <= world.etcd.members.len() / 2 + 1;
            breaches.extend(stalls.then(|| Breach::Outage("etcd's quorum has stalled".into())));
            breaches.extend((self.quorum && !after.quorum).then(|| Breach::Outage("etcd has lost its quorum".into())));
            // Until a second master has become a node, the workers' balancers know only one.
            let has_spare = world.machines.values().filter(|it| it.has_served && world.is_member(it)).count() > 1;
            // With no workers there are no such balancers, so a master that is not a node yet serves as well as any.
            let has_workers = inventory.hosts.iter().any(|host| host.role == Role::Worker);
            let stopped = self.api && !after.api && (has_workers || !world.has_api());
            breaches.extend((has_spare && stopped).then(|| Breach::Outage("the last API server has stopped".into())));
        }
        for (pool, out) in &after.out {
            let budget = pool.as_ref().map_or(1, |pool| inventory.pools[pool].max_unavailable);
            if out.len() > budget.max(self.out.get(pool).map_or(0, Vec::len)) {
                let outage = || Breach::Outage(format!("{out:?} are out, and the budget is {budget}"));
                breaches.push(if pool.is_some() { outage() } else { Breach::MastersOut });
            }
            world.most_out = world.most_out.max(out.len());
        }
        breaches
    }
}
