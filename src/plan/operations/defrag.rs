//! Plans `kpush etcd defrag`: one compaction, then each member in turn with the leader last, and then the end of any
//! space alarm. No step depends on a size or a revision, so the plan's digest stays the same while the cluster writes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::plan::graph::Graph;
use crate::plan::rollout::batches::{self, Candidate};
use crate::plan::{
    Action, ClusterView, Gate, Guard, HostAction, Part, Plan, RunOptions, Step, TargetHost, Turn, etcd, safety,
};
use crate::playbook::Phase;
use crate::probe::cluster::{EtcdMember, SPACE_ALARM};
use crate::probe::health::Check;

const GATE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a member must stay healthy before the next one pauses, so that its clients have caught up.
const HOLD: Duration = Duration::from_secs(2);

/// What is done, through a master's own member, about the room that etcd takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpaceAction {
    /// Gives up the history before the present revision, on all members.
    Compact,
    /// Rewrites this member's database without its free pages. The member answers nothing meanwhile.
    Defragment,
    /// Fails unless this member is under its quota.
    Verify,
    /// Clears the cluster's space alarms, and fails if it has any other alarm.
    Disarm,
}

impl SpaceAction {
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Compact => ("compact", "etcd's history"),
            Self::Defragment => ("defragment", "etcd's database"),
            Self::Verify => ("verify", "etcd's size"),
            Self::Disarm => ("disarm", "any space alarm"),
        }
    }
}

impl From<SpaceAction> for Action {
    fn from(action: SpaceAction) -> Self {
        Self::Host(HostAction::Space(action))
    }
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("defrag", Phase::Etcd, action, reason)
}

fn turn(target: &TargetHost<'_>, needs: BTreeSet<usize>, steps: Vec<Step>) -> Turn {
    Turn { host: Some(target.member.name.clone()), needs, parts: vec![Part::plain(steps)], ..Turn::default() }
}

/// The masters whose member votes and is healthy.
fn able<'a>(cluster: &ClusterView<'a>) -> Vec<&'a TargetHost<'a>> {
    let is_able = |target: &&TargetHost<'_>| {
        etcd::member_at(cluster, target.member.node_ip()).is_some_and(|member| !member.learner)
            && target.state.health.passes(&Check::Etcd)
    };
    cluster.masters().filter(is_able).collect()
}

/// The names of etcd's members that this run cannot defragment, because they are down, still joining or not listed.
pub fn left_out(cluster: &ClusterView<'_>) -> Vec<String> {
    let able = Vec::from_iter(able(cluster).iter().filter_map(|it| etcd::member_at(cluster, it.member.node_ip())));
    cluster.observed.etcd.iter().flatten().filter(|member| !able.contains(member)).map(EtcdMember::label).collect()
}

pub fn plan(cluster: &ClusterView<'_>, run: &RunOptions<'_>) -> Result<Plan> {
    let (able, left_out, voters) = (able(cluster), left_out(cluster), etcd::voters(cluster, &[]));
    let has_moved = |target: &&TargetHost<'_>| cluster.decided.is_some_and(|it| target.member.has_moved(&it.record));
    if let Some(moved) = cluster.masters().find(has_moved) {
        return Err(Error::failed(format!(
            "the cluster has not followed {} to its new node address",
            moved.member.name
        ))
        .help("run `kpush up` first"));
    }
    let Some(first) = able.first() else {
        return Err(Error::failed("etcd has no healthy member, so it cannot be compacted")
            .help("bring a majority of the masters back; `kpush status` shows what is wrong with them"));
    };
    if let Some(alarm) = cluster.observed.alarms.iter().find(|alarm| *alarm != SPACE_ALARM) {
        return Err(Error::failed(format!("etcd has raised the alarm {alarm}, which defragmenting does not mend"))
            .help("replace the damaged member with `kpush remove-node` and `kpush add-node`, or use `kpush restore`"));
    }
    // One or two members cannot keep a quorum while one pauses, so for them it is enough that no other is down. A full
    // etcd takes no writes as it is, and nothing else can mend it, so it is enough that it has a quorum.
    let is_full = !cluster.observed.alarms.is_empty();
    let need = (voters / 2 + 1).min(if is_full { (able.len() - 1).max(voters / 2) } else { voters - 1 });
    if able.len() <= need {
        return Err(Error::failed(format!(
            "a member answers nothing while it is defragmented, so {need} of the others must be healthy, and not {}",
            able.len() - 1
        ))
        .evidence(format!("not healthy: {}", left_out.join(", ")))
        .help("bring those back first; `kpush status` shows what is wrong with them"));
    }

    let mut graph = Graph::default();
    for (target, space) in able.iter().filter_map(|target| Some((target, target.state.etcd.space?))) {
        graph.note(format!("etcd on {} takes {space}", target.member.name));
    }
    if voters < 3 {
        graph.note("with fewer than 3 masters, the API pauses while a member is defragmented".to_owned());
    } else if need <= voters / 2 {
        graph.note(format!("without {}, the API pauses while a member is defragmented", left_out.join(", ")));
    }
    let compact = step(SpaceAction::Compact, "the API server cannot do so while etcd is full");
    let compacted = graph.plan.push(Turn { disrupts: true, ..turn(first, BTreeSet::new(), vec![compact]) });

    let candidate = |target: &&TargetHost<'_>| Candidate {
        out: false,
        name: target.member.name.clone(),
        pool: None,
        broken: false,
        last: etcd::is_leader(cluster, target),
    };
    let candidates = Vec::from_iter(able.iter().map(candidate));
    let defragmented =
        batches::schedule(&mut graph, &candidates, &BTreeMap::new(), [compacted].into(), |graph, slot| {
            let target = able[slot.candidate];
            let turn = turn(target, slot.needs, member_steps(cluster, &able, target, need));
            Ok(BTreeSet::from([graph.plan.push(Turn { batch: Some(slot.label), disrupts: true, ..turn })]))
        })?;

    // Sizes are judged only at the end, so that one member over its quota keeps no other from being defragmented.
    let verify = || vec![step(SpaceAction::Verify, "it must be under its quota")];
    let verified = able.iter().map(|target| graph.plan.push(turn(target, defragmented.clone(), verify()))).collect();
    graph.plan.push(turn(first, verified, vec![step(SpaceAction::Disarm, "every healthy member is under its quota")]));
    if is_full && !left_out.is_empty() {
        graph.note(format!("run this again when {} is back, which may raise the alarm anew", left_out.join(", ")));
    }
    safety::majority(cluster, run, &graph.plan)?;
    Ok(crate::plan::finish(cluster, run, graph))
}

/// One member's guard, defragmentation and gate. `need` of the other `able` masters must be healthy when it begins.
fn member_steps(
    cluster: &ClusterView<'_>,
    able: &[&TargetHost<'_>],
    target: &TargetHost<'_>,
    need: usize,
) -> Vec<Step> {
    let others = able.iter().map(|other| other.member.name.clone()).filter(|name| *name != target.member.name);
    let guard = Guard::Masters { others: others.collect(), check: Check::Etcd, need };
    let unit = if target.runs_for_kpush("etcd.pod") { "etcd.pod" } else { "etcd.service" };
    let gate = Gate {
        units: [(unit.to_owned(), None)].into(),
        checks: [Check::Etcd].into(),
        node: None,
        timeout: cluster.inventory.rollout.gate_timeout.unwrap_or(GATE_TIMEOUT),
        hold: HOLD,
    };
    let guard = (need > 0).then(|| step(Action::Guard(guard), &format!("{need} of them must be healthy")));
    let work = [
        step(SpaceAction::Defragment, "only that gives the freed room back"),
        step(Action::Gate(gate), "it must be healthy again"),
    ];
    guard.into_iter().chain(work).collect()
}
