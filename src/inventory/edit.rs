//! The steps that all edits of an inventory share: get plain TOML text, save the change, and check the result.
//!
//! The result is a valid inventory in the same encoding. Lines that an edit does not concern keep their bytes, though
//! dotted keys of one table that stood apart are brought together.

use similar::{Algorithm, DiffTag, capture_diff_slices};
use toml_edit::{DocumentMut, InlineTable, Item, Key};

use super::encoding::{BOM, decode, decode_keeping_line_ends, encode_like};
use super::model::Inventory;
use super::{parse, syntax};
use crate::error::{Error, Result};

/// The text that edits work on: plain TOML, line for line with the file, and ending in a newline.
pub(super) fn clean(original: &[u8], file: &str) -> Result<String> {
    let text = syntax::normalize(&decode(original, file)?).text;
    Ok(if text.ends_with('\n') { text } else { text + "\n" })
}

pub(super) fn editable(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| Error::input(error.message()))
}

/// Applies the change from `before` to `after`, which are both [`clean`] text, to the bytes of the original file.
pub(super) fn save(original: &[u8], file: &str, before: &str, after: &str) -> Result<Vec<u8>> {
    Ok(encode_like(original, &restore(&decode_keeping_line_ends(original, file)?, before, after)))
}

/// Parses an edited file. The user never saw its lines, so errors name the `change` instead.
pub(super) fn reread(saved: &[u8], file: &str, change: &str) -> Result<Inventory> {
    parse(saved, file).map_err(|error| {
        let message = error.message.strip_prefix(file).unwrap_or(&error.message);
        let cause = message.split_once(": ").map_or(message, |(_line, cause)| cause);
        Error { help: error.help.clone(), ..Error::input(cause).at(format!("{file} {change}")) }
    })
}

/// Tidies the spaces of an inline table after a key is added or removed. `toml_edit` attaches the space before `}` to
/// the last value, so it ends up misplaced when another value becomes last. A table over several lines may hold
/// comments, and is left alone.
pub(super) fn respace(table: &mut Item) {
    if let Some(inline) = table.as_inline_table_mut()
        && !inline.is_dotted()
        && !is_over_several_lines(inline)
    {
        inline.fmt();
    }
}

fn is_over_several_lines(table: &InlineTable) -> bool {
    let keys = table.iter().filter_map(|(key, _)| table.key(key));
    let mut prefixes = keys.map(Key::leaf_decor).filter_map(|decor| decor.prefix()?.as_str());
    prefixes.any(|prefix| prefix.contains('\n'))
}

/// Applies the change from `before` to `after`, which are clean text, to the text as it was typed.
fn restore(typed: &str, before: &str, after: &str) -> String {
    let body = typed.trim_start_matches(BOM);
    let lines = lines_with_endings(body);
    let (before, after): (Vec<_>, Vec<_>) = (before.lines().collect(), after.lines().collect());

    let mut text = typed[..typed.len() - body.len()].to_owned();
    let mut needs_line_end = false;
    for change in capture_diff_slices(Algorithm::Myers, &before, &after) {
        let (tag, old, new) = change.as_tag_tuple();
        if tag == DiffTag::Equal {
            text.extend(lines[old].iter().copied());
            needs_line_end = !text.ends_with(['\r', '\n']);
            continue;
        }
        // Endings may be mixed, so new lines take that of the line they replace or follow.
        let mut nearby = lines.iter().take(old.start + 1).rev();
        let ending = nearby.find_map(|line| Some(&line[line.find(['\r', '\n'])?..])).unwrap_or("\n");
        for line in &after[new] {
            if std::mem::take(&mut needs_line_end) {
                text.push_str(ending);
            }
            text.extend([line, ending]);
        }
    }
    if !body.ends_with(['\r', '\n']) {
        text.truncate(text.trim_end_matches(['\r', '\n']).len());
    }
    text
}

fn lines_with_endings(mut text: &str) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let length = match text.find(['\r', '\n']) {
            Some(end) if text[end..].starts_with("\r\n") => end + 2,
            Some(end) => end + 1,
            None => text.len(),
        };
        let (line, rest) = text.split_at(length);
        lines.push(line);
        text = rest;
    }
    lines
}
