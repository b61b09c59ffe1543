//! Probes every host once, and asks a healthy master about the cluster. A host that does not answer is unknown, never
//! empty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use time::OffsetDateTime;
use tokio::time::Instant;

use super::{distrust, hosts_block};
use crate::components::kubelet;
use crate::components::{network, pods, runtime};
use crate::error::{Error, Kind, Result};
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{ByHost, Host, HostId, Inventory, MASTERS, Role};
use crate::kubeadm;
use crate::names::HostName;
use crate::pki::expiry::{self, ROTATED_PATH};
use crate::pki::keys::Keys;
use crate::plan::operations::backups;
use crate::plan::{Scope, preflight};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, HELM_PLAYBOOK, Playbook, TOKENS_PATH, supplied};
use crate::probe::cluster::{ClusterState, Question};
use crate::probe::health::Check;
use crate::probe::{
    BALANCER_PATHS, ETCD_BOOTSTRAP_PATH, HostState, KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, Request, STAMPS_FOLDER,
    reboot, vip,
};
use crate::project::Project;
use crate::state::approval;
use crate::state::history::{self, Side};
use crate::state::other_installers::TRACES;
use crate::state::record::Record;
use crate::state::stored::{EPOCH_PROOF_PATH, StoredState, record_on};
use crate::state::{Member, backup_secrets, encryption, identify_each};

/// Whether the probe runs the `check` of each command in the user's playbooks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Commands {
    #[default]
    Check,
    Skip,
}

/// What one probe of all the inventory's hosts found.
pub struct ProbeResults {
    /// The state of each of the inventory's hosts, or None where it did not answer or is left out.
    pub states: ByHost<Option<HostState>>,
    /// The hosts that did not answer or are left out, each with what went wrong.
    pub silent: Vec<(HostId, Error)>,
    /// The hosts that answered but could not be probed, as with a changed host key or no systemd. They stop the run.
    refused: Vec<(HostId, Error)>,
    /// For each host, how long after the probe began its answer came.
    pub answered_after: ByHost<Duration>,
    pub stored: StoredState,
    /// The masters, grouped by the history that they hold.
    pub sides: Vec<Side>,
    /// kpush's own files that are damaged, each with its host. They count as missing.
    pub damaged: Vec<(HostId, &'static str)>,
    /// The workers among `silent` that did answer, with something that cannot be believed.
    pub distrusted: Vec<HostId>,
    /// The hosts among `silent` that are in maintenance, each with whether it answered.
    pub in_maintenance: BTreeMap<HostId, bool>,
    has_heard_a_master: bool,
}

impl ProbeResults {
    /// Probes every host. Fails if none answers, or if one refuses the probe, as with a changed host key.
    pub async fn take(
        project: &Project,
        fleet: &impl HostReader,
        scope: &Scope,
        commands: Commands,
        events: &Events,
    ) -> Result<Self> {
        let probed = Self::take_for_preflight(project, fleet, scope, commands, events).await?;
        Error::all(probed.refusals()).map(|()| probed)
    }

    /// Probes like `take`, and leaves out the hosts that are in maintenance.
    pub async fn take_serving(
        project: &Project,
        fleet: &impl HostReader,
        scope: &Scope,
        events: &Events,
    ) -> Result<Self> {
        let mut probed = Self::take(project, fleet, scope, Commands::Skip, events).await?;
        probed.spare_maintenance(&project.inventory, |_| false);
        Ok(probed)
    }

    /// Probes like `take`, but leaves `refusals` for the caller to report together with the preflight findings.
    pub async fn take_for_preflight(
        project: &Project,
        fleet: &impl HostReader,
        scope: &Scope,
        commands: Commands,
        events: &Events,
    ) -> Result<Self> {
        let began = Instant::now();
        events.status("probing");
        let probes = project.playbooks.of(&project.inventory.hosts).map(async |(host, playbooks)| {
            let mut request = request(&project.inventory, host, playbooks, scope, commands);
            hosts_block::narrow(project, scope, host, &mut request);
            let answer = fleet.probe(host.id(), &request).await;
            (host.id(), answer.map_err(|error| error.at(host.label())), began.elapsed())
        });
        let (mut answers, mut errors) = (join_all(probes).await, Vec::new());
        let by_host = project.playbooks.of(&project.inventory.hosts).zip(&mut answers);
        let by_host = by_host.map(|((host, _), (_, answer, _))| (host, answer));
        hosts_block::complete(fleet, by_host.collect()).await;
        let answered_after = answers.iter().map(|(id, _, elapsed)| (*id, *elapsed)).collect();
        let state = |(id, answer, _): (HostId, Result<HostState>, _)| {
            (id, answer.map_err(|error| errors.push((id, error))).ok())
        };
        let states: ByHost<Option<HostState>> = answers.into_iter().map(state).collect();
        let has_heard_a_master =
            states.of(&project.inventory.hosts).any(|(host, state)| host.role == Role::Master && state.is_some());
        let (silent, refused) = errors.into_iter().partition(|(_, error)| error.kind == Kind::Unreachable);
        let (stored, sides, damaged, distrusted, in_maintenance) = Default::default();
        let mut probed = Self {
            states,
            silent,
            refused,
            answered_after,
            stored,
            sides,
            damaged,
            distrusted,
            in_maintenance,
            has_heard_a_master,
        };
        if probed.states.values().all(Option::is_none) {
            Error::all(probed.failures())?;
        }
        for (id, state) in probed.states.iter_mut() {
            let paths = state.iter_mut().flat_map(distrust::drop_damaged_copies);
            probed.damaged.extend(paths.map(|path| (id, path)));
        }
        match StoredState::gather(&project.inventory, &probed.states, u64::MAX) {
            Ok(stored) => probed.stored = stored,
            Err(error) => Error::all(probed.refusals().into_iter().chain([error]))?,
        }
        probed.leave_out_distrusted(&project.inventory);
        probed.sides = history::sides(&project.inventory, &probed.states);
        Ok(probed)
    }

    /// Leaves out each worker that refused the probe, contradicts the record or cannot join, so that a bad worker
    /// cannot stop the run for other hosts. Also drops the damaged membership files of recorded hosts.
    fn leave_out_distrusted(&mut self, inventory: &Inventory) {
        let hosts = &inventory.hosts;
        let Some(record) = &self.stored.record else { return };
        // A master in maintenance may be in the middle of a new installation, so it is left out as a worker is.
        let may_be_left_out = |host: &Host| {
            distrust::may_be_left_out(record, host)
                || record.name_of(host).is_some_and(|it| record.maintenance.contains(it))
        };
        let mut left_out = Vec::from_iter(self.refused.extract_if(.., |(id, _)| may_be_left_out(inventory.host(*id))));
        for host in hosts {
            let (id, slot) = (host.id(), &mut self.states[host.id()]);
            let Some((name, state)) = record.name_of(host).zip(slot.as_mut()) else { continue };
            self.damaged.extend(distrust::drop_damaged_membership(state).map(|path| (id, path)));
            if let (Role::Worker, Err(error)) = (host.role, distrust::check_worker(record, hosts, name, state)) {
                left_out.push((id, error.at(host.label())));
                *slot = None;
            }
        }
        for host in hosts.iter().filter(|host| record.founded && host.role == Role::Worker) {
            let slot = &mut self.states[host.id()];
            let fault =
                slot.as_ref().and_then(|state| distrust::check_newcomer(&self.stored, inventory, host, state).err());
            if let Some(error) = fault {
                left_out.push((host.id(), error.at(host.label())));
                *slot = None;
            }
        }
        self.distrusted.extend(left_out.iter().map(|(id, _)| id));
        self.silent.extend(left_out);
    }

    /// Fails if the masters disagree about the cluster's history. It is for commands that have no `--discard` to
    /// resolve that.
    pub fn check_agreement(&self) -> Result<()> {
        let rivals = history::rivals(&self.sides);
        if rivals.is_empty() { Ok(()) } else { Err(history::disagreement(&rivals)) }
    }

    /// The listed masters that did not answer and that the record lacks. They may hold a history that it does not know.
    pub fn unrecorded_masters(&self, inventory: &Inventory) -> Vec<String> {
        let silent = self.silent.iter().map(|(id, _)| inventory.host(*id));
        let is_recorded = |host: &Host| self.stored.record.as_ref().is_some_and(|it| it.name_of(host).is_some());
        silent.filter(|host| host.role == Role::Master && !is_recorded(host)).map(Host::label).collect()
    }

    /// Treats a worker, or a machine that is not in the cluster, as one that did not answer, for this reason.
    pub fn leave_out(&mut self, id: HostId, error: Error) {
        self.states[id] = None;
        self.distrusted.push(id);
        self.silent.push((id, error));
    }

    /// Treats a host as one that did not answer, and forgets whatever else is wrong with it.
    pub(super) fn leave_in_maintenance(&mut self, id: HostId, why: Error) {
        self.in_maintenance.insert(id, self.states[id].take().is_some());
        self.silent.retain(|(other, _)| *other != id);
        self.damaged.retain(|(other, _)| *other != id);
        self.distrusted.retain(|other| *other != id);
        self.silent.push((id, why));
    }

    fn failures(&self) -> Vec<Error> {
        self.refused.iter().chain(&self.silent).map(|(_, error)| error.clone()).collect()
    }

    /// The errors of the hosts that refused the probe, and then of those that did not answer. Empty if none refused.
    pub fn refusals(&self) -> Vec<Error> {
        if self.refused.is_empty() { Vec::new() } else { self.failures() }
    }

    pub fn master_refused(&self, inventory: &Inventory) -> bool {
        self.refused.iter().any(|(id, _)| inventory.host(*id).role == Role::Master)
    }

    /// The keys and the record, for a command that needs the cluster to exist.
    pub fn existing(&self) -> Result<(&Keys, &Record)> {
        self.stored.keys.as_ref().zip(self.stored.record.as_ref()).ok_or_else(|| {
            self.with_causes(match self.damaged.first() {
                Some((_, path)) => {
                    Error::failed(format!("{path} is damaged, and no master that answered has it whole"))
                        .help("bring back a master that has it, or use `kpush restore`")
                }
                None if !self.has_heard_a_master => {
                    Error::failed("no master answered").help("bring one back, or correct its address in the inventory")
                }
                None => Error::failed("no master that answered has a cluster").help("`kpush up` installs one"),
            })
        })
    }

    /// Warnings about the authorities and certificates that expire soon.
    pub fn expiry_warnings(&self, members: &[Member<'_>], now: OffsetDateTime) -> Vec<String> {
        let hosts = members.iter().filter_map(|member| Some((member.name.as_str(), member.state?)));
        self.stored.keys.as_ref().map(|keys| expiry::warnings(keys, hosts, now)).unwrap_or_default()
    }

    /// Explains a planner's refusal. The planner counts a master that the inventory lacks as down, so its own advice,
    /// to bring that master back, would lead nowhere.
    pub fn explain_refusal(&self, inventory: &Inventory, leaving: &BTreeSet<HostName>, error: Error) -> Error {
        let error = self.with_causes(error);
        let Some(record) = &self.stored.record else { return error };
        let (members, _) = identify_each(inventory, &self.states, Some(record));
        let listed = BTreeSet::from_iter(members.iter().map(|member| &member.name));
        let mut masters = record.masters().map(|(name, _)| name);
        let Some(name) = masters.find(|name| !listed.contains(name) && !leaving.contains(*name)) else { return error };
        let otherwise = error.help.as_ref().map(|help| format!("; if this remains, {help}")).unwrap_or_default();
        // Nobody can list a machine again. Several that are lost may have to leave together, for the rest to be a majority.
        let is_lost = |name: &&str| {
            inventory.machines.contains_key(MASTERS)
                && inventory.cluster.machine_index(MASTERS, name).is_some()
                && inventory.made.keys().all(|made| made.as_str() != *name)
        };
        if is_lost(&name.as_str()) {
            let lost = Vec::from_iter(record.masters().map(|(name, _)| name.as_str()).filter(is_lost));
            let replace = if lost.len() == 1 { format!("`kpush replace {name}` or ") } else { String::new() };
            let (listed, words) = (lost.join(", "), lost.join(" "));
            return error.evidence(format!("masters.machines no longer lists {listed}")).help(format!(
                "for what is gone for good, run {replace}`kpush remove-node --dead {words}`{otherwise}"
            ));
        }
        error.evidence(format!("the master {name} is not in the inventory, so kpush cannot count on it")).help(format!(
            "{name} must be accounted for: list it again, update a stale checkout, or run `kpush remove-node {name}`{otherwise}"
        ))
    }

    /// Adds to `error`, as evidence, why up to ten hosts did not answer, since that is often its cause. A host that was
    /// left out may have a remedy of its own, which is added to the help.
    pub fn with_causes(&self, mut error: Error) -> Error {
        let mut left_out = self.silent.iter().filter(|(id, _)| self.distrusted.contains(id));
        if let Some((own, more)) = error.help.as_mut().zip(left_out.find_map(|(_, cause)| cause.help.as_ref())) {
            *own += &format!("; for a host that was left out, {more}");
        }
        self.silent.iter().take(10).fold(error, |error, (_, cause)| error.evidence(&cause.message))
    }

    /// The masters that pass `check`, except any that missed the last restore.
    fn masters_passing<'a>(&'a self, inventory: &'a Inventory, check: &'a Check) -> impl Iterator<Item = HostId> + 'a {
        let hosts = self.states.of(&inventory.hosts).map(|(host, value)| (host.id(), (host, value)));
        let passing = hosts.filter(|(_, (host, state))| {
            host.role == Role::Master
                && state.as_ref().is_some_and(|state| state.health.passes(check) && !self.stored.supersedes(state))
        });
        passing.map(|(id, _)| id)
    }

    /// The masters whose API server is ready, and then those of which only etcd is.
    pub fn able_masters(&self, inventory: &Inventory) -> Vec<HostId> {
        let api_server = Check::api_server(&Release::of(&inventory.cluster.kubernetes));
        let mut able = Vec::from_iter(self.masters_passing(inventory, &api_server));
        // Where masters disagree, prefer one that holds the record that this run goes by.
        let lags =
            |id: &HostId| self.states[*id].as_ref().and_then(|state| record_on(state).ok()?) != self.stored.record;
        if self.sides.len() > 1 {
            able.sort_by_key(lags);
        }
        let others = Vec::from_iter(self.masters_passing(inventory, &Check::Etcd).filter(|id| !able.contains(id)));
        [able, others].concat()
    }

    /// The master to ask first: one whose API server is ready, or else one whose etcd is.
    pub fn best_master(&self, inventory: &Inventory) -> Option<HostId> {
        self.able_masters(inventory).first().copied()
    }

    /// Reads the cluster's state from one master after another, until both etcd and the API have answered. What no
    /// master could tell stays unknown.
    pub async fn cluster(&self, inventory: &Inventory, fleet: &impl ClusterReader) -> ClusterState {
        self.ask(inventory, fleet, &Question::default()).await
    }

    /// Like `cluster`, with all of kpush's objects and releases. `writers` also asks who wrote each field.
    pub async fn cluster_with_addons(
        &self,
        inventory: &Inventory,
        fleet: &impl ClusterReader,
        writers: bool,
    ) -> ClusterState {
        let has_helm = self.states.values().flatten().any(|state| state.stamps.contains_key(HELM_PLAYBOOK));
        let question = Question {
            more_kinds: self.stored.record.as_ref().map(|record| record.kinds.clone()).unwrap_or_default(),
            writers: writers && Release::of(&inventory.cluster.kubernetes).server_side_apply,
            releases: has_helm || inventory.addons.charts().next().is_some(),
        };
        let mut cluster = self.ask(inventory, fleet, &question).await;
        if let Some((api, master)) = cluster.api.as_mut().zip(cluster.master) {
            super::objects::list_unread(fleet, master, api).await;
        }
        cluster
    }

    async fn ask(&self, inventory: &Inventory, fleet: &impl ClusterReader, question: &Question) -> ClusterState {
        let mut cluster = ClusterState::default();
        for master in self.able_masters(inventory) {
            let Ok(seen) = fleet.observe(master, question).await else { continue };
            if cluster.etcd.is_none() {
                (cluster.etcd, cluster.alarms) = (seen.etcd, seen.alarms);
            }
            if cluster.api.is_none() && seen.api.is_some() {
                (cluster.api, cluster.master) = (seen.api, Some(master));
            }
            if cluster.etcd.is_some() && cluster.api.is_some() {
                break;
            }
        }
        cluster
    }
}

fn request(
    inventory: &Inventory,
    host: &Host,
    playbooks: &[Arc<Playbook>],
    scope: &Scope,
    commands: Commands,
) -> Request {
    let release = Release::of(&inventory.cluster.kubernetes);
    // A host may have run any pod network before, so the probe must recognise the interfaces of all of them.
    let mut request = Request {
        pod_links: network::all().flat_map(|engine| engine.links()).copied().collect(),
        tunnels: network::all().flat_map(|engine| engine.tunnels()).copied().collect(),
        ..Request::default()
    };
    request.files.extend(
        TRACES
            .into_iter()
            .chain([MEMBERSHIP_PATH, STAMPS_FOLDER, EPOCH_PROOF_PATH, reboot::PATH, approval::PATH])
            .chain(BALANCER_PATHS)
            .chain(kubeadm::PATHS)
            .chain([kubelet::KUBEADM_DROP_IN])
            .map(str::to_owned),
    );
    if host.role == Role::Master {
        // The safety checks need the masters' files and health, so those are read whatever the scope.
        request.files.extend([RECORD_PATH, KEYS_PATH, ETCD_BOOTSTRAP_PATH].map(str::to_owned));
        request
            .files
            .extend([backups::INDEX_PATH, backup_secrets::PATH, encryption::PATH, TOKENS_PATH].map(str::to_owned));
        request.health.checks.extend([Check::Etcd, Check::api_server(&release)]);
        request.health.units.extend(["kube-apiserver.service", "kube-apiserver.pod"].map(str::to_owned));
        // Static pods need these two, which the scope may leave out.
        let runs_pods =
            |playbook: &&Arc<Playbook>| playbook.ensures(Ensure::Node) || runtime::holds_containers(playbook);
        for playbook in playbooks.iter().filter(runs_pods).filter(|_| pods::are_wanted(inventory)) {
            request.health.units.extend(playbook.units.iter().map(|unit| unit.name.clone()));
            request.health.checks.extend(Check::of_gate(&playbook.gate, &release));
        }
        request.files.insert(backups::FAILURES_PATH.to_owned());
        request.health.units.insert(backups::TIMER_SERVICE.to_owned());
        request.files.extend([vip::RUNNING_PATH, vip::UNIT_PATH, vip::CONFIG_PATH].map(str::to_owned));
        request.files.extend(kubeadm::KEY_PATHS.map(str::to_owned));
        request.etcd = true;
    }
    request.commands.extend(host.runtime_handlers.values().map(|handler| handler.binary.clone()));
    let selected = scope.has_host(host, host.name.as_ref());
    let mut in_scope = Vec::new();
    for playbook in playbooks {
        for program in &playbook.artifacts {
            if supplied(inventory, &program.artifact) {
                request.programs.insert(program.path.clone());
            } else {
                request.commands.extend([program.path.clone(), program.file().to_owned()]);
            }
        }
        // A host with no name may turn out to be one that --limit names.
        if !scope.has_playbook(playbook) || (!selected && host.name.is_some()) {
            continue;
        }
        in_scope.push(Arc::clone(playbook));
        for file in &playbook.files {
            match file.block {
                true => request.blocks.insert((file.path.clone(), playbook.name.clone())),
                false => request.files.insert(file.path.clone()),
            };
        }
        request.files.extend(playbook.ensures(Ensure::Node).then(|| ROTATED_PATH.to_owned()));
        request.files.extend(playbook.directories.iter().map(|directory| directory.path.clone()));
        request.users.extend(playbook.users.iter().map(|user| user.name.clone()));
        request.health.units.extend(playbook.masked.iter().cloned());
        request.modules.extend(playbook.modules.iter().cloned());
        request.sysctls.extend(playbook.sysctls.keys().cloned());
        for package in &playbook.packages {
            request.commands.extend(package.program.clone());
            request.packages.extend(package.apt.iter().chain(&package.dnf).cloned());
        }
        request.health.units.extend(playbook.units.iter().map(|unit| unit.name.clone()));
        // Drop-ins are checked only for units that kpush writes. The host's own units are the operator's to change.
        request.drop_ins.extend(playbook.defined_units().map(|unit| unit.name.clone()));
        request.health.checks.extend(Check::of_gate(&playbook.gate, &release));
        if playbook.ensures(Ensure::PodRoutes) {
            request.health.checks.extend(inventory.network.families().iter().map(Check::Masquerades));
        }
        if commands == Commands::Check {
            // A template's check can run only once it has been rendered, which takes this probe's answer.
            let literal = playbook.commands.iter().filter(|command| !command.is_template());
            request.health.checks.extend(literal.filter_map(|command| command.check.clone()).map(Check::Command));
        }
    }
    request.conditions = preflight::preflight_request(inventory, host, &in_scope);
    // Preflight compares clocks and machine ids across all hosts, so read them outside --limit too.
    if !selected {
        request.conditions.get_or_insert_default();
    }
    request
}
