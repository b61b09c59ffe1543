//! Sums up a plan in a screenful, grouping the hosts that get the same work.

use std::collections::{BTreeMap, BTreeSet};

use console::style;

use crate::plan::{Plan, StepView};

/// The actions that an operator looks for first.
const KINDS: [&str; 10] =
    ["packages", "install", "start", "drain", "restart", "reload", "stop", "reboot", "defragment", "wipe"];
const MOST_NAMES: usize = 6;

/// What one host gets: the targets of each kind of action, by the kind's index in `KINDS`.
type Work<'a> = BTreeMap<usize, BTreeSet<&'a str>>;

/// The summary that is printed before a plan's steps. Empty if the plan has none of the actions in `KINDS`.
pub fn text(plan: &Plan) -> String {
    let view = plan.view();
    let mut hosts: BTreeMap<&str, Work<'_>> = BTreeMap::new();
    for step in &view.steps {
        if let Some((host, kind)) = step.host.zip(KINDS.iter().position(|action| *action == step.action)) {
            hosts.entry(host.as_str()).or_default().entry(kind).or_default().insert(object(step));
        }
    }
    let mut groups: BTreeMap<&Work<'_>, Vec<&str>> = BTreeMap::new();
    hosts.iter().for_each(|(host, work)| groups.entry(work).or_default().push(host));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, names)| names[0]);

    let mut text = String::new();
    for (work, names) in groups {
        let more = Some(names.len().saturating_sub(MOST_NAMES)).filter(|more| *more > 0);
        let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
        text += &format!("{}\n", style(names[..names.len().min(MOST_NAMES)].join(", ") + &more).bold());
        for (kind, objects) in work {
            text += &format!("  {:<8} {}\n", KINDS[*kind], Vec::from_iter(objects.iter().copied()).join(", "));
        }
    }
    if text.is_empty() { text } else { format!("In short:\n{text}\nStep by step:\n") }
}

fn object<'a>(step: &'a StepView<'_>) -> &'a str {
    match step.action {
        "drain" => "its pods",
        _ => step.target.rsplit('/').next().unwrap_or_default().trim_end_matches(".service"),
    }
}
