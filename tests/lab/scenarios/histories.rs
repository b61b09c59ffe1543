//! Masters hold different histories, and no acknowledged write is lost by what kpush does about it.

use std::collections::BTreeSet;

use super::growth::entries;
use super::writer::Writer;
use crate::harness::command::{Outcome, limited};
use crate::harness::inventory::Inventory;
use crate::harness::site::Site;
use crate::harness::wait;

fn hosts(site: &Site, names: &[&str]) -> String {
    let entry = |name: &&str| format!(r#"{{ name = "{name}", address = "{}" }}"#, site.lab.host(name).address);
    format!("[{}]", Vec::from_iter(names.iter().map(entry)).join(", "))
}

pub fn start_with_one_master(site: &Site) {
    site.inventory.set("masters.hosts", &hosts(site, &["m1"]));
}

/// A copy of the inventory in a folder of its own, with other hosts.
fn copy_with(site: &Site, name: &str, masters: &[&str], workers: &[&str]) -> Inventory {
    let copy = Inventory::create(site.lab.folder.join(name), &site.inventory.text());
    copy.set("masters.hosts", &hosts(site, masters));
    copy.set("pools.web.hosts", &hosts(site, workers));
    copy.set("masters.schedulable", if workers.is_empty() { "true" } else { "false" });
    copy
}

/// Runs a shell command in the folder that holds a switched-off host's disk.
fn beside_disk(site: &Site, host: &str, command: &str) {
    site.lab.call("off", &[host]);
    let folder = site.lab.folder.join("hosts").join(host);
    Outcome::of(command, limited(300, "sh").args(["-ec", command]).current_dir(folder)).exits(0);
}

fn await_healthy(site: &Site) {
    wait::until("the cluster is healthy", || site.kpush("status").result());
}

/// Grows the cluster to three masters, once, and keeps the disk that m1 had while it was the only one.
fn grow(site: &Site) {
    if site.inventory.lists(site.lab.host("m2")) {
        return;
    }
    Writer::start(site, site.lab.host("w1")).finish_and_check(site);
    beside_disk(site, "m1", "cp -a disk old-disk");
    site.lab.call("on", &["m1"]);
    await_healthy(site);
    site.kpush(&format!("add-node {} --master", entries(site, &["m2", "m3"]))).exits(0);
}

pub fn a_rehearsal_takes_nothing_from_production(site: &Site) {
    grow(site);
    let backup = site.lab.folder.join("rehearsed.backup");
    site.kpush(&format!("backup --unencrypted --out {}", backup.display())).exits(0);
    let writer = Writer::start(site, site.lab.host("w1"));
    let restore = format!("restore {} --yes", backup.display());

    let with_real_worker = copy_with(site, "takeover", &["m4"], &["w1"]);
    site.kpush_from(&site.home, &with_real_worker, &restore).exits(1).says(&["still serving: m1, m2, m3"]);
    let staging = copy_with(site, "staging", &["m2"], &[]);
    site.kpush_from(&site.home, &staging, "reset --yes").exits(1).says(&["alive: m1, m3, w1"]);

    let rehearsal = copy_with(site, "rehearsal", &["m4"], &[]);
    site.kpush_from(&site.home, &rehearsal, &restore).exits(0);
    let (add, inventory) = (format!("add-node {} --master --yes", entries(site, &["m4"])), site.inventory.text());
    site.kpush(&add).exits(1).says(&[
        "m4 holds another history",
        "m1, m2, m3: members m1, m2, m3; revision ",
        "kpush reset",
    ]);
    assert_eq!(site.inventory.text(), inventory);

    // The advice must work, although the rehearsal's record has the real worker.
    wait::until("the rehearsal is wiped", || site.kpush_from(&site.home, &rehearsal, "reset --yes").result());
    assert!(!site.lab.host("m4").exists("/var/lib/etcd"));
    writer.finish_and_check(site);
    site.lab.call("off", &["m4"]);
    site.assert_converged("");
}

pub fn an_old_disk_is_given_up_only_by_name_and_its_writes_are_saved(site: &Site) {
    grow(site);
    let (old, others) = (site.lab.host("m1"), ["m2", "m3"].map(|name| site.lab.host(name)));
    let writer = Writer::start(site, site.lab.host("w1"));
    beside_disk(site, "m1", "rm -rf --one-file-system disk && mv old-disk disk");
    for host in others {
        host.sh(&format!(
            "nft 'add table inet cut; add chain inet cut it {{ type filter hook output priority -1; }}; \
             add rule inet cut it ip daddr {} drop'",
            old.node_ip
        ));
    }
    site.lab.call("on", &["m1"]);
    let on_old = site.kubectl().through(old);
    let before = wait::until("the old disk serves", || on_old.list("configmaps -n writes")).len();
    wait::until("the old disk acknowledges a write", || {
        let now = on_old.list("configmaps -n writes")?.len();
        (now > before).then_some(()).ok_or(format!("{now} objects"))
    });

    let starts = || others.map(|host| host.property("etcd", "InvocationID"));
    let started = starts();
    let sides =
        ["the masters disagree", "m1: members m1; revision ", "m2, m3: members m1, m2, m3; revision ", "--discard m1"];
    let refused = site.kpush("up --yes").exits(1).says(&sides);
    assert!(!refused.stderr.contains("unknown"), "{refused}");
    assert!(site.kpush("status").exits(4).stdout.contains(sides[0]));
    let watch = site.kpush_in_background("watch --interval 1s");
    wait::until("watch has refused", || Some(()).filter(|()| watch.errors().contains(sides[0])).ok_or(watch.errors()));
    watch.kill();

    // Once it hears from the others, its etcd stops or falls in with them. Either way it is still a side.
    others.iter().for_each(|host| drop(host.sh("nft delete table inet cut")));
    site.kpush("up --yes").exits(1).says(&[sides[0], sides[3]]);
    site.kpush("up --yes --discard m1").exits(0);
    assert_eq!(starts(), started);

    let saved = old.sh("grep -rhoaE 'writes/write-[0-9]+-[0-9]+' /var/lib/kpush/backups/discarded-*");
    let saved = BTreeSet::from_iter(saved.lines().map(|key| key.trim_start_matches("writes/").to_owned()));
    writer.finish_and_check_besides(site, &saved);
    site.assert_converged("");
    await_healthy(site);
}
