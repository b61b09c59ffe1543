//! `kpush fetch`: downloads and pins the artifacts, and copies them to `--out` if that is given.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt as _;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{Outcome, unwritable};
use crate::commands::fetch::{Fetched, fetch};
use crate::error::Result;
use crate::names::Arch;
use crate::project::Project;
use crate::ui::Ui;

#[derive(Args)]
pub struct Fetch {
    /// The hosts' architectures: amd64, arm64 or both
    #[arg(long, value_delimiter = ',', default_value = "amd64")]
    arch: Vec<Arch>,
    /// Also copy each program to DIR/<arch>/<artifact>/
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Forget this artifact's pins, and pin what its source has now; `images` are pinned by the next `bundle`
    #[arg(long, value_delimiter = ',', value_name = "ARTIFACT")]
    repin: Vec<String>,
}

impl Fetch {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let mut files = fetch(project, &self.arch.iter().copied().collect(), &self.repin, &ui.events).await?;
        for file in &mut files {
            let Some(out) = &self.out else { break };
            let folder = out.join(file.arch.to_string()).join(&file.artifact);
            let copy = folder.join(&file.file);
            // Write under a temporary name first, as the source may be the very file that is being replaced.
            let write = || {
                fs::create_dir_all(&folder)?;
                let mut new = crate::atomic::create(&copy, 0o600)?;
                io::copy(&mut File::open(&file.path)?, new.as_file_mut())?;
                new.set_permissions(Permissions::from_mode(0o755))?;
                new.commit()
            };
            write().map_err(|error| unwritable(&copy, &error))?;
            file.path = copy;
        }
        let line = |file: &Fetched| format!("{}  {}/{}/{}\n", file.sha256, file.arch, file.artifact, file.file);
        ui.result(&json!({ "files": files }), || files.iter().map(line).collect())?;
        Ok(Outcome::Done)
    }
}
