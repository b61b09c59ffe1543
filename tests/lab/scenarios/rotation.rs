//! Every key is replaced while a pod's token is used to write Secrets, and a client outside writes with its kubeconfig.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::released::RELEASE;
use super::workload;
use crate::harness::background::Background;
use crate::harness::kubectl::text;
use crate::harness::lab::{Host, script};
use crate::harness::site::Site;
use crate::harness::wait;

/// Starts a pod on w1, and a client there that uses its token.
fn client(site: &Site, name: &str) -> Background {
    let (kubectl, mut spec) = (site.kubectl(), workload::web_server(site));
    spec["nodeName"] = json!("w1");
    let metadata = json!({ "name": name, "namespace": "rotation", "labels": { "app": name } });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
    let pods = kubectl.await_pods(&format!("-n rotation -l app={name}"));
    let mut command = site.lab.host("w1").command(3600, include_str!("rotation.sh"));
    Background::start(command.arg(text(&pods[0], "/metadata/uid")))
}

/// Starts a client at the operator's seat, which uses the lab's kubeconfig.
fn outside_client(site: &Site) -> Background {
    let mut command = site.lab.operator(3600, &site.home, "bash");
    command.args(["-c", include_str!("rotation_outside.sh"), "client"]).arg(site.kubectl().program);
    command.arg(site.lab.folder.join("kubeconfig")).args(site.lab.masters().map(|master| master.address.to_string()));
    Background::start(&mut command)
}

/// Ends the client. None of its requests may have failed, and every master must have all that it wrote.
fn check(site: &Site, client: Background) {
    let written = client.finish();
    assert!(!written.is_empty() && !written.contains("FAILED"), "{written}");
    for master in site.lab.masters() {
        let stored = site.kubectl().through(master).list("secrets,configmaps -n rotation").expect("the writes");
        let is_stored = |name: &&str| stored.iter().any(|secret| text(secret, "/metadata/name") == *name);
        assert_eq!(written.lines().find(|name| !is_stored(name)), None, "on {}", master.name);
    }
    print!("({} writes) ", written.lines().count());
}

/// The names of the keys under which etcd holds values.
fn keys_in_etcd(site: &Site) -> String {
    let listed = site.lab.host("m1").sh(
        "cd /etc/kubernetes/pki/etcd; etcdctl --cacert ca.crt --cert healthcheck-client.crt --key healthcheck-client.key \
         --endpoints https://127.0.0.1:2379 get --prefix /registry | grep -ao '^k8s:enc:secretbox:v1:key[0-9]*' | sort -u",
    );
    listed.trim().replace("k8s:enc:secretbox:v1:", "")
}

/// Each API server's HTTP status for a request with this token.
fn answers(site: &Site, token: &str) -> String {
    let ask = format!(
        "curl -s -o /dev/null -w '%{{http_code}}' --cacert /etc/kubernetes/pki/ca.crt \
         -H 'authorization: Bearer {token}' https://127.0.0.1:6443/api"
    );
    Vec::from_iter(site.lab.masters().map(|master| master.sh(&ask).trim().to_owned())).join(" ")
}

/// Runs `command` until m1's record has this stage, and kills it.
fn kill_in(site: &Site, command: &str, stage: &str) {
    let mut run = site.kpush_in_background(&format!("{command} --yes --lock-timeout 2m"));
    let is_reached = format!("grep -q '\"stage\": \"{stage}\"' /var/lib/kpush/record.json");
    while site.lab.host("m1").attempt(&is_reached).code != Some(0) {
        run.assert_running();
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    run.kill();
}

/// Gives the lab's kubeconfig a new credential, as people do during the pause.
fn merge_kubeconfig(site: &Site) {
    site.kpush(&format!("kubeconfig --merge {}", site.lab.folder.join("kubeconfig").display())).exits(0);
}

/// Keeps the masters' own client certificates of today, and returns a test that each server refuses them.
fn keep_credentials(site: &Site) -> impl Fn() {
    site.lab.masters().for_each(|master| drop(master.sh("cp -a /etc/kubernetes/pki /run/old-pki")));
    let answers = |master: &Host| {
        master.sh(&format!(
            "cd /run/old-pki; ask() {{ curl -ks --http1.1 -o /dev/null -w '%{{http_code}} ' --cert $1.crt --key $1.key \
             -H 'X-Remote-User: me' -H 'X-Remote-Group: system:masters' https://$2 || true; }}; \
             ask admin 127.0.0.1:6443/api; ask front-proxy-client 127.0.0.1:6443/api; ask admin {}:10250/pods; \
             ask etcd/healthcheck-client 127.0.0.1:2379/version",
            master.address
        ))
    };
    site.lab.masters().for_each(|master| assert_eq!(answers(master).trim(), "200 200 200 200"));
    move || {
        for master in site.lab.masters() {
            assert_eq!(answers(master).trim(), "401 401 401 000");
            master.sh("rm -r /run/old-pki");
        }
        let lists = ["extension-apiserver-authentication", "kube-root-ca.crt"].into_iter().zip(["2", "1"]);
        for (name, count) in lists {
            wait::until_equal(&format!("{name} has only new authorities"), count, || {
                let list = site.kubectl().get(&format!("configmap -n kube-system {name}"))?;
                Ok(list["data"].to_string().matches("BEGIN CERTIFICATE").count().to_string())
            });
        }
    }
}

pub fn the_authorities_are_replaced(site: &Site) {
    let assert_refused = keep_credentials(site);
    site.kpush("rotate authority --yes").exits(0).says(&["Pod kube-system/coredns-", "--restart-pods"]);
    assert_eq!(site.kpush("status --json").json()["rotation"]["stage"], "wait");
    merge_kubeconfig(site);
    site.kpush("rotate authority --finish --yes").exits(1).says(&["Pod kube-system/coredns-", "--ignore-pods"]);
    site.kpush("rotate authority --finish --restart-pods --ignore-pods --yes").exits(0);
    assert_refused();
    let listed = site.kpush("credentials --json").json();
    let count =
        |state| listed["credentials"].as_array().into_iter().flatten().filter(|it| it["state"] == state).count();
    assert!(count("valid") == 1 && count("void") > 0, "{listed}");
    site.kubectl().await_cluster();
    site.assert_converged("");
}

/// The same with a kill in every stage, and with an `up` in the middle.
fn replace_authorities_with_kills(site: &Site) {
    let assert_refused = keep_credentials(site);
    kill_in(site, "rotate authority", "trust");
    kill_in(site, "rotate authority --restart-pods", "wait");
    site.kpush("rotate authority --restart-pods --yes --lock-timeout 2m").exits(0).says(&["Pod rotation/late"]);
    merge_kubeconfig(site);
    // The client that has this pod's token reads the host's bundle for each request.
    kill_in(site, "rotate authority --finish --ignore-pods", "switch");
    site.kpush("up --yes --lock-timeout 2m").exits(0);
    kill_in(site, "rotate authority --finish", "drop");
    site.kpush("rotate authority --finish --yes --lock-timeout 2m").exits(0);
    assert_refused();
    site.kpush("check").exits(0);
}

fn secret(name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (json!("v1"), json!("Secret"));
    (fields["metadata"]["name"], fields["metadata"]["namespace"]) = (json!(name), json!("rotation"));
    fields
}

pub fn keys_rotate_under_load_and_an_earlier_backup_restores(site: &Site) {
    let kubectl = site.kubectl();
    kubectl.attempt("create namespace rotation").exits(0);
    kubectl
        .attempt("create rolebinding edit -n rotation --clusterrole admin --serviceaccount rotation:default")
        .exits(0);
    kubectl.apply(&secret("first", json!({ "immutable": true, "stringData": { "word": "kept" } })));
    let first = kubectl.get("secret -n rotation first").expect("the Secret");
    let (early, outside) = (client(site, "early"), outside_client(site));
    let annotations = json!({ "kubernetes.io/service-account.name": "default" });
    let fields = json!({ "type": "kubernetes.io/service-account-token", "metadata": { "annotations": annotations } });
    kubectl.apply(&secret("forever", fields));
    let old_token = kubectl.attempt("create token -n rotation default --duration 2h").text();
    site.kpush("backup --out ../unrotated.backup --unencrypted").exits(0);

    for stage in ["trust", "switch", "drop"] {
        kill_in(site, "rotate encryption-key", stage);
    }
    site.kpush("rotate encryption-key --yes --lock-timeout 2m").exits(0);
    assert_eq!(keys_in_etcd(site), "key2");
    let mut rewritten = kubectl.get("secret -n rotation first").expect("the Secret");
    rewritten["metadata"]["resourceVersion"] = first["metadata"]["resourceVersion"].clone();
    assert_eq!(rewritten, first);

    for stage in ["trust", "switch"] {
        kill_in(site, "rotate service-account-key", stage);
    }
    let holders = ["Pod rotation/early", "Secret rotation/forever"];
    site.kpush("rotate service-account-key --yes --lock-timeout 2m").exits(0).says(&holders);
    assert_eq!(site.kpush("status --json").json()["rotation"]["stage"], "wait");
    site.kpush("rotate service-account-key --finish --yes").exits(1).says(&holders).says(&["--invalidate-tokens"]);
    assert_eq!(answers(site, &old_token), "200 200 200");

    // New pods have new tokens, which spares the wait for the kubelets to renew them.
    let late = client(site, "late");
    check(site, early);
    kubectl.attempt("delete pod -n rotation early").exits(0);
    kubectl.attempt_slowly("delete pods -n kube-system --all").exits(0);
    kubectl.attempt(r#"patch secret -n rotation forever -p {"data":{"token":null}}"#).exits(0);
    kill_in(site, "rotate service-account-key --finish", "drop");
    site.kpush("rotate service-account-key --finish --yes --lock-timeout 2m").exits(0);
    replace_authorities_with_kills(site);
    check(site, late);
    check(site, outside);
    assert_eq!(answers(site, &old_token), "401 401 401");
    let renewed = kubectl.attempt("get secret -n rotation forever -o go-template={{.data.token|base64decode}}").text();
    assert_eq!(answers(site, &renewed), "200 200 200");
    site.assert_converged("");
    let release = PathBuf::from(script(&["released", RELEASE]).text());
    // The release does not know these keys of the inventory.
    let inventory = site.inventory.text();
    ["network.policy", "artifacts.crictl"].into_iter().for_each(|key| site.inventory.unset(key));
    let refusal = site.kpush_at(&release, "up --yes");
    site.inventory.write("kpush.toml", &inventory);
    refusal.exits(1).says(&["use the newer kpush"]);

    site.kpush("restore ../unrotated.backup --yes").exits(1).says(&["--old-keys"]);
    site.kpush("restore ../unrotated.backup --yes --old-keys").exits(0);
    assert_eq!(keys_in_etcd(site), "key1");
    merge_kubeconfig(site);
    assert_eq!(kubectl.get("secret -n rotation first").expect("the Secret")["data"], first["data"]);
    wait::until_equal("the old token works again", "200 200 200", || Ok(answers(site, &old_token)));
    kubectl.attempt("delete namespace rotation --wait=false").exits(0);
    kubectl.await_cluster();
    site.assert_converged("");
}
