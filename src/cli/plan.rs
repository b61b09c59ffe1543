//! `kpush plan`: shows what `up` would do, without taking the lock or changing a host.

use clap::Args;
use time::OffsetDateTime;

use super::flags::Converging;
use super::{Outcome, connect, machines, up};
use crate::error::Result;
use crate::pipeline::{self, Blocked, Commands, Options};
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Plan {
    /// Exit with status 3 when there is something to change
    #[arg(long)]
    exit_code: bool,
    /// Do not run the checks of your playbooks' commands, and plan none of those commands
    #[arg(long)]
    no_checks: bool,
    /// `markdown` fits a comment on a pull request
    #[arg(long, default_value = "text", conflicts_with = "json")]
    format: up::Layout,
    #[command(flatten)]
    converging: Converging,
}

impl Plan {
    pub async fn run(self, project: Project, ui: &Ui) -> Result<Outcome> {
        let mut options = Options { blocked: Blocked::Shown, ..self.converging.options() };
        if self.no_checks {
            options.commands = Commands::Skip;
        }
        let fleet = connect(&project, ui).await;
        let prepared = match project.inventory.machines.is_empty() || options.overrides.adopt {
            true => pipeline::prepare(&project, &fleet, &options, OffsetDateTime::now_utc(), &ui.events).await?,
            false => machines::first_plan(project, fleet, options, ui).await?,
        };
        let outcome = up::show(&prepared, "`kpush up`", self.format, ui)?;
        let pending = !prepared.plan.is_empty() || !prepared.plan.unlisted.is_empty();
        Ok(if self.exit_code && pending && !matches!(outcome, Outcome::Broken) { Outcome::Pending } else { outcome })
    }
}
