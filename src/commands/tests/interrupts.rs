//! Runs that are asked to stop, or that lose a host: what they finish, and what they leave for the next.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use insta::assert_snapshot;

use super::fixture::Command::{self, Rollback, Upgrade};
use super::fixture::{Fixture, up};
use super::reboots::reboot;
use crate::error::{Error, Kind, Result};
use crate::event::{Event, Events, Progress};
use crate::host::simulated::{CRASHES, Simulated};
use crate::interrupt::Interrupt;
use crate::pipeline::lock;
use crate::probe::workloads::{Budget, Pod};
use crate::probe::{Lease, PackageManager};

/// Interrupts the command as the first step that begins with `at` starts, such as `w1: drain`.
/// Returns its outcome, and the steps that started after that one.
async fn interrupted(fixture: &mut Fixture, command: &Command, at: &'static str) -> (Result<()>, Vec<String>) {
    let (interrupt, later, seen) = (Interrupt::default(), Arc::new(Mutex::new(Vec::new())), AtomicBool::new(false));
    let (theirs, log) = (interrupt.clone(), Arc::clone(&later));
    let mut events = Events::new(move |event| {
        if let Event::Step { host: Some(host), action, target, state: Progress::Started, .. } = event {
            let line = format!("{host}: {action} {target}");
            if seen.load(Ordering::SeqCst) {
                log.lock().unwrap().push(line);
            } else if line.starts_with(at) {
                seen.store(true, Ordering::SeqCst);
                theirs.request();
            }
        }
    });
    events.interrupt = interrupt;
    let (project, prepared) = fixture.prepare(command).await.unwrap();
    let outcome =
        prepared.execute(&project, &Simulated::connect(&mut fixture.world, &project.inventory), &events).await;
    assert!(events.interrupt.is_requested() && !events.interrupt.is_heeded());
    (outcome, later.lock().unwrap().clone())
}

fn cordoned(fixture: &Fixture) -> Vec<&str> {
    fixture.world.api.nodes.iter().filter(|(_, node)| node.cordon.is_some()).map(|(name, _)| name.as_str()).collect()
}

async fn before_runc_upgrade(marker: &str) -> (Fixture, Command) {
    let fixture = Fixture::new(1, 2).installed().await;
    fixture.publish("runc", "1.5.2", marker);
    (fixture, Upgrade("runc", "1.5.2"))
}

#[tokio::test(start_paused = true)]
async fn a_first_install_starts_nothing_more_and_waits_for_no_quorum() {
    let mut fixture = Fixture::new(3, 1);
    let began = tokio::time::Instant::now();
    let (outcome, later) = interrupted(&mut fixture, &up(), "m1: start etcd").await;
    assert!(began.elapsed().as_secs() < 10, "{:?}", began.elapsed());
    assert_eq!(later, [""; 0]);
    assert!(fixture.world.host("m1").process("etcd.service").is_some());
    let error = outcome.unwrap_err();
    assert_eq!(error.message, "interrupted, with these steps left");
    let places: Vec<&str> = error.evidence.iter().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(places, ["m1", "m2", "m3", "the cluster", "w1", "left changed, with a gate still to pass"]);
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_serving_host_that_has_been_changed_is_seen_through_and_no_other_is_touched() {
    let (mut fixture, upgrade) = before_runc_upgrade("").await;
    let (outcome, later) = interrupted(&mut fixture, &upgrade, "w1: restart").await;
    assert!(later.iter().all(|line| line.starts_with("w1: ")), "{later:?}");
    assert_eq!(fixture.did("cordon uncordon"), ["api: cordon w1", "api: uncordon w1"]);
    assert_snapshot!(outcome.unwrap_err());
    fixture.run(&upgrade).await;
    fixture.assert_converged().await;
    assert_eq!(fixture.did("restart").iter().filter(|line| line.starts_with("w1")).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_bad_release_is_still_undone() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.publish("containerd", "1.7.30", CRASHES);
    let (outcome, _) = interrupted(&mut fixture, &Upgrade("containerd", "1.7.30"), "w1: restart").await;
    assert!(outcome.unwrap_err().to_string().contains("w1 is back on what it had before"));
    assert_eq!((fixture.running("containerd"), cordoned(&fixture)), (vec!["1.7.29"; 3], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_drain_is_given_up_and_its_node_given_back() {
    let (mut fixture, upgrade) = before_runc_upgrade("").await;
    interrupted(&mut fixture, &upgrade, "w1: drain").await.0.unwrap_err();
    assert_eq!((fixture.did("restart install"), cordoned(&fixture)), (vec![], vec![]));

    // This budget gets stuck only after the plan, so the drain would go on for its whole time limit.
    let (project, prepared) = fixture.prepare(&upgrade).await.unwrap();
    let (name, budgets) = ("default/db".to_owned(), vec!["default/db".to_owned()]);
    fixture.world.workloads.budgets.push(Budget { name: name.clone(), expected: 1, required: 1 });
    fixture.world.workloads.pods.push(Pod { name, node: "w1".into(), managed: true, budgets, ..Pod::default() });
    let (events, began) = (Events::discard(), tokio::time::Instant::now());
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let (outcome, ()) = tokio::join!(prepared.execute(&project, &fleet, &events), async {
        tokio::time::sleep(std::time::Duration::from_secs(30)).await;
        events.interrupt.request();
    });
    assert_eq!(outcome.unwrap_err().message, "interrupted, with these steps left");
    assert!(began.elapsed().as_secs() < 33);
    drop(fleet);
    assert_eq!((fixture.did("restart install"), cordoned(&fixture)), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn no_reboot_follows_an_interrupted_command_and_one_that_has_begun_is_seen_through() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let patch = reboot("", Some("touch /patched"));
    let (outcome, later) = interrupted(&mut fixture, &patch, "w1: record").await;
    assert!(outcome.unwrap_err().evidence.iter().any(|line| line.starts_with("w1: reboot the host, and ")));
    assert_eq!((later, cordoned(&fixture)), (vec![], vec!["w1"]));

    interrupted(&mut fixture, &patch, "w1: reboot").await.0.unwrap_err();
    assert_eq!(
        (fixture.did("run reboot"), cordoned(&fixture)),
        (vec!["w1: run touch /patched", "w1: reboot the host"], vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_fails_does_not_stop_the_others_first_install() {
    let faults: [fn(&mut Fixture); 2] = [
        |fixture| fixture.world.host("w1").on = false,
        |fixture| fixture.world.host("w1").facts.package_manager = None,
    ];
    for fault in faults {
        let mut fixture = Fixture::new(1, 2);
        let prepared = fixture.prepare(&up()).await.unwrap();
        fault(&mut fixture);
        let error = fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err();
        assert!([&error].into_iter().chain(&error.others).all(|error| error.message.starts_with("w1: ")), "{error}");

        let api = &fixture.world.api;
        assert_eq!(
            Vec::from_iter(api.nodes.iter().map(|(name, node)| (name.as_str(), node.ready))),
            [("m1", true), ("w2", true)]
        );
        assert!(api.objects.keys().any(|name| name.kind.starts_with("Deployment") && name.name == "coredns"));
        let w1 = fixture.world.host("w1");
        (w1.on, w1.facts.package_manager) = (true, Some(PackageManager::Apt));
        fixture.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_during_another_run_names_that_run() {
    let mut fixture = Fixture::new(1, 1);
    let project = fixture.project();
    for (live, kind) in [(true, Kind::Locked), (false, Kind::Failed)] {
        fixture.world.host("w1").lease = Some(Lease { id: "1".into(), holder: "ops@laptop since noon".into(), live });
        let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
        let error = lock::explain::<()>(&project, &fleet, Err(Error::failed("a file changed"))).await.unwrap_err();
        assert_eq!((error.kind, error.message.contains("ops@laptop")), (kind, live));
        assert!(error.to_string().contains("a file changed"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_keeps_three_builds_and_what_a_rollback_and_an_undo_need() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let stored = |fixture: &mut Fixture| {
        let programs = fixture.world.host("w1").store.values().filter(|text| text.contains("for containerd "));
        let mut versions: Vec<String> = programs.map(|text| text.split(' ').nth(4).unwrap().to_owned()).collect();
        versions.sort();
        versions
    };
    for version in ["1.7.30", "1.7.31", "1.7.32"] {
        fixture.publish("containerd", version, "");
        fixture.run(&Upgrade("containerd", version)).await;
        fixture.assert_converged().await;
    }
    assert_eq!(stored(&mut fixture), ["1.7.30", "1.7.31", "1.7.32"]);

    for version in ["1.7.33", "1.7.34", "1.7.35"] {
        fixture.publish("containerd", version, CRASHES);
        assert!(fixture.failure(&Upgrade("containerd", version)).await.contains("w1 is back on what it had before"));
    }
    assert_eq!(stored(&mut fixture), ["1.7.31", "1.7.32", "1.7.34", "1.7.35"]);

    fixture.publish("containerd", "1.7.36", "");
    fixture.run(&Upgrade("containerd", "1.7.36")).await;
    std::fs::remove_dir_all(fixture.path("dist/containerd-1.7.32-amd64")).unwrap();
    fixture.world.log.clear();
    fixture.run(&Rollback("containerd")).await;
    assert_eq!((fixture.running("containerd"), fixture.did("stage")), (vec!["1.7.32"; 2], vec![]));
    assert!(fixture.world.host("w1").store.values().any(|text| text.contains("for kubelet ")));
}
