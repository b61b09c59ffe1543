//! `kpush up`, and the way in which every command that changes hosts runs its plan.

use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use time::OffsetDateTime;

use super::flags::Converging;
use super::patience::Patience;
use super::{Global, Outcome, connect};
use crate::converge::{self, Options, Prepared, Project};
use crate::error::{Error, Kind, Result};
use crate::execute::Remote;
use crate::names::Digest;
use crate::plan::{PlanView, StepView};
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Up {
    /// Refuse any plan but the one with this digest
    #[arg(long, value_name = "DIGEST")]
    expect: Option<Digest>,
    #[command(flatten)]
    converging: Converging,
}

impl Up {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let terms = Terms { expect: self.expect, ..global.terms() };
        Ok(converge(project, &connect(project, ui).await, &self.converging.options(), &terms, ui).await?)
    }
}

/// On what terms a plan is carried out.
pub struct Terms {
    pub approval: Approval,
    pub expect: Option<Digest>,
    pub lock_timeout: Duration,
}

/// For a plan that disrupts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Approval {
    Ask,
    Given,
}

pub enum Stopped {
    Unstarted(Error),
    Midway(Error),
}

impl From<Error> for Stopped {
    fn from(error: Error) -> Self {
        Self::Unstarted(error)
    }
}

impl From<Stopped> for Error {
    fn from(stopped: Stopped) -> Self {
        let (Stopped::Unstarted(error) | Stopped::Midway(error)) = stopped;
        error
    }
}

/// Plans and runs. While another run has the lock it plans anew each time, as that run changes the hosts.
pub async fn converge(
    project: &Project,
    fleet: &Remote,
    options: &Options,
    terms: &Terms,
    ui: &Ui,
) -> Result<Outcome, Stopped> {
    let mut patience = Patience::new(terms.lock_timeout);
    loop {
        match attempt(project, fleet, options, terms, ui).await {
            Err(Stopped::Unstarted(error)) if patience.waits_out(&error, &ui.events).await => {}
            outcome => return outcome,
        }
    }
}

async fn attempt(
    project: &Project,
    fleet: &Remote,
    options: &Options,
    terms: &Terms,
    ui: &Ui,
) -> Result<Outcome, Stopped> {
    let prepared = converge::prepare(project, fleet, options, OffsetDateTime::now_utc(), &ui.events).await;
    let prepared = converge::lock::explain(project, fleet, prepared).await?;
    prepared.check_lock()?;
    prepared.check_losses()?;
    if let Some(expected) = &terms.expect {
        let planned = prepared.plan.view().digest;
        if planned != *expected {
            let error = Error::failed("the plan is not the expected one")
                .evidence(format!("expected: {expected}\nplanned:  {planned}"));
            return Err(error.help("the inventory or the hosts have changed: look at `kpush plan` again").into());
        }
    }
    let outcome = approve(&prepared, terms.approval, ui)?;
    match carry_out(&prepared, project, fleet, ui).await {
        Ok(()) => Ok(outcome),
        Err(error) if error.kind == Kind::Locked => Err(Stopped::Unstarted(error)),
        Err(error) => Err(Stopped::Midway(error)),
    }
}

/// Shows the plan's notes and the hosts that it leaves out, which make the outcome a degraded one.
pub fn warn(prepared: &Prepared, ui: &Ui) -> Outcome {
    prepared.plan.notes.iter().for_each(|note| ui.events.warn(note));
    for error in &prepared.silent {
        let help = error.help.as_ref().map(|help| format!(" ({help})")).unwrap_or_default();
        ui.events.warn(format!("{}{help}; it is left for a later run", error.message));
    }
    if prepared.silent.is_empty() { Outcome::Done } else { Outcome::Degraded }
}

fn approve(prepared: &Prepared, approval: Approval, ui: &Ui) -> Result<Outcome> {
    let plan = &prepared.plan;
    if !plan.disrupts() || approval == Approval::Given {
        return Ok(warn(prepared, ui));
    }
    ui.tell(&ui::plan::text(plan, ui.detail));
    let outcome = warn(prepared, ui);
    match ui.prompter() {
        Some(prompter) if prompter.confirm("This restarts or removes things that are serving. Go on?") => Ok(outcome),
        Some(_) => Err(Error::failed("stopped before any change")),
        None => Err(Error::failed(
            "the plan restarts or removes things that are serving, and there is no terminal to ask on",
        )
        .help("pass --yes to go on")),
    }
}

#[derive(Serialize)]
struct Summary<'a> {
    changed: bool,
    digest: Digest,
    notes: &'a [String],
    steps: Vec<StepView<'a>>,
    unreachable: Vec<&'a String>,
}

async fn carry_out(prepared: &Prepared, project: &Project, fleet: &Remote, ui: &Ui) -> Result<()> {
    let (plan, began) = (&prepared.plan, Instant::now());
    if !plan.is_empty() {
        prepared.execute(project, fleet, &ui.events).await?;
    }
    let unreachable: Vec<&String> = prepared.silent.iter().map(|error| &error.message).collect();
    let PlanView { digest, notes, steps, .. } = plan.view();
    let summary = Summary { changed: !plan.is_empty(), digest, notes, steps, unreachable };
    ui.result(&summary, || match plan.is_empty() {
        true => "Nothing to change.\n".to_owned(),
        false => format!("Done: {} in {:.0} s.\n", ui::plan::size(plan), began.elapsed().as_secs_f32()),
    })
}
