//! The backup's file: a tar archive, followed by a line with the digest of all that comes before it.
//! The snapshot passes through in pieces, and is never in memory whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek as _, SeekFrom, Write as _};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::names::{Blob, Digest};
use crate::observe::{TEXT_LIMIT, stored, to_stored};
use crate::settle::keys::{self, Keys};
use crate::settle::record::{self, Record};

pub const FORMAT: u32 = 1;

const MANIFEST: &str = "backup.json";
const KEYS: &str = "keys.json";
const RECORD: &str = "record.json";
const SNAPSHOT: &str = "snapshot.db";
/// 64 hexadecimal digits and a newline.
const SEAL: u64 = 65;

/// The first entry in every format, so that a newer one can be told from a damaged one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub cluster: String,
    /// In RFC 3339.
    pub taken: String,
    /// The version that wrote it.
    pub kpush: String,
}

/// A file that has passed every check. Has no `Debug`, as it holds the keys.
#[derive(Clone)]
pub struct Backup {
    pub file: PathBuf,
    pub manifest: Manifest,
    pub keys: Keys,
    pub record: Record,
    pub snapshot: Blob,
    /// Where in the file the snapshot starts.
    pub offset: u64,
}

/// A backup on its way. It has no name until it is whole, and leaves nothing if dropped.
pub struct Draft {
    file: NamedTempFile,
    out: PathBuf,
}

/// Of an entry that only root may read.
pub(super) fn header(size: u64, mtime: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(mtime);
    header
}

impl Draft {
    pub fn create(out: &Path) -> Result<Self> {
        if out.symlink_metadata().is_ok() {
            return Err(
                Error::input(format!("{} exists", out.display())).help("a backup replaces nothing: name a new file")
            );
        }
        let folder = out.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = tempfile::Builder::new().prefix(".kpush-backup-").tempfile_in(folder);
        let file = file.map_err(|error| Error::input(format!("cannot write {}: {}", out.display(), error.kind())))?;
        Ok(Self { file, out: out.to_owned() })
    }

    /// `folder` has the inventory's files by their paths. `next` gives the snapshot's pieces, and then none.
    pub async fn write(
        self,
        manifest: &Manifest,
        (keys, record): (&Keys, &Record),
        folder: &BTreeMap<String, Vec<u8>>,
        mut next: impl AsyncFnMut() -> Result<Option<Vec<u8>>>,
    ) -> Result<Backup> {
        let Self { mut file, out } = self;
        let unwritable = |error: io::Error| Error::failed(format!("cannot write {}: {error}", out.display()));
        let mtime = taken_at(manifest).unwrap_or_default();
        let own = [(MANIFEST, to_stored(manifest)), (KEYS, to_stored(keys)), (RECORD, to_stored(record))];
        let own = own.iter().map(|(name, text)| ((*name).to_owned(), text.as_bytes()));
        let mut archive = tar::Builder::new(file.as_file_mut());
        for (name, bytes) in own.chain(folder.iter().map(|(name, bytes)| (format!("inventory/{name}"), &bytes[..]))) {
            archive.append_data(&mut header(bytes.len() as u64, mtime), name, bytes).map_err(unwritable)?;
        }
        let mut header = header(0, mtime);
        let mut snapshot = archive.append_writer(&mut header, SNAPSHOT).map_err(unwritable)?;
        while let Some(piece) = next().await? {
            snapshot.write_all(&piece).map_err(unwritable)?;
        }
        snapshot.finish().and_then(|()| archive.into_inner()).and_then(seal).map_err(unwritable)?;

        // What is checked is what a restore will find on the disk.
        let backup = read(file.path()).map_err(|error| {
            Error::failed(format!("the backup did not pass its check: {}", error.message)).help("take it again")
        })?;
        file.persist_noclobber(&out).map_err(|error| unwritable(error.error))?;
        Ok(Backup { file: out, ..backup })
    }
}

/// In seconds since 1970.
pub fn taken_at(manifest: &Manifest) -> Option<u64> {
    Some(humantime::parse_rfc3339(&manifest.taken).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())
}

fn hash(mut hasher: Sha256, mut input: impl Read) -> io::Result<Sha256> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match input.read(&mut buffer)? {
            0 => return Ok(hasher),
            count => hasher.update(&buffer[..count]),
        }
    }
}

fn seal(file: &mut File) -> io::Result<()> {
    file.rewind()?;
    let digest = Digest::from_hasher(hash(Sha256::new(), &*file)?);
    writeln!(file, "{digest}")?;
    file.sync_all()
}

impl Backup {
    /// Reads every byte, and refuses the file if any is not as it was written.
    pub fn open(file: &Path) -> Result<Self> {
        read(file).map_err(|error| error.at(file.display()))
    }
}

fn damaged(what: &str) -> Error {
    Error::failed(format!("this backup is damaged: {what}")).help("use another copy, or an earlier backup")
}

fn small(entry: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    entry.take(TEXT_LIMIT as u64).read_to_end(&mut bytes).map(|_| bytes)
}

fn parse<T: serde::de::DeserializeOwned>(name: &str, bytes: Option<&Vec<u8>>, format: u32) -> Result<T> {
    let bytes = bytes.ok_or_else(|| damaged(&format!("it has no {name}")))?;
    let is_newer = || {
        serde_json::from_slice(bytes).is_ok_and(|json: serde_json::Value| json["format"].as_u64() > Some(format.into()))
    };
    stored(name, bytes, format)
        .map_err(|error| if is_newer() { error } else { damaged(&format!("{name} cannot be read")) })
}

fn read(path: &Path) -> Result<Backup> {
    let unreadable = |error: io::Error| Error::input(format!("cannot read it: {error}"));
    // It is read once here and again for each master, and opening a pipe would wait for its writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::input("this is not a regular file"));
    }
    let mut file = File::open(path).map_err(unreadable)?;
    let first = first_entry(&file)
        .ok_or_else(|| Error::failed("this is not a kpush backup").help("`kpush backup --out FILE` writes one"))?;
    let manifest = parse(MANIFEST, Some(&first), FORMAT)?;
    if !is_sealed(&mut file).map_err(unreadable)? {
        return Err(damaged("it was cut short or altered, and no longer matches its digest"));
    }

    let (mut texts, mut snapshot) = (BTreeMap::new(), None);
    let mut walk = || {
        file.rewind()?;
        for entry in tar::Archive::new(BufReader::new(&file)).entries()? {
            let entry = entry?;
            match &*String::from_utf8_lossy(&entry.path_bytes()).into_owned() {
                SNAPSHOT => snapshot = Some((entry.raw_file_position(), check_snapshot(entry.size(), entry)?)),
                name @ (KEYS | RECORD) => drop(texts.insert(name.to_owned(), small(entry)?)),
                _ => {}
            }
        }
        io::Result::Ok(())
    };
    walk().map_err(|_| damaged("its entries cannot be read"))?;
    let keys: Keys = parse(KEYS, texts.get(KEYS), keys::FORMAT)?;
    let record: Record = parse(RECORD, texts.get(RECORD), record::FORMAT)?;
    if keys.id != record.id {
        return Err(damaged("its keys and its record are of different clusters"));
    }
    let (offset, snapshot) = snapshot.ok_or_else(|| damaged("it has no snapshot"))?;
    let snapshot = snapshot.ok_or_else(|| damaged("the snapshot does not match etcd's own digest of it"))?;
    Ok(Backup { file: path.to_owned(), manifest, keys, record, snapshot, offset })
}

fn first_entry(file: &File) -> Option<Vec<u8>> {
    let mut archive = tar::Archive::new(file);
    let entry = archive.entries().ok()?.raw(true).next()?.ok()?;
    (*entry.path_bytes() == *MANIFEST.as_bytes()).then(|| small(entry).ok())?
}

fn is_sealed(file: &mut File) -> io::Result<bool> {
    let length = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    let digest = Digest::from_hasher(hash(Sha256::new(), (&*file).take(length.saturating_sub(SEAL)))?);
    Ok(small(file)? == format!("{digest}\n").as_bytes())
}

/// etcd ends a snapshot with the SHA-256 of its database, whose size is a whole number of sectors.
fn check_snapshot(size: u64, mut input: impl Read) -> io::Result<Option<Blob>> {
    if size % 512 != 32 || size == 32 {
        return Ok(None);
    }
    let mut hasher = hash(Sha256::new(), input.by_ref().take(size - 32))?;
    let (computed, written) = (hasher.clone().finalize(), small(input)?);
    hasher.update(&written);
    Ok((computed[..] == written[..]).then(|| Blob { digest: Digest::from_hasher(hasher), size }))
}
