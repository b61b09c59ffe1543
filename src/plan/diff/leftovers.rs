//! Works out how a host gets back the units, files and blocks that no playbook wants any more.

use std::collections::BTreeSet;

use crate::plan::{HostAction, TargetHost, Verb};
use crate::playbook::{Playbook, pods};
use crate::probe::stamp::Contents;

/// How a unit goes back to the state that it had before kpush.
pub struct Handover {
    pub unit: String,
    /// Whether kpush wrote the unit's file. systemd can stop and disable the unit only while that file exists.
    defined: bool,
    /// How to resume a unit that ran before kpush: `Restart` if it may have read files of kpush's, and else `Start`.
    verb: Verb,
}

impl Handover {
    pub fn new(unit: &str, owns: &Contents) -> Self {
        let defined = pods::is_pod(unit) || owns.files.iter().any(|path| path.ends_with(&format!("/system/{unit}")));
        let verb = if owns.files.is_empty() && owns.blocks.is_empty() { Verb::Start } else { Verb::Restart };
        Self { unit: unit.to_owned(), defined, verb }
    }

    /// The action that stops a unit of kpush's before its files are removed. None for a unit that kpush did not define,
    /// and for sshd, since a run that ended with sshd stopped would lock kpush out.
    pub fn stop(&self) -> Option<HostAction> {
        (self.defined && !is_sshd(&self.unit)).then(|| HostAction::Unit(Verb::Stop, self.unit.clone()))
    }

    /// The action that returns the unit to its earlier state. It must come after systemd has reloaded the unit files.
    pub fn give_back(&self) -> HostAction {
        HostAction::GiveBack(self.verb, self.unit.clone())
    }
}

pub fn is_sshd(unit: &str) -> bool {
    matches!(unit.split(['.', '@']).next(), Some("ssh" | "sshd"))
}

/// What a stamp owns and no playbook wants any more.
pub struct Leftovers {
    units: Vec<Handover>,
    pub files: BTreeSet<String>,
    pub blocks: BTreeSet<String>,
}

impl Leftovers {
    pub fn of(owned: &Contents, target: &TargetHost<'_>, new: &Contents) -> Self {
        let unwanted = |thing: &&String| !target.claims(thing);
        Self {
            units: owned
                .units
                .keys()
                .chain(&owned.masked)
                .filter(unwanted)
                .map(|unit| Handover::new(unit, owned))
                .collect(),
            files: owned.files.iter().filter(unwanted).cloned().collect(),
            blocks: &owned.blocks - &new.blocks,
        }
    }

    /// The leftover units, all counted as stopped, since only the host knows which ran before kpush and will run on.
    pub fn touched(&self) -> Vec<(Verb, String)> {
        self.units.iter().map(|handover| (Verb::Stop, handover.unit.clone())).collect()
    }

    pub fn give_back(&self) -> impl Iterator<Item = (HostAction, String)> {
        let units = self.units.iter().filter(|handover| !pods::is_pod(&handover.unit));
        units.map(|handover| (handover.give_back(), "it runs on only if it ran before kpush".to_owned()))
    }

    pub fn actions(&self, playbook: &Playbook, reason: &str) -> Vec<(HostAction, String)> {
        let stops = self.units.iter().filter_map(Handover::stop);
        let blocks = self.blocks.iter().map(|path| HostAction::Block {
            path: path.clone(),
            playbook: playbook.name.clone(),
            content: None,
            diff: None,
        });
        let actions = stops.chain(self.files.iter().cloned().map(HostAction::Remove)).chain(blocks);
        actions.map(|action| (action, reason.to_owned())).collect()
    }
}
