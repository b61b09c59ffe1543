//! What must hold after every command, whatever went wrong during it. Each check returns the promise that was broken.

use std::collections::BTreeSet;

use super::runs::Report;
use super::script::Act;
use crate::commands::tests::authorities::distrusted;
use crate::host::simulated::{Breach, Machine, World};
use crate::inventory::{Inventory, Role};
use crate::plan::Flag;
use crate::probe::cluster::Cordon;
use crate::probe::stamp::Stamp;
use crate::probe::{KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, STAMPS_FOLDER};
use crate::state::record::Record;

pub type Kept = Result<(), String>;

impl Report {
    /// A restore and `--discard` give up a history, and the cluster may be down meanwhile.
    pub fn gives_up_history(&self) -> bool {
        self.act == Act::Restore || self.flags.has(Flag::Discard)
    }

    pub fn error(&self) -> Option<String> {
        self.outcome.as_ref()?.as_ref().err().map(ToString::to_string)
    }
}

/// No acknowledged write is lost without consent, and the quorum and the budgets hold.
pub fn margins_held(report: &Report, departing: &BTreeSet<String>, is_restoring: bool) -> Kept {
    for ((at, done), last_fault) in report.actions.iter().zip(&report.faults) {
        // A fault that comes between a guard and the action that it guards cannot be foreseen.
        let guarded = report.guards.iter().rfind(|(passed, host)| passed <= at && done.line.contains(host.as_str()));
        let was_overtaken = guarded.is_some_and(|(passed, _)| last_fault.is_some_and(|fault| fault >= *passed));
        for breach in done.breaches.iter().filter(|_| !report.gives_up_history()) {
            match breach {
                Breach::Outage(_) | Breach::MastersOut if is_restoring => {}
                Breach::Outage(what) if !was_overtaken => {
                    return Err(format!("an outage: after `{}`, {what}", done.line));
                }
                Breach::MastersOut if last_fault.is_none() && report.found_all_well => {
                    return Err(format!("an outage: `{}` took out a second master", done.line));
                }
                Breach::Loss(count) if !departing.contains(&done.hostname) => {
                    return Err(format!("lost data: `{}` lost {count} acknowledged writes", done.line));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// The members of etcd that are not in its quorum.
pub fn masters_down(world: &World) -> impl Iterator<Item = String> {
    let down = world.machines.values().filter(|machine| world.is_member(machine) && !world.is_in_quorum(machine));
    down.map(|machine| machine.facts.hostname.clone())
}

/// Whether the cluster is unknown to every host that the inventory lists and that `counts`. To kpush these are bare hosts,
/// and it is right to found a new cluster on them. The simulator has room for only one, so the script cannot go on.
pub fn is_forgotten(world: &World, inventory: &Inventory, counts: impl Fn(&Machine, Role) -> bool) -> bool {
    let remembers = |machine: &Machine| [KEYS_PATH, MEMBERSHIP_PATH].iter().any(|it| machine.files.contains_key(*it));
    let mut listed = inventory.hosts.iter().map(|host| (&world.machines[&host.address], host.role));
    !world.etcd.members.is_empty() && !listed.any(|(machine, role)| counts(machine, role) && remembers(machine))
}

/// Whether the listed hosts make a whole cluster on old disks, for which the simulator has no room. Either all are masters
/// from before the last restore, or each master serves a history of its own and the later one has no voter left.
pub fn is_all_in_the_past(world: &World, inventory: &Inventory) -> bool {
    let listed = || inventory.hosts.iter().map(|host| (host.role, &world.machines[&host.address]));
    let is_voter = |machine: &Machine| world.is_member(machine) && world.etcd.members.contains(&machine.facts.hostname);
    listed().all(|(_, machine)| machine.etcd_data().is_some() && !world.is_of_this_cluster(machine))
        || (listed().all(|(role, machine)| role == Role::Worker || world.is_fork(machine))
            && !world.machines.values().any(is_voter))
}

/// The add-ons that have data, which is in objects of the same name.
const WITH_DATA: [&str; 2] = ["shop", "depot"];

pub fn objects_with_data(world: &World) -> BTreeSet<String> {
    world.api.objects.keys().filter(|name| WITH_DATA.contains(&name.name.as_str())).map(ToString::to_string).collect()
}

pub fn objects_stayed(before: &BTreeSet<String>, world: &World, reports: &[Report]) -> Kept {
    let agrees = |it: &Report| it.gives_up_history() || it.flags.has(Flag::DeleteData);
    let deletes =
        |it: &Report| it.actions.iter().any(|(_, done)| WITH_DATA.iter().any(|name| done.line.contains(name)));
    match before.difference(&objects_with_data(world)).next() {
        Some(object) if reports.iter().any(|it| deletes(it) && !agrees(it)) => {
            Err(format!("lost data: {object} has gone"))
        }
        _ => Ok(()),
    }
}

/// kpush writes nothing to a host of another cluster.
pub fn stranger_was_left_alone(reports: &[Report]) -> Kept {
    let mut actions = reports.iter().flat_map(|report| &report.actions);
    actions
        .find(|(_, done)| done.hostname == "x1")
        .map_or(Ok(()), |(_, done)| Err(format!("a stranger: `{}`", done.line)))
}

/// Once a second run has written, the first may only see through what it had begun on a host that is still its own.
pub fn one_run_wrote(reports: &[Report]) -> Kept {
    let mut writers = Vec::from_iter(reports.iter().filter(|report| !report.actions.is_empty()));
    writers.sort_by_key(|report| report.actions[0].0);
    let [first, second] = writers[..] else { return Ok(()) };
    let (early, late) = first.actions.split_at(first.actions.partition_point(|(at, _)| *at <= second.actions[0].0));
    for (at, done) in late {
        let had_begun = early.iter().any(|(_, earlier)| earlier.hostname == done.hostname);
        let was_taken = second.actions.iter().any(|(since, other)| since < at && other.hostname == done.hostname);
        if was_taken || !had_begun {
            return Err(format!(
                "two writers: `{}` came after the other run's `{}`",
                done.line, second.actions[0].1.line
            ));
        }
    }
    Ok(())
}

fn pending_playbooks(machine: &Machine) -> impl Iterator<Item = &str> {
    machine.files.iter().filter_map(|(path, file)| {
        let playbook = path.strip_prefix(STAMPS_FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?;
        Stamp::read(path, file.text.as_bytes()).unwrap().pending.then_some(playbook)
    })
}

/// The hosts that some master's record has in maintenance.
pub fn in_maintenance(world: &World) -> BTreeSet<String> {
    let records = world.machines.values().filter_map(|machine| machine.files.get(RECORD_PATH));
    let records = records.filter_map(|file| serde_json::from_str::<Record>(&file.text).ok());
    records.flat_map(|record| record.maintenance).map(|name| name.to_string()).collect()
}

/// What is half done on each host: a change that has not passed its gate, or a cordon of kpush's outside maintenance.
pub fn half_done(world: &World) -> BTreeSet<(String, String)> {
    let (mut found, in_maintenance) = (BTreeSet::new(), in_maintenance(world));
    for machine in world.machines.values() {
        let name = &machine.facts.hostname;
        let is_cordoned = world.api.nodes.get(name).is_some_and(|node| node.cordon == Some(Cordon::Kpush))
            && !in_maintenance.contains(name);
        found.extend(
            pending_playbooks(machine).chain(is_cordoned.then_some("a cordon")).map(|it| (name.clone(), it.to_owned())),
        );
    }
    found
}

/// A run that ends by itself names every host that it has left half done.
pub fn changed_hosts_were_named(before: &BTreeSet<(String, String)>, world: &World, reports: &[Report]) -> Kept {
    let [report @ Report { outcome: Some(_), .. }] = reports else { return Ok(()) };
    let said = report.error().unwrap_or_default();
    let naming =
        Vec::from_iter(said.lines().filter(|line| !line.contains("were not run on") && !line.contains("is back on")));
    let is_named = |host: &str| naming.iter().any(|line| line.contains(host));
    let was_touched = |host: &str| report.actions.iter().any(|(_, done)| done.line.contains(host));
    match half_done(world).difference(before).find(|(host, _)| was_touched(host) && !is_named(host)) {
        Some((host, what)) => Err(format!("an unnamed host: {host} is left with {what} half done")),
        None => Ok(()),
    }
}

/// Once `up` has nothing left to do, every listed host that has hooks is in its pool's balancer.
pub fn no_host_was_forgotten(world: &World, inventory: &Inventory) -> Kept {
    let hooked = inventory.hosts.iter().filter(|host| !host.hooks.is_empty());
    let mut members = hooked.map(|host| format!("{}/{}", host.pool.as_deref().unwrap_or_default(), host.label()));
    let missing = members.find(|member| !world.balancers.members.contains(member));
    missing.map_or(Ok(()), |member| Err(format!("a forgotten host: {member} is not in its balancer")))
}

/// Whether two machines hold one floating address.
pub fn has_two_holders(world: &World) -> bool {
    let held = Vec::from_iter(world.machines.values().filter_map(|machine| machine.held_vip));
    BTreeSet::from_iter(&held).len() < held.len()
}

/// Once `up` has nothing left to do, one listed master holds the inventory's floating address, and none holds another.
pub fn the_address_floats(world: &World, inventory: &Inventory) -> Kept {
    let held = Vec::from_iter(inventory.hosts.iter().filter_map(|host| world.machines[&host.address].held_vip));
    if held == Vec::from_iter(inventory.cluster.api_vip) { Ok(()) } else { Err(format!("the masters hold {held:?}")) }
}

/// Why the cluster is not healthy, judged from the world itself and not from anything that kpush reads.
pub fn illness(world: &World, inventory: &Inventory) -> Option<String> {
    // A master on an old disk that is listed with no other host is a whole cluster, which the world does not model.
    let is_alone = inventory.hosts.iter().all(|host| world.is_fork(&world.machines[&host.address]));
    if is_alone || is_all_in_the_past(world, inventory) {
        return None;
    }
    let (mut masters, in_maintenance) = (BTreeSet::new(), in_maintenance(world));
    for host in &inventory.hosts {
        let (machine, name) = (&world.machines[&host.address], host.label());
        let stopped = machine
            .units
            .iter()
            .find(|(unit, state)| (state.enabled || unit.ends_with(".pod")) && !world.answers(machine, unit));
        let node = world.api.nodes.get(&name).filter(|node| node.ready && node.cordon.is_none());
        match stopped {
            _ if in_maintenance.contains(&name) => masters.extend(world.etcd.members.get(&name).cloned()),
            _ if machine.facts.hostname != name => return Some(format!("{name}'s address is another machine's")),
            Some((unit, _)) if unit != "mail.service" => return Some(format!("{unit} is down on {name}")),
            _ if node.is_none() => return Some(format!("{name} takes no pods")),
            _ if host.role == Role::Master && !world.is_in_quorum(machine) => {
                return Some(format!("{name} is not in etcd's quorum"));
            }
            _ => masters.extend((host.role == Role::Master).then_some(name)),
        }
    }
    (masters != world.etcd.members || !world.etcd.learners.is_empty()).then(|| "etcd has other members".to_owned())
}

/// However rotations were stopped, undone or restored over, the listed hosts end up accepting each other's certificates.
pub fn services_trust_each_other(world: &World, inventory: &Inventory) -> Kept {
    let mut listed = world.clone();
    listed.machines.retain(|address, _| inventory.hosts.iter().any(|host| host.address == *address));
    distrusted(&listed).map_or(Ok(()), Err)
}
