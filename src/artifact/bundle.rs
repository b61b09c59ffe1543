//! The file format of an offline bundle: a plain tar archive that holds an index, the index's digest, and files that
//! are named by their digests.
//!
//! Opening a bundle verifies every byte of its members. Every function here does blocking I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek as _, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use semver::Version;
use serde::{Deserialize, Serialize};

use super::cache::{Cache, Item};
use super::hashes;
use super::lock::{Key, Pin};
use super::part::Part;
use super::tarball::Tarball;
use crate::error::{Error, Result};
use crate::names::{Arch, Blob, Digest};
use crate::{atomic, mutex};

const FORMAT: u32 = 1;
/// The name of the index. In every format it must be the first member and have a `format` key, so that an older kpush
/// can recognise a newer bundle.
const INDEX: &str = "bundle.json";
const INDEX_DIGEST: &str = "bundle.json.sha256";
const MAX_INDEX_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub artifacts: Vec<PackedArtifact>,
    pub images: Vec<PackedImage>,
    pub files: Vec<PackedFile>,
    /// The distribution packages that hosts need. The bundle lists them, but does not hold them.
    pub packages: Packages,
}

/// An artifact in the bundle, with the same fields as its entry in `kpush.lock`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackedArtifact {
    pub artifact: String,
    pub version: Option<Version>,
    pub source: String,
    pub arch: Arch,
    pub files: Pin,
}

/// An archive of one image that was pulled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackedImage {
    pub image: String,
    pub arch: Arch,
    /// The manifest or index that the image's name pointed at when it was pulled.
    pub manifest: Blob,
    pub archive: Blob,
}

/// A local file, by its path as the inventory has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackedFile {
    pub path: PathBuf,
    pub content: Blob,
    /// The names of the images in the file, if it is an image archive that hosts preload.
    pub images: BTreeSet<String>,
}

/// The distribution's packages that hosts need, by package manager.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packages {
    pub apt: BTreeSet<String>,
    pub dnf: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    rest: T,
}

impl PackedArtifact {
    pub(super) fn new(key: Key, files: Pin) -> Self {
        Self { artifact: key.artifact, version: key.version, source: key.source, arch: key.arch, files }
    }

    fn is(&self, key: &Key) -> bool {
        (&self.artifact, &self.version, &self.source, self.arch) == (&key.artifact, &key.version, &key.source, key.arch)
    }
}

impl Index {
    fn blobs(&self) -> BTreeSet<Blob> {
        let pinned = self.artifacts.iter().flat_map(|artifact| artifact.files.values()).map(|file| file.blob());
        let images = self.images.iter().map(|image| image.archive.clone());
        pinned.chain(images).chain(self.files.iter().map(|file| file.content.clone())).collect()
    }
}

/// Replaces `out` whole or not at all, and returns its size. `sources` has each of the index's files.
pub fn write(out: &Path, index: &Index, sources: &BTreeMap<Digest, PathBuf>) -> io::Result<u64> {
    let text = serde_json::to_string_pretty(&Versioned { format: FORMAT, rest: index })? + "\n";
    let file = atomic::create(out, 0o600)?;
    let mut tarball = Tarball(file.as_file());
    tarball.bytes(INDEX, &text)?;
    tarball.bytes(INDEX_DIGEST, format!("{}  {INDEX}\n", Digest::of(&text)))?;
    for blob in index.blobs() {
        let source = sources.get(&blob.digest).ok_or(io::ErrorKind::NotFound)?;
        tarball.file(&format!("sha256/{}", blob.digest), &blob, source)?;
    }
    tarball.finish()?;
    let size = file.metadata()?.len();
    file.commit()?;
    Ok(size)
}

pub struct Bundle {
    pub index: Index,
    path: PathBuf,
    /// Each file's offset and size.
    places: BTreeMap<Digest, (u64, u64)>,
    /// Holds the extracted files, so that they last until the run ends. They do not enter the cache, since the bundle
    /// can supply them again.
    extracted: Mutex<Vec<Item>>,
}

fn damaged(path: &Path, why: impl AsRef<str>) -> Error {
    Error::failed(format!("{} is damaged: {}", path.display(), why.as_ref()))
        .help("copy it again, or make it again with `kpush bundle`")
}

fn archive(path: &Path) -> Result<tar::Archive<File>> {
    let unreadable = |error| Error::input(format!("cannot read the bundle {}: {error}", path.display()));
    File::open(path).map(tar::Archive::new).map_err(unreadable)
}

/// The error for a bundle that is not valid tar. It leaves out the tar reader's message, which quotes raw bytes.
fn cut_short(path: &Path) -> Error {
    damaged(path, "it cannot be read to its end")
}

/// Reads and verifies the index, and returns it with an iterator over the remaining members.
fn start<'a>(path: &Path, archive: &'a mut tar::Archive<File>) -> Result<(Index, tar::Entries<'a, File>)> {
    let mut entries = archive.entries().map_err(|_| cut_short(path))?.raw(true);
    let mut text = |name: &str| {
        let entry = entries.next()?.ok().filter(|entry| *entry.path_bytes() == *name.as_bytes())?;
        let mut bytes = Vec::new();
        entry.take(MAX_INDEX_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    let index = text(INDEX).ok_or_else(|| {
        Error::input(format!("{} is not a bundle", path.display()))
            .help("name a file that `kpush bundle` wrote; if it was compressed for the journey, decompress it")
    })?;
    Ok((parse(path, &index, &text(INDEX_DIGEST).unwrap_or_default())?, entries))
}

/// What a bundle says that it holds, without checking its files.
pub fn index(path: &Path) -> Result<Index> {
    Ok(start(path, &mut archive(path)?)?.0)
}

impl Bundle {
    pub fn open(path: &Path) -> Result<Self> {
        let mut archive = archive(path)?;
        let (index, entries) = start(path, &mut archive)?;
        let broken = |_| cut_short(path);
        let mut wanted = index.blobs();
        let mut places = BTreeMap::new();
        for entry in entries {
            let entry = entry.map_err(broken)?;
            let (name, offset) = (entry.path_bytes().into_owned(), entry.raw_file_position());
            let size = entry.size();
            let blob = hashes::copy(entry, io::sink()).map_err(broken)?;
            if blob.size != size {
                return Err(damaged(path, "it ends early"));
            }
            if name != format!("sha256/{}", blob.digest).as_bytes() {
                return Err(damaged(path, format!("the file at byte {offset} does not match its digest")));
            }
            wanted.remove(&blob);
            places.insert(blob.digest, (offset, size));
        }
        match wanted.first() {
            Some(blob) => Err(damaged(path, format!("it ends without sha256:{}", blob.digest.short()))),
            None => Ok(Self { index, path: path.to_owned(), places, extracted: Mutex::default() }),
        }
    }

    /// Returns the cache's copy of a file if it has one, and otherwise extracts the file from the bundle.
    pub fn extract(&self, digest: &Digest, cache: &Cache) -> Result<Item> {
        if let Some(item) = cache.get(digest) {
            return Ok(item);
        }
        let (offset, size) = self.places.get(digest).ok_or_else(|| self.lacks(format!("sha256:{digest}")))?;
        let unreadable = |error: io::Error| Error::failed(format!("cannot read {}: {error}", self.path.display()));
        let mut file = File::open(&self.path).map_err(unreadable)?;
        file.seek(SeekFrom::Start(*offset)).map_err(unreadable)?;
        let item = cache.stage(file.take(*size))?.map_err(unreadable)?;
        if item.blob.digest != *digest {
            return Err(damaged(&self.path, "it changed while kpush was running"));
        }
        mutex::lock(&self.extracted).push(item.clone());
        Ok(item)
    }

    /// Returns pins for the part's files in the bundle. It is an error if they differ from `pin` or from the
    /// inventory's `sha256`.
    pub fn pin(&self, part: &Part, pin: &Pin) -> Result<Pin> {
        let packed = self.index.artifacts.iter().find(|artifact| artifact.is(&part.key));
        let mut files = Pin::new();
        for name in &part.files {
            let Some(file) = packed.and_then(|packed| packed.files.get(name)) else {
                let others = self.index.artifacts.iter().filter(|other| other.artifact == part.key.artifact);
                return Err(others.fold(self.lacks(format!("this from {}", part.key.source)), |error, other| {
                    let version = other.version.as_ref().map(|version| format!("{version} ")).unwrap_or_default();
                    let names = Vec::from_iter(other.files.keys().map(String::as_str)).join(", ");
                    error.evidence(format!("it has: {version}({}) from {}: {names}", other.arch, other.source))
                }));
            };
            if part.sha256.as_ref().is_some_and(|sha256| sha256 != file.fetched()) {
                return Err(self.differs(name, "the inventory's `sha256`"));
            }
            match pin.get(name) {
                Some(pinned) if pinned.blob() != file.blob() => return Err(self.differs(name, "its pin in kpush.lock")),
                known => files.insert(name.clone(), known.unwrap_or(file).clone()),
            };
        }
        Ok(files)
    }

    pub fn lacks(&self, what: impl AsRef<str>) -> Error {
        Error::failed(format!("{} does not have {}", self.path.display(), what.as_ref())).help(
            "run `kpush bundle` on this inventory, with every --arch of its hosts; \
             a version or an image that only the cluster's record knows must be named in the inventory first",
        )
    }

    pub fn differs(&self, what: &str, from: &str) -> Error {
        Error::failed(format!("{what} in {} does not match {from}", self.path.display()))
            .help("make the bundle again from this folder, with `kpush bundle`")
    }
}

fn parse(path: &Path, text: &[u8], digest: &[u8]) -> Result<Index> {
    #[derive(Deserialize)]
    struct Anything {}

    if let Ok(Versioned { format, rest: Anything {} }) = serde_json::from_slice(text)
        && format > FORMAT
    {
        let message = format!("{} has format {format}, and this kpush reads up to {FORMAT}", path.display());
        return Err(Error::failed(message).help("use the newer kpush that wrote it"));
    }
    if !digest.starts_with(Digest::of(text).as_str().as_bytes()) {
        return Err(damaged(path, "its index does not match its digest"));
    }
    let index: Versioned<Index> =
        serde_json::from_slice(text).map_err(|error| damaged(path, format!("line {} of its index", error.line())))?;
    Ok(index.rest)
}
