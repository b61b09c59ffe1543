//! Certificates run out and masters are destroyed, and the cluster comes back with what it had.

use std::fs;
use std::os::unix::fs::MetadataExt as _;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::growth::{assert_pods_reach, entries};
use super::security::etcdctl;
use super::workload;
use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;
use crate::harness::wait;

const FIRST_MASTERS: [&str; 3] = ["m1", "m2", "m3"];

fn list_masters(site: &Site, names: &[&str]) {
    let entry = |name: &&str| format!(r#"{{ name = "{name}", address = "{}" }}"#, site.lab.host(name).address);
    site.inventory.set("masters.hosts", &format!("[{}]", Vec::from_iter(names.iter().map(entry)).join(", ")));
}

pub fn keep_a_master_spare(site: &Site) {
    list_masters(site, &FIRST_MASTERS);
}

fn file(site: &Site, name: &str) -> PathBuf {
    site.inventory.folder.join(name)
}

/// A ConfigMap and a Secret, which hold their own name.
pub fn store(site: &Site, name: &str) {
    let metadata = json!({ "name": name, "namespace": "default" });
    site.kubectl()
        .apply(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "word": name } }));
    site.kubectl()
        .apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": { "word": name } }));
}

pub fn assert_stored(site: &Site, master: &str, name: &str) {
    let kubectl = site.kubectl().through(site.lab.host(master));
    for (kind, filter) in [("configmap", ""), ("secret", "|base64decode")] {
        let read = format!("get -n default {kind} {name} -o go-template={{{{.data.word{filter}}}}}");
        wait::until_equal(&format!("{master} has the {kind}"), name, || kubectl.attempt(&read).result());
    }
}

fn revision(site: &Site, master: &str) -> u64 {
    let status = wait::until("etcd answers", || etcdctl(site.lab.host(master), "endpoint status -w json").result());
    let status: Value = serde_json::from_str(&status).expect("JSON");
    status[0]["Status"]["header"]["revision"].as_u64().expect("a revision")
}

pub fn a_named_user_gets_a_short_credential(site: &Site) {
    let config = site.lab.folder.join("kubeconfig");
    let before = fs::read_to_string(&config).expect("the kubeconfig");
    let merge = format!("kubeconfig --user ann --group dev --ttl 1h --json --merge {}", config.display());
    assert_eq!(site.kpush(&merge).exits(0).json()["context"], "ann@lab");
    let after = fs::read_to_string(&config).expect("the kubeconfig");
    assert!(before.lines().all(|line| after.lines().any(|kept| kept == line)));

    let who = |flags: &str| site.kubectl().attempt(&format!("{flags} auth whoami -o json")).exits(0).json();
    let ann = &who("--context ann@lab")["status"]["userInfo"];
    assert_eq!((&ann["username"], &ann["groups"]), (&json!("ann"), &json!(["dev", "system:authenticated"])));
    site.kubectl().attempt("--context ann@lab get secrets").exits(1).says(&["Forbidden"]);
    assert!(text(&who(""), "/status/userInfo/groups/0").starts_with("kpush:admin:"));
}

/// Runs shell text on the operator's side, in the inventory's folder, with kpush as `$1`.
fn on_the_laptop(site: &Site, script: &str) -> Outcome {
    let mut command = site.lab.operator(300, &site.home, "sh");
    Outcome::of(
        script,
        command.current_dir(&site.inventory.folder).args(["-ec", script, "sh", env!("CARGO_BIN_EXE_kpush")]),
    )
}

pub fn a_damaged_backup_changes_nothing(site: &Site) {
    on_the_laptop(site, "age-keygen -o right.key && age-keygen -y right.key >right.txt && age-keygen -o wrong.key")
        .exits(0);
    site.kpush("backup --out whole").exits(2).says(&["--recipient", "KPUSH_BACKUP_PASSPHRASE", "--unencrypted"]);
    let in_agent = "ssh-keygen -q -t ed25519 -N '' -f agent
        ssh-agent sh -c 'ssh-add agent && rm agent && \"$0\" backup --out whole --recipient agent.pub' \"$1\"";
    on_the_laptop(site, in_agent).exits(2).says(&["only in an SSH agent"]);
    site.kpush("backup --out whole --recipient right.txt").exits(0);
    assert_eq!(file(site, "whole").metadata().expect("a backup").mode() & 0o777, 0o600);
    let piped = "\"$1\" backup --out - --recipient right.txt | age --decrypt -i right.key | tar -t >&2";
    on_the_laptop(site, piped).exits(0).says(&["keys.json", "encryption.yaml", "snapshot.db"]);
    assert!(!file(site, "-").exists());

    // Nobody reads this backup, so it is still being copied when it is killed.
    let m1 = site.lab.host("m1");
    on_the_laptop(site, "mkfifo pipe; \"$1\" backup --out - --unencrypted 1<>pipe 2>/dev/null & echo $! >pid").exits(0);
    wait::until("m1 has the snapshot", || m1.attempt("test -e /var/lib/kpush/backup/snapshot.db.size").result());
    on_the_laptop(site, "kill -KILL \"$(cat pid)\" && rm pid pipe").exits(0);
    wait::until("the snapshot has gone", || m1.attempt("test ! -e /var/lib/kpush/backup").result());

    let mut bytes = fs::read(file(site, "whole")).expect("a backup");
    let middle = bytes.len() / 2;
    fs::write(file(site, "truncated"), &bytes[..middle]).expect("a copy");
    bytes[middle] ^= 1;
    fs::write(file(site, "altered"), bytes).expect("a copy");

    let before = Snapshot::take(&site.lab);
    for name in ["truncated", "altered"] {
        site.kpush(&format!("restore {name} --identity right.key --yes"))
            .exits(1)
            .says(&[name, "this backup is damaged"]);
    }
    site.kpush("restore whole --identity wrong.key --yes").exits(1).says(&["not encrypted to any key in wrong.key"]);
    site.kpush("restore whole --identity right.key").exits(1).says(&["--from-master before-restore-1", "pass --yes"]);
    before.assert_unchanged(&site.lab);
}

pub fn the_last_member_is_backed_up_and_restored_in_place(site: &Site) {
    store(site, "rescued");
    assert_stored(site, "m3", "rescued");
    for master in ["m1", "m2"] {
        site.lab.host(master).sh("systemctl stop etcd && rm -r /var/lib/etcd/member/wal");
    }
    let last = site.lab.host("m3");
    wait::until("m3 misses its quorum", || last.attempt("! curl -sf -m 3 http://127.0.0.1:2381/health").result());
    assert_eq!(site.kpush("backup --out rescue --unencrypted --json").exits(4).json()["master"], "m3");
    let before = revision(site, "m3");

    site.kpush("restore rescue --yes").exits(0);
    assert!(revision(site, "m1") > before + 1_000_000_000);
    for master in FIRST_MASTERS {
        assert_stored(site, master, "rescued");
        site.lab
            .host(master)
            .sh("test -s /var/lib/etcd/superseded-*/member/snap/db && ! test -e /var/lib/etcd/restore");
    }
    site.kubectl().await_cluster();
    site.assert_converged("");
}

/// The second time no etcd runs, so that the masters have only their database files to keep.
pub fn a_restore_is_undone_by_a_second_restore(site: &Site) {
    let restore = |what: &str| {
        let result = site.kpush(&format!("restore {what} --yes --json")).exits(0).json();
        let mut steps = result["steps"].as_array().expect("steps").iter();
        text(steps.find(|step| step["action"] == "back-up").expect("a backup"), "/target").to_owned()
    };
    let assert_gone = |name: &str| {
        site.kubectl().attempt(&format!("get -n default configmap {name}")).exits(1).says(&["NotFound"]);
    };
    site.kpush("backup --out early --unencrypted").exits(0);
    store(site, "late");
    let undo = restore("early");
    assert_gone("late");
    site.kpush("restore --from-master unknown --yes").exits(1).says(&[&undo, "m1, m2, m3"]);
    for master in FIRST_MASTERS {
        site.lab.host(master).sh(&format!("test $(stat -c %a /var/lib/kpush/backups/{undo}) = 700"));
    }

    store(site, "between");
    FIRST_MASTERS.into_iter().for_each(|master| assert_stored(site, master, "between"));
    let before = revision(site, "m1");
    for master in FIRST_MASTERS {
        site.lab.host(master).sh("systemctl stop etcd");
    }
    let redo = restore(&format!("--from-master {undo}"));
    assert_stored(site, "m1", "late");
    assert_gone("between");
    assert!(revision(site, "m1") > before);

    restore(&format!("--from-master {redo}@m2"));
    assert_stored(site, "m3", "between");
    site.kubectl().await_cluster();
    site.assert_converged("");
}

/// The new key comes first, so that every Secret from here on needs it.
fn add_an_encryption_key(site: &Site) {
    let key = r#"{ "name": "key2", "secret": "c2Vjb25kLWtleS1zZWNvbmQta2V5LXNlY29uZC1rZXk=" },"#;
    let edit = format!(r#"sed -i 's/"keys": \[/&{key}/' /etc/kubernetes/encryption.yaml"#);
    site.lab.host("m1").sh(&edit);
    site.kpush("up --yes").exits(1).says(&["m2 lacks the secretbox key"]);
    for master in ["m2", "m3"] {
        site.lab.host(master).sh(&edit);
    }
    site.kpush("up --yes").exits(0);
}

/// It changes the masters, so it comes last. m1 only loses its power, so that it can come back.
pub fn destroyed_masters_are_restored_onto_fresh_hosts(site: &Site) {
    let (kubectl, worker) = (site.kubectl(), site.lab.host("w1"));
    let metadata = json!({ "name": "survivor", "namespace": "default", "labels": { "app": "survivor" } });
    kubectl
        .apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": workload::web_server(site) }));
    let container = |pods: Vec<Value>| text(&pods[0], "/status/containerStatuses/0/containerID").to_owned();
    let survivor = container(kubectl.await_pods("-n default -l app=survivor"));
    add_an_encryption_key(site);
    store(site, "saved");
    let stored = etcdctl(site.lab.host("m1"), "get /registry/secrets/default/saved").exits(0);
    assert!(stored.stdout.contains("k8s:enc:secretbox:v1:key2:"));
    site.export("KPUSH_BACKUP_PASSPHRASE", "the lab's passphrase");
    site.kpush("backup --out nightly").exits(0);
    store(site, "lost");
    let starts = || ["kubelet", "kube-proxy"].map(|unit| worker.property(unit, "InvocationID"));
    let started = starts();

    site.lab.call("off", &["m1"]);
    site.lab.call("wipe", &["m2", "m3"]);
    site.lab.call("on", &["m2", "m3"]);
    list_masters(site, &["m2", "m3", "m4"]);
    site.kpush("up --yes").exits(1).says(&["kpush restore FILE"]);
    site.kpush("restore nightly --yes").exits(0).says(&["without m1", "all administrators lose their bindings"]);

    // The kubeconfig from before still trusts the cluster, but has no rights in it.
    let kubectl = site.kubectl().through(site.lab.host("m4"));
    kubectl.attempt("get secrets").exits(1).says(&["Forbidden"]);
    site.save_kubeconfig();
    ["m2", "m3", "m4"].into_iter().for_each(|master| assert_stored(site, master, "saved"));
    kubectl.attempt("get -n default configmap lost").exits(1).says(&["NotFound"]);
    kubectl.await_cluster();
    assert!(starts().iter().zip(&started).all(|(now, then)| now != then));
    assert_eq!(container(kubectl.await_pods("-n default -l app=survivor")), survivor);
    assert_pods_reach(site, &["w1"], "m4");
    site.assert_converged("");
    an_old_master_comes_back(site);
}

fn an_old_master_comes_back(site: &Site) {
    let old = site.lab.host("m1");
    site.lab.call("on", &["m1"]);
    wait::until("the old master has stopped itself", || {
        let units = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet";
        let check = format!(
            "grep -q 'restored without this master' <<<\"$(journalctl -b -u etcd)\"
             for unit in {units}; do if systemctl is-enabled $unit || systemctl is-active $unit; then exit 1; fi; done"
        );
        old.attempt(&check).result()
    });
    assert_eq!(old.property("etcd", "ExecMainPID"), "0");

    site.kpush(&format!("add-node {} --master --yes", entries(site, &["m1"]))).exits(0);
    assert_stored(site, "m1", "saved");
    site.kubectl().through(old).attempt("get -n default configmap lost").exits(1).says(&["NotFound"]);
    old.sh("grep -qa configmaps/default/lost /var/lib/etcd/superseded-*/member/wal/*.wal");
    site.kubectl().await_cluster();
    site.assert_converged("");
}
