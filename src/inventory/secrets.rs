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
    struct SecretKeys {
        env: SecretSource = text("The variable that holds it", secret::variable),
        file: SecretSource = text("The file that holds it", secret::file),
        command: Vec<String> = Rule::new(schema::texts("A program that prints it, and its arguments"), command),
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
    // Its one key is the source, so the winning file's table replaces any other.
    let node = &node.alone();
    let table = SecretKeys::open(node);
    match SecretKeys::command().node(&table) {
        None => secret::source(node, &table, [SecretKeys::env(), SecretKeys::file()], SOURCES).map(Secret::Stored),
        Some(_) if node.entries().len() == 1 => SecretKeys::command().read(&table).map(Secret::Command),
        Some(_) => {
            node.refuse("needs exactly one source", SOURCES);
            None
        }
    }
}

pub(super) fn command(node: &Node) -> Option<Vec<String>> {
    if !node.value().is_array() || node.items().is_empty() {
        node.refuse("expected a list of words", "write [\"PROGRAM\", \"ARGUMENT\"], or [\"sh\", \"-c\", \"TEXT\"]");
        return None;
    }
    node.items().iter().map(Node::verbatim).collect()
}
