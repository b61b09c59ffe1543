//! Removes hosts from the text of an inventory. Every other host, and every pool, keeps its settings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::edit::{edit, reread};
use super::layout::{self, splice};
use super::lists::{self, Entry, Form, List, cannot_edit, group_of};
use super::model::Role;
use super::{Files, Inventory, MASTERS, source, typed};
use crate::error::{Error, Result};

/// Returns the files without the hosts at these indexes among the hosts that are typed in them.
pub fn without_hosts(original: &Files, places: &BTreeSet<usize>) -> Result<Files> {
    let file = &original.own.name();
    let Inventory { hosts, sources, machines, .. } = typed(original)?;
    if let Some(place) = places.last().filter(|place| **place >= hosts.len()) {
        let cause = format!("there is no host at place {place}, as the inventory lists {}", hosts.len());
        return Err(Error::input(cause).at(file).help("if the file has just changed, run the command again"));
    }
    let kept = || hosts.iter().enumerate().filter(|(place, _)| !places.contains(place)).map(|(_, host)| host);
    let has_other_masters = sources.contains_key(&source::key(None)) || machines.contains_key(MASTERS);
    if !has_other_masters && !kept().any(|host| host.role == Role::Master) {
        return Err(Error::input("the last master cannot be removed").at(file).help("add another master first"));
    }

    let mut groups: BTreeMap<_, Vec<bool>> = BTreeMap::new();
    for (place, host) in hosts.iter().enumerate() {
        groups.entry(group_of(host)).or_default().push(!places.contains(&place));
    }
    let mut saved = original.clone();
    for (pool, stays) in groups.iter().filter(|(_, stays)| stays.contains(&false)) {
        edit(&mut saved, original.holder_of_hosts(*pool)?, |text| remove_from_group(text, *pool, stays))?;
    }
    let after = reread(&saved, "without these hosts")?;
    if !after.hosts.iter().eq(kept()) {
        return Err(cannot_edit().at(file));
    }
    Ok(saved)
}

/// Removes hosts from one group's list. `stays` says, for each of the group's hosts in order, whether to keep it.
fn remove_from_group(text: &str, pool: Option<&str>, mut stays: &[bool]) -> Result<String> {
    let mut text = lists::with_list(text, pool)?;
    let counts: Vec<usize> = lists::find(&text, pool)?.entries.iter().map(Entry::count).collect();
    // Entries are edited from last to first, so that removing one does not shift the indexes of the rest.
    for (index, count) in counts.into_iter().enumerate().rev() {
        let own;
        (stays, own) = stays.split_at(stays.len().saturating_sub(count));
        if !own.contains(&false) {
            continue;
        }
        let list = lists::find(&text, pool)?;
        let runs = lists::runs((0..own.len()).filter(|place| own[*place]));
        text = if runs.is_empty() {
            remove_entry(&text, pool, &list, index)?
        } else {
            split(&text, &list.entries[index], &runs)
        };
    }
    Ok(text)
}

fn remove_entry(text: &str, pool: Option<&str>, list: &List, index: usize) -> Result<String> {
    let Entry { form, span, .. } = &list.entries[index];
    if *form != Form::Section {
        let previous = list.entries[..index].last().map(|entry| &entry.span);
        return Ok(layout::remove(text, &list.span, previous, span));
    }
    if let (Some(name), 1) = (pool, list.entries.len())
        && !lists::has_own_table(text, name)?
    {
        return Ok(splice(text, span.clone(), &lists::empty_section(&list.path)));
    }
    // The blank line above the entry is removed too, unless it is the only one before the next section.
    let below = &text[span.end..];
    let gap = text[..span.start].ends_with("\n\n") && (below.is_empty() || below.starts_with('\n'));
    lists::with_list(&splice(text, span.start - usize::from(gap)..span.end, ""), pool)
}

/// Replaces an entry that has a range with one copy for each of `runs`, the parts of the range that stay.
fn split(text: &str, entry: &Entry, runs: &[Range<usize>]) -> String {
    let start = entry.span.start;
    let copy = |run| {
        entry.patterns.iter().rev().fold(text[entry.span.clone()].to_owned(), |item, (span, pattern)| {
            splice(&item, span.start - start..span.end - start, &lists::quoted(&lists::narrowed(pattern, run)))
        })
    };
    let separator = if entry.form == Form::Section { "\n".to_owned() } else { layout::separator(text, &entry.span) };
    splice(text, entry.span.clone(), &runs.iter().map(copy).collect::<Vec<_>>().join(&separator))
}
