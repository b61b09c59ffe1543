//! Who is turned away. Each refusal is paired with a request that succeeds, to show that it is one.

use crate::harness::command::Outcome;
use crate::harness::lab::Host;
use crate::harness::site::Site;

const PKI: &str = "/etc/kubernetes/pki";

pub fn etcdctl(master: &Host, arguments: &str) -> Outcome {
    master.attempt(&format!(
        "cd {PKI}/etcd && ETCDCTL_API=3 etcdctl --endpoints https://127.0.0.1:2379 \
         --cacert ca.crt --cert healthcheck-client.crt --key healthcheck-client.key {arguments}"
    ))
}

pub fn kubelets_refuse_anonymous_clients(site: &Site) {
    let client = site.lab.host("w2");
    for host in &site.lab.hosts {
        let curl = format!("curl -sS --http1.1 --cacert {PKI}/ca.crt -o /dev/null -w '%{{http_code}}'");
        assert_eq!(client.sh(&format!("{curl} https://{}:10250/pods", host.node_ip)), "401", "on {}", host.name);
        assert_eq!(host.sh("ss -Hltn sport = 10255"), "", "the read-only port of {}", host.name);

        let pods = site.kubectl().attempt(&format!("get --raw /api/v1/nodes/{}/proxy/pods", host.name));
        assert_eq!(pods.exits(0).json()["kind"], "PodList");
    }
}

pub fn etcd_refuses_clients_without_its_certificates(site: &Site) {
    for master in site.lab.masters() {
        for (port, identity) in [(2379, "etcd/healthcheck-client"), (2380, "etcd/peer")] {
            let url = format!("https://{}:{port}/version", master.node_ip);
            let ask = |flags: &str| {
                master.attempt(&format!("cd {PKI} && curl -sS --http1.1 --cacert etcd/ca.crt {flags} {url}"))
            };
            let as_holder_of = |name: &str| {
                assert!(master.exists(&format!("{PKI}/{name}.key")), "{} has no {name}", master.name);
                ask(&format!("--cert {name}.crt --key {name}.key"))
            };
            assert!(as_holder_of(identity).text().contains("etcdserver"));
            // The second is a good client certificate, but from Kubernetes' authority.
            for refused in [ask(""), as_holder_of("apiserver-kubelet-client")] {
                assert!(refused.code != Some(0) && refused.stdout.is_empty(), "expected a refusal from {refused}");
            }
        }
    }
}

pub fn secrets_are_encrypted_in_etcd(site: &Site) {
    const MARKER: &str = "plain-as-a-pikestaff";
    let kubectl = site.kubectl();
    for kind in ["secret generic", "configmap"] {
        kubectl.attempt(&format!("create -n default {kind} marked --from-literal word={MARKER}")).exits(0);
    }
    let stored = |kind: &str| {
        etcdctl(site.lab.host("m1"), &format!("get --print-value-only /registry/{kind}/default/marked")).text()
    };
    assert!(stored("configmaps").contains(MARKER));
    let secret = stored("secrets");
    assert!(secret.starts_with("k8s:enc:") && !secret.contains(MARKER), "{secret:?}");

    // Every API server has the key.
    for master in site.lab.masters() {
        let read = "get -n default secret marked -o go-template={{.data.word|base64decode}}";
        assert_eq!(site.kubectl().through(master).attempt(read).text(), MARKER);
    }
    kubectl.attempt("delete -n default secret,configmap marked").exits(0);
}
