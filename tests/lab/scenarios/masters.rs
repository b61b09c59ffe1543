//! Masters come, go, die and lose their disks, and etcd keeps its quorum and its data.

use std::collections::BTreeSet;

use serde_json::Value;

use super::growth::{assert_pods_reach, entries};
use super::security::etcdctl;
use super::writer::Writer;
use crate::harness::site::Site;
use crate::harness::snapshot::{Snapshot, set};
use crate::harness::wait;

/// The names of etcd's voting members, as `master` has them.
fn voters(site: &Site, master: &str) -> BTreeSet<String> {
    let list = wait::until("etcd lists its members", || etcdctl(site.lab.host(master), "member list -w json").result());
    let list: Value = serde_json::from_str(&list).expect("JSON");
    let members = list["members"].as_array().expect("the members").iter();
    members
        .map(|member| {
            format!(
                "{}{}",
                member["name"].as_str().unwrap_or("?"),
                if member["isLearner"] == true { " (learner)" } else { "" }
            )
        })
        .collect()
}

/// Leaves m2, m3 and m4 as the masters, whichever scenarios ran before.
fn replace_the_founder(site: &Site) {
    if site.inventory.lists(site.lab.host("m1")) {
        site.kpush(&format!("add-node {} --master", entries(site, &["m2", "m3"]))).exits(0);
        assert_eq!(voters(site, "m3"), set(["m1", "m2", "m3"]));
        site.kpush("remove-node m1 --yes").exits(0).says(&["2 masters survive no more failures"]);
        assert_eq!(voters(site, "m3"), set(["m2", "m3"]));
        site.save_kubeconfig();
    }
    site.kpush(&format!("add-node {} --master", entries(site, &["m4"]))).exits(0);
    assert_eq!(voters(site, "m2"), set(["m2", "m3", "m4"]));
}

pub fn masters_change_and_no_write_is_lost(site: &Site) {
    let writer = Writer::start(site, site.lab.host("w1"));
    replace_the_founder(site);
    writer.finish_and_check(site);

    assert!(!site.lab.host("m1").exists("/var/lib/etcd") && !site.lab.host("m1").exists("/etc/kubernetes/pki/ca.key"));
    assert_eq!(
        site.lab.host("w1").sh("awk '$1 == \"server\" { print $2 }' /etc/haproxy/kpush.cfg | sort -u"),
        "m2\nm3\nm4"
    );
    site.kubectl().await_cluster();
    site.assert_converged("");
}

pub fn wiped_hosts_are_healed(site: &Site) {
    replace_the_founder(site);
    let authority = site.lab.host("m2").sh("cat /etc/kubernetes/pki/ca.crt");
    site.lab.call("wipe", &["m3", "w1"]);
    site.lab.call("on", &["m3", "w1"]);
    site.kpush("up").exits(0);

    assert_eq!(voters(site, "m3"), set(["m2", "m3", "m4"]));
    assert_eq!(site.lab.host("m3").sh("cat /etc/kubernetes/pki/ca.crt"), authority);
    site.kubectl().through(site.lab.host("m3")).await_cluster();
    assert_pods_reach(site, &["w1"], "m3");
    site.assert_converged("");
}

pub fn a_replaced_members_old_data_is_set_aside(site: &Site) {
    replace_the_founder(site);
    let m3 = site.lab.host("m3");
    m3.sh("systemctl stop etcd && mv /var/lib/etcd/member /root/old-member");
    site.kpush("up --yes").exits(0);
    m3.sh("systemctl stop etcd && rm -r /var/lib/etcd/member && mv /root/old-member /var/lib/etcd/member");
    m3.sh("systemctl start --no-block etcd");
    wait::until("etcd has given up", || m3.attempt("test $(systemctl show -p NRestarts --value etcd) -gt 0").result());

    site.kpush("up --yes").exits(0);
    assert_eq!(voters(site, "m3"), set(["m2", "m3", "m4"]));
    m3.sh("test -s /var/lib/etcd/removed-*/snap/db");
    site.assert_converged("");
}

pub fn only_the_dead_master_can_go(site: &Site) {
    replace_the_founder(site);
    site.lab.call("off", &["m4"]);
    wait::until("etcd has a leader", || etcdctl(site.lab.host("m2"), "endpoint health").result());
    wait::until("the API is ready", || {
        site.kubectl().through(site.lab.host("m2")).attempt("get --raw /readyz").result()
    });
    let inventory = site.inventory.text();
    site.kpush("remove-node m3 --yes").exits(1).says(&["would lose etcd's quorum", "down: m4"]);
    site.kpush("remove-node m4 --yes").exits(1).says(&["m4 does not answer", "--dead"]);
    assert_eq!(site.inventory.text(), inventory);
    assert_eq!(voters(site, "m2"), set(["m2", "m3", "m4"]));

    wait::until("its Node is no longer Ready", || site.kpush("remove-node m4 --dead --yes").result());
    assert_eq!(voters(site, "m2"), set(["m2", "m3"]));
    site.assert_converged("");
    site.lab.call("wipe", &["m4"]);
    site.lab.call("on", &["m4"]);
}

/// It ends the cluster, so it comes last.
pub fn no_empty_etcd_is_ever_started(site: &Site) {
    replace_the_founder(site);
    site.lab.call("wipe", &["m3", "m4"]);
    site.lab.call("on", &["m3", "m4"]);
    site.lab
        .host("m2")
        .sh("systemctl stop --no-block kube-apiserver etcd; systemctl kill --signal KILL kube-apiserver etcd || true");
    let before = Snapshot::take(&site.lab);

    site.kpush("up --yes").exits(1).says(&["m3: ", "m4: ", "no quorum to join", "restore"]);
    let mut changes = before.changes(&site.lab);
    // What still runs on the others may die for want of an API.
    changes.retain(|change| !change.starts_with("m2 unit kube-"));
    assert_eq!(changes, set([]));
    for master in ["m3", "m4"] {
        assert!(!site.lab.host(master).exists("/var/lib/etcd"));
    }
}
