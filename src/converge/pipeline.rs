//! From probes to a plan, as a runbook for each kind of run that settles and compiles. `stages` has the detail.

use time::OffsetDateTime;

use super::stages::{self, Run};
use super::supply::{self, Supplies};
use super::{Options, Prepared, Project, certificates, losses, preflight};
use crate::error::Result;
use crate::event::Events;
use crate::execute::Fleet;
use crate::settle::pki::Renewal;

/// Makes the hosts match the inventory.
pub(super) async fn converge(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let probed = stages::probe(project, fleet, options, now, events).await?;
    let run = Run::select(project, fleet, options, &probed, now, events).await?;

    events.status("resolving artifacts");
    let resolver = supply::resolver(project, events).await?;
    let (cluster, supplies) = tokio::join!(run.observe(fleet), run.resolve(&resolver));
    let (mut cluster, supplies) = (cluster?, supplies?);

    events.status("planning");
    let settled = run.settle(&supplies)?;
    let (compiled, notes) = run.compile(settled.as_ref(), &supplies, Renewal::Due)?;
    run.check_bundled(&resolver, settled.as_ref(), &compiled)?;
    run.look_around(fleet, &compiled, &mut cluster).await?;
    let mut plan = run.plan(settled, &compiled, &cluster, notes)?;
    plan.notes.extend(certificates::warnings(&probed.survey, &run.members, now));
    plan.notes.extend(supplies.notes);

    losses::add(fleet, &cluster, &mut plan, options.drain, &options.consent.leaving).await?;
    preflight::name_lock_holders(fleet, &plan, events).await;
    resolver.save_lock()?;
    Ok(run.prepared(plan, resolver))
}

/// Gives the cluster's hosts new certificates, and leaves all else as they have it.
pub(super) async fn renew(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let probed = stages::probe(project, fleet, options, now, events).await?;
    let mut run = Run::select(project, fleet, options, &probed, now, events).await?;

    events.status("resolving artifacts");
    // A program that a host has lost comes back from the cache or the bundle.
    let resolver = supply::resolver(project, events).await?;
    let cluster = run.observe(fleet).await?;
    let (_, record) = probed.survey.existing()?;
    let supplies = Supplies::recorded(project, record);
    run.members.retain(|member| record.hosts.contains_key(&member.name));

    events.status("planning");
    let settled = run.settle(&supplies)?;
    let (mut compiled, notes) = run.compile(settled.as_ref(), &supplies, Renewal::All)?;
    compiled.keep_all_but_certificates(&run.members);
    run.check_bundled(&resolver, settled.as_ref(), &compiled)?;
    let plan = run.plan(settled, &compiled, &cluster, notes)?;

    preflight::name_lock_holders(fleet, &plan, events).await;
    Ok(run.prepared(plan, resolver))
}
