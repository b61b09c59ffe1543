//! Changes through the API, made by a master's own kubectl so that it matches the cluster's version.

use serde_json::{Value, json};

use super::apply::{apply, without_values};
use super::request::{Master, again, shortened, succeeded};
use super::{etcdctl, rewrite};
use crate::error::{Error, Result};
use crate::names::{HostName, command_line, quote};
use crate::plan::{ApiAction, Dependents, node_patch};
use crate::probe::cluster::{CORDONED_ANNOTATION, Cordon, HOOKS_ANNOTATION, HookMark, Node};
use crate::probe::objects::ObjectName;
use crate::probe::search::{self, Search};
use crate::probe::workloads::{Wanted, Workloads};
use crate::ssh::Output;
use crate::state::credentials::Revocations;

pub async fn call(master: &Master<'_>, action: &ApiAction) -> Result<()> {
    match action {
        ApiAction::Apply { objects, server_side, how, .. } => apply(master, objects, *server_side, *how).await,
        ApiAction::Prune(object, Dependents::Deleted) => {
            let namespace = object.namespace.as_deref().unwrap_or("default");
            delete(master, &object.kind, namespace, &object.name).await
        }
        ApiAction::Prune(object, Dependents::Kept { owner }) => delete_alone(master, object, owner).await,
        ApiAction::DropKeys(secret, keys) => {
            let patch = json!({ "data": Value::from_iter(keys.iter().map(|key| (key.clone(), Value::Null))) });
            let (namespace, patch) = (secret.namespace.as_deref().unwrap_or("default"), patch.to_string());
            let arguments =
                ["patch", "secret", &secret.name, "--namespace", namespace, "--type=merge", "--patch", &patch];
            kube(master, &arguments, b"").await.map(drop).map_err(|error| without_values(error, [secret.clone()]))
        }
        ApiAction::Patch(ObjectName { kind, namespace, name }, patch) => {
            let (namespace, patch) = (namespace.as_deref().unwrap_or("default"), patch.to_string());
            let arguments = ["patch", kind, name, "--namespace", namespace, "--type=merge", "--patch", &patch];
            kube(master, &arguments, b"").await.map(drop)
        }
        ApiAction::DeleteNode(name) => delete(master, "Node", "default", name.as_str()).await,
        ApiAction::Evict { pod, uid, version, .. } => evict(master, pod, uid, version).await,
        ApiAction::Unbind { revoked, .. } => unbind(master, revoked).await,
        ApiAction::RewriteSecrets { prefix } => rewrite::secrets(master, prefix).await,
        ApiAction::AddLearner { name, peer_url } => etcdctl::add_learner(master, name, peer_url).await,
        ApiAction::Promote { peer_url, .. } => etcdctl::promote(master, peer_url).await,
        ApiAction::RemoveMember { id, .. } => etcdctl::remove(master, *id).await,
        ApiAction::ReaddressMember { peer_url, .. } => etcdctl::readdress(master, peer_url).await,
        ApiAction::RestartPod { node, daemon_set } => {
            let (label, place) =
                (format!("--selector=k8s-app={daemon_set}"), format!("--field-selector=spec.nodeName={node}"));
            // This waits until the old pod is gone, so that the gate after it can only see the new one.
            let delete = ["delete", "pods", "--namespace=kube-system", &label, &place, "--timeout=60s"];
            kube(master, &delete, &[]).await.map(drop).map_err(again)
        }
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
        ApiAction::OweHooks(name) => {
            patch(master, name, |node| node.hooks.clone().map(|old| mark_hooks(&HookMark { ready: false, ..old })))
                .await
        }
        ApiAction::MarkHooks { node, pool } => {
            patch(master, node, |_| Some(mark_hooks(&HookMark { pool: pool.clone(), ready: true }))).await
        }
        ApiAction::Drain { node, flags, override_budgets, .. } => {
            // After its leader has restarted, no controller manager acts until the lease runs out. A pod that was
            // evicted meanwhile would still get its Service's traffic after it had ended.
            if read_node(master, node).await?.is_cordon_unnoticed() {
                let help = "start kube-controller-manager on a master, or pass --no-drain; then run the command again";
                return Err(again(Error::failed("no controller manager has acted on the cordon").help(help)));
            }
            if *override_budgets {
                delete_stuck_pods(master, node).await?;
            }
            // A short try, repeated by the executor, leaves this master's shell free for other drains.
            let drain = ["drain", node.as_str(), "--ignore-daemonsets", "--timeout=3s"];
            kube(master, &[&drain, flags.as_slice()].concat(), &[]).await.map(drop).map_err(again)
        }
    }
}

pub(super) async fn kube(master: &Master<'_>, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    run(master, &format!("kube {}", command_line(arguments)), input).await
}

/// Phrases in kubectl's errors which mean that the API server or etcd was too busy, and not that it refused.
pub(super) const OVERLOADED: [&str; 11] = [
    "etcdserver: request timed out",
    "etcdserver: leader changed",
    "too many requests",
    "context deadline exceeded",
    "TLS handshake timeout",
    "i/o timeout",
    "unable to return a response in the time allotted",
    "request did not complete within",
    "client connection lost",
    "connection reset by peer",
    "was refused - did you specify",
];

/// Runs kubectl commands on the master.
async fn run(master: &Master<'_>, commands: &str, input: &[u8]) -> Result<Vec<u8>> {
    outcome(master.run(&format!("{commands} || exit_if_api_down {NOT_READY}\n"), input).await?)
}

/// The exit status for "ask another master", which kubectl itself never gives.
const NOT_READY: i32 = 75;

/// What kubectl printed, or its error. That is marked for another try if the API server is unwell or was overloaded: a
/// server that has just timed out on a write can pass its health check a moment later.
fn outcome(mut output: Output) -> Result<Vec<u8>> {
    output.stderr = shortened(&output.stderr);
    let may_pass = output.status == NOT_READY || OVERLOADED.iter().any(|words| output.stderr.contains(words));
    succeeded(output).map_err(|error| if may_pass { again(error) } else { error })
}

/// Deletes an object and its pods, and leaves all else that it owns. The two deletions are one request, which
/// outlives its connection, since pods that have lost their owner could not be found again.
async fn delete_alone(master: &Master<'_>, object: &ObjectName, owner: &str) -> Result<()> {
    let namespace = object.namespace.as_deref().unwrap_or("default");
    let delete = |what: &[&str]| {
        format!("kube delete --namespace {} --ignore-not-found --wait=false {}", quote(namespace), command_line(what))
    };
    // Every release takes this spelling of `--cascade=orphan`, and legacy ones take no other.
    let mut commands = delete(&["--cascade=false", &object.kind, &object.name]);
    if object.kind != "Secret" && !object.outlives_its_manifest() {
        let list =
            ["get", "pods,replicasets.apps,controllerrevisions.apps", "--namespace", namespace, "-o", search::OWNERS];
        let listed = search::owners(&String::from_utf8_lossy(&kube(master, &list, &[]).await?));
        let owned = listed.iter().filter(|each| search::is_owned_by(each, owner)).map(ObjectName::of);
        let owned = Vec::from_iter(owned.map(|each| format!("{}/{}", each.kind, each.name)));
        if !owned.is_empty() {
            commands = format!("{commands} && {}", delete(&Vec::from_iter(owned.iter().map(String::as_str))));
        }
    }
    run(master, &commands, &[]).await.map(drop)
}

/// Deletes the bindings of revoked credentials. Each is emptied first, as one that a finalizer holds up would still count.
async fn unbind(master: &Master<'_>, revoked: &Revocations) -> Result<()> {
    let listed = succeeded(master.run(&Search::Bindings.script(), &[]).await?).map_err(again)?;
    for credential in revoked.still_bound(&Search::Bindings.parse(&listed)?) {
        let (ObjectName { kind, name, .. }, empty) = (credential.object_name(), r#"{"subjects":null}"#);
        kube(master, &["patch", &kind, &name, "--type=merge", "--patch", empty], &[]).await.map_err(again)?;
        delete(master, &kind, "default", &name).await?;
    }
    Ok(())
}

async fn delete(master: &Master<'_>, kind: &str, namespace: &str, name: &str) -> Result<()> {
    kube(master, &["delete", kind, name, "--namespace", namespace, "--ignore-not-found", "--wait=false"], &[])
        .await
        .map(drop)
}

async fn evict(master: &Master<'_>, pod: &ObjectName, uid: &str, version: &str) -> Result<()> {
    let (namespace, name) = (pod.namespace.as_deref().unwrap_or("default"), &pod.name);
    let eviction = json!({
        "apiVersion": version, "kind": "Eviction", "metadata": { "namespace": namespace, "name": name },
        "deleteOptions": { "preconditions": { "uid": uid } },
    });
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
    let says = |error: &Error, words: &str| error.evidence.iter().any(|line| line.contains(words));
    match kube(master, &["create", "--raw", &path, "--filename=-"], eviction.to_string().as_bytes()).await {
        // The pod has gone by itself, or its name is its successor's by now.
        Err(error) if says(&error, "(NotFound)") || says(&error, "UID in precondition") => Ok(()),
        Err(error) if says(&error, "(TooManyRequests)") || says(&error, "(Conflict)") => {
            Err(again(error.help("give its disruption budget room, or delete the pod; then run the command again")))
        }
        outcome => outcome.map(drop),
    }
}

/// The patch that sets a Node's `unschedulable` and kpush's cordon annotation together, so that a run that stops cannot
/// leave one without the other.
fn cordon(node: &Node, unschedulable: Value, mark: Value) -> Value {
    json!({
        "metadata": { "resourceVersion": node.resource_version, "annotations": { CORDONED_ANNOTATION: mark } },
        "spec": { "unschedulable": unschedulable },
    })
}

fn mark_hooks(mark: &HookMark) -> Value {
    json!({ "metadata": { "annotations": { HOOKS_ANNOTATION: json!(mark).to_string() } } })
}

async fn read_node(master: &Master<'_>, name: &HostName) -> Result<Node> {
    let answer = kube(master, &["get", "--raw", &format!("/api/v1/nodes/{name}")], &[]).await.map_err(again)?;
    let node =
        serde_json::from_slice(&answer).map_err(|error| Error::failed(format!("cannot read the Node: {error}")))?;
    Ok(Node::from_json(&node))
}

/// Reads a Node and applies the patch that `patch_for` makes for it, if any. Failures are marked for another try, since
/// the Node may not have registered yet, or another writer may have changed it first.
async fn patch(master: &Master<'_>, name: &HostName, patch_for: impl Fn(&Node) -> Option<Value>) -> Result<()> {
    match patch_for(&read_node(master, name).await?) {
        Some(patch) => {
            kube(master, &["patch", "node", name.as_str(), "--type=merge", "--patch", &patch.to_string()], &[])
                .await
                .map(drop)
                .map_err(again)
        }
        None => Ok(()),
    }
}

/// Deletes the node's pods that are covered by a disruption budget which can never allow an eviction.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    #[test]
    fn an_overloaded_api_is_tried_again_and_a_refusal_is_not() {
        let kind = |said: &str| {
            let error = outcome(Output { status: 1, stdout: Vec::new(), stderr: said.to_owned() }).unwrap_err();
            assert_eq!(error.evidence, [said]);
            error.kind
        };
        assert_eq!(kind("Error from server: etcdserver: request timed out"), Kind::Unreachable);
        assert_eq!(kind("Unable to connect to the server: net/http: TLS handshake timeout"), Kind::Unreachable);
        assert_eq!(kind(r#"The ClusterRoleBinding "a" is invalid: roleRef: cannot change roleRef"#), Kind::Failed);
    }
}
