//! The resolver as its callers use it, on real files and loopback servers.

mod archives;
mod bundles;
mod downloads;
mod fuzz;
mod images;
mod local;
mod pins;
mod registry;
mod server;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tar::EntryType;
use tempfile::TempDir;

use super::cache::Cache;
use super::download::Timeouts;
use super::read::Reader;
use super::{Resolver, Want};
use crate::error::Result;
use crate::event::{Event, Events};
use crate::inventory::{Artifact, Source};
use crate::names::Arch::{self, Amd64, Arm64};
use crate::names::{Blob, Digest};

/// The tests use this for every credential, and check that it never appears in a message.
const SECRET: &str = "marker-secret";

/// An inventory's folder, with a cache and a Docker configuration beside it.
struct Laptop {
    home: TempDir,
    events: Arc<Mutex<Vec<Event>>>,
    timeouts: Timeouts,
}

impl Laptop {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join("site")).unwrap();
        Self { home, events: Arc::default(), timeouts: Timeouts { retry_delay: Duration::ZERO, ..Timeouts::DEFAULT } }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("site").join(name)
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("cache")
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn lock(&self) -> String {
        fs::read_to_string(self.path("kpush.lock")).unwrap()
    }

    /// Every file in the cache, the temporary ones too, but for memos.
    fn cached(&self) -> Vec<PathBuf> {
        // Whether a large source gets a memo of its digest depends on how long ago it was written.
        Vec::from_iter(
            self.cached_with_memos().into_iter().filter(|file| !file.starts_with(self.cache().join("hashes"))),
        )
    }

    fn cached_with_memos(&self) -> Vec<PathBuf> {
        let list = |path: PathBuf| fs::read_dir(path).into_iter().flatten();
        let files = list(self.cache()).flat_map(|folder| list(folder.unwrap().path()));
        files.map(|file| file.unwrap().path()).collect()
    }

    fn forget_cache(&self) {
        fs::remove_dir_all(self.cache()).unwrap();
    }

    /// Opens a fresh resolver, as a new run of kpush would.
    fn open(&self) -> Result<Resolver> {
        let seen = self.events.clone();
        let events = Events::new(move |event| seen.lock().unwrap().push(event));
        let (cache, docker) = (Cache::new(Some(self.cache())), self.path("docker.json"));
        let reader = Reader::new(cache, Some(docker), self.timeouts, events);
        Resolver::with(&self.path(""), reader)
    }

    /// One run that resolves, saves the lock and obtains nothing.
    async fn pin(&self, want: &Want) -> BTreeMap<String, Blob> {
        let resolver = self.open().unwrap();
        let resolved = resolver.resolve(std::slice::from_ref(want)).await;
        resolver.save_lock().unwrap();
        resolved.unwrap().remove(0)
    }

    /// Resolves and obtains `want` as one run would, and returns the content of each file in order of name.
    async fn fetch(&self, want: &Want) -> Result<Vec<Vec<u8>>> {
        let (resolver, mut contents) = (self.open()?, Vec::new());
        for blob in resolver.resolve(std::slice::from_ref(want)).await?[0].values() {
            let content = fs::read(resolver.obtain(&blob.digest).await?).unwrap();
            assert_eq!(*blob, blob_of(&content));
            contents.push(content);
        }
        resolver.save_lock()?;
        Ok(contents)
    }

    /// Returns the error of a run that must fail, without the details that differ from one test run to the next.
    async fn refusal(&self, want: &Want) -> String {
        let text = self.fetch(want).await.unwrap_err().to_string();
        assert!(!text.contains(SECRET), "{text}");
        assert!(!text.contains(self.home.path().to_str().unwrap()), "{text}");
        let mut pieces = text.split("127.0.0.1:");
        let first = pieces.next().unwrap().to_owned();
        pieces.fold(first, |text, piece| text + "SERVER" + piece.trim_start_matches(|c: char| c.is_ascii_digit()))
    }
}

fn want(name: &str, version: &str, source: Source, files: &[&str]) -> Want {
    Want {
        name: name.to_owned(),
        arch: Amd64,
        artifact: Artifact { version: version.parse().ok(), source, ..Artifact::default() },
        files: files.iter().map(|file| (*file).to_owned()).collect(),
    }
}

fn path(text: &str) -> Source {
    Source::Path(text.into())
}

fn on(arch: Arch, want: &Want) -> Want {
    Want { arch, ..want.clone() }
}

fn with_sha256(want: &Want, content: &[u8]) -> Want {
    let mut want = want.clone();
    want.artifact.sha256.insert(want.arch, Digest::of(content));
    want
}

fn blob_of(content: &[u8]) -> Blob {
    Blob { digest: Digest::of(content), size: content.len() as u64 }
}

/// Returns an ELF header for `arch`, followed by `text` to tell this program from others.
fn elf(arch: Arch, text: &str) -> Vec<u8> {
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0".to_vec();
    bytes.extend([if arch == Amd64 { 62 } else { 183 }, 0]);
    bytes.extend(text.as_bytes());
    bytes
}

fn amd64(text: &str) -> Vec<u8> {
    elf(Amd64, text)
}

#[derive(Default)]
struct Tar(Vec<u8>);

impl Tar {
    /// Adds a member with a hand-built header, because the tar builder refuses the unsafe paths that these tests need.
    fn member(mut self, kind: EntryType, path: &str, link: &str, size: u64, content: &[u8]) -> Self {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size);
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self.0.extend(content);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        let content = content.as_ref();
        self.member(EntryType::Regular, path, "", content.len() as u64, content)
    }

    fn folder(self, path: &str) -> Self {
        self.member(EntryType::Directory, path, "", 0, b"")
    }

    fn symlink(self, path: &str, target: &str) -> Self {
        self.member(EntryType::Symlink, path, target, 0, b"")
    }

    fn hard_link(self, path: &str, target: &str) -> Self {
        self.member(EntryType::Link, path, target, 0, b"")
    }

    fn plain(mut self) -> Vec<u8> {
        self.0.extend([0; 1024]);
        self.0
    }

    fn gzip(self) -> Vec<u8> {
        gzip(&self.plain())
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn its_futures_can_move_between_threads() {
    let laptop = Laptop::new();
    let file = laptop.write("runc", amd64("runc"));
    let resolver = Resolver::open(&laptop.path(""), Events::discard()).unwrap();
    let run = tokio::spawn(async move {
        let wants = [want("runc", "", path("runc"), &["runc"])];
        let blob = resolver.resolve_file(Path::new("runc")).await?;
        assert_eq!(resolver.resolve(&wants).await?[0]["runc"], blob);
        resolver.obtain(&blob.digest).await
    });
    assert_eq!(run.await.unwrap().unwrap(), file);
}
