//! Plans etcd's membership and answers questions about its quorum. A member starts a cluster only while that is being
//! founded; from then on, masters without data join a live quorum as learners, one at a time.

use std::net::IpAddr;
use std::time::Duration;

use super::{Action, ApiAction, ClusterView, DataAction, Gate, HostAction, RunOptions, TargetHost, Verb};
use crate::components::etcd::{self, peer_url};
use crate::error::{Error, Result};
use crate::plan::Removal;
use crate::playbook::{Ensure, pods};
use crate::probe::cluster::EtcdMember;
use crate::probe::etcd::megabytes;
use crate::probe::health::Check;
use crate::probe::{ETCD_BOOTSTRAP_PATH, ETCD_DATA_PATH};
use crate::render::{Content, Desired, DesiredFile, Visibility};
use crate::state::record::Record;

/// A master's relation to the etcd cluster. Masters take their turns in the order of these variants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum EtcdStatus {
    /// The master has data and a vote, as far as is known. Changes of playbooks other than etcd's have this status too.
    #[default]
    Member,
    /// The master has no data, and starts a new or restored etcd cluster together with the other masters.
    Founder,
    /// An earlier run added the master as a learner and stopped before promoting it.
    Learner,
    /// The master has no usable data, and must be added to the running etcd cluster.
    Joiner,
}

/// The actions before and after the start of a master's etcd that make it a member, each with its reason.
#[derive(Default)]
pub struct Admission {
    pub before: Vec<(Action, String)>,
    pub after: Vec<(Action, String)>,
}

pub fn member_at<'a>(cluster: &ClusterView<'a>, node_ip: IpAddr) -> Option<&'a EtcdMember> {
    cluster.observed.etcd.iter().flatten().find(|member| member.peer_url == peer_url(node_ip))
}

/// The etcd members that are left after this run's removals, which come before any join.
pub fn remaining<'a>(cluster: &ClusterView<'a>, removals: &[Removal<'_>]) -> impl Iterator<Item = &'a EtcdMember> {
    let recorded = removals.iter().filter_map(|removal| removal.recorded);
    let leaving: Vec<String> = recorded.map(|host| peer_url(host.node_ip())).collect();
    cluster.observed.etcd.iter().flatten().filter(move |member| !leaving.contains(&member.peer_url))
}

/// The host's relation to the etcd cluster. A host whose etcd is outside the scope counts as a `Member`.
pub fn etcd_status(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> EtcdStatus {
    let in_scope = target.desired.iter().any(|desired| desired.playbook.ensures(Ensure::EtcdMember));
    let Some(decided) = cluster.decided.filter(|_| in_scope) else {
        return EtcdStatus::Member;
    };
    let has_data = target.state.files.contains_key(ETCD_DATA_PATH);
    match (has_data, member_at(cluster, target.member.node_ip())) {
        (false, _) if !decided.record.founded => EtcdStatus::Founder,
        (false, _) => EtcdStatus::Joiner,
        // The only master has a new address, and etcd still lists it under the old one.
        (true, None)
            if decided.record.readdressed.contains(&target.member.name) && decided.record.masters().count() == 1 =>
        {
            EtcdStatus::Member
        }
        // etcd does not list this master, so its data is that of a member that has been removed.
        (true, None) if decided.record.founded && cluster.observed.etcd.is_some() => EtcdStatus::Joiner,
        // etcd lists this master as a later member than the one whose data it has, as when an old disk was put back.
        (true, Some(_)) if target.state.etcd.removed && !target.state.health.passes(&Check::Etcd) => EtcdStatus::Joiner,
        (true, Some(member)) if member.learner => EtcdStatus::Learner,
        (true, _) => EtcdStatus::Member,
    }
}

/// Refuses to lower a member's quota below its size, since the whole cluster would then take no writes.
pub fn check_quota(target: &TargetHost<'_>, desired: &Desired) -> Result<()> {
    let lowered = |file: &DesiredFile| {
        let (old, new) = (etcd::quota_in(target.state.text(&file.path)?), etcd::quota_in(&file.content.text)?);
        old.is_none_or(|old| new < old).then_some(new)
    };
    let unit = desired.files.iter().find(|file| pods::definitions("etcd").contains(&file.path));
    match unit.and_then(lowered).zip(target.state.etcd.space) {
        Some((quota, space)) if quota <= space.size_bytes => Err(Error::failed(format!(
            "with a quota of {}, etcd would take no more writes: it takes {space}",
            megabytes(quota)
        ))
        .help(format!(
            "raise `{}` under [components.etcd], or shrink etcd with `kpush etcd defrag`",
            etcd::QUOTA_FLAG
        ))),
        _ => Ok(()),
    }
}

/// Plans what makes a master with this status a voting member of etcd.
pub fn admission(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    target: &TargetHost<'_>,
    desired: &Desired,
    etcd_status: EtcdStatus,
) -> Result<Admission> {
    let mut admission = Admission::default();
    let Some(record) = cluster.decided.map(|decided| &decided.record) else {
        return Ok(admission);
    };
    let (name, peer_url) = (target.member.name.clone(), peer_url(target.member.node_ip()));
    match etcd_status {
        EtcdStatus::Member => return Ok(admission),
        EtcdStatus::Founder if run.restore.is_some() => {
            let reason = "every master has been stopped and has the new epoch".to_owned();
            admission.before.push((HostAction::Data(DataAction::InstallData).into(), reason));
            return Ok(admission);
        }
        EtcdStatus::Founder => {
            let founders = record.masters().map(|(name, master)| (name.as_str(), etcd::peer_url(master.node_ip())));
            admission.before.push(bootstrap(record, "new", founders.collect()));
            return Ok(admission);
        }
        EtcdStatus::Learner => {}
        EtcdStatus::Joiner => admission.before = join(cluster, run, target, desired, record)?,
    }
    let running = Gate {
        units: desired.units.iter().map(|unit| (unit.name.clone(), unit.program.clone())).collect(),
        timeout: Duration::from_secs(60),
        hold: Duration::from_secs(1),
        ..Gate::default()
    };
    admission.after.push((Action::Gate(running), "the learner must stay up".to_owned()));
    admission
        .after
        .push((ApiAction::Promote { name, peer_url }.into(), "it gets a vote once it has caught up".to_owned()));
    Ok(admission)
}

/// The actions that prepare a master to start as a learner. The first master to join also removes the old members of
/// all masters that have lost their data.
fn join(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    target: &TargetHost<'_>,
    desired: &Desired,
    record: &Record,
) -> Result<Vec<(Action, String)>> {
    let mut joiners: Vec<&TargetHost<'_>> =
        cluster.masters().filter(|target| etcd_status(cluster, target) == EtcdStatus::Joiner).collect();
    joiners.sort_by_key(|target| run.stage_of(cluster, target));
    let is_stale =
        |member: &&EtcdMember| joiners.iter().any(|target| peer_url(target.member.node_ip()) == member.peer_url);
    let (stale, staying): (Vec<&EtcdMember>, Vec<&EtcdMember>) = remaining(cluster, run.removals).partition(is_stale);

    let target_of =
        |member: &EtcdMember| cluster.masters().find(|target| peer_url(target.member.node_ip()) == member.peer_url);
    let is_healthy =
        |member: &&EtcdMember| target_of(member).is_some_and(|target| target.state.health.passes(&Check::Etcd));
    if !staying.iter().any(is_healthy) {
        let with_data = cluster.masters().filter(|other| etcd_status(cluster, other) == EtcdStatus::Member);
        let names = Vec::from_iter(with_data.map(|other| other.member.name.as_str()));
        let first = match names.len() * 2 > record.masters().count() {
            true => format!("start those that have their data first, with `kpush up --limit {}`", names.join(",")),
            false => "bring back a majority of the masters with their data".to_owned(),
        };
        let lack = match cluster.decided.is_some_and(|decided| decided.given_up.contains_key(&target.member.name)) {
            true => "this master's history would be given up",
            false => "this master has no etcd data",
        };
        let source = match names.as_slice() {
            [] => String::new(),
            names => format!(
                ". `kpush backup`, with an inventory whose only master is {}, saves what that has",
                names.join(" or ")
            ),
        };
        return Err(Error::failed(format!("{lack} and there is no quorum to join, so kpush starts no etcd on it"))
            .evidence("an empty member would found a second cluster")
            .help(format!("{first}; if that is lost, only `kpush restore FILE` can help{source}")));
    }
    // etcd refuses a new member while an existing one is down, so this run must repair that one first.
    let mended_first = |member: &EtcdMember| {
        target_of(member).is_some_and(|other| {
            !other.desired.is_empty() && run.stage_of(cluster, other) <= run.stage_of(cluster, target)
        })
    };
    if let Some(absent) = staying.iter().find(|member| !is_healthy(member) && !mended_first(member)) {
        let name = absent.label();
        if cluster.members.iter().all(|member| peer_url(member.node_ip()) != absent.peer_url) {
            return Err(Error::failed(format!("it cannot join etcd, whose member {name} is not in the inventory"))
                .help(format!("list {name} under [masters], or take it out with `kpush remove-node {name}`")));
        }
        return Err(Error::failed(format!("it cannot join etcd while the member {name} is down"))
            .help("mend that master with `kpush up`, or take it out with `kpush remove-node`"));
    }

    let mut actions: Vec<(Action, String)> = Vec::new();
    let turn = joiners.iter().position(|other| other.member.id == target.member.id).unwrap_or_default();
    if turn == 0 {
        let removals = stale.iter().map(|member| ApiAction::RemoveMember { name: member.label(), id: member.id });
        actions.extend(removals.map(|action| (action.into(), "its master has lost its data".to_owned())));
    }
    let stops = desired.units.iter().filter(|unit| !target.state.health.unit(&unit.name).is_down());
    actions.extend(
        stops.map(|unit| (HostAction::Unit(Verb::Stop, unit.name.clone()).into(), "it is no member".to_owned())),
    );
    actions.push((HostAction::SetAsideEtcd.into(), "a new member starts with nothing".to_owned()));
    let add = ApiAction::AddLearner { name: target.member.name.clone(), peer_url: peer_url(target.member.node_ip()) };
    actions.push((add.into(), "a learner does not count towards the quorum".to_owned()));
    let members = staying.iter().map(|member| (member.name.as_str(), member.peer_url.clone()));
    let joined =
        joiners.iter().take(turn + 1).map(|target| (target.member.name.as_str(), peer_url(target.member.node_ip())));
    actions.push(bootstrap(record, "existing", members.chain(joined).collect()));
    Ok(actions)
}

/// The action that writes the `ETCD_INITIAL_CLUSTER` settings for a member's first start.
fn bootstrap(record: &Record, state: &str, mut peers: Vec<(&str, String)>) -> (Action, String) {
    peers.sort();
    let list = Vec::from_iter(peers.iter().map(|(name, url)| format!("{name}={url}"))).join(",");
    let text = format!(
        "ETCD_INITIAL_CLUSTER={list}\nETCD_INITIAL_CLUSTER_STATE={state}\nETCD_INITIAL_CLUSTER_TOKEN={}\n",
        record.id
    );
    let action = HostAction::write_without_diff(
        ETCD_BOOTSTRAP_PATH,
        Content { text: text.into(), visibility: Visibility::Generated },
    );
    let names = Vec::from_iter(peers.iter().map(|(name, _)| *name)).join(", ");
    (action.into(), format!("for its first start, as one of {names}"))
}

/// Whether etcd has a quorum. One healthy member proves it, since the health check passes only within a quorum.
pub fn has_quorum(cluster: &ClusterView<'_>) -> bool {
    cluster.masters().any(|target| target.state.health.passes(&Check::Etcd))
}

/// How many voting members etcd will have after this run's removals and joins. If etcd's member list could not be read,
/// this is the number of masters in the record.
pub fn voters(cluster: &ClusterView<'_>, removals: &[Removal<'_>]) -> usize {
    if cluster.observed.etcd.is_none() {
        return cluster.decided.map_or(0, |decided| decided.record.masters().count());
    }
    let gains_a_vote = |target: &&TargetHost<'_>| {
        etcd_status(cluster, target) >= EtcdStatus::Learner
            && member_at(cluster, target.member.node_ip()).is_none_or(|member| member.learner)
    };
    remaining(cluster, removals).filter(|member| !member.learner).count()
        + cluster.masters().filter(gains_a_vote).count()
}

pub fn is_leader(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> bool {
    member_at(cluster, target.member.node_ip()).is_some_and(|member| member.leader)
}
