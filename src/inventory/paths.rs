//! Finds the relative paths in included files, where an operator may think that they start from that file.

use std::path::PathBuf;

use super::files::{File, Files};
use super::reader::Node;
use crate::error::Result;

/// The keys whose values are, or may be, paths on the operator's machine.
const PATHS: [&str; 17] = [
    "ansible",
    "ca",
    "chart",
    "corefile",
    "etcd_ca",
    "etcd_cert",
    "etcd_key",
    "file",
    "key",
    "known_hosts",
    "kustomize",
    "path",
    "preload",
    "public_key",
    "recipients",
    "tofu",
    "values",
];
/// The tables in which the operator chooses the keys, and kpush takes no value for a path.
const FREE: [&str; 7] = ["cloud_config", "config", "env", "flags", "labels", "values", "vars"];

pub struct IncludedPath<'a> {
    pub file: &'a File,
    /// The file and the line, for messages.
    pub place: String,
    pub path: PathBuf,
}

impl Files {
    /// Each relative path that the inventory gets from an included file.
    pub fn included_paths(&self) -> Result<Vec<IncludedPath<'_>>> {
        self.read(|document| {
            let (mut found, mut open) = (Vec::new(), vec![document.clone()]);
            while let Some(node) = open.pop() {
                let mut note = |node: &Node, path: Option<PathBuf>| {
                    if let Some((file, path)) = self.included.get(node.rank()).zip(path) {
                        found.push(IncludedPath { file, place: node.file_and_line(), path });
                    }
                };
                // The operator chooses the keys of a component's files, and each value is a path or has one.
                if node.key() == "files" && node.path().rsplit('.').nth(2) == Some("components") {
                    for file in node.children().into_iter().map(|file| file.get("path").unwrap_or(file)) {
                        note(&file, file.value().as_str().and_then(relative));
                    }
                    continue;
                }
                if !node.value().is_table() || !FREE.contains(&node.key()) {
                    // Beside a `repo`, a chart is a name.
                    let is_name = |child: &Node| child.key() == "chart" && node.get("repo").is_some();
                    open.extend(node.children().into_iter().filter(|child| !is_name(child)).rev());
                }
                note(&node, relative_path(&node));
            }
            Some(found)
        })
    }
}

fn relative_path(node: &Node) -> Option<PathBuf> {
    let text = node.value().as_str()?.trim();
    let is_path = match node.key() {
        "command" => text.contains('/'),
        "image" => text.contains(".tar"),
        key => PATHS.contains(&key),
    };
    relative(text).filter(|_| is_path)
}

fn relative(text: &str) -> Option<PathBuf> {
    Some(text.trim()).filter(|text| !text.starts_with(['/', '~'])).map(PathBuf::from)
}
