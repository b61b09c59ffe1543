//! Changes through the API, made by a master's own kubectl so that it matches the cluster's version. An error about a
//! Secret never quotes its values.

use serde_json::{Value, json};

use super::etcdctl;
use super::request::{Master, again, succeeded};
use crate::error::{Error, Result};
use crate::names::{HostName, command_line, quote};
use crate::plan::{ApiAction, Applying, Dependents, node_patch};
use crate::probe::cluster::{CORDONED_ANNOTATION, Cordon, Node};
use crate::probe::objects::ObjectName;
use crate::probe::search;
use crate::probe::workloads::{Wanted, Workloads};
use crate::render::secret;
use crate::ssh::Output;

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
        ApiAction::DeleteNode(name) => delete(master, "Node", "default", name.as_str()).await,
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
    run(master, &format!("kube {}", command_line(arguments)), input).await
}

/// Phrases in kubectl's errors which mean that the API server or etcd was too busy, and not that it refused.
const OVERLOADED: [&str; 11] = [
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
fn outcome(output: Output) -> Result<Vec<u8>> {
    let may_pass = output.status == NOT_READY || OVERLOADED.iter().any(|words| output.stderr.contains(words));
    succeeded(output).map_err(|error| if may_pass { again(error) } else { error })
}

/// Phrases in the API's errors which mean that a webhook, a kind or a namespace is not ready yet, so a retry may work.
const EARLY: [&str; 4] =
    ["failed calling webhook", "no matches for kind", "is being terminated", "is currently unable"];

async fn apply(master: &Master<'_>, objects: &[Value], server_side: bool, how: Applying) -> Result<()> {
    let manager = format!("--field-manager={}", search::FIELD_MANAGER);
    let command: &[&str] = match (how, server_side) {
        (Applying::Replace, true) => &["replace", &manager],
        (Applying::Replace, false) => &["replace", "--save-config"],
        (_, true) => &["apply", "--server-side", "--force-conflicts", &manager],
        (_, false) => &["apply"],
    };
    let send = async |objects: &[&Value]| {
        let items = Vec::from_iter(objects.iter().copied().map(secret::as_stored));
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string();
        kube(master, &[command, &["--filename=-"]].concat(), list.as_bytes()).await.map(drop).map_err(|error| {
            let early = error.evidence.iter().any(|line| EARLY.iter().any(|words| line.contains(words)));
            if early { again(error) } else { error }
        })
    };
    let Err(error) = send(&Vec::from_iter(objects)).await else { return Ok(()) };
    let (secrets, others): (Vec<&Value>, Vec<&Value>) = objects.iter().partition(|object| secret::is_secret(object));
    if secrets.is_empty() {
        return Err(error);
    }
    // Send the other objects again without the Secrets. If one of them is at fault, its error can be shown whole.
    if !others.is_empty() {
        send(&others).await?;
    }
    Err(without_values(error, secrets.into_iter().map(ObjectName::of)))
}

/// Replaces an error's evidence with the Secrets' names and any known harmless phrases. kubectl, the API and webhooks
/// quote a Secret's old and new values in more spellings than could be blanked out.
fn without_values(mut error: Error, secrets: impl IntoIterator<Item = ObjectName>) -> Error {
    const KNOWN: [&str; 12] = [
        "field is immutable",
        "illegal base64",
        "field not declared in schema",
        "unknown field",
        "Required value",
        "Too long",
        "Invalid value",
        "exceeded quota",
        "denied",
        "is forbidden",
        "not found",
        "refused",
    ];
    let said = std::mem::take(&mut error.evidence).join("\n");
    let phrases =
        Vec::from_iter(KNOWN.into_iter().chain(EARLY).chain(OVERLOADED).filter(|phrase| said.contains(phrase)));
    let mut names = Vec::from_iter(secrets);
    if names.iter().any(|name| said.contains(&name.name)) {
        names.retain(|name| said.contains(&name.name));
    }
    let names = Vec::from_iter(names.iter().map(ToString::to_string)).join(", ");
    let error = error.evidence(format!("kubectl's words about {names} are not shown, as they may quote a value"));
    let error = if phrases.is_empty() { error } else { error.evidence(format!("among them: {}", phrases.join("; "))) };
    error.help("to read them, give the Secret to `kubectl apply --server-side --dry-run=server -f -`")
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

async fn delete(master: &Master<'_>, kind: &str, namespace: &str, name: &str) -> Result<()> {
    kube(master, &["delete", kind, name, "--namespace", namespace, "--ignore-not-found", "--wait=false"], &[])
        .await
        .map(drop)
}

/// The patch that sets a Node's `unschedulable` and kpush's cordon annotation together, so that a run that stops cannot
/// leave one without the other.
fn cordon(node: &Node, unschedulable: Value, mark: Value) -> Value {
    json!({
        "metadata": { "resourceVersion": node.resource_version, "annotations": { CORDONED_ANNOTATION: mark } },
        "spec": { "unschedulable": unschedulable },
    })
}

/// Reads a Node and applies the patch that `patch_for` makes for it, if any. Failures are marked for another try, since
/// the Node may not have registered yet, or another writer may have changed it first.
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

    #[test]
    fn an_error_about_a_secret_has_its_name_and_cause_and_no_value() {
        let secret =
            |name: &str| json!({ "kind": "Secret", "metadata": { "name": name }, "stringData": { "pin": "731" } });
        let said = r#"applying patch {"data":{"pin":"NzMx"}} to old value b2xk: Secret "safe" is invalid: "731": field is immutable"#;
        let error = without_values(
            Error::failed("exit status 1").evidence(said),
            [secret("safe"), secret("other")].iter().map(ObjectName::of),
        );
        let shown = error.to_string();
        assert!(shown.contains("Secret safe are") && shown.contains("field is immutable"), "{shown}");
        assert!(["731", "NzMx", "b2xk", "other"].iter().all(|word| !shown.contains(word)), "{shown}");
    }
}
