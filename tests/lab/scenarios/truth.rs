//! `status` and `plan` say what is so, and an upgrade that would install nothing is not done.

use serde_json::json;

use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;
use crate::harness::wait;

#[track_caller]
fn assert_degraded(site: &Site, problem: &str) {
    let status = site.kpush("status").exits(4);
    assert!(status.stdout.contains(problem), "expected {problem:?} from {status}");
}

fn await_healthy(site: &Site) {
    wait::until("the cluster is healthy", || site.kpush("status").result());
}

pub fn an_upgrade_to_the_same_programs_is_refused(site: &Site) {
    let (inventory, before) = (site.inventory.text(), Snapshot::take(&site.lab));
    site.kpush("upgrade kubernetes --to 1.34.99 --yes").exits(1).says(&["says that it is 1.34.3", "--from"]);
    assert_eq!(site.inventory.text(), inventory);
    before.assert_unchanged(&site.lab);

    // The last release recorded such an upgrade as done.
    site.lab.host("m1").sh(r#"sed -i 's/"version": "1.34.3"/"version": "1.34.99"/' /var/lib/kpush/record.json"#);
    assert_degraded(site, "w1: kubelet.service says that it is 1.34.3, and was installed as 1.34.99");
    site.kpush("up").exits(0);
    site.kpush("status").exits(0);
}

pub fn status_is_degraded_by_what_no_service_shows(site: &Site) {
    await_healthy(site);
    let (master, worker, inventory) = (site.lab.host("m1"), site.lab.host("w1"), site.inventory.text());
    let folder = "/etc/systemd/system/kubelet.service.d";
    worker.sh(&format!(r"mkdir {folder} && printf '[Service]\nLimitNPROC=99999\n' >{folder}/mine.conf"));
    site.kpush("plan").exits(0).says(&["w1: /etc/systemd/system/kubelet.service.d/mine.conf changes kubelet.service"]);
    site.kpush("status").exits(0);
    worker.sh(&format!("echo Environment=KPUSH_REGISTRATION=--authorization-mode=AlwaysAllow >>{folder}/mine.conf"));
    assert_degraded(site, "mine.conf changes how kubelet.service starts");
    worker.sh(&format!("rm -r {folder}"));

    site.inventory.set("pools.web.hosts", &format!(r#"[{{ name = "w1", address = "{}" }}]"#, worker.address));
    assert_degraded(site, "w2 is in the cluster and not in the inventory");
    site.kpush("plan --exit-code").exits(3);
    site.inventory.write("kpush.toml", &inventory);

    // etcdctl has no command that raises an alarm.
    let alarm = |action: &str| {
        master.sh(&format!(
            r#"cd /etc/kubernetes/pki/etcd && curl -sSf --cacert ca.crt --cert healthcheck-client.crt --key healthcheck-client.key \
               -d '{{"action":"{action}","memberID":"1","alarm":"NOSPACE"}}' https://127.0.0.1:2379/v3/maintenance/alarm"#
        ))
    };
    alarm("ACTIVATE");
    assert_degraded(site, "etcd is full");
    alarm("DEACTIVATE");
    await_healthy(site);
}

pub fn a_live_node_and_its_volume_each_need_their_flag(site: &Site) {
    let (kubectl, worker, inventory) = (site.kubectl(), site.lab.host("w2"), site.inventory.text());
    let (size, modes) = (json!({ "storage": "1Mi" }), json!(["ReadWriteOnce"]));
    let on_w2 =
        json!([{ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": ["w2"] }] }]);
    kubectl.apply(&json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "disk" },
        "spec": { "capacity": size, "accessModes": modes, "local": { "path": "/srv" }, "nodeAffinity": { "required": { "nodeSelectorTerms": on_w2 } } },
    }));
    kubectl.apply(&json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "db", "namespace": "default" },
        "spec": { "accessModes": modes, "volumeName": "disk", "resources": { "requests": size } },
    }));
    wait::until_equal("the volume is bound", "Bound", || {
        kubectl.attempt("get pv disk -o jsonpath={.status.phase}").result()
    });

    worker.sh("systemctl stop ssh");
    let refused = site.kpush("remove-node w2 --dead --yes");
    worker.sh("systemctl start ssh");
    refused.exits(1).says(&["--untrusted w2", "--delete-data PersistentVolume/disk", "default/db"]);
    assert_eq!(site.inventory.text(), inventory);
    kubectl.attempt("delete -n default pvc/db pv/disk").exits(0);
    site.assert_converged("");
}
