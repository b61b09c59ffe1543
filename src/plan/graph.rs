//! Builds the plan's graph, and tracks the turns that later ones must wait for. A turn waits only for earlier turns, so
//! the graph has no cycles.

use std::collections::{BTreeMap, BTreeSet};

use super::barriers::{Followed, Needs};
use super::diff::change::Change;
use super::diff::verify;
use super::record::RecordWriter;
use super::rollout::duty::Duty;
use super::{Action, ClusterView, HostAction, Part, Plan, RunOptions, Step, TargetHost, Turn};
use crate::components::versions::KUBERNETES;
use crate::error::Result;
use crate::names::{Blob, HostName};
use crate::playbook::{Ensure, Phase, Playbook};

/// A plan under construction. Turns are identified by their index in `plan.turns`.
#[derive(Default)]
pub struct Graph {
    pub plan: Plan,
    /// Plans the record's revisions, or is None when the run's playbooks need no cluster.
    pub record_writer: Option<RecordWriter>,
    /// The turns that fill each host's store, one after another.
    pub staged: BTreeMap<HostName, Vec<usize>>,
    /// The turns that give a master the kubelet and the images that its static pods wait for.
    pub before_pods: BTreeMap<HostName, BTreeSet<usize>>,
    /// The last turns of the latest rollout. Two rollouts never overlap.
    pub rolled: BTreeSet<usize>,
    /// The turns that every change waits for, such as those that write the keys and the record.
    pub prerequisites: BTreeSet<usize>,
    /// The turns that note etcd's first quorum in the record.
    pub founding: BTreeSet<usize>,
    /// The turns that a master must wait for before it joins etcd.
    pub members: BTreeSet<usize>,
    /// The turns that apply the network's manifest.
    pub network: BTreeSet<usize>,
    /// Every turn up to the end of the previous `Stage`.
    pub earlier_stages: Followed,
    /// The nodes that an earlier run left cordoned, and that a rollout uncordons before it takes another node out.
    pub uncordoned: BTreeSet<HostName>,
    /// The turns outside any batch that bring a duty back up. A rollout waits for them, as its guards may count on
    /// them.
    pub repairs: BTreeSet<usize>,
    /// Each host and playbook whose change is left for a later run.
    pub deferred: BTreeSet<(HostName, String)>,
    /// The hosts whose pool is held at a release of its own.
    pub held: BTreeSet<HostName>,
    /// The nodes that no rollout may uncordon, since they are in maintenance or between pools.
    pub kept_out: BTreeSet<HostName>,
    /// The nodes that change their pool. They get their labels and taints only while they are drained for that.
    pub changing_pool: BTreeSet<HostName>,
    /// For each node whose hooks the turns so far run, whether it is owed `after_ready` after them.
    pub owed_hooks: BTreeMap<HostName, bool>,
    /// The hosts that will have passed a gate for each duty, once the turns so far have run.
    gated: BTreeMap<Duty, BTreeSet<HostName>>,
    /// The latest turn of each host and playbook.
    turns: BTreeMap<(HostName, String), usize>,
    shared_needs: Needs,
}

impl Graph {
    pub fn note(&mut self, note: String) {
        if !self.plan.notes.contains(&note) {
            self.plan.notes.push(note);
        }
    }

    /// Notes a refusal as blocking the plan, so that the rest can still be planned and shown.
    pub fn unless_blocked<T>(&mut self, checked: Result<T>) -> Option<T> {
        let note = |error| self.plan.blockers.extend((!self.plan.blockers.contains(&error)).then_some(error));
        checked.map_err(note).ok()
    }

    /// How to get the data from before the latest upgrade, as a clause for an error.
    pub fn recovery_hint(&self) -> Option<String> {
        self.record_writer.as_ref()?.record.recovery_hint()
    }

    /// Lets `how` revise the record after the current prerequisites, and adds that revision to the prerequisites.
    pub fn revise(&mut self, how: impl FnOnce(&mut RecordWriter, &mut Plan, BTreeSet<usize>)) {
        if let Some(record_writer) = &mut self.record_writer {
            how(record_writer, &mut self.plan, self.prerequisites.clone());
            self.prerequisites.extend(&record_writer.latest);
        }
    }

    /// The hosts that will have passed a gate for `duty` once the turns so far have run.
    pub fn mended(&self, duty: Duty) -> impl Iterator<Item = &HostName> {
        self.gated.get(&duty).into_iter().flatten()
    }

    pub fn is_mended(&self, duty: Duty, host: &HostName) -> bool {
        self.gated.get(&duty).is_some_and(|hosts| hosts.contains(host))
    }

    pub fn turn_of(&self, host: &HostName, playbook: &str) -> Option<usize> {
        self.turns.get(&(host.clone(), playbook.to_owned())).copied()
    }

    /// What the next turn should need in place of `needs`, which many other turns may have too.
    pub fn needs_for(&mut self, needs: BTreeSet<usize>) -> BTreeSet<usize> {
        self.shared_needs.of_next(&mut self.plan, needs)
    }

    /// Adds the turns that put the artifacts of `changes` into the host's store and verify the programs' versions. Does
    /// nothing if the host has such turns already.
    pub fn stage(&mut self, cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change]) {
        let (mut seen, mut steps) = (BTreeSet::new(), Vec::new());
        // The control plane takes seconds to start, and what only the kubelet waits for can arrive meanwhile.
        let (early, late): (Vec<&Change>, Vec<&Change>) = changes
            .iter()
            .partition(|it| matches!(it.playbook.phase, Phase::Binaries | Phase::Etcd | Phase::ControlPlane));
        for change in early.into_iter().chain(late) {
            let lacking = change.blobs.iter().filter(|(blob, _)| !target.state.store.contains(&blob.digest));
            steps.extend(lacking.filter(|(blob, _)| seen.insert(&blob.digest)).map(|(blob, label)| {
                let reason = format!("{:.1} MB that the host does not have", blob.size as f64 / 1e6);
                let action = Action::Stage { blob: blob.clone(), label: label.clone() };
                Step::new(&change.playbook.name, Phase::Binaries, action, reason)
            }));
            steps.extend(verify::installed_by(cluster, target, change));
        }
        // Archives are loaded before any pull, which they may make needless.
        let mut last = Vec::from_iter(changes.iter().flat_map(|change| change.staging.clone()));
        last.sort_by_key(|step| matches!(step.action, Action::Host(HostAction::Pull(_))));
        steps.extend(last);
        let host = &target.member.name;
        if steps.is_empty() || self.staged.contains_key(host) {
            return;
        }
        // A new host gets a turn per playbook, so that each service can start as soon as its program arrives. A node
        // gets a single turn, so that nothing on it changes until it has every program.
        let mut ids: Vec<usize> = Vec::new();
        for steps in steps.chunk_by(|a, b| target.is_node() || a.playbook == b.playbook) {
            let (needs, parts) = (ids.last().copied().into_iter().collect(), vec![Part::plain(steps.to_vec())]);
            ids.push(self.plan.push(Turn { host: Some(host.clone()), needs, parts, ..Turn::default() }));
        }
        self.staged.insert(host.clone(), ids);
    }

    /// The turn after which the host has the change's artifacts, or None if no turn brings or verifies them.
    fn staging_for(&self, host: &HostName, change: &Change) -> Option<usize> {
        if !change.staging.is_empty() {
            return self.staged.get(host)?.last().copied();
        }
        let brings = |step: &Step| match &step.action {
            Action::Stage { blob: Blob { digest, .. }, .. } | Action::Host(HostAction::Verify { digest, .. }) => {
                change.blobs.iter().any(|(wanted, _)| wanted.digest == *digest)
            }
            _ => false,
        };
        self.staged.get(host)?.iter().copied().rfind(|id| self.plan.turns[*id].steps().any(brings))
    }

    /// Adds `turn`, which carries `changes`, and returns its index. The turn waits for the prerequisites, for its
    /// artifacts, and for the playbooks that its own come after.
    pub fn add_changes(
        &mut self,
        cluster: &ClusterView<'_>,
        target: &TargetHost<'_>,
        changes: &[Change],
        mut turn: Turn,
    ) -> usize {
        let host = &target.member.name;
        turn.needs.extend(self.needs_for(self.prerequisites.clone()));
        turn.follows.extend(self.earlier_stages.for_next(&mut self.plan));
        for change in changes {
            for duty in change.mends() {
                self.gated.entry(duty).or_default().insert(host.clone());
            }
            turn.needs.extend(self.staging_for(host, change));
            turn.needs.extend(change.playbook.pod().and(self.before_pods.get(host)).into_iter().flatten());
            self.predecessors(cluster, host, &change.playbook, &mut BTreeSet::new(), &mut turn.needs);
            // A retiring playbook goes first, since it may hold a port or a socket that its successor needs.
            let retired = target.retiring.iter().filter(|playbook| playbook.rollout() == change.playbook.rollout());
            turn.needs.extend(retired.filter_map(|playbook| self.turn_of(host, &playbook.name)));
        }
        let id = self.plan.push(turn);
        self.turns.extend(changes.iter().map(|change| ((host.clone(), change.playbook.name.clone()), id)));
        id
    }

    /// Adds to `needs` the turns of the playbooks that `playbook` comes after. Where one of them has no turn, its own
    /// predecessors are waited for instead.
    fn predecessors<'a>(
        &self,
        cluster: &ClusterView<'a>,
        host: &'a HostName,
        playbook: &'a Playbook,
        seen: &mut BTreeSet<(&'a HostName, &'a str)>,
        needs: &mut BTreeSet<usize>,
    ) {
        let here = playbook.after.iter().map(|name| (host, name));
        let on_masters = playbook
            .after_masters
            .iter()
            .flat_map(|name| cluster.masters().map(move |target| (&target.member.name, name)));
        for (host, name) in here.chain(on_masters) {
            let Some(earlier) = cluster.library.get(name).filter(|_| seen.insert((host, name))) else {
                continue;
            };
            if earlier.ensures(Ensure::EtcdMember) {
                needs.extend(&self.founding);
            }
            match self.turn_of(host, name) {
                Some(id) => drop(needs.insert(id)),
                None => self.predecessors(cluster, host, earlier, seen, needs),
            }
        }
    }

    /// Plans to record each artifact's new build as current once the `turns` that install it have succeeded. Returns
    /// the turns that write those revisions.
    pub fn passed<'a>(
        &mut self,
        cluster: &ClusterView<'_>,
        run: &RunOptions<'_>,
        turns: impl IntoIterator<Item = (usize, &'a Change)>,
    ) -> BTreeSet<usize> {
        let mut proofs: BTreeMap<&String, BTreeSet<usize>> = BTreeMap::new();
        for (id, change) in turns {
            // A held host that gets its own release proves nothing of the cluster's.
            let is_held = || self.plan.turns[id].host.as_ref().is_some_and(|name| self.held.contains(name));
            for artifact in change.swaps.iter().filter(|artifact| *artifact != KUBERNETES || !is_held()) {
                proofs.entry(artifact).or_default().insert(id);
            }
        }
        let Some(record_writer) = &mut self.record_writer else {
            return BTreeSet::new();
        };
        proofs
            .into_iter()
            .flat_map(|(artifact, ids)| record_writer.commit(cluster, run, &mut self.plan, artifact, ids))
            .collect()
    }
}

/// Makes each turn that reboots a host run alone on that host. One that reboots a master runs alone altogether, since any
/// turn may need the API or the record.
pub fn keep_clear_of_reboots(plan: &mut Plan) {
    for id in 0..plan.turns.len() {
        let reboots = plan.turns[id].steps().any(|step| matches!(step.action, Action::Reboot { .. }));
        let Some(host) = plan.turns[id].host.clone().filter(|_| reboots) else { continue };
        let is_master = plan.masters.contains(&host);
        for other in (0..plan.turns.len()).filter(|other| *other != id) {
            if is_master || plan.turns[other].host.as_ref() == Some(&host) {
                plan.turns[id.max(other)].follows.insert(id.min(other));
            }
        }
    }
}
