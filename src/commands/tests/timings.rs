//! `--timings`, on the paused clock, where each wait has an exact length.

use std::time::Duration;

use insta::assert_snapshot;
use tokio::time::Instant;

use super::super::lock_wait::LockWait;
use super::fixture::{Command, Fixture, up};
use crate::error::Error;
use crate::event::Events;
use crate::host::simulated::{CRASHES, Simulated};
use crate::timeline::{Span, Spent};
use crate::ui::{Detail, timings};

/// Runs the command to whatever end, and checks that its spans add up to its time.
async fn timed(fixture: &mut Fixture, command: &Command) -> Vec<Span> {
    let (project, prepared) = fixture.prepare(command).await.unwrap();
    let (events, began) = (Events::discard().timed(), Instant::now());
    prepared.execute(&project, &Simulated::connect(&mut fixture.world, &project.inventory), &events).await.ok();
    let spans = events.timeline.spans().unwrap();
    assert!((timings::json(&spans)["seconds"].as_f64().unwrap() - began.elapsed().as_secs_f64()).abs() < 1e-6);
    spans
}

#[tokio::test(start_paused = true)]
async fn the_path_of_a_rollout_goes_through_each_batch_and_not_through_a_turn_beside_it() {
    let mut fixture = Fixture::new(1, 3).installed().await;
    fixture.set("pools.web", "max_unavailable = 2");
    fixture.append("[components.kubelet]\nflags = { v = \"2\" }");
    let spans = timed(&mut fixture, &up()).await;
    let restarts = spans.iter().filter(|span| span.what.starts_with("restart kubelet.service"));
    let hosts = Vec::from_iter(restarts.map(|span| span.host.as_ref().unwrap().as_str()));
    assert!(hosts == ["w1", "w2", "m1"] || hosts == ["w1", "w3", "m1"], "{hosts:?}");
    assert!(spans.iter().filter(|span| span.seconds > 1.0).all(|span| span.spent == Spent::Waiting));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_waits_for_its_transfers() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.publish("containerd", "1.7.30", "");
    let spans = timed(&mut fixture, &Command::Upgrade("containerd", "1.7.30")).await;
    assert!(spans.iter().any(|span| span.spent == Spent::Transfer && span.what.starts_with("stage ")));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_fails_shows_its_undo() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.append(&format!("[components.kube-scheduler]\nflags = {{ bad = \"{CRASHES}\" }}"));
    assert_snapshot!(timings::text(&timed(&mut fixture, &up()).await, Detail::Normal));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_another_runs_lock_is_one_span_of_waiting() {
    let (events, mut wait) = (Events::discard().timed(), LockWait::new(Duration::from_secs(6)));
    while wait.waits_out(&Error::locked("it is held"), &events).await {}
    let spans = events.timeline.spans().unwrap();
    assert_eq!(Vec::from_iter(spans[1..].iter().map(|span| (span.spent, span.seconds))), [(Spent::Waiting, 6.0)]);
}
