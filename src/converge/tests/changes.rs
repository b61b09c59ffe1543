//! Edits to the inventory of a live cluster, and the passing of time.

use super::rig::{Rig, up, up_within};
use crate::observe::objects::ObjectName;

const API_SERVERS: [&str; 3] =
    ["m1: restart kube-apiserver.service", "m2: restart kube-apiserver.service", "m3: restart kube-apiserver.service"];

#[tokio::test(start_paused = true)]
async fn a_new_name_renews_only_the_api_certificates() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.set("cluster", "cert_sans = [\"k8s.example\"]");
    rig.converge().await;
    assert_eq!(rig.did("write"), ["m1", "m2", "m3"].map(|m| format!("{m}: write /etc/kubernetes/pki/apiserver.crt")));
    assert_eq!(rig.did("start restart reload"), API_SERVERS);
}

#[tokio::test(start_paused = true)]
async fn certificates_are_renewed_in_their_last_ninety_days_with_the_same_keys() {
    let mut rig = Rig::new(3, 2).installed().await;
    rig.today += time::Duration::days(270);
    rig.assert_converged().await;
    rig.today += time::Duration::days(10);
    rig.converge().await;
    let written = rig.did("write");
    assert!(written.contains(&"w2: write /etc/kubernetes/pki/kubelet-client.crt"));
    assert!(written.iter().all(|line| !line.ends_with(".key") && !line.ends_with("ca.crt")), "{written:?}");
    // The simulated kubelets do not renew their own, and no other service's certificate is due.
    assert_eq!(rig.did("restart").len(), 5);
    assert_eq!(rig.did("drain"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn reordering_the_inventory_renumbers_nobody() {
    let mut rig = Rig::new(3, 2).installed().await;
    let before = rig.record().hosts;
    for (first, last) in
        [("\"m1=198.51.100.11\",", "\"m3=198.51.100.13\","), ("\"w1=198.51.100.21\",", "\"w2=198.51.100.22\",")]
    {
        rig.replace(first, "");
        rig.replace(last, &format!("{last} {first}"));
    }
    rig.assert_converged().await;
    rig.replace("\"w2=", "\"a1=198.51.100.20\", \"w2=");
    rig.converge().await;
    let mut after = rig.record().hosts;
    assert_eq!(after.pop_first().unwrap().1.pod_range.to_string(), "10.244.5.0/24");
    assert_eq!(after, before);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_left_the_inventory_is_reported_and_left_alone() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.replace("\"w2=198.51.100.22\",", "");
    let plan = rig.plan(&up()).await;
    assert_eq!(
        plan.notes,
        ["w2 is in the cluster and not in the inventory, so it is left as it is; see `kpush remove-node`"]
    );
    rig.converge().await;
    assert!(rig.world.api.nodes["w2"].ready);
    assert_eq!(rig.world.host("w1").facts.routes.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn limit_and_only_narrow_a_run() {
    let mut rig = Rig::new(1, 2).installed().await;
    rig.append("[components.kubelet]\nflags = { v = 2 }\n[components.kube-proxy]\nflags = { v = 2 }");
    rig.run(&up_within("w2", "kube-proxy")).await;
    assert_eq!(rig.did("restart"), ["w2: restart kube-proxy.service"]);
    rig.world.log.clear();
    rig.run(&up_within("web", "node")).await;
    let restarts = ["w1: restart kubelet.service", "w1: restart kube-proxy.service", "w2: restart kubelet.service"];
    assert_eq!(rig.did("restart"), restarts);
    assert!(rig.plan(&up_within("", "control-plane")).await.is_empty());
    insta::assert_snapshot!(
        rig.refusal(&up_within("w3", "")).await + "\n" + &rig.refusal(&up_within("", "kublet")).await
    );
}

#[tokio::test(start_paused = true)]
async fn with_an_api_endpoint_no_host_has_haproxy() {
    let mut rig = Rig::new(3, 1);
    rig.set("cluster", "api_endpoint = \"api.example\"");
    rig.converge().await;
    assert!(rig.world.log.iter().all(|line| !line.contains("haproxy")));
    assert!(rig.world.host("w1").files["/etc/kubernetes/kubelet.conf"].text.contains("https://api.example:6443"));

    rig.replace("api_endpoint = \"api.example\"", "");
    rig.converge().await;
    assert!(rig.world.machines.values().all(|machine| machine.process("kpush-haproxy.service").is_some()));
}

#[tokio::test(start_paused = true)]
async fn labels_and_taints_follow_the_inventory_and_those_of_others_stay() {
    let mut rig = Rig::new(1, 1).installed().await;
    let ours = "labels = { tier = \"web\" }\ntaints = [\"dedicated=web:NoSchedule\"]";
    rig.world.api.nodes.get_mut("w1").unwrap().labels.insert("rack".to_owned(), "4".to_owned());
    rig.set("pools.web", ours);
    rig.converge().await;
    let node = &rig.world.api.nodes["w1"];
    assert_eq!((node.labels.len(), node.taints.len()), (2, 1));
    rig.replace(ours, "");
    rig.converge().await;
    let node = &rig.world.api.nodes["w1"];
    assert_eq!((Vec::from_iter(node.labels.keys().map(String::as_str)), node.taints.len()), (vec!["rack"], 0));
    assert_eq!(rig.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_add_on_that_is_switched_off_is_pruned_but_a_namespace_stays() {
    let mut rig = Rig::new(1, 0);
    rig.set("cluster", "namespaces = [\"shop\"]");
    rig.converge().await;
    rig.replace("namespaces = [\"shop\"]", "");
    rig.append("[addons]\ncoredns = false");
    rig.converge().await;
    let objects = &rig.world.api.objects;
    assert!(objects.values().all(|object| object.playbook != "coredns"));
    assert!(objects.contains_key(&ObjectName { kind: "Namespace".into(), namespace: None, name: "shop".into() }));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_node_registers_again() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.world.api.nodes.remove("w1");
    rig.converge().await;
    assert_eq!(rig.did("restart"), ["w1: restart kubelet.service"]);
}

#[tokio::test(start_paused = true)]
async fn members_that_have_data_and_no_quorum_start_together() {
    let mut rig = Rig::new(3, 0).installed().await;
    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("etcd.service"));
    rig.converge().await;
    assert_eq!(
        rig.did("start restart write"),
        ["m1", "m2", "m3"].map(|master| format!("{master}: start etcd.service"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reinstalled_worker_gets_its_old_pod_range() {
    let mut rig = Rig::new(1, 2).installed().await;
    let before = rig.record().hosts;
    rig.world.machines.remove("198.51.100.21");
    rig.converge().await;
    assert_eq!(rig.record().hosts, before);
    let is_its_own = |line: &String| line.starts_with("w1") || line == "api: node w1" || line.starts_with("m1: record");
    assert!(rig.world.log.iter().all(is_its_own));
}

#[tokio::test(start_paused = true)]
async fn haproxy_goes_only_once_its_host_uses_the_new_api_endpoint() {
    let mut rig = Rig::new(3, 2).installed().await;
    rig.set("cluster", "api_endpoint = \"api.example\"");
    assert!(rig.refusal(&up_within("", "control-plane")).await.contains("its balancer goes"));
    rig.converge().await;
    assert_eq!(rig.did("stop").len(), 5);
    assert!(rig.world.machines.values().all(|machine| machine.files.keys().all(|path| !path.contains("haproxy"))));
}
