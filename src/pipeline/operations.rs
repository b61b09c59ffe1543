//! Plans `reboot`, `maintenance start`, `etcd defrag`, `credentials revoke` and `reset`, which do not make hosts match the inventory and so decide and render
//! nothing. Their plans are approved, locked and executed like any other.

use futures::future::join_all;
use time::OffsetDateTime;

use super::adoption;
use super::rotation;
use super::{Commands, Options, Prepared, ProbeResults, lock, losses, membership, unlisted};
use crate::decide::Decided;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{HostId, Inventory, Role};
use crate::plan::operations::reboot::{self, Request, When};
use crate::plan::operations::{credentials, defrag, maintenance, reset};
use crate::plan::{ClusterView, Plan, Scope, TargetHost};
use crate::probe::cluster::ClusterState;
use crate::probe::health::{Check, HealthRequest};
use crate::project::Project;
use crate::state::stored::membership_of;
use crate::state::{Member, identify};

/// The kind of run that `prepare` plans.
#[derive(Clone, Default)]
pub enum Operation {
    #[default]
    Converge,
    Renew,
    /// One stage of a rotation.
    Rotate(rotation::Request),
    Reboot(Request),
    /// Starts the maintenance of the host with this name or address.
    Maintenance(String),
    /// Revokes the credentials with these ids or users.
    Revoke(Vec<String>),
    Defrag,
    Reset,
}

/// Plans a rolling reboot of the hosts within the scope.
pub async fn reboot(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    request: &Request,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let probed = ProbeResults::take_serving(project, fleet, &Scope::none(), events).await?;
    let (decided, members) = as_recorded(&project.inventory, &probed)?;
    let selected = project.select(&options.scope, &members)?.playbooks;
    let targets: Vec<TargetHost<'_>> = members.iter().filter_map(|member| target(project, member)).collect();
    let chosen: Vec<&TargetHost<'_>> = targets.iter().filter(|target| selected.has(target.member.id)).collect();

    let question = HealthRequest { checks: [Check::NeedsNoReboot].into(), ..HealthRequest::default() };
    let is_spared = async |target: &&TargetHost<'_>| match (request.when, &request.command) {
        (When::Required, None) => match fleet.health(target.member.id, &question).await {
            Ok(health) => Ok(health.passes(&Check::NeedsNoReboot)),
            Err(error) => Err(error.at(&target.member.name)),
        },
        // With --run, whether a host needs a reboot is known only after the command, so none is spared now.
        _ => Ok(false),
    };
    let spared = Error::gather(join_all(chosen.iter().map(is_spared)).await)?;
    let chosen: Vec<reboot::RebootHost<'_>> =
        chosen.into_iter().zip(spared).map(|(target, spared)| reboot::RebootHost { target, spared }).collect();

    events.status("planning");
    let cluster = probed.cluster(&project.inventory, fleet).await;
    let view = ClusterView {
        decided: Some(&decided),
        ..ClusterView::new(&project.inventory, &project.library, &members, &targets, &cluster)
    };
    let mut plan = reboot::plan(&view, &options.for_planner(), &chosen, request, now)
        .map_err(|error| probed.explain_refusal(&project.inventory, &options.overrides.leaving, error))?;
    losses::add(fleet, &cluster, &mut plan, options.drain, &options.overrides.leaving).await?;
    Ok(prepared(&project.inventory, &probed, plan, |id| selected.has(id)))
}

/// Plans the start of a host's maintenance.
pub async fn maintenance(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    host: &str,
    events: &Events,
) -> Result<Prepared> {
    let inventory = &project.inventory;
    let mut probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (id, name) = probed.host_named(inventory, host)?;
    probed.spare_maintenance(inventory, |other| *other == name);
    let (decided, members) = as_recorded(inventory, &probed)?;
    let member = members.iter().find(|member| member.id == id).expect("it was named among these");
    let targets: Vec<TargetHost<'_>> = members.iter().filter_map(|member| target(project, member)).collect();

    events.status("planning");
    let cluster = probed.cluster(inventory, fleet).await;
    let view = ClusterView {
        decided: Some(&decided),
        ..ClusterView::new(inventory, &project.library, &members, &targets, &cluster)
    };
    let mut plan = maintenance::start(&view, &options.for_planner(), &decided, member)
        .map_err(|error| probed.explain_refusal(inventory, &options.overrides.leaving, error))?;
    losses::add(fleet, &cluster, &mut plan, options.drain, &options.overrides.leaving).await?;
    Ok(prepared(inventory, &probed, plan, |_| false))
}

/// Plans the compaction of etcd and the defragmentation of its members.
pub async fn defrag(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    events: &Events,
) -> Result<Prepared> {
    let inventory = &project.inventory;
    let probed = ProbeResults::take_serving(project, fleet, &Scope::none(), events).await?;
    let (decided, members) = as_recorded(inventory, &probed)?;
    let targets: Vec<TargetHost<'_>> = members.iter().filter_map(|member| target(project, member)).collect();

    events.status("planning");
    let cluster = probed.cluster(inventory, fleet).await;
    let view = ClusterView {
        decided: Some(&decided),
        ..ClusterView::new(inventory, &project.library, &members, &targets, &cluster)
    };
    let plan = defrag::plan(&view, &options.for_planner())
        .map_err(|error| probed.explain_refusal(&project.inventory, &options.overrides.leaving, error))?;
    let mut prepared = prepared(inventory, &probed, plan, |id| inventory.host(id).role == Role::Master);
    // A master that did not answer has been reported already.
    let is_silent = |name: &String| members.iter().any(|it| it.name.as_str() == name && it.state.is_none());
    let unwell = defrag::left_out(&view).into_iter().filter(|name| !is_silent(name));
    prepared
        .silent
        .extend(unwell.map(|name| Error::failed("its etcd is no healthy voter on a listed master").at(name)));
    Ok(prepared)
}

/// Plans the revocation of administrators' credentials.
pub async fn revoke(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    words: &[String],
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let inventory = &project.inventory;
    let probed = ProbeResults::take_serving(project, fleet, &Scope::none(), events).await?;
    let (decided, members) = as_recorded(inventory, &probed)?;
    let targets: Vec<TargetHost<'_>> = members.iter().filter_map(|member| target(project, member)).collect();

    events.status("planning");
    let (bindings, unread) = (probed.bindings(inventory, fleet).await?, ClusterState::default());
    let view = ClusterView {
        decided: Some(&decided),
        ..ClusterView::new(inventory, &project.library, &members, &targets, &unread)
    };
    let now = probed.earliest(inventory, fleet, now).await;
    let plan = credentials::revoke(&view, &options.for_planner(), (&decided.record, &bindings), words, now)?;
    Ok(prepared(inventory, &probed, plan, |id| inventory.host(id).role == Role::Master))
}

/// Plans the wiping of every listed host that answers.
pub async fn reset(project: &Project, fleet: &(impl ClusterReader + HostReader), events: &Events) -> Result<Prepared> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    check_owners(&project.inventory, &probed)?;
    adoption::check_reset(&probed)?;
    let record = probed.stored.record.as_ref();
    let members = identify(&project.inventory, &probed.states, record)?;
    unlisted::check_reset(&project.inventory, fleet, &probed, &members).await?;
    let targets: Vec<TargetHost<'_>> =
        members.iter().filter_map(|member| membership::to_wipe(&project.library, member)).collect();
    let unread = ClusterState::default();
    let plan =
        reset::plan(&ClusterView::new(&project.inventory, &project.library, &members, &targets, &unread), record);
    Ok(prepared(&project.inventory, &probed, plan, |_| true))
}

/// Fails if a host belongs to another cluster, so that one wrong address cannot get it wiped. Hosts are matched by the
/// cluster's name and id, or by its name alone once the masters, which hold the id, have been wiped.
fn check_owners(inventory: &Inventory, probed: &ProbeResults) -> Result<()> {
    let (name, stored) = (&inventory.cluster.name, &probed.stored);
    let refusal = |whose: String| {
        Error::failed(whose)
            .help("check the addresses and `name` under [cluster]: `kpush reset` wipes only that cluster")
    };
    if let Some(record) = stored.record.as_ref().filter(|record| record.settings.name != *name) {
        return Err(refusal(format!("the masters have the cluster {}, and not {name}", record.settings.name)));
    }
    let distrusted = probed.silent.iter().filter(|(id, _)| probed.distrusted.contains(id));
    let mut errors = Vec::from_iter(distrusted.map(|(_, error)| error.clone()));
    for (host, state) in probed.states.of(&inventory.hosts) {
        let Some(joined) = state.as_ref().map(membership_of).transpose().map_err(|e| e.at(host.label()))?.flatten()
        else {
            continue;
        };
        if joined.cluster != *name || stored.keys.as_ref().is_some_and(|keys| keys.id != joined.id) {
            let whose = format!("this host belongs to another cluster: {} with id {}", joined.cluster, joined.id);
            errors.push(refusal(whose).at(host.label()));
        }
    }
    Error::all(errors)
}

/// The cluster as its record has it, and its members. Fails unless there is one cluster, with one history.
fn as_recorded<'a>(inventory: &'a Inventory, probed: &'a ProbeResults) -> Result<(Decided, Vec<Member<'a>>)> {
    let (keys, record) = probed.existing()?;
    probed.check_agreement()?;
    probed.stored.check_adopted()?;
    probed.stored.check_claims(inventory, &probed.states)?;
    Ok((Decided::unchanged(keys, record), identify(inventory, &probed.states, Some(record))?))
}

fn target<'a>(project: &'a Project, member: &'a Member<'a>) -> Option<TargetHost<'a>> {
    let playbooks = &project.playbooks[member.id];
    Some(TargetHost { member, state: member.state?, playbooks, desired: &[], retiring: Vec::new() })
}

fn prepared(
    inventory: &Inventory,
    probed: &ProbeResults,
    mut plan: Plan,
    in_scope: impl Fn(HostId) -> bool,
) -> Prepared {
    plan.notes.extend(probed.maintenance_notes());
    Prepared {
        plan,
        silent: probed.missed().filter(|(id, _)| in_scope(*id)).map(|(_, error)| error.clone()).collect(),
        has_maintenance: !probed.in_maintenance.is_empty(),
        leased: lock::hosts(inventory, probed, |_| true),
        approvals: super::Approvals::found(inventory, probed),
        ..Prepared::default()
    }
}
