//! Collects an inventory's problems and gives each its file, line and evidence.
//!
//! However large or odd the file, the report is short and safe to print on a terminal.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::hash::BuildHasher;

use super::url;
use crate::error::{Error, Result};

const MAX_PROBLEMS: usize = 50;
const MAX_SENTENCE: usize = 300;
const MAX_EVIDENCE: usize = 160;

/// What is wrong and how to fix it. The caller adds the file and the line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub cause: String,
    pub help: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, help: impl Into<String>) -> Self {
        Self { cause: cause.into(), help: help.into() }
    }
}

pub(super) struct Report<'a> {
    file: &'a str,
    typed: &'a str,
    /// Of two files that set a key, the one with the higher rank wins.
    pub rank: usize,
    /// Whether a line's number is not enough to tell where something is.
    is_one_of_several: Cell<bool>,
    /// Whether the text is a source's list. Its `vars` may come from a secret store, so they are never quoted.
    is_of_source: bool,
    line_starts: Vec<usize>,
    problems: RefCell<Vec<(Option<usize>, Problem)>>,
    /// A hash of every problem, shown or not, so that one which is found twice counts once.
    seen: RefCell<HashSet<u64>>,
}

impl<'a> Report<'a> {
    /// Offsets refer to `parsed`, the normalized text. Lines are quoted from `typed`, the text as the operator wrote
    /// it. The two have the same line numbers.
    pub fn new(file: &'a str, typed: &'a str, parsed: &str) -> Self {
        let breaks = parsed.match_indices('\n').map(|(offset, _)| offset + 1);
        Self {
            file,
            typed,
            rank: 0,
            is_of_source: false,
            is_one_of_several: Cell::new(false),
            line_starts: std::iter::once(0).chain(breaks).collect(),
            problems: RefCell::default(),
            seen: RefCell::default(),
        }
    }

    /// The report on the hosts that the source with this key has listed.
    pub fn of_source(key: &'a str, text: &'a str) -> Self {
        Self { is_one_of_several: Cell::new(true), is_of_source: true, ..Self::new(key, text, text) }
    }

    pub fn ranked(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    pub fn be_one_of_several(&self) {
        self.is_one_of_several.set(true);
    }

    pub fn file_and_line(&self, offset: usize) -> String {
        format!("{}:{}", self.file, self.line(offset))
    }

    /// Where `offset` is, in words for a message about another place.
    pub fn place(&self, offset: usize) -> String {
        match self.is_one_of_several.get() {
            true => format!("at {}", self.file_and_line(offset)),
            false => format!("on line {}", self.line(offset)),
        }
    }

    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset)
    }

    /// Records a problem. One without an offset concerns the whole file, such as a missing table.
    pub fn add(&self, offset: Option<usize>, problem: Problem) {
        let (mut problems, mut seen) = (self.problems.borrow_mut(), self.seen.borrow_mut());
        let entry = (offset, problem);
        let hash = seen.hasher().hash_one(&entry);
        if seen.insert(hash) && problems.len() < MAX_PROBLEMS {
            problems.push(entry);
        }
    }

    /// Fails with every problem, in the order of the file.
    pub fn finish(&self) -> Result<()> {
        let mut problems = self.problems.take();
        problems.sort_by_key(|(offset, _)| offset.unwrap_or(usize::MAX));
        let errors = problems.iter().map(|(offset, problem)| {
            let sentence = |text: &str| clip(&url::hidden(text), MAX_SENTENCE);
            let error = Error::input(sentence(&problem.cause)).help(sentence(&problem.help));
            match offset {
                Some(offset) => error.at(self.file_and_line(*offset)).evidence(self.excerpt(*offset)),
                None => error.at(self.file),
            }
        });
        let omitted = self.seen.borrow().len() - problems.len();
        let rest = (omitted > 0).then(|| {
            Error::input(format!("{omitted} more not shown"))
                .at(self.file)
                .help("fix the errors above, then run `kpush validate`")
        });
        Error::all(errors.chain(rest))
    }

    /// The line at `offset`, or the part of a long line that is around it.
    fn excerpt(&self, offset: usize) -> String {
        let index = self.line(offset) - 1;
        let line = self.typed.lines().nth(index).unwrap_or_default();
        let line = line.split_once(" vars = ").filter(|_| self.is_of_source).map_or(line, |(before, _)| before);
        let line = before_any_password(line);
        let column = (offset - self.line_starts[index]).min(line.len());
        if column < MAX_EVIDENCE {
            return clip(line.trim(), MAX_EVIDENCE);
        }
        let start = line.floor_char_boundary(column - MAX_EVIDENCE / 2);
        format!("...{}", clip(&line[start..], MAX_EVIDENCE))
    }
}

/// Cuts a line short at a password key, a login or a URL's query, since errors that quote it end up in logs. All the
/// rest is dropped, because in a malformed line there is no telling where the secret ends.
pub fn before_any_password(line: &str) -> Cow<'_, str> {
    let lower = line.to_ascii_lowercase();
    let keys = ["password", "passphrase"].map(|key| lower.find(key).map(|at| at + key.len()));
    let url = line.find("://").map(|at| at + 3).and_then(|start| match line[start..].contains('@') {
        true => Some(start),
        false => line[start..].find('?').map(|mark| start + mark + 1),
    });
    let mut start = 0;
    let image = line.split_inclusive(['"', '\'']).find_map(|piece| {
        start += piece.len();
        (!piece.contains("://") && url::image_has_login(piece)).then(|| start - piece.len())
    });
    match keys.into_iter().chain([url, image]).flatten().min() {
        Some(end) => format!("{}...", &line[..end]).into(),
        None => line.into(),
    }
}

/// At most `limit` characters of `text`, with control characters spelled out.
pub(super) fn clip(text: &str, limit: usize) -> String {
    let mut clipped = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == limit => return clipped + "...",
            '\t' => clipped.push(' '),
            _ if character.is_control() => clipped.extend(character.escape_default()),
            _ => clipped.push(character),
        }
    }
    clipped
}
