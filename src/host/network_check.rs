//! The requests that a network check sends to a master, as scripts, and the parsers of their answers. Every object of a
//! check carries the check's id as a label, by which it is found and removed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::{Value, json};

use crate::family::{PerFamily, bracketed};
use crate::names::quote;
use crate::probe::READ_SH;
use crate::probe::cluster::per_family;

const CHECK_SH: &str = include_str!("network_check.sh");
/// The label that has the check's id.
pub const LABEL: &str = "kpush/check";
/// How many probe commands run at once. The number is limited because most start a kubectl on the master.
const AT_ONCE: usize = 16;

/// The addresses of a pod or a Service.
pub type Addresses = PerFamily<IpAddr>;

/// One request of a network check: create its objects, read their state, run probes, or delete the objects.
#[derive(Clone, Copy)]
pub enum CheckStep<'a> {
    Start(&'a [Value]),
    Look,
    LookAtPolicyPods,
    Probe(&'a [Probe]),
    Clear,
}

/// One thing to test from, or about, one of the check's pods.
#[derive(Clone, Debug)]
pub struct Probe {
    pub pod: String,
    pub goal: Goal,
}

/// What must be so for a probe to pass.
#[derive(Clone, Debug)]
pub enum Goal {
    Fetch {
        address: IpAddr,
        size: Size,
    },
    Resolve {
        name: String,
        address: IpAddr,
    },
    /// Like `Resolve`, but the pod asks this server.
    ResolveAt {
        server: IpAddr,
        name: String,
        address: IpAddr,
    },
    /// The name server at this `ADDRESS[:PORT]` gives the pod any answer at all.
    Answers {
        server: String,
    },
    /// The pod cannot fetch from this address.
    Denied {
        address: IpAddr,
    },
    /// The pod's log can be read through the API.
    Logs,
    /// The master itself fetches from the pod.
    Reach {
        address: IpAddr,
    },
    /// The pod at `from` connects to the master at `to`, and is masqueraded: the master does not see `from`.
    Leave {
        from: IpAddr,
        to: IpAddr,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    /// Many packets of the largest size that the pod's interface takes.
    Full,
}

#[derive(Default)]
pub struct CheckAnswer {
    /// Each running pod's addresses, or why it is not running.
    pub pods: BTreeMap<String, Result<Addresses, String>>,
    /// The pods that are ready.
    pub ready: BTreeSet<String>,
    pub service: Option<Addresses>,
    /// The same for the pods of the policy controller, by node.
    pub policy_pods: BTreeMap<String, Result<Addresses, String>>,
    /// The probes that passed, by their indexes in the request.
    pub passed: BTreeSet<usize>,
    /// The pods in which `kubectl exec` failed, each with the reason.
    pub silent: BTreeMap<String, String>,
}

fn metadata(id: &str, name: &str) -> Value {
    json!({ "name": name, "namespace": "kube-system", "labels": { LABEL: id } })
}

/// The check's pod for one node: an unprivileged web server that runs there whatever the node's taints or cordon.
pub fn pod(id: &str, name: &str, node: &str, image: &str) -> Value {
    let serve = "echo ok >/tmp/small; head -c 65536 /dev/zero >/tmp/full; echo serving; exec httpd -f -p 8080 -h /tmp";
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(id, name),
        "spec": {
            "nodeName": node,
            "tolerations": [{ "operator": "Exists" }],
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "activeDeadlineSeconds": 900,
            "containers": [{
                "name": "check",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["sh", "-c", serve],
                "securityContext": {
                    "runAsUser": 65534,
                    "runAsNonRoot": true,
                    "allowPrivilegeEscalation": false,
                    "capabilities": { "drop": ["ALL"] },
                    // Legacy Kubernetes drops this field, as the pod is sent without validation.
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
            }],
        },
    })
}

pub fn service(id: &str) -> Value {
    let spec = json!({ "selector": { LABEL: id }, "ports": [{ "port": 8080 }], "ipFamilyPolicy": "PreferDualStack" });
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata(id, id), "spec": spec })
}

fn policy(id: &str, mut spec: Value) -> Value {
    spec["podSelector"] = json!({ "matchLabels": { LABEL: id } });
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(id, id), "spec": spec })
}

/// A NetworkPolicy that lets nothing reach the check's pods.
pub fn deny_all(id: &str) -> Value {
    policy(id, json!({ "policyTypes": ["Ingress"] }))
}

pub fn allow_all(id: &str) -> Value {
    policy(id, json!({ "ingress": [{}], "egress": [{}] }))
}

impl CheckStep<'_> {
    /// The script, and its standard input.
    pub fn script(self, id: &str) -> (String, String) {
        let (commands, input) = match self {
            Self::Start(objects) => (
                format!("start_check {id}"),
                json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string(),
            ),
            Self::Look => (format!("show_check {id}"), String::new()),
            Self::LookAtPolicyPods => ("show_policy_pods".to_owned(), String::new()),
            Self::Probe(probes) => (probe_commands(probes), String::new()),
            Self::Clear => (format!("clear_check {id}"), String::new()),
        };
        (format!("{READ_SH}{CHECK_SH}{commands}\n"), input)
    }

    pub fn parse(self, output: &[u8]) -> CheckAnswer {
        let mut answer = CheckAnswer::default();
        if let Self::Look | Self::LookAtPolicyPods = self {
            let list: Value = serde_json::from_slice(output).unwrap_or_default();
            for item in list["items"].as_array().into_iter().flatten() {
                match (item["kind"].as_str(), item["metadata"]["name"].as_str()) {
                    (Some("Pod"), _) if item["metadata"]["labels"]["k8s-app"] == "kpush-policy" => {
                        let node = item["spec"]["nodeName"].as_str().unwrap_or_default();
                        answer.policy_pods.insert(node.to_owned(), running(&item["status"]));
                    }
                    (Some("Pod"), Some(name)) => {
                        answer.pods.insert(name.to_owned(), running(&item["status"]));
                        let mut conditions = item["status"]["conditions"].as_array().into_iter().flatten();
                        let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
                        answer.ready.extend(is_ready.then(|| name.to_owned()));
                    }
                    _ => answer.service = per_family(&item["spec"], "clusterIP"),
                }
            }
            return answer;
        }
        for line in String::from_utf8_lossy(output).lines() {
            answer.passed.extend(line.strip_prefix("passed ").and_then(|number| number.parse::<usize>().ok()));
            let silent = line.strip_prefix("silent ").and_then(|rest| rest.split_once(' '));
            answer.silent.extend(silent.map(|(pod, why)| (pod.to_owned(), why.to_owned())));
        }
        answer
    }
}

fn probe_commands(probes: &[Probe]) -> String {
    let mut by_pod: BTreeMap<&str, String> = BTreeMap::new();
    let mut lines = Vec::new();
    let url = |address: &IpAddr, file: &str| quote(&format!("http://{}:8080/{file}", bracketed(address)));
    for (number, Probe { pod, goal }) in probes.iter().enumerate() {
        let mut in_pod = |words: String| *by_pod.entry(pod).or_default() += &format!(" {number} {words}");
        match goal {
            Goal::Fetch { address, size: Size::Small } => in_pod(format!("{} -", url(address, "small"))),
            Goal::Fetch { address, size: Size::Full } => in_pod(format!("{} -", url(address, "full"))),
            Goal::Resolve { name, address } => in_pod(format!("{} {address}", quote(name))),
            Goal::ResolveAt { server, name, address } => in_pod(format!("{}@{server} {address}", quote(name))),
            Goal::Answers { server } => in_pod(format!("{} answers", quote(server))),
            Goal::Denied { address } => in_pod(format!("{} denied", url(address, "small"))),
            Goal::Logs => lines.push(format!("probe {number} has_logs {pod}\n")),
            Goal::Reach { address } => lines.push(format!("probe {number} is_reached {}\n", url(address, "small"))),
            Goal::Leave { from, to } => lines.push(format!("probe {number} is_masqueraded {pod} {from} {to}\n")),
        }
    }
    lines.extend(by_pod.iter().map(|(pod, words)| format!("probe_from {pod}{words}\n")));
    lines.chunks(AT_ONCE).map(|batch| batch.concat() + "wait\n").collect()
}

/// A pod's addresses if its container is running, or else the reason why it is not.
fn running(status: &Value) -> Result<Addresses, String> {
    let state = &status["containerStatuses"][0]["state"];
    let address = per_family(status, "podIP");
    address.filter(|_| state["running"].is_object()).ok_or_else(|| {
        let detail =
            [&state["waiting"], &state["terminated"]].into_iter().find(|part| part.is_object()).unwrap_or(status);
        let words: Vec<&str> = ["reason", "message"].iter().filter_map(|key| detail[key].as_str()).collect();
        if words.is_empty() { "its kubelet has not taken it up".to_owned() } else { words.join(": ") }
    })
}
