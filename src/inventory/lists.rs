//! Finds a group's `hosts` in the text of a valid inventory, in any of the ways that TOML can write it.
//!
//! A group is a pool or the masters. Functions take it as `Some(pool)`, or as `None` for the masters.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_edit::{Array, ArrayOfTables, InlineTable, Item, Key, Table, Value};

use super::address::Pattern;
use super::edit::{editable, respace, section};
use super::layout::{Span, line_start, next_line, splice, table_end};
use super::model::{Host, Role};
use super::syntax::is_space;
use crate::error::{Error, Result};

type Written<'a> = Spanned<DeValue<'a>>;

pub(super) struct List {
    /// The dotted keys of the group's table, with the pool spelled as the file has it.
    pub path: String,
    pub span: Span,
    pub entries: Vec<Entry>,
}

/// One item of a list.
pub(super) struct Entry {
    pub form: Form,
    /// Where the entry is in the text. For a [`Form::Section`] this covers whole lines.
    pub span: Span,
    /// The strings that may hold a range, in the order written.
    pub patterns: Vec<(Span, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Text,
    Inline,
    /// A table under its own `[[pools.NAME.hosts]]` header.
    Section,
}

impl Entry {
    /// How many hosts it stands for.
    pub fn count(&self) -> usize {
        let patterns = self.patterns.iter().flat_map(|(_, text)| text.split(['=', ',']));
        patterns.filter_map(|text| Pattern::parse(text).ok()).map(|pattern| pattern.count()).max().unwrap_or(1)
    }
}

/// The group whose `hosts` lists `host`. A master is listed under `[masters]`, even if it belongs to a pool.
pub(super) fn group_of(host: &Host) -> Option<&str> {
    host.pool.as_deref().filter(|_| host.role == Role::Worker)
}

/// The dotted keys of a group's table.
pub(super) fn path(pool: Option<&str>) -> String {
    pool.map_or("masters".to_owned(), |pool| format!("pools.{}", Key::new(pool)))
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Rewrites a valid `[NAME=]ADDRESS` or `node_ip` so that its ranges cover only the hosts at the indexes in `places`.
pub(super) fn narrowed(text: &str, places: &Range<usize>) -> String {
    let part = |text: &str| Pattern::parse(text).map_or(text.to_owned(), |pattern| pattern.part(places));
    let separator = if text.contains('=') { "=" } else { "," };
    text.split(separator).map(|text| part(text.trim_matches(is_space))).collect::<Vec<_>>().join(separator)
}

/// Groups ascending indexes into ranges of consecutive ones.
pub(super) fn runs(places: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for place in places {
        match runs.last_mut() {
            Some(run) if run.end == place => run.end += 1,
            _ => runs.push(place..place + 1),
        }
    }
    runs
}

/// The error for an edit whose result would differ from what was asked for.
pub(super) fn cannot_edit() -> Error {
    Error::input("kpush cannot make this change to the hosts as they are written").help("edit the file by hand")
}

fn is_named(key: &str, pool: &str) -> bool {
    key.trim_matches(is_space).eq_ignore_ascii_case(pool)
}

pub(super) fn spanned(text: &str) -> Result<DeTable<'_>> {
    DeTable::parse(text).map(Spanned::into_inner).map_err(|_| cannot_edit())
}

pub(super) fn group<'a>(root: &'a DeTable<'a>, pool: Option<&str>) -> Option<(String, &'a Written<'a>)> {
    let Some(pool) = pool else {
        return Some((path(None), root.get("masters")?));
    };
    let mut pools = root.get("pools")?.get_ref().as_table()?.iter();
    pools.find(|(key, _)| is_named(key.get_ref(), pool)).map(|(key, table)| (path(Some(key.get_ref())), table))
}

/// The offset at which `value` and everything nested in it ends. A table's own span may cover only its header.
fn end(value: &Written) -> usize {
    let inner = match value.get_ref() {
        DeValue::Table(table) => table.values().map(end).max(),
        DeValue::Array(items) => items.iter().map(end).max(),
        _ => None,
    };
    value.span().end.max(inner.unwrap_or(0))
}

/// Locates the group's `hosts`, which must be a TOML list. [`with_list`] makes sure of that.
pub(super) fn find(text: &str, pool: Option<&str>) -> Result<List> {
    let root = spanned(text)?;
    let (path, table) = group(&root, pool).ok_or_else(cannot_edit)?;
    let hosts = table.get_ref().get("hosts").ok_or_else(cannot_edit)?;
    let items = hosts.get_ref().as_array().ok_or_else(cannot_edit)?;
    Ok(List { path, span: hosts.span(), entries: items.iter().map(|item| entry(text, item)).collect() })
}

fn entry(text: &str, item: &Written) -> Entry {
    let start = item.span().start;
    let (form, span) = match text.as_bytes().get(start) {
        Some(b'[') => (Form::Section, line_start(text, start)..next_line(text, end(item))),
        Some(b'{') => (Form::Inline, item.span()),
        _ => (Form::Text, item.span()),
    };
    let values = ["name", "address", "node_ip"].into_iter().filter_map(|key| item.get_ref().get(key)).chain([item]);
    let values = values.flat_map(|value| value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items));
    let mut patterns: Vec<_> =
        values.filter_map(|value| Some((value.span(), value.get_ref().as_str()?.to_owned()))).collect();
    patterns.sort_by_key(|(span, _)| span.start);
    Entry { form, span, patterns }
}

/// Rewrites the text so that the group's `hosts` is a list. It wraps a single host in a list, and creates the key or
/// the whole pool if either is missing.
pub(super) fn with_list(text: &str, pool: Option<&str>) -> Result<String> {
    if find(text, pool).is_ok() {
        return Ok(text.to_owned());
    }
    let mut document = editable(text)?;
    let table = match pool {
        None => section(&mut document, "masters"),
        Some(pool) => {
            let Some(pools) = document.get_mut("pools") else {
                return with_section(text, pool);
            };
            let written = || pools.as_table_like().into_iter().flat_map(|pools| pools.iter());
            let key = written().find(|(key, _)| is_named(key, pool)).map(|(key, _)| key.to_owned());
            if key.is_none() {
                let sibling = written().last().map(|(_, sibling)| sibling);
                if sibling.and_then(Item::as_table).is_some_and(Table::is_dotted) {
                    let mut table = Table::new();
                    table.set_dotted(true);
                    pools[pool] = Item::Table(table);
                } else if sibling.unwrap_or(pools).is_value() {
                    pools[pool] = InlineTable::new().into();
                    respace(pools);
                } else {
                    return with_section(text, pool);
                }
            }
            &mut pools[key.as_deref().unwrap_or(pool)]
        }
    };
    let hosts = &mut table["hosts"];
    let is_new = hosts.is_none();
    *hosts = listed(std::mem::take(hosts));
    if is_new {
        respace(table);
    }
    Ok(document.to_string())
}

/// Writes `settings` into a pool that [`with_list`] has just created.
pub(super) fn with_settings(text: &str, pool: &str, settings: Vec<(&str, toml_edit::Value)>) -> Result<String> {
    let mut document = editable(text)?;
    let table = &mut document["pools"][pool];
    for (key, value) in settings {
        table[key] = value.into();
        respace(table);
    }
    Ok(document.to_string())
}

fn listed(hosts: Item) -> Item {
    match hosts {
        Item::Table(table) if !table.is_dotted() => Item::ArrayOfTables(ArrayOfTables::from_iter([table])),
        other => {
            let mut list = Array::new();
            if let Ok(mut host) = other.into_value() {
                *list.decor_mut() = std::mem::take(host.decor_mut());
                if let Some(table) = host.as_inline_table_mut() {
                    table.set_dotted(false);
                }
                list.push_formatted(host);
            }
            list.into()
        }
    }
}

pub(super) fn empty_section(path: &str) -> String {
    format!("[{path}]\nhosts = []\n")
}

/// Adds an empty pool below the other pools, or at the end of the file if there are none.
fn with_section(text: &str, pool: &str) -> Result<String> {
    let root = spanned(text)?;
    let at = root.get("pools").map_or(text.len(), |pools| table_end(text, end(pools)));
    let gap = if text[..at].ends_with("\n\n") { "" } else { "\n" };
    Ok(splice(text, at..at, &format!("{gap}{}", empty_section(&path(Some(pool))))))
}

/// Whether the pool has a header or keys of its own, so that it still exists once its `[[pools.NAME.hosts]]` tables are
/// removed.
pub(super) fn has_own_table(text: &str, pool: &str) -> Result<bool> {
    let document = editable(text)?;
    let mut pools = document.get("pools").and_then(Item::as_table).into_iter().flatten();
    let table = pools.find(|(key, _)| is_named(key, pool)).and_then(|(_, table)| table.as_table());
    Ok(table.is_some_and(|table| table.is_dotted() || !table.is_implicit()))
}
