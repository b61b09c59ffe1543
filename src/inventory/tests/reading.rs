//! The settings that valid inventories are read as.

use serde_json::json;

use super::{MINIMAL, examples, load, minimal_with, refuse, utf16};
use crate::inventory::{MASTERS, Role, decode, parse_version, starter};

#[test]
fn every_example_loads_however_it_is_saved() {
    for example in examples() {
        let clean = load(&example);
        assert!(clean.machines.contains_key(MASTERS) || clean.hosts[0].role == Role::Master);
        let windows = format!("\u{feff}{}", example.replace('\n', "\r\n"));
        for saved in [
            windows.clone().into_bytes(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            example.replace('\n', "\r").into_bytes(),
            example.replace(" = ", "\u{a0}=\u{a0}").into_bytes(),
        ] {
            assert_eq!(load(saved), clean);
        }
    }
}

#[test]
fn decoding_leaves_no_mark_and_no_carriage_return() {
    let unit = utf16("\u{feff}[Unit]\r\nDescription=é 🚀\r\n", u16::to_le_bytes);
    assert_eq!(decode(&unit, "a.service").unwrap(), "[Unit]\nDescription=é 🚀\n");
    for (bytes, message) in [
        (&b"a\nb\xe9\n"[..], "a.service:2: this line is not valid UTF-8"),
        (b"\xef\xbf\xbd\nb\xe9\n", "a.service:2: this line is not valid UTF-8"),
        (&unit[2..], "a.service:1: the file looks like UTF-16 without a byte-order mark"),
        (&utf16("a\n", u16::to_be_bytes), "a.service:1: the file looks like UTF-16 without a byte-order mark"),
        (&unit[..unit.len() - 1], "a.service:2: this line is not valid UTF-16"),
        (b"\xff\xfe\x00\xd8a\x00", "a.service:1: this line is not valid UTF-16"),
    ] {
        assert_eq!(decode(bytes, "a.service").unwrap_err().message, message);
    }
}

#[test]
fn defaults() {
    insta::assert_json_snapshot!(load(MINIMAL));
}

#[test]
fn typed_forms_equal_clean_ones() {
    for (key, typed, clean) in [
        ("cluster.name", r#"" PROD\t""#, r#""prod""#),
        ("cluster.kubernetes", r#"" v1.34.3 ""#, r#""1.34.3""#),
        ("cluster.domain", r#""Corp.Example.""#, r#""corp.example""#),
        ("cluster.api_endpoint", r#""https://K8S.example:6443/""#, r#""k8s.example""#),
        ("cluster.api_endpoint", r#""https://k8s.example""#, r#""k8s.example:443""#),
        ("cluster.cert_sans", r#""*.K8S.example""#, r#"["*.k8s.example"]"#),
        ("cluster.namespaces", r#"["Web", "web"]"#, r#"["web"]"#),
        ("network.engine", r#""Routes ""#, r#""routes""#),
        ("network.pods", r#""10.8.0.0 / 16""#, r#""10.8.0.0/16""#),
        ("ssh.port", r#""2222""#, "2222"),
        ("ssh.host_keys", r#""ACCEPT_NEW""#, r#""accept-new""#),
        ("ssh.jump", r#""ops@A.example:2222, b.example""#, r#""ops@a.example:2222,b.example""#),
        ("masters.schedulable", r#""True""#, "true"),
        ("masters.runtime", r#""Docker""#, r#""docker""#),
        ("masters.taints", r#"["a = b : noschedule"]"#, r#"["a=b:NoSchedule"]"#),
        ("masters.labels", "{ a = 1.10, b = true }", r#"{ a = "1.10", b = "true" }"#),
        ("masters.hosts", r#""M1 = M1.Example""#, r#"[{ name = "m1", address = "m1.example" }]"#),
        (
            "masters.hosts",
            r#"[" Ops@198.51.100.11:2222 "]"#,
            r#"[{ address = "198.51.100.11", ssh = { user = "Ops", port = 2222 } }]"#,
        ),
        (
            "masters.hosts",
            r#"["a@corp.example@[2001:DB8::1]:2222"]"#,
            r#"[{ address = "2001:db8::1", ssh = { user = "a@corp.example", port = 2222 } }]"#,
        ),
        ("masters.hosts", r#"["ops@198.51.100.[9:10]:22"]"#, r#"["ops@198.51.100.9:22", "ops@198.51.100.10:22"]"#),
        ("masters.hosts", r#"["m[09:10].example"]"#, r#"["m09.example", "m10.example"]"#),
        (
            "masters.hosts",
            r#"[{ name = "m[1:2]", address = "a.example:[22:23]", node_ip = "198.51.100.[5:6]" }]"#,
            r#"[{ name = "m1", address = "a.example:22", node_ip = "198.51.100.5" }, { name = "m2", address = "a.example:23", node_ip = "198.51.100.6" }]"#,
        ),
        ("pools", r#"{ WEB.hosts = "w.example" }"#, r#"{ web.hosts = ["w.example"] }"#),
        ("artifacts", r#"{ Runc = "HOST" }"#, r#"{ runc = "host" }"#),
        ("artifacts.etcd.mirror", r#""HTTPS://a.example/""#, r#""https://a.example""#),
        (
            "components",
            r#"{ Kubelet.flags = { --v = 0x10, a = ["x", 1, true] } }"#,
            r#"{ kubelet.flags = { v = "16", a = "x,1,true" } }"#,
        ),
        ("rollout.hold", r#""5M""#, r#""300s""#),
    ] {
        let read = |value| load(minimal_with(&format!("{key} = {value}")));
        assert_eq!(read(typed), read(clean), "{key} = {typed}");
    }
}

#[test]
fn narrower_settings_win() {
    let inventory = load(
        r#"
        cluster = { name = "prod", kubernetes = "1.34.3" }
        network.engine = "routes"
        ssh = { user = "all", port = 1, key = "all", host_keys = "strict" }
        vars = { from = "all", deep = { all = 1, list = [1, 2] } }
        components.kubelet = { flags = { a = "all", b = "all" }, config.deep = { a = 1, b = 1 } }

        [masters]
        pool = "web"
        runtime = "docker"
        ssh = { user = "masters", port = 2, key = "masters" }
        labels = { a = "masters", b = "masters", c = "masters" }
        taints = ["t=masters:NoSchedule", "t=masters:NoExecute"]
        vars.from = "masters"
        components.etcd.flags.a = "masters"
        [[masters.hosts]]
        address = "host@m1.example"
        labels.a = "host"
        vars.deep.list = [3]
        components.kubelet.config.deep.a = 3

        [pools.web]
        runtime = "containerd"
        runtime_handlers.crun.binary = "/usr/bin/crun"
        ssh = { user = "pool", port = 3 }
        labels = { a = "pool", b = "pool" }
        taints = ["t=pool:NoSchedule"]
        components.kubelet.flags.a = "pool"
        hosts = ["w1.example"]

        [pools.batch]
        hosts = ["b1.example"]
        "#,
    );
    insta::assert_json_snapshot!(inventory.hosts);
}

#[test]
fn a_pool_may_hold_only_masters() {
    let inventory = load(minimal_with("masters.pool = 'Web'\nmasters.schedulable = true\n[pools.web]"));
    assert_eq!(inventory.hosts[0].pool.as_deref(), Some("web"));
    assert_eq!(inventory.hosts[0].taints, []);
    assert_eq!(inventory.pools["web"].max_unavailable, 1);
}

#[test]
fn a_budget_rounds_down_but_never_to_nothing() {
    for (budget, hosts, expected) in [("'25%'", 3, 1), ("'25%'", 7, 1), ("'25 %'", 8, 2), ("'100%'", 3, 3), ("2", 5, 2)]
    {
        let text = minimal_with(&format!(
            "masters.pool = 'web'\n[pools.web]\nmax_unavailable = {budget}\nhosts = 'w[1:{hosts}]'"
        ));
        assert_eq!(load(text).pools["web"].max_unavailable, expected, "{budget} of {hosts}");
    }
}

#[test]
fn virtlet_goes_to_criproxy_hosts_only() {
    let text = minimal_with("addons.virtlet = true\npools.vm = { runtime = 'criproxy', hosts = 'w1' }");
    let hosts = load(text).hosts;
    assert!(!hosts[0].labels.contains_key("extraRuntime") && hosts[0].criproxy_backends.is_empty());
    assert_eq!(hosts[1].labels["extraRuntime"], "virtlet");
    assert_eq!(hosts[1].criproxy_backends["virtlet.cloud"], "/run/virtlet.sock");
}

#[test]
fn each_source_and_digest_is_read() {
    let (a, b) = ("a".repeat(64), "b".repeat(64));
    let inventory = load(minimal_with(&format!(
        "[artifacts]
        a = 'host'
        b = {{ version = 'v1.2.3', sha256 = 'sha256:{a}' }}
        c = {{ path = 'dist/c', sha256 = {{ aarch64 = '{b}' }} }}
        d.url = 'https://a.example/{{file}}'
        e.image = 'registry.example/e:1'
        f.mirror = 'https://a.example'"
    )));
    insta::assert_json_snapshot!(inventory.artifacts);
}

#[test]
fn text_arrives_intact() {
    let host = &load(minimal_with(
        "components.kubelet.flags.a = ''' \"$x\" %i `y` “z”\u{a0}# '''' # “quoted”\nvars.a = \"1\\\"“\\n\\u0000\"",
    ))
    .hosts[0];
    assert_eq!(host.components["kubelet"].flags["a"], " \"$x\" %i `y` “z”\u{a0}# '");
    assert_eq!(host.vars["a"], json!("1\"“\n\0"));
}

#[test]
fn five_thousand_hosts_fit_and_one_more_does_not() {
    let with_workers = |count: usize| {
        let hosts: String = (0..count).map(|n| format!("{{ name = 'w{n}', address = 'w{n}.example' }},")).collect();
        minimal_with(&format!("network.pods = '10.128.0.0/11'\npools.web.hosts = [{hosts}]"))
    };
    assert_eq!(load(with_workers(4999)).hosts.len(), 5000);
    let error = refuse(with_workers(5000));
    assert_eq!(error.message, "kpush.toml:6: pools.web.hosts: more than the limit of 5000 hosts");
    assert!(error.evidence[0].contains("w4999.example") && error.evidence[0].len() < 200);
}

#[test]
fn versions_need_three_parts() {
    assert_eq!(parse_version(" V1.35.0-rc.1 ").unwrap().to_string(), "1.35.0-rc.1");
    assert_eq!(
        parse_version("1.30").unwrap_err(),
        r#""1.30" is not a version of three parts: name the exact release, such as "1.30.0""#
    );
}

#[test]
fn the_starter_loads() {
    let version = parse_version("1.34.3").unwrap();
    let placeholder = starter("prod", "k3x9q2", (&version, crate::inventory::Profile::Default), &[], &[]);
    insta::assert_snapshot!(placeholder);
    assert_eq!(load(&placeholder).hosts.len(), 3);
    assert_eq!(load(placeholder.replace("# machines", "machines")).machines["workers"].machines.count, 3);

    let masters = ["M1=ops@198.51.100.5:2222".to_owned()];
    let alone = load(starter("prod", "k3x9q2", (&version, crate::inventory::Profile::Default), &masters, &[]));
    assert_eq!((alone.hosts.len(), alone.hosts[0].taints.len()), (1, 0));
    assert_eq!(alone.hosts[0].name.as_ref().unwrap().as_str(), "m1");
    let pooled = load(starter(
        "prod",
        "k3x9q2",
        (&version, crate::inventory::Profile::Default),
        &masters,
        &["198.51.100.[7:9]".to_owned()],
    ));
    assert_eq!((pooled.hosts.len(), pooled.hosts[0].taints.len()), (4, 1));

    let error = refuse(starter("a\" # b", "k3x9q2", (&version, crate::inventory::Profile::Default), &masters, &[]));
    assert!(error.message.contains("is not a valid name"), "{error}");
}
