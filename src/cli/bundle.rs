//! `kpush bundle`: packs every artifact and image into one file, without touching a host.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use time::OffsetDateTime;

use super::{Outcome, archive};
use crate::artifact::Index;
use crate::commands::bundle::bundle;
use crate::error::Result;
use crate::names::Arch;
use crate::project::Project;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Bundle {
    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The hosts' architectures: amd64, arm64 or both
    #[arg(long, value_delimiter = ',', default_value = "amd64")]
    arch: Vec<Arch>,
}

#[derive(Serialize)]
struct Packed {
    out: String,
    size: u64,
    #[serde(flatten)]
    index: Index,
}

impl Bundle {
    pub async fn run(self, mut project: Project, ui: &Ui) -> Result<Outcome> {
        archive::check_replaceable(&self.out, "a bundle", "bundle.json", |file| file)?;
        // Ignore KPUSH_BUNDLE, which may be set for other commands: a bundle is made from the sources, not from itself.
        project.sourcing.bundle = None;
        let arches = self.arch.iter().copied().collect();
        let (index, size) = bundle(&project, &arches, &self.out, OffsetDateTime::now_utc(), &ui.events).await?;
        let packed = Packed { out: self.out.display().to_string(), size, index };
        ui.result(&packed, || ui::bundle::text(&packed.out, packed.size, &packed.index))?;
        Ok(Outcome::Done)
    }
}
