//! Typed access to a parsed TOML document, which keeps the position of every value.
//!
//! A method that cannot give a value that is in the file has already reported why, so callers carry on without it.
//! Where several files set a value, tables merge by key as they are read, and anything else is the winning file's.

use std::collections::BTreeMap;

use serde_json::{Map, Number, Value};
use toml::de::{DeTable, DeValue};

use super::parsers::Checked;
use super::report::{Problem, Report, clip};
use super::syntax::is_space;
use crate::names::closest;

/// Keys that people bring from other installers, each with kpush's word for it.
const SYNONYMS: &[(&str, &str)] = &[
    ("control_plane", "masters"),
    ("host", "address"),
    ("hostname", "name"),
    ("identity_file", "key"),
    ("ip", "address"),
    ("nodes", "hosts"),
    ("pod_cidr", "pods"),
    ("private_key", "key"),
    ("service_cidr", "services"),
    ("username", "user"),
    ("version", "kubernetes"),
    ("workers", "pools"),
];

/// The length that keys and choices are cut to. No known one is longer, and cutting keeps messages short and the search
/// for a similar word cheap.
const MAX_WORD: usize = 64;

/// A value in the file, with its position for errors.
#[derive(Clone)]
pub(super) struct Node<'a> {
    report: &'a Report<'a>,
    value: &'a DeValue<'a>,
    offset: usize,
    /// The dotted keys that lead here.
    path: String,
    /// The same key in the files that this one wins over, the weakest first. Under a table there are only tables.
    beneath: Vec<Node<'a>>,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a DeValue<'a>, report: &'a Report<'a>) -> Self {
        Self { report, value, offset: 0, path: String::new(), beneath: Vec::new() }
    }

    /// This value with that of a file which wins over it on top.
    pub fn under(mut self, mut winner: Self) -> Self {
        if self.value.is_table() == winner.value.is_table() {
            winner.beneath = std::mem::take(&mut self.beneath);
            winner.beneath.push(self);
        }
        winner
    }

    /// The value in the winning file, with nothing merged into it.
    pub fn alone(&self) -> Self {
        Self { path: self.path.clone(), beneath: Vec::new(), ..*self }
    }

    /// The value in each file that sets it, the weakest first.
    pub fn layers(&self) -> impl Iterator<Item = Self> {
        self.beneath.iter().cloned().chain([self.alone()])
    }

    pub fn rank(&self) -> usize {
        self.report.rank
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// The last of the keys that lead here.
    pub fn key(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    pub fn file_and_line(&self) -> String {
        self.report.file_and_line(self.offset)
    }

    /// The value of a key, if this is a table that has it. Nothing is reported.
    pub fn get(&self, key: &str) -> Option<Self> {
        self.find(|written| written == key)
    }

    /// Like `get`, for a name that may be written in any case.
    pub fn get_named(&self, name: &str) -> Option<Self> {
        self.find(|written| written.trim_matches(is_space).eq_ignore_ascii_case(name))
    }

    fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let layers = self.layers().filter(|layer| layer.value.is_table());
        let entries = layers.flat_map(|layer| layer.own_entries()).filter(|(key, _)| is_wanted(key));
        entries.map(|(_, node)| node).reduce(Self::under)
    }

    /// A table's values or a list's items. Nothing is reported.
    pub fn children(&self) -> Vec<Self> {
        match self.value {
            DeValue::Table(_) => self.entries().into_iter().map(|(_, node)| node).collect(),
            DeValue::Array(_) => self.items(),
            _ => Vec::new(),
        }
    }

    pub fn line(&self) -> usize {
        self.report.line(self.offset)
    }

    pub fn place(&self) -> String {
        self.report.place(self.offset)
    }

    pub fn value(&self) -> &'a DeValue<'a> {
        self.value
    }

    pub fn refuse(&self, cause: impl AsRef<str>, help: impl Into<String>) {
        let cause = format!("{}: {}", self.path, cause.as_ref());
        self.report.add(Some(self.offset), Problem::new(cause, help));
    }

    pub fn check<T>(&self, checked: Checked<T>) -> Option<T> {
        checked.map_err(|problem| self.refuse(problem.cause, problem.help)).ok()
    }

    /// Reports a problem without quoting the file's line, which may hold a secret.
    pub fn refuse_unquoted(&self, cause: &str, help: &str) {
        self.report.add(None, Problem::new(format!("{}: {cause}", self.path), help));
    }

    fn expected<T>(&self, what: &str, help: impl Into<String>) -> Option<T> {
        let found = match self.value {
            DeValue::String(_) => "text",
            DeValue::Integer(_) | DeValue::Float(_) => "a number",
            DeValue::Boolean(_) => "a boolean",
            DeValue::Datetime(_) => "a date or time",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.refuse(format!("expected {what}, found {found}"), help);
        None
    }

    fn printable(&self, text: &str) -> Option<String> {
        // U+2028 and U+2029 count as control characters, since YAML takes them for line breaks.
        let control = |next: &char| next.is_control() || matches!(next, '\u{2028}' | '\u{2029}');
        let Some(character) = text.chars().find(control) else {
            return Some(text.to_owned());
        };
        self.refuse(
            format!("holds the control character {character:?}"),
            "remove it; if a backslash was meant, put the text in single quotes",
        );
        None
    }

    /// A string, a number or a boolean as text, with its spaces.
    pub fn verbatim(&self) -> Option<String> {
        match self.value {
            DeValue::String(text) => self.printable(text),
            DeValue::Integer(_) => self.json().map(|number| number.to_string()),
            // A float keeps its spelling, since the version 1.30 would otherwise become 1.3.
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            DeValue::Boolean(value) => Some(value.to_string()),
            DeValue::Table(_) => {
                self.expected("one value", "write key = \"value\", and put a key that holds dots in quotes")
            }
            _ => self.expected("one value", "write one value, in quotes"),
        }
    }

    /// Trims the value's text and parses it. A failure is reported at the value's line.
    pub fn parse<T>(&self, parser: impl FnOnce(&str) -> Checked<T>) -> Option<T> {
        let text = match self.value {
            DeValue::String(text) => self.printable(text.trim_matches(is_space))?,
            _ => self.verbatim()?,
        };
        self.check(parser(&text))
    }

    /// Parses a list's items, each of which may hold several values between commas, as Kubernetes' flags do.
    pub fn comma_separated<T>(&self, parser: impl Fn(&str) -> Checked<T>) -> Option<Vec<T>> {
        let split = |text: &str| text.split(',').map(|part| parser(part.trim_matches(is_space))).collect();
        let items: Vec<Option<Vec<T>>> = self.items().iter().map(|item| item.parse(split)).collect();
        Some(items.into_iter().collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// A list's items. One value alone is a list of one.
    pub fn items(&self) -> Vec<Self> {
        let DeValue::Array(items) = self.value else {
            return vec![self.clone()];
        };
        let item = |item: &'a toml::Spanned<DeValue<'a>>| Self {
            value: item.get_ref(),
            offset: item.span().start,
            ..self.alone()
        };
        items.iter().map(item).collect()
    }

    fn as_table(&self) -> Option<&'a DeTable<'a>> {
        let help = || format!("write [{}] or {{ key = \"value\" }}", self.path);
        self.value.as_table().or_else(|| self.expected("a table", help()))
    }

    /// Merges what `entries` gives for each file's table. A key has the position at which it first appears.
    fn merged<K: Ord + Clone>(&self, entries: impl Fn(&Self) -> Vec<(K, Self)>) -> Vec<(K, Self)> {
        if self.beneath.is_empty() || !self.value.is_table() {
            return entries(self);
        }
        let (mut keys, mut nodes) = (Vec::new(), BTreeMap::<K, Self>::new());
        for (key, node) in self.layers().flat_map(|layer| entries(&layer)) {
            let node = match nodes.remove(&key) {
                Some(weaker) => weaker.under(node),
                None => {
                    keys.push(key.clone());
                    node
                }
            };
            nodes.insert(key, node);
        }
        keys.iter().filter_map(|key| nodes.remove_entry(key)).collect()
    }

    /// A table's keys and values, in the order written.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        self.merged(Self::own_entries)
    }

    fn own_entries(&self) -> Vec<(&'a str, Self)> {
        let mut entries = Vec::new();
        for (key, value) in self.as_table().into_iter().flatten() {
            let node = Self {
                report: self.report,
                value: value.get_ref(),
                offset: key.span().start,
                path: join(&self.path, key.get_ref()),
                beneath: Vec::new(),
            };
            entries.push((&**key.get_ref(), node));
        }
        entries.sort_by_key(|(_, node)| node.offset);
        entries
    }

    /// The entries of a table whose keys the operator chooses. Keys that are the same once parsed are refused.
    pub fn named(&self, parser: impl Fn(&str) -> Checked<String>) -> Vec<(String, Self)> {
        self.merged(|layer| layer.own_named(&parser))
    }

    fn own_named(&self, parser: impl Fn(&str) -> Checked<String>) -> Vec<(String, Self)> {
        let mut lines = BTreeMap::new();
        let mut named = Vec::new();
        for (key, node) in self.own_entries() {
            let Some(name) = node.check(parser(key.trim_matches(is_space))) else {
                continue;
            };
            match lines.insert(name.clone(), node.line()) {
                Some(line) => node.refuse(format!("`{name}` is already set on line {line}"), "remove one of the two"),
                None => named.push((name, node)),
            }
        }
        named
    }

    /// Opens a table, and reports each of its keys that is not among `keys`.
    pub fn table(&self, keys: &[&str]) -> Table<'a> {
        let mut table = Table {
            report: self.report,
            path: self.path.clone(),
            offset: (!self.path.is_empty()).then_some(self.offset),
            entries: BTreeMap::new(),
            explained: Vec::new(),
        };
        if !self.value.is_table() {
            table.explained.extend(keys.iter().map(ToString::to_string));
        }
        for (key, node) in self.entries() {
            if keys.contains(&key) {
                table.entries.insert(key, node);
                continue;
            }
            let meant = synonym(key, keys).or_else(|| closest_word(key, keys));
            table.explained.extend(meant.map(str::to_owned));
            node.refuse(
                "unknown key",
                match meant {
                    _ if key == "include" => "move it to the top of the file, above the first [table]".to_owned(),
                    Some("pools") => "did you mean `pools`, as in [pools.workers]?".to_owned(),
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => format!("the keys here are {}", keys.join(", ")),
                },
            );
        }
        table
    }

    /// A table of anything at all, for `vars` and `config`.
    pub fn object(&self) -> Map<String, Value> {
        let entries = self.entries().into_iter();
        entries.filter_map(|(key, node)| Some((key.to_owned(), node.json()?))).collect()
    }

    fn json(&self) -> Option<Value> {
        let number = match self.value {
            DeValue::String(text) => return Some(Value::from(&**text)),
            DeValue::Boolean(value) => return Some(Value::from(*value)),
            DeValue::Datetime(time) => return Some(Value::from(time.to_string())),
            DeValue::Array(_) => return Some(self.items().iter().filter_map(Self::json).collect()),
            DeValue::Table(_) => return Some(Value::Object(self.object())),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok().map(Number::from),
            DeValue::Float(number) => number.as_str().parse().ok().and_then(Number::from_f64),
        };
        if number.is_none() {
            self.refuse("the number is out of range", "put it in quotes to keep it as text");
        }
        number.map(Value::Number)
    }
}

/// A table with a fixed set of keys. A table that the file lacks is read as empty.
pub(super) struct Table<'a> {
    report: &'a Report<'a>,
    path: String,
    offset: Option<usize>,
    entries: BTreeMap<&'a str, Node<'a>>,
    /// Keys that are not reported as missing, because an earlier error such as a misspelling already explains that.
    explained: Vec<String>,
}

impl<'a> Table<'a> {
    /// Forgets what the files below `rank` say for these keys.
    pub fn forget_below(&mut self, rank: usize, keys: &[&str]) {
        self.entries.retain(|key, node| {
            node.beneath.retain(|weaker| weaker.rank() >= rank || !keys.contains(key));
            node.rank() >= rank || !keys.contains(key)
        });
    }

    /// For a table that takes one of several `forms`, each with its own keys: a file that chooses a form replaces the other
    /// forms of the files that it wins over.
    pub fn choosing(mut self, forms: &[&[&str]]) -> Self {
        let rank = |form: &[&str]| form.iter().filter_map(|key| self.get(key)).map(Node::rank).max();
        let ranks = Vec::from_iter(forms.iter().map(|form| rank(form)));
        let winner = ranks.iter().flatten().copied().max().unwrap_or_default();
        for (form, _) in forms.iter().zip(ranks).filter(|(_, rank)| *rank != Some(winner)) {
            self.forget_below(winner, form);
        }
        self
    }

    pub fn get(&self, key: &str) -> Option<&Node<'a>> {
        self.entries.get(key)
    }

    pub fn named(&self, key: &str, parser: impl Fn(&str) -> Checked<String>) -> Vec<(String, Node<'a>)> {
        self.get(key).map(|node| node.named(parser)).unwrap_or_default()
    }

    pub fn section(&self, key: &str, keys: &[&str]) -> Self {
        if let Some(node) = self.get(key) {
            return node.table(keys);
        }
        let explained = keys.iter().filter(|_| self.explains(key));
        Self { explained: explained.map(ToString::to_string).collect(), ..self.empty_section(key) }
    }

    pub fn empty_section(&self, key: &str) -> Self {
        let path = join(&self.path, key);
        Self { report: self.report, path, offset: self.offset, entries: BTreeMap::new(), explained: Vec::new() }
    }

    pub fn insert(&mut self, key: &'a str, node: Node<'a>) {
        self.entries.insert(key, node);
    }

    pub fn require(&self, key: &str, example: &str) -> Option<&Node<'a>> {
        let node = self.get(key);
        if node.is_none() && !self.explains(key) {
            let place = match self.offset {
                Some(_) => String::new(),
                None => format!("[{}] with ", self.path),
            };
            let cause = format!("{} is missing", join(&self.path, key));
            let help = format!("add {place}{key} = {example}");
            self.report.add(self.offset, Problem::new(cause, help));
        }
        node
    }

    fn explains(&self, key: &str) -> bool {
        self.explained.iter().any(|explained| explained == key)
    }
}

fn join(path: &str, key: &str) -> String {
    let dot = if path.is_empty() { "" } else { "." };
    format!("{path}{dot}{}", clip(key, MAX_WORD))
}

fn synonym(typed: &str, keys: &[&str]) -> Option<&'static str> {
    let fits = |(other, ours): &&(&str, &str)| *other == typed && keys.contains(ours);
    SYNONYMS.iter().find(fits).map(|(_, ours)| *ours)
}

/// The word that `typed` is most likely a misspelling of.
pub(super) fn closest_word<'w>(typed: &str, words: &[&'w str]) -> Option<&'w str> {
    closest(&clip(typed, MAX_WORD), words.iter().copied())
}
