//! Formats a plan step by step, for a person to read.

use std::collections::{BTreeMap, BTreeSet};

use console::style;

use super::{Detail, count, printable};
use crate::names::HostName;
use crate::plan::Plan;
use crate::text::Text;

pub fn text(plan: &Plan, detail: Detail) -> String {
    let view = plan.view();
    let mut text = String::new();
    let (mut heading, mut shown_for) = (String::new(), BTreeMap::new());
    for (step, _) in view
        .steps
        .iter()
        .zip(plan.steps())
        .filter(|(_, step)| detail == Detail::Verbose || !step.action.is_bookkeeping())
    {
        let turn = &view.turns[step.turn];
        let marks: Vec<&str> =
            [turn.batch, turn.disrupts.then_some("disrupts"), turn.undoable.then_some("undone if it fails")]
                .into_iter()
                .flatten()
                .collect();
        let marks = if marks.is_empty() { String::new() } else { format!("  ({})", marks.join("; ")) };
        let next = format!("{} [{}]{marks}", step.host.map_or("cluster", HostName::as_str), step.phase);
        if next != heading {
            text += &format!("{}\n", style(&next).bold());
            heading = next;
        }
        text += &format!("  {:<8} {}{}\n", step.action, step.target, style(format!(": {}", step.reason)).dim());
        for loss in &step.losses {
            let flag = loss.flag.as_ref().map(|flag| format!(" ({flag})")).unwrap_or_default();
            text += &format!("    {}\n", style(format!("destroys {}{flag}", printable(loss.what))).red().bold());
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
    text + &format!("\n{}.\nPlan digest: {}\n", size(plan), view.digest)
}

/// The plan's size in words, such as `12 steps on 2 hosts`.
pub fn size(plan: &Plan) -> String {
    let hosts: BTreeSet<&HostName> = plan.turns.iter().filter_map(|turn| turn.host.as_ref()).collect();
    let shown = plan.steps().filter(|step| !step.action.is_bookkeeping()).count();
    let steps = if shown == 0 { count(plan.steps().count(), "bookkeeping step") } else { count(shown, "step") };
    if hosts.is_empty() { steps } else { format!("{steps} on {}", count(hosts.len(), "host")) }
}
