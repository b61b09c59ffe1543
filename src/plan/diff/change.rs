//! What one playbook must change on one host, in the pieces that a turn is assembled from, and the change that retires a
//! playbook. `converge` makes the one that brings a host up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::leftovers::Leftovers;
pub use super::leftovers::{Handover, is_sshd};
use super::{accounts, commands, disruption, login, units};
use crate::components::proxy::{self, Mode};
use crate::components::runtime::holds_containers;
use crate::names::Blob;
use crate::plan::etcd::EtcdStatus;
use crate::plan::rollout::duty::{self, Duties, Duty};
use crate::plan::{Action, ClusterView, Gate, HostAction, Shell, Step, TargetHost, Verb};
use crate::playbook::{Disruption, Origin, Playbook, Service};
use crate::probe::stamp::{Contents, Fingerprints, Stamp};

/// The steps that converge or retire one playbook on one host, and the facts that a rollout needs to schedule them.
pub struct Change {
    pub playbook: Arc<Playbook>,
    /// The steps that prepare for an undo and mark the stamp pending. When changes share a turn, the `begin` steps of
    /// all of them come first.
    pub begin: Vec<Step>,
    pub work: Vec<Step>,
    pub gate: Option<Gate>,
    /// The steps that mark the change as finished. They run once every gate of the turn has passed.
    pub seal: Vec<Step>,
    pub impact: Impact,
    /// What the playbook's units do for the cluster.
    pub duties: Duties,
    /// Whether the change stops one of the playbook's units while it is running.
    pub stops: bool,
    /// Whether the change writes or removes a file.
    pub writes: bool,
    /// Whether the change could lock kpush out, and so ends with a new login.
    pub risks_login: bool,
    /// The duties that the playbook's commands could disturb. A command may do anything, so these are all of the host's
    /// duties, or none if no command is due.
    pub exposed: Duties,
    /// What this change takes of the node, if the playbook asks for that and the change is more than bookkeeping.
    pub disruption: Option<Disruption>,
    /// The duties that the change takes down besides its own, by a reboot or as a new kubelet replaces static pods.
    pub downs: Duties,
    /// What an undo does beyond files and units: once the files are back, and last of all.
    pub undo_early: Vec<HostAction>,
    pub undo_late: Vec<HostAction>,
    /// The units that are new since the playbook last passed its gate. An undo returns them to their state before
    /// kpush.
    pub adopted: Vec<Handover>,
    /// The shared files in which kpush owns, or has owned, only a block.
    pub blocks: BTreeSet<String>,
    /// Whether the host has no stamp of the playbook yet.
    pub first: bool,
    /// The stamp's contents when the playbook last passed its gate, which an undo goes back to.
    pub good: Option<Contents>,
    /// The units that the change starts, restarts, reloads or stops.
    pub touched: Vec<(Verb, String)>,
    /// The artifacts that the change needs in the host's store, each with its label.
    pub blobs: Vec<(Blob, String)>,
    /// The image that the change's pod may lack, unless its pull is among `staging`.
    pub pulls: Option<String>,
    /// The steps that go into the host's staging, after its artifacts have arrived.
    pub staging: Vec<Step>,
    /// The names of the artifacts of which the host gets a new build.
    pub swaps: BTreeSet<String>,
    /// Whether the change removes a playbook that no longer applies to this host.
    pub retires: bool,
    /// Whether an earlier run began to change a playbook that had passed its gate, and did not finish.
    pub resumes: bool,
    pub etcd_status: EtcdStatus,
}

/// What a change interrupts on its host, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// Nothing that runs is stopped.
    None,
    /// The change stops something that is running but unhealthy.
    Broken,
    /// The change stops something that is serving.
    Serving,
}

/// Returns a function that turns an action and its reason into a step of `playbook`.
pub fn stepper<A: Into<Action>>(playbook: &Playbook) -> impl Fn((A, String)) -> Step {
    |(action, reason)| Step::new(&playbook.name, playbook.phase, action, reason)
}

pub fn stamp(playbook: &Playbook, stamp: Option<Stamp>, reason: &str) -> (HostAction, String) {
    let playbook = playbook.name.clone();
    (HostAction::Stamp { playbook, stamp: stamp.map(Arc::new) }, reason.to_owned())
}

pub(super) fn is_unit_file(path: &str) -> bool {
    path.contains("/systemd/system/")
}

impl Change {
    /// The change that removes everything that the playbook's stamp owns.
    pub fn retire(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Arc<Playbook>, old: &Stamp) -> Self {
        let leftovers = Leftovers::of(&old.owns, target, &Contents::default());
        let mut change = Self::empty(cluster, target, playbook, leftovers.touched());
        change.retires = true;

        // A host that is being wiped has no playbooks, and nothing may hold up its wipe.
        let stays = !target.playbooks.is_empty();
        old.owns.disrupts.filter(|_| stays).into_iter().for_each(|it| change.disrupt(cluster, target, it));

        let mut owing = old.owns.clone();
        owing.units.values_mut().for_each(|fingerprints| *fingerprints = Fingerprints::default());
        owing.owes_reboot = change.reboots();
        let removed = &leftovers.files | &leftovers.blocks;
        change.plan_undo(&owing, &removed, None);
        let begin = vec![stamp(playbook, Some(Stamp::pending(owing, change.good.clone())), "what is about to change")];
        let mut work = Vec::new();
        if holds_containers(playbook) {
            work.push((
                HostAction::Purge(playbook.name.clone()),
                "nothing else would stop the kubelet's containers in it".to_owned(),
            ));
        }
        work.extend(leftovers.actions(playbook, "this host no longer has the playbook"));
        // A host that is being wiped loses kube-proxy's rules with its pods. But only kube-proxy can remove those of
        // IPVS, so this goes between its stop and the removal of its program.
        if proxy::is_its(playbook) && (stays || Mode::on(target.state) == Some(Mode::Ipvs)) {
            let stops = work.iter().take_while(|(action, _)| matches!(action, HostAction::Unit(..))).count();
            let reason = "they would send Services' traffic to pods that are long gone".to_owned();
            work.insert(stops, (HostAction::DropServiceRules, reason));
        }
        if leftovers.files.iter().any(|path| is_unit_file(path)) {
            work.push((HostAction::DaemonReload, "a unit file has gone".to_owned()));
        }
        work.extend(leftovers.give_back());
        for (shell, reason) in commands::for_removed(&old.owns, &removed, &[]) {
            change.expose(duty::of_host(cluster, target), Duty::Node.is_served(cluster, target) || !target.is_node());
            work.push((HostAction::Run(Shell { may_fail: !stays, ..shell }), reason));
        }
        let released = accounts::back_to(&accounts::unclaimed(&old.owns, target), &Contents::default(), stays);
        let mut seal =
            Vec::from_iter(released.into_iter().map(|it| (it, "this host no longer has the playbook".to_owned())));
        seal.push(stamp(playbook, None, "nothing of the playbook is left"));
        let mut change = change.with_steps(target, removed, BTreeSet::new(), begin, work, seal);
        if change.reboots() {
            change.work.extend(disruption::reboot_steps(cluster, target, playbook));
        }
        change
    }

    /// Notes what an undo does beyond files and units, given the contents of the pending stamp.
    pub(super) fn plan_undo(&mut self, owing: &Contents, changed: &BTreeSet<String>, old_packages: Option<HostAction>) {
        let back = accounts::back_to(owing, &self.good.clone().unwrap_or_default(), false);
        let is_late = |it: &HostAction| matches!(it, HostAction::DropUser { .. } | HostAction::DropDirectory(_));
        (self.undo_late, self.undo_early) = back.into_iter().partition(is_late);
        self.undo_early.extend(old_packages);
        self.undo_early
            .extend(commands::for_undo(self.good.as_ref(), owing, |it| self.resumes || changed.contains(it)));
    }

    /// Uses the stamps that an earlier host's steps have alike. `latest` has them by playbook and by the step's reason.
    pub fn share_stamps(&mut self, latest: &mut BTreeMap<(String, String), Arc<Stamp>>) {
        for step in self.begin.iter_mut().chain(&mut self.work).chain(&mut self.seal) {
            if let Action::Host(HostAction::Stamp { playbook, stamp: Some(stamp) }) = &mut step.action {
                match latest.entry((playbook.clone(), step.reason.clone())).or_insert_with(|| Arc::clone(stamp)) {
                    known if known == stamp => *stamp = Arc::clone(known),
                    known => *known = Arc::clone(stamp),
                }
            }
        }
    }

    pub fn retires_balancer(&self) -> bool {
        self.retires && self.playbook.gate.check == Some(Service::Balancer)
    }

    /// The duties that are known to be served once this change has passed its gate.
    pub fn mends(&self) -> impl Iterator<Item = Duty> {
        // The gate of a playbook that merely asks for a drain says nothing of the node.
        let only_disrupts = self.playbook.disrupts.is_some() && self.playbook.origin == Origin::User;
        self.duties.iter().copied().filter(move |_| self.gate.is_some() && !only_disrupts)
    }

    /// Notes that commands may disturb `duties`, and raises the impact to match. `well` is whether the host is healthy.
    pub(super) fn expose(&mut self, duties: Duties, well: bool) {
        if !duties.is_empty() {
            self.impact = self.impact.max(if well { Impact::Serving } else { Impact::Broken });
        }
        self.exposed = duties;
    }

    /// A change with no steps yet, filled in from the host's stamp and the `touched` units.
    pub fn empty(
        cluster: &ClusterView<'_>,
        target: &TargetHost<'_>,
        playbook: &Arc<Playbook>,
        touched: Vec<(Verb, String)>,
    ) -> Self {
        let (old, duties) = (target.state.stamps.get(&playbook.name), duty::of(playbook, target));
        let impact = units::impact(cluster, target, playbook, &duties, &touched);
        let versions = old.into_iter().flat_map(|stamp| stamp.last_good.iter().chain([&stamp.owns]));
        Self {
            playbook: playbook.clone(),
            begin: Vec::new(),
            work: Vec::new(),
            gate: None,
            seal: Vec::new(),
            impact,
            duties,
            stops: impact != Impact::None,
            writes: false,
            risks_login: false,
            exposed: Duties::new(),
            disruption: None,
            downs: Duties::new(),
            undo_early: Vec::new(),
            undo_late: Vec::new(),
            adopted: Vec::new(),
            blocks: versions.flat_map(|owns| &owns.blocks - &owns.files).collect(),
            first: old.is_none(),
            good: old.and_then(Stamp::good).cloned(),
            touched,
            blobs: Vec::new(),
            pulls: None,
            staging: Vec::new(),
            swaps: BTreeSet::new(),
            retires: false,
            resumes: old.is_some_and(|stamp| stamp.pending && stamp.last_good.is_some()),
            etcd_status: EtcdStatus::Member,
        }
    }

    /// Fills in the steps. If there are `begin` steps, a `Keep` of the `changed` paths and new `units` goes before
    /// them.
    pub(super) fn with_steps(
        mut self,
        target: &TargetHost<'_>,
        changed: BTreeSet<String>,
        units: BTreeSet<String>,
        mut begin: Vec<(HostAction, String)>,
        work: Vec<(HostAction, String)>,
        seal: Vec<(HostAction, String)>,
    ) -> Self {
        self.writes = !changed.is_empty();
        self.work = work.into_iter().map(stepper(&self.playbook)).collect();
        // A host that is being wiped has no playbooks, and nothing may hold up its wipe.
        let login = login::gate(&self.playbook, &changed, &self.work).filter(|_| !target.playbooks.is_empty());
        self.risks_login = login.is_some();
        self.work.extend(login);
        if !begin.is_empty() {
            let playbook = self.playbook.name.clone();
            let keep = HostAction::Keep { playbook, paths: changed, afresh: !self.resumes, units };
            begin.insert(0, (keep, "what an undo would put back".to_owned()));
        }
        let steps = |actions: Vec<(HostAction, String)>| actions.into_iter().map(stepper(&self.playbook)).collect();
        (self.begin, self.seal) = (steps(begin), steps(seal));
        self
    }
}
