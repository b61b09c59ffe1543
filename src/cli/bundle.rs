//! `kpush bundle`

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use time::OffsetDateTime;

use super::Outcome;
use crate::artifact::Index;
use crate::converge::Project;
use crate::converge::bundle::bundle;
use crate::error::Result;
use crate::names::Arch;
use crate::ui::Ui;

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
        // With KPUSH_BUNDLE set for the other commands, this is still how that file is made.
        project.sourcing.bundle = None;
        let arches = self.arch.iter().copied().collect();
        let (index, size) = bundle(&project, &arches, &self.out, OffsetDateTime::now_utc(), &ui.events).await?;
        let packed = Packed { out: self.out.display().to_string(), size, index };
        ui.result(&packed, || packed.text())?;
        Ok(Outcome::Done)
    }
}

impl Packed {
    fn text(&self) -> String {
        let Index { artifacts, images, files, packages } = &self.index;
        let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(" ");
        let mut text = format!("Wrote {} ({} MB):\n", self.out, self.size.div_ceil(1_000_000));
        for artifact in artifacts {
            let version = artifact.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
            text += &format!("  {}{version} ({})\n", artifact.artifact, artifact.arch);
        }
        text.extend(images.iter().map(|image| format!("  {} ({})\n", image.image, image.arch)));
        for file in files {
            text += &format!("  {}\n", file.path.display());
            text.extend(file.images.iter().map(|image| format!("    {image}\n")));
        }
        text += "Hosts need these packages, or a repository that has them:\n";
        text + &format!("  apt: {}\n  dnf: {}\n", list(&packages.apt), list(&packages.dnf))
    }
}
