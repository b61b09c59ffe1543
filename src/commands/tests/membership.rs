//! Hosts come and go: by command, by accident, and with runs that are killed on the way.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::fixture::{Command, Fixture, up, up_with, up_within};
use super::kills::kill_everywhere;
use crate::host::simulated::Machine;
use crate::pipeline::membership::IfUnreachable;
use crate::probe::Lease;
use crate::probe::workloads::Pod;
use crate::ui::{self, Detail};

fn add(names: &[&str]) -> Command {
    let entry = |name: &&str| {
        let base = if name.starts_with('m') { 10 } else { 20 };
        format!("{name}=198.51.100.{}", base + name[1..].parse::<usize>().unwrap())
    };
    Command::Add(names.iter().map(entry).collect())
}

fn remove(names: &[&str]) -> Command {
    Command::Remove(names.iter().map(|name| name.to_string()).collect(), IfUnreachable::Refuse)
}

fn reinstall(fixture: &mut Fixture, name: &str) {
    let machine = fixture.world.host(name);
    *machine = Machine::bare(machine.facts.clone());
    machine.facts.routes.clear();
}

fn voters(fixture: &Fixture) -> Vec<&str> {
    fixture.world.etcd.members.iter().map(String::as_str).collect()
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_goes_first_and_takes_pods_last() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    let plan = fixture.plan(&add(&["w2"])).await;
    assert!(!plan.disrupts());
    assert_eq!(plan.notes.len(), 1, "{:?}", plan.notes);
    assert!(plan.notes[0].starts_with("kubelet on m1, w1 has a change that needs a restart"));

    fixture.run(&add(&["w2"])).await;
    assert_eq!(fixture.did("restart"), [""; 0]);
    let order = fixture.did("save reload node");
    assert_eq!(order, ["m1: reload kpush-routes.service", "w1: reload kpush-routes.service", "api: node w2"]);
    let last_start = fixture.world.log.iter().rposition(|line| line.starts_with("w2: start")).unwrap();
    assert!(!fixture.world.log[..last_start].iter().any(|line| line.contains(": reload")));
    assert!(fixture.plan(&add(&["w2"])).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_gets_the_clusters_version_and_a_bystander_may_be_away() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.publish("containerd", "1.7.30", "");
    fixture.replace("1.7.29", "1.7.30");
    fixture.world.host("w1").on = false;
    let (_, prepared) = fixture.prepare(&add(&["w3"])).await.unwrap();
    assert_eq!(prepared.silent[0].message, "w1: no route to host");

    fixture.run(&add(&["w3"])).await;
    fixture.world.host("w1").on = true;
    assert_eq!(fixture.running("containerd"), ["1.7.29"; 4]);
    fixture.converge().await;
    assert_eq!(fixture.running("containerd"), ["1.7.30"; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_master_leaves_the_balancers_then_etcd_and_is_wiped_last() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let plan = ui::plan::text(&fixture.plan(&remove(&["m1"])).await, Detail::Normal);
    let headlines = plan
        .lines()
        .filter(|line| !line.starts_with("    ") && !line.starts_with("  remove") && !line.starts_with("Plan digest"));
    insta::assert_snapshot!(Vec::from_iter(headlines).join("\n"));
    fixture.run(&remove(&["m1"])).await;
    assert_eq!(voters(&fixture), ["m2", "m3"]);
    assert_eq!(Vec::from_iter(fixture.world.host("m1").files.keys()), ["/etc/hosts", "/etc/sysctl.conf"]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn what_is_refused() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let mut said = vec![fixture.refusal(&remove(&["w11"])).await];
    fixture.world.host("m3").on = false;
    said.push(fixture.refusal(&remove(&["m2"])).await);
    said.push(fixture.refusal(&remove(&["m3"])).await);
    let inventory = fixture.inventory();
    said.push(fixture.refusal(&add(&["m4"])).await);
    assert_eq!(fixture.inventory(), inventory);
    fixture.world.host("m3").on = true;

    let removal = fixture.prepare(&remove(&["w1"])).await.unwrap();
    assert!(fixture.execute(&removal, 6).await.is_none());
    said.push(fixture.refusal(&up()).await);
    fixture.run(&remove(&["w1"])).await;
    fixture.write("kpush.toml", inventory);
    said.push(fixture.refusal(&up()).await);
    fixture.run(&up_with(|options| options.overrides.readmitted = ["w1".parse().unwrap()].into())).await;

    fixture.world.host("m2").lease = Some(Lease { id: "1".into(), holder: "ops@laptop since noon".into(), live: true });
    said.push(fixture.refusal(&add(&["w2"])).await);
    insta::assert_snapshot!(said.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_plan_is_not_run_once_another_run_has_written() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let stale = fixture.prepare(&add(&["w2"])).await.unwrap();
    fixture.world.host("w1").swap_on = true;
    fixture.converge().await;
    fixture.world.log.clear();
    let error = fixture.execute(&stale, usize::MAX).await.unwrap().unwrap_err();
    assert!(error.message.starts_with("m1: another run, which has ended, was here"), "{error}");
    assert_eq!(fixture.world.log, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn two_wiped_masters_of_five_join_again() {
    let mut fixture = Fixture::new(5, 0).installed().await;
    reinstall(&mut fixture, "m1");
    reinstall(&mut fixture, "m4");
    fixture.converge().await;
    let expected = [
        "expel etcd member m1",
        "expel etcd member m4",
        "join etcd member m1",
        "promote etcd member m1",
        "join etcd member m4",
        "promote etcd member m4",
    ];
    assert_eq!(fixture.did("expel join promote"), expected.map(|line| format!("api: {line}")));
}

async fn survives_a_kill_anywhere(fixture: Fixture, command: Command, masters: &[&str]) {
    let mut fixture = kill_everywhere(fixture, &command, &command).await;
    fixture.assert_converged().await;
    assert_eq!(voters(&fixture), masters);
    let listed = fixture.project().inventory.hosts.into_iter().map(|host| host.name.unwrap().to_string());
    assert!(fixture.world.api.nodes.keys().eq(&BTreeSet::from_iter(listed)));
}

#[tokio::test(start_paused = true)]
async fn adding_a_worker_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Fixture::new(1, 1).installed().await, add(&["w2"]), &["m1"]).await;
}

#[tokio::test(start_paused = true)]
async fn removing_a_worker_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Fixture::new(1, 1).installed().await, remove(&["w1"]), &["m1"]).await;
}

#[tokio::test(start_paused = true)]
async fn adding_a_master_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Fixture::new(1, 0).installed().await, add(&["m2"]), &["m1", "m2"]).await;
}

#[tokio::test(start_paused = true)]
async fn removing_a_master_survives_a_kill_anywhere() {
    survives_a_kill_anywhere(Fixture::new(3, 0).installed().await, remove(&["m1"]), &["m2", "m3"]).await;
}

/// Applies one random event, such as an addition, a removal or a power cut, to the host with this number.
async fn happen(fixture: &mut Fixture, (what, number, kill_after): (u8, usize, usize)) -> Option<bool> {
    let name = if number < 5 { format!("m{}", number + 1) } else { format!("w{}", number - 4) };
    let exists = fixture.world.machines.values().any(|machine| machine.facts.hostname == name);
    let command = match what {
        0..=2 => add(&[&name]),
        3 | 4 => Command::Remove(vec![name.clone()], IfUnreachable::Dead),
        5 if exists => {
            // A host that was removed while dead must never return with its disk.
            let listed = fixture.inventory().contains(&name);
            let machine = fixture.world.host(&name);
            machine.on = !machine.on && listed;
            return None;
        }
        6 if exists => {
            reinstall(fixture, &name);
            return None;
        }
        _ => up(),
    };
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    let prepared = fixture.prepare(&command).await.ok()?;
    let had_quorum = fixture.world.has_quorum();
    let outcome = fixture.execute(&prepared, if kill_after < 60 { kill_after + 1 } else { usize::MAX }).await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    fixture.world.catch_up();
    assert!(fixture.world.has_quorum() || !had_quorum, "the quorum is gone");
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
            let mut fixture = Fixture::new(masters, 1).installed().await;
            for event in history {
                succeeded.set(succeeded.get() + usize::from(happen(&mut fixture, event).await == Some(true)));
                let hosts = fixture.project().inventory.hosts;
                let machines = hosts.iter().filter_map(|host| fixture.world.machines.get(&host.address));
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
    let fixture = Fixture::new(1, 1);
    fixture.set("network", "pods = \"10.244.0.0/23\"");
    let mut fixture = fixture.installed().await;
    fixture.replace("w1=198.51.100.21", "w2=198.51.100.22");
    assert!(
        fixture.refusal(&up()).await.starts_with("error: w2 gets no pod range: every /24 of 10.244.0.0/23 is taken")
    );

    fixture.replace("w2=198.51.100.22", "w1=198.51.100.21");
    fixture.run(&remove(&["w1"])).await;
    fixture.run(&add(&["w2"])).await;
    assert_eq!(fixture.record().hosts[&"w2".parse().unwrap()].pod_ranges.to_string(), "10.244.1.0/24");
}

#[tokio::test(start_paused = true)]
async fn removing_a_dead_master_lets_a_reinstalled_one_join() {
    let mut fixture = Fixture::new(5, 0).installed().await;
    fixture.world.host("m3").on = false;
    reinstall(&mut fixture, "m1");
    assert!(fixture.refusal(&up()).await.starts_with("error: m1: it cannot join etcd while the member m3 is down"));
    fixture.run(&Command::Remove(vec!["m3".into()], IfUnreachable::Dead)).await;
    assert_eq!(voters(&fixture), ["m1", "m2", "m4", "m5"]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_keeps_its_taint_while_a_limit_leaves_its_peers_without_routes() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.replace("\"w1=", "\"w2=198.51.100.22\", \"w1=");
    assert!(fixture.plan(&up_within("w2", "")).await.notes[0].starts_with("w2 takes no pods until"));
    fixture.run(&up_within("w2", "")).await;
    assert_eq!(fixture.did("node"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_drained_is_not_wiped_with_data_on_it() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let pod = Pod { name: "default/cache".into(), node: "w1".into(), managed: true, empty_dir: true, ..Pod::default() };
    fixture.world.workloads.pods.push(pod);
    fixture.world.host("w1").stop("kubelet.service");
    assert!(fixture.refusal(&remove(&["w1"])).await.contains("default/cache on w1"));
}

#[tokio::test(start_paused = true)]
async fn a_host_that_was_deleted_from_the_inventory_is_drained_if_it_is_still_that_host() {
    let mut fixture = Fixture::new(1, 3).installed().await;
    fixture.replace("  \"w2=198.51.100.22\",\n  \"w3=198.51.100.23\",\n", "");
    let (inventory, remove) =
        (fixture.inventory(), |name: &str| Command::Remove(vec![name.to_owned()], IfUnreachable::Refuse));
    fixture.run(&remove("198.51.100.22")).await;
    assert!(fixture.did("drain").len() == 1 && fixture.record().removed.iter().any(|name| name.as_str() == "w2"));
    assert!(fixture.world.host("w2").process("kubelet.service").is_none());
    assert_eq!(fixture.inventory(), inventory);

    fixture.world.host("w3").files.remove(crate::probe::MEMBERSHIP_PATH);
    let refusal = fixture.refusal(&remove("w3")).await;
    assert!(refusal.contains("w3 is not in the inventory, and was not found at the address"), "{refusal}");
}
