//! Hosts come and go: by command, by accident, and with runs that are killed on the way.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::kills::kill_everywhere;
use super::rig::{Command, Rig, up, up_with, up_within};
use crate::converge::membership::Silence;
use crate::execute::simulated::Machine;
use crate::observe::Lease;
use crate::observe::workloads::Pod;
use crate::ui::{self, Detail};

fn add(names: &[&str]) -> Command {
    let entry = |name: &&str| {
        let base = if name.starts_with('m') { 10 } else { 20 };
        format!("{name}=198.51.100.{}", base + name[1..].parse::<usize>().unwrap())
    };
    Command::Add(names.iter().map(entry).collect())
}

fn remove(names: &[&str]) -> Command {
    Command::Remove(names.iter().map(|name| name.to_string()).collect(), Silence::Refuse)
}

fn reinstall(rig: &mut Rig, name: &str) {
    let machine = rig.world.host(name);
    *machine = Machine::bare(machine.facts.clone());
    machine.facts.routes.clear();
}

fn voters(rig: &Rig) -> Vec<&str> {
    rig.world.etcd.members.iter().map(String::as_str).collect()
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_goes_first_and_takes_pods_last() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.append("[components.kubelet]\nflags = { v = 2 }");
    let plan = rig.plan(&add(&["w2"])).await;
    assert!(!plan.disrupts());
    assert_eq!(plan.notes.len(), 1, "{:?}", plan.notes);
    assert!(plan.notes[0].starts_with("kubelet on m1, w1 has a change that needs a restart"));

    rig.run(&add(&["w2"])).await;
    assert_eq!(rig.did("restart"), [""; 0]);
    let order = rig.did("save reload node");
    assert_eq!(order, ["m1: reload kpush-routes.service", "w1: reload kpush-routes.service", "api: node w2"]);
    let last_start = rig.world.log.iter().rposition(|line| line.starts_with("w2: start")).unwrap();
    assert!(!rig.world.log[..last_start].iter().any(|line| line.contains(": reload")));
    assert!(rig.plan(&add(&["w2"])).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_gets_the_clusters_version_and_a_bystander_may_be_away() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.publish("containerd", "1.7.30", "");
    rig.replace("1.7.29", "1.7.30");
    rig.world.host("w1").on = false;
    let (_, prepared) = rig.prepare(&add(&["w3"])).await.unwrap();
    assert_eq!(prepared.silent[0].message, "w1: no route to host");

    rig.run(&add(&["w3"])).await;
    rig.world.host("w1").on = true;
    assert_eq!(rig.running("containerd"), ["1.7.29"; 4]);
    rig.converge().await;
    assert_eq!(rig.running("containerd"), ["1.7.30"; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_master_leaves_the_balancers_then_etcd_and_is_wiped_last() {
    let mut rig = Rig::new(3, 1).installed().await;
    let plan = ui::plan::text(&rig.plan(&remove(&["m1"])).await, Detail::Normal);
    let headlines = plan
        .lines()
        .filter(|line| !line.starts_with("    ") && !line.starts_with("  remove") && !line.starts_with("Plan digest"));
    insta::assert_snapshot!(Vec::from_iter(headlines).join("\n"));
    rig.run(&remove(&["m1"])).await;
    assert_eq!(voters(&rig), ["m2", "m3"]);
    assert_eq!(Vec::from_iter(rig.world.host("m1").files.keys()), ["/etc/hosts", "/etc/sysctl.conf"]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn what_is_refused() {
    let mut rig = Rig::new(3, 1).installed().await;
    let mut said = vec![rig.refusal(&remove(&["w11"])).await];
    rig.world.host("m3").on = false;
    said.push(rig.refusal(&remove(&["m2"])).await);
    said.push(rig.refusal(&remove(&["m3"])).await);
    let inventory = rig.inventory();
    said.push(rig.refusal(&add(&["m4"])).await);
    assert_eq!(rig.inventory(), inventory);
    rig.world.host("m3").on = true;

    let removal = rig.prepare(&remove(&["w1"])).await.unwrap();
    assert!(rig.execute(&removal, 6).await.is_none());
    said.push(rig.refusal(&up()).await);
    rig.run(&remove(&["w1"])).await;
    rig.write("kpush.toml", inventory);
    said.push(rig.refusal(&up()).await);
    rig.run(&up_with(|options| options.consent.readmitted = ["w1".parse().unwrap()].into())).await;

    rig.world.host("m2").lease = Some(Lease { id: "1".into(), holder: "ops@laptop since noon".into(), live: true });
    said.push(rig.refusal(&add(&["w2"])).await);
    insta::assert_snapshot!(said.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_plan_is_not_run_once_another_run_has_written() {
    let mut rig = Rig::new(1, 1).installed().await;
    let stale = rig.prepare(&add(&["w2"])).await.unwrap();
    rig.world.host("w1").swap_on = true;
    rig.converge().await;
    rig.world.log.clear();
    let error = rig.execute(&stale, usize::MAX).await.unwrap().unwrap_err();
    assert!(error.message.starts_with("m1: another run, which has ended, was here"), "{error}");
    assert_eq!(rig.world.log, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn two_wiped_masters_of_five_join_again() {
    let mut rig = Rig::new(5, 0).installed().await;
    reinstall(&mut rig, "m1");
    reinstall(&mut rig, "m4");
    rig.converge().await;
    let expected = [
        "expel etcd member m1",
        "expel etcd member m4",
        "join etcd member m1",
        "promote etcd member m1",
        "join etcd member m4",
        "promote etcd member m4",
    ];
    assert_eq!(rig.did("expel join promote"), expected.map(|line| format!("api: {line}")));
}

async fn survives_a_kill_anywhere(rig: Rig, command: Command, masters: &[&str]) {
    let mut rig = kill_everywhere(rig, &command, &command).await;
    rig.assert_converged().await;
    assert_eq!(voters(&rig), masters);
    let listed = rig.project().inventory.hosts.into_iter().map(|host| host.name.unwrap().to_string());
    assert!(rig.world.api.nodes.keys().eq(&BTreeSet::from_iter(listed)));
}

#[tokio::test(start_paused = true)]
async fn adding_a_worker_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Rig::new(1, 1).installed().await, add(&["w2"]), &["m1"]).await;
}

#[tokio::test(start_paused = true)]
async fn removing_a_worker_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Rig::new(1, 1).installed().await, remove(&["w1"]), &["m1"]).await;
}

#[tokio::test(start_paused = true)]
async fn adding_a_master_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Rig::new(1, 0).installed().await, add(&["m2"]), &["m1", "m2"]).await;
}

#[tokio::test(start_paused = true)]
async fn removing_a_master_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Rig::new(3, 0).installed().await, remove(&["m1"]), &["m2", "m3"]).await;
}

/// One thing that an operator or fate does to the host with this number.
async fn happen(rig: &mut Rig, (what, number, kill_after): (u8, usize, usize)) -> Option<bool> {
    let name = if number < 5 { format!("m{}", number + 1) } else { format!("w{}", number - 4) };
    let exists = rig.world.machines.values().any(|machine| machine.facts.hostname == name);
    let command = match what {
        0..=2 => add(&[&name]),
        3 | 4 => Command::Remove(vec![name.clone()], Silence::Dead),
        5 if exists => {
            // A host that was removed while dead must never return with its disk.
            let listed = rig.inventory().contains(&name);
            let machine = rig.world.host(&name);
            machine.on = !machine.on && listed;
            return None;
        }
        6 if exists => {
            reinstall(rig, &name);
            return None;
        }
        _ => up(),
    };
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    let prepared = rig.prepare(&command).await.ok()?;
    let had_quorum = rig.world.has_quorum();
    let outcome = rig.execute(&prepared, if kill_after < 60 { kill_after + 1 } else { usize::MAX }).await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    rig.world.catch_up();
    assert!(rig.world.has_quorum() || !had_quorum, "the quorum is gone");
    outcome.map(|outcome| outcome.is_ok())
}

/// The simulation itself panics at an action that costs the quorum or starts an old member empty.
#[test]
fn no_history_loses_the_quorum_or_shares_a_range() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let config = Config { cases: 40, failure_persistence: None, max_shrink_iters: 60, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let succeeded = std::cell::Cell::new(0);
    let histories = (prop_oneof![Just(1usize), Just(3)], vec((0u8..8, 0usize..8, 0usize..240), 12));
    let outcome = runner.run(&histories, |(masters, history)| {
        runtime.block_on(async {
            let mut rig = Rig::new(masters, 1).installed().await;
            for event in history {
                succeeded.set(succeeded.get() + usize::from(happen(&mut rig, event).await == Some(true)));
                let hosts = rig.project().inventory.hosts;
                let machines = hosts.iter().filter_map(|host| rig.world.machines.get(&host.address));
                let ranges: Vec<&String> = machines
                    .filter_map(|machine| Some(&machine.files.get("/etc/cni/net.d/10-kpush.conflist")?.text))
                    .collect();
                assert_eq!(BTreeSet::from_iter(&ranges).len(), ranges.len(), "two nodes have one range");
            }
        });
        Ok(())
    });
    outcome.unwrap();
    assert!(succeeded.get() > 100, "only {} commands got anywhere", succeeded.get());
}

#[tokio::test(start_paused = true)]
async fn a_full_pod_network_is_refused_until_a_host_is_removed() {
    let rig = Rig::new(1, 1);
    rig.set("network", "pods = \"10.244.0.0/23\"");
    let mut rig = rig.installed().await;
    rig.replace("w1=198.51.100.21", "w2=198.51.100.22");
    assert!(rig.refusal(&up()).await.starts_with("error: w2 gets no pod range: every /24 of 10.244.0.0/23 is taken"));

    rig.replace("w2=198.51.100.22", "w1=198.51.100.21");
    rig.run(&remove(&["w1"])).await;
    rig.run(&add(&["w2"])).await;
    assert_eq!(rig.record().hosts[&"w2".parse().unwrap()].pod_range.to_string(), "10.244.1.0/24");
}

#[tokio::test(start_paused = true)]
async fn removing_a_dead_master_lets_a_reinstalled_one_join() {
    let mut rig = Rig::new(5, 0).installed().await;
    rig.world.host("m3").on = false;
    reinstall(&mut rig, "m1");
    assert!(rig.refusal(&up()).await.starts_with("error: m1: it cannot join etcd while the member m3 is down"));
    rig.run(&Command::Remove(vec!["m3".into()], Silence::Dead)).await;
    assert_eq!(voters(&rig), ["m1", "m2", "m4", "m5"]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_keeps_its_taint_while_a_limit_leaves_its_peers_without_routes() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.replace("\"w1=", "\"w2=198.51.100.22\", \"w1=");
    assert!(rig.plan(&up_within("w2", "")).await.notes[0].starts_with("w2 takes no pods until"));
    rig.run(&up_within("w2", "")).await;
    assert_eq!(rig.did("node"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_drained_is_not_wiped_with_data_on_it() {
    let mut rig = Rig::new(1, 1).installed().await;
    let pod = Pod { name: "default/cache".into(), node: "w1".into(), managed: true, empty_dir: true, ..Pod::default() };
    rig.world.workloads.pods.push(pod);
    rig.world.host("w1").stop("kubelet.service");
    assert!(rig.refusal(&remove(&["w1"])).await.contains("default/cache on w1"));
}

#[tokio::test(start_paused = true)]
async fn a_host_that_was_deleted_from_the_inventory_is_drained_if_it_is_still_that_host() {
    let mut rig = Rig::new(1, 3).installed().await;
    rig.replace("  \"w2=198.51.100.22\",\n  \"w3=198.51.100.23\",\n", "");
    let (inventory, remove) = (rig.inventory(), |name: &str| Command::Remove(vec![name.to_owned()], Silence::Refuse));
    rig.run(&remove("198.51.100.22")).await;
    assert!(rig.did("drain").len() == 1 && rig.record().removed.iter().any(|name| name.as_str() == "w2"));
    assert!(rig.world.host("w2").process("kubelet.service").is_none());
    assert_eq!(rig.inventory(), inventory);

    rig.world.host("w3").files.remove(crate::observe::MEMBERSHIP_PATH);
    let refusal = rig.refusal(&remove("w3")).await;
    assert!(refusal.contains("w3 is not in the inventory, and was not found at the address"), "{refusal}");
}
