//! The settings that cannot change once a cluster is founded. An inventory that changes one is refused with the reason.

use serde_json::json;

use crate::components::network::{self, FixedSetting, WOULD_SPLIT};
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::state::record::Settings;

fn fixed(inventory: &Inventory) -> Vec<FixedSetting> {
    network::of(inventory.network.engine).fixed_settings(&inventory.network)
}

impl Settings {
    pub fn of(inventory: &Inventory) -> Self {
        let Inventory { cluster, network, .. } = inventory;
        Self {
            name: cluster.name.clone(),
            domain: cluster.domain.clone(),
            engine: network.engine,
            pods: network.pods,
            services: network.services,
            network: fixed(inventory).into_iter().map(|setting| (setting.key.to_owned(), setting.value)).collect(),
        }
    }

    /// Fails for each of these recorded settings that has another value in the inventory.
    pub fn unchanged(&self, inventory: &Inventory) -> Result<()> {
        let (old, new) = (self.pods.families(), inventory.network.families());
        if old != new {
            let (old, new) = (old.in_words(), new.in_words());
            return Err(Error::failed(format!("network.pods has {new} in the inventory, and {old} in the cluster"))
                .evidence("a Node's pod ranges cannot change, so the families and their order are fixed when a cluster is made")
                .evidence(format!("the cluster's pods are {}, and its services {}", self.pods, self.services))
                .help("put those ranges back; for other families, make a new cluster and move the workloads"));
        }
        let rows = [
            ("cluster", "name", "it tells this cluster from others"),
            ("cluster", "domain", "it is in every pod's resolver and every service account's token"),
            ("network", "engine", WOULD_SPLIT),
            ("network", "pods", "running pods and their nodes keep the addresses that they have"),
            ("network", "services", "Services keep the addresses that they have"),
        ];
        let table = format!("network.{}", inventory.network.engine.name());
        let of_engine = fixed(inventory).into_iter().map(|setting| (table.as_str(), setting.key, setting.why));
        let (recorded, wanted) = (json!(self), json!(Self::of(inventory)));
        Error::all(rows.into_iter().chain(of_engine).filter_map(|(table, key, why)| {
            let (old, new) = recorded[key].as_str().zip(wanted[key].as_str()).filter(|(old, new)| old != new)?;
            let error = Error::failed(format!("{table}.{key} is {new} in the inventory and {old} in the cluster"))
                .evidence(format!("it cannot change on a live cluster: {why}"));
            Some(error.help("put it back, or check that these are the right masters"))
        }))
    }
}
