//! `[components.NAME.files]`: the operator's own files that a daemon reads, each under the flag that names it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::keys::{Keys, Section, section};
use super::parsers::{self, Checked, not_a};
use super::reader::Node;
use super::rules::{Rule, boolean, text};
use super::schema;

const LONGEST_KEY: usize = 128;

section! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct ComponentFile {
        path: PathBuf = text("The file; one that ends in .j2 is a template", parsers::path).required("\"audit.yaml\""),
        secret: bool = boolean("Whether it is never shown, and only root may read it").or(false),
        flag: bool = boolean("False for a companion, which only other files name").or(true),
    }
}

impl ComponentFile {
    pub(super) fn rule() -> Rule<BTreeMap<String, Self>> {
        let forms = [schema::text("Its path"), schema::table::<Self>("Its path and settings")];
        let schema = schema::named("Files, by the flag that gets each one's path", schema::either("A file", forms));
        let all = |node: &Node| {
            let entries = node.named(key).into_iter();
            Some(entries.filter_map(|(key, node)| read(&key, &node).map(|file| (key, file))).collect())
        };
        Rule::new(schema, all).or(BTreeMap::new())
    }

    pub fn is_template(&self) -> bool {
        self.path.extension().is_some_and(|ending| ending == "j2")
    }
}

/// A key is also the file's name on the host, so it can be neither `..` nor hidden.
fn key(text: &str) -> Checked<String> {
    let is_plain = |name: &String| name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.len() <= LONGEST_KEY;
    let help = "start it with a letter or a digit, and use at most 128 of those and `-_.`";
    parsers::flag_name(text).ok().filter(is_plain).ok_or_else(|| not_a(text, "a flag's or a file's name", help))
}

fn read(key: &str, node: &Node) -> Option<ComponentFile> {
    let file = match node.value().is_table() {
        true => ComponentFile::read(&ComponentFile::open(node))?,
        false => ComponentFile { path: node.parse(parsers::path)?, secret: false, flag: true },
    };
    if file.flag && key.contains('.') {
        node.refuse("no flag has a dot in its name", "for a companion, write { path = \"PATH\", flag = false }");
        return None;
    }
    // Kubernetes would take it for the flag with dashes, and kpush must know a flag to tell whether its file is secret.
    if file.flag && key.contains('_') {
        node.refuse("flags are written with dashes", format!("write `{}`", key.replace('_', "-")));
        return None;
    }
    Some(file)
}
