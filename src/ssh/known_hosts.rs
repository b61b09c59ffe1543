//! The known_hosts format: finding a host's lines as OpenSSH does, and appending one.
//!
//! A line that cannot be read is skipped. Existing lines are never rewritten.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write as _};
use std::os::unix::fs::{DirBuilderExt as _, FileExt as _, OpenOptionsExt as _};
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use russh::keys::PublicKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    Plain,
    Authority,
    Revoked,
}

/// One parsed line of a known_hosts file, and where it was found.
#[derive(Clone)]
pub struct Entry {
    pub marker: Marker,
    pub key: PublicKey,
    pub file: PathBuf,
    pub line: usize,
}

enum Hosts {
    Patterns(String),
    Hashed { salt: Vec<u8>, hash: Vec<u8> },
}

pub struct KnownHosts {
    path: PathBuf,
    entries: Vec<(Hosts, Entry)>,
    lines: usize,
}

impl KnownHosts {
    /// Reads a known_hosts file. A missing file counts as empty.
    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        Ok(Self::parse(path, &bytes))
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Self {
        let mut file = Self::empty(path);
        for line in String::from_utf8_lossy(bytes).lines() {
            file.push(line);
        }
        file
    }

    pub fn empty(path: &Path) -> Self {
        Self { path: path.to_owned(), entries: Vec::new(), lines: 0 }
    }

    /// Finds the entries for a host. `name` must be in lower case, and in the form `[host]:port` unless the port is 22.
    pub fn find(&self, name: &str) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |(hosts, _)| hosts.cover(name)).map(|(_, entry)| entry)
    }

    /// Appends `key` to the file. The key stays trusted for this run even if the file cannot be written.
    pub fn add(&mut self, name: &str, key: &PublicKey) -> io::Result<()> {
        if name.contains(|c: char| c.is_whitespace() || ",*?!#|@".contains(c)) {
            return Err(io::Error::other(format!("{name:?} is not a host's name")));
        }
        // If the file has hashed names, its owner wants host names hidden, so this one is hashed too.
        let hashed = |(hosts, _): &(Hosts, Entry)| matches!(hosts, Hosts::Hashed { .. });
        let hosts = if self.entries.iter().any(hashed) {
            let mut salt = [0; 20];
            aws_lc_rs::rand::fill(&mut salt).map_err(io::Error::other)?;
            let hash = hash(&salt, name);
            format!("|1|{}|{}", BASE64.encode(salt), BASE64.encode(hash))
        } else {
            name.to_owned()
        };
        let line = format!("{hosts} {}", key.to_openssh().map_err(io::Error::other)?);
        self.push(&line);
        append(&self.path, &line)
    }

    fn push(&mut self, line: &str) {
        self.lines += 1;
        if let Some((marker, hosts, key)) = parse(line) {
            let entry = Entry { marker, key, file: self.path.clone(), line: self.lines };
            self.entries.push((hosts, entry));
        }
    }
}

fn parse(line: &str) -> Option<(Marker, Hosts, PublicKey)> {
    let mut words = line.split_ascii_whitespace();
    let (marker, hosts) = match words.next()? {
        "@cert-authority" => (Marker::Authority, words.next()?),
        "@revoked" => (Marker::Revoked, words.next()?),
        word if word.starts_with(['#', '@']) => return None,
        word => (Marker::Plain, word),
    };
    let hosts = match hosts.strip_prefix("|1|") {
        Some(hashed) => {
            let (salt, hash) = hashed.split_once('|')?;
            Hosts::Hashed { salt: BASE64.decode(salt).ok()?, hash: BASE64.decode(hash).ok()? }
        }
        None => Hosts::Patterns(hosts.to_lowercase()),
    };
    let key = russh::keys::parse_public_key_base64(words.nth(1)?).ok()?;
    Some((marker, hosts, key))
}

impl Hosts {
    fn cover(&self, name: &str) -> bool {
        match self {
            Self::Hashed { salt, hash: known } => hash(salt, name).as_ref() == known,
            Self::Patterns(patterns) => {
                let mut covered = false;
                for pattern in patterns.split(',') {
                    match pattern.strip_prefix('!') {
                        Some(negated) if wildcard(negated, name) => return false,
                        Some(_) => {}
                        None => covered |= wildcard(pattern, name),
                    }
                }
                covered
            }
        }
    }
}

fn hash(salt: &[u8], name: &str) -> hmac::Tag {
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt);
    hmac::sign(&key, name.as_bytes())
}

/// Matches `name` against a pattern with `*` and `?`. Only the latest `*` is ever retried, so the time is at worst
/// quadratic and never exponential.
pub fn wildcard(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut p, mut n) = (0, 0);
    let mut star = None;
    while n < name.len() {
        match (pattern.get(p), star) {
            (Some(b'*'), _) => {
                p += 1;
                star = Some((p, n));
            }
            (Some(&byte), _) if byte == b'?' || byte == name[n] => (p, n) = (p + 1, n + 1),
            (_, Some((after, from))) => {
                (p, n) = (after, from + 1);
                star = Some((p, n));
            }
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|byte| *byte == b'*')
}

/// Adds a line with a single write in append mode, so that a line that another process adds is neither lost nor split.
fn append(path: &Path, line: &str) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?;
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    let gap = if last == [b'\n'] { "" } else { "\n" };
    file.write_all(format!("{gap}{line}\n").as_bytes())
}
