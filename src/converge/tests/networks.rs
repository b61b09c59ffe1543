//! The engines other than `routes`, and the test that new nodes end with.

use insta::assert_snapshot;

use super::rig::{Command, Rig, up, up_with, up_within};
use crate::observe::objects::ObjectName;
use crate::plan::Action;
use crate::settle::Check;

const CALICO: &str = include_str!("calico-fixture.yaml");

fn with_engine(rig: Rig, engine: &str, settings: &str) -> Rig {
    rig.replace("engine = \"routes\"", &format!("engine = \"{engine}\"\n{settings}"));
    rig
}

fn add_w3() -> Command {
    Command::Add(vec!["w3=198.51.100.23".to_owned()])
}

/// The steps of the cluster as a whole, and each host's wait for the network's pod.
async fn outline(rig: &mut Rig, command: &Command) -> String {
    let plan = rig.plan(command).await;
    let steps =
        plan.view().steps.into_iter().filter(|step| step.host.is_none() || step.reason.contains("network's pod"));
    steps.map(|step| format!("{}: {} {}\n", step.playbook, step.action, step.target)).collect()
}

#[tokio::test(start_paused = true)]
async fn flannel_is_applied_before_pods_are_awaited_and_a_newcomer_waits_for_its_own() {
    let mut rig = with_engine(Rig::new(1, 2), "flannel", "mtu = 1400");
    let first = outline(&mut rig, &up()).await;
    rig.converge().await;
    let m1 = &rig.world.host("m1").files;
    assert!(m1["/etc/systemd/system/kube-controller-manager.service"].text.contains("--allocate-node-cidrs=true"));
    assert!(m1.contains_key("/opt/cni/bin/flannel") && !m1.contains_key("/etc/cni/net.d/10-kpush.conflist"));
    let conflist: serde_json::Value = serde_json::from_str(&m1["/etc/cni/net.d/10-flannel.conflist"].text).unwrap();
    assert_eq!(conflist["plugins"][0]["delegate"]["mtu"], 1400);

    rig.world.api.nodes.get_mut("w1").unwrap().pod_range = "10.244.7.0/24".parse().ok();
    rig.assert_converged().await;
    assert_snapshot!(format!("{first}\n{}", outline(&mut rig, &add_w3()).await));
    rig.run(&add_w3()).await;
    assert_eq!(rig.record().hosts[&"w1".parse().unwrap()].pod_range.to_string(), "10.244.7.0/24");
    rig.assert_converged().await;

    rig.set("network", "flannel.backend = \"host-gw\"");
    assert!(rig.refusal(&up()).await.contains("network.flannel.backend is host-gw in the inventory and vxlan"));
}

#[tokio::test(start_paused = true)]
async fn calico_makes_nodes_ready_and_its_version_is_recorded() {
    let mut rig = with_engine(Rig::new(1, 2), "calico", "");
    rig.write("dist/calico-3.32.1-amd64/calico.yaml", CALICO);
    assert_snapshot!(outline(&mut rig, &up()).await);
    rig.converge().await;
    rig.run(&add_w3()).await;
    assert!(rig.world.api.nodes.values().all(|node| node.ready));
    assert!(rig.world.host("m1").files["/etc/calico/calicoctl.cfg"].text.contains("datastoreType: kubernetes"));

    rig.write("dist/calico-3.32.2-amd64/calico.yaml", CALICO.replace(":v0", ":v1"));
    rig.replace("calico = { version = \"3.32.1\"", "calico = { version = \"3.32.2\"");
    rig.converge().await;
    assert_eq!(rig.record().components["calico"].current.label(), "3.32.2");
    rig.replace("calico = { version = \"3.32.2\"", "calico = { version = \"3.32.1\"");
    assert!(rig.refusal(&up()).await.contains("--allow-downgrade"));

    rig.write("dist/calico-3.33.0-amd64/calico.yaml", CALICO.replace("- name: calico-node", "- name: node"));
    rig.replace("calico = { version = \"3.32.1\"", "calico = { version = \"3.33.0\"");
    assert!(rig.refusal(&up()).await.contains("has no container calico-node"));
}

#[tokio::test(start_paused = true)]
async fn calicos_etcd_key_reaches_its_secret_and_no_plan() {
    let etcd = "calico = { etcd_endpoints = 'https://a.example:1', etcd_cert = 'cert.pem', etcd_key = 'key.pem' }";
    let mut rig = with_engine(Rig::new(1, 0), "calico", etcd);
    rig.write("dist/calico-3.32.1-amd64/calico-etcd.yaml", CALICO.replace("#etcd: ", ""));
    rig.write("cert.pem", "public");
    assert!(rig.refusal(&up()).await.contains("cannot read key.pem"));
    rig.write("key.pem", "old");
    rig.converge().await;

    rig.write("key.pem", "marker");
    let shown = serde_json::to_string(&rig.plan(&up()).await.view()).unwrap();
    assert!(
        shown.contains("DaemonSet kube-system/calico-node") && !shown.contains("marker") && !shown.contains("bWFya2Vy")
    );
    rig.converge().await;
    let secret = rig.world.api.objects.iter().find(|(name, _)| name.kind == "Secret").unwrap().1;
    assert_eq!(secret.body["data"]["etcd-key"], "bWFya2Vy");
    assert_eq!(rig.world.host("m1").files["/etc/calico/calicoctl/etcd-key"].mode, 0o600);
}

#[tokio::test(start_paused = true)]
async fn legacy_calico_is_a_unit_that_has_every_endpoint() {
    let etcd = "calico = { etcd_endpoints = ['https://a.example:4001', 'https://b.example:4002'], etcd_ca = 'ca.pem' }";
    let mut rig = with_engine(Rig::legacy(1, 1), "calico", etcd);
    rig.set("masters", "runtime = \"docker\"");
    rig.write("ca.pem", "the authority\n");
    rig.converge().await;

    let w1 = rig.world.host("w1");
    assert!(w1.process("calico-node.service").is_some() && w1.files.contains_key("/opt/cni/bin/calico-ipam"));
    assert_eq!(w1.files["/etc/calico/calico-node/etcd-ca"].text, "the authority\n");
    let m1 = &rig.world.host("m1").files;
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
    let mut rig = with_engine(Rig::new(1, 1), "none", "kube_proxy = false");
    rig.converge().await;
    assert!(rig.world.api.nodes.values().all(|node| !node.ready) && rig.world.api.nodes.len() == 2);
    assert!(rig.world.host("w1").process("kube-proxy.service").is_none());
    assert!(rig.world.api.objects.keys().any(ObjectName::runs_pods));
    assert!(rig.plan(&up()).await.notes[0].contains("until they have a CNI"));

    rig.world.machines.values_mut().for_each(|machine| machine.write("/etc/cni/net.d/05-own.conflist", ""));
    let plan = rig.plan(&up()).await;
    assert!(plan.is_empty() && plan.notes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_network_fails_every_run_until_it_works_or_the_check_is_waived() {
    let mut rig = with_engine(Rig::new(1, 2), "flannel", "");
    rig.world.faults.cut_off = Some("w2".to_owned());
    let mut failures = vec![rig.failure(&up()).await];
    assert_eq!(rig.failure(&up()).await, failures[0]);
    assert!(rig.plan(&up_within("", "node")).await.is_empty());

    rig.world.faults.drops_large_packets = rig.world.faults.cut_off.take();
    failures.push(rig.failure(&up()).await);
    rig.world.faults.lacks_the_image = rig.world.faults.drops_large_packets.take();
    failures.push(rig.failure(&up()).await);
    assert!(rig.world.trial_pods.is_empty());
    assert_snapshot!(failures.join("\n\n"));

    rig.run(&up_with(|options| options.consent.check = Check::Skip)).await;
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_is_tested_against_two_nodes_however_many_there_are() {
    let mut rig = Rig::new(1, 9).installed().await;
    let plan = rig.plan(&Command::Add(vec!["w10=198.51.100.40".to_owned()])).await;
    let trials = plan.steps().filter(|step| matches!(step.action, Action::Trial(_)));
    assert_eq!(Vec::from_iter(trials.map(|step| step.action.describe().1)), ["pods on m1, w10, w9"]);
}
