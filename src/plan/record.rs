//! Plans the record's revisions during a run. Each is written to every master that answered before any step that
//! depends on it.

use std::collections::BTreeSet;

use super::diff::dns;
use super::operations::{backups, restore};
use super::{
    Action, ApiAction, ClusterView, Edit, HostAction, Intent, Part, Plan, RunOptions, Step, TargetHost, Turn, etcd,
};
use crate::components::versions::{ETCD, KUBERNETES, Move, changes_stored_data};
use crate::decide::Decided;
use crate::error::{Code, Error, Result};
use crate::inventory::Role;
use crate::names::HostName;
use crate::plan::Removal;
use crate::playbook::{Phase, Service};
use crate::probe::{ETCD_DATA_PATH, KEYS_PATH, RECORD_PATH, to_stored};
use crate::render::{Content, Visibility};
use crate::state::backup_secrets;
use crate::state::record::{Adoption, Build, FORMAT, Record};
use crate::state::stored::{keys_on, record_on};

/// Adds the turns that write each revision of the record, one revision after another.
pub struct RecordWriter {
    /// The record as it will be once the turns so far have run.
    pub record: Record,
    /// The turns that write the latest revision.
    pub latest: BTreeSet<usize>,
    /// The version changes that are not committed yet, because no canary has passed with them.
    moves: Vec<Move>,
    /// Whether a turn saves the inventory's new version.
    has_saved: bool,
    /// CoreDNS's new image, which is not recorded until it has passed its gate.
    dns_image: Option<String>,
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("record", Phase::Pki, action, reason)
}

fn write(path: &'static str, text: String, reason: &str) -> Step {
    let content = Content { text: text.into(), visibility: Visibility::Generated };
    step(HostAction::Record { path, content }, reason)
}

impl RecordWriter {
    /// Brings every master's keys and record up to date, and notes the upgrades that are about to begin.
    pub fn open(
        cluster: &ClusterView<'_>,
        run: &RunOptions<'_>,
        decided: &Decided,
        plan: &mut Plan,
        needs: &BTreeSet<usize>,
    ) -> Result<Self> {
        let mut record_writer = Self {
            record: decided.record.clone(),
            latest: BTreeSet::new(),
            moves: decided.moves.clone(),
            has_saved: false,
            dns_image: None,
        };
        record_writer.hold_back_dns_image(cluster)?;
        let keys = to_stored(&decided.keys);
        for target in cluster.masters() {
            let mut steps = restore::stop_superseded(cluster, run, target, &record_writer.record);
            let disrupts = !steps.is_empty();
            // Stale keys go before the record does, since a master's epoch vouches for the keys that it has.
            if keys_on(target.state)?.is_some_and(|own| own.diverge_from(&decided.keys)) {
                steps.push(write(KEYS_PATH, keys.clone(), "the cluster's keys change"));
            }
            let mut keys = (!target.state.files.contains_key(KEYS_PATH))
                .then(|| write(KEYS_PATH, keys.clone(), "this master does not have the cluster's keys"));
            // A master with keys and no record looks like one of a first install, and could found a second etcd. So one
            // that joins gets the record first.
            // An adopted one has etcd's data, so it founds nothing.
            let keys_go_first = !record_writer.record.founded || run.restore.is_some() || run.takeover.is_some();
            steps.extend(keys.take_if(|_| keys_go_first));
            if let Some(restore) = run.restore {
                steps.push(write(
                    backup_secrets::PATH,
                    restore.backup_secrets.to_stored(),
                    "the backup's tokens and encryption keys",
                ));
            }
            match record_on(target.state)? {
                Some(old) if old == record_writer.record => {}
                old => steps.push(write(
                    RECORD_PATH,
                    to_stored(&record_writer.record),
                    &difference(old.as_ref(), &record_writer.record),
                )),
            }
            steps.extend(keys);
            if !steps.is_empty() {
                record_writer.latest.insert(plan.push(Turn {
                    host: Some(target.member.name.clone()),
                    needs: needs.clone(),
                    parts: vec![Part::plain(steps)],
                    disrupts,
                    ..Turn::default()
                }));
            }
        }
        // A rollback notes no attempt. It moves away from the attempted build, so if it noted its own target and then
        // stopped, the next rollback would go in the opposite direction.
        if run.intent != Intent::Rollback {
            record_writer.attempt(cluster, plan, &decided.moves)?;
        }
        Ok(record_writer)
    }

    /// Keeps the running CoreDNS's image in the record for now. A recorded image stays when its line leaves the inventory,
    /// so one that failed its gate would be tried by every later run.
    fn hold_back_dns_image(&mut self, cluster: &ClusterView<'_>) -> Result<()> {
        let mut live = cluster.observed.api.iter().flat_map(|api| api.objects.values());
        let image = &self.record.images.coredns;
        if cluster.inventory.images.coredns.is_none()
            || self.record.restoring.is_some()
            || !live.any(|object| object.playbook == dns::PLAYBOOK)
        {
            return Ok(());
        }
        let stored = Error::gather(cluster.masters().map(|target| record_on(target.state)))?;
        let latest = stored.into_iter().flatten().max_by_key(|record| (record.epoch, record.revision));
        let Some(old) = latest.filter(|old| old.images.coredns != *image) else { return Ok(()) };
        self.dns_image = Some(std::mem::replace(&mut self.record.images.coredns, old.images.coredns.clone()));
        if self.record == (Record { revision: old.revision + 1, ..old.clone() }) {
            self.record = old;
        }
        Ok(())
    }

    /// Records CoreDNS's new image, if it has one, after `needs`.
    pub fn dns_passed(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        if let Some(image) = self.dns_image.take() {
            self.record.images.coredns = image;
            self.revise(cluster, plan, needs, "CoreDNS's new image has passed its gate");
        }
    }

    /// The component's attempted build, if that has reached a host. An attempted build has not passed its canary.
    fn begun(&self, cluster: &ClusterView<'_>, name: &str) -> Option<&Build> {
        let attempt = self.record.components.get(name)?.attempt.as_ref();
        attempt.filter(|attempt| cluster.members.iter().any(|member| member.has_any_of(attempt)))
    }

    /// Records each new move as attempted, after a backup if the move is of Kubernetes or etcd.
    fn attempt(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, moves: &[Move]) -> Result<()> {
        // Skip a move that has already reached a host: a second backup would take the name of the one from before it.
        let is_new = |step: &&Move| self.begun(cluster, &step.name).is_none_or(|begun| begun.differs_from(&step.to));
        let new: Vec<&Move> = moves.iter().filter(is_new).collect();
        let stored = Vec::from_iter(new.iter().copied().filter(|step| step.name == KUBERNETES || step.name == ETCD));
        // Clear an attempt that reached no host before backing up. If the backup's record had the attempt, a restore
        // would assume that the attempted release may have written to the data.
        for step in &stored {
            if self.begun(cluster, &step.name).is_none()
                && self.record.components.get_mut(&step.name).and_then(|component| component.attempt.take()).is_some()
            {
                self.revise(cluster, plan, BTreeSet::new(), &format!("the last move of {} reached no host", step.name));
            }
        }
        let mut needs = BTreeSet::new();
        for step in &stored {
            needs.extend(self.back_up(cluster, plan, step)?);
        }
        for step in new {
            if let Some(component) = self.record.components.get_mut(&step.name) {
                component.attempt = Some(step.to.clone());
            }
            let reason = format!("{} begins its move from {} to {}", step.name, step.from.label(), step.to.label());
            self.revise(cluster, plan, needs.clone(), &reason);
        }
        Ok(())
    }

    /// Adds the turns in which the masters keep a backup from before this move, and returns them.
    fn back_up(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, step: &Move) -> Result<Vec<usize>> {
        let component = &step.name;
        let holders: Vec<&TargetHost<'_>> = cluster.masters().filter(|target| target.has(ETCD_DATA_PATH)).collect();
        if step.changes_stored_data() && !etcd::has_quorum(cluster) {
            return Err(Error::failed(format!(
                "{component} cannot be upgraded without a backup, and etcd has no quorum"
            ))
            .help("put the old version back in the inventory, and mend the cluster with `kpush up` first"));
        }
        if step.changes_stored_data() && holders.len() * 2 <= self.members(cluster) {
            return Err(Error::failed(format!(
                "{component} cannot be upgraded without a backup on a majority of the masters, and only {} with etcd's data answered",
                holders.len()
            ))
            .help("bring the other masters back first; `kpush status` shows what is wrong with them"));
        }
        let (name, last) = (backups::before_upgrade(component, &step.to.label()), self.record.snapshot.clone());
        // After a failed minor upgrade, the record keeps pointing at the backup from before that upgrade.
        let failed =
            self.begun(cluster, component).is_some_and(|begun| changes_stored_data(component, &step.from, begun));
        if !holders.is_empty() && (!failed || last.is_none()) {
            self.record.snapshot = Some(name.clone());
        }
        let (reason, needed) = (format!("{component} is about to change"), Vec::from_iter(last.as_deref()));
        let turns = holders.iter().map(|target| backups::turn(target, &name, &reason, &needed, self.latest.clone()));
        Ok(turns.map(|turn| plan.push(turn)).collect())
    }

    /// How many members etcd has now. Masters that are about to join do not count, as they have no data to back up.
    fn members(&self, cluster: &ClusterView<'_>) -> usize {
        cluster.observed.etcd.as_ref().map_or(self.record.masters().count(), Vec::len)
    }

    /// Records that etcd has had its first quorum, after `needs`.
    pub fn found(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        self.record.founded = true;
        self.revise(cluster, plan, needs, "etcd has had its first quorum");
    }

    /// Records the next stage of an adoption, or its end, after `needs`.
    pub fn adopted(
        &mut self,
        cluster: &ClusterView<'_>,
        plan: &mut Plan,
        needs: BTreeSet<usize>,
        next: Option<Adoption>,
    ) {
        self.record.adoption = next;
        self.revise(
            cluster,
            plan,
            needs,
            if next.is_some() { "every host is kpush's" } else { "the adoption has ended" },
        );
    }

    /// Records that `hosts` have passed the network check, which runs in the turn `network_check`.
    pub fn checked(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, network_check: usize, hosts: &[HostName]) {
        self.record.unchecked.retain(|name| !hosts.contains(name));
        self.revise(cluster, plan, BTreeSet::from([network_check]), "the pod network has passed its test");
    }

    /// Records that the move of a host to its new node address has finished, after `needs`.
    pub fn readdressed(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, needs: BTreeSet<usize>, name: &HostName) {
        self.record.readdressed.remove(name);
        self.revise(cluster, plan, needs, &format!("{name} has moved to its new address"));
    }

    /// Records that the host is in maintenance, after `needs`.
    pub fn start_maintenance(
        &mut self,
        cluster: &ClusterView<'_>,
        plan: &mut Plan,
        needs: BTreeSet<usize>,
        name: &HostName,
    ) {
        if self.record.maintenance.insert(name.clone()) {
            self.record.format = FORMAT;
            self.revise(cluster, plan, needs, &format!("{name} is in maintenance"));
        }
    }

    /// Records that the host is back from maintenance, after `needs`.
    pub fn end_maintenance(
        &mut self,
        cluster: &ClusterView<'_>,
        plan: &mut Plan,
        needs: BTreeSet<usize>,
        name: &HostName,
    ) {
        self.record.maintenance.remove(name);
        self.revise(cluster, plan, needs, &format!("{name} is back from maintenance"));
    }

    /// Records that the host has all that its new pool gives it, after `needs`.
    pub fn changed_pool(
        &mut self,
        cluster: &ClusterView<'_>,
        plan: &mut Plan,
        needs: BTreeSet<usize>,
        name: &HostName,
    ) {
        self.record.changing_pool.remove(name);
        self.revise(cluster, plan, needs, &format!("{name} is in its new pool"));
    }

    /// Records the hosts as leaving, so that a removal that stops halfway is not forgotten.
    pub fn begin_removal(
        &mut self,
        cluster: &ClusterView<'_>,
        removals: &[Removal<'_>],
        plan: &mut Plan,
        needs: BTreeSet<usize>,
    ) {
        let fresh = removals.iter().filter(|removal| removal.recorded.is_some() && !removal.begun);
        let names: Vec<&str> = fresh.clone().map(|removal| removal.name.as_str()).collect();
        if !names.is_empty() {
            self.record.leaving.extend(fresh.map(|removal| removal.name.clone()));
            self.revise(cluster, plan, needs, &format!("the removal of {} begins", names.join(", ")));
        }
    }

    /// Records the leaving hosts as removed. Only then are their pod ranges free for other hosts.
    pub fn end_removal(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, needs: BTreeSet<usize>) {
        let gone = std::mem::take(&mut self.record.leaving);
        if !gone.is_empty() {
            let reason = format!(
                "the cluster no longer has {}",
                Vec::from_iter(gone.iter().map(|name| name.as_str())).join(", ")
            );
            self.record.hosts.retain(|name, _| !gone.contains(name));
            let Record { readdressed, maintenance, changing_pool, .. } = &mut self.record;
            for names in [readdressed, maintenance, changing_pool] {
                names.retain(|name| !gone.contains(name));
            }
            if gone.iter().any(|name| self.record.snapshot_on(name).is_some()) {
                self.record.snapshot = None;
            }
            self.record.removed.extend(gone);
            self.revise(cluster, plan, needs, &reason);
        }
    }

    /// Records the artifact's new build as current, after `needs`. Returns the turns that write the revision, or none
    /// if the artifact has no uncommitted move.
    pub fn commit(
        &mut self,
        cluster: &ClusterView<'_>,
        run: &RunOptions<'_>,
        plan: &mut Plan,
        artifact: &str,
        mut needs: BTreeSet<usize>,
    ) -> BTreeSet<usize> {
        let is_edited = matches!(run.edit, Some(Edit::Version(edited)) if edited == artifact);
        let Some(done) = self.moves.extract_if(.., |step| step.name == artifact).next() else {
            // The edit frees a held pool. Once one of its hosts has the new release, the old file would take that back.
            let is_due = is_edited && artifact == KUBERNETES && !self.has_saved;
            self.has_saved |= is_due;
            return BTreeSet::from_iter(is_due.then(|| save(plan, needs, "the first host has passed its gate")));
        };
        let reason = format!("{artifact} {} has passed its first gate", done.to.label());
        // Save the inventory first: if the run stops in between, an inventory behind the record would be a downgrade.
        if is_edited {
            self.has_saved = true;
            needs = BTreeSet::from([save(plan, needs, &reason)]);
        }
        if let Some(component) = self.record.components.get_mut(artifact) {
            component.previous = Some(std::mem::replace(&mut component.current, done.to));
            component.attempt = None;
            component.rolled_back = run.intent == Intent::Rollback;
        }
        self.revise(cluster, plan, needs, &reason);
        self.latest.clone()
    }

    /// Adds the run's last revisions: commits the moves that needed no turn because a host has the new build already,
    /// and ends any restore.
    pub fn close(&mut self, cluster: &ClusterView<'_>, run: &RunOptions<'_>, plan: &mut Plan) {
        let everything: BTreeSet<usize> = (0..plan.turns.len()).collect();
        let arrived = self.moves.iter().filter(|step| cluster.members.iter().any(|member| step.is_made_on(member)));
        for name in Vec::from_iter(arrived.map(|step| step.name.clone())) {
            self.commit(cluster, run, plan, &name, everything.clone());
        }
        restore::name_way_back(&self.record, plan);
        self.end_restore(cluster, run, plan);
    }

    /// Plans the end of an unfinished restore. Once etcd has its data back, any run without `--limit` or `--only` ends
    /// it.
    fn end_restore(&mut self, cluster: &ClusterView<'_>, run: &RunOptions<'_>, plan: &mut Plan) {
        let Some(restoring) = self.record.restoring.take_if(|_| run.scope.is_whole()) else { return };
        if run.restore.is_none() {
            plan.notes.push("this finishes a restore that an earlier run began; etcd keeps its data".to_owned());
        }
        let is_api_server = |step: &Step| {
            cluster.library.get(&step.playbook).is_some_and(|playbook| playbook.gate.check == Some(Service::ApiServer))
        };
        // Delete the Nodes of hosts that are gone as soon as the API servers are up, as their pods move only then.
        let needs = plan.turns.iter().enumerate().filter(|(_, turn)| turn.steps().any(is_api_server));
        let needs = needs.map(|(id, _)| id).collect();
        let gone = restoring.departed.into_iter().filter(|name| !self.record.hosts.contains_key(name));
        let reason = "the backup has it, and the cluster no longer does";
        let steps: Vec<Step> =
            gone.map(|name| restore::step(Phase::Node, ApiAction::DeleteNode(name), reason)).collect();
        if !steps.is_empty() {
            plan.push(Turn { needs, parts: vec![Part::plain(steps)], ..Turn::default() });
        }
        let everything: BTreeSet<usize> = (0..plan.turns.len()).collect();
        for target in cluster.masters().filter(|target| run.restore.is_some() || target.has(backup_secrets::PATH)) {
            let step = step(HostAction::Remove(backup_secrets::PATH.to_owned()), "the API servers have what it held");
            let (host, needs) = (Some(target.member.name.clone()), everything.clone());
            plan.push(Turn { host, needs, parts: vec![Part::plain(vec![step])], ..Turn::default() });
        }
        self.revise(cluster, plan, (0..plan.turns.len()).collect(), "the restore has finished");
    }

    /// Adds a turn for each master that writes the next revision, after `needs` and the previous revision.
    fn revise(&mut self, cluster: &ClusterView<'_>, plan: &mut Plan, mut needs: BTreeSet<usize>, reason: &str) {
        self.record.revision += 1;
        needs.extend(&self.latest);
        let step = write(RECORD_PATH, to_stored(&self.record), reason);
        let turns = cluster.masters().map(|target| Turn {
            host: Some(target.member.name.clone()),
            needs: needs.clone(),
            parts: vec![Part::plain(vec![step.clone()])],
            ..Turn::default()
        });
        self.latest = turns.map(|turn| plan.push(turn)).collect();
    }
}

/// Adds the turns that note the user's playbooks in the record, for a run that needs no cluster and so decides no
/// record. Such a run must work while the masters are down, so without a majority it only leaves a note.
pub fn note_playbooks(cluster: &ClusterView<'_>, stored: &Record, plan: &mut Plan) {
    let desired = cluster.targets.iter().flat_map(|target| target.desired).map(|desired| &desired.playbook.name);
    let new: BTreeSet<&String> = desired.filter(|name| !stored.playbooks.contains(*name)).collect();
    if new.is_empty() || !stored.founded || stored.restoring.is_some() {
        return;
    }
    let names = Vec::from_iter(new.iter().map(|name| name.as_str())).join(", ");
    let holders = Vec::from_iter(cluster.masters().filter(|target| target.has(RECORD_PATH)));
    let listed = cluster.inventory.hosts.iter().filter(|host| host.role == Role::Master).count();
    if holders.len() * 2 <= listed.max(stored.masters().count()) {
        return plan.notes.push(format!("too few masters answered to note {names} in the record; a later run does"));
    }
    let mut record = Record { format: FORMAT, revision: stored.revision + 1, ..stored.clone() };
    record.dropped_playbooks.retain(|name| !new.contains(name));
    record.playbooks.extend(new.into_iter().cloned());
    let step = write(RECORD_PATH, to_stored(&record), &difference(Some(stored), &record));
    for target in holders {
        let parts = vec![Part::plain(vec![step.clone()])];
        plan.push(Turn { host: Some(target.member.name.clone()), parts, ..Turn::default() });
    }
}

/// Adds the turns that give `record` to each master of its epoch that has another, and returns them. Unlike
/// `RecordWriter::open`, it mends no master. Fails unless a majority will have the record.
pub fn spread(cluster: &ClusterView<'_>, record: &Record, plan: &mut Plan) -> Result<BTreeSet<usize>> {
    let copies = cluster.masters().filter_map(|target| Some((target, record_on(target.state).ok()??)));
    let copies = Vec::from_iter(copies.filter(|(_, own)| own.epoch == record.epoch));
    let (holders, all) = (copies.len(), record.masters().count());
    if holders * 2 <= all {
        return Err(Error::failed(format!(
            "a change needs a majority of the masters, and only {holders} of {all} answered with the cluster's record"
        ))
        .code(Code::NoMajority)
        .help("bring the others back, and run `kpush up`"));
    }
    let turns = copies.iter().filter(|(_, own)| own != record).map(|(target, own)| Turn {
        host: Some(target.member.name.clone()),
        parts: vec![Part::plain(vec![write(RECORD_PATH, to_stored(record), &difference(Some(own), record))])],
        ..Turn::default()
    });
    Ok(turns.map(|turn| plan.push(turn)).collect())
}

/// Adds the turn that saves the edited inventory, and returns its index.
pub fn save(plan: &mut Plan, needs: BTreeSet<usize>, reason: &str) -> usize {
    plan.push(Turn { needs, parts: vec![Part::plain(vec![step(Action::SaveInventory, reason)])], ..Turn::default() })
}

/// Says how a master's copy of the record differs from `new`, as the reason for writing it.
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
        .chain((old.rotation != new.rotation).then(|| "the rotation's stage".to_owned()))
        .chain((old.revoked != new.revoked).then(|| "the revoked credentials".to_owned()))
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
