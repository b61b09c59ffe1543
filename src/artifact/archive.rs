//! Takes files out of tar archives, plain, gzip or zstd, and out of stacks of image layers.
//!
//! An archive cannot write where it likes or without end: members go only to temporary files that the cache names, and
//! the total size is limited.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use tar::EntryType;

use super::cache::{Cache, Item};
use super::part::Part;
use super::search::{self, Files};
use super::tree::{Member, Node, Tree};
use crate::error::{Error, Result};

/// The size limit for one download, and for the unpacked content of one archive or image.
pub const MAX_BYTES: u64 = 16 << 30;
const MAX_MEMBERS: usize = 500_000;
/// The size limit for a member's header, because the tar reader holds long names and attributes in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const LONGEST_PATH: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Whiteouts {
    Apply,
    Ignore,
}

pub fn decompress(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(64 << 10, File::open(path)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        // Both patterns mean zstd. The second is a skippable frame, with which pzstd starts its files.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(file)?)
        }
        _ => Box::new(file),
    })
}

pub fn is_tar(path: &Path) -> bool {
    let mut block = [0; 512];
    let read = decompress(path).and_then(|mut reader| reader.read_exact(&mut block));
    read.is_ok() && block[257..].starts_with(b"ustar")
}

/// Extracts the part's files from one archive.
pub fn read(part: &Part, archive: &Item, cache: &Cache) -> Result<Files> {
    let server = format!("kubernetes-server-linux-{}.tar.gz", part.key.arch);
    let nested = |name: &str| part.is_kubernetes() && name == server;
    let open = |archive: &Item| {
        let likely = |name: &str| search::is_sought(part, name) || nested(name);
        Contents::scan(part, vec![archive.clone()], Whiteouts::Ignore, cache, likely)
    };
    let mut contents = open(archive)?;
    // A full Kubernetes release keeps the hosts' programs in a nested server tarball. The programs outside it are
    // clients for workstations.
    if let Some(inner) = contents.load(contents.named(nested))?.values().next() {
        contents = open(inner)?;
    }
    let paths = contents.named(|name| search::is_sought(part, name));
    search::select(part, &paths, |chosen| contents.load(chosen))
}

/// The combined listing of one archive, or of an image's layers with each applied on top of the one before.
pub struct Contents<'a> {
    pub tree: Tree,
    part: &'a Part,
    cache: &'a Cache,
    layers: Vec<Item>,
    staged: BTreeMap<Member, Item>,
}

impl<'a> Contents<'a> {
    /// Lists `layers`. Members whose base name is `likely` to be wanted are extracted on the way, which usually saves a
    /// second pass.
    pub fn scan(
        part: &'a Part,
        layers: Vec<Item>,
        whiteouts: Whiteouts,
        cache: &'a Cache,
        likely: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let (mut tree, mut staged) = (Tree::default(), BTreeMap::new());
        let mut totals = Totals::default();
        for (layer, item) in layers.iter().enumerate() {
            walk(part, &item.path, &mut totals, |index, entry| {
                if whiteouts == Whiteouts::Apply && tree.white_out(layer, &entry.path) {
                    return Ok(());
                }
                let member = Member { layer, index };
                let node = match entry.kind {
                    EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                        if likely(search::base_name(&entry.path)) {
                            staged.insert(member, stage(part, cache, entry.content)?);
                        }
                        Node::File(member)
                    }
                    EntryType::Link => {
                        tree.add_hard_link(layer, &entry.path, &entry.link);
                        return Ok(());
                    }
                    EntryType::Symlink => Node::Symlink(entry.link),
                    EntryType::Directory => Node::Folder,
                    _ => Node::Other,
                };
                tree.add(layer, &entry.path, node);
                Ok(())
            })?;
        }
        Ok(Self { tree, part, cache, layers, staged })
    }

    /// Lists the paths that lead to a regular file and whose base name `matches`.
    pub fn named(&self, matches: impl Fn(&str) -> bool) -> Vec<String> {
        (self.tree.paths())
            .filter(|path| matches(search::base_name(path)) && self.tree.file(path).is_some())
            .map(str::to_owned)
            .collect()
    }

    /// Extracts each of `paths` that leads to a regular file, reading a layer again if `scan` skipped the file.
    pub fn load(&mut self, paths: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Files> {
        let members: Vec<(String, Member)> = (paths.into_iter())
            .filter_map(|path| Some((path.as_ref().to_owned(), self.tree.file(path.as_ref())?)))
            .collect();
        let needed: BTreeSet<Member> =
            (members.iter().map(|(_, member)| *member)).filter(|member| !self.staged.contains_key(member)).collect();
        let (part, mut totals) = (self.part, Totals::default());
        for layer in needed.iter().map(|at| at.layer).collect::<BTreeSet<_>>() {
            walk(part, &self.layers[layer].path, &mut totals, |index, entry| {
                let member = Member { layer, index };
                if needed.contains(&member) {
                    self.staged.insert(member, stage(part, self.cache, entry.content)?);
                }
                Ok(())
            })?;
        }
        let item = |(path, member)| Some((path, self.staged.get(&member)?.clone()));
        Ok(members.into_iter().filter_map(item).collect())
    }
}

fn stage(part: &Part, cache: &Cache, content: &mut dyn Read) -> Result<Item> {
    cache.stage(content)?.map_err(|error| damaged(part, &error))
}

fn damaged(part: &Part, error: &io::Error) -> Error {
    // Control characters are removed, because the tar reader's messages quote raw bytes from the archive.
    let reason: String = error.to_string().chars().filter(|c| !c.is_control()).collect();
    Error::failed(format!("cannot unpack {}: {reason}", part.shown))
}

struct Entry<'a> {
    path: String,
    link: String,
    kind: EntryType,
    content: &'a mut dyn Read,
}

#[derive(Default)]
struct Totals {
    bytes: u64,
    members: usize,
}

fn walk(
    part: &Part,
    path: &Path,
    totals: &mut Totals,
    mut visit: impl FnMut(usize, Entry<'_>) -> Result<()>,
) -> Result<()> {
    let failed = |error: io::Error| damaged(part, &error);
    let refused = |reason: String| Err(failed(io::Error::other(reason)));
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        tar::Archive::new(LimitedReader { reader: decompress(path).map_err(failed)?, allowance: &allowance });
    for (index, entry) in archive.entries().map_err(failed)?.enumerate() {
        let mut entry = entry.map_err(failed)?;
        let size = entry.size();
        let header = MAX_HEADER_BYTES - allowance.replace(u64::MAX);
        totals.bytes = totals.bytes.saturating_add(size).saturating_add(header);
        totals.members += 1;
        if totals.bytes > MAX_BYTES {
            return refused(format!("it expands to over {} GiB", MAX_BYTES >> 30));
        }
        if totals.members > MAX_MEMBERS {
            return refused(format!("it has over {MAX_MEMBERS} members"));
        }
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let link = entry.link_name_bytes().unwrap_or_default();
        let link = String::from_utf8_lossy(&link).into_owned();
        if path.len().max(link.len()) > LONGEST_PATH {
            return refused(format!("a member's path is over {LONGEST_PATH} bytes"));
        }
        let kind = entry.header().entry_type();
        let mut content = entry.by_ref().take(size);
        visit(index, Entry { path, link, kind, content: &mut content })?;
        io::copy(&mut content, &mut io::sink()).map_err(failed)?;
        if content.limit() > 0 {
            return refused("it ends in the middle of a member".to_owned());
        }
        allowance.set(MAX_HEADER_BYTES);
    }
    // Reading goes on past the end of the tar data, so that the decompressor reaches its checksum and verifies it.
    let mut rest = archive.into_inner().reader.take(MAX_HEADER_BYTES);
    io::copy(&mut rest, &mut io::sink()).map_err(failed)?;
    Ok(())
}

struct LimitedReader<'a> {
    reader: Box<dyn Read>,
    allowance: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a member's header is too long"))?);
        Ok(count)
    }
}
