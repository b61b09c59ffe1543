//! Runs the network check, which tests the pod network with a pod on each chosen node. The pods are removed however the
//! check ends: at once, or by a timer on the master if this process is killed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::slice;
use std::time::{Duration, SystemTime};

use super::gate::{self, Deadline};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::host::network_check::{self, Addresses, CheckAnswer, CheckStep, Goal, Probe, Size};
use crate::host::{ClusterReader, Writer};
use crate::inventory::HostId;
use crate::names::{Digest, HostName};
use crate::plan::{Depth, Log, Names, NetworkCheck, Policies, Prober};
use crate::probe::objects::ObjectName;

/// How long the check's pods may take to start, given that each node may first have to pull the image.
const START: Duration = Duration::from_mins(3);
/// How long the API may take to accept a request: a new cluster has no service account at first.
const API: Duration = Duration::from_secs(60);
/// Words in a pod's status which show that waiting longer will not make it start.
const HOPELESS: [&str; 4] = ["ImagePullBackOff", "InvalidImageName", "CrashLoopBackOff", "OutOf"];
const MOST_LINES: usize = 20;

/// The stages of the check that passed, and the errors of those that failed. A stage is skipped once one that it
/// depends on has failed.
#[derive(Default)]
pub struct Verdict {
    pub passed: Vec<&'static str>,
    pub faults: Vec<Error>,
}

struct Run<'a, F> {
    fleet: &'a F,
    /// The masters to send requests through, with the one likeliest to answer first.
    masters: &'a [HostId],
    network_check: &'a NetworkCheck,
    id: String,
    /// The family that is being tested.
    family: Family,
}

pub async fn run(fleet: &(impl ClusterReader + Writer), masters: &[HostId], network_check: &NetworkCheck) -> Verdict {
    let unique = Digest::of(format!("{:?} {}", SystemTime::now(), std::process::id()));
    let family = network_check.families.primary();
    let run = Run { fleet, masters, network_check, family, id: format!("kpush-check-{}", &unique.short()[..8]) };
    let mut verdict = Verdict::default();
    let tested = run.stages(&mut verdict).await;
    verdict.faults.extend(tested.err());
    verdict.faults.extend(run.ask(CheckStep::Clear).await.err().map(|error| error.at("removing the test's pods")));
    verdict
}

/// Sends one request of the check with this id through each of `masters` in turn, until one answers.
pub async fn ask(fleet: &impl Writer, masters: &[HostId], id: &str, step: CheckStep<'_>) -> Result<CheckAnswer> {
    let deadline = Deadline::new(API);
    let mut last = Error::failed("no master answered");
    for master in masters.iter().cycle() {
        match fleet.network_check(*master, id, step).await {
            Ok(answer) => return Ok(answer),
            Err(error) => last = error,
        }
        if !deadline.again().await {
            break;
        }
    }
    Err(last)
}

impl<F: ClusterReader + Writer> Run<'_, F> {
    async fn stages(&self, verdict: &mut Verdict) -> Result<()> {
        let (pods, service) = self.start().await?;
        if self.network_check.needs_policy_pod {
            self.await_policy_pods().await?;
        }
        let in_family = |family| Run { family, id: self.id.clone(), ..*self };
        let (mut tested, mut each) = (Vec::new(), Vec::new());
        for run in self.network_check.families.iter().map(in_family) {
            let mut own = Verdict::default();
            let outcome = async {
                let addresses = run.addresses(&pods)?;
                run.traffic(&addresses, service, &mut own).await.map(|()| addresses)
            };
            match outcome.await {
                Ok(addresses) => tested.push((run, addresses)),
                Err(error) => own.faults.push(error),
            }
            each.push(own);
        }
        // A stage has passed only if it did in every family.
        let passed_everywhere = |stage: &&str| each.iter().all(|own| own.passed.contains(stage));
        verdict.passed.extend(each[0].passed.iter().copied().filter(passed_everywhere));
        let is_whole = tested.len() == each.len();
        verdict.faults.extend(each.into_iter().flat_map(|own| own.faults));
        if is_whole && self.network_check.policies == Policies::Prove {
            for (run, addresses) in &tested {
                run.policy(addresses).await?;
            }
            verdict.passed.push("policy");
        }
        Ok(())
    }

    /// Each pod's address in the family that is being tested.
    fn addresses(&self, pods: &[Addresses]) -> Result<Vec<IpAddr>> {
        let lacking = pods.iter().zip(&self.network_check.nodes).filter(|(pod, _)| pod.of(self.family).is_none());
        let lines = Vec::from_iter(lacking.map(|(pod, node)| format!("on {node}: it has only {pod}")));
        if lines.is_empty() {
            return Ok(pods.iter().filter_map(|pod| pod.of(self.family)).collect());
        }
        let help = "the likely cause is a CNI that is not set up for that family: see /etc/cni/net.d there";
        Err(fault(&format!("a pod gets no {} address", self.family), lines, help))
    }

    /// Runs all stages but the one for policies, in one family.
    async fn traffic(&self, addresses: &[IpAddr], service: Option<Addresses>, verdict: &mut Verdict) -> Result<()> {
        let between = |size: Size| {
            let probe = |(from, to): (usize, usize)| {
                let route = format!("from {} to {}", self.network_check.nodes[from], self.network_check.nodes[to]);
                (self.probe(from, Goal::Fetch { address: addresses[to], size }), route)
            };
            self.network_check.pairs().map(probe).collect()
        };
        let cause = format!("the likely cause is {}", self.network_check.cause);
        self.require(between(Size::Small), "pods cannot reach each other", &cause).await?;
        verdict.passed.push("pods");

        let mut judge = |stage: &'static str, outcome: Result<()>| match outcome {
            Ok(()) => verdict.passed.push(stage),
            Err(error) => verdict.faults.push(error),
        };
        let help = "the likely cause is an MTU that is too large for the path: set a lower network.mtu";
        let message = "small packets pass between pods, and full-size ones do not";
        judge("mtu", self.require(between(Size::Full), message, help).await);

        let (Some(service), Depth::Services { masters, masquerades, dns }) = (service, &self.network_check.depth)
        else {
            return Ok(());
        };
        // The stages so far ran a command in every pod, which has already shown that exec works.
        judge("exec", Ok(()));
        // Logs do not pass through the pod network, so one family's test does for both.
        let is_primary = self.family == self.network_check.families.primary();
        judge("logs", if is_primary { self.logs().await } else { Ok(()) });
        if let Some(master) = masters.first() {
            judge("node-to-pod", self.node_to_pod(masters, addresses).await);
            if *masquerades && self.network_check.nodes.iter().any(|node| node.as_str() != master.name) {
                judge("masquerade", self.masquerade(master, addresses).await);
            }
        }

        let from_each = |goal: Goal| {
            let probe = |(place, node)| (self.probe(place, goal.clone()), format!("from {node}"));
            self.network_check.nodes.iter().enumerate().map(probe).collect()
        };
        let address = service.of(self.family).ok_or_else(|| {
            Error::failed(format!("a Service gets no {} address", self.family))
                .help("`kpush up` mends the API servers' flags")
        })?;
        let probes = from_each(Goal::Fetch { address, size: Size::Small });
        let help = "the likely cause is kube-proxy on those nodes: see `journalctl -u kube-proxy` there";
        self.require(probes, "pods cannot reach a Service", help).await?;
        judge("service", Ok(()));

        if let Some(Names { domain, api, servers }) = dns {
            // Pods' resolv.conf and the API's Service have only the primary family, so the check's own Service stands
            // in for the other.
            let (name, goal) = match servers.of(self.family).filter(|server| *server != servers.primary()) {
                Some(server) => {
                    let name = format!("{}.kube-system.svc.{domain}", self.id);
                    (name.clone(), Goal::ResolveAt { server, name, address })
                }
                None => {
                    let name = format!("kubernetes.default.svc.{domain}");
                    (name.clone(), Goal::Resolve { name, address: *api })
                }
            };
            let message = format!("DNS does not resolve {name}");
            let help = "the likely cause is CoreDNS: see `kubectl -n kube-system get pods -l k8s-app=kube-dns`";
            judge("dns", self.require(from_each(goal), &message, help).await);
        }
        Ok(())
    }

    async fn logs(&self) -> Result<()> {
        let probe = |(place, node)| (self.probe(place, Goal::Logs), format!("on {node}"));
        let help = "the likely cause is a proxy in the API server's environment, or a full disk on those nodes";
        self.require(
            self.network_check.nodes.iter().enumerate().map(probe).collect(),
            "pods' logs cannot be read",
            help,
        )
        .await
    }

    /// Checks that each master reaches the pods, as its API server must for webhooks and aggregated APIs.
    async fn node_to_pod(&self, masters: &[Prober], addresses: &[IpAddr]) -> Result<()> {
        let help =
            "the likely cause is a firewall that forwards only the pods' own packets: trust the masters' addresses too";
        for master in masters {
            let probe = |(place, node): (usize, _)| {
                (
                    self.probe(place, Goal::Reach { address: addresses[place] }),
                    format!("from {} to {node}", master.name),
                )
            };
            let probes = self.network_check.nodes.iter().enumerate().map(probe).collect();
            self.on(master).require(probes, "a master cannot reach pods, so webhooks fail", help).await?;
        }
        Ok(())
    }

    /// Checks that pods' traffic leaves with their node's address. The master stands in for the outside world, so that
    /// the check passes in an air gap too.
    async fn masquerade(&self, master: &Prober, addresses: &[IpAddr]) -> Result<()> {
        let to = master.node_ips.of(self.family).unwrap_or(master.node_ips.primary());
        let others = self.network_check.nodes.iter().enumerate().filter(|(_, node)| node.as_str() != master.name);
        let probe = |(place, node): (usize, _)| {
            (self.probe(place, Goal::Leave { from: addresses[place], to }), format!("from {node}"))
        };
        let message = "pods' traffic does not leave with their node's address";
        let program = if self.family == Family::V4 { "iptables" } else { "ip6tables" };
        let help =
            format!("the likely cause is a firewall that was flushed: see `{program} -t nat -S POSTROUTING` there");
        self.on(master).require(others.map(probe).collect(), message, &help).await
    }

    /// Checks that a deny-all NetworkPolicy is enforced. This stage comes last, because the policy cuts off every pod
    /// of the check. The same pods reached each other earlier, so only the policy can be what blocks them.
    async fn policy(&self, addresses: &[IpAddr]) -> Result<()> {
        self.ask(CheckStep::Start(&[network_check::deny_all(&self.id)]))
            .await
            .map_err(|error| error.at("making the test's policy"))?;
        let probe = |(to, node): (usize, _)| {
            (self.probe((to + 1) % addresses.len(), Goal::Denied { address: addresses[to] }), format!("on {node}"))
        };
        let help = "the likely cause is the policy controller there: see `kubectl -n kube-system get pods -o wide`";
        let probes = self.network_check.nodes.iter().enumerate().map(probe).collect();
        self.require(probes, "a NetworkPolicy that denies all is not enforced", help).await
    }

    /// A copy of this run that sends every request through one master.
    fn on<'b>(&'b self, master: &'b Prober) -> Run<'b, F> {
        Run { masters: slice::from_ref(&master.id), id: self.id.clone(), ..*self }
    }

    fn pod(&self, place: usize) -> String {
        format!("{}-{place}", self.id)
    }

    fn probe(&self, from: usize, goal: Goal) -> Probe {
        Probe { pod: self.pod(from), goal }
    }

    async fn ask(&self, ask: CheckStep<'_>) -> Result<CheckAnswer> {
        self::ask(self.fleet, self.masters, &self.id, ask).await
    }

    /// Creates the check's objects and waits for the pods to run. Returns each pod's addresses, and the Service's if
    /// there is one.
    async fn start(&self) -> Result<(Vec<Addresses>, Option<Addresses>)> {
        let NetworkCheck { nodes, image, depth, policies, .. } = self.network_check;
        let pod = |place: usize| network_check::pod(&self.id, &self.pod(place), nodes[place].as_str(), image);
        let service = (*depth != Depth::Pods).then(|| network_check::service(&self.id));
        let policy = (*policies == Policies::LetThrough).then(|| network_check::allow_all(&self.id));
        let objects: Vec<_> = service.into_iter().chain(policy).chain((0..nodes.len()).map(pod)).collect();
        self.ask(CheckStep::Start(&objects)).await.map_err(|error| error.at("making the test's pods"))?;

        let deadline = Deadline::new(START);
        loop {
            let mut answer = self.ask(CheckStep::Look).await?;
            let state = |place: usize| answer.pods.remove(&self.pod(place)).unwrap_or(Err("it is gone".to_owned()));
            let states: Vec<Result<Addresses, String>> = (0..nodes.len()).map(state).collect();
            let waiting = states.iter().zip(nodes).filter_map(|(state, node)| Some((node, state.as_ref().err()?)));
            let waiting: Vec<String> = waiting.map(|(node, why)| format!("on {node}: {why}")).collect();
            if waiting.is_empty() {
                return Ok((states.into_iter().flatten().collect(), answer.service));
            }
            let hopeless = waiting.iter().any(|why| HOPELESS.iter().any(|word| why.contains(word)));
            if hopeless || !deadline.again().await {
                let help = match waiting.iter().any(|why| why.contains("Image")) {
                    true => "set images.check to a busybox that the nodes can pull, or preload one",
                    false => "see `journalctl -u kubelet` there: ContainerCreating most often means a broken CNI",
                };
                let first = ObjectName::of(&pod(states.iter().position(Result::is_err).unwrap_or_default()));
                let error = fault(&format!("a pod of {image} does not start"), waiting, help);
                return Err(gate::with_events(self.fleet, self.masters, &first, Log::Shown, error).await);
            }
        }
    }

    /// A node without its pod of the policy controller is Ready all the same, and ignores every NetworkPolicy.
    async fn await_policy_pods(&self) -> Result<()> {
        let deadline = Deadline::new(START);
        loop {
            let pods = self.ask(CheckStep::LookAtPolicyPods).await?.policy_pods;
            let lack = |node: &HostName| match pods.get(node.as_str()) {
                Some(state) => state.as_ref().err().map(|why| format!("on {node}: {why}")),
                None => Some(format!("on {node}: it has no such pod")),
            };
            let waiting = Vec::from_iter(self.network_check.nodes.iter().filter_map(lack));
            if waiting.is_empty() {
                return Ok(());
            }
            if waiting.iter().any(|why| why.contains("ImagePullBackOff")) || !deadline.again().await {
                let help =
                    "see `kubectl -n kube-system describe pods -l k8s-app=kpush-policy`, and then run `kpush up`";
                return Err(fault("kpush-policy is not running, so NetworkPolicy is not enforced", waiting, help));
            }
        }
    }

    /// Retries the probes until each has passed once, or fails with `message` at the timeout. Each probe is paired with
    /// the words that name it in the error.
    async fn require(&self, mut probes: Vec<(Probe, String)>, message: &str, help: &str) -> Result<()> {
        let deadline = Deadline::new(self.network_check.timeout);
        loop {
            let asked: Vec<Probe> = probes.iter().map(|(probe, _)| probe.clone()).collect();
            let CheckAnswer { passed, silent, .. } = self.ask(CheckStep::Probe(&asked)).await?;
            let failed = probes.into_iter().enumerate().filter(|(place, _)| !passed.contains(place));
            probes = failed.map(|(_, probe)| probe).collect();
            if probes.is_empty() {
                return Ok(());
            }
            if !deadline.again().await {
                let is_dual = self.network_check.families.iter().count() > 1;
                let message = if is_dual { format!("{message} over {}", self.family) } else { message.to_owned() };
                return Err(self
                    .unentered(&silent)
                    .unwrap_or_else(|| fault(&message, probes.into_iter().map(|(_, words)| words).collect(), help)));
            }
        }
    }

    /// The error for pods in which the API server could not run a command, or None if there were none.
    fn unentered(&self, silent: &BTreeMap<String, String>) -> Option<Error> {
        let nodes = self.network_check.nodes.iter().enumerate();
        let lines = nodes.filter_map(|(place, node)| Some(format!("on {node}: {}", silent.get(&self.pod(place))?)));
        let help = "the likely cause is a kubelet that is down or listens on another `address`, or a firewall that \
                    keeps the masters from its port, which is usually TCP 10250";
        Some(Vec::from_iter(lines))
            .filter(|lines| !lines.is_empty())
            .map(|lines| fault("the API server cannot run a command in a pod", lines, help))
    }
}

fn fault(message: &str, lines: Vec<String>, help: &str) -> Error {
    let lines: BTreeSet<String> = lines.into_iter().collect();
    let more = lines.len().checked_sub(MOST_LINES + 1).map(|more| format!("and {} more", more + 1));
    let shown = lines.into_iter().take(MOST_LINES).chain(more);
    shown.fold(Error::failed(message).help(help), Error::evidence)
}
