//! Turns one rollout's changes into turns. Hosts that serve go within budgets, which are edges
//! of the graph: a host that fails is one that the next batch never stops waiting for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::batches::{self, Candidate};
use super::change::{Change, Impact, stepper};
use super::etcd::Standing;
use super::graph::Graph;
use super::step::{Action, Guard, Part, Step, Turn};
use super::{Drain, Scene, Site, api, etcd, recovery, turn};
use crate::error::{Error, Result};
use crate::names::HostName;
use crate::observe::health::Check;
use crate::playbook::{Ensure, NODE_ROLLOUT, Playbook, Service};
use crate::settle::versions::{ETCD, KUBERNETES, changes_stored_data};

/// One host's changes in a rollout. There is at least one.
pub struct Work<'a> {
    pub site: &'a Site<'a>,
    pub changes: Vec<Change>,
}

impl Work<'_> {
    fn lead(&self) -> &Playbook {
        &self.changes[self.changes.len() - 1].playbook
    }

    fn pool(&self) -> Option<&String> {
        self.site.member.host.rolls_with()
    }

    fn is_broken(&self, scene: &Scene<'_>) -> bool {
        let out = self.lead().rollout() == NODE_ROLLOUT && scene.is_out(&self.site.member.name);
        out || self.changes.iter().any(|change| change.impact == Impact::Broken || change.resumes)
    }
}

pub fn add(scene: &Scene<'_>, graph: &mut Graph, all: Vec<Work<'_>>) -> Result<()> {
    // Members without a quorum can pass their gates only together.
    let together = all.iter().any(|work| work.lead().ensures(Ensure::EtcdMember)) && !etcd::has_quorum(scene);
    let serving = |work: &Work<'_>| {
        !together
            && !recovery::is_void(scene, work)
            && work
                .changes
                .iter()
                .any(|change| change.impact != Impact::None || (change.resumes && change.gate.is_some()))
    };
    let (rolling, mut free): (Vec<Work<'_>>, Vec<Work<'_>>) = all.into_iter().partition(serving);
    free.sort_by_key(|work| work.changes.iter().map(|change| change.standing).max());

    // A host that is down keeps its slot until it has been mended.
    let mut barrier = graph.rolled.clone();
    let mut swapped: Vec<(usize, &Change)> = Vec::new();
    for work in &free {
        for change in &work.changes {
            let mut turn = turn::alone(scene, work.site, change);
            let joins = change.standing >= Standing::Learner;
            if joins {
                turn.needs.extend(&graph.members);
            }
            let id = graph.add_changes(scene, work.site, std::slice::from_ref(change), turn);
            if change.playbook.ensures(Ensure::EtcdMember) {
                graph.members.insert(id);
            }
            if change.good.is_some() || joins {
                barrier.insert(id);
            }
            swapped.push((id, change));
        }
    }

    let mut mending: BTreeSet<&HostName> = free.iter().chain(&rolling).map(|work| &work.site.member.name).collect();
    // A node that a stopped run finished with, and left cordoned, comes back before another goes out.
    if rolling.first().is_some_and(|work| work.lead().rollout() == NODE_ROLLOUT) {
        for site in scene.sites {
            let (name, steps) = (&site.member.name, api::uncordon(scene, site));
            if !steps.is_empty() && scene.node(name).is_some_and(|node| node.ready) && mending.insert(name) {
                let (needs, parts) = (graph.rolled.clone(), vec![Part::plain(steps)]);
                barrier.insert(graph.plan.push(Turn { host: Some(name.clone()), needs, parts, ..Turn::default() }));
                graph.uncordoned.insert(name.clone());
            }
        }
    }
    let room = room(scene, &rolling, &mending)?;
    let candidate = |work: &Work<'_>| Candidate {
        pool: work.pool().cloned(),
        broken: work.is_broken(scene),
        last: work.lead().ensures(Ensure::EtcdMember) && etcd::is_leader(scene, work.site),
    };
    let (mut left, mut pools) = (rolling.len(), Pools::default());
    // Nothing that serves is touched until every host has the artifacts. All others wait for the canary.
    barrier.extend(graph.staged.values().flatten());
    for (number, lanes) in
        batches::stages(&Vec::from_iter(rolling.iter().map(candidate)), &room).into_iter().enumerate()
    {
        let mut ends = BTreeSet::new();
        for lane in lanes {
            let mut previous = barrier.clone();
            for (count, batch) in lane.iter().enumerate() {
                let mut ids = BTreeSet::new();
                let peers = Arc::new(batch.iter().map(|index| rolling[*index].site.member.name.clone()).collect());
                for work in batch.iter().map(|index| &rolling[*index]) {
                    left -= 1;
                    check_drain(scene, work)?;
                    let guard = guard(scene, graph, work, |pool| pools.guard(scene, pool, &peers), &mending)?;
                    let mut turn =
                        turn::rolled(scene, work.site, &work.changes, guard, no_way_back(scene, graph, work, left));
                    turn.batch = Some(batches::label(number, work.pool(), count, lane.len()));
                    turn.needs.clone_from(&previous);
                    let id = graph.add_changes(scene, work.site, &work.changes, turn);
                    ids.insert(id);
                    ids.extend(graph.passed(scene, work.changes.iter().map(|change| (id, change))));
                }
                previous = ids;
            }
            ends.extend(previous);
        }
        graph.rolled = ends.clone();
        barrier = ends;
    }
    graph.passed(scene, swapped);
    Ok(())
}

/// Each pool's batch size: its budget, less the hosts that are out and that this rollout will not mend.
fn room(scene: &Scene<'_>, rolling: &[Work<'_>], mending: &BTreeSet<&HostName>) -> Result<BTreeMap<String, usize>> {
    let mut room = BTreeMap::new();
    for work in rolling.iter().filter(|work| !work.is_broken(scene)) {
        let Some(pool) = work.pool().filter(|pool| !room.contains_key(*pool)) else {
            continue;
        };
        let of_nodes = work.lead().rollout() == NODE_ROLLOUT;
        let (is_out, aim) = (|name: &HostName| of_nodes && scene.is_out(name), format!("restart {}", work.lead().name));
        room.insert(pool.clone(), room_in(scene, pool, mending, is_out, &aim)?);
    }
    Ok(room)
}

/// A host that did not answer is always out.
pub fn room_in(
    scene: &Scene<'_>,
    pool: &String,
    mending: &BTreeSet<&HostName>,
    is_out: impl Fn(&HostName) -> bool,
    aim: &str,
) -> Result<usize> {
    let out: Vec<&str> = (scene.members.iter())
        .filter(|member| member.host.pool.as_ref() == Some(pool) && !mending.contains(&member.name))
        .filter(|member| member.state.is_none() || is_out(&member.name))
        .map(|member| member.name.as_str())
        .collect();
    let budget = scene.budget(pool);
    if out.len() >= budget {
        return Err(Error::failed(format!("pool {pool} may have {budget} out at once, which leaves no room to {aim}"))
            .evidence(format!("out already: {}", out.join(", ")))
            .help(format!("bring them back, or raise max_unavailable under [pools.{pool}]")));
    }
    Ok(budget - out.len())
}

fn check_drain(scene: &Scene<'_>, work: &Work<'_>) -> Result<()> {
    if matches!(scene.drain, Drain::Evict(_)) && scene.cluster.api.is_none() && turn::needs_drain(&work.changes) {
        return Err(Error::failed(format!(
            "{}: it must be drained first, and no API server answers",
            work.site.member.name
        ))
        .help("mend the control plane with `kpush up --only etcd,control-plane`, or pass --no-drain"));
    }
    Ok(())
}

fn guard(
    scene: &Scene<'_>,
    graph: &mut Graph,
    work: &Work<'_>,
    pool_guard: impl FnOnce(&String) -> (Guard, String),
    mending: &BTreeSet<&HostName>,
) -> Result<Option<Step>> {
    let (name, lead) = (&work.site.member.name, work.lead());
    // Restarting what is not well costs nothing, and a guard would only keep it from being mended.
    if work.changes.iter().all(|change| change.impact != Impact::Serving) {
        return Ok(None);
    }
    let pool =
        work.pool().filter(|_| lead.rollout() == NODE_ROLLOUT && scene.cluster.api.is_some() && !scene.is_out(name));
    let guard = match (pool, lead.gate.check) {
        (Some(pool), _) => Some(pool_guard(pool)),
        (None, Some(service)) => masters_guard(scene, graph, name, service, &lead.name, mending)?,
        (None, None) => None,
    };
    Ok(guard.map(|(guard, reason)| stepper(lead)((Action::Guard(guard), reason))))
}

/// Each pool's members, listed once however many guards there are.
#[derive(Default)]
pub struct Pools(BTreeMap<String, Arc<[HostName]>>);

impl Pools {
    /// For the hosts of one batch, with its reason.
    pub fn guard(&mut self, scene: &Scene<'_>, pool: &String, batch: &Arc<BTreeSet<HostName>>) -> (Guard, String) {
        let members = self.0.entry(pool.clone()).or_insert_with(|| {
            let members = scene.members.iter().filter(|member| member.host.pool.as_ref() == Some(pool));
            members.map(|member| member.name.clone()).collect()
        });
        let (members, spare) = (Arc::clone(members), scene.budget(pool).saturating_sub(batch.len()));
        let guard = Guard::Pool { pool: pool.clone(), members, batch: Arc::clone(batch), spare };
        (guard, format!("at most {} may be out", scene.budget(pool)))
    }
}

/// For stopping `service` on a master while `what` restarts. Where an outage cannot be avoided, the plan says so.
pub fn masters_guard(
    scene: &Scene<'_>,
    graph: &mut Graph,
    name: &HostName,
    service: Service,
    what: &str,
    mending: &BTreeSet<&HostName>,
) -> Result<Option<(Guard, String)>> {
    let voters = etcd::voters(scene);
    let (check, need, smallest) = match service {
        Service::Etcd => (Check::Etcd, voters / 2 + 1, 3),
        Service::ApiServer => (Check::api_server(&scene.release), 1, 2),
        _ => return Ok(None),
    };
    if voters < smallest {
        graph.note(format!("with fewer than {smallest} masters, the API is down while {what} restarts"));
        return Ok(None);
    }
    let others: Vec<&Site<'_>> = scene.masters().filter(|site| site.member.name != *name).collect();
    let able =
        others.iter().filter(|site| site.state.health.passes(&check) || mending.contains(&site.member.name)).count();
    if able < need {
        return Err(Error::failed(format!(
            "{name}: restarting {what} needs {need} other healthy masters, and there are {able}"
        ))
        .help("bring the other masters back first; `kpush status` shows what is wrong with them"));
    }
    let others = others.iter().map(|site| site.member.name.clone()).collect();
    Ok(Some((Guard::Masters { others, check, need }, format!("{need} of them must be healthy"))))
}

/// Why this host's turn cannot be undone, if it cannot. `left` hosts come after it.
fn no_way_back(scene: &Scene<'_>, graph: &Graph, work: &Work<'_>, left: usize) -> Option<String> {
    let name = match work.lead().gate.check {
        Some(Service::ApiServer) => KUBERNETES,
        // etcd's storage version rises only when its last member has the new release.
        Some(Service::Etcd) if left == 0 => ETCD,
        _ => return None,
    };
    let settled = scene.settled.filter(|_| work.changes.iter().any(|change| change.swaps.contains(name)))?;
    let component = settled.record.components.get(name)?;
    let (from, to) = match settled.moves.iter().find(|step| step.name == name) {
        Some(step) => (&step.from, &step.to),
        None => (component.previous.as_ref()?, &component.current),
    };
    let leaving = work.site.member.has_any_of(from) || work.changes.iter().any(|change| change.resumes);
    (leaving && changes_stored_data(name, from, to)).then(|| {
        let snapshot = graph.way_back().map(|way| format!("; {way}")).unwrap_or_default();
        format!("{name} {} may already have changed the stored data{snapshot}", to.label())
    })
}
