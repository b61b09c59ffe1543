//! The steps that all edits of an inventory share: get plain TOML text, save the change, and check the result.
//!
//! The result is a valid inventory in the same encoding. Lines that an edit does not concern keep their bytes, though
//! dotted keys of one table that stood apart are brought together.

use similar::{Algorithm, DiffTag, capture_diff_slices};
use toml_edit::{DocumentMut, InlineTable, Item, Key, Table, TableLike, Value};

use super::encoding::{BOM, decode, decode_keeping_line_ends, encode_like};
use super::model::Inventory;
use super::{Files, syntax, typed};
use crate::error::{Error, Result};

/// Changes the file of this rank. `change` gets and returns [`clean`] text.
pub(super) fn edit(files: &mut Files, rank: usize, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
    let file = files.ranked_mut(rank);
    let name = file.name();
    let before = clean(&file.bytes, &name)?;
    let after = change(&before).map_err(|error| error.at(&name))?;
    file.bytes = encode_like(&file.bytes, &restore(&decode_keeping_line_ends(&file.bytes, &name)?, &before, &after));
    Ok(())
}

/// The text that edits work on: plain TOML, line for line with the file, and ending in a newline.
fn clean(original: &[u8], file: &str) -> Result<String> {
    let text = syntax::normalize(&decode(original, file)?).text;
    Ok(if text.ends_with('\n') { text } else { text + "\n" })
}

pub(super) fn editable(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| Error::input(error.message()))
}

/// Parses edited files. The user never saw their lines, so errors name the `change` instead.
pub(super) fn reread(saved: &Files, change: &str) -> Result<Inventory> {
    typed(saved).map_err(|error| {
        let message = saved.iter().find_map(|file| error.message.strip_prefix(&file.name())).unwrap_or(&error.message);
        let cause = message.split_once(": ").map_or(message, |(_line, cause)| cause);
        Error { help: error.help.clone(), ..Error::input(cause).at(format!("{} {change}", saved.own.name())) }
    })
}

/// A table of the top level, which gets a header at the end of the file if it is new.
pub(super) fn section<'a>(document: &'a mut DocumentMut, key: &str) -> &'a mut Item {
    if !document.contains_key(key) {
        let table = last_table(document);
        document.insert(key, table);
    }
    &mut document[key]
}

/// A new table whose header comes after all others.
fn last_table(document: &mut DocumentMut) -> Item {
    // Comments at the end of the file belong to the table above them, not to the new one.
    let trailing = document.trailing().as_str().unwrap_or_default().trim_end().to_owned();
    let gap = if trailing.is_empty() { "\n" } else { "\n\n" };
    let mut table = Table::new();
    table.decor_mut().set_prefix(trailing + gap);
    // The length is above the position of every table so far, those that were added here included.
    table.set_position(document.to_string().len().try_into().ok());
    document.set_trailing("");
    Item::Table(table)
}

/// The key by which `table` knows this name, which may be written in any case.
pub(super) fn written_key(table: Option<&Item>, name: &str) -> Option<String> {
    let mut keys = table.and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter).map(|(key, _)| key);
    keys.find(|key| key.trim_matches(syntax::is_space).eq_ignore_ascii_case(name)).map(str::to_owned)
}

/// The table of a pool or of the masters. It is made if only an included file has it.
pub(super) fn table_of_group<'a>(document: &'a mut DocumentMut, pool: Option<&str>) -> &'a mut Item {
    let Some(pool) = pool else {
        return section(document, "masters");
    };
    if let Some(key) = written_key(document.get("pools"), pool) {
        return &mut document["pools"][&key];
    }
    if document.get("pools").is_some_and(Item::is_value) {
        set(&mut document["pools"], pool, InlineTable::new());
    } else {
        let (table, mut pools) = (last_table(document), Table::new());
        pools.set_implicit(true);
        document.entry("pools").or_insert(Item::Table(pools))[pool] = table;
    }
    &mut document["pools"][pool]
}

/// Replaces a value, keeping the spaces and the comment around it.
pub(super) fn replace(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(value);
}

pub(super) fn set(table: &mut Item, key: &str, value: impl Into<Value>) {
    let is_new = table.get(key).is_none();
    replace(&mut table[key], value.into());
    if is_new {
        respace(table);
    }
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
