//! Formats the result of `kpush exec`: each group of hosts, with its output beneath.

use super::printable;
use crate::commands::exec::{Ending, Group};

pub fn text(groups: &[Group]) -> String {
    let mut text = String::new();
    for group in groups {
        let ending = match (group.outcome, group.status) {
            (Ending::Exited, Some(status @ 1..)) => format!(": exit status {status}"),
            (Ending::Exited, _) => String::new(),
            (Ending::TimedOut, _) => ": stopped at the time limit".to_owned(),
            (Ending::Unreachable, _) => ": no answer".to_owned(),
            (Ending::Refused, _) => ": refused".to_owned(),
        };
        text += &format!("{}{ending}\n", group.hosts.join(", "));
        // Indented, so that nothing a host says can pass for a heading.
        text.extend(printable(&group.output).lines().map(|line| format!("  {line}\n")));
        if group.omitted_bytes > 0 {
            text += &format!("({} more bytes are not shown)\n", group.omitted_bytes);
        }
    }
    text
}
