//! Leaves out the machines that cannot be in the cluster as they are. Nobody can take a machine out of the inventory, so
//! refusing the run would also refuse the commands that put things right.

use crate::decide::Overrides;
use crate::error::Error;
use crate::inventory::{Host, Inventory};
use crate::names::HostName;
use crate::pipeline::ProbeResults;
use crate::state::history;

impl ProbeResults {
    /// Leaves out each machine that has been removed and not deleted, or that is new and has the address of a host that
    /// the cluster still counts on. One that the run removes or readmits stays.
    pub fn spare_strays(&mut self, inventory: &Inventory, overrides: &Overrides) {
        let is_meant = |name: &HostName| overrides.leaving.contains(name) || overrides.readmitted.contains(name);
        let strays = Vec::from_iter(inventory.hosts.iter().filter_map(|host| {
            let name = &host.machine.as_ref().filter(|machine| !is_meant(&machine.name))?.name;
            Some((host.id(), self.why_stray(inventory, host, name)?.at(name)))
        }));
        for (id, why) in strays {
            self.silent.retain(|(other, _)| *other != id);
            self.leave_out(id, why);
            self.sides = history::sides(inventory, &self.states);
        }
    }

    fn why_stray(&self, inventory: &Inventory, host: &Host, name: &HostName) -> Option<Error> {
        let record = self.stored.record.as_ref().filter(|record| !record.hosts.contains_key(name))?;
        if record.removed.contains(name) {
            let error = Error::failed("it has left the cluster, and its machine has not been deleted");
            return Some(
                error.help(format!("`kpush replace {name}` deletes it, and makes another if the count asks for one")),
            );
        }
        let addresses = &self.states[host.id()].as_ref()?.facts.addresses;
        // A host that answers has a new address, and this run records that.
        let answers = |old: &HostName| {
            inventory.hosts.iter().any(|it| record.name_of(it) == Some(old) && self.states[it.id()].is_some())
        };
        let (old, recorded) =
            record.hosts.iter().find(|(old, it)| addresses.contains(&it.node_ip()) && !answers(old))?;
        let is_machine = old.as_str().starts_with(&inventory.cluster.machine_prefix());
        let help = match is_machine {
            true => format!("if {old} is gone for good, run `kpush replace {old}`"),
            false => format!("if {old} is gone for good, run `kpush remove-node --dead {old}`"),
        };
        Some(
            Error::failed(format!(
                "it cannot join while the cluster knows {old} by its address, {}",
                recorded.node_ip()
            ))
            .help(help),
        )
    }
}
