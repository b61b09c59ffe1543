//! Budgets, drains and undo, whatever it is that changes.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with};
use crate::host::simulated::CRASHES;
use crate::plan::{Drain, Eviction};
use crate::probe::cluster::Cordon;
use crate::probe::workloads::{Budget, Pod};

fn new_containerd(fixture: &Fixture) {
    fixture.publish("containerd", "1.7.30", "");
    fixture.replace("1.7.29", "1.7.30");
}

#[tokio::test(start_paused = true)]
async fn a_quarter_of_ten_nodes_is_two_at_a_time_after_one_canary() {
    let fixture = Fixture::legacy(1, 10);
    fixture.set("pools.web", "max_unavailable = \"25%\"");
    let mut fixture = fixture.installed().await;
    fixture.publish("criproxy", "0.14.0", "");
    fixture.run(&Command::Upgrade("criproxy", "0.14.0")).await;
    let signs =
        fixture.did("cordon uncordon").into_iter().map(|line| if line.contains("uncordon") { ')' } else { '(' });
    assert_eq!(String::from_iter(signs), "()(())(())(())(())()");
    assert_eq!(fixture.world.most_out, 2);
    assert_eq!(fixture.running("criproxy"), ["0.14.0"; 10]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_the_operator_cordoned_stays_cordoned() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.world.api.nodes.get_mut("w1").unwrap().cordon = Some(Cordon::Operator);
    new_containerd(&fixture);
    fixture.converge().await;
    assert_eq!(fixture.running("containerd"), ["1.7.30"; 3]);
    let cordons: Vec<_> = fixture.world.api.nodes.values().map(|node| node.cordon).collect();
    assert_eq!(cordons, [None, Some(Cordon::Operator), None]);
}

#[tokio::test(start_paused = true)]
async fn no_drain_leaves_pods_where_they_are() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.world.workloads.pods.push(Pod { name: "default/lone".into(), node: "w1".into(), ..Pod::default() });
    new_containerd(&fixture);
    fixture.run(&up_with(|options| options.drain = Drain::Skip)).await;
    assert_eq!(fixture.running("containerd"), ["1.7.30"; 2]);
    assert_eq!(fixture.did("cordon drain"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn each_loss_in_a_drain_needs_its_own_flag() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let pod = |name: &str| Pod { name: format!("shop/{name}"), node: "w1".into(), managed: true, ..Pod::default() };
    fixture.world.workloads.budgets.push(Budget { name: "shop/db".into(), expected: 1, required: 1 });
    fixture.world.workloads.pods = vec![
        Pod { budgets: vec!["shop/db".into()], ..pod("db-0") },
        Pod { managed: false, ..pod("debug") },
        Pod { empty_dir: true, ..pod("cache") },
    ];
    new_containerd(&fixture);
    assert_snapshot!(fixture.refusal(&up()).await);
    let all = Eviction { unmanaged_pods: true, empty_dirs: true, stuck_budgets: true };
    let allowing = |eviction| up_with(|options| options.drain = Drain::Evict(eviction));
    assert_eq!(fixture.refusal(&allowing(Eviction { empty_dirs: false, ..all })).await.matches("error:").count(), 1);
    fixture.run(&allowing(all)).await;
    assert!(fixture.world.workloads.pods.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_never_ends_gives_the_node_back_unchanged() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    new_containerd(&fixture);
    let prepared = fixture.prepare(&up()).await.unwrap();
    fixture.world.workloads.budgets.push(Budget { name: "shop/db".into(), expected: 1, required: 1 });
    fixture.world.workloads.pods.push(Pod { node: "w1".into(), budgets: vec!["shop/db".into()], ..Pod::default() });
    assert_snapshot!(fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err());
    assert_eq!(fixture.did("cordon install uncordon"), ["api: cordon w1", "api: uncordon w1"]);
}

#[tokio::test(start_paused = true)]
async fn a_guard_notices_a_master_that_fails_after_the_plan() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.append("[components.etcd]\nflags = { log-level = \"warn\" }");
    let prepared = fixture.prepare(&up()).await.unwrap();
    fixture.world.host("m3").on = false;
    assert_snapshot!(fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err());
    assert!(fixture.world.log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_bad_flag_is_undone_on_the_first_master_and_reaches_no_other() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let good = fixture.inventory();
    fixture.append(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"));
    assert_snapshot!(fixture.failure(&up()).await);
    assert!(fixture.world.log.iter().all(|line| line.starts_with("m1")));
    fixture.write("kpush.toml", good);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_broken_node_goes_first() {
    let mut fixture = Fixture::new(1, 3).installed().await;
    fixture.world.host("w3").stop("kubelet.service");
    new_containerd(&fixture);
    fixture.converge().await;
    assert_eq!(fixture.did("restart")[0], "w3: restart containerd.service");
}

#[tokio::test(start_paused = true)]
async fn etcds_leader_restarts_last() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.world.etcd.leader = Some("m2".to_owned());
    fixture.append("[components.etcd]\nflags = { log-level = \"warn\" }");
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["m1", "m3", "m2"].map(|master| format!("{master}: restart etcd.service")));
}

#[tokio::test(start_paused = true)]
async fn a_change_of_runtime_drains_each_node_and_removes_what_the_old_one_left() {
    for (kubernetes, from, to, gone) in [
        ("1.34.3", "containerd", "docker", "containerd"),
        ("1.34.3", "docker", "containerd", "cri-dockerd"),
        ("1.16.4", "docker", "criproxy", "containerd"),
        ("1.16.4", "criproxy", "docker", "criproxy"),
    ] {
        let mut fixture = Fixture::of(kubernetes, from, 1, 2).installed().await;
        fixture.replace(&format!("runtime = \"{from}\""), &format!("runtime = \"{to}\""));
        fixture.converge().await;
        assert_eq!(fixture.did("drain"), ["api: drain w1", "api: drain w2"], "from {from} to {to}");
        let worker = fixture.world.host("w2");
        assert!(worker.files.keys().chain(worker.units.keys()).all(|name| !name.contains(gone)), "{gone} is left");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_runtime_that_fails_gives_way_to_the_old_one() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.publish("cri-dockerd", "0.4.3", CRASHES);
    fixture.replace("runtime = \"containerd\"", "runtime = \"docker\"");
    assert_snapshot!(fixture.failure(&up()).await);
    fixture.replace("runtime = \"docker\"", "runtime = \"containerd\"");
    fixture.assert_converged().await;
}
