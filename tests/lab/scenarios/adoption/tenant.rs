//! What lives in a cluster before it is adopted, and must notice nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU32, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::super::workload::web_server;
use super::{MANIFESTS, nodes};
use crate::harness::arrivals::Arrivals;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::snapshot::set;
use crate::harness::wait;

const WORD: &str = "plain-as-a-pikestaff";
const ASK: &str = "while true; do timeout 10 wget -qO- http://shop.tenant.svc.cluster.local/ || echo FAILED $(date); usleep 500000; done";

pub struct Tenant {
    token: String,
    identity: BTreeMap<String, String>,
    manifests: Vec<Arrivals>,
}

impl Tenant {
    /// Starts a pod that serves on each Node, and one on the last that keeps asking them through DNS and a Service.
    pub fn move_in(site: &Site) -> Self {
        let kubectl = site.kubectl();
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "tenant" } }));
        let run = |name: &str, app: &str, node: &Host, mut spec: Value| {
            spec["nodeName"] = json!(node.name);
            let metadata = json!({ "name": name, "namespace": "tenant", "labels": { "app": app } });
            kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
        };
        let nodes = nodes(site);
        nodes.iter().for_each(|node| run(&format!("on-{}", node.name), "shop", node, web_server(site)));
        let spec = json!({ "selector": { "app": "shop" }, "ports": [{ "port": 80, "targetPort": 8080 }] });
        let metadata = json!({ "name": "shop", "namespace": "tenant" });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }));
        kubectl.await_pods("-n tenant");

        let last = nodes.last().expect("a Node");
        let fetch = format!("exec -n tenant on-{} -- timeout 5 wget -qO- http://shop/", last.name);
        wait::until("the Service answers", || kubectl.attempt(&fetch).result());
        let mut spec = web_server(site);
        spec["containers"][0]["command"][2] = json!(ASK);
        spec["containers"][0]["readinessProbe"] = Value::Null;
        run("customer", "customer", last, spec);
        kubectl.await_pods("-n tenant");

        kubectl.attempt(&format!("create -n tenant secret generic old --from-literal word={WORD}")).exits(0);
        Self {
            token: kubectl.attempt("create token -n tenant default --duration 24h").text(),
            identity: identity(site),
            manifests: site.lab.masters().map(|master| Arrivals::start(&site.lab, master, MANIFESTS)).collect(),
        }
    }

    /// Through every master: the old `admin.conf` and the old token work, Secrets that any master wrote can be read,
    /// and so can a log on every Node. Only a master's readiness is waited for.
    #[track_caller]
    pub fn assert_served(&self, site: &Site) {
        static ROUND: AtomicU32 = AtomicU32::new(0);
        let round = ROUND.fetch_add(1, Ordering::Relaxed);
        let masters = Vec::from_iter(site.lab.masters().map(|master| (master, site.kubectl().through(master))));
        for (master, kubectl) in &masters {
            wait::until(&format!("the API on {} is ready", master.name), || {
                kubectl.attempt("get --raw /readyz").result()
            });
            let name = format!("round-{round}-{}", master.name);
            kubectl.attempt(&format!("create -n tenant secret generic {name} --from-literal word={WORD}")).exits(0);
        }
        let nodes = nodes(site);
        for (master, kubectl) in &masters {
            let secrets = kubectl.list("secrets -n tenant").unwrap_or_else(|error| panic!("{error}"));
            assert!(secrets.len() > masters.len(), "{secrets:?}");
            assert!(secrets.iter().all(|secret| secret["data"]["word"] == BASE64_STANDARD.encode(WORD)), "{secrets:?}");
            for node in &nodes {
                let log = kubectl.attempt(&format!("logs -n tenant on-{}", node.name)).text();
                assert_eq!(log, format!("hello from on-{}", node.name));
            }
            let ask = |token: &str| {
                master.sh(&format!(
                    "curl -sS --cacert /etc/kubernetes/pki/ca.crt -o /dev/null -w '%{{http_code}}' \
                     -H 'Authorization: Bearer {token}' https://{}:6443/api",
                    master.address
                ))
            };
            assert_eq!([ask(&self.token), ask("forged")], ["200", "401"], "on {}", master.name);
        }
    }

    /// Ends the stay, once nothing has been replaced or restarted and each request has been answered.
    pub fn assert_undisturbed(self, site: &Site) {
        let kubectl = site.kubectl();
        kubectl.await_pods("-n tenant");
        self.assert_served(site);
        assert_eq!(identity(site), self.identity);

        let log = kubectl.attempt("logs -n tenant customer").text();
        let (answers, complaints): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.starts_with("on-"));
        assert!(answers.len() > 10 && complaints.is_empty(), "beside {} answers: {complaints:#?}", answers.len());
        print!("({} answers) ", answers.len());
        kubectl
            .attempt("exec -n tenant customer -- nslookup -type=a owner.kpush.test.")
            .exits(0)
            .prints(&["192.0.2.7"]);

        for arrivals in self.manifests {
            let expected = ["etcd.yaml", "kube-apiserver.yaml", "kube-controller-manager.yaml", "kube-scheduler.yaml"];
            // Those are of the package's reinstallation.
            let arrived =
                BTreeSet::from_iter(arrivals.finish().into_iter().filter(|it| !it.starts_with(".kubelet-keep")));
            assert_eq!(arrived, set(expected), "all that has ever come into {MANIFESTS}");
        }
        for name in ["old", "fresh"] {
            if name == "fresh" {
                kubectl.attempt(&format!("create -n tenant secret generic fresh --from-literal word={WORD}")).exits(0);
            }
            let stored = stored_secret(site.lab.host("m1"), name);
            assert!(stored.starts_with("k8s:enc:") && !stored.contains(WORD), "the Secret {name} is {stored:?}");
        }
        kubectl.attempt("delete namespace tenant --wait=false").exits(0);
    }
}

/// Asks a master's etcd with curl, since kubeadm's hosts have no etcdctl.
pub fn ask_etcd(master: &Host, path: &str, request: &Value) -> Result<Value, String> {
    let answer = master.attempt(&format!(
        "cd /etc/kubernetes/pki/etcd && curl -sS --fail --max-time 10 --cacert ca.crt --cert healthcheck-client.crt \
         --key healthcheck-client.key --data '{request}' https://127.0.0.1:2379/v3/{path}"
    ));
    serde_json::from_str(&answer.result()?).map_err(|error| error.to_string())
}

/// One of the tenant's Secrets, as etcd has it.
pub fn stored_secret(master: &Host, name: &str) -> String {
    let key = BASE64_STANDARD.encode(format!("/registry/secrets/tenant/{name}"));
    let answer = ask_etcd(master, "kv/range", &json!({ "key": key })).expect("etcd's answer");
    String::from_utf8_lossy(&BASE64_STANDARD.decode(text(&answer, "/kvs/0/value")).expect("base64")).into_owned()
}

/// All that an adoption must keep, by name.
fn identity(site: &Site) -> BTreeMap<String, String> {
    let (kubectl, mut kept) = (site.kubectl(), BTreeMap::new());
    let mut note = |name: String, object: &Value, pointers: &[&str]| {
        let values = pointers.iter().map(|at| object.pointer(at).unwrap_or_else(|| panic!("no {at} in {object}")));
        kept.insert(name, Vec::from_iter(values.map(Value::to_string)).join(" "));
    };
    for node in kubectl.list("nodes").expect("the Nodes") {
        assert!(node["spec"]["unschedulable"].is_null(), "{node}");
        let pointers = ["/metadata/uid", "/spec/podCIDRs", "/status/addresses", "/status/capacity/pods"];
        note(format!("node {}", text(&node, "/metadata/name")), &node, &pointers);
    }
    for pod in kubectl.list("pods -n tenant").expect("the pods") {
        let container = ["containerID", "restartCount", "state"].map(|it| format!("/status/containerStatuses/0/{it}"));
        let pointers = ["/metadata/uid", "/status/podIP", &container[0], &container[1], &container[2]];
        note(format!("pod {}", text(&pod, "/metadata/name")), &pod, &pointers);
    }
    note("the Corefile".to_owned(), &kubectl.get("-n kube-system configmap coredns").expect("it"), &["/data/Corefile"]);
    note(
        "the DNS address".to_owned(),
        &kubectl.get("-n kube-system service kube-dns").expect("it"),
        &["/spec/clusterIP"],
    );
    let discovery = kubectl.attempt("get --raw /.well-known/openid-configuration").exits(0).json();
    note("the issuer".to_owned(), &discovery, &["/issuer"]);
    let members = ask_etcd(site.lab.host("m1"), "cluster/member/list", &json!({})).expect("etcd's members");
    note("etcd".to_owned(), &members, &["/header/cluster_id"]);
    for member in members["members"].as_array().expect("a list") {
        note(format!("member {}", text(member, "/name")), member, &["/ID", "/peerURLs"]);
    }

    // Keys are compared by their public halves, as kpush may write them in another format.
    let keys = "cd /etc/kubernetes/pki; for name in ca etcd/ca front-proxy-ca; do openssl x509 -in $name.crt; done; \
                openssl pkey -in sa.key -pubout";
    let keys = BTreeSet::from_iter(site.lab.masters().map(|master| master.sh(keys)));
    kept.insert("the authorities".to_owned(), format!("{keys:?}"));
    for node in nodes(site) {
        kept.insert(format!("the network of {}", node.name), node.sh("cat /etc/cni/net.d/*; ip route | grep via"));
    }
    kept
}
