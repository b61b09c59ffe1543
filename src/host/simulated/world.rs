//! The simulated cluster as a whole. etcd's quorum and the checks' results are worked out from the machines' state.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tokio::time::Instant;

use super::Machine;
use super::etcd::Etcd;
use super::pods::Faults;
use super::process::version_of;
use super::replica::{History, Replica};
use super::space::Databases;
use crate::components::vip;
use crate::error::{Error, Result};
use crate::family::{Family, bracketed};
use crate::inventory::Inventory;
use crate::playbook::pods;
use crate::probe::cluster::{Api, Cordon};
use crate::probe::health::{Check, Health, HealthRequest, UnitState};
use crate::probe::workloads::Workloads;
use crate::probe::{ETCD_BOOTSTRAP_PATH, ETCD_DATA_PATH, Facts, MEMBERSHIP_PATH};

/// A simulated cluster. It outlives the commands that connect to it, and a clone serves as a checkpoint.
#[derive(Clone)]
pub struct World {
    pub helm: super::helm::Helm,
    /// The machines, by their addresses.
    pub machines: BTreeMap<String, Machine>,
    /// The machines that the provider has, by their names.
    pub cloud: BTreeMap<String, super::Instance>,
    pub provider: super::cloud::Provider,
    pub etcd: Etcd,
    pub databases: Databases,
    pub api: Api,
    pub workloads: Workloads,
    pub faults: Faults,
    pub balancers: super::hooks::Balancers,
    /// The pods of a network check, each with its node.
    pub check_pods: BTreeMap<String, String>,
    /// All objects of that check.
    pub check_objects: Vec<serde_json::Value>,
    /// Each action that succeeded, as `m1: restart etcd.service` or `api: cordon w1`.
    pub log: Vec<String>,
    /// The bytes of artifacts that have left the laptop.
    pub uploaded: u64,
    /// How many blocks of /etc/hosts hosts have sent with their probes.
    pub blocks_sent: std::cell::Cell<usize>,
    /// The most hosts of one pool that have been out at once.
    pub most_out: usize,
    /// The hosts that the operator is removing, to which no budget applies.
    pub departing: BTreeSet<String>,
    /// The removed hosts, whose kubelets the API refuses.
    pub barred: BTreeSet<String>,
    /// The numbers of the client's writes that etcd has acknowledged, and that nobody has agreed to lose.
    pub acknowledged: BTreeSet<u32>,
    /// How the Secrets' values begin in etcd, for a test that follows which keys they need.
    pub secret_prefixes: BTreeSet<String>,
    pub(super) last_write: u32,
    pub(super) now: Instant,
    began: Instant,
}

/// A machine's address in the other family: 198.51.100.11 and 2001:db8::b are each other's.
pub fn twin(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => [0x2001, 0xdb8, 0, 0, 0, 0, 0, u16::from(address.octets()[3])].into(),
        IpAddr::V6(address) => [198, 51, 100, address.octets()[15]].into(),
    }
}

impl Default for World {
    fn default() -> Self {
        Self {
            helm: Default::default(),
            machines: BTreeMap::new(),
            cloud: BTreeMap::new(),
            provider: Default::default(),
            etcd: Etcd::default(),
            databases: Databases::default(),
            api: Api::default(),
            workloads: Workloads::default(),
            faults: Faults::default(),
            balancers: Default::default(),
            check_pods: BTreeMap::new(),
            check_objects: Vec::new(),
            log: Vec::new(),
            uploaded: 0,
            blocks_sent: Default::default(),
            most_out: 0,
            departing: BTreeSet::new(),
            barred: BTreeSet::new(),
            acknowledged: BTreeSet::new(),
            secret_prefixes: BTreeSet::new(),
            last_write: 0,
            now: Instant::now(),
            began: Instant::now(),
        }
    }
}

impl World {
    /// Boots a bare machine at each new address, with the inventory's name as its hostname.
    pub fn provide(&mut self, inventory: &Inventory) {
        for host in inventory.hosts.iter().filter(|host| host.machine.is_none()) {
            self.machines.entry(host.address.clone()).or_insert_with(|| {
                let hostname =
                    host.name.as_ref().map_or_else(|| host.address.replace(['.', ':'], "-"), ToString::to_string);
                let cgroup_v2 = inventory.cluster.kubernetes.minor >= 30;
                let address = host.address.parse().unwrap();
                let mut facts = Facts { cgroup_v2, ..Facts::placeholder(&hostname, address) };
                facts
                    .addresses
                    .extend(Some(twin(address)).filter(|twin| inventory.network.families().has(Family::of(*twin))));
                Machine::bare(facts)
            });
        }
    }

    pub fn host(&mut self, hostname: &str) -> &mut Machine {
        self.machines.values_mut().find(|machine| machine.facts.hostname == hostname).unwrap()
    }

    pub(super) fn at(&mut self, address: &str) -> &mut Machine {
        self.machines.get_mut(address).unwrap()
    }

    /// Does what systemd, etcd and the kubelets would have done by now.
    pub fn catch_up(&mut self) {
        self.now = Instant::now();
        for address in Vec::from_iter(self.machines.keys().cloned()) {
            self.machines.get_mut(&address).unwrap().boot_if_due(self.now);
            self.machines.get_mut(&address).unwrap().expire(self.now);
            self.sync_pods(&address);
            while let Some((unit, at, restarts)) = self.next_restart(&address) {
                match self.start(&address, &unit, at) {
                    Ok(()) => {
                        self.at(&address).units.get_mut(&unit).unwrap().process.as_mut().unwrap().restarts =
                            restarts + 1
                    }
                    Err(_) => self.at(&address).stop(&unit),
                }
            }
        }
        self.replicate();
        self.float();
        if self.has_api() {
            self.report_nodes();
        }
    }

    fn next_restart(&self, address: &str) -> Option<(String, Instant, u32)> {
        self.machines[address].units.iter().find_map(|(name, unit)| {
            let process = unit.process.as_ref()?;
            Some((name.clone(), process.next_start().filter(|at| *at <= self.now)?, process.restarts))
        })
    }

    /// Updates each Node from its kubelet's state. Real Nodes turn NotReady some seconds late; these do so at once,
    /// which is the stricter test.
    fn report_nodes(&mut self) {
        let states: Vec<_> = self
            .machines
            .values()
            .map(|machine| (self.reports_here(machine), self.reports_here(machine) && self.runs_pods(machine)))
            .collect();
        let heartbeat = self.time(self.now);
        let runs = |name: &str| self.api.objects.keys().any(|object| object.runs_pods() && object.name == name);
        let (flannel, calico) = (runs("flannel"), runs("calico-node"));
        for (machine, (reports, ready)) in self.machines.values_mut().zip(states) {
            let kubelet = machine.units.get_mut("kubelet.service").and_then(|unit| unit.process.as_mut());
            if let Some(kubelet) = kubelet.filter(|kubelet| reports && !kubelet.registered) {
                kubelet.registered = true;
                self.api.nodes.entry(machine.facts.hostname.clone()).or_default();
            }
            let Some(node) = self.api.nodes.get_mut(&machine.facts.hostname) else { continue };
            node.ready = ready && (calico || machine.files.keys().any(|path| path.starts_with("/etc/cni/net.d/")));
            node.networked = node.ready && (flannel || calico);
            node.message = match (reports, ready) {
                (false, _) => "kubelet stopped posting",
                (true, false) => "container runtime is down",
                (true, true) => "reason:NetworkPluginNotReady",
            }
            .to_owned();
            if reports {
                node.heartbeat.clone_from(&heartbeat);
            }
        }
        let down = !self.api.nodes.values().any(|node| node.ready);
        for (_, object) in self.api.objects.iter_mut().filter(|(name, _)| name.kind == "Deployment.apps") {
            (object.down, object.unready) = (down, down.then(|| "has no replica available".to_owned()));
        }
        self.report_dns();
    }

    pub(super) fn start(&mut self, address: &str, unit: &str, at: Instant) -> Result<()> {
        let machine = self.machines.get_mut(address).unwrap();
        let (name, empty) = (machine.facts.hostname.clone(), !machine.files.contains_key(ETCD_DATA_PATH));
        let process = machine.start(unit, at)?;
        if !["etcd.service", "etcd.pod"].contains(&unit) || !empty || !process.is_alive(at) {
            return Ok(());
        }
        if !process.inputs.get(ETCD_BOOTSTRAP_PATH).is_some_and(|flags| self.etcd.bootstrap(&name, flags)) {
            process.exit_at_once("fatal: no data, and no cluster to join");
            return Ok(());
        }
        machine.write(ETCD_DATA_PATH, &self.etcd.token);
        let empty = History { cluster_id: self.etcd.history.cluster_id, ..History::default() };
        machine.replica = Replica::new(&empty, self.etcd.peers[&name].0);
        self.etcd.matched.remove(&name);
        Ok(())
    }

    pub fn answers(&self, machine: &Machine, unit: &str) -> bool {
        machine.process(unit).is_some_and(|process| process.answers(self.now))
    }

    pub(super) fn serves_api(&self, machine: &Machine) -> bool {
        self.answers(machine, "kube-apiserver.service") && self.passes(machine, &Check::Etcd)
    }

    /// Whether any master serves the API of the history that the cluster follows.
    pub fn has_api(&self) -> bool {
        self.quorum().iter().any(|master| self.answers(master, "kube-apiserver.service"))
    }

    pub(super) fn need_api(&self, address: &str) -> Result<()> {
        if self.serves_api(&self.machines[address]) { Ok(()) } else { Err(Error::unreachable("connection refused")) }
    }

    /// Fails unless the API can be read from this master.
    pub(super) fn need_kubectl(&self, address: &str) -> Result<()> {
        self.need_api(address)?;
        match self.faults.unobservant.contains(&self.machines[address].facts.hostname) {
            true => Err(Error::failed("exit status 1").evidence("kubectl could not read its credentials")),
            false => Ok(()),
        }
    }

    fn kubelet_reports(&self, machine: &Machine) -> bool {
        machine.process("kubelet.service").is_some_and(|kubelet| {
            kubelet.answers(self.now) && (!kubelet.balanced || self.answers(machine, "kpush-haproxy.service"))
        })
    }

    /// Whether the machine's kubelet reports to the history that the cluster follows, and is let in.
    fn reports_here(&self, machine: &Machine) -> bool {
        self.kubelet_reports(machine) && !self.is_fork(machine) && !self.barred.contains(&machine.facts.hostname)
    }

    fn runs_pods(&self, machine: &Machine) -> bool {
        let socket = machine.process("kubelet.service").and_then(|kubelet| kubelet.socket.as_deref());
        self.kubelet_reports(machine) && self.runtime_answers(machine, socket)
    }

    fn runtime_answers(&self, machine: &Machine, socket: Option<&str>) -> bool {
        let chain: &[&str] = match socket.and_then(|socket| socket.rsplit('/').next()) {
            Some("containerd.sock") => &["containerd.service"],
            Some("cri-dockerd.sock") => &["cri-dockerd.service", "docker.service"],
            Some("criproxy.sock") => &["criproxy.service", "dockershim.service", "docker.service"],
            Some("dockershim.sock") => &["dockershim.service", "docker.service"],
            _ => &["docker.service"],
        };
        chain.iter().all(|unit| self.answers(machine, unit))
    }

    pub(super) fn is_out(&self, machine: &Machine) -> bool {
        let node = self.api.nodes.get(&machine.facts.hostname);
        machine.has_served
            && !self.departing.contains(&machine.facts.hostname)
            && (!self.runs_pods(machine) || node.is_some_and(|node| node.cordon == Some(Cordon::Kpush)))
    }

    pub(super) fn passes(&self, machine: &Machine, check: &Check) -> bool {
        let answers = |unit: &str| self.answers(machine, unit);
        match check {
            Check::Etcd => self.is_in_quorum(machine) || self.serves_alone(machine),
            Check::ApiServer { .. } => self.serves_api(machine),
            Check::Balancer => {
                let has_fork = || self.machines.values().any(|other| self.is_fork(other) && self.serves_api(other));
                answers("kpush-haproxy.service") && (self.has_api() || has_fork())
            }
            Check::KubeProxy => answers("kube-proxy.service"),
            Check::Docker => answers("docker.service"),
            Check::Login => {
                let has_shell = machine.users.get("root").is_none_or(|root| root.shell.as_deref() != Some("/missing"));
                has_shell && machine.files.get("/root/.ssh/authorized_keys").is_none_or(|file| !file.text.is_empty())
            }
            Check::NeedsNoReboot => !machine.files.contains_key("/run/reboot-required"),
            Check::Cri { socket, .. } => self.runtime_answers(machine, Some(socket)),
            Check::Http(url) if url.contains(":10248/") => answers("kubelet.service"),
            Check::Http(url) if url.contains(":10257/") => answers("kube-controller-manager.service"),
            Check::Http(url) if url.contains(":10259/") => answers("kube-scheduler.service"),
            Check::Http(url) if url.contains(":9099/") => answers("calico-node.service"),
            // A user's own service is named by the URL's last word.
            Check::Http(url) => answers(&format!("{}.service", url.rsplit('/').next().unwrap())),
            Check::Reach(peer) => !self
                .machines
                .values()
                .any(|other| other.facts.addresses.contains(&peer.ip()) && other.dropped_ports.contains(&peer.port())),
            Check::Resolves { name, address } => *name == address.to_string() || name == "floating.example",
            Check::Holds(address) => machine.facts.addresses.contains(address),
            Check::Vacant(address) => !self.machines.values().any(|it| it.on && it.facts.addresses.contains(address)),
            Check::Serves(url) if self.machines.values().any(|it| it.held_vip.map(vip::url).as_ref() == Some(url)) => {
                true
            }
            Check::Serves(url) => self.machines.iter().any(|(address, other)| {
                let address = bracketed(address);
                *url == format!("https://{address}:6443") && self.serves_api(other)
                    || *url == format!("https://{address}:{}", other.kubelet_port())
                        && self.answers(other, "kubelet.service")
            }),
            Check::Follows { kubelet, epoch } => self.machines.get(&kubelet.ip().to_string()).is_some_and(|other| {
                let joined = other.files.get(MEMBERSHIP_PATH).and_then(|file| serde_json::from_str(&file.text).ok());
                let said = joined.and_then(|joined: serde_json::Value| joined["epoch"].as_u64());
                other.kubelet_port() == kubelet.port()
                    && self.answers(other, "kubelet.service")
                    && said.unwrap_or(1) == *epoch
            }),
            Check::Runs { unit, version } => running_version(machine, unit).is_none_or(|said| said == version),
            Check::NetworkPod { .. } => self.faults.lacks_network_pods.as_ref() != Some(&machine.facts.hostname),
            Check::Snapshot { path, digest } => machine.snapshot_digest(path).as_ref() == Some(digest),
            Check::NoPod(name) => !self.has_daemon_pod(name, &machine.facts.hostname),
            Check::KeepsPods(kubelet) => {
                let mut published = pods::COMPONENTS.into_iter().filter(|it| machine.live_manifest(it).is_some());
                machine.kubelet_port() == kubelet.port()
                    && answers("kubelet.service")
                    && published.all(|it| answers(&pods::unit(it)))
            }
            Check::Sends(_) => true,
            Check::Received { family, port, .. } => {
                !machine.dropped_ports.contains(port) && self.faults.drops_family != Some(*family)
            }
            Check::Masquerades(family) => machine.masquerades.contains(family),
            Check::PackageLock => !machine.package_lock_held,
            Check::Command(command) => machine.files.contains_key(command.strip_prefix("test -e ").unwrap()),
        }
    }

    /// Whether the DaemonSet of this name selects the node.
    pub fn has_daemon_pod(&self, daemon_set: &str, node: &str) -> bool {
        let sets = self.api.objects.iter().filter(|(name, _)| name.kind == "DaemonSet.apps" && name.name == daemon_set);
        let mut selectors = sets.map(|(_, set)| &set.body["spec"]["template"]["spec"]["nodeSelector"]);
        let has = |(key, value): (&String, &serde_json::Value)| {
            self.api.nodes.get(node).is_some_and(|node| node.labels.get(key).is_some_and(|own| value == own))
        };
        selectors.any(|selector| selector.as_object().into_iter().flatten().all(has))
    }

    fn time(&self, at: Instant) -> String {
        format!("{:015}", (at - self.began).as_millis())
    }

    pub(super) fn health(&self, machine: &Machine, question: &HealthRequest) -> Health {
        let failed = question.checks.iter().filter(|check| !self.passes(machine, check));
        let said = |check: &Check| match check {
            Check::Vacant(_) => "a connection to it is answered",
            Check::PackageLock => "apt (pid 7) holds its lock",
            Check::Runs { unit, .. } => running_version(machine, unit).unwrap_or_default(),
            _ => "no answer",
        };
        let node = question.node.as_ref().map(|at| {
            let reached = match at.server.contains("127.0.0.1:6444") {
                true => self.passes(machine, &Check::Balancer),
                false => self.has_api() && !at.server.contains("//gone.example:"),
            };
            let node = self.api.nodes.get(at.name.as_str()).ok_or("not found");
            if reached { node.cloned() } else { Err("connection refused") }.map_err(str::to_owned)
        });
        Health {
            units: question.units.iter().map(|name| (name.clone(), self.unit_state(machine, name))).collect(),
            failures: failed.map(|check| (check.clone(), said(check).to_owned())).collect(),
            node,
            lease_renewed: None,
            boot: machine.boots.to_string(),
        }
    }

    fn unit_state(&self, machine: &Machine, name: &str) -> UnitState {
        let process = machine.own_process(name);
        let (active, sub) = machine.activity(name, self.now);
        let started = process.map(|process| self.time(process.since)).unwrap_or_default();
        let state = UnitState {
            active: active.to_owned(),
            sub: sub.to_owned(),
            disabled: machine.is_disabled(name),
            masked: machine.is_masked(name),
            invocation: started.clone(),
            restarts: process.map_or(0, |process| process.restarts),
            started,
            running: process.filter(|_| sub == "running").and_then(|process| process.program.clone()),
            ..UnitState::default()
        };
        match pods::component_of(name) {
            Some(component) => machine.describe_pod(component, state),
            None => state,
        }
    }
}

fn running_version<'a>(machine: &'a Machine, unit: &str) -> Option<&'a str> {
    let program = format!("/usr/local/bin/{}", unit.trim_end_matches(".service"));
    machine.process(unit)?.inputs.get(&program).map(|text| version_of(text))
}
