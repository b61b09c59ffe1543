//! `kpush exec`: runs a command on many hosts, dialling only those that may be within the limit, and the masters,
//! which log it.

use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::Outcome;
use super::flags::Limit;
use crate::commands::exec::{self, Ending, Group};
use crate::error::Result;
use crate::host::Remote;
use crate::inventory::Role;
use crate::names::command_line;
use crate::pipeline;
use crate::project::Project;
use crate::state::runs;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    limit: Limit,
    /// Stop the command after this long
    #[arg(long, default_value = "1m", value_parser = timeout, value_name = "DURATION")]
    timeout: Duration,
    /// After `--`: a program and its arguments, or one word of shell text
    #[arg(required = true, last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sane = (Duration::from_secs(1)..=Duration::from_hours(24)).contains(&timeout);
    if sane { Ok(timeout) } else { Err("use from 1s to 24h".to_owned()) }
}

impl Exec {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let command = match &self.command[..] {
            [text] => text.clone(),
            words => command_line(words),
        };
        let scope = self.limit.scope();
        let candidates = exec::candidates(&project.inventory, &scope)?;
        let mut dialled = project.inventory.clone();
        dialled
            .hosts
            .retain(|host| host.role == Role::Master || candidates.hosts.iter().any(|it| it.id() == host.id()));
        let fleet = Remote::connect(&dialled, project.folder.clone(), ui.prompter(), &ui.events).await;
        let hosts = exec::choose(&candidates, &fleet, &scope).await?;
        ui.events.status(format!("running on {}", ui::count(hosts.len(), "host")));
        let work = exec::exec(&fleet, &hosts, &command, self.timeout);
        let result = |groups: &Vec<Group>| match outcome(groups) {
            Outcome::Broken => runs::Ending::Failed,
            _ => runs::Ending::Succeeded,
        };
        let groups = pipeline::runs::without_lock(&dialled, &fleet, &ui.events, work, result).await;
        ui.result(&json!({ "groups": groups }), || ui::exec::text(&groups))?;
        Ok(outcome(&groups))
    }
}

fn outcome(groups: &[Group]) -> Outcome {
    let (silent, answered): (Vec<&Group>, Vec<&Group>) =
        groups.iter().partition(|group| group.outcome == Ending::Unreachable);
    if answered.is_empty() || answered.iter().any(|group| group.status != Some(0)) {
        Outcome::Broken
    } else if silent.is_empty() {
        Outcome::Done
    } else {
        Outcome::Degraded
    }
}
