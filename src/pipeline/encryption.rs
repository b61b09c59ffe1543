//! Gives a run the secrets that only masters and backups have: encryption keys, and a restore's tokens. No run may drop
//! an encryption key, as etcd may hold data that only that key opens.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::inventory::Role;
use crate::pki::keys::Keys;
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
    (stored, keys, has_kubeadm_hosts): (&StoredState, &Keys, bool),
    backup_secrets: Option<&BackupSecrets>,
    pki_files: &mut PkiFiles,
) -> Result<()> {
    let masters = hosts.filter(|member| member.host.role == Role::Master);
    // Outside a restore, skip masters that missed the last one: their keys are for old data, and are backed up with it.
    let found: BTreeMap<_, _> = masters
        .filter_map(|member| Some((&member.name, member.state?)))
        .filter(|(_, state)| backup_secrets.is_some() || !stored.supersedes(state))
        .filter_map(|(name, state)| Some((name, state.lossy_text(PATH)?)))
        .collect();
    let found = found.iter().map(|(name, text)| (*name, &**text)).collect();
    for (name, files) in pki_files {
        if let Some(file) = files.get_mut(FILE) {
            file.text = encryption::decide(name, keys, &found, backup_secrets)?;
            if has_kubeadm_hosts && file.text == encryption::own_file(keys) {
                file.text = encryption::reading_file(keys);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::Arch;
    use crate::probe::{Facts, FileState, HostState};
    use crate::render::pki_files::PkiFile;

    #[test]
    fn a_file_with_a_byte_that_is_not_text_keeps_its_keys() {
        let file = |secret: &str| {
            format!(
                "resources: [{{ resources: [secrets], providers: [{{ aescbc: {{ keys: [{{ name: a, secret: {secret} }}] }} }}] }}]\n"
            )
        };
        let inventory =
            "cluster = { name = 'a', kubernetes = '1.34.3' }\nnetwork.engine = 'none'\nmasters.hosts = ['m1=a']";
        let host = &crate::inventory::parse(inventory.as_bytes(), "").unwrap().hosts[0];
        let (name, node_ip) = (host.name.clone().unwrap(), std::net::IpAddr::from([198, 51, 100, 11]));
        let mut state = HostState::bare(Facts::placeholder("m1", node_ip));
        let content = Some([b"# Ren\xe9's key\n", file("added").as_bytes()].concat());
        state.files.insert(PATH.to_owned(), FileState { mode: 0o600, owner: String::new(), content });
        let member = Member {
            id: host.id(),
            name: name.clone(),
            node_ips: node_ip.into(),
            arch: Arch::Amd64,
            host,
            state: Some(&state),
        };
        let own = PkiFile { text: file("generated"), renewed: None };
        let mut files = PkiFiles::from([(name.clone(), [(FILE.to_owned(), own)].into())]);
        let keys = Keys::generate(time::OffsetDateTime::UNIX_EPOCH).unwrap();
        keep_keys([&member].into_iter(), (&StoredState::default(), &keys, false), None, &mut files).unwrap();
        assert!(files[&name][FILE].text.ends_with(&file("added")));
    }
}
