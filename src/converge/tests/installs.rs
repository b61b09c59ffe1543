//! First installs, and what a second run leaves alone.

use insta::assert_snapshot;

use super::rig::{Rig, up, up_within};
use crate::execute::simulated::CRASHES;
use crate::names::Arch;
use crate::observe::{ETCD_BOOTSTRAP_PATH, KEYS_PATH, PackageManager};

#[tokio::test(start_paused = true)]
async fn a_second_plan_is_empty_with_one_three_and_five_masters() {
    for (masters, workers) in [(1, 0), (3, 2), (5, 1)] {
        let rig = Rig::new(masters, workers).installed().await;
        assert_eq!(rig.world.etcd.started.len(), masters);
        assert_eq!(rig.world.api.nodes.values().filter(|node| node.ready).count(), masters + workers);
        assert!(rig.world.machines.values().all(|machine| !machine.files.contains_key(ETCD_BOOTSTRAP_PATH)));
    }
}

#[tokio::test(start_paused = true)]
async fn each_architecture_gets_its_own_programs() {
    let mut rig = Rig::new(3, 2);
    rig.world.host("m2").facts.arch = Arch::Arm64;
    rig.world.host("w1").facts.arch = Arch::Arm64;
    rig.converge().await;
    for machine in rig.world.machines.values() {
        assert!(machine.store.len() > 5);
        assert!(machine.store.values().all(|program| program.contains(&machine.facts.arch.to_string())));
    }
}

#[tokio::test(start_paused = true)]
async fn two_plans_for_bare_hosts_have_one_digest_and_change_nothing() {
    let mut rig = Rig::new(3, 1);
    let first = rig.plan(&up()).await.view().digest;
    rig.today += time::Duration::days(1);
    assert_eq!(rig.plan(&up()).await.view().digest, first);
    rig.append("[components.kubelet]\nflags = { v = 2 }");
    assert_ne!(rig.plan(&up()).await.view().digest, first);
    assert!(rig.world.log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_authorities_keys_reach_only_masters() {
    let mut rig = Rig::new(1, 1).installed().await;
    let key = rig.world.host("m1").files["/etc/kubernetes/pki/ca.key"].text.lines().nth(1).unwrap().to_owned();
    let holders = |rig: &mut Rig, host: &str| -> Vec<(String, u32)> {
        let files = rig.world.host(host).files.iter().filter(|(_, file)| file.text.contains(&key));
        files.map(|(path, file)| (path.clone(), file.mode)).collect()
    };
    assert_eq!(holders(&mut rig, "m1"), [("/etc/kubernetes/pki/ca.key".into(), 0o600), (KEYS_PATH.into(), 0o600)]);
    assert_eq!(holders(&mut rig, "w1"), []);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_digest_or_architecture_stops_the_run_before_any_host_changes() {
    let mut rig = Rig::new(1, 1);
    let mut arm64_program = b"\x7fELF\x02\x01".to_vec();
    arm64_program.resize(64, 0);
    arm64_program[18] = 183;
    rig.write("dist/etcd-3.5.32-amd64/etcd", arm64_program);
    rig.replace(
        "runc-{version}-{arch}\"",
        &format!("runc-{{version}}-{{arch}}/runc\", sha256 = \"{}\"", "0".repeat(64)),
    );
    assert_snapshot!(rig.refusal(&up()).await);
}

#[tokio::test(start_paused = true)]
async fn hosts_get_packages_by_their_own_manager_and_a_kernel_fit_for_pods() {
    let mut rig = Rig::new(1, 1);
    let worker = rig.world.host("w1");
    (worker.facts.package_manager, worker.swap_on) = (Some(PackageManager::Dnf), true);
    worker.modules.insert("overlay".to_owned());
    worker.commands.insert("haproxy".to_owned());
    rig.converge().await;
    let mut done = rig.did("packages module sysctl swapoff");
    done.sort_by_key(|line| &line[..2]);
    assert_snapshot!(done.join("\n"));
    assert!(rig.world.host("w1").files["/etc/hosts"].text.starts_with("127.0.0.1 localhost\n# BEGIN"));
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_fails_a_first_install_with_its_journal_and_the_mended_inventory_finishes_it() {
    let mut rig = Rig::new(1, 1);
    rig.append(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"));
    assert_snapshot!(rig.failure(&up()).await);
    rig.replace(CRASHES, "profiling");
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_off_is_left_for_a_later_run() {
    let mut rig = Rig::new(1, 2);
    rig.world.host("w1").on = false;
    let (_, prepared) = rig.prepare(&up()).await.unwrap();
    assert_eq!(Vec::from_iter(prepared.silent.iter().map(|error| &error.message)), ["w1: no route to host"]);
    rig.converge().await;
    assert_eq!(Vec::from_iter(rig.world.api.nodes.keys()), ["m1", "w2"]);

    rig.world.host("w1").on = true;
    rig.world.log.clear();
    rig.converge().await;
    assert!(rig.world.api.nodes["w1"].ready);
    assert_eq!(rig.did("restart"), [""; 0]);
    assert_eq!(rig.did("reload"), ["m1: reload kpush-routes.service", "w2: reload kpush-routes.service"]);
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_off_catches_up() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.world.host("m1").on = false;
    rig.set("pools.web", "labels = { tier = \"web\" }");
    rig.replace("\"w1=198.51.100.21\",", "\"w1=198.51.100.21\", \"w2=198.51.100.22\",");
    rig.converge().await;
    assert_eq!(rig.world.api.nodes["w2"].labels["tier"], "web");
    assert_eq!(rig.record().hosts.len(), 4);

    rig.world.host("m1").on = true;
    rig.converge().await;
    assert_eq!(rig.record().hosts.len(), 5);
    assert_eq!(rig.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_first_install_can_go_pool_by_pool() {
    let mut rig = Rig::new(3, 1);
    rig.run(&up_within("masters", "")).await;
    assert!(rig.world.log.iter().all(|line| !line.starts_with("w1")));
    rig.run(&up_within("web", "")).await;
    let left = rig.plan(&up()).await;
    assert!(left.steps().all(|step| step.playbook == "network" || step.playbook == "record"));
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn an_image_archive_is_loaded_once_into_each_runtime() {
    let rig = Rig::of("1.34.3", "docker", 1, 1);
    rig.write("pause.tar", "a stand-in for an image archive");
    rig.append("[images]\npreload = [\"pause.tar\"]");
    let mut rig = rig.installed().await;
    rig.replace("runtime = \"docker\"", "");
    rig.converge().await;
    assert_eq!(rig.did("load"), ["w1: load pause.tar"]);
}
