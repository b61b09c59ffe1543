//! Prepares and checks the addition and removal of hosts. Both are ordinary runs, from an inventory whose list of hosts
//! has been edited in memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Commands, Options, ProbeResults};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::family::respelled;
use crate::host::HostReader;
use crate::inventory::{Group, Host, Inventory, Newcomers, Role};
use crate::names::HostName;
use crate::plan::operations::machines::Census;
use crate::plan::{Removal, Scope, TargetHost};
use crate::playbook::{Library, Origin, Playbook};
use crate::probe::{ETCD_DATA_PATH, HostState};
use crate::project::Project;
use crate::state::record::{Record, RecordedHost};
use crate::state::stored::membership_of;
use crate::state::{Member, identify};

/// How to treat a host that is to be removed and does not answer: refuse, or take it for dead as `--dead` asks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfUnreachable {
    Refuse,
    Dead,
}

/// Resolves the names or addresses given to `remove-node`. Returns a project whose `save` drops those hosts, and their
/// names. A host that only the record still has is added to that project for this run, so that it can be
/// wiped; such hosts must pass `check_unlisted`.
pub async fn leaving(
    project: &Project,
    fleet: &impl HostReader,
    typed: &[String],
    silence: IfUnreachable,
    events: &Events,
) -> Result<(Project, BTreeSet<HostName>)> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (_, record) = probed.existing()?;
    let members = identify(&project.inventory, &probed.states, Some(record))?;
    let (mut names, mut ids, mut errors) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    let mut unlisted = Vec::new();
    for word in typed.iter().map(|word| respelled(&word.trim().to_lowercase())) {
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
            .or_else(|| at_address().map(|(name, _)| name))
            .or_else(|| id.and_then(|id| Some(&project.inventory.host(id).machine.as_ref()?.name)))
            .or_else(|| project.inventory.made.keys().find(|name| name.as_str() == word));
        let recorded =
            name.and_then(|name| record.hosts.get_key_value(name)).filter(|_| silence == IfUnreachable::Refuse);
        if id.is_none() && name.is_none() {
            errors.push(Error::unknown(
                "host",
                &word,
                known().chain(members.iter().map(|member| &member.name)).map(HostName::as_str),
            ));
        } else if let (Some((name, host)), None) = (recorded, id) {
            unlisted.push(unlisted_entry(name, host));
        } else if recorded.is_some() && member.is_none_or(|member| member.state.is_none()) {
            errors.push(probed.with_causes(undrainable(&word, "does not answer", "bring it back")));
        }
        let host = id.map(|id| project.inventory.host(id)).filter(|host| host.machine.is_none());
        if let Some(key) = host.and_then(|host| host.source.as_ref()) {
            events.warn(format!(
                "{key} lists {word}; take it out there afterwards, since `kpush up` is refused until then"
            ));
        }
        names.extend(name.cloned());
        ids.extend(id);
    }
    Error::all(errors)?;
    let help = "list it in the inventory again or, if it is gone for good, pass --dead";
    let shrunk = project.without_hosts(&ids)?.with_unlisted(&unlisted).map_err(|error| error.help(help))?;
    let census = Census { inventory: &project.inventory, record: Some(record) };
    let counts = project.inventory.machines.keys().map(|group| (group.clone(), census.count_without(group, &names)));
    Ok((if project.inventory.machines.is_empty() { shrunk } else { shrunk.with_counts(&counts.collect())? }, names))
}

fn undrainable(host: &str, why: &str, remedy: &str) -> Error {
    Error::failed(format!("{host} {why}, so it cannot be drained or wiped"))
        .help(format!("{remedy} or, if it is gone for good, pass --dead"))
}

/// A temporary inventory entry for a recorded host that is no longer listed. It gets its group's SSH settings.
fn unlisted_entry(name: &HostName, host: &RecordedHost) -> Newcomers {
    Newcomers {
        group: host.pool.clone().filter(|_| host.role == Role::Worker).map_or(Group::Masters, Group::NewPool),
        hosts: vec![format!("{name}={}", host.address)],
        node_ips: Some(host.node_ips),
        labels: Vec::new(),
        taints: Vec::new(),
    }
}

/// Fails unless each host that `leaving` added from the record answers and says that it is that host. The operator has
/// not listed its address, which may now belong to a machine that must not be wiped.
pub async fn check_unlisted(
    listed: &Inventory,
    shrunk: &Project,
    fleet: &impl HostReader,
    events: &Events,
) -> Result<()> {
    let is_unlisted = |host: &Host| listed.hosts.iter().all(|own| own.name != host.name || own.name.is_none());
    let hosts = shrunk.inventory.hosts.iter().filter(|host| is_unlisted(host));
    let unlisted = Vec::from_iter(hosts.filter_map(|host| Some((host.id(), host.name.as_ref()?))));
    if unlisted.is_empty() {
        return Ok(());
    }
    let probed = ProbeResults::take(shrunk, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (_, record) = probed.existing()?;
    Error::all(unlisted.into_iter().filter_map(|(id, name)| {
        let says = probed.states[id].as_ref().and_then(|state| membership_of(state).ok()?);
        let why = "is not in the inventory, and was not found at the address that it had";
        let error = undrainable(name.as_str(), why, "list it again, with its SSH settings,");
        says.is_none_or(|says| says.id != record.id || says.host != *name).then(|| probed.with_causes(error))
    }))
}

/// A removal for each leaving host. `members` are the leaving hosts that the inventory still lists.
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
        member: members.iter().find(|member| member.name == *name),
        target: members.iter().find(|member| member.name == *name).and_then(|member| to_wipe(library, member)),
    };
    options.overrides.leaving.iter().map(removal).collect()
}

/// The member as a target host from which every playbook is removed, even those that the folder no longer has. None if
/// the host did not answer.
pub fn to_wipe<'a>(library: &Library, member: &'a Member<'a>) -> Option<TargetHost<'a>> {
    let state = member.state?;
    let strangers = state.stamps.keys().filter(|name| library.get(name).is_none());
    let strangers = strangers.map(|name| Playbook { name: name.clone(), origin: Origin::User, ..Playbook::default() });
    let retiring = library.playbooks.iter().cloned().chain(strangers).map(Arc::new).collect();
    Some(TargetHost { member, state, playbooks: &[], desired: &[], retiring })
}

/// Fails unless every host that is being added answered, and there is a founded cluster to add it to.
pub fn check_newcomers(inventory: &Inventory, options: &Options, probed: &ProbeResults) -> Result<()> {
    // With the old masters all silent or wiped, the only record would be a new host's, which may be from a restore rehearsal.
    let hosts = probed.states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value)));
    let masters = hosts.filter(|(id, (host, _))| host.role == Role::Master && !options.newcomers.contains(id));
    let has_data = |state: &HostState| state.files.contains_key(ETCD_DATA_PATH);
    let states = Vec::from_iter(masters.map(|(_, (_, state))| state.as_ref()));
    let is_founded = probed.stored.record.as_ref().is_some_and(|record| record.founded);
    if !states.is_empty() && !states.iter().flatten().any(|state| !is_founded || has_data(state)) {
        let error = Error::failed("none of the cluster's masters answered and has its data, so no host can be added");
        return Err(probed.with_causes(error.help("bring one back; if they are lost, `kpush restore` rebuilds them")));
    }
    if !probed.existing()?.1.founded {
        return Err(
            Error::failed("the cluster's first `kpush up` has not finished").help("run it again, then add hosts")
        );
    }
    Error::all(probed.silent.iter().filter(|(id, _)| options.newcomers.contains(id)).map(|(_, error)| error.clone()))
}

/// Fails if the run readmits a removed node without running the `access` playbook, whose objects keep that node out.
pub fn check_readmission(library: &Library, options: &Options, probed: &ProbeResults) -> Result<()> {
    let mut removed = probed.stored.record.iter().flat_map(|record| &record.removed);
    let reaches = library.get("access").is_none_or(|access| options.scope.has_cluster_playbook(access));
    match removed.find(|name| options.overrides.readmitted.contains(*name)).filter(|_| !reaches) {
        Some(name) => Err(Error::input(format!("the API refuses {name} until the playbook access has run"))
            .help("add `masters` to --limit, and `access` to any --only")),
        None => Ok(()),
    }
}
