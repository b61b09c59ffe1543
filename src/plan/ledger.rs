//! The record's revisions during a run. Each goes to every master before anything rests on it.

use std::collections::BTreeSet;

use super::step::{Action, ApiAction, HostAction, Part, Plan, Step, Turn};
use super::{Edit, Intent, Scene, recovery};
use crate::compile::{Content, Visibility};
use crate::error::{Error, Result};
use crate::names::HostName;
use crate::observe::health::Check;
use crate::observe::{KEYS_PATH, RECORD_PATH, to_stored};
use crate::playbook::{Phase, Service};
use crate::settle::Settled;
use crate::settle::memory::record_on;
use crate::settle::record::Record;
use crate::settle::versions::{ETCD, KUBERNETES, Move};

pub struct Ledger {
    pub record: Record,
    /// The turns that write the latest revision.
    pub latest: BTreeSet<usize>,
    /// Those that have not passed a canary yet.
    moves: Vec<Move>,
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("record", Phase::Pki, action, reason)
}

fn write(path: &'static str, text: String, reason: &str) -> Step {
    let content = Content { text: text.into(), visibility: Visibility::Generated };
    step(HostAction::Record { path, content }, reason)
}

impl Ledger {
    /// Brings every master's keys and record up to date, and notes the upgrades that are about to begin.
    pub fn open(scene: &Scene<'_>, settled: &Settled, plan: &mut Plan, needs: &BTreeSet<usize>) -> Result<Self> {
        let mut ledger = Self { record: settled.record.clone(), latest: BTreeSet::new(), moves: settled.moves.clone() };
        let keys = to_stored(&settled.keys);
        for site in scene.masters() {
            let mut steps = recovery::stop_superseded(scene, site, &ledger.record);
            let disrupts = !steps.is_empty();
            if !site.state.files.contains_key(KEYS_PATH) {
                steps.push(write(KEYS_PATH, keys.clone(), "this master does not have the cluster's keys"));
            }
            match record_on(site.state)? {
                Some(old) if old == ledger.record => {}
                old => {
                    steps.push(write(RECORD_PATH, to_stored(&ledger.record), &difference(old.as_ref(), &ledger.record)))
                }
            }
            if !steps.is_empty() {
                ledger.latest.insert(plan.push(Turn {
                    host: Some(site.member.name.clone()),
                    needs: needs.clone(),
                    parts: vec![Part::plain(steps)],
                    disrupts,
                    ..Turn::default()
                }));
            }
        }
        for step in &settled.moves {
            ledger.attempt(scene, plan, step)?;
        }
        Ok(ledger)
    }

    fn attempt(&mut self, scene: &Scene<'_>, plan: &mut Plan, step: &Move) -> Result<()> {
        // An attempt is what a rollback leaves, so a stopped rollback that noted one would turn round.
        if scene.intent == Intent::Rollback {
            return Ok(());
        }
        let name = &step.name;
        let noted = self
            .record
            .components
            .get(name)
            .and_then(|component| component.attempt.as_ref())
            .is_some_and(|attempt| !attempt.differs_from(&step.to));
        // Once the new release has run somewhere, a new snapshot would replace the one from before it.
        if noted && scene.members.iter().any(|member| member.has_any_of(&step.to)) {
            return Ok(());
        }
        let mut needs = BTreeSet::new();
        if name == KUBERNETES || name == ETCD {
            let path = format!("/var/lib/kpush/snapshots/before-{name}-{}.db", step.to.label().replace(':', "-"));
            match scene.masters().find(|site| site.state.health.passes(&Check::Etcd)) {
                Some(site) => {
                    self.record.snapshot = Some(format!("{}:{path}", site.member.name));
                    needs.insert(plan.push(Turn {
                        host: Some(site.member.name.clone()),
                        parts: vec![Part::plain(vec![self::step(
                            HostAction::Snapshot(path),
                            &format!("{name} is about to change"),
                        )])],
                        ..Turn::default()
                    }));
                }
                None if step.changes_stored_data() => {
                    return Err(Error::failed(format!(
                        "{name} cannot be upgraded without a snapshot, and etcd has no quorum"
                    ))
                    .help("put the old version back in the inventory, and mend the cluster with `kpush up` first"));
                }
                None => {}
            }
        }
        if let Some(component) = self.record.components.get_mut(name) {
            component.attempt = Some(step.to.clone());
        }
        self.revise(
            scene,
            plan,
            needs,
            &format!("{name} begins its move from {} to {}", step.from.label(), step.to.label()),
        );
        Ok(())
    }

    pub fn found(&mut self, scene: &Scene<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        self.record.founded = true;
        self.revise(scene, plan, needs, "etcd has had its first quorum");
    }

    pub fn checked(&mut self, scene: &Scene<'_>, plan: &mut Plan, trial: usize, hosts: &[HostName]) {
        self.record.unchecked.retain(|name| !hosts.contains(name));
        self.revise(scene, plan, BTreeSet::from([trial]), "the pod network has passed its test");
    }

    pub fn begin_removal(&mut self, scene: &Scene<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        let fresh = scene.departures.iter().filter(|departure| departure.recorded.is_some() && !departure.begun);
        let names: Vec<&str> = fresh.clone().map(|departure| departure.name.as_str()).collect();
        if !names.is_empty() {
            self.record.leaving.extend(fresh.map(|departure| departure.name.clone()));
            self.revise(scene, plan, needs, &format!("the removal of {} begins", names.join(", ")));
        }
    }

    /// Only now are the hosts' pod ranges free for others.
    pub fn end_removal(&mut self, scene: &Scene<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        let gone = std::mem::take(&mut self.record.leaving);
        if !gone.is_empty() {
            let reason = format!(
                "the cluster no longer has {}",
                Vec::from_iter(gone.iter().map(|name| name.as_str())).join(", ")
            );
            self.record.hosts.retain(|name, _| !gone.contains(name));
            if gone.iter().any(|name| self.record.snapshot_on(name).is_some()) {
                self.record.snapshot = None;
            }
            self.record.removed.extend(gone);
            self.revise(scene, plan, needs, &reason);
        }
    }

    /// Makes a moving artifact's new build the current one, after `needs`. Returns the turns that do so.
    pub fn commit(
        &mut self,
        scene: &Scene<'_>,
        plan: &mut Plan,
        artifact: &str,
        mut needs: BTreeSet<usize>,
    ) -> BTreeSet<usize> {
        let Some(done) = self.moves.extract_if(.., |step| step.name == artifact).next() else {
            return BTreeSet::new();
        };
        let reason = format!("{artifact} {} has passed its first gate", done.to.label());
        // The inventory goes first: if the run stops in between, it is ahead of the record and not behind it.
        if matches!(scene.edit, Some(Edit::Version(edited)) if edited == artifact) {
            needs = BTreeSet::from([save(plan, needs, &reason)]);
        }
        if let Some(component) = self.record.components.get_mut(artifact) {
            component.previous = Some(std::mem::replace(&mut component.current, done.to));
            component.attempt = None;
            component.rolled_back = scene.intent == Intent::Rollback;
        }
        self.revise(scene, plan, needs, &reason);
        self.latest.clone()
    }

    /// Commits what no turn had to prove, because a host has it already.
    pub fn close(&mut self, scene: &Scene<'_>, plan: &mut Plan) {
        let everything: BTreeSet<usize> = (0..plan.turns.len()).collect();
        let arrived = self.moves.iter().filter(|step| scene.members.iter().any(|member| member.has_made(step)));
        for name in Vec::from_iter(arrived.map(|step| step.name.clone())) {
            self.commit(scene, plan, &name, everything.clone());
        }
        self.end_restore(scene, plan);
    }

    /// Once etcd has its data back, any run that leaves nothing out finishes a restore.
    fn end_restore(&mut self, scene: &Scene<'_>, plan: &mut Plan) {
        let Some(restoring) = self.record.restoring.take_if(|_| scene.scope.is_whole()) else { return };
        if scene.seed.is_none() {
            plan.notes.push("this finishes a restore that an earlier run began; etcd keeps its data".to_owned());
        }
        let is_api_server = |step: &Step| {
            scene.library.get(&step.playbook).is_some_and(|playbook| playbook.gate.check == Some(Service::ApiServer))
        };
        // Early, since the pods that the snapshot has on them move only then.
        let needs = plan.turns.iter().enumerate().filter(|(_, turn)| turn.steps().any(is_api_server));
        let needs = needs.map(|(id, _)| id).collect();
        let gone = restoring.departed.into_iter().filter(|name| !self.record.hosts.contains_key(name));
        let reason = "the backup has it, and the cluster no longer does";
        let steps: Vec<Step> =
            gone.map(|name| recovery::step(Phase::Node, ApiAction::DeleteNode(name), reason)).collect();
        if !steps.is_empty() {
            plan.push(Turn { needs, parts: vec![Part::plain(steps)], ..Turn::default() });
        }
        self.revise(scene, plan, (0..plan.turns.len()).collect(), "the restore has finished");
    }

    fn revise(&mut self, scene: &Scene<'_>, plan: &mut Plan, mut needs: BTreeSet<usize>, reason: &str) {
        self.record.revision += 1;
        needs.extend(&self.latest);
        let step = write(RECORD_PATH, to_stored(&self.record), reason);
        let turns = scene.masters().map(|site| Turn {
            host: Some(site.member.name.clone()),
            needs: needs.clone(),
            parts: vec![Part::plain(vec![step.clone()])],
            ..Turn::default()
        });
        self.latest = turns.map(|turn| plan.push(turn)).collect();
    }
}

pub fn save(plan: &mut Plan, needs: BTreeSet<usize>, reason: &str) -> usize {
    plan.push(Turn { needs, parts: vec![Part::plain(vec![step(Action::SaveInventory, reason)])], ..Turn::default() })
}

fn difference(old: Option<&Record>, new: &Record) -> String {
    let Some(old) = old else {
        return "this master does not have the cluster's record".to_owned();
    };
    if old.epoch != new.epoch {
        return "a restore has begun a new epoch".to_owned();
    }
    let hosts = new
        .hosts
        .iter()
        .filter(|(name, host)| old.hosts.get(*name) != Some(host))
        .map(|(name, _)| format!("host {name}"));
    let components = new
        .components
        .iter()
        .filter(|(name, component)| old.components.get(*name) != Some(component))
        .map(|(name, _)| name.clone());
    let playbooks = old.playbooks.symmetric_difference(&new.playbooks).map(|name| format!("playbook {name}"));
    let changed: Vec<String> = hosts
        .chain(components)
        .chain(playbooks)
        .chain((old.images != new.images).then(|| "the images".to_owned()))
        .chain((old.history != new.history).then(|| "the history of tokens and Secrets".to_owned()))
        .chain(new.kinds.difference(&old.kinds).map(|kind| format!("kind {kind}")))
        .chain(old.unchecked.symmetric_difference(&new.unchecked).map(|name| format!("the check of {name}")))
        .collect();
    if changed.is_empty() {
        "this master's copy is behind".to_owned()
    } else {
        format!("it changes for {}", changed.join(", "))
    }
}
