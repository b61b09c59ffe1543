//! `[backup]`: who can decrypt the cluster's backups, and which backups the masters take by themselves.

use serde::{Serialize, Serializer};

use super::Schedule;
use super::keys::section;
use super::parsers::{Checked, distinct, not_a};
use super::reader::Node;
use super::rules::{integer, list, text};

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Backup {
        recipients: Vec<String> =
            list("age or SSH public keys to encrypt to, or files of them", |text| Ok(text.to_owned()))
                .map(distinct)
                .only_if(has_no_private_key),
        schedule: Schedule =
            text("When each master saves a backup, in UTC, or \"off\"; \"daily\" by default", Schedule::parse)
                .or(Schedule::daily()),
        keep: u16 = integer("How many scheduled backups each master keeps; 3 by default", count).or(3_u16),
        max_size: MaxSize =
            text("The most that a master's scheduled backups may take; \"10%\" of its disk by default", max_size)
                .or(MaxSize::Percent(10)),
    }
}

/// A bound on the room that a master's scheduled backups take together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxSize {
    /// A share of the filesystem that holds them.
    Percent(u64),
    Bytes(u64),
}

/// Writes the bound as the timer's script takes it: `10%`, or a number of bytes.
impl Serialize for MaxSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Percent(percent) => serializer.collect_str(&format_args!("{percent}%")),
            Self::Bytes(bytes) => serializer.collect_str(bytes),
        }
    }
}

fn count(text: &str) -> Checked<u16> {
    let count = text.parse().ok().filter(|count| (1..=1000).contains(count));
    count.ok_or_else(|| not_a(text, "a count from 1 to 1000", "to take no backups, set `schedule = \"off\"`"))
}

fn max_size(text: &str) -> Checked<MaxSize> {
    let (digits, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit()).unwrap_or(text.len()));
    let size = match (digits.parse::<u64>(), unit.trim().to_ascii_lowercase().as_str()) {
        (Ok(percent @ 1..=100), "%") => Some(MaxSize::Percent(percent)),
        (Ok(number @ 1..=1_000_000), "m" | "mb") => Some(MaxSize::Bytes(number * 1_000_000)),
        (Ok(number @ 1..=1_000_000), "g" | "gb") => Some(MaxSize::Bytes(number * 1_000_000_000)),
        (Ok(number @ 1..=1_000_000), "mi" | "mib") => Some(MaxSize::Bytes(number << 20)),
        (Ok(number @ 1..=1_000_000), "gi" | "gib") => Some(MaxSize::Bytes(number << 30)),
        _ => None,
    };
    let help = "write a whole number and a unit, such as \"500MB\", \"8GiB\" or \"10%\"";
    size.ok_or_else(|| not_a(text, "a size or a share of the disk", help))
}

fn has_no_private_key(node: &Node) -> bool {
    let is_private = |text: &str| text.contains("AGE-SECRET-KEY") || text.contains("PRIVATE KEY");
    let found = node.items().iter().filter_map(|item| item.value().as_str()).any(is_private);
    if found {
        node.refuse_unquoted("a private key never goes into the inventory", "list its public key");
    }
    !found
}
