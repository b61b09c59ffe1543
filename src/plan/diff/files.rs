//! The difference between the files and programs that a host has and those that it should have.
//! Drift is found by reading the files themselves, never a stamp.

use std::collections::{BTreeMap, BTreeSet};

use similar::TextDiff;

use crate::components::profile;
use crate::error::{Error, Result};
use crate::names::Digest;
use crate::plan::HostAction;
use crate::probe::HostState;
use crate::render::component_files::has_private_key;
use crate::render::{Desired, DesiredFile, Form, Visibility};
use crate::text::Text;

/// How a playbook's files and programs must change on one host.
#[derive(Default)]
pub struct FileChanges {
    /// The actions that bring the files up to date, each with its reason.
    pub actions: Vec<(HostAction, String)>,
    /// The paths whose content changes.
    pub changed: BTreeSet<String>,
}

/// Fails if a directory is in the way.
pub fn compare(desired: &Desired, state: &HostState, diffs: &mut Diffs) -> Result<FileChanges> {
    let mut changes = FileChanges::default();
    for program in &desired.programs {
        let path = program.path.clone();
        let reason = match state.programs.get(&path) {
            Some((digest, 0o755)) if *digest == program.blob.digest => continue,
            Some((digest, mode)) if *digest == program.blob.digest => {
                let (mode, owner, reason) =
                    (0o755, "root:root".to_owned(), format!("its mode is {mode:04o}, not 0755"));
                changes.actions.push((HostAction::Chmod { path, mode, owner }, reason));
                continue;
            }
            Some((digest, _)) => format!("{} replaces sha256:{}", program.label, digest.short()),
            None => format!("{} is missing", program.label),
        };
        changes.changed.insert(path.clone());
        let digest = program.blob.digest.clone();
        changes.actions.push((HostAction::Install { path, digest }, reason));
    }
    for file in &desired.files {
        let (path, link) = (file.path.clone(), state.links.get(&file.path));
        if state.directories.contains(&path) && link.is_none() {
            let error = Error::failed(format!("{path} is a directory, which kpush never replaces or deletes"));
            return Err(error.at(&desired.playbook.name).help("move it away by hand, or correct the path"));
        }
        let is_there = link.is_some() || state.files.contains_key(&path);
        let change = match file.form {
            Form::Whole => whole(file, state, diffs),
            Form::Block => block(file, &desired.playbook.name, state, diffs),
            Form::Absent => is_there.then(|| (HostAction::Delete(path), "it must be absent".to_owned())),
            Form::Link if link.is_some_and(|target| *target == *file.content.text) => None,
            Form::Link => {
                let other = if is_there { "it is no link" } else { "it is missing" };
                let reason = link.map_or(other.to_owned(), |target| format!("it leads to {}", target.escape_debug()));
                Some((HostAction::Link { path, target: file.content.text.to_string() }, reason))
            }
        };
        if let Some((action, reason)) = change {
            if !matches!(action, HostAction::Chmod { .. }) {
                changes.changed.insert(file.path.clone());
            }
            changes.actions.push((action, reason));
        }
    }
    Ok(changes)
}

/// The action, with its reason, that corrects a file that kpush owns entirely, or None if the file is right.
fn whole(file: &DesiredFile, state: &HostState, diffs: &mut Diffs) -> Option<(HostAction, String)> {
    let (path, mode, owner) = (file.path.clone(), file.mode, file.owner.clone());
    let live = state.files.get(&path);
    if let Some(live) = live.filter(|live| live.content.as_deref() == Some(&file.content.bytes())) {
        let reason = if live.mode != mode {
            format!("its mode is {:04o}, not {mode:04o}", live.mode)
        } else if live.owner != owner {
            format!("its owner is {}, not {owner}", live.owner)
        } else {
            return None;
        };
        return Some((HostAction::Chmod { path, mode, owner }, reason));
    }
    // Show no diff of a file that is not world-readable: the old content can be a secret even if the new is not.
    let is_only_closed = |mode| mode == profile::CLOSED_MODE && profile::closes(&path);
    let private = live.is_some_and(|live| live.mode & 0o004 == 0 && !is_only_closed(live.mode));
    let old = state.content(&path).map(String::from_utf8_lossy);
    let diff = diffs.of(file, &old.as_deref().unwrap_or_default().into()).filter(|_| !private);
    let reason = match (live, file.renewed) {
        (None, _) => "it is missing",
        (Some(_), Some(why)) => why,
        (Some(_), None) if diff.is_none() => "its content differs, and is not shown",
        (Some(_), None) => "its content differs",
    };
    let content = file.content.clone();
    Some((HostAction::Write { path, content, mode, owner, diff }, reason.to_owned()))
}

/// The action, with its reason, that corrects the playbook's block in a shared file, or None if the block is right.
fn block(file: &DesiredFile, playbook: &str, state: &HostState, diffs: &mut Diffs) -> Option<(HostAction, String)> {
    let old = state.blocks.get(&(file.path.clone(), playbook.to_owned()));
    if old == Some(&file.content.text) {
        return None;
    }
    let action = HostAction::Block {
        path: file.path.clone(),
        playbook: playbook.to_owned(),
        content: Some(file.content.clone()),
        diff: diffs.of(file, &old.cloned().unwrap_or_default()),
    };
    let reason = if old.is_some() { "kpush's block in it differs" } else { "kpush's block in it is missing" };
    Some((action, reason.to_owned()))
}

/// A cache of diffs, since many hosts have the same ones. The key is the path and the digests of the
/// old and the new content.
#[derive(Default)]
pub struct Diffs(BTreeMap<(String, Digest, Digest), Option<Text>>);

impl Diffs {
    fn of(&mut self, file: &DesiredFile, old: &Text) -> Option<Text> {
        let new = &file.content.text;
        if file.content.visibility != Visibility::Shown {
            return None;
        }
        let key = (file.path.clone(), old.digest().clone(), new.digest().clone());
        self.0.entry(key).or_insert_with(|| diff(&file.path, old, new)).clone()
    }
}

/// A unified diff that is safe to print, or None if either text holds a private key.
fn diff(path: &str, old: &str, new: &str) -> Option<Text> {
    if has_private_key(old) || has_private_key(new) {
        return None;
    }
    let text = TextDiff::from_lines(old, new).unified_diff().header(path, path).to_string();
    let text = crate::inventory::url::hidden(&text);
    // Replace control characters, so that a host's file cannot drive the operator's terminal.
    Some(text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}").into())
}
