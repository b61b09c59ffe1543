//! Budgets, drains and undo, whatever it is that changes.

use insta::assert_snapshot;

use super::rig::{Command, Rig, up, up_with};
use crate::execute::simulated::CRASHES;
use crate::observe::cluster::Cordon;
use crate::observe::workloads::{Budget, Pod};
use crate::plan::{Drain, Eviction};

fn new_containerd(rig: &Rig) {
    rig.publish("containerd", "1.7.30", "");
    rig.replace("1.7.29", "1.7.30");
}

#[tokio::test(start_paused = true)]
async fn a_quarter_of_ten_nodes_is_two_at_a_time_after_one_canary() {
    let rig = Rig::legacy(1, 10);
    rig.set("pools.web", "max_unavailable = \"25%\"");
    let mut rig = rig.installed().await;
    rig.publish("criproxy", "0.14.0", "");
    rig.run(&Command::Upgrade("criproxy", "0.14.0")).await;
    let signs = rig.did("cordon uncordon").into_iter().map(|line| if line.contains("uncordon") { ')' } else { '(' });
    assert_eq!(String::from_iter(signs), "()(())(())(())(())()");
    assert_eq!(rig.world.most_out, 2);
    assert_eq!(rig.running("criproxy"), ["0.14.0"; 10]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_the_operator_cordoned_stays_cordoned() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.world.api.nodes.get_mut("w1").unwrap().cordon = Some(Cordon::Operator);
    new_containerd(&rig);
    rig.converge().await;
    assert_eq!(rig.running("containerd"), ["1.7.30"; 3]);
    let cordons: Vec<_> = rig.world.api.nodes.values().map(|node| node.cordon).collect();
    assert_eq!(cordons, [None, Some(Cordon::Operator), None]);
}

#[tokio::test(start_paused = true)]
async fn no_drain_leaves_pods_where_they_are() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.world.workloads.pods.push(Pod { name: "default/lone".into(), node: "w1".into(), ..Pod::default() });
    new_containerd(&rig);
    rig.run(&up_with(|options| options.drain = Drain::Skip)).await;
    assert_eq!(rig.running("containerd"), ["1.7.30"; 2]);
    assert_eq!(rig.did("cordon drain"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn each_loss_in_a_drain_needs_its_own_flag() {
    let mut rig = Rig::new(1, 1).installed().await;
    let pod = |name: &str| Pod { name: format!("shop/{name}"), node: "w1".into(), managed: true, ..Pod::default() };
    rig.world.workloads.budgets.push(Budget { name: "shop/db".into(), expected: 1, required: 1 });
    rig.world.workloads.pods = vec![
        Pod { budgets: vec!["shop/db".into()], ..pod("db-0") },
        Pod { managed: false, ..pod("debug") },
        Pod { empty_dir: true, ..pod("cache") },
    ];
    new_containerd(&rig);
    assert_snapshot!(rig.refusal(&up()).await);
    let all = Eviction { unmanaged_pods: true, empty_dirs: true, stuck_budgets: true };
    let allowing = |eviction| up_with(|options| options.drain = Drain::Evict(eviction));
    assert_eq!(rig.refusal(&allowing(Eviction { empty_dirs: false, ..all })).await.matches("error:").count(), 1);
    rig.run(&allowing(all)).await;
    assert!(rig.world.workloads.pods.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_never_ends_gives_the_node_back_unchanged() {
    let mut rig = Rig::new(1, 1).installed().await;
    new_containerd(&rig);
    let prepared = rig.prepare(&up()).await.unwrap();
    rig.world.workloads.budgets.push(Budget { name: "shop/db".into(), expected: 1, required: 1 });
    rig.world.workloads.pods.push(Pod { node: "w1".into(), budgets: vec!["shop/db".into()], ..Pod::default() });
    assert_snapshot!(rig.execute(&prepared, usize::MAX).await.unwrap().unwrap_err());
    assert_eq!(rig.did("cordon install uncordon"), ["api: cordon w1", "api: uncordon w1"]);
}

#[tokio::test(start_paused = true)]
async fn a_guard_notices_a_master_that_fails_after_the_plan() {
    let mut rig = Rig::new(3, 0).installed().await;
    rig.append("[components.etcd]\nflags = { log-level = \"warn\" }");
    let prepared = rig.prepare(&up()).await.unwrap();
    rig.world.host("m3").on = false;
    assert_snapshot!(rig.execute(&prepared, usize::MAX).await.unwrap().unwrap_err());
    assert!(rig.world.log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_bad_flag_is_undone_on_the_first_master_and_reaches_no_other() {
    let mut rig = Rig::new(3, 1).installed().await;
    let good = rig.inventory();
    rig.append(&format!("[components.kube-apiserver]\nflags = {{ {CRASHES} = true }}"));
    assert_snapshot!(rig.failure(&up()).await);
    assert!(rig.world.log.iter().all(|line| line.starts_with("m1")));
    rig.write("kpush.toml", good);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_broken_node_goes_first() {
    let mut rig = Rig::new(1, 3).installed().await;
    rig.world.host("w3").stop("kubelet.service");
    new_containerd(&rig);
    rig.converge().await;
    assert_eq!(rig.did("restart")[0], "w3: restart containerd.service");
}

#[tokio::test(start_paused = true)]
async fn etcds_leader_restarts_last() {
    let mut rig = Rig::new(3, 0).installed().await;
    rig.world.etcd.leader = Some("m2".to_owned());
    rig.append("[components.etcd]\nflags = { log-level = \"warn\" }");
    rig.converge().await;
    assert_eq!(rig.did("restart"), ["m1", "m3", "m2"].map(|master| format!("{master}: restart etcd.service")));
}

#[tokio::test(start_paused = true)]
async fn a_change_of_runtime_drains_each_node_and_removes_what_the_old_one_left() {
    for (kubernetes, from, to, gone) in [
        ("1.34.3", "containerd", "docker", "containerd"),
        ("1.34.3", "docker", "containerd", "cri-dockerd"),
        ("1.16.4", "docker", "criproxy", "containerd"),
        ("1.16.4", "criproxy", "docker", "criproxy"),
    ] {
        let mut rig = Rig::of(kubernetes, from, 1, 2).installed().await;
        rig.replace(&format!("runtime = \"{from}\""), &format!("runtime = \"{to}\""));
        rig.converge().await;
        assert_eq!(rig.did("drain"), ["api: drain w1", "api: drain w2"], "from {from} to {to}");
        let worker = rig.world.host("w2");
        assert!(worker.files.keys().chain(worker.units.keys()).all(|name| !name.contains(gone)), "{gone} is left");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_runtime_that_fails_gives_way_to_the_old_one() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.publish("cri-dockerd", "0.4.3", CRASHES);
    rig.replace("runtime = \"containerd\"", "runtime = \"docker\"");
    assert_snapshot!(rig.failure(&up()).await);
    rig.replace("runtime = \"docker\"", "runtime = \"containerd\"");
    rig.assert_converged().await;
}
