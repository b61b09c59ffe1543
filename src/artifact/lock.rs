//! `kpush.lock`: the digest of every file, for each artifact, version, source and architecture.
//!
//! The same pins always give the same text, and a file that cannot be understood is never rewritten.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::fs;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use semver::Version;
use serde::{Deserialize, Serialize};

use crate::atomic;
use crate::error::{Error, Result};
use crate::names::{Arch, Blob, Digest};

const NAME: &str = "kpush.lock";
const FORMAT: i64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub artifact: String,
    pub version: Option<Version>,
    pub source: String,
    pub arch: Arch,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Some(version) => write!(f, "{} {version} ({})", self.artifact, self.arch),
            None => write!(f, "{} ({})", self.artifact, self.arch),
        }
    }
}

/// The pinned files of one artifact, version, source and architecture, by base name.
pub type Pin = BTreeMap<String, Pinned>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pinned {
    pub sha256: Digest,
    pub size: u64,
    /// The archive or image manifest that the file was taken out of.
    pub from: Option<Digest>,
}

impl Pinned {
    pub fn blob(&self) -> Blob {
        Blob { digest: self.sha256.clone(), size: self.size }
    }

    /// The digest of what the source points at: the archive or image manifest if there is one, or else the file itself.
    pub fn fetched(&self) -> &Digest {
        self.from.as_ref().unwrap_or(&self.sha256)
    }
}

type Pins = BTreeMap<Key, Pin>;

/// What happens when a run needs a pin that the lock lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Locking {
    #[default]
    Update,
    Refuse,
}

pub struct Lock {
    pub locking: Locking,
    path: PathBuf,
    saved: Pins,
    pins: Pins,
}

impl Lock {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(NAME);
        let pins = load(&path)?;
        Ok(Self { locking: Locking::Update, path, saved: pins.clone(), pins })
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.pins.keys()
    }

    pub fn pin(&self, key: &Key) -> Pin {
        self.pins.get(key).cloned().unwrap_or_default()
    }

    pub fn update(&mut self, key: &Key, dropped: &Pin, added: &Pin) {
        let pin = self.pins.entry(key.clone()).or_default();
        pin.retain(|file, _| !dropped.contains_key(file));
        pin.extend(added.clone());
    }

    pub fn unpin(&mut self, artifact: &str) {
        self.pins.retain(|key, _| key.artifact != artifact);
    }

    pub fn may_change(&self) -> Result<()> {
        match self.locking {
            Locking::Update => Ok(()),
            Locking::Refuse => Err(Error::failed(format!("{NAME} would have to change, and --locked forbids that"))
                .help(format!("run the command without --locked, and keep the new {NAME}"))),
        }
    }

    pub fn save(&mut self) -> Result<bool> {
        if self.pins == self.saved {
            return Ok(false);
        }
        self.may_change()?;
        // Another kpush or a `git pull` may have changed the file since it was read, so only this run's changes are
        // applied to what it holds now.
        let theirs = load(&self.path)?;
        let mut merged = theirs.clone();
        merged.retain(|key, _| self.pins.contains_key(key) || !self.saved.contains_key(key));
        for (key, pin) in &self.pins {
            if self.saved.get(key) != Some(pin) {
                merged.insert(key.clone(), pin.clone());
            }
        }
        let changed = merged != theirs;
        if changed {
            replace(&self.path, &render(&merged))
                .map_err(|error| Error::failed(format!("{NAME}: cannot write it: {error}")))?;
        }
        self.saved = merged.clone();
        self.pins = merged;
        Ok(changed)
    }
}

#[derive(Deserialize)]
struct Header {
    format: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "format")]
    _format: i64,
    #[serde(default)]
    pin: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    artifact: String,
    version: Option<Version>,
    source: String,
    arch: Arch,
    files: Pin,
}

fn load(path: &Path) -> Result<Pins> {
    let text = match fs::read_to_string(path) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Pins::new()),
        Err(error) => return Err(Error::input(format!("{NAME}: cannot read it: {error}"))),
    };
    let help = "restore it from version control, or delete it to pin everything afresh";
    let damaged = |error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        Error::input(format!("{NAME}:{line}: {}", error.message().trim())).help(help)
    };
    let Header { format } = toml::from_str(&text).map_err(damaged)?;
    if format != FORMAT {
        return Err(Error::input(format!("{NAME}: has format {format}, and this kpush reads format {FORMAT}"))
            .help("use the newer kpush that wrote it"));
    }
    let document: Document = toml::from_str(&text).map_err(damaged)?;
    let mut pins = Pins::new();
    for entry in document.pin {
        let key = Key { artifact: entry.artifact, version: entry.version, source: entry.source, arch: entry.arch };
        if pins.insert(key.clone(), entry.files).is_some() {
            return Err(Error::input(format!("{NAME}: pins {key} twice")).help(help));
        }
    }
    Ok(pins)
}

/// Writes the TOML without a serializer, so that each pinned file is one line in a diff.
fn render(pins: &Pins) -> String {
    let quoted = |text: &str| toml_edit::Value::from(text).to_string();
    let mut text = format!("# Written by kpush. Keep it with the inventory.\nformat = {FORMAT}\n");
    for (key, pin) in pins {
        let _ = writeln!(text, "\n[[pin]]\nartifact = {}", quoted(&key.artifact));
        if let Some(version) = &key.version {
            let _ = writeln!(text, "version = \"{version}\"");
        }
        let _ = writeln!(text, "source = {}", quoted(&key.source));
        let _ = writeln!(text, "arch = \"{}\"\n\n[pin.files]", key.arch);
        for (name, Pinned { sha256, size, from }) in pin {
            let name = toml_edit::Key::new(name);
            let from = from.as_ref().map(|from| format!(", from = \"{from}\""));
            let from = from.unwrap_or_default();
            let _ = writeln!(text, "{name} = {{ sha256 = \"{sha256}\", size = {size}{from} }}");
        }
    }
    text
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    // Links are resolved first, so that a lock that several inventories share through a link stays shared.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let mut file = atomic::create(&path, 0o666)?;
    file.write_all(text.as_bytes())?;
    file.commit()
}
