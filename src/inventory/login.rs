//! The `user` and `password` keys, which registries, proxies and downloads share.
//!
//! An inventory only ever says where a password is kept. A password that is written out is refused.

use std::collections::BTreeMap;

use futures::FutureExt as _;
use futures::future::{BoxFuture, Shared, ready};
use secrecy::SecretString;
use serde::Serialize;

use super::keys::{Keys, Section, section};
use super::parsers::Checked;
use super::reader::Node;
use super::report::Problem;
use super::rules::{Rule, include, text};
use super::secrets::SecretKeys;
use super::{Secret, schema};
use crate::error::{Error, Result};

const PASSWORD: &str = "{ env = \"NAME\" }, { file = \"PATH\" } or { command = [\"PROGRAM\", \"ARGUMENT\"] }";

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Login {
        user: String = text("The name to log in as", user).required("\"NAME\""),
        password: Secret =
            Rule::new(schema::table::<SecretKeys>("One of env, file and command"), password).required(PASSWORD),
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
    pub logins: BTreeMap<String, LazyLogin>,
    pub proxy: Option<LazyLogin>,
    /// Logins for downloads, by the name of the artifact or add-on and the [server](super::url::server) of its source.
    /// The top level's mirror has the name [`Self::MIRROR`].
    pub downloads: BTreeMap<(String, String), LazyLogin>,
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

/// A login whose password may still have to be asked of a command. That happens at most once among all of its clones.
#[derive(Clone)]
pub struct LazyLogin(Shared<BoxFuture<'static, Result<Credentials>>>);

impl LazyLogin {
    pub fn now(credentials: Result<Credentials>) -> Self {
        let login = Self::later(ready(credentials));
        // Polling a clone stores the result for `known`.
        login.0.clone().now_or_never();
        login
    }

    pub fn later(read: impl Future<Output = Result<Credentials>> + Send + 'static) -> Self {
        Self(read.boxed().shared())
    }

    pub async fn get(&self) -> Result<Credentials> {
        self.0.clone().await
    }

    /// The result if it is at hand, or None if its command has not run.
    pub fn known(&self) -> Option<&Result<Credentials>> {
        self.0.peek()
    }

    /// The login for code that may run no command, and whose caller has awaited `get`.
    pub fn at_hand(&self) -> Result<Credentials> {
        self.known().cloned().unwrap_or_else(|| Err(Error::failed("a password's command has not been run")))
    }
}

fn password(node: &Node) -> Option<Secret> {
    let help = format!("say where it is, with {PASSWORD}");
    if !node.value().is_table() {
        node.refuse("an inventory may not hold a password", help);
        return None;
    }
    SecretKeys::source(node, &help)
}

fn user(text: &str) -> Checked<String> {
    if text.is_empty() || text.contains(':') {
        return Err(Problem::new("not a user's name", "write the name alone; it cannot hold a `:`"));
    }
    Ok(text.to_owned())
}
