//! Formats the result of `kpush check --security` for a person to read.

use super::{Detail, printable};
use crate::benchmark::Status;
use crate::commands::security::Report;

/// The order of the report. What needs action comes last, where a terminal still shows it.
const ORDER: [(Status, &str); 4] =
    [(Status::Pass, "pass"), (Status::Manual, "manual"), (Status::Unknown, "unknown"), (Status::Fail, "fail")];

pub fn text(report: &Report, detail: Detail) -> String {
    let with = |status| report.controls.iter().filter(move |control| control.status == status);
    let mut lines = Vec::new();
    for (status, word) in ORDER {
        for control in with(status) {
            lines.push(format!("{word}: {} {}", control.id, control.title));
            for finding in control.findings.iter().filter(|it| it.status != Status::Pass || detail == Detail::Verbose) {
                let place = if finding.hosts.is_empty() { "the API".to_owned() } else { finding.hosts.join(", ") };
                lines.push(format!("  {place}: {}", finding.seen.replace('\n', " ")));
            }
            lines.extend(control.reason.map(|reason| format!("  why: {reason}")));
            lines.extend(control.mend.iter().map(|mend| format!("  mend: {mend}")));
        }
    }
    let counts = ORDER.map(|(status, word)| format!("{} {word}", with(status).count())).join(", ");
    lines
        .push(format!("Cluster {}, by the CIS Kubernetes Benchmark {}: {counts}.\n", report.cluster, report.benchmark));
    printable(&lines.join("\n"))
}
