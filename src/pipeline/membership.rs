//! Growing and shrinking are ordinary runs, from an inventory whose list of hosts has been edited.

use std::collections::BTreeSet;

use super::{Commands, Options, ProbeResults};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::inventory::{Group, Host, Inventory, Newcomers, Role};
use crate::names::HostName;
use crate::plan::{Removal, Scope, TargetHost};
use crate::playbook::{Library, Origin, Playbook};
use crate::project::Project;
use crate::state::record::{Record, RecordedHost};
use crate::state::stored::membership_of;
use crate::state::{Member, identify};

/// What the operator says of hosts that are to be removed and do not answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Silence {
    Refuse,
    Dead,
}

/// The names behind what was typed, and the project that no longer lists them once it is saved.
/// Until then it also has those that only the record lists, which must pass `check_guests`.
pub async fn leaving(
    project: &Project,
    fleet: &impl HostReader,
    typed: &[String],
    silence: Silence,
    events: &Events,
) -> Result<(Project, BTreeSet<HostName>)> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (_, record) = probed.existing()?;
    let members = identify(&project.inventory, &probed.states, Some(record))?;
    let (mut names, mut ids, mut errors) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    let mut guests = Vec::new();
    for word in typed.iter().map(|word| word.trim().to_lowercase()) {
        let by_name = members.iter().find(|member| member.name.as_str() == word).map(|member| member.id);
        let is_meant =
            |host: &&Host| host.address == word || host.name.as_ref().is_some_and(|name| name.as_str() == word);
        let listed = Vec::from_iter(project.inventory.hosts.iter().filter(is_meant).map(Host::id));
        if by_name.is_none() && listed.len() > 1 {
            errors.push(
                Error::input(format!("several hosts have the address {word}"))
                    .help("give the one to remove by its name"),
            );
            continue;
        }
        let id = by_name.or(listed.first().copied());
        let member = members.iter().find(|member| Some(member.id) == id);
        let known = || record.hosts.keys().chain(&record.removed);
        let at_address = || record.hosts.iter().find(|(_, host)| host.address == word && id.is_none());
        let name = (member.map(|member| &member.name))
            .or_else(|| known().find(|name| name.as_str() == word))
            .or_else(|| at_address().map(|(name, _)| name));
        let recorded = name.and_then(|name| record.hosts.get_key_value(name)).filter(|_| silence == Silence::Refuse);
        if id.is_none() && name.is_none() {
            errors.push(Error::unknown(
                "host",
                &word,
                known().chain(members.iter().map(|member| &member.name)).map(HostName::as_str),
            ));
        } else if let (Some((name, host)), None) = (recorded, id) {
            guests.push(guest(name, host));
        } else if recorded.is_some() && member.is_none_or(|member| member.state.is_none()) {
            errors.push(probed.with_causes(undrainable(&word, "does not answer", "bring it back")));
        }
        names.extend(name.cloned());
        ids.extend(id);
    }
    Error::all(errors)?;
    let help = "list it in the inventory again or, if it is gone for good, pass --dead";
    Ok((project.without_hosts(&ids)?.with_guests(&guests).map_err(|error| error.help(help))?, names))
}

fn undrainable(host: &str, why: &str, remedy: &str) -> Error {
    Error::failed(format!("{host} {why}, so it cannot be drained or wiped"))
        .help(format!("{remedy} or, if it is gone for good, pass --dead"))
}

/// An entry for a host that has been deleted from the inventory. It gets its group's SSH settings.
fn guest(name: &HostName, host: &RecordedHost) -> Newcomers {
    Newcomers {
        group: host.pool.clone().filter(|_| host.role == Role::Worker).map_or(Group::Masters, Group::NewPool),
        hosts: vec![format!("{name}={}", host.address)],
        node_ip: Some(host.node_ip),
        labels: Vec::new(),
        taints: Vec::new(),
    }
}

/// The operator has not listed these addresses, so a machine there is wiped only if it says that it is that host.
pub async fn check_guests(
    listed: &Inventory,
    shrunk: &Project,
    fleet: &impl HostReader,
    events: &Events,
) -> Result<()> {
    let is_guest = |host: &Host| listed.hosts.iter().all(|own| own.name != host.name || own.name.is_none());
    let hosts = shrunk.inventory.hosts.iter().filter(|host| is_guest(host));
    let guests = Vec::from_iter(hosts.filter_map(|host| Some((host.id(), host.name.as_ref()?))));
    if guests.is_empty() {
        return Ok(());
    }
    let probed = ProbeResults::take(shrunk, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (_, record) = probed.existing()?;
    Error::all(guests.into_iter().filter_map(|(id, name)| {
        let says = probed.states[id].as_ref().and_then(|state| membership_of(state).ok()?);
        let why = "is not in the inventory, and was not found at the address that it had";
        let error = undrainable(name.as_str(), why, "list it again, with its SSH settings,");
        says.is_none_or(|says| says.id != record.id || says.host != *name).then(|| probed.with_causes(error))
    }))
}

/// `members` are those of the leaving hosts that the inventory still lists.
pub fn removals<'a>(
    library: &Library,
    options: &'a Options,
    members: &'a [Member<'a>],
    record: Option<&'a Record>,
) -> Vec<Removal<'a>> {
    let removal = |name: &'a HostName| Removal {
        name,
        recorded: record.and_then(|record| record.hosts.get(name)),
        begun: record.is_some_and(|record| record.leaving.contains(name)),
        target: members.iter().find(|member| member.name == *name).and_then(|member| to_wipe(library, member)),
    };
    options.overrides.leaving.iter().map(removal).collect()
}

/// A host that is to have no playbook, not even one that the folder has lost. None if it did not answer.
pub fn to_wipe<'a>(library: &Library, member: &'a Member<'a>) -> Option<TargetHost<'a>> {
    let state = member.state?;
    let strangers = state.stamps.keys().filter(|name| library.get(name).is_none());
    let strangers = strangers.map(|name| Playbook { name: name.clone(), origin: Origin::User, ..Playbook::default() });
    let retiring = library.playbooks.iter().cloned().chain(strangers).collect();
    Some(TargetHost { member, state, playbooks: &[], desired: &[], retiring })
}

/// A host that is being added must answer, and must have a cluster to be added to.
pub fn check_newcomers(inventory: &Inventory, options: &Options, probed: &ProbeResults) -> Result<()> {
    // All that kpush would know of the cluster is what a newcomer says, and that may be from a rehearsal.
    let hosts = probed.states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value)));
    let masters = hosts.filter(|(id, (host, _))| host.role == Role::Master && !options.newcomers.contains(id));
    let answers = Vec::from_iter(masters.map(|(_, (_, state))| state.is_some()));
    if !answers.is_empty() && !answers.contains(&true) {
        let error = Error::failed("none of the cluster's masters answered, so no host can be added");
        return Err(probed.with_causes(error.help("bring one back; if they are lost, `kpush restore` rebuilds them")));
    }
    if !probed.existing()?.1.founded {
        return Err(
            Error::failed("the cluster's first `kpush up` has not finished").help("run it again, then add hosts")
        );
    }
    Error::all(probed.silent.iter().filter(|(id, _)| options.newcomers.contains(id)).map(|(_, error)| error.clone()))
}

/// A removed node is kept out by one of the cluster's objects, which the run that readmits it must be able to change.
pub fn check_readmission(library: &Library, options: &Options, probed: &ProbeResults) -> Result<()> {
    let mut removed = probed.stored.record.iter().flat_map(|record| &record.removed);
    let reaches = library.get("access").is_none_or(|access| options.scope.has_cluster_playbook(access));
    match removed.find(|name| options.overrides.readmitted.contains(*name)).filter(|_| !reaches) {
        Some(name) => Err(Error::input(format!("the API refuses {name} until the playbook access has run"))
            .help("add `masters` to --limit, and `access` to any --only")),
        None => Ok(()),
    }
}
