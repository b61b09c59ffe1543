//! Keeps what CoreDNS had before a change, and plans the way back to it. The copy is a ConfigMap in the cluster, which
//! exists from the change's first write until its gate or its undo has ended. A later run therefore sees that a change
//! is unfinished, and can still undo it.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::dns::{self, PLAYBOOK};
use super::releases::Planner;
use crate::plan::{Action, ApiAction, Applying, Dependents, Log, Step};
use crate::probe::cluster::Api;
use crate::probe::objects::{self, Object, ObjectName};
use crate::render::secret::{self, LAST_APPLIED};

const NAME: &str = "coredns-previous";
const KEY: &str = "objects.json";
/// The field that stands in the copy for the content of an object with secrets, which no ConfigMap may hold.
const WITHHELD: &str = "withheld";

/// The name of the ConfigMap with the copy.
pub fn name() -> ObjectName {
    ObjectName { kind: "ConfigMap".to_owned(), namespace: Some("kube-system".to_owned()), name: NAME.to_owned() }
}

pub fn forgetting() -> ApiAction {
    ApiAction::Prune(name(), Dependents::Deleted)
}

/// CoreDNS's objects as they were before any change that has not passed its gate.
pub struct Previous {
    objects: Vec<Value>,
    /// An earlier run has kept them in the cluster, and has not finished.
    pub is_kept: bool,
}

impl Previous {
    pub fn of(api: &Api) -> Self {
        let copy = api.objects.get(&name());
        let kept = copy.and_then(|copy| serde_json::from_str::<Vec<Value>>(copy.body["data"][KEY].as_str()?).ok());
        let objects = match kept {
            Some(kept) => {
                let live = |object: &Value| Some(as_applied(&api.live(&ObjectName::of(object))?.body));
                kept.into_iter().filter_map(|it| if it[WITHHELD] == true { live(&it) } else { Some(it) }).collect()
            }
            None => own(api).map(|(_, body)| body).chain(anothers(api)).map(as_applied).collect(),
        };
        Self { objects, is_kept: copy.is_some() }
    }

    pub fn get(&self, name: &ObjectName) -> Option<&Value> {
        self.objects.iter().find(|object| name.in_cluster().contains(&ObjectName::of(object)))
    }

    pub fn has_pods(&self) -> bool {
        self.objects.iter().any(|object| ObjectName::of(object).runs_pods())
    }

    /// The address at which pods have been asking.
    pub fn service_address(&self) -> Option<IpAddr> {
        let service = self.objects.iter().find(|it| it["kind"] == "Service" && it["metadata"]["name"] == "kube-dns")?;
        service["spec"]["clusterIP"].as_str()?.parse().ok()
    }

    /// The step that writes the copy, unless the cluster has it already.
    pub fn keeping(&self, planner: &Planner<'_>) -> Option<Step> {
        let stored = self.objects.iter().map(|object| match secret::has_any(object) {
            true => {
                let ObjectName { namespace, name, .. } = ObjectName::of(object);
                let metadata = json!({ "name": name, "namespace": namespace });
                json!({ "apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, WITHHELD: true })
            }
            false => object.clone(),
        });
        let mut copy = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": NAME, "namespace": name().namespace },
            "data": { KEY: Value::from_iter(stored).to_string() },
        });
        objects::mark(&mut copy, PLAYBOOK);
        let reason = "an undo needs what CoreDNS has now";
        (!self.is_kept).then(|| Step::new(PLAYBOOK, planner.playbook.phase, applying(planner, vec![copy]), reason))
    }

    /// The steps that put back the objects that this run has `touched`, and any that an unfinished run may have.
    pub fn undo(&self, planner: &Planner<'_>, api: &Api, touched: &[ObjectName]) -> Vec<Step> {
        let mut names = touched.to_vec();
        if self.is_kept {
            names.extend(own(api).map(|(name, _)| name.clone()).chain(self.objects.iter().map(ObjectName::of)));
        }
        // A Job that has run cannot be taken back, and would run again if it were made again.
        names.retain(|name| name.kind != "Job.batch");
        names.sort();
        names.dedup();
        let taken_over = |name: &ObjectName| name.find(&api.around.same_named).map(|live| as_applied(&live.body));
        let earlier = |name: &ObjectName| self.get(name).cloned().or_else(|| taken_over(name));
        let (restored, added): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| earlier(name).is_some());

        let prune = |name: &ObjectName| Action::from(ApiAction::Prune(name.clone(), Dependents::Deleted));
        let replaced = Vec::from_iter(restored.iter().filter(|it| api.around.immutable.contains_key(it)).cloned());
        let mut actions = Vec::from_iter(replaced.iter().map(prune));
        if !replaced.is_empty() {
            actions.push(Action::AwaitGone { objects: replaced, timeout: planner.timeout });
        }
        actions.push(applying(planner, restored.iter().filter_map(earlier).collect()).into());
        let may_go = |name: &&ObjectName| !dns::is_essential(name) && (!name.holds_data() || name.kind == "Secret");
        actions.extend(added.iter().filter(may_go).map(prune));
        // Pods that were down before the change will not come up because it is undone.
        let was_up = |name: &ObjectName| self.is_kept || api.live(name).is_some_and(|live| live.unready.is_none());
        // A gate sees only kpush's objects, and one that was taken over is another's again.
        let is_seen = |name: &ObjectName| earlier(name).is_some_and(|old| Object::from_json(&old).is_own());
        let objects = Vec::from_iter(restored.into_iter().filter(|it| it.runs_pods() && was_up(it) && is_seen(it)));
        if !objects.is_empty() {
            actions.push(Action::Await { objects, timeout: planner.timeout, log: Log::Shown });
        }
        actions.push(forgetting().into());
        actions.into_iter().map(|action| Step::new(PLAYBOOK, planner.playbook.phase, action, "undo")).collect()
    }
}

/// CoreDNS's live objects, without the copy.
fn own(api: &Api) -> impl Iterator<Item = (&ObjectName, &Value)> {
    let own = api.objects.iter().filter(|(its, object)| object.playbook == PLAYBOOK && **its != name());
    own.map(|(name, object)| (name, &object.body))
}

/// The objects of a CoreDNS that somebody else installed. Pods depend on it too, so taking it over is a change like any.
fn anothers(api: &Api) -> impl Iterator<Item = &Value> {
    api.around.same_named.iter().filter(|(name, _)| dns::is_essential(name)).map(|(_, object)| &object.body)
}

fn applying(planner: &Planner<'_>, objects: Vec<Value>) -> ApiAction {
    let server_side = planner.cluster.release.server_side_apply;
    ApiAction::Apply { objects, server_side, how: Applying::Merge, diff: None, timeout: planner.timeout }
}

/// A live object without what the API and its controllers have noted in it. Edits by hand stay.
fn as_applied(live: &Value) -> Value {
    let mut object = live.clone();
    object.as_object_mut().map(|fields| fields.remove("status"));
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| ["name", "namespace", "labels", "annotations"].contains(&key.as_str()));
        if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
            annotations.retain(|key, _| key != LAST_APPLIED && key != "deployment.kubernetes.io/revision");
        }
    }
    object
}
