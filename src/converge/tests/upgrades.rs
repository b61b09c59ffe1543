//! `upgrade` and `rollback`: canaries, the saved inventory, and where there is no way back.

use insta::assert_snapshot;

use super::rig::Command::{Rollback, Upgrade};
use super::rig::{Rig, up, up_within};
use crate::execute::simulated::{CRASHES, DIES_LATER, HANGS};

#[tokio::test(start_paused = true)]
async fn bad_releases_stop_at_the_canary_and_leave_the_cluster_as_it_was() {
    let mut rig = Rig::legacy(1, 2).installed().await;
    let (inventory, mut errors) = (rig.inventory(), Vec::new());
    for (version, marker) in [("0.14.1", CRASHES), ("0.14.2", HANGS), ("0.14.3", DIES_LATER)] {
        rig.publish("criproxy", version, marker);
        errors.push(rig.failure(&Upgrade("criproxy", version)).await);
        assert_eq!(rig.running("criproxy"), ["0.13.0"; 2]);
        assert_eq!(rig.inventory(), inventory);
        rig.assert_converged().await;
    }
    assert_eq!(rig.did("cordon"), ["api: cordon w1"; 3]);
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_needs_no_source_and_a_second_one_changes_nothing() {
    let mut rig = Rig::legacy(1, 2).installed().await;
    let inventory = rig.inventory();
    rig.publish("criproxy", "0.14.0", "");
    rig.run(&Upgrade("criproxy", "0.14.0")).await;
    assert_eq!(rig.inventory(), inventory.replace("0.13.0", "0.14.0"));
    rig.assert_converged().await;

    std::fs::remove_dir_all(rig.path("dist/criproxy-0.13.0-amd64")).unwrap();
    rig.run(&Rollback("criproxy")).await;
    assert_eq!(rig.running("criproxy"), ["0.13.0"; 2]);
    assert_eq!(rig.inventory(), inventory);
    assert!(rig.plan(&Rollback("criproxy")).await.is_empty());
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_after_a_failed_canary_stays_on_the_last_good_version() {
    let mut rig = Rig::legacy(1, 2).installed().await;
    rig.publish("criproxy", "0.14.0", "");
    rig.publish("criproxy", "0.15.0", CRASHES);
    rig.run(&Upgrade("criproxy", "0.14.0")).await;
    rig.failure(&Upgrade("criproxy", "0.15.0")).await;
    rig.run(&Rollback("criproxy")).await;
    assert_eq!(rig.running("criproxy"), ["0.14.0"; 2]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_release_that_fails_after_its_canary_is_rolled_back_on_the_rest() {
    let mut rig = Rig::legacy(1, 3);
    rig.world.host("w2").facts.arch = crate::names::Arch::Arm64;
    let mut rig = rig.installed().await;
    rig.publish("criproxy", "0.14.0", "");
    rig.write("dist/criproxy-0.14.0-arm64/criproxy", format!("#!/bin/false\n# {CRASHES}\n"));
    rig.failure(&Upgrade("criproxy", "0.14.0")).await;
    assert_eq!(rig.running("criproxy"), ["0.14.0", "0.13.0", "0.13.0"]);
    rig.run(&Rollback("criproxy")).await;
    assert_eq!(rig.running("criproxy"), ["0.13.0"; 3]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_minor_goes_backup_first_and_kubelets_last_and_never_back() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.publish("kubernetes", "1.35.0", "");
    rig.run(&Upgrade("kubernetes", "1.35.0")).await;
    rig.assert_converged().await;
    let order = rig.did("back-up restart").join("\n");
    assert_snapshot!(order + "\n\n" + &rig.refusal(&Rollback("kubernetes")).await);
}

#[tokio::test(start_paused = true)]
async fn a_failed_kubernetes_minor_is_not_undone_and_a_mended_release_finishes_it() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.publish("kubernetes", "1.35.0", CRASHES);
    let failure = rig.failure(&Upgrade("kubernetes", "1.35.0")).await;
    assert_eq!(rig.running("kube-apiserver"), ["1.35.0", "1.34.3", "1.34.3"]);
    assert_snapshot!(failure + "\n\n" + &rig.refusal(&up()).await);

    rig.publish("kubernetes", "1.35.1", "");
    rig.run(&Upgrade("kubernetes", "1.35.1")).await;
    assert_eq!(rig.running("kubelet"), ["1.35.1"; 4]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_kubernetes_patch_is_undone() {
    let mut rig = Rig::new(3, 0).installed().await;
    rig.publish("kubernetes", "1.34.4", HANGS);
    assert!(rig.failure(&Upgrade("kubernetes", "1.34.4")).await.contains("m1 is back on what it had before"));
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn an_etcd_minor_is_undone_at_its_canary_and_a_good_one_rolls_out() {
    let mut rig = Rig::new(3, 0).installed().await;
    rig.publish("etcd", "3.6.4", CRASHES);
    rig.failure(&Upgrade("etcd", "3.6.4")).await;
    rig.assert_converged().await;
    rig.publish("etcd", "3.6.5", "");
    rig.run(&Upgrade("etcd", "3.6.5")).await;
    assert_eq!(rig.running("etcd"), ["3.6.5"; 3]);
    assert_eq!(rig.did("back-up").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn versions_that_are_refused() {
    let rig = Rig::new(3, 1);
    rig.publish("etcd", "3.5.24", "");
    rig.replace("3.5.32", "3.5.24");
    let mut rig = rig.installed().await;
    let mut errors = vec![rig.refusal(&Rollback("etcd")).await];
    for (artifact, version) in
        [("kubernetes", "1.36.0"), ("kubernetes", "1.33.4"), ("kubernetes", "1.34.2"), ("etcd", "3.6.5")]
    {
        rig.publish(artifact, version, "");
        errors.push(rig.refusal(&Upgrade(artifact, version)).await);
    }
    errors.push(rig.refusal(&Upgrade("criproxy", "0.14.0")).await);

    rig.publish("kubernetes", "1.35.0", "");
    rig.replace("1.34.3", "1.35.0");
    errors.push(rig.refusal(&up_within("web", "")).await);
    let live = rig.world.clone();
    ["m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("etcd.service"));
    errors.push(rig.refusal(&up()).await);
    rig.world = live;
    rig.run(&up_within("masters", "")).await;
    rig.take_containerd_2();
    errors.push(rig.refusal(&Upgrade("kubernetes", "1.36.0")).await);
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_with_no_host_for_a_canary_saves_nothing() {
    let mut rig = Rig::legacy(1, 1).installed().await;
    rig.publish("criproxy", "0.14.0", "");
    rig.world.host("w1").on = false;
    let inventory = rig.inventory();
    assert!(rig.refusal(&Upgrade("criproxy", "0.14.0")).await.contains("so there is no canary"));
    assert_eq!(rig.inventory(), inventory);
}
