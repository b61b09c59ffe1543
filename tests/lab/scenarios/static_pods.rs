//! A control plane of static pods, from its install to its change into services.

use super::recovery::{assert_stored, store};
use super::writer::Writer;
use crate::harness::kubectl::text;
use crate::harness::lab::{Host, control_plane, program, script};
use crate::harness::registry::{ADDRESS, PASSWORD, Registry, USER};
use crate::harness::site::Site;
use crate::harness::wait;

const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const MANIFESTS: &str = "etcd.yaml kube-apiserver.yaml kube-controller-manager.yaml kube-scheduler.yaml";

pub fn prepare(site: &Site) {
    let inventory = &site.inventory;
    inventory.set("cluster.control_plane", r#""static-pods""#);
    inventory.set("cluster.kubernetes", r#""1.33.4""#);
    inventory.set("artifacts.kubernetes", &format!("{{ path = {:?} }}", program("kubernetes", "1.33.4")));
    inventory.set("images.control_plane", r#""kpush.test""#);
    preload(site, "1.33.4");
    inventory.set("components.etcd.flags.heartbeat-interval", "250");
    inventory.set("components.etcd.flags.election-timeout", "5000");
    inventory.hasten_rollouts();
}

fn preload(site: &Site, kubernetes: &str) {
    let archives = format!("[{:?}, {:?}]", script(&["images"]).text(), control_plane(kubernetes, "3.5.16"));
    site.inventory.set("images.preload", &archives);
}

/// The process ids of the master's four components.
fn processes(master: &Host) -> [String; 4] {
    COMPONENTS.map(|name| master.sh(&format!("grep -lsx {name:.15} /proc/[0-9]*/comm | cut -d/ -f3 || true")))
}

fn all_processes(site: &Site) -> Vec<[String; 4]> {
    site.lab.masters().map(processes).collect()
}

fn assert_manifests(site: &Site, expected: &str) {
    for master in site.lab.masters() {
        assert_eq!(master.sh("ls -A /etc/kubernetes/manifests | xargs").trim(), expected, "on {}", master.name);
    }
}

pub fn the_cluster_passes_its_check_and_has_an_empty_plan(site: &Site) {
    site.assert_converged("");
    site.kpush("check").exits(0);
    assert_manifests(site, MANIFESTS);
    wait::until_equal("the API shows each pod", "12", || {
        Ok(site.kubectl().list("pods -n kube-system -l tier=control-plane")?.len().to_string())
    });
    for master in site.lab.masters() {
        master.sh("! grep -q '\"new\"' /etc/kubernetes/manifests/etcd.yaml");
        master.sh("test ! -e /usr/local/bin/kube-apiserver && test \"$(stat -c %a /var/lib/etcd)\" = 700");
        let [_, api_server, ..] = processes(master);
        master.sh(&format!(
            "cd /proc/{}/root/etc/kubernetes/pki && test -e sa.key && test ! -e ca.key",
            api_server.trim()
        ));
    }
    site.lab
        .host("m1")
        .sh("systemctl start kpush-etcd-backup.service && grep -q ^scheduled- /var/lib/kpush/backups/index");
    let security = site.kpush("check --security --json");
    assert!(security.stdout.contains("controls") && !security.stdout.contains("is not running"), "{security}");
    site.kpush("diagnose --out diagnosis.tar.gz").exits(0);
    let mut tar = std::process::Command::new("tar");
    tar.arg("-xOf").arg(site.inventory.folder.join("diagnosis.tar.gz"));
    let log = tar.arg("kpush-diagnose/hosts/m1/journal/etcd.pod.txt").output().expect("tar").stdout;
    assert!(String::from_utf8_lossy(&log).contains("ready to serve client requests"));
}

pub fn a_missing_image_stops_nothing(site: &Site) {
    let before = all_processes(site);
    site.inventory.set("images.control_plane", r#""127.0.0.1:9/nothing""#);
    site.kpush("up --yes").exits(1).says(&["127.0.0.1:9/nothing/etcd:3.5.16-0 could not be pulled", "refused"]);
    site.inventory.set("images.control_plane", r#""kpush.test""#);
    assert_eq!(all_processes(site), before);
    site.assert_converged("");
}

pub fn a_bad_flag_is_undone(site: &Site) {
    let (before, key) = (all_processes(site), "components.kube-apiserver.flags.no-such-flag");
    site.inventory.set(key, r#""1""#);
    site.kpush("up --yes").exits(1).says(&[
        "kube-apiserver.pod keeps dying",
        "unknown flag: --no-such-flag",
        "m1 is back on what it had before",
    ]);
    site.inventory.unset(key);
    assert_eq!(all_processes(site)[1..], before[1..]);
    assert_manifests(site, MANIFESTS);
    site.assert_converged("");
}

pub fn a_manifest_that_was_edited_by_hand_is_put_back(site: &Site) {
    let (m2, live) = (site.lab.host("m2"), "/etc/kubernetes/manifests/kube-scheduler.yaml");
    m2.sh(&format!("echo '# mine' >>{live}"));
    site.plan("").step("m2 restart kube-scheduler.pod");
    site.kpush("up --yes").exits(0);
    m2.sh(&format!("! grep -q mine {live}"));
    site.assert_converged("");
}

pub fn a_minor_upgrade_loses_no_write(site: &Site) {
    let writer = Writer::start(site, site.lab.host("m1"));
    preload(site, "1.34.3");
    site.kpush(&format!("upgrade kubernetes --to 1.34.3 --from {} --yes", program("kubernetes", "1.34.3").display()))
        .exits(0);
    let settled = all_processes(site);
    writer.finish_and_check(site);
    for master in site.lab.masters() {
        assert_eq!(site.kubectl().through(master).attempt("get --raw /version").json()["minor"], "34");
        master.sh("test -s /var/lib/kpush/backups/before-kubernetes-1.34.3/snapshot.db");
    }
    for node in site.kubectl().list("nodes").expect("the Nodes") {
        assert_eq!(text(&node, "/status/nodeInfo/kubeletVersion"), "v1.34.3");
    }
    site.assert_converged("");
    site.kpush("status").exits(0);
    assert_eq!(all_processes(site), settled, "a new kubelet replaced pods after the run had ended");
}

/// The wait for replaced pods asks the kubelet, whose port is not the usual one here.
pub fn the_only_master_moves_up_a_minor(site: &Site) {
    site.inventory.set("components.kubelet.config.port", "10350");
    site.install();
    preload(site, "1.34.3");
    let programs = program("kubernetes", "1.34.3");
    site.kpush(&format!("upgrade kubernetes --to 1.34.3 --from {} --yes", programs.display()))
        .exits(0)
        .says(&["the API is down while the kubelet with its static pods restarts"]);
    site.kpush("status").exits(0);
    let settled = all_processes(site);
    assert_eq!(site.kubectl().attempt("get --raw /version").json()["minor"], "34");
    site.assert_converged("");
    site.kpush("check").exits(0);
    assert_eq!(all_processes(site), settled, "a new kubelet replaced pods after the run had ended");
}

pub fn a_backup_is_restored(site: &Site) {
    store(site, "before");
    site.kpush("backup --out backup --unencrypted").exits(0);
    store(site, "after");
    site.kpush("restore backup --yes").exits(0);
    for master in site.lab.masters() {
        assert_stored(site, &master.name, "before");
    }
    site.save_kubeconfig();
    site.kubectl().attempt("get -n default configmap after").exits(1).says(&["NotFound"]);
    site.kubectl().await_cluster();
    assert_manifests(site, MANIFESTS);
    site.assert_converged("");
}

pub fn the_control_plane_becomes_services_and_loses_no_write(site: &Site) {
    let writer = Writer::start(site, site.lab.host("m1"));
    site.inventory.unset("cluster.control_plane");
    site.kpush("up --yes").exits(0);
    writer.finish_and_check(site);
    assert_manifests(site, "");
    for master in site.lab.masters() {
        let of_units = COMPONENTS.map(|name| master.property(name, "MainPID"));
        assert_eq!(processes(master).map(|id| id.trim().to_owned()), of_units);
    }
    site.assert_converged("");
    site.kpush("check").exits(0);
}

/// A hardened host that pulls its control plane from a registry with a login.
pub fn prepare_to_pull(site: &Site) {
    let (inventory, registry) = (&site.inventory, Registry(site));
    inventory.set("cluster.control_plane", r#""static-pods""#);
    inventory.set("cluster.profile", r#""hardened""#);
    inventory.write("authority.pem", &registry.configure());
    registry.stock_from(&control_plane("1.34.3", "3.5.16"), |name| {
        let name = name.split(':').next().expect("a name");
        (format!("k8s/{name}"), vec![if name == "etcd" { "3.5.16-0" } else { "v1.34.3" }])
    });
    site.services.borrow_mut().insert("registry".to_owned(), registry.serve());
    site.export("REGISTRY_PASSWORD", PASSWORD);
    let entry = format!("{{ ca = 'authority.pem', user = '{USER}', password.env = 'REGISTRY_PASSWORD' }}");
    inventory.set(&format!("images.registries.'{ADDRESS}'"), &entry);
    inventory.set("images.control_plane", &format!("'{ADDRESS}/k8s'"));
    inventory.hasten_rollouts();
}

pub fn pulled_pods_pass_the_security_check(site: &Site) {
    assert!(site.services.borrow()["registry"].output().contains("/v2/k8s/etcd/manifests/3.5.16-0"));
    site.assert_converged("");
    site.kpush("check --security").exits(0);
    site.lab.host("m1").sh("test -s /var/log/kubernetes/audit.log");
}

/// The kubelet then has no API to hear from, and so replaces no pod by itself.
pub fn the_only_etcd_is_brought_back_from_a_bad_flag(site: &Site) {
    let key = "components.etcd.flags.no-such-flag";
    site.inventory.set(key, r#""1""#);
    site.kpush("up --yes").exits(1).says(&[
        "etcd.pod keeps dying",
        "flag provided but not defined: -no-such-flag",
        "m1 is back on what it had before",
    ]);
    // Each kind has its own connection to etcd, and /readyz speaks for none of them.
    site.kubectl()
        .attempt("get -A --request-timeout 5s namespaces,services,serviceaccounts,secrets,nodes,pods")
        .exits(0);
    site.inventory.unset(key);
    site.kpush("up --yes").exits(0);
    site.assert_converged("");
}

pub fn the_pods_come_back_from_a_reboot_and_a_reset_leaves_none(site: &Site) {
    site.kpush("reboot --yes").exits(0).says(&["m1 is the only node"]);
    site.kpush("status").exits(0);
    site.assert_converged("");
    site.kpush("reset --yes").exits(0);
    let m1 = site.lab.host("m1");
    assert_eq!(processes(m1), [""; 4]);
    m1.sh("test ! -e /var/lib/etcd && test ! -e /etc/kubernetes && test ! -e /etc/systemd/system/kubelet.service.d");
}
