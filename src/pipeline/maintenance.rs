//! Hosts in maintenance. Somebody is working on such a host, so a run treats it as one that did not answer, whether it
//! did or not. That leaves it alone, and counts it against its pool's budget and the quorum.

use super::{Operation, Options, ProbeResults};
use crate::error::{Error, Result};
use crate::family::respelled;
use crate::inventory::{HostId, Inventory, Role};
use crate::names::HostName;
use crate::plan::{Intent, Scope, WithoutFlag};
use crate::state::members::remembered;
use crate::state::{history, identify_each};

impl Options {
    /// The options of `maintenance start`, for a host's name or address.
    pub fn starting_maintenance(host: &str) -> Self {
        Self { operation: Operation::Maintenance(host.trim().to_lowercase()), ..Self::default() }
    }

    /// The options of `maintenance end`, which is `up` for that one host.
    pub fn ending_maintenance(host: &str) -> Self {
        let scope = Scope { limit: [host.trim().to_lowercase()].into(), ..Scope::default() };
        Self { scope, intent: Intent::EndMaintenance, without_flag: WithoutFlag::LeftOut, ..Self::default() }
    }
}

impl ProbeResults {
    /// Leaves out each host that is in maintenance, except those that the run is about.
    pub fn spare_maintenance(&mut self, inventory: &Inventory, is_meant: impl Fn(&HostName) -> bool) {
        let Some(record) = self.stored.record.as_ref().filter(|it| !it.maintenance.is_empty()).cloned() else { return };
        // A master that holds another history must be seen, and be within reach of `--discard`.
        let masters_agree = history::rivals(&self.sides).is_empty();
        for host in inventory.hosts.iter().filter(|host| masters_agree || host.role == Role::Worker) {
            let name = remembered(host, Some(&record)).map(|(name, _)| name);
            let Some(name) = name.filter(|name| record.maintenance.contains(*name) && !is_meant(name)) else {
                continue;
            };
            let why = format!("{name} is in maintenance, and is left as it is until `kpush maintenance end {name}`");
            self.leave_in_maintenance(host.id(), Error::unreachable(why));
        }
        self.sides = history::sides(inventory, &self.states);
    }

    /// The hosts that did not answer or are left out, although they are not in maintenance.
    pub fn missed(&self) -> impl Iterator<Item = &(HostId, Error)> {
        self.silent.iter().filter(|(id, _)| !self.in_maintenance.contains_key(id))
    }

    /// A note for each host that is left in maintenance.
    pub fn maintenance_notes(&self) -> impl Iterator<Item = String> {
        self.silent.iter().filter(|(id, _)| self.in_maintenance.contains_key(id)).map(|(_, why)| why.message.clone())
    }

    /// The host that the operator means by a name or an address.
    pub fn host_named(&self, inventory: &Inventory, word: &str) -> Result<(HostId, HostName)> {
        let (members, _) = identify_each(inventory, &self.states, Some(self.existing()?.1));
        let by_address = Vec::from_iter(members.iter().filter(|member| member.host.address == respelled(word)));
        let by_name = members.iter().find(|member| member.name.as_str() == word);
        match (by_name, &by_address[..]) {
            (Some(member), _) | (None, &[member]) => Ok((member.id, member.name.clone())),
            (None, []) if self.existing()?.1.hosts.keys().any(|name| name.as_str() == word) => {
                Err(Error::failed(format!("{word} is in the cluster and not in the inventory"))
                    .help("list it again, or see `kpush remove-node`"))
            }
            (None, []) => Err(Error::unknown("host", word, members.iter().map(|member| member.name.as_str()))),
            (None, _) => Err(Error::input(format!("several hosts have the address {word}")).help("give its name")),
        }
    }

    /// The name of the host whose maintenance is to end. It must be in maintenance, and must have answered.
    pub fn returning(&self, inventory: &Inventory, word: &str) -> Result<HostName> {
        let ((id, name), (_, record)) = (self.host_named(inventory, word)?, self.existing()?);
        if !record.maintenance.contains(&name) {
            let error = Error::failed(format!("{name} is not in maintenance"));
            return Err(match Vec::from_iter(record.maintenance.iter().map(HostName::as_str)).join(", ").as_str() {
                "" => error.help("no host is; `kpush up` uncordons a node that a stopped run has left cordoned"),
                others => error.help(format!("these are: {others}")),
            });
        }
        match self.silent.iter().find(|(silent, _)| *silent == id) {
            Some((_, why)) => {
                let help =
                    format!("run this again once it is up; if it is gone, run `kpush remove-node --dead {name}`");
                Err(Error { help: why.help.clone().or(Some(help)), ..why.clone() }.evidence("it stays in maintenance"))
            }
            None => Ok(name),
        }
    }
}
