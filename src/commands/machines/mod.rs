//! The commands that make or delete machines. Each is a few ordinary plans in a row, and works out from the providers'
//! lists and the masters' record what is left to do, so a run that is killed is finished by running it again.

pub mod failures;
mod grow;
mod shrink;

use std::collections::BTreeSet;
use std::time::Duration;

use grow::{Asleep, Growth};
use time::OffsetDateTime;

use super::lock_wait::LockWait;
use crate::error::{Code, Error, Result};
use crate::event::Events;
use crate::host::Fleet;
use crate::inventory::{Host, machines};
use crate::names::Digest;
use crate::pipeline::machines::replacement::Replacement;
use crate::pipeline::machines::{Survey, destroy};
use crate::pipeline::{self, Blocked, Options, Prepared};
use crate::plan::operations::machines::name_of;
use crate::plan::{MachineAction, Plan};
use crate::project::Project;

/// Agrees to a plan, or fails.
pub type Approve<'a> = &'a dyn Fn(&Prepared) -> Result<()>;

/// The conditions for running a command's plans.
pub struct Conditions<'a> {
    pub options: Options,
    /// The digest that the first plan must have.
    pub expect: Option<Digest>,
    /// Without it, the first plan is only returned.
    pub approve: Option<Approve<'a>>,
    pub lock_timeout: Duration,
    pub now: &'a dyn Fn() -> OffsetDateTime,
    pub events: &'a Events,
}

/// All that a command has done.
#[derive(Default)]
pub struct Report {
    /// The turns of its plans, one plan after another.
    pub plan: Plan,
    /// The digest of the first plan.
    pub digest: Option<Digest>,
    /// The hosts that the last plan left out.
    pub silent: Vec<Error>,
    pub has_unfit: bool,
}

/// Why a command did not run to its end.
pub enum Halt {
    /// Nobody was to approve this plan, so it has not run.
    Shown(Box<Prepared>),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A command on its way, with the machines as they were last listed.
pub struct Run<'a, F> {
    project: Project,
    fleet: F,
    conditions: &'a Conditions<'a>,
    /// Whether the operator has agreed to an outline of all that follows.
    is_agreed: bool,
    report: Report,
}

impl<'a, F: Fleet> Run<'a, F> {
    pub fn new(project: Project, fleet: F, conditions: &'a Conditions<'a>) -> Self {
        Self { project, fleet, conditions, is_agreed: false, report: Report::default() }
    }

    /// `kpush up`: makes the machines that are missing, and converges the cluster. It deletes none.
    pub async fn up(mut self) -> Result<Report, Halt> {
        self.locked(async |run| run.grow(&Growth::All(Asleep::Awaited)).await).await?;
        Ok(self.report)
    }

    /// Like `up`, for `watch`, which does not switch on the masters of a cluster that is off.
    pub async fn follow(mut self) -> Result<Report, Halt> {
        self.locked(async |run| run.grow(&Growth::All(Asleep::Left)).await).await?;
        Ok(self.report)
    }

    /// `kpush scale`: gives a group this many machines.
    pub async fn scale(mut self, group: &str, count: usize) -> Result<Report, Halt> {
        let inventory = &self.project.inventory;
        if !inventory.machines.contains_key(group) {
            let unknown = Error::unknown("pool with machines", group, inventory.machines.keys().map(String::as_str));
            let unmade = Error::input(format!("there is no {}, so kpush cannot scale it", machines::key(group)))
                .help("use `kpush add-node` or `kpush remove-node`");
            return Err(if group == machines::MASTERS || inventory.pools.contains_key(group) {
                unmade
            } else {
                unknown
            }
            .into());
        }
        self.project = self.project.with_counts(&[(group.to_owned(), count)].into())?;
        self.project.check_counts()?;
        if self.locked(async |run| run.shrink(group).await).await? {
            self.locked(async |run| run.grow(&Growth::Group(group)).await).await?;
        }
        Ok(self.report)
    }

    /// `kpush replace`: replaces one machine, or those of a group one after another.
    pub async fn replace(mut self, word: &str) -> Result<Report, Halt> {
        let outlined = async |run: &mut Self| {
            let survey = Survey::take(&run.project, &run.fleet, run.conditions.events).await;
            let mut replacement = survey.replacement(&run.fleet, word, &run.conditions.options).await?;
            if !replacement.outline.plan.is_empty() {
                run.consent(&mut replacement.outline)?;
                run.is_agreed = true;
            }
            Ok(replacement)
        };
        let Replacement { dropped, swaps, rest, .. } = self.locked(outlined).await?;
        if !dropped.is_empty() {
            self.locked(async |run| run.give_up(&dropped, None).await).await?;
        }
        for swap in &swaps {
            let successor = name_of(&self.project.inventory.cluster, &swap.new);
            if swap.goes_first {
                self.locked(async |run| run.retire(&swap.old, None).await).await?;
            }
            self.locked(async |run| run.grow(&Growth::Marks(std::slice::from_ref(&swap.new))).await).await?;
            if !swap.goes_first {
                self.locked(async |run| run.retire(&swap.old, Some(&successor)).await).await?;
            }
        }
        if swaps.is_empty() || !rest.is_empty() {
            self.locked(async |run| run.grow(&Growth::Marks(&rest)).await).await?;
        }
        Ok(self.report)
    }

    /// `kpush destroy`: deletes every machine of the cluster.
    pub async fn destroy(mut self) -> Result<Report, Halt> {
        let stage = async |run: &mut Self| {
            let prepared = destroy(&run.project, &run.fleet, &run.conditions.options, run.conditions.events).await?;
            run.carry_out(prepared).await
        };
        self.locked(stage).await?;
        Ok(self.report)
    }

    /// Does a stage, which plans and then executes. While another run has the lock, it waits and does it afresh.
    async fn locked<T>(&mut self, stage: impl AsyncFn(&mut Self) -> Result<T, Halt>) -> Result<T, Halt> {
        let mut wait = LockWait::new(self.conditions.lock_timeout);
        loop {
            let had_begun = self.report.digest.clone();
            match stage(self).await.map_err(|halt| self.report.qualify(halt)) {
                Err(Halt::Failed(error)) if wait.waits_out(&error, self.conditions.events).await => {
                    self.report.digest = had_begun;
                    (self.project, self.fleet) = relisted(&self.project, &self.fleet).await?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Plans a run of the cluster, which is shown with its blockers if nobody is to approve it.
    async fn prepare(&self, project: &Project, fleet: &F, options: &Options) -> Result<Prepared> {
        project.check_masters()?;
        let Conditions { approve, now, events, .. } = self.conditions;
        let blocked = if approve.is_some() { Blocked::Refused } else { Blocked::Shown };
        Box::pin(pipeline::prepare(project, fleet, &Options { blocked, ..options.clone() }, now(), events)).await
    }

    /// The digest that the next plan must have, which only the first is held to.
    fn expected(&self) -> Option<&'a Digest> {
        self.conditions.expect.as_ref().filter(|_| self.report.digest.is_none())
    }

    /// Checks a plan, and has it approved. The first must be the expected one.
    fn consent(&mut self, prepared: &mut Prepared) -> Result<(), Halt> {
        let planned = prepared.plan.digest();
        if let Some(expected) = self.expected().filter(|expected| **expected != planned) {
            prepared.check_lock()?;
            return Err(pipeline::unexpected(expected, &planned).into());
        }
        self.agree(&self.project, prepared)?;
        self.report.digest.get_or_insert(planned);
        Ok(())
    }

    fn agree(&self, project: &Project, prepared: &mut Prepared) -> Result<(), Halt> {
        let Some(approve) = self.conditions.approve else {
            return Err(Halt::Shown(Box::new(std::mem::take(prepared))));
        };
        prepared.check_lock()?;
        project.check_current()?;
        prepared.check_blockers()?;
        prepared.check_losses()?;
        if self.conditions.events.interrupt.is_requested() {
            return Err(Error::failed("interrupted between two plans")
                .code(Code::Interrupted)
                .help("run the command again: it goes on from where this run stopped")
                .into());
        }
        prepared.plan.notes.retain(|note| !self.report.plan.notes.contains(note));
        if !self.is_agreed {
            return Ok(approve(prepared)?);
        }
        prepared.plan.notes.iter().for_each(|note| self.conditions.events.warn(note));
        Ok(())
    }

    async fn carry_out(&mut self, mut prepared: Prepared) -> Result<(), Halt> {
        self.consent(&mut prepared)?;
        self.execute(prepared).await
    }

    async fn execute(&mut self, prepared: Prepared) -> Result<(), Halt> {
        if !prepared.plan.is_empty() {
            Box::pin(prepared.execute(&self.project, &self.fleet, self.conditions.events)).await?;
        }
        self.report.add(prepared);
        Ok(())
    }

    /// Takes in what a plan has done to the inventory and the machines.
    async fn refresh(&mut self) -> Result<()> {
        (self.project, self.fleet) = relisted(&self.project.saved()?, &self.fleet).await?;
        Ok(())
    }
}

impl Report {
    /// Corrects an error that speaks only of its own plan, where earlier plans have made or deleted machines.
    fn qualify(&self, halt: Halt) -> Halt {
        let Halt::Failed(mut error) = halt else { return halt };
        let done = self.plan.machine_actions().filter_map(|action| match action {
            MachineAction::Create { name, .. } => Some(format!("made {name}")),
            MachineAction::Delete(machine) => Some(format!("deleted {}", machine.name)),
            MachineAction::Await { .. } => None,
        });
        let done = Vec::from_iter(done).join(", ");
        if !done.is_empty() {
            error.message = error.message.replace("; nothing was changed", "").replace("any change", "the next plan");
            error.evidence.retain(|line| line != "nothing was changed");
            error = error.evidence(format!("before this, the run {done}"));
        }
        Halt::Failed(error)
    }

    fn add(&mut self, mut prepared: Prepared) {
        self.plan.notes.append(&mut prepared.plan.notes);
        self.plan.append(prepared.plan);
        (self.silent, self.has_unfit) = (prepared.silent, prepared.has_unfit);
    }
}

/// The project with the machines that there are now, and connections to them.
async fn relisted<F: Fleet>(project: &Project, fleet: &F) -> Result<(Project, F)> {
    let project = fleet.relist(project).await?;
    // A machine that refused the login while it was starting may take it now.
    let again = BTreeSet::from_iter(project.inventory.hosts.iter().filter(|it| it.machine.is_some()).map(Host::id));
    let fleet = fleet.dial(&project.inventory, &again).await;
    Ok((project, fleet))
}
