//! `kpush history`, and the words in which a command line goes into it.

use std::num::NonZeroUsize;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};

use super::Outcome;
use crate::commands::history::history;
use crate::error::Result;
use crate::host::Remote;
use crate::inventory::{Role, url};
use crate::names::command_line;
use crate::project::Project;
use crate::ui::{self, Ui};

/// The arguments whose values are logged: names, versions, paths and times. Any other's may hold a secret, as shell
/// text, a URL or a key that was pasted in place of its path does. So a new argument is hidden until it is listed here.
const SHOWN: &str = "backup bundle component count delete_data discard drop_addon drop_playbook expect from_master group \
    host hosts interval inventory label limit lock_timeout merge name node_ip only out pool readmit replace \
    replace_after taint take_over timeout to ttl untrusted user what words";

#[derive(Args)]
pub struct History {
    /// Show this many of the latest runs
    #[arg(long, short = 'n', default_value = "50", value_name = "NUMBER")]
    last: NonZeroUsize,
}

impl History {
    pub async fn run(self, project: &Project, ui: &Ui) -> Result<Outcome> {
        let mut masters = project.inventory.clone();
        masters.hosts.retain(|host| host.role == Role::Master);
        let fleet = Remote::connect(&masters, project.folder.clone(), ui.prompter(), &ui.events).await;
        let history = history(&masters, &fleet, self.last.get(), &ui.events).await?;
        history.unreachable.iter().for_each(|why| ui.events.warn(format!("{why}; it may know of other runs")));
        history.notes.iter().for_each(|note| ui.events.warn(note));
        ui.result(&history, || ui::history::text(&history))?;
        Ok(if history.unreachable.is_empty() { Outcome::Done } else { Outcome::Degraded })
    }
}

/// The command and the arguments that were typed, as `command` parsed them, without any value that may be secret.
pub fn words(command: &Command, matches: &ArgMatches) -> String {
    let inner = matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    let mut said = Vec::new();
    // The innermost command has the global arguments too, wherever they were typed.
    for argument in command.get_arguments().filter(|it| inner.is_none() || !it.is_global_set()) {
        let id = argument.get_id().as_str();
        if !matches.try_contains_id(id).unwrap_or(false) || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        said.extend(argument.get_long().map(|name| format!("--{name}")));
        if argument.get_action().takes_values() {
            let values = matches.get_raw(id).into_iter().flatten().map(|it| url::hidden(&it.to_string_lossy()));
            said.push(match SHOWN.split(' ').any(|shown| shown == id) {
                true if argument.is_positional() => command_line(values),
                true => command_line([Vec::from_iter(values).join(",")]),
                false => "[redacted]".to_owned(),
            });
        }
    }
    if let Some((command, matches)) = inner {
        said.extend([command.get_name().to_owned(), words(command, matches)]);
    }
    said.join(" ").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory as _;

    use super::*;

    #[test]
    fn a_command_line_is_logged_without_what_may_be_secret() {
        for (typed, logged) in [
            ("-y up --limit w1 --limit w2,w3", "up --limit w1,w2,w3 --yes"),
            ("certs renew", "certs renew"),
            ("remove-node w1 a\nb", "remove-node w1 'a\nb'"),
            ("exec --limit w1 -- TOKEN=SECRET curl", "exec --limit w1 [redacted]"),
            ("reboot --run=SECRET", "reboot --run [redacted]"),
            ("upgrade etcd --to 3.5.1 --from https://a/SECRET", "upgrade etcd --to 3.5.1 --from [redacted]"),
            ("backup --out b --recipient AGE-SECRET-KEY-1", "backup --out b --recipient [redacted]"),
            ("restore https://a:SECRET@b/c", "restore 'https://[redacted]@b/c'"),
        ] {
            let mut command = crate::cli::Cli::command();
            let matches = command.try_get_matches_from_mut(["kpush"].into_iter().chain(typed.split(' '))).unwrap();
            assert_eq!(words(&command, &matches), logged);
        }
    }
}
