//! The `user` and `password` keys, which registries, proxies and downloads share.
//!
//! An inventory only ever says where a password is kept. A password that is written out is refused.

use std::collections::BTreeMap;

use secrecy::SecretString;
use serde::Serialize;

use super::keys::{Keys, Section, keys, section};
use super::parsers::Checked;
use super::reader::Node;
use super::report::Problem;
use super::rules::{Rule, include, text};
use super::{SecretSource, schema, secret};
use crate::error::Result;

const PASSWORD: &str = "{ env = \"NAME\" } or { file = \"PATH\" }";

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Login {
        user: String = text("The name to log in as", user).required("\"NAME\""),
        password: SecretSource =
            Rule::new(schema::table::<PasswordKeys>("One of env and file"), password).required(PASSWORD),
    }
}

keys! {
    struct PasswordKeys {
        env: SecretSource = text("The variable that holds it", secret::variable),
        file: SecretSource = text("The file that holds it", secret::file),
    }
}

impl Login {
    /// Adds the login's keys to another table. That table may leave them all out, but not only some.
    pub(super) fn rule() -> Rule<Self> {
        include(Self::declarations()).or_else(|table, _| {
            Self::names().into_iter().find_map(|key| table.get(key))?;
            Self::read(table)
        })
    }
}

/// The passwords and certificates that the inventory points to, as read from the operator's machine. A failure to read
/// one is stored until the value is needed, so a command that uses no registry needs no password.
#[derive(Clone, Default)]
pub struct Access {
    /// The PEM certificates to trust, by registry.
    pub authorities: BTreeMap<String, Result<String>>,
    pub logins: BTreeMap<String, Result<Credentials>>,
    pub proxy: Option<Result<Credentials>>,
    /// Logins for downloads, by the name of the artifact or add-on and the [server](super::url::server) of its source.
    /// The top level's mirror has the name [`Self::MIRROR`].
    pub downloads: BTreeMap<(String, String), Result<Credentials>>,
    /// The PEM certificates to trust for downloads, keyed as `downloads` is.
    pub download_authorities: BTreeMap<(String, String), Result<String>>,
    /// The URL of the top level's mirror.
    pub mirror: Option<String>,
}

impl Access {
    /// The name of the top level's mirror in `downloads`. It holds a space, so no artifact or add-on can have it.
    pub const MIRROR: &str = "the mirror";
}

#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: SecretString,
}

fn password(node: &Node) -> Option<SecretSource> {
    let help = format!("say where it is, with {PASSWORD}");
    if !node.value().is_table() {
        node.refuse("an inventory may not hold a password", help);
        return None;
    }
    secret::source(node, &PasswordKeys::open(&node.alone()), [PasswordKeys::env(), PasswordKeys::file()], &help)
}

fn user(text: &str) -> Checked<String> {
    if text.is_empty() || text.contains(':') {
        return Err(Problem::new("not a user's name", "write the name alone; it cannot hold a `:`"));
    }
    Ok(text.to_owned())
}
