//! Runs that are asked to stop, or that lose a host: what they finish, and what they leave for the next.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use insta::assert_snapshot;

use super::reboots::reboot;
use super::rig::Command::{Rollback, Upgrade};
use super::rig::{Command, Rig, up};
use crate::converge::lock;
use crate::error::{Error, Kind, Result};
use crate::event::{Event, Events, Progress};
use crate::execute::simulated::{CRASHES, Simulated};
use crate::interrupt::Interrupt;
use crate::observe::workloads::{Budget, Pod};
use crate::observe::{Lease, PackageManager};

/// Interrupts the command as the first step that begins with `at` starts, such as `w1: drain`.
/// Returns its outcome, and the steps that started after that one.
async fn interrupted(rig: &mut Rig, command: &Command, at: &'static str) -> (Result<()>, Vec<String>) {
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
    let (project, prepared) = rig.prepare(command).await.unwrap();
    let outcome = prepared.execute(&project, &Simulated::connect(&mut rig.world, &project.inventory), &events).await;
    assert!(events.interrupt.is_requested() && !events.interrupt.is_heeded());
    (outcome, later.lock().unwrap().clone())
}

fn cordoned(rig: &Rig) -> Vec<&str> {
    rig.world.api.nodes.iter().filter(|(_, node)| node.cordon.is_some()).map(|(name, _)| name.as_str()).collect()
}

async fn before_runc_upgrade(marker: &str) -> (Rig, Command) {
    let rig = Rig::new(1, 2).installed().await;
    rig.publish("runc", "1.5.2", marker);
    (rig, Upgrade("runc", "1.5.2"))
}

#[tokio::test(start_paused = true)]
async fn a_first_install_starts_nothing_more_and_waits_for_no_quorum() {
    let mut rig = Rig::new(3, 1);
    let began = tokio::time::Instant::now();
    let (outcome, later) = interrupted(&mut rig, &up(), "m1: start etcd").await;
    assert!(began.elapsed().as_secs() < 10, "{:?}", began.elapsed());
    assert_eq!(later, [""; 0]);
    assert!(rig.world.host("m1").process("etcd.service").is_some());
    let error = outcome.unwrap_err();
    assert_eq!(error.message, "interrupted, with these steps left");
    let places: Vec<&str> = error.evidence.iter().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(places, ["m1", "m2", "m3", "the cluster", "w1", "left changed, with a gate still to pass"]);
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_serving_host_that_has_been_changed_is_seen_through_and_no_other_is_touched() {
    let (mut rig, upgrade) = before_runc_upgrade("").await;
    let (outcome, later) = interrupted(&mut rig, &upgrade, "w1: restart").await;
    assert!(later.iter().all(|line| line.starts_with("w1: ")), "{later:?}");
    assert_eq!(rig.did("cordon uncordon"), ["api: cordon w1", "api: uncordon w1"]);
    assert_snapshot!(outcome.unwrap_err());
    rig.run(&upgrade).await;
    rig.assert_converged().await;
    assert_eq!(rig.did("restart").iter().filter(|line| line.starts_with("w1")).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_bad_release_is_still_undone() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.publish("containerd", "1.7.30", CRASHES);
    let (outcome, _) = interrupted(&mut rig, &Upgrade("containerd", "1.7.30"), "w1: restart").await;
    assert!(outcome.unwrap_err().to_string().contains("w1 is back on what it had before"));
    assert_eq!((rig.running("containerd"), cordoned(&rig)), (vec!["1.7.29"; 3], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_drain_is_given_up_and_its_node_given_back() {
    let (mut rig, upgrade) = before_runc_upgrade("").await;
    interrupted(&mut rig, &upgrade, "w1: drain").await.0.unwrap_err();
    assert_eq!((rig.did("restart install"), cordoned(&rig)), (vec![], vec![]));

    // This budget gets stuck only after the plan, so the drain would go on for its whole time limit.
    let (project, prepared) = rig.prepare(&upgrade).await.unwrap();
    let (name, budgets) = ("default/db".to_owned(), vec!["default/db".to_owned()]);
    rig.world.workloads.budgets.push(Budget { name: name.clone(), expected: 1, required: 1 });
    rig.world.workloads.pods.push(Pod { name, node: "w1".into(), managed: true, budgets, ..Pod::default() });
    let (events, began) = (Events::discard(), tokio::time::Instant::now());
    let fleet = Simulated::connect(&mut rig.world, &project.inventory);
    let (outcome, ()) = tokio::join!(prepared.execute(&project, &fleet, &events), async {
        tokio::time::sleep(std::time::Duration::from_secs(30)).await;
        events.interrupt.request();
    });
    assert_eq!(outcome.unwrap_err().message, "interrupted, with these steps left");
    assert!(began.elapsed().as_secs() < 33);
    assert_eq!((rig.did("restart install"), cordoned(&rig)), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn no_reboot_follows_an_interrupted_command_and_one_that_has_begun_is_seen_through() {
    let mut rig = Rig::new(1, 2).installed().await;
    let patch = reboot("", Some("touch /patched"));
    let (outcome, later) = interrupted(&mut rig, &patch, "w1: record").await;
    assert!(outcome.unwrap_err().evidence.iter().any(|line| line.starts_with("w1: reboot the host, and ")));
    assert_eq!((later, cordoned(&rig)), (vec![], vec!["w1"]));

    interrupted(&mut rig, &patch, "w1: reboot").await.0.unwrap_err();
    assert_eq!(
        (rig.did("run reboot"), cordoned(&rig)),
        (vec!["w1: run touch /patched", "w1: reboot the host"], vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_fails_does_not_stop_the_others_first_install() {
    let faults: [fn(&mut Rig); 2] =
        [|rig| rig.world.host("w1").on = false, |rig| rig.world.host("w1").facts.package_manager = None];
    for fault in faults {
        let mut rig = Rig::new(1, 2);
        let prepared = rig.prepare(&up()).await.unwrap();
        fault(&mut rig);
        let error = rig.execute(&prepared, usize::MAX).await.unwrap().unwrap_err();
        assert!([&error].into_iter().chain(&error.others).all(|error| error.message.starts_with("w1: ")), "{error}");

        let api = &rig.world.api;
        assert_eq!(
            Vec::from_iter(api.nodes.iter().map(|(name, node)| (name.as_str(), node.ready))),
            [("m1", true), ("w2", true)]
        );
        assert!(api.objects.keys().any(|name| name.kind.starts_with("Deployment") && name.name == "coredns"));
        let w1 = rig.world.host("w1");
        (w1.on, w1.facts.package_manager) = (true, Some(PackageManager::Apt));
        rig.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_during_another_run_names_that_run() {
    let mut rig = Rig::new(1, 1);
    let project = rig.project();
    for (live, kind) in [(true, Kind::Locked), (false, Kind::Failed)] {
        rig.world.host("w1").lease = Some(Lease { id: "1".into(), holder: "ops@laptop since noon".into(), live });
        let fleet = Simulated::connect(&mut rig.world, &project.inventory);
        let error = lock::explain::<()>(&project, &fleet, Err(Error::failed("a file changed"))).await.unwrap_err();
        assert_eq!((error.kind, error.message.contains("ops@laptop")), (kind, live));
        assert!(error.to_string().contains("a file changed"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_keeps_three_builds_and_what_a_rollback_and_an_undo_need() {
    let mut rig = Rig::new(1, 1).installed().await;
    let stored = |rig: &mut Rig| {
        let programs = rig.world.host("w1").store.values().filter(|text| text.contains("for containerd "));
        let mut versions: Vec<String> = programs.map(|text| text.split(' ').nth(4).unwrap().to_owned()).collect();
        versions.sort();
        versions
    };
    for version in ["1.7.30", "1.7.31", "1.7.32"] {
        rig.publish("containerd", version, "");
        rig.run(&Upgrade("containerd", version)).await;
        rig.assert_converged().await;
    }
    assert_eq!(stored(&mut rig), ["1.7.30", "1.7.31", "1.7.32"]);

    for version in ["1.7.33", "1.7.34", "1.7.35"] {
        rig.publish("containerd", version, CRASHES);
        assert!(rig.failure(&Upgrade("containerd", version)).await.contains("w1 is back on what it had before"));
    }
    assert_eq!(stored(&mut rig), ["1.7.31", "1.7.32", "1.7.34", "1.7.35"]);

    rig.publish("containerd", "1.7.36", "");
    rig.run(&Upgrade("containerd", "1.7.36")).await;
    std::fs::remove_dir_all(rig.path("dist/containerd-1.7.32-amd64")).unwrap();
    rig.world.log.clear();
    rig.run(&Rollback("containerd")).await;
    assert_eq!((rig.running("containerd"), rig.did("stage")), (vec!["1.7.32"; 2], vec![]));
    assert!(rig.world.host("w1").store.values().any(|text| text.contains("for kubelet ")));
}
