//! The secrets in a backup that kpush cannot make again from the cluster's keys.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::probe::{HostState, read_stored, to_stored};

/// Where each master keeps the backup's secrets during a restore, so that whichever run finishes it has them.
pub const PATH: &str = "/var/lib/kpush/restoring.json";
const FORMAT: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BackupSecrets {
    /// The API servers' file of static tokens.
    pub tokens: String,
    /// The API servers' `encryption.yaml`, or None for a backup of format 1, which lacks it.
    pub encryption: Option<String>,
}

/// Leaves out the content, which is all secret.
impl fmt::Debug for BackupSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BackupSecrets")
    }
}

impl BackupSecrets {
    pub fn on(state: &HostState) -> Result<Option<Self>> {
        state.content(PATH).map(|bytes| read_stored(PATH, bytes, FORMAT)).transpose()
    }

    pub fn to_stored(&self) -> String {
        to_stored(&serde_json::json!({ "format": FORMAT, "tokens": self.tokens, "encryption": self.encryption }))
    }

    /// Merges the masters' token files and encryption files. If they differ on an identity's token, the first wins.
    pub fn gather<'a>(tokens: impl Iterator<Item = &'a str>, encryption: impl Iterator<Item = &'a str>) -> Self {
        let mut backup_secrets = Self { tokens: String::new(), encryption: super::encryption::merge(encryption) };
        let mut names = BTreeSet::new();
        for row in tokens.flat_map(str::lines) {
            if row.split(',').nth(2).is_some_and(|name| names.insert(name)) {
                backup_secrets.tokens += &format!("{row}\n");
            }
        }
        backup_secrets
    }

    pub fn token(&self, name: &str) -> Option<&str> {
        self.tokens.lines().find(|row| row.split(',').nth(2) == Some(name))?.split(',').next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searching the merged rows for each new one would take hours here.
    #[test]
    fn the_largest_token_files_are_merged_promptly() {
        let file = |token: &str| String::from_iter((0..250_000).map(|number| format!("{token},u,{number}\n")));
        let (first, second) = (file("first"), file("other"));
        assert!(BackupSecrets::gather([&*first, &second].into_iter(), std::iter::empty()).tokens == first);
    }
}
