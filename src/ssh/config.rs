//! Reads ssh_config by asking `ssh -G`, since only OpenSSH knows all of `Match` and `Include`.
//!
//! `ssh` is not run if no configuration file has a keyword that kpush uses. If it is not installed, the configuration
//! is ignored with a warning, unless a file restricts which hosts are trusted: that is an error.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tempfile::NamedTempFile;
use tokio::process::Command;
use tokio::sync::{OnceCell, Semaphore};

use super::laptop::Laptop;
use super::{lock, output_tail};
use crate::error::{Error, Result};
use crate::event::Events;

/// The time limit for `ssh -G`, which may run a program for `Match exec` or query DNS for `CanonicalizeHostname`.
const SSH_TIMEOUT: Duration = Duration::from_secs(30);

/// Prefixes of the ssh_config keywords that kpush honours. `ssh -G` is worth running if a line starts with one.
const KEYWORDS: [&str; 13] = [
    "canonical",
    "certificatefile",
    "connecttimeout",
    "globalknownhostsfile",
    "hostkeyalias",
    "hostname",
    "identit",
    "include",
    "port",
    "proxy",
    "serveralive",
    "stricthostkeychecking",
    "user",
];

/// The keywords that can make `ssh` refuse a host. kpush honours these too, and fails if it cannot read them, since it
/// might otherwise trust a host that `ssh` would not.
const REFUSING: [&str; 6] = [
    "casignaturealgorithms",
    "hostkeyalgorithms",
    "knownhostscommand",
    "refuseconnection",
    "requiredrsasize",
    "revokedhostkeys",
];

/// A host as it would be typed on `ssh`'s command line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub host: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

/// The output of `ssh -G` for one host. It is empty when there is no configuration.
#[derive(Clone, Default)]
pub struct Options(Arc<str>);

impl Options {
    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(keyword)?.strip_prefix(' '))
    }

    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.all(keyword).next()
    }

    /// Returns a keyword's value if it is a positive number. `ssh` prints zero or `none` for one that is not set.
    pub fn count(&self, keyword: &str) -> Option<u64> {
        self.get(keyword)?.parse().ok().filter(|count| *count > 0)
    }

    /// The home folder that `ssh` took from passwd when it expanded `~`.
    pub fn passwd_home(&self) -> Option<&Path> {
        self.get("controlpath").map(Path::new)
    }
}

pub struct Config {
    program: PathBuf,
    /// A temporary file for `ssh -F` that includes the user's and the system's configuration, or `None` if neither has
    /// a keyword that kpush uses.
    root: Result<Option<NamedTempFile>>,
    /// A keyword from `REFUSING` that the configuration sets, if there is one.
    refusing: Option<&'static str>,
    answers: Mutex<HashMap<Destination, Arc<OnceCell<Result<Options>>>>>,
    processes: Semaphore,
    missing_program: Once,
    events: Events,
}

impl Config {
    pub fn new(laptop: &Laptop, events: Events) -> Self {
        let lines = lines(laptop);
        let find = |keywords: &[&'static str]| {
            keywords.iter().copied().find(|keyword| lines.iter().any(|line| line.starts_with(keyword)))
        };
        let refusing = find(&REFUSING);
        Self {
            program: laptop.ssh_program.clone(),
            refusing,
            root: refusing.or(find(&KEYWORDS)).map(|_| write_root(laptop)).transpose().map_err(|error| {
                Error::failed("cannot write a temporary file for `ssh -G`")
                    .evidence(error.to_string())
                    .help("set TMPDIR to a folder that you can write to")
            }),
            answers: Mutex::default(),
            processes: Semaphore::new(16),
            missing_program: Once::new(),
            events,
        }
    }

    pub async fn options(&self, destination: &Destination) -> Result<Options> {
        let Some(root) = self.root.as_ref().map_err(Error::clone)? else {
            return Ok(Options::default());
        };
        let answer = Arc::clone(lock(&self.answers).entry(destination.clone()).or_default());
        let ask = || self.ask(root.path(), destination);
        answer.get_or_init(ask).await.clone()
    }

    async fn ask(&self, root: &Path, destination: &Destination) -> Result<Options> {
        let _permit = self.processes.acquire().await;
        let mut command = Command::new(&self.program);
        // `%d` makes ssh print its idea of the home folder, which `passwd_home` reads. kpush has no other use for a
        // control path.
        command.args(["-T", "-G", "-o", "ControlPath=%d", "-F"]);
        command.arg(root);
        if let Some(user) = &destination.user {
            command.args(["-l", user]);
        }
        if let Some(port) = destination.port {
            command.args(["-p", &port.to_string()]);
        }
        command.args(["--", &destination.host]);
        command.stdin(Stdio::null()).kill_on_drop(true);
        let evidence = match tokio::time::timeout(SSH_TIMEOUT, command.output()).await {
            Ok(Ok(output)) if output.status.success() => {
                return Ok(Options(String::from_utf8_lossy(&output.stdout).into()));
            }
            Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => {
                if let Some(keyword) = self.refusing {
                    return Err(Error::failed("cannot read the SSH configuration, because `ssh` is not installed")
                        .evidence(format!("it sets `{keyword}`, which limits the hosts that are trusted"))
                        .help("install OpenSSH's client"));
                }
                let warning = "the SSH configuration is ignored, because `ssh` is not installed";
                self.missing_program.call_once(|| self.events.warn(warning));
                return Ok(Options::default());
            }
            Ok(Ok(output)) => output_tail(&output.stderr),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("ssh did not finish within {}s", SSH_TIMEOUT.as_secs()),
        };
        Err(Error::failed("cannot read the SSH configuration")
            .evidence(evidence)
            .help(format!("make `ssh -G {}` work", destination.host)))
    }
}

fn files(laptop: &Laptop) -> [PathBuf; 2] {
    [laptop.home.join(".ssh/config"), laptop.system.join("ssh_config")]
}

/// The configuration's lines in lower case, with the system's drop-ins in place of their usual `Include`.
fn lines(laptop: &Laptop) -> Vec<String> {
    let drop_ins = laptop.system.join("ssh_config.d");
    let listed = fs::read_dir(&drop_ins).into_iter().flatten().flatten();
    let usual = format!("include {}/*", drop_ins.display()).to_lowercase();
    let texts = (listed.map(|entry| entry.path()).chain(files(laptop)))
        .filter_map(|path| fs::read(path).ok())
        .map(|bytes| String::from_utf8_lossy(&bytes).to_lowercase());
    texts
        .flat_map(|text| Vec::from_iter(text.lines().map(|line| line.trim().to_owned())))
        .filter(|line| !matches!(line.strip_prefix(&usual), Some("" | ".conf")))
        .collect()
}

/// Writes a file for `ssh -F` that includes the user's and the system's configuration. Without `-F`, `ssh` would find
/// the user's file through passwd and not `$HOME`; given only the user's file, it would skip the system's.
fn write_root(laptop: &Laptop) -> io::Result<NamedTempFile> {
    let mut root = NamedTempFile::with_prefix("kpush-ssh-config-")?;
    for file in files(laptop) {
        writeln!(root, "Include \"{}\"", file.display())?;
    }
    Ok(root)
}
