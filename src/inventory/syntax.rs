//! Parses TOML that may have been pasted from a web page or a word processor.
//!
//! Normalizing such text never adds or removes a line, and never touches the inside of a string or a comment.

use toml::de::{DeTable, DeValue};

use super::report::{Problem, Report};

const CURLY_DOUBLE: [char; 3] = ['“', '”', '„'];
const CURLY_SINGLE: [char; 2] = ['‘', '’'];

pub(super) struct Normalized {
    pub text: String,
    /// Where in `text` a string opened with a curly quote.
    curly: Vec<usize>,
}

/// Replaces Unicode spaces with plain ones. Curly quotes are errors, but are straightened as well, so that the rest of
/// the file can be checked in the same pass.
pub(super) fn normalize(typed: &str) -> Normalized {
    let mut text = String::with_capacity(typed.len());
    let mut curly = Vec::new();
    let mut rest = typed;
    while let Some(first) = rest.chars().next() {
        let mut taken = first.len_utf8();
        if first == '#' {
            taken = rest.find('\n').unwrap_or(rest.len());
            text.push_str(&rest[..taken]);
        } else if first == '"' || first == '\'' {
            taken = string_length(rest);
            text.push_str(&rest[..taken]);
        } else if let Some(quote) = straightened(first) {
            curly.push(text.len());
            let inside = &rest[taken..];
            let closes = |next: char| next == quote || straightened(next) == Some(quote);
            let end = inside.find(|next| next == '\n' || closes(next));
            let (body, after) = inside.split_at(end.unwrap_or(inside.len()));
            text.push(quote);
            text.push_str(body);
            text.push(quote);
            taken = rest.len() - after.strip_prefix(closes).unwrap_or(after).len();
        } else if !first.is_ascii() && is_space(first) {
            text.push(' ');
        } else {
            text.push(first);
        }
        rest = &rest[taken..];
    }
    Normalized { text, curly }
}

/// White space, and the invisible characters that come along with pasted text.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{200b}' | '\u{feff}')
}

fn straightened(character: char) -> Option<char> {
    if CURLY_DOUBLE.contains(&character) { Some('"') } else { CURLY_SINGLE.contains(&character).then_some('\'') }
}

/// The length of the string that `text` starts with, quotes included.
pub(super) fn string_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let quote = bytes[0];
    let width = if bytes.starts_with(&[quote; 3]) { 3 } else { 1 };
    let mut index = width;
    while let Some(&byte) = bytes.get(index) {
        if byte == b'\\' && quote == b'"' {
            index += 2;
        } else if width == 1 && (byte == quote || byte == b'\n') {
            return index + 1;
        } else if bytes[index..].starts_with(&[quote; 3]) {
            // A multi-line string may end in quotes of its own.
            return index + bytes[index..].iter().take_while(|next| **next == quote).count();
        } else {
            index += 1;
        }
    }
    text.len()
}

/// The document, unless its syntax is too broken to tell what was meant.
pub(super) fn parse<'a>(normalized: &'a Normalized, report: &Report) -> Option<DeValue<'a>> {
    let mut curly = normalized.curly.clone();
    curly.dedup_by_key(|offset| report.line(*offset));
    for offset in curly {
        report.add(Some(offset), curly_quote());
    }
    let (document, mut errors) = DeTable::parse_recoverable(&normalized.text);
    if errors.is_empty() {
        return Some(DeValue::Table(document.into_inner()));
    }
    // An error at the very end would otherwise point at a line that does not exist.
    let last = normalized.text.trim_end().len().saturating_sub(1);
    let offset = |error: &toml::de::Error| error.span().map(|span| span.start.min(last));
    errors.sort_by_key(offset);
    // Only the first error on a line is kept, since the others follow from it.
    errors.dedup_by_key(|error| offset(error).map(|offset| report.line(offset)));
    for error in &errors {
        let line = offset(error).map_or("", |offset| line_around(&normalized.text, offset));
        report.add(offset(error), explain(error.message(), line));
    }
    None
}

fn line_around(text: &str, offset: usize) -> &str {
    let offset = text.floor_char_boundary(offset);
    let start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    text[start..].lines().next().unwrap_or_default()
}

fn curly_quote() -> Problem {
    Problem::new("a curly quote cannot open or close a string", "retype the quotes on this line as straight ones: \"")
}

fn explain(message: &str, line: &str) -> Problem {
    let code = line.split('#').next().unwrap_or_default();
    if code.contains(CURLY_DOUBLE) || code.contains(CURLY_SINGLE) {
        return curly_quote();
    }
    // To TOML, a bare version or address is a number with too many dots.
    let message = if message.starts_with("invalid float") { "this value needs quotes" } else { message };
    let help = if message.contains("duplicate") {
        "a key or table may appear once: remove one, or merge the two"
    } else if message.contains("escape") || message.contains("unicode") {
        "put text with backslashes, such as a Windows path, in single quotes"
    } else if message.contains("unquoted key") {
        "put a key with other characters in quotes: \"example.com/key\" = \"value\""
    } else if message.contains("unclosed") {
        "add the closing bracket, and check the quotes and commas before it"
    } else if message.contains("boolean") {
        "write true or false in lower case, and put other text in quotes"
    } else {
        "write key = \"text\", with quotes around versions and addresses and commas between items"
    };
    Problem::new(format!("not valid TOML: {message}"), help)
}
