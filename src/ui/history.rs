//! Formats the result of `kpush history` for a person to read.

use console::{Alignment, measure_text_width, pad_str};

use super::count;
use crate::commands::history::History;
use crate::state::runs::{Ending, Run};

/// Text that cannot start a line of its own, or drive a terminal. What would is spelled as an escape.
fn escaped(text: &str) -> String {
    let escape = |c: char| if "'\"\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

fn row(run: &Run) -> [String; 6] {
    let time = |text: &str| humantime::parse_rfc3339(text).ok();
    let began = time(&run.began).map_or(run.began.clone(), |it| humantime::format_rfc3339_seconds(it).to_string());
    let took = || time(run.ended.as_ref()?)?.duration_since(time(&run.began)?).ok();
    let took = took().map_or("-".to_owned(), |took| format!("{:.0}s", took.as_secs_f64()));
    let result = match run.result {
        Ending::Unfinished => "not finished",
        Ending::Succeeded => "succeeded",
        Ending::Interrupted => "interrupted",
        Ending::Failed => "failed",
    };
    [&began, &took, &run.operator, &run.login, result, &run.command].map(escaped)
}

pub fn text(history: &History) -> String {
    if history.runs.is_empty() {
        return "No run has been logged.\n".to_owned();
    }
    let mut rows = vec![["BEGAN", "TOOK", "OPERATOR", "LOGIN", "RESULT", "COMMAND"].map(str::to_owned)];
    rows.extend(history.runs.iter().map(row));
    let widths = [0, 1, 2, 3, 4].map(|at| rows.iter().map(|row| measure_text_width(&row[at])).max().unwrap_or(0) + 2);
    let line = |row: &[String; 6]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        format!("{}{}\n", String::from_iter(cells), row[5])
    };
    let more =
        (history.earlier > 0).then(|| format!("--last shows more: {}.\n", count(history.earlier, "earlier run")));
    rows.iter().map(line).chain(more).collect()
}
