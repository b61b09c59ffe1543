//! `[tokens]`: users that the API server knows by a static token.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::keys::{Keys, keys};
use super::parsers::{self, Checked, distinct, not_a};
use super::reader::{Node, Table};
use super::root::RootKeys;
use super::rules::{list, text};
use super::{Secret, schema, secret};
use crate::names::is_word;

/// A user with a static token. The inventory says only where the token is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Token {
    pub user: String,
    pub groups: Vec<String>,
    pub source: Secret,
}

keys! {
    struct TokenKeys {
        env: Secret = text("The variable that holds the token", secret::variable),
        file: Secret = text("The file that holds the token", secret::file),
        command: Secret = secret::command(),
        user: String = text("By default the table's name", identity),
        groups: Vec<String> = list("The user's groups", identity).map(distinct),
    }
}

pub(super) fn tokens_schema() -> Value {
    schema::named("Identities with a static token", schema::table::<TokenKeys>("One of env, file and command"))
}

pub(super) fn read(root: &Table) -> BTreeMap<String, Token> {
    const HELP: &str =
        "name where the token is, with `env = \"VARIABLE\"`, `file = \"PATH\"` or `command = [\"PROGRAM\"]`";
    let mut tokens = BTreeMap::new();
    for (name, node) in root.named(RootKeys::tokens().name, parsers::name) {
        // The operator may have pasted the token itself here, so the error must not quote the line.
        let has_token = |layer: &Node| ["token", "value", "secret"].iter().any(|key| layer.get(key).is_some());
        if let Some(layer) = node.layers().find(|layer| !layer.value().is_table() || has_token(layer)) {
            layer.refuse_unquoted("a token never goes into the inventory", HELP);
            continue;
        }
        let table = TokenKeys::open(&node).choosing(&[&["env"], &["file"], &["command"]]);
        let user = TokenKeys::user().read(&table).unwrap_or_else(|| name.clone());
        let groups = TokenKeys::groups().read(&table).unwrap_or_default();
        let source = secret::source(&node, &table, [TokenKeys::env(), TokenKeys::file(), TokenKeys::command()], HELP);
        tokens.extend(source.map(|source| (name, Token { user, groups, source })));
    }
    tokens
}

fn identity(text: &str) -> Checked<String> {
    let plain = is_word(text, ":._@/-").then(|| text.to_owned());
    plain.ok_or_else(|| not_a(text, "a user's or a group's name", "use letters, digits and `:._@/-`"))
}
