//! `[components.NAME.files]`

use std::fs;

use crate::folder::{Folder, INVENTORY};

const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: Metadata # é\n";
const AUTHORIZERS: &str = "kind: AuthorizationConfiguration\nauthorizers: [{ type: Node }, { type: RBAC }]\n";
const ISSUERS: &str = "kind: AuthenticationConfiguration\nanonymous: { enabled: false }\n";
const FILES: &str = "out/m1/etc/kubernetes/files/kube-apiserver";
const UNIT: &str = "out/m1/etc/systemd/system/kube-apiserver.service";

/// A folder whose inventory has these lines under `[components.kube-apiserver]`.
fn folder(lines: &str, files: &[(&str, &str)]) -> Folder {
    let inventory = format!("{INVENTORY}[components.kube-apiserver]\n{lines}\n");
    Folder::with(&[&[("kpush.toml", inventory.as_str())], files].concat())
}

fn unit(lines: &str) -> String {
    let folder = folder(lines, &[("audit.yaml", POLICY), ("authorizers.yaml", AUTHORIZERS)]);
    folder.kpush("render --out out", 0);
    folder.read(UNIT)
}

#[test]
fn a_file_brings_its_flag_and_what_it_needs_and_drops_what_it_conflicts_with() {
    let policy = "files.audit-policy-file = 'audit.yaml'";
    let text = unit(&format!("{policy}\nfiles.authorization-config = 'authorizers.yaml'\nflags.audit-log-maxsize = 7"));
    for flag in [
        "--audit-policy-file=/etc/kubernetes/files/kube-apiserver/audit-policy-file",
        "--authorization-config=/etc/kubernetes/files/kube-apiserver/authorization-config",
        "--audit-log-path=/var/log/kubernetes/audit.log",
        "--audit-log-maxbackup=10",
        "--audit-log-maxsize=7 ",
    ] {
        assert!(text.contains(flag), "{flag} is not in {text}");
    }
    assert!(!text.contains("authorization-mode"), "{text}");
    assert!(!unit(&format!("{policy}\nflags.audit-webhook-config-file = '/etc/hook'")).contains("audit-log"));
    let by_flags = unit("flags = { audit-policy-file = '/etc/a', authorization-config = '/etc/b' }");
    assert!(by_flags.contains("authorization-mode") && !by_flags.contains("audit-log"), "{by_flags}");
}

#[test]
fn a_file_arrives_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
    for bytes in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let folder = folder("files.--audit-policy-file = ' my $policy 100%.yaml '", &[]);
        fs::write(folder.path("my $policy 100%.yaml"), bytes).unwrap();
        folder.kpush("render --out out", 0);
        assert_eq!(folder.read(&format!("{FILES}/audit-policy-file")), POLICY);
    }
}

#[test]
fn a_template_names_a_companion_which_has_no_flag() {
    let lines = "files = { admission-control-config-file = 'a.j2', 'pods.yaml' = { path = 'b', flag = false } }";
    let template = "{{ host.name }} {{ files['kube-apiserver']['pods.yaml'] }}";
    let folder = folder(lines, &[("a.j2", template), ("b", "{{ as typed }}")]);
    folder.kpush("render --out out", 0);
    let admission = folder.read(&format!("{FILES}/admission-control-config-file"));
    assert_eq!(admission, "m1 /etc/kubernetes/files/kube-apiserver/pods.yaml");
    assert_eq!(folder.read(&format!("{FILES}/pods.yaml")), "{{ as typed }}");
    assert!(!folder.read(UNIT).contains("pods.yaml"));
}

#[test]
fn the_narrower_level_wins_whether_it_has_a_flag_or_a_file() {
    let lines = "[components.kubelet]\nfiles = { one = 'wide', two = 'wide', three = 'wide' }\nflags.four = 'x'\n\
        [pools.web.components.kubelet]\nfiles = { one = 'narrow', four = 'narrow' }\nflags.two = 'y'";
    let folder = folder(lines, &[("wide", "wide"), ("narrow", "narrow")]);
    folder.kpush("render --out out", 0);
    let file = |host, key| fs::read_to_string(folder.path(&format!("out/{host}/etc/kubernetes/files/kubelet/{key}")));
    let files = |host| ["one", "two", "three", "four"].map(|key| file(host, key).unwrap_or_default());
    assert_eq!([files("m1"), files("w1")], [["wide", "wide", "wide", ""], ["narrow", "", "wide", "narrow"]]);
    let unit = folder.read("out/w1/etc/systemd/system/kubelet.service");
    assert!(unit.contains("--two=y") && unit.contains("--four=/etc/kubernetes/files/kubelet/four"), "{unit}");
}

#[test]
fn a_secret_file_is_in_no_rendering_and_no_error() {
    let lines = "files = { a = { path = 'plain', secret = true }, audit-webhook-config-file = 'plain', b = 'key' }";
    let shown = folder(lines, &[("plain", "marker"), ("key", "-----BEGIN PRIVATE KEY-----\nmarker")]);
    shown.kpush("render --out out", 0);
    for key in ["a", "audit-webhook-config-file", "b"] {
        assert_eq!(shown.read(&format!("{FILES}/{key}")), "placeholder for a secret\n");
    }
    for (name, text) in [("a.j2", "marker {{ nothing }}"), ("a.j2", "marker {% if"), ("a.yaml", "a: *marker")] {
        let said = |secret: bool| {
            let lines = format!("files.audit-policy-file = {{ path = '{name}', secret = {secret} }}");
            folder(&lines, &[(name, text)]).kpush("validate", 2)
        };
        assert!(said(true).contains(&format!("{name}:1")) && !said(true).contains("marker"), "{}", said(true));
        assert!(name == "a.yaml" || said(false).contains("marker"), "{}", said(false));
    }
}

#[test]
fn mistakes_are_refused_before_any_host_is_asked() {
    let (no_node, twice) = (AUTHORIZERS.replace("Node", "Webhook"), format!("{POLICY}---\n{POLICY}"));
    let files = [
        ("authorizers", AUTHORIZERS),
        ("no-node", &no_node),
        ("issuers", ISSUERS),
        ("twice", &twice),
        ("empty", "\n"),
        ("broken", "a: [\n"),
        ("plain", "{{ secrets.db }}"),
    ];
    for (lines, cause) in [
        ("files.a = 'gone'", "components.kube-apiserver.files.a: cannot read"),
        ("files.a = '.'", "cannot read"),
        ("files.a = 'empty'", "empty is empty"),
        ("files.a = { secret = true }", "files.a.path is missing"),
        ("files.a = { path = 'plain', secrets = true }", "did you mean `secret`?"),
        ("files.'..' = { path = 'plain', flag = false }", "is not a flag's or a file's name"),
        ("files.'a/b' = 'plain'", "is not a flag's or a file's name"),
        ("files.'ca.crt' = 'plain'", "flag = false"),
        ("files.a = 'plain'\nflags.a = 1", "`a` is set under `flags` too"),
        ("files.a = 'plain'\n[secrets]\ndb.env = 'DB'", "end its name in .j2"),
        ("files.etcd-servers = 'plain'", "which kpush depends on"),
        ("files.audit-policy-file = 'broken'", "no valid YAML"),
        ("files.audit-policy-file = 'issuers'", "one document with `kind: Policy`"),
        ("files.audit-policy-file = 'twice'", "one document with `kind: Policy`"),
        ("files.authorization-config = 'no-node'", "no authorizer of the type Node"),
        (
            "files.authorization-config = 'authorizers'\nflags.authorization-mode = 'RBAC'",
            "beside `authorization-mode`",
        ),
        ("files = { authentication-config = 'issuers', oidc-ca-file = 'plain' }", "beside `oidc-ca-file`"),
        ("files.authentication-config = 'issuers'\nflags.anonymous-auth = false", "beside the flag `anonymous-auth`"),
        ("files.token-auth-file = 'plain'\n[tokens.ci]\nenv = 'CI'", "would replace the tokens"),
    ] {
        let said = folder(lines, &files).kpush("validate", 2);
        assert!(said.contains(cause), "{lines}: {said}");
    }
}

#[test]
fn a_path_that_leads_somewhere_only_from_an_include_is_pointed_out() {
    for entry in ["tracing-config-file = 'own.yaml'", "config = { path = 'own.yaml', flag = false }"] {
        let folder = Folder::with(&[
            ("kpush.toml", &format!("include = ['shared/common.toml']\n{INVENTORY}")),
            ("shared/common.toml", &format!("[components.kube-apiserver.files]\n{entry}")),
            ("shared/own.yaml", "a: 1"),
        ]);
        let said = folder.kpush("validate", 2);
        assert!(said.contains("common.toml:2") && said.contains("write \"shared/own.yaml\""), "{said}");
    }
}
