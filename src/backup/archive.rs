//! Writes and reads a backup file: a tar archive, then a line with the archive's digest, usually all encrypted. The
//! snapshot passes through in pieces, and is never in memory whole.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read, Seek as _, SeekFrom};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::cipher::{Clear, Keyring, Sealing};
use super::output::BackupOutput;
use crate::error::{Error, Result};
use crate::names::{Blob, Digest};
use crate::pki::keys::{self, Keys};
use crate::plan::{SnapshotReader, Source};
use crate::probe::{TEXT_LIMIT, newer_format, read_stored, to_stored};
use crate::state::backup_secrets::BackupSecrets;
use crate::state::record::{self, Record};
use crate::state::runs::Log;

/// The format that this kpush writes. Format 2 added the tokens and encryption keys, which an older kpush would ignore.
pub const FORMAT: u32 = 2;

const MANIFEST: &str = "backup.json";
const KEYS: &str = "keys.json";
const RECORD: &str = "record.json";
const TOKENS: &str = "known_tokens.csv";
const ENCRYPTION: &str = "encryption.yaml";
pub const RUNS: &str = "history";
const BLOCK: u64 = 512;
const SNAPSHOT: &str = "snapshot.db";
/// The length of the digest line that ends the file: 64 hexadecimal digits and a newline.
const SEAL: u64 = 65;

/// A backup's description. It is the first entry in every format, so that a newer format can be told from damage.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub cluster: String,
    /// When the backup was taken, in RFC 3339.
    pub taken: String,
    /// The version of kpush that wrote the backup.
    pub kpush: String,
}

/// A backup that is ready to be restored. Has no `Debug`, as it holds the keys.
#[derive(Clone)]
pub struct Backup {
    pub manifest: Manifest,
    pub keys: Keys,
    pub record: Record,
    pub backup_secrets: BackupSecrets,
    pub snapshot: Blob,
    pub source: Source,
    /// The masters' log of runs, which is empty in a backup that has none.
    pub runs: Log,
}

/// All that goes into a backup before the snapshot.
pub struct Contents<'a> {
    pub manifest: &'a Manifest,
    pub keys: &'a Keys,
    pub record: &'a Record,
    pub backup_secrets: BackupSecrets,
    /// Files that a restore does not need, such as the inventory and the log of runs, by their paths in the archive.
    pub others: BTreeMap<String, Vec<u8>>,
}

/// The snapshot's position in a backup file. The file stays open, so that its passphrase is asked for only once.
struct Opened {
    file: Mutex<Box<dyn Clear>>,
    offset: u64,
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Opened")
    }
}

impl SnapshotReader for Opened {
    fn read(&self, from: u64, length: u64) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (crate::mutex::lock(&self.file), vec![0; length as usize]);
        file.seek(SeekFrom::Start(self.offset + from))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    }
}

/// A tar header for an entry that only root may read.
pub fn header(size: u64, mtime: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(mtime);
    header
}

impl Contents<'_> {
    /// The archive's bytes up to where the snapshot's data begins, for a snapshot of `size` bytes.
    fn head(&self, size: u64) -> io::Result<Vec<u8>> {
        let mtime = taken_at(self.manifest).unwrap_or_default();
        let own = [
            (MANIFEST, Some(to_stored(self.manifest))),
            (KEYS, Some(to_stored(self.keys))),
            (RECORD, Some(to_stored(self.record))),
            (TOKENS, Some(self.backup_secrets.tokens.clone())),
            (ENCRYPTION, self.backup_secrets.encryption.clone()),
        ];
        let own = own.iter().filter_map(|(name, text)| Some((*name, text.as_ref()?.as_bytes())));
        let mut archive = tar::Builder::new(Vec::new());
        for (name, bytes) in own.chain(self.others.iter().map(|(name, bytes)| (name.as_str(), &bytes[..]))) {
            archive.append_data(&mut header(bytes.len() as u64, mtime), name, bytes)?;
        }
        archive.append_data(&mut header(size, mtime), SNAPSHOT, io::empty())?;
        Ok(std::mem::take(archive.get_mut()))
    }

    /// Writes and publishes the backup. `next` gives the snapshot's pieces, `size` bytes in all. If the snapshot fails
    /// etcd's own digest, the final digest line is never written, so the output cannot pass for a backup.
    pub async fn write(
        &self,
        (draft, encryptor): (BackupOutput, Option<age::Encryptor>),
        size: u64,
        mut next: impl AsyncFnMut() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let name = draft.name();
        let unwritable = |error: io::Error| Error::failed(format!("cannot write {name}: {error}"));
        let unsound = || Error::failed("the snapshot does not match etcd's own digest of it").help("take it again");
        let (mut out, mut whole) = (Sealing::new(encryptor, draft).map_err(unwritable)?, Sha256::new());
        let mut put = |bytes: &[u8]| {
            whole.update(bytes);
            out.writer().write_all(bytes).map_err(unwritable)
        };
        put(&self.head(size).map_err(unwritable)?)?;
        let (mut done, mut database, mut digest) = (0, Sha256::new(), Vec::<u8>::new());
        while done < size {
            let piece = Some(next().await?).filter(|piece| !piece.is_empty()).ok_or_else(unsound)?;
            let (data, rest) = piece.split_at(piece.len().min(size.saturating_sub(32 + done) as usize));
            database.update(data);
            digest.extend(rest);
            done += piece.len() as u64;
            put(&piece)?;
        }
        if !is_snapshot_size(size) || database.finalize()[..] != digest[..] {
            return Err(unsound());
        }
        // tar pads an entry to a whole block, and ends the archive with two empty blocks.
        put(&vec![0; (size.next_multiple_of(BLOCK) - size + 2 * BLOCK) as usize])?;
        writeln!(out.writer(), "{}", Digest::from_hasher(whole)).map_err(unwritable)?;
        out.finish().and_then(BackupOutput::publish).map_err(unwritable)
    }
}

/// When the backup was taken, in seconds since 1970.
pub fn taken_at(manifest: &Manifest) -> Option<u64> {
    Some(humantime::parse_rfc3339(&manifest.taken).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())
}

pub fn hash(mut hasher: Sha256, mut input: impl Read) -> io::Result<Sha256> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match input.read(&mut buffer)? {
            0 => return Ok(hasher),
            count => hasher.update(&buffer[..count]),
        }
    }
}

impl Backup {
    /// Opens a backup file. It reads every byte, and refuses the file if any is not as it was written.
    pub fn open(file: &Path, keyring: &Keyring) -> Result<Self> {
        read(file, keyring).map_err(|error| error.at(file.display()))
    }
}

pub fn damaged(what: &str) -> Error {
    Error::failed(format!("this backup is damaged: {what}")).help("use another copy, or an earlier backup")
}

/// Reads an entry whole. One over `TEXT_LIMIT` is an error, since its first part could pass for all of it.
fn small(entry: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    entry.take(TEXT_LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > TEXT_LIMIT { Err(io::ErrorKind::InvalidData.into()) } else { Ok(bytes) }
}

fn parse<T: serde::de::DeserializeOwned>(name: &str, bytes: Option<&Vec<u8>>, format: u32) -> Result<T> {
    let bytes = bytes.ok_or_else(|| damaged(&format!("it has no {name}")))?;
    let is_newer = || newer_format(bytes, format).is_some();
    read_stored(name, bytes, format)
        .map_err(|error| if is_newer() { error } else { damaged(&format!("{name} cannot be read")) })
}

fn read(path: &Path, keyring: &Keyring) -> Result<Backup> {
    let unreadable = |error: io::Error| Error::input(format!("cannot read it: {error}"));
    // The file is read here and again for each master, which a pipe does not allow. Opening one could also hang.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::input("this is not a regular file"));
    }
    let mut file = keyring.open(path)?;
    let cut = || damaged("it was cut short or altered, and no longer matches its digest");
    let unsound = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => cut(),
        _ => unreadable(error),
    };
    // Decrypt the first chunk before parsing, so that a failure is reported as damage and not as "not a backup".
    let mut start = Vec::new();
    file.by_ref().take(1 << 16).read_to_end(&mut start).map_err(unsound)?;
    let first = first_entry(&start)
        .ok_or_else(|| Error::failed("this is not a kpush backup").help("`kpush backup --out FILE` writes one"))?;
    let manifest = parse(MANIFEST, Some(&first), FORMAT)?;
    if !is_sealed(&mut file).map_err(unsound)? {
        return Err(cut());
    }

    let (mut texts, mut snapshot) = (BTreeMap::new(), None);
    let mut walk = || {
        file.rewind()?;
        // Raw entries are only the bytes that are in the file. Otherwise the tar reader would hold a long name of any
        // size in memory, and fill a sparse entry with any number of zeros. The names that matter here are all short.
        for entry in tar::Archive::new(&mut file).entries()?.raw(true) {
            let entry = entry?;
            match &*String::from_utf8_lossy(&entry.path_bytes()).into_owned() {
                SNAPSHOT => snapshot = Some((entry.raw_file_position(), check_snapshot(entry.size(), entry)?)),
                name @ (KEYS | RECORD | TOKENS | ENCRYPTION | RUNS) => {
                    drop(texts.insert(name.to_owned(), small(entry)?))
                }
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
    let text = |name: &str| texts.get(name).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let backup_secrets = BackupSecrets { tokens: text(TOKENS).unwrap_or_default(), encryption: text(ENCRYPTION) };
    let source = Source::File(Arc::new(Opened { file: Mutex::new(file), offset }));
    let runs = texts.get(RUNS).map(|bytes| Log::of(bytes)).unwrap_or_default();
    Ok(Backup { manifest, keys, record, backup_secrets, snapshot, source, runs })
}

fn first_entry(start: &[u8]) -> Option<Vec<u8>> {
    let mut archive = tar::Archive::new(start);
    let entry = archive.entries().ok()?.raw(true).next()?.ok()?;
    (*entry.path_bytes() == *MANIFEST.as_bytes()).then(|| small(entry).ok())?
}

fn is_sealed(file: &mut Box<dyn Clear>) -> io::Result<bool> {
    let length = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    let digest = Digest::from_hasher(hash(Sha256::new(), file.by_ref().take(length.saturating_sub(SEAL)))?);
    Ok(small(file)? == format!("{digest}\n").as_bytes())
}

/// Whether a snapshot can have this size: a database of whole 512-byte sectors, and then its 32-byte SHA-256.
fn is_snapshot_size(size: u64) -> bool {
    size % 512 == 32 && size != 32
}

fn check_snapshot(size: u64, mut input: impl Read) -> io::Result<Option<Blob>> {
    if !is_snapshot_size(size) {
        return Ok(None);
    }
    let mut hasher = hash(Sha256::new(), input.by_ref().take(size - 32))?;
    let (computed, written) = (hasher.clone().finalize(), small(input)?);
    hasher.update(&written);
    Ok((computed[..] == written[..]).then(|| Blob { digest: Digest::from_hasher(hasher), size }))
}
