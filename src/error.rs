//! The one error type. An error names the place, the evidence and the next move; `ui` prints it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::names::closest;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The most characters that are kept of one line of a message or of evidence, as a host can print any length.
const LONGEST_LINE: usize = 2000;

/// The class of an error, which decides the exit status and whether a run waits or goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Bad usage, inventory, playbook or template.
    Input,
    /// A host did not answer, or its connection broke. A run may go on without it.
    Unreachable,
    /// Another run is writing, or has written since this one made its plan. Nothing was changed.
    Locked,
    /// Everything else that failed or was refused.
    Failed,
}

/// What went wrong, for scripts. A code never changes its meaning, though a `Failed` may become a more exact one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    BadInput,
    Unreachable,
    Locked,
    /// The plan is not the one that `--expect` names.
    UnexpectedPlan,
    /// A host's key is unknown, changed or revoked.
    HostKey,
    NeedsApproval,
    /// The plan destroys something that no flag names.
    NeedsFlag,
    /// A pool's budget or the masters' quorum cannot spare a host.
    NoRoom,
    NoMajority,
    GateFailed,
    StepFailed,
    Interrupted,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Error {
    pub kind: Kind,
    pub code: Code,
    /// One line, in lower case, that starts with the place: `w2: ...` or `kpush.toml:12: ...`.
    pub message: String,
    pub evidence: Vec<String>,
    pub help: Option<String>,
    /// Further errors that were found in the same pass.
    pub others: Vec<Error>,
    /// The last of the dotted keys of the inventory's value that is at fault, by which its file is found. It is
    /// behind a thin pointer, since every `Result` is as large as this struct.
    #[serde(skip)]
    pub key: Option<Arc<String>>,
}

impl Error {
    fn new(kind: Kind, message: impl Into<String>) -> Self {
        let message = Vec::from_iter(message.into().split('\n').map(without_middle)).join("\n");
        let code = match kind {
            Kind::Input => Code::BadInput,
            Kind::Unreachable => Code::Unreachable,
            Kind::Locked => Code::Locked,
            Kind::Failed => Code::Failed,
        };
        Self { kind, code, message, evidence: Vec::new(), help: None, others: Vec::new(), key: None }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(Kind::Input, message)
    }

    pub fn unreachable(message: impl Into<String>) -> Self {
        Self::new(Kind::Unreachable, message)
    }

    pub fn locked(message: impl Into<String>) -> Self {
        Self::new(Kind::Locked, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Kind::Failed, message)
    }

    /// An error for a name that is not among `known`, which suggests the likely spelling.
    pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: BTreeSet<&str> = known.into_iter().collect();
        let error = Self::input(format!("there is no {what} named `{name}`"));
        match closest(name, known.iter().copied()) {
            Some(likely) => error.help(format!("did you mean `{likely}`?")),
            None if known.is_empty() || known.len() > 40 => error,
            None => error.help(format!("choose from {}", Vec::from_iter(known).join(", "))),
        }
    }

    /// Adds each non-blank line of `text` as evidence. Long lines are cut short, as a host can print any length.
    pub fn evidence(mut self, text: impl AsRef<str>) -> Self {
        let lines = text.as_ref().lines().filter(|line| !line.trim().is_empty());
        self.evidence.extend(lines.map(|line| match line.char_indices().nth(LONGEST_LINE) {
            Some((end, _)) => format!("{}…", &line[..end]),
            None => line.to_owned(),
        }));
        self
    }

    pub fn code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// The same error, but one that ends the command where a `Locked` would be waited out.
    pub fn without_waiting(self) -> Self {
        if self.kind == Kind::Locked { Self { kind: Kind::Failed, ..self } } else { self }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Names the key of the inventory that is at fault, such as `network.policy`.
    pub fn about(self, key: impl Into<String>) -> Self {
        Self { key: Some(Arc::new(key.into())), ..self }
    }

    /// Puts the place in front of the message.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// The error that is printed last.
    pub fn last_mut(&mut self) -> &mut Self {
        match self.others.len() {
            0 => self,
            count => &mut self.others[count - 1],
        }
    }

    /// Fails with all of `errors` at once, unless there are none.
    pub fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        let mut flat = Vec::new();
        for mut error in errors {
            let others = std::mem::take(&mut error.others);
            flat.push(error);
            flat.extend(others);
        }
        let mut flat = flat.into_iter();
        match flat.next() {
            Some(first) => Err(Self { others: flat.collect(), ..first }),
            None => Ok(()),
        }
    }

    /// Fails with each distinct error once, at all of the hosts that have it, unless there are none.
    pub fn on_hosts(faults: impl IntoIterator<Item = (impl ToString, Self)>) -> Result<()> {
        let mut groups: Vec<(Self, Vec<String>)> = Vec::new();
        for (host, error) in faults {
            match groups.iter_mut().find(|(known, _)| *known == error) {
                Some((_, hosts)) => hosts.push(host.to_string()),
                None => groups.push((error, vec![host.to_string()])),
            }
        }
        Self::all(groups.into_iter().map(|(error, hosts)| error.at(some(&hosts))))
    }

    /// Returns every value, or else fails with every distinct error. Duplicates are dropped, as one cause can fail
    /// several results alike.
    pub fn gather<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
        let (mut values, mut errors) = (Vec::new(), Vec::new());
        for result in results {
            match result {
                Ok(value) => values.push(value),
                Err(error) if errors.contains(&error) => {}
                Err(error) => errors.push(error),
            }
        }
        Self::all(errors).map(|()| values)
    }
}

/// Shortens a long line of a message. Both ends stay, since kpush's own words come before and after what it quotes.
fn without_middle(line: &str) -> String {
    let starts = || line.char_indices().map(|(at, _)| at);
    match (starts().nth(LONGEST_LINE / 2), starts().nth_back(LONGEST_LINE / 2 - 1)) {
        (Some(head), Some(tail)) if head < tail => format!("{}…{}", &line[..head], &line[tail..]),
        _ => line.to_owned(),
    }
}

/// A text that may have several lines, such as a playbook's command, for a place that has room for one.
pub fn first_line(text: &str) -> String {
    match text.trim().split_once('\n') {
        Some((first, _)) => format!("{} ...", first.trim_end()),
        None => text.trim().to_owned(),
    }
}

/// Lists the first few names, and says how many more there are.
pub fn some(names: &[String]) -> String {
    const SHOWN: usize = 8;
    match names.split_at_checked(SHOWN) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}", self.message)?;
        for line in &self.evidence {
            write!(f, "\n  {line}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "\nhelp: {help}")?;
        }
        for other in &self.others {
            write!(f, "\n\n{other}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_of_several_lines_is_named_by_its_first() {
        assert_eq!([first_line("\nset -e \nreboot\n"), first_line("reboot\n")], ["set -e ...", "reboot"]);
    }

    #[test]
    fn a_message_that_quotes_a_long_line_keeps_only_its_ends() {
        let longest = "é".repeat(LONGEST_LINE);
        assert_eq!(Error::locked(format!("{longest}\n{longest}")).message, format!("{longest}\n{longest}"));
        let message = Error::failed(format!("its processor {longest} is unknown")).message;
        assert!(message.starts_with("its processor é") && message.ends_with("é is unknown"));
        assert_eq!(message.chars().filter(|c| *c != '…').count(), LONGEST_LINE);
    }
}
