//! Bounds the memory that reading TOML takes. The parser needs some hundred bytes for each value,
//! however short, so the size of a file in bytes says little.

use super::syntax::string_length;
use crate::error::{Error, Result};

const MAX_TOKENS: usize = 1_000_000;

/// Refuses text with too many tokens. Bare keys and values are not counted, since each has punctuation beside it that
/// is.
pub fn check_tokens(text: &str, file: &str) -> Result<()> {
    count_tokens(text, file, 0).map(drop)
}

/// Like [`check_tokens`], for a file that adds to the `tokens` of others. Returns the new sum.
pub(super) fn count_tokens(text: &str, file: &str, mut tokens: usize) -> Result<usize> {
    let mut rest = text;
    while let Some(start) = rest.find(|next: char| !next.is_ascii_alphanumeric() && next != '_' && next != '-') {
        rest = &rest[start..];
        let length = match rest.chars().next() {
            Some('#') => rest.find('\n').unwrap_or(rest.len()),
            Some('"' | '\'') => string_length(rest),
            Some(' ' | '\t') => rest.len() - rest.trim_start_matches([' ', '\t']).len(),
            other => other.map_or(1, char::len_utf8),
        };
        tokens += 1;
        if tokens > MAX_TOKENS {
            let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
            let cause = format!("{file}:{line}: the file is over the limit of {MAX_TOKENS} TOML tokens");
            return Err(Error::input(cause).help("put bulky data into a template or an artifact"));
        }
        rest = &rest[length..];
    }
    Ok(tokens)
}
