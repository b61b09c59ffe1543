//! `kpush scale`, `replace` and `destroy`, and what they share with `up` where the inventory has machines.

use std::io;
use std::time::Instant;

use clap::Args;
use time::OffsetDateTime;

use super::flags::{ConvergeFlags, Removing};
use super::up::{self, Approval, Finished, Layout, Terms};
use super::{Global, Outcome, connect};
use crate::commands::machines::{Approve, Conditions, Halt, Report, Run};
use crate::error::{Code, Error, Result};
use crate::host::{Provision as _, Remote};
use crate::inventory::Role;
use crate::pipeline::{Options, Prepared, runs};
use crate::plan::{Flag, MachineAction};
use crate::project::Project;
use crate::ui::{self, Fit, Ui};

#[derive(Args)]
pub struct Scale {
    /// A pool that has `machines`, or `masters`
    pool: String,
    /// How many machines it is to have
    #[arg(value_name = "N")]
    count: usize,
    #[command(flatten)]
    removing: Removing,
    #[command(flatten)]
    converge_flags: ConvergeFlags,
}

#[derive(Args)]
pub struct Replace {
    /// One of kpush's machines, a pool of them, or `masters`
    #[arg(value_name = "HOST-OR-POOL")]
    what: String,
    #[command(flatten)]
    removing: Removing,
    #[command(flatten)]
    converge_flags: ConvergeFlags,
}

#[derive(Args)]
pub struct Destroy {
    /// The cluster's name, which is otherwise asked for; --yes does not stand in for it
    #[arg(long)]
    name: Option<String>,
    /// Give up this volume, which is on a machine's own disk
    #[arg(long, value_delimiter = ',', value_name = "KIND/NAME")]
    delete_data: Vec<String>,
}

impl Scale {
    pub async fn run(self, project: Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (options, pool) = (self.removing.add_to(self.converge_flags.options()), self.pool.trim().to_lowercase());
        let fleet = connect(&project, ui).await;
        Ok(run((project, fleet), options, &global.terms(), ui, async |run| run.scale(&pool, self.count).await)
            .await?
            .outcome)
    }
}

impl Replace {
    pub async fn run(self, project: Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (options, what) = (self.removing.add_to(self.converge_flags.options()), self.what.trim().to_lowercase());
        let fleet = connect(&project, ui).await;
        Ok(run((project, fleet), options, &global.terms(), ui, async |run| run.replace(&what).await).await?.outcome)
    }
}

impl Destroy {
    pub async fn run(self, project: Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let name = project.inventory.cluster.name.clone();
        if project.inventory.machines.is_empty() {
            return Err(Error::input("the inventory has no `machines`, so there is none to delete")
                .help("`kpush reset` wipes its hosts"));
        }
        let check = |given: &str| match given.trim().eq_ignore_ascii_case(&name) {
            true => Ok(()),
            false => Err(Error::failed(format!(
                "the cluster's name is {name}, and not {:?}; nothing was changed",
                given.trim()
            ))
            .code(Code::NeedsApproval)),
        };
        self.name.as_deref().map_or(Ok(()), check)?;
        let approve = |prepared: &Prepared| {
            if prepared.plan.is_empty() || self.name.is_some() {
                up::warn(prepared, ui);
                return Ok(());
            }
            ui.tell(&ui::plan::with_summary(&prepared.plan, ui.detail, Fit::of(&io::stderr())));
            up::warn(prepared, ui);
            let question = format!("{} To go on, type the cluster's name", ui::stakes::sentence(&prepared.plan));
            check(&ui.ask(&question).ok_or_else(|| {
                Error::failed("there is no terminal on which to ask for the cluster's name")
                    .code(Code::NeedsApproval)
                    .help("give it with --name")
            })?)
        };
        let mut options = Options::default();
        options.allowed.grant(Flag::DeleteData, &self.delete_data);
        let fleet = connect(&project, ui).await;
        let work = async |run: Run<'_, Remote>| run.destroy().await;
        Ok(run_with((project, fleet), options, (&global.terms(), &approve), ui, work).await?.outcome)
    }
}

/// Runs a command of several plans, and prints one result for all of them.
pub async fn run(
    hosts: (Project, Remote),
    options: Options,
    terms: &Terms,
    ui: &Ui,
    work: impl AsyncFnOnce(Run<'_, Remote>) -> Result<Report, Halt>,
) -> Result<Finished> {
    run_with(hosts, options, (terms, &|prepared| approve(prepared, terms.approval, ui)), ui, work).await
}

async fn run_with(
    (project, fleet): (Project, Remote),
    options: Options,
    (terms, approve): (&Terms, Approve<'_>),
    ui: &Ui,
    work: impl AsyncFnOnce(Run<'_, Remote>) -> Result<Report, Halt>,
) -> Result<Finished> {
    let (began, conditions) = (Instant::now(), conditions(options, terms, approve, ui));
    let (listed, connected) = (project.unedited()?, fleet.shared());
    let finish = async {
        match Box::pin(work(Run::new(project, fleet, &conditions))).await {
            Ok(Report { plan, digest, silent, has_unfit }) => {
                up::summarise(&plan, digest, &silent, began, ui)?;
                Ok(Finished { outcome: if silent.is_empty() { Outcome::Done } else { Outcome::Degraded }, has_unfit })
            }
            Err(Halt::Shown(prepared)) => Ok(Finished {
                outcome: up::show(&prepared, "the run", Layout::Text, ui)?,
                has_unfit: prepared.has_unfit,
            }),
            Err(Halt::Failed(error)) => Err(error),
        }
    };
    let (finished, closing) = runs::as_one(&ui.events, finish).await;
    if let Some(closing) = closing {
        // The masters may be others by now. If they cannot be listed, those from before are the best that is known.
        let mut masters = connected.relist(&listed).await.unwrap_or(listed).inventory.clone();
        masters.hosts.retain(|host| host.role == Role::Master);
        closing.close(&masters, &connected.dial(&masters, &Default::default()).await, &ui.events).await;
    }
    finished
}

/// The first plan of `up`, for `kpush plan`.
pub async fn first_plan(project: Project, fleet: Remote, options: Options, ui: &Ui) -> Result<Prepared> {
    let terms = Terms { approval: Approval::Withheld, expect: None, lock_timeout: Default::default() };
    match Box::pin(Run::new(project, fleet, &conditions(options, &terms, &|_| Ok(()), ui)).up()).await {
        Err(Halt::Shown(prepared)) => Ok(*prepared),
        Err(Halt::Failed(error)) => Err(error),
        Ok(_) => unreachable!("nobody approves a plan here"),
    }
}

fn conditions<'a>(options: Options, terms: &Terms, approve: Approve<'a>, ui: &'a Ui) -> Conditions<'a> {
    Conditions {
        options,
        expect: terms.expect.clone(),
        approve: (terms.approval != Approval::Withheld).then_some(approve),
        lock_timeout: terms.lock_timeout,
        now: &OffsetDateTime::now_utc,
        events: &ui.events,
    }
}

/// Machines cost money, so a plan that makes some is always shown, and whoever is at the terminal is asked.
fn approve(prepared: &Prepared, approval: Approval, ui: &Ui) -> Result<()> {
    let plan = &prepared.plan;
    let made = plan.machine_actions().filter(|action| matches!(action, MachineAction::Create { .. })).count();
    if made == 0 || (plan.disrupts() && approval == Approval::Ask) {
        return up::approve(prepared, approval, ui).map(drop);
    }
    ui.tell(&ui::plan::with_summary(plan, ui.detail, Fit::of(&io::stderr())));
    up::warn(prepared, ui);
    let question = format!("This makes {}. Go on?", ui::count(made, "machine"));
    match ui.prompter().filter(|_| approval == Approval::Ask) {
        Some(prompter) if !prompter.confirm(&question) => {
            Err(Error::failed("stopped before any change").code(Code::NeedsApproval))
        }
        _ => Ok(()),
    }
}
