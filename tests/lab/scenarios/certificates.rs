//! Certificates run out, renew themselves and prove things. Hosts cannot set the clock, so theirs are signed again.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::growth::{assert_pods_reach, entries};
use super::workload;
use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

const PKI: &str = "/etc/kubernetes/pki";
const ROTATED: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const DAY: i64 = 24 * 60 * 60;

fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// `leaves` are paths or patterns from the PKI folder.
fn end_at(site: &Site, host: &Host, leaves: &str, end: i64) {
    let authorities = site.lab.host("m1").sh(&format!("cd {PKI} && tar c ca.* etcd/ca.* front-proxy-ca.* | base64"));
    host.write("/run/authorities", &authorities);
    host.sh(&format!("leaves='{leaves}' end={end}\n{}", include_str!("expire.sh")));
}

/// The hosts' certificates, from a `kpush certs` that must end with this status.
fn leaves(site: &Site, status: i32) -> Vec<Value> {
    let all = site.kpush("certs --json").exits(status).json()["certificates"].as_array().cloned().expect("a list");
    all.into_iter().filter(|certificate| !certificate["host"].is_null()).collect()
}

fn days_left(leaf: &Value) -> i64 {
    leaf["days_left"].as_i64().expect("days")
}

/// What the host is told when it posts `object` with its kubelet's certificate.
fn post_as_kubelet(site: &Site, host: &Host, path: &str, object: &Value) -> Outcome {
    host.write("/run/object.json", &object.to_string());
    host.attempt(&format!(
        "curl -sS --fail-with-body --cacert {PKI}/ca.crt --cert {ROTATED} -H 'content-type: application/json' \
         --data @/run/object.json 'https://{}:6443{path}'",
        site.lab.host("m1").node_ip
    ))
}

/// Has `host` ask for a kubelet's client certificate with this subject, under its own key.
fn request(site: &Site, host: &Host, name: &str, subject: &str) -> Outcome {
    let request = host.sh(&format!("openssl req -new -key {PKI}/kubelet.key -subj {subject}"));
    let spec = json!({
        "request": STANDARD.encode(request),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    });
    let object = json!({ "metadata": { "name": name }, "spec": spec });
    post_as_kubelet(site, host, "/apis/certificates.k8s.io/v1/certificatesigningrequests", &object)
}

pub fn short_certificates_run_out_and_pods_still_run(site: &Site) {
    let (kubectl, end) = (site.kubectl(), now() + 60);
    for host in &site.lab.hosts {
        let short = host.sh(&format!(
            "cd {PKI} && for leaf in $(find * -name '*.crt' | sort); do
               openssl x509 -in $leaf -checkend {} >/dev/null || echo -n \"$leaf \"
             done",
            9 * 365 * DAY
        ));
        assert_eq!(short, if host.is_master() { "admin.crt kubelet-client.crt" } else { "kubelet-client.crt" });
        end_at(site, host, &short, end);
        host.sh("systemctl restart kubelet");
    }
    let master = site.lab.host("m1");
    wait::until("admin.conf has run out", || {
        master
            .attempt("[[ $(kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes 2>&1) == *'logged in'* ]]")
            .result()
    });
    // A connection from before the end would outlive its certificate.
    master.restart_api_server();
    wait::until("the API is back", || kubectl.attempt("get --raw /readyz").result());
    workload::exercise(site, "untouched");

    let (ended, valid): (Vec<_>, Vec<_>) = leaves(site, 4).into_iter().partition(|leaf| days_left(leaf) < 0);
    assert_eq!(Vec::from_iter(ended.iter().map(|leaf| text(leaf, "/path"))), [format!("{PKI}/admin.crt")]);
    assert_eq!(valid.iter().filter(|leaf| leaf["path"] == ROTATED && days_left(leaf) > 360).count(), 3);
    let status = site.kpush("status --json").exits(4).json();
    assert!(status["api_answers"] == true && text(&status, "/hosts/0/problems/0").contains("admin.crt"), "{status}");

    // This one is off when its certificate ends. The others are restarted, and gated, on the ones that they got.
    let away = site.lab.host("w2");
    away.sh("systemctl stop kubelet");
    end_at(site, away, ROTATED, now() - DAY);
    away.sh("systemctl start kubelet");
    let written = site.plan("").changes().into_iter().filter(|change| change.contains(" write "));
    let admin = [format!("m1 write {PKI}/admin.crt"), "m1 write /etc/kubernetes/admin.conf".to_owned()];
    let expected = admin.into_iter().chain([format!("w2 write {PKI}/kubelet-client.crt")]);
    assert_eq!(BTreeSet::from_iter(written), BTreeSet::from_iter(expected));
    site.kpush("up --yes").exits(0);
    master.sh("kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes");
    assert!(leaves(site, 0).iter().all(|leaf| days_left(leaf) > 360));
    kubectl.await_gone("-n untouched");
    kubectl.await_cluster();
    site.assert_converged("");
}

/// etcd is left running, as it would be: its peers' connections last, and none can be made anew.
pub fn expired_certificates_are_renewed(site: &Site) {
    assert_eq!(leaves(site, 0).len(), 3 * 14 + 3);
    let hosts = site.lab.hosts.iter().filter(|host| site.inventory.lists(host));
    for host in hosts.clone() {
        end_at(site, host, &format!("*.crt etcd/*.crt {ROTATED}"), now() - DAY);
    }
    for host in hosts {
        host.sh("systemctl kill --signal KILL 'kube*.service'");
    }
    assert!(leaves(site, 4).iter().all(|leaf| days_left(leaf) < 0));
    assert_ne!(site.kubectl().attempt("--request-timeout 2s get nodes").code, Some(0));
    let status = site.kpush("status --json").exits(4).json();
    assert!(status["api_answers"] == false && text(&status, "/warnings/0").contains("kpush certs renew"), "{status}");

    // With no source for any artifact.
    let inventory = site.inventory.text();
    site.inventory.set("artifacts.kubernetes", r#"{ path = "gone" }"#);
    site.kpush("certs renew --yes").exits(0);
    site.inventory.write("kpush.toml", &inventory);
    assert!(leaves(site, 0).iter().all(|leaf| days_left(leaf) >= 364));
    site.kubectl().await_cluster();
    assert_pods_reach(site, &["w1"], "m1");
    site.assert_converged("");
}

/// A serving certificate for the worker's key, as a restore at `epoch` gives one to the host at `address`.
fn statement(site: &Site, worker: &Host, epoch: i64, address: &str) -> String {
    let names = [worker.node_ip.clone(), format!("{epoch}.{address}._restored.invalid")];
    let mut parameters = CertificateParams::new(names).expect("names");
    parameters.distinguished_name.push(DnType::OrganizationalUnitName, format!("kpush-epoch-{epoch}"));
    parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    let master = site.lab.host("m1");
    let key = |host: &Host, name: &str| KeyPair::from_pem(&host.sh(&format!("cat {PKI}/{name}.key"))).expect("a key");
    let issuer =
        Issuer::from_ca_cert_pem(&master.sh(&format!("cat {PKI}/ca.crt")), key(master, "ca")).expect("an issuer");
    parameters.signed_by(&key(worker, "kubelet"), &issuer).expect("a certificate").pem()
}

/// Whether the master's check stops it while a stand-in for the worker's kubelet serves this certificate.
/// The stand-in also claims a later epoch in a header and in the body. A master that was stopped is started again.
fn fences(site: &Site, worker: &Host, certificate: &str) -> bool {
    let master = site.lab.host("m1");
    worker.write("/run/stand-in.crt", &format!("{certificate}\n"));
    worker.write("/run/healthz", "HTTP/1.0 200 OK\r\nX-Word: kpush-epoch-9999999999\r\n\r\nkpush-epoch-9999999999\n");
    worker.sh(&format!(
        "systemd-run --quiet --collect --unit stand-in --working-directory /run \
         openssl s_server -HTTP -accept {}:10250 -cert stand-in.crt -key {PKI}/kubelet.key",
        worker.node_ip
    ));
    wait::until_equal("the stand-in answers", "kpush-epoch-9999999999", || {
        master.attempt(&format!("curl -sS --insecure https://{}:10250/healthz", worker.node_ip)).result()
    });
    let said = master.sh("/usr/local/libexec/kpush/check-epoch.sh");
    worker.sh("systemctl stop stand-in");
    let stopped = said.contains("restored without this master");
    assert_eq!(master.sh("systemctl is-enabled etcd || true"), if stopped { "disabled" } else { "enabled" });
    if stopped {
        let units = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy";
        master.sh(&format!("systemctl stop {units} && systemctl enable --now {units}"));
    }
    stopped
}

pub fn only_the_authority_can_fence_a_master(site: &Site) {
    let (kubectl, worker, later) = (site.kubectl(), site.lab.host("w1"), now() + DAY);
    request(site, worker, "other", "/O=system:nodes/CN=system:node:w2").exits(22).says(&["403"]);
    request(site, worker, "own", &format!("/O=system:nodes/OU=kpush-epoch-{later}/CN=system:node:w1")).exits(0);
    let requested = wait::until("a kubelet's request for itself is signed", || {
        let encoded = kubectl.attempt("get csr own -o jsonpath={.status.certificate}").result()?;
        let pem = STANDARD.decode(encoded).ok().filter(|pem| !pem.is_empty()).ok_or("it has no certificate")?;
        Ok(String::from_utf8_lossy(&pem).into_owned())
    });

    worker.sh("systemctl stop kubelet");
    let refused = [
        ("its own certificate", worker.sh(&format!("cat {PKI}/kubelet.crt"))),
        ("one that it asked for", requested),
        ("one from a rehearsal on another host", statement(site, worker, later, "198.51.100.99")),
        ("one from a rehearsal on this host, before it joined", statement(site, worker, now() - DAY, &worker.node_ip)),
    ];
    for (what, certificate) in refused {
        assert!(!fences(site, worker, &certificate), "the worker stopped the master with {what}");
    }
    assert!(fences(site, worker, &statement(site, worker, later, &worker.node_ip)));

    worker.sh("systemctl start kubelet");
    wait::until("the cluster is healthy", || site.kpush("status").result());
    kubectl.attempt("delete csr own").exits(0);
    kubectl.await_cluster();
    site.assert_converged("");
}

pub fn a_removed_node_cannot_come_back_by_itself(site: &Site) {
    let (kubectl, gone) = (site.kubectl(), site.lab.host("w2"));
    let inventory = site.inventory.text();
    site.lab.call("off", &["w2"]);
    wait::until_equal("its Node is no longer Ready", "Unknown", || {
        kubectl.attempt(r#"get node w2 -o jsonpath={.status.conditions[?(@.type=="Ready")].status}"#).result()
    });
    site.kpush("remove-node w2 --dead --yes").exits(0);
    site.lab.call("on", &["w2"]);
    wait::until("its kubelet is turned away", || {
        gone.attempt("grep -q 'was removed from the cluster' <<<\"$(journalctl -b -u kubelet)\"").result()
    });
    kubectl.attempt("get node w2").exits(1).says(&["NotFound"]);
    let renewal = request(site, gone, "renewal", "/O=system:nodes/CN=system:node:w2").exits(22);
    assert!(renewal.stdout.contains("was removed from the cluster"), "{renewal}");
    site.assert_converged("");

    site.kpush(&format!("add-node {} --pool web --yes", entries(site, &["w2"]))).exits(0);
    site.inventory.write("kpush.toml", &inventory);
    kubectl.await_cluster();
    site.assert_converged("");
}
