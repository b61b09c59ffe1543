//! Turns what the providers list into the inventory's hosts. Only a machine with this cluster's mark becomes one.

use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::{Value, json};

use super::Project;
use crate::error::{Error, Result};
use crate::inventory::{Inventory, Machine, MachineGroup, Mark, Role, Sourced, machines};
use crate::names::{Digest, HostName};
use crate::passwords::Passwords;
use crate::provider::{self, Listed};

/// Adds a host for each machine that there should be, for the commands that ask no provider.
pub fn add_stand_ins(inventory: &Inventory, sourced: &mut Sourced) -> Result<()> {
    inventory.machines.iter().try_for_each(|(group, MachineGroup { machines, .. })| {
        let names = (1..).take(machines.count).map(|index| inventory.cluster.machine_name(group, index));
        sourced.add(&machines::key(group), names.map(|name| json!({ "name": name, "address": name })).collect())
    })
}

impl Project {
    /// This project with the machines that `list` now gives for each provider, and a prefix of their names.
    pub async fn relisted(&self, list: impl AsyncFn(&MachineGroup, &str) -> Result<Vec<Listed>>) -> Result<Self> {
        let inventory = &self.inventory;
        // Groups that ask the same provider in the same way get one answer.
        let way = |MachineGroup { machines, .. }: &MachineGroup| {
            json!([machines.provider, machines.command, machines.env]).to_string()
        };
        let ways =
            BTreeMap::from_iter(inventory.machines.iter().rev().map(|(name, group)| (way(group), (name, group))));
        let prefix = inventory.cluster.machine_prefix();
        let asked = ways.iter().map(async |(way, (name, group))| {
            let found = async { own(inventory, name, list(group, &prefix).await?) };
            Ok((way, found.await.map_err(|error| error.at(machines::key(name)))?))
        });
        let answers = BTreeMap::from_iter(Error::gather(join_all(asked).await)?);

        let mut found = BTreeMap::from_iter(answers.values().flatten().map(|(name, found)| (name, found.clone())));
        let mut sourced = self.sourced.clone();
        for (name, group) in &inventory.machines {
            // What the group's own provider says of a machine counts for more than what another group's does.
            for (host, (machine, listed)) in answers[&way(group)].iter().filter(|(_, (it, _))| it.mark.group == *name) {
                found.insert(host, (Machine { listed_by: name.clone(), ..machine.clone() }, listed.clone()));
            }
            let mut own = Vec::from_iter(found.values().filter(|(machine, _)| machine.mark.group == *name));
            own.sort_by_key(|(machine, _)| machine.mark.index);
            sourced.add(&machines::key(name), own.into_iter().map(|(_, listed)| host(listed)).collect())?;
        }
        sourced.machines = found.into_iter().map(|(name, (machine, _))| (name.clone(), machine)).collect();
        // An error about a host quotes it, and a script may have printed anything there.
        self.with_sourced(sourced).map_err(|error| {
            let hide = |error, group: &MachineGroup| without(&Passwords::among(&group.machines.env), error);
            inventory.machines.values().fold(error, hide)
        })
    }

    /// This project with the machines that its providers have.
    pub async fn with_machines(self) -> Result<Self> {
        if self.inventory.machines.is_empty() {
            return Ok(self);
        }
        self.relisted(async |group, prefix| provider::list(group, &self.folder, prefix).await).await
    }

    /// Fails if the inventory would not be valid with as many machines as it counts.
    pub fn check_counts(&self) -> Result<()> {
        let mut sourced = self.sourced.clone();
        sourced.machines.clear();
        add_stand_ins(&self.inventory, &mut sourced)?;
        self.with_sourced(sourced).map(drop)
    }

    /// Fails if there is no master, which only an inventory whose machines are yet to be made can lack.
    pub fn check_masters(&self) -> Result<()> {
        if self.inventory.hosts.iter().any(|host| host.role == Role::Master) {
            return Ok(());
        }
        let prefix = self.inventory.cluster.machine_prefix();
        Err(Error::failed(format!(
            "masters.machines: the provider has no machine named {prefix}masters-N with this cluster's mark"
        ))
        .help(
            "`kpush up` makes them, or `kpush up --only machines` for a restore; if they exist, check `name` and `id` under \
             [cluster], and the provider's variables",
        ))
    }
}

fn without(passwords: &Passwords, mut error: Error) -> Error {
    let texts = [&mut error.message].into_iter().chain(&mut error.evidence).chain(&mut error.help);
    texts.for_each(|text| *text = passwords.hide(text));
    Error { others: error.others.into_iter().map(|other| without(passwords, other)).collect(), ..error }
}

/// Those of the `listed` machines that are this cluster's.
fn own(inventory: &Inventory, listed_by: &str, listed: Vec<Listed>) -> Result<BTreeMap<HostName, (Machine, Listed)>> {
    let mut own = BTreeMap::new();
    for mut listed in listed {
        let Some(mark) = Mark::of(&inventory.cluster, &listed.name, listed.mark.as_deref().unwrap_or_default())? else {
            continue;
        };
        // A script in shell gives an empty text for what it does not know.
        for value in [&mut listed.address, &mut listed.node_ip, &mut listed.key, &mut listed.id] {
            value.take_if(|text| text.is_empty());
        }
        let name: HostName = listed.name.parse().map_err(Error::failed)?;
        let known_as = match &listed.id {
            Some(id) => format!("{name}.{}", Digest::of(id).short()),
            None => name.to_string(),
        };
        let machine = Machine {
            name: name.clone(),
            mark,
            listed_by: listed_by.to_owned(),
            known_as,
            has_address: listed.address.is_some(),
            host_keys: listed.host_keys.clone().unwrap_or_default(),
        };
        if own.insert(name.clone(), (machine, listed)).is_some() {
            return Err(Error::failed(format!("two machines have the name and the mark of {name}"))
                .help("rename the one that is a copy"));
        }
    }
    Ok(own)
}

/// A machine as an entry of `hosts`. One with no address is never dialled, and its name only keeps it apart from others.
fn host(listed: &Listed) -> Value {
    let Listed { name, address, node_ip, key, .. } = listed;
    json!({ "name": name, "address": address.as_ref().unwrap_or(name), "node_ip": node_ip, "ssh": { "key": key } })
}
