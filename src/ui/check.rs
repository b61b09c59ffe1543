//! Formats the result of `kpush check` for a person to read.

use super::printable;
use crate::commands::check::{Report, State};

fn word(state: State) -> &'static str {
    match state {
        State::Healthy => "healthy",
        State::Degraded => "degraded",
        State::Broken => "broken",
    }
}

pub fn text(report: &Report) -> String {
    let mut text: String = report.passed.iter().map(|stage| format!("ok: {stage}\n")).collect();
    for finding in &report.findings {
        text += &format!("{}: {}\n", word(finding.state), finding.message);
        text.extend(finding.evidence.iter().map(|line| format!("  {line}\n")));
        text.extend(finding.help.iter().map(|help| format!("  help: {help}\n")));
    }
    printable(&text) + &format!("Cluster {} is {}.\n", report.cluster, word(report.state))
}
