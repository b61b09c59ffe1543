//! `kpush check`: tests the cluster, and turns the verdict into an exit status.

use std::time::Duration;

use clap::Args;

use super::{Outcome, connect};
use crate::benchmark::Status;
use crate::commands::check::{State, check};
use crate::commands::security;
use crate::error::Result;
use crate::project::Project;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Check {
    /// How long traffic that fails is tried again
    #[arg(long, default_value = "20s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    timeout: Duration,
    /// Judge what runs by the CIS Kubernetes Benchmark instead
    #[arg(long, conflicts_with = "timeout")]
    security: bool,
}

impl Check {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        if self.security {
            return security(project, ui).await;
        }
        let report = check(project, &connect(project, ui).await, self.timeout, &ui.events).await?;
        ui.result(&report, || ui::Fit::of(&std::io::stdout()).lines(&ui::check::text(&report)))?;
        Ok(match report.state {
            State::Healthy => Outcome::Done,
            State::Degraded => Outcome::Degraded,
            State::Broken => Outcome::Broken,
        })
    }
}

async fn security(project: &Project, ui: &Ui) -> Result<Outcome> {
    let report = security::check(project, &connect(project, ui).await, &ui.events).await?;
    ui.result(&report, || ui::Fit::of(&std::io::stdout()).lines(&ui::security::text(&report, ui.detail)))?;
    Ok(match report.controls.iter().map(|control| control.status).max() {
        Some(Status::Fail) => Outcome::Broken,
        Some(Status::Unknown) => Outcome::Degraded,
        _ => Outcome::Done,
    })
}
