//! The API servers' file of static tokens: a row for each identity that the inventory declares, and no other.

use std::collections::BTreeMap;

use crate::inventory::Token;
use crate::observe::HostState;
use crate::playbook::TOKENS_PATH;

/// Whether `value` can stand in the file and in an Authorization header as it is.
pub fn is_usable(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',' && byte != b'"')
}

/// The token that a master has for an identity, whose name is the row's third field.
pub fn installed<'a>(state: &'a HostState, name: &str) -> Option<&'a str> {
    let row = state.text(TOKENS_PATH)?.lines().find(|row| row.split(',').nth(2) == Some(name))?;
    row.split(',').next()
}

/// An identity for which `value` has nothing gets no row.
pub fn file<'a>(tokens: &BTreeMap<String, Token>, value: impl Fn(&str) -> Option<&'a str>) -> String {
    let row = |(name, token): (&String, &Token)| {
        let groups = if token.groups.is_empty() { String::new() } else { format!(",\"{}\"", token.groups.join(",")) };
        Some(format!("{},{},{name}{groups}\n", value(name)?, token.user))
    };
    tokens.iter().filter_map(row).collect()
}
