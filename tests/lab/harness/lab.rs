//! The `lab` script, typed. A [`Lab`] is destroyed when dropped, or else swept by a later run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::command::{Outcome, input, limited};

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/lab");
pub const KPUSH: &str = env!("CARGO_BIN_EXE_kpush");

/// Runs the script. Its limit allows for a first run, which downloads and builds.
pub fn script(arguments: &[&str]) -> Outcome {
    let mut command = limited(3600, SCRIPT);
    // Root may have no toolchain, so `lab released` gets the one that built the tests.
    command.envs([("KPUSH", KPUSH), ("CARGO", env!("CARGO"))]);
    command.envs(option_env!("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    Outcome::of(format!("lab {}", arguments.join(" ")), command.args(arguments))
}

/// The folder of a release's programs, such as `program("etcd", "3.4.16")`.
pub fn program(name: &str, version: &str) -> PathBuf {
    script(&["program", name, version]).text().into()
}

/// The folder of a hyperkube release's `image.tar` and `kubectl`.
pub fn hyperkube(version: &str) -> PathBuf {
    script(&["hyperkube", version]).text().into()
}

/// An archive of the control plane's images at these versions, in the repository `kpush.test`.
pub fn control_plane(kubernetes: &str, etcd: &str) -> PathBuf {
    script(&["control-plane", kubernetes, etcd]).text().into()
}

fn keep() -> bool {
    std::env::var_os("KPUSH_LAB_KEEP").is_some_and(|value| value == "1")
}

#[derive(Clone, Copy)]
pub enum Networks {
    One,
    PublicAndPrivate,
    Dual,
    DualPublicAndPrivate,
    Ipv6,
}

pub struct Lab {
    pub name: String,
    pub folder: PathBuf,
    pub hosts: Vec<Host>,
}

impl Lab {
    pub fn create(label: &str) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        let process = std::process::id().to_string();
        let name = format!("{label}-{process}-{}", SERIAL.fetch_add(1, Ordering::Relaxed));
        let mut arguments = vec!["create", &name];
        if !keep() {
            arguments.extend(["--owner", &process]);
        }
        let folder = script(&arguments).text().into();
        Self { name, folder, hosts: Vec::new() }
    }

    /// Adds hosts, switched off.
    pub fn add(&mut self, networks: Networks, names: &[&str]) {
        let flags: &[&str] = match networks {
            Networks::One => &[],
            Networks::PublicAndPrivate => &["--private"],
            Networks::Dual => &["--dual"],
            Networks::DualPublicAndPrivate => &["--dual", "--private"],
            Networks::Ipv6 => &["--ipv6"],
        };
        self.call("add", &[flags, names].concat());
        let private = Vec::from_iter(flags.iter().copied().filter(|flag| *flag == "--private"));
        for name in names {
            self.hosts.push(Host {
                lab: self.name.clone(),
                name: (*name).to_owned(),
                address: self.call("address", &[name]),
                node_ip: self.call("address", &[&[*name], &private[..]].concat()),
            });
        }
    }

    /// `lab VERB THIS-LAB ARGUMENTS`, which has to succeed. The verbs `on`, `off`, `reboot` and
    /// `wipe` take hosts, and return when those answer SSH or are gone.
    pub fn call(&self, verb: &str, arguments: &[&str]) -> String {
        script(&[&[verb, &self.name], arguments].concat()).text()
    }

    #[track_caller]
    pub fn host(&self, name: &str) -> &Host {
        let found = self.hosts.iter().find(|host| host.name == name);
        found.unwrap_or_else(|| panic!("{} has no host {name}", self.name))
    }

    /// A host that kpush has made through the lab's provider.
    pub fn machine(&self, name: &str) -> Host {
        let address = self.call("address", &[name]);
        Host { lab: self.name.clone(), name: name.to_owned(), node_ip: address.clone(), address }
    }

    pub fn masters(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|host| host.is_master())
    }

    pub fn workers(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|host| !host.is_master())
    }

    /// A command in the operator's namespace, with nothing of the caller's environment.
    pub fn operator(&self, seconds: u32, home: &Path, program: impl AsRef<Path>) -> Command {
        let mut command = limited(seconds, SCRIPT);
        command
            .args(["run", &self.name, "env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"])
            .arg(format!("HOME={}", home.display()))
            .arg(program.as_ref());
        command
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if keep() {
            eprintln!("kept {}; remove it with `{SCRIPT} destroy {}`", self.folder.display(), self.name);
        } else if let Err(failure) = script(&["destroy", &self.name]).result() {
            eprintln!("left for the next run to remove, after {failure}");
        }
    }
}

pub struct Host {
    lab: String,
    pub name: String,
    /// Where SSH goes.
    pub address: String,
    /// Where cluster traffic goes, in the family of `address`.
    pub node_ip: String,
}

impl Host {
    pub fn is_master(&self) -> bool {
        self.name.starts_with('m')
    }

    /// A bash script as root. It enters the host directly, and so leaves nothing in sshd's log.
    pub fn command(&self, seconds: u32, script: &str) -> Command {
        let mut command = limited(seconds, SCRIPT);
        command.args(["exec", &self.lab, &self.name, "bash", "-euo", "pipefail", "-c", script, "script"]);
        command
    }

    pub fn attempt(&self, script: &str) -> Outcome {
        Outcome::of(format!("{}: {script}", self.name), &mut self.command(120, script))
    }

    /// The trimmed output of a script that has to succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.attempt(script).text()
    }

    pub fn write(&self, path: &str, content: &str) {
        let mut command = self.command(120, r#"cat >"$1""#);
        Outcome::of(format!("{}: write {path}", self.name), command.arg(path).stdin(input(content))).exits(0);
    }

    pub fn exists(&self, path: &str) -> bool {
        self.sh(&format!("if [ -e {path} ]; then echo yes; fi")) == "yes"
    }

    #[track_caller]
    pub fn property(&self, unit: &str, name: &str) -> String {
        self.sh(&format!("systemctl show --value --timestamp=us+utc --property {name} {unit}"))
    }

    /// On a lone master, those that hold a lease would lose it and exit some seconds later, in another test.
    #[track_caller]
    pub fn restart_api_server(&self) {
        let holders = "kube-controller-manager kube-scheduler";
        self.sh(&format!("systemctl stop {holders}; systemctl restart kube-apiserver; systemctl start {holders}"));
    }

    pub fn boot_id(&self) -> String {
        self.sh("cat /proc/sys/kernel/random/boot_id")
    }
}
