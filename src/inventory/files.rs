//! An inventory's own file and those that it includes, as bytes that someone else has read.

use std::path::PathBuf;

use super::include::{self, OWN};
use super::reader::Node;
use crate::error::{Error, Result};
use crate::names::Digest;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl File {
    /// What messages call the file.
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Files {
    pub own: File,
    /// In the order of `include`. A file's index here is its rank.
    pub included: Vec<File>,
}

impl Files {
    /// A file that includes no other.
    pub fn alone(bytes: &[u8], file: &str) -> Self {
        Self { own: File { path: file.into(), bytes: bytes.to_vec() }, included: Vec::new() }
    }

    /// All of the files, each before those that win over it.
    pub fn iter(&self) -> impl Iterator<Item = &File> {
        self.included.iter().chain([&self.own])
    }

    /// A digest of the files' content, which does not depend on where they are.
    pub fn digest(&self) -> Digest {
        let own = Digest::of(&self.own.bytes);
        self.included.iter().fold(own, |digest, file| Digest::of(format!("{digest}{}", Digest::of(&file.bytes))))
    }

    pub(super) fn ranked(&self, rank: usize) -> &File {
        self.included.get(rank).unwrap_or(&self.own)
    }

    pub(super) fn ranked_mut(&mut self, rank: usize) -> &mut File {
        self.included.get_mut(rank).unwrap_or(&mut self.own)
    }

    /// Gives the merged document to `read`, and fails with all that was reported meanwhile.
    pub(super) fn read<T>(&self, read: impl FnOnce(&Node) -> Option<T>) -> Result<T> {
        let mut included = self.included.iter().cloned();
        let next = |_: &_| included.next().ok_or_else(|| Error::input("this file has not been read"));
        include::read(&self.own, next, read).map(|(value, _)| value)
    }

    /// The rank of the file whose `hosts` the group has. That is the inventory's own if no file gives it any.
    pub(super) fn holder_of_hosts(&self, pool: Option<&str>) -> Result<usize> {
        if self.included.is_empty() {
            return Ok(OWN);
        }
        self.read(|document| {
            let group = match pool {
                Some(pool) => document.get("pools").and_then(|pools| pools.get_named(pool)),
                None => document.get("masters"),
            };
            Some(group.and_then(|group| group.get("hosts")).map_or(OWN, |hosts| hosts.rank()))
        })
    }

    /// Puts a place before an error that was found after reading. Among several files, that is the line of the key that
    /// the error is [about](Error::about).
    pub fn blame(&self, mut error: Error) -> Error {
        if self.included.is_empty() {
            return error.at(self.own.name());
        }
        let placed = |error: Error| {
            let line = error.key.as_ref().and_then(|key| self.read(|document| find(document, key)).ok());
            error.at(line.unwrap_or_else(|| self.own.name()))
        };
        let others = std::mem::take(&mut error.others).into_iter().map(placed).collect();
        Error { others, ..placed(error) }
    }
}

/// The file and line of the first value whose dotted keys end with `key`, however the operator spelled them.
fn find(node: &Node, key: &str) -> Option<String> {
    let words = |path: &str| Vec::from_iter(path.split('.').map(|word| word.trim_matches([' ', '-']).to_lowercase()));
    if words(node.path()).ends_with(&words(key)) {
        return Some(node.file_and_line());
    }
    node.children().iter().filter(|child| child.key() != "vars").find_map(|child| find(child, key))
}
