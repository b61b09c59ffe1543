//! Reads what runs on every host and in the API, and has it judged by the benchmark. It takes no lock and changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use serde::Serialize;
use serde_json::Value;

use super::exec;
use crate::benchmark::{self, Host, Judged};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::Remote;
use crate::inventory::{HostId, Role};
use crate::plan::Scope;
use crate::probe::security::{Policies, Program, Running, kubelets_script, parse_kubelets};
use crate::project::Project;

/// How many kubelets one request asks. Even if each takes its whole time limit, the request stays within its own.
const KUBELETS_AT_ONCE: usize = 25;

/// The result of `kpush check --security`.
#[derive(Serialize)]
pub struct Report {
    pub cluster: String,
    pub benchmark: &'static str,
    pub controls: Vec<Judged>,
}

pub async fn check(project: &Project, fleet: &Remote, events: &Events) -> Result<Report> {
    let named = exec::choose(&project.inventory, fleet, &Scope::default()).await?;
    events.status("reading what runs");
    let read = join_all(named.iter().map(|(id, _)| read_processes(fleet, *id))).await;
    let running = |program| {
        let runs = move |read: &Result<Running>| read.as_ref().is_ok_and(|it| it.process(program).is_some());
        named.iter().zip(&read).filter(move |(_, read)| runs(read)).map(|(host, _)| host)
    };
    // Only a master is believed about the cluster, whatever a worker says that it runs.
    let masters = running(Program::ApiServer).map(|(id, _)| *id);
    let masters = Vec::from_iter(masters.filter(|id| project.inventory.host(*id).role == Role::Master));
    let nodes = Vec::from_iter(running(Program::Kubelet).map(|(_, name)| name.as_str()));
    let (policies, kubelets) = read_api(fleet, &masters, &nodes).await;

    let hosts = named.iter().zip(read).map(async |((id, name), read)| {
        let complete = async {
            let mut running = Running { kubelet: kubelets.get(name).cloned(), ..read? };
            running.add_permissions(&fleet.read_compressed(*id, &running.permissions_script()).await?);
            Ok(running)
        };
        let running = complete.await.map_err(|error: Error| {
            events.warn(format!("{name} could not be read: {}", error.message));
            "the host could not be read".to_owned()
        });
        Host { name: name.clone(), expected: expected(project, *id), running }
    });
    let controls = benchmark::judge(&join_all(hosts).await, &policies);
    Ok(Report { cluster: project.inventory.cluster.name.to_string(), benchmark: benchmark::VERSION, controls })
}

/// The programs whose absence from a host leaves their controls unknown.
fn expected(project: &Project, host: HostId) -> BTreeSet<Program> {
    let mut units = project.playbooks[host].iter().flat_map(|playbook| &playbook.units);
    let has_proxy = units.any(|unit| unit.name.as_str() == "kube-proxy.service");
    let is_expected = |program: &Program| match program {
        Program::Kubelet => true,
        Program::Proxy => has_proxy,
        _ => project.inventory.host(host).role == Role::Master,
    };
    Program::ALL.into_iter().filter(is_expected).collect()
}

/// A host's processes, with the configuration files that they name.
async fn read_processes(fleet: &Remote, host: HostId) -> Result<Running> {
    let mut running = Running::parse_processes(&fleet.read_compressed(host, &Running::processes_script()).await?);
    loop {
        let unread = running.unread();
        if unread.is_empty() {
            return Ok(running);
        }
        let output = fleet.read_compressed(host, &Running::documents_script(&unread)).await?;
        running.add_documents(unread, &output);
    }
}

/// The API's objects and the kubelets' configurations, from the first master whose API server answers.
async fn read_api(fleet: &Remote, masters: &[HostId], nodes: &[&str]) -> (Policies, BTreeMap<String, Value>) {
    for master in masters {
        let policies = Policies::parse(&fleet.read_compressed(*master, &Policies::script()).await.unwrap_or_default());
        if policies.list("namespaces").is_none() {
            continue;
        }
        let mut kubelets = BTreeMap::new();
        for nodes in nodes.chunks(KUBELETS_AT_ONCE) {
            let output = fleet.read_compressed(*master, &kubelets_script(nodes)).await.unwrap_or_default();
            kubelets.extend(parse_kubelets(nodes, &output));
        }
        return (policies, kubelets);
    }
    Default::default()
}
