//! NetworkPolicy: which clusters enforce it, what is said of those that do not, and CoreDNS's move to port 53.

use std::time::Duration;

use serde_json::{Value, json};

use super::fixture::{Command, Fixture, up, up_within};
use crate::commands::check;
use crate::event::Events;
use crate::host::simulated::Simulated;
use crate::probe::objects::{Object, ObjectName};

fn has_controller(fixture: &Fixture) -> bool {
    fixture.world.api.objects.keys().any(|name| name.kind == "DaemonSet.apps" && name.name == "kpush-policy")
}

fn add_policy(fixture: &mut Fixture, ports: &Value) {
    add_policy_in(fixture, "shop", ports);
}

fn add_policy_in(fixture: &mut Fixture, namespace: &str, ports: &Value) {
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": { "name": "dns", "namespace": namespace },
        "spec": { "egress": [{ "ports": ports }] },
    });
    fixture.world.api.objects.insert(ObjectName::of(&policy), Object::from_json(&policy));
}

pub async fn checked(fixture: &mut Fixture) -> check::Report {
    let project = fixture.project();
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    check::check(&project, &fleet, Duration::from_secs(5), &Events::discard()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_new_cluster_enforces_policies_until_it_is_told_not_to() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    add_policy(&mut fixture, &json!([]));
    assert!(has_controller(&fixture) && fixture.problems().await.is_empty());
    assert_eq!(checked(&mut fixture).await.passed.last().unwrap(), "policy");
    fixture.world.faults.ignores_policies = true;
    assert_eq!(checked(&mut fixture).await.findings[0].evidence, ["on m1", "on w1"]);
    add_policy_in(&mut fixture, "kube-system", &json!([]));
    let report = checked(&mut fixture).await;
    assert!(report.findings.is_empty() && !report.passed.contains(&"policy".to_owned()));

    fixture.set("network", "policy = false");
    assert!(fixture.plan(&up()).await.notes.iter().any(|note| note.contains("kpush reboot")));
    fixture.converge().await;
    assert!(!has_controller(&fixture) && fixture.problems().await.is_empty());
    assert!(checked(&mut fixture).await.findings.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_runs_without_must_ask_and_is_degraded_by_a_policy_until_it_has_chosen() {
    let mut fixture = Fixture::new(1, 1);
    fixture.append("[images]\npause = 'registry.example/pause:1'");
    assert!(fixture.plan(&up()).await.notes.iter().any(|note| note.starts_with("NetworkPolicy will not be enforced")));
    let mut fixture = fixture.installed().await;
    fixture.replace("pause = 'registry.example/pause:1'", "policy = 'registry.example/kube-router:1'");
    fixture.assert_converged().await;
    assert!(fixture.problems().await.is_empty());

    add_policy(&mut fixture, &json!([]));
    assert!(fixture.problems().await[0].contains("does not enforce NetworkPolicy shop/dns"));
    fixture.set("network", "policy = true");
    fixture.run(&up_within("w1", "")).await;
    assert!(fixture.problems().await[0].contains("no pod of kpush-policy"));
    fixture.converge().await;
    assert!(has_controller(&fixture) && fixture.problems().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_node_without_its_policy_pod_fails_the_join_and_shows_in_status() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.world.faults.lacks_the_policy_image = Some("w2".to_owned());
    let outcome = fixture.attempt(&Command::Add(vec!["w2=198.51.100.22".to_owned()])).await;
    assert!(format!("{outcome:?}").contains("on w2: ImagePullBackOff"), "{outcome:?}");
    assert!(fixture.problems().await[0].contains("has not passed its test"));
    fixture.world.faults.lacks_the_policy_image = None;
    fixture.converge().await;

    let controller =
        fixture.world.api.objects.iter_mut().find(|(name, _)| name.runs_pods() && name.name == "kpush-policy");
    controller.unwrap().1.body["status"] = json!({ "numberReady": 2 });
    assert!(fixture.problems().await[0].contains("only 2 of 3 nodes enforce"));
}

#[tokio::test(start_paused = true)]
async fn dns_moves_to_port_53_only_when_no_policy_would_block_it() {
    // A user's template stands in for that of kpush's first release, which had CoreDNS on port 1053.
    let fixture = Fixture::new(1, 1);
    let built_in = include_str!("../../../templates/coredns.yaml.j2");
    fixture.write("templates/coredns.yaml.j2", built_in.replace("set port = 53", "set port = 1053"));
    let mut fixture = fixture.installed().await;
    std::fs::remove_file(fixture.path("templates/coredns.yaml.j2")).unwrap();

    let port = |protocol: &str, port: Value| json!({ "protocol": protocol, "port": port });
    let old = port("UDP", json!(1053));
    for ports in [json!([old]), json!([old, port("TCP", json!(53))]), json!([{ "port": 1024, "endPort": 2000 }])] {
        add_policy(&mut fixture, &ports);
        assert!(fixture.refusal(&up()).await.contains("NetworkPolicy shop/dns"), "{ports}");
    }
    let growth = fixture.plan(&Command::Add(vec!["w2=198.51.100.22".to_owned()])).await;
    assert!(growth.notes.iter().any(|note| note.starts_with("coredns is left")), "{:?}", growth.notes);

    for ports in [json!([old, port("UDP", json!(53))]), json!([old, port("UDP", json!("dns"))]), json!([])] {
        add_policy(&mut fixture, &ports);
        fixture.plan(&up()).await;
    }
    fixture.converge().await;
}
