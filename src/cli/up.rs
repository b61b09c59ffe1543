//! `kpush up`, and the sequence that every command that changes hosts shares: plan, check, ask, execute. A plan that
//! disrupts never runs without approval.

use std::io::{self, IsTerminal as _};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use serde::Serialize;
use time::OffsetDateTime;

use super::flags::Converging;
use super::{Global, Outcome, connect, machines, series};
use crate::commands::lock_wait::LockWait;
use crate::error::{Code, Error, Kind, Result};
use crate::host::Remote;
use crate::names::Digest;
use crate::pipeline::{self, Blocked, Options, Prepared};
use crate::plan::{Plan, PlanView, StepView};
use crate::project::Project;
use crate::timeline::Spent;
use crate::ui::{self, Detail, Fit, Ui};

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    converging: Converging,
}

impl Up {
    pub async fn run(self, project: Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (fleet, options, terms) = (connect(&project, ui).await, self.converging.options(), global.terms());
        if options.overrides.adopt {
            return series::run(&project, &fleet, options, terms, ui).await;
        }
        if project.inventory.machines.is_empty() {
            return Ok(converge(&project, &fleet, &options, &terms, ui).await?);
        }
        Ok(machines::run((project, fleet), options, &terms, ui, async |run| run.up().await).await?.outcome)
    }
}

/// How a plan is printed.
#[derive(Clone, Copy, ValueEnum)]
pub enum Layout {
    Text,
    Markdown,
}

/// The conditions for executing a plan, from `--yes`, `--dry-run`, `--expect` and `--lock-timeout`.
pub struct Terms {
    pub approval: Approval,
    pub expect: Option<Digest>,
    pub lock_timeout: Duration,
}

/// Whether the operator has agreed to the plan in advance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Approval {
    /// Ask on the terminal if the plan disrupts anything.
    Ask,
    Given,
    /// The plan is only shown.
    Withheld,
}

/// A run's error, with whether it came before execution began or midway, when hosts may have changed.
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

/// How a run ended that did not fail.
pub struct Finished {
    pub outcome: Outcome,
    /// Whether it left out a host that answered, so that trying again later may get further.
    pub has_unfit: bool,
}

/// Plans and executes a run, as `finish` does, for a command that needs only its exit status.
pub async fn converge(
    project: &Project,
    fleet: &Remote,
    options: &Options,
    terms: &Terms,
    ui: &Ui,
) -> Result<Outcome, Stopped> {
    Ok(finish(project, fleet, options, terms, ui).await?.outcome)
}

/// Plans and executes a run. While another run holds the lock it waits and plans again, as that run changes the hosts.
pub async fn finish(
    project: &Project,
    fleet: &Remote,
    options: &Options,
    terms: &Terms,
    ui: &Ui,
) -> Result<Finished, Stopped> {
    let mut lock_wait = LockWait::new(terms.lock_timeout);
    loop {
        match attempt(project, fleet, options, terms, ui).await {
            Err(Stopped::Unstarted(error)) if lock_wait.waits_out(&error, &ui.events).await => {}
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
) -> Result<Finished, Stopped> {
    let blocked = if terms.approval == Approval::Withheld { Blocked::Shown } else { Blocked::Refused };
    let options = &Options { blocked, ..options.clone() };
    let prepared = pipeline::prepare(project, fleet, options, OffsetDateTime::now_utc(), &ui.events).await;
    let mut prepared = pipeline::lock::explain(project, fleet, prepared).await?;
    let has_unfit = prepared.has_unfit;
    if terms.approval == Approval::Withheld {
        return Ok(Finished { outcome: show(&prepared, "the run", Layout::Text, ui)?, has_unfit });
    }
    prepared.check_lock()?;
    if !prepared.plan.is_empty() && !project.inventory.machines.is_empty() {
        // This command cannot start over by itself, as it has worked out its hosts and its edit from the earlier list.
        pipeline::machines::check_listing(project, fleet).await.map_err(Error::without_waiting)?;
        project.check_current()?;
    }
    if let Some(expected) = &terms.expect {
        prepared.expect(expected, project, options, &ui.events)?;
    }
    prepared.check_losses()?;
    let outcome = approve(&prepared, terms.approval, ui)?;
    match carry_out(&prepared, project, fleet, ui).await {
        Ok(()) => Ok(Finished { outcome, has_unfit }),
        Err(error) if error.kind == Kind::Locked => Err(Stopped::Unstarted(error)),
        Err(error) => Err(Stopped::Midway(error)),
    }
}

/// Prints a plan without executing it. `runner` names what would execute it, for the warning that it would be refused.
pub fn show(prepared: &Prepared, runner: &str, layout: Layout, ui: &Ui) -> Result<Outcome> {
    #[derive(Serialize)]
    struct Shown<'a> {
        #[serde(flatten, serialize_with = "viewed")]
        plan: &'a Plan,
        unreachable: &'a [String],
        blockers: &'a [Error],
    }
    /// Only `--json` needs the whole view at once.
    fn viewed<S: serde::Serializer>(plan: &Plan, serializer: S) -> Result<S::Ok, S::Error> {
        plan.view().serialize(serializer)
    }
    let (plan, outcome) = (&prepared.plan, warn(prepared, ui));
    let blockers = plan.blockers.iter().flat_map(|first| [first].into_iter().chain(&first.others)).map(|blocker| {
        let parts = [&blocker.message].into_iter().chain(&blocker.evidence).chain(&blocker.help);
        Vec::from_iter(parts.map(String::as_str)).join("; ")
    });
    let losses = prepared.check_losses().err().map(|it| it.help.unwrap_or(it.message));
    let refusal = Vec::from_iter(blockers.chain(losses).map(|why| format!("{runner} would refuse this plan: {why}")));
    refusal.iter().for_each(|refusal| ui.events.warn(refusal));
    let unreachable = &Vec::from_iter(prepared.silent.iter().map(|error| error.message.clone()));
    // The files of a whole new cluster would fill a terminal many times over.
    let is_brief = plan.is_first && ui.detail == Detail::Normal && io::stdout().is_terminal();
    let detail = if is_brief { Detail::Brief } else { ui.detail };
    ui.result(&Shown { plan, unreachable, blockers: &plan.blockers }, || match layout {
        Layout::Text => ui::plan::with_summary(plan, detail, Fit::of(&io::stdout())),
        Layout::Markdown => {
            let left_out = unreachable.iter().map(|message| format!("{message}; it is left for a later run"));
            ui::markdown::text(plan, refusal.into_iter().chain(left_out).chain(plan.notes.iter().cloned()))
        }
    })?;
    // A host in maintenance changes no exit status, although it takes up room.
    let is_expected = |blocker: &Error| blocker.code == Code::NoRoom && prepared.has_maintenance;
    Ok(if plan.blockers.iter().all(is_expected) { outcome } else { Outcome::Broken })
}

/// Warns of the plan's notes and of the hosts that it leaves out. Returns `Degraded` if it leaves any out.
pub fn warn(prepared: &Prepared, ui: &Ui) -> Outcome {
    prepared.plan.notes.iter().for_each(|note| ui.events.warn(note));
    for error in &prepared.silent {
        let help = error.help.as_ref().map(|help| format!(" ({help})")).unwrap_or_default();
        ui.events.warn(format!("{}{help}; it is left for a later run", error.message));
    }
    if prepared.silent.is_empty() { Outcome::Done } else { Outcome::Degraded }
}

pub fn approve(prepared: &Prepared, approval: Approval, ui: &Ui) -> Result<Outcome> {
    let plan = &prepared.plan;
    if !plan.disrupts() || approval == Approval::Given {
        return Ok(warn(prepared, ui));
    }
    ui.tell(&ui::plan::with_summary(plan, ui.detail, Fit::of(&io::stderr())));
    let outcome = warn(prepared, ui);
    let stakes = ui::stakes::sentence(plan);
    ui.events.timeline.begin("your answer", Spent::Waiting);
    match ui.prompter() {
        Some(prompter) if prompter.confirm(&format!("{stakes} Go on?")) => Ok(outcome),
        Some(_) => Err(Error::failed("stopped before any change").code(Code::NeedsApproval)),
        None => Err(Error::failed(
            "the plan restarts or removes things that are serving, and there is no terminal to ask on",
        )
        .code(Code::NeedsApproval)
        .evidence(stakes)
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
    summarise(plan, None, &prepared.silent, began, ui)
}

/// Prints the result of a run. Where `plan` stands for several, `first` is the digest of the one that was approved.
pub fn summarise(plan: &Plan, first: Option<Digest>, silent: &[Error], began: Instant, ui: &Ui) -> Result<()> {
    let unreachable: Vec<&String> = silent.iter().map(|error| &error.message).collect();
    let PlanView { digest, notes, steps, .. } = plan.view();
    let summary = Summary { changed: !plan.is_empty(), digest: first.unwrap_or(digest), notes, steps, unreachable };
    let next = if plan.is_first { "Next, for kubectl: kpush kubeconfig --merge ~/.kube/config\n" } else { "" };
    ui.result(&summary, || match plan.is_empty() {
        true => "Nothing to change.\n".to_owned(),
        false => format!("Done: {} in {:.0} s.\n{next}", ui::plan::size(plan), began.elapsed().as_secs_f32()),
    })
}
