//! `kpush validate`

use time::OffsetDateTime;

use super::Outcome;
use crate::converge::{Project, offline};
use crate::error::Result;
use crate::inventory::Role;
use crate::plan::Scope;
use crate::ui::{Ui, count};

pub fn run(project: &Project, ui: &Ui) -> Result<Outcome> {
    offline::compiled(project, &Scope::default(), &project.documents, OffsetDateTime::now_utc())?;
    project.notes().into_iter().for_each(|note| ui.events.warn(note));
    let inventory = &project.inventory;
    let masters = inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    ui.result(inventory, || {
        let (masters, workers) = (count(masters, "master"), count(inventory.hosts.len() - masters, "worker"));
        format!(
            "Cluster {} is valid: Kubernetes {} on {masters} and {workers}.\n",
            inventory.cluster.name, inventory.cluster.kubernetes
        )
    })?;
    Ok(Outcome::Done)
}
