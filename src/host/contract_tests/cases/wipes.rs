//! Cases for wipes, and for what can be done to etcd's data and backups without etcd.

use super::actions::*;
use crate::host::contract_tests::case::{Case, case};
use crate::host::contract_tests::stand_ins::{PODS, daemon};
use crate::inventory::Engine;
use crate::names::Digest;
use crate::plan::HostAction::{self, Data, SetAsideEtcd, Wipe};
use crate::plan::operations::backups::INDEX_PATH;
use crate::plan::{DataAction, Remains};
use crate::probe::stamp::{Contents, Stamp};
use crate::probe::{
    ETCD_BOOTSTRAP_PATH, ETCD_DATA_PATH, KEYS_PATH, KUBELET_JOINING_PATH, MEMBERSHIP_PATH, RECORD_PATH,
};

const DATABASE: &str = "/var/lib/etcd/member/snap/db";
const SAVED: &str = "/var/lib/kpush/backup/snapshot.db";

/// Writes files that have their own paths as content.
fn files(paths: &[&str]) -> Vec<HostAction> {
    paths.iter().map(|path| write(path, path)).collect()
}

/// A host with all that kpush stores about itself.
fn with_state(name: &'static str) -> Case {
    let program = daemon("1.2.3");
    let others = ["/var/lib/kpush/restoring.json", "/var/lib/kpush/backups/old/keys.json", SAVED];
    case(name)
        .stage(&program)
        .does(files(&[&[A, B, KEYS_PATH, RECORD_PATH, MEMBERSHIP_PATH][..], &others].concat()))
        .does([preserve(A), keep(&[B]), write(A, "ours\n"), write(B, "ours\n")])
        .does([install("/srv/contract/program", &program), stamp("p", Some(Stamp::pending(Contents::default(), None)))])
}

fn network(name: &'static str, engine: Engine) -> Case {
    let left = [
        "/var/lib/cni/networks/kpush/10.244.0.2",
        "/var/lib/cni/networks/k8s-pod-network/10.244.0.2",
        "/var/lib/cni/networks/theirs/10.9.0.2",
        "/var/lib/cni/results/kpush-pod",
        "/var/lib/cni/flannel/pod",
        "/run/flannel/subnet.env",
        "/var/lib/calico/nodename",
        "/etc/cni/net.d/10-calico.conflist",
    ];
    let routes = run("ip route add 10.244.1.0/24 via 203.0.113.1 && ip route add 10.9.0.0/24 via 203.0.113.1");
    let routes6 =
        ["fd00:10:244:1::/64", "fd00:9::/64"].map(|to| run(&format!("ip route add {to} via fe80::1 dev eth0")));
    let pods = format!("{PODS},fd00:10:244::/56").parse().unwrap();
    case(name)
        .does([files(&left), vec![routes], routes6.into()].concat())
        .twice([Wipe(Remains::Network { engine, pods })])
}

pub fn all() -> Vec<Case> {
    let named = |action: fn(String) -> DataAction| Data(action("nightly".to_owned()));
    let unpack = |tool: Option<Digest>| {
        let (name, peer_url) = ("w1".parse().unwrap(), "https://203.0.113.11:2380".to_owned());
        let peers = format!("w1={peer_url}");
        Data(DataAction::Unpack { tool, name, peer_url, peers, token: "token".to_owned(), bump: 1 })
    };
    vec![
        with_state("wiping the keys takes the files for an undo too, and leaves what the rest of a wipe needs")
            .twice([Wipe(Remains::Keys)])
            .does([restore(&[]), remove(A)]),
        with_state("wiping the state leaves only live files")
            .twice([Wipe(Remains::State)])
            .does([restore(&[]), remove(A)]),
        case("wiping the pods takes their volumes and logs")
            .does(files(&["/var/lib/kubelet/pods/a/data", "/var/lib/kubelet/.hidden", KUBELET_JOINING_PATH]))
            .does(files(&["/var/log/pods/a/0.log", "/var/log/containers/a.log", "/var/log/pods.log"]))
            .twice([Wipe(Remains::Pods)]),
        case("wiping etcd leaves another etcd's data")
            .does(files(&[ETCD_DATA_PATH, DATABASE, ETCD_BOOTSTRAP_PATH, "/var/lib/etcd/default/member/wal"]))
            .does(files(&["/var/lib/etcd/removed-1/wal", "/var/lib/etcd/superseded-1/wal", "/var/lib/etcd/restore/a"]))
            .twice([Wipe(Remains::Etcd)]),
        network("wiping the routes network leaves other networks", Engine::Routes),
        network("wiping flannel leaves other networks", Engine::Flannel),
        network("wiping Calico leaves other networks", Engine::Calico),
        network("the operator's own network is not wiped", Engine::None),
        case("a former member's data is set aside").does(files(&[ETCD_DATA_PATH, DATABASE])).twice([SetAsideEtcd]),
        case("a member's data is superseded")
            .does(files(&[ETCD_DATA_PATH, DATABASE]))
            .twice([Data(DataAction::Supersede)]),
        case("a member keeps its data if nothing has been unpacked to replace it")
            .does(files(&[ETCD_DATA_PATH]))
            .fails(Data(DataAction::InstallData)),
        case("nothing is unpacked without a tool").fails(unpack(None)).fails(unpack(Some(Digest::of("missing")))),
        case("no snapshot is saved without etcd, and an old one is dropped")
            .does(files(&[SAVED]))
            .fails(Data(DataAction::Save(SAVED)))
            .twice([Data(DataAction::Drop(SAVED))]),
        case("a host without data keeps no backup").does([named(DataAction::Keep), named(DataAction::Refresh)]),
        case("an uploaded backup is adopted once, and pruned")
            .does([record(INDEX_PATH, ""), write("/var/lib/etcd/restore/snapshot.db", "a snapshot")])
            .does([write("/var/lib/etcd/restore/about", "2026-01-31T12:00:00Z quorum"), named(DataAction::Adopt)])
            .fails(named(DataAction::Adopt))
            .twice([named(DataAction::Prune)]),
    ]
}
