//! The README's first commands, on the inventory that `kpush init` writes. A web server at the operator's seat is laid
//! out as upstream is, and a registry there has the lab's images, as stand-ins, under the default images' names.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::airgap::{await_port, busybox};
use super::networks::{FLANNEL_IMAGE, KUBE_ROUTER_IMAGE, flannel, kube_router};
use super::workload;
use crate::harness::command::{Outcome, limited};
use crate::harness::inventory::Inventory;
use crate::harness::kubectl::text;
use crate::harness::lab::program;
use crate::harness::registry::{self, ADDRESS, Registry};
use crate::harness::release::{real, version_of};
use crate::harness::site::Site;

/// A folder with the programs of another containerd 2 than Debian's.
const OTHER_CONTAINERD: &str = "KPUSH_TEST_CONTAINERD";
/// crictl is not packaged. Without this, containerd's `ctr` stands in for it, and is never run.
const CRICTL: &str = "KPUSH_TEST_CRICTL";
const CHECK_IMAGE: (&str, &str) = ("e2e-test-images/busybox", "1.36.1-1");

const LAB_KERNEL: &str = r#"
[components]
containerd.config.plugins."io.containerd.grpc.v1.cri".restrict_oom_score_adj = true
kube-proxy.config.conntrack.maxPerCore = 0
kubelet.config.evictionHard = { "memory.available" = "10Mi", "nodefs.available" = "10Mi", "imagefs.available" = "10Mi" }
kubelet.config.imageGCHighThresholdPercent = 100
kubelet.config.imageGCLowThresholdPercent = 99
"#;

/// Serves the nearest releases that are packaged, and returns the `[artifacts]` that names those which are not the defaults.
fn serve_upstream(site: &Site, containerd: &Path) -> String {
    let (root, etcd, runc) = (site.lab.folder.join("upstream"), program("etcd", "sid"), program("runc", "debian"));
    let mut script = limited(300, concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/scenarios/upstream.sh"));
    script.arg(&root).arg(program("kubernetes", "1.34.3")).arg(program("cni-plugins", "sid"));
    let mut table = "[artifacts]\n".to_owned();
    for (name, folder) in [("etcd", etcd.as_path()), ("containerd", containerd), ("runc", &runc)] {
        let version = version_of(&folder.join(name));
        table += &format!("{name}.version = {version:?}\n");
        script.arg(folder).arg(version);
    }
    script.arg(real(CRICTL).unwrap_or_else(|| containerd.join("ctr")));
    Outcome::of("upstream.sh", &mut script).exits(0);
    let server = busybox(site, &["httpd", "-f", "-p", "8080", "-h", &root.to_string_lossy()]);
    site.services.borrow_mut().insert("upstream".to_owned(), server);
    await_port(site, 8080);
    table
}

/// Returns the `[images]` that leads to it.
fn serve_images(site: &Site, inventory: &Inventory) -> String {
    let registry = Registry(site);
    inventory.write("authority.pem", &registry.configure());
    registry.stock_as(|name| {
        let (repository, tag) = match name {
            "pause" => ("pause", "3.10.1"),
            "coredns" => ("coredns/coredns", "v1.14.6"),
            _ => CHECK_IMAGE,
        };
        (repository.to_owned(), vec![tag])
    });
    site.services.borrow_mut().insert("registry".to_owned(), registry.serve());
    site.export("REGISTRY_PASSWORD", registry::PASSWORD);
    let entry = format!("{{ ca = 'authority.pem', user = '{}', password.env = 'REGISTRY_PASSWORD' }}", registry::USER);
    format!("[images]\nmirrors.'registry.k8s.io' = 'https://{ADDRESS}'\nregistries.'{ADDRESS}' = {entry}\n")
}

pub fn what_init_writes_comes_up(site: &Site) {
    let containerd = real(OTHER_CONTAINERD).unwrap_or_else(|| program("containerd", "sid"));
    let inventory = Inventory { folder: site.lab.folder.join("fresh") };
    let (mut artifacts, mut images) = (serve_upstream(site, &containerd), serve_images(site, &inventory));
    // Neither flanneld nor kube-router is packaged.
    let (mut network, mut preload) = (r#"engine = "routes""#.to_owned(), Vec::new());
    if let Some((archive, plugin)) = flannel() {
        network = r#"engine = "flannel""#.to_owned();
        artifacts += &format!("flannel-cni.path = {plugin:?}\n");
        images += &format!("flannel = {FLANNEL_IMAGE:?}\n");
        preload.push(archive);
    }
    let enforces = kube_router().map(|archive| preload.push(archive)).is_some();
    match enforces {
        true => images += &format!("policy = {KUBE_ROUTER_IMAGE:?}\n"),
        false => network += "\npolicy = false",
    }
    let tables = [artifacts, format!("{images}preload = {preload:?}\n"), LAB_KERNEL.to_owned()];
    fs::create_dir_all(site.home.join(".ssh")).expect("a folder");
    for name in ["id_ed25519", "known_hosts"] {
        fs::copy(site.lab.folder.join(name), site.home.join(".ssh").join(name)).expect("a copy");
    }
    for host in &site.lab.hosts {
        host.sh("dpkg --purge docker.io containerd runc; rm /usr/libexec/runc");
    }
    let kpush = |arguments: &str| site.kpush_from(&site.home, &inventory, arguments);

    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    let hosts = format!("--master m1=root@{} --worker w1=root@{}", m1.address, w1.address);
    kpush(&format!("init --name prod --kubernetes 1.34 --mirror http://127.0.0.1:8080 {hosts}")).exits(0);
    let written = inventory.text().replace(r#"engine = "flannel""#, &network);
    assert!(written.contains(r#"kubernetes = "1.34.3""#), "{written}");
    inventory.write("kpush.toml", &(written + &tables.concat()));
    kpush("plan").exits(0);
    let up = kpush("up").exits(0);
    assert!(up.stdout.contains("kpush kubeconfig --merge"), "{up}");
    kpush(&format!("kubeconfig --merge {}", site.lab.folder.join("kubeconfig").display())).exits(0);
    site.kubectl().attempt("--context prod get nodes m1 w1").exits(0);

    let runtime = |node: &Value| text(node, "/status/nodeInfo/containerRuntimeVersion").to_owned();
    let runtimes = Vec::from_iter(site.kubectl().list("nodes").expect("Nodes").iter().map(runtime));
    assert!(runtimes.iter().all(|runtime| runtime.starts_with("containerd://2.")), "{runtimes:?}");
    kpush("plan --exit-code").exits(0);
    assert!(w1.exists("/usr/local/bin/crictl"));
    if real(CRICTL).is_some() {
        assert!(w1.sh("crictl pods 2>&1").starts_with("POD ID"));
        let pinned = w1.sh("crictl images --pinned | grep -c '^kpush.test/.*true$' || true");
        assert_eq!(pinned, preload.len().to_string());
    }

    // This is what NVIDIA's operator does: a drop-in in containerd's own version, and a restart.
    let dump = "/usr/local/bin/containerd config dump";
    w1.sh(&format!(
        r#"mkdir -p /etc/containerd/conf.d; cd /etc/containerd/conf.d; version=$({dump} | grep ^version)
        printf '%s\n' "$version" '[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.added]' \
          'runtime_type = "io.containerd.runc.v2"' >added.toml; systemctl restart containerd"#
    ));
    let settings = w1.sh(dump);
    for kept in ["runtimes.added]", "SystemdCgroup = true", "restrict_oom_score_adj = true", "pause:3.10.1"] {
        assert!(settings.contains(kept), "{kept} is not in {settings}");
    }
    let checked = kpush("check --timeout 2m").exits(0);
    assert_eq!(checked.stdout.contains("ok: policy"), enforces, "{checked}");
    let (metadata, spec) = (json!({ "name": "own", "namespace": "kube-system" }), json!({ "podSelector": {} }));
    site.kubectl().apply(
        &json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec }),
    );
    // Where it is enforced it closes CoreDNS too, so only the stages before that can pass.
    let report = kpush("check --json").json();
    assert!(report["passed"].as_array().is_some_and(|passed| passed.contains(&json!("node-to-pod"))), "{report}");
    site.kubectl().attempt("delete networkpolicy -n kube-system own").exits(0);

    site.inventory.set("images.check", &format!("\"registry.k8s.io/{}:{}\"", CHECK_IMAGE.0, CHECK_IMAGE.1));
    workload::pods_run_and_reach_each_other(site);
}
