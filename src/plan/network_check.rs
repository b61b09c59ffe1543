//! Plans the check of the pod network: which nodes take part, and what a failure most likely means. A new host stays
//! unchecked in the record until it has passed, or the operator has waived the check.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use super::graph::Graph;
use super::{Action, ClusterView, Part, Step, Turn};
use crate::components::defaults::DEFAULT_CHECK;
use crate::components::network;
use crate::family::{Family, PerFamily};
use crate::inventory::{Engine, HostId, Inventory};
use crate::names::HostName;
use crate::plan::RunOptions;
use crate::playbook::Phase;

/// With up to this many nodes, each test pod contacts every other. With more, each contacts the next `NEIGHBOURS`.
const EVERY_PAIR: usize = 8;
const NEIGHBOURS: usize = 3;
/// A network that has only just started may take this long to carry packets.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// A check of the pod network, made with test pods that contact each other.
#[derive(Clone, Debug)]
pub struct NetworkCheck {
    /// The node of each test pod. A lone node is listed twice, so that there are two pods.
    pub nodes: Vec<HostName>,
    pub image: String,
    /// Every test is made in each of these.
    pub families: PerFamily<Family>,
    /// The likeliest reason why pods on two nodes cannot reach each other, for the error message.
    pub cause: String,
    /// How long a failing test is retried.
    pub timeout: Duration,
    pub depth: Depth,
    pub policies: Policies,
    /// Whether each node must also have a ready pod of the policy controller that kpush installs.
    pub needs_policy_pod: bool,
}

/// How much the network check tests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Small and full-size packets between pods.
    Pods,
    /// Packets between pods, and also the pods' logs, the path from each of `masters` to the pods, and a Service.
    Services {
        masters: Vec<Prober>,
        /// Whether kpush has set the network up to masquerade pods' traffic, which is then tested too.
        masquerades: bool,
        dns: Option<Names>,
    },
}

/// What the check needs to test the cluster's DNS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub domain: String,
    /// The address that the API's Service must resolve to.
    pub api: IpAddr,
    pub servers: PerFamily<IpAddr>,
}

/// What the network check does about NetworkPolicy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policies {
    Nothing,
    /// The check proves that a deny rule is enforced.
    Prove,
    /// The operator's policies apply to the test pods, so the check adds one that allows all traffic to them. Policies
    /// are additive, so no deny rule can then be tested.
    LetThrough,
}

/// A master from which the network check contacts the test pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prober {
    pub id: HostId,
    pub name: String,
    pub node_ips: PerFamily<IpAddr>,
}

impl NetworkCheck {
    pub fn new(inventory: &Inventory, mut nodes: Vec<HostName>, timeout: Duration, depth: Depth) -> Self {
        if let [only] = &nodes[..] {
            nodes.push(only.clone());
        }
        let (network, engine) = (&inventory.network, network::of(inventory.network.engine));
        let mut ports: Vec<String> = engine
            .ports(network)
            .iter()
            .map(|(protocol, port)| format!("{} {port}", protocol.to_uppercase()))
            .collect();
        ports.extend(engine.ip_protocol(network).map(|number| format!("IP protocol {number}")));
        let cause = match network.engine {
            Engine::None => "your CNI, or a firewall that blocks its traffic".to_owned(),
            _ if ports.is_empty() => {
                "a firewall that drops forwarded packets, or a cloud that drops those from pods' addresses".to_owned()
            }
            _ => format!("a firewall that blocks {} between the nodes", ports.join(" or ")),
        };
        let image = inventory.images.check.clone().unwrap_or_else(|| DEFAULT_CHECK.to_owned());
        Self {
            nodes,
            image,
            families: network.families(),
            cause,
            timeout,
            depth,
            policies: Policies::Nothing,
            needs_policy_pod: false,
        }
    }

    /// The pairs of test pods, as indexes into `nodes`: the first of each pair contacts the second.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let count = self.nodes.len();
        let reach = if count <= EVERY_PAIR { count.saturating_sub(1) } else { NEIGHBOURS };
        (0..count).flat_map(move |from| (1..=reach).map(move |step| (from, (from + step) % count)))
    }
}

/// Ends a run with the network check, on the hosts that have not passed it yet and up to two Ready nodes that have. The
/// record keeps a host unchecked until then, so a run that stopped or failed here is not taken for a success.
pub fn add(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let Some(record_writer) = graph.record_writer.as_mut() else { return };
    let names = cluster.targets.iter().map(|target| target.member.name.clone());
    let (mut new, old): (Vec<HostName>, Vec<HostName>) =
        names.partition(|name| record_writer.record.unchecked.contains(name));
    // A host that was installed anew during its maintenance is tested before it takes pods again.
    new.retain(|name| run.scope.is_whole() || run.returning == Some(name));
    if new.is_empty() {
        return;
    }
    let ready: Vec<HostName> =
        old.into_iter().filter(|name| cluster.node(name).is_some_and(|node| node.ready)).collect();
    let witnesses: BTreeSet<&HostName> = ready.first().into_iter().chain(ready.last()).collect();
    let nodes = new.iter().chain(witnesses).cloned().collect();
    let needs_policy_pod = record_writer.record.images.policy.is_some();
    // A cluster that is already running may have policies that deny everything in kube-system.
    let may_enforce = needs_policy_pod || !cluster.inventory.network.wants_policy();
    let policies = if may_enforce && cluster.observed.api.is_some() { Policies::LetThrough } else { Policies::Nothing };
    let basic = NetworkCheck::new(cluster.inventory, nodes, RETRY_TIMEOUT, Depth::Pods);
    let test = Action::NetworkCheck(Box::new(NetworkCheck { policies, needs_policy_pod, ..basic }));
    let step = Step::new("network", Phase::Network, test, "Ready nodes can still have a dead network");
    let needs = (0..graph.plan.turns.len()).collect();
    let id = graph.plan.push(Turn { needs, parts: vec![Part::plain(vec![step])], ..Turn::default() });
    record_writer.checked(cluster, &mut graph.plan, id, &new);
}
