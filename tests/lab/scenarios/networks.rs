//! The engines other than `routes`: flannel where its programs are at hand, none, and what an API
//! server makes of the manifests for flannel and Calico.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::check::{assert_healthy, finding_with_dropped, pairs_with_w2};
use super::{growth, proxies};
use crate::harness::inventory::Inventory;
use crate::harness::kubectl::{is_ready, text};
use crate::harness::lab::script;
use crate::harness::release::real;
use crate::harness::site::Site;
use crate::harness::wait;

const FLANNELD: &str = "KPUSH_TEST_FLANNELD";
const FLANNEL_CNI: &str = "KPUSH_TEST_FLANNEL_CNI";
const KUBE_ROUTER: &str = "KPUSH_TEST_KUBE_ROUTER";
const CALICO: &str = "KPUSH_TEST_CALICO";
pub const KUBE_ROUTER_IMAGE: &str = "kpush.test/kube-router:lab";
pub const FLANNEL_IMAGE: &str = "kpush.test/flannel:lab";
const FIXTURE: &str = include_str!("../../../src/commands/tests/calico-fixture.yaml");

pub fn lacks_flannel() -> Option<String> {
    [FLANNELD, FLANNEL_CNI].into_iter().find(|name| real(name).is_none()).map(|name| format!("{name} is not set"))
}

/// An archive of that image, if a kube-router is at hand.
pub fn kube_router() -> Option<String> {
    Some(script(&["daemon", "kube-router", &real(KUBE_ROUTER)?.to_string_lossy(), "/usr/local/bin/kube-router"]).text())
}

/// An archive of flannel's image and the path of its CNI plugin, if they are at hand.
pub fn flannel() -> Option<(String, PathBuf)> {
    let (flanneld, plugin) = real(FLANNELD).zip(real(FLANNEL_CNI))?;
    Some((script(&["daemon", "flannel", &flanneld.to_string_lossy(), "/opt/bin/flanneld"]).text(), plugin))
}

pub fn use_flannel(site: &Site) {
    use_flannel_and(site, kube_router());
}

/// For clusters with IPv6, whose flags a kube-router before 2.0 refuses.
pub fn use_flannel_without_policy(site: &Site) {
    use_flannel_and(site, None);
}

fn use_flannel_and(site: &Site, kube_router: Option<String>) {
    let (flannel, plugin) = flannel().expect("flannel's programs");
    let mut images = vec![script(&["images"]).text(), flannel];
    if let Some(archive) = kube_router {
        images.push(archive);
        site.inventory.unset("network.policy");
        site.inventory.set("images.policy", &format!("{KUBE_ROUTER_IMAGE:?}"));
    }
    growth::start_small(site);
    site.inventory.set("network.engine", r#""flannel""#);
    site.inventory.set("artifacts.flannel-cni", &format!("{{ path = {plugin:?} }}"));
    site.inventory.set("images.flannel", &format!("{FLANNEL_IMAGE:?}"));
    site.inventory.set("images.preload", &format!("{images:?}"));
}

/// The hosts' default routes lead to the public network, on which they cannot reach each other.
pub fn flannel_carries_pods_over_vxlan(site: &Site) {
    assert_healthy(site);
    site.assert_converged("");
    site.kpush(&format!("add-node {} --pool web", growth::entries(site, &["w2"]))).exits(0);
    assert_healthy(site);
    site.assert_converged("");
    for host in &site.lab.hosts {
        assert!(host.sh("ip -d link show flannel.1").contains(&format!("vxlan id 1 local {}", host.node_ip)));
    }
    let finding = finding_with_dropped(site, site.lab.host("w2"), "input", "udp dport 8472");
    assert!(text(&finding, "/help").contains("UDP 8472"), "{finding}");
    assert_eq!(finding["evidence"], pairs_with_w2(), "{finding}");

    site.kpush("remove-node w2 --yes").exits(0);
    let w2 = site.lab.host("w2");
    assert_eq!(w2.sh("{ ip -br link; iptables-save; ls /run; } | grep -iE 'flannel|cni0|10.244|kube' || true"), "");
}

pub fn bring_no_network(site: &Site) {
    site.inventory.set("network.engine", r#""none""#);
    site.inventory.set("network.kube_proxy", "false");
    site.inventory.set("cluster.cloud_provider", r#""external""#);
}

pub fn up_succeeds_without_a_cni_and_says_so(site: &Site) {
    site.kpush("up").exits(0).says(&["NotReady until they have a CNI", "10.244.0.0/16"]);
    site.assert_converged("");
    site.save_kubeconfig();
    let node = site.kubectl().get("node m1").expect("the Node");
    assert!(!is_ready(&node), "{node}");
    assert!(node["spec"]["taints"].to_string().contains("node.cloudprovider.kubernetes.io/uninitialized"), "{node}");
    assert!(!site.lab.host("m1").exists("/usr/local/bin/kube-proxy"));

    site.inventory.set("network.pods", r#""10.245.0.0/16""#);
    site.kpush("up --yes").exits(1).says(&["network.pods is 10.245.0.0/16 in the inventory", "keep the addresses"]);
}

pub fn kube_proxy_takes_its_rules_with_it(site: &Site) {
    let rules = || proxies::rules(site.lab.host("m1"));
    site.inventory.unset("cluster.cloud_provider");
    site.inventory.set("network.cni_plugins", r#"["macvlan"]"#);
    for (mode, written) in [("iptables", "iptables"), ("nftables", "table ip kube-proxy")] {
        site.inventory.unset("network.kube_proxy");
        site.inventory.set("components.kube-proxy.config.mode", &format!("{mode:?}"));
        site.kpush("up --yes").exits(0);
        wait::until("kube-proxy has written its rules", || {
            Some(()).filter(|()| rules().contains(written)).ok_or_else(rules)
        });
        site.inventory.set("network.kube_proxy", "false");
        site.kpush("up --yes").exits(0);
        assert_eq!(rules(), "");
    }
    assert!(site.lab.host("m1").exists("/opt/cni/bin/macvlan"));
    site.assert_converged("");
}

/// Renders `playbook` for this cluster with other settings, and returns what the API would store of it.
pub fn dry_run(site: &Site, playbook: &str, settings: &[(&str, &str)]) -> Vec<Value> {
    let folder = tempfile::tempdir_in(&site.lab.folder).expect("a new folder");
    let inventory = Inventory::create(folder.path().to_owned(), &site.inventory.text());
    inventory.set("network.engine", &format!("{playbook:?}"));
    inventory.unset("network.policy");
    inventory.set("network.pods", r#""10.200.0.0/14""#);
    settings.iter().for_each(|(key, value)| inventory.set(key, value));
    site.kpush_from(&site.home, &inventory, &format!("render --only {playbook} --out out")).exits(0);

    let legacy = site.inventory.string("cluster.kubernetes").starts_with("1.1");
    let how = if legacy { "--server-dry-run" } else { "--server-side --dry-run=server --validate=strict" };
    let file = folder.path().join(format!("out/_cluster/{playbook}.yaml"));
    let stored = site.kubectl().attempt_slowly(&format!("apply {how} -o json -f {}", file.display())).exits(0);
    let values = serde_json::Deserializer::from_str(&stored.stdout).into_iter::<Value>().flatten();
    values.flat_map(|value| value["items"].as_array().cloned().unwrap_or_else(|| vec![value])).collect()
}

#[track_caller]
pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("no {kind} {name}"))
}

pub fn the_api_accepts_flannel(site: &Site) {
    let settings = [("network.flannel.backend", r#""host-gw""#), ("images.flannel", r#""a.example/flannel:1""#)];
    let objects = dry_run(site, "flannel", &settings);
    let config = text(find(&objects, "ConfigMap", "flannel"), "/data/net-conf.json");
    assert_eq!(
        serde_json::from_str::<Value>(config).expect("JSON"),
        json!({ "Network": "10.200.0.0/14", "Backend": { "Type": "host-gw" } })
    );
    let image = text(find(&objects, "DaemonSet", "flannel"), "/spec/template/spec/containers/0/image");
    assert_eq!(image, "a.example/flannel:1");
}

/// The folders with Calico's manifests: upstream's if they are at hand, and the fixture.
pub fn calico_manifests(site: &Site) -> Vec<PathBuf> {
    let fixture = site.lab.folder.join("calico");
    fs::create_dir_all(&fixture).expect("a new folder");
    fs::write(fixture.join("calico.yaml"), FIXTURE).expect("a written file");
    fs::write(fixture.join("calico-etcd.yaml"), FIXTURE.replace("#etcd: ", "")).expect("a written file");
    let upstream = real(CALICO);
    print!("({}) ", if upstream.is_some() { "a fixture and upstream's manifests" } else { "only a fixture" });
    upstream.into_iter().chain([fixture]).collect()
}

pub fn the_api_accepts_calico_as_patched(site: &Site) {
    let etcd = "{ etcd_endpoints = ['https://a.example:1', 'https://b.example:2'], encapsulation = 'ipip', \
                etcd_ca = 'ca', etcd_cert = 'cert', etcd_key = 'key' }";
    for source in calico_manifests(site) {
        for (calico, backend, vxlan, ipip) in [("{}", "vxlan", "Always", "Never"), (etcd, "bird", "Never", "Always")] {
            let artifact = format!("{{ path = {source:?} }}");
            let mirrors = r#"{ "quay.io" = "https://mirror.example" }"#;
            let settings = [
                ("network.calico", calico),
                ("network.mtu", "1380"),
                ("artifacts.calico", &artifact),
                ("images.mirrors", mirrors),
            ];
            let objects = dry_run(site, "calico", &settings);
            let config = &find(&objects, "ConfigMap", "calico-config")["data"];
            assert_eq!([&config["veth_mtu"], &config["calico_backend"]], ["1380", backend]);

            let pod = &find(&objects, "DaemonSet", "calico-node")["spec"]["template"]["spec"];
            let node = &pod["containers"][0];
            for (name, value) in [
                ("CALICO_IPV4POOL_CIDR", "10.200.0.0/14"),
                ("IP_AUTODETECTION_METHOD", "kubernetes-internal-ip"),
                ("CALICO_IPV4POOL_VXLAN", vxlan),
                ("CALICO_IPV4POOL_IPIP", ipip),
            ] {
                let set = node["env"].as_array().expect("an environment").iter().filter(|each| each["name"] == name);
                assert_eq!(Vec::from_iter(set.map(|each| &each["value"])), [value], "{name}");
            }
            assert_eq!(node["readinessProbe"].to_string().contains("-bird-ready"), backend == "bird");
            assert!(pod["initContainers"].to_string().contains("bridge,host-local,loopback,portmap"), "{pod}");
            assert!(text(pod, "/initContainers/0/image").starts_with("mirror.example/calico/cni:"), "{pod}");
            assert!(!json!(objects).to_string().contains(r#""image":"quay.io"#));

            if calico == etcd {
                assert_eq!(config["etcd_endpoints"], "https://a.example:1,https://b.example:2");
                assert_eq!(config["etcd_key"], "/calico-secrets/etcd-key");
                let files = find(&objects, "Secret", "calico-etcd-secrets")["data"].as_object().expect("the files");
                assert_eq!(Vec::from_iter(files.keys()), ["etcd-ca", "etcd-cert", "etcd-key"]);
                assert!(pod["volumes"].to_string().contains(r#""defaultMode":256"#), "{pod}");
            }
        }
    }
}
