//! Plans the turns for one rollout's changes. Hosts that serve are changed in batches within their budgets. Each batch
//! waits for the success of the one before it, so a host that fails stops the batches after it.

pub mod absence;
pub mod batches;
pub mod duty;
pub mod pool_change;
pub mod taints;
pub mod turn;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use batches::Candidate;
use duty::{Duties, Duty};

use super::diff::change::{Change, Impact, stepper};
use super::diff::nodes;
use super::etcd::{self, EtcdStatus};
use super::graph::Graph;
use super::operations::restore;
use super::{Action, ClusterView, Drain, Guard, Part, RunOptions, Step, TargetHost, Turn, hooks};
use crate::components::versions::{ETCD, KUBERNETES, changes_stored_data};
use crate::error::{Code, Error, Result};
use crate::inventory::Role;
use crate::names::HostName;
use crate::plan::Removal;
use crate::playbook::{Ensure, Origin, Playbook, Service};
use crate::state::Member;

/// One host's changes in a rollout. There is at least one.
pub struct Work<'a> {
    pub target: &'a TargetHost<'a>,
    pub changes: Vec<Change>,
}

/// The duties that a turn disturbs, which decide the guards before it and the gates after it.
struct Risks {
    /// The duties that the turn may interrupt while the host is doing them. The cluster must be able to spare them.
    guarded: Duties,
    /// The duties that the host must be doing after the turn.
    gated: Duties,
}

/// By duty, the hosts that this rollout or an earlier one brings up.
type Repairs = BTreeMap<Duty, BTreeSet<HostName>>;

impl Work<'_> {
    /// The playbook that a guard or a refusal names.
    fn lead(&self) -> &Playbook {
        let weight = |change: &&Change| (change.impact != Impact::None, !change.duties.is_empty());
        &self.changes.iter().max_by_key(weight).unwrap_or(&self.changes[0]).playbook
    }

    fn pool(&self) -> Option<&String> {
        self.target.member.host.rolls_with()
    }

    fn has(&self, duty: Duty) -> bool {
        self.changes.iter().any(|change| change.duties.contains(&duty))
    }

    fn runs_commands(&self) -> bool {
        self.changes.iter().any(|change| !change.exposed.is_empty())
    }

    /// Whether the turn may affect the host's pods.
    fn is_of_node(&self) -> bool {
        self.has(Duty::Node) || self.runs_commands()
    }

    /// What the turn does, as a phrase for errors, such as `restart etcd`.
    fn aim(&self) -> String {
        let verb = if self.changes.iter().any(|change| change.stops) { "restart" } else { "run the commands of" };
        format!("{verb} {}", self.lead().name)
    }

    /// Whether an earlier run may have run the change's commands on this host, and stopped before its gates passed.
    fn owes_gates(&self, change: &Change) -> bool {
        !change.exposed.is_empty() && self.target.is_pending(&change.playbook)
    }

    /// Whether the host goes ahead of healthy ones, because it is unwell or an earlier run left its change unfinished.
    fn is_broken(&self, cluster: &ClusterView<'_>, risks: &Risks) -> bool {
        let out = self.is_of_node() && cluster.is_out(&self.target.member.name);
        let unwell = out || self.changes.iter().any(|change| change.impact == Impact::Broken);
        // A master that still serves etcd or the API is not moved ahead, whatever else is wrong with it.
        (unwell && risks.guarded.iter().all(|duty| *duty == Duty::Node))
            || self.changes.iter().any(|change| change.resumes || self.owes_gates(change))
    }

    /// Whether the host has stopped doing a duty that the turn is about, and that other hosts' guards count.
    fn is_out(&self, cluster: &ClusterView<'_>) -> bool {
        let lacks = |duty: Duty| self.has(duty) && !duty.is_served(cluster, self.target);
        match self.pool() {
            Some(_) => self.is_of_node() && cluster.is_out(&self.target.member.name),
            None => lacks(Duty::Etcd) || lacks(Duty::ApiServer),
        }
    }

    /// Works out which duties the turn must guard and gate. `graph` has the turns that come before this rollout.
    fn risks(&self, cluster: &ClusterView<'_>, graph: &Graph) -> Risks {
        let target = self.target;
        let is_up = |duty: &Duty| duty.is_served(cluster, target) || graph.is_mended(*duty, &target.member.name);
        let (mut guarded, mut gated) = (Duties::new(), Duties::new());
        for change in &self.changes {
            // An unhealthy kube-proxy serves nobody even on a Ready node, so stopping it needs no guard.
            let playbook = &change.playbook;
            let is_proxy = playbook.origin == Origin::BuiltIn && playbook.gate.check == Some(Service::KubeProxy);
            if change.stops && !(is_proxy && change.impact == Impact::Broken) {
                guarded.extend(change.duties.iter().copied().filter(is_up));
            }
            let stays = |duty: &Duty| *duty == Duty::Node || (change.stops && !change.retires);
            gated.extend(change.duties.iter().copied().filter(stays));
            guarded.extend(change.exposed.union(&change.downs).copied().filter(is_up));
            // A master's Node is gated only if the API should be up. The command may be what repairs the control plane,
            // and until then no Node can be read.
            let is_due = |duty: &Duty| match duty {
                _ if self.owes_gates(change) => true,
                Duty::Node => self.pool().is_some() || has_api(cluster, graph),
                _ => is_up(duty),
            };
            gated.extend(change.exposed.union(&change.downs).copied().filter(is_due));
        }
        gated.retain(|duty| *duty != Duty::Node || target.is_node() || duty.is_served(cluster, target));
        // An API server goes down with its host's etcd, so it is guarded too. The exception is a cluster in which no
        // other master is a node yet, or all others are given up, as no other API server could stand in.
        let is_given_up = |name: &HostName| cluster.decided.is_some_and(|decided| decided.given_up.contains_key(name));
        let mut peers = cluster.masters().filter(|other| other.member.id != target.member.id);
        let has_peer = peers.any(|other| other.is_node() && !is_given_up(&other.member.name));
        if guarded.contains(&Duty::Etcd) && is_up(&Duty::ApiServer) && has_peer {
            guarded.insert(Duty::ApiServer);
        }
        Risks { guarded, gated }
    }
}

/// Whether an API server answers, or should once the turns so far have run.
fn has_api(cluster: &ClusterView<'_>, graph: &Graph) -> bool {
    cluster.masters().any(|target| Duty::ApiServer.is_served(cluster, target))
        || graph.mended(Duty::ApiServer).next().is_some()
}

fn mending<'a>(graph: &Graph, all: impl Iterator<Item = &'a Work<'a>>) -> Repairs {
    let earlier = |duty: Duty| (duty, graph.mended(duty).cloned().collect());
    let mut mending = Repairs::from([Duty::Etcd, Duty::ApiServer, Duty::Node].map(earlier));
    for work in all {
        let of_units = work.changes.iter().flat_map(|change| change.duties.iter().copied());
        for duty in of_units.chain(work.runs_commands().then_some(Duty::Node)) {
            mending.entry(duty).or_default().insert(work.target.member.name.clone());
        }
    }
    mending
}

/// Adds the turns of one rollout. Work that disturbs nothing gets turns outside any batch. The rest goes in batches,
/// with guards and gates.
pub fn add(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph, mut all: Vec<Work<'_>>) -> Result<()> {
    if all.is_empty() {
        return Ok(());
    }
    // Workers' commands would have to fit their pool's budget, which must not hold up a restore.
    if run.restore.is_some() {
        let is_asked =
            |work: &Work<'_>| work.changes.iter().any(|it| it.disruption.is_some() && it.impact != Impact::None);
        for work in all.extract_if(.., |work| is_asked(work)) {
            graph.note(format!("the change of {}, which drains nodes, is left for `kpush up`", work.lead().name));
        }
        for work in all.extract_if(.., |work| work.runs_commands() && work.pool().is_some() && !work.has(Duty::Node)) {
            graph.note(format!("the commands of {} on workers are left for `kpush up`", work.lead().name));
        }
    }
    // Without a quorum, etcd's members can pass their gates only together, so they cannot go one at a time.
    let no_quorum = !cluster.masters().any(|target| Duty::Etcd.is_served(cluster, target));
    // A master that a restore has stopped serves nothing until its etcd is back, so its commands need no budget.
    let replaced = |work: &Work<'_>| {
        run.restore.is_some()
            && work.target.member.host.role == Role::Master
            && work.runs_commands()
            && graph.mended(Duty::Etcd).next().is_none()
    };
    let serving = |work: &Work<'_>| {
        let needs_no_budget = (no_quorum && work.has(Duty::Etcd))
            || replaced(work)
            || restore::needs_no_budget(cluster, run.intent, work);
        let disturbs = |change: &Change| change.impact != Impact::None || (change.resumes && change.gate.is_some());
        // A new master may have become a member of etcd earlier in this run.
        let downs_a_member =
            work.changes.iter().any(Change::reboots) && graph.is_mended(Duty::Etcd, &work.target.member.name);
        downs_a_member || (!needs_no_budget && work.changes.iter().any(disturbs))
    };
    let (rolling, mut free): (Vec<Work<'_>>, Vec<Work<'_>>) = all.into_iter().partition(serving);
    free.sort_by_key(|work| work.changes.iter().map(|change| change.etcd_status).max());
    graph.unless_blocked(check_join(cluster, &free, &rolling));

    let risks: Vec<Risks> = rolling.iter().map(|work| work.risks(cluster, graph)).collect();
    let mut mending = mending(graph, free.iter().chain(&rolling));
    let (api_expected, repairs) = (has_api(cluster, graph), graph.repairs.clone());

    // A host that is down uses up budget until it is repaired, so the first batch also waits for such repairs.
    let mut barrier = graph.rolled.clone();
    let mut swapped: Vec<(usize, &Change)> = Vec::new();
    for work in &mut free {
        for change in &mut work.changes {
            let mut turn = turn::alone(cluster, work.target, change);
            let joins = change.etcd_status >= EtcdStatus::Learner;
            if joins {
                turn.needs.extend(&graph.members);
            }
            let id = graph.add_changes(cluster, work.target, std::slice::from_ref(change), turn);
            if change.playbook.ensures(Ensure::EtcdMember) {
                graph.members.insert(id);
            }
            if change.good.is_some() || joins {
                barrier.insert(id);
            }
            if change.mends().any(|duty| duty != Duty::Node || change.good.is_some()) {
                graph.repairs.insert(id);
            }
            // The turn has its own copy of the steps, and those of thousands of hosts would be held twice.
            (change.begin, change.work, change.seal, change.gate) = Default::default();
            swapped.push((id, change));
        }
    }

    let nodes = mending.entry(Duty::Node).or_default();
    nodes.extend(graph.uncordoned.iter().cloned());
    // If an earlier run finished with a node but left it cordoned, uncordon it before another node goes out.
    if rolling.iter().any(Work::is_of_node) {
        for target in cluster.targets {
            let (name, mut steps) = (&target.member.name, nodes::uncordon(cluster, target));
            hooks::add_if_left_out(cluster, run, graph, target, &mut steps);
            let is_due = !steps.is_empty()
                && cluster.node(name).is_some_and(|node| node.ready)
                && !graph.is_mended(Duty::Node, name)
                && !graph.uncordoned.contains(name)
                && !graph.kept_out.contains(name)
                && !rolling.iter().any(|work| work.target.member.name == *name && work.has(Duty::Node));
            if is_due {
                nodes.insert(name.clone());
                let (needs, parts) = (graph.needs_for(graph.rolled.clone()), vec![Part::plain(steps)]);
                barrier.insert(graph.plan.push(Turn { host: Some(name.clone()), needs, parts, ..Turn::default() }));
                graph.uncordoned.insert(name.clone());
                graph.owed_hooks.insert(name.clone(), false);
            }
        }
    }
    let candidate = |(work, risks): (&Work<'_>, &Risks)| Candidate {
        name: work.target.member.name.clone(),
        pool: work.pool().cloned(),
        broken: work.is_broken(cluster, risks),
        out: work.is_out(cluster),
        last: (work.has(Duty::Etcd) || risks.guarded.contains(&Duty::Etcd)) && etcd::is_leader(cluster, work.target),
    };
    let candidates: Vec<Candidate> = rolling.iter().zip(&risks).map(candidate).collect();
    let sound = rolling.iter().zip(&candidates).filter(|(_, candidate)| !candidate.broken).map(|(work, _)| work);
    let room = room(cluster, graph, sound, &nodes.iter().collect());
    let (mut members_left, mut pools) = (rolling.iter().filter(|work| work.has(Duty::Etcd)).count(), Pools::default());
    // Nothing that serves is touched until every host has its artifacts. The canary waits for that, and all other hosts
    // wait for the canary.
    barrier.extend(graph.staged.values().flatten());
    let last = batches::schedule(graph, &candidates, &room, barrier, |graph, slot| {
        let (work, risks) = (&rolling[slot.candidate], &risks[slot.candidate]);
        members_left -= usize::from(work.has(Duty::Etcd));
        graph.unless_blocked(check_drain(cluster, run.drain, work));
        let guards = masters_guards(cluster, run.removals, graph, work, &risks.guarded, &mending);
        let mut guards = graph.unless_blocked(guards).unwrap_or_default();
        if let Some(pool) = work.pool().filter(|_| risks.guarded.contains(&Duty::Node)) {
            graph.unless_blocked(check_api(work, api_expected));
            guards.push(pools.guard(cluster, pool, slot.batch));
        }
        let step = |(guard, reason)| stepper(work.lead())((Action::Guard(guard), reason));
        let guards: Vec<Step> = guards.into_iter().map(step).collect();
        let why_no_undo = why_no_undo(cluster, graph, work, members_left);
        let mut turn = turn::rolled(cluster, run.drain, work.target, &work.changes, guards, &risks.gated, why_no_undo);
        hooks::add_to_rolled(cluster, run, graph, work, &mut turn);
        if graph.kept_out.contains(&work.target.member.name) {
            absence::keep_cordoned(&mut turn);
        }
        // Only the canary has to wait for the repairs, as every other host waits for the canary.
        if slot.is_canary && !(risks.guarded.is_empty() && risks.gated.is_empty()) {
            turn.follows.clone_from(&repairs);
        }
        (turn.batch, turn.needs) = (Some(slot.label), slot.needs);
        let id = graph.add_changes(cluster, work.target, &work.changes, turn);
        let mut ids = graph.passed(cluster, run, work.changes.iter().map(|change| (id, change)));
        ids.insert(id);
        Ok(ids)
    })?;
    if !rolling.is_empty() {
        graph.rolled = last;
    }
    graph.passed(cluster, run, swapped);
    Ok(())
}

/// Each pool's batch size: its budget, less the hosts that are out and that this rollout will not repair. A pool with
/// no room blocks the plan.
fn room<'a>(
    cluster: &ClusterView<'_>,
    graph: &mut Graph,
    sound: impl Iterator<Item = &'a Work<'a>>,
    mending: &BTreeSet<&HostName>,
) -> BTreeMap<String, usize> {
    let mut pools: BTreeMap<&String, &Work<'_>> = BTreeMap::new();
    for (pool, work) in sound.filter_map(|work| Some((work.pool()?, work))) {
        let strictest = pools.entry(pool).or_insert(work);
        if !strictest.is_of_node() {
            *strictest = work;
        }
    }
    let room = |(pool, work): (&String, &Work<'_>)| {
        let is_out = |name: &HostName| work.is_of_node() && cluster.is_out(name);
        Some((pool.clone(), graph.unless_blocked(room_in(cluster, pool, mending, is_out, &work.aim()))?))
    };
    pools.into_iter().filter_map(room).collect()
}

/// How many more of the pool's hosts may go out at once. Fails if none may. A host is out already if it did not answer
/// or `is_out` says so, unless it is in `mending`.
pub fn room_in(
    cluster: &ClusterView<'_>,
    pool: &String,
    mending: &BTreeSet<&HostName>,
    is_out: impl Fn(&HostName) -> bool,
    aim: &str,
) -> Result<usize> {
    let out: Vec<&str> = (cluster.members.iter())
        .filter(|member| member.host.pool.as_ref() == Some(pool) && !mending.contains(&member.name))
        .filter(|member| member.state.is_none() || is_out(&member.name))
        .map(|member| member.name.as_str())
        .collect();
    let budget = cluster.budget(pool);
    if out.len() >= budget {
        return Err(Error::failed(format!("pool {pool} may have {budget} out at once, which leaves no room to {aim}"))
            .code(Code::NoRoom)
            .evidence(format!("out already: {}", out.join(", ")))
            .help(format!("bring them back, or raise max_unavailable under [pools.{pool}]")));
    }
    Ok(budget - out.len())
}

/// Refuses to join a master while a member of etcd is down and has to be restarted. etcd takes no new member then, and
/// the `free` work that joins comes before the `rolling` work that restarts.
fn check_join(cluster: &ClusterView<'_>, free: &[Work<'_>], rolling: &[Work<'_>]) -> Result<()> {
    let joiner = free.iter().find(|work| work.changes.iter().any(|change| change.etcd_status == EtcdStatus::Joiner));
    let down = rolling.iter().find(|work| work.has(Duty::Etcd) && !Duty::Etcd.is_served(cluster, work.target));
    let Some((joiner, down)) = joiner.zip(down) else { return Ok(()) };
    let (joiner, down) = (&joiner.target.member.name, &down.target.member.name);
    Err(Error::failed(format!("{joiner}: it cannot join etcd while the member {down} is down"))
        .help(format!("mend that master first, with `kpush up --limit {down}`")))
}

/// Refuses work that needs a drain while no API server answers.
fn check_drain(cluster: &ClusterView<'_>, drain: Drain, work: &Work<'_>) -> Result<()> {
    if matches!(drain, Drain::Evict(_)) && cluster.observed.api.is_none() && turn::needs_drain(&work.changes) {
        return Err(Error::failed(format!(
            "{}: it must be drained first, and no API server answers",
            work.target.member.name
        ))
        .help("mend the control plane with `kpush up --only etcd,control-plane`"));
    }
    Ok(())
}

/// Refuses to take a worker out if no API server will be up, since a pool's budget is counted from its Nodes.
fn check_api(work: &Work<'_>, api_expected: bool) -> Result<()> {
    if api_expected {
        return Ok(());
    }
    let (name, aim) = (&work.target.member.name, work.aim());
    Err(Error::failed(format!("{name}: no API server answers, so it is not known whether its pool has room to {aim}"))
        .help("mend the control plane first, with `kpush up --only etcd,control-plane`"))
}

/// The guards for a master's etcd and API server, each with its reason. Only the duties in `guarded` get one:
/// restarting a service that is down costs nothing, and a guard would only block its repair.
fn masters_guards(
    cluster: &ClusterView<'_>,
    removals: &[Removal<'_>],
    graph: &mut Graph,
    work: &Work<'_>,
    guarded: &Duties,
    mending: &Repairs,
) -> Result<Vec<(Guard, String)>> {
    let stops_a_master = |change: &&Change| change.stops && change.duties.iter().any(|duty| *duty != Duty::Node);
    let what = match work.changes.iter().find(stops_a_master) {
        Some(change) => change.playbook.name.clone(),
        None if work.changes.iter().any(Change::replaces_pods) => "the kubelet with its static pods".to_owned(),
        None if work.changes.iter().any(|change| change.stops) => work.lead().name.clone(),
        None => format!("whatever the commands of {} touch", work.lead().name),
    };
    let mut guards = Vec::new();
    for duty in guarded.iter().filter(|duty| **duty != Duty::Node) {
        let mending = mending.get(duty).into_iter().flatten().collect();
        match masters_guard(cluster, removals, graph, &work.target.member.name, *duty, &what, &mending)? {
            Some(guard) => guards.push(guard),
            // With too few masters to keep etcd's quorum, the API goes down anyway and needs no guard.
            None => break,
        }
    }
    Ok(guards)
}

/// Makes pools' guards, and caches each pool's list of members so that the guards share it.
#[derive(Default)]
pub struct Pools(BTreeMap<String, Arc<[HostName]>>);

impl Pools {
    /// The guard for one batch of `pool`, with its reason.
    pub fn guard(
        &mut self,
        cluster: &ClusterView<'_>,
        pool: &String,
        batch: &Arc<BTreeSet<HostName>>,
    ) -> (Guard, String) {
        let members = self.0.entry(pool.clone()).or_insert_with(|| {
            let members = cluster.members.iter().filter(|member| member.host.pool.as_ref() == Some(pool));
            // Leave out newcomers, or the guard would count them as out of service for having no Node.
            let counts = |member: &&Member<'_>| {
                member.state.is_none_or(|state| state.is_node()) || cluster.node(&member.name).is_some()
            };
            members.filter(counts).map(|member| member.name.clone()).collect()
        });
        let (members, spare) = (Arc::clone(members), cluster.budget(pool).saturating_sub(batch.len()));
        let guard = Guard::Pool { pool: pool.clone(), members, batch: Arc::clone(batch), spare };
        (guard, format!("at most {} may be out", cluster.budget(pool)))
    }
}

/// The guard, with its reason, for interrupting `duty` on the master `name` while `what` restarts. Fails if too few
/// other masters are healthy. If the cluster is too small to avoid an outage, notes that in the plan and returns None.
pub fn masters_guard(
    cluster: &ClusterView<'_>,
    removals: &[Removal<'_>],
    graph: &mut Graph,
    name: &HostName,
    duty: Duty,
    what: &str,
    mending: &BTreeSet<&HostName>,
) -> Result<Option<(Guard, String)>> {
    // A run of the user's playbooks alone has no record to count the masters from.
    let listed = || cluster.members.iter().filter(|member| member.host.role == Role::Master).count();
    let voters = if cluster.decided.is_some() || cluster.observed.etcd.is_some() {
        etcd::voters(cluster, removals)
    } else {
        listed()
    };
    let Some(check) = duty.check(&cluster.release) else {
        return Ok(None);
    };
    let (need, smallest) = if duty == Duty::Etcd { (voters / 2 + 1, 3) } else { (1, 2) };
    if voters < smallest {
        graph.plan.interrupts_api = true;
        graph.note(format!("with fewer than {smallest} masters, the API is down while {what} restarts"));
        return Ok(None);
    }
    let others: Vec<&TargetHost<'_>> = cluster.masters().filter(|target| target.member.name != *name).collect();
    let is_able = |it: &TargetHost<'_>| it.state.health.passes(&check) || mending.contains(&it.member.name);
    let unwell = Vec::from_iter(others.iter().filter(|it| !is_able(it)).map(|it| it.member.name.as_str()));
    let able = others.len() - unwell.len();
    let others: Vec<HostName> = others.iter().map(|target| target.member.name.clone()).collect();
    if able < need {
        let help = match unwell.join(",") {
            // etcd is rolled before API servers are started, so a whole `up` cannot start the others' first.
            names if duty == Duty::ApiServer && !names.is_empty() => {
                format!("start another master's API server first, with `kpush up --limit {names}`")
            }
            names if !names.is_empty() => format!(
                "bring the other masters back first; `kpush status` shows what is wrong, and `kpush up --limit {names}` may mend it"
            ),
            _ => "bring the other masters back first; `kpush status` shows what is wrong with them".to_owned(),
        };
        let problem = format!("{name}: restarting {what} needs {need} other healthy masters, and there are {able}");
        return Err(Error::failed(problem).code(Code::NoRoom).help(help));
    }
    Ok(Some((Guard::Masters { others, check, need }, format!("{need} of them must be healthy"))))
}

/// Why this host's turn cannot be undone, or None if it can. `members_left` counts etcd's members that go after it.
fn why_no_undo(cluster: &ClusterView<'_>, graph: &Graph, work: &Work<'_>, members_left: usize) -> Option<String> {
    // etcd's storage version rises only when its last member has the new release.
    let names = [(KUBERNETES, work.has(Duty::ApiServer)), (ETCD, work.has(Duty::Etcd) && members_left == 0)];
    names.into_iter().filter(|(_, stores)| *stores).find_map(|(name, _)| changes_data(cluster, graph, work, name))
}

/// The reason against an undo, if the work moves the component `name` to a release that may change stored data.
fn changes_data(cluster: &ClusterView<'_>, graph: &Graph, work: &Work<'_>, name: &str) -> Option<String> {
    let decided = cluster.decided.filter(|_| work.changes.iter().any(|change| change.swaps.contains(name)))?;
    let component = decided.record.components.get(name)?;
    let (from, to) = match decided.moves.iter().find(|step| step.name == name) {
        Some(step) => (&step.from, &step.to),
        None => (component.previous.as_ref()?, &component.current),
    };
    let leaving = work.target.member.has_any_of(from) || work.changes.iter().any(|change| change.resumes);
    (leaving && changes_stored_data(name, from, to)).then(|| {
        let snapshot = graph.recovery_hint().map(|way| format!("; {way}")).unwrap_or_default();
        format!("{name} {} may already have changed the stored data{snapshot}", to.label())
    })
}
