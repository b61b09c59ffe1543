//! Dual-stack clusters, and those with IPv6 alone.

use std::collections::BTreeSet;

use super::fixture::{Command, Fixture, up};
use super::policies::checked;
use super::restores::{assert_restored, back_up};
use crate::family::Family;
use crate::pipeline::membership::IfUnreachable;
use crate::probe::Route;
use crate::ui::{self, Detail};

const DUAL: &str = "pods = [\"10.244.0.0/16\", \"fd00:10:244::/56\"]";

/// A fixture with this line under `[network]`, whose hosts have an address in each of its families.
fn with_ranges(masters: usize, workers: usize, line: &str) -> Fixture {
    let mut fixture = Fixture::new(masters, workers);
    fixture.set("network", line);
    if !line.contains("10.244") {
        fixture.write("kpush.toml", fixture.inventory().replace("198.51.100.", "2001:db8::"));
    }
    fixture.world.machines.clear();
    fixture.world.provide(&fixture.project().inventory);
    fixture
}

fn file(fixture: &mut Fixture, host: &str, path: &str) -> String {
    fixture.world.host(host).files[path].text.clone()
}

fn unit(fixture: &mut Fixture, host: &str, name: &str) -> String {
    file(fixture, host, &format!("/etc/systemd/system/{name}.service"))
}

#[tokio::test(start_paused = true)]
async fn a_dual_stack_cluster_has_both_families_everywhere_and_is_checked_in_each() {
    let mut fixture = with_ranges(1, 1, DUAL).installed().await;
    assert!(unit(&mut fixture, "w1", "kubelet").contains("--node-ip=198.51.100.21,2001:db8::15"));
    assert!(unit(&mut fixture, "m1", "kube-apiserver").contains("-range=10.96.0.0/12,fd00:10:96::/112"));
    assert!(file(&mut fixture, "m1", "/etc/hosts").contains("198.51.100.21 w1\n2001:db8::15 w1\n"));
    let pem = file(&mut fixture, "m1", "/etc/kubernetes/pki/apiserver.crt");
    let pem = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap().1;
    let names = pem.parse_x509().unwrap().subject_alternative_name().unwrap().unwrap().value.general_names.clone();
    let wanted: std::net::Ipv6Addr = "2001:db8::b".parse().unwrap();
    assert!(names.contains(&x509_parser::extensions::GeneralName::IPAddress(&wanted.octets())));

    let healthy = checked(&mut fixture).await;
    assert!(healthy.findings.is_empty() && healthy.passed.contains(&"dns".to_owned()));
    fixture.world.faults.drops_family = Some(Family::V6);
    let broken = checked(&mut fixture).await;
    assert_eq!(
        Vec::from_iter(broken.findings.iter().map(|it| &it.message)),
        ["pods cannot reach each other over IPv6"]
    );
    assert_eq!(broken.passed, ["nodes", "control-plane"]);
    let add = Command::Add(vec!["w2=198.51.100.22".to_owned()]);
    assert!(fixture.failure(&add).await.contains("over IPv6"));
    fixture.world.faults.drops_family = None;
    fixture.run(&add).await;
    let ranges =
        |fixture: &mut Fixture| Vec::from_iter(fixture.record().hosts.values().map(|it| it.pod_ranges.to_string()));
    let before = ranges(&mut fixture);
    assert_eq!(before[2], "10.244.2.0/24,fd00:10:244:2::/64");
    let restore = back_up(&mut fixture).await;
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    assert_eq!(ranges(&mut fixture), before);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_ipv6_alone_gains_and_loses_a_master() {
    let mut fixture = with_ranges(3, 1, "pods = \"fd00:10:244::/56\"").installed().await;
    assert!(unit(&mut fixture, "m2", "etcd").contains("--listen-peer-urls=https://[2001:db8::12]:2380"));
    assert!(file(&mut fixture, "w1", "/etc/kubernetes/kubelet.yaml").contains("fd00:10:96::a"));
    fixture.run(&Command::Add(vec!["m4=[2001:DB8::14]".to_owned()])).await;
    fixture.run(&Command::Remove(vec!["m2".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(Vec::from_iter(&fixture.world.etcd.members), ["m1", "m3", "m4"]);
    fixture.assert_converged().await;
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_spelling_of_addresses_does_not_change_the_plan() {
    let mut fixture = with_ranges(1, 1, "pods = \"fd00:10:244::/56\"");
    let plain = ui::plan::text(&fixture.plan(&up()).await, Detail::Verbose);
    fixture.replace("2001:db8::11", "[2001:DB8::11]:22");
    fixture.replace("2001:db8::21", "2001:0db8:0000:0000:0000:0000:0000:0021");
    fixture.replace("fd00:10:244::/56", "FD00:0010:0244:0:0:0:0:0/56");
    assert_eq!(ui::plan::text(&fixture.plan(&up()).await, Detail::Verbose), plain);
}

#[tokio::test(start_paused = true)]
async fn the_families_are_fixed_even_where_hosts_lack_the_new_one() {
    let mut single = Fixture::new(1, 0).installed().await;
    single.set("network", DUAL);
    let refusal = single.refusal(&up()).await;
    assert!(refusal.contains("has IPv4 and IPv6 in the inventory, and only IPv4 in the cluster"), "{refusal}");
    assert!(refusal.contains("a Node's pod ranges cannot change"), "{refusal}");

    let mut dual = with_ranges(1, 0, DUAL).installed().await;
    let written = dual.inventory();
    for (edit, said) in [
        ("", "has only IPv4 in the inventory"),
        ("pods = \"fd00:10:244::/56\"", "has only IPv6 in the inventory"),
        ("pods = [\"fd00:10:244::/56\", \"10.244.0.0/16\"]", "has IPv6 and IPv4 in the inventory"),
        ("pods = [\"10.244.0.0/16\", \"fd00:99::/56\"]", "network.pods is 10.244.0.0/16,fd00:99::/56 in the"),
    ] {
        dual.write("kpush.toml", written.replace(DUAL, edit));
        let refusal = dual.refusal(&up()).await;
        assert!(refusal.contains(said), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_second_address_is_a_static_one_on_the_interface_of_the_first() {
    let mut fixture = with_ranges(1, 0, &format!("{DUAL}\nnodes = \"192.0.2.0/24\""));
    let facts = &mut fixture.world.host("m1").facts;
    let parse = |texts: &[&str]| BTreeSet::from_iter(texts.iter().map(|text| text.parse().unwrap()));
    facts.addresses.extend(parse(&["192.0.2.1", "fd00:1::1", "fd00:1::ff:fe00:1"]));
    facts.dialled_addresses = parse(&["2001:db8::b"]);
    let links = [("198.51.100.0/24", "a"), ("2001:db8::/64", "a"), ("192.0.2.0/24", "b"), ("fd00:1::/64", "b")];
    let route =
        |(to, link): (&str, &str)| Route { interface: link.to_owned(), ..Route::new(to.parse().unwrap(), None) };
    facts.routes = links.map(route).into();
    assert!(fixture.refusal(&up()).await.contains("it is not clear which IPv6 address cluster traffic should use"));

    fixture.world.host("m1").facts.learned_addresses = parse(&["fd00:1::ff:fe00:1"]);
    fixture.converge().await;
    assert_eq!(fixture.record().hosts.pop_first().unwrap().1.node_ips.to_string(), "192.0.2.1,fd00:1::1");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_loses_an_address_keeps_it_in_the_record_and_stops_no_command() {
    let mut fixture = with_ranges(1, 2, DUAL).installed().await;
    let lost = "w1: it has lost its node address 2001:db8::15";
    for left in [&["198.51.100.21", "2001:db8::ff:fe00:1"][..], &["198.51.100.21"], &["192.0.2.1", "fd00:10:244:1::1"]]
    {
        fixture.world.host("w1").facts.addresses = left.iter().map(|address| address.parse().unwrap()).collect();
        if left[0] == "192.0.2.1" {
            fixture.set("network", "nodes = \"198.51.100.0/24\"");
            assert_eq!(fixture.problems().await, ["w1: it has lost its node address 198.51.100.21"]);
        } else {
            assert_eq!(fixture.problems().await, [lost]);
        }
        fixture.assert_converged().await;
    }
    fixture.run(&Command::Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn one_of_several_masters_moves_to_a_second_address_that_the_inventory_names() {
    let mut fixture = with_ranges(3, 0, DUAL).installed().await;
    let restore = back_up(&mut fixture).await;
    fixture.world.etcd.outage = false;
    fixture.world.host("m2").facts.addresses = ["198.51.100.12", "2001:db8::99"].map(|it| it.parse().unwrap()).into();
    assert!(fixture.refusal(&restore).await.contains("m2: it has lost its node address 2001:db8::c"));

    fixture
        .replace("\"m2=198.51.100.12\"", "{ name = \"m2\", address = \"198.51.100.12\", node_ip = \"2001:db8::99\" }");
    assert!(
        fixture
            .problems()
            .await
            .contains(&"m2: the cluster has not followed it to its new node address; see `kpush plan`".to_owned())
    );
    assert!(fixture.plan(&up()).await.notes.concat().contains("m2 has a new node address"));
    fixture.converge().await;
    assert!(file(&mut fixture, "m1", "/etc/kubernetes/routes6").contains(" 2001:db8::99 m2"));
    assert_eq!(fixture.problems().await, [""; 0]);
}
