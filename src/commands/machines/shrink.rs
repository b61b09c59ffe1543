//! Gives machines up: by drain, removal from the cluster and only then deletion, as one plan.

use std::collections::BTreeSet;

use super::{Halt, Run};
use crate::error::Error;
use crate::host::Fleet;
use crate::names::HostName;
use crate::pipeline::lock;
use crate::pipeline::machines::Survey;
use crate::plan::operations::machines::Seat;

impl<F: Fleet> Run<'_, F> {
    /// Gives up the machines that a group has beyond its count. Returns whether it may also lack some, or have
    /// some that are yet to join.
    pub(super) async fn shrink(&mut self, group: &str) -> Result<bool, Halt> {
        let survey = Survey::take(&self.project, &self.fleet, self.conditions.events).await;
        survey.check_known()?;
        let (census, cluster) = (survey.census(), survey.cluster(&self.fleet).await);
        let surplus = census.surplus(group, cluster.api.as_ref());
        let (seats, missing) = (census.seats(group), census.missing(group).len());
        let unfinished = seats.iter().find(|seat| !seat.is_going && seat.successor.is_some());
        if let Some(Seat { name, .. }) =
            unfinished.filter(|it| missing > 0 && surplus.iter().all(|seat| seat.name != it.name))
        {
            let error = Error::failed(format!(
                "the replacement of {name} has not finished, so {group} would get a machine too many"
            ));
            return Err(error.help(format!("run `kpush replace {name}` first")).into());
        }
        if surplus.is_empty() {
            return Ok(true);
        }
        let names = BTreeSet::from_iter(surplus.iter().map(|seat| seat.name.clone()));
        if missing > 0 {
            let lacks = format!("{group} then lacks {missing} of its machines, which a second plan makes");
            self.conditions.events.warn(lacks);
        }
        let is_short = missing > 0 || seats.iter().any(|seat| !seat.has_joined && !names.contains(seat.name));
        self.give_up(&names, None).await?;
        Ok(is_short)
    }

    /// Gives up a machine that is replaced. If it has a `successor`, that must be in service.
    pub(super) async fn retire(&mut self, old: &HostName, successor: Option<&HostName>) -> Result<(), Halt> {
        self.give_up(&[old.clone()].into(), successor).await
    }

    pub(super) async fn give_up(
        &mut self,
        names: &BTreeSet<HostName>,
        successor: Option<&HostName>,
    ) -> Result<(), Halt> {
        let (project, events) = (&self.project, self.conditions.events);
        let survey = Survey::take(project, &self.fleet, events).await;
        if let Some(name) = successor {
            let api = survey.cluster(&self.fleet).await.api;
            let node = api.as_ref().and_then(|api| api.nodes.get(name.as_str()));
            if node.is_none_or(|node| node.is_out() || node.is_joining()) {
                return Err(Error::failed(format!(
                    "{name} is not a node in service, so the machine that it replaces stays"
                ))
                .help(format!("see `kpush status`; mend it and run the command again, or run `kpush replace {name}`"))
                .into());
            }
        }
        let seats: Vec<Seat<'_>> =
            survey.census().all_seats().into_iter().filter(|it| names.contains(it.name)).collect();
        if seats.iter().all(|seat| !seat.has_joined) {
            let prepared = survey.discard(&self.fleet, &seats, &self.conditions.options).await?;
            self.carry_out(prepared).await?;
            return Ok(self.refresh().await?);
        }

        // One that does not answer is taken for dead, unless its Node is Ready: that is a loss, which needs its flag.
        let mut options = self.conditions.options.clone();
        options.overrides.leaving.clone_from(names);
        let prepared = self.prepare(project, &self.fleet, &options).await;
        let mut prepared = lock::explain(project, &self.fleet, prepared).await?;
        let passing = project.notes();
        prepared.plan.notes.retain(|note| !passing.contains(note));
        self.carry_out(prepared).await?;
        Ok(self.refresh().await?)
    }
}
