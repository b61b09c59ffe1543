//! Keeps a host's store from growing for ever. It is tidied only when it is about to grow, so a run
//! with nothing to stage has nothing to discard.

use std::collections::BTreeSet;

use super::change::Change;
use crate::names::Digest;
use crate::plan::graph::Graph;
use crate::plan::{ClusterView, HostAction, Step, TargetHost};
use crate::playbook::Phase;
use crate::probe::MEMBERSHIP_PATH;

/// Plans to discard the artifacts that the host no longer needs. The step goes before the uploads, to make room.
pub fn tidy(cluster: &ClusterView<'_>, graph: &mut Graph, target: &TargetHost<'_>, changes: &[Change]) {
    // A run that does not read the record cannot tell what a rollback would need.
    let knows_record = cluster.decided.is_some() || !target.has(MEMBERSHIP_PATH);
    let grows =
        changes.iter().flat_map(|change| &change.blobs).any(|(blob, _)| !target.state.store.contains(&blob.digest));
    let Some(staging) = graph.staged.get(&target.member.name).filter(|_| knows_record && grows) else {
        return;
    };
    let unused: BTreeSet<Digest> =
        target.state.store.iter().filter(|digest| !is_needed(cluster, target, changes, digest)).cloned().collect();
    if !unused.is_empty() {
        let steps = &mut graph.plan.turns[staging[0]].parts[0].steps;
        let (playbook, action) = (steps[0].playbook.clone(), HostAction::Discard(unused));
        let reason = "neither the host, an undo nor a rollback has a use for them";
        steps.insert(0, Step::new(&playbook, Phase::Binaries, action, reason));
    }
}

/// Whether the record, a stamp, an installed program or one of `changes` refers to the artifact.
fn is_needed(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change], digest: &Digest) -> bool {
    let recorded = cluster.decided.is_some_and(|decided| {
        decided.record.components.values().any(|component| component.build_with(digest).is_some())
            || decided.moves.iter().any(|step| step.to.has(digest))
    });
    let mut versions = target.state.stamps.values().flat_map(|stamp| [&stamp.owns].into_iter().chain(&stamp.last_good));
    recorded
        || versions
            .any(|had| had.programs.contains(digest) || had.images.iter().any(|key| key.ends_with(digest.as_str())))
        || target.state.programs.values().any(|(live, _)| live == digest)
        || changes.iter().flat_map(|change| &change.blobs).any(|(blob, _)| blob.digest == *digest)
}
