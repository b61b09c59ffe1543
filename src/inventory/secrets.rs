//! `[secrets]`: where to get each value that add-ons' templates and charts' values may use.

use std::collections::BTreeMap;

use serde::Serialize;

use super::keys::{Keys, keys};
use super::parsers::{Checked, not_a};
use super::reader::Node;
use super::rules::{Rule, named, text};
use super::{SecretSource, schema, secret};
use crate::names::is_word;

const SOURCES: &str = "write { env = \"NAME\" }, { file = \"PATH\" } or { command = [\"PROGRAM\", \"ARGUMENT\"] }";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Secret {
    /// A program that prints the value, and its arguments. It runs in the inventory's folder, with no shell.
    Command(Vec<String>),
    #[serde(untagged)]
    Stored(SecretSource),
}

keys! {
    pub(super) struct SecretKeys {
        env: Secret = text("The variable that holds it", secret::variable),
        file: Secret = text("The file that holds it", secret::file),
        command: Secret = secret::command(),
    }
}

impl SecretKeys {
    /// Reads a table whose one key is the source, so that the winning file's table replaces any other.
    pub(super) fn source(node: &Node, help: &str) -> Option<Secret> {
        let node = &node.alone();
        secret::source(node, &Self::open(node), [Self::env(), Self::file(), Self::command()], help)
    }
}

impl Secret {
    pub(super) fn rule() -> Rule<BTreeMap<String, Self>> {
        let each = Rule::new(schema::table::<SecretKeys>("One of env, file and command"), read);
        named("Values for add-ons that are never printed, by name", name, each)
    }
}

fn name(text: &str) -> Checked<String> {
    if is_word(text, "_") && text.starts_with(|first: char| first.is_ascii_alphabetic()) {
        return Ok(text.to_owned());
    }
    Err(not_a(text, "a name that a template can use", "start it with a letter, and use letters, digits and `_`"))
}

fn read(node: &Node) -> Option<Secret> {
    if !node.value().is_table() {
        node.refuse_unquoted("an inventory may not hold a secret", SOURCES);
        return None;
    }
    SecretKeys::source(node, SOURCES)
}

pub(super) fn command(node: &Node) -> Option<Vec<String>> {
    if !node.value().is_array() || node.items().is_empty() {
        node.refuse("expected a list of words", "write [\"PROGRAM\", \"ARGUMENT\"], or [\"sh\", \"-c\", \"TEXT\"]");
        return None;
    }
    node.items().iter().map(Node::verbatim).collect()
}
