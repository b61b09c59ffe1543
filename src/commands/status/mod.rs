//! Reports what runs where. It is read from the hosts' own processes, not from what the record intends.

mod addons;
pub mod backups;
pub mod cluster;
pub mod space;
pub mod vip;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use futures::future::join_all;
use semver::Version;
use serde::Serialize;
use time::OffsetDateTime;

use crate::components::network::routes;
use crate::components::versions;
use crate::error::Result;
use crate::event::Events;
use crate::family::{PerFamily, serialize_node_ips};
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{HostId, Inventory, Role};
use crate::kubeadm::takeover::is_untaken;
use crate::pipeline::{ProbeResults, policies, unlisted};
use crate::pki::expiry;
use crate::plan::Scope;
use crate::plan::operations::backups::over_bound;
use crate::plan::operations::machines::Census;
use crate::playbook::release::Release;
use crate::playbook::{Origin, Playbook, pods, supplied};
use crate::probe::HostState;
use crate::probe::cluster::{ClusterState, JOINING_TAINT};
use crate::probe::drop_ins::DropIn;
use crate::probe::health::{Check, HealthRequest};
use crate::project::Project;
use crate::state::identify;
use crate::state::record::{Build, Record};
use crate::state::rotation::Rotation;

/// The result of `kpush status`.
#[derive(Serialize)]
pub struct Status {
    pub cluster: String,
    pub healthy: bool,
    pub api_answers: bool,
    pub etcd_leader: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_vip: Option<vip::Vip>,
    /// The size of each member of etcd that reported one.
    pub etcd_members: Vec<space::MemberSpace>,
    /// The backups that the masters keep, oldest first.
    pub backups: Vec<backups::KeptBackup>,
    /// Each artifact's recorded version.
    pub versions: BTreeMap<String, String>,
    /// For each artifact that some host runs in a version other than the recorded one, the hosts by version.
    pub rollouts: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    pub hosts: Vec<HostStatus>,
    /// What is wrong with the cluster as a whole.
    pub problems: Vec<String>,
    /// What will go wrong if it is left, such as certificates that end soon.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct HostStatus {
    #[serde(skip)]
    pub id: HostId,
    pub name: String,
    pub address: String,
    #[serde(flatten, serialize_with = "serialize_node_ips")]
    pub node_ips: Option<PerFamily<IpAddr>>,
    pub role: Role,
    pub pool: Option<String>,
    pub reachable: bool,
    /// Whether the host's Node is Ready, or None when the API could not be read.
    pub ready: Option<bool>,
    pub cordoned: bool,
    /// Whether the host is in maintenance. Nothing is then a problem of it, and its services are not listed.
    pub maintenance: bool,
    /// The release of Kubernetes at which the host's pool is held.
    pub held_at: Option<Version>,
    pub services: Vec<Service>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct Service {
    pub unit: String,
    /// The unit's state as systemd names it, such as `active`.
    pub state: String,
    pub artifact: Option<String>,
    /// The version of the running process, or `host` for a program that kpush does not install.
    pub version: Option<String>,
}

pub async fn status(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    scope: &Scope,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Status> {
    let mut probed = ProbeResults::take_serving(project, fleet, scope, events).await?;
    unlisted::spare_workers(&project.inventory, fleet, &mut probed).await;
    let cluster = probed.cluster_with_addons(&project.inventory, fleet, true).await;
    let mut status = of(project, fleet, &probed, &cluster, scope, now).await?;
    if let Some(answering) = cluster.master.zip(cluster.api.as_ref()) {
        let (_, record) = probed.existing()?;
        let members = identify(&project.inventory, &probed.states, Some(record))?;
        match addons::inspect(project, fleet, answering, (record, &members), scope, events).await {
            Ok(addons::Findings { problems, warnings }) => {
                status.healthy &= problems.is_empty();
                status.problems.extend(problems);
                status.warnings.extend(warnings);
            }
            Err(error) => status.warnings.push(format!("the add-ons could not be checked: {}", error.message)),
        }
    }
    Ok(status)
}

/// The status from probe results and a cluster state that the caller already has.
pub async fn of(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    probed: &ProbeResults,
    cluster: &ClusterState,
    scope: &Scope,
    now: OffsetDateTime,
) -> Result<Status> {
    let (keys, record) = probed.existing()?;
    let members = identify(&project.inventory, &probed.states, Some(record))?;
    let selected = project.select(scope, &members)?;
    let mut warnings = probed.expiry_warnings(&members, now);
    warnings
        .extend(record.restoring.iter().map(|it| format!("a restore has not finished; run {} again", it.command())));
    let rotation = Rotation::of(keys, record.rotation);
    warnings.extend(rotation.map(|it| format!("{}; {} goes on", it.describe(), it.command())));
    let running = record.components.get(versions::KUBERNETES).and_then(|component| component.current.version.as_ref());
    warnings.extend(running.and_then(|version| Release::of(version).end_of_support(now.date())));
    warnings.extend(probed.maintenance_notes().chain(held_pools(&project.inventory, now)));
    let mut problems = cluster::problems(&project.inventory, probed, record, &members, cluster);
    let ask_cluster = async {
        let Some(answering) = cluster.master.zip(cluster.api.as_ref()) else { return Vec::new() };
        let (ignored, dead) = tokio::join!(
            policies::ignored(&project.inventory, record, fleet, answering),
            cluster::dead_endpoint(&project.inventory, fleet, &members, answering.1)
        );
        ignored.into_iter().chain(addons::problems(&project.inventory, answering.1)).chain(dead).collect()
    };
    let api_vip = project.inventory.cluster.api_vip.map(|address| vip::Vip::of(address, &members));
    problems.extend(api_vip.as_ref().and_then(vip::Vip::problem));
    problems.extend(vip::out_of_step(project.inventory.cluster.api_vip, &members));
    let (etcd_members, backups) = (space::of(&members), backups::kept(&members));
    warnings.extend(etcd_members.iter().filter_map(space::MemberSpace::warning));
    warnings.extend(backups::overdue(&project.inventory.backup.schedule, &members, now));
    warnings.extend(Census { inventory: &project.inventory, record: probed.stored.record.as_ref() }.notes());
    warnings.extend(over_bound(&project.inventory.backup, &members));
    backups::add_failures(&members, &mut problems, &mut warnings);
    let members: BTreeMap<HostId, _> = members.iter().map(|member| (member.id, member)).collect();

    let mut hosts = Vec::new();
    for (host, playbooks) in selected.playbooks.of(&project.inventory.hosts) {
        let id = host.id();
        let name = members.get(&id).map_or_else(|| host.label(), |member| member.name.to_string());
        let node = cluster.api.as_ref().map(|api| api.nodes.get(&name));
        let mut status = HostStatus {
            id,
            address: host.address.clone(),
            node_ips: members.get(&id).map(|member| member.node_ips),
            role: host.role,
            pool: host.pool.clone(),
            reachable: probed.states[id].is_some() || probed.in_maintenance.get(&id) == Some(&true),
            maintenance: probed.in_maintenance.contains_key(&id),
            held_at: project.inventory.held(host).cloned(),
            ready: node.map(|node| node.is_some_and(|node| node.ready)),
            cordoned: node.flatten().is_some_and(|node| node.cordon.is_some()),
            services: Vec::new(),
            problems: Vec::new(),
            name,
        };
        if status.maintenance {
            let takes_pods = node.flatten().is_some_and(|node| node.uncordoned || node.cordon.is_none());
            status.cordoned &= !takes_pods;
            warnings.extend(takes_pods.then(|| {
                format!(
                    "{0} is not cordoned, and may have pods; `kpush maintenance start {0}` drains it again",
                    status.name
                )
            }));
            hosts.push(status);
            continue;
        }
        let silence = probed.silent.iter().filter(|(silent, _)| *silent == id);
        status.problems.extend(
            silence.map(|(_, error)| error.message.split_once(": ").map_or(&*error.message, |(_, why)| why).to_owned()),
        );
        status.problems.extend(match node {
            Some(None) => Some("it is not a Node; `kpush plan` shows what it lacks, or what is in the way".to_owned()),
            Some(Some(node)) if !node.ready => Some(format!("its Node is not Ready: {}", node.message)),
            Some(Some(node)) if node.is_out() => Some("a run that did not finish left it cordoned".to_owned()),
            Some(Some(node)) if node.taints.iter().any(|taint| taint["key"] == JOINING_TAINT) => {
                Some("it has not finished joining, and takes no pods".to_owned())
            }
            Some(Some(node))
                if node.hooks.as_ref().is_some_and(|it| !it.ready) && !project.inventory.host(id).hooks.is_empty() =>
            {
                Some("its after_ready hooks have not passed since it was taken out; `kpush up` runs them".to_owned())
            }
            _ => None,
        });
        if record.changing_pool.iter().any(|name| name.as_str() == status.name) {
            warnings.push(format!("{} has not finished changing its pool; `kpush up` does that", status.name));
        }
        if record.unchecked.iter().any(|name| name.as_str() == status.name) {
            status.problems.push("its pod network has not passed its test; `kpush up` runs that".to_owned());
        }
        if members.get(&id).is_some_and(|member| member.has_moved(record)) {
            status
                .problems
                .push("the cluster has not followed it to its new node address; see `kpush plan`".to_owned());
        }
        status.problems.extend(members.get(&id).and_then(|member| member.lost_address()).map(|error| error.message));
        let damaged = probed.damaged.iter().filter(|(host, _)| *host == id);
        status.problems.extend(damaged.map(|(_, path)| format!("{path} is damaged; `kpush up` writes it again")));
        if probed.states[id].as_ref().is_some_and(|state| record.has_kubeadm_hosts() && is_untaken(state)) {
            status.problems.push("it is still kubeadm's".to_owned());
        } else if let Some(state) = &probed.states[id] {
            status.problems.extend(probed.stored.claim_on(state).err().map(|error| error.message));
            if probed.stored.supersedes(state) && record.restoring.is_none() {
                status.problems.push("it is from before the last restore; `kpush up` brings it back in".to_owned());
            }
            status.problems.extend(expiry::problem(state, now));
            status.problems.extend(state.facts.manifest_copies.iter().map(|path| {
                format!("its kubelet runs {path} too, which has a pod of the control plane; move it out of that folder")
            }));
            // Skip optional playbooks that the host has never had: a cluster from an earlier kpush is healthy without
            // them.
            for playbook in playbooks.iter().filter(|it| !it.gives_way || state.stamps.contains_key(&it.name)) {
                status.add(&project.inventory, record, playbook, state);
                if let Some(member) = members.get(&id).filter(|_| state.stamps.contains_key(&playbook.name)) {
                    status.problems.extend(routes::missing(playbook, record, &member.name, state));
                    status.problems.extend(lost_sysctls(playbook, state));
                }
            }
            let foreign = state.foreign_drop_ins(&project.playbooks[id]).filter(|drop_in| drop_in.changes_start);
            status.problems.extend(foreign.map(|DropIn { unit, path, .. }| {
                format!("{path} changes how {unit} starts; remove it, or put it in a playbook")
            }));
        }
        hosts.push(status);
    }
    let (asked, hosts) = tokio::join!(ask_cluster, join_all(hosts.into_iter().map(|it| it.with_own_versions(fleet))));
    problems.extend(asked);

    let versions: BTreeMap<String, String> =
        record.components.iter().map(|(name, component)| (name.clone(), component.current.label())).collect();
    let rollouts: BTreeMap<_, _> = (versions.keys())
        .filter(|name| hosts.iter().any(|host| host.differs(name, &versions[*name])))
        .map(|name| (name.clone(), spread(&hosts, name)))
        .collect();
    Ok(Status {
        cluster: record.settings.name.clone(),
        healthy: cluster.api.is_some()
            && record.restoring.is_none()
            && problems.is_empty()
            && rollouts.is_empty()
            && hosts.iter().all(|host| host.problems.is_empty()),
        api_answers: cluster.api.is_some(),
        etcd_leader: cluster.etcd.iter().flatten().find(|member| member.leader).map(|member| member.name.clone()),
        api_vip,
        etcd_members,
        backups,
        versions,
        rollouts,
        rotation,
        hosts,
        problems,
        warnings,
    })
}

/// Each running version of an artifact, with the hosts that run it.
pub fn spread(hosts: &[HostStatus], artifact: &str) -> BTreeMap<String, Vec<String>> {
    let mut spread: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for host in hosts {
        for version in host.versions(artifact) {
            spread.entry(version.clone()).or_default().push(host.name.clone());
        }
    }
    spread
}

/// A warning for each pool that is held at a release of its own.
fn held_pools(inventory: &Inventory, now: OffsetDateTime) -> Vec<String> {
    let held = BTreeMap::from_iter(inventory.hosts.iter().filter_map(|it| it.pool.as_ref().zip(inventory.held(it))));
    let warning = |(pool, version): (&String, &Version)| {
        let ended = Release::of(version).end_of_support(now.date()).map(|_| ", which is out of support");
        let (ended, next) = (ended.unwrap_or_default(), &inventory.cluster.kubernetes);
        format!(
            "the pool {pool} is held at {version}{ended}; see `kpush upgrade kubernetes --to {next} --limit {pool}`"
        )
    };
    held.into_iter().map(warning).collect()
}

/// The built-in playbooks set only the kernel settings that pods cannot do without, so losing one is a fault.
fn lost_sysctls(playbook: &Playbook, state: &HostState) -> Vec<String> {
    let wanted = playbook.sysctls.iter().filter(|_| playbook.origin == Origin::BuiltIn);
    let problem = |(key, value): (&String, &String)| {
        let live = state.sysctls.get(key).filter(|live| *live != value)?;
        Some(format!("{key} is {live}, and pods need {value}"))
    };
    wanted.filter_map(problem).collect()
}

impl HostStatus {
    /// The versions in which the host runs an artifact that kpush installs.
    fn versions(&self, artifact: &str) -> BTreeSet<&String> {
        let services = self.services.iter().filter(|service| service.artifact.as_deref() == Some(artifact));
        services.filter_map(|service| service.version.as_ref()).filter(|version| *version != "host").collect()
    }

    /// The release of the artifact at which this host is held.
    fn held(&self, artifact: &str) -> Option<&Version> {
        self.held_at.as_ref().filter(|_| artifact == versions::KUBERNETES)
    }

    /// Whether the host runs the artifact in another version than it should, given the one that the cluster has.
    fn differs(&self, artifact: &str, recorded: &str) -> bool {
        let wanted = self.held(artifact).map_or_else(|| recorded.to_owned(), Version::to_string);
        self.versions(artifact).into_iter().any(|version| *version != wanted)
    }

    /// Asks the host's running programs for their versions, where they can tell. An answer that differs from the record
    /// replaces the recorded version, and is a problem.
    async fn with_own_versions(mut self, fleet: &impl HostReader) -> Self {
        let check = |service: &Service| {
            let tells = versions::tells_version(service.artifact.as_deref()?, service.unit.strip_suffix(".service")?);
            let version = versions::core_of(&service.version.as_ref().filter(|_| tells)?.parse().ok()?);
            Some(Check::Runs { unit: service.unit.clone(), version })
        };
        let question =
            HealthRequest { checks: self.services.iter().filter_map(check).collect(), ..HealthRequest::default() };
        if question.checks.is_empty() {
            return self;
        }
        match fleet.health(self.id, &question).await {
            Ok(health) => {
                for service in &mut self.services {
                    let Some(said) = check(service).and_then(|check| health.failures.get(&check)) else { continue };
                    if said.parse::<Version>().is_err() {
                        self.problems.push(format!("{} could not be asked for its version: {said}", service.unit));
                        continue;
                    }
                    let recorded = service.version.replace(said.clone()).unwrap_or_default();
                    self.problems
                        .push(format!("{} says that it is {said}, and was installed as {recorded}", service.unit));
                }
            }
            Err(error) => {
                self.problems.push(format!("its programs could not be asked for their versions: {}", error.message))
            }
        }
        self
    }

    fn add(&mut self, inventory: &Inventory, record: &Record, playbook: &Playbook, state: &HostState) {
        let known = self.problems.len();
        for unit in &playbook.units {
            let live = state.health.unit(&unit.name);
            let program = playbook.artifacts.iter().find(|program| Some(&program.path) == unit.program.as_ref());
            let version = program.and_then(|program| {
                if !supplied(inventory, &program.artifact) {
                    return Some("host".to_owned());
                }
                let digest = live.running.as_ref()?;
                let build = record.components.get(&program.artifact).and_then(|component| component.build_with(digest));
                Some(build.map_or_else(|| format!("sha256:{}", digest.short()), Build::label))
            });
            let of_pod = pods::component_of(&unit.name).map(|component| pods::artifact_of(component).0);
            let version = version.or_else(|| Some(live.version().filter(|_| live.active == "active")?.to_string()));
            if !live.is_active() {
                self.problems.push(format!("{} is {}", unit.name, live.active));
            } else if live.stale {
                self.problems.push(format!("{} is not as kpush published it; `kpush up` starts it anew", unit.name));
            } else if live.disabled {
                self.problems.push(format!("{} would not start at boot; `kpush up` enables it", unit.name));
            }
            self.services.push(Service {
                unit: unit.name.clone(),
                state: live.active,
                artifact: program.map(|program| program.artifact.as_str()).or(of_pod).map(str::to_owned),
                version,
            });
        }
        if self.problems.len() == known {
            let checks = Check::of_gate(&playbook.gate, &Release::of(&inventory.cluster.kubernetes));
            self.problems.extend(
                checks.iter().filter_map(|check| Some(format!("{check}: {}", state.health.failures.get(check)?))),
            );
        }
        if state.stamps.get(&playbook.name).is_some_and(|stamp| stamp.pending) {
            self.problems.push(format!("a change to {} has not passed its gate", playbook.name));
        }
        // A program that no unit runs, such as a CNI plugin, has no process to check, so compare its file's digest.
        for program in playbook
            .artifacts
            .iter()
            .filter(|program| playbook.units.iter().all(|unit| unit.program.as_ref() != Some(&program.path)))
        {
            let Some((component, (digest, _))) =
                record.components.get(&program.artifact).zip(state.programs.get(&program.path))
            else {
                continue;
            };
            let held = self.held(&program.artifact).and_then(|version| component.build_of(version));
            if !held.unwrap_or(&component.current).has(digest) {
                // The record remembers one earlier build, so a host that has missed two upgrades has an unknown one.
                let label =
                    component.build_with(digest).map_or_else(|| format!("sha256:{}", digest.short()), Build::label);
                self.problems.push(format!(
                    "{} is of {} {}, and the cluster's is {}; `kpush up` installs that",
                    program.path,
                    program.artifact,
                    label,
                    component.current.label()
                ));
            }
        }
        // A playbook that the record lacks has never been applied: that is a pending change, and not a fault.
        let is_due = record.playbooks.contains(&playbook.name);
        let has_files = playbook.files.iter().any(|file| !file.absent && !file.needs_apt);
        let leaves_a_stamp = has_files || playbook.units.len() + playbook.users.len() + playbook.directories.len() > 0;
        if is_due && leaves_a_stamp && self.problems.len() == known && !state.stamps.contains_key(&playbook.name) {
            self.problems.push(format!("it has not had the playbook {}", playbook.name));
        }
    }
}
