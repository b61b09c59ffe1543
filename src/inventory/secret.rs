//! Where a secret is kept. An inventory only ever points to one.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::keys::Key;
use super::parsers::{self, Checked};
use super::reader::{Node, Table};
use super::report::Problem;
use super::rules::Rule;
use super::{Secret, schema, secrets};
use crate::names::is_word;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretSource {
    Env(String),
    /// The path as written in the inventory. It may start with `~`.
    File(PathBuf),
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "${name}"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Reads whichever of `keys` is set in `table`, and blames the table's `node` unless exactly one is.
pub(super) fn source(node: &Node, table: &Table, keys: [&Key<Secret>; 3], help: &str) -> Option<Secret> {
    let given: Vec<_> = keys.into_iter().filter(|key| key.node(table).is_some()).collect();
    let [key] = given[..] else {
        node.refuse("needs exactly one source", help);
        return None;
    };
    key.read(table)
}

/// The name of an environment variable. The error leaves out the text, which may be the secret itself.
pub(super) fn variable(text: &str) -> Checked<Secret> {
    if is_word(text, "_") {
        return Ok(Secret::Stored(SecretSource::Env(text.to_owned())));
    }
    Err(Problem::new("not the name of a variable", "use letters, digits and `_`, with no `$`"))
}

pub(super) fn file(text: &str) -> Checked<Secret> {
    parsers::path(text).map(|path| Secret::Stored(SecretSource::File(path)))
}

pub(super) fn command() -> Rule<Secret> {
    let read = |node: &Node| secrets::command(node).map(Secret::Command);
    Rule::new(schema::texts("A program that prints it, and its arguments"), read)
}
