//! Sums up a plan in a screenful, grouping the hosts that get the same work.

use std::collections::{BTreeMap, BTreeSet};

use console::style;

use super::Fit;
use crate::plan::{Plan, StepView};

/// The actions that an operator looks for first.
const KINDS: [&str; 12] = [
    "packages",
    "user",
    "remove",
    "install",
    "start",
    "drain",
    "restart",
    "reload",
    "stop",
    "reboot",
    "defragment",
    "wipe",
];
const MOST_NAMES: usize = 6;

/// What one host gets: the targets of each kind of action, by the kind's index in `KINDS`.
type Work = BTreeMap<usize, BTreeSet<String>>;

/// The summary that is printed before a plan's steps. Empty if the plan has none of the actions in `KINDS`.
pub fn text(plan: &Plan, fit: Fit) -> String {
    let groups = groups(plan, fit);
    if groups.is_empty() { groups } else { format!("In short:\n{groups}\nStep by step:\n") }
}

/// The first few names, and how many more there are.
pub(super) fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = Vec::from_iter(names);
    let more = names.split_off(names.len().min(MOST_NAMES)).len();
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// Each group of hosts that get the same work, with that work.
pub(super) fn groups(plan: &Plan, fit: Fit) -> String {
    let mut hosts: BTreeMap<&str, Work> = BTreeMap::new();
    // Of all that is removed, only accounts are worth a line.
    for step in plan.step_views().filter(|step| step.action != "remove" || step.target.starts_with("the user ")) {
        if let Some((host, kind)) = step.host.zip(KINDS.iter().position(|action| *action == step.action)) {
            hosts.entry(host.as_str()).or_default().entry(kind).or_default().insert(object(&step).to_owned());
        }
    }
    let mut groups: BTreeMap<&Work, Vec<&str>> = BTreeMap::new();
    hosts.iter().for_each(|(host, work)| groups.entry(work).or_default().push(host));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, names)| names[0]);

    let mut text = String::new();
    for (work, names) in groups {
        text += &format!("{}\n", style(fit.lines(&some_of(names))).bold());
        for (kind, objects) in work {
            text += &super::plan::action_line(
                KINDS[*kind],
                &Vec::from_iter(objects.iter().map(String::as_str)).join(", "),
                fit,
            );
        }
    }
    text
}

fn object<'a>(step: &'a StepView<'_>) -> &'a str {
    match step.action {
        "drain" => "its pods",
        _ => step.target.rsplit('/').next().unwrap_or_default().trim_end_matches(".service"),
    }
}
