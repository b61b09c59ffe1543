//! What must hold whenever a machine is made or deleted, and at the end. All of it is judged from the simulated world.

use std::collections::{BTreeMap, BTreeSet};

use super::script::Act;
use crate::commands::tests::machines::{PREFIX, full};
use crate::commands::tests::model::promises::Kept;
use crate::commands::tests::model::runs::Flags;
use crate::host::simulated::{Done, World};
use crate::inventory::{Inventory, MASTERS};
use crate::plan::Flag;
use crate::probe::RECORD_PATH;
use crate::state::record::Record;

pub const GROUPS: [&str; 2] = [MASTERS, "web"];

/// Somebody else's machines, whose names are like the cluster's.
pub const STRANGERS: [&str; 2] = ["web-98", "web-99"];

/// What the promises need to remember of the past.
#[derive(Default)]
pub struct Ledger {
    /// Every name that a Node has had.
    nodes: BTreeSet<String>,
    /// The most machines that the running commands may give each group.
    ceilings: BTreeMap<&'static str, usize>,
    /// The volumes that a command has been allowed to give up.
    given_up: BTreeSet<String>,
    /// Whether kpush may have been unable to read the API since the running commands began.
    pub is_blind: bool,
    /// How many workers the running command must keep in service, if it is a replacement that nothing disturbs.
    pub floor: Option<usize>,
}

/// The newest record that a master has.
pub fn record(world: &World) -> Option<Record> {
    let records = world.machines.values().filter_map(|machine| machine.files.get(RECORD_PATH));
    records.map(|file| serde_json::from_str::<Record>(&file.text).unwrap()).max_by_key(|record| record.revision)
}

/// The cluster's machines in a group.
pub fn machines<'a>(world: &'a World, group: &str) -> impl Iterator<Item = &'a String> + use<'a> {
    let prefix = format!("{PREFIX}{group}-");
    world.cloud.keys().filter(move |name| name.starts_with(&prefix) && !STRANGERS.map(full).contains(name))
}

/// The hosts whose removal has begun.
fn going(world: &World) -> BTreeSet<String> {
    record(world).iter().flat_map(|record| record.leaving.union(&record.removed)).map(ToString::to_string).collect()
}

/// The names that the group's machines were made to replace.
fn replaced(world: &World, group: &str) -> BTreeSet<String> {
    let index = |name: &String| world.cloud[name].mark.rsplit('/').nth(1).unwrap().to_owned();
    let going = going(world);
    machines(world, group)
        .filter(|name| !going.contains(*name))
        .map(|name| full(&format!("{group}-{}", index(name))))
        .collect()
}

/// The group's machines and recorded hosts, apart from those that are going or have a successor.
fn places(world: &World, group: &str) -> BTreeSet<String> {
    let recorded = record(world).into_iter().flat_map(|record| record.hosts.into_keys()).map(|name| name.to_string());
    let names = recorded.filter(|name| name.contains(group)).chain(machines(world, group).cloned());
    &(&names.collect() - &replaced(world, group)) - &going(world)
}

/// How many workers take pods, apart from the `spare` ones.
fn serving(world: &World, spare: &BTreeSet<String>) -> usize {
    let workers = world.api.nodes.iter().filter(|(name, _)| name.contains("web") && !spare.contains(*name));
    workers.filter(|(_, node)| !node.is_out() && !node.is_joining()).count()
}

/// How many workers are in service, with a machine and its successor counted once.
pub fn capacity(world: &World) -> usize {
    serving(world, &(&replaced(world, "web") | &going(world)))
}

impl Ledger {
    /// Takes note of the world before a step's commands, which ask for these counts.
    pub fn open(&mut self, world: &World, asked: impl Fn(&str) -> usize) {
        self.nodes.extend(world.api.nodes.keys().cloned());
        self.ceilings = GROUPS.map(|group| (group, asked(group).max(places(world, group).len()))).into();
        let mut masters = world.machines.values().filter(|machine| world.is_in_quorum(machine));
        self.is_blind = !masters.any(|it| !it.sshd_down && world.answers(it, "kube-apiserver.service"));
    }

    /// Checks an action of the command `act`.
    pub fn check(&mut self, world: &World, done: &Done, (act, flags): (&Act, &Flags)) -> Kept {
        self.nodes.extend(world.api.nodes.keys().cloned());
        let agreed = flags.losses.iter().filter(|(flag, _)| *flag == Flag::DeleteData);
        let agreed = BTreeSet::from_iter(agreed.filter_map(|(_, name)| Some(name.split_once('/')?.1.to_owned())));
        self.given_up.extend(agreed.iter().cloned());
        let (name, line) = (&done.hostname, &done.line);
        if line.starts_with("cloud: create") {
            return self.check_creation(world, name);
        }
        if line.starts_with("api: drain") && self.floor.is_some_and(|floor| serving(world, &BTreeSet::new()) < floor) {
            return Err(format!("an early drain: `{line}` came before a successor was in service"));
        }
        if !line.starts_with("cloud: delete") {
            return Ok(());
        }
        // With no API, `destroy` says that it cannot tell, and a removal that has ended was agreed to when it began.
        let is_excused = self.is_blind && (*act == Act::Destroy || self.given_up.contains(name));
        let has_volume = world.workloads.volumes.iter().any(|volume| volume.name == *name);
        let why = match act {
            _ if STRANGERS.map(full).contains(name) => "it lacks the mark",
            _ if has_volume && !agreed.contains(name) && !is_excused => "it has a bound volume",
            Act::Destroy => return Ok(()),
            Act::Up | Act::Watch | Act::StartMaintenance(_) | Act::EndMaintenance(_) => "this command deletes none",
            _ if world.etcd.members.contains(name) => "it is a voter of etcd",
            _ if world.api.nodes.contains_key(name) => "it is a Node",
            _ => return Ok(()),
        };
        Err(format!("a wrong deletion: {why}, and `{line}`"))
    }

    fn check_creation(&self, world: &World, name: &str) -> Kept {
        if self.nodes.contains(name) {
            return Err(format!("a name twice: {name} has been a Node, and was made again"));
        }
        for (group, ceiling) in self.ceilings.iter().filter(|(group, _)| name.contains(*group)) {
            let staying = places(world, group);
            if staying.len() > *ceiling {
                return Err(format!(
                    "a machine too many: {name} makes {}, and {ceiling} were asked for",
                    staying.len()
                ));
            }
        }
        Ok(())
    }
}

/// The cluster has just the machines that the inventory asks for, each a node in service, and all that clients wrote.
pub fn is_as_asked(world: &World, inventory: &Inventory) -> Kept {
    for (group, settings) in &inventory.machines {
        let (has, count) = (machines(world, group).count(), settings.machines.count);
        if has != count {
            return Err(format!("a wrong count: {group} has {has} machines, and {count} were asked for"));
        }
    }
    let serving = world.api.nodes.iter().filter(|(_, node)| !node.is_out() && !node.is_joining());
    let all = || GROUPS.into_iter().flat_map(|group| machines(world, group));
    if !serving.map(|(name, _)| name).eq(all()) || !world.api.nodes.keys().eq(all()) {
        return Err("a wrong end: the Nodes in service are not the machines".to_owned());
    }
    if !world.etcd.members.iter().eq(machines(world, MASTERS)) || !world.etcd.learners.is_empty() {
        return Err("a wrong end: etcd's members are not the masters".to_owned());
    }
    let is_whole = world.acknowledged.is_subset(&world.etcd.history.writes);
    if is_whole { Ok(()) } else { Err("lost data: etcd lacks an acknowledged write".to_owned()) }
}
