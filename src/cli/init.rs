//! `kpush init`

use std::fs::File;
use std::io::{self, ErrorKind, Read as _, Write as _};
use std::path::Path;

use clap::Args;
use semver::Version;
use serde_json::json;

use super::{Outcome, unwritable};
use crate::error::{Error, Result};
use crate::inventory;
use crate::playbook::release::{Release, SUGGESTED};
use crate::ui::Ui;

/// What kpush's commands write that holds secrets, under the names that the docs give it.
const IGNORED: [&str; 4] = ["*.backup", "*.backup.age", "kubeconfig", "*.kubeconfig"];

#[derive(Args)]
pub struct Init {
    /// The cluster's name
    #[arg(long, default_value = "kubernetes")]
    name: String,
    /// The Kubernetes release
    #[arg(long, default_value_t = SUGGESTED, value_parser = inventory::parse_version, value_name = "VERSION")]
    kubernetes: Version,
    /// A master; give one, three or five
    #[arg(long, value_delimiter = ',', value_name = "[NAME=]ADDRESS")]
    master: Vec<String>,
    /// A worker; with none, the masters run pods
    #[arg(long, value_delimiter = ',', value_name = "[NAME=]ADDRESS", requires = "master")]
    worker: Vec<String>,
}

impl Init {
    pub fn run(self, file: &Path, ui: &Ui) -> Result<Outcome> {
        Release::check(&self.kubernetes)?;
        let text = inventory::starter(&self.name, &self.kubernetes, &self.master, &self.worker);
        inventory::parse(text.as_bytes(), "the new inventory")?;
        File::create_new(file).and_then(|mut new| new.write_all(text.as_bytes())).map_err(|error| {
            match error.kind() {
                ErrorKind::AlreadyExists => Error::failed(format!("{} exists already", file.display()))
                    .help("choose another file with --inventory"),
                _ => unwritable(file, &error),
            }
        })?;
        let ignore = file.with_file_name(".gitignore");
        ignore_secrets(&ignore).map_err(|error| unwritable(&ignore, &error))?;
        let next = if self.master.is_empty() { "Put your hosts in it, then run" } else { "Run" };
        ui.result(&json!({ "inventory": file }), || {
            format!("Wrote {}. {next} `kpush plan` or `kpush up`.\n", file.display())
        })?;
        Ok(Outcome::Done)
    }
}

/// Only appends, and leaves out each pattern that the file has already, or has turned off.
fn ignore_secrets(path: &Path) -> io::Result<()> {
    let (mut file, mut bytes) = (File::options().read(true).append(true).create(true).open(path)?, Vec::new());
    file.read_to_end(&mut bytes)?;
    let old = String::from_utf8_lossy(&bytes);
    let is_new = |pattern: &&str| old.lines().all(|line| line.trim().trim_start_matches('!') != *pattern);
    let new: Vec<&str> = IGNORED.into_iter().filter(is_new).collect();
    if new.is_empty() {
        return Ok(());
    }
    let gap = if old.is_empty() || old.ends_with('\n') { "" } else { "\n" };
    writeln!(file, "{gap}# These hold a cluster's secrets.\n{}", new.join("\n"))
}
