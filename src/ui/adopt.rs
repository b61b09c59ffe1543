//! The report of `kpush adopt`.

use std::path::Path;

use super::{Fit, printable};
use crate::commands::adopt::Adopted;
use crate::kubeadm::reading::Finding;
use crate::names::quote;

/// How many of a finding's hosts are named. The JSON has them all.
const HOSTS_SHOWN: usize = 5;

pub fn text(adopted: &Adopted, fit: Fit) -> String {
    let Adopted { inventory, files, report } = adopted;
    let mut lines = Vec::new();
    let parts =
        [("Keeps", &report.keeps), ("Changes", &report.changes), ("Cannot carry over", &report.cannot_carry_over)];
    for (heading, findings) in parts {
        lines.push(format!("{heading}:"));
        lines.extend(findings.0.iter().map(line));
        lines.push(String::new());
    }
    lines.push("No host was changed. Wrote:".to_owned());
    lines.push(format!("  {}", inventory.display()));
    lines.extend(files.iter().map(|it| format!("  {}{}", it.path.display(), if it.secret { " (secret)" } else { "" })));
    let is_default = inventory == Path::new("kpush.toml");
    let flag = if is_default { String::new() } else { format!(" -i {}", quote(&inventory.to_string_lossy())) };
    let text = fit.lines(&printable(&lines.join("\n")));
    printable(&format!(
        "{text}\n\nRead the inventory, then run:\n  kpush plan --adopt{flag}\n  kpush up --adopt{flag}\n"
    ))
}

fn line(Finding { text, hosts }: &Finding) -> String {
    let named = hosts[..hosts.len().min(HOSTS_SHOWN)].join(", ");
    match hosts.len() {
        0 => format!("  - {text}"),
        1..=HOSTS_SHOWN => format!("  - {named}: {text}"),
        all => format!("  - {named} and {} more: {text}", all - HOSTS_SHOWN),
    }
}
