//! Clusters with IPv6, beside IPv4 or alone, which kpush reaches by SSH over IPv6.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{growth, proxies, security, workload};
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

/// How long the lab's advertised default route lasts, in seconds.
const ROUTER_LIFETIME: u32 = 15;

pub fn start_small(site: &Site) {
    growth::start_small(site);
    site.inventory.hasten_rollouts();
    site.inventory.set("rollout.hold", r#""1s""#);
}

pub fn put_ipv6_first(site: &Site) {
    start_small(site);
    site.inventory.set("network.pods", r#"["fd00:10:244::/56", "10.244.0.0/16"]"#);
    site.inventory.set("network.services", r#"["fd00:10:96::/112", "10.96.0.0/12"]"#);
    site.inventory.set("network.nodes", r#"["2001:db8:100::/64", "198.51.100.0/24"]"#);
    site.inventory.set("components.kube-proxy.config.mode", r#""nftables""#);
}

pub fn bracketed(address: &str) -> String {
    if address.contains(':') { format!("[{address}]") } else { address.to_owned() }
}

fn family(address: &str) -> &'static str {
    if address.parse::<IpAddr>().expect("an address").is_ipv4() { "IPv4" } else { "IPv6" }
}

/// The inventory's families, the primary first.
fn families(site: &Site) -> Vec<&'static str> {
    let pods = site.inventory.string("network.pods");
    pods.split('"').filter_map(|range| range.split_once('/')).map(|(address, _)| family(address)).collect()
}

/// The host's static addresses on the cluster's network, the primary first.
fn node_ips(site: &Site, host: &Host) -> Vec<String> {
    let private = site.inventory.text().contains("network.nodes").then_some("--private");
    let address = |family: &&str| {
        let flag = format!("--{}", family.to_lowercase());
        site.lab.call("address", &Vec::from_iter([host.name.as_str(), &flag].into_iter().chain(private)))
    };
    families(site).iter().map(address).collect()
}

fn texts<'a>(list: &'a Value, pointer: &str) -> Vec<&'a str> {
    list.as_array().into_iter().flatten().map(|item| text(item, pointer)).collect()
}

/// In each family, a pod on every node reaches the last node's pod by its address, by its Service's address and name,
/// and by a NodePort of m1. It also reaches the operator, who has no route to pods and can answer only a node.
pub fn assert_traffic(site: &Site) {
    let (kubectl, nodes, families) = (site.kubectl(), growth::listed(site), families(site));
    let server = format!("at-{}", nodes.last().expect("a node").name);
    kubectl.await_gone("-n default -l test=families");
    let metadata =
        |name: &str| json!({ "name": name, "namespace": "default", "labels": { "test": "families", "app": name } });
    let pods = nodes.iter().map(|node| {
        let mut spec = workload::web_server(site);
        spec["nodeName"] = json!(node.name);
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata(&format!("at-{}", node.name)), "spec": spec })
    });
    let services = families.iter().map(|family| {
        let ports = json!([{ "port": 80, "targetPort": 8080 }]);
        let spec = json!({ "type": "NodePort", "ipFamilies": [family], "selector": { "app": server }, "ports": ports });
        json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata(&family.to_lowercase()), "spec": spec })
    });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pods.chain(services)) }));
    let pods = kubectl.await_pods("-n default -l test=families");

    let pod = pods.iter().find(|pod| pod["metadata"]["name"] == *server).expect("the server");
    let pod_ips = texts(&pod["status"]["podIPs"], "/ip");
    assert_eq!(Vec::from_iter(pod_ips.iter().copied().map(family)), families, "{pod_ips:?}");
    let (mut places, mut outside) = (Vec::new(), Vec::new());
    for (pod_ip, m1) in pod_ips.into_iter().zip(node_ips(site, site.lab.host("m1"))) {
        let name = family(pod_ip).to_lowercase();
        let service = kubectl.get(&format!("-n default service {name}")).expect("the Service");
        let cluster_ip = text(&service, "/spec/clusterIP");
        assert_eq!(family(cluster_ip), family(pod_ip));
        let node_port = format!("{}:{}", bracketed(&m1), service["spec"]["ports"][0]["nodePort"]);
        places.extend([format!("{}:8080", bracketed(pod_ip)), bracketed(cluster_ip), node_port]);
        places.push(format!("{name}.default.svc.cluster.local"));
        outside.push(if name == "ipv4" { "203.0.113.1" } else { "2001:db8:113::1" });
    }
    let urls = Vec::from_iter(places.iter().map(|place| format!("http://{place}/")));
    for node in &nodes {
        let exec = |command: &str| kubectl.attempt(&format!("exec -n default at-{} -- timeout 5 {command}", node.name));
        let expected = vec![server.as_str(); urls.len()].join("\n");
        wait::until_equal(&format!("the pod on {} reaches {places:?}", node.name), &expected, || {
            exec(&format!("wget -qO- {}", urls.join(" "))).result()
        });
        for gateway in &outside {
            wait::until(&format!("the pod on {} reaches {gateway}", node.name), || {
                exec(&format!("ping -c1 {gateway}")).result()
            });
        }
    }
    kubectl.attempt("delete -n default pods,services -l test=families --wait=false").exits(0);
}

/// The Nodes have their static addresses, `check` passes, and the hosts, which forward, still follow their router.
fn assert_sound(site: &Site) {
    site.kpush("check --timeout 2m").exits(0);
    for host in growth::listed(site) {
        let node = site.kubectl().get(&format!("node {}", host.name)).expect("a Node");
        let mut addresses = texts(&node["status"]["addresses"], "/address");
        addresses.retain(|address| *address != host.name);
        assert_eq!(addresses, node_ips(site, host));
        let route = host.sh(&format!(
            "until (($(ps -o etimes= -p $(systemctl show -P MainPID kubelet)) > {ROUTER_LIFETIME})); do sleep 0.5; done
             sysctl -n net.ipv6.conf.all.forwarding; ip -6 route show default"
        ));
        assert!(route.starts_with("1\ndefault via fe80::") && route.contains("proto ra"), "{}: {route}", host.name);
    }
}

pub fn every_family_works_and_none_can_be_changed(site: &Site) {
    assert!(growth::listed(site).iter().all(|host| family(&host.address) == "IPv6"));
    assert_traffic(site);
    assert_sound(site);
    site.assert_converged("");

    let inventory = site.inventory.text();
    let others = match families(site)[..] {
        ["IPv6"] => [r#"["fd00:10:244::/56", "10.244.0.0/16"]"#, r#"["fd00:10:96::/112", "10.96.0.0/12"]"#],
        _ => [r#""fd00:10:244::/56""#, r#""fd00:10:96::/112""#],
    };
    site.inventory.set("network.pods", others[0]);
    site.inventory.set("network.services", others[1]);
    site.inventory.unset("network.nodes");
    site.kpush("up --yes").exits(1).says(&["network.pods", "famil"]);
    site.inventory.write("kpush.toml", &inventory);
}

pub fn it_grows_survives_a_reboot_and_shrinks(site: &Site) {
    site.kpush(&format!("add-node {} --pool web", growth::entries(site, &["w2"]))).exits(0);
    site.assert_converged("");
    site.lab.call("reboot", &Vec::from_iter(growth::listed(site).iter().map(|host| host.name.as_str())));
    site.kubectl().await_cluster();
    assert_traffic(site);
    assert_sound(site);

    let w2 = site.lab.host("w2");
    let ranges = w2.sh(r"grep -oE '(10\.244\.[0-9.]+/24|fd00:10:244:[0-9a-f:]+/64)' /etc/cni/net.d/10-kpush.conflist");
    assert_eq!(ranges.lines().count(), families(site).len(), "{ranges}");
    let has_route = |host: &Host, range: &str| host.sh("ip -4 route; ip -6 route").contains(range);
    assert!(ranges.lines().all(|range| has_route(site.lab.host("m1"), range)), "{ranges}");
    site.kubectl().await_gone("-n default -l test=families");
    site.kpush("remove-node w2 --yes").exits(0);
    for host in &site.lab.hosts {
        assert!(!ranges.lines().any(|range| has_route(host, range)), "{} has a route to {ranges}", host.name);
    }
    assert_eq!(proxies::rules(w2), "");
    assert_eq!(w2.sh("{ iptables-save; ip6tables-save; ip -6 route; } | grep -E 'KUBE-|kpush|fd00:' || true"), "");
    assert!(w2.sh("ip -6 route show default").contains("proto ra"));
    site.assert_converged("");
}

/// Hosts prefer a temporary address as their source, which no peer's certificate has.
pub fn masters_join_over_ipv6_and_one_can_be_off(site: &Site) {
    site.kpush(&format!("add-node {} --master --yes", growth::entries(site, &["m2", "m3"]))).exits(0);
    let members = security::etcdctl(site.lab.host("m1"), "member list").text();
    for master in site.lab.masters() {
        assert!(members.contains(&format!("started, {}, https://[{}]:2380", master.name, master.node_ip)), "{members}");
    }
    assert_sound(site);
    site.lab.call("off", &["m1"]);
    let kubectl = site.kubectl().through(site.lab.host("m2"));
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "without-m1" } }));
    site.lab.call("on", &["m1"]);
    site.kubectl().await_cluster();
    assert_traffic(site);
    site.assert_converged("");
}
