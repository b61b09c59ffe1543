//! Picks a part's files by base name out of a folder, an archive or an image.
//!
//! The choice never depends on the order of a listing. Likely folders such as `bin` are preferred, and two different
//! files in equally likely places are an error.

use std::collections::{BTreeMap, BTreeSet};

use super::cache::Item;
use super::part::Part;
use super::program;
use crate::error::{Error, Result};

const HYPERKUBE: &str = "hyperkube";

pub type Files = BTreeMap<String, Item>;

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn is_sought(part: &Part, name: &str) -> bool {
    part.files.contains(name) || (part.is_kubernetes() && name == HYPERKUBE)
}

/// Picks the part's files from `paths`, leaving out those that are not there. `load` supplies the content of the chosen
/// paths.
pub fn select(part: &Part, paths: &[String], load: impl FnOnce(&BTreeSet<&str>) -> Result<Files>) -> Result<Files> {
    let mut chosen = BTreeMap::new();
    for name in &part.files {
        let mut best = best_placed(part, name, paths);
        if best.is_empty() && part.is_kubernetes() {
            best = best_placed(part, HYPERKUBE, paths);
        }
        chosen.insert(name, best);
    }
    let items = load(&chosen.values().flatten().copied().collect())?;
    let separate = items.keys().any(|path| base_name(path) != HYPERKUBE);

    let mut files = Files::new();
    for (name, paths) in chosen {
        let mut candidates = paths.iter().filter_map(|path| items.get_key_value(*path));
        let Some((path, item)) = candidates.next() else {
            continue;
        };
        if candidates.any(|(_, other)| other.blob != item.blob) {
            let message = format!("{} has more than one {}", part.shown, base_name(path));
            return Err(Error::input(message)
                .evidence(paths.join("\n"))
                .help("name a source that holds only one; `{arch}` and `{version}` are filled in"));
        }
        // From Kubernetes 1.17, hyperkube is only a script that runs the separate programs, so it cannot replace a
        // missing one.
        let wrapper = base_name(path) != name && separate && program::is_script(&item.path);
        if !wrapper {
            files.insert(name.clone(), item.clone());
        }
    }
    Ok(files)
}

fn best_placed<'a>(part: &Part, name: &str, paths: &'a [String]) -> Vec<&'a str> {
    let rank = |path: &str| {
        let mut folders = path.rsplit('/').skip(1);
        match (folders.next(), folders.next()) {
            (None, _) if name == HYPERKUBE => 0,
            // `cni/bin` beats any other `bin` for CNI plugins, because iproute2 also has a program called `bridge`.
            (Some("bin"), Some("cni")) if part.key.artifact == "cni-plugins" => 0,
            (Some("bin"), _) => 1,
            (None | Some("sbin"), _) => 2,
            _ => 3,
        }
    };
    let named = paths.iter().map(String::as_str);
    let named = named.filter(|path| base_name(path) == name);
    let best = named.clone().map(rank).min();
    named.filter(|path| Some(rank(path)) == best).collect()
}
