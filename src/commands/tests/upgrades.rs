//! `upgrade` and `rollback`: canaries, the saved inventory, and where there is no way back.

use insta::assert_snapshot;

use super::fixture::Command::{Rollback, Upgrade};
use super::fixture::{Fixture, up, up_within};
use crate::host::simulated::{CRASHES, DIES_LATER, HANGS};

#[tokio::test(start_paused = true)]
async fn bad_releases_stop_at_the_canary_and_leave_the_cluster_as_it_was() {
    let mut fixture = Fixture::legacy(1, 2).installed().await;
    let (inventory, mut errors) = (fixture.inventory(), Vec::new());
    for (version, marker) in [("0.14.1", CRASHES), ("0.14.2", HANGS), ("0.14.3", DIES_LATER)] {
        fixture.publish("criproxy", version, marker);
        errors.push(fixture.failure(&Upgrade("criproxy", version)).await);
        assert_eq!(fixture.running("criproxy"), ["0.13.0"; 2]);
        assert_eq!(fixture.inventory(), inventory);
        fixture.assert_converged().await;
    }
    assert_eq!(fixture.did("cordon"), ["api: cordon w1"; 3]);
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_needs_no_source_and_a_second_one_changes_nothing() {
    let mut fixture = Fixture::legacy(1, 2).installed().await;
    let inventory = fixture.inventory();
    fixture.publish("criproxy", "0.14.0", "");
    fixture.run(&Upgrade("criproxy", "0.14.0")).await;
    assert_eq!(fixture.inventory(), inventory.replace("0.13.0", "0.14.0"));
    fixture.assert_converged().await;

    std::fs::remove_dir_all(fixture.path("dist/criproxy-0.13.0-amd64")).unwrap();
    fixture.run(&Rollback("criproxy")).await;
    assert_eq!(fixture.running("criproxy"), ["0.13.0"; 2]);
    assert_eq!(fixture.inventory(), inventory);
    assert!(fixture.plan(&Rollback("criproxy")).await.is_empty());
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_after_a_failed_canary_stays_on_the_last_good_version() {
    let mut fixture = Fixture::legacy(1, 2).installed().await;
    fixture.publish("criproxy", "0.14.0", "");
    fixture.publish("criproxy", "0.15.0", CRASHES);
    fixture.run(&Upgrade("criproxy", "0.14.0")).await;
    fixture.failure(&Upgrade("criproxy", "0.15.0")).await;
    fixture.run(&Rollback("criproxy")).await;
    assert_eq!(fixture.running("criproxy"), ["0.14.0"; 2]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_release_that_fails_after_its_canary_is_rolled_back_on_the_rest() {
    let mut fixture = Fixture::legacy(1, 3);
    fixture.world.host("w2").facts.arch = crate::names::Arch::Arm64;
    let mut fixture = fixture.installed().await;
    fixture.publish("criproxy", "0.14.0", "");
    fixture.write("dist/criproxy-0.14.0-arm64/criproxy", format!("#!/bin/false\n# {CRASHES}\n"));
    fixture.failure(&Upgrade("criproxy", "0.14.0")).await;
    assert_eq!(fixture.running("criproxy"), ["0.14.0", "0.13.0", "0.13.0"]);
    fixture.run(&Rollback("criproxy")).await;
    assert_eq!(fixture.running("criproxy"), ["0.13.0"; 3]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_minor_goes_backup_first_and_kubelets_last_and_never_back() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    fixture.run(&Upgrade("kubernetes", "1.35.0")).await;
    fixture.assert_converged().await;
    let order = fixture.did("back-up restart").join("\n");
    assert_snapshot!(order + "\n\n" + &fixture.refusal(&Rollback("kubernetes")).await);
}

#[tokio::test(start_paused = true)]
async fn a_failed_kubernetes_minor_is_not_undone_and_a_mended_release_finishes_it() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.publish("kubernetes", "1.35.0", CRASHES);
    let failure = fixture.failure(&Upgrade("kubernetes", "1.35.0")).await;
    assert_eq!(fixture.running("kube-apiserver"), ["1.35.0", "1.34.3", "1.34.3"]);
    assert_snapshot!(failure + "\n\n" + &fixture.refusal(&up()).await);

    fixture.publish("kubernetes", "1.35.1", "");
    fixture.run(&Upgrade("kubernetes", "1.35.1")).await;
    assert_eq!(fixture.running("kubelet"), ["1.35.1"; 4]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_kubernetes_patch_is_undone() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.publish("kubernetes", "1.34.4", HANGS);
    assert!(fixture.failure(&Upgrade("kubernetes", "1.34.4")).await.contains("m1 is back on what it had before"));
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn an_etcd_minor_is_undone_at_its_canary_and_a_good_one_rolls_out() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.publish("etcd", "3.6.4", CRASHES);
    fixture.failure(&Upgrade("etcd", "3.6.4")).await;
    fixture.assert_converged().await;
    fixture.publish("etcd", "3.6.5", "");
    fixture.run(&Upgrade("etcd", "3.6.5")).await;
    assert_eq!(fixture.running("etcd"), ["3.6.5"; 3]);
    assert_eq!(fixture.did("back-up").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn versions_that_are_refused() {
    let fixture = Fixture::new(3, 1);
    fixture.publish("etcd", "3.5.24", "");
    fixture.replace("3.5.32", "3.5.24");
    let mut fixture = fixture.installed().await;
    let mut errors = vec![fixture.refusal(&Rollback("etcd")).await];
    for (artifact, version) in
        [("kubernetes", "1.36.0"), ("kubernetes", "1.33.4"), ("kubernetes", "1.34.2"), ("etcd", "3.6.5")]
    {
        fixture.publish(artifact, version, "");
        errors.push(fixture.refusal(&Upgrade(artifact, version)).await);
    }
    errors.push(fixture.refusal(&Upgrade("criproxy", "0.14.0")).await);

    fixture.publish("kubernetes", "1.35.0", "");
    fixture.replace("1.34.3", "1.35.0");
    errors.push(fixture.refusal(&up_within("web", "")).await);
    let live = fixture.world.clone();
    ["m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("etcd.service"));
    errors.push(fixture.refusal(&up()).await);
    fixture.world = live;
    fixture.run(&up_within("masters", "")).await;
    fixture.take_containerd_2();
    errors.push(fixture.refusal(&Upgrade("kubernetes", "1.36.0")).await);
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_with_no_host_for_a_canary_saves_nothing() {
    let mut fixture = Fixture::legacy(1, 1).installed().await;
    fixture.publish("criproxy", "0.14.0", "");
    fixture.world.host("w1").on = false;
    let inventory = fixture.inventory();
    assert!(fixture.refusal(&Upgrade("criproxy", "0.14.0")).await.contains("so there is no canary"));
    assert_eq!(fixture.inventory(), inventory);
}
