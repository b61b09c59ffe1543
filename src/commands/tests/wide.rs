//! Clusters that are wide enough for barriers, on simulated hosts.

use std::collections::BTreeSet;

use super::fixture::{Fixture, up};
use crate::plan::Plan;

fn edges(plan: &Plan) -> usize {
    plan.view().turns.iter().map(|turn| turn.after.len()).sum()
}

#[tokio::test(start_paused = true)]
async fn twice_the_hosts_give_a_first_install_about_twice_the_edges() {
    let [small, large] = [Fixture::new(1, 40), Fixture::new(1, 80)].map(async |mut it| edges(&it.plan(&up()).await));
    let (small, large) = (small.await, large.await);
    assert!(large * 10 < small * 22, "{small} and {large}");
}

#[tokio::test(start_paused = true)]
async fn a_wide_batch_waits_on_one_barrier_which_a_failure_keeps_shut() {
    let fixture = Fixture::new(1, 35);
    fixture.set("pools.web", "max_unavailable = 17");
    let mut fixture = fixture.installed().await;
    fixture.append("[pools.web.components.kubelet.config]\nmaxPods = 99\n");
    let prepared = fixture.prepare(&up()).await.unwrap();
    let turns = &prepared.1.plan.turns;
    let batch =
        |label: &str| BTreeSet::from_iter((0..turns.len()).filter(|id| turns[*id].batch.as_deref() == Some(label)));
    let (first, second) = (batch("pool web, batch 1 of 2"), batch("pool web, batch 2 of 2"));
    let barrier = turns.iter().position(|turn| turn.is_barrier() && turn.needs == first).unwrap();
    assert_eq!((first.len(), second.len()), (17, 17));
    assert!(second.iter().all(|id| turns[*id].needs.contains(&barrier) && turns[*id].needs.is_disjoint(&first)));

    let host = |id: &usize| turns[*id].host.clone().unwrap().to_string();
    let lost = host(first.last().unwrap());
    fixture.world.host(&lost).sshd_down = true;
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err();
    let restarted = BTreeSet::from_iter(fixture.did("restart").iter().map(|line| line.split(':').next().unwrap()));
    assert!(restarted.len() > 1 && second.iter().all(|id| !restarted.contains(&*host(id))), "{restarted:?}");

    fixture.world.host(&lost).sshd_down = false;
    fixture.converge().await;
    assert!(fixture.world.most_out <= 17);
}
