//! Plans the start and the end of a host's maintenance. The record says that a host is in maintenance only once it has
//! been drained, and until it has passed its gates again.

use std::collections::BTreeSet;

use crate::decide::Decided;
use crate::error::{Code, Error, Result};
use crate::inventory::Role;
use crate::plan::graph::Graph;
use crate::plan::record::RecordWriter;
use crate::plan::rollout::duty::Duty;
use crate::plan::rollout::{self, absence};
use crate::plan::{ClusterView, Guard, Part, Plan, RunOptions, Turn, etcd, hooks, safety, vip};
use crate::state::Member;

const LABEL: &str = "maintenance";

/// Plans to drain the host, if the cluster can spare it, and to note that in the record.
pub fn start(cluster: &ClusterView<'_>, run: &RunOptions<'_>, decided: &Decided, member: &Member<'_>) -> Result<Plan> {
    let (mut graph, name, record) = (Graph::default(), &member.name, &decided.record);
    if !record.hosts.contains_key(name) {
        return Err(Error::failed(format!("{name} is not a node of the cluster")).help("`kpush up` adds it"));
    }
    if record.leaving.contains(name) {
        return Err(Error::failed(format!("{name}: its removal has begun")).help("finish `kpush remove-node` first"));
    }
    if let Some(restoring) = &record.restoring {
        return Err(Error::failed("a restore has not finished").help(format!("run {} again", restoring.command())));
    }
    if cluster.observed.api.is_none() {
        return Err(Error::failed(format!("{name}: it must be cordoned first, and no API server answers"))
            .help("mend the control plane first, with `kpush up --only etcd,control-plane`"));
    }
    let guards = guards(cluster, &mut graph, member)?;
    if cluster.node(name).is_some_and(|node| !node.ready) {
        graph.note(format!("{name} is not Ready, so it is cordoned and not drained"));
    }
    let mut leave = absence::leave(cluster, run.drain, name, guards, (LABEL, "it goes into maintenance"));
    hooks::add_to_leave(cluster, &mut graph, member, &mut leave);
    // The hand-over lasts until the record says that the master is in maintenance, which keeps it unfit from then on.
    let hand_over = cluster.masters().find(|it| it.member.id == member.id).and_then(|it| vip::hand_over(cluster, it));
    leave.parts.extend(hand_over.map(|step| Part::plain(vec![step])));
    let left = graph.plan.push(leave);
    let mut record_writer = RecordWriter::open(cluster, run, decided, &mut graph.plan, &BTreeSet::new())?;
    record_writer.start_maintenance(cluster, &mut graph.plan, BTreeSet::from([left]), name);
    safety::majority(cluster, run, &graph.plan)?;
    Ok(crate::plan::finish(cluster, run, graph))
}

fn guards(cluster: &ClusterView<'_>, graph: &mut Graph, member: &Member<'_>) -> Result<Vec<(Guard, String)>> {
    let (name, nobody) = (&member.name, BTreeSet::new());
    if member.host.role == Role::Worker {
        return Ok(Vec::from_iter(absence::pool_guard(cluster, member, &nobody, &format!("take {name} out"))?));
    }
    if etcd::voters(cluster, &[]) < 3 {
        return Err(Error::failed(format!("{name}: with fewer than 3 masters, etcd has no quorum without it"))
            .code(Code::NoRoom)
            .help("add masters first; `kpush reboot --run COMMAND` does work that needs only a short outage"));
    }
    let guard = |duty| rollout::masters_guard(cluster, &[], graph, name, duty, "a master", &nobody);
    let guards = [Duty::Etcd, Duty::ApiServer].map(guard).into_iter().filter_map(Result::transpose);
    guards.collect::<Result<_>>().map_err(|error| Error {
        message: format!("{name}: too few other masters are healthy to do without it"),
        ..error
    })
}

/// Ends the run that converges a returning host: gates it, uncordons it, and notes that in the record.
pub fn end(cluster: &ClusterView<'_>, run: &RunOptions<'_>, graph: &mut Graph) {
    let Some(target) = cluster.targets.iter().find(|target| run.returning == Some(&target.member.name)) else { return };
    let name = &target.member.name;
    let mut steps = absence::gates(cluster, target, LABEL);
    steps.push(absence::uncordon(name, LABEL));
    hooks::add_to_return(cluster, target.member, &mut steps);
    let (host, needs) = (Some(name.clone()), (0..graph.plan.turns.len()).collect());
    let back = graph.plan.push(Turn { host, needs, parts: vec![Part::plain(steps)], ..Turn::default() });
    if let Some(record_writer) = &mut graph.record_writer {
        record_writer.end_maintenance(cluster, &mut graph.plan, BTreeSet::from([back]), name);
    }
}
