//! The errors that invalid inventories get.

use super::{MINIMAL, minimal_with, refuse};
use crate::error::Kind;
use crate::inventory::MAX_BYTES;

/// The reports for `cases`, each of which is one mistake and must be reported as one.
pub fn reports(cases: &[&str]) -> String {
    let report = |case: &&str| {
        let error = refuse(minimal_with(case));
        assert_eq!((error.kind, error.others.len()), (Kind::Input, 0), "{error}");
        error.to_string()
    };
    cases.iter().map(report).collect::<Vec<_>>().join("\n\n")
}

#[test]
fn all_at_once() {
    insta::assert_snapshot!(refuse(
        r#"[cluster]
name = “prod”
kubernetes = 1.30

[network]
egnine = "routes"

[masters]
hosts = [
  "198.51.100.11",
  { name = "m2", ip = "198.51.100.12" },
]

[pools.web]
hosts = ["198.51.100.[29:21]"]
"#
    ));
}

#[test]
fn empty_file() {
    insta::assert_snapshot!(refuse(""));
}

#[test]
fn syntax() {
    insta::assert_snapshot!(reports(&[
        "cluster.kubernetes = 1.34.3",
        "cluster.name = prod",
        "cluster.name = \"prod”",
        "masters.hosts = [‘a’, ‘b’]",
        "masters.hosts = ['a' 'b']",
        "masters.hosts = ['a',",
        "masters.schedulable = True",
        "masters.labels.example.com/a = 'b'",
        r#"ssh.key = "C:\Users\ops\id""#,
        "[ssh]\n[ssh]",
    ]));
}

#[test]
fn keys() {
    insta::assert_snapshot!(reports(&[
        "[workers]",
        "[SSH]",
        "ssh.password = 1",
        "ssh = 'ops'",
        "ssh.port = [22]",
        "network.engine = 'route'",
        "network.calico.encapsulation = 'ipip'",
        "addons.cordns = false",
    ]));
}

#[test]
fn engines_add_ons_and_tokens() {
    insta::assert_snapshot!(reports(&[
        "network.engine = 'flannel'\nnetwork.flannel.backend = 'vxlna'",
        "network.kube_proxy = false",
        "network.mtu = 100",
        "network.engine = 'calico'\nnetwork.calico.etcd_endpoints = ['https://a.example']",
        "network.engine = 'calico'\nnetwork.calico.etcd_endpoints = ['https://127.0.0.1:2379']",
        "network.engine = 'calico'\nnetwork.calico = { etcd_endpoints = 'https://a:1', etcd_key = 'key.pem' }",
        "network.engine = 'calico'\nnetwork.calico.etcd_ca = 'ca.pem'",
        "addons.cert-manager = true",
        "addons.mine = { path = 'a', url = 'https://a.example' }",
        "addons.mine = { path = 'a', sha256 = 'ab' }",
        "[tokens.monitoring]",
        "tokens.monitoring = 'marker'",
        "tokens.monitoring = { token = 'marker' }",
        "tokens.monitoring = { env = '$TOKEN' }",
        "tokens.monitoring = { env = 'TOKEN', groups = ['a,b'] }",
    ]));
}

#[test]
fn hosts() {
    insta::assert_snapshot!(reports(&[
        "masters.hosts = []",
        "masters.hosts = ['-oBatchMode']",
        "masters.hosts = ['a b']",
        "masters.hosts = ['-x@a']",
        "masters.hosts = ['198.51.100.011']",
        "masters.hosts = ['198.51.100.[250:260]']",
        "masters.hosts = ['198.51.100.[21-29]']",
        "masters.hosts = ['w[0:4294967295]']",
        "masters.hosts = ['a:70000']",
        "masters.hosts = ['m_1=a']",
        "masters.hosts = ['m=a[1:3]']",
        "masters.hosts = ['masters=a']",
        "masters.hosts = [{ name = 'm1' }]",
        "masters.hosts = [{ address = 'a:23', ssh.port = 22 }]",
        "masters.hosts = [\n'a[1:9]',\n'A[5:9]:22']",
        "masters.pool = 'wbe'\n[pools.web]",
        "pools.web.hosts = ['M1=a']",
        "pools.web = {}",
        "pools.m1.hosts = ['a']",
        "pools.masters.hosts = ['a']",
        "pools.web.hosts = ['a']\npools.Web.hosts = ['b']",
        "pools.web = { hosts = 'a', max_unavailable = '0%' }",
    ]));
}

#[test]
fn networks() {
    insta::assert_snapshot!(reports(&[
        "network.pods = '10.244.1.0/16'",
        "network.pods = '10.244.0.0'",
        "network.pods = '10.244.0.0/25'",
        "network.pods = '10.244.0.0/23'\npools.web.hosts = 'w[1:2]'",
        "pools.web.hosts = 'w[1:256]'",
        "network.pods = '10.100.0.0/16'",
        "network.nodes = '10.244.3.0/24'",
        "network.services = '10.96.0.0/11'",
        "network.services = '10.96.0.0/29'",
        "masters.hosts = { address = 'a', node_ip = '10.96.0.9' }",
        "masters.hosts = { address = 'a', node_ip = '127.0.0.1' }",
        "network.nodes = '198.51.100.0/24'\nmasters.hosts = { address = 'a', node_ip = '192.0.2.1' }",
        "masters.hosts = { address = 'a', node_ip = '192.0.2.1' }\npools.b.hosts = { address = 'b', node_ip = '192.0.2.1' }",
        "cluster.api_endpoint = 'http://k8s.example'",
        "cluster.cert_sans = ['k8s.example:6443']",
    ]));
}

#[test]
fn settings() {
    insta::assert_snapshot!(reports(&[
        "masters.labels.tier = 'a b'",
        "masters.labels.a.b = 'c'",
        "masters.labels.'a/b/c' = 'd'",
        "masters.taints = ['a=b']",
        "masters.taints = ['a=b:NoShedule']",
        "masters.taints = ['a=b:NoSchedule', 'a=c:NoSchedule']",
        "masters.criproxy_backends.a = '/run/a.sock'",
        "masters.runtime = 'docker'\nmasters.runtime_handlers.a.binary = '/bin/a'",
        "masters.runtime_handlers.a.binary = 'crun'",
        "addons.virtlet = true",
        "components.kublet.flags.v = 2",
        "components.etcd.config.a = 1",
        "components.kubelet.flags = { v = 1, --v = 2 }",
        "components.kubelet.flags.'v=2' = true",
        r#"components.kubelet.flags.v = "2\nExecStart=""#,
        "pools.web = { hosts = 'a', components.etcd.flags.a = 1 }",
        "vars.a = nan",
        "rollout.hold = 10",
        "rollout.gate_timeout = '0s'",
        "images.pause = 'https://registry.example/pause'",
    ]));
}

#[test]
fn artifacts() {
    insta::assert_snapshot!(reports(&[
        "artifacts.etcd = '3.5.16'",
        "artifacts.etcd = { path = 'a', url = 'https://a.example' }",
        "artifacts.etcd.url = 'a.example/etcd'",
        "artifacts.etcd.sha256 = 'abc'",
        "artifacts.etcd.sha256.riscv = 'abc'",
        "artifacts.kubernetes.version = '1.34.2'",
    ]));
}

#[test]
fn a_password_is_not_quoted() {
    for line in ["ssh.password = 'MARKER'", "artifacts.etcd = 'https://ops:MARKER@a.example'"] {
        let report = refuse(minimal_with(line)).to_string();
        assert!(!report.contains("MARKER") && report.contains(&line[..12]), "{report}");
    }
    assert!(refuse(minimal_with("ssh.other = 'MARKER'")).to_string().contains("MARKER"));
}

#[test]
fn limits() {
    let padded = |size: usize| format!("{MINIMAL}#{}", " ".repeat(size - MINIMAL.len() - 1));
    assert_eq!(super::load(padded(MAX_BYTES)), super::load(MINIMAL));
    assert!(refuse(padded(MAX_BYTES + 1)).message.contains("limit of 16 MB"));

    let inherited = format!("vars.a = '{}'\npools.web.hosts = 'w[1:200]'", "x".repeat(1 << 20));
    assert!(refuse(minimal_with(&inherited)).message.contains("limit of 64 MB"));

    let nested = format!("vars.a = {}", "[".repeat(100_000));
    assert!(refuse(minimal_with(&nested)).message.contains("not valid TOML"));

    let unknown: String = (0..1000).map(|n| format!("key{n} = 1\n")).collect();
    let error = refuse(minimal_with(&unknown));
    assert_eq!(error.others.len(), 50);
    assert_eq!(error.others[49].message, "kpush.toml: 950 more not shown");
}
