//! Changes through the API, made by a master's own kubectl so that it matches the cluster's version.

use serde_json::{Value, json};

use super::etcdctl;
use super::request::{Master, again, succeeded};
use crate::error::{Error, Result};
use crate::names::{HostName, command_line};
use crate::observe::cluster::{CORDONED_ANNOTATION, Cordon, Node};
use crate::observe::workloads::{Wanted, Workloads};
use crate::plan::{ApiAction, node_patch};

pub async fn call(master: &Master<'_>, action: &ApiAction) -> Result<()> {
    match action {
        ApiAction::Apply { objects, server_side, .. } => apply(master, objects, *server_side).await,
        ApiAction::Prune(object) => {
            let namespace = object.namespace.as_deref().unwrap_or("default");
            delete(master, &object.kind, namespace, &object.name).await
        }
        ApiAction::DeleteNode(name) => delete(master, "Node", "default", name.as_str()).await,
        ApiAction::AddLearner { name, peer_url } => etcdctl::add_learner(master, name, peer_url).await,
        ApiAction::Promote { peer_url, .. } => etcdctl::promote(master, peer_url).await,
        ApiAction::RemoveMember { id, .. } => etcdctl::remove(master, *id).await,
        ApiAction::Node { name, wanted } => patch(master, name, |node| node_patch(node, wanted)).await,
        ApiAction::Cordon(name) => {
            patch(master, name, |node| node.cordon.is_none().then(|| cordon(node, json!(true), json!("true")))).await
        }
        ApiAction::Uncordon(name) => {
            patch(master, name, |node| {
                (node.cordon == Some(Cordon::Kpush)).then(|| cordon(node, Value::Null, Value::Null))
            })
            .await
        }
        ApiAction::Drain { node, flags, override_budgets, .. } => {
            if *override_budgets {
                delete_stuck_pods(master, node).await?;
            }
            // A short try, repeated by the executor, leaves this master's shell free for other drains.
            let drain = ["drain", node.as_str(), "--ignore-daemonsets", "--timeout=3s"];
            kube(master, &[&drain, flags.as_slice()].concat(), &[]).await.map(drop).map_err(again)
        }
    }
}

async fn kube(master: &Master<'_>, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    // The exit status for "ask another master", which kubectl itself never gives.
    const NOT_READY: i32 = 75;
    let script = format!("kube {} || whose_fault {NOT_READY}\n", command_line(arguments));
    let output = master.run(&script, input).await?;
    let not_ready = output.status == NOT_READY;
    succeeded(output).map_err(|error| if not_ready { again(error) } else { error })
}

async fn apply(master: &Master<'_>, objects: &[Value], server_side: bool) -> Result<()> {
    /// What the API says while a webhook, a kind or a namespace from the same run is on its way.
    const EARLY: [&str; 4] =
        ["failed calling webhook", "no matches for kind", "is being terminated", "is currently unable"];
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
    let how: &[&str] = if server_side { &["--server-side", "--force-conflicts", "--field-manager=kpush"] } else { &[] };
    let Err(mut error) = kube(master, &[&["apply", "--filename=-"], how].concat(), list.as_bytes()).await else {
        return Ok(());
    };
    let early = error.evidence.iter().any(|line| EARLY.iter().any(|words| line.contains(words)));
    // kubectl may quote what it was given.
    let secrets = objects.iter().filter(|object| object["kind"] == "Secret");
    let values =
        secrets.flat_map(|secret| ["data", "stringData"].map(|key| secret[key].as_object())).flatten().flatten();
    for piece in values.filter_map(|(_, value)| value.as_str()).flat_map(str::lines).filter(|piece| piece.len() > 3) {
        error.evidence.iter_mut().for_each(|line| *line = line.replace(piece, "***"));
    }
    Err(if early { again(error) } else { error })
}

async fn delete(master: &Master<'_>, kind: &str, namespace: &str, name: &str) -> Result<()> {
    kube(master, &["delete", kind, name, "--namespace", namespace, "--ignore-not-found", "--wait=false"], &[])
        .await
        .map(drop)
}

/// The mark and the cordon go together, so that no stop can leave one without the other.
fn cordon(node: &Node, unschedulable: Value, mark: Value) -> Value {
    json!({
        "metadata": { "resourceVersion": node.resource_version, "annotations": { CORDONED_ANNOTATION: mark } },
        "spec": { "unschedulable": unschedulable },
    })
}

/// A Node that has not registered yet, or that another writer changed first, is worth another try.
async fn patch(master: &Master<'_>, name: &HostName, patch_for: impl Fn(&Node) -> Option<Value>) -> Result<()> {
    let answer = kube(master, &["get", "--raw", &format!("/api/v1/nodes/{name}")], &[]).await.map_err(again)?;
    let node =
        serde_json::from_slice(&answer).map_err(|error| Error::failed(format!("cannot read the Node: {error}")))?;
    match patch_for(&Node::from_json(&node)) {
        Some(patch) => {
            kube(master, &["patch", "node", name.as_str(), "--type=merge", "--patch", &patch.to_string()], &[])
                .await
                .map(drop)
                .map_err(again)
        }
        None => Ok(()),
    }
}

async fn delete_stuck_pods(master: &Master<'_>, node: &HostName) -> Result<()> {
    let output = master.run(&Workloads::script(Wanted::PodsOn(&[node.as_str()])), &[]).await?;
    let workloads = Workloads::parse(&succeeded(output).map_err(again)?)?;
    let stuck = |name: &String| workloads.budgets.iter().any(|budget| budget.name == *name && budget.is_stuck());
    for pod in workloads.pods.iter().filter(|pod| pod.node == node.as_str() && pod.budgets.iter().any(stuck)) {
        let (namespace, name) = pod.name.split_once('/').unwrap_or_default();
        delete(master, "Pod", namespace, name).await?;
    }
    Ok(())
}
