//! Each kind of cluster that kpush cannot adopt is refused by every command, and no file changes.

use std::fs;

use serde_json::json;

use super::owner;
use super::tenant::ask_etcd;
use crate::harness::kubectl::text;
use crate::harness::lab::{Host, program};
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;
use crate::harness::wait;

#[track_caller]
fn assert_refused(site: &Site, reasons: &[&str]) {
    let before = Snapshot::take(&site.lab);
    let (refusal, written) = owner::ask(site);
    refusal.exits(1).says(reasons);
    assert_eq!(fs::read_dir(written.folder).expect("the folder").count(), 0, "a refusal has written a file");
    // This inventory is from when the cluster was fit.
    site.kpush("up --adopt --yes").exits(1).says(reasons);
    before.assert_unchanged(&site.lab);
}

pub fn each_refusal_leaves_every_file_as_it_was(site: &Site) {
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    owner::write_inventory(site);
    let before = Snapshot::take(&site.lab);
    let plain = site.kpush("up --yes").exits(1).says(&["up --adopt"]);
    assert!(!plain.stderr.contains("disable"), "this advice would break the cluster: {plain}");
    before.assert_unchanged(&site.lab);

    m1.sh("mv /etc/kubernetes/pki/ca.key /root");
    assert_refused(site, &["m1", "/etc/kubernetes/pki/ca.key is missing"]);
    m1.sh("mv /root/ca.key /etc/kubernetes/pki");

    // Only its metadata is copied, or the kubelet would restart the scheduler.
    m1.sh("cd /etc/kubernetes/manifests && sed /^spec:/q kube-scheduler.yaml >kube-scheduler.yaml.bak");
    assert_refused(site, &["m1", "kube-scheduler.yaml.bak"]);
    m1.sh("rm /etc/kubernetes/manifests/kube-scheduler.yaml.bak");

    // CRI-O is not packaged, so only the kubelet's setting stands in for it.
    w1.write(
        "/etc/default/kubelet",
        "KUBELET_EXTRA_ARGS=--container-runtime-endpoint=unix:///var/run/crio/crio.sock\n",
    );
    assert_refused(site, &["w1", "crio.sock, which kpush does not manage"]);
    w1.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=\n");

    // A learner has no vote, so one that never starts costs the cluster nothing.
    let url = format!("https://{}:2380", w1.address);
    let learner = json!({ "peerURLs": [url], "isLearner": true });
    let added = wait::until("etcd takes a learner", || ask_etcd(m1, "cluster/member/add", &learner));
    assert_refused(site, &[&url, "which is no master's"]);
    ask_etcd(m1, "cluster/member/remove", &json!({ "ID": added["member"]["ID"] })).expect("one member less");

    run_kubelet(site, w1, "1.33.4");
    assert_refused(site, &["mixed minors", "1.33: kubelet on w1"]);
    run_kubelet(site, w1, &site.inventory.string("cluster.kubernetes"));

    give(m1, &program("etcd", "3.5.16").join("etcd"), "/root/etcd");
    m1.sh(include_str!("host_etcd.sh"));
    await_api(site);
    assert_refused(site, &["m1", "as a host service"]);
    m1.sh("systemctl stop etcd; rm /root/etcd; mv /root/etcd.yaml /etc/kubernetes/manifests");
    await_api(site);
}

fn await_api(site: &Site) {
    wait::until("etcd answers", || ask_etcd(site.lab.host("m1"), "maintenance/status", &json!({})));
    wait::until("the API is ready", || site.kubectl().attempt("get --raw /readyz").result());
}

fn give(host: &Host, program: &std::path::Path, path: &str) {
    let mut command = host.command(120, &format!("cat >{path}.new; chmod 755 {path}.new; mv {path}.new {path}"));
    assert!(command.stdin(fs::File::open(program).expect("a program")).status().expect("a copy").success());
}

fn run_kubelet(site: &Site, host: &Host, version: &str) {
    give(host, &program("kubernetes", version).join("kubelet"), "/usr/bin/kubelet");
    host.sh("systemctl restart kubelet");
    wait::until_equal("the Node has that kubelet", &format!("v{version}"), || {
        Ok(text(&site.kubectl().get(&format!("node {}", host.name))?, "/status/nodeInfo/kubeletVersion").to_owned())
    });
}
