//! The lab host of the suite. The test makes a lab, and runs itself again in that lab's network namespace, which has no
//! link to this machine's. Only that second process connects to anything, and it accepts only the lab host's own key.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use super::inventory_of;
use crate::event::Events;
use crate::host::Remote;
use crate::host::bounded::Bounds;
use crate::inventory::HostId;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/lab");
const HOST: &str = "w1";
/// The variables that tell the second process the lab's folder and the host's address.
const FOLDER_VARIABLE: &str = "KPUSH_CONTRACT_LAB";
const ADDRESS_VARIABLE: &str = "KPUSH_CONTRACT_ADDRESS";

/// Runs the lab's script, and returns what it printed or its complaint.
fn script(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(SCRIPT).args(arguments).output().map_err(|error| error.to_string())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A lab's name. The lab is destroyed when this is dropped, or else swept by a later run.
struct Lab(String);

impl Drop for Lab {
    fn drop(&mut self) {
        if let Err(complaint) = script(&["destroy", &self.0]) {
            eprintln!("{} is left for the next run to remove: {complaint}", self.0);
        }
    }
}

/// Boots a lab of one host, and runs the test of this name where the lab's operator sits.
pub fn run_in_new_lab(test: &str) {
    let check = if cfg!(target_os = "linux") { script(&["check"]) } else { Err("it needs Linux".to_owned()) };
    if let Err(reason) = check {
        eprintln!("Skipped the contract suite. The lab cannot run here: {}", reason.trim_start_matches("lab: "));
        assert!(env::var_os("CI").is_none_or(|value| value.is_empty()), "CI is set, so that is a failure");
        return;
    }
    let process = std::process::id().to_string();
    let name = format!("contract-{process}");
    let folder = script(&["create", &name, "--owner", &process]).unwrap();
    let lab = Lab(name);
    script(&["add", &lab.0, HOST]).unwrap();
    script(&["on", &lab.0, HOST]).unwrap();
    let address = script(&["address", &lab.0, HOST]).unwrap();

    let mut second = Command::new(SCRIPT);
    second.args(["run", &lab.0, "env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", &format!("HOME={folder}/home")]);
    second.args([format!("{FOLDER_VARIABLE}={folder}"), format!("{ADDRESS_VARIABLE}={address}")]);
    second.arg(env::current_exe().unwrap()).args(["--ignored", "--exact", "--nocapture", test]);
    let output = second.stderr(Stdio::inherit()).output().unwrap();
    // A name that matches no test would succeed too, so the count is checked.
    let summary = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && summary.contains(" 1 passed"), "in the lab: {summary}");
}

/// Proof that this process sits in the network namespace of a lab that its parent made.
pub struct Seat {
    folder: PathBuf,
    address: String,
}

impl Seat {
    /// None in the first process. Panics if the variables name any lab but the one that was made for this process.
    pub fn of_this_process() -> Option<Self> {
        let folder = PathBuf::from(env::var_os(FOLDER_VARIABLE)?);
        let process_in = |file: &str| {
            let record = fs::read_to_string(folder.join(file)).unwrap_or_default();
            record.split(' ').next().and_then(|id| id.parse::<u32>().ok())
        };
        let network_of = |process: u32| fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let (parent, own) = (std::os::unix::process::parent_id(), network_of(std::process::id()));
        let is_seated = process_in("owner.pid") == Some(parent)
            && own.is_some()
            && own == process_in("network.pid").and_then(network_of)
            && own != network_of(parent);
        assert!(is_seated, "this process is not in a lab that was made for it; unset {FOLDER_VARIABLE}");
        Some(Self { folder, address: env::var(ADDRESS_VARIABLE).unwrap() })
    }
}

pub struct LabHost {
    pub remote: Remote,
    pub id: HostId,
}

impl LabHost {
    pub async fn connect(seat: &Seat) -> Self {
        let login = "ssh = { user = 'root', key = 'id_ed25519', known_hosts = 'known_hosts', host_keys = 'strict' }";
        let inventory = inventory_of(&seat.address, login);
        let remote = Remote::connect(&inventory, seat.folder.clone(), None, &Events::discard()).await;
        Self { remote, id: inventory.hosts[0].id() }
    }

    /// Removes all that earlier cases left, which is much quicker than booting a new host for each.
    pub async fn clean(&self) {
        self.call("clean").await;
    }

    /// Waits until systemd has no job left, and each stand-in has either exited or begun to idle.
    pub async fn settle(&self) {
        self.call("settle").await;
    }

    async fn call(&self, function: &str) {
        let bounds = Bounds { time: Duration::from_secs(60), bytes: 4096 };
        let ran = self.remote.run(self.id, &format!("{}{function}", include_str!("host.sh")), bounds).await.unwrap();
        assert_eq!(ran.status, Some(0), "{function}: {}", ran.output);
    }
}
