//! What a healthy master says of the cluster: etcd's members, the Nodes and kpush's own objects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::READ_SH;
use super::objects::{self, KINDS, OBJECTS_SH, Object, ObjectName, Objects, PLAYBOOK_LABEL};
use super::pages::{List, Page};
use super::releases::{self, Releases};
use super::search::{RelatedObjects, SHOW_WRITERS};
use super::sections::Sections;
use crate::family::{InFamily, PerFamily};
use crate::inventory::{HostId, Taint};
use crate::names::quote;

/// The annotation that lists the labels and taints that kpush set on a Node, and so may take away.
pub const OWNED_ANNOTATION: &str = "kpush/owned";
/// The annotation that marks a Node that kpush cordoned, and so will uncordon.
pub const CORDONED_ANNOTATION: &str = "kpush/cordoned";
/// The annotation that holds a `HookMark`.
pub const HOOKS_ANNOTATION: &str = "kpush/hooks";

/// The taint that keeps pods off a new node until its peers have their routes to it.
pub const JOINING_TAINT: &str = "kpush/joining";

/// The alarm that etcd raises at its quota. It takes no writes until the alarm is cleared.
pub const SPACE_ALARM: &str = "NOSPACE";

/// What to ask a master beside etcd's members, the Nodes, and kpush's objects of the usual kinds. It all goes in one
/// request, so that add-ons cost a plan no round trip.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub more_kinds: BTreeSet<String>,
    /// Whether to ask who wrote each field of an object.
    pub writers: bool,
    pub releases: bool,
}

/// The cluster as one master reports it. A part that is None could not be read, and must never be taken for empty.
#[derive(Clone, Debug, Default)]
pub struct ClusterState {
    pub etcd: Option<Vec<EtcdMember>>,
    pub api: Option<Api>,
    /// What etcd has raised an alarm for, such as `NOSPACE`.
    pub alarms: Vec<String>,
    /// The master whose API server answered.
    pub master: Option<HostId>,
}

/// The lists of which one answer had only the first page.
#[derive(Default)]
pub struct Rest {
    /// The token for the next page of Nodes.
    pub nodes: Option<String>,
    pub releases: Option<Page>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdMember {
    pub id: u64,
    pub peer_url: String,
    /// The member's name, which is empty if it has never started.
    pub name: String,
    pub learner: bool,
    pub leader: bool,
}

/// What was read from the Kubernetes API.
#[derive(Clone, Debug, Default)]
pub struct Api {
    pub nodes: BTreeMap<String, Node>,
    pub objects: Objects,
    /// Helm's releases, or None if they were not asked for or could not be read.
    pub releases: Option<Releases>,
    pub around: RelatedObjects,
}

impl Api {
    /// The cluster's object of this name, whether it is kpush's or not.
    pub fn live(&self, name: &ObjectName) -> Option<&Object> {
        name.find(&self.objects).or_else(|| name.find(&self.around.same_named))
    }

    pub fn add_nodes(&mut self, page: &[Value]) {
        self.nodes.extend(page.iter().map(|node| (text(&node["metadata"]["name"]), Node::from_json(node))));
    }

    /// Adds objects of kpush's, and keeps those that are being deleted apart.
    pub fn add(&mut self, objects: impl IntoIterator<Item = (objects::ObjectName, objects::Object)>) {
        for (name, object) in objects {
            if object.is_leaving() { &mut self.around.leaving } else { &mut self.objects }.insert(name, object);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub resource_version: String,
    pub ready: bool,
    /// The Ready condition's message and time.
    pub message: String,
    pub heartbeat: String,
    /// The pod network has reported that it runs on the node, by setting NetworkUnavailable to False.
    pub networked: bool,
    pub pod_ranges: Option<PerFamily<IpNet>>,
    pub cordon: Option<Cordon>,
    /// Whether it takes pods although it has kpush's mark, because somebody has uncordoned it.
    pub uncordoned: bool,
    pub labels: BTreeMap<String, String>,
    /// The taints exactly as the API has them, so that writing the list back loses nothing.
    pub taints: Vec<Value>,
    pub owned: Owned,
    pub hooks: Option<HookMark>,
    /// The kubelet's version and its runtime's, as it reports them: `v1.34.3` and `containerd://2.1.4`.
    pub version: String,
    pub runtime: String,
    /// The addresses of the type InternalIP.
    pub addresses: Vec<IpAddr>,
}

/// What kpush has noted of a Node's hooks. A Node has no mark until its `after_ready` hooks have first passed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookMark {
    /// The pool that the node was in when they last passed.
    pub pool: Option<String>,
    /// False from just before `before_drain`, until they have passed again.
    pub ready: bool,
}

/// How ready a Node must be for a gate to pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// Ready, or kept from it only by having no CNI yet.
    Registered,
    Ready,
    /// Ready, with the network's own pod up.
    Networked,
}

/// Who cordoned a Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cordon {
    Kpush,
    Operator,
}

/// The labels and taints that kpush set on a Node, as stored in `OWNED_ANNOTATION`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owned {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// etcdctl prints an id as a number, and etcd's own JSON has it as text.
fn member_id(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

impl EtcdMember {
    /// Parses the output of `etcdctl member list -w json`. Returns None if it is not such a list.
    pub fn list(json: &str, leader: Option<u64>) -> Option<Vec<Self>> {
        let list: Value = serde_json::from_str(json).ok()?;
        let member = |member: &Value| {
            Some(Self {
                id: member_id(&member["ID"])?,
                peer_url: text(&member["peerURLs"][0]),
                name: text(&member["name"]),
                learner: member["isLearner"] == true,
                leader: member_id(&member["ID"]) == leader,
            })
        };
        list["members"].as_array()?.iter().map(member).collect()
    }

    pub fn label(&self) -> String {
        if self.name.is_empty() { &self.peer_url } else { &self.name }.clone()
    }
}

impl Node {
    /// Whether the node is out of service: not Ready, or cordoned by kpush for a turn. A node that the operator
    /// cordoned may still be serving, and does not count.
    pub fn is_out(&self) -> bool {
        !self.ready || self.cordon == Some(Cordon::Kpush)
    }

    /// Whether it still has the taint that keeps pods off a newcomer.
    pub fn is_joining(&self) -> bool {
        self.taints.iter().any(|taint| taint["key"] == JOINING_TAINT)
    }

    /// Why the node is not yet as ready as `wanted`, or None if it is.
    pub fn lack(&self, wanted: Readiness) -> Option<String> {
        // The kubelet puts several complaints in brackets, so a message without them has only the one.
        let only_the_network = self.message.contains("NetworkPluginNotReady") && !self.message.starts_with('[');
        match wanted {
            Readiness::Registered if only_the_network => None,
            _ if !self.ready => Some(format!("its Node is not Ready: {}", self.message)),
            Readiness::Networked if !self.networked => Some("the network's pod on it has not come up".to_owned()),
            _ => None,
        }
    }

    /// Whether it is cordoned, but lacks the taint with which the controller manager answers a cordon.
    pub fn is_cordon_unnoticed(&self) -> bool {
        let is_tainted = self.taints.iter().any(|taint| taint["key"] == "node.kubernetes.io/unschedulable");
        self.cordon.is_some() && !self.uncordoned && !is_tainted
    }

    pub fn from_json(node: &Value) -> Self {
        let conditions = items(&node["status"]["conditions"]);
        let ready = conditions.iter().find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
        let annotations = &node["metadata"]["annotations"];
        // The mark counts even after somebody has uncordoned the node, so that the next run clears it.
        let marked = annotations[CORDONED_ANNOTATION].is_string().then_some(Cordon::Kpush);
        Self {
            resource_version: text(&node["metadata"]["resourceVersion"]),
            ready: ready["status"] == "True",
            message: text(&ready["message"]),
            heartbeat: text(&ready["lastHeartbeatTime"]),
            networked: conditions.iter().any(|each| each["type"] == "NetworkUnavailable" && each["status"] == "False"),
            pod_ranges: per_family(&node["spec"], "podCIDR"),
            cordon: marked.or((node["spec"]["unschedulable"] == true).then_some(Cordon::Operator)),
            uncordoned: marked.is_some() && node["spec"]["unschedulable"] != true,
            labels: serde_json::from_value(node["metadata"]["labels"].clone()).unwrap_or_default(),
            taints: items(&node["spec"]["taints"]).to_vec(),
            owned: serde_json::from_str(&text(&annotations[OWNED_ANNOTATION])).unwrap_or_default(),
            hooks: serde_json::from_str(&text(&annotations[HOOKS_ANNOTATION])).ok(),
            version: text(&node["status"]["nodeInfo"]["kubeletVersion"]),
            runtime: text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]),
            addresses: (items(&node["status"]["addresses"]).iter())
                .filter(|address| address["type"] == "InternalIP")
                .filter_map(|address| address["address"].as_str()?.parse().ok())
                .collect(),
        }
    }
}

impl ClusterState {
    pub fn script(question: &Question) -> String {
        let mut options = vec!["-A", "-l", PLAYBOOK_LABEL, "-o", "json"];
        options.extend(question.writers.then_some(SHOW_WRITERS));
        let (mut functions, mut more) = (String::new(), "show_etcd_and_nodes".to_owned());
        if !question.more_kinds.is_empty() {
            functions =
                format!("{OBJECTS_SH}list_more() (\n{})\n", objects::list_kinds(&question.more_kinds, &options));
            more = format!("side_by_side show_more {more}");
        }
        if question.releases {
            more = format!("side_by_side show_releases {}", quote(&more));
        }
        for (name, list) in [("first_nodes", List::Nodes), ("first_releases", List::Releases)] {
            functions += &format!("{name}() {{ {}; }}\n", list.command(None));
        }
        let usual = format!("show_objects {} {}", KINDS.join(","), options.join(" "));
        format!("{READ_SH}{}{functions}side_by_side {} {}\n", include_str!("cluster.sh"), quote(&usual), quote(&more))
    }

    /// If the further kinds could not all be listed, each of them counts as unread. The state is whole only with the
    /// rest of its lists.
    pub fn parse(question: &Question, output: &[u8]) -> (Self, Rest) {
        let sections = Sections::new(output);
        let json = |name: &str| serde_json::from_str::<Value>(sections.text(name)).ok();
        let status = json("leader").unwrap_or_default();
        let leader = member_id(&status[0]["Status"]["leader"]);
        let complete = sections.lines("complete").next().is_some();
        let page = |list: List, name: &str| list.parse(sections.text(name).as_bytes()).ok();
        let mut rest = Rest::default();
        let api = page(List::Nodes, "nodes").zip(json("objects")).filter(|_| complete).map(|(nodes, objects)| {
            let mut api = Api::default();
            api.add_nodes(&nodes.items);
            rest.nodes = nodes.next;
            match page(List::Releases, "releases") {
                Some(Page { items, next: None }) => api.releases = Some(releases::parse(&json!({ "items": items }))),
                first => rest.releases = first,
            }
            api.add(objects::own(&objects));
            match sections.lines("more-complete").next().and_then(|_| objects::parse(output).ok()) {
                Some(more) => api.add(more),
                None => api.around.unread.clone_from(&question.more_kinds),
            }
            api
        });
        let errors = items(&status[0]["Status"]["errors"]).iter().filter_map(Value::as_str);
        let alarms = errors.filter_map(|error| Some(error.split_once("alarm:")?.1.trim().to_owned())).collect();
        (Self { etcd: EtcdMember::list(sections.text("members"), leader), api, alarms, master: None }, rest)
    }
}

/// The values of a Kubernetes field, such as `podIP`, that has a twin in the plural for dual stack.
pub fn per_family<T: InFamily + std::str::FromStr>(object: &Value, key: &str) -> Option<PerFamily<T>> {
    let listed = object[format!("{key}s")].as_array().map_or(std::slice::from_ref(&object[key]), Vec::as_slice);
    PerFamily::new(listed.iter().filter_map(|value| value.get("ip").unwrap_or(value).as_str()?.parse().ok()))
}
