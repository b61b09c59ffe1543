//! `kpush unlock`: breaks another run's lock, and says whose it was.

use serde_json::json;

use super::{Outcome, connect};
use crate::error::Result;
use crate::pipeline::lock;
use crate::project::Project;
use crate::ui::Ui;

pub async fn run(project: &Project, ui: &Ui) -> Result<Outcome> {
    let holders = lock::unlock(project, &connect(project, ui).await, &ui.events).await?;
    ui.result(&json!({ "broken": holders }), || match holders.is_empty() {
        true => "Nobody holds the lock.\n".to_owned(),
        false => holders.iter().map(|holder| format!("Broke the lock of {holder}.\n")).collect(),
    })?;
    Ok(Outcome::Done)
}
