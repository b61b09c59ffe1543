//! The settings that SSH needs from the operator's machine. They are read once, here, so that tests can supply their
//! own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use secrecy::SecretString;

pub struct Laptop {
    pub home: PathBuf,
    pub user: String,
    /// The inventory's folder, against which relative paths are resolved.
    pub folder: PathBuf,
    /// The folder that holds the system's `ssh_config` and `ssh_known_hosts`.
    pub system: PathBuf,
    pub ssh_program: PathBuf,
    pub agent: Option<PathBuf>,
    pub sudo_password: Option<SecretString>,
}

impl Laptop {
    pub fn current(folder: PathBuf) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            home: env::home_dir().unwrap_or_else(|| "/".into()),
            user: account().or_else(|| variable("USER")).unwrap_or_else(|| "root".into()),
            folder,
            system: "/etc/ssh".into(),
            ssh_program: "ssh".into(),
            agent: variable("SSH_AUTH_SOCK").map(PathBuf::from),
            sudo_password: variable("KPUSH_SUDO_PASSWORD").map(SecretString::from),
        }
    }

    /// Resolves a leading `~`, and a relative path against the inventory's folder.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        match path.as_ref().strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => self.folder.join(path),
        }
    }
}

/// Asks for the name of the current account, because that, and not `$USER`, is the default user of `ssh`.
pub fn account() -> Option<String> {
    let output = Command::new("id").arg("-un").output().ok()?;
    let name = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| name.trim().to_owned())
}
