//! Keeps a plan's edges in proportion to its hosts. Where many turns wait for the same many others, they wait for one
//! barrier: a turn with no steps, which waits for those others. A small cluster's plan has none.

use std::collections::{BTreeMap, BTreeSet};

use super::{Plan, Turn};

/// A barrier stands only between more than this many turns on each side.
const NARROW: usize = 16;

/// What each of `waiters` turns should need, in order to start only once all of `needs` have succeeded.
pub fn gathered(plan: &mut Plan, needs: BTreeSet<usize>, waiters: usize) -> BTreeSet<usize> {
    if needs.len().min(waiters) <= NARROW {
        return needs;
    }
    BTreeSet::from([plan.push(Turn { needs, ..Turn::default() })])
}

/// Gathers needs for turns whose number is not known beforehand. The first few that have the same needs list them, and
/// the rest get a barrier.
#[derive(Default)]
pub struct Needs(BTreeMap<BTreeSet<usize>, Shared>);

#[derive(Default)]
struct Shared {
    waiters: usize,
    barrier: Option<BTreeSet<usize>>,
}

impl Needs {
    /// What one more turn should need in place of `needs`.
    pub fn of_next(&mut self, plan: &mut Plan, needs: BTreeSet<usize>) -> BTreeSet<usize> {
        if needs.len() <= NARROW {
            return needs;
        }
        let shared = self.0.entry(needs.clone()).or_default();
        shared.waiters += 1;
        if shared.waiters <= NARROW {
            return needs;
        }
        shared.barrier.get_or_insert_with(|| gathered(plan, needs, shared.waiters)).clone()
    }
}

/// Turns that later ones follow, whether they succeed or not. The first few followers list them, and the rest get a
/// barrier.
#[derive(Default)]
pub struct Followed {
    turns: BTreeSet<usize>,
    followers: usize,
}

impl Followed {
    pub fn new(turns: impl IntoIterator<Item = usize>) -> Self {
        Self { turns: turns.into_iter().collect(), followers: 0 }
    }

    /// What one more turn should follow.
    pub fn for_next(&mut self, plan: &mut Plan) -> BTreeSet<usize> {
        self.followers += 1;
        if self.turns.len().min(self.followers) > NARROW {
            let follows = std::mem::take(&mut self.turns);
            self.turns.insert(plan.push(Turn { follows, ..Turn::default() }));
        }
        self.turns.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan_of(turns: usize) -> (Plan, BTreeSet<usize>) {
        (Plan { turns: vec![Turn::default(); turns], ..Plan::default() }, (0..turns).collect())
    }

    #[test]
    fn a_barrier_stands_only_where_both_sides_are_wide() {
        for (awaited, waiters, barriers) in [(NARROW, 100, 0), (100, NARROW, 0), (NARROW + 1, 100, 3)] {
            let (mut plan, all) = plan_of(awaited);
            let (mut needs, mut followed) = (Needs::default(), Followed::new(all.clone()));
            gathered(&mut plan, all.clone(), waiters);
            for _ in 0..waiters {
                needs.of_next(&mut plan, all.clone());
                followed.for_next(&mut plan);
            }
            assert_eq!(plan.turns.len() - awaited, barriers);
        }
    }

    #[test]
    fn a_barrier_waits_in_the_same_way_as_those_behind_it() {
        let (mut plan, all) = plan_of(20);
        let (mut needs, mut followed) = (Needs::default(), Followed::new(all.clone()));
        let last = (0..20).map(|_| (needs.of_next(&mut plan, all.clone()), followed.for_next(&mut plan)));
        assert_eq!(Vec::from_iter(last)[19], ([20].into(), [21].into()));
        assert_eq!((&plan.turns[20].needs, plan.turns[20].follows.len()), (&all, 0));
        assert_eq!((&plan.turns[21].follows, plan.turns[21].needs.len()), (&all, 0));
    }
}
