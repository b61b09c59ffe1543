//! Plans the removal of everything that kpush put on the hosts. It goes by each host's own stamps, so it needs no
//! working cluster, and can be stopped and run again.

use super::removal;
use crate::plan::{ClusterView, Part, Plan, Turn};
use crate::state::record::Record;

/// Plans a wipe of every target host. The caller must list each playbook that a host has a stamp of in its `retiring`.
pub fn plan(cluster: &ClusterView<'_>, record: Option<&Record>) -> Plan {
    let (mut plan, mut wiped) = (Plan::default(), Vec::new());
    for target in cluster.targets {
        let (name, steps) = (&target.member.name, removal::wipe(cluster, target, record));
        if !steps.is_empty() {
            let parts = vec![Part::plain(steps)];
            plan.push(Turn { host: Some(name.clone()), parts, disrupts: true, ..Turn::default() });
            plan.host_ids.insert(name.clone(), target.member.id);
            wiped.push(name.as_str());
        }
    }
    if !wiped.is_empty() {
        plan.notes.push(format!(
            "this destroys the cluster {} on {}: its pods, etcd's data and snapshots, and its keys are gone for good",
            cluster.inventory.cluster.name,
            wiped.join(", ")
        ));
    }
    for name in record.iter().flat_map(|record| record.hosts.keys()) {
        if cluster.members.iter().all(|member| member.name != *name) {
            plan.notes.push(format!("{name} is in the cluster and not in the inventory, so it is left as it is"));
        }
    }
    plan
}
