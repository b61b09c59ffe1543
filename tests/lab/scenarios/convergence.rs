//! `plan` only reads, and `up` does what differs and no more.

use std::fs;

use crate::harness::inventory::Inventory;
use crate::harness::kubectl::text;
use crate::harness::site::Site;
use crate::harness::snapshot::{Snapshot, set};

pub fn plan_leaves_bare_hosts_alone(site: &Site) {
    let before = Snapshot::take(&site.lab);
    site.kpush("plan --exit-code").exits(3);
    let plan = site.plan("");
    for host in &site.lab.hosts {
        plan.step(&format!("{} write /etc/kubernetes/kubelet.yaml", host.name));
        assert_eq!(plan.changes().contains(&format!("{} start etcd", host.name)), host.is_master());
    }
    before.assert_unchanged(&site.lab);
}

pub fn a_second_up_changes_nothing(site: &Site) {
    let before = Snapshot::take(&site.lab);
    site.assert_converged("");
    site.kpush("up").exits(0);
    before.assert_unchanged(&site.lab);
}

pub fn another_laptop_changes_nothing(site: &Site) {
    let laptop = tempfile::tempdir_in(&site.lab.folder).expect("a new folder");
    let home = laptop.path().join("home");
    fs::create_dir(&home).expect("an empty home");
    let inventory = Inventory { folder: laptop.path().join("checkout") };
    let folders = [&site.inventory.folder, &inventory.folder].map(|folder| folder.to_string_lossy());
    site.lab.call("run", &["cp", "-r", &folders[0], &folders[1]]);
    // This operator has never seen the hosts' keys either.
    inventory.set("ssh.known_hosts", &format!("{:?}", home.join("known_hosts")));
    inventory.set("ssh.host_keys", r#""accept-new""#);

    let before = Snapshot::take(&site.lab);
    site.kpush_from(&home, &inventory, "up").exits(0);
    before.assert_unchanged(&site.lab);
}

pub fn drift_is_shown_and_repaired(site: &Site) {
    const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
    const KEY: &str = "/etc/kubernetes/pki/apiserver.key";
    let [w1, w2, m2] = ["w1", "w2", "m2"].map(|name| site.lab.host(name));
    let original = w1.sh(&format!("cat {CONFIG}"));
    w1.sh(&format!("echo '# edited by hand' >>{CONFIG}"));
    m2.sh(&format!("chmod 644 {KEY}"));
    w2.sh("systemctl stop kube-proxy");
    let drifted = Snapshot::take(&site.lab);

    let printed = site.kpush("plan --exit-code").exits(3);
    for part in [CONFIG, "-# edited by hand", KEY, "kube-proxy"] {
        assert!(printed.stdout.contains(part), "expected {part:?} from {printed}");
    }
    let plan = site.plan("");
    drifted.assert_unchanged(&site.lab);

    // The kubelet may have read the edited file, so its restart is part of the repair.
    let (write, chmod) = (format!("w1 write {CONFIG}"), format!("m2 chmod {KEY}"));
    let repairs = set([&write, "w1 restart kubelet", &chmod, "w2 start kube-proxy"]);
    assert_eq!(plan.changes(), repairs);
    for repair in &repairs {
        assert_ne!(text(plan.step(repair), "/reason"), "", "the reason for {repair}");
    }
    assert!(text(plan.step(&write), "/diff").contains("-# edited by hand"));

    site.kpush("up --yes").exits(0);
    let repaired =
        set([&format!("w1 file {CONFIG}"), "w1 unit kubelet", &format!("m2 file {KEY}"), "w2 unit kube-proxy"]);
    assert_eq!(drifted.visible_changes(&site.lab), repaired);
    assert_eq!(w1.sh(&format!("cat {CONFIG}")), original);
    assert_eq!(m2.sh(&format!("stat --format %a {KEY}")), "600");
    assert_eq!(w2.property("kube-proxy", "ActiveState"), "active");
    site.assert_converged("");
}

pub fn a_dry_run_changes_nothing_and_gives_the_digest_to_expect(site: &Site) {
    let before = (Snapshot::take(&site.lab), site.inventory.text());
    let shown = site.kpush("reboot --limit w1,w2 --yes --dry-run").exits(0);
    assert!(shown.stdout.starts_with("In short:\nw1, w2\n  drain    its pods\n"), "{shown}");
    for command in ["remove-node w2", "certs renew", "reset"] {
        let dry_run = || site.kpush(&format!("{command} --yes --dry-run --json")).exits(0).json();
        let plan = dry_run();
        assert!(plan["steps"].as_array().is_some_and(|steps| !steps.is_empty()), "{plan}");
        assert_eq!(plan["digest"], dry_run()["digest"], "{command}");
        site.kpush(&format!("{command} --yes --expect {}", "0".repeat(64))).exits(1).says(&["not the expected one"]);
    }
    site.kpush("unlock --dry-run").exits(2);
    before.0.assert_unchanged(&site.lab);
    assert_eq!(site.inventory.text(), before.1);
}
