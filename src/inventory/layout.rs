//! Adds and removes items in the text of a TOML list, keeping the list's layout.
//!
//! Removing an item removes only the item, its comma and, if it has a line to itself, the comment on that line.

use std::ops::Range;

pub(super) type Span = Range<usize>;

pub(super) fn splice(text: &str, span: Span, new: &str) -> String {
    [&text[..span.start], new, &text[span.end..]].concat()
}

pub(super) fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

/// The offset at which the line after the one holding `at` starts.
pub(super) fn next_line(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |newline| at + newline + 1)
}

/// The offset at which a table ends, given that its last value ends at `at`. Comments directly below that value belong
/// to the table, unless they are directly above the next header.
pub(super) fn table_end(text: &str, at: usize) -> usize {
    let end = next_line(text, at);
    let comments = text[end..].split_inclusive('\n').take_while(|line| line.trim_start().starts_with('#'));
    let below = end + comments.map(str::len).sum::<usize>();
    if text[below..next_line(text, below)].trim().is_empty() { below } else { end }
}

pub(super) fn indent(text: &str, at: usize) -> &str {
    let line = &text[line_start(text, at)..at];
    &line[..line.len() - line.trim_start().len()]
}

fn starts_line(text: &str, at: usize) -> bool {
    text[line_start(text, at)..at].trim().is_empty()
}

fn ends_line(text: &str, at: usize) -> bool {
    let rest = text[at..next_line(text, at)].trim();
    rest.is_empty() || rest.starts_with('#')
}

fn comma_after(text: &str, mut at: usize) -> Option<usize> {
    loop {
        at = text.len() - text[at..].trim_start().len();
        if !text[at..].starts_with('#') {
            return text[at..].starts_with(',').then_some(at);
        }
        at = next_line(text, at);
    }
}

/// The comma and white space to put between `item` and a new item beside it.
pub(super) fn separator(text: &str, item: &Span) -> String {
    if starts_line(text, item.start) { format!(",\n{}", indent(text, item.start)) } else { ", ".to_owned() }
}

/// Adds `new` to the end of `list`, whose last item is `last`.
pub(super) fn append(text: &str, list: &Span, last: Option<&Span>, new: &[String]) -> String {
    let Some(last) = last else {
        return fill(text, list, new);
    };
    let separator = separator(text, last);
    let items = new.join(&separator);
    let comma = comma_after(text, last.end);
    let end = comma.map_or(last.end, |comma| comma + 1);
    if !starts_line(text, last.start) || !ends_line(text, end) {
        return splice(text, last.end..last.end, &(separator + &items));
    }
    // The comment on the last item's line stays with it.
    let (below, indent) = (next_line(text, end), indent(text, last.start));
    match comma {
        Some(_) => splice(text, below..below, &format!("{indent}{items},\n")),
        None => splice(text, end..below, &format!(",{}{indent}{items}\n", &text[end..below])),
    }
}

fn fill(text: &str, list: &Span, new: &[String]) -> String {
    let indent = indent(text, list.start);
    let lines: String = new.iter().map(|item| format!("{indent}  {item},\n")).collect();
    if text[list.clone()].contains('\n') {
        let closing = line_start(text, list.end);
        splice(text, closing..closing, &lines)
    } else if new.len() > 1 && new.iter().any(|item| item.starts_with('{')) {
        splice(text, list.clone(), &format!("[\n{lines}{indent}]"))
    } else {
        splice(text, list.clone(), &format!("[{}]", new.join(", ")))
    }
}

/// Takes `item`, which follows `previous`, out of `list`.
pub(super) fn remove(text: &str, list: &Span, previous: Option<&Span>, item: &Span) -> String {
    let Some(comma) = comma_after(text, item.end) else {
        // A list without a trailing comma stays without one.
        let text = cut(text, list, item.clone());
        let comma = previous.and_then(|previous| comma_after(&text, previous.end));
        return comma.map_or(text.clone(), |comma| splice(&text, comma..comma + 1, ""));
    };
    cut(&splice(text, comma..comma + 1, ""), &(list.start..list.end - 1), item.clone())
}

fn cut(text: &str, list: &Span, item: Span) -> String {
    let (head, tail) = (&text[list.start..item.start], &text[item.end..list.end]);
    let is_last_on_line = ends_line(text, item.end);
    let gone = if starts_line(text, item.start) && is_last_on_line {
        line_start(text, item.start)..next_line(text, item.end)
    } else if !starts_line(text, item.start) && (is_last_on_line || tail.trim() == "]") {
        list.start + head.trim_end().len()..item.end
    } else {
        item.start..list.end - tail.trim_start().len()
    };
    if text[list.start..gone.start].trim() == "[" && text[gone.end..list.end].trim() == "]" {
        return splice(text, list.clone(), "[]");
    }
    splice(text, gone, "")
}
