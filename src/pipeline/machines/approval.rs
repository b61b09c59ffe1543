//! `--expect` for a plan that makes machines. There may be no host to keep a note on, so each machine's mark says which
//! plan made it. The cluster's plan after it was never shown, and may only bring those machines in.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::error::{Code, Error, Result};
use crate::names::{Digest, HostName};
use crate::plan::diff::dns;
use crate::plan::{Action, ApiAction, HostAction, Plan, Step, Turn};
use crate::playbook::{Ensure, Origin, Service};
use crate::probe::BALANCER_PATHS;
use crate::project::Project;

const HOSTS_PATH: &str = "/etc/hosts";
const ROUTES_PATH: &str = "/etc/kubernetes/routes";
/// How many steps a refusal lists.
const LISTED: usize = 10;

/// What the machines that a plan makes are marked with, and their names.
#[derive(Clone)]
pub struct Approved {
    pub stamp: String,
    pub names: BTreeSet<HostName>,
}

impl Approved {
    pub fn new(plan: &Digest, project: &Project, names: BTreeSet<HostName>) -> Self {
        Self { stamp: Digest::of(json!([plan, project.files_digest, names]).to_string()).short().to_owned(), names }
    }

    /// The `expected` plan, if a run from this folder has begun it, and the `missing` machines are just those that it
    /// has still to make.
    pub fn begun(expected: &Digest, project: &Project, missing: &BTreeSet<HostName>) -> Option<Self> {
        let mut by_stamp: BTreeMap<&str, BTreeSet<HostName>> = BTreeMap::new();
        for machine in project.inventory.made.values() {
            by_stamp.entry(&machine.mark.approval).or_default().insert(machine.name.clone());
        }
        let matching = |(stamp, names): (&str, BTreeSet<HostName>)| {
            Some(Self::new(expected, project, &names | missing)).filter(|approved| approved.stamp == stamp)
        };
        by_stamp.into_iter().find_map(matching)
    }
}

/// Fails unless the cluster's plan only installs the `new` machines and tells the other hosts of them.
pub fn check_only_joins(plan: &Plan, project: &Project, new: &BTreeSet<HostName>) -> Result<()> {
    let steps = plan.turns.iter().flat_map(|turn| turn.steps().map(move |step| (turn, step)));
    let beyond = Vec::from_iter(steps.filter(|(turn, step)| !is_part_of_joining(project, new, turn, step)));
    if beyond.is_empty() {
        return Ok(());
    }
    let lines = beyond.iter().take(LISTED).map(|(turn, step)| {
        let (action, target) = step.action.describe();
        format!("  {}: {action} {target}", turn.host.as_ref().map_or("cluster", HostName::as_str))
    });
    let error =
        Error::failed("the expected plan's machines are made, but the cluster's plan does more than bring them in")
            .code(Code::UnexpectedPlan)
            .evidence("nobody has approved these steps:")
            .help("`kpush plan` now shows all of that plan, with a digest for --expect");
    Err(lines.fold(error, Error::evidence))
}

fn is_part_of_joining(project: &Project, new: &BTreeSet<HostName>, turn: &Turn, step: &Step) -> bool {
    let built_in = project.library.get(&step.playbook).filter(|playbook| playbook.origin != Origin::User);
    let lists_hosts =
        built_in.is_some_and(|it| it.ensures(Ensure::PodRoutes) || it.gate.check == Some(Service::Balancer));
    step.losses.is_empty()
        && match &step.action {
            _ if turn.host.as_ref().is_some_and(|host| new.contains(host)) => true,
            Action::Api(
                ApiAction::Node { name, .. } | ApiAction::AddLearner { name, .. } | ApiAction::Promote { name, .. },
            ) => new.contains(name),
            // CoreDNS gets a second pod with the second node.
            Action::Api(ApiAction::Apply { objects, .. }) => {
                step.playbook == dns::PLAYBOOK && !turn.disrupts && objects.iter().all(|it| it["kind"] == "Deployment")
            }
            Action::Host(HostAction::Block { path, .. }) => built_in.is_some() && path == HOSTS_PATH,
            Action::Host(HostAction::Write { path, .. }) => {
                path == ROUTES_PATH || BALANCER_PATHS.contains(&path.as_str())
            }
            Action::Host(HostAction::Unit(..)) => lists_hosts,
            Action::Host(HostAction::Record { .. } | HostAction::Discard(_))
            | Action::Gate(_)
            | Action::Guard(_)
            | Action::Await { .. }
            | Action::DnsGate(_)
            | Action::NetworkCheck(_)
            | Action::SaveInventory => true,
            action => action.is_bookkeeping(),
        }
}
