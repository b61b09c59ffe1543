//! `kpush render`: writes each host's files into a local folder, without touching a host.

use std::fs;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::flags::Selection;
use super::{Outcome, unwritable};
use crate::commands::render;
use crate::error::Result;
use crate::project::Project;
use crate::ui::{Ui, count};

#[derive(Args)]
pub struct Render {
    /// Each host's files go under DIR/<host>/, and the cluster's objects under DIR/_cluster/
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    selection: Selection,
}

impl Render {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let documents = render::documents(project, &ui.events).await?;
        let files = render::files(project, &self.selection.scope(), &documents, OffsetDateTime::now_utc())?;
        for (name, text) in &files {
            let path = self.out.join(name);
            let folder = path.parent().unwrap_or(&self.out);
            fs::create_dir_all(folder)
                .and_then(|()| fs::write(&path, text))
                .map_err(|error| unwritable(&path, &error))?;
        }
        let names: Vec<&String> = files.keys().collect();
        ui.result(&json!({ "out": self.out, "files": names }), || {
            format!("Wrote {} under {}.\n", count(files.len(), "file"), self.out.display())
        })?;
        Ok(Outcome::Done)
    }
}
