//! Looks into the operator's files for components: for mistakes that a gate would miss, and for what must not be shown.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::Value;

use super::{placeholder, yaml};
use crate::components::files::{API_SERVER, AUDIT_POLICY, AUTHENTICATION, AUTHORIZATION, listed_at};
use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory};
use crate::playbook::{File, shown_name};

/// The API server's files that kpush reads, each with its `kind`.
const KINDS: [(&str, &str); 3] = [
    (AUDIT_POLICY, "Policy"),
    (AUTHENTICATION, "AuthenticationConfiguration"),
    (AUTHORIZATION, "AuthorizationConfiguration"),
];
/// Blanking shorter words would leave little of a journal.
const SHORTEST_SECRET: usize = 6;

pub fn has_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-----") || text.contains("client-key-data")
}

/// The words of a secret file that may be its values, the longest first. A daemon that refuses a file may quote them.
pub fn secret_words(text: &str) -> Vec<&str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"',={}[]".contains(c));
    let values = BTreeSet::from_iter(words.filter(|word| word.len() >= SHORTEST_SECRET && !word.ends_with(':')));
    let mut values = Vec::from_iter(values);
    values.sort_by_key(|word| Reverse(word.len()));
    values
}

/// Checks the `text` that a component's file has for this host. No error quotes a secret file.
pub fn check(inventory: &Inventory, host: &Host, file: &File, text: &str) -> Result<()> {
    let name = file.template.as_deref().map(shown_name).or_else(|| file.source.clone()).unwrap_or_default();
    let mut unfilled = placeholder::named(text).filter(|_| file.template.is_none());
    if let Some((_, secret)) = unfilled.find(|(_, secret)| inventory.secrets.contains_key(*secret)) {
        let error = Error::input(format!("it has {{{{ secrets.{secret} }}}}, and is no template"));
        return Err(error.at(name).help("end its name in .j2"));
    }
    let Some(((API_SERVER, key), own)) = listed_at(&file.path).zip(host.components.get(API_SERVER)) else {
        return Ok(());
    };
    let Some((_, kind)) = KINDS.iter().find(|(known, _)| *known == key && own.has_file(key)) else { return Ok(()) };
    let documents = yaml::documents(text).map_err(|invalid| {
        let cause = if file.secret { "its text is not shown" } else { &invalid.cause };
        Error::input(format!("{name}:{}: it is no valid YAML: {cause}", invalid.line))
    })?;
    let refuse = |cause: String, help: &str| Err(Error::input(cause).at(&name).help(help));
    // The API server would read the first of several documents, and silently ignore the rest.
    let ([document], true) = (&documents[..], documents.iter().all(|it| it["kind"] == *kind)) else {
        return refuse(format!("`{key}` takes one document with `kind: {kind}`"), "check that this is the right file");
    };
    let lacks = |wanted: &&str| {
        document["authorizers"].as_array().into_iter().flatten().all(|authorizer| authorizer["type"] != *wanted)
    };
    // kpush's own client is in `system:masters`, so its gate would pass while the kubelets are locked out.
    if let Some(missing) = ["Node", "RBAC"].into_iter().find(lacks).filter(|_| key == AUTHORIZATION) {
        let help = format!("add `- {{ type: {missing}, name: {} }}` under `authorizers`", missing.to_lowercase());
        return refuse(format!("it has no authorizer of the type {missing}, which the cluster depends on"), &help);
    }
    if key == AUTHENTICATION && document["anonymous"] != Value::Null && own.flags.contains_key("anonymous-auth") {
        let cause = "the API server refuses its `anonymous` beside the flag `anonymous-auth`";
        return refuse(cause.to_owned(), "remove one of the two");
    }
    Ok(())
}
