//! Hosts that come from a command, a file or Ansible's inventory.

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::folder::{Folder, INVENTORY};

fn with_source(source: &str, files: &[(&str, &str)]) -> Folder {
    let folder = Folder::with(files);
    folder.write("kpush.toml", &format!("{INVENTORY}source = {source}\nlabels.tier = 'web'\n"));
    folder
}

fn hosts(folder: &Folder) -> Vec<Value> {
    let output = folder.kpush("validate --json", 0);
    let result: Value = serde_json::from_str(output.lines().next().expect("a result")).expect("JSON");
    result["hosts"].as_array().expect("a list").clone()
}

#[test]
fn a_sources_hosts_follow_the_typed_ones_and_inherit_as_they_do() {
    let list =
        r#"["w[2:3]=198.51.100.[22:23]", { "address": "ops@198.51.100.24", "name": null, "labels": { "a": "b" } }]"#;
    for source in ["{ file = 'the hosts.json' }", "{ command = ['cat', 'the hosts.json'] }"] {
        let hosts = hosts(&with_source(source, &[("the hosts.json", &format!("\u{feff}{list}\r\n"))]));
        let names = Vec::from_iter(hosts.iter().map(|host| host["name"].as_str()));
        assert_eq!(names, [Some("m1"), Some("w1"), Some("w2"), Some("w3"), None]);
        assert_eq!(
            (&hosts[4]["labels"], &hosts[4]["ssh"]["user"]),
            (&json!({ "a": "b", "tier": "web" }), &json!("ops"))
        );
        assert_eq!((&hosts[1]["source"], &hosts[2]["source"]), (&Value::Null, &json!("pools.web.source")));
    }
}

#[test]
fn masters_may_all_come_from_a_source_that_is_not_empty() {
    let inventory = INVENTORY.replace(r#"hosts = ["m1=198.51.100.11"]"#, "source.file = 'masters.json'");
    let folder = Folder::with(&[("kpush.toml", &inventory), ("masters.json", r#"["m1=198.51.100.11"]"#)]);
    assert_eq!(hosts(&folder)[0]["role"], "master");
    folder.write("masters.json", "[]");
    assert!(folder.kpush("validate", 2).contains("masters.source:1: hosts: a cluster needs at least one master"));
}

#[test]
fn a_source_that_fails_or_gives_rubbish_is_named() {
    let printing = |text: &str| with_source("{ command = ['cat', 'out'] }", &[("out", text)]);
    let folders = [
        with_source("{ command = ['sh', '-c', 'echo []; echo no credentials >&2; exit 3'] }", &[]),
        with_source("{ command = ['no-such-program'] }", &[]),
        with_source("{ command = ['yes'] }", &[]),
        with_source("{ file = 'missing.json' }", &[]),
        with_source("{ tofu = 'infra' }", &[]),
        with_source("{ tofu = 'infra', output = '-state=other' }", &[]),
        printing(""),
        printing("Logging in...\n[]"),
        printing(r#"{ "w2": "198.51.100.22" }"#),
        printing(r#"["198.51.100.22", null]"#),
        printing(r#"["198.51.100.22", "w1=198.51.100.23", { "ip": "198.51.100.24" }, "198.51.100.22"]"#),
        printing(r#"["10.0.[0:255].1", "w[1:9000]=h[1:9000]"]"#),
    ];
    assert_snapshot!(folders.map(|folder| folder.kpush("validate", 2)).join("\n"));
}

#[test]
fn no_name_from_a_source_can_pass_for_a_flag_or_for_shell() {
    for text in ["a b", "a'b", "a\"b", "-oProxyCommand", "$(reboot)", "a;b", "a\nb"] {
        let entries = [
            json!({ "name": text, "address": "198.51.100.22" }),
            json!({ "address": text }),
            json!({ "address": format!("{text}@198.51.100.22") }),
            json!({ "address": "198.51.100.22", "ssh": { "user": text } }),
            json!({ "address": "198.51.100.22", "labels": { "a": text } }),
        ];
        for entry in entries {
            let folder = with_source("{ file = 'hosts.json' }", &[("hosts.json", &json!([entry]).to_string())]);
            assert!(folder.kpush("validate", 2).contains("pools.web.source:"), "{entry}");
        }
    }
}

#[test]
fn ansibles_own_program_reads_its_inventory() {
    let ini = "[front]\nw2 ansible_host=198.51.100.22 ansible_port=2222\n[back]\n198.51.100.[23:24]\n[none]\n\
               [nodes:children]\nfront\nback\n[nodes:vars]\nansible_user=ops\n[others]\n198.51.100.99\n";
    let of = |file: &str, group: &str| {
        with_source(&format!("{{ ansible = '{file}', group = '{group}' }}"), &[("-my hosts", ini)])
    };
    let shown = |host: &Value| json!([host["name"], host["address"], host["ssh"]["user"], host["ssh"]["port"]]);
    let expected = [
        json!([null, "198.51.100.23", "ops", null]),
        json!([null, "198.51.100.24", "ops", null]),
        json!(["w2", "198.51.100.22", "ops", 2222]),
    ];
    assert_eq!(Vec::from_iter(hosts(&of("-my hosts", "nodes"))[2..].iter().map(shown)), expected);
    assert_eq!(hosts(&of("-my hosts", "none")).len(), 2);
    assert!(of("-my hosts", "node").kpush("validate", 2).contains("did you mean `nodes`?"));
    assert!(of("missing", "all").kpush("validate", 2).contains("pools.web.source: ansible-inventory: it ended with"));
}

#[test]
fn an_error_shows_neither_a_sources_vars_nor_a_password_that_it_prints() {
    let list = r#"[{ "address": "198.51.100.22", "lables": {}, "vars": { "pw": "hunter2" } }]"#;
    let said = with_source("{ file = 'hosts.json' }", &[("hosts.json", list)]).kpush("validate", 2);
    assert!(said.contains("lables") && !said.contains("hunter2"), "{said}");

    let folder = with_source("{ command = ['/bin/sh', '-c', 'echo refused $API_TOKEN >&2; exit 1'] }", &[]);
    let mut kpush = assert_cmd::cargo::cargo_bin_cmd!("kpush");
    let output =
        kpush.arg("validate").current_dir(folder.path("")).env("API_TOKEN", "hunter2").output().expect("a run");
    assert!(String::from_utf8_lossy(&output.stderr).contains("refused $API_TOKEN"));
}
