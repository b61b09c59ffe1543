//! Hashes local files, and remembers the answers for as long as the files stay untouched.
//!
//! The digest of a large file is also saved in the cache, as a *memo* for later runs. A memo only saves time: one that
//! is missing, damaged or cannot be written changes no result.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sha2::{Digest as _, Sha256};

use super::cache::Cache;
use crate::mutex;
use crate::names::{Blob, Digest};

/// Files below this size get no memo, because hashing them is about as fast as reading one.
const MIN_MEMO_BYTES: u64 = 1 << 20;

/// Reads `reader` to its end, and calls `each` with every chunk.
pub fn pieces(mut reader: impl Read, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => each(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

pub fn copy(reader: impl Read, mut writer: impl Write) -> io::Result<Blob> {
    let (mut hasher, mut size) = (Sha256::new(), 0);
    pieces(reader, |piece| {
        hasher.update(piece);
        size += piece.len() as u64;
        writer.write_all(piece)
    })?;
    let digest = Digest::from_hasher(hasher);
    Ok(Blob { digest, size })
}

/// The digests that this process has computed, by path, each with the file's `stat_key` at the time.
#[derive(Default)]
pub struct Hashes(Mutex<BTreeMap<PathBuf, (String, Blob)>>);

impl Hashes {
    /// Returns a file's digest and size. If `memos` is given, a large file's digest is looked up and saved in that
    /// cache.
    pub fn of(&self, path: &Path, memos: Option<&Cache>) -> io::Result<Blob> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let before = stat_key(&metadata);
        if let Some((_, blob)) = mutex::lock(&self.0).get(path).filter(|(at, _)| *at == before) {
            return Ok(blob.clone());
        }
        let size = metadata.len();
        let memos = memos.filter(|_| size >= MIN_MEMO_BYTES);
        let name = Digest::of(fs::canonicalize(path)?.as_os_str().as_encoded_bytes());
        let memo = memos.and_then(|cache| cache.memo(&name));
        if let Some(digest) = memo.and_then(|text| text.strip_prefix(&before)?.parse().ok()) {
            return Ok(Blob { digest, size });
        }

        let stable = is_past_clock_tick(&metadata);
        let blob = copy(File::open(path)?, io::sink())?;
        if stat_key(&fs::metadata(path)?) != before {
            return Err(io::Error::other("it changed while it was being read"));
        }
        if stable {
            if let Some(cache) = memos {
                cache.keep_memo(&name, &format!("{before}{}\n", blob.digest));
            }
            mutex::lock(&self.0).insert(path.to_owned(), (before, blob.clone()));
        }
        Ok(blob)
    }

    /// Remembers the digest of a file that this process has just written, so that it is not hashed again.
    pub fn note(&self, path: &Path, blob: &Blob) {
        if let Ok(metadata) = fs::metadata(path) {
            mutex::lock(&self.0).insert(path.to_owned(), (stat_key(&metadata), blob.clone()));
        }
    }
}

fn stat_key(file: &Metadata) -> String {
    format!(
        "1 {} {}.{} {}.{} {} ",
        file.len(),
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
        file.ino()
    )
}

/// Whether the file's last change is more than one tick of the filesystem's clock ago. Until then its digest must not
/// be remembered, because another write in the same tick would leave its timestamps unchanged.
fn is_past_clock_tick(file: &Metadata) -> bool {
    let tick = Duration::from_millis(if file.ctime_nsec() == 0 { 2000 } else { 20 });
    let changed =
        Duration::from_secs(file.ctime().unsigned_abs()) + Duration::from_nanos(file.ctime_nsec().unsigned_abs());
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.is_ok_and(|now| now > changed + tick)
}
