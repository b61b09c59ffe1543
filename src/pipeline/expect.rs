//! `--expect`: accepts the plan with that digest and, for `up`, what is left of it. The hosts keep the note of what was
//! approved, and nothing is kept on the operator's machine. A note that is missing can only lead to a refusal.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{Operation, Options, Prepared, ProbeResults};
use crate::error::{Code, Error, Result};
use crate::event::Events;
use crate::execute::lease::Leased;
use crate::host::Writer;
use crate::inventory::{HostId, Inventory};
use crate::names::{Digest, HostName};
use crate::plan::{Action, ApiAction, HostAction, Intent, Plan, Step, Turn};
use crate::probe::cluster::ClusterState;
use crate::probe::{is_damaged, read_stored, to_stored};
use crate::project::Project;
use crate::render::{Content, Rendered, Visibility};
use crate::state::approval::{Approval, FORMAT, PATH};

/// How many unapproved steps a refusal lists.
const LISTED: usize = 10;

/// The notes that the probe found, and the one that this run goes by.
#[derive(Default)]
pub struct Approvals {
    /// Each note, or the error for one that a newer kpush wrote. A damaged note counts as missing.
    found: Vec<(HostId, Result<Approval>)>,
    own: Option<Approval>,
    /// A permit that stands for all the objects that the folder gives the cluster, whether or not the plan applies them.
    objects: Option<String>,
    /// Whether no API server answered, so that the plan applies every object and every Node's labels to be sure.
    is_blind: bool,
}

impl Prepared {
    /// Fails unless the plan is the `expected` one, or what is left of it.
    pub fn expect(&mut self, expected: &Digest, project: &Project, options: &Options, events: &Events) -> Result<()> {
        let planned = self.plan.digest();
        let refusal = unexpected(expected, &planned);
        let refusal = self.silent.iter().take(LISTED).fold(refusal, |error, silent| error.evidence(&silent.message));
        if !is_up(project, options) {
            return if planned == *expected { Ok(()) } else { Err(refusal) };
        }
        let found = Error::gather(self.approvals.found.iter().map(|(_, note)| note.clone()))?;
        let (plan, folder, flags) = (expected.clone(), project.digest.clone(), flags(options));
        if planned == *expected {
            let permits = self.plan.permits().into_iter().chain(self.approvals.objects.clone()).collect();
            self.approvals.own = Some(Approval { format: FORMAT, plan, folder, flags, permits });
            return Ok(());
        }
        // A host may have missed the end of the run, so the note that permits least counts.
        let Some(note) = found.into_iter().filter(|note| note.plan == plan).min_by_key(|note| note.permits.len())
        else {
            return Err(refusal);
        };
        let objections = match (note.folder == folder, note.flags == flags) {
            (false, _) => vec!["the expected plan was made from other files than this folder has".to_owned()],
            (_, false) => vec!["the expected plan was made with other flags".to_owned()],
            (true, true) => listed(self.approvals.unapproved(&self.plan, &note), &note),
        };
        if !objections.is_empty() {
            return Err(objections.iter().fold(refusal, Error::evidence));
        }
        if !self.plan.is_empty() {
            events.warn("an earlier run began the expected plan; this is what is left of it");
        }
        self.approvals.own = Some(note);
        Ok(())
    }
}

pub fn unexpected(expected: &Digest, planned: &Digest) -> Error {
    Error::failed("the plan is not the expected one")
        .code(Code::UnexpectedPlan)
        .evidence(format!("expected: {expected}\nplanned:  {planned}"))
        .help("the inventory, the flags or the hosts have changed: look at the plan again, with --dry-run")
}

/// Whether the run only converges the hosts. Other commands edit the inventory, wipe the notes, or repeat their work
/// each time, so what they plan next cannot be taken for a remainder.
fn is_up(project: &Project, options: &Options) -> bool {
    matches!(options.operation, Operation::Converge)
        && options.intent == Intent::Converge
        && options.backup.is_none()
        && options.overrides.leaving.is_empty()
        && project.edit().is_none()
}

/// A digest of the flags that take steps out of a plan. Without them, a retry with `--no-drain` would pass for a part of
/// a plan that drains.
fn flags(options: &Options) -> Digest {
    let Options { scope, drain, restarts, overrides, .. } = options;
    Digest::of(format!("{scope:?} {drain:?} {restarts:?} {:?}", overrides.check))
}

/// Lines that name the steps which the note does not permit. Empty if there are none.
fn listed(mut steps: Vec<(&Turn, &Step)>, note: &Approval) -> Vec<String> {
    if steps.is_empty() {
        return Vec::new();
    }
    if steps.iter().any(|(_, step)| !step.action.is_bookkeeping()) {
        steps.retain(|(_, step)| !step.action.is_bookkeeping());
    }
    let line = |(turn, step): &(&Turn, &Step)| {
        let (place, (action, target)) =
            (turn.host.as_ref().map_or("cluster", HostName::as_str), step.action.describe());
        let losses = String::from_iter(step.losses.iter().map(|loss| format!(", which destroys {}", loss.what)));
        format!("  {place}: {action} {target}{losses}")
    };
    let heading = match note.permits.is_empty() {
        true => "the expected plan has been carried out, and these steps are new:",
        false => "the expected plan did not have these steps:",
    };
    let more = (steps.len() > LISTED).then(|| format!("  and {} more", steps.len() - LISTED));
    [heading.to_owned()].into_iter().chain(steps.iter().take(LISTED).map(line)).chain(more).collect()
}

impl Approvals {
    pub fn found(inventory: &Inventory, probed: &ProbeResults) -> Self {
        let found = probed.states.of(&inventory.hosts).filter_map(|(host, state)| {
            let bytes = state.as_ref()?.content(PATH).filter(|it| !is_damaged::<Approval>(Some(it), FORMAT))?;
            Some((host.id(), read_stored(PATH, bytes, FORMAT).map_err(|error| error.at(host.label()))))
        });
        Self { found: found.collect(), own: None, objects: None, is_blind: false }
    }

    /// Lets a retry apply the approved folder's objects again while no API server answers, as when the stopped run has
    /// left the only one down.
    pub fn know_objects(&mut self, rendered: &Rendered, cluster: &ClusterState) {
        let objects = Vec::from_iter(rendered.manifests.iter().map(|manifest| &manifest.objects));
        self.objects = Some(Digest::of(serde_json::json!(objects).to_string()).to_string());
        self.is_blind = cluster.api.is_none();
    }

    /// The steps of `plan` that the note does not permit.
    fn unapproved<'a>(&self, plan: &'a Plan, note: &Approval) -> Vec<(&'a Turn, &'a Step)> {
        let mut steps = plan.beyond(&note.permits);
        if self.is_blind && self.objects.as_ref().is_some_and(|objects| note.permits.contains(objects)) {
            let reapplies =
                |step: &Step| matches!(step.action, Action::Api(ApiAction::Apply { .. } | ApiAction::Node { .. }));
            steps.retain(|(_, step)| !reapplies(step) || !step.losses.is_empty());
        }
        steps
    }

    /// Runs `work`, which must hold the lock, between the writes of the notes. A run from other files first withdraws
    /// an earlier approval, or a late retry of that one could undo this run's work.
    pub async fn around(
        &self,
        fleet: &impl Writer,
        leased: &[Leased],
        project: &Project,
        events: &Events,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let is_outdated = |host: &&Leased| {
            let outdated = |note: &Approval| note.folder != project.digest;
            self.found.iter().any(|(id, note)| *id == host.id && note.as_ref().is_ok_and(outdated))
        };
        send(fleet, leased.iter().filter(is_outdated), &HostAction::Delete(PATH.to_owned()), events).await;
        let Some(own) = &self.own else { return work.await };

        // The masters keep the note. A run that leases none of them leaves it on the hosts that it does lease.
        let has_master = leased.iter().any(|host| host.majority.is_some());
        let keepers = || leased.iter().filter(|host| host.majority.is_some() || !has_master);
        let write = |note: &Approval| HostAction::Record {
            path: PATH,
            content: Content { text: to_stored(note).into(), visibility: Visibility::Generated },
        };
        send(fleet, keepers(), &write(own), events).await;
        work.await?;
        send(fleet, keepers(), &write(&Approval { permits: BTreeSet::new(), ..own.clone() }), events).await;
        Ok(())
    }
}

/// Sends one action to each host. A failure is only a warning, since the plan may be what mends that host.
async fn send(fleet: &impl Writer, hosts: impl Iterator<Item = &Leased>, action: &HostAction, events: &Events) {
    let change = async |host: &Leased| {
        if let Err((_, error)) = fleet.change(host.id, &[action]).await {
            events.warn(format!("{}: cannot update {PATH}, which a retry goes by: {}", host.name, error.message));
        }
    };
    join_all(hosts.map(change)).await;
}
