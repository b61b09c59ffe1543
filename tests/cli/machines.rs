//! `machines`, up to the point where a host would be dialled. The providers here are stand-ins that make nothing.

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::folder::Folder;

const INVENTORY: &str = r#"cluster = { name = "test", id = "ab12", kubernetes = "1.34.3" }
network.engine = "routes"
masters.machines = { provider = "command", command = ["/bin/sh", "cloud"], count = 1 }
pools.web.machines = { provider = "command", command = ["/bin/sh", "cloud"], count = 2, memory = "8 GB", disk = "1TiB" }
"#;

fn with_cloud(script: &str) -> Folder {
    Folder::with(&[("kpush.toml", INVENTORY), ("cloud", script)])
}

fn listing(machines: &Value) -> Folder {
    let folder = with_cloud("read -r line <list; printf %s \"$line\"");
    folder.write("list", &format!("{machines}\n"));
    folder
}

#[test]
fn offline_commands_ask_no_provider() {
    let folder = with_cloud(": >asked; exit 1");
    assert!(folder.kpush("validate", 0).contains("on 1 master and 2 workers"));
    folder.kpush("render --out out", 0);
    assert!(folder.path("out/test-ab12-web-2").is_dir() && !folder.path("asked").exists());
}

#[test]
fn with_no_machines_the_plan_makes_them_and_other_commands_say_so() {
    let folder =
        listing(&json!([{ "name": "test-ab12-masters-1 'of' \"theirs\"" }, { "name": "-rf", "mark": "kpush/1" }]));
    let plan = folder.kpush("plan --exit-code", 3);
    assert!(plan.contains("test-ab12-web-2: 2 CPUs, 8 GiB of memory, a disk of 1024 GiB"), "{plan}");
    assert!(folder.kpush("status", 1).contains("`kpush up` makes them"));
    assert!(folder.kpush(&format!("up --expect {}", "0".repeat(64)), 1).contains("not the expected one"));
    assert!(folder.kpush("destroy --name other", 1).contains("the cluster's name is test"));
    assert!(folder.kpush("destroy --name test", 0).contains("Nothing to change"));
}

#[test]
fn a_providers_password_is_never_shown() {
    let folder = with_cloud("echo \"cannot log in with $CLOUD_PASSWORD\" >&2; [ \"$1\" = list ] && echo []");
    folder.write("kpush.toml", &INVENTORY.replace("count =", "env.CLOUD_PASSWORD = 'hunter2-marker', count ="));
    let said = [("validate --json", 0), ("plan --json", 0), ("plan -v", 0), ("up", 1), ("up --json", 1)];
    let said = said.map(|(arguments, status)| folder.kpush(arguments, status)).concat();
    assert!(said.contains("cannot log in with") && !said.contains("hunter2"), "{said}");
}

#[test]
fn no_address_from_a_provider_can_pass_for_a_flag_or_for_shell() {
    for text in ["a b", "a'b", "a\"b", "-oProxyCommand", "$(reboot)", "-l@127.0.0.1"] {
        let mark = "kpush/1/test/ab12/masters/1/1/00000000/0/000000000000";
        let folder = listing(&json!([{ "name": "test-ab12-masters-1", "mark": mark, "address": text }]));
        assert!(folder.kpush("plan", 2).contains("masters.machines:1"), "{text}");
    }
}

#[test]
fn mistakes_are_named() {
    let edits = [
        (", id = \"ab12\"", ""),
        ("name = \"test\"", "name = \"1st\""),
        ("count = 1", "count = 0"),
        ("count = 2", "count = -2"),
        ("\"8 GB\"", "8192"),
        ("\"1TiB\"", "\"1500MB\""),
        ("command = [\"/bin/sh\", \"cloud\"], count = 1", "count = 1"),
        ("provider = \"command\", command = [\"/bin/sh\", \"cloud\"], count = 1", "provider = \"vSphere\", count = 1"),
        ("pools.web.", "pools.a-pool-with-a-name-that-is-much-too-long-for-a-machine."),
    ];
    let edited = |(old, new)| Folder::with(&[("kpush.toml", &INVENTORY.replace(old, new))]).kpush("validate", 2);
    assert_snapshot!(edits.map(edited).join("\n"));
}
