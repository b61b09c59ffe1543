//! `kpush init`: writes a first inventory, never over an existing file, and keeps secrets out of git.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _, Write as _};
use std::path::Path;

use clap::Args;
use serde_json::json;

use super::{Outcome, unwritable};
use crate::artifact::Wish;
use crate::components::profile;
use crate::error::{Error, Result};
use crate::inventory::{self, Access, Profile, Source, starter};
use crate::playbook::release::{self, Release};
use crate::ui::Ui;

/// The `.gitignore` patterns for the backups and kubeconfigs that kpush writes, under the names that the docs use.
const IGNORED: [&str; 4] = ["*.backup", "*.backup.age", "kubeconfig", "*.kubeconfig"];

#[derive(Args)]
pub struct Init {
    /// The cluster's name
    #[arg(long, default_value = "kubernetes")]
    name: String,
    /// An exact Kubernetes release; or a minor, such as 1.36, or `stable`, which are looked up
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Wish>,
    /// `hardened` follows the CIS Kubernetes Benchmark
    #[arg(long, default_value = "default", value_parser = ["default", "hardened"])]
    profile: String,
    /// A server that stands in for every upstream site
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
    /// A master; give one, three or five
    #[arg(long, value_delimiter = ',', value_name = "[NAME=]ADDRESS")]
    master: Vec<String>,
    /// A worker; with none, the masters run pods
    #[arg(long, value_delimiter = ',', value_name = "[NAME=]ADDRESS", requires = "master")]
    worker: Vec<String>,
}

impl Init {
    pub async fn run(self, file: &Path, ui: &Ui) -> Result<Outcome> {
        let id = draw_id()?;
        let profile = if self.profile == "hardened" { Profile::Hardened } else { Profile::Default };
        let starter = |kubernetes| {
            let text = starter(&self.name, &id, (kubernetes, profile), &self.master, &self.worker);
            let mirror = self.mirror.iter().map(|url| format!("mirror = {}\n\n", toml_edit::Value::from(url.trim())));
            String::from_iter(mirror.chain([text]))
        };
        // Validate the arguments with a stand-in version first, so that a mistake is reported before any network
        // request.
        let suggested = release::suggested();
        let mirror = inventory::parse(starter(&suggested).as_bytes(), "the new inventory")?.mirror;
        let access = Access { mirror: mirror.map(|mirror| mirror.url), ..Access::default() };
        let wish = self.kubernetes.clone().unwrap_or(Wish::Exact(suggested.clone()));
        let kubernetes = wish.resolve(Some(&Source::Upstream), &access, &ui.events).await?;
        Release::check(&kubernetes)?;
        profile::check_release(profile, &kubernetes)?;
        let text = starter(&kubernetes);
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
        ui.result(&json!({ "inventory": file, "kubernetes": kubernetes }), || {
            format!("Wrote {}, with Kubernetes {kubernetes}. {next} `kpush plan` or `kpush up`.\n", file.display())
        })?;
        Ok(Outcome::Done)
    }
}

/// A `cluster.id` of six lower-case letters and digits.
fn draw_id() -> Result<String> {
    let mut random = [0; 8];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| Error::failed("this machine gives no random numbers"))?;
    let number = u64::from_le_bytes(random);
    Ok((0..6).filter_map(|place| char::from_digit((number / 36_u64.pow(place) % 36) as u32, 36)).collect())
}

/// Appends the `IGNORED` patterns to a `.gitignore`, except those that it already has or negates with `!`.
pub(super) fn ignore_secrets(path: &Path) -> io::Result<()> {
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
