//! IPv6 and dual stack: the ways to write them, and the mistakes.

use serde_json::json;

use super::errors::reports;
use super::membership::{add, remove, web};
use super::{load, minimal_with};

const DUAL: &str = "network.pods = ['10.244.0.0/16', 'fd00:10:244::/56']\n";

#[test]
fn every_spelling_of_an_address_gives_the_same_inventory() {
    let with = |spell: fn(&str) -> String| {
        let [host, node, api, name, server, pods] = [":11", ":21", ":10", ":12", ":53", "100::"].map(spell);
        let bare = |text: &str| text.trim_matches(['[', ']']).to_owned();
        json!(load(minimal_with(&format!(
            "masters.hosts = [{{ address = '{host}', node_ip = '{node}' }}, 'ops@[{}]:2222']
cluster.api_endpoint = 'https://[{}]:6443/'
cluster.cert_sans = ['{name}']
dns.upstreams = ['{server}', '[{}]:5353']
network.pods = '{pods}/56'",
            bare(&name),
            bare(&api),
            bare(&server),
        ))))
    };
    let plain = with(|end| format!("2001:db8:a:{end}"));
    let long = |end: &str| {
        let address: std::net::Ipv6Addr = format!("2001:db8:a:{end}").parse().unwrap();
        address.segments().map(|group| format!("{group:04X}")).join(":")
    };
    assert_eq!(with(long), plain);
    assert_eq!(with(|end| format!("[2001:DB8:A:{end}]")), plain);
    assert_eq!(plain["cluster"]["api_endpoint"], json!({ "host": "2001:db8:a::10", "port": 6443 }));
    assert_eq!(plain["dns"]["upstreams"], json!(["2001:db8:a::53", "[2001:db8:a::53]:5353"]));
}

#[test]
fn one_value_stays_one_and_the_other_range_follows_the_families() {
    let inventory = load(minimal_with(
        "network.services = 'fd00:a::/112, 10.96.0.0/16'
masters.hosts = [{ address = '[2001:db8::[9:10]]:2222', node_ip = ['2001:db8::[1:2]', '192.0.2.[1:2]'] }]",
    ));
    let (network, host) = (json!(inventory.network), json!(inventory.hosts[1]));
    assert_eq!((&network["pods"], &network["services"]), (&json!("fd00:10:244::/56"), &json!("fd00:a::/112")));
    assert_eq!(network["pod_networks"], json!(["fd00:10:244::/56", "10.244.0.0/16"]));
    assert_eq!(network["families"], json!(["ipv6", "ipv4"]));
    assert_eq!((&host["address"], &host["ssh"]["port"]), (&json!("2001:db8::10"), &json!(2222)));
    assert_eq!((&host["node_ip"], &host["node_ips"]), (&json!("2001:db8::2"), &json!(["2001:db8::2", "192.0.2.2"])));
    assert_eq!(inventory.network.dns_addresses().unwrap().to_string(), "fd00:a::a,10.96.0.10");
}

#[test]
fn mistakes() {
    let reports = reports(&[
        "network.pods = []",
        "network.pods = ['fd00:1::/56', 'fd00:2::/56']",
        "network.pods = 'fd00:10:244::/112'",
        "network.pods = 'fd00::/32'",
        "network.pods = 'fd00:10:244::1/56'",
        "network.pods = 'fe80::/56'",
        "network.pods = 'fd00:10:244::/64'\nmasters.hosts = ['2001:db8::[1:3]']",
        "network.services = 'fd00:10:96::/64'",
        "network.services = 'fd00:10:96::/126'",
        "network.services = 'fd00:10:244:1::/112'",
        &format!("{DUAL}network.services = '10.96.0.0/12'"),
        &format!("{DUAL}network.services = ['fd00:10:96::/112', '10.96.0.0/12']"),
        &format!("{DUAL}network.nodes = 'fd00:10::/32'\nnetwork.services = ['10.96.0.0/12', 'fd01::/112']"),
        "network.nodes = '2001:db8::/64'",
        "masters.hosts = [{ address = 'a', node_ip = '2001:db8::1' }]",
        &format!("{DUAL}masters.hosts = [{{ address = 'a', node_ip = ['2001:db8::1', '192.0.2.1'] }}]"),
        &format!("{DUAL}masters.hosts = [{{ address = 'a', node_ip = 'fe80::1' }}]"),
        &format!("{DUAL}masters.hosts = [{{ address = 'a', node_ip = 'fd00:10:244::1' }}]"),
        &format!("{DUAL}masters.hosts = [{{ address = 'a', node_ip = '2001:db8::1/64' }}]"),
        "masters.hosts = ['2001:db8::1', '[2001:DB8:0::1]:22']",
        "masters.hosts = ['2001:db8:::1']",
        "cluster.api_endpoint = '2001:db8::1:6443'",
        "masters.hosts = ['fe80::1%eth0']",
        "network.pods = 'fd00:10:244::/56'\ndns.upstreams = ['192.0.2.53']",
    ]);
    insta::assert_snapshot!(reports);
}

#[test]
fn edits_keep_both_addresses_of_each_host() {
    let added = add(&format!("{DUAL}pools.web.hosts = []"), web(), "[2001:db8::5]:22 %192.0.2.5,2001:db8::5");
    assert!(
        added.ends_with(r#"[{ address = "[2001:db8::5]:22", node_ip = ["192.0.2.5", "2001:db8::5"] }]"#),
        "{added}"
    );
    for node_ip in ["['192.0.2.[1:3]', '2001:db8::[1:3]']", "'192.0.2.[1:3],2001:db8::[1:3]'"] {
        let left = remove(&format!("{DUAL}pools.web.hosts = [{{ address = 'w[1:3]', node_ip = {node_ip} }}]"), &[2]);
        let hosts = load(minimal_with(&left)).hosts;
        let addresses = Vec::from_iter(hosts[1..].iter().map(|host| host.node_ips.unwrap().to_string()));
        assert_eq!(addresses, ["192.0.2.1,2001:db8::1", "192.0.2.3,2001:db8::3"]);
    }
}
