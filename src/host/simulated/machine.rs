//! One simulated host: all that it holds, its power, and its probe. Programs and stamps are files like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::process::Process;
use super::replica::Replica;
use super::systemd::Unit;
use crate::error::{Error, Result};
use crate::family::Family;
use crate::names::Digest;
use crate::probe::accounts::Account;
use crate::probe::conditions::Conditions;
use crate::probe::drop_ins::DropIn;
use crate::probe::health::Health;
use crate::probe::{Facts, FileState, HostState, Lease, Request, Route, STAMPS_FOLDER, stamp, vip};
use crate::state::runs;

const BOOT: Duration = Duration::from_secs(10);

pub const UNIT_FOLDERS: [&str; 2] = ["/etc/systemd/system", "/lib/systemd/system"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub text: String,
    pub mode: u32,
    pub owner: String,
}

#[derive(Clone)]
pub struct Machine {
    pub on: bool,
    /// The machine keeps running, but kpush cannot log in.
    pub sshd_down: bool,
    pub facts: Facts,
    pub conditions: Conditions,
    /// An error that the probe fails with, although the machine is on.
    pub refusal: Option<Error>,
    /// The ports on which it drops what other hosts send.
    pub dropped_ports: BTreeSet<u16>,
    pub package_lock_held: bool,
    pub masquerades: BTreeSet<Family>,
    pub files: BTreeMap<String, File>,
    pub store: BTreeMap<Digest, String>,
    /// While the machine shares its store: the peers that may ask, and the artifacts that they may ask for.
    pub share: Option<(BTreeSet<IpAddr>, BTreeSet<Digest>)>,
    /// The files kept for an undo, by playbook and path. None stands for a path that did not exist.
    pub kept: BTreeMap<String, BTreeMap<String, Option<File>>>,
    pub originals: BTreeMap<String, File>,
    pub units: BTreeMap<String, Unit>,
    /// Whether each unit was enabled, and whether it ran, when kpush took it on.
    pub(super) noted: BTreeMap<String, (bool, bool)>,
    pub drop_ins: Vec<DropIn>,
    /// The names of its users and groups.
    pub accounts: BTreeSet<String>,
    pub commands: BTreeSet<String>,
    /// The users that a test or kpush has made, who are among `accounts` too.
    pub users: BTreeMap<String, Account>,
    /// The mode and owner of each directory that was made by itself, and not for a file in it.
    pub directories: BTreeMap<String, (u32, String)>,
    /// Each package's version.
    pub packages: BTreeMap<String, String>,
    pub modules: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
    pub swap_on: bool,
    /// The last run's lease. It is live until it is released or expires, or its command is killed.
    pub lease: Option<Lease>,
    /// The id of the lease that was last taken or renewed, and when that one expires.
    pub(super) lease_expires: Option<(String, Instant)>,
    /// Whether kpush has written here. It then has a folder in which the last lease outlasts a reboot.
    pub(super) has_state_folder: bool,
    /// The log of runs. It is apart from `files`, since writing it is no step of a plan.
    pub runs: Vec<u8>,
    pub replica: Replica,
    /// When `sshd_down` ends by itself.
    pub sshd_back_at: Option<Instant>,
    /// Its kubelet has passed a gate, so budgets apply to it.
    pub has_served: bool,
    /// The floating address that is among its addresses now.
    pub held_vip: Option<IpAddr>,
    /// When its hand-over of that address ends by itself.
    pub(super) yields_until: Option<Instant>,
    /// How often it has rebooted.
    pub boots: u32,
    /// When the current reboot ends. A test can clear this to get a host that never comes back.
    pub back_at: Option<Instant>,
}

impl File {
    pub fn new(text: impl Into<String>, mode: u32) -> Self {
        Self { text: text.into(), mode, owner: "root:root".to_owned() }
    }
}

impl Machine {
    pub fn bare(facts: Facts) -> Self {
        Self {
            on: true,
            sshd_down: false,
            facts,
            conditions: Conditions::default(),
            refusal: None,
            dropped_ports: BTreeSet::new(),
            package_lock_held: false,
            masquerades: BTreeSet::new(),
            files: BTreeMap::from([
                ("/etc/hosts".to_owned(), File::new("127.0.0.1 localhost\n", 0o644)),
                ("/etc/sysctl.conf".to_owned(), File::new("", 0o644)),
            ]),
            store: BTreeMap::new(),
            share: None,
            kept: BTreeMap::new(),
            originals: BTreeMap::new(),
            units: BTreeMap::new(),
            noted: BTreeMap::new(),
            drop_ins: Vec::new(),
            accounts: BTreeSet::from(["root", "daemon", "nobody", "nogroup"].map(str::to_owned)),
            commands: BTreeSet::from(["curl", "ip", "modprobe"].map(str::to_owned)),
            users: BTreeMap::new(),
            directories: BTreeMap::new(),
            packages: BTreeMap::new(),
            modules: BTreeSet::new(),
            sysctls: BTreeMap::from([("net.ipv4.ip_forward".to_owned(), "0".to_owned())]),
            swap_on: false,
            lease: None,
            lease_expires: None,
            has_state_folder: false,
            runs: Vec::new(),
            replica: Replica::default(),
            sshd_back_at: None,
            has_served: false,
            held_vip: None,
            yields_until: None,
            boots: 0,
            back_at: None,
        }
    }

    pub fn kubelet_port(&self) -> u16 {
        let mut lines = self.files.get("/etc/kubernetes/kubelet.yaml").into_iter().flat_map(|file| file.text.lines());
        lines.find_map(|line| line.strip_prefix("port: ")?.parse().ok()).unwrap_or(10250)
    }

    pub fn write(&mut self, path: &str, text: impl Into<String>) {
        self.files.entry(path.to_owned()).or_insert_with(|| File::new("", 0o644)).text = text.into();
    }

    pub fn serve(&self, to: IpAddr, port: u16, digest: &Digest) -> Option<String> {
        let (peers, digests) = self.share.as_ref().filter(|_| self.on && !self.dropped_ports.contains(&port))?;
        self.store.get(digest).filter(|_| peers.contains(&to) && digests.contains(digest)).cloned()
    }

    pub fn check_lease(&self, id: &str) -> Result<()> {
        match self.lease.as_ref().filter(|lease| lease.id != id) {
            Some(other) => Err(Error::locked(format!("this run has lost the lock to {}", other.holder))),
            None => Ok(()),
        }
    }

    /// Adds to the log of runs, as `add_history` in lease.sh does.
    pub(super) fn add_runs(&mut self, lines: &str) {
        let mut log = runs::Log::of(&self.runs);
        log.add(lines.as_bytes());
        self.runs = log.text().into_bytes();
    }

    pub fn shut_down(&mut self, now: Instant) {
        (self.on, self.back_at) = (false, Some(now + BOOT));
        self.lease = self.lease.take().filter(|_| self.has_state_folder).map(|lease| Lease { live: false, ..lease });
        self.end_units();
        self.facts.addresses.retain(|address| Some(*address) != self.held_vip);
        (self.held_vip, self.yields_until) = (None, None);
        self.files.retain(|path, _| !path.starts_with("/run/"));
    }

    /// Ends what only lasts for a time: a lease that has not been renewed, and a refusal of SSH.
    pub(super) fn expire(&mut self, now: Instant) {
        if let Some((id, _)) = self.lease_expires.take_if(|(_, at)| *at <= now) {
            self.lease.iter_mut().filter(|lease| lease.id == id).for_each(|lease| lease.live = false);
        }
        self.sshd_down &= self.sshd_back_at.take_if(|at| *at <= now).is_none();
    }

    pub fn boot_if_due(&mut self, now: Instant) {
        let Some(at) = self.back_at.take_if(|at| *at <= now) else { return };
        (self.on, self.boots) = (true, self.boots + 1);
        for name in Vec::from_iter(self.units.iter().filter(|(_, unit)| unit.enabled).map(|(name, _)| name.clone())) {
            // A unit whose file has gone stays down.
            self.start(&name, at).ok();
        }
    }

    pub(super) fn read_routes(&mut self, process: &Process) {
        for (family, path) in [(Family::V4, "/etc/kubernetes/routes"), (Family::V6, "/etc/kubernetes/routes6")] {
            let Some(table) = process.inputs.get(path) else { continue };
            self.masquerades.insert(family);
            let is_to_pods = |to: ipnet::IpNet| Family::of(to) == family && to.prefix_len() == family.node_prefix();
            self.facts.routes.retain(|route| !is_to_pods(route.to) || route.via.is_none());
            self.facts.routes.extend(table.lines().map(|line| {
                let words: Vec<&str> = line.split(' ').collect();
                Route::new(words[0].parse().unwrap(), words[1].parse().ok())
            }));
        }
    }

    pub fn probe(&self, request: &Request, health: Health) -> Result<HostState> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let mut state = HostState {
            conditions: request.conditions.as_ref().map(|_| self.conditions.clone()).unwrap_or_default(),
            health,
            swap_on: self.swap_on,
            lease: self.lease.clone(),
            ..HostState::bare(self.facts.clone())
        };
        for (path, file) in &self.files {
            let playbook = path.strip_prefix(STAMPS_FOLDER).and_then(|rest| rest[1..].strip_suffix(".json"));
            if let Some(playbook) = playbook {
                state.stamps.insert(playbook.to_owned(), stamp::Stamp::read(path, file.text.as_bytes())?);
            }
            let is_shared = request.blocks.iter().any(|(shared, _)| shared == path);
            if playbook.is_some() || request.files.contains(path) || is_shared {
                let content = Some(file.text.clone().into_bytes());
                state.files.insert(path.clone(), FileState { mode: file.mode, owner: file.owner.clone(), content });
            }
            if request.programs.contains(path) {
                state.programs.insert(path.clone(), (Digest::of(&file.text), file.mode));
            }
        }
        if request.files.contains(runs::PATH) && self.has_state_folder && !self.runs.is_empty() {
            let file = FileState { mode: 0o600, owner: "root:root".to_owned(), content: Some(self.runs.clone()) };
            state.files.insert(runs::PATH.to_owned(), file);
        }
        if let Some(address) = self.running_vip().filter(|_| request.files.contains(vip::RUNNING_PATH)) {
            let file =
                FileState { mode: 0o644, owner: "root:root".to_owned(), content: Some(address.to_string().into()) };
            state.files.insert(vip::RUNNING_PATH.to_owned(), file);
        }
        if let Some((path, playbook, file)) =
            request.digested.as_ref().and_then(|(path, playbook)| Some((path, playbook, self.files.get(path)?)))
        {
            let listed = FileState { mode: file.mode, owner: file.owner.clone(), content: None };
            state.files.entry(path.clone()).or_insert(listed);
            state.block_digest = super::files::digest_of_block(&file.text, playbook);
        }
        state.drop_ins = self.drop_ins.clone();
        state.blocks = request.take_blocks(&mut state.files);
        state.commands = &request.commands & &self.commands;
        state.packages = self.packages.clone();
        state.packages.retain(|name, _| request.packages.contains(name));
        self.show_accounts(request, &mut state);
        state.modules = &request.modules & &self.modules;
        state.sysctls = self.sysctls.clone();
        state.sysctls.retain(|key, _| request.sysctls.contains(key));
        state.store = self.store.keys().cloned().collect();
        Ok(state)
    }
}
