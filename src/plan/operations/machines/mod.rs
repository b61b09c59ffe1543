//! The steps that make and delete machines. A machine is deleted only by a command that names it, its pool or its
//! cluster, and only after everything else in the plan.

pub mod census;

use std::collections::BTreeSet;
use std::time::Duration;

pub use census::{Census, Seat};

use crate::inventory::{Cluster, Inventory, Machine, Machines, Mark};
use crate::names::HostName;
use crate::plan::{Action, Flag, Loss, Part, Plan, Step, Turn};
use crate::playbook::Phase;

/// What these steps have in place of a playbook's name.
pub const LABEL: &str = "machines";

/// An action through a provider.
#[derive(Clone, Debug)]
pub enum MachineAction {
    /// Makes a machine, or finishes one that has the mark already.
    Create {
        name: HostName,
        /// If its `approval` is empty, that is filled in once the plan has its digest.
        mark: Box<Mark>,
        /// A digest of all that the machine and the cluster's plan after it are made from.
        from: String,
    },
    /// Waits until these machines answer SSH, and cloud-init has finished on them.
    Await {
        names: BTreeSet<HostName>,
        timeout: Duration,
    },
    Delete(Box<Machine>),
}

impl MachineAction {
    pub fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Create { name, .. } => ("create", format!("the machine {name}")),
            Self::Await { names, .. } => {
                ("gate", format!("the start of {}", Vec::from_iter(names.iter().map(HostName::as_str)).join(", ")))
            }
            Self::Delete(machine) => ("destroy", format!("the machine {}", machine.name)),
        }
    }

    pub fn digest_input(&self) -> String {
        match self {
            Self::Create { mark, from, .. } => {
                format!("{} {from}", Mark { approval: String::new(), ..Mark::clone(mark) })
            }
            Self::Await { .. } => String::new(),
            Self::Delete(machine) => format!("{} {}", machine.mark, machine.known_as),
        }
    }
}

pub fn step(action: impl Into<Action>, reason: impl Into<String>) -> Step {
    Step::new(LABEL, Phase::Host, action, reason)
}

impl From<MachineAction> for Action {
    fn from(action: MachineAction) -> Self {
        Self::Machine(action)
    }
}

pub fn name_of(cluster: &Cluster, mark: &Mark) -> HostName {
    cluster.machine_name(&mark.group, mark.index).parse().expect("the inventory has checked its machines' names")
}

/// A machine's size and image, in words.
fn size(Machines { cpus, memory, disk, image, .. }: &Machines) -> String {
    let memory = if memory % 1024 == 0 { format!("{} GiB", memory / 1024) } else { format!("{memory} MiB") };
    let disk = disk.map(|disk| format!(", a disk of {disk} GiB")).unwrap_or_default();
    let image = image.as_ref().map(|image| format!(", from {image}")).unwrap_or_default();
    format!("{cpus} CPU{}, {memory} of memory{disk}{image}", if *cpus == 1 { "" } else { "s" })
}

/// Adds turns that make the `new` machines side by side, after `needs`, and one that waits for them and for those that
/// are `starting`. Of these, one with no address may be half made, so its provider is asked to finish it.
pub fn add_creations(
    plan: &mut Plan,
    (inventory, from): (&Inventory, &str),
    (new, starting): (&[Mark], &[&Machine]),
    needs: &BTreeSet<usize>,
) {
    let settings = |mark: &Mark| &inventory.machines[&mark.group].machines;
    let unfinished = starting.iter().filter(|machine| !machine.has_address).map(|machine| &machine.mark);
    let mut created = needs.clone();
    for mark in new.iter().chain(unfinished) {
        let name = name_of(&inventory.cluster, mark);
        let reason = match mark.replaces {
            _ if inventory.made.contains_key(&name) => "it has no address, and may be half made".to_owned(),
            0 => size(settings(mark)),
            old => {
                format!("{}, in place of {}", size(settings(mark)), inventory.cluster.machine_name(&mark.group, old))
            }
        };
        let create = MachineAction::Create { name: name.clone(), mark: Box::new(mark.clone()), from: from.to_owned() };
        let parts = vec![Part::plain(vec![step(create, reason)])];
        created.insert(plan.push(Turn { host: Some(name), needs: needs.clone(), parts, ..Turn::default() }));
    }
    let all = || new.iter().chain(starting.iter().map(|machine| &machine.mark));
    if let Some(timeout) = all().map(|mark| settings(mark).timeout).max() {
        let wait =
            MachineAction::Await { names: all().map(|mark| name_of(&inventory.cluster, mark)).collect(), timeout };
        let parts = vec![Part::plain(vec![step(wait, "SSH must answer, and cloud-init must have finished")])];
        plan.push(Turn { needs: created, parts, ..Turn::default() });
    }
}

/// Adds turns that delete these machines side by side, once all that the plan has so far has succeeded.
pub fn add_deletions<'a>(plan: &mut Plan, machines: impl IntoIterator<Item = &'a Machine>, reason: &str) {
    let needs: BTreeSet<usize> = (0..plan.turns.len()).collect();
    for machine in machines {
        let name = &machine.name;
        let loss = Loss::new(Flag::Command, name, format!("the machine {name}, with its disk"));
        let parts =
            vec![Part::plain(vec![step(MachineAction::Delete(Box::new(machine.clone())), reason).losing([loss])])];
        plan.push(Turn { host: Some(name.clone()), needs: needs.clone(), parts, disrupts: true, ..Turn::default() });
    }
}

impl Plan {
    pub fn machine_actions(&self) -> impl Iterator<Item = &MachineAction> {
        self.steps().filter_map(|step| if let Action::Machine(action) = &step.action { Some(action) } else { None })
    }

    /// The machines that the plan waits for, which include all that it makes.
    pub fn awaited(&self) -> BTreeSet<HostName> {
        let names = self.machine_actions().filter_map(|action| match action {
            MachineAction::Await { names, .. } => Some(names),
            _ => None,
        });
        names.flatten().cloned().collect()
    }

    /// The marks of the machines that the plan makes anew.
    pub fn new_marks(&mut self) -> impl Iterator<Item = &mut Mark> {
        let steps = self.turns.iter_mut().flat_map(|turn| &mut turn.parts).flat_map(|part| &mut part.steps);
        steps.filter_map(|step| match &mut step.action {
            Action::Machine(MachineAction::Create { mark, .. }) if mark.approval.is_empty() => Some(&mut **mark),
            _ => None,
        })
    }

    /// Adds the turns of a plan that ran after this one, for a report of both.
    pub fn append(&mut self, later: Self) {
        let (offset, moved) =
            (self.turns.len(), |ids: &BTreeSet<usize>, by: usize| ids.iter().map(|id| id + by).collect());
        let turns = later.turns.into_iter();
        self.turns.extend(turns.map(|it| Turn {
            needs: moved(&it.needs, offset),
            follows: moved(&it.follows, offset),
            ..it
        }));
        self.is_first |= later.is_first;
    }
}
