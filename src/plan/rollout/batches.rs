//! Who goes when in a rollout: the broken first, then one canary, then each pool within its
//! budget, then the masters one at a time.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Candidate {
    /// None for a master.
    pub pool: Option<String>,
    /// It is out already, so its turn costs nothing.
    pub broken: bool,
    /// It goes after its peers, as etcd's leader does.
    pub last: bool,
}

/// Lanes run side by side. A lane is a list of batches, and a batch lists candidates by their place.
pub type Lane = Vec<Vec<usize>>;

/// The stages, one after another, each with its lanes. `room` has each pool's batch size, at least 1.
pub fn stages(candidates: &[Candidate], room: &BTreeMap<String, usize>) -> Vec<Vec<Lane>> {
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    order.sort_by_key(|index| {
        let candidate = &candidates[*index];
        (!candidate.broken, candidate.pool.is_none(), candidate.last)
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

/// What a plan calls the batch with this place in a lane of `batches`.
pub fn label(stage: usize, pool: Option<&String>, place: usize, batches: usize) -> String {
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
        Candidate { pool: pool.map(str::to_owned), broken, last }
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
