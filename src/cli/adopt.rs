//! `kpush adopt`: reads a kubeadm cluster, writes an inventory for it, and reports what taking it over would do.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use time::OffsetDateTime;

use super::{Outcome, init, unwritable};
use crate::commands::adopt::Adoption;
use crate::error::{Error, Result};
use crate::host::Remote;
use crate::ui::{self, Ui};

#[derive(Args)]
pub struct Adopt {
    /// One of the masters; the other hosts get the same user and port
    #[arg(value_name = "[USER@]MASTER[:PORT]")]
    master: String,
    /// Where SSH reaches a Node, if not at the Node's own address
    #[arg(long, value_delimiter = ',', value_name = "NAME=ADDRESS", value_parser = name_and_address)]
    host: Vec<(String, String)>,
    /// The private key to log in with
    #[arg(long, value_name = "FILE", help_heading = "SSH")]
    key: Option<PathBuf>,
    /// The file of known host keys
    #[arg(long, value_name = "FILE", help_heading = "SSH")]
    known_hosts: Option<PathBuf>,
    /// What to do about a host key that is not yet known
    #[arg(long, value_parser = ["ask", "accept-new", "strict"], help_heading = "SSH")]
    host_keys: Option<String>,
    /// Bastions, as `ssh -J` takes them
    #[arg(long, value_name = "HOSTS", help_heading = "SSH")]
    jump: Option<String>,
}

impl Adopt {
    pub async fn run(self, file: &Path, ui: &Ui) -> Result<Outcome> {
        let (key, known_hosts) = (from_anywhere(self.key)?, from_anywhere(self.known_hosts)?);
        let ssh = json!({ "key": key, "known_hosts": known_hosts, "host_keys": self.host_keys, "jump": self.jump });
        let addresses = self.host.into_iter().collect();
        let adoption = Adoption { file: file.to_owned(), master: self.master, ssh, addresses };
        let first = adoption.first_inventory()?;
        let fleet = Remote::connect(&first, PathBuf::from("."), ui.prompter(), &ui.events).await;
        let adopted = adoption.run((&first, &fleet), OffsetDateTime::now_utc(), &ui.events).await?;
        let ignore = file.with_file_name(".gitignore");
        init::ignore_secrets(&ignore).map_err(|error| unwritable(&ignore, &error))?;
        ui.result(&adopted, || ui::adopt::text(&adopted, ui::Fit::of(&std::io::stdout())))?;
        Ok(Outcome::Done)
    }
}

fn name_and_address(text: &str) -> Result<(String, String), &'static str> {
    let (name, address) = text.split_once('=').ok_or("write the Node's name, `=` and the address")?;
    if address.contains('=') {
        return Err("an address has no `=`");
    }
    Ok((name.trim().to_lowercase(), address.trim().to_owned()))
}

/// The path as the inventory needs it, in which a relative one would start from another folder.
fn from_anywhere(path: Option<PathBuf>) -> Result<Option<String>> {
    let Some(path) = path else { return Ok(None) };
    let whole = if path.starts_with("~") { Some(path.clone()) } else { std::path::absolute(&path).ok() };
    let text = whole.and_then(|whole| whole.into_os_string().into_string().ok());
    text.map(Some).ok_or_else(|| Error::input(format!("{path:?} is no path that an inventory can hold")))
}
