//! Where a secret is kept. An inventory only ever points to one.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::forms::{self, Checked};
use super::reader::{Node, Table};
use super::report::Problem;
use crate::names::is_word;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretSource {
    Env(String),
    /// As written. It may start with `~`.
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

/// From the keys `env` and `file` of `table`, which is `node`'s.
pub(super) fn source(node: &Node, table: &Table, help: &str) -> Option<SecretSource> {
    match (table.get("env"), table.get("file")) {
        (Some(name), None) => name.parse(variable).map(SecretSource::Env),
        (None, Some(path)) => path.parse(forms::path).map(SecretSource::File),
        _ => {
            node.refuse("needs exactly one source", help);
            None
        }
    }
}

/// The text is not quoted, in case it is the secret itself.
fn variable(text: &str) -> Checked<String> {
    if is_word(text, "_") {
        return Ok(text.to_owned());
    }
    Err(Problem::new("not the name of a variable", "use letters, digits and `_`, with no `$`"))
}
