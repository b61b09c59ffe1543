//! `kpush validate`: loads and renders the project, to find mistakes without touching a host.

use serde_json::{Value, json};
use time::OffsetDateTime;

use super::Outcome;
use crate::commands::render;
use crate::error::Result;
use crate::inventory::{Role, url};
use crate::plan::Scope;
use crate::project::Project;
use crate::ui::{Ui, count};

pub fn run(project: &Project, ui: &Ui) -> Result<Outcome> {
    render::rendered(project, &Scope::default(), &project.documents, OffsetDateTime::now_utc())?;
    project.notes().into_iter().for_each(|note| ui.events.warn(note));
    let inventory = &project.inventory;
    let masters = inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    let mut shown = json!(inventory);
    hide_urls(&mut shown);
    ui.result(&shown, || {
        let (masters, workers) = (count(masters, "master"), count(inventory.hosts.len() - masters, "worker"));
        format!(
            "Cluster {} is valid: Kubernetes {} on {masters} and {workers}.\n",
            inventory.cluster.name, inventory.cluster.kubernetes
        )
    })?;
    Ok(Outcome::Done)
}

/// Hides the secret parts of URLs in every string, since a flag or one of `vars` can hold a URL just as a source can.
fn hide_urls(value: &mut Value) {
    match value {
        Value::String(text) => *text = url::hidden(text),
        Value::Array(items) => items.iter_mut().for_each(hide_urls),
        Value::Object(entries) => entries.values_mut().for_each(hide_urls),
        _ => {}
    }
}
