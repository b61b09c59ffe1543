//! The cluster as its administrator sees it: kubectl at the operator's seat, with kpush's kubeconfig.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::background::Background;
use super::command::{Outcome, input};
use super::lab::{Host, hyperkube, program};
use super::site::Site;
use super::wait;

pub struct Kubectl<'a> {
    site: &'a Site,
    pub program: PathBuf,
    server: Option<String>,
}

impl<'a> Kubectl<'a> {
    pub fn new(site: &'a Site) -> Self {
        let version = site.inventory.string("cluster.kubernetes");
        let multi_call = version.starts_with("1.15.") || version.starts_with("1.16.");
        let folder = if multi_call { hyperkube(&version) } else { program("kubernetes", &version) };
        Self { site, program: folder.join("kubectl"), server: None }
    }

    /// Talks to this master, whichever the kubeconfig names.
    pub fn through(self, master: &Host) -> Self {
        let address = SocketAddr::new(master.address.parse().expect("an address"), 6443);
        Self { server: Some(format!("--server=https://{address}")), ..self }
    }

    fn command(&self, arguments: &str) -> Command {
        self.command_within(20, arguments)
    }

    fn command_within(&self, seconds: u32, arguments: &str) -> Command {
        let mut command = self.site.lab.operator(seconds, &self.site.home, &self.program);
        command
            .arg("--kubeconfig")
            .arg(self.site.lab.folder.join("kubeconfig"))
            .args(&self.server)
            .args(arguments.split_whitespace());
        command
    }

    /// The arguments are split at spaces.
    pub fn attempt(&self, arguments: &str) -> Outcome {
        Outcome::of(format!("kubectl {arguments}"), &mut self.command(arguments))
    }

    /// The same for a command that makes many requests.
    pub fn attempt_slowly(&self, arguments: &str) -> Outcome {
        Outcome::of(format!("kubectl {arguments}"), &mut self.command_within(180, arguments))
    }

    pub fn background(&self, arguments: &str) -> Background {
        Background::start(&mut self.command_within(1800, arguments))
    }

    pub fn get(&self, what: &str) -> Result<Value, String> {
        let text = self.attempt(&format!("get {what} -o json")).result()?;
        serde_json::from_str(&text).map_err(|error| error.to_string())
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>, String> {
        Ok(self.get(what)?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Tries until it is accepted: a new namespace takes no pods before it has a service account.
    #[track_caller]
    pub fn apply(&self, object: &Value) {
        wait::until("the API accepts an object", || {
            let mut command = self.command("apply --validate=false -f -");
            Outcome::of("kubectl apply", command.stdin(input(&object.to_string()))).result()
        });
    }

    /// Waits until the Nodes are exactly the inventory's hosts, each Ready since its last boot, and
    /// the cluster's own pods run.
    #[track_caller]
    pub fn await_cluster(&self) {
        let hosts = self.site.lab.hosts.iter().filter(|host| self.site.inventory.lists(host));
        let mut expected: Vec<_> = hosts.map(|host| format!("{} {} true", host.name, host.boot_id())).collect();
        expected.sort();
        wait::until_equal("every host is a Ready node", &expected.join(", "), || {
            let describe = |node: &Value| {
                let (name, boot) = (text(node, "/metadata/name"), text(node, "/status/nodeInfo/bootID"));
                format!("{name} {boot} {}", is_ready(node))
            };
            let mut seen: Vec<_> = self.list("nodes")?.iter().map(describe).collect();
            seen.sort();
            Ok(seen.join(", "))
        });
        self.await_pods("-n kube-system");
    }

    /// Waits until the selection has no pods. One that is on its way out still counts in a drain.
    #[track_caller]
    pub fn await_gone(&self, selection: &str) {
        wait::until_equal(&format!("the pods of `{selection}` are gone"), "", || {
            self.attempt(&format!("get pods {selection} -o name")).result()
        });
    }

    /// Waits until the selection has pods and all of them are Ready.
    #[track_caller]
    pub fn await_pods(&self, selection: &str) -> Vec<Value> {
        wait::until(&format!("the pods of `{selection}` are Ready"), || {
            let pods = self.list(&format!("pods {selection}"))?;
            match pods.iter().find(|pod| !is_ready(pod)) {
                Some(pod) => Err(format!("{}: {}", text(pod, "/metadata/name"), pod["status"])),
                None if pods.is_empty() => Err("no pods".to_owned()),
                None => Ok(pods),
            }
        })
    }
}

/// The string at a JSON pointer, or an empty one.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
