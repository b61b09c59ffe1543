//! The API servers' file of static tokens: a row for each identity that the inventory declares, and no other.

use std::collections::BTreeMap;

use crate::inventory::Token;
use crate::playbook::TOKENS_PATH;
use crate::probe::HostState;

/// Whether `value` can stand in the file and in an Authorization header as it is.
pub fn is_usable(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',' && byte != b'"')
}

/// Each row's identity, which is its third field, and its token.
pub fn rows(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.lines().filter_map(|row| row.split(',').nth(2).zip(row.split(',').next()))
}

/// The token that a master has for an identity.
pub fn installed<'a>(state: &'a HostState, name: &str) -> Option<&'a str> {
    state.lines(TOKENS_PATH).flat_map(rows).find(|(known, _)| *known == name).map(|(_, value)| value)
}

/// The text of the token file. `value` gives each identity's token, and an identity without one gets no row.
pub fn file(tokens: &BTreeMap<String, Token>, value: impl Fn(&str) -> Option<String>) -> String {
    let row = |(name, token): (&String, &Token)| {
        let groups = if token.groups.is_empty() { String::new() } else { format!(",\"{}\"", token.groups.join(",")) };
        Some(format!("{},{},{name}{groups}\n", value(name)?, token.user))
    };
    tokens.iter().filter_map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::{Facts, FileState};

    #[test]
    fn a_row_that_is_not_text_hides_no_other() {
        let mut state = HostState::bare(Facts::placeholder("m1", [198, 51, 100, 11].into()));
        let content = Some(b"01\xff3,old,old\n4567,ci,ci\n".to_vec());
        state.files.insert(TOKENS_PATH.to_owned(), FileState { mode: 0o600, owner: String::new(), content });
        assert_eq!([installed(&state, "old"), installed(&state, "ci")], [None, Some("4567")]);
    }
}
