//! Gives a run the secrets that only masters and backups have: encryption keys, and a restore's tokens. No run may drop
//! an encryption key, as etcd may hold data that only that key opens.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::inventory::Role;
use crate::plan::RestoreSource;
use crate::render::PkiFiles;
use crate::state::Member;
use crate::state::backup_secrets::BackupSecrets;
use crate::state::encryption::{self, FILE, PATH};
use crate::state::stored::StoredState;

/// The tokens and encryption keys of the backup being restored: from the backup itself if the restore begins with this
/// run, or else from a master. None when no restore is under way.
pub fn backup_secrets(
    restore: Option<&RestoreSource>,
    stored: &StoredState,
    members: &[Member<'_>],
) -> Result<Option<BackupSecrets>> {
    if let Some(restore) = restore {
        return Ok(Some(restore.backup_secrets.clone()));
    }
    let restoring = stored.record.as_ref().is_some_and(|record| record.restoring.is_some());
    let masters = members.iter().filter(|member| restoring && member.host.role == Role::Master);
    let mut current = masters.filter_map(|member| member.state).filter(|state| !stored.supersedes(state));
    current.find_map(|state| BackupSecrets::on(state).transpose()).transpose()
}

/// Amends each master's `encryption.yaml` in `pki_files`, so that writing it drops no key that the masters or the
/// backup have.
pub fn keep_keys<'a>(
    hosts: impl Iterator<Item = &'a Member<'a>>,
    stored: &StoredState,
    backup_secrets: Option<&BackupSecrets>,
    pki_files: &mut PkiFiles,
) -> Result<()> {
    let masters = hosts.filter(|member| member.host.role == Role::Master);
    // Outside a restore, skip masters that missed the last one: their keys are for old data, and are backed up with it.
    let found: BTreeMap<_, _> = masters
        .filter_map(|member| Some((&member.name, member.state?)))
        .filter(|(_, state)| backup_secrets.is_some() || !stored.supersedes(state))
        .filter_map(|(name, state)| Some((name, state.text(PATH)?)))
        .collect();
    for (name, files) in pki_files {
        if let Some(file) = files.get_mut(FILE) {
            file.text = encryption::decide(name, &file.text, &found, backup_secrets)?;
        }
    }
    Ok(())
}
