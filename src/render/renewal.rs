//! Narrows the rendered state for a renewal of certificates or a rotation, so that no other file or program on a host changes.

use std::sync::Arc;

use super::desired::DesiredFile;
use super::{Form, Rendered, Visibility};
use crate::playbook::File;
use crate::state::Member;

pub(super) fn is_credential(file: &File) -> bool {
    file.pki.as_deref().is_some_and(|name| name.ends_with(".crt") || name.ends_with(".key") || name == "admin.conf")
}

impl Rendered {
    /// Replaces every rendered file and program, except credentials and blocks, with the one that the host has now. The
    /// inventory's other changes are left for `up`, whose restarts can be undone.
    pub fn keep_all_but_certificates(&mut self, members: &[Member<'_>]) {
        self.keep_all_but(members, is_credential);
    }

    /// The same, for a run that changes only the files that `changes` picks.
    pub fn keep_all_but(&mut self, members: &[Member<'_>], changes: impl Fn(&File) -> bool) {
        for member in members {
            let Some((all, state)) = self.hosts.get_mut(&member.name).zip(member.state) else { continue };
            all.retain(|desired| state.stamps.contains_key(&desired.playbook.name));
            for desired in all {
                // A file that the inventory has gained is left for `up` too, whose checks go by what a host still lacks.
                let owned = &state.stamps[&desired.playbook.name].owns.files;
                let playbook = Arc::make_mut(&mut desired.playbook);
                let files = std::mem::take(&mut playbook.files).into_iter().zip(std::mem::take(&mut desired.files));
                let stays = |(source, file): &(File, DesiredFile)| {
                    changes(source) || file.form != Form::Whole || owned.contains(&file.path)
                };
                (playbook.files, desired.files) = files.filter(stays).unzip();
                let files = playbook.files.iter().zip(&mut desired.files);
                for (_, file) in files.filter(|(source, file)| !changes(source) && file.form == Form::Whole) {
                    if let Some(text) = state.text(&file.path).filter(|_| file.content.visibility != Visibility::Binary)
                    {
                        file.content.text = text.into();
                    }
                }
                for program in &mut desired.programs {
                    if let Some((digest, _)) = state.programs.get(&program.path) {
                        program.blob.digest = digest.clone();
                    }
                }
                desired.fingerprint();
            }
        }
    }
}
