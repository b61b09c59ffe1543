//! What a script's faults do to the provider and its machines.

use serde_json::json;
use tokio::time::Instant;

use super::script::Fault;
use crate::commands::tests::machines::full;
use crate::host::simulated::{Machine, World};
use crate::probe::workloads::Volume;

pub fn apply(world: &mut World, fault: &Fault) {
    world.catch_up();
    strike(world, fault);
    world.catch_up();
}

fn find<'a>(world: &'a mut World, name: &str) -> Option<&'a mut Machine> {
    world.machines.get_mut(&world.cloud.get(&full(name))?.started.as_ref()?.0)
}

/// Returns None if the fault has nothing to act on.
fn strike(world: &mut World, fault: &Fault) -> Option<()> {
    match fault {
        Fault::Off(name) => {
            let machine = find(world, name)?;
            machine.shut_down(Instant::now());
            machine.back_at = None;
        }
        Fault::NoSshd(name) => find(world, name)?.sshd_down = true,
        Fault::Vanish(name) => {
            let name = full(name);
            // Only a restore helps a cluster that has lost its quorum for good, and the other family has those.
            let voters = &world.etcd.members;
            let left = voters.iter().filter(|voter| **voter != name && world.cloud.contains_key(*voter)).count();
            (name.contains("web") || left * 2 > voters.len()).then_some(())?;
            world.lose_machine(&name);
        }
        Fault::Volume(name) => {
            world.api.nodes.get(&full(name))?;
            let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [full(name)] }] });
            world.workloads.volumes.push(Volume { name: full(name), claim: "shop/db".into(), terms: vec![term] });
        }
        Fault::Provider(call, after) => world.provider.failure = Some((*call, *after)),
        Fault::Calm => {
            world.provider.failure = None;
            for (address, _) in world.cloud.values().filter_map(|instance| instance.started.as_ref()) {
                let machine = world.machines.get_mut(address)?;
                machine.sshd_down = false;
                machine.back_at = (!machine.on).then(Instant::now);
            }
        }
    }
    Some(())
}
