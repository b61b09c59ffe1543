//! Tests whether the cluster really works: its nodes and services as `status` sees them, then traffic between pods.
//! What is broken becomes a finding in the report, not an error.

use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;

use super::proofs;
use super::status::{self, HostStatus};
use crate::components::network;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::network_check;
use crate::host::Fleet;
use crate::inventory::Role;
use crate::pipeline::{ProbeResults, lock, policies};
use crate::plan::Names;
use crate::plan::{Depth, NetworkCheck, Policies, Prober, Scope};
use crate::playbook::release::Release;
use crate::project::Project;
use crate::render::{Inputs, manifest};
use crate::state::identify;
use crate::timeline::Spent;

/// How long an add-on's proof may take beyond `--timeout`, for its pods to start and its first metrics to come.
const PROOF_TIME: Duration = Duration::from_secs(90);

/// The result of `kpush check`. Its state is the worst of its findings'.
#[derive(Serialize)]
pub struct Report {
    pub cluster: String,
    pub state: State,
    /// The tests that passed, out of `nodes`, `control-plane`, `pods`, `mtu`, `exec`, `logs`, `node-to-pod`,
    /// `masquerade`, `service`, `dns`, `policy`, and the names of built-in add-ons.
    pub passed: Vec<String>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Healthy,
    /// Some host is missing or unwell, and the others carry the cluster.
    Degraded,
    /// Something that applications count on does not work.
    Broken,
}

#[derive(Serialize)]
pub struct Finding {
    pub state: State,
    pub message: String,
    pub evidence: Vec<String>,
    pub help: Option<String>,
}

impl Report {
    fn add(&mut self, state: State, Error { message, evidence, help, .. }: Error) {
        self.state = self.state.max(state);
        self.findings.push(Finding { state, message, evidence, help });
    }
}

/// Tests the cluster and reports what it found. Traffic that fails is tried again until `timeout` has passed.
pub async fn check(project: &Project, fleet: &impl Fleet, timeout: Duration, events: &Events) -> Result<Report> {
    let scope = Scope::default();
    let probed = ProbeResults::take_serving(project, fleet, &scope, events).await?;
    probed.maintenance_notes().for_each(|note| events.warn(note));
    let cluster = probed.cluster_with_addons(&project.inventory, fleet, false).await;
    let status = status::of(project, fleet, &probed, &cluster, &scope, time::OffsetDateTime::now_utc()).await?;
    let mut report =
        Report { cluster: status.cluster, state: State::Healthy, passed: Vec::new(), findings: Vec::new() };

    for host in status.hosts.iter().filter(|host| !host.problems.is_empty()) {
        let error = Error::failed(format!("{} is not well", host.name)).evidence(host.problems.join("\n"));
        report.add(State::Degraded, error.help("`kpush plan` shows what `kpush up` would mend"));
    }
    let (Some(api), Some(master)) = (&cluster.api, cluster.master) else {
        report.add(State::Broken, Error::failed("no API server answers").help("mend the masters first"));
        return Ok(report);
    };
    status.problems.iter().for_each(|problem| report.add(State::Degraded, Error::failed(problem)));
    let all_listed = api.nodes.keys().all(|name| status.hosts.iter().any(|host| host.name == *name));
    if all_listed && status.hosts.iter().all(|host| host.maintenance || runs_pods(host)) {
        report.passed.push("nodes".to_owned());
    }
    if status.hosts.iter().all(|host| host.role != Role::Master || host.problems.is_empty()) {
        report.passed.push("control-plane".to_owned());
    }

    let nodes: Vec<_> =
        status.hosts.iter().filter(|host| runs_pods(host)).filter_map(|host| host.name.parse().ok()).collect();
    if nodes.is_empty() {
        report.add(State::Broken, Error::failed("no node can run a pod"));
        return Ok(report);
    }
    events.status_as("testing the pod network", Spent::Waiting);
    let inventory = &project.inventory;
    let dns =
        inventory.network.api_address().zip(inventory.network.dns_addresses()).filter(|_| inventory.addons.coredns);
    let dns = dns.map(|(api, servers)| Names { domain: inventory.cluster.domain.clone(), api, servers });
    let serving = status.hosts.iter().filter(|it| it.role == Role::Master && it.problems.is_empty() && !it.maintenance);
    let masters =
        serving.filter_map(|host| Some(Prober { id: host.id, name: host.name.clone(), node_ips: host.node_ips? }));
    let engine = network::of(inventory.network.engine);
    let masquerades = engine.is_bridged();
    let enforces = probed.existing()?.1.images.policy.is_some()
        || engine.enforces_policy(&Release::of(&inventory.cluster.kubernetes));
    let policies = match (policies::may_select_check_pods(fleet, master).await?, enforces) {
        (true, _) => Policies::LetThrough,
        (false, true) => Policies::Prove,
        (false, false) => Policies::Nothing,
    };
    if enforces && policies == Policies::LetThrough {
        events.warn("a NetworkPolicy applies to all of kube-system, so no deny rule can be tried there");
    }
    let depth = Depth::Services { masters: masters.collect(), masquerades, dns };
    let test = NetworkCheck { policies, ..NetworkCheck::new(inventory, nodes, timeout, depth) };
    let verdict = network_check::run(fleet, &[master], &test).await;
    report.passed.extend(verdict.passed.into_iter().map(str::to_owned));
    verdict.faults.into_iter().for_each(|fault| report.add(State::Broken, fault));

    events.status_as("testing the add-ons", Spent::Waiting);
    let (_, record) = probed.existing()?;
    let members = identify(inventory, &probed.states, Some(record))?;
    let (access, templates, documents) = (&project.access, &project.templates, &project.documents);
    let inputs =
        Inputs { inventory, access, templates, documents, members: &members, record: Some(record), resolved: None };
    let proven = project.manifests().into_iter().filter_map(|it| Some((it.addon()?, it.proof.as_ref()?)));
    let proofs = proven.map(async |(name, proof)| {
        let namespace = format!("kpush-proof-{name}-{}", &lock::this_run().id[..6]);
        let objects = proof.manifest.as_ref().map(|template| manifest::proof(&inputs, template, &namespace));
        let proven = async {
            let objects = objects.transpose()?.unwrap_or_default();
            proofs::prove(fleet, master, proof, (&namespace, &objects), timeout + PROOF_TIME).await
        };
        (name, proven.await)
    });
    for (name, outcome) in join_all(proofs).await {
        match outcome {
            Ok(()) => report.passed.push(name.to_owned()),
            Err(error) => report.add(State::Broken, error.at(format!("the add-on {name} does not work"))),
        }
    }
    Ok(report)
}

/// Whether the host can run a pod. Ready alone is not enough: a Node stays so for a while after its kubelet stops.
fn runs_pods(host: &HostStatus) -> bool {
    let kubelet = |state: &str| host.services.iter().any(|each| each.unit == "kubelet.service" && each.state == state);
    host.ready == Some(true) && kubelet("active")
}
