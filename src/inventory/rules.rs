//! The kinds of value that a key can have. Each rule holds both the value's JSON Schema and its reader.
//!
//! A rule's `description` is what an editor shows for the key.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::keys::{Declaration, Section};
use super::parsers::{self, Checked};
use super::reader::{Node, Table};
use super::schema;

pub(super) type Parser<T> = fn(&str) -> Checked<T>;
type Reader<T> = Box<dyn Fn(&Node) -> Option<T> + Send + Sync>;
type Fallback<T> = Box<dyn Fn(&Table, &str) -> Option<T> + Send + Sync>;

pub(super) struct Rule<T> {
    schema: Value,
    is_required: bool,
    /// Keys that the table takes in place of this one; see [`include`].
    included: Option<Vec<Declaration>>,
    read: Reader<T>,
    /// Gives the value of a key that is missing or invalid. It gets the key's table and name.
    fallback: Fallback<T>,
}

impl<T: 'static> Rule<T> {
    pub fn new(schema: Value, read: impl Fn(&Node) -> Option<T> + Send + Sync + 'static) -> Self {
        Self { schema, is_required: false, included: None, read: Box::new(read), fallback: Box::new(|_, _| None) }
    }

    pub fn apply(&self, table: &Table, name: &str) -> Option<T> {
        table.get(name).and_then(&self.read).or_else(|| (self.fallback)(table, name))
    }

    pub fn declarations(&self, name: &'static str) -> Vec<Declaration> {
        let own = || vec![Declaration { name, schema: self.schema.clone(), is_required: self.is_required }];
        self.included.clone().unwrap_or_else(own)
    }

    pub fn or_else(self, fallback: impl Fn(&Table, &str) -> Option<T> + Send + Sync + 'static) -> Self {
        Self { fallback: Box::new(fallback), ..self }
    }

    pub fn or(self, default: impl Into<T> + Clone + Send + Sync + 'static) -> Self {
        self.or_else(move |_, _| Some(default.clone().into()))
    }

    /// Reports a missing key, and suggests `example` as its value.
    pub fn required(self, example: &'static str) -> Self {
        self.required_in_schema().or_else(move |table, name| table.require(name, example).and(None))
    }

    /// Marks a table as required when its absence is reported through the keys that it lacks.
    pub fn required_in_schema(self) -> Self {
        Self { is_required: true, ..self }
    }

    pub fn optional(self) -> Rule<Option<T>> {
        let Self { schema, is_required, included, read, fallback } = self;
        let read: Reader<_> = Box::new(move |node| read(node).map(Some));
        Rule { schema, is_required, included, read, fallback: Box::new(move |table, name| Some(fallback(table, name))) }
    }

    /// Changes the value after it is read.
    pub fn map(self, change: fn(T) -> T) -> Self {
        Self { read: Box::new(move |node| (self.read)(node).map(change)), ..self }
    }

    /// Reads the value only if `check` passes. The check reports its own problem.
    pub fn only_if(self, check: fn(&Node) -> bool) -> Self {
        Self { read: Box::new(move |node| check(node).then(|| (self.read)(node))?), ..self }
    }
}

pub(super) fn text<T: 'static>(description: &str, parser: Parser<T>) -> Rule<T> {
    Rule::new(schema::text(description), move |node| node.parse(parser))
}

pub(super) fn integer<T: 'static>(description: &str, parser: Parser<T>) -> Rule<T> {
    Rule::new(schema::typed("integer", description), move |node| node.parse(parser))
}

pub(super) fn boolean(description: &str) -> Rule<bool> {
    Rule::new(schema::typed("boolean", description), |node| node.parse(parsers::boolean))
}

pub(super) fn choice<T: Copy + Sync>(description: &str, choices: &'static [(&str, T)]) -> Rule<T> {
    let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
    Rule::new(schema::choice(description, &words), |node| node.parse(|text| parsers::choice(text, choices)))
}

/// A list of texts, which is empty by default.
pub(super) fn list<T: 'static>(description: &str, parser: Parser<T>) -> Rule<Vec<T>> {
    let read = move |node: &Node| Some(node.items().iter().filter_map(|item| item.parse(parser)).collect());
    Rule::new(schema::texts(description), read).or_else(|_, _| Some(Vec::new()))
}

/// One text, or a list with one for each address family.
pub(super) fn per_family<T: 'static>(description: &str, read: fn(&Node) -> Option<T>) -> Rule<T> {
    let forms = [schema::text("One family's"), schema::texts("One of each family, the primary first")];
    Rule::new(schema::either(description, forms), read)
}

/// A table of any values, which is empty by default.
pub(super) fn object(description: &str) -> Rule<Map<String, Value>> {
    Rule::new(schema::typed("object", description), |node| Some(node.object())).or(Map::new())
}

/// A table whose keys the operator chooses, which is empty by default.
pub(super) fn named<T: 'static>(description: &str, key: Parser<String>, each: Rule<T>) -> Rule<BTreeMap<String, T>> {
    let read = move |node: &Node| {
        Some(node.named(key).into_iter().filter_map(|(name, node)| Some((name, (each.read)(&node)?))).collect())
    };
    Rule::new(schema::named(description, each.schema), read).or_else(|_, _| Some(BTreeMap::new()))
}

/// A table that has no value unless the file has it.
pub(super) fn table<S: Section>(description: &str) -> Rule<S> {
    Rule::new(schema::table::<S>(description), |node| S::read(&S::open(node)))
}

/// A table that is read as empty when the file lacks it, so that its keys get their defaults.
pub(super) fn table_or_defaults<S: Section>(description: &str) -> Rule<S> {
    table(description).or_else(|parent, name| S::read(&parent.section(name, &S::names())))
}

/// A key that its user parses from [`Key::node`](super::keys::Key::node), since its meaning depends on other keys.
pub(super) fn parsed_later(schema: Value) -> Rule<()> {
    Rule::new(schema, |_| Some(()))
}

/// Lets a table take keys that are declared elsewhere. The name given to this rule is not itself a key.
pub(super) fn include<T: 'static>(keys: &[Declaration]) -> Rule<T> {
    // Whether an included key is needed depends on the rest of the table, which the schema does not express.
    let keys = keys.iter().map(|key| Declaration { is_required: false, ..key.clone() });
    Rule { included: Some(keys.collect()), ..Rule::new(Value::Null, |_| None) }
}
