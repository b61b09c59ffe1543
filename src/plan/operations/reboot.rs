//! Reboots hosts in a rollout's order and within its budgets. Each host marks how far it has got
//! in the round, so that the same command, run again, reboots none of them twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use time::OffsetDateTime;

use crate::error::{Error, Result};
use crate::names::{Digest, HostName};
use crate::plan::diff::change::stepper;
use crate::plan::diff::units;
use crate::plan::dns_wait::{self, IfDown};
use crate::plan::graph::Graph;
use crate::plan::rollout::batches::{self, Candidate};
use crate::plan::rollout::duty::Duty;
use crate::plan::rollout::{self, turn};
use crate::plan::{
    Action, ApiAction, ClusterView, Drain, Gate, Guard, HostAction, Part, Plan, Recovery, Removal, RunOptions, Scope,
    Step, TargetHost, Turn, etcd, hooks, network_pods, safety,
};
use crate::playbook::{Phase, Playbook};
use crate::probe::health::Check;
use crate::probe::reboot::{FORMAT, Mark, PATH, Round, Stage};
use crate::probe::to_stored;
use crate::render::{Content, Visibility};

/// How long a host may take to come back from a reboot. A server's firmware alone can take minutes.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// How long the services may take to start after a reboot. sshd answers early in a boot, while they still wait for the
/// network and for each other.
pub const START_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// How long an unfinished round can be resumed. An abandoned round must not make next month's reboot skip hosts.
const RESUMABLE_FOR: time::Duration = time::Duration::WEEK;

/// What `kpush reboot` was asked to do: which command to run on each host first, if any, and when to reboot.
#[derive(Clone, Debug)]
pub struct Request {
    pub command: Option<String>,
    pub when: When,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Always,
    /// Only if the host's updates call for it.
    Required,
}

/// A host that `--limit` selects for the reboot.
pub struct RebootHost<'a> {
    pub target: &'a TargetHost<'a>,
    /// Whether the host is already known to need no reboot.
    pub spared: bool,
}

/// How far a host has got in this round.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Untouched,
    Prepared,
    Rebooted,
}

struct Job<'a> {
    target: &'a TargetHost<'a>,
    progress: Progress,
}

impl Job<'_> {
    fn name(&self) -> &HostName {
        &self.target.member.name
    }

    fn pool(&self) -> Option<&String> {
        self.target.member.host.rolls_with()
    }

    fn is_out(&self, cluster: &ClusterView<'_>) -> bool {
        self.progress != Progress::Untouched
            || cluster.is_out(self.name())
            || !self.target.state.health.failures.is_empty()
    }
}

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("reboot", Phase::Host, action, reason)
}

fn mark(target: &TargetHost<'_>, round: &Round, stage: Stage, reason: &str) -> Step {
    let mark = Mark { format: FORMAT, round: round.clone(), boot: target.state.health.boot.clone(), stage };
    let content = Content { text: to_stored(&mark).into(), visibility: Visibility::Generated };
    step(HostAction::Record { path: PATH, content }, reason)
}

/// Plans a round of reboots of the `chosen` hosts, or the rest of an unfinished round.
pub fn plan(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    chosen: &[RebootHost<'_>],
    request: &Request,
    now: OffsetDateTime,
) -> Result<Plan> {
    let mut graph = Graph::default();
    let mut marks = BTreeMap::new();
    for target in cluster.targets {
        let name = &target.member.name;
        marks.extend(Mark::on(target.state).map_err(|error| error.at(name))?.map(|mark| (name, mark)));
    }
    let round = round(run.scope, request, &marks, now);
    marks.retain(|_, mark| mark.round == round);

    let (mut jobs, mut done) = (Vec::new(), Vec::new());
    for RebootHost { target, spared } in chosen {
        let name = &target.member.name;
        let progress = match marks.get(name) {
            Some(mark) if mark.stage != Stage::Prepared => {
                done.push(name.as_str());
                continue;
            }
            Some(mark) if mark.boot != target.state.health.boot => Progress::Rebooted,
            Some(_) => Progress::Prepared,
            None if *spared => continue,
            None if !target.is_node() => {
                graph.note(format!("{name} is not a node of the cluster yet, so it is left as it is"));
                continue;
            }
            None => Progress::Untouched,
        };
        jobs.push(Job { target, progress });
    }
    if !done.is_empty() {
        graph.note(format!("this goes on with an earlier `kpush reboot`, which finished with {}", done.join(", ")));
    }
    for job in jobs.iter().filter(|job| job.progress == Progress::Rebooted) {
        graph.note(format!("{} has rebooted in an unfinished `kpush reboot`, so it is only checked", job.name()));
    }
    Error::all(jobs.iter().filter_map(|job| check(cluster, run.drain, job).err()))?;
    add_turns(cluster, run, &mut graph, &jobs, request, &round)?;

    // A host that did not answer keeps the round open, so that the next run does only that one.
    let mut silent = cluster.members.iter().filter(|member| member.state.is_none());
    let complete = !silent.any(|member| run.scope.has_host(member.host, Some(&member.name)));
    let took_part = |target: &&TargetHost<'_>| {
        marks.contains_key(&target.member.name) || jobs.iter().any(|job| *job.name() == target.member.name)
    };
    if let Some(target) = cluster.targets.iter().find(took_part).filter(|_| complete) {
        let parts = vec![Part::plain(vec![mark(target, &round, Stage::Closed, "every host is done")])];
        let needs = (0..graph.plan.turns.len()).collect();
        graph.plan.push(Turn { host: Some(target.member.name.clone()), needs, parts, ..Turn::default() });
    }
    safety::majority(cluster, run, &graph.plan)?;
    Ok(crate::plan::finish(cluster, run, graph))
}

/// The round that this run belongs to: the latest one if it is recent, unfinished and for the same request, and
/// otherwise a new one.
fn round(scope: &Scope, request: &Request, marks: &BTreeMap<&HostName, Mark>, now: OffsetDateTime) -> Round {
    let asked = serde_json::json!([request.command, request.when == When::Required, scope.limit]);
    let (request, now) = (Digest::of(asked.to_string()), now.unix_timestamp());
    let latest = marks.values().map(|mark| &mark.round).max_by_key(|round| (round.number, round.began));
    let resumed = latest.filter(|round| {
        let closed = marks.values().any(|mark| mark.round == **round && mark.stage == Stage::Closed);
        !closed && round.request == request && now.saturating_sub(round.began) < RESUMABLE_FOR.whole_seconds()
    });
    let number = latest.map_or(1, |round| round.number.saturating_add(1));
    resumed.cloned().unwrap_or(Round { number, began: now, request })
}

/// Refuses to reboot a host that has an unfinished change or removal, or that needs a drain while the API is down.
fn check(cluster: &ClusterView<'_>, drain: Drain, job: &Job<'_>) -> Result<()> {
    if job.progress == Progress::Rebooted {
        return Ok(());
    }
    let name = job.name();
    if let Some((playbook, _)) = job.target.state.stamps.iter().find(|(_, stamp)| stamp.pending) {
        return Err(Error::failed(format!("{name}: a reboot would start a {playbook} that has not passed its gate"))
            .help("finish that change with `kpush up` first"));
    }
    if cluster.decided.is_some_and(|decided| decided.record.leaving.contains(name)) {
        return Err(Error::failed(format!("{name}: its removal has begun")).help("finish `kpush remove-node` first"));
    }
    if matches!(drain, Drain::Evict(_)) && cluster.observed.api.is_none() {
        return Err(Error::failed(format!("{name}: it must be drained first, and no API server answers"))
            .help("if a master is still booting, run this again; otherwise see `kpush status`"));
    }
    Ok(())
}

fn add_turns(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    jobs: &[Job<'_>],
    request: &Request,
    round: &Round,
) -> Result<()> {
    let mending: BTreeSet<&HostName> = jobs.iter().filter(|job| job.is_out(cluster)).map(Job::name).collect();
    let mut room = BTreeMap::new();
    for job in jobs.iter().filter(|job| !job.is_out(cluster)) {
        if let Some(pool) = job.pool().filter(|pool| !room.contains_key(*pool)) {
            let is_out = |name: &HostName| cluster.is_out(name);
            room.insert(
                pool.clone(),
                rollout::room_in(cluster, pool, &mending, is_out, &format!("reboot {}", job.name()))?,
            );
        }
    }
    let candidate = |job: &Job<'_>| Candidate {
        name: job.name().clone(),
        pool: job.pool().cloned(),
        broken: job.is_out(cluster),
        out: if job.pool().is_some() { cluster.is_out(job.name()) } else { !Duty::Etcd.is_served(cluster, job.target) },
        last: etcd::is_leader(cluster, job.target),
    };
    let mut pools = rollout::Pools::default();
    batches::schedule(graph, &Vec::from_iter(jobs.iter().map(candidate)), &room, BTreeSet::new(), |graph, slot| {
        let job = &jobs[slot.candidate];
        let guards =
            guards(cluster, run.removals, graph, job, |pool| pools.guard(cluster, pool, slot.batch), &mending)?;
        let mut parts = parts(cluster, run.drain, job, &guards, request, round);
        if job.progress != Progress::Rebooted {
            hooks::before_reboot(cluster, graph, job.target.member, &mut parts[0], job.progress == Progress::Untouched);
        }
        hooks::after_reboot(cluster, job.target.member, &mut parts[2]);
        Ok(BTreeSet::from([graph.plan.push(Turn {
            host: Some(job.name().clone()),
            needs: slot.needs,
            follows: BTreeSet::new(),
            parts,
            batch: Some(slot.label),
            disrupts: job.progress != Progress::Rebooted,
        })]))
    })?;
    Ok(())
}

fn guards(
    cluster: &ClusterView<'_>,
    removals: &[Removal<'_>],
    graph: &mut Graph,
    job: &Job<'_>,
    pool_guard: impl FnOnce(&String) -> (Guard, String),
    mending: &BTreeSet<&HostName>,
) -> Result<Vec<Step>> {
    let mut guards = Vec::new();
    match job.pool() {
        _ if job.progress == Progress::Rebooted => {}
        Some(pool) if !cluster.is_out(job.name()) => {
            guards.push(pool_guard(pool));
        }
        Some(_) => {}
        None => {
            let mut guard =
                |duty| rollout::masters_guard(cluster, removals, graph, job.name(), duty, "a master", mending);
            // With too few masters to keep etcd's quorum, the API goes down anyway and needs no guard.
            if let Some(quorum) = guard(Duty::Etcd)? {
                guards.extend([quorum].into_iter().chain(guard(Duty::ApiServer)?));
            }
        }
    }
    Ok(guards.into_iter().map(|(guard, reason)| step(Action::Guard(guard), &reason)).collect())
}

/// The three parts of a host's turn: guards and drain; command, reboot and gates; uncordon, DNS and the final mark.
fn parts(
    cluster: &ClusterView<'_>,
    drain: Drain,
    job: &Job<'_>,
    guards: &[Step],
    request: &Request,
    round: &Round,
) -> Vec<Part> {
    let (target, name) = (job.target, job.name());
    let uncordon = step(ApiAction::Uncordon(name.clone()), "if kpush cordoned it");
    let (mut before, mut work) = (guards.to_vec(), Vec::new());
    if job.progress != Progress::Rebooted {
        // A node that is not Ready is not drained, since its pods would never finish terminating.
        if let (Drain::Evict(eviction), true) = (drain, cluster.node(name).is_some_and(|node| node.ready)) {
            before.push(step(ApiAction::Cordon(name.clone()), "no new pods during its turn"));
            before.push(step(turn::drain_action(cluster, name, eviction), "its pods would go down with it"));
        }
        if job.progress == Progress::Untouched {
            work.extend(
                request
                    .command
                    .iter()
                    .map(|command| step(HostAction::Run(command.as_str().into()), "it was asked for")),
            );
            work.push(mark(target, round, Stage::Prepared, "only the reboot is left"));
        }
        // Repeat a master's guards: the drain and the command may have taken long, and another master may have failed.
        work.extend(guards.iter().filter(|_| job.pool().is_none()).cloned());
        let reboot =
            Action::Reboot { boot: Some(target.state.health.boot.clone()), when: request.when, timeout: BOOT_TIMEOUT };
        work.push(step(reboot, "it must come back with a new boot id"));
    }
    work.extend(gates(cluster, target));
    let retreat = if job.progress == Progress::Untouched { vec![uncordon.clone()] } else { Vec::new() };
    let stays = "a reboot has no undo, and a node that kpush cordoned stays so until a later run finds it Ready";
    // DNS is waited for before the mark, so that a rerun waits for it too, and does not begin another round.
    let dns = dns_wait::on_only_node(
        cluster,
        if job.progress == Progress::Untouched { IfDown::Ignore } else { IfDown::Wait },
    );
    let done = mark(target, round, Stage::Done, "a rerun leaves it alone");
    vec![
        Part { steps: before, on_failure: if retreat.is_empty() { Recovery::None } else { Recovery::Undo(retreat) } },
        Part { steps: work, on_failure: Recovery::Unsafe(stays.to_owned()) },
        Part::plain([uncordon].into_iter().chain(dns).chain([done]).collect()),
    ]
}

/// The gates after a reboot: one for each playbook in order, since a service keeps restarting until those before it are
/// up, then one for the network's pods, and then one for all of them together with the Node.
fn gates(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> Vec<Step> {
    let (node, hold) = (Some(cluster.node_at(target)), cluster.inventory.rollout.hold);
    let mut whole = Gate { node, hold, timeout: START_TIMEOUT, ..Gate::default() };
    let mut steps = Vec::from_iter(target.playbooks.iter().filter_map(|playbook| gate_of(cluster, target, playbook)));
    for step in &steps {
        let Action::Gate(gate) = &step.action else { continue };
        whole.units.extend(gate.units.clone());
        whole.checks.extend(gate.checks.clone());
    }
    steps.extend(network_pods::gate(cluster));
    let reason = format!("the node is Ready and stays so for {}", humantime::format_duration(hold));
    steps.push(Step { phase: Phase::Node, ..step(Action::Gate(whole), &reason) });
    steps
}

/// One playbook's gate after a reboot, or None if it has nothing on the host to wait for.
pub fn gate_of(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Playbook) -> Option<Step> {
    let gate = Gate {
        units: target.state.stamps.get(&playbook.name)?.owns.units.keys().map(|unit| (unit.clone(), None)).collect(),
        checks: Check::of_gate(&playbook.gate, &cluster.release).into_iter().collect(),
        timeout: units::timeout(cluster.inventory, playbook).max(START_TIMEOUT),
        ..Gate::default()
    };
    let is_due = !gate.units.is_empty() || !gate.checks.is_empty();
    is_due.then(|| stepper(playbook)((Action::Gate(gate), "it must come up healthy".to_owned())))
}
