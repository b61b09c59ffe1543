//! Has the API server store Secrets again under its present key. etcd itself is asked whether that is done, and no
//! Secret's value leaves the master.

use std::collections::BTreeMap;

use super::kubectl::kube;
use super::request::{Master, again, succeeded};
use crate::error::{Error, Kind, Result};
use crate::names::quote;

/// How many Secrets one request rewrites, which keeps it well within its time limit.
const BATCH: usize = 50;

/// Rewrites each Secret whose value in etcd does not begin with `prefix`, and fails if any such is left.
pub async fn secrets(master: &Master<'_>, prefix: &str) -> Result<()> {
    let before = stale(master, prefix).await?;
    let mut by_namespace: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (namespace, name) in before.iter().filter_map(|line| line.split_once('/')) {
        by_namespace.entry(namespace).or_default().push(name);
    }
    let mut refusals = Vec::new();
    for (namespace, names) in by_namespace {
        for batch in names.chunks(BATCH) {
            // An empty patch changes no field, owner or annotation, yet the API server stores what it read with an old key.
            let patch = ["patch", "secret", "--namespace", namespace, "--type=merge", "--patch={}"];
            match kube(master, &[&patch, batch].concat(), &[]).await {
                // A Secret may have been deleted meanwhile, so a refusal counts only if something is left.
                Err(error) if error.kind == Kind::Failed => refusals = error.evidence,
                outcome => drop(outcome?),
            }
        }
    }
    let left = stale(master, prefix).await?;
    if left.is_empty() {
        return Ok(());
    }
    let error = Error::failed(format!("{} of the Secrets are not stored under the new key", left.len()));
    let error = left.iter().take(10).chain(&refusals).fold(error, Error::evidence);
    Err(again(error.help("the old key is kept; mend what refuses their update, and run the command again")))
}

async fn stale(master: &Master<'_>, prefix: &str) -> Result<Vec<String>> {
    let script = format!("{}stale_secrets {}\n", include_str!("rewrite.sh"), quote(prefix));
    let listed = succeeded(master.run(&script, &[]).await?).map_err(again)?;
    Ok(String::from_utf8_lossy(&listed).lines().map(str::to_owned).collect())
}
