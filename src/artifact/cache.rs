//! The cache of downloaded files on this machine, each named by its digest. Every function here does blocking I/O.
//!
//! A file is first *staged* under a temporary name, and is renamed into the cache once it has passed every check. Each
//! process hashes an entry again before using it. So processes share the cache without locks, and it may be deleted
//! between runs.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use tempfile::{NamedTempFile, TempPath};

use super::hashes::{self, Hashes};
use crate::error::{Error, Result};
use crate::names::{Blob, Digest};

/// A temporary file this old was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// A local file whose digest is known. If it is staged, it is deleted when its last clone is dropped, unless
/// `Cache::keep` has moved it into the cache.
#[derive(Clone)]
pub struct Item {
    pub blob: Blob,
    pub path: PathBuf,
    staged: Option<Arc<TempPath>>,
}

pub struct Cache {
    root: Option<PathBuf>,
    hashes: Hashes,
    swept: Once,
}

pub fn root(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let xdg = path("XDG_CACHE_HOME").filter(|path| path.is_absolute());
    path("KPUSH_CACHE").or_else(|| Some(xdg?.join("kpush"))).or_else(|| Some(path("HOME")?.join(".cache/kpush")))
}

impl Cache {
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { root, hashes: Hashes::default(), swept: Once::new() }
    }

    /// Hashes one of the user's own files where it is, without copying it into the cache.
    pub fn in_place(&self, path: &Path) -> io::Result<Item> {
        Ok(Item { blob: self.hashes.of(path, Some(self))?, path: path.to_owned(), staged: None })
    }

    /// Returns the entry with this digest. A damaged entry counts as absent, and `keep` will replace it.
    pub fn get(&self, digest: &Digest) -> Option<Item> {
        let path = self.root.as_ref()?.join("sha256").join(digest.as_str());
        let blob = self.hashes.of(&path, None).ok()?;
        (blob.digest == *digest).then_some(Item { blob, path, staged: None })
    }

    /// Copies `reader` to a temporary file, and hashes it. The outer error means that the cache could not be written,
    /// and the inner one that `reader` failed.
    pub fn stage(&self, reader: impl Read) -> Result<io::Result<Item>> {
        let mut file = TrackedFile { file: self.temporary().map_err(|error| self.unwritable(&error))?, failed: false };
        match hashes::copy(reader, &mut file) {
            Ok(blob) => Ok(Ok(Item {
                blob,
                path: file.file.path().to_owned(),
                staged: Some(Arc::new(file.file.into_temp_path())),
            })),
            Err(error) if file.failed => Err(self.unwritable(&error)),
            Err(error) => Ok(Err(error)),
        }
    }

    /// Creates a temporary file, lets `write` fill it, and hashes the result.
    pub fn make(&self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<Item> {
        let make = || {
            let file = self.temporary()?;
            write(file.as_file())?;
            let blob = hashes::copy(file.reopen()?, io::sink())?;
            Ok(Item { blob, path: file.path().to_owned(), staged: Some(Arc::new(file.into_temp_path())) })
        };
        make().map_err(|error| self.unwritable(&error))
    }

    /// Moves a staged item into the cache. An item that is not staged stays where it is.
    pub fn keep(&self, item: &Item) -> Result<Item> {
        if item.staged.is_none() {
            return Ok(item.clone());
        }
        if let Some(kept) = self.get(&item.blob.digest) {
            return Ok(kept);
        }
        let enter = || {
            let path = self.folder("sha256")?.join(item.blob.digest.as_str());
            fs::set_permissions(&item.path, Permissions::from_mode(0o755))?;
            fs::rename(&item.path, &path)?;
            Ok(path)
        };
        let path = enter().map_err(|error| self.unwritable(&error))?;
        self.hashes.note(&path, &item.blob);
        Ok(Item { blob: item.blob.clone(), path, staged: None })
    }

    pub fn memo(&self, name: &Digest) -> Option<String> {
        fs::read_to_string(self.root.as_ref()?.join("hashes").join(name.as_str())).ok()
    }

    pub fn keep_memo(&self, name: &Digest, text: &str) {
        let write = || -> io::Result<()> {
            let mut file = self.temporary()?;
            file.write_all(text.as_bytes())?;
            file.persist(self.folder("hashes")?.join(name.as_str()))?;
            Ok(())
        };
        // Without a memo the file is hashed again, which is only slower.
        let _ = write();
    }

    fn folder(&self, name: &str) -> io::Result<PathBuf> {
        let root = self.root.as_ref();
        let path = root.ok_or_else(|| io::Error::other("HOME is not set"))?.join(name);
        // Only the user may read the cache, because its files may have needed credentials to download.
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        Ok(path)
    }

    fn temporary(&self) -> io::Result<NamedTempFile> {
        let folder = self.folder("tmp")?;
        self.swept.call_once(|| sweep(&folder));
        tempfile::Builder::new().prefix("kpush-").tempfile_in(folder)
    }

    fn unwritable(&self, error: &io::Error) -> Error {
        let place = self.root.as_ref().map(|root| format!(" in {}", root.display()));
        let place = place.unwrap_or_default();
        Error::failed(format!("cannot write to the cache{place}: {error}"))
            .help("set KPUSH_CACHE to a writable folder with room")
    }
}

fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|file| file.modified());
        let old = modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER));
        if old && entry.file_name().to_string_lossy().starts_with("kpush-") {
            // A failure is ignored, because another process may have removed the file first.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Remembers whether a write failed, so that a full disk can be told from a broken source after a failed copy.
struct TrackedFile {
    file: NamedTempFile,
    failed: bool,
}

impl Write for TrackedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.as_file().write(bytes);
        self.failed = written.is_err();
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
