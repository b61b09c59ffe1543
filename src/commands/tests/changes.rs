//! Edits to the inventory of a live cluster, and the passing of time.

use super::fixture::{Fixture, up, up_within};
use crate::probe::objects::ObjectName;

const API_SERVERS: [&str; 3] =
    ["m1: restart kube-apiserver.service", "m2: restart kube-apiserver.service", "m3: restart kube-apiserver.service"];

#[tokio::test(start_paused = true)]
async fn a_new_name_renews_only_the_api_certificates() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    fixture.set("cluster", "cert_sans = [\"k8s.example\"]");
    fixture.converge().await;
    assert_eq!(
        fixture.did("write"),
        ["m1", "m2", "m3"].map(|m| format!("{m}: write /etc/kubernetes/pki/apiserver.crt"))
    );
    assert_eq!(fixture.did("start restart reload"), API_SERVERS);
}

#[tokio::test(start_paused = true)]
async fn certificates_are_renewed_in_their_last_ninety_days_with_the_same_keys() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    fixture.today += time::Duration::days(270);
    fixture.assert_converged().await;
    fixture.today += time::Duration::days(10);
    fixture.converge().await;
    let written = fixture.did("write");
    assert!(written.contains(&"w2: write /etc/kubernetes/pki/kubelet-client.crt"));
    assert!(written.iter().all(|line| !line.ends_with(".key") && !line.ends_with("ca.crt")), "{written:?}");
    // Only the five kubelets restart: simulated ones do not renew their own certificates, and no other is due.
    assert_eq!(fixture.did("restart").len(), 5);
    assert_eq!(fixture.did("drain"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn reordering_the_inventory_renumbers_nobody() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    let before = fixture.record().hosts;
    for (first, last) in
        [("\"m1=198.51.100.11\",", "\"m3=198.51.100.13\","), ("\"w1=198.51.100.21\",", "\"w2=198.51.100.22\",")]
    {
        fixture.replace(first, "");
        fixture.replace(last, &format!("{last} {first}"));
    }
    fixture.assert_converged().await;
    fixture.replace("\"w2=", "\"a1=198.51.100.20\", \"w2=");
    fixture.converge().await;
    let mut after = fixture.record().hosts;
    assert_eq!(after.pop_first().unwrap().1.pod_ranges.to_string(), "10.244.5.0/24");
    assert_eq!(after, before);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_left_the_inventory_is_reported_and_left_alone() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.replace("\"w2=198.51.100.22\",", "");
    let plan = fixture.plan(&up()).await;
    assert_eq!(
        plan.notes,
        ["w2 is in the cluster and not in the inventory, so it is left as it is; see `kpush remove-node`"]
    );
    fixture.converge().await;
    assert!(fixture.world.api.nodes["w2"].ready);
    assert_eq!(fixture.world.host("w1").facts.routes.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn limit_and_only_narrow_a_run() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.append("[components.kubelet]\nflags = { v = 2 }\n[components.kube-proxy]\nflags = { v = 2 }");
    fixture.run(&up_within("w2", "kube-proxy")).await;
    assert_eq!(fixture.did("restart"), ["w2: restart kube-proxy.service"]);
    fixture.world.log.clear();
    fixture.run(&up_within("web", "node")).await;
    let restarts = ["w1: restart kubelet.service", "w1: restart kube-proxy.service", "w2: restart kubelet.service"];
    assert_eq!(fixture.did("restart"), restarts);
    assert!(fixture.plan(&up_within("", "control-plane")).await.is_empty());
    insta::assert_snapshot!(
        fixture.refusal(&up_within("w3", "")).await + "\n" + &fixture.refusal(&up_within("", "kublet")).await
    );
}

#[tokio::test(start_paused = true)]
async fn with_an_api_endpoint_no_host_has_haproxy() {
    let mut fixture = Fixture::new(3, 1);
    fixture.set("cluster", "api_endpoint = \"api.example\"");
    fixture.converge().await;
    assert!(fixture.world.log.iter().all(|line| !line.contains("haproxy")));
    assert!(fixture.world.host("w1").files["/etc/kubernetes/kubelet.conf"].text.contains("https://api.example:6443"));

    fixture.replace("api_endpoint = \"api.example\"", "");
    fixture.converge().await;
    assert!(fixture.world.machines.values().all(|machine| machine.process("kpush-haproxy.service").is_some()));
}

#[tokio::test(start_paused = true)]
async fn labels_and_taints_follow_the_inventory_and_those_of_others_stay() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let ours = "labels = { tier = \"web\" }\ntaints = [\"dedicated=web:NoSchedule\"]";
    fixture.world.api.nodes.get_mut("w1").unwrap().labels.insert("rack".to_owned(), "4".to_owned());
    fixture.set("pools.web", ours);
    fixture.converge().await;
    let node = &fixture.world.api.nodes["w1"];
    assert_eq!((node.labels.len(), node.taints.len()), (2, 1));
    fixture.replace(ours, "");
    fixture.converge().await;
    let node = &fixture.world.api.nodes["w1"];
    assert_eq!((Vec::from_iter(node.labels.keys().map(String::as_str)), node.taints.len()), (vec!["rack"], 0));
    assert_eq!(fixture.did("restart"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_add_on_that_is_switched_off_is_pruned_but_a_namespace_stays() {
    let mut fixture = Fixture::new(1, 0);
    fixture.set("cluster", "namespaces = [\"shop\"]");
    fixture.converge().await;
    fixture.replace("namespaces = [\"shop\"]", "");
    fixture.append("[addons]\ncoredns = false");
    fixture.converge().await;
    let objects = &fixture.world.api.objects;
    assert!(objects.values().all(|object| object.playbook != "coredns"));
    assert!(objects.contains_key(&ObjectName { kind: "Namespace".into(), namespace: None, name: "shop".into() }));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_node_registers_again() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.world.api.nodes.remove("w1");
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["w1: restart kubelet.service"]);
}

#[tokio::test(start_paused = true)]
async fn members_that_have_data_and_no_quorum_start_together() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("etcd.service"));
    fixture.converge().await;
    assert_eq!(
        fixture.did("start restart write"),
        ["m1", "m2", "m3"].map(|master| format!("{master}: start etcd.service"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reinstalled_worker_gets_its_old_pod_range() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let before = fixture.record().hosts;
    fixture.world.machines.remove("198.51.100.21");
    fixture.converge().await;
    assert_eq!(fixture.record().hosts, before);
    let is_its_own = |line: &String| line.starts_with("w1") || line == "api: node w1" || line.starts_with("m1: record");
    assert!(fixture.world.log.iter().all(is_its_own));
}

#[tokio::test(start_paused = true)]
async fn haproxy_goes_only_once_its_host_uses_the_new_api_endpoint() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    fixture.set("cluster", "api_endpoint = \"api.example\"");
    assert!(fixture.refusal(&up_within("", "control-plane")).await.contains("its balancer goes"));
    fixture.converge().await;
    assert_eq!(fixture.did("stop").len(), 5);
    assert!(fixture.world.machines.values().all(|machine| machine.files.keys().all(|path| !path.contains("haproxy"))));
}
