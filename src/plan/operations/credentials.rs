//! Plans the revocation of administrators' credentials. The record has a revocation before the binding is deleted, and
//! every later run deletes a revoked binding that it finds.

use std::collections::BTreeSet;

use serde_json::Value;
use time::OffsetDateTime;

use crate::error::{Error, Result};
use crate::plan::graph::Graph;
use crate::plan::{ApiAction, ClusterView, Part, Plan, RunOptions, Scope, Step, Turn, record, safety};
use crate::playbook::{Library, Phase, Service};
use crate::probe::cluster::items;
use crate::probe::objects::Objects;
use crate::state::credentials::{Credential, Revocations, SHARED, has_passed};
use crate::state::record::{FORMAT, Record};

const PLAYBOOK: &str = "access";

/// Whether a run within `scope` deletes the bindings of revoked credentials.
pub fn is_enforced(library: &Library, scope: &Scope) -> bool {
    library.get(PLAYBOOK).map_or(scope.is_whole(), |access| scope.has_cluster_playbook(access))
}

/// Plans `credentials revoke`. Each of `words` is a credential's id, or a user's name for all of theirs.
pub fn revoke(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    (stored, bindings): (&Record, &Objects),
    words: &[String],
    now: OffsetDateTime,
) -> Result<Plan> {
    let (mut graph, mut record, live) = (Graph::default(), stored.clone(), Credential::all_in(bindings));
    for word in words {
        let is_meant =
            |id: &String, user: &Option<String>| id == word || (word != SHARED && user.as_ref() == Some(word));
        let mut meant = Vec::from_iter(live.iter().filter(|it| is_meant(&it.id, &it.user)).cloned());
        // A backup may have the shared binding although the cluster does not.
        meant.extend((word == SHARED).then(|| Credential { id: SHARED.to_owned(), ..Credential::default() }));
        if meant.is_empty() && !stored.revoked.by_id.iter().any(|(id, revoked)| is_meant(id, &revoked.user)) {
            let alike = live.iter().filter(|it| it.user.as_ref().is_some_and(|user| user.starts_with(word)));
            let error = Error::failed(format!("no administrator's credential has the id or the user {word:?}"));
            return Err(alike.map(|it| format!("there is {}", it.label())).fold(error, Error::evidence).help(
                "`kpush credentials` lists those that have rights; a named user has only those that you bound, so unbind them",
            ));
        }
        meant.iter().for_each(|credential| record.revoked.add(credential));
        for user in meant.iter().filter_map(|credential| credential.user.as_ref()) {
            let names_them = |subject: &Value| subject["kind"] == "User" && subject["name"] == *user;
            for (name, _) in bindings.iter().filter(|(_, it)| items(&it.body["subjects"]).iter().any(names_them)) {
                graph.note(format!("{user} keeps the rights of {name}, which names that user; delete it yourself"));
            }
        }
    }
    if record.revoked != stored.revoked {
        // The API refuses an expired certificate whatever is bound, so the list need not grow for ever.
        record.revoked.by_id.retain(|id, revoked| {
            !has_passed(revoked.expires.as_deref(), now) || live.iter().any(|credential| credential.id == *id)
        });
        (record.format, record.revision) = (FORMAT, record.revision + 1);
    }
    let needs = record::spread(cluster, &record, &mut graph.plan)?;
    if let Some(what) = listed(&record.revoked, bindings) {
        graph
            .plan
            .push(Turn { disrupts: true, ..unbind(&record.revoked, what, "it loses its rights for good", needs) });
        graph.note(
            "an administrator could have made other bindings or tokens, or read a master's keys; revoking undoes none of that"
                .to_owned(),
        );
    }
    safety::majority(cluster, run, &graph.plan)?;
    Ok(crate::plan::finish(cluster, run, graph))
}

/// Adds to a run the deletion of revoked credentials' bindings, if the cluster has any or may have. It waits for nothing
/// but the record and the API servers, since a restored binding counts from the moment that those serve.
pub fn enforce(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let Some(Record { revoked, restoring, epoch, .. }) = cluster.decided.map(|decided| &decided.record) else { return };
    let drops_all = restoring.as_ref().is_some_and(|restoring| restoring.drops_admins);
    if drops_all {
        graph.note(
            "no master remembers which credentials were revoked since the backup, so all administrators lose their bindings, \
             the shared one too; each needs a new `kpush kubeconfig`"
                .to_owned(),
        );
    } else if run.restore.is_some() {
        graph.note(
            "an administrator whose credential is newer than the backup needs a new `kpush kubeconfig`".to_owned(),
        );
        if revoked.before_epoch < *epoch {
            graph.note(
                "no API server says who is an administrator now, so one whose binding was deleted by hand may get it back; \
                 see `kpush credentials` afterwards"
                    .to_owned(),
            );
        }
    }
    if revoked.is_empty() || !is_enforced(cluster.library, run.scope) {
        return;
    }
    let (what, reason) = match cluster.observed.api.as_ref().and_then(|api| api.around.bindings.as_ref()) {
        Some(bindings) => (listed(revoked, bindings), "it has been revoked, and the cluster has its binding"),
        None if drops_all => (Some("all administrators' credentials".to_owned()), "any may have been revoked"),
        None => (Some("the revoked credentials".to_owned()), "the cluster may have their bindings"),
    };
    let Some(what) = what else { return };
    let servers = cluster.library.playbooks.iter().filter(|playbook| playbook.gate.check == Some(Service::ApiServer));
    let turns =
        servers.flat_map(|it| cluster.masters().filter_map(|target| graph.turn_of(&target.member.name, &it.name)));
    let needs = turns.chain(graph.prerequisites.iter().copied()).collect();
    graph.plan.push(unbind(revoked, what, reason, needs));
}

/// The revoked credentials that have a binding, in words, or None if there are none.
fn listed(revoked: &Revocations, bindings: &Objects) -> Option<String> {
    let labels = Vec::from_iter(revoked.still_bound(bindings).iter().map(Credential::label));
    (!labels.is_empty()).then(|| labels.join(", "))
}

fn unbind(revoked: &Revocations, what: String, reason: &str, needs: BTreeSet<usize>) -> Turn {
    let step = Step::new(PLAYBOOK, Phase::Addons, ApiAction::Unbind { revoked: revoked.clone(), what }, reason);
    Turn { needs, parts: vec![Part::plain(vec![step])], ..Turn::default() }
}
