//! The pod networks, the hosts' forwarding and preflight in clusters that have IPv6.

use serde_json::{Value, json};

use super::fixture::{Command, Fixture, up};
use crate::family::Family;
use crate::host::simulated::Machine;
use crate::pipeline::membership::IfUnreachable;
use crate::probe::Route;
use crate::probe::conditions::{Firewall, Ipv6};
use crate::project::Project;

const FOUR: &str = "pods = \"10.244.0.0/16\"";
const DUAL: &str = "pods = [\"10.244.0.0/16\", \"fd00:10:244::/56\"]";
const SIX_FIRST: &str = "pods = [\"fd00:10:244::/56\", \"10.244.0.0/16\"]";
const SIX: &str = "pods = \"fd00:10:244::/56\"";

/// Bare hosts m1 and w1, which have an address in each family of `pods`.
fn cluster(engine: &str, pods: &str) -> Fixture {
    let mut fixture = Fixture::new(1, 1);
    fixture.replace("engine = \"routes\"", &format!("engine = \"{engine}\"\n{pods}"));
    if pods == SIX {
        fixture.write("kpush.toml", fixture.inventory().replace("198.51.100.", "2001:db8::"));
    }
    fixture.write("dist/calico-3.32.1-amd64/calico.yaml", include_str!("calico-fixture.yaml"));
    fixture.world.machines.clear();
    fixture.world.provide(&fixture.project().inventory);
    fixture
}

fn file(fixture: &mut Fixture, path: &str) -> Option<String> {
    fixture.world.host("w1").files.get(path).map(|file| file.text.clone())
}

fn object(fixture: &Fixture, kind: &str, name: &str) -> Value {
    let mut bodies = fixture.world.api.objects.values().map(|object| &object.body);
    bodies.find(|body| body["kind"] == kind && body["metadata"]["name"] == name).expect(name).clone()
}

fn container(fixture: &Fixture, daemon_set: &str) -> Value {
    object(fixture, "DaemonSet", daemon_set)["spec"]["template"]["spec"]["containers"][0].clone()
}

fn link(to: &str, interface: &str, mtu: u32) -> Route {
    Route { interface: interface.to_owned(), mtu: Some(mtu), ..Route::new(to.parse().unwrap(), None) }
}

#[tokio::test(start_paused = true)]
async fn a_host_forwards_routes_and_repairs_only_the_clusters_families() {
    for (pods, four, six) in [(FOUR, true, false), (SIX_FIRST, true, true), (SIX, false, true)] {
        let mut fixture = cluster("routes", pods).installed().await;
        let w1 = fixture.world.host("w1");
        let is_set = |key: &str| w1.sysctls.get(key).is_some_and(|value| value == "1");
        assert_eq!([is_set("net.ipv4.ip_forward"), is_set("net.bridge.bridge-nf-call-iptables")], [four; 2]);
        assert_eq!(is_set("net.bridge.bridge-nf-call-ip6tables"), six);
        assert_eq!(w1.process("kpush-forwarding.service").is_some(), six);
        assert_eq!([Family::V4, Family::V6].map(|family| w1.masquerades.contains(&family)), [four, six]);
        // At boot, a sysctl would turn forwarding on before the links have shown whether they listen to routers.
        assert!(w1.files.iter().all(|(path, file)| !path.contains("sysctl") || !file.text.contains("net.ipv6")));

        let repair = file(&mut fixture, "/etc/systemd/system/kpush-repair.service").unwrap();
        assert_eq!(
            [repair.contains("repair.sh 198.51.100.21; "), repair.contains("repair.sh 2001:db8::")],
            [four, six]
        );
        let script = file(&mut fixture, "/usr/local/libexec/kpush/routes6.sh");
        assert_eq!(script.is_some(), six);
        assert!(
            script.is_none_or(|it| it.starts_with("#!/bin/sh\n") && !it.contains("iptables") && !it.contains("-4"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn routes_of_each_family_are_put_back_and_leave_with_their_node() {
    let mut fixture = cluster("routes", SIX_FIRST).installed().await;
    let conflist: Value =
        serde_json::from_str(&file(&mut fixture, "/etc/cni/net.d/10-kpush.conflist").unwrap()).unwrap();
    let ranges = json!([[{ "subnet": "fd00:10:244:1::/64" }], [{ "subnet": "10.244.1.0/24" }]]);
    assert_eq!(conflist["plugins"][0]["ipam"]["ranges"], ranges);
    assert_eq!(file(&mut fixture, "/etc/kubernetes/routes").unwrap(), "10.244.0.0/24 198.51.100.11 m1\n");
    assert_eq!(file(&mut fixture, "/etc/kubernetes/routes6").unwrap(), "fd00:10:244::/64 2001:db8::b m1\n");

    fixture.world.host("w1").masquerades.remove(&Family::V6);
    assert_eq!(fixture.problems().await, ["w1: the rule that masquerades pods' IPv6 traffic is missing"]);
    fixture.converge().await;
    for family in [Family::V4, Family::V6] {
        fixture.world.host("w1").facts.routes.retain(|route| Family::of(route.to) != family);
        assert_eq!(fixture.problems().await, ["w1: the route to m1's pods is missing"]);
        fixture.converge().await;
    }

    fixture.run(&Command::Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)).await;
    assert!(fixture.world.machines.values().all(|host| host.facts.routes.is_empty()));
    assert_eq!(Vec::from_iter(fixture.world.host("w1").files.keys()), ["/etc/hosts", "/etc/sysctl.conf"]);
}

#[tokio::test(start_paused = true)]
async fn flannel_and_the_policy_controller_are_told_each_family() {
    let six = json!({ "EnableIPv6": true, "IPv6Network": "fd00:10:244::/56", "Backend": { "Type": "vxlan" } });
    let cases = [
        (DUAL, r#"--iface=\"${NODE_IPS%,*}\" --public-ipv6=\"${NODE_IPS#*,}\""#, "10.96.0.0/12,fd00:10:96::/112"),
        (SIX_FIRST, r#"--iface=\"${NODE_IPS#*,}\" --public-ipv6=\"${NODE_IPS%,*}\""#, "fd00:10:96::/112,10.96.0.0/12"),
        (SIX, "--iface-regex=^$(NODE_IP)$", "fd00:10:96::/112"),
    ];
    for (pods, flags, services) in cases {
        let mut fixture = cluster("flannel", pods);
        fixture.world.host("w1").facts.routes = vec![link("2001:db8::/64", "eth0", 9000)];
        fixture.converge().await;
        let (mut expected, config) = (six.clone(), object(&fixture, "ConfigMap", "flannel"));
        let (key, value) = if pods == SIX { ("EnableIPv4", json!(false)) } else { ("Network", json!("10.244.0.0/16")) };
        expected[key] = value;
        assert_eq!(serde_json::from_str::<Value>(config["data"]["net-conf.json"].as_str().unwrap()).unwrap(), expected);
        let flannel = container(&fixture, "flannel").to_string();
        assert!(flannel.contains(flags) && flannel.matches("--iface").count() == 1, "{flannel}");
        assert!(file(&mut fixture, "/etc/cni/net.d/10-flannel.conflist").unwrap().contains("\"mtu\": 8930"));

        let policy = container(&fixture, "kpush-policy")["args"].as_array().unwrap().clone();
        let last = [format!("--service-cluster-ip-range={services}"), format!("--enable-ipv4={}", pods != SIX)];
        assert!(policy.ends_with(&[json!(last[0]), json!(last[1]), json!("--enable-ipv6=true")]), "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calico_gets_a_pool_an_address_and_a_probe_for_each_family() {
    let mut shown = String::new();
    for (pods, encapsulation) in [(DUAL, "vxlan"), (DUAL, "none"), (SIX, "vxlan-cross-subnet"), (SIX, "none")] {
        let mut fixture = cluster("calico", pods);
        fixture.set("network", &format!("calico.encapsulation = \"{encapsulation}\""));
        fixture.converge().await;
        let node = container(&fixture, "calico-node");
        shown += &format!("{pods}, {encapsulation}\n  {}\n", node["readinessProbe"]["exec"]["command"]);
        let config = object(&fixture, "ConfigMap", "calico-config");
        let cni = config["data"]["cni_network_config"].as_str().unwrap().replace("__CNI_MTU__", "0");
        shown += &format!("  {}\n", serde_json::from_str::<Value>(&cni).unwrap()["plugins"][0]["ipam"]);
        for variable in node["env"].as_array().unwrap() {
            shown += &format!("  {}={}\n", variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap());
        }
    }
    insta::assert_snapshot!(shown);
}

#[test]
fn what_cannot_work_in_the_clusters_families_is_refused_by_its_key() {
    let loaded = |engine: &str, pods: &str, network: &str, addresses: &str| {
        let fixture = cluster(engine, pods);
        fixture.set("network", network);
        let addons = format!("\n[addons]\nload-balancer.addresses = [{addresses}]\n");
        fixture.write("kpush.toml", fixture.inventory() + &addons);
        let project = Project::load(&fixture.path("kpush.toml"), Default::default());
        project
            .map(|it| it.inventory.addons.built_in["load-balancer"].addresses.clone())
            .map_err(|error| error.to_string().replace(fixture.path("").to_str().unwrap(), ""))
    };
    let (both, six) = ("'192.0.2.8/29', '2001:DB8:0::10 - 2001:db8::1F', '2001:DB8:1::/120'", "'2001:db8::10'");
    let accepted = loaded("calico", DUAL, "mtu = 1280", both).unwrap();
    assert_eq!(accepted, ["192.0.2.8/29", "2001:db8::10-2001:db8::1f", "2001:db8:1::/120"]);
    let refusals = [
        loaded("routes", DUAL, "mtu = 1279", six),
        loaded("calico", DUAL, "calico.encapsulation = 'ipip-cross-subnet'", six),
        loaded("routes", SIX, "", both),
        loaded("routes", FOUR, "", six),
        loaded("routes", DUAL, "", "'192.0.2.8-2001:db8::10'"),
    ];
    insta::assert_snapshot!(refusals.map(Result::unwrap_err).join("\n"));
}

#[tokio::test(start_paused = true)]
async fn preflight_looks_at_each_family() {
    fn servers(host: &mut Machine, list: &[&str]) {
        let list = list.iter().map(|server| server.parse().unwrap()).collect();
        host.conditions.name_servers = [("/etc/resolv.conf".to_owned(), list)].into();
    }
    type Fault = fn(&mut Machine);
    let faults: [(&str, &str, Fault); 12] = [
        ("routes", DUAL, |host| host.conditions.ipv6 = Ipv6::OffByDefault),
        ("routes", DUAL, |host| host.conditions.ipv6 = Ipv6::NotInKernel),
        ("routes", DUAL, |host| host.facts.routes.push(link("fd00:10::/32", "wg0", 1420))),
        ("routes", DUAL, |host| host.facts.routes.push(Route::new("::/0".parse().unwrap(), "fe80::1".parse().ok()))),
        ("routes", DUAL, |host| host.conditions.firewall_drops_ipv6 = true),
        ("routes", DUAL, |host| host.conditions.firewall = Some(Firewall::Ufw)),
        ("routes", DUAL, |host| {
            host.facts.routes.push(link("2001:db8::/64", "eth0", 1500));
            host.conditions.firewall = Some(Firewall::Firewalld);
            host.conditions.trusted = vec!["0.0.0.0/0".parse().unwrap()];
        }),
        ("routes", DUAL, |host| {
            host.facts.package_manager = None;
            host.commands.extend(["conntrack", "curl", "haproxy", "ip", "iptables", "modprobe"].map(str::to_owned));
        }),
        ("routes", DUAL, |host| servers(host, &["fe80::1"])),
        ("routes", SIX, |host| servers(host, &["192.0.2.53", "192.0.2.54", "fe80::1", "2001:db8::53"])),
        ("flannel", DUAL, |host| host.facts.routes.push(link("2001:db8::/64", "eth0", 1349))),
        ("flannel", DUAL, |host| {
            host.facts.routes = vec![link("198.51.100.0/24", "eth0", 1500), link("2001:db8::/64", "eth1", 1500)];
        }),
    ];
    let mut shown = Vec::new();
    for (engine, pods, fault) in faults {
        let mut fixture = cluster(engine, pods);
        fault(fixture.world.host("w1"));
        shown.push(fixture.refusal(&up()).await);
        if pods == DUAL && !shown.last().unwrap().contains("ufw is on,") {
            let mut fixture = cluster(engine, FOUR);
            fault(fixture.world.host("w1"));
            fixture.plan(&up()).await;
        }
    }

    let mut fixture = cluster("flannel", DUAL);
    fixture.set("network", "flannel.backend = \"wireguard\"");
    fixture.world.host("w1").conditions.unheard_datagrams = [(Family::V4, 7), (Family::V6, 0)].into();
    fixture.world.faults.drops_family = Some(Family::V6);
    shown.push(fixture.refusal(&up()).await);
    insta::assert_snapshot!(shown.join("\n"));

    let mut fixture = cluster("routes", SIX);
    servers(fixture.world.host("m1"), &["192.0.2.53", "2001:db8::53"]);
    fixture.plan(&up()).await;
    servers(fixture.world.host("w1"), &["192.0.2.53"]);
    fixture.write("kpush.toml", fixture.inventory() + "\n[dns]\nupstreams = ['2001:db8::53']\n");
    fixture.plan(&up()).await;
}

#[tokio::test(start_paused = true)]
async fn the_runtime_bypasses_its_proxy_for_every_range() {
    let mut fixture = cluster("routes", DUAL);
    fixture.write("kpush.toml", fixture.inventory() + "\n[images]\nproxy = { url = 'http://proxy.example:3128' }\n");
    fixture.world.host("w1").facts.routes = vec![link("2001:db8::/64", "eth0", 1500)];
    fixture.converge().await;
    let environment = file(&mut fixture, "/etc/containerd/kpush-proxy.env").unwrap();
    let ranges = "10.244.0.0/16,fd00:10:244::/56,10.96.0.0/12,fd00:10:96::/112,198.51.100.21,2001:db8::/64\n";
    assert!(environment.ends_with(ranges), "{environment}");
}
