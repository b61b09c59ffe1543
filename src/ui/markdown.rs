//! Formats a plan as a comment for a pull request. All that comes from hosts or from the folder is inside code blocks, so
//! none of it is taken for markup or for a mention.

use console::strip_ansi_codes;

use super::{Detail, Fit, plan, printable, stakes, summary};
use crate::inventory::url;
use crate::plan::Plan;

/// The bytes of each part of a comment. Together they stay under GitHub's limit of 65,536 characters.
const ROOM_FOR_STEPS: usize = 48_000;
const ROOM_FOR_OTHERS: usize = 4_000;
/// A longer line is cut, which also bounds the length of a fence.
const LONGEST_LINE: usize = 400;

pub fn text(plan: &Plan, warnings: impl Iterator<Item = String>) -> String {
    let warnings = Vec::from_iter(warnings.map(|warning| url::hidden(&warning))).join("\n");
    let warnings =
        if warnings.is_empty() { warnings } else { format!("\nWarnings:\n{}", block("", &warnings, ROOM_FOR_OTHERS)) };
    if plan.is_empty() {
        return format!("### kpush: nothing to change\n{warnings}\nPlan digest: `{}`\n", plan.digest());
    }
    let mut text = format!("### kpush: {}\n", plan::size(plan));
    let stakes = if plan.disrupts() { stakes::sentence(plan) } else { "This disrupts nothing.".to_owned() };
    text += &block(
        "",
        &format!("{}\n\n{}", Fit::Screen.lines(&stakes), summary::groups(plan, Fit::Whole)),
        ROOM_FOR_OTHERS,
    );
    // A diff is coloured only if its lines start with their signs.
    let steps = plan::text(plan, Detail::Normal);
    let steps = Vec::from_iter(steps.lines().map(|line| line.strip_prefix("    ").unwrap_or(line))).join("\n");
    let (steps, digest) = (block("diff", &steps, ROOM_FOR_STEPS), plan.digest());
    format!(
        "{text}{warnings}\n<details><summary>Step by step</summary>\n{steps}\n</details>\n\nPlan digest: `{digest}`\n"
    )
}

/// A code block with as many of the lines as fit in `room`, and a fence that none of them can close.
fn block(language: &str, text: &str, room: usize) -> String {
    let (text, mut shown) = (printable(&strip_ansi_codes(text.trim_end())), String::new());
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        if shown.len() + line.len().min(LONGEST_LINE) > room {
            shown += &format!("… and {} more lines, which `kpush plan` shows\n", lines.count() + 1);
            break;
        }
        let end = line.floor_char_boundary(LONGEST_LINE);
        shown += &format!("{}{}\n", &line[..end], if end < line.len() { "…" } else { "" });
    }
    let fence = "`".repeat(shown.split(|next| next != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("\n{fence}{language}\n{shown}{fence}\n")
}
