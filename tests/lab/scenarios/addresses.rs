//! A host gets a new address.

use std::fs;

use serde_json::json;

use super::security::etcdctl;
use super::workload;
use crate::harness::kubectl::text;
use crate::harness::site::Site;

const NEW: &str = "203.0.113.77";

/// The host keeps its new address, so this must be the last scenario on its cluster.
pub fn the_only_master_is_backed_up_and_followed_to_a_new_address(site: &Site) {
    let (m1, known_hosts) = (site.lab.host("m1"), site.lab.folder.join("known_hosts"));
    let old = &m1.address;
    site.kubectl().apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "before" } }));
    m1.sh(&format!(
        "ip address del {old}/24 dev eth0 && ip address add {NEW}/24 dev eth0 && ip route replace default via 203.0.113.1
        systemctl restart etcd || true"
    ));
    let keys = fs::read_to_string(&known_hosts).expect("the hosts' keys");
    fs::write(&known_hosts, keys.replace(old, NEW)).expect("a written file");
    site.inventory.write("kpush.toml", &site.inventory.text().replace(old, NEW));

    site.kpush("backup --unencrypted --out moved.backup").exits(4).says(&["may lack the last writes"]);
    site.kpush("restore moved.backup --dry-run").exits(0);
    site.kpush("up --yes").exits(0).says(&["replace each kubeconfig"]);
    site.assert_converged("");
    site.save_kubeconfig();
    site.kubectl().get("namespace before").expect("what was stored before the move");
    assert_eq!(text(&site.kubectl().get("node m1").expect("the Node"), "/status/addresses/0/address"), NEW);
    let members = etcdctl(m1, "member list").text();
    assert!(members.contains(&format!("https://{NEW}:2380")) && !members.contains(old), "{members}");
    workload::exercise(site, "moved");
    site.kpush("status").exits(0);
}
