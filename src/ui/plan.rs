//! Formats a plan step by step, for a person to read.

use std::collections::{BTreeMap, BTreeSet};

use console::style;

use super::{Detail, Fit, count, printable, summary};
use crate::names::HostName;
use crate::plan::{Plan, Turn};
use crate::text::Text;

/// The plan as a command prints it. Diffs are never fitted, since a broken line would misquote the file.
pub fn with_summary(plan: &Plan, detail: Detail, fit: Fit) -> String {
    summary::text(plan, fit) + &steps(plan, detail, fit)
}

/// The plan's steps, in whole lines.
pub fn text(plan: &Plan, detail: Detail) -> String {
    steps(plan, detail, Fit::Whole)
}

/// A line with an action in one column, and what it acts on in the next.
pub(super) fn action_line(action: &str, rest: &str, fit: Fit) -> String {
    const WIDTH: usize = 8;
    fit.hanging(&format!("  {action:<WIDTH$} {rest}"), WIDTH + 3) + "\n"
}

fn steps(plan: &Plan, detail: Detail, fit: Fit) -> String {
    let turns = Vec::from_iter(plan.turns.iter().map(Turn::view));
    let mut text = String::new();
    let (mut heading, mut shown_for) = (String::new(), BTreeMap::new());
    for (step, _) in plan
        .step_views()
        .zip(plan.steps())
        .filter(|(_, step)| detail == Detail::Verbose || !step.action.is_bookkeeping())
    {
        let turn = &turns[step.turn];
        let marks: Vec<&str> =
            [turn.batch, turn.disrupts.then_some("disrupts"), turn.undoable.then_some("undone if it fails")]
                .into_iter()
                .flatten()
                .collect();
        let marks = if marks.is_empty() { String::new() } else { format!("  ({})", marks.join("; ")) };
        let next = format!("{} [{}]{marks}", step.host.map_or("cluster", HostName::as_str), step.phase);
        if next != heading {
            text += &format!("{}\n", style(fit.lines(&next)).bold());
            heading = next;
        }
        text +=
            &action_line(step.action, &format!("{}{}", step.target, style(format!(": {}", step.reason)).dim()), fit);
        for loss in &step.losses {
            let flag = loss.flag.as_ref().map(|flag| format!(" ({flag})")).unwrap_or_default();
            let words = style(format!("destroys {}{flag}", printable(loss.what))).red().bold();
            text += &fit.lines(&format!("    {words}\n"));
        }
        let takes_away = |diff: &Text| diff.lines().any(|line| line.starts_with('-') && !line.starts_with("--- "));
        let Some(diff) = step.diff.filter(|diff| detail != Detail::Brief || takes_away(diff)) else { continue };
        // Print a large diff only once, or the list of a large cluster's hosts would be printed for each of them.
        if let Some(host) = step.host.filter(|_| diff.is_large()) {
            let first = *shown_for.entry(diff.digest()).or_insert(host);
            if first != host {
                text += &format!("    {}\n", style(format!("the same change as on {first}")).dim());
                continue;
            }
        }
        for line in diff.lines() {
            let line = match line.as_bytes().first() {
                Some(b'+') => style(line).green(),
                Some(b'-') => style(line).red(),
                _ => style(line).dim(),
            };
            text += &format!("    {line}\n");
        }
    }
    if plan.is_empty() {
        return text + "Nothing to change.\n";
    }
    if detail == Detail::Brief {
        text += "\nWhat goes into new files is left out; -v shows it.";
    }
    text + &format!("\n{}.\nPlan digest: {}\n", size(plan), plan.digest())
}

/// The plan's size in words, such as `12 steps on 2 hosts`.
pub fn size(plan: &Plan) -> String {
    let hosts: BTreeSet<&HostName> = plan.turns.iter().filter_map(|turn| turn.host.as_ref()).collect();
    let shown = plan.steps().filter(|step| !step.action.is_bookkeeping()).count();
    let steps = if shown == 0 { count(plan.steps().count(), "bookkeeping step") } else { count(shown, "step") };
    if hosts.is_empty() { steps } else { format!("{steps} on {}", count(hosts.len(), "host")) }
}
