//! First installs, and what a second run leaves alone.

use insta::assert_snapshot;

use super::fixture::{Fixture, up, up_within};
use crate::host::simulated::CRASHES;
use crate::names::Arch;
use crate::probe::{ETCD_BOOTSTRAP_PATH, KEYS_PATH, PackageManager};

#[tokio::test(start_paused = true)]
async fn a_second_plan_is_empty_with_one_three_and_five_masters() {
    for (masters, workers) in [(1, 0), (3, 2), (5, 1)] {
        let fixture = Fixture::new(masters, workers).installed().await;
        assert_eq!(fixture.world.etcd.started.len(), masters);
        assert_eq!(fixture.world.api.nodes.values().filter(|node| node.ready).count(), masters + workers);
        assert!(fixture.world.machines.values().all(|machine| !machine.files.contains_key(ETCD_BOOTSTRAP_PATH)));
    }
}

#[tokio::test(start_paused = true)]
async fn each_architecture_gets_its_own_programs() {
    let mut fixture = Fixture::new(3, 2);
    fixture.world.host("m2").facts.arch = Arch::Arm64;
    fixture.world.host("w1").facts.arch = Arch::Arm64;
    fixture.converge().await;
    for machine in fixture.world.machines.values() {
        assert!(machine.store.len() > 5);
        assert!(machine.store.values().all(|program| program.contains(&machine.facts.arch.to_string())));
    }
}

#[tokio::test(start_paused = true)]
async fn two_plans_for_bare_hosts_have_one_digest_and_change_nothing() {
    let mut fixture = Fixture::new(3, 1);
    let first = fixture.plan(&up()).await.digest();
    fixture.today += time::Duration::days(1);
    assert_eq!(fixture.plan(&up()).await.digest(), first);
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    assert_ne!(fixture.plan(&up()).await.digest(), first);
    assert!(fixture.world.log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_authorities_keys_reach_only_masters() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let key = fixture.world.host("m1").files["/etc/kubernetes/pki/ca.key"].text.lines().nth(1).unwrap().to_owned();
    let holders = |fixture: &mut Fixture, host: &str| -> Vec<(String, u32)> {
        let files = fixture.world.host(host).files.iter().filter(|(_, file)| file.text.contains(&key));
        files.map(|(path, file)| (path.clone(), file.mode)).collect()
    };
    let paths = ["/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/signing-ca.key", KEYS_PATH];
    assert_eq!(holders(&mut fixture, "m1"), paths.map(|path| (path.to_owned(), 0o600)));
    assert_eq!(holders(&mut fixture, "w1"), []);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_digest_or_architecture_stops_the_run_before_any_host_changes() {
    let mut fixture = Fixture::new(1, 1);
    let mut arm64_program = b"\x7fELF\x02\x01".to_vec();
    arm64_program.resize(64, 0);
    arm64_program[18] = 183;
    fixture.write("dist/etcd-3.5.32-amd64/etcd", arm64_program);
    fixture.replace(
        "runc-{version}-{arch}\"",
        &format!("runc-{{version}}-{{arch}}/runc\", sha256 = \"{}\"", "0".repeat(64)),
    );
    assert_snapshot!(fixture.refusal(&up()).await);
}

#[tokio::test(start_paused = true)]
async fn hosts_get_packages_by_their_own_manager_and_a_kernel_fit_for_pods() {
    let mut fixture = Fixture::new(1, 1);
    let worker = fixture.world.host("w1");
    (worker.facts.package_manager, worker.swap_on) = (Some(PackageManager::Dnf), true);
    worker.modules.insert("overlay".to_owned());
    worker.commands.insert("haproxy".to_owned());
    fixture.converge().await;
    let mut done = fixture.did("packages module sysctl swapoff");
    done.sort_by_key(|line| &line[..2]);
    assert_snapshot!(done.join("\n"));
    assert!(fixture.world.host("w1").files["/etc/hosts"].text.starts_with("127.0.0.1 localhost\n# BEGIN"));
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_fails_a_first_install_with_its_journal_and_the_mended_inventory_finishes_it() {
    let mut fixture = Fixture::new(1, 1);
    fixture.append(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"));
    assert_snapshot!(fixture.failure(&up()).await);
    fixture.replace(CRASHES, "profiling");
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_off_is_left_for_a_later_run() {
    let mut fixture = Fixture::new(1, 2);
    fixture.world.host("w1").on = false;
    let (_, prepared) = fixture.prepare(&up()).await.unwrap();
    assert_eq!(Vec::from_iter(prepared.silent.iter().map(|error| &error.message)), ["w1: no route to host"]);
    fixture.converge().await;
    assert_eq!(Vec::from_iter(fixture.world.api.nodes.keys()), ["m1", "w2"]);

    fixture.world.host("w1").on = true;
    fixture.world.log.clear();
    fixture.converge().await;
    assert!(fixture.world.api.nodes["w1"].ready);
    assert_eq!(fixture.did("restart"), [""; 0]);
    assert_eq!(fixture.did("reload"), ["m1: reload kpush-routes.service", "w2: reload kpush-routes.service"]);
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_off_catches_up() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.world.host("m1").on = false;
    fixture.set("pools.web", "labels = { tier = \"web\" }");
    fixture.replace("\"w1=198.51.100.21\",", "\"w1=198.51.100.21\", \"w2=198.51.100.22\",");
    fixture.converge().await;
    assert_eq!(fixture.world.api.nodes["w2"].labels["tier"], "web");
    assert_eq!(fixture.record().hosts.len(), 4);

    fixture.world.host("m1").on = true;
    fixture.converge().await;
    assert_eq!(fixture.record().hosts.len(), 5);
    assert_eq!(fixture.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_first_install_can_go_pool_by_pool() {
    let mut fixture = Fixture::new(3, 1);
    fixture.run(&up_within("masters", "")).await;
    assert!(fixture.world.log.iter().all(|line| !line.starts_with("w1")));
    fixture.run(&up_within("web", "")).await;
    let left = fixture.plan(&up()).await;
    assert!(left.steps().all(|step| step.playbook == "network" || step.playbook == "record"));
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn an_image_archive_is_loaded_once_into_each_runtime() {
    let fixture = Fixture::of("1.34.3", "docker", 1, 1);
    fixture.write("pause.tar", "a stand-in for an image archive");
    fixture.append("[images]\npreload = [\"pause.tar\"]");
    let mut fixture = fixture.installed().await;
    fixture.replace("runtime = \"docker\"", "");
    fixture.converge().await;
    assert_eq!(fixture.did("load"), ["w1: load pause.tar"]);
}
