//! Reads the text files beside an inventory.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read as _};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::{Error, Result};
use crate::inventory;
use crate::inventory::{AddonSource, Inventory, MAX_BYTES};
use crate::playbook::{AddonFiles, outside_name};

pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    if ["AGE-SECRET-KEY", "PRIVATE KEY"].iter().any(|words| path.to_string_lossy().contains(words)) {
        return Error::input("a private key was given in place of a file's name")
            .help("save it in a file, and name that");
    }
    let unreadable = Error::input(format!("cannot read {}: {error}", path.display()));
    match fs::read_link(path) {
        Ok(target) => unreadable.evidence(format!("it is a link to {}", target.display())),
        Err(_) => unreadable,
    }
}

/// Where a path that the inventory names is. It may start with `~`.
pub fn locate(folder: &Path, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().zip(std::env::var_os("HOME"));
    in_home.map_or_else(|| folder.join(path), |(rest, home)| PathBuf::from(home).join(rest))
}

/// One byte past the limit is enough to refuse it.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn text(path: &Path) -> Result<String> {
    let bytes = read(path).map_err(|error| unreadable(path, &error))?;
    if bytes.len() > MAX_BYTES {
        return Err(Error::input(format!("{} is over the limit of {} MB", path.display(), MAX_BYTES >> 20)));
    }
    inventory::decode(&bytes, &path.display().to_string())
}

/// The files under `folder` whose names are `wanted`, by their paths from it. Hidden files and editors'
/// backups are passed over.
pub fn texts(folder: &Path, wanted: &impl Fn(&str) -> bool) -> Result<BTreeMap<String, String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound && !folder.is_symlink() => return Ok(BTreeMap::new()),
        entries => entries.map_err(|error| unreadable(folder, &error))?,
    };
    let mut found = BTreeMap::new();
    for entry in entries {
        let entry = entry.map_err(|error| unreadable(folder, &error))?;
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if name.starts_with('.') || name.ends_with('~') {
            continue;
        }
        // A link that leads nowhere may have stood for a whole folder, so its name does not matter.
        if fs::metadata(&path).map_err(|error| unreadable(&path, &error))?.is_dir() {
            found.extend(texts(&path, wanted)?.into_iter().map(|(inner, text)| (format!("{name}/{inner}"), text)));
        } else if wanted(&name) {
            found.insert(name, text(&path)?);
        }
    }
    Ok(found)
}

pub fn addon_files(inventory: &Inventory, folder: &Path) -> Result<AddonFiles> {
    let is_manifest = |name: &str| [".yaml", ".yml", ".json", ".j2"].iter().any(|ending| name.ends_with(ending));
    let mut addons = AddonFiles::new();
    for addon in &inventory.addons.own {
        let AddonSource::Path(path) = &addon.source else { continue };
        let full = locate(folder, path);
        let files: Result<BTreeMap<String, String>> = if full.is_dir() {
            let found = texts(&full, &is_manifest);
            found.map(|found| found.into_iter().map(|(name, text)| (outside_name(&path.join(name)), text)).collect())
        } else {
            text(&full).map(|text| [(outside_name(path), text)].into())
        };
        let at = |error: Error| error.at(format!("the add-on {}", addon.name));
        let files = files.map_err(at)?;
        if files.is_empty() {
            return Err(at(Error::input(format!("{} has no .yaml, .yml, .json or .j2 file", path.display()))));
        }
        addons.insert(addon.name.clone(), files);
    }
    Ok(addons)
}
