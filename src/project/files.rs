//! Reads the inventory with the files that it includes, and writes an edit back to those that it changes.

use std::fs;
use std::io::{self, ErrorKind, Write as _};
use std::path::Path;

use super::folder::{locate, read, unreadable};
use crate::error::{Error, Result};
use crate::inventory::{self, File, Files, IncludedPath, Inventory};

/// The inventory's files, and what they say before any source has been asked.
pub fn open(file: &Path) -> Result<(Files, Inventory)> {
    let bytes = read(file).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            unreadable(file, &error).help("write one with `kpush init`, or name one with --inventory")
        }
        _ => unreadable(file, &error),
    })?;
    inventory::load(File { path: file.to_owned(), bytes }, |written| {
        let path = locate(parent(file), written);
        Ok(File { bytes: read(&path).map_err(|error| unreadable(&path, &error))?, path })
    })
}

fn parent(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

/// Every relative path starts from the inventory's folder. This refuses one that leads somewhere only from the included
/// file that has it, and returns a warning for one that leads to different things from the two.
pub fn check_paths(files: &Files) -> Result<Vec<String>> {
    let folder = parent(&files.own.path);
    if files.included.iter().all(|file| parent(&file.path) == folder) {
        return Ok(Vec::new());
    }
    let (mut errors, mut warnings) = (Vec::new(), Vec::new());
    for IncludedPath { file, place, path } in files.included_paths()? {
        let (meant, beside) = (folder.join(&path), parent(&file.path).join(&path));
        let Ok(other) = fs::canonicalize(&beside) else { continue };
        let rule = format!("{place}: {} starts from the inventory's folder", path.display());
        match fs::canonicalize(&meant) {
            Ok(found) if found == other => {}
            Ok(_) => warnings.push(format!("{rule}, so it is {} and not {}", meant.display(), beside.display())),
            Err(_) => errors.push(Error::input(format!("{rule}, and is not there")).help(format!(
                "for the one beside the included file, write {:?}",
                beside.strip_prefix(folder).unwrap_or(&beside).display().to_string()
            ))),
        }
    }
    Error::all(errors).map(|()| warnings)
}

/// Fails unless the disk has just these files.
pub fn check_unchanged(files: &Files) -> Result<()> {
    for File { path, bytes } in files.iter() {
        if read(path).map_err(|error| unreadable(path, &error))? != *bytes {
            let cause = format!("{} was changed during the run, and has been left as it is", path.display());
            return Err(Error::failed(cause));
        }
    }
    Ok(())
}

/// Writes the files that the edit changes. Fails if any file, edited or not, has changed since it was read.
pub fn save(original: &Files, edited: &Files) -> Result<()> {
    check_unchanged(original)?;
    let unwritable = |file: &File, error: io::Error| Error::failed(format!("cannot write {}: {error}", file.name()));
    // All are written out before any is replaced, so that a folder which cannot be written leaves no half of an edit.
    let mut ready = Vec::new();
    for (_, file) in original.iter().zip(edited.iter()).filter(|(old, new)| old != new) {
        let write = || {
            // Write to a symlink's target, so that the link is not replaced by a file.
            let target = fs::canonicalize(&file.path)?;
            let mut new = crate::atomic::create(&target, 0o600)?;
            new.write_all(&file.bytes)?;
            new.set_permissions(fs::metadata(&target)?.permissions())?;
            Ok(new)
        };
        ready.push((file, write().map_err(|error| unwritable(file, error))?));
    }
    ready.into_iter().try_for_each(|(file, new)| new.commit().map_err(|error| unwritable(file, error)))
}
