//! Merges findings into one report. Each distinct finding appears once, with the hosts that have it.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::some;
use crate::error::{Error, Result};
use crate::inventory::{Concern, HostId};

/// Whether a finding stops the run or only warns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    Refusal,
    Warning,
}

impl Weight {
    pub(super) fn refusal_if(condition: bool) -> Self {
        if condition { Self::Refusal } else { Self::Warning }
    }
}

/// One problem that preflight found.
#[derive(Clone)]
pub struct Finding {
    /// The name of the host, or None if the finding is about the operator's machine.
    pub(super) place: Option<String>,
    pub(super) weight: Weight,
    /// The `preflight` key of the inventory that switches this check off, if there is one.
    pub(super) concern: Option<Concern>,
    /// The hosts that are not nodes yet, and without which this finding would not stop the run.
    pub(super) newcomers: BTreeSet<HostId>,
    pub(super) error: Error,
}

impl Finding {
    /// The error, with the key that switches its check off added to its help.
    pub(super) fn explained(&self) -> Error {
        let mut error = self.error.clone();
        if let (Some(concern), Some(help)) = (self.concern, &mut error.help) {
            *help += &format!("; or, to go without this check, set `preflight.{} = false`", concern.key());
        }
        error
    }
}

/// Fails with `errors` and every refusal, unless there are none. Each warning goes to `warn` either way.
pub fn report(errors: Vec<Error>, findings: Vec<Finding>, mut warn: impl FnMut(String)) -> Result<()> {
    let (mut groups, mut places) = (Vec::<(Finding, Vec<String>)>::new(), BTreeMap::new());
    for finding in findings {
        let place = *places.entry((finding.weight, finding.error.to_string())).or_insert(groups.len());
        if place == groups.len() {
            groups.push((finding.clone(), Vec::new()));
        }
        groups[place].1.extend(finding.place);
    }
    let mut refusals = errors;
    for (finding, hosts) in groups {
        let mut error = finding.explained();
        if !hosts.is_empty() {
            error = error.at(some(&hosts));
        }
        match finding.weight {
            Weight::Refusal => refusals.push(error),
            Weight::Warning => warn(format!("{}; {}", error.message, error.help.unwrap_or_default())),
        }
    }
    Error::all(refusals)
}
