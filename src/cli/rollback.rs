//! `kpush rollback`: rolls a component back to the build that the record has for it.

use clap::Args;

use super::flags::Draining;
use super::upgrade::roll;
use super::{Global, Outcome, connect};
use crate::commands::upgrade;
use crate::error::Result;
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Rollback {
    /// criproxy, kubernetes, etcd, containerd, cri-dockerd, or any other artifact
    component: String,
    #[command(flatten)]
    draining: Draining,
}

impl Rollback {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let component = self.component.to_lowercase();
        let fleet = connect(project, ui).await;
        let (edited, mut options) = upgrade::rollback(project, &fleet, &component, &ui.events).await?;
        options.drain = self.draining.drain();
        roll(&edited, &fleet, &component, &options, global, ui).await
    }
}
