//! `include`: lays the inventory over the files that it names, so that the rest of this module reads one document.
//!
//! Every value keeps its own file and line. Only the inventory itself may include, so there are no cycles.

use std::path::{Path, PathBuf};

use super::files::File;
use super::reader::Node;
use super::report::Report;
use super::syntax::{self, Normalized};
use super::{MAX_BYTES, decode, parsers, size};
use crate::error::{Error, Result};

/// The rank of the inventory's own file, which wins over every other.
pub(super) const OWN: usize = usize::MAX;
const MAX_INCLUDES: usize = 32;

/// What the files so far have used of the limits, which are for all of them together.
#[derive(Default)]
struct Used {
    bytes: usize,
    tokens: usize,
}

struct Text {
    name: String,
    typed: String,
    normalized: Normalized,
}

impl Text {
    fn of(file: &File, used: &mut Used) -> Result<Self> {
        let name = file.name();
        used.bytes += file.bytes.len();
        if used.bytes > MAX_BYTES {
            let cause = format!("the inventory is over the limit of {} MB", MAX_BYTES >> 20);
            return Err(Error::input(cause)
                .at(name)
                .help("check that this is the right file, and move bulky `vars` into templates"));
        }
        let typed = decode(&file.bytes, &name)?;
        used.tokens = size::count_tokens(&typed, &name, used.tokens)?;
        Ok(Self { normalized: syntax::normalize(&typed), name, typed })
    }

    fn report(&self, rank: usize) -> Report<'_> {
        Report::new(&self.name, &self.typed, &self.normalized.text).ranked(rank)
    }
}

/// Gets each file that `own` includes from `fetch`, and gives the merged document to `read`. Returns the result and those
/// files, or else all that was reported in any of them.
pub(super) fn read<T>(
    own: &File,
    mut fetch: impl FnMut(&Path) -> Result<File>,
    read: impl FnOnce(&Node) -> Option<T>,
) -> Result<(T, Vec<File>)> {
    let mut used = Used::default();
    let text = Text::of(own, &mut used)?;
    let report = text.report(OWN);
    let document = syntax::parse(&text.normalized, &report);
    let top = document.as_ref().map(|document| Node::root(document, &report));

    let listed = top.as_ref().map(listed).unwrap_or_default();
    let (mut files, mut texts) = (Vec::new(), Vec::new());
    for (item, path) in &listed {
        match path.as_deref().map(&mut fetch) {
            Some(Ok(file)) => {
                texts.push(Text::of(&file, &mut used)?);
                files.push(file);
            }
            Some(Err(error)) => item.refuse(error.message, "a relative path starts from the inventory's folder"),
            None => {}
        }
    }
    let reports = Vec::from_iter(texts.iter().enumerate().map(|(rank, text)| text.report(rank)));
    if !reports.is_empty() {
        reports.iter().chain([&report]).for_each(Report::be_one_of_several);
    }
    let documents = texts.iter().zip(&reports).map(|(text, report)| syntax::parse(&text.normalized, report));
    let documents = Vec::from_iter(documents);
    let layers = documents.iter().zip(&reports).filter_map(|(it, report)| Some(Node::root(it.as_ref()?, report)));
    let layers = Vec::from_iter(layers.filter(check_included));

    // Without one of the files, every key that it has would be reported as missing.
    let top = top.filter(|_| layers.len() == listed.len());
    let value = top.and_then(|top| read(&layers.into_iter().chain([top]).reduce(Node::under)?));
    Error::gather(reports.iter().chain([&report]).map(Report::finish))?;
    Ok((value.ok_or_else(|| Error::input("the inventory is incomplete").at(&text.name))?, files))
}

/// Each item of `include`, with its path unless it has been refused.
fn listed<'a>(document: &Node<'a>) -> Vec<(Node<'a>, Option<PathBuf>)> {
    let Some(list) = document.get("include") else {
        return Vec::new();
    };
    if list.items().len() > MAX_INCLUDES {
        list.refuse(format!("more than the limit of {MAX_INCLUDES} files"), "join some of them");
        return vec![(list, None)];
    }
    let mut listed: Vec<(Node, Option<PathBuf>)> = Vec::new();
    for item in list.items() {
        let mut path = item.parse(parsers::path);
        if let Some(twice) = path.take_if(|path| listed.iter().any(|(_, other)| other.as_ref() == Some(path))) {
            item.refuse(format!("{} is listed twice", twice.display()), "remove one of the two");
        }
        listed.push((item, path));
    }
    listed
}

/// Reports the keys that only the inventory itself may have. Returns whether the file is complete without any other.
fn check_included(document: &Node) -> bool {
    if let Some(id) = document.get("cluster").and_then(|cluster| cluster.get("id")) {
        let help = "move it to the inventory itself; clusters with one id would take each other's machines";
        id.refuse("an included file may not set the id", help);
    }
    let nested = document.get("include").filter(|list| !list.items().is_empty());
    if let Some(list) = &nested {
        list.refuse(
            "an included file may not include others",
            "list all of the files in the inventory's own `include`",
        );
    }
    nested.is_none()
}
