//! Lists, creates and deletes machines, through a program on the operator's machine. It knows nothing of a cluster: a
//! mark is only text here.

use std::path::Path;

use serde::Deserialize;

use crate::error::Result;
use crate::inventory::MachineGroup;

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

/// The machines whose names begin with `prefix`, and perhaps others. `folder` is the inventory's.
pub async fn list(group: &MachineGroup, folder: &Path, prefix: &str) -> Result<Vec<Listed>> {
    todo!()
}

/// Makes a machine with this name and mark, or finishes the one that has both. It does not wait for it to start.
pub async fn create(group: &MachineGroup, folder: &Path, name: &str, mark: &str) -> Result<()> {
    todo!()
}

/// Deletes the machine with this name and mark, and its disk. One that has gone already is no error.
pub async fn delete(group: &MachineGroup, folder: &Path, name: &str, mark: &str) -> Result<()> {
    todo!()
}
