//! The part of a run that `--limit` and `--only` select. They only narrow a run, and never pull in dependencies.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::inventory::{Host, Role};
use crate::names::HostName;
use crate::playbook::{Library, Phase, Playbook};

/// The hosts and playbooks that a run is restricted to. An empty set selects everything.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The values of `--limit`: host names or addresses, pools, and `masters`.
    pub limit: BTreeSet<String>,
    /// The values of `--only`: playbooks and phases.
    pub only: BTreeSet<String>,
}

impl Scope {
    /// Selects no playbook, for a command that needs only what the masters hold.
    pub fn none() -> Self {
        Self { limit: BTreeSet::new(), only: BTreeSet::from([String::new()]) }
    }

    /// Whether the scope selects every host and every playbook.
    pub fn is_whole(&self) -> bool {
        self.limit.is_empty() && self.only.is_empty()
    }

    pub fn check_only(&self, library: &Library) -> Result<()> {
        let known = || library.names().chain(Phase::NAMES);
        let strays = self.only.iter().filter(|word| known().all(|name| name != *word));
        let unknown = strays.map(|word| Error::unknown("playbook or phase", word, known()).at("--only"));
        Error::all(unknown.chain(self.inputs_left_out(library)))
    }

    /// An input of another playbook's unit is written with that playbook. Without it, the run would say that there is
    /// nothing to change.
    fn inputs_left_out(&self, library: &Library) -> Vec<Error> {
        let mut errors = Vec::new();
        for playbook in library.playbooks.iter().filter(|playbook| self.has_playbook(playbook)) {
            for file in &playbook.files {
                let Some(unit) = file.units.iter().flatten().next() else { continue };
                let owners = Vec::from_iter(library.playbooks.iter().filter(|owner| owner.runs(unit)));
                if let Some(owner) = owners.first().filter(|_| !owners.iter().any(|owner| self.has_playbook(owner))) {
                    let error = Error::input(format!(
                        "{} is written with the playbook {}, whose unit reads it",
                        file.path, owner.name
                    ));
                    errors.push(error.at(&playbook.name).help(format!("add {} to --only", owner.name)));
                }
            }
        }
        errors
    }

    /// Refuses a `--limit` value that selects no host. `hosts` has the inventory's hosts, with their names where known.
    pub fn check_limit(&self, hosts: &[(&Host, Option<&HostName>)]) -> Result<()> {
        let known: BTreeSet<&str> = hosts.iter().flat_map(|(host, name)| words(host, *name)).collect();
        let strays = self.limit.iter().filter(|word| !known.contains(word.as_str()));
        Error::all(strays.map(|word| Error::unknown("host or pool", word, known.iter().copied()).at("--limit")))
    }

    pub fn has_host(&self, host: &Host, name: Option<&HostName>) -> bool {
        self.limit.is_empty() || words(host, name).any(|word| self.limit.contains(word))
    }

    pub fn has_playbook(&self, playbook: &Playbook) -> bool {
        self.only.is_empty() || self.only.contains(&playbook.name) || self.only.contains(playbook.phase.name())
    }

    /// Whether the scope selects a playbook of cluster objects. Such objects belong to no host, so a `--limit` leaves
    /// them out unless it has the word `masters`.
    pub fn has_cluster_playbook(&self, playbook: &Playbook) -> bool {
        self.has_playbook(playbook) && (self.limit.is_empty() || self.limit.contains("masters"))
    }
}

/// The `--limit` values that select this host.
fn words<'a>(host: &'a Host, name: Option<&'a HostName>) -> impl Iterator<Item = &'a str> {
    let masters = (host.role == Role::Master).then_some("masters");
    [name.map(HostName::as_str), Some(&host.address), host.pool.as_deref(), masters].into_iter().flatten()
}
