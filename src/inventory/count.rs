//! Sets how many machines a group has in the text of an inventory. Nothing but the numbers changes.

use std::collections::BTreeMap;

use super::edit::{clean, reread, save};
use super::layout::splice;
use super::{MASTERS, lists, machines, parse};
use crate::error::{Error, Result};

/// Returns the file with `machines.count` set for each group, which is a pool's name or [`MASTERS`].
pub fn with_counts(original: &[u8], file: &str, counts: &BTreeMap<String, usize>) -> Result<Vec<u8>> {
    let groups = parse(original, file)?.machines;
    let before = clean(original, file)?;
    let mut text = before.clone();
    for (group, count) in counts {
        let missing = || {
            let help = "give the group a `machines` table, or use `kpush add-node` and `kpush remove-node`";
            Error::input(format!("there is no {}", machines::key(group))).at(file).help(help)
        };
        if groups.get(group).ok_or_else(missing)?.machines.count == *count {
            continue;
        }
        let root = lists::spanned(&text)?;
        let table = lists::group(&root, Some(group.as_str()).filter(|group| *group != MASTERS));
        let written = table.and_then(|(_, table)| table.get_ref().get("machines")?.get_ref().get("count"));
        text = splice(&text, written.ok_or_else(missing)?.span(), &count.to_string());
    }
    let saved = save(original, file, &before, &text)?;
    reread(&saved, file, "with this count")?;
    Ok(saved)
}
