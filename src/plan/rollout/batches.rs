//! Orders the hosts of a rollout into batches. The first host is the canary, and goes alone. Broken hosts go before
//! healthy ones; within each group, the pools go first, each within its budget, and then the masters one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::error::Result;
use crate::names::HostName;
use crate::plan::barriers::gathered;
use crate::plan::graph::Graph;

/// A host that needs a turn in a rollout.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: HostName,
    /// The pool whose budget the host counts against, or None for a master.
    pub pool: Option<String>,
    /// Whether the host is unwell, or an earlier run has left it half done.
    pub broken: bool,
    /// Whether it counts against its pool's budget or the quorum already. It goes first, since others may need the room that it frees.
    pub out: bool,
    /// Whether the host goes after its peers, as etcd's leader does.
    pub last: bool,
}

/// One host's position in a rollout.
pub struct Slot<'a> {
    /// The host's index among the candidates.
    pub candidate: usize,
    /// Whether the host is the canary, which every other host waits for.
    pub is_canary: bool,
    /// All hosts of the batch, this one included.
    pub batch: &'a Arc<BTreeSet<HostName>>,
    /// The batch's name in the printed plan.
    pub label: String,
    /// The turns that must succeed before the host's turn begins.
    pub needs: BTreeSet<usize>,
}

/// Calls `add_turns` for each candidate in rollout order, and returns the turns of the last batches. `add_turns` adds
/// that host's turns to the plan and returns them, for the next batch to wait for. The first batch waits for `first`.
/// `room` has each pool's batch size.
pub fn schedule(
    graph: &mut Graph,
    candidates: &[Candidate],
    room: &BTreeMap<String, usize>,
    first: BTreeSet<usize>,
    mut add_turns: impl FnMut(&mut Graph, Slot<'_>) -> Result<BTreeSet<usize>>,
) -> Result<BTreeSet<usize>> {
    let mut awaited = first;
    for (stage, lanes) in stages(candidates, room).into_iter().enumerate() {
        let starters = lanes.iter().filter_map(|lane| lane.first()).map(Vec::len).sum();
        let start = gathered(&mut graph.plan, std::mem::take(&mut awaited), starters);
        for lane in lanes {
            let mut previous = start.clone();
            for (place, members) in lane.iter().enumerate() {
                let batch = &Arc::new(members.iter().map(|member| candidates[*member].name.clone()).collect());
                let needs = gathered(&mut graph.plan, std::mem::take(&mut previous), members.len());
                for &candidate in members {
                    let label = label(stage, candidates[candidate].pool.as_ref(), place, lane.len());
                    previous.extend(add_turns(
                        graph,
                        Slot { candidate, is_canary: stage == 0, batch, label, needs: needs.clone() },
                    )?);
                }
            }
            awaited.extend(previous);
        }
    }
    Ok(awaited)
}

/// Batches that run one after another, each a list of indexes of candidates. The lanes of a stage run side by side.
type Lane = Vec<Vec<usize>>;

/// Splits the candidates into stages that run one after another, each a list of lanes. `room` has each pool's batch
/// size, which counts as at least 1.
fn stages(candidates: &[Candidate], room: &BTreeMap<String, usize>) -> Vec<Vec<Lane>> {
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    order.sort_by_key(|index| {
        let candidate = &candidates[*index];
        (!candidate.broken, candidate.pool.is_none(), !candidate.out, candidate.last)
    });
    let Some((canary, rest)) = order.split_first() else {
        return Vec::new();
    };
    let mut stages = vec![vec![vec![vec![*canary]]]];
    for broken in [true, false] {
        let mut pools: BTreeMap<&String, Vec<usize>> = BTreeMap::new();
        let mut masters = Lane::new();
        for index in rest.iter().filter(|index| candidates[**index].broken == broken) {
            match &candidates[*index].pool {
                Some(pool) => pools.entry(pool).or_default().push(*index),
                None => masters.push(vec![*index]),
            }
        }
        let lane = |(pool, hosts): (&String, Vec<usize>)| {
            hosts.chunks(room.get(pool).copied().unwrap_or(1).max(1)).map(<[usize]>::to_vec).collect()
        };
        stages.push(pools.into_iter().map(lane).collect());
        stages.push(if masters.is_empty() { Vec::new() } else { vec![masters] });
    }
    stages.retain(|lanes| !lanes.is_empty());
    stages
}

/// The printed name of the batch at index `place` in a lane of `batches` batches.
fn label(stage: usize, pool: Option<&String>, place: usize, batches: usize) -> String {
    match (stage, pool) {
        (0, _) => "canary".to_owned(),
        (_, Some(pool)) => format!("pool {pool}, batch {} of {batches}", place + 1),
        (_, None) => format!("masters, {} of {batches}", place + 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(pool: Option<&str>, broken: bool, last: bool) -> Candidate {
        Candidate { name: "host".parse().unwrap(), pool: pool.map(str::to_owned), broken, out: false, last }
    }

    #[test]
    fn a_worker_is_the_canary_and_masters_go_last_one_at_a_time() {
        let mut hosts = vec![host(None, false, true), host(None, false, false)];
        hosts.extend(vec![host(Some("a"), false, false); 4]);
        hosts.push(host(Some("b"), false, false));
        let room = BTreeMap::from([("a".to_owned(), 2)]);
        let expected =
            vec![vec![vec![vec![2]]], vec![vec![vec![3, 4], vec![5]], vec![vec![6]]], vec![vec![vec![1], vec![0]]]];
        assert_eq!(stages(&hosts, &room), expected);
    }

    #[test]
    fn broken_hosts_go_before_all_others() {
        let hosts = [host(Some("a"), false, false), host(None, true, false), host(Some("a"), true, false)];
        let order: Vec<usize> = stages(&hosts, &BTreeMap::new()).into_iter().flatten().flatten().flatten().collect();
        assert_eq!(order, [2, 1, 0]);
    }
}
