//! A full etcd is reported and mended, and the masters' backup timer takes backups that a restore can use.

use serde_json::Value;

use super::credentials;
use crate::harness::kubectl::text;
use crate::harness::site::Site;
use crate::harness::wait;

const QUOTA_KEY: &str = "components.etcd.flags.quota-backend-bytes";
const QUOTA: u64 = 16 << 20;
const PUT_A_MEGABYTE: &str = "head -c 750000 /dev/zero | base64 -w 0 | etcdctl put";
const SERVICE: &str = "kpush-etcd-backup.service";

fn await_healthy(site: &Site) {
    wait::until("the cluster is healthy", || site.kpush("status").result());
}

/// The size and the alarm are read apart, so an etcd that has just started may have given only the alarm.
fn await_full(site: &Site) {
    let report = wait::until("etcd is reported as full", || {
        let status = site.kpush("status");
        let is_whole = status.stdout.contains("etcd is full") && status.stdout.contains("% of its quota of 16.8 MB");
        if is_whole { Ok(status.exits(4).stdout) } else { Err(status.to_string()) }
    });
    assert!(report.contains("kpush etcd defrag"), "{report}");
}

pub fn a_full_etcd_is_reported_and_mended(site: &Site) {
    let master = site.lab.host("m1");
    // No compaction helps against live data that is larger than the quota.
    master.sh(&format!("for number in $(seq 18); do {PUT_A_MEGABYTE} /ballast/$number; done"));
    site.inventory.set(QUOTA_KEY, &QUOTA.to_string());
    site.kpush("up --yes --only etcd").exits(1).says(&["with a quota of 16.8 MB, etcd would take no more writes"]);
    for host in site.lab.masters() {
        let lower =
            format!("sed -i 's|^ExecStart=[^ ]*|& --quota-backend-bytes={QUOTA}|' /etc/systemd/system/etcd.service");
        host.sh(&format!("{lower} && systemctl daemon-reload && systemctl restart etcd"));
    }
    await_full(site);
    site.kpush("etcd defrag --yes").exits(1).says(&["its quota is 16.7 MB", "raise quota-backend-bytes"]);
    assert!(master.sh("etcdctl alarm list").contains("NOSPACE"));
    master.sh("etcdctl del --prefix /ballast/");
    site.kpush("etcd defrag --yes").exits(0);

    // This time etcd is filled with the history of one key, which only a compaction removes.
    let refusal = master.sh(&format!("for _ in $(seq 60); do {PUT_A_MEGABYTE} /ballast/one 2>&1 || break; done"));
    assert!(refusal.starts_with("OK") && refusal.contains("database space exceeded"), "{refusal}");
    await_full(site);
    let leader = site.kpush("status --json").json()["etcd_leader"].clone();
    let plan = site.kpush("etcd defrag --dry-run --json").exits(0).json();
    let steps = plan["steps"].as_array().expect("steps").iter();
    let order: Vec<&Value> = steps.filter(|step| step["action"] == "defragment").map(|step| &step["host"]).collect();
    assert_eq!((order.len(), order.last()), (site.lab.masters().count(), Some(&&leader)));
    site.kpush(&format!("etcd defrag --yes --expect {}", text(&plan, "/digest"))).exits(0);

    let status = site.kpush("status --json").json();
    let members = status["etcd_members"].as_array().expect("members");
    let has_room = |member: &&Value| {
        member["quota_bytes"] == QUOTA && member["size_bytes"].as_u64().is_some_and(|size| size < QUOTA / 2)
    };
    assert_eq!(members.iter().filter(has_room).count(), order.len(), "{members:?}");
    site.kubectl().attempt("create configmap mended -n default").exits(0);
    site.kubectl().attempt("delete configmap mended -n default").exits(0);

    master.sh("etcdctl del --prefix /ballast/");
    site.inventory.unset(QUOTA_KEY);
    site.kpush("up --yes --only etcd").exits(0);
    await_healthy(site);
}

/// The names of the scheduled backups that `status` lists, oldest first.
fn scheduled(site: &Site) -> Vec<String> {
    let status = site.kpush("status --json").json();
    let backups = status["backups"].as_array().expect("backups").iter();
    backups.filter(|backup| backup["scheduled"] == true).map(|backup| text(backup, "/name").to_owned()).collect()
}

pub fn the_timers_backup_restores_the_cluster(site: &Site) {
    credentials::admit_leaver(site);
    let (master, kubectl) = (site.lab.host("m1"), site.kubectl());
    master.sh(&format!("systemctl start {SERVICE}"));
    let older = scheduled(site);
    kubectl.attempt("create configmap early -n default").exits(0);

    // The timer itself fires within a minute, and its backup replaces the one from above.
    site.inventory.set("backup.schedule", r#""*:*""#);
    site.inventory.set("backup.keep", "1");
    site.kpush("up --yes --only etcd.backup").exits(0);
    let listing = "cut -d ' ' -f 1 /var/lib/kpush/backups/index | grep ^scheduled-";
    wait::until("the timer has replaced the older backup", || match master.sh(listing) {
        names if older.iter().any(|old| names.contains(old)) => Err(names),
        _ => Ok(()),
    });
    master.sh("systemctl stop kpush-etcd-backup.timer");
    let kept = scheduled(site);
    assert_eq!(kept.len(), 1, "{kept:?}");
    kubectl.attempt("create configmap late -n default").exits(0);
    let assert_leaver_is_refused = credentials::revoke_after_backup(site);

    master.sh(&format!("systemctl stop etcd && ! systemctl start {SERVICE} && ! systemctl start {SERVICE}"));
    let status = site.kpush("status").exits(4);
    assert!(status.stdout.contains("scheduled backups on m1 failed: etcd is down"), "{status}");
    assert!(status.stdout.contains(&kept[0]), "{status}");
    let assert_glass_is_let_in = credentials::break_glass(site);

    site.inventory.unset("backup.schedule");
    site.inventory.unset("backup.keep");
    site.kpush(&format!("restore --from-master {} --yes", kept[0])).exits(0);
    kubectl.attempt("delete configmap early -n default").exits(0);
    assert_leaver_is_refused();
    assert_glass_is_let_in();
    kubectl.attempt("get configmap late -n default").exits(1).says(&["NotFound"]);
    master.sh(&format!("systemctl start {SERVICE} && test -s /var/lib/kpush/backups/before-restore-1/snapshot.db"));
    await_healthy(site);
    site.assert_converged("");
}
