//! Plans `kpush destroy`: deletes every machine that has the cluster's mark, and wipes its other hosts as `reset` does.

use std::collections::BTreeSet;

use super::Survey;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::Fleet;
use crate::inventory::{MASTERS, Machine};
use crate::pipeline::{Options, Prepared, losses, operations};
use crate::plan::operations::machines;
use crate::plan::{Flag, Plan};
use crate::project::Project;

pub async fn destroy(project: &Project, fleet: &impl Fleet, options: &Options, events: &Events) -> Result<Prepared> {
    let inventory = &project.inventory;
    let survey = Survey::take(project, fleet, events).await;
    let cluster = survey.cluster(fleet).await;
    let mut prepared = match inventory.hosts.iter().all(|host| host.machine.is_some()) {
        true => survey.prepared(fleet, Plan::default(), options).await?,
        false => Prepared { allowed: options.allowed_losses(), ..operations::reset(project, fleet, events).await? },
    };
    prepared.allowed.grant(Flag::Command, prepared.plan.host_ids.keys().chain(inventory.made.keys()));

    let recorded = survey.record().into_iter().flat_map(|record| record.hosts.keys());
    for name in
        recorded.filter(|name| !prepared.plan.host_ids.contains_key(*name) && !inventory.made.contains_key(*name))
    {
        let is_ready = cluster.api.as_ref().and_then(|api| api.nodes.get(name.as_str())).is_some_and(|node| node.ready);
        // A machine that a killed run has just deleted is Ready for a moment longer.
        if is_ready && !name.as_str().starts_with(&inventory.cluster.machine_prefix()) {
            return Err(Error::failed(format!("the cluster has the live host {name}, which the inventory lacks"))
                .help("update a stale checkout; to destroy the cluster, list all of its hosts"));
        }
        prepared
            .plan
            .notes
            .push(format!("{name} is in the cluster, and no provider lists it; if it exists, it is left as it is"));
    }
    if cluster.api.is_none() && !inventory.made.is_empty() {
        prepared
            .plan
            .notes
            .push("the API does not answer, so kpush cannot tell which machines hold volumes".to_owned());
    }

    if inventory.made.is_empty() {
        let prefix = inventory.cluster.machine_prefix();
        prepared.plan.notes.push(format!(
            "no provider lists a machine named {prefix}* with this cluster's mark; if there should be one, check `name` and `id` \
             under [cluster] and the provider's variables, or wait for one that a killed run has ordered"
        ));
    }

    // The masters go last, so that the lock lasts, and a run that is killed can still ask the cluster.
    let (masters, workers): (Vec<&Machine>, Vec<_>) = inventory.made.values().partition(|it| it.mark.group == MASTERS);
    for group in [workers, masters] {
        machines::add_deletions(&mut prepared.plan, group, "the cluster is destroyed");
    }
    losses::add(fleet, &cluster, &mut prepared.plan, options.drain, &BTreeSet::new()).await?;
    Ok(prepared)
}
