//! A running cluster is switched to the hardened profile, and back.

use serde_json::{Value, json};

use super::workload::web_server;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

const PROFILE: &str = "cluster.profile";
const HARDENED: &str = r#""hardened""#;

fn etcds_user(master: &Host) -> String {
    master.sh(&format!("stat -c %U /proc/{}", master.property("etcd", "MainPID")))
}

/// The numbers of the controls that fail.
fn failing(site: &Site, status: i32) -> Vec<String> {
    let report = site.kpush("check --security --json").exits(status).json();
    let failed = report["controls"].as_array().into_iter().flatten().filter(|it| it["status"] == "fail");
    failed.map(|control| text(control, "/id").to_owned()).collect()
}

fn object(version: &str, kind: &str, (namespace, name): (&str, &str), spec: &Value) -> Value {
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name, "namespace": namespace }, "spec": spec })
}

/// The cluster stays hardened, so only the way back may follow this.
pub fn hardening_waits_for_a_clean_dry_run_and_passes_both_checks(site: &Site) {
    let (m1, kubectl) = (site.lab.host("m1"), site.kubectl());
    let mut privileged = web_server(site);
    privileged["containers"][0]["securityContext"] = json!({ "privileged": true });
    // No node has this label: what matters is that the pod exists.
    privileged["nodeSelector"] = json!({ "lab": "nowhere" });
    let mut restricted = web_server(site);
    restricted["securityContext"] =
        json!({ "runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": { "type": "RuntimeDefault" } });
    restricted["containers"][0]["securityContext"] =
        json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
    let idle = |spec: &Value| {
        let labels = json!({ "app": "idle" });
        let template = json!({ "metadata": { "labels": labels }, "spec": spec });
        let spec = json!({ "replicas": 0, "selector": { "matchLabels": labels }, "template": template });
        object("apps/v1", "Deployment", ("till", "idle"), &spec)
    };
    // What earlier scenarios have left must not block the switch.
    let earlier = "label namespaces --overwrite -l kubernetes.io/metadata.name!=kube-system";
    wait::until("they have a level", || {
        kubectl.attempt(&format!("{earlier} pod-security.kubernetes.io/enforce=privileged")).result()
    });
    for name in ["agents", "till"] {
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } }));
    }
    kubectl.apply(&object("v1", "Pod", ("agents", "root"), &privileged));
    kubectl.apply(&idle(&web_server(site)));

    site.inventory.set(PROFILE, HARDENED);
    let named = ["Pod agents/root: privileged", "till/idle: allowPrivilegeEscalation", "label namespace agents till "];
    site.kpush("up --yes").exits(1).says(&named);
    assert_eq!(etcds_user(m1), "root");

    kubectl.attempt("label namespace agents pod-security.kubernetes.io/enforce=privileged").exits(0);
    kubectl.apply(&idle(&restricted));
    site.kpush("up --yes").exits(0);
    assert_eq!(etcds_user(m1), "etcd");
    site.kpush("check").exits(0);
    assert_eq!(failing(site, 0), [""; 0]);

    let run = format!("run plain --image={} --dry-run=server -n", site.inventory.string("images.check"));
    kubectl.attempt(&format!("{run} till")).exits(1).says(&["violates PodSecurity"]);
    kubectl.attempt(&format!("{run} agents")).exits(0);
    let label = "label namespace kube-system pod-security.kubernetes.io/enforce=restricted --dry-run=server";
    let said = kubectl.attempt(label).exits(0).stderr;
    assert!(!said.contains("coredns"), "{said}");

    kubectl.attempt("create secret generic audited -n till --from-literal=marker-key=word").exits(0);
    let log = "/var/log/kubernetes/audit.log";
    wait::until("the Secret is in the log", || m1.attempt(&format!("grep secrets {log} | grep audited")).result());
    m1.sh(&format!("! grep -q marker-key {log}"));
    let anonymous =
        |path| m1.sh(&format!("curl -sk --http1.1 -o /dev/null -w '%{{http_code}}' https://127.0.0.1:6443{path}"));
    assert_eq!(["/readyz", "/version"].map(anonymous), ["200", "401"]);

    m1.sh("chmod 755 /var/lib/etcd && chmod 644 /etc/kubernetes/kubelet.yaml
        sed -i s/--bind-address=127.0.0.1/--bind-address=0.0.0.0/ /etc/systemd/system/kube-scheduler.service
        systemctl daemon-reload && systemctl restart kube-scheduler");
    assert_eq!(failing(site, 1), ["1.1.11", "1.4.2", "4.1.9"]);
    site.kpush("up --yes").exits(0);
    assert_eq!(failing(site, 0), [""; 0]);
    kubectl.attempt("delete namespace agents till --wait=false").exits(0);
    site.assert_converged("");
}

/// The API's own verdict is given for each kind of workload, although none has a pod.
fn every_kind_blocks(site: &Site) {
    let (kubectl, labels) = (site.kubectl(), json!({ "app": "idle" }));
    let template = json!({ "metadata": { "labels": labels }, "spec": web_server(site) });
    let set = json!({ "replicas": 0, "selector": { "matchLabels": labels }, "template": template });
    let (mut stateful, mut job) = (set.clone(), json!({ "suspend": true, "template": template }));
    // This mount names no volume, which only a StatefulSet allows.
    stateful["template"]["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Mi" } } });
    stateful["volumeClaimTemplates"] = json!([{ "metadata": { "name": "data" }, "spec": claim }]);
    job["template"]["spec"]["restartPolicy"] = json!("Never");
    let mut daemons = set.clone();
    daemons["template"]["spec"]["nodeSelector"] = json!({ "lab": "nowhere" });
    let workloads = [
        ("apps/v1", "StatefulSet", stateful),
        ("apps/v1", "DaemonSet", daemons),
        ("apps/v1", "ReplicaSet", set),
        ("v1", "ReplicationController", json!({ "replicas": 0, "template": template })),
        ("batch/v1", "CronJob", json!({ "suspend": true, "schedule": "@daily", "jobTemplate": { "spec": job } })),
        ("batch/v1", "Job", job),
    ];
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "kinds" } }));
    workloads.iter().for_each(|(version, kind, spec)| kubectl.apply(&object(version, kind, ("kinds", "idle"), spec)));
    let blockers = site.kpush("plan --json").exits(1).json()["blockers"].to_string();
    for (_, kind, _) in workloads {
        assert!(blockers.contains(&format!("\"{kind} kinds/idle: allowPrivilegeEscalation")), "{kind}: {blockers}");
    }
    kubectl.attempt("delete namespace kinds --wait=false").exits(0);
    wait::until("those and the dry run's namespace have gone", || {
        let names = kubectl.attempt("get namespaces -o name").result()?;
        if names.contains("kinds") || names.contains("kpush-dry-run") { Err(names) } else { Ok(()) }
    });
}

pub fn the_profile_is_restored_rebooted_left_and_undone(site: &Site) {
    let (m1, kubectl) = (site.lab.host("m1"), site.kubectl());
    let assert_is_roots = || {
        assert_eq!(etcds_user(m1), "root");
        assert_eq!(m1.sh("! getent passwd etcd && ! test -e /run/kpush-etcd && find /var/lib/etcd ! -user root"), "");
    };
    site.inventory.set(PROFILE, HARDENED);
    // Only root can read the original of a secret file.
    site.inventory.write("word", "marker");
    site.inventory.set("components.etcd.files.word", r#"{ path = "word", secret = true, flag = false }"#);
    site.kpush("up --yes").exits(0);
    let as_etcd =
        format!("nsenter -m -t {} setpriv --reuid etcd --regid etcd --clear-groups", m1.property("etcd", "MainPID"));
    assert_eq!(m1.sh(&format!("{as_etcd} cat /etc/kubernetes/files/etcd/word")), "marker");
    for key in ["ca.key", "etcd/ca.key"] {
        m1.attempt(&format!("{as_etcd} cat /etc/kubernetes/pki/{key}")).exits(1);
    }

    kubectl.attempt("create configmap kept -n default").exits(0);
    m1.sh("systemctl start kpush-etcd-backup.service");
    site.kpush("backup --unencrypted --out hardened.backup").exits(0);
    kubectl.attempt("delete configmap kept -n default").exits(0);
    site.kpush("restore hardened.backup --yes").exits(0);
    kubectl.attempt("get configmap kept -n default").exits(0);
    site.kpush("etcd defrag --yes").exits(0);
    site.kpush("certs renew --yes").exits(0);
    site.lab.call("reboot", &["m1"]);
    kubectl.await_cluster();
    wait::until("the cluster is healthy", || site.kpush("status").result());
    assert_eq!(etcds_user(m1), "etcd");

    // Each way, a switch that fails at etcd's gate is undone.
    let fail_to_switch = || {
        site.inventory.set("components.etcd.flags.no-such-flag", "1");
        site.kpush("up --yes --revert").exits(1).says(&["is back on what it had before"]);
        site.inventory.unset("components.etcd.flags.no-such-flag");
        wait::until("the data is there", || kubectl.get("configmap kept -n default"));
    };
    site.inventory.unset(PROFILE);
    site.inventory.unset("components.etcd.files.word");
    fail_to_switch();
    assert_eq!(etcds_user(m1), "etcd");
    site.kpush("up --yes --revert").exits(0);
    assert_is_roots();
    site.inventory.set(PROFILE, HARDENED);
    every_kind_blocks(site);
    fail_to_switch();
    assert_is_roots();

    site.inventory.unset(PROFILE);
    site.kpush("up --yes --revert").exits(0);
    kubectl.attempt("delete configmap kept -n default").exits(0);
    ["word", "hardened.backup"].into_iter().for_each(|name| site.inventory.remove(name));
    super::workload::exercise(site, "unrestricted");
    site.assert_converged("");
}

pub fn a_cluster_begins_hardened_and_is_reset(site: &Site) {
    site.inventory.set(PROFILE, HARDENED);
    site.install();
    assert_eq!(failing(site, 0), [""; 0]);
    site.assert_converged("");
    site.kpush("reset --yes").exits(0);
    for host in &site.lab.hosts {
        host.sh("! getent passwd etcd && ! test -e /var/lib/etcd && ! test -e /etc/kubernetes");
    }
}
