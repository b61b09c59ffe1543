//! Mistakes in playbooks, templates and flags. Each ends with status 2.

use insta::assert_snapshot;

use crate::folder::{Folder, INVENTORY};

fn validate(playbook: &str, templates: &[(&str, &str)]) -> String {
    let folder =
        Folder::with(&[("kpush.toml", INVENTORY), ("playbooks/motd.toml", playbook), ("templates/motd.j2", "")]);
    templates.iter().for_each(|(name, text)| folder.write(&format!("templates/{name}"), text));
    folder.kpush("validate", 2).replace("--- stderr\n", "")
}

#[test]
fn in_playbooks() {
    let playbooks = [
        "files = [",
        "pakages = [\"htop\"]",
        "phase = \"late\"",
        "after = [\"kublet\"]",
        "after = [\"motd\"]",
        "on = { pool = \"wbe\" }",
        "files = [{ path = \"etc/motd\", content = \"\" }]",
        "files = [{ path = \"/etc/../motd\", content = \"\" }]",
        "files = [{ path = \"/etc/motd\" }]",
        "files = [{ path = \"/etc/motd\", content = \"\", mode = 644 }]",
        "files = [{ path = \"/etc/motd\", template = \"mtod.j2\" }]",
        "files = [{ path = \"/etc/kubernetes/kubelet.yaml\", content = \"\" }]",
    ];
    let reports = playbooks.map(|playbook| format!("# {playbook}\n{}", validate(playbook, &[])));
    assert_snapshot!(reports.join("\n"));
}

#[test]
fn in_templates() {
    let cases = [
        ("motd.j2", "Welcome\n{{ host.nmae }}"),
        ("motd.j2", "{% if host.name %}"),
        ("motd.j2", "{{ host.name | shout }}"),
        ("motd.j2", "{% include \"motd.j2\" %}"),
        ("coredns.yaml.j2", "kind: Secret\nmetadata: { name: motd }"),
        ("coredns.yaml.j2", "kind: [ConfigMap"),
    ];
    let playbook = "files = [{ path = \"/etc/motd\", template = \"motd.j2\" }]";
    let reports = cases.map(|(name, text)| format!("# {text:?}\n{}", validate(playbook, &[(name, text)])));
    assert_snapshot!(reports.join("\n"));
}

#[test]
fn in_inventories_and_flags() {
    let criproxy = format!("{INVENTORY}runtime = \"criproxy\"\n");
    let folder = Folder::with(&[("kpush.toml", INVENTORY), ("criproxy.toml", &criproxy)]);
    let commands = ["validate -i criproxy.toml", "render --out out --only kublet", "render --out out --limit wbe"];
    assert_snapshot!(commands.map(|command| folder.kpush(command, 2)).join("\n"));
    assert!(!folder.path("out").exists());
}
