//! Makes sure that no action is left out of the contract by accident.

use std::collections::BTreeSet;

use super::cases;
use crate::plan::HostAction;

/// The actions that never succeed in a case, each with the reason why it cannot on one bare lab host.
const LEFT_OUT: [(&str, &str); 7] = [
    ("Pull", "it needs a running containerd"),
    ("Space", "it needs a running etcd"),
    ("Data(Copy)", "it needs etcd's tools and a real database"),
    ("Module", "lab hosts share the machine's kernel, and may not load modules"),
    ("Data(Save)", "it needs a running etcd, so only its failure is compared"),
    ("Data(Unpack)", "it needs etcd's tools and a real snapshot, so only its failure is compared"),
    ("Data(InstallData)", "it needs what Unpack makes, so only its failure is compared"),
];

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric()).next().unwrap()
}

/// The variants of an enum, read from its source.
fn variants<'a>(source: &'a str, name: &str) -> impl Iterator<Item = &'a str> {
    let (_, rest) = source.split_once(&format!("pub enum {name} {{\n")).unwrap();
    let lines = rest.lines().take_while(|line| *line != "}");
    lines.filter_map(|line| line.strip_prefix("    ")).map(first_word).filter(|word| !word.is_empty())
}

fn name_of(action: &HostAction) -> String {
    let named = |value: &dyn std::fmt::Debug| first_word(&format!("{value:?}")).to_owned();
    match action {
        HostAction::Data(inner) => format!("Data({})", named(inner)),
        HostAction::Unit(verb, _) => format!("Unit({})", named(verb)),
        HostAction::Wipe(remains) => format!("Wipe({})", named(remains)),
        other => named(other),
    }
}

#[test]
fn each_action_succeeds_in_a_case_or_has_a_reason_not_to() {
    let (steps, data) = (include_str!("../../plan/model/step.rs"), include_str!("../../plan/operations/restore.rs"));
    let mut missing = BTreeSet::from_iter(variants(steps, "HostAction").map(str::to_owned));
    for (outer, source, inner) in [("Data", data, "DataAction"), ("Unit", steps, "Verb"), ("Wipe", steps, "Remains")] {
        assert!(missing.remove(outer));
        missing.extend(variants(source, inner).map(|variant| format!("{outer}({variant})")));
    }
    for (step, _) in cases::all().iter().flat_map(|case| &case.steps).filter(|(_, outcome)| outcome.is_ok()) {
        for action in step.actions() {
            missing.remove(&name_of(action));
        }
    }
    assert_eq!(missing, LEFT_OUT.map(|(name, _)| name.to_owned()).into(), "add a case, or a reason to LEFT_OUT");
}
