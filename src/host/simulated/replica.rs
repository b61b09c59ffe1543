//! What each master's disk holds of etcd's history, and which masters can serve from it. The history that the cluster
//! follows is in `Etcd`. A disk from a cluster of one member can serve another history by itself, and is then a *fork*.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::{Machine, World};
use crate::family::bracketed;
use crate::probe::ETCD_DATA_PATH;
use crate::probe::cluster::{Api, EtcdMember};
use crate::probe::etcd::EtcdView;

const ETCD: &str = "etcd.service";

/// A history of etcd: how long it is, and the numbers of the client's writes in it.
#[derive(Clone, Default)]
pub struct History {
    pub cluster_id: u64,
    pub revision: u64,
    pub writes: Rc<BTreeSet<u32>>,
}

/// A member's copy of a history. It counts only while the machine has etcd's data file.
#[derive(Clone, Default)]
pub struct Replica {
    pub history: History,
    pub member_id: u64,
    /// What the disk would serve by itself, if it was copied from the only member of its cluster.
    pub(super) alone: Option<Api>,
    /// Its etcd has stopped because the others remember entries that it lacks, or lack entries that it has.
    rewound: bool,
    /// Its etcd has stopped because the others have told it that it is no member any more.
    removed: bool,
}

impl History {
    fn append(&mut self, write: u32) {
        self.revision += 1;
        Rc::make_mut(&mut self.writes).insert(write);
    }

    fn leads_to(&self, later: &Self) -> bool {
        Rc::ptr_eq(&self.writes, &later.writes) || self.writes.is_subset(&later.writes)
    }
}

impl Replica {
    pub(super) fn new(history: &History, member_id: u64) -> Self {
        Self { history: history.clone(), member_id, ..Self::default() }
    }
}

impl Machine {
    pub fn etcd_data(&self) -> Option<&Replica> {
        self.files.contains_key(ETCD_DATA_PATH).then_some(&self.replica)
    }
}

impl World {
    /// A copy of a machine, as a snapshot of its disk would be. Put back later, it has only what it had now.
    pub fn image_of(&mut self, hostname: &str) -> Machine {
        self.catch_up();
        let mut machine = self.host(hostname).clone();
        if self.is_member(&machine) && self.etcd.peers.len() == 1 {
            machine.replica.alone = Some(self.api.clone());
        }
        machine
    }

    pub fn is_of_this_cluster(&self, machine: &Machine) -> bool {
        machine.etcd_data().is_some_and(|data| data.history.cluster_id == self.etcd.history.cluster_id)
    }

    /// Whether the machine's data is that of a present member, which may be a learner.
    fn has_members_data(&self, machine: &Machine) -> bool {
        let listed = self.etcd.peers.get(&machine.facts.hostname);
        self.is_of_this_cluster(machine) && listed.is_some_and(|(id, _)| *id == machine.replica.member_id)
    }

    pub fn is_fork(&self, machine: &Machine) -> bool {
        machine.etcd_data().is_some_and(|data| data.alone.is_some())
            && !(self.has_members_data(machine) && self.etcd.peers.len() == 1)
    }

    pub fn is_member(&self, machine: &Machine) -> bool {
        self.has_members_data(machine) && !self.is_fork(machine)
    }

    pub(super) fn serves_alone(&self, machine: &Machine) -> bool {
        self.is_fork(machine) && self.answers(machine, ETCD)
    }

    /// The members that run at the address where their peers look for them.
    fn running_members(&self) -> impl Iterator<Item = &Machine> {
        let is_found = |(address, machine): &(&String, &Machine)| {
            self.answers(machine, ETCD)
                && self.is_member(machine)
                && (self.etcd.peers.len() == 1
                    || self.etcd.peers[&machine.facts.hostname].1.contains(&format!("//{}:", bracketed(address))))
        };
        self.machines.iter().filter(is_found).map(|(_, machine)| machine)
    }

    fn is_isolated(&self, machine: &Machine) -> bool {
        self.faults.isolated.contains(&machine.facts.hostname)
    }

    /// The voters that reach each other and make a majority. Empty if there are none such.
    pub(super) fn quorum(&self) -> Vec<&Machine> {
        let voters = self.running_members().filter(|machine| self.etcd.members.contains(&machine.facts.hostname));
        let (isolated, others): (Vec<_>, Vec<_>) = voters.partition(|machine| self.is_isolated(machine));
        [isolated, others].into_iter().find(|side| side.len() > self.etcd.members.len() / 2).unwrap_or_default()
    }

    pub fn has_quorum(&self) -> bool {
        !self.quorum().is_empty()
    }

    pub fn is_in_quorum(&self, machine: &Machine) -> bool {
        self.quorum().iter().any(|voter| voter.facts.hostname == machine.facts.hostname)
    }

    /// Whether no partition lies between this machine and a quorum.
    pub(super) fn reaches_quorum(&self, machine: &Machine) -> bool {
        self.quorum().first().is_some_and(|voter| self.is_isolated(voter) == self.is_isolated(machine))
    }

    /// Does what raft would have done by now: elects a leader, and brings up to date each member that it reaches.
    pub(super) fn replicate(&mut self) {
        self.stop_rewound_members();
        let quorum = self.quorum();
        if !quorum.iter().any(|voter| self.etcd.leader.as_ref() == Some(&voter.facts.hostname)) {
            // Only a voter with the longest log can win. Entries that none of this quorum has are gone from the history.
            let winner = quorum.into_iter().rev().max_by_key(|voter| voter.replica.history.revision);
            let winner = winner.map(|voter| (voter.facts.hostname.clone(), voter.replica.history.clone()));
            self.etcd.matched.clear();
            self.etcd.leader = winner.map(|(name, history)| {
                self.etcd.history = history;
                name
            });
            self.stop_rewound_members();
        }
        self.stop_removed_members();
        let reached = self.running_members().filter(|machine| self.reaches_quorum(machine));
        for name in Vec::from_iter(reached.map(|machine| machine.facts.hostname.clone())) {
            let replica = Replica::new(&self.etcd.history, self.etcd.peers[&name].0);
            self.etcd.matched.insert(name.clone(), replica.history.revision);
            self.host(&name).replica = replica;
        }
        if !self.machines.values().any(|machine| self.is_member(machine)) {
            let heir = self
                .machines
                .iter()
                .find(|(_, it)| self.serves_alone(it) && self.etcd.peers.contains_key(&it.facts.hostname));
            heir.map(|(address, _)| address.clone()).into_iter().for_each(|address| self.adopt_fork(&address));
        }
    }

    /// etcd panics when the leader remembers entries that its log lacks, or contradicts ones that it has committed.
    fn stop_rewound_members(&mut self) {
        let Some(leader) = self.etcd.leader.as_ref() else { return };
        let is_rewound = |(_, machine): &(&String, &Machine)| {
            let (name, history) = (&machine.facts.hostname, &machine.replica.history);
            self.has_members_data(machine)
                && self.answers(machine, ETCD)
                && name != leader
                && (self.is_fork(machine)
                    || !history.leads_to(&self.etcd.history)
                    || self.etcd.matched.get(name).is_some_and(|matched| history.revision < *matched))
                && self.reaches_quorum(machine)
        };
        for address in Vec::from_iter(self.machines.iter().filter(is_rewound).map(|(address, _)| address.clone())) {
            let machine = self.at(&address);
            machine.replica.rewound = true;
            let process = machine.etcd_process();
            process.exit_at_once("panic: tocommit is out of range. Was the raft log corrupted, truncated, or lost?");
        }
    }

    fn stop_removed_members(&mut self) {
        let is_removed = |(_, machine): &(&String, &Machine)| {
            self.is_of_this_cluster(machine)
                && !self.has_members_data(machine)
                && self.answers(machine, ETCD)
                && self.reaches_quorum(machine)
        };
        // A fork dials nobody, so nobody tells it.
        let told = self.machines.iter().filter(is_removed).filter(|(_, machine)| !self.is_fork(machine));
        for address in Vec::from_iter(told.map(|(address, _)| address.clone())) {
            let machine = self.at(&address);
            machine.replica.removed = true;
            let process = machine.etcd_process();
            process.exit_at_once("the member has been permanently removed from the cluster");
        }
    }

    /// Makes a fork the history that the cluster follows, as it becomes when other members join it.
    pub(super) fn adopt_fork(&mut self, address: &str) {
        let member = self.members_seen_from(address).remove(0);
        let machine = self.machines.get_mut(address).unwrap();
        self.api = machine.replica.alone.take().unwrap();
        self.etcd.token.clone_from(&machine.files[ETCD_DATA_PATH].text);
        self.etcd.history = machine.replica.history.clone();
        self.etcd.peers = [(member.name.clone(), (member.id, member.peer_url))].into();
        self.etcd.members = [member.name].into();
        (self.etcd.started, self.etcd.learners, self.etcd.leader) = (self.etcd.members.clone(), [].into(), None);
    }

    pub(super) fn members_seen_from(&self, address: &str) -> Vec<EtcdMember> {
        let machine = &self.machines[address];
        if !self.is_fork(machine) {
            return self.etcd.list();
        }
        let (name, peer_url) = (machine.facts.hostname.clone(), format!("https://{}:2380", bracketed(address)));
        vec![EtcdMember { id: machine.replica.member_id, peer_url, name, learner: false, leader: true }]
    }

    /// The objects that this machine's API server has.
    pub(super) fn api_of<'a>(&'a self, machine: &'a Machine) -> &'a Api {
        machine.replica.alone.as_ref().filter(|_| self.is_fork(machine)).unwrap_or(&self.api)
    }

    /// Runs `act` with `api` standing for the objects of the machine at `address`.
    pub(super) fn through<T>(&mut self, address: &str, act: impl FnOnce(&mut Self) -> T) -> T {
        if !self.is_fork(&self.machines[address]) {
            return act(self);
        }
        let own = self.api_of(&self.machines[address]).clone();
        let clusters = std::mem::replace(&mut self.api, own);
        let result = act(self);
        self.at(address).replica.alone = Some(std::mem::replace(&mut self.api, clusters));
        result
    }

    /// What a probe reads of one master's own etcd.
    pub(super) fn etcd_view(&self, address: &str) -> EtcdView {
        let machine = &self.machines[address];
        let Some(data) = machine.etcd_data() else { return EtcdView::default() };
        let serves = self.serves_alone(machine) || self.is_in_quorum(machine);
        EtcdView {
            cluster_id: self.answers(machine, ETCD).then_some(data.history.cluster_id),
            members: serves.then(|| self.members_seen_from(address)),
            revision: Some(data.history.revision),
            rewound: data.rewound,
            removed: data.removed,
            space: self.space_on(machine),
            ..EtcdView::default()
        }
    }

    /// A client writes once to each history that serves. Each write that is acknowledged goes into `acknowledged`.
    pub fn client_writes(&mut self) {
        self.catch_up();
        let forks = self.machines.iter().filter(|(_, machine)| self.serves_alone(machine));
        let forks = Vec::from_iter(forks.map(|(address, _)| Some(address.clone())));
        for fork in forks.into_iter().chain(self.has_quorum().then_some(None)) {
            self.last_write += 1;
            let write = self.last_write;
            self.acknowledged.insert(write);
            match fork {
                Some(address) => self.at(&address).replica.history.append(write),
                None => self.etcd.history.append(write),
            }
        }
        self.replicate();
    }

    /// How many of the acknowledged writes in `history` no machine holds.
    pub(super) fn writes_lost_with(&self, history: &History) -> usize {
        let held = Vec::from_iter(self.machines.values().filter_map(Machine::etcd_data));
        let is_held = |write: &&u32| held.iter().any(|data| data.history.writes.contains(write));
        history.writes.intersection(&self.acknowledged).filter(|write| !is_held(write)).count()
    }
}
