//! Carries over the settings of kubeadm's kube-proxy, which becomes a service on each host.

use serde_json::{Value, json};

use super::cluster::{Basics, ranges};
use super::values::{self, entries};
use super::{Draft, Found};
use crate::error::{Error, Result};
use crate::kubeadm::host::Pod;

const NAME: &str = "kube-proxy";
/// The settings for which zero is a value. For all others it means the default, and kubeadm writes them all out.
const ZERO_COUNTS: [&str; 7] = [
    "localhostNodePorts",
    "masqueradeBit",
    "maxPerCore",
    "min",
    "oomScoreAdj",
    "tcpCloseWaitTimeout",
    "tcpEstablishedTimeout",
];

pub fn config(found: &Found<'_>) -> Option<Value> {
    let text = found.object("ConfigMap", NAME)["data"]["config.conf"].as_str()?;
    serde_saphyr::from_str(text).ok().filter(Value::is_object)
}

pub fn read(found: &Found<'_>, basics: &Basics, draft: &mut Draft) -> Result<()> {
    let daemon_set = found.object("DaemonSet.apps", NAME);
    // A network that replaces kube-proxy often leaves the DaemonSet, with a selector that no node matches.
    let nodes = daemon_set["status"]["desiredNumberScheduled"].as_u64();
    if daemon_set.is_null() || nodes == Some(0) {
        draft.inventory["network"]["kube_proxy"] = json!(false);
        draft.report.keeps.add("no kube-proxy: no node runs kubeadm's, so kpush installs none");
        return Ok(());
    }
    let mut config = config(found).ok_or_else(|| {
        Error::failed("the ConfigMap kube-system/kube-proxy has no `config.conf` that can be read")
            .help("make it again with `kubeadm init phase addon kube-proxy`")
    })?;
    let gates = values::take(&mut config, &["featureGates"]);
    let zeros = [json!(""), json!(0), json!(false), json!("0s"), json!("0"), json!([]), json!({})];
    values::prune(&mut config, &mut |key, value| zeros.contains(value) && !ZERO_COUNTS.contains(&key));
    for own in ["apiVersion", "kind", "bindAddress", "hostnameOverride", "winkernel", "clientConnection.kubeconfig"] {
        values::take(&mut config, &Vec::from_iter(own.split('.')));
    }
    config["featureGates"] = gates.filter(|gates| !values::is_empty(gates)).unwrap_or_default();
    // kpush would narrow these three to the node's addresses and the pods' range.
    config["healthzBindAddress"] = match config["healthzBindAddress"].as_str() {
        Some(address) if !["0.0.0.0", "::"].contains(&address) => json!(address),
        _ => json!("0.0.0.0:10256"),
    };
    if config["nodePortAddresses"].is_null() {
        config["nodePortAddresses"] = json!([]);
    }
    let range = config["clusterCIDR"].as_str().unwrap_or_default();
    config["clusterCIDR"] = json!((ranges(Some(range)) != Some(basics.pods)).then_some(range));
    let mut config = values::beyond(&config, &json!({ "mode": "iptables", "metricsBindAddress": "127.0.0.1:10249" }));

    let (mut flags, place) = (json!({}), (found.first().name, NAME));
    let pod = Pod::parse(&daemon_set["spec"]["template"].to_string());
    for (name, given) in pod.iter().flat_map(|pod| &pod.flags) {
        if !["config", "hostname-override"].contains(&name.as_str()) {
            flags[name] = json!(values::one_value(name, given, place, &mut draft.report));
        }
    }
    values::drop_secrets(&mut config, place, &mut draft.report);
    values::drop_secrets(&mut flags, place, &mut draft.report);
    let names = Vec::from_iter(entries(&config).chain(entries(&flags)).map(|(name, _)| name.as_str()));
    draft.report.keeps.add(format!("kube-proxy's {}", names.join(", ")));
    draft.report.changes.add("kube-proxy becomes a service on each host, so nothing finds it by its pods any more");
    if let Some(nodes) = nodes.filter(|nodes| *nodes < found.members.len() as u64) {
        draft.report.changes.add(format!("kube-proxy runs on every node, where its DaemonSet has only {nodes}"));
    }
    draft.inventory["components"][NAME] = values::without_empty(json!({ "config": config, "flags": flags }));
    Ok(())
}
