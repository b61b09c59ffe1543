//! Counts a group's machines from their marks and the cluster's record, and chooses which to make and which to give up.

use std::collections::{BTreeMap, BTreeSet};

use crate::inventory::{Inventory, Machine, Mark, machines};
use crate::names::HostName;
use crate::probe::cluster::Api;
use crate::state::record::Record;

/// The machines that there are, and what the cluster knows of them.
#[derive(Clone, Copy)]
pub struct Census<'a> {
    pub inventory: &'a Inventory,
    /// None before there is a cluster.
    pub record: Option<&'a Record>,
}

/// A machine of a group, or a node that has such a machine's name.
#[derive(Clone, Copy)]
pub struct Seat<'a> {
    pub name: &'a HostName,
    pub group: &'a str,
    pub index: u32,
    /// None if the provider does not list it. It still counts, since a provider that has lost sight of its machines must
    /// not have them all made again.
    pub machine: Option<&'a Machine>,
    /// Whether the cluster has, or has had, a host of this name.
    pub has_joined: bool,
    /// Whether its removal has begun.
    pub is_going: bool,
    /// The machine that was made to replace it, unless that one is going itself.
    pub successor: Option<&'a Machine>,
}

impl<'a> Census<'a> {
    /// The group's seats, by index.
    pub fn seats(self, group: &'a str) -> Vec<Seat<'a>> {
        let Self { inventory, record } = self;
        let own = || inventory.made.values().filter(|machine| machine.mark.group == group);
        let others = inventory.hosts.iter().filter(|host| host.machine.is_none());
        let others = BTreeSet::from_iter(others.filter_map(|host| host.name.as_ref()));
        let recorded = record.into_iter().flat_map(|record| record.hosts.keys()).filter(|name| !others.contains(name));
        let recorded = recorded.filter_map(|name| Some((inventory.cluster.machine_index(group, name.as_str())?, name)));
        let names = BTreeMap::from_iter(recorded.chain(own().map(|machine| (machine.mark.index, &machine.name))));
        let is_going =
            |name: &HostName| record.is_some_and(|it| it.leaving.contains(name) || it.removed.contains(name));
        let staying = own().filter(|machine| !is_going(&machine.name));
        let successors = BTreeMap::from_iter(staying.map(|machine| (machine.mark.replaces, machine)));
        let seat = |(index, name): (u32, &'a HostName)| Seat {
            name,
            group,
            index,
            machine: inventory.made.get(name),
            has_joined: record.is_some_and(|it| it.hosts.contains_key(name) || it.removed.contains(name)),
            is_going: is_going(name),
            successor: successors.get(&index).copied(),
        };
        names.into_iter().map(seat).collect()
    }

    /// The seats of every group that has `machines`.
    pub fn all_seats(self) -> Vec<Seat<'a>> {
        self.inventory.machines.keys().flat_map(|group| self.seats(group)).collect()
    }

    /// How many of the group's machines there will be once every removal and replacement has finished.
    fn staying(self, group: &str) -> usize {
        self.seats(group).iter().filter(|seat| !seat.is_going && seat.successor.is_none()).count()
    }

    /// How many more machines will stay than the group's count asks for.
    pub fn excess(self, group: &str) -> usize {
        self.staying(group).saturating_sub(self.inventory.machines[group].machines.count)
    }

    /// The group's count, lowered by its machines that are `leaving`. Lowering it again for them changes nothing.
    pub fn count_without(self, group: &str, leaving: &BTreeSet<HostName>) -> usize {
        let gone = leaving.iter().filter_map(|name| self.inventory.cluster.machine_index(group, name.as_str())).count();
        let stays = |seat: &&Seat<'_>| {
            !seat.is_going && !leaving.contains(seat.name) && seat.successor.is_none_or(|it| leaving.contains(&it.name))
        };
        let count = self.inventory.machines[group].machines.count;
        count.saturating_sub(gone).max(count.min(self.seats(group).iter().filter(stays).count()))
    }

    /// The highest generation among the group's machines.
    pub fn generation(self, group: &str) -> u32 {
        self.seats(group).iter().filter_map(|seat| Some(seat.machine?.mark.generation)).max().unwrap_or(1)
    }

    /// The marks for the group's next machines. Each takes the lowest index that is free, so two runs choose the same
    /// names, as does a run that cannot yet see what a killed one has ordered.
    pub fn next_marks(self, group: &'a str, generation: u32) -> impl Iterator<Item = Mark> {
        let (cluster, seats) = (&self.inventory.cluster, self.seats(group));
        let removed = self.record.into_iter().flat_map(|record| &record.removed);
        let listed = self.inventory.hosts.iter().filter_map(|host| host.name.as_ref());
        let named = removed.chain(listed).filter_map(|name| cluster.machine_index(group, name.as_str()));
        let replaced = seats.iter().filter_map(|seat| Some(seat.machine?.mark.replaces));
        let taken = BTreeSet::from_iter(seats.iter().map(|seat| seat.index).chain(replaced).chain(named));
        let first = Mark {
            cluster: cluster.name.clone(),
            id: cluster.id.clone().unwrap_or_default(),
            group: group.to_owned(),
            generation,
            shape: self.inventory.machines[group].machines.shape(),
            ..Mark::default()
        };
        (1..).filter(move |index| !taken.contains(index)).map(move |index| Mark { index, ..first.clone() })
    }

    /// The marks of the machines that the group lacks.
    pub fn missing(self, group: &'a str) -> Vec<Mark> {
        let shortage = self.inventory.machines[group].machines.count.saturating_sub(self.staying(group));
        self.next_marks(group, self.generation(group)).take(shortage).collect()
    }

    /// Whether the host is in maintenance.
    pub fn is_resting(self, name: &HostName) -> bool {
        self.record.is_some_and(|record| record.maintenance.contains(name))
    }

    fn is_outdated(self, seat: &Seat<'_>) -> bool {
        seat.machine.is_some_and(|it| it.mark.shape != self.inventory.machines[seat.group].machines.shape())
    }

    /// The seats to give up so that the group has no more than its count: first those that do least for the cluster, and
    /// then the newest. Those whose removal has begun are always among them.
    pub fn surplus(self, group: &'a str, api: Option<&Api>) -> Vec<Seat<'a>> {
        let (mut going, mut others): (Vec<Seat<'_>>, Vec<_>) =
            self.seats(group).into_iter().partition(|it| it.is_going);
        others.sort_by_key(|seat| {
            let is_ready = api.and_then(|api| api.nodes.get(seat.name.as_str())).is_some_and(|node| node.ready);
            let is_current = seat.successor.is_none() && !self.is_outdated(seat);
            (seat.has_joined, self.is_resting(seat.name), is_ready, is_current, std::cmp::Reverse(seat.index))
        });
        others.truncate(others.len().saturating_sub(self.inventory.machines[group].machines.count));
        going.extend(others);
        going
    }

    /// The seats that a replacement of the whole group has still to replace, and the generation of their successors.
    pub fn to_replace(self, group: &'a str) -> (Vec<Seat<'a>>, u32) {
        let (mut seats, newest) = (self.seats(group), self.generation(group));
        seats.retain(|seat| !self.is_resting(seat.name));
        let is_behind = |seat: &Seat<'_>| seat.machine.is_some_and(|machine| machine.mark.generation < newest);
        if !seats.iter().any(is_behind) {
            return (seats, newest + 1);
        }
        seats.retain(|seat| is_behind(seat) || seat.is_going || seat.machine.is_none() || self.is_outdated(seat));
        (seats, newest)
    }

    /// Notes on what only `scale`, `replace` or `remove-node` would change.
    pub fn notes(self) -> Vec<String> {
        let mut notes = Vec::new();
        for (group, settings) in &self.inventory.machines {
            let (key, count, staying) = (machines::key(group), settings.machines.count, self.staying(group));
            if staying > count {
                notes.push(format!(
                    "{key} has a count of {count}, and there are {staying}; none is deleted: update a stale checkout, or \
                     run `kpush scale {group} {count}`"
                ));
            }
            let seats = self.seats(group);
            let outdated = seats.iter().filter(|seat| seat.successor.is_none() && self.is_outdated(seat)).count();
            if outdated > 0 {
                notes.push(format!(
                    "{key} has changed since {outdated} of its machines were made; `kpush replace {group}` makes them anew"
                ));
            }
            for Seat { name, machine, successor, .. } in seats.into_iter().filter(|seat| !seat.is_going) {
                notes.extend(match (machine, successor) {
                    (_, Some(new)) => {
                        Some(format!("{} was made to replace {name}; `kpush replace {name}` finishes that", new.name))
                    }
                    (None, _) => Some(format!(
                        "{key} no longer lists {name}; if it is gone for good, run `kpush replace {name}`"
                    )),
                    _ => None,
                });
            }
        }
        let orphans = self.inventory.made.values().filter(|it| !self.inventory.machines.contains_key(&it.mark.group));
        notes.extend(orphans.map(|Machine { name, mark, .. }| {
            format!(
                "{name} was made for {}, which has no `machines` now; `kpush remove-node {name}` deletes it",
                mark.group
            )
        }));
        notes
    }
}
