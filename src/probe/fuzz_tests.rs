//! Fuzzes the parsers of what a host says of itself and of the cluster. JSON in a sample is on one line, so that the
//! damage can find it.

use std::collections::BTreeSet;

use memchr::memmem;
use serde_json::{Value, json};

use super::blocks::block_in;
use super::cluster::{ClusterState, Readiness};
use super::health::{Check, HealthRequest, NodeAt};
use super::objects::{self, Objects};
use super::releases::{self, DIGEST_LABEL};
use super::search::{RelatedObjects, Search};
use super::workloads::Workloads;
use super::{Request, TEXT_LIMIT, markers};
use crate::fuzz_tests::{Damage, Verdict, assert_in_proportion, fuzz};
use crate::inventory::Taint;
use crate::names::Digest;

const HOSTS: &str =
    "127.0.0.1 localhost\n# BEGIN kpush hosts\n198.51.100.11 m1\n198.51.100.21 w1\n# END kpush hosts\n::1 ip6\n";
const STAMP: &str = include_str!("../commands/tests/format-1/stamp.json");

fn node() -> Value {
    let owned = json!({ "labels": { "tier": "web" }, "taints": [{ "key": "gpu", "effect": "NoSchedule" }] });
    json!({
        "metadata": {
            "name": "m1", "resourceVersion": "812", "labels": { "tier": "web" },
            "annotations": { "kpush/owned": owned.to_string(), "kpush/cordoned": "true" },
        },
        "spec": { "podCIDR": "10.244.0.0/24", "unschedulable": true, "taints": owned["taints"] },
        "status": { "conditions": [
            { "type": "NetworkUnavailable", "status": "False" },
            { "type": "Ready", "status": "True", "message": "ready", "lastHeartbeatTime": "2026-12-01T02:00:00Z" },
        ] },
    })
}

fn members() -> Value {
    json!({ "members": [
        { "ID": 10_276_657_743_932_975_437_u64, "name": "m1", "peerURLs": ["https://198.51.100.11:2380"] },
        { "ID": 2, "peerURLs": ["https://198.51.100.12:2380"], "isLearner": true },
    ] })
}

fn etcd_status() -> Value {
    let header = json!({ "cluster_id": 14_841_639_068_965_178_418_u64, "revision": 81234 });
    json!([{ "Status": { "header": header, "leader": 2, "errors": ["memberID:2 alarm:NOSPACE "] } }])
}

/// A list of objects that kpush has applied, of the kinds whose readiness it judges.
fn own_objects() -> Value {
    let object = |version: &str, kind: &str, mut object: Value| {
        (object["apiVersion"], object["kind"]) = (json!(version), json!(kind));
        object["metadata"] = json!({ "name": "coredns", "namespace": "kube-system", "generation": 2, "uid": kind });
        objects::mark(&mut object, "coredns");
        object
    };
    let status = json!({ "observedGeneration": 2, "replicas": 3, "updatedReplicas": 1, "availableReplicas": 2 });
    json!({ "kind": "List", "items": [
        object("apps/v1", "Deployment", json!({ "spec": { "replicas": 2 }, "status": status })),
        object("extensions/v1beta1", "DaemonSet", json!({ "status": { "desiredNumberScheduled": 4 } })),
        object("v1", "ConfigMap", json!({ "data": { "Corefile": ".:53 {\n}\n" } })),
        object("apiregistration.k8s.io/v1", "APIService", json!({ "status": { "conditions": [{ "type": "Available" }] } })),
    ] })
}

fn health_request() -> HealthRequest {
    HealthRequest {
        units: ["etcd.service", "kubelet.service"].map(str::to_owned).into(),
        checks: [Check::Etcd, Check::Balancer].into(),
        node: Some(NodeAt { name: "m1".parse().unwrap(), server: String::new(), wanted: Readiness::Ready }),
    }
}

fn health_reply() -> String {
    let (digest, node) = (Digest::of("etcd"), node());
    format!(
        "\n@@units\nId=etcd.service\nActiveState=active\nSubState=running\nUnitFileState=enabled\nNRestarts=2\nMainPID=7\n\
         InvocationID=5f0c\nExecMainStartTimestamp=Tue 2026-12-01 02:00:00 UTC\n\nId=kubelet.service\nActiveState=failed\n\
         \n@@running\n7 {digest}\n\n@@boot\n0b6c5d1e\n\n@@checks\n1 7 connection refused\n0 0 \n\
         \n@@node\n{node}\n\n@@lease\n{{\"spec\":{{\"renewTime\":\"2026-12-01T02:00:00.000000Z\"}}}}\n"
    )
}

/// The sections of a master's answer to the probe, up to its list of files.
fn probe_head() -> String {
    let (digest, members, status, health) = (Digest::of("etcd"), members(), etcd_status(), health_reply());
    format!(
        "\n@@lease-of-kpush\n5f0c live ops@laptop since noon\n\
         \n@@facts\nhostname m1\narch x86_64\nsystemd 252 (252.38-1)\nmemory 2014256\npackages apt-get\ncgroup2 \nmtu:eth0 1450\n\
         \n@@resolvers\n/etc/resolv.conf 127.0.0.53\n/run/systemd/resolve/resolv.conf 192.0.2.53 fe80::1%2\n\
         \n@@routes\neth0\t00000000\t016433C6\t0003\t0\t0\t0\t00000000\neth0\t006433C6\t00000000\t0001\t0\t0\t0\t00FFFFFF\n\
         \n@@addresses\n  |-- 198.51.100.11\n     /32 host LOCAL\n\n@@swaps\nFilename Type\n/swap file\n\
         \n@@conditions\nclock 1800000000\nboot 0b6c\ndisk 1000 9000 4096 /var/lib\ncontrollers cpu memory\nfirewall ufw\n\
         trusts 10.0.0.0/8\nselinux:enforce 1\nbridge 4: cni0 inet 10.244.0.1/24\ncontainerd-folder root /srv\n\
         \n@@listeners\ntcp 2379 0100007F LISTEN users:((\"etcd\",pid=7,fd=3))\nudp 8472 0000000000000000FFFF00000100007F \n\
         \n@@commands\niptables\n\n@@packages\ninstalled conntrack\n\n@@modules\noverlay\n\
         \n@@sysctls\n==> net/ipv4/ip_forward <==\n1\n\n@@store\n 12 {digest}\n\n@@programs\n81ed {digest} 12 /usr/local/bin/etcd\n\
         \n@@drop-ins\nfile etcd.service /etc/systemd/system/etcd.service.d/a.conf\nsets ProtectSystem\n\
         \n@@etcd-status\n{status}\n\n@@etcd-members\n{members}\n\n@@etcd-written\n1800000000\n{health}"
    )
}

/// An answer to the probe. If only a file is damaged, its size in the list follows, so that its content is parsed.
fn probe_reply(damage: &Damage) -> Vec<u8> {
    let mut files = [("/etc/hosts", HOSTS), ("/var/lib/kpush/stamps/agent.json", STAMP)]
        .map(|(path, text)| (path, Vec::from(text)));
    let victim = files.get_mut(damage.choose(0, 8)).map(|(_, content)| *content = damage.apply(&content));
    let list =
        String::from_iter(files.iter().map(|(path, content)| format!("81a4 root:root {} {path}\n", content.len())));
    let unread = "41c0 etcd:etcd 4096 /var/lib/etcd/member/wal\n8180 root:root 4194305 /var/lib/kpush/large\n";
    let head = format!("{}\n@@files\n{list}{unread}\n@@contents\n", probe_head());
    let reply = [head.as_bytes(), &files[0].1, &files[1].1].concat();
    if victim.is_some() { reply } else { damage.apply(reply) }
}

#[test]
fn fuzz_replies_to_the_probe() {
    let blocks = [("/etc/hosts".to_owned(), "hosts".to_owned())].into();
    let request =
        Request { health: health_request(), blocks, files: ["/etc/hosts".to_owned()].into(), ..Request::default() };
    fuzz(1500, probe_reply, move |input| {
        let result = request.parse(input);
        if let Ok(state) = &result {
            assert_in_proportion(state, input);
            let contents = &input[memmem::find(input, b"\n@@contents\n").unwrap()..];
            let files = Vec::from_iter(state.files.values().filter_map(|file| file.content.as_deref()));
            assert!(files.iter().all(|file| file.len() <= TEXT_LIMIT && memmem::find(contents, file).is_some()));
            assert!(files.iter().map(|file| file.len()).sum::<usize>() < contents.len());
            assert!(state.files.values().all(|file| file.mode <= 0o7777));
            assert!(state.facts.addresses.iter().all(|address| !address.is_loopback()));
        }
        Verdict::of(&result)
    });
}

#[test]
fn fuzz_replies_about_health() {
    let (request, sample) = (health_request(), health_reply());
    fuzz(
        3000,
        move |damage| damage.apply(&sample),
        move |input| {
            let result = request.parse(input);
            if let Ok(health) = &result {
                assert_in_proportion(health, input);
                assert!(health.units.keys().eq(&request.units) && health.node.is_some());
                // A check passes only on the host's word, and never for want of an answer.
                for (number, check) in request.checks.iter().enumerate() {
                    assert!(
                        !health.passes(check) || memmem::find(input, format!("\n{number} 0 ").as_bytes()).is_some()
                    );
                }
            }
            Verdict::of(&result)
        },
    );
}

#[test]
fn fuzz_blocks_in_shared_files() {
    fuzz(
        8000,
        |damage| damage.apply(HOSTS),
        |input| {
            let [begin, end] = markers("hosts");
            let text = String::from_utf8_lossy(input);
            let (mut open, mut expected) = (None, None);
            for line in text.split('\n') {
                if line == begin {
                    open = Some(String::new());
                } else if line == end && open.is_some() {
                    expected = open;
                    break;
                } else if let Some(block) = &mut open {
                    block.extend([line, "\n"]);
                }
            }
            assert_eq!(block_in(input, "hosts").as_deref(), expected.as_deref());
            Verdict::accepted_if(expected.is_some())
        },
    );
}

/// Asserts that each object is filed under its own name, and that kpush's other questions about it get an answer.
fn assert_usable(found: &Objects, input: &[u8]) {
    assert_in_proportion(found, input);
    for (name, object) in found {
        assert_eq!(name.find(found), Some(object));
        assert!(object.body["metadata"]["deletionTimestamp"].is_null());
        assert!(!object.is_edited_corefile() || name.kind == "ConfigMap");
        assert!(!object.is_broken_dns() || object.unready.is_some());
    }
}

#[test]
fn fuzz_replies_about_the_cluster() {
    let (members, status, nodes, objects) = (members(), etcd_status(), json!({ "items": [node()] }), own_objects());
    let sample = format!(
        "\n@@members\n{members}\n\n@@leader\n{status}\n\n@@nodes\n{nodes}\n\n@@objects\n{objects}\n\n@@complete\nyes\n"
    );
    fuzz(
        1000,
        move |damage| damage.apply(&sample),
        |input| {
            let (state, _) = ClusterState::parse(&Default::default(), input);
            assert_in_proportion(&state, input);
            if let Some(api) = &state.api {
                assert!(memmem::find(input, b"\n@@complete\n").is_some(), "part of an answer was taken for all of it");
                assert!(api.objects.values().all(|object| object.is_own()));
                assert!(api.nodes.values().all(|node| node.ready == node.lack(Readiness::Ready).is_none()));
                assert_usable(&api.objects, input);
            }
            Verdict::accepted_if(state.api.is_some() && state.etcd.is_some())
        },
    );
}

#[test]
fn fuzz_replies_with_objects() {
    let list = own_objects();
    let sample = format!("\n@@list-0\n{list}\n\n@@list-1\n\n@@list-2\n{}\n", list["items"][0]);
    fuzz(
        700,
        move |damage| damage.apply(&sample),
        |input| {
            let (own, mut all) = (objects::parse(input), Search::Named(BTreeSet::new()).parse(input));
            assert_eq!(Verdict::of(&own), Verdict::of(&all));
            if let (Ok(own), Ok(all)) = (&own, &mut all) {
                assert_usable(all, input);
                assert_usable(own, input);
                assert!(own.iter().all(|(name, object)| object.is_own() && all.contains_key(name)));
            }
            Verdict::of(&own)
        },
    );
}

#[test]
fn fuzz_replies_with_owners() {
    // The job and the claim own each other, which the API allows.
    let sample = "\n@@list-0\nbatch/v1\tJob\tshop\tnightly-1\tjob\tcron claim\t\t \n\
        v1\tPersistentVolumeClaim\tshop\tdump\tclaim\tjob\t\t \n\
        \n@@list-1\nv1\tSecret\tshop\tdb\tsecret\tclaim\t\tkpush kubectl-edit \n\
        v1\tSecret\tshop\tgoing\tgoing\tjob\t2026-12-01T02:00:00Z\t \n";
    fuzz(
        2000,
        move |damage| damage.apply(sample),
        |input| {
            let dependents = Search::Owners(BTreeSet::new()).parse(input).unwrap();
            assert_usable(&dependents, input);
            let around = RelatedObjects { dependents, ..RelatedObjects::default() };
            for owner in around.dependents.values().take(5) {
                assert!(around.data_of(owner).iter().all(|name| name.holds_data() && !name.name.is_empty()));
            }
            Verdict::accepted_if(around.dependents.len() >= 3)
        },
    );
}

#[test]
fn fuzz_replies_with_workloads() {
    let expressions = json!([
        { "key": "app", "operator": "In", "values": ["shop"] }, { "key": "rack", "operator": "Gt", "values": ["9"] },
    ]);
    let pod = json!({
        "kind": "Pod",
        "metadata": {
            "namespace": "shop", "name": "web-0", "labels": { "app": "shop", "rack": "10" },
            "ownerReferences": [{ "kind": "StatefulSet", "controller": true }],
        },
        "spec": { "nodeName": "w1", "volumes": [{ "emptyDir": {} }], "tolerations": [{ "key": "gpu", "operator": "Exists" }] },
        "status": { "phase": "Running" },
    });
    let budget = json!({
        "kind": "PodDisruptionBudget",
        "metadata": { "namespace": "shop", "name": "web" },
        "spec": { "selector": { "matchLabels": { "app": "shop" }, "matchExpressions": expressions } },
        "status": { "expectedPods": 2, "desiredHealthy": 2 },
    });
    let affinity = json!({ "required": { "nodeSelectorTerms": [{ "matchExpressions": expressions }] } });
    let volume = json!({
        "kind": "PersistentVolume",
        "metadata": { "name": "local-1" },
        "spec": { "claimRef": { "namespace": "shop", "name": "data" }, "nodeAffinity": affinity },
        "status": { "phase": "Bound" },
    });
    let sample = String::from_iter([pod, budget, volume].map(|item| format!("{}\n", json!({ "items": [item] }))));
    fuzz(
        3000,
        move |damage| damage.apply(&sample),
        |input| {
            let result = Workloads::parse(input);
            if let Ok(workloads @ Workloads { pods, budgets, volumes, .. }) = &result {
                assert_in_proportion(workloads, input);
                let taint = Taint { key: "gpu".to_owned(), value: String::new(), effect: "NoExecute".to_owned() };
                for pod in pods {
                    assert!(pod.budgets.iter().all(|name| budgets.iter().any(|budget| budget.name == *name)));
                    assert!(!pod.outlasts(&taint) || !pod.tolerations.is_empty());
                }
                let labels =
                    [("app", "shop"), ("rack", "10")].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
                assert!(volumes.iter().all(|volume| !volume.is_usable_on("w1", &labels) || !volume.terms.is_empty()));
            }
            Verdict::of(&result)
        },
    );
}

#[test]
fn a_list_of_releases() {
    let revision = |(number, status)| {
        let labels =
            json!({ "owner": "helm", "name": "shop", "version": number, "status": status, DIGEST_LABEL: "ab" });
        json!({ "metadata": { "name": format!("sh.helm.release.v1.shop.v{number}"), "namespace": "mall", "labels": labels } })
    };
    let revisions = [("2", "deployed"), ("10", "pending-upgrade"), ("1", "superseded")].map(revision);
    let sample = json!({ "items": revisions });
    fuzz(
        3000,
        move |damage| damage.apply(sample.to_string()),
        |input| {
            let found = releases::parse(&serde_json::from_slice(input).unwrap_or_default());
            assert_in_proportion(&found, input);
            for history in found.values() {
                assert!(history.base().is_none_or(|base| base.number <= history.last().unwrap().number));
                assert!(!history.is("ab") || history.unfinished().is_none());
            }
            Verdict::accepted_if(!found.is_empty())
        },
    );
}
