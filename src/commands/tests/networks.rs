//! The pod networks other than `routes`, and the network check that new nodes must pass.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with, up_within};
use crate::decide::Check;
use crate::plan::Action;
use crate::probe::objects::ObjectName;

const CALICO: &str = include_str!("calico-fixture.yaml");

fn with_engine(fixture: Fixture, engine: &str, settings: &str) -> Fixture {
    fixture.replace("engine = \"routes\"", &format!("engine = \"{engine}\"\n{settings}"));
    fixture
}

fn add_w3() -> Command {
    Command::Add(vec!["w3=198.51.100.23".to_owned()])
}

/// The steps of the cluster as a whole, and each host's wait for the network's pod.
async fn outline(fixture: &mut Fixture, command: &Command) -> String {
    let plan = fixture.plan(command).await;
    let steps =
        plan.view().steps.into_iter().filter(|step| step.host.is_none() || step.reason.contains("network's pod"));
    steps.map(|step| format!("{}: {} {}\n", step.playbook, step.action, step.target)).collect()
}

#[tokio::test(start_paused = true)]
async fn flannel_is_applied_before_pods_are_awaited_and_a_newcomer_waits_for_its_own() {
    let mut fixture = with_engine(Fixture::new(1, 2), "flannel", "mtu = 1400");
    let first = outline(&mut fixture, &up()).await;
    fixture.converge().await;
    let m1 = &fixture.world.host("m1").files;
    assert!(m1["/etc/systemd/system/kube-controller-manager.service"].text.contains("--allocate-node-cidrs=true"));
    assert!(m1.contains_key("/opt/cni/bin/flannel") && !m1.contains_key("/etc/cni/net.d/10-kpush.conflist"));
    let conflist: serde_json::Value = serde_json::from_str(&m1["/etc/cni/net.d/10-flannel.conflist"].text).unwrap();
    assert_eq!(conflist["plugins"][0]["delegate"]["mtu"], 1400);

    fixture.world.api.nodes.get_mut("w1").unwrap().pod_ranges = "10.244.7.0/24".parse().ok();
    fixture.assert_converged().await;
    assert_snapshot!(format!("{first}\n{}", outline(&mut fixture, &add_w3()).await));
    fixture.run(&add_w3()).await;
    assert_eq!(fixture.record().hosts[&"w1".parse().unwrap()].pod_ranges.to_string(), "10.244.7.0/24");
    fixture.assert_converged().await;

    fixture.set("network", "flannel.backend = \"host-gw\"");
    assert!(fixture.refusal(&up()).await.contains("network.flannel.backend is host-gw in the inventory and vxlan"));
}

#[tokio::test(start_paused = true)]
async fn calico_makes_nodes_ready_and_its_version_is_recorded() {
    let mut fixture = with_engine(Fixture::new(1, 2), "calico", "");
    fixture.write("dist/calico-3.32.1-amd64/calico.yaml", CALICO);
    assert_snapshot!(outline(&mut fixture, &up()).await);
    fixture.converge().await;
    fixture.run(&add_w3()).await;
    assert!(fixture.world.api.nodes.values().all(|node| node.ready));
    assert!(fixture.world.host("m1").files["/etc/calico/calicoctl.cfg"].text.contains("datastoreType: kubernetes"));

    fixture.set("network", "cni_plugins = [\"macvlan\", \"tuning\"]");
    fixture.converge().await;
    let mut objects = fixture.world.api.objects.values().map(|object| object.body.to_string());
    assert!(objects.any(|text| text.contains("\"bridge,host-local,loopback,portmap,tuning\"")));

    fixture.write("dist/calico-3.32.2-amd64/calico.yaml", CALICO.replace(":v0", ":v1"));
    fixture.replace("calico = { version = \"3.32.1\"", "calico = { version = \"3.32.2\"");
    fixture.converge().await;
    assert_eq!(fixture.record().components["calico"].current.label(), "3.32.2");
    fixture.replace("calico = { version = \"3.32.2\"", "calico = { version = \"3.32.1\"");
    assert!(fixture.refusal(&up()).await.contains("--allow-downgrade"));

    fixture.write("dist/calico-3.33.0-amd64/calico.yaml", CALICO.replace("- name: calico-node", "- name: node"));
    fixture.replace("calico = { version = \"3.32.1\"", "calico = { version = \"3.33.0\"");
    assert!(fixture.refusal(&up()).await.contains("has no container calico-node"));
}

#[tokio::test(start_paused = true)]
async fn calicos_etcd_key_reaches_its_secret_and_no_plan() {
    let etcd = "calico = { etcd_endpoints = 'https://a.example:1', etcd_cert = 'cert.pem', etcd_key = 'key.pem' }";
    let mut fixture = with_engine(Fixture::new(1, 0), "calico", etcd);
    fixture.write("dist/calico-3.32.1-amd64/calico-etcd.yaml", CALICO.replace("#etcd: ", ""));
    fixture.write("cert.pem", "public");
    assert!(fixture.refusal(&up()).await.contains("cannot read key.pem"));
    fixture.write("key.pem", "old");
    fixture.converge().await;

    fixture.write("key.pem", "marker");
    let shown = serde_json::to_string(&fixture.plan(&up()).await.view()).unwrap();
    assert!(
        shown.contains("DaemonSet kube-system/calico-node") && !shown.contains("marker") && !shown.contains("bWFya2Vy")
    );
    fixture.converge().await;
    let secret = fixture.world.api.objects.iter().find(|(name, _)| name.kind == "Secret").unwrap().1;
    assert_eq!(secret.body["data"]["etcd-key"], "bWFya2Vy");
    assert_eq!(fixture.world.host("m1").files["/etc/calico/calicoctl/etcd-key"].mode, 0o600);
}

#[tokio::test(start_paused = true)]
async fn legacy_calico_is_a_unit_that_has_every_endpoint() {
    let etcd = "calico = { etcd_endpoints = ['https://a.example:4001', 'https://b.example:4002'], etcd_ca = 'ca.pem' }";
    let mut fixture = with_engine(Fixture::legacy(1, 1), "calico", etcd);
    fixture.set("masters", "runtime = \"docker\"");
    fixture.write("ca.pem", "the authority\n");
    fixture.converge().await;

    let w1 = fixture.world.host("w1");
    assert!(w1.process("calico-node.service").is_some() && w1.files.contains_key("/opt/cni/bin/calico-ipam"));
    assert_eq!(w1.files["/etc/calico/calico-node/etcd-ca"].text, "the authority\n");
    let m1 = &fixture.world.host("m1").files;
    let paths = [
        "/etc/cni/net.d/10-calico.conflist",
        "/etc/calico/network-environment",
        "/etc/calico/calicoctl.cfg",
        "/etc/systemd/system/calico-node.service",
    ];
    serde_json::from_str::<serde_json::Value>(&m1[paths[0]].text).unwrap();
    assert_snapshot!(paths.map(|path| m1[path].text.clone()).join("\n"));
}

#[tokio::test(start_paused = true)]
async fn without_an_engine_nothing_waits_for_ready() {
    let mut fixture = with_engine(Fixture::new(1, 1), "none", "kube_proxy = false");
    fixture.converge().await;
    assert!(fixture.world.api.nodes.values().all(|node| !node.ready) && fixture.world.api.nodes.len() == 2);
    assert!(fixture.world.host("w1").process("kube-proxy.service").is_none());
    assert!(fixture.world.api.objects.keys().any(ObjectName::runs_pods));
    assert!(fixture.plan(&up()).await.notes[0].contains("until they have a CNI"));

    fixture.world.machines.values_mut().for_each(|machine| machine.write("/etc/cni/net.d/05-own.conflist", ""));
    let plan = fixture.plan(&up()).await;
    assert!(plan.is_empty() && plan.notes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_network_fails_every_run_until_it_works_or_the_check_is_waived() {
    let mut fixture = with_engine(Fixture::new(1, 2), "flannel", "");
    fixture.world.faults.cut_off = Some("w2".to_owned());
    let mut failures = vec![fixture.failure(&up()).await];
    assert_eq!(fixture.failure(&up()).await, failures[0]);
    assert!(fixture.plan(&up_within("", "node")).await.is_empty());

    fixture.world.faults.drops_large_packets = fixture.world.faults.cut_off.take();
    failures.push(fixture.failure(&up()).await);
    fixture.world.faults.lacks_the_image = fixture.world.faults.drops_large_packets.take();
    failures.push(fixture.failure(&up()).await);
    assert!(fixture.world.check_pods.is_empty());
    assert_snapshot!(failures.join("\n\n"));

    fixture.run(&up_with(|options| options.overrides.check = Check::Skip)).await;
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_is_tested_against_two_nodes_however_many_there_are() {
    let mut fixture = Fixture::new(1, 9).installed().await;
    let plan = fixture.plan(&Command::Add(vec!["w10=198.51.100.40".to_owned()])).await;
    let trials = plan.steps().filter(|step| matches!(step.action, Action::NetworkCheck(_)));
    assert_eq!(Vec::from_iter(trials.map(|step| step.action.describe().1)), ["pods on m1, w10, w9"]);
}

#[tokio::test(start_paused = true)]
async fn a_kube_proxy_that_is_switched_off_removes_its_rules_before_it_goes() {
    let mut fixture = with_engine(Fixture::new(1, 0), "none", "").installed().await;
    fixture.set("network", "kube_proxy = false");
    fixture.converge().await;
    let done = fixture.did("stop clean remove");
    assert_eq!(done[..2], ["m1: stop kube-proxy.service", "m1: clean kube-proxy's rules"]);
    assert!(done[2..].contains(&"m1: remove /usr/local/bin/kube-proxy"), "{done:?}");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_runtime_waits_for_the_networks_pods_before_the_next_node() {
    let mut fixture = with_engine(Fixture::new(1, 2), "flannel", "").installed().await;
    fixture.world.faults.lacks_network_pods = Some("w1".to_owned());
    fixture.replace("runtime = \"containerd\"", "runtime = \"docker\"");
    assert!(fixture.failure(&up()).await.contains("w1: network: gate flannel's pod"));
    assert_eq!(fixture.did("cordon uncordon"), ["api: cordon w1"]);
}

#[tokio::test(start_paused = true)]
async fn the_balancer_checks_masters_only_if_there_is_another_to_turn_to() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let config = |fixture: &mut Fixture| fixture.world.host("m1").files["/etc/haproxy/kpush.cfg"].text.clone();
    assert!(config(&mut fixture).ends_with("bind 127.0.0.1:6444\n  server m1 198.51.100.11:6443\n"));
    fixture.run(&Command::Add(vec!["m2=198.51.100.12".to_owned()])).await;
    let config = config(&mut fixture);
    let (checked, last_resort) = config.split_once("\nbackend unchecked\n").unwrap();
    assert!(checked.contains("default-server check") && checked.contains("use_backend unchecked if"), "{config}");
    assert!(!last_resort.contains("check") && last_resort.matches("server m").count() == 2, "{config}");
}
