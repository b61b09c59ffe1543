//! Makes services restart when keys that they share change. Such files belong to playbooks with no units, so a comment
//! in each reader's unit names the generations that it was started on.

use super::Rendered;
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName::{self, EtcdAuthority, FrontProxyAuthority, KubernetesAuthority, ServiceAccountKey};
use crate::playbook::{File, Playbook, pods};
use crate::state::{Member, encryption};

pub const AUTHORITIES: &str = "authorities";
const PKI: &str = "pki";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const COMMENT: &str = "# Generations of the ";

/// Each shared key, the playbook that writes its files, and the playbooks whose services read them.
const READERS: [(KeyName, &str, &[&str]); 4] = [
    (ServiceAccountKey, AUTHORITIES, &[API_SERVER, CONTROLLER_MANAGER]),
    (KubernetesAuthority, PKI, &[API_SERVER, CONTROLLER_MANAGER, "kube-scheduler", "kubelet", "kube-proxy"]),
    (EtcdAuthority, AUTHORITIES, &["etcd", API_SERVER]),
    (FrontProxyAuthority, AUTHORITIES, &[API_SERVER, CONTROLLER_MANAGER]),
];

/// Whether the rotation of `key` may change anything in this playbook.
pub fn concerns(key: KeyName, playbook: &Playbook) -> bool {
    let name = playbook.name.as_str();
    let has_copy = || playbook.files.iter().any(|file| file.pki.as_deref() == Some("ca.crt"));
    [AUTHORITIES, API_SERVER].contains(&name)
        || READERS.iter().any(|(read, _, readers)| key.has(*read) && readers.contains(&name))
        || (key.has(KubernetesAuthority) && has_copy())
}

/// Whether the rotation of `key` may change this file.
pub fn is_rotated(key: KeyName, file: &File) -> bool {
    match key.is_authority() {
        true => super::renewal::is_credential(file),
        false => file.pki.as_deref().is_some_and(|name| ["sa.key", "sa.pub", encryption::FILE].contains(&name)),
    }
}

impl Rendered {
    /// Ends each reader's unit with a comment for each of its keys that has had another generation than the first.
    pub fn name_generations(&mut self, keys: &Keys, members: &[Member<'_>]) {
        for member in members {
            let Some((all, state)) = self.hosts.get_mut(&member.name).zip(member.state) else { continue };
            let in_run = Vec::from_iter(all.iter().map(|desired| desired.playbook.name.clone()));
            for desired in all {
                let name = desired.playbook.name.as_str();
                let [unit, source] = pods::definitions(name);
                let path = if desired.playbook.pod().is_some() { source } else { unit };
                let read = READERS.iter().filter(|(_, _, readers)| readers.contains(&name));
                let comments = String::from_iter(read.filter_map(|(key, writer, _)| {
                    let start = format!("{COMMENT}{key}: ");
                    // A run that leaves out the key files must not claim that the service has been started on new ones.
                    if in_run.iter().all(|playbook| playbook != writer) {
                        return Some(format!("{}\n", state.text(&path)?.lines().find(|it| it.starts_with(&start))?));
                    }
                    let mut read = Vec::from_iter(keys.accepted(*key).iter().map(|it| it.0.to_string()));
                    // The controller manager only signs tokens, and verifies none.
                    read.truncate(if (*key, name) == (ServiceAccountKey, CONTROLLER_MANAGER) { 1 } else { 2 });
                    (read != ["1"]).then(|| format!("{start}{}\n", read.join(", ")))
                }));
                let Some(file) = desired.files.iter_mut().find(|file| file.path == path) else { continue };
                let text = &file.content.text;
                if !comments.is_empty() || text.contains(COMMENT) {
                    let unit = text[..text.find(COMMENT).unwrap_or(text.len())].trim_end_matches('\n');
                    file.content.text = format!("{unit}\n{comments}").into();
                    desired.fingerprint();
                }
            }
        }
    }
}
