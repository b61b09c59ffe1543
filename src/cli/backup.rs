//! `kpush backup`

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::patience::Patience;
use super::{Global, Outcome, connect};
use crate::converge::Project;
use crate::converge::backup::{self, Taken};
use crate::error::Result;
use crate::ui::Ui;

#[derive(Args)]
pub struct Backup {
    /// The file to write, which must not exist; it holds all of the cluster's secrets
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Backup {
    pub async fn run(self, project: &Project, global: &Global, ui: &Ui) -> Result<Outcome> {
        let (fleet, mut patience) = (connect(project, ui).await, Patience::new(global.lock_timeout));
        let Taken { backup, master, quorum } = loop {
            match backup::take(project, &fleet, &self.out, OffsetDateTime::now_utc(), &ui.events).await {
                Err(error) if patience.waits_out(&error, &ui.events).await => {}
                outcome => break outcome?,
            }
        };
        if !quorum {
            ui.events.warn(format!("etcd has no quorum, so the snapshot from {master} may lack the last writes"));
        }
        let (out, manifest) = (self.out.display().to_string(), &backup.manifest);
        let summary = json!({
            "out": out,
            "cluster": manifest.cluster,
            "taken": manifest.taken,
            "master": master,
            "quorum": quorum,
            "snapshot_bytes": backup.snapshot.size,
        });
        ui.result(&summary, || {
            let megabytes = backup.snapshot.size as f64 / 1e6;
            format!("Wrote and verified {out}, with {megabytes:.1} MB from {master}. It holds all of the cluster's secrets.\n")
        })?;
        Ok(if quorum { Outcome::Done } else { Outcome::Degraded })
    }
}
