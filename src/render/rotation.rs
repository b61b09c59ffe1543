//! Makes the services that read the service account keys restart when those change. The key files belong to a playbook
//! with no units, so a comment in each reader's unit names the generations that it was started on.

use super::Rendered;
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;
use crate::playbook::File;
use crate::state::{Member, encryption};

pub const AUTHORITIES: &str = "authorities";
pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const COMMENT: &str = "# Generations of the service account key: ";

pub fn unit_path(playbook: &str) -> String {
    format!("/etc/systemd/system/{playbook}.service")
}

/// Whether a rotation changes this file.
pub fn is_rotated(file: &File) -> bool {
    file.pki.as_deref().is_some_and(|name| ["sa.key", "sa.pub", encryption::FILE].contains(&name))
}

impl Rendered {
    /// Ends each reader's unit with the comment, unless it reads only the cluster's first key.
    pub fn name_signing_keys(&mut self, keys: &Keys, members: &[Member<'_>]) {
        let accepted = Vec::from_iter(keys.accepted(KeyName::ServiceAccountKey).iter().map(|it| it.0.to_string()));
        for member in members {
            let Some((all, state)) = self.hosts.get_mut(&member.name).zip(member.state) else { continue };
            let writes_keys = all.iter().any(|desired| desired.playbook.name == AUTHORITIES);
            for desired in all {
                let read = match desired.playbook.name.as_str() {
                    API_SERVER => &accepted[..],
                    CONTROLLER_MANAGER => &accepted[..1],
                    _ => continue,
                };
                let path = unit_path(&desired.playbook.name);
                // A run that leaves out the key files must not claim that the service has been started on new ones.
                let comment = match writes_keys {
                    true => (read != ["1"]).then(|| format!("{COMMENT}{}\n", read.join(", "))),
                    false => state.text(&path).and_then(|text| Some(text[text.find(COMMENT)?..].to_owned())),
                };
                let Some(file) = desired.files.iter_mut().find(|file| file.path == path) else { continue };
                let text = &file.content.text;
                if comment.is_some() || text.contains(COMMENT) {
                    let unit = text[..text.find(COMMENT).unwrap_or(text.len())].trim_end_matches('\n');
                    file.content.text = format!("{unit}\n{}", comment.unwrap_or_default()).into();
                    desired.fingerprint();
                }
            }
        }
    }
}
