//! What a drain may destroy, and what it must leave as the operator had it.

use std::fs;

use serde_json::{Value, json};

use super::deployment::{self, nodes_out, pinned};
use crate::harness::kubectl::text;
use crate::harness::release::Release;
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;

fn still_exists(site: &Site, pod: &Value) -> bool {
    let pods = site.kubectl().list("pods").expect("the pods");
    pods.iter().any(|other| other["metadata"]["uid"] == pod["metadata"]["uid"])
}

pub fn each_obstacle_has_its_flag_and_an_operators_cordon_stays(site: &Site) {
    // None is on the canary, so a check that came only at a host's turn would come too late.
    let mut with_data = pinned(site, "w3");
    with_data["volumes"] = json!([{ "name": "data", "emptyDir": {} }]);
    let pods = [
        deployment::deploy(site, "guarded", 1, &pinned(site, "w2")).remove(0),
        deployment::bare_pod(site, "loner", &pinned(site, "w2")),
        deployment::deploy(site, "scratch", 1, &with_data).remove(0),
    ];
    deployment::protect(site, "guarded", 1);
    let obstacles = [
        ("--override-budgets", "default/guarded needs 1 of its 1 pods".to_owned()),
        ("--delete-unmanaged-pods", "default/loner on w2".to_owned()),
        ("--delete-emptydir-data", format!("default/{} on w3", text(&pods[2], "/metadata/name"))),
    ];

    let release = Release::criproxy(site);
    let (inventory, before) = (site.inventory.text(), Snapshot::take(&site.lab));
    for given in ["", obstacles[0].0, obstacles[1].0, obstacles[2].0] {
        let refusal = site.kpush(&format!("{} {given}", release.upgrade())).exits(1);
        for (flag, name) in &obstacles {
            let named = [*flag, name].map(|part| refusal.stderr.contains(part));
            assert_eq!(named, [*flag != given; 2], "{flag} and {name:?} in {refusal}");
        }
    }
    before.assert_unchanged(&site.lab);
    assert_eq!(site.inventory.text(), inventory);
    assert_eq!(nodes_out(site), [""; 0]);
    assert_eq!(pods.each_ref().map(|pod| still_exists(site, pod)), [true; 3]);

    site.kubectl().attempt("cordon w2").exits(0);
    site.kpush(&format!("{} {}", release.upgrade(), obstacles.map(|(flag, _)| flag).join(" "))).exits(0);
    assert_eq!(pods.each_ref().map(|pod| still_exists(site, pod)), [false; 3]);
    release.assert_rolled_out(site, &site.lab.hosts);
    assert_eq!(nodes_out(site), ["w2"]);
    site.kubectl().attempt("uncordon w2").exits(0);
    deployment::clear(site);
}

/// The frozen process stands in for the time after a restart in which no controller manager leads.
pub fn a_drain_evicts_nothing_while_no_controller_manager_acts(site: &Site) {
    let pod = deployment::bare_pod(site, "spared", &pinned(site, "m1"));
    let inventory = site.inventory.text();
    site.inventory.set("rollout.drain_timeout", r#""1s""#);
    site.inventory.write("playbooks/held.toml", "disrupts = 'drain'\nfiles = [{ path = '/etc/held', content = 'a' }]");

    site.lab.host("m1").sh("systemctl kill --signal STOP kube-controller-manager");
    let run = site.kpush("up --only held --yes --delete-unmanaged-pods --delete-emptydir-data");
    site.lab.host("m1").sh("systemctl kill --signal CONT kube-controller-manager");
    run.exits(1).says(&["no controller manager has acted on the cordon", "--no-drain"]);
    let pods = site.kubectl().list("pods").expect("the pods");
    let now = pods.iter().find(|other| other["metadata"]["uid"] == pod["metadata"]["uid"]).expect("the pod");
    assert_eq!(now["metadata"]["deletionTimestamp"], Value::Null);
    assert_eq!(nodes_out(site), [""; 0]);

    deployment::clear(site);
    site.inventory.remove("playbooks/held.toml");
    site.inventory.write("kpush.toml", &inventory);
    site.kpush("up --yes --drop-playbook held").exits(0);
}

/// The process that sits in the volume stands in for storage that is slow to unmount.
pub fn a_drain_lasts_until_an_ended_pods_volume_is_unmounted(site: &Site) {
    let (pod, m1) = (deployment::bare_pod(site, "mounted", &pinned(site, "m1")), site.lab.host("m1"));
    let volume = format!("/var/lib/kubelet/pods/{}/volumes/*projected/*", text(&pod, "/metadata/uid"));
    m1.sh(&format!("cd {volume} && systemd-run --unit busy --service-type exec --same-dir sleep infinity"));
    let inventory = site.inventory.text();
    site.inventory.set("rollout.hold", r#""1s""#);
    site.inventory.set("rollout.drain_timeout", r#""30s""#);
    site.inventory.write("playbooks/late.toml", "disrupts = 'drain'\nfiles = [{ path = '/etc/late', content = 'a' }]");

    let command = "up --yes --delete-unmanaged-pods --delete-emptydir-data";
    site.kpush(command).exits(1).says(&["not within 30s", "mounted"]);
    assert_eq!(site.kubectl().get("pod mounted").expect("the pod")["status"]["phase"], "Failed");
    assert!(!m1.exists("/etc/late"));

    m1.sh("systemctl stop busy");
    site.inventory.unset("rollout.drain_timeout");
    site.kpush(command).exits(0);
    assert!(m1.exists("/etc/late") && !still_exists(site, &pod));

    site.inventory.remove("playbooks/late.toml");
    site.kpush("up --yes --no-drain --drop-playbook late").exits(0);
    site.inventory.write("kpush.toml", &inventory);
    site.kubectl().await_cluster();
}

/// The drain has hooks too. The one that fails is owed by the next run, although `--no-drain` left no cordon.
pub fn a_drain_names_a_finalizer_and_does_not_wait_for_it(site: &Site) {
    let pod = deployment::bare_pod(site, "kept", &pinned(site, "m1"));
    let set_finalizers = |list: &str| {
        site.kubectl()
            .attempt(&format!(r#"patch pod kept --type=merge -p {{"metadata":{{"finalizers":{list}}}}}"#))
            .exits(0);
    };
    set_finalizers(r#"["example.com/keep"]"#);
    let inventory = site.inventory.text();
    site.inventory.set("rollout.hold", r#""1s""#);
    site.inventory.write("playbooks/kept.toml", "disrupts = 'drain'\nfiles = [{ path = '/etc/kept', content = 'a' }]");
    let note = r#"{ local = ["sh", "-c", 'echo "$KPUSH_HOOK $KPUSH_HOST $KPUSH_ROLE" >>hooks.log'] }"#;
    let refuse = r#"{ host = 'test ! -e /run/refuse || { echo "no room for $KPUSH_HOST"; exit 3; }' }"#;
    site.inventory.set("hooks", &format!("{{ before_drain = {note}, after_ready = [{refuse}, {note}] }}"));

    let warning = "m1: the pod default/kept has ended, and has the finalizers: example.com/keep";
    site.kpush("up --yes --delete-unmanaged-pods --delete-emptydir-data").exits(0).says(&[warning]);
    assert!(still_exists(site, &pod));

    set_finalizers("null");
    deployment::clear(site);
    site.inventory.remove("playbooks/kept.toml");
    site.lab.host("m1").sh("touch /run/refuse");
    site.kpush("up --yes --no-drain --drop-playbook kept").exits(1).says(&["after_ready of m1", "no room for m1"]);
    site.lab.host("m1").sh("rm /run/refuse");
    site.kpush("up --yes --no-drain --drop-playbook kept").exits(0);
    let noted = fs::read_to_string(site.inventory.folder.join("hooks.log")).expect("the hooks' log");
    assert_eq!(noted, "before_drain m1 master\nafter_ready m1 master\n".repeat(2));
    site.inventory.remove("hooks.log");
    site.inventory.write("kpush.toml", &inventory);
    site.kubectl().await_cluster();
}
