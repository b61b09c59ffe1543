//! A fleet that only answers probes, from files in the form that real hosts send. The files are
//! stand-ins: they are made from a bare host's answer and from what a plan would put on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::error::Result;
use crate::host::helm::HelmState;
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{Host, HostId, Inventory, Role};
use crate::names::Digest;
use crate::plan::{Action, ApiAction, Applying, HostAction, Log, Plan};
use crate::probe::cluster::{ClusterState, OWNED_ANNOTATION, Owned, Question};
use crate::probe::health::{Health, HealthRequest};
use crate::probe::objects::{ObjectName, Objects};
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{ETCD_DATA_PATH, HostState, Request, STAMPS_FOLDER, block_digest, block_in, markers, to_stored};
use crate::render::chart::Chart;

pub struct Recorded<'a> {
    pub folder: PathBuf,
    /// While recording: the hosts, and the plan that has been run on them.
    pub making: Option<(&'a Inventory, &'a Plan)>,
}

impl Recorded<'_> {
    fn answer(&self, name: &str, make: impl FnOnce(&Inventory, &Plan) -> String) -> Vec<u8> {
        if let Some((inventory, plan)) = self.making {
            fs::create_dir_all(&self.folder).unwrap();
            fs::write(self.folder.join(name), make(inventory, plan)).unwrap();
        }
        fs::read(self.folder.join(name)).unwrap()
    }
}

fn probe(host: &Host, request: &Request, plan: &Plan) -> String {
    let (name, address) = (host.name.as_ref().unwrap(), &host.address);
    let mut files = BTreeMap::from([("/etc/hosts".to_owned(), (0o644, format!("127.0.1.1 {name}\n")))]);
    let (mut programs, mut sysctls, mut running) = (String::new(), String::new(), BTreeMap::new());
    for step in plan.turns.iter().filter(|turn| turn.host.as_ref() == Some(name)).flat_map(|turn| turn.steps()) {
        let mut put = |path: &str, mode: u32, text: String| drop(files.insert(path.to_owned(), (mode, text)));
        match &step.action {
            Action::Gate(gate) => running.extend(gate.units.clone()),
            Action::Host(HostAction::Write { path, content, mode, .. }) => put(path, *mode, content.text.to_string()),
            Action::Host(HostAction::Record { path, content }) => put(path, 0o600, content.text.to_string()),
            Action::Host(HostAction::Stamp { playbook, stamp }) => {
                put(&format!("{STAMPS_FOLDER}/{playbook}.json"), 0o600, to_stored(&stamp.as_deref()));
            }
            Action::Host(HostAction::Block { path, playbook, content: Some(content), .. }) => {
                let [begin, end] = markers(playbook);
                put(path, 0o644, format!("127.0.1.1 {name}\n{begin}\n{}{end}\n", content.text));
            }
            Action::Host(HostAction::Remove(path)) => drop(files.remove(path)),
            Action::Host(HostAction::Install { path, digest }) => writeln!(programs, "81ed {digest} 1 {path}").unwrap(),
            Action::Host(HostAction::Sysctl { key, value }) => {
                writeln!(sysctls, "==> {} <==\n{value}", key.replace('.', "/")).unwrap();
            }
            _ => {}
        }
    }
    if running.contains_key("etcd.service") {
        files.insert(ETCD_DATA_PATH.to_owned(), (0o700, String::new()));
    }
    let (mut units, mut processes) = (String::new(), String::new());
    // A host reports its static pods after systemd's units.
    let (pods, services): (Vec<_>, Vec<_>) = request.health.units.iter().partition(|unit| unit.ends_with(".pod"));
    for (pid, unit) in (100..).zip(services.into_iter().chain(pods)) {
        let state = if running.contains_key(unit) { "active\nUnitFileState=enabled" } else { "inactive" };
        writeln!(units, "Id={unit}\nMainPID={pid}\nActiveState={state}\n").unwrap();
        processes.extend(running.get(unit).into_iter().flatten().map(|digest: &Digest| format!("{pid} {digest}\n")));
    }
    let status = if plan.is_empty() { 7 } else { 0 };
    let checks: String = (0..request.health.checks.len()).map(|number| format!("{number} {status} \n")).collect();
    let lines = |names: &BTreeSet<String>| String::from_iter(names.iter().map(|name| format!("{name}\n")));
    let (mut unsent, mut digest) = (String::new(), String::new());
    if let Some((path, playbook)) = &request.digested {
        let (_, text) = files.remove(path).unwrap();
        let hashed = block_in(text.as_bytes(), playbook).map_or(Digest::of(""), |block| block_digest(&block, playbook));
        (unsent, digest) = (format!("81a4 root:root {} {path}\n", text.len()), format!("{hashed}  -\n"));
    }
    let listing =
        files.iter().map(|(path, (mode, text))| format!("{:x} root:root {} {path}\n", mode | 0o100000, text.len()));
    let sections = [
        ("facts", format!("hostname {name}\narch x86_64\nsystemd 252\ncgroup2 yes\npackages apt-get\n")),
        ("addresses", format!("|-- {address}\n/32 host LOCAL\n")),
        ("resolvers", "/etc/resolv.conf 198.18.0.1\n".to_owned()),
        ("commands", lines(&request.commands)),
        ("modules", lines(&request.modules)),
        ("sysctls", sysctls),
        ("programs", programs),
        ("units", units),
        ("running", processes),
        ("checks", checks),
        ("digested-file", unsent),
        ("block-digest", digest),
        ("files", listing.collect()),
        ("contents", files.values().map(|(_, text)| text.as_str()).collect()),
    ];
    sections.map(|(name, text)| format!("\n@@{name}\n{text}")).concat()
}

fn cluster(inventory: &Inventory, plan: &Plan) -> String {
    let node = |host: &Host| {
        let owned = json!(Owned { labels: host.labels.clone(), taints: host.taints.clone() }).to_string();
        let conditions = [("Ready", "True"), ("NetworkUnavailable", "False")];
        json!({
            "metadata": { "name": host.name, "labels": host.labels, "annotations": { OWNED_ANNOTATION: owned } },
            "spec": { "taints": host.taints },
            "status": { "conditions": conditions.map(|(kind, status)| json!({ "type": kind, "status": status })) },
        })
    };
    let member = |(id, host): (usize, &Host)| json!({ "ID": id, "name": host.name, "peerURLs": [format!("https://{}:2380", host.address)] });
    let masters = inventory.hosts.iter().filter(|host| host.role == Role::Master);
    let mut objects: Vec<Value> = Vec::new();
    for step in plan.steps() {
        if let Action::Api(ApiAction::Apply { objects: applied, .. }) = &step.action {
            objects.extend(applied.iter().cloned());
        }
    }
    for object in &mut objects {
        let count = object["spec"]["replicas"].clone();
        object["status"] = json!({ "replicas": count, "updatedReplicas": count, "availableReplicas": count });
    }
    let sections = [
        ("members", json!({ "members": Vec::from_iter(masters.enumerate().map(member)) })),
        ("nodes", json!({ "items": Vec::from_iter(inventory.hosts.iter().map(node)) })),
        ("objects", json!({ "items": objects })),
        ("complete", json!("yes")),
    ];
    sections.map(|(name, json)| format!("\n@@{name}\n{json}\n")).concat()
}

fn unrecorded<T>() -> T {
    panic!("only what a plan asks for has been recorded")
}

impl HostReader for Recorded<'_> {
    async fn probe(&self, host: HostId, request: &Request) -> Result<HostState> {
        // Build the script as a real fleet would, so that benchmarks include its cost.
        std::hint::black_box(request.script());
        request.parse(&self.answer(&format!("{host:?}"), |inventory, plan| probe(inventory.host(host), request, plan)))
    }

    async fn health(&self, _: HostId, _: &HealthRequest) -> Result<Health> {
        Ok(Health::default())
    }

    async fn journal(&self, _: HostId, _: &str) -> Result<String> {
        unrecorded()
    }
}

impl ClusterReader for Recorded<'_> {
    async fn observe(&self, _: HostId, question: &Question) -> Result<ClusterState> {
        Ok(ClusterState::parse(question, &self.answer("cluster", cluster)).0)
    }

    async fn immutable(&self, _: HostId, _: &[Value], _: bool, _: Applying) -> Result<BTreeMap<ObjectName, String>> {
        unrecorded()
    }

    async fn violations(&self, _: HostId, _: &[Value]) -> Result<Vec<Option<String>>> {
        unrecorded()
    }

    async fn render_chart(&self, _: HostId, _: &Chart, _: bool) -> Result<Result<Vec<Value>, String>> {
        unrecorded()
    }

    async fn helm_state(&self, _: HostId) -> Result<HelmState> {
        unrecorded()
    }

    async fn objects(&self, _: HostId, _: &BTreeSet<String>) -> Result<Objects> {
        unrecorded()
    }

    async fn search(&self, _: HostId, _: &crate::probe::search::Search) -> Result<Objects> {
        unrecorded()
    }

    async fn workloads(&self, _: HostId, _: Wanted<'_>) -> Result<Workloads> {
        unrecorded()
    }

    async fn explain(&self, _: HostId, _: &ObjectName, _: Log) -> Result<String> {
        unrecorded()
    }
}
