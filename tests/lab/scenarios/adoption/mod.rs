//! Clusters that the real kubeadm has made become kpush's, and what runs on them does not notice.

pub mod interruptions;
pub mod owner;
pub mod refusals;
mod tenant;

use std::fs::File;
use std::time::Duration;

use serde_json::Value;

use self::interruptions::{is_kubeadms, later_plans, run_until, steps};
use self::tenant::{Tenant, ask_etcd, stored_secret};
use super::writer::Writer;
use super::{growth, workload};
use crate::harness::kubectl::text;
use crate::harness::lab::{Host, control_plane, program, script};
use crate::harness::poller::{Poller, longest_silence};
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;
use crate::harness::wait;

const UP: &str = "up --adopt --yes";
const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// The owner's balancer, at the operator's seat.
const ENDPOINT: &str = "https://203.0.113.1:6443";

fn nodes(site: &Site) -> Vec<&Host> {
    growth::listed(site)
}

/// Writes from w1, with the credential and the server of kubeadm's `admin.conf`.
fn write_through_endpoint(site: &Site) -> Writer {
    let admin = std::fs::read_to_string(site.lab.folder.join("kubeconfig")).expect("admin.conf");
    let field = |name: &str| admin.lines().find_map(|line| line.trim().strip_prefix(name)).expect("a field").trim();
    let w1 = site.lab.host("w1");
    let pair =
        ["client-certificate-data:", "client-key-data:"].map(|name| w1.sh(&format!("base64 -d <<<{}", field(name))));
    Writer::start_at(site, w1, field("server:"), &pair.join("\n"))
}

fn still_kubeadms(site: &Site) -> Vec<&str> {
    nodes(site).into_iter().filter(|host| is_kubeadms(host)).map(|host| host.name.as_str()).collect()
}

fn command_line(host: &Host, program: &str) -> String {
    host.sh(&format!("tr '\\0' '\\n' </proc/$(pidof -s {program})/cmdline"))
}

/// It is an ordinary kpush cluster, with all that waited for the last host.
fn assert_adopted(site: &Site) {
    let kubectl = site.kubectl();
    kubectl.await_cluster();
    site.assert_converged("");
    assert_eq!(kubectl.attempt("get daemonsets -n kube-system -o name").text(), "");
    kubectl.await_gone("-n kube-system -l k8s-app=kube-proxy");
    for host in nodes(site) {
        assert!(!is_kubeadms(host), "{}", host.name);
        assert_runs_kpushs_programs(host);
        let saved = host.sh("tar -tf /var/lib/kpush/kubeadm.tar");
        assert!(saved.contains("kubernetes/kubelet.conf") && saved.contains("kubeadm-flags.env"), "{saved}");
        assert_eq!(saved.contains("manifests/etcd.yaml"), host.is_master(), "{saved}");
        assert_eq!(host.sh("stat -c %a /var/lib/kpush/kubeadm.tar"), "600");
        host.sh("grep 'max_container_log_line_size = 32768' /etc/containerd/config.toml");
    }
    for master in site.lab.masters() {
        let flags = command_line(master, "kube-apiserver");
        assert!(flags.contains("--kubelet-certificate-authority="), "{} verifies no kubelet: {flags}", master.name);
        master.sh(
            "openssl x509 -noout -checkhost api.kpush.test -in /etc/kubernetes/pki/apiserver.crt | grep 'does match'",
        );
    }
    // The masters of the first run keep the backup, and no scenario leaves m1 out of that run.
    site.lab.host("m1").sh("test -n \"$(find /var/lib/kpush/backups -name snapshot.db -size +100k)\"");
}

fn assert_runs_kpushs_programs(host: &Host) {
    for name in ["kubelet", "kube-proxy"] {
        let running = host.sh(&format!("for id in $(pidof {name}); do readlink /proc/$id/exe; done"));
        assert_eq!(running, format!("/usr/local/bin/{name}"), "on {}", host.name);
    }
    assert!(command_line(host, "kubelet").contains("--config=/etc/kubernetes/kubelet.yaml"), "on {}", host.name);
}

pub fn one_master_is_adopted_after_its_outage_is_announced(site: &Site) {
    if !site.inventory.text().contains("static-pods") {
        owner::write_inventory(site);
    }
    let (tenant, writer) = (Tenant::move_in(site), write_through_endpoint(site));
    assert!(!stored_secret(site.lab.host("m1"), "old").starts_with("k8s:enc:"));

    let before = Snapshot::take(&site.lab);
    site.kpush("plan --adopt").exits(0).says(&[OUTAGE]);
    site.kpush("up --adopt").exits(1).says(&[OUTAGE, "--yes"]);
    before.assert_unchanged(&site.lab);

    let run = site.kpush(UP).exits(0);
    assert!(run.stderr.lines().next().is_some_and(|first| first.contains(OUTAGE)), "{run}");
    writer.finish_and_check(site);
    for host in &site.lab.hosts {
        let started = host.property("kubelet", "InvocationID");
        owner::reinstall_packages(host);
        assert_ne!(host.property("kubelet", "InvocationID"), started, "the package has restarted nothing");
        wait::until("the kubelet is healthy", || host.attempt("curl -sSf http://127.0.0.1:10248/healthz").result());
    }
    assert_adopted(site);
    tenant.assert_undisturbed(site);
}

const OUTAGE: &str = "the API is down while";

/// Interrupts an adoption as Ctrl-C does.
fn stop_when(site: &Site, what: &str, reached: impl Fn(&[Value]) -> bool) {
    let run = run_until(site, what, reached);
    run.signal("INT");
    assert_eq!(run.end().exits(1).json()["error"]["code"], "interrupted");
}

pub fn three_masters_are_adopted_under_load_and_serve_midway(site: &Site) {
    owner::write_inventory(site).prints(&["audit-policy-file"]);
    let w1 = site.lab.host("w1");
    let (tenant, writer) = (Tenant::move_in(site), write_through_endpoint(site));
    let poller = Poller::start(w1, &format!("{ENDPOINT}/version"), Duration::from_millis(500));
    let before = Snapshot::take(&site.lab);
    let plan = site.kpush("plan --adopt").exits(0);
    assert!(!plan.stderr.contains(OUTAGE), "{plan}");
    before.assert_unchanged(&site.lab);

    // Workers go first, so without this no master of kpush's would meet a kubelet of kubeadm's.
    site.kpush(&format!("{UP} --limit m1")).exits(0);
    assert_eq!(still_kubeadms(site), ["m2", "m3", "w1", "w2"]);
    tenant.assert_served(site);
    stop_when(site, "the second master", |events| {
        steps(events, "kube-proxy", "gate", "done").iter().any(|host| host.starts_with('m'))
    });
    assert_eq!(still_kubeadms(site).len(), 1);
    tenant.assert_served(site);
    stop_when(site, "the second plan", |events| {
        !steps(later_plans(events), "kube-apiserver", "gate", "done").is_empty()
    });
    tenant.assert_served(site);
    site.kpush(UP).exits(0);

    let silence = longest_silence(&poller.stop());
    print!("(the endpoint's longest silence: {silence:.1}s) ");
    assert!(silence < 15.0, "the API was away for {silence}s");
    writer.finish_and_check(site);
    assert_adopted(site);
    for master in site.lab.masters() {
        site.kubectl().through(master).attempt("get secret -n tenant audited").exits(1);
        let flags = command_line(master, "kube-apiserver");
        let log = flags.lines().find_map(|flag| flag.strip_prefix("--audit-log-path=")).expect("an audit log");
        wait::until("the owner's policy is in force", || {
            master.attempt(&format!("grep secrets/audited {log}")).result()
        });
    }
    tenant.assert_undisturbed(site);
}

pub fn it_then_grows_loses_its_first_master_is_upgraded_and_reboots(site: &Site) {
    let [m1, m2, m3] = ["m1", "m2", "m3"].map(|name| site.lab.host(name));
    if is_kubeadms(m1) {
        owner::write_inventory(site);
        site.kpush(UP).exits(0);
    }
    site.assert_converged("");
    let (kubectl, writer) = (site.kubectl(), write_through_endpoint(site));

    // Hosts can pull nothing, so the owner brings each image.
    site.inventory.set("images.preload", &format!("[{:?}]", script(&["images"]).text()));
    site.kpush(&format!("add-node {} --pool web --yes", growth::entries(site, &["w3"]))).exits(0);
    site.lab.call("pod-network", &[]);
    kubectl.await_cluster();
    workload::exercise(site, "grown");
    kubectl.await_gone("-n grown");
    site.kpush("check").exits(0);

    site.lab.call("off", &["m1"]);
    writer.await_next();
    wait::until("its Node is no longer Ready", || site.kpush("remove-node m1 --dead --yes").result());
    assert_eq!(
        ask_etcd(m2, "cluster/member/list", &serde_json::json!({})).expect("a list")["members"]
            .as_array()
            .map(Vec::len),
        Some(2)
    );
    site.assert_converged("");

    for master in [m2, m3] {
        let images = File::open(control_plane("1.34.3", "3.5.16")).expect("the images");
        assert!(
            master
                .command(300, "ctr -n k8s.io images import - >/dev/null")
                .stdin(images)
                .status()
                .expect("ctr")
                .success()
        );
    }
    site.inventory.hasten_rollouts();
    site.kpush(&format!("upgrade kubernetes --to 1.34.3 --from {} --yes", program("kubernetes", "1.34.3").display()))
        .exits(0);
    writer.finish_and_check(site);
    for master in [m2, m3] {
        assert_eq!(site.kubectl().through(master).attempt("get --raw /version").json()["minor"], "34");
    }

    // The old packages now have an older kubelet than the cluster.
    owner::reinstall_packages(site.lab.host("w1"));
    site.lab.call("reboot", &Vec::from_iter(nodes(site).iter().map(|host| host.name.as_str())));
    kubectl.await_cluster();
    for node in kubectl.list("nodes").expect("the Nodes") {
        assert_eq!(text(&node, "/status/nodeInfo/kubeletVersion"), "v1.34.3");
    }
    nodes(site).into_iter().for_each(assert_runs_kpushs_programs);
    workload::exercise(site, "rebooted");
    site.assert_converged("");
}
