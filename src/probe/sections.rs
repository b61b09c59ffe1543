//! Splits a script's output into sections, each opened by a line `@@name`. The section `contents` comes last and is raw
//! bytes, so nothing in a file can pass for a section.

use std::collections::BTreeMap;

use crate::names::command_line;

pub struct Sections<'a> {
    texts: BTreeMap<String, String>,
    pub contents: Option<&'a [u8]>,
}

impl<'a> Sections<'a> {
    pub fn new(output: &'a [u8]) -> Self {
        const LAST: &[u8] = b"\n@@contents\n";
        let (head, contents) = match output.windows(LAST.len()).position(|window| window == LAST) {
            Some(at) => (&output[..at], Some(&output[at + LAST.len()..])),
            None => (output, None),
        };
        let texts = String::from_utf8_lossy(head)
            .split("\n@@")
            .map(|section| section.split_once('\n').unwrap_or((section, "")))
            .map(|(name, text)| (name.to_owned(), text.to_owned()))
            .collect();
        Self { texts, contents }
    }

    /// The text of a section, which is empty if the section is missing.
    pub fn text(&self, name: &str) -> &str {
        self.texts.get(name).map_or("", String::as_str)
    }

    pub fn lines(&self, name: &str) -> impl Iterator<Item = &str> {
        self.text(name).lines().filter(|line| !line.is_empty())
    }
}

/// One line of script that calls `function`, or nothing when there are no arguments.
pub fn call_with_any<T: AsRef<str>>(function: &str, arguments: impl IntoIterator<Item = T>) -> String {
    let words = command_line(arguments);
    if words.is_empty() { String::new() } else { format!("{function} {words}\n") }
}
