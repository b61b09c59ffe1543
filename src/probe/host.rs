//! The probe: one script that returns all that a plan needs to know of a host.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::accounts::{self, Account};
use super::blocks::{BLOCKS_SH, block_in, markers};
use super::conditions::{Conditions, PreflightRequest};
use super::drop_ins::{self, DROP_INS_SH, DropIn};
use super::etcd::{ETCD_SH, EtcdView};
use super::facts::RESOLV_CONFS;
use super::health::{Health, HealthRequest};
use super::sections::{Sections, call_with_any};
use super::stamp::Stamp;
use super::{Facts, READ_SH, STAMPS_FOLDER, TEXT_LIMIT};
use crate::error::{Error, Result};
use crate::names::{Digest, command_line, quote};
use crate::playbook::Playbook;
use crate::text::Text;

/// The error of a probe during which one of the files that it reads was written.
pub const TORN_READ: &str = "a file changed while it was being read";

/// What one probe should read from a host.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The paths of the files to read whole.
    pub files: BTreeSet<String>,
    /// The shared files to read, each with the playbook whose block is wanted. The rest of such a file is dropped.
    pub blocks: BTreeSet<(String, String)>,
    /// A shared file that is not to be sent, with the playbook of whose block the digest is wanted.
    pub digested: Option<(String, String)>,
    /// The paths of the programs whose digests are wanted.
    pub programs: BTreeSet<String>,
    /// The commands to look for on the PATH.
    pub commands: BTreeSet<String>,
    pub packages: BTreeSet<String>,
    pub users: BTreeSet<String>,
    pub modules: BTreeSet<String>,
    pub sysctls: BTreeSet<String>,
    pub health: HealthRequest,
    /// What to read for preflight, or None if it has nothing to check.
    pub conditions: Option<PreflightRequest>,
    /// The units whose drop-ins are listed.
    pub drop_ins: BTreeSet<String>,
    /// Whether a member of etcd is asked about the cluster's history.
    pub etcd: bool,
    /// Patterns for how the names of pod networks' interfaces start. Their routes are not read.
    pub pod_links: Vec<&'static str>,
    /// The interfaces that hold a UDP port for a pod network.
    pub tunnels: Vec<&'static str>,
}

/// What the probe found on one host. Anything that was asked for and is missing here is absent from the host.
#[derive(Clone, Debug)]
pub struct HostState {
    pub facts: Facts,
    pub conditions: Conditions,
    /// What is at each path, or where a link leads.
    pub files: BTreeMap<String, FileState>,
    /// The paths among `files` that are directories.
    pub directories: BTreeSet<String>,
    /// The target of each path that is a symbolic link, whether or not that leads anywhere.
    pub links: BTreeMap<String, String>,
    /// The text of each block, by path and playbook.
    pub blocks: BTreeMap<(String, String), Text>,
    /// The digest of the request's `digested` block, until its text is among `blocks`. None if the file has no such block.
    pub block_digest: Option<Digest>,
    /// Each program's digest and mode, by path.
    pub programs: BTreeMap<String, (Digest, u32)>,
    pub commands: BTreeSet<String>,
    /// Each installed package's version.
    pub packages: BTreeMap<String, String>,
    pub users: BTreeMap<String, Account>,
    pub modules: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
    pub swap_on: bool,
    pub store: BTreeSet<Digest>,
    pub stamps: BTreeMap<String, Stamp>,
    pub health: Health,
    pub drop_ins: Vec<DropIn>,
    pub etcd: EtcdView,
    /// The last run that took the lease here since the host booted.
    pub lease: Option<Lease>,
}

/// One run's claim to be the only writer on a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: String,
    /// Who took the lease and when, as text for messages.
    pub holder: String,
    /// Whether the holder is still running and has been heard from lately.
    pub live: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct FileState {
    pub mode: u32,
    pub owner: String,
    /// The file's bytes, or None for a folder, a file over `TEXT_LIMIT`, or one of which only blocks were asked for.
    pub content: Option<Vec<u8>>,
}

/// Leaves out the content, which can be a key.
impl fmt::Debug for FileState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FileState({:o} {})", self.mode, self.owner)
    }
}

impl HostState {
    pub fn bare(facts: Facts) -> Self {
        Self {
            facts,
            conditions: Conditions::default(),
            files: BTreeMap::new(),
            blocks: BTreeMap::new(),
            block_digest: None,
            programs: BTreeMap::new(),
            commands: BTreeSet::new(),
            packages: BTreeMap::new(),
            users: BTreeMap::new(),
            directories: BTreeSet::new(),
            links: BTreeMap::new(),
            modules: BTreeSet::new(),
            sysctls: BTreeMap::new(),
            swap_on: false,
            store: BTreeSet::new(),
            stamps: BTreeMap::new(),
            health: Health::default(),
            drop_ins: Vec::new(),
            etcd: EtcdView::default(),
            lease: None,
        }
    }

    /// Whether its kubelet has ever passed a gate.
    pub fn is_node(&self) -> bool {
        self.stamps.get("kubelet").is_some_and(|stamp| stamp.good().is_some())
    }

    /// The drop-ins that none of `playbooks` writes, and that no stamp owns. Those that the distribution
    /// gives every service count only if they change how programs start.
    pub fn foreign_drop_ins<'a>(&'a self, playbooks: &'a [Arc<Playbook>]) -> impl Iterator<Item = &'a DropIn> {
        self.drop_ins.iter().filter(move |DropIn { unit, path, changes_start }| {
            // A drop-in in /etc hides those of the same name elsewhere.
            let hider = format!("/etc/systemd/system/{unit}.d/{}", path.rsplit('/').next().unwrap_or_default());
            playbooks.iter().flat_map(|playbook| &playbook.files).all(|file| file.path != *path)
                && self
                    .stamps
                    .values()
                    .all(|stamp| !stamp.owns.files.contains(path) && !stamp.owns.files.contains(&hider))
                && (*changes_start || !path.starts_with("/usr/lib/systemd/system/service.d/"))
        })
    }

    pub fn content(&self, path: &str) -> Option<&[u8]> {
        self.files.get(path)?.content.as_deref()
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        std::str::from_utf8(self.content(path)?).ok()
    }

    /// The text of a file that must not count as missing merely because some of its bytes are not UTF-8.
    pub fn lossy_text(&self, path: &str) -> Option<Cow<'_, str>> {
        self.content(path).map(String::from_utf8_lossy)
    }

    /// The lines of a file that has an entry on each. A line that is not UTF-8 is left out, and hides no other.
    pub fn lines<'a>(&'a self, path: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let lines = self.content(path).unwrap_or_default().split_inclusive(|byte| *byte == b'\n');
        lines.filter_map(|line| str::from_utf8(line).ok()?.lines().next())
    }
}

impl Request {
    pub fn script(&self) -> String {
        let paths: BTreeSet<&String> = self.files.iter().chain(self.blocks.iter().map(|(path, _)| path)).collect();
        [
            READ_SH.to_owned(),
            format!("POD_LINKS={} TUNNELS={}\n", quote(&self.pod_links.join(" ")), quote(&self.tunnels.join(" "))),
            // Read the lease first: if it has ended by then, no run is writing what the rest of the probe reads.
            "show_lease\nshow_facts\n".to_owned(),
            call_with_any("show_resolvers", RESOLV_CONFS),
            self.conditions.as_ref().map(PreflightRequest::script).unwrap_or_default(),
            call_with_any("show_commands", &self.commands),
            call_with_any("show_packages", &self.packages),
            call_with_any("show_users", &self.users),
            call_with_any("show_links", self.files.iter().chain(&self.programs)),
            call_with_any("show_modules", &self.modules),
            call_with_any("show_sysctls", self.sysctls.iter().map(|key| key.replace('.', "/"))),
            call_with_any("show_programs", &self.programs),
            if self.drop_ins.is_empty() {
                String::new()
            } else {
                format!("{DROP_INS_SH}show_drop_ins '' {}\n", command_line(&self.drop_ins))
            },
            String::from_iter(self.digested.iter().map(|(path, playbook)| {
                format!("{BLOCKS_SH}show_block_digest {} {}\n", quote(path), command_line(markers(playbook)))
            })),
            if self.etcd { format!("{ETCD_SH}show_etcd\n") } else { String::new() },
            // Try each check three times: a plan rests on this answer, so a busy service must not look broken.
            "TRIES='1 2 3'\n".to_owned(),
            self.health.script(),
            format!("show_files {TEXT_LIMIT} {}\n", command_line(paths)),
        ]
        .concat()
    }

    pub fn parse(&self, output: &[u8]) -> Result<HostState> {
        let sections = Sections::new(output);
        let names = |section: &str| sections.lines(section).map(str::to_owned).collect();
        let mut files = files(&sections)?;
        let stored = sections.lines("store").filter_map(|line| line.trim().split_once(' '));
        let mut store: BTreeMap<&str, Digest> =
            stored.filter_map(|(inode, name)| Some((inode, name.parse().ok()?))).collect();
        let programs = sections.lines("programs").filter_map(|line| {
            let [mode, digest, inode, path] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let digest: Digest = digest.parse().ok()?;
            // A live program is a link to its copy in the store, so writing into one spoils the other.
            if store.get(inode).is_some_and(|stored| *stored != digest) {
                store.remove(inode);
            }
            Some((path.to_owned(), (digest, u32::from_str_radix(mode, 16).ok()? & 0o7777)))
        });
        let packages = sections.lines("packages").filter_map(|line| line.strip_prefix("installed ")?.split_once(' '));
        let links = sections.lines("links").filter_map(|line| line.split_once('\t'));
        let directories =
            sections.lines("files").chain(sections.lines("digested-file")).filter(|it| it.starts_with('4'));
        let sysctls = sections.text("sysctls").split("==> ").filter_map(|entry| {
            let (path, value) = entry.split_once(" <==")?;
            Some((path.replace('/', "."), Vec::from_iter(value.split_whitespace()).join(" ")))
        });
        Ok(HostState {
            facts: Facts::parse(&sections)?,
            conditions: Conditions::parse(&sections),
            programs: programs.collect(),
            commands: names("commands"),
            packages: packages.map(|(name, version)| (name.to_owned(), version.to_owned())).collect(),
            users: accounts::users(&sections),
            directories: directories.filter_map(|line| Some(line.splitn(4, ' ').nth(3)?.to_owned())).collect(),
            links: links.map(|(path, target)| (path.to_owned(), target.to_owned())).collect(),
            modules: names("modules"),
            sysctls: sysctls.collect(),
            swap_on: sections.lines("swaps").count() > 1,
            store: store.into_values().collect(),
            stamps: stamps(&files)?,
            health: self.health.read(&sections)?,
            drop_ins: drop_ins::parse(&sections),
            etcd: EtcdView::parse(&sections),
            lease: sections.lines("lease-of-kpush").find_map(|line| {
                let (id, rest) = line.split_once(' ')?;
                let (live, holder) = rest.split_once(' ')?;
                Some(Lease { id: id.to_owned(), holder: holder.to_owned(), live: live == "live" })
            }),
            blocks: self.take_blocks(&mut files),
            block_digest: self.block_digest(&sections, &files)?,
            files,
        })
    }

    fn block_digest(&self, sections: &Sections<'_>, files: &BTreeMap<String, FileState>) -> Result<Option<Digest>> {
        let Some((path, _)) = &self.digested else { return Ok(None) };
        let digest = sections.text("block-digest").split(' ').next().and_then(|word| word.parse::<Digest>().ok());
        let digest = digest.ok_or_else(|| Error::failed(format!("the probe's answer has no digest for {path}")))?;
        Ok((files.contains_key(path) && digest != Digest::of("")).then_some(digest))
    }

    /// Extracts the requested blocks, and drops the content of each file that was read only for its blocks.
    pub fn take_blocks(&self, files: &mut BTreeMap<String, FileState>) -> BTreeMap<(String, String), Text> {
        let found = self.blocks.iter().filter_map(|key @ (path, playbook)| {
            Some((key.clone(), block_in(files.get(path)?.content.as_deref()?, playbook)?))
        });
        let found = found.collect();
        for (path, _) in self.blocks.iter().filter(|(path, _)| !self.files.contains(path)) {
            files.entry(path.clone()).and_modify(|file| file.content = None);
        }
        found
    }
}

fn files(sections: &Sections<'_>) -> Result<BTreeMap<String, FileState>> {
    let torn = || Error::failed(TORN_READ).help("run the command again");
    let mut rest = sections.contents.ok_or_else(|| Error::failed("the probe's answer was cut short"))?;
    let mut files = BTreeMap::new();
    let unsent = sections.lines("digested-file").map(|line| (line, false));
    for (line, is_sent) in unsent.chain(sections.lines("files").map(|line| (line, true))) {
        let [mode, owner, size, path] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            return Err(torn());
        };
        let mode = u32::from_str_radix(mode, 16).map_err(|_| torn())?;
        let size: usize = size.parse().map_err(|_| torn())?;
        let content = if is_sent && mode >> 12 == 8 && size <= TEXT_LIMIT {
            Some(rest.split_off(..size).ok_or_else(torn)?.to_vec())
        } else {
            None
        };
        let state = FileState { mode: mode & 0o7777, owner: owner.to_owned(), content };
        files.insert(path.to_owned(), state);
    }
    if rest.is_empty() { Ok(files) } else { Err(torn()) }
}

fn stamps(files: &BTreeMap<String, FileState>) -> Result<BTreeMap<String, Stamp>> {
    let found = files.iter().filter_map(|(path, file)| {
        let name = path.strip_prefix(STAMPS_FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?;
        let stamp = Stamp::read(path, file.content.as_deref()?);
        Some(stamp.map(|stamp| (name.to_owned(), stamp)))
    });
    found.collect()
}
