//! `kpush up`, and the way in which every command that changes hosts runs its plan.

use std::time::Instant;

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::flags::Converging;
use super::{Global, Outcome, connect};
use crate::converge::{self, Prepared, Project};
use crate::error::{Error, Result};
use crate::execute::Remote;
use crate::names::Digest;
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
        let fleet = connect(project, ui).await;
        let prepared =
            converge::prepare(project, &fleet, &self.converging.options(), OffsetDateTime::now_utc(), &ui.events)
                .await?;
        if let Some(expected) = self.expect.filter(|expected| *expected != prepared.plan.view().digest) {
            return Err(Error::failed("the plan is not the expected one")
                .evidence(format!("expected: {expected}\nplanned:  {}", prepared.plan.view().digest))
                .help("the inventory or the hosts have changed: look at `kpush plan` again"));
        }
        let outcome = approve(&prepared, global, ui)?;
        carry_out(&prepared, project, &fleet, ui).await.map(|()| outcome)
    }
}

/// Shows the plan's notes and the hosts that it leaves out, which make the outcome a degraded one.
pub fn warn(prepared: &Prepared, ui: &Ui) -> Outcome {
    prepared.plan.notes.iter().for_each(|note| ui.events.warn(note));
    prepared.silent.iter().for_each(|error| ui.events.warn(format!("{}; it is left for a later run", error.message)));
    if prepared.silent.is_empty() { Outcome::Done } else { Outcome::Degraded }
}

pub fn approve(prepared: &Prepared, global: &Global, ui: &Ui) -> Result<Outcome> {
    let plan = &prepared.plan;
    if !plan.disrupts() || global.yes {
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

pub async fn carry_out(prepared: &Prepared, project: &Project, fleet: &Remote, ui: &Ui) -> Result<()> {
    let (plan, began) = (&prepared.plan, Instant::now());
    if !plan.is_empty() {
        prepared.execute(project, fleet, &ui.events).await?;
    }
    let unreachable: Vec<&String> = prepared.silent.iter().map(|error| &error.message).collect();
    let view = plan.view();
    let summary = json!({ "changed": !plan.is_empty(), "digest": view.digest, "steps": view.steps, "notes": view.notes, "unreachable": unreachable });
    ui.result(&summary, || match plan.is_empty() {
        true => "Nothing to change.\n".to_owned(),
        false => format!("Done: {} in {:.0} s.\n", ui::plan::size(plan), began.elapsed().as_secs_f32()),
    })
}
