//! etcd's membership and quorum. A member starts empty only while the cluster is being founded.

use super::step::HostAction;
use super::{Scene, Site};
use crate::compile::{Content, Visibility};
use crate::error::{Error, Result};
use crate::observe::health::Check;
use crate::observe::{ETCD_BOOTSTRAP_PATH, ETCD_DATA_PATH};
use crate::playbook::{Ensure, Playbook};

/// What a member without data needs before its first start.
pub fn bootstrap(scene: &Scene<'_>, site: &Site<'_>, playbook: &Playbook) -> Result<Option<(HostAction, String)>> {
    let lacks_data = playbook.ensures(Ensure::EtcdMember) && !site.state.files.contains_key(ETCD_DATA_PATH);
    let Some(record) = scene.settled.map(|settled| &settled.record).filter(|_| lacks_data) else {
        return Ok(None);
    };
    if record.founded {
        return Err(Error::failed("this master has lost etcd's data, and kpush will not start an empty member")
            .evidence(format!("{ETCD_DATA_PATH} is missing"))
            .help(
                "put the data back, or leave the host out with --limit; this version of kpush cannot replace a member",
            ));
    }
    let peers: Vec<String> =
        record.masters().map(|(name, master)| format!("{name}=https://{}:2380", master.node_ip)).collect();
    let text = format!(
        "ETCD_INITIAL_CLUSTER={}\nETCD_INITIAL_CLUSTER_STATE=new\nETCD_INITIAL_CLUSTER_TOKEN={}\n",
        peers.join(","),
        record.id
    );
    let action = HostAction::Write {
        path: ETCD_BOOTSTRAP_PATH.to_owned(),
        content: Content { text, visibility: Visibility::Generated },
        mode: 0o644,
        owner: "root:root".to_owned(),
        diff: None,
    };
    let names: Vec<&str> = record.masters().map(|(name, _)| name.as_str()).collect();
    Ok(Some((action, format!("etcd is founded by {}", names.join(", ")))))
}

/// A member's health check passes only within a quorum.
pub fn has_quorum(scene: &Scene<'_>) -> bool {
    scene.masters().any(|site| site.state.health.passes(&Check::Etcd))
}

/// Counted from etcd's own list wherever that could be read.
pub fn voters(scene: &Scene<'_>) -> usize {
    match (&scene.cluster.etcd, scene.settled) {
        (Some(members), _) => members.iter().filter(|member| !member.learner).count(),
        (None, settled) => settled.map_or(0, |settled| settled.record.masters().count()),
    }
}

pub fn is_leader(scene: &Scene<'_>, site: &Site<'_>) -> bool {
    let mut members = scene.cluster.etcd.iter().flatten();
    members.any(|member| member.leader && member.name == site.member.name.as_str())
}
