//! Sets how many machines a group has in the text of an inventory. The count is always written in the inventory's own
//! file, since an included one may be another cluster's too.

use std::collections::BTreeMap;

use toml_edit::InlineTable;

use super::edit::{edit, editable, reread, set, table_of_group};
use super::include::OWN;
use super::layout::splice;
use super::{Files, MASTERS, lists, machines, typed};
use crate::error::{Error, Result};

/// Returns the files with `machines.count` set for each group, which is a pool's name or [`MASTERS`].
pub fn with_counts(original: &Files, counts: &BTreeMap<String, usize>) -> Result<Files> {
    let groups = typed(original)?.machines;
    let mut saved = original.clone();
    for (group, count) in counts {
        let Some(old) = groups.get(group) else {
            let help = "give the group a `machines` table, or use `kpush add-node` and `kpush remove-node`";
            return Err(Error::input(format!("there is no {}", machines::key(group)))
                .at(original.own.name())
                .help(help));
        };
        if old.machines.count != *count {
            let pool = Some(group.as_str()).filter(|group| *group != MASTERS);
            edit(&mut saved, OWN, |text| with_count(text, pool, *count))?;
        }
    }
    reread(&saved, "with this count")?;
    Ok(saved)
}

fn with_count(text: &str, pool: Option<&str>, count: usize) -> Result<String> {
    let root = lists::spanned(text)?;
    let written =
        lists::group(&root, pool).and_then(|(_, table)| table.get_ref().get("machines")?.get_ref().get("count"));
    if let Some(written) = written {
        return Ok(splice(text, written.span(), &count.to_string()));
    }
    let mut document = editable(text)?;
    let (group, count) = (table_of_group(&mut document, pool), i64::try_from(count).unwrap_or(i64::MAX));
    match group.get("machines") {
        Some(_) => set(&mut group["machines"], "count", count),
        None => set(group, "machines", InlineTable::from_iter([("count", count)])),
    }
    Ok(document.to_string())
}
