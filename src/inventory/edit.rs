//! Edits an inventory on the operator's behalf.
//!
//! The result is an inventory that parses, in the same encoding. Lines that an edit does not concern
//! keep their bytes, though dotted keys of one table that stood apart are brought together.

use semver::Version;
use similar::{Algorithm, DiffTag, capture_diff_slices};
use toml_edit::{DocumentMut, InlineTable, Item, Key, Table, TableLike, Value};

use super::artifacts::{LOGIN_KEYS, SOURCE_KEYS};
use super::encoding::{BOM, decode, decode_keeping_line_ends, encode_like};
use super::model::{Inventory, Source};
use super::{parse, syntax};
use crate::error::{Error, Result};

/// The file with `component` at `version`, and from `source` if one is given. A `sha256` goes
/// with the version and the source that it belongs to, and a login with its server.
pub fn with_version(
    original: &[u8],
    file: &str,
    component: &str,
    version: &Version,
    source: Option<&Source>,
) -> Result<Vec<u8>> {
    let inventory = parse(original, file)?;
    let current = inventory.artifacts.get(component).map(|artifact| &artifact.source);
    let is_kubernetes = component == "kubernetes";
    if !is_kubernetes && source.or(current) == Some(&Source::Host) {
        let cause = format!("{component} is \"host\", so kpush does not choose its version");
        return Err(Error::input(cause).at(file).help("upgrade it on the hosts, or name a source with `--from`"));
    }

    let before = clean(original, file)?;
    let mut document = editable(&before).map_err(|error| error.at(file))?;
    if is_kubernetes && let Some(cluster) = document.get_mut("cluster") {
        set(cluster, "kubernetes", version.to_string());
    }
    if !is_kubernetes || current.is_some() || source.is_some() {
        let item = artifact(&mut document, component);
        edit_artifact(item, component, version, source);
        let listed = inventory.artifacts.get(component).and_then(|artifact| artifact.version.as_ref());
        let listed = if is_kubernetes { Some(&inventory.cluster.kubernetes) } else { listed };
        if listed != Some(version) || source.or(current) != current {
            remove(item, "sha256");
        }
        if source.or(current).and_then(Source::server) != current.and_then(Source::server) {
            LOGIN_KEYS.into_iter().chain(["ca"]).for_each(|key| remove(item, key));
        }
    }

    let saved = save(original, file, &before, &document.to_string())?;
    parse(&saved, file)?;
    Ok(saved)
}

/// The text that edits work on: plain TOML, line for line with the file, and ending in a newline.
pub(super) fn clean(original: &[u8], file: &str) -> Result<String> {
    let text = syntax::mend(&decode(original, file)?).text;
    Ok(if text.ends_with('\n') { text } else { text + "\n" })
}

pub(super) fn editable(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| Error::input(error.message()))
}

/// The file once its [`clean`] text has gone from `before` to `after`.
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

/// The component's entry under whatever spelling it has, made if there is none.
fn artifact<'a>(document: &'a mut DocumentMut, component: &str) -> &'a mut Item {
    if !document.contains_key("artifacts") {
        // Comments at the end of the file belong to the table above them, not to the new one.
        let trailing = document.trailing().as_str().unwrap_or_default().trim_end().to_owned();
        let gap = if trailing.is_empty() { "\n" } else { "\n\n" };
        let mut table = Table::new();
        table.decor_mut().set_prefix(trailing + gap);
        document.set_trailing("");
        document.insert("artifacts", Item::Table(table));
    }
    let artifacts = &mut document["artifacts"];
    let mut keys = artifacts.as_table_like().into_iter().flat_map(TableLike::iter);
    let written = keys.find(|(key, _)| key.trim().eq_ignore_ascii_case(component));
    let key = written.map_or(component, |(key, _)| key).to_owned();
    drop(keys);
    &mut artifacts[&key]
}

fn edit_artifact(item: &mut Item, component: &str, version: &Version, source: Option<&Source>) {
    let entry = match source {
        None if item.is_str() => return,
        Some(Source::Host) => return replace(item, "host".into()),
        None | Some(Source::Upstream) => None,
        Some(Source::Path(path)) => Some(("path", path.to_string_lossy().into_owned())),
        Some(Source::Url(url)) => Some(("url", url.clone())),
        Some(Source::Image(image)) => Some(("image", image.clone())),
        Some(Source::Mirror(origin)) => Some(("mirror", origin.clone())),
    };
    if !item.is_table_like() {
        replace(item, InlineTable::new().into());
    }
    // Kubernetes has its version in [cluster]; a second copy is only kept in step.
    if component != "kubernetes" || item.get("version").is_some() {
        set(item, "version", version.to_string());
    }
    if source.is_some() {
        let kept = entry.as_ref().map(|(key, _)| *key);
        for key in SOURCE_KEYS.into_iter().filter(|key| Some(*key) != kept) {
            remove(item, key);
        }
    }
    if let Some((key, text)) = entry {
        set(item, key, text);
    }
}

/// Replaces a value, keeping the spaces and the comment around it.
fn replace(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(value);
}

fn set(table: &mut Item, key: &str, text: String) {
    let is_new = table.get(key).is_none();
    replace(&mut table[key], text.into());
    if is_new {
        respace(table);
    }
}

fn remove(table: &mut Item, key: &str) {
    if table.as_table_like_mut().and_then(|table| table.remove(key)).is_some() {
        respace(table);
    }
}

/// The space before `}` belongs to the last value, so it strays when that is no longer last.
/// A table over several lines may hold comments, and is left alone.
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
    let mut open = false;
    for change in capture_diff_slices(Algorithm::Myers, &before, &after) {
        let (tag, old, new) = change.as_tag_tuple();
        if tag == DiffTag::Equal {
            text.extend(lines[old].iter().copied());
            open = !text.ends_with(['\r', '\n']);
            continue;
        }
        // Endings may be mixed, so new lines take that of the line they replace or follow.
        let mut nearby = lines.iter().take(old.start + 1).rev();
        let ending = nearby.find_map(|line| Some(&line[line.find(['\r', '\n'])?..])).unwrap_or("\n");
        for line in &after[new] {
            if std::mem::take(&mut open) {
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
