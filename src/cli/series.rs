//! Runs a command that is several plans in a row, each made once the one before it has run. The operator is asked once.

use std::time::Instant;

use time::OffsetDateTime;

use super::Outcome;
use super::up::{self, Approval, Layout, Terms};
use crate::commands::lock_wait::LockWait;
use crate::error::{Error, Result};
use crate::host::Remote;
use crate::pipeline::rotation::Progress;
use crate::pipeline::{self, Blocked, Options};
use crate::plan::Plan;
use crate::project::Project;
use crate::ui::Ui;

/// Runs the plans, which the log of runs shows as one.
pub async fn run(project: &Project, fleet: &Remote, options: Options, terms: Terms, ui: &Ui) -> Result<Outcome> {
    let (outcome, closing) = pipeline::runs::as_one(&ui.events, plans(project, fleet, options, terms, ui)).await;
    if let Some(closing) = closing {
        closing.close(&project.inventory, fleet, &ui.events).await;
    }
    outcome
}

async fn plans(project: &Project, fleet: &Remote, mut options: Options, mut terms: Terms, ui: &Ui) -> Result<Outcome> {
    let prepare = async |options: &Options| {
        let prepared = pipeline::prepare(project, fleet, options, OffsetDateTime::now_utc(), &ui.events).await;
        pipeline::lock::explain(project, fleet, prepared).await
    };
    if terms.approval == Approval::Withheld {
        options.blocked = Blocked::Shown;
        return up::show(&prepare(&options).await?, "the run", Layout::Text, ui);
    }
    let (mut lock_wait, began) = (LockWait::new(terms.lock_timeout), Instant::now());
    let mut silent = Vec::new();
    let (mut all, mut first, mut last) = (Plan::default(), None, Progress::Advances);
    while last != Progress::Ends {
        let stage = async {
            let mut prepared = prepare(&options).await?;
            prepared.check_lock()?;
            if last == Progress::CatchesUp && prepared.progress == last {
                return Err(Error::failed("what was just put right is wrong again")
                    .help("--dry-run shows what; stop whatever changes it, and run the command again"));
            }
            if let Some(expected) = terms.expect.as_ref().filter(|_| first.is_none()) {
                prepared.expect(expected, project, &options, &ui.events)?;
            }
            prepared.check_losses()?;
            up::approve(&prepared, terms.approval, ui)?;
            if !prepared.plan.is_empty() {
                prepared.execute(project, fleet, &ui.events).await?;
            }
            Ok(prepared)
        };
        let mut prepared = match stage.await {
            Err(error) if lock_wait.waits_out(&error, &ui.events).await => continue,
            outcome => outcome?,
        };
        if prepared.plan.disrupts() {
            terms.approval = Approval::Given;
        }
        first.get_or_insert_with(|| prepared.plan.digest());
        (last, all.notes) = (prepared.progress, std::mem::take(&mut prepared.plan.notes));
        silent = prepared.silent;
        all.append(prepared.plan);
    }
    up::summarise(&all, first, &silent, began, ui)?;
    Ok(if silent.is_empty() { Outcome::Done } else { Outcome::Degraded })
}
