//! An operator who reads kpush's errors and does what they say, and knows nothing else about the cluster.

use super::runs::Flags;
use super::script::{Act, Host};
use crate::plan::Flag;

#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    /// The same command, with these flags added.
    Flags(Flags),
    Give(Act),
    /// The same command again, a little later.
    Again,
    List(Host),
    Unlist(Host),
    Reinstall(Host),
    SetVersion(String, String),
}

const LOSSES: [(&str, Flag); 5] = [
    ("--discard", Flag::Discard),
    ("--drop-addon", Flag::DropAddon),
    ("--delete-data", Flag::DeleteData),
    ("--take-over", Flag::TakeOver),
    ("--untrusted", Flag::Untrusted),
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().map(|word| word.trim_matches(['`', ',', ';', ':', '\'', '.']))
}

/// Each word that follows `word`.
fn after<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = String> + 'a {
    words(text).zip(words(text).skip(1)).filter(move |(first, _)| *first == word).map(|(_, next)| next.to_owned())
}

fn first_host(text: &str) -> Option<Host> {
    words(text).find_map(Host::named)
}

/// `flags` with those added that the advice names. Of several sides to discard, the operator keeps the first that serves.
pub fn more_flags(said: &str, help: &str, flags: &Flags) -> Flags {
    let mut flags = flags.clone();
    let is_side = |line: &&str| line.contains(": members ");
    let kept = said.lines().filter(is_side).min_by_key(|line| !line.contains("it serves")).and_then(first_host);
    for (word, flag) in LOSSES {
        let is_kept =
            |name: &String| flag == Flag::Discard && help.contains(" or --discard") && Host::named(name) == kept;
        flags.losses.extend(after(help, word).filter(|name| !is_kept(name)).map(|name| (flag, name)));
    }
    flags.losses.extend(help.contains("--revert").then(|| (Flag::Revert, String::new())));
    flags.losses.extend(help.contains("--old-keys").then(|| (Flag::OldKeys, String::new())));
    flags.dropped_playbooks.extend(after(help, "--drop-playbook"));
    flags.readmitted.extend(after(help, "--readmit"));
    flags.allow_downgrade |= help.contains("--allow-downgrade");
    flags.losses.sort();
    flags.losses.dedup();
    for names in [&mut flags.dropped_playbooks, &mut flags.readmitted] {
        names.sort();
        names.dedup();
    }
    flags
}

/// Updating a stale checkout comes to writing down the version that the error says the cluster has.
fn clusters_version(error: &str) -> Option<Remedy> {
    let artifact = words(error).find(|word| ["kubernetes", "etcd", "containerd"].contains(word))?;
    let version = words(error).find(|word| word.parse::<semver::Version>().is_ok())?;
    Some(Remedy::SetVersion(artifact.to_owned(), version.to_owned()))
}

/// What the errors in `said` advise, the first error's first. `flags` are those that the command had.
pub fn remedies(said: &str, flags: &Flags) -> Vec<Remedy> {
    let mut remedies = Vec::new();
    for error in said.split("error: ").filter(|error| !error.is_empty()) {
        // A problem in `status` has its advice after a semicolon.
        let help = error.split_once("help: ").map_or(error, |(_, help)| help);
        let (host, has) = (first_host(error), |words: &str| help.contains(words));
        let more = more_flags(error, help, flags);
        let removal = after(help, "remove-node").find_map(|name| Host::named(&name)).or(host);
        for names in after(help, "--limit") {
            remedies.extend(names.split(',').filter_map(Host::named).map(|host| Remedy::Give(Act::Limit(host))));
        }
        remedies.extend(
            [
                removal.filter(|_| has("` again") && has("remove-node")).map(|host| Remedy::Give(Act::Remove(host))),
                host.filter(|_| has("take it out of the inventory")).map(Remedy::Unlist),
                (more != *flags).then_some(Remedy::Flags(more)),
                removal.filter(|_| has("list it") || has("list them")).map(Remedy::List),
                removal.filter(|_| has("remove-node")).map(|host| Remedy::Give(Act::Remove(host))),
                (has("run the command again") || has("--lock-timeout") || has("run this again"))
                    .then_some(Remedy::Again),
                has("`kpush up`").then_some(Remedy::Give(Act::Up)),
                has("`kpush up --only etcd,control-plane`").then_some(Remedy::Give(Act::ControlPlane)),
                has("`kpush reboot`").then_some(Remedy::Give(Act::Reboot)),
                clusters_version(error).filter(|_| has("update it")),
                has("kpush restore").then_some(Remedy::Give(Act::Restore)),
                host.filter(|_| has("reinstall the host") || has("wipe ")).map(Remedy::Reinstall),
                after(help, "put")
                    .next()
                    .filter(|_| has("in the inventory, restore"))
                    .map(|version| Remedy::SetVersion("kubernetes".to_owned(), version)),
            ]
            .into_iter()
            .flatten(),
        );
        let in_maintenance = after(error, "end").filter_map(|name| Host::named(&name));
        remedies.extend(in_maintenance.map(|host| Remedy::Give(Act::EndMaintenance(host))));
        remedies.extend(after(help, "list").filter_map(|name| Host::named(&name)).map(Remedy::List));
    }
    remedies
}
