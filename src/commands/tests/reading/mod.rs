//! `kpush adopt`: the inventory and the report that it makes of a kubeadm cluster.

mod cluster;

use std::fs;
use std::os::unix::fs::PermissionsExt as _;
use std::rc::Rc;

use cluster::{CONTAINERD, COREFILE, Cluster, Reader};
use serde_json::{Value, json};
use tempfile::TempDir;
use time::OffsetDateTime;
use walkdir::WalkDir;

use super::fixture::{Fixture, up};
use crate::commands::adopt::Adoption;
use crate::commands::render;
use crate::error::Result;
use crate::event::Events;
use crate::kubeadm::{API_SERVER, CONTROLLER_MANAGER, ETCD, KUBELET_CONFIG_PATH, SCHEDULER, manifest_path};
use crate::plan::{Flag, Scope};
use crate::project::Project;
use crate::ui::{self, Fit};

const SECRET: &str = "marker-of-a-secret";

/// What one run has written and printed.
struct Read {
    folder: TempDir,
    report: String,
}

async fn attempt(cluster: &Cluster, folder: &TempDir, addresses: &[(&str, &str)]) -> Result<String> {
    let adoption = Adoption {
        file: folder.path().join("kpush.toml"),
        master: "ops@198.51.100.11".to_owned(),
        ssh: json!({ "jump": "bastion.example" }),
        addresses: addresses.iter().map(|(name, address)| (name.to_string(), address.to_string())).collect(),
    };
    let inventory = adoption.first_inventory()?;
    let fleet = Reader { cluster: Rc::new(cluster.clone()), inventory: inventory.clone() };
    let adopted = adoption.run((&inventory, &fleet), OffsetDateTime::now_utc(), &Events::discard()).await?;
    Ok(ui::adopt::text(&adopted, Fit::Whole).replace(&folder.path().display().to_string(), "here"))
}

async fn read(cluster: &Cluster) -> Read {
    let folder = TempDir::new().unwrap();
    let report = attempt(cluster, &folder, &[]).await.unwrap_or_else(|error| panic!("{error}"));
    Read { folder, report }
}

/// The error of a run that must leave the folder empty.
async fn refusal(cluster: &Cluster) -> String {
    let folder = TempDir::new().unwrap();
    let error = attempt(cluster, &folder, &[]).await.unwrap_err().to_string();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "{error}");
    error
}

impl Read {
    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn inventory(&self) -> Value {
        toml::from_str(&self.text("kpush.toml")).unwrap()
    }

    fn all(&self) -> String {
        format!("{}\n{}", self.report, self.text("kpush.toml"))
    }

    /// The settings that a host would get in one of its files.
    fn rendered(&self, host: &str, path: &str) -> Value {
        let project = Project::load(&self.folder.path().join("kpush.toml"), Default::default()).unwrap();
        let (rendered, _) =
            render::rendered(&project, &Scope::default(), &project.documents, OffsetDateTime::now_utc()).unwrap();
        let mut files = rendered.hosts[&host.parse().unwrap()].iter().flat_map(|desired| &desired.files);
        let text = &files.find(|file| file.path == path).unwrap().content.text;
        if path.ends_with(".toml") { toml::from_str(text).unwrap() } else { serde_saphyr::from_str(text).unwrap() }
    }

    /// The files that hold this text, each with whether only its owner can read it.
    fn holders(&self, text: &str) -> Vec<(String, bool)> {
        let files = WalkDir::new(self.folder.path()).sort_by_file_name().into_iter().map(Result::unwrap);
        let holders = files.filter(|file| fs::read_to_string(file.path()).is_ok_and(|content| content.contains(text)));
        let is_private = |mode: u32| mode & 0o077 == 0;
        holders
            .map(|it| {
                (
                    it.file_name().display().to_string(),
                    is_private(fs::metadata(it.path()).unwrap().permissions().mode()),
                )
            })
            .collect()
    }
}

#[tokio::test]
async fn a_plain_cluster_gets_a_short_inventory_that_sources_can_be_appended_to() {
    let read = read(&Cluster::of("m1 w1 w2")).await;
    insta::assert_snapshot!(read.all());
    assert_eq!(read.text("kpush-files/Corefile"), COREFILE);
    let longer = read.text("kpush.toml") + "path = \"etcd\"\n[artifacts.kubernetes]\npath = \"kubernetes\"\n";
    assert_eq!(crate::inventory::parse(longer.as_bytes(), "").unwrap().artifacts.len(), 6);
}

#[tokio::test]
async fn flags_and_their_files_are_carried_over_or_reported() {
    let mut cluster = Cluster::of("m1 m2 w1");
    let masters = "m1 m2";
    cluster.flags(
        masters,
        API_SERVER,
        &[
            "--audit-policy-file=/etc/kubernetes/audit.yaml",
            "--audit-log-path=/var/log/audit.log",
            "--admission-control-config-file=/etc/kubernetes/admission/all.yaml",
            "--encryption-provider-config=/etc/kubernetes/enc.yaml",
            "--oidc-ca-file=/etc/kubernetes/pki/ca.crt",
            "--token-auth-file=/etc/kubernetes/missing.csv",
            "--tls-sni-cert-key=/etc/kubernetes/pki/ca.crt,/etc/kubernetes/copy.key:api.example",
            "--service-account-issuer=https://new.example",
            "--service-account-issuer=https://old.example",
            "--feature-gates=A=true",
            "--feature-gates=B=false",
            "--client-ca-file=/etc/kubernetes/bundle.crt",
            &format!("--oidc-issuer-url=https://user:{SECRET}@id.example"),
            "--odd=\u{1b}[2J",
        ],
    );
    cluster.flags("m2", SCHEDULER, &["--v=4"]);
    cluster.flags(masters, SCHEDULER, &["--config=/etc/kubernetes/scheduling.yaml"]);
    cluster.flags(
        masters,
        CONTROLLER_MANAGER,
        &["--node-cidr-mask-size=27", "--cluster-cidr=10.244.0.0/24", "--cluster-name=My Prod"],
    );
    for (master, address) in [("m1", "198.51.100.11"), ("m2", "198.51.100.12")] {
        cluster.flags(master, ETCD, &[&format!("--listen-metrics-urls=http://{address}:2381")]);
    }
    cluster.edit(masters, &manifest_path(API_SERVER), |pod| {
        let container = &mut pod["spec"]["containers"][0];
        container["env"] = json!([{ "name": "HTTPS_PROXY\n  - fake", "value": SECRET }]);
        container["volumeMounts"].as_array_mut().unwrap().push(json!({ "name": "kms", "mountPath": "/run/kms" }));
    });
    let authority = cluster.hosts["m1"]["/etc/kubernetes/pki/ca.key"].text.clone();
    for (path, text) in [
        ("audit.yaml", "kind: Policy\n"),
        ("admission/all.yaml", "plugins:\n- { name: ImagePolicyWebhook, path: images.yaml }\n"),
        ("admission/images.yaml", "imagePolicy:\n  kubeConfigFile: \"/etc/kubernetes/hook.conf\"\n"),
        ("hook.conf", &format!("users: [{{ user: {{ token: {SECRET}, client-key: /etc/kubernetes/enc.yaml }} }}]\n")),
        ("enc.yaml", "kind: EncryptionConfiguration\n"),
        ("copy.key", &authority),
        ("scheduling.yaml", "kind: KubeSchedulerConfiguration\nclientConnection: { kubeconfig: /x, qps: 70 }\n"),
    ] {
        cluster.write(masters, &format!("/etc/kubernetes/{path}"), text);
    }
    cluster.write("m2", "/etc/kubernetes/audit.yaml", "kind: Policy\nrules: []\n");

    let read = read(&cluster).await;
    insta::assert_snapshot!(read.all());
    assert!(!read.all().contains(SECRET) && !read.all().contains('\u{1b}'));
    assert_eq!(read.holders(SECRET), [("1-hook.conf".to_owned(), true)]);
    assert_eq!(read.holders("/kube-apiserver/1-hook.conf\n"), [(".gitignore".to_owned(), false)]);
    assert_eq!([read.holders("EncryptionConfiguration"), read.holders("PRIVATE KEY")], [[], []]);
    let named = "imagePolicy:\n  kubeConfigFile: \"/etc/kubernetes/files/kube-apiserver/1-hook.conf\"\n";
    assert_eq!(read.text("kpush-files/kube-apiserver/2-images.yaml"), named);
}

#[tokio::test]
async fn workers_are_pooled_by_what_operators_chose_and_keep_their_own_settings() {
    let mut cluster = Cluster::of("m1 m2 w1 w2 w3 w4");
    cluster.object("Node/m2")["spec"] = json!({});
    cluster.object("Node/w3")["status"]["nodeInfo"]["kubeletVersion"] = json!("v1.34.4");
    for (number, name) in ["w1", "w2", "w3", "w4"].into_iter().enumerate() {
        let labels = &mut cluster.object(&format!("Node/{name}"))["metadata"]["labels"];
        (labels["serial"], labels["topology.kubernetes.io/zone"]) = (json!(number.to_string()), json!("a"));
    }
    let gpu = cluster.object("Node/w4");
    (gpu["metadata"]["labels"]["gpu"], gpu["metadata"]["labels"]["driver"]) = (json!("true"), json!("550"));
    gpu["metadata"]["managedFields"] =
        json!([{ "manager": "nfd", "fieldsV1": { "f:metadata": { "f:labels": { "f:driver": {} } } } }]);
    let taint = |key: &str| json!({ "key": key, "effect": "NoSchedule" });
    gpu["spec"]["taints"] = json!([taint("gpu"), taint("node.kubernetes.io/unschedulable")]);
    cluster.edit("w1 w2 w3", KUBELET_CONFIG_PATH, |config| config["maxPods"] = json!(200));
    cluster.edit("w4", KUBELET_CONFIG_PATH, |config| {
        (config["cgroupDriver"], config["evictionHard"]) = (Value::Null, json!({}))
    });
    cluster.write(
        "w2",
        "/etc/default/kubelet",
        "KUBELET_EXTRA_ARGS=--fail-swap-on=false --v 3 --cert-dir=/srv --node-labels=a=b\nHTTPS_PROXY=http://proxy.example\n",
    );

    let read = read(&cluster).await;
    insta::assert_snapshot!(read.all());
    let kubelet = |host| read.rendered(host, "/etc/kubernetes/kubelet.yaml");
    let seen = ["w1", "w2", "w4"]
        .map(|host| ["maxPods", "failSwapOn", "cgroupDriver", "evictionHard"].map(|key| kubelet(host)[key].clone()));
    assert_eq!(
        json!(seen),
        json!([[200, null, "systemd", null], [200, false, "systemd", null], [null, null, "cgroupfs", {}]])
    );
    let runc =
        &read.rendered("w4", CONTAINERD)["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]["runc"];
    assert_eq!(runc["options"]["SystemdCgroup"], true);
}

#[tokio::test]
async fn containerds_file_keeps_its_meaning_in_each_version() {
    let mut cluster = Cluster::of("m1 w1 w2");
    let (images, runtime) = ("io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime");
    let third = format!(
        "version = 3\nroot = '/srv/containerd'\n[plugins.'{images}']\nsnapshotter = 'zfs'\npinned_images.sandbox = 'own/pause:1'\n\
         registry.mirrors.'docker.io'.endpoint = ['https://mirror.example']\n\
         [plugins.'{runtime}']\ncni = {{ bin_dir = '', bin_dirs = ['/usr/lib/cni'] }}\ncontainerd.runtimes.kata.runtime_type = 'kata'\n"
    );
    cluster.write("w1", CONTAINERD, third);
    cluster.hosts.get_mut("w2").unwrap().remove(CONTAINERD);
    let read = read(&cluster).await;

    let file = read.rendered("w1", CONTAINERD);
    assert_eq!([&file["version"], &file["root"]], [&json!(3), &json!("/srv/containerd")]);
    let registry = json!({ "config_path": "", "mirrors": { "docker.io": { "endpoint": ["https://mirror.example"] } } });
    let wanted = json!({ "snapshotter": "zfs", "pinned_images": { "sandbox": "own/pause:1" }, "registry": registry });
    assert_eq!(file["plugins"][images], wanted);
    let runc = json!({ "runtime_type": "io.containerd.runc.v2", "options": { "SystemdCgroup": false } });
    let cni = json!({ "bin_dir": "", "bin_dirs": ["/usr/lib/cni"], "conf_dir": "/etc/cni/net.d" });
    let runtimes = json!({ "runtimes": { "kata": { "runtime_type": "kata" }, "runc": runc } });
    assert_eq!(file["plugins"][runtime], json!({ "cni": cni, "containerd": runtimes }));
    let plain = read.rendered("w2", CONTAINERD);
    assert_eq!(plain["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]["runc"], runc);
}

#[tokio::test]
async fn a_registrys_password_is_only_in_a_private_file() {
    let mut cluster = Cluster::of("m1 w1");
    let text = format!(
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\nheaders.Authorization = ['{SECRET}']\n\
         configs.'registry.example:5000'.auth = {{ username = 'ci', password = '{SECRET}' }}\n\
         configs.'../token.example'.auth = {{ username = 'ci', password = '{SECRET}' }}\n\
         mirrors.a.endpoint = ['https://ci:{SECRET}@mirror.example']\n"
    );
    cluster.write("m1 w1", CONTAINERD, text);
    let read = read(&cluster).await;
    assert_eq!(read.holders(SECRET), [("registry.example_5000.password".to_owned(), true)]);
    assert!(!read.report.contains(SECRET));
    assert_eq!(read.inventory()["images"]["registries"]["registry.example:5000"]["user"], "ci");
    let lost = read.report.split("Cannot carry over").nth(1).unwrap();
    assert!(["`headers`", "`endpoint`", "../token.example"].iter().all(|name| lost.contains(name)), "{lost}");
}

#[tokio::test]
async fn the_endpoint_is_kept_unless_it_is_one_masters() {
    for (stored, kept) in [
        ("lb.example", Some("lb.example:6443")),
        ("[2001:db8::10]:8443", Some("[2001:db8::10]:8443")),
        ("198.51.100.10:6443", Some("198.51.100.10:6443")),
        ("198.51.100.12:6443", None),
        ("m1:6443", None),
        ("pinned.example:6443", None),
        ("127.0.0.1:6443", None),
    ] {
        let mut cluster = Cluster::of("m1 m2 w1");
        cluster.write("m1", "/etc/hosts", "198.51.100.11 pinned.example # lb.example\n");
        cluster.certify("m2", &["lb.example", "*.api.example"]);
        let stored = json!({ "controlPlaneEndpoint": stored }).to_string();
        cluster.put("ConfigMap/kubeadm-config", json!({ "data": { "ClusterConfiguration": stored } }));
        let own = read(&cluster).await.inventory()["cluster"].take();
        assert_eq!(own["api_endpoint"].as_str(), kept, "{stored}");
        let names =
            if stored.contains("lb.") { json!(["*.api.example"]) } else { json!(["*.api.example", "lb.example"]) };
        assert_eq!(own["cert_sans"], names);
    }
}

#[tokio::test]
async fn ranges_and_kube_proxy_stay_as_they_are() {
    let mut cluster = Cluster::of("m1 w1");
    cluster.flags("m1", CONTROLLER_MANAGER, &["--allocate-node-cidrs", "--cluster-cidr"]);
    let proxy = "mode: ipvs\nipvs: { strictARP: true, scheduler: '' }\nconntrack: { maxPerCore: 0 }\nfeatureGates: { A: false }";
    cluster.put("ConfigMap/kube-proxy", json!({ "data": { "config.conf": proxy } }));
    let unranged = read(&cluster).await;
    assert_eq!(
        unranged.inventory()["components"][CONTROLLER_MANAGER]["flags"],
        json!({ "allocate-node-cidrs": "false", "cluster-cidr": "" })
    );
    let config = unranged.rendered("w1", "/etc/kubernetes/kube-proxy.yaml");
    let seen =
        ["mode", "clusterCIDR", "nodePortAddresses", "ipvs", "conntrack", "featureGates"].map(|key| &config[key]);
    assert_eq!(json!(seen), json!(["ipvs", "", [], { "strictARP": true }, { "maxPerCore": 0 }, { "A": false }]));

    cluster.flags(
        "m1",
        CONTROLLER_MANAGER,
        &["--allocate-node-cidrs=true", "--cluster-cidr=10.244.0.0/16,fd00:1::/56"],
    );
    cluster.flags("m1", API_SERVER, &["--service-cluster-ip-range=10.96.0.0/12,fd00:2::/112"]);
    let addresses = &mut cluster.object("Node/w1")["status"]["addresses"];
    addresses.as_array_mut().unwrap().push(json!({ "type": "InternalIP", "address": "2001:db8::21" }));
    cluster.object("DaemonSet/kube-proxy")["status"] = json!({ "desiredNumberScheduled": 0 });
    let dual = read(&cluster).await;
    let (pods, services) = (["10.244.0.0/16", "fd00:1::/56"], ["10.96.0.0/12", "fd00:2::/112"]);
    assert_eq!(
        dual.inventory()["network"],
        json!({ "engine": "none", "kube_proxy": false, "pods": pods, "services": services })
    );
    assert_eq!(dual.inventory()["pools"]["workers"]["hosts"][0]["node_ip"], json!(["198.51.100.21", "2001:db8::21"]));
    assert!(dual.report.contains("m1: its Node gets an IPv6 address too"), "{}", dual.report);
}

#[tokio::test]
async fn a_dns_that_is_not_kubeadms_stays_its_owners() {
    for (object, pointer, value, why) in [
        ("Service/kube-dns", "/spec/clusterIP", json!("10.96.0.3"), "another address"),
        ("ConfigMap/coredns", "/data", json!({ "Corefile": ".", "zone.db": "" }), "more than its Corefile"),
        ("ConfigMap/coredns", "/data", json!({}), "not kubeadm's CoreDNS"),
        ("Deployment/coredns", "/spec/selector", json!({ "matchLabels": { "a": "b" } }), "other selectors"),
        ("Deployment/coredns", "/spec/template/spec/containers/0/resources/limits/memory", json!("1Gi"), "more memory"),
    ] {
        let mut cluster = Cluster::of("m1");
        *cluster.object(object).pointer_mut(pointer).unwrap() = value;
        cluster.edit("m1", KUBELET_CONFIG_PATH, |config| config["clusterDNS"] = json!(["10.96.0.3"]));
        let read = read(&cluster).await;
        assert!(read.report.contains(why), "{}", read.report);
        assert_eq!(
            [&read.inventory()["addons"], &read.inventory()["dns"]],
            [&json!({ "coredns": false }), &Value::Null]
        );
        assert_eq!(read.rendered("m1", "/etc/kubernetes/kubelet.yaml")["clusterDNS"], json!(["10.96.0.3"]));
    }
}

#[tokio::test]
async fn nothing_is_written_for_a_cluster_that_cannot_be_read_or_adopted() {
    let fit = Cluster::of("m1 m2 w1 w2");
    let mut cluster = fit.clone();
    cluster.moved =
        [("w1", "192.0.2.1"), ("w2", "192.0.2.2")].map(|(name, at)| (name.to_owned(), at.to_owned())).into();
    let error = refusal(&cluster).await;
    assert!(error.contains("w1: cannot read it at 198.51.100.21") && error.contains("--host w2=ADDRESS"), "{error}");
    let folder = TempDir::new().unwrap();
    let swapped = attempt(&cluster, &folder, &[("w1", "192.0.2.2"), ("w2", "192.0.2.1")]).await.unwrap_err();
    assert!(swapped.message.contains("does not have this Node's address"), "{swapped}");
    assert!(
        attempt(&cluster, &folder, &[("w9", "192.0.2.2")]).await.unwrap_err().message.contains("no Node named `w9`")
    );
    attempt(&cluster, &folder, &[("w1", "192.0.2.1"), ("w2", "root@192.0.2.2:2222")]).await.unwrap();
    let written = fs::read_to_string(folder.path().join("kpush.toml")).unwrap();
    assert!(written.contains(r#"address = "root@192.0.2.2:2222", node_ip = "198.51.100.22""#), "{written}");
    assert!(attempt(&fit, &folder, &[]).await.unwrap_err().message.ends_with("kpush.toml exists already"));
    assert_eq!(fs::read_to_string(folder.path().join("kpush.toml")).unwrap(), written);

    for (host, path, cause) in [
        ("m2", "/etc/kubernetes/pki/ca.key", "m2: the key /etc/kubernetes/pki/ca.key is missing"),
        ("m1", "/etc/kubernetes/manifests/etcd.yaml", "m1: its etcd is no static pod"),
        ("w1", crate::kubeadm::KUBELET_FLAGS_PATH, "w1: kubeadm did not set it up"),
    ] {
        let mut cluster = fit.clone();
        cluster.hosts.get_mut(host).unwrap().remove(path);
        assert!(refusal(&cluster).await.contains(cause), "{cause}");
    }
    let mut cluster = fit.clone();
    cluster.flags("m2", API_SERVER, &["--advertise-address=192.0.2.12"]);
    assert!(refusal(&cluster).await.contains("m2: its API server is at 192.0.2.12, and its Node at 198.51.100.12"));
    let mut cluster = fit.clone();
    cluster.edit("w1", KUBELET_CONFIG_PATH, |config| config["maxpods"] = json!(1));
    let error = refusal(&cluster).await;
    assert!(error.contains("an inventory cannot hold") && error.contains("maxpods"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn anothers_coredns_is_taken_over_behind_the_gate_and_put_back_if_that_fails() {
    let fixture = Fixture::new(1, 1);
    fixture.append("[addons]\ncoredns = false");
    let mut fixture = fixture.installed().await;
    let theirs = Cluster::of("m1").objects.into_iter().filter(|(name, _)| name.ends_with("dns"));
    theirs.for_each(|(_, object)| fixture.world.put_object(&object));
    fixture.replace("coredns = false", "[dns]\ncorefile = \"Corefile\"");
    let corefile = |fixture: &Fixture| {
        let mut objects = fixture.world.api.objects.values();
        objects.find_map(|it| Some((it.body["data"]["Corefile"].as_str()?.to_owned(), it.is_own()))).unwrap()
    };
    let taking = up().with(Flag::TakeOver, "coredns");
    assert!(fixture.refusal(&taking).await.contains("dns.corefile: cannot read Corefile"));

    fixture.write("Corefile", ".:53 {\n    no-such-plugin\n}\n");
    let failure = fixture.failure(&taking).await;
    assert!(failure.contains("the cluster is back on what it had before"), "{failure}");
    assert_eq!(corefile(&fixture), (COREFILE.to_owned(), false));

    fixture.write("Corefile", COREFILE);
    fixture.run(&taking).await;
    assert_eq!(corefile(&fixture), (COREFILE.to_owned(), true));
    fixture.assert_converged().await;
    fixture.write("Corefile", COREFILE.replace("ready", "errors"));
    fixture.converge().await;
    assert!(corefile(&fixture).0.contains("errors"));
}
