//! Adds to a rotation's plan what is not a host's files: the rewriting of Secrets, the restart of pods, the waits for
//! the cluster's own copies of an authority, and the operator's consent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;
use crate::plan::{Action, ApiAction, Dependents, Flag, HostAction, Loss, Part, Plan, Step, Turn};
use crate::playbook::Phase;
use crate::playbook::release::Release;
use crate::probe::KEYS_PATH;
use crate::probe::authority::{Awaited, Reader};
use crate::probe::objects::ObjectName;
use crate::render::rotation::AUTHORITIES;
use crate::state::encryption;

/// Long enough for a controller manager to become the leader, and to work through thousands of namespaces.
const PUBLISHING: Duration = Duration::from_secs(10 * 60);
/// How many workloads outside kube-system have a pod replaced at a time.
const WORKLOADS_AT_ONCE: usize = 4;

fn step(action: impl Into<Action>, reason: &str) -> Step {
    Step::new("rotation", Phase::Pki, action, reason)
}

/// Makes the whole plan wait for `step`.
fn put_first(plan: &mut Plan, step: Step) {
    for turn in &mut plan.turns {
        turn.needs = turn.needs.iter().map(|id| id + 1).chain([0]).collect();
        turn.follows = turn.follows.iter().map(|id| id + 1).collect();
    }
    plan.turns.insert(0, Turn { parts: vec![Part::plain(vec![step])], ..Turn::default() });
}

/// Makes the whole plan wait until etcd has every Secret under the key that is in use.
pub fn rewrite_first(plan: &mut Plan, keys: &Keys) {
    let action = ApiAction::RewriteSecrets { prefix: encryption::stored_prefix(keys) };
    put_first(plan, step(action, "nothing in etcd may need the old key"));
}

/// Has the API servers write anew the list of authorities that the scheduler and aggregated APIs trust. They only ever
/// add to it, so it would keep the old ones until they expire.
pub fn withdraw_first(plan: &mut Plan, release: &Release) {
    if release.accumulates_authorities {
        let (namespace, name) = (Some("kube-system".to_owned()), "extension-apiserver-authentication".to_owned());
        let list = ObjectName { kind: "ConfigMap".to_owned(), namespace, name };
        let reason = "it still has the old authority; the API servers make it again at once";
        put_first(plan, step(ApiAction::Prune(list, Dependents::Deleted), reason));
    }
}

/// Ends the plan with the wait for `published`.
pub fn await_publication(plan: &mut Plan, published: Awaited) {
    let wait = step(Action::Until { awaited: published, timeout: PUBLISHING }, "new pods must trust it");
    plan.push(Turn { needs: (0..plan.turns.len()).collect(), parts: vec![Part::plain(vec![wait])], ..Turn::default() });
}

/// Replaces kpush's own credentials on one master at a time. A run that dies between a key and its certificate then
/// leaves the other masters fit to ask.
pub fn spare_other_masters(plan: &mut Plan) {
    let mut previous = None;
    for (id, turn) in plan.turns.iter_mut().enumerate() {
        if turn.steps().any(|step| step.playbook == AUTHORITIES) {
            turn.needs.extend(previous.replace(id));
        }
    }
}

/// Ends the plan with the eviction of `chosen`, which are among `all` pods. Each workload loses one pod at a time, and
/// those of kube-system go first and alone, since the others depend on them.
pub fn restart_pods(
    plan: &mut Plan,
    (chosen, all, since): (&[&Reader], &[Reader], SystemTime),
    release: &Release,
    timeout: Duration,
) {
    let mut workloads: BTreeMap<(bool, &str), Vec<&Reader>> = BTreeMap::new();
    for (pod, (_, owner)) in chosen.iter().filter_map(|pod| Some((pod, pod.owner.as_ref()?))) {
        workloads.entry((pod.name.namespace.as_deref() != Some("kube-system"), owner)).or_default().push(pod);
    }
    let expected = Reader::expected(all, since);
    let (mut needs, mut lanes) = (BTreeSet::from_iter(0..plan.turns.len()), Vec::new());
    for ((is_users, owner), mut pods) in workloads {
        pods.sort_by_key(|pod| pod.serves);
        let awaited = Awaited::Ready { owner: owner.to_owned(), count: expected[owner], like: pods[0].name.clone() };
        let whole = step(Action::Until { awaited, timeout }, "it loses one pod at a time");
        let mut steps = vec![whole.clone()];
        for pod in pods {
            let (pod, uid, version) = (pod.name.clone(), pod.uid.clone(), release.eviction_version);
            let evict = ApiAction::Evict { pod, uid, version, timeout };
            steps.extend([step(evict, "it may trust only the old authority"), whole.clone()]);
        }
        let follows = lanes.len().checked_sub(WORKLOADS_AT_ONCE).map(|place| lanes[place]).into_iter().collect();
        let parts = vec![Part::plain(steps)];
        let id = plan.push(Turn { needs: needs.clone(), follows, parts, disrupts: true, ..Turn::default() });
        if is_users {
            lanes.push(id);
        } else {
            needs = BTreeSet::from([id]);
        }
    }
}

/// Makes a restore ask for its flag if it brings these old keys back, and says what follows from that.
pub fn undo_rotations(plan: &mut Plan, keys: &[KeyName]) {
    let what = |key| format!("the rotation of the {key}: the backup is from before it, and brings the old key back");
    lose_with_keys(plan, keys.iter().map(|key| Loss::unnamed(Flag::OldKeys, what(key))));
    plan.notes.extend(keys.iter().map(|key| {
        let effect = match key {
            KeyName::KubernetesAuthority => {
                ", so kubeconfigs from before the rotation work again and later ones do not, and pods that use the API need a restart"
            }
            KeyName::ServiceAccountKey => ", so tokens from before the rotation work again and later ones do not",
            _ => "",
        };
        format!("the old {key} is back{effect}; if it had leaked, run `kpush rotate {}` again", key.arguments())
    }));
}

/// Adds `losses` to the first step that replaces a master's keys.
pub fn lose_with_keys(plan: &mut Plan, losses: impl IntoIterator<Item = Loss>) {
    let mut steps = plan.turns.iter_mut().flat_map(|turn| &mut turn.parts).flat_map(|part| &mut part.steps);
    if let Some(step) = steps.find(|it| matches!(it.action, Action::Host(HostAction::Record { path: KEYS_PATH, .. }))) {
        step.losses.extend(losses);
    }
}
