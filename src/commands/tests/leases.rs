//! Which leases a run counts, when it goes on without one, and what it says when it cannot.

use std::time::Duration;

use super::fixture::{Fixture, up, up_within};
use crate::error::{Kind, Result};
use crate::event::Events;
use crate::host::simulated::{CRASHES, HANGS, Simulated, World};
use crate::pipeline::Prepared;
use crate::probe::Lease;
use crate::project::Project;

const FLAG: &str = "[components.kube-apiserver]\nflags = { audit-log-maxage = 17 }";

fn theirs(live: bool) -> Option<Lease> {
    Some(Lease { id: "1".into(), holder: "ops@laptop since noon".into(), live })
}

/// Runs the plan, and lets `act` change the world once the log has a line that starts with `at`.
async fn execute(
    fixture: &mut Fixture,
    plan: &(Project, Prepared),
    at: &str,
    act: impl FnOnce(&mut World),
) -> Result<()> {
    let ((project, prepared), events) = (plan, Events::discard());
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let meddle = async {
        while !fleet.meanwhile(|world| world.log.iter().any(|line| line.starts_with(at))) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        fleet.meanwhile(act);
        std::future::pending().await
    };
    tokio::select! {
        outcome = prepared.execute(project, &fleet, &events) => outcome,
        outcome = meddle => outcome,
    }
}

/// Plans a rollout that starts on m1, and then makes the hosts in `away` refuse SSH.
async fn planned(flag: &str, away: &[&str]) -> (Fixture, (Project, Prepared)) {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.append(flag);
    let prepared = fixture.prepare(&up()).await.unwrap();
    away.iter().for_each(|host| fixture.world.host(host).sshd_down = true);
    (fixture, prepared)
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_away_at_the_start_is_taken_late() {
    let (mut fixture, plan) = planned(FLAG, &["m3"]).await;
    execute(&mut fixture, &plan, "m1: restart", |world| world.host("m3").sshd_down = false).await.unwrap();
    assert!(fixture.world.machines.values().all(|machine| machine.lease.as_ref().is_some_and(|lease| !lease.live)));
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_flag_is_undone_although_a_master_was_away_at_the_start() {
    let (mut fixture, plan) =
        planned(&format!("[components.kube-apiserver]\nflags = {{ {HANGS} = true }}"), &["m3"]).await;
    let error =
        execute(&mut fixture, &plan, "m1: restart", |world| world.host("m3").sshd_down = false).await.unwrap_err();
    let said = error.to_string();
    assert!(said.contains("m1 is back on what it had before") && !said.contains("lock"), "{said}");
}

#[tokio::test(start_paused = true)]
async fn a_host_that_another_run_has_had_is_not_taken_late() {
    let (mut fixture, plan) = planned(FLAG, &["m3"]).await;
    let back = |world: &mut World| (world.host("m3").sshd_down, world.host("m3").lease) = (false, theirs(false));
    let said = execute(&mut fixture, &plan, "m1: restart", back).await.unwrap_err().to_string();
    assert!(said.contains("m3: another run, which has ended, was here") && !said.contains("held by"), "{said}");
    assert_eq!(fixture.did("restart"), ["m1", "m2"].map(|master| format!("{master}: restart kube-apiserver.service")));
}

#[tokio::test(start_paused = true)]
async fn no_run_starts_without_a_majority_of_the_masters() {
    let (mut fixture, plan) = planned("[components.kubelet]\nflags = { v = 3 }", &["m2", "m3"]).await;
    let error = fixture.execute(&plan, usize::MAX).await.unwrap().unwrap_err();
    assert_eq!(error.message, "this run needs the lock on 2 of the masters, and has it on 1");
    assert!(fixture.world.log.is_empty() && !fixture.world.host("w1").lease.as_ref().unwrap().live);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_loses_its_majority_still_undoes_its_open_step() {
    let (mut fixture, plan) = planned(&format!("[components.kube-apiserver]\nflags = {{ {HANGS} = true }}"), &[]).await;
    let steal = |world: &mut World| ["m2", "m3"].into_iter().for_each(|host| world.host(host).lease = theirs(true));
    let said = execute(&mut fixture, &plan, "m1: restart", steal).await.unwrap_err().to_string();
    assert!(said.contains("m1 is back on what it had before") && !said.contains("left changed"), "{said}");
}

#[tokio::test(start_paused = true)]
async fn a_run_starts_nothing_more_once_the_masters_are_silent() {
    let fixture = Fixture::new(3, 3);
    fixture.append("[rollout]\nhold = \"40s\"");
    let mut fixture = fixture.installed().await;
    fixture.append("[components.kubelet]\nflags = { v = 3 }");
    let plan = fixture.prepare(&up()).await.unwrap();
    let cut = |world: &mut World| ["m2", "m3"].into_iter().for_each(|host| world.host(host).sshd_down = true);
    let said = execute(&mut fixture, &plan, "w1: restart", cut).await.unwrap_err().to_string();
    assert!(said.contains("m2 does not answer") && said.contains("it stopped with these steps left"), "{said}");
    assert_eq!(fixture.did("restart"), ["w1: restart kubelet.service"]);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_cannot_be_undone_is_named_with_the_command_that_finishes_it() {
    let (mut fixture, plan) =
        planned(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"), &[]).await;
    let unlock = |world: &mut World| world.machines.values_mut().for_each(|machine| machine.lease = theirs(false));
    let said = execute(&mut fixture, &plan, "m1: restart", unlock).await.unwrap_err().to_string();
    assert!(said.contains("a gate still to pass: m1; `kpush up --limit m1 --only kube-apiserver` finishes"), "{said}");

    fixture.replace(CRASHES, "profiling");
    fixture.run(&up_within("m1", "kube-apiserver")).await;
    assert!(fixture.plan(&up_within("m1", "")).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_run_that_has_ended_is_not_said_to_hold_the_lock() {
    let (mut fixture, plan) = planned(FLAG, &[]).await;
    fixture.world.machines.values_mut().for_each(|machine| machine.lease = theirs(false));
    let stale = fixture.execute(&plan, usize::MAX).await.unwrap().unwrap_err();
    // The other run has ended, but its release of the lease did not reach w1.
    fixture.world.host("w1").lease = theirs(true);
    let lingering = fixture.attempt(&up()).await.unwrap_err();
    for error in [stale, lingering] {
        assert!(error.kind == Kind::Locked && error.message.contains("ended") && !error.message.contains("held"));
    }
    assert!(fixture.world.log.is_empty());
}
