//! Cases for the rest of a host: its kernel, its packages, its container runtime, users' commands, and a reboot.

use super::actions::*;
use crate::host::contract_tests::case::{Case, Step, case};
use crate::host::contract_tests::stand_ins::{image, service, service_with};
use crate::names::Digest;
use crate::plan::HostAction::{self, DaemonReload, Halt, HandOver, Purge, StandBy, SwapOff};
use crate::plan::Verb::{Enable, Start, Stop};
use crate::probe::PackageManager;

const API_SERVER: &str = "kube-apiserver.service";
const CONTAINERD: &str = "containerd.service";
const KUBELET: &str = "kubelet.service";

fn sysctl(key: &str, value: &str) -> HostAction {
    HostAction::Sysctl { key: key.to_owned(), value: value.to_owned() }
}

fn packages(manager: PackageManager) -> HostAction {
    HostAction::Packages { manager, names: vec!["curl".to_owned()] }
}

fn load_image(store: &'static str, archive: &str) -> HostAction {
    HostAction::LoadImage { store, digest: Digest::of(archive), label: "an image".to_owned() }
}

/// A case whose host has a stand-in for the kubelet and a unit for its real containerd. Only a lab host has Debian's
/// unit, so both sides get this one.
fn with_containerd(name: &'static str) -> Case {
    let text = "[Service]\nType=notify\nExecStart=/usr/bin/containerd\n[Install]\nWantedBy=multi-user.target\n";
    case(name).does([write_daemon(), define(KUBELET, &service()), define(CONTAINERD, text), DaemonReload])
}

pub fn all() -> Vec<Case> {
    vec![
        case("a sysctl must exist, and takes only a value of its kind")
            .twice([sysctl("net.ipv4.ip_forward", "1")])
            .fails(sysctl("net.ipv4.ip_forward", "yes"))
            .fails(sysctl("nowhere.key", "1"))
            .does([sysctl("net.ipv4.ip_forward", "0")]),
        case("swap that is off stays off").twice([SwapOff]),
        case("a host without keepalived has nothing to hand over")
            .twice([HandOver([192, 0, 2, 10].into()), StandBy([192, 0, 2, 10].into())]),
        // A lab host reaches no mirror, so apt is given no sources and a package that the host has already.
        case("only the host's own manager installs packages")
            .does([write("/etc/apt/sources.list", ""), packages(PackageManager::Apt)])
            .fails(packages(PackageManager::Dnf)),
        case("a command keeps what it did before it failed")
            .does([write_as(A, "one\n", 0o600, "nobody:nogroup"), remove(B)])
            .fails(run("touch /srv/contract/a && touch /srv/contract/b && no-such-command")),
        // This unit outlasts a request to stop, as an API server does that has lost its etcd.
        case("a halted API server has failed")
            .does([Halt])
            .does([write_daemon(), define(API_SERVER, &service_with("KillSignal=SIGCONT")), unit(Start, API_SERVER)])
            .twice([Halt])
            .does([unit(Stop, API_SERVER)]),
        with_containerd("an image is loaded only from the store, and into a daemon that runs")
            .stage(image())
            .fails(load_image("docker", &image()))
            .does([unit(Start, CONTAINERD)])
            .twice([load_image("containerd", &image())])
            .fails(load_image("containerd", "missing")),
        with_containerd("a purge stops the kubelet, and starts the runtime to empty it")
            .does([write("/var/lib/cni/networks/kpush/10.244.0.2", "a pod"), unit(Start, KUBELET)])
            .twice([HostAction::DropServiceRules])
            .does([Purge("no-such-runtime".to_owned())])
            .twice([Purge("containerd".to_owned())])
            .does([unit(Stop, CONTAINERD)]),
        case("a reboot starts only enabled units, and empties /run")
            .does([write_daemon(), write("/run/contract", "one\n"), define(ONE, &service()), define(TWO, &service())])
            .does([unit(Enable, ONE), unit(Start, TWO)])
            .then(Step::Reboot),
    ]
}
