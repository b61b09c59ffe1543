//! An operator who reads kpush's errors and notes about machines and does what they say, and knows nothing else.

use super::script::Act;
use crate::commands::tests::machines::PREFIX;
use crate::commands::tests::model::advice::more_flags;
use crate::commands::tests::model::runs::Flags;

/// A command with its flags.
pub type Order = (Act, Flags);

/// The machines that a text names.
fn named(text: &str) -> impl Iterator<Item = String> {
    let name = |rest: &str| rest.chars().take_while(|it| it.is_alphanumeric() || *it == '-').collect();
    text.split(PREFIX).skip(1).map(name)
}

/// What a quoted command line stands for. One that names no machine is meant for the first that the `error` names.
fn orders(quoted: &str, error: &str) -> Vec<Order> {
    let (line, flags) = (quoted.replace(PREFIX, ""), more_flags("", quoted, &Flags::default()));
    let acts = match line.split(' ').collect::<Vec<_>>()[..] {
        ["kpush", "up"] | ["kpush", "up", "--readmit", _] => vec![Act::Up],
        ["kpush", "scale", group, count] => vec![Act::Scale(group.to_owned(), count.parse().unwrap())],
        ["kpush", "replace", what] => vec![Act::Replace(what.to_owned())],
        ["kpush", "remove-node", "--dead"] => named(error).take(1).map(Act::RemoveDead).collect(),
        ["kpush", "remove-node", "--dead", ref names @ ..] => vec![Act::RemoveDead(names.join(" "))],
        ["kpush", "remove-node", ref names @ ..] if !names.is_empty() => vec![Act::Remove(names.join(" "))],
        ["kpush", "maintenance", "end", name] => vec![Act::EndMaintenance(name.to_owned())],
        _ => Vec::new(),
    };
    acts.into_iter().map(|act| (act, flags.clone())).collect()
}

/// What the errors and notes in `said` advise, the first one's first. They are the answer to `given`.
pub fn remedies(said: &str, given: &Order) -> Vec<Order> {
    let (mut remedies, (act, flags)) = (Vec::new(), given);
    for error in said.split("error: ").flat_map(|part| part.split("note: ")) {
        let help = error.split_once("help: ").map_or(error, |(_, help)| help);
        // Only `up` takes --readmit.
        let more = Flags { readmitted: flags.readmitted.clone(), ..more_flags(error, help, flags) };
        if more != *flags || help.contains("run the command again") || help.contains("--lock-timeout") {
            remedies.push((act.clone(), more));
        }
        if let (Act::Remove(name), true) = (act, help.contains("pass --dead")) {
            remedies.push((Act::RemoveDead(name.clone()), flags.clone()));
        }
        remedies.extend(help.split('`').skip(1).step_by(2).flat_map(|quoted| orders(quoted, error)));
        let ends = error.split('`').filter(|quoted| quoted.starts_with("kpush maintenance end"));
        remedies.extend(ends.flat_map(|quoted| orders(quoted, error)));
    }
    remedies
}
