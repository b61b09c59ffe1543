//! Makes machines and brings them into the cluster: two plans, under one hold of the masters' lock.

use std::collections::BTreeSet;

use super::{Halt, Run, relisted};
use crate::error::{Error, Result};
use crate::host::Fleet;
use crate::inventory::{Host, Mark};
use crate::names::HostName;
use crate::pipeline::machines::Survey;
use crate::pipeline::machines::approval::{Approved, check_only_joins};
use crate::pipeline::{self, Options, Prepared};
use crate::plan::operations::machines::{LABEL, name_of};
use crate::plan::{Intent, Restarts, WithoutFlag};
use crate::project::Project;

/// The machines to make.
pub enum Growth<'a> {
    /// What each group within the scope lacks of its count.
    All(Asleep),
    Group(&'a str),
    /// These, unless they exist.
    Marks(&'a [Mark]),
}

/// What to do when no master answers with a cluster, and some of their machines have not started.
pub enum Asleep {
    /// They are finished and waited for, as a killed run may have left them so.
    Awaited,
    /// They are left alone, as somebody may have switched the cluster off.
    Left,
}

/// How the cluster's plan is to bring machines in.
struct Joining {
    /// The machines that go first.
    newcomers: BTreeSet<HostName>,
    /// Whether they must join, as with `add-node`. Otherwise one that cannot is left for a later run.
    must: bool,
    /// Whether `--expect` named the plan that makes them.
    is_expected: bool,
    /// Whether the plan may do nothing else, since `--expect` did not name it.
    only: bool,
}

impl Joining {
    fn options(&self, project: &Project, options: &Options) -> Options {
        let mut options = options.clone();
        let is_new = |host: &&Host| host.name.as_ref().is_some_and(|name| self.newcomers.contains(name));
        if self.must || self.only {
            options.newcomers = project.inventory.hosts.iter().filter(is_new).map(Host::id).collect();
        }
        if self.must && !options.newcomers.is_empty() {
            options.intent = Intent::Add;
        }
        if self.only {
            (options.restarts, options.without_flag) = (Restarts::Deferred, WithoutFlag::LeftOut);
        }
        options
    }
}

impl<F: Fleet> Run<'_, F> {
    pub(super) async fn grow(&mut self, growth: &Growth<'_>) -> Result<(), Halt> {
        let events = self.conditions.events;
        let mut survey = Survey::take(&self.project, &self.fleet, events).await;
        if let Growth::All(Asleep::Awaited) = growth
            && let Some(mut waiting) = survey.first_start(&self.fleet).await
        {
            // This only finishes what an earlier run began, so it is not the plan that `--expect` is held to.
            self.agree(&self.project, &mut waiting)?;
            self.execute(waiting).await?;
            self.refresh().await?;
            survey = Survey::take(&self.project, &self.fleet, events).await;
        }
        let (mut machines, joining) = self.plan_growth(&survey, growth).await?;
        if joining.is_expected {
            self.report.digest.clone_from(&self.conditions.expect);
        }
        if self.is_only_machines() {
            if !joining.is_expected && self.conditions.expect.is_some() {
                return self.carry_out(machines).await;
            }
            self.agree(&self.project, &mut machines)?;
            return self.execute(machines).await;
        }
        if machines.plan.is_empty() {
            return self.join(&joining).await;
        }
        self.agree(&self.project, &mut machines)?;
        self.report.digest.get_or_insert(machines.plan.digest());
        self.report.plan.notes.append(&mut machines.plan.notes);

        let (mut joined, mut has_made) = (None, false);
        let both = machines.execute_then(&self.project, &self.fleet, events, async |held_lock| {
            has_made = true;
            let second = async {
                let (project, fleet) = relisted(&self.project.saved()?, &self.fleet).await?;
                let mut prepared =
                    self.prepare(&project, &fleet, &joining.options(&project, &self.conditions.options)).await?;
                prepared.within(held_lock);
                self.check_joining(&mut prepared, &project, &joining).map_err(|halt| match halt {
                    Halt::Failed(error) => error,
                    Halt::Shown(_) => unreachable!("the machines' plan was approved"),
                })?;
                if !prepared.plan.is_empty() {
                    Box::pin(prepared.execute(&project, &fleet, events)).await?;
                }
                joined = Some((project, fleet, prepared));
                Ok(())
            };
            // Whoever has taken the lock from this run meant it to stop, so that is not waited out.
            second.await.map_err(Error::without_waiting)
        });
        let outcome = Box::pin(both).await;
        if has_made {
            self.report.add(machines);
        }
        outcome?;
        let (project, fleet, prepared) = joined.expect("both plans have run");
        (self.project, self.fleet) = (project, fleet);
        self.report.add(prepared);
        Ok(())
    }

    /// Whether `--only` asks for the machines without the cluster. A playbook of that name keeps its meaning.
    fn is_only_machines(&self) -> bool {
        self.conditions.options.scope.only.iter().eq([LABEL]) && self.project.library.get(LABEL).is_none()
    }

    /// Plans the machines, and holds that plan to `--expect` if it is the command's first.
    async fn plan_growth(&self, survey: &Survey<'_>, growth: &Growth<'_>) -> Result<(Prepared, Joining)> {
        let (project, scope) = (&self.project, &self.conditions.options.scope);
        let inventory = &project.inventory;
        let (census, name) = (survey.census(), |mark: &Mark| name_of(&inventory.cluster, mark));
        let is_chosen = |group: &str| match growth {
            Growth::All(_) => {
                (scope.only.is_empty() || self.is_only_machines())
                    && (scope.limit.is_empty() || scope.limit.contains(group))
            }
            Growth::Group(chosen) => group == *chosen,
            Growth::Marks(_) => false,
        };
        let marks = if let Growth::Marks(marks) = growth { *marks } else { &[] };
        let is_wanted = |mark: &Mark| is_chosen(&mark.group) || marks.iter().any(|it| name(it) == name(mark));
        let groups = inventory.machines.keys().filter(|group| is_chosen(group));
        let readmitted = &self.conditions.options.overrides.readmitted;
        let mut new = Vec::from_iter(groups.flat_map(|group| {
            let returning = census.seats(group).iter().filter(|it| it.is_going && readmitted.contains(it.name)).count();
            let mut missing = census.missing(group);
            missing.truncate(missing.len().saturating_sub(returning));
            missing
        }));
        new.extend(marks.iter().filter(|mark| !inventory.made.contains_key(&name(mark))).cloned());
        if let Some(record) = survey.record() {
            // A replacement chose its names before its first plan, and has let go of the lock since.
            if let Some(used) =
                new.iter().map(name).find(|it| record.hosts.contains_key(it) || record.removed.contains(it))
            {
                return Err(Error::failed(format!("{used} was to be made, and has come and gone meanwhile"))
                    .help("run the command again"));
            }
            // The cluster's plan is refused while a removal is unfinished, and finishing that may lower the count.
            if !record.leaving.is_subset(readmitted) && !self.is_only_machines() {
                new.clear();
            }
        }
        if !new.is_empty() && !self.is_only_machines() {
            survey.check_known().and_then(|()| survey.check_not_headless())?;
        }
        let mut prepared = survey.growth(&self.fleet, &new, is_wanted).await?;

        if matches!(growth, Growth::All(_)) && !prepared.plan.is_empty() {
            prepared.plan.notes = census.notes();
        }

        let (planned, new) = (prepared.plan.digest(), BTreeSet::from_iter(new.iter().map(name)));
        let expected = self.expected();
        let begun = expected.and_then(|expected| Approved::begun(expected, project, &new));
        let is_expected = match expected {
            None => false,
            Some(_) if begun.is_some() => true,
            // With no machine to make or wait for, the cluster's plan is the first.
            Some(_) if prepared.plan.is_empty() => false,
            Some(expected) if *expected == planned => true,
            Some(expected) => return prepared.check_lock().and(Err(pipeline::unexpected(expected, &planned))),
        };
        let approved = begun.unwrap_or_else(|| Approved::new(&planned, project, new));
        prepared.plan.new_marks().for_each(|mark| mark.approval.clone_from(&approved.stamp));

        let record = survey.record().filter(|record| record.founded);
        let is_unfinished =
            |name: &HostName| record.is_some_and(|it| !it.hosts.contains_key(name) || it.unchecked.contains(name));
        let unfinished =
            inventory.made.values().filter(|it| is_wanted(&it.mark) && (is_unfinished(&it.name) || !marks.is_empty()));
        let mut newcomers = &approved.names | &prepared.plan.awaited();
        let must = !matches!(growth, Growth::All(_)) && record.is_some();
        newcomers.extend(unfinished.filter(|_| must).map(|machine| machine.name.clone()));
        // A cluster whose masters are all new has nothing that the plan could change.
        let is_all_new = record.is_none_or(|record| record.masters().all(|(name, _)| newcomers.contains(name)));
        Ok((prepared, Joining { newcomers, must, is_expected, only: is_expected && !is_all_new }))
    }

    /// Runs the cluster's plan, where no machine has to be made or waited for.
    async fn join(&mut self, joining: &Joining) -> Result<(), Halt> {
        let options = joining.options(&self.project, &self.conditions.options);
        let prepared = self.prepare(&self.project, &self.fleet, &options).await;
        let mut prepared = pipeline::lock::explain(&self.project, &self.fleet, prepared).await?;
        if let Some(expected) = self.expected() {
            prepared.check_lock()?;
            prepared.expect(expected, &self.project, &options, self.conditions.events)?;
        }
        let planned = prepared.plan.digest();
        self.check_joining(&mut prepared, &self.project, joining)?;
        self.report.digest.get_or_insert(planned);
        self.execute(prepared).await?;
        if self.project.edit().is_some() {
            self.project = self.project.saved()?;
        }
        Ok(())
    }

    fn check_joining(&self, prepared: &mut Prepared, project: &Project, joining: &Joining) -> Result<(), Halt> {
        if joining.only {
            check_only_joins(&prepared.plan, project, &joining.newcomers)?;
        }
        if self.is_agreed {
            // A replacement has an even number of masters for a while, which is no news.
            let passing = project.notes();
            prepared.plan.notes.retain(|note| !passing.contains(note));
        }
        self.agree(project, prepared)
    }
}
