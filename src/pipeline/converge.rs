//! The order of the stages that lead from the probe to a plan, for `up` and its relatives and for `certs renew`.
//! Planning changes no host. The stages themselves are in `stages`.

use time::OffsetDateTime;

use super::artifacts::{self, ResolvedArtifacts};
use super::rotation::Progress;
use super::stages::{self, Run};
use super::vip;
use super::{Options, Prepared, adoption, losses, pod_security, preflight, profile};
use crate::error::Result;
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::pki::leaf::Renewal;
use crate::plan::operations::backups;
use crate::plan::operations::machines::{self, Census};
use crate::plan::{Action, Intent, Surveys};
use crate::project::Project;

/// Plans a run that makes the hosts match the inventory.
pub async fn converge(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let start = stages::probe(project, fleet, options, now, events).await?;
    let run = Run::select(project, fleet, options, &start, now, events).await?;

    events.status("resolving artifacts");
    let resolver = artifacts::resolver(project, events).await?;
    let (cluster, resolved) = tokio::join!(run.observe(fleet), run.resolve(&resolver));
    let (mut cluster, resolved) = (cluster?, resolved?);

    events.status("planning");
    let decided = run.decide(&resolved)?;
    let (mut rendered, mut notes) = run.render(decided.as_ref(), &resolved, Renewal::Due).await?;
    start.takeover.iter().try_for_each(|takeover| adoption::check_files(takeover, &run.members, &rendered))?;
    notes.extend(run.complete_hosts(fleet, &mut rendered).await?);
    notes.extend(run.complete(&resolver, &mut rendered, &mut cluster).await?);
    let surveys = run.read_neighbours(fleet, &rendered, &mut cluster).await?;
    run.check_bundled(&resolver, decided.as_ref(), &rendered, &surveys)?;
    let mut plan = run.plan(decided, &rendered, (&cluster, &surveys), notes)?;
    if start.takeover.is_some() {
        adoption::allow_dns(&mut plan, &rendered, &cluster);
    }
    plan.notes.extend(start.probed.expiry_warnings(&run.members, now));
    plan.notes.extend(backups::over_bound(&project.inventory.backup, &run.members));
    plan.notes.extend(resolved.notes);

    let (inventory, record) = (&project.inventory, start.probed.stored.record.as_ref());
    // A run that adds or removes hosts may be the very one that these notes would ask for.
    if options.intent == Intent::Converge && options.overrides.leaving.is_empty() {
        plan.notes.extend(Census { inventory, record }.notes());
    }
    let leaving = options.overrides.leaving.iter().filter_map(|name| inventory.made.get(name));
    machines::add_deletions(&mut plan, leaving, "it has left the cluster");

    losses::add(fleet, &cluster, &mut plan, options.drain, &options.overrides.leaving).await?;
    // A restore replaces the workloads that a dry run would judge.
    if options.backup.is_none() {
        pod_security::guard(fleet, &cluster, (&run.members, &rendered), &mut plan).await;
    }
    vip::check_unused(fleet, inventory, &run.members, &plan).await?;
    profile::guard(&project.inventory, &run.members, options, &mut plan);
    preflight::name_lock_holders(fleet, &plan, events).await;
    resolver.save_lock()?;
    let mut prepared = run.prepared(plan, &rendered, Some(resolver));
    if prepared.plan.has_sequel {
        prepared.progress = Progress::Advances;
    }
    prepared.approvals.know_objects(&rendered, &cluster);
    Ok(prepared)
}

/// Plans a run that gives the cluster's hosts new certificates, and leaves everything else on them as it is.
pub async fn renew(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let start = stages::probe(project, fleet, options, now, events).await?;
    let mut run = Run::select(project, fleet, options, &start, now, events).await?;

    let cluster = run.observe(fleet).await?;
    let (_, record) = start.probed.existing()?;
    let resolved = ResolvedArtifacts::recorded(project, record);
    run.members.retain(|member| record.hosts.contains_key(&member.name));

    events.status("planning");
    vip::check_kept(&project.inventory, &run.members)?;
    let decided = run.decide(&resolved)?;
    let (mut rendered, mut notes) = run.render(decided.as_ref(), &resolved, Renewal::All).await?;
    rendered.keep_all_but_certificates(&run.members);
    notes.extend(run.complete_hosts(fleet, &mut rendered).await?);
    let plan = run.plan(decided, &rendered, (&cluster, &Surveys::new()), notes)?;
    // A stale or missing bundle must not hold up a renewal, so it is opened only for a program that a host has lost.
    let stages = plan.steps().any(|step| matches!(step.action, Action::Stage { .. }));
    let resolver = if stages { Some(artifacts::resolver(project, events).await?) } else { None };

    preflight::name_lock_holders(fleet, &plan, events).await;
    Ok(run.prepared(plan, &rendered, resolver))
}
