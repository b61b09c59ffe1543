//! Plans `kpush replace`: which machines go, in which order, and what takes each one's place. The plan is an outline,
//! since the steps on a new machine can be planned only once it exists. It has all that is made, drained and lost.

use std::collections::BTreeSet;

use super::Survey;
use crate::error::{Error, Result};
use crate::family::respelled;
use crate::host::Fleet;
use crate::inventory::{MASTERS, Mark};
use crate::names::HostName;
use crate::pipeline::{Options, Prepared, losses};
use crate::plan::operations::machines::{self, Seat, name_of, step};
use crate::plan::rollout::turn::drain_action;
use crate::plan::{ApiAction, ClusterView, Drain, Flag, Part, Plan, Turn};
use crate::probe::cluster::ClusterState;
use crate::probe::health::Check;

/// The replacement of one machine.
pub struct Swap {
    pub old: HostName,
    pub new: Mark,
    /// Whether the old one goes first. That is so when it serves nothing, and may be in the new one's way: etcd takes no
    /// member while one is down, and a machine that has gone may have left its address to the next. It is also so for a
    /// successor whose predecessor is still there.
    pub goes_first: bool,
}

pub struct Replacement {
    /// The machines that go before all else, with none made for them: those whose removal has begun, dead ones beyond
    /// the count, and the successors of machines that are about to get others.
    pub dropped: BTreeSet<HostName>,
    pub swaps: Vec<Swap>,
    /// The group's other machines that are missing or have not joined, as after a replacement that was killed.
    pub rest: Vec<Mark>,
    pub outline: Prepared,
}

impl Survey<'_> {
    /// Plans the replacement of the machine, or of every machine of the group, that `word` names.
    pub async fn replacement(&self, fleet: &impl Fleet, word: &str, options: &Options) -> Result<Replacement> {
        self.check_known()?;
        let census = self.census();
        let (group, seats, generation) = self.meant(word)?;
        let all = census.seats(group);
        let idle = seats.iter().filter(|seat| !seat.is_going && seat.successor.is_none() && !self.serves(seat));
        let idle = idle.filter(|seat| self.predecessor(seat, &all).is_none()).take(census.excess(group));
        let spare = BTreeSet::from_iter(idle.map(|seat| seat.name));
        let is_dropped = |seat: &Seat<'_>| {
            seat.is_going
                || spare.contains(seat.name)
                || self.predecessor(seat, &all).is_some_and(|old| seats.iter().any(|it| it.name == old.name))
        };
        let (going, mut swapped): (Vec<Seat<'_>>, Vec<_>) = seats.iter().copied().partition(is_dropped);
        let dropped = BTreeSet::from_iter(going.iter().map(|seat| seat.name.clone()));
        swapped.iter_mut().for_each(|seat| seat.successor = seat.successor.filter(|it| !dropped.contains(&it.name)));
        swapped.sort_by_key(|seat| (self.serves(seat), seat.successor.is_none()));

        let mut marks = census.next_marks(group, generation);
        let mut next = || marks.next().expect("there is always a higher index");
        let swaps = Vec::from_iter(swapped.iter().map(|seat| {
            // A successor that never got to replace its machine hands that duty on.
            let owed = self.predecessor(seat, &all);
            let replaces = owed.unwrap_or(*seat).index;
            let new = seat.successor.map_or_else(|| Mark { replaces, ..next() }, |made| made.mark.clone());
            Swap { old: seat.name.clone(), new, goes_first: owed.is_some() || !self.serves(seat) }
        }));
        let mut rest = Vec::from_iter(census.missing(group).iter().map(|_| next()));

        let cluster = self.cluster(fleet).await;
        let mut plan = Plan::default();
        going.iter().for_each(|seat| self.outline_removal(&mut plan, seat, &cluster, options));
        for (seat, swap) in swapped.iter().zip(&swaps) {
            if swap.goes_first {
                self.outline_removal(&mut plan, seat, &cluster, options);
            }
            self.outline_creation(&mut plan, std::slice::from_ref(&swap.new));
            if !swap.goes_first {
                self.outline_removal(&mut plan, seat, &cluster, options);
            }
        }
        self.outline_creation(&mut plan, &rest);
        let unjoined = all.iter().filter(|it| !it.has_joined && seats.iter().all(|seat| seat.name != it.name));
        rest.extend(unjoined.filter_map(|seat| Some(seat.machine?.mark.clone())));

        if seats.iter().any(|seat| seat.has_joined) && cluster.api.is_none() {
            let error = Error::failed("no node can be replaced while the API does not answer");
            plan.blockers.push(error.help("see `kpush status`, and mend the masters first"));
        }
        let resting = all.iter().filter(|it| word == group && self.census().is_resting(it.name));
        plan.notes
            .extend(resting.map(|seat| format!("{} is in maintenance, and is replaced only by its name", seat.name)));
        let settings = &self.project.inventory.cluster;
        if group == MASTERS && !swaps.is_empty() && settings.api_endpoint.is_none() && settings.api_vip.is_none() {
            plan.notes.push(
                "a kubeconfig that names a replaced master stops working; `kpush kubeconfig` issues another".to_owned(),
            );
        }
        losses::add(fleet, &cluster, &mut plan, options.drain, &BTreeSet::new()).await?;
        let mut outline = self.prepared(fleet, plan, options).await?;
        outline.allowed.grant(Flag::Command, swaps.iter().map(|swap| &swap.old).chain(&dropped));
        Ok(Replacement { dropped, swaps, rest, outline })
    }

    /// The group and the seats that `word` names, and the generation of their successors.
    fn meant(&self, word: &str) -> Result<(&str, Vec<Seat<'_>>, u32)> {
        let (census, inventory) = (self.census(), &self.project.inventory);
        let named =
            inventory.hosts.iter().find(|host| host.address == respelled(word)).and_then(|host| host.name.as_ref());
        let name = named.map_or(word, HostName::as_str);
        for group in inventory.machines.keys() {
            if group == word {
                let (seats, generation) = census.to_replace(group);
                return Ok((group, seats, generation));
            }
            let seat = census.seats(group).into_iter().find(|seat| seat.name.as_str() == name);
            let was_removed = self.record().is_some_and(|it| it.removed.iter().any(|gone| gone.as_str() == name));
            if seat.is_some() || (was_removed && inventory.cluster.machine_index(group, name).is_some()) {
                return Ok((group, Vec::from_iter(seat), census.generation(group)));
            }
        }
        let is_listed = inventory.hosts.iter().any(|host| host.label() == name || host.address == respelled(word));
        if is_listed || word == MASTERS || inventory.pools.contains_key(word) {
            return Err(Error::input(format!("kpush makes no machines for {word}, so it cannot replace any"))
                .help("use `kpush add-node`, and then `kpush remove-node`"));
        }
        let known = inventory.machines.keys().map(String::as_str).chain(inventory.made.keys().map(HostName::as_str));
        Err(Error::unknown("machine or pool", word, known))
    }

    /// The seat that this one was made to replace, if that is still to be done and had better be left to a new machine.
    fn predecessor<'s>(&self, seat: &Seat<'_>, all: &[Seat<'s>]) -> Option<Seat<'s>> {
        let old = all.iter().find(|old| !old.is_going && old.successor.is_some_and(|it| it.name == *seat.name))?;
        (seat.successor.is_none() && (!self.serves(seat) || (self.serves(old) && !self.census().is_resting(old.name))))
            .then_some(*old)
    }

    /// Whether the machine is in the cluster and answers, and if it is a master's, has a healthy etcd and is not in
    /// maintenance.
    fn serves(&self, seat: &Seat<'_>) -> bool {
        let state =
            self.host(seat.name).and_then(|host| self.state(host)).filter(|_| seat.has_joined && !seat.is_going);
        state.is_some_and(|state| {
            seat.group != MASTERS || (state.health.passes(&Check::Etcd) && !self.census().is_resting(seat.name))
        })
    }

    fn outline_creation(&self, plan: &mut Plan, marks: &[Mark]) {
        let inventory = &self.project.inventory;
        let is_new = |mark: &&Mark| !inventory.made.contains_key(&name_of(&inventory.cluster, mark));
        let (new, needs) = (Vec::from_iter(marks.iter().filter(is_new).cloned()), (0..plan.turns.len()).last());
        machines::add_creations(
            plan,
            (inventory, self.project.files_digest.as_str()),
            (&new, &[]),
            &needs.into_iter().collect(),
        );
    }

    fn outline_removal(&self, plan: &mut Plan, seat: &Seat<'_>, cluster: &ClusterState, options: &Options) {
        let view = ClusterView::new(&self.project.inventory, &self.project.library, &[], &[], cluster);
        let (name, mut steps) = (seat.name, Vec::new());
        let answers = self.host(name).and_then(|host| self.state(host)).is_some();
        if let (Drain::Evict(eviction), true) =
            (options.drain, answers && view.node(name).is_some_and(|node| node.ready))
        {
            steps.push(step(drain_action(&view, name, eviction), "once its successor is a Ready node"));
        }
        if seat.has_joined {
            let unreached = cluster.api.as_ref().filter(|_| !answers);
            let losses = unreached.and_then(|api| losses::of_unreached(api, name, !cluster.alarms.is_empty()));
            steps.push(
                step(ApiAction::DeleteNode(name.clone()), "it leaves the cluster, as by remove-node").losing(losses),
            );
            let needs = (0..plan.turns.len()).last().into_iter().collect();
            plan.push(Turn {
                host: Some(name.clone()),
                needs,
                parts: vec![Part::plain(steps)],
                disrupts: true,
                ..Turn::default()
            });
        }
        machines::add_deletions(plan, seat.machine, "it is replaced");
    }
}
