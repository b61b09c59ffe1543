//! Finds a part's files in a local folder. They are used where they are, never copied.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::cache::Cache;
use super::part::Part;
use super::search::{self, Files};
use crate::error::{Error, Result};

/// A folder with more entries than this was probably named by mistake, as a home folder might be, and is refused.
const MAX_ENTRIES: usize = 200_000;

pub fn read(part: &Part, root: &Path, cache: &Cache) -> Result<Files> {
    let mut paths = list(part, root)?;
    // The search prefers files in a `bin` folder, but cannot see from relative paths that `root` is one. So files
    // directly in it win here over deeper ones of the same name.
    if root.ends_with("bin") {
        let direct: BTreeSet<_> = paths.iter().filter(|p| !p.contains('/')).cloned().collect();
        paths.retain(|path| !path.contains('/') || !direct.contains(search::base_name(path)));
    }
    search::select(part, &paths, |chosen| {
        let load = |path: &&str| match cache.in_place(&root.join(path)) {
            Ok(item) => Ok(((*path).to_owned(), item)),
            Err(error) => Err(Error::failed(format!("cannot read {path} in {}: {error}", part.shown))),
        };
        chosen.iter().map(load).collect()
    })
}

/// Lists the files under `root` that have a name the part is looking for, relative to `root`. Hidden folders are skipped.
///
/// This does not use `walkdir`, which takes a link to a folder above `root` for a loop and would miss the files there.
fn list(part: &Part, root: &Path) -> Result<Vec<String>> {
    let (mut paths, mut count) = (Vec::new(), 0);
    // Each folder comes with its ancestors, so that a link back to one is not followed.
    let mut queue = VecDeque::from([(String::new(), Vec::new())]);
    while let Some((folder, mut ancestors)) = queue.pop_front() {
        let here = root.join(&folder);
        let (metadata, entries) = match here.metadata().and_then(|m| Ok((m, fs::read_dir(&here)?))) {
            Ok(opened) => opened,
            Err(_) if !folder.is_empty() => continue,
            Err(error) => {
                return Err(Error::failed(format!("cannot read {}: {error}", part.shown)));
            }
        };
        let identity = (metadata.dev(), metadata.ino());
        if ancestors.contains(&identity) {
            continue;
        }
        ancestors.push(identity);
        for entry in entries.flatten() {
            count += 1;
            if count > MAX_ENTRIES {
                let message = format!("{} has over {MAX_ENTRIES} entries", part.shown);
                return Err(Error::input(message).help("name the folder that holds the files"));
            }
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.path().metadata() {
                Ok(found) if found.is_dir() && !name.starts_with('.') => {
                    queue.push_back((format!("{folder}{name}/"), ancestors.clone()));
                }
                Ok(found) if found.is_file() && search::is_sought(part, &name) => {
                    paths.push(format!("{folder}{name}"));
                }
                _ => {}
            }
        }
    }
    paths.sort();
    Ok(paths)
}
