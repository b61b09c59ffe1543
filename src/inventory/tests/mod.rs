//! Tests of reading and editing inventories, and the helpers that they share.

mod counts;
mod dns;
mod edits;
mod errors;
mod families;
mod fuzz;
mod includes;
mod membership;
mod properties;
mod reading;
mod schema;

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;

use super::{Files, Holds, Inventory, Newcomers, Source, parse};
use crate::error::{Error, Result};

/// The smallest valid inventory. It uses dotted keys so that a case can add to any table.
const MINIMAL: &str = r#"cluster.name = "prod"
cluster.kubernetes = "1.34.3"
network.engine = "routes"
masters.hosts = [{ name = "m1", address = "198.51.100.11" }]
"#;

/// [`MINIMAL`] with `lines` added, each in place of any line that sets the same key.
fn minimal_with(lines: &str) -> String {
    let key = |line: &str| line.split(" =").next().map(str::to_owned);
    let kept = MINIMAL.lines().filter(|line| lines.lines().all(|new| key(new) != key(line)));
    kept.chain(lines.lines()).flat_map(|line| [line, "\n"]).collect()
}

#[track_caller]
fn load(text: impl AsRef<[u8]>) -> Inventory {
    parse(text.as_ref(), "kpush.toml").unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn refuse(text: impl AsRef<[u8]>) -> Error {
    let shown = String::from_utf8_lossy(text.as_ref());
    parse(text.as_ref(), "kpush.toml").err().unwrap_or_else(|| panic!("accepted: {shown:.500}"))
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn examples() -> Vec<String> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/inventory");
    let mut paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.sort();
    assert!(paths.len() >= 4, "{paths:?}");
    paths.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

// The edits, for an inventory of one file.

fn with_version(
    bytes: &[u8],
    file: &str,
    name: &str,
    version: &Version,
    source: Option<&Source>,
    holds: &Holds,
) -> Result<Vec<u8>> {
    Ok(super::with_version(&Files::alone(bytes, file), name, version, source, holds)?.own.bytes)
}

fn with_hosts(bytes: &[u8], file: &str, newcomers: &Newcomers) -> Result<(Vec<u8>, BTreeSet<usize>)> {
    super::with_hosts(&Files::alone(bytes, file), newcomers).map(|(files, places)| (files.own.bytes, places))
}

fn without_hosts(bytes: &[u8], file: &str, places: &BTreeSet<usize>) -> Result<Vec<u8>> {
    Ok(super::without_hosts(&Files::alone(bytes, file), places)?.own.bytes)
}

fn with_counts(bytes: &[u8], file: &str, counts: &BTreeMap<String, usize>) -> Result<Vec<u8>> {
    Ok(super::with_counts(&Files::alone(bytes, file), counts)?.own.bytes)
}
