//! A stand-in for a kubeadm cluster: files and objects in kubeadm's layout, behind a fleet that can only be read.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::host::fleet::FirstBoot;
use crate::host::helm::HelmState;
use crate::host::simulated::File;
use crate::host::{ClusterReader, HostReader, Provision};
use crate::inventory::{HostId, Inventory, MachineGroup};
use crate::kubeadm::{self, manifest_path};
use crate::plan::{Applying, Log};
use crate::probe::cluster::{Api, ClusterState, EtcdMember, Node, Question};
use crate::probe::health::{Health, HealthRequest};
use crate::probe::objects::{Object, ObjectName, Objects};
use crate::probe::search::Search;
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{Facts, FileState, HostState, Request};
use crate::provider::Listed;
use crate::render::chart::Chart;

pub const CONTAINERD: &str = "/etc/containerd/config.toml";
pub const COREFILE: &str = ".:53 {\n    health\n    ready\n    kubernetes cluster.local \n    log \"{{ x }}\" \\\n}\n";

#[derive(Clone, Default)]
pub struct Cluster {
    /// Each host's files, by its name. Hosts called m* are masters.
    pub hosts: BTreeMap<String, BTreeMap<String, File>>,
    /// The objects, by their kinds and names, such as `Node/m1`.
    pub objects: BTreeMap<String, Value>,
    /// The hosts that answer at an address other than their Node's.
    pub moved: BTreeMap<String, String>,
}

/// m1 is at 198.51.100.11, and w1 at 198.51.100.21.
fn address(name: &str) -> String {
    format!("198.51.100.{}{}", if name.starts_with('m') { 1 } else { 2 }, &name[1..])
}

impl Cluster {
    pub fn of(names: &str) -> Self {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut cluster = Self::default();
        for name in names.split(' ') {
            cluster.add_node(name);
            if name.starts_with('m') {
                cluster.add_control_plane(name, &key);
            }
        }
        cluster.add_addons();
        cluster
    }

    fn add_node(&mut self, name: &str) {
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "systemd",
            "authentication": { "anonymous": { "enabled": false }, "webhook": { "cacheTTL": "0s", "enabled": true } },
            "clusterDNS": ["10.96.0.10"], "clusterDomain": "cluster.local", "healthzPort": 10248, "memorySwap": {},
            "staticPodPath": "/etc/kubernetes/manifests", "syncFrequency": "0s", "rotateCertificates": true,
        });
        self.write(name, kubeadm::KUBELET_CONFIG_PATH, kubelet.to_string());
        self.write(
            name,
            kubeadm::KUBELET_FLAGS_PATH,
            "KUBELET_KUBEADM_ARGS=\"--pod-infra-container-image=x/pause:1\"\n",
        );
        let cri = "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'registry.k8s.io/pause:3.8'";
        self.write(
            name,
            CONTAINERD,
            format!("version = 2\n{cri}\ncontainerd.runtimes.runc.options.SystemdCgroup = true\n"),
        );
        let mut node = json!({
            "kind": "Node",
            "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name, "kubernetes.io/os": "linux" } },
            "status": {
                "addresses": [{ "type": "InternalIP", "address": address(name) }],
                "nodeInfo": { "kubeletVersion": "v1.34.3", "containerRuntimeVersion": "containerd://1.7.29" },
            },
        });
        if name.starts_with('m') {
            node["spec"]["taints"] =
                json!([{ "key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule" }]);
        }
        self.objects.insert(format!("Node/{name}"), node);
    }

    fn add_control_plane(&mut self, name: &str, key: &rcgen::KeyPair) {
        let own = address(name);
        for pair in kubeadm::KEY_PATHS.chunks(2) {
            self.write(name, pair[0], key.public_key_pem());
            self.write(name, pair[1], key.serialize_pem());
        }
        self.certify(name, &[]);
        let flags = [
            format!(
                "--name={name} --data-dir=/var/lib/etcd --listen-client-urls=https://127.0.0.1:2379,https://{own}:2379"
            ),
            format!(
                "--advertise-address={own} --service-cluster-ip-range=10.96.0.0/12 --enable-bootstrap-token-auth=true \
                 --service-account-issuer=https://kubernetes.default.svc.cluster.local"
            ),
            "--cluster-name=kubernetes --allocate-node-cidrs=true --cluster-cidr=10.244.0.0/16".to_owned(),
            "--bind-address=127.0.0.1 --leader-elect=true".to_owned(),
        ];
        for (component, flags) in kubeadm::COMPONENTS.into_iter().zip(flags) {
            let tag = if component == "etcd" { "3.6.5-0" } else { "v1.34.3" };
            let mounts = [("k8s-certs", "/etc/kubernetes"), ("etcd-data", "/var/lib/etcd")];
            let container = json!({
                "image": format!("registry.k8s.io/{component}:{tag}"),
                "command": Vec::from_iter([component].into_iter().chain(flags.split(' '))),
                "volumeMounts": mounts.map(|(name, path)| json!({ "name": name, "mountPath": path })),
            });
            let volumes = mounts.map(|(name, path)| json!({ "name": name, "hostPath": { "path": path } }));
            let pod = json!({ "spec": { "containers": [container], "volumes": volumes } });
            self.write(name, &manifest_path(component), pod.to_string());
        }
    }

    fn add_addons(&mut self) {
        let labels = json!({ "k8s-app": "kube-dns" });
        let container = json!({
            "name": "coredns", "image": "registry.k8s.io/coredns/coredns:v1.12.1", "args": ["-conf", "/etc/coredns/Corefile"],
            "ports": [{ "name": "dns", "containerPort": 53 }, { "name": "dns-tcp", "containerPort": 53 }],
            "readinessProbe": { "httpGet": { "path": "/ready" } }, "livenessProbe": { "httpGet": { "path": "/health" } },
            "resources": { "limits": { "memory": "170Mi" } },
        });
        let volumes = json!([{ "name": "config-volume", "configMap": { "name": "coredns" } }]);
        let pod = json!({ "containers": [container], "dnsPolicy": "Default", "volumes": volumes });
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        let spec = json!({ "replicas": 2, "selector": { "matchLabels": labels }, "template": template });
        self.put("Deployment/coredns", json!({ "spec": spec }));
        self.put("Service/kube-dns", json!({ "spec": { "clusterIP": "10.96.0.10", "selector": labels } }));
        self.put("ConfigMap/coredns", json!({ "data": { "Corefile": COREFILE } }));
        self.put("DaemonSet/kube-proxy", json!({}));
        let proxy =
            "clusterCIDR: 10.244.0.0/16\nmode: ''\nnodePortAddresses: null\nconntrack: { min: null, udpTimeout: 0s }";
        self.put("ConfigMap/kube-proxy", json!({ "data": { "config.conf": proxy } }));
    }

    pub fn put(&mut self, name: &str, mut object: Value) {
        let (kind, own) = name.split_once('/').unwrap();
        object["apiVersion"] = json!(if ["Deployment", "DaemonSet"].contains(&kind) { "apps/v1" } else { "v1" });
        (object["kind"], object["metadata"]) = (json!(kind), json!({ "name": own, "namespace": "kube-system" }));
        self.objects.insert(name.to_owned(), object);
    }

    pub fn object(&mut self, name: &str) -> &mut Value {
        self.objects.get_mut(name).unwrap()
    }

    pub fn write(&mut self, hosts: &str, path: &str, text: impl AsRef<str>) {
        for host in hosts.split(' ') {
            self.hosts.entry(host.to_owned()).or_default().insert(path.to_owned(), File::new(text.as_ref(), 0o644));
        }
    }

    /// Edits a file that is JSON, as the manifests and the kubelet's are here.
    pub fn edit(&mut self, hosts: &str, path: &str, edit: impl Fn(&mut Value)) {
        for host in hosts.split(' ') {
            let mut value = serde_json::from_str(&self.hosts[host][path].text).unwrap();
            edit(&mut value);
            self.write(host, path, value.to_string());
        }
    }

    /// Gives a component these flags, in place of any of the same names. One without a value is only taken away.
    pub fn flags(&mut self, hosts: &str, component: &str, flags: &[&str]) {
        self.edit(hosts, &manifest_path(component), |pod| {
            let words = pod["spec"]["containers"][0]["command"].as_array_mut().unwrap();
            let name = |flag: &str| flag.split('=').next().unwrap().to_owned();
            words.retain(|word| flags.iter().all(|flag| name(flag) != name(word.as_str().unwrap())));
            words.extend(flags.iter().filter(|flag| flag.contains('=')).map(|flag| json!(flag)));
        });
    }

    /// Gives a master's API server a certificate with kubeadm's names, and these.
    pub fn certify(&mut self, master: &str, more: &[&str]) {
        let own = address(master);
        let usual = [master, &own, "10.96.0.1", "kubernetes", "kubernetes.default.svc.cluster.local"];
        let names = Vec::from_iter(usual.iter().chain(more).map(ToString::to_string));
        self.write(
            master,
            "/etc/kubernetes/pki/apiserver.crt",
            rcgen::generate_simple_self_signed(names).unwrap().cert.pem(),
        );
    }
}

pub struct Reader {
    pub cluster: Rc<Cluster>,
    pub inventory: Inventory,
}

impl HostReader for Reader {
    async fn probe(&self, host: HostId, request: &Request) -> Result<HostState> {
        let dialled = &self.inventory.host(host).address;
        let answers = |name: &String| self.cluster.moved.get(name).unwrap_or(&address(name)) == dialled;
        let found = self.cluster.hosts.iter().find(|(name, _)| answers(name));
        let (name, files) = found.ok_or_else(|| Error::unreachable("no route to host"))?;
        let mut state = HostState::bare(Facts::placeholder(name, address(name).parse().unwrap()));
        for (path, File { text, mode, owner }) in files.iter().filter(|(path, _)| request.files.contains(*path)) {
            let file = FileState { mode: *mode, owner: owner.clone(), content: Some(text.clone().into_bytes()) };
            state.files.insert(path.clone(), file);
        }
        Ok(state)
    }

    async fn health(&self, _: HostId, _: &HealthRequest) -> Result<Health> {
        unreachable!()
    }

    async fn journal(&self, _: HostId, _: &str) -> Result<String> {
        unreachable!()
    }
}

impl ClusterReader for Reader {
    async fn observe(&self, _: HostId, _: &Question) -> Result<ClusterState> {
        let nodes = self.cluster.objects.iter();
        let nodes =
            nodes.filter_map(|(name, node)| Some((name.strip_prefix("Node/")?.to_owned(), Node::from_json(node))));
        let members = self.cluster.hosts.keys().filter(|name| name.starts_with('m')).zip(1..).map(|(name, id)| {
            let peer_url = format!("https://{}:2380", address(name));
            EtcdMember { id, peer_url, name: name.clone(), learner: false, leader: id == 1 }
        });
        let api = Api { nodes: nodes.collect(), ..Api::default() };
        Ok(ClusterState { etcd: Some(members.collect()), api: Some(api), ..ClusterState::default() })
    }

    async fn search(&self, _: HostId, search: &Search) -> Result<Objects> {
        let Search::WithWriters(names) = search else { unreachable!() };
        let all = self.cluster.objects.values().map(|object| (ObjectName::of(object), Object::from_json(object)));
        Ok(all.filter(|(name, _)| names.contains(name)).collect())
    }

    async fn objects(&self, _: HostId, _: &BTreeSet<String>) -> Result<Objects> {
        unreachable!()
    }

    async fn immutable(&self, _: HostId, _: &[Value], _: bool, _: Applying) -> Result<BTreeMap<ObjectName, String>> {
        unreachable!()
    }

    async fn violations(&self, _: HostId, _: &[Value]) -> Result<Vec<Option<String>>> {
        unreachable!()
    }

    async fn render_chart(&self, _: HostId, _: &Chart, _: bool) -> Result<Result<Vec<Value>, String>> {
        unreachable!()
    }

    async fn helm_state(&self, _: HostId) -> Result<HelmState> {
        unreachable!()
    }

    async fn workloads(&self, _: HostId, _: Wanted<'_>) -> Result<Workloads> {
        unreachable!()
    }

    async fn explain(&self, _: HostId, _: &ObjectName, _: Log) -> Result<String> {
        unreachable!()
    }
}

impl Provision for Reader {
    async fn dial(&self, inventory: &Inventory, _: &BTreeSet<HostId>) -> Self {
        Self { cluster: Rc::clone(&self.cluster), inventory: inventory.clone() }
    }

    async fn list(&self, _: &MachineGroup, _: &str) -> Result<Vec<Listed>> {
        unreachable!()
    }

    async fn create(&self, _: &MachineGroup, _: &str, _: &str) -> Result<()> {
        unreachable!()
    }

    async fn delete(&self, _: &MachineGroup, _: &str, _: &str) -> Result<()> {
        unreachable!()
    }

    async fn first_boot(&self, _: HostId) -> Result<FirstBoot> {
        unreachable!()
    }
}
