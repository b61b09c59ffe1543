//! Lists, creates and deletes machines, through a program on the operator's machine. It knows nothing of a cluster: a
//! mark is only text here.

mod command;
mod public_keys;
mod tool;
mod user_data;
mod vsphere;

#[cfg(test)]
mod tests;

use std::path::Path;

use serde::Deserialize;
use tokio::sync::Semaphore;

use self::tool::Tool;
use self::vsphere::Govc;
use crate::error::{Error, Result};
use crate::inventory::{MachineGroup, Provider};
use crate::names::{is_dns_label, is_word};
use crate::program::PATIENCE;

/// How many machines are made or deleted at once. Clouds limit their callers, and each one costs a process here.
static AT_ONCE: Semaphore = Semaphore::const_new(10);

/// A machine as its provider lists it. Nothing here has been checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Listed {
    pub name: String,
    /// The mark that it got at creation, or nothing if it is a stranger's.
    pub mark: Option<String>,
    /// What tells it from an earlier machine of the same name.
    pub id: Option<String>,
    /// Where SSH goes, as `[USER@]ADDRESS[:PORT]`. A machine that is off, or still starting, has none.
    pub address: Option<String>,
    pub node_ip: Option<String>,
    /// The private key to log in with, if the provider makes one.
    pub key: Option<String>,
    /// Its SSH host keys, each as `TYPE BASE64`, if the provider can tell them.
    pub host_keys: Option<Vec<String>>,
}

/// Reports what is wrong with the group's settings, as far as that shows without asking the provider.
pub fn check(group: &MachineGroup, folder: &Path) -> Result<()> {
    if group.machines.provider == Provider::Vsphere {
        Govc::new(&Tool::new(group, folder))?;
    }
    public_keys::read(group, folder).map(drop)
}

/// The machines whose names begin with `prefix`, and perhaps others. `folder` is the inventory's.
pub async fn list(group: &MachineGroup, folder: &Path, prefix: &str) -> Result<Vec<Listed>> {
    let tool = Tool::new(group, folder);
    match group.machines.provider {
        Provider::Command => command::list(&tool, prefix).await,
        Provider::Vsphere => {
            let late = |_| {
                Error::failed(format!("govc did not list the machines within {}", humantime::format_duration(PATIENCE)))
            };
            tokio::time::timeout(PATIENCE, vsphere::list(&Govc::new(&tool)?, prefix)).await.map_err(late)?
        }
    }
}

/// Makes a machine with this name and mark, or finishes the one that has both. It does not wait for it to start.
pub async fn create(group: &MachineGroup, folder: &Path, name: &str, mark: &str) -> Result<()> {
    let (tool, machine) = (Tool::new(group, folder), Marked::new(name, mark)?);
    let keys = public_keys::read(group, folder)?;
    in_turn(group, machine, async {
        match group.machines.provider {
            Provider::Command => command::create(&tool, machine, &keys).await,
            Provider::Vsphere => vsphere::create(&Govc::new(&tool)?, machine, &keys).await,
        }
    })
    .await
}

/// Deletes the machine with this name and mark, and its disk. One that has gone already is no error.
pub async fn delete(group: &MachineGroup, folder: &Path, name: &str, mark: &str) -> Result<()> {
    let (tool, machine) = (Tool::new(group, folder), Marked::new(name, mark)?);
    in_turn(group, machine, async {
        match group.machines.provider {
            Provider::Command => command::delete(&tool, machine).await,
            Provider::Vsphere => vsphere::delete(&Govc::new(&tool)?, machine).await,
        }
    })
    .await
}

/// Does the work once fewer than [`AT_ONCE`] others do. The group's `timeout` counts from then.
async fn in_turn(group: &MachineGroup, machine: Marked<'_>, work: impl Future<Output = Result<()>>) -> Result<()> {
    let _turn = AT_ONCE.acquire().await;
    let limit = group.machines.timeout;
    let late = |_| {
        Error::failed(format!("the provider did not finish within {}", humantime::format_duration(limit)))
            .help("run the command again, which goes on from there, or raise `timeout` under `machines`")
    };
    tokio::time::timeout(limit, work).await.map_err(late).flatten().map_err(|error| error.at(machine.name))
}

/// A machine's name and mark, neither of which can be taken for a flag, a pattern or a path.
#[derive(Clone, Copy)]
struct Marked<'a> {
    name: &'a str,
    mark: &'a str,
}

impl<'a> Marked<'a> {
    fn new(name: &'a str, mark: &'a str) -> Result<Self> {
        if !is_dns_label(name) || !is_word(mark, "/._-") || mark.len() > 250 {
            return Err(Error::failed(format!("no machine can have the name {name:?} and the mark {mark:?}")));
        }
        Ok(Self { name, mark })
    }

    /// Fails unless `mark`, which a machine of this name has, is this one's.
    fn claim(self, mark: Option<&str>) -> Result<()> {
        if mark == Some(self.mark) {
            return Ok(());
        }
        Err(Error::failed("a machine of this name has another mark, or none, so kpush leaves it alone")
            .help("rename or delete that machine yourself"))
    }
}
