//! `exec` and `diagnose`, on the hosts `m1`, `w1` and `w2`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read as _;
use std::os::unix::fs::PermissionsExt as _;

use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::harness::site::Site;
use crate::harness::wait;

pub fn exec_groups_hosts_and_is_bounded(site: &Site) {
    let release = site.kpush_exec("", ". /etc/os-release; echo $VERSION_ID as $(id -un)").exits(0);
    assert_eq!(release.stdout, "m1, w1\n  12 as root\nw2\n  13 as root\n");
    assert_eq!(site.kpush("exec --limit masters -- echo $HOME;").exits(0).stdout, "m1\n  $HOME;\n");

    let group = |hosts: &[&str], outcome: &str, status: Value, output: Value, omitted: u32| json!({ "hosts": hosts, "outcome": outcome, "status": status, "output": output, "omitted_bytes": omitted });
    let text = "[ $(uname -n) = m1 ] && echo no >&2 && exit 3; head -c 1048580 /dev/zero | tr -c x x";
    let mut groups = site.kpush_exec("--json", text).exits(1).json()["groups"].take();
    groups[0]["output"] = json!(groups[0]["output"].as_str().map(str::len));
    let long = group(&["w1", "w2"], "exited", json!(0), json!(1 << 20), 4);
    assert_eq!(groups, json!([long, group(&["m1"], "exited", json!(3), json!("no\n"), 0)]));

    let stopped = site.kpush_exec("--json --limit w1 --timeout 2s", "sleep 4321").exits(1).json();
    assert_eq!(stopped["groups"], json!([group(&["w1"], "timed-out", json!(null), json!(""), 0)]));
    site.lab.host("w1").attempt("pgrep -fx 'sleep 4321'").exits(1);

    // A host that the inventory does not name goes by the name that it joined under.
    let named = site.inventory.text();
    site.inventory.write("kpush.toml", &named.replace("\"w1=", "\""));
    assert_eq!(site.kpush_exec("--limit w1", "uname -n").exits(0).stdout, "w1\n  w1\n");
    site.kpush_exec("--limit w3", "true").exits(2).says(&["no host or pool named `w3`"]);
    site.inventory.write("kpush.toml", &named);
}

/// Each file of the archive, from a run that must end with `status`.
pub fn diagnose(site: &Site, flags: &str, status: i32) -> BTreeMap<String, String> {
    site.kpush(&format!("diagnose --out ../diagnose.tar.gz {flags}")).exits(status);
    let file = File::open(site.lab.folder.join("diagnose.tar.gz")).expect("an archive");
    assert_eq!(file.metadata().expect("its mode").permissions().mode() & 0o777, 0o600);
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(GzDecoder::new(file)).entries().expect("members") {
        let (mut entry, mut text) = (entry.expect("a member"), String::new());
        entry.read_to_string(&mut text).expect("text");
        files.insert(String::from_utf8_lossy(&entry.path_bytes()).replacen("kpush-diagnose/", "", 1), text);
    }
    files
}

#[track_caller]
fn assert_holds(files: &BTreeMap<String, String>, expected: &[(&str, &str)]) {
    for (path, part) in expected {
        let text = files.get(*path).unwrap_or_else(|| panic!("no {path} among {:#?}", files.keys()));
        assert!(text.contains(part), "expected {part:?} in {path}:\n{text}");
    }
}

pub fn diagnose_works_with_a_host_and_the_api_down(site: &Site) {
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    assert_holds(
        &diagnose(site, "--limit m1", 0),
        &[("status.json", r#""api_answers": true"#), ("hosts/m1/cluster/pods.txt", "coredns-")],
    );

    w1.sh("systemctl stop ssh");
    // Left running, these would lose their leases and exit during the next scenario.
    m1.sh("systemctl stop kube-controller-manager kube-scheduler");
    m1.sh("systemctl kill --signal KILL kube-apiserver; systemctl stop kube-apiserver");
    let files = diagnose(site, "", 4);
    let partial = site.kpush_exec("--limit web", "true").exits(4);
    m1.sh("systemctl start kube-apiserver kube-controller-manager kube-scheduler");
    w1.sh("systemctl start ssh");

    assert!(partial.stdout.starts_with("w2\nw1: no answer\n"), "{partial}");
    assert_holds(
        &files,
        &[
            ("diagnose.json", r#""w1": ""#),
            ("status.json", r#""api_answers": false"#),
            ("hosts/m1/record.json", r#""founded": true"#),
            ("hosts/m1/cluster/etcd.txt", "started"),
            ("hosts/m1/cluster/nodes.txt", "refused"),
            ("hosts/m1/journal/kube-apiserver.service.txt", "status=9/KILL"),
            ("hosts/w2/system.txt", "trixie"),
            ("hosts/w2/network.txt", "KUBE-SERVICES"),
            ("hosts/w2/units.txt", "Id=kubelet.service"),
            ("hosts/w2/files/etc/kubernetes/kubelet.yaml", "KubeletConfiguration"),
        ],
    );
    assert!(!files.keys().any(|path| path.starts_with("hosts/w1/") || path.contains("/pki/")), "{:#?}", files.keys());
    wait::until("all is well again", || site.kpush("status").result());
}
