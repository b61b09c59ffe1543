//! Inventories that share lines through `include`.

use std::fs;

use insta::assert_snapshot;
use serde_json::Value;

use crate::folder::Folder;

const COMMON: &str = r#"[cluster]
kubernetes = "1.34.3"

[network]
engine = "routes"

[pools.web]
labels = { tier = "web" }
"#;

fn inventory(name: &str, subnet: &str) -> String {
    format!(
        "include = [\"../common.toml\"]\ncluster.name = \"{name}\"\n\
         masters.hosts = [\"m1={subnet}.11\"]\npools.web.hosts = [\"w1={subnet}.21\"]\n"
    )
}

fn two_clusters() -> Folder {
    let staging = inventory("staging", "192.0.2") + "cluster.kubernetes = \"1.35.1\"\n";
    let prod = inventory("prod", "198.51.100");
    Folder::with(&[("common.toml", COMMON), ("staging/kpush.toml", &staging), ("prod/kpush.toml", &prod)])
}

#[test]
fn two_inventories_share_one_include_and_a_mistake_in_it_is_reported_at_its_own_line() {
    let folder = two_clusters();
    for (name, version) in [("staging", "1.35.1"), ("prod", "1.34.3")] {
        let said = folder.kpush(&format!("validate -i {name}/kpush.toml"), 0);
        assert_eq!(said, format!("Cluster {name} is valid: Kubernetes {version} on 1 master and 1 worker.\n"));
        let json: Value = folder.kpush(&format!("validate --json -i {name}/kpush.toml"), 0).parse().unwrap();
        assert!(json.to_string().contains(r#""labels":{"tier":"web"}"#), "{json}");
    }
    folder.write("common.toml", &COMMON.replace("labels", "lables"));
    for name in ["staging", "prod"] {
        assert_eq!(
            folder.kpush(&format!("validate -i {name}/kpush.toml"), 2),
            format!(
                "--- stderr\nerror: {name}/../common.toml:8: pools.web.lables: unknown key\n  \
                 lables = {{ tier = \"web\" }}\nhelp: did you mean `labels`?\n"
            )
        );
    }
}

#[test]
fn each_mistake_names_the_file_that_has_it() {
    let own = inventory("prod", "198.51.100").replace("../", "");
    let including = |list: &str| own.replace("[\"common.toml\"]", list);
    let cases = [
        ("in both files", format!("{own}ssh.port = 0\n"), COMMON.replace("routes", "rootes")),
        ("syntax", own.clone(), COMMON.replace("[network]", "[network")),
        (
            "the id",
            format!("{own}cluster.id = 'abc123'\n"),
            COMMON.replace("\n\n[network]", "\nid = 'abc123'\n[network]"),
        ),
        ("a host twice", own.clone(), format!("{COMMON}[pools.db]\nhosts = ['198.51.100.21']\n")),
        (
            "a clash of keys",
            format!("{own}pools.web.runtime = 'docker'\n"),
            format!("{COMMON}runtime_handlers.a.binary = '/a'\n"),
        ),
        ("a release", own.clone(), COMMON.replace("1.34.3", "1.22.0")),
        (
            "configuration",
            format!("{own}components.kubelet.config.podPidLimit = 1\n"),
            format!("{COMMON}components.Kubelet.config.maxpods = 1\n"),
        ),
        ("an artifact", own.clone(), format!("{COMMON}[artifacts]\nectd = 'host'\n")),
        ("a token", format!("{own}tokens.ci.env = 'CI'\n"), format!("{COMMON}[tokens.ci]\ntoken = 'hunter2'\n")),
        ("nesting", own.clone(), format!("include = 'kpush.toml'\n{COMMON}")),
        ("itself", including("'kpush.toml'"), COMMON.to_owned()),
        (
            "the list",
            including("[\n'gone.toml',\n'.',\n'',\n{},\n'common.toml',\n'common.toml',\n]"),
            COMMON.to_owned(),
        ),
        ("too many", including(&format!("[{}]", "'a',".repeat(33))), COMMON.to_owned()),
        ("encoding", own.clone(), "#\0 \0".to_owned()),
    ];
    let said = cases.map(|(case, own, common)| {
        format!("=== {case}\n{}", Folder::with(&[("kpush.toml", &own), ("common.toml", &common)]).kpush("validate", 2))
    });
    assert_snapshot!(said.join("\n"));
}

#[test]
fn a_relative_path_starts_from_the_inventory_and_the_other_reading_is_pointed_out() {
    let folder = two_clusters();
    let validate = |status| folder.kpush("validate -i prod/kpush.toml", status);
    folder.write("common.toml", &format!("{COMMON}source.file = 'hosts.json'\nvars.file = 'common.toml'\n"));
    folder.write("prod/hosts.json", "[\"w2=198.51.100.22\"]");
    let own = validate(0);
    folder.write("hosts.json", "[]");
    let both = validate(0);
    fs::remove_file(folder.path("prod/hosts.json")).unwrap();
    let beside = validate(2);
    folder.write("common.toml", &format!("{COMMON}source.file = '../hosts.json'\n"));
    assert_snapshot!([own, both, beside, validate(0)].join("\n"));
}
