//! Formats the cluster's status as tables with its problems beneath, and its certificates as another table.

use std::collections::{BTreeMap, BTreeSet};

use super::fit::COLUMNS;
use super::{Fit, printable};
use crate::commands::certs::Listing;
use crate::commands::credentials;
use crate::commands::status::{HostStatus, Status};
use crate::inventory::Role;
use crate::probe::PKI_FOLDER;
use crate::probe::etcd::megabytes;

pub fn text(status: &Status, fit: Fit) -> String {
    let services = || status.hosts.iter().flat_map(|host| &host.services);
    let artifacts: BTreeSet<&str> = services().filter_map(|service| service.artifact.as_deref()).collect();
    let mut rows = vec![
        ["HOST", "ROLE", "NODE IP", "STATE"]
            .into_iter()
            .chain(artifacts.iter().copied())
            .map(str::to_uppercase)
            .collect(),
    ];
    rows.extend(status.hosts.iter().map(|host| row(host, &artifacts)));

    let mut text = String::new();
    for host in &status.hosts {
        text.extend(host.problems.iter().map(|problem| format!("{}: {}\n", host.name, printable(problem))));
    }
    text.extend(status.problems.iter().map(|problem| format!("Problem: {}.\n", printable(problem))));
    for (artifact, hosts) in &status.rollouts {
        text += &format!("The rollout of {artifact} is part done:\n");
        text.extend(spread(artifact, hosts).iter().map(|line| format!("  {line}\n")));
    }
    text.extend(status.warnings.iter().map(|warning| format!("Warning: {}.\n", printable(warning))));
    if !status.api_answers {
        text += "No API server answers.\n";
    }
    if let Some(vip) = status.api_vip.as_ref().filter(|vip| vip.holders.len() == 1) {
        text += &format!("{} holds the floating address {}.\n", vip.holders[0], vip.address);
    }
    let leader = status.etcd_leader.as_ref().map(|name| format!(" etcd's leader is {name}.")).unwrap_or_default();
    text +=
        &format!("Cluster {} is {}.{leader}\n", status.cluster, if status.healthy { "healthy" } else { "degraded" });
    table(&rows, 1, fit) + "\n" + &etcd(status, fit) + &fit.lines(&text)
}

/// A table of each master's etcd and newest scheduled backup, or nothing if no master has either to show.
fn etcd(status: &Status, fit: Fit) -> String {
    let mut rows =
        vec![["ETCD", "SIZE", "IN USE", "QUOTA", "FULL", "LAST SCHEDULED BACKUP"].map(str::to_owned).to_vec()];
    for host in &status.hosts {
        let space = status.etcd_members.iter().find(|member| member.host == host.name).map(|member| member.space);
        let backup = status.backups.iter().rfind(|backup| backup.scheduled && backup.host == host.name);
        let cells = [
            Some(host.name.clone()),
            space.map(|space| megabytes(space.size_bytes)),
            space.map(|space| megabytes(space.in_use_bytes)),
            space.and_then(|space| space.quota_bytes).map(megabytes),
            space.and_then(|space| space.percent_of_quota(space.size_bytes)).map(|percent| format!("{percent}%")),
            backup.map(|backup| backup.name.clone()),
        ];
        if space.is_some() || backup.is_some() {
            rows.push(cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned())).to_vec());
        }
    }
    if rows.len() == 1 { String::new() } else { table(&rows, 1, fit) + "\n" }
}

pub fn certificates(listing: &Listing, fit: Fit) -> String {
    let mut rows = vec![["HOST", "FILE", "SUBJECT", "EXPIRES", "DAYS LEFT"].map(str::to_owned).to_vec()];
    rows.extend(listing.certificates.iter().map(|listed| {
        vec![
            listed.host.clone().unwrap_or_else(|| "(authority)".to_owned()),
            listed.path.trim_start_matches(&format!("{PKI_FOLDER}/")).to_owned(),
            printable(listed.subject.as_deref().unwrap_or("-")),
            listed.expires.clone().unwrap_or_else(|| "-".to_owned()),
            match listed.days_left {
                Some(days @ 0..) => days.to_string(),
                Some(_) => "expired".to_owned(),
                None => "missing or unreadable".to_owned(),
            },
        ]
    }));
    table(&rows, 2, fit)
}

pub fn credentials(listing: &credentials::Listing, fit: Fit) -> String {
    if listing.credentials.is_empty() {
        return "No administrator has a credential.\n".to_owned();
    }
    let mut rows = vec![["ID", "USER", "STATE", "EXPIRES", "ISSUED BY"].map(str::to_owned).to_vec()];
    rows.extend(listing.credentials.iter().map(|credentials::Listed { credential, state }| {
        let state = format!("{state:?}").to_lowercase();
        let (id, user, expires) = (Some(&credential.id), credential.user.as_ref(), credential.expires.as_ref());
        let cells = [id, user, Some(&state), expires, credential.issued_by.as_ref()];
        cells.map(|cell| printable(cell.map_or("-", String::as_str))).to_vec()
    }));
    table(&rows, 1, fit)
}

/// A line for each version of an artifact, with the hosts that run it.
pub fn spread(artifact: &str, hosts: &BTreeMap<String, Vec<String>>) -> Vec<String> {
    hosts.iter().map(|(version, hosts)| format!("{artifact} {version} runs on {}", hosts.join(", "))).collect()
}

fn row(host: &HostStatus, artifacts: &BTreeSet<&str>) -> Vec<String> {
    let role = [(host.role == Role::Master).then_some("master"), host.pool.as_deref()];
    let state = match (host.reachable, host.ready) {
        _ if host.maintenance => "maintenance",
        (false, _) => "unreachable",
        (true, Some(true)) => "Ready",
        (true, Some(false)) => "NotReady",
        (true, None) => "unknown",
    };
    let mut row = vec![
        host.name.clone(),
        Vec::from_iter(role.into_iter().flatten()).join(","),
        host.node_ips.map_or_else(|| "-".to_owned(), |address| address.to_string()),
        format!("{state}{}", if host.cordoned { ",cordoned" } else { "" }),
    ];
    row.extend(artifacts.iter().map(|artifact| {
        let services = host.services.iter().filter(|service| service.artifact.as_deref() == Some(artifact));
        let versions: BTreeSet<&str> = services.filter_map(|service| service.version.as_deref()).collect();
        if versions.is_empty() { "-".to_owned() } else { Vec::from_iter(versions).join(",") }
    }));
    row
}

/// On a screen, the columns that do not fit go into further tables. Each repeats the first `keys` columns, which tell
/// the rows apart.
fn table(rows: &[Vec<String>], keys: usize, fit: Fit) -> String {
    const GAP: usize = 2;
    let widths: Vec<usize> =
        (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0)).collect();
    let (mut parts, mut part) = (Vec::new(), Vec::from_iter(0..keys));
    for column in keys..widths.len() {
        let used: usize = part.iter().map(|column| widths[*column] + GAP).sum();
        if fit == Fit::Screen && part.len() > keys && used + widths[column] > COLUMNS {
            parts.push(std::mem::replace(&mut part, Vec::from_iter(0..keys)));
        }
        part.push(column);
    }
    parts.push(part);
    let line = |row: &[String], part: &[usize]| {
        let cells: String = part.iter().map(|column| format!("{:1$}", row[*column], widths[*column] + GAP)).collect();
        format!("{}\n", cells.trim_end())
    };
    Vec::from_iter(parts.iter().map(|part| String::from_iter(rows.iter().map(|row| line(row, part))))).join("\n")
}
