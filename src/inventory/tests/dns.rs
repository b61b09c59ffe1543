//! `[dns]`: what it takes, and what it refuses.

use serde_json::json;

use super::{load, minimal_with, refuse};

#[test]
fn servers_and_zones_are_normalized() {
    let lines = r#"dns.upstreams = " 192.0.2.1:53 "
dns.zones = { "Corp.Example." = ["192.0.2.2:5353", "192.0.2.2"], "notcluster.local" = "10.96.0.53" }
dns.replicas = 3"#;
    let zones = json!({ "corp.example": ["192.0.2.2:5353", "192.0.2.2"], "notcluster.local": ["10.96.0.53"] });
    let dns = load(minimal_with(lines)).dns;
    assert_eq!(json!(dns), json!({ "upstreams": ["192.0.2.1"], "zones": zones, "replicas": 3 }));
    assert!(dns.covers("k8s.corp.example") && !dns.covers("cluster.local"));
}

#[test]
fn each_mistake_is_reported_once_with_its_cause() {
    let many = format!("dns.upstreams = {:?}", Vec::from_iter((1..=17).map(|host| format!("192.0.2.{host}"))));
    for (lines, cause) in [
        ("dns.upstreams = ['dns.example']", "is not a name server's address"),
        ("dns.upstreams = ['cluster.local']", "is not a name server's address"),
        ("dns.upstreams = ['tls://192.0.2.1']", "is not a name server's address"),
        ("dns.upstreams = ['192.0.2.1 { log }']", "is not a name server's address"),
        ("dns.upstreams = ['192.0.2.1:0']", "is not a port"),
        ("dns.upstreams = ['[2001:db8::1]:53']", "they have no IPv6"),
        ("dns.upstreams = ['127.0.0.53']", "is loopback"),
        ("dns.upstreams = ['0.0.0.0']", "is not the address of one server"),
        ("dns.upstreams = ['10.96.0.10']", "would ask itself"),
        ("dns.upstreams = ['192.0.2.1', '192.0.2.1:53']", "is listed twice"),
        (&many, "at most 15 servers"),
        ("dns.zones.consul = '10.96.0.10:53'", "would ask itself"),
        ("dns.zones.consul = []", "has no server"),
        ("dns.zones.corp.example = '192.0.2.1'", "put a key that holds dots in quotes"),
        ("dns.zones.'.' = '192.0.2.1'", "is not a DNS name"),
        ("dns.zones.'a { log }' = '192.0.2.1'", "is not a DNS name"),
        ("dns.zones = { corp = '192.0.2.1', 'CORP.' = '192.0.2.2' }", "is already set"),
        ("dns.zones.'cluster.local' = '192.0.2.1'", "answers for cluster.local itself"),
        ("dns.zones.'svc.cluster.local' = '192.0.2.1'", "answers for cluster.local itself"),
        ("dns.replicas = 0", "is not a count from 1 to 1000"),
        ("dns.replicas = 2\naddons.coredns = false", "it has no effect"),
        ("dns.corefile = 'Corefile'\ndns.upstreams = '192.0.2.1'", "no effect beside `dns.corefile`"),
        ("dns.corefile = 'Corefile'\ndns.zones.corp = '192.0.2.1'", "no effect beside `dns.corefile`"),
        ("dns.corefile = 'Corefile'\naddons.coredns = false", "it has no effect"),
        ("dns.upstream = '192.0.2.1'", "did you mean `upstreams`?"),
    ] {
        let error = refuse(minimal_with(lines)).to_string();
        assert_eq!(error.matches(cause).count(), 1, "{lines}: {error}");
    }
}
