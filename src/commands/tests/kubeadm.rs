//! A stand-in for a cluster that kubeadm made, on simulated hosts. kpush installs one, and all that is kpush's own is
//! then taken off it or changed to how kubeadm has it. The lab has the real kubeadm.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::fixture::{Command, Fixture, up_with};
use crate::host::simulated::{Machine, World};
use crate::kubeadm::takeover::Proxy;
use crate::kubeadm::{COMPONENTS, KUBELET_CONFIG_PATH, KUBELET_FLAGS_PATH, manifest_path};
use crate::probe::objects::PLAYBOOK_LABEL;
use crate::state::encryption;

const KUBELET_UNIT: &str = "ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml\n";
/// The words in the names of the files under /etc/kubernetes that kubeadm does not make.
const KPUSHS: [&str; 9] = [
    "pods/",
    "kube-proxy",
    "kubelet.yaml",
    "kubelet-reg",
    "pki/kubelet",
    "kpush",
    "pki/admin",
    "encryption",
    "signing-ca",
];

/// A fixture with the cluster, and an inventory that agrees with it.
pub async fn cluster(masters: usize, workers: usize) -> Fixture {
    let mut fixture = Fixture::new(masters, workers);
    fixture.set("cluster", "control_plane = \"static-pods\"");
    fixture.replace("\"routes\"", "\"none\"");
    let is_left = |line: &&str| ["containerd =", "runc =", "cni-plugins ="].iter().any(|it| line.starts_with(it));
    let inventory = fixture.inventory();
    let lines = inventory.lines().map(|line| match is_left(&line) {
        true => format!("{}= \"host\"\n", line.split('=').next().unwrap()),
        false => format!("{line}\n"),
    });
    fixture.write("kpush.toml", String::from_iter(lines));
    for machine in fixture.world.machines.values_mut() {
        machine.write("/lib/systemd/system/containerd.service", "ExecStart=/usr/bin/containerd\n");
        machine.write("/etc/cni/net.d/10-owner.conflist", "{}");
        machine.commands.extend(["containerd", "containerd-shim-runc-v2", "ctr", "runc"].map(str::to_owned));
        machine.commands.extend(["bridge", "host-local", "loopback", "portmap"].map(|it| format!("/opt/cni/bin/{it}")));
    }
    fixture.converge().await;

    let world = &mut fixture.world;
    for machine in world.machines.values_mut() {
        disown(machine);
        let node = world.api.nodes.get_mut(&machine.facts.hostname).unwrap();
        (node.version, node.runtime) = ("v1.34.3".to_owned(), "containerd://1.7.29".to_owned());
        (node.addresses, node.owned) = (Vec::from_iter(machine.facts.addresses.clone()), Default::default());
    }
    for mut object in std::mem::take(&mut world.api.objects).into_values().filter(|it| it.playbook == "coredns") {
        object.body["metadata"]["labels"].as_object_mut().unwrap().remove(PLAYBOOK_LABEL);
        object.body["metadata"]["annotations"] = json!({});
        world.put_object(&object.body);
    }
    let metadata = json!({ "name": Proxy::name().name, "namespace": "kube-system" });
    world.put_object(&json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {} }));
    settle(world).await;
    world.log.clear();
    fixture
}

/// Lets the kubelets start what their manifests now say.
pub async fn settle(world: &mut World) {
    for _ in 0..3 {
        sleep(Duration::from_secs(10)).await;
        world.catch_up();
    }
}

fn disown(machine: &mut Machine) {
    machine.write(KUBELET_CONFIG_PATH, machine.files["/etc/kubernetes/kubelet.yaml"].text.clone());
    machine.files.retain(|path, _| match path.strip_prefix("/etc/kubernetes/") {
        Some(name) => !KPUSHS.iter().any(|word| name.contains(word)),
        None => !["/var/lib/kpush", "/usr/", "/etc/systemd", "/etc/haproxy"].iter().any(|it| path.starts_with(it)),
    });
    machine.write(KUBELET_FLAGS_PATH, "KUBELET_KUBEADM_ARGS=\"--pod-infra-container-image=pause\"\n");
    machine.write("/etc/kubernetes/kubelet.conf", "server: https://balancer.example:6443\n");
    machine.write("/etc/containerd/config.toml", "version = 2\n");
    machine.write("/lib/systemd/system/kubelet.service", KUBELET_UNIT);
    for component in COMPONENTS {
        let is_kpushs =
            |line: &&str| ["KPUSH_START", "encryption", "kubelet-cert", "# "].iter().any(|it| line.contains(it));
        if let Some(manifest) = machine.files.get_mut(&manifest_path(component)) {
            manifest.text =
                manifest.text.lines().filter(|line| !is_kpushs(line)).map(|line| format!("{line}\n")).collect();
        }
    }
    machine.units.retain(|name, _| name.ends_with(".pod") || name == "containerd.service");
    machine.enable("kubelet.service").unwrap();
    machine.start("kubelet.service", Instant::now()).unwrap();
    (machine.store, machine.originals) = Default::default();
}

/// The next plan of `up --adopt`.
pub fn adopt() -> Command {
    adopt_within("")
}

pub fn adopt_within(limit: &str) -> Command {
    up_with(|options| {
        options.overrides.adopt = true;
        options.scope.limit = limit.split_terminator(',').map(str::to_owned).collect();
    })
}

/// Whether the machine runs kubeadm's kubelet.
pub fn is_kubeadms(machine: &Machine) -> bool {
    machine.process("kubelet.service").is_some_and(|kubelet| kubelet.unit_text == KUBELET_UNIT)
}

/// The machine's files that kubeadm's programs and the runtime read, with the unit that the kubelet runs from.
pub fn own_files(machine: &Machine) -> BTreeMap<String, String> {
    let is_read = |path: &str| {
        ["/etc/kubernetes/", "/var/lib/kubelet/", "/etc/containerd/", "/etc/systemd/system/kubelet"]
            .iter()
            .any(|folder| path.starts_with(folder))
            && !path.contains("/pods/")
            && path != encryption::PATH
    };
    machine
        .files
        .iter()
        .filter(|(path, _)| is_read(path))
        .map(|(path, file)| (path.clone(), file.text.clone()))
        .collect()
}

/// What one host does that another would not understand, if anything.
pub fn misunderstanding(world: &World) -> Option<&'static str> {
    let servers = Vec::from_iter(world.machines.values().filter_map(|machine| machine.process("kube-apiserver.pod")));
    let files = Vec::from_iter(servers.iter().map(|server| server.inputs.get(encryption::PATH)));
    let encrypts = files.iter().flatten().any(|file| file.find("secretbox") < file.find("identity"));
    if encrypts && files.contains(&None) {
        return Some("an API server encrypts what another cannot read");
    }
    let verifies = servers.iter().any(|server| server.unit_text.contains("--kubelet-certificate-authority"));
    (verifies && world.machines.values().any(is_kubeadms)).then_some("an API server refuses a kubelet's certificate")
}
