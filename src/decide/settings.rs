//! What cannot change once a cluster is founded, and why.

use serde_json::json;

use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::state::record::Settings;

impl Settings {
    pub fn of(inventory: &Inventory) -> Self {
        let Inventory { cluster, network, .. } = inventory;
        Self {
            name: cluster.name.clone(),
            domain: cluster.domain.clone(),
            engine: network.engine,
            pods: network.pods,
            services: network.services,
            backend: network.flannel.as_ref().map(|flannel| flannel.backend),
            datastore: network.calico.as_ref().map(|calico| calico.datastore),
            encapsulation: network.calico.as_ref().map(|calico| calico.encapsulation),
        }
    }

    pub fn unchanged(&self, wanted: &Self) -> Result<()> {
        const SPLIT: &str = "pods on nodes that have changed could not reach those on nodes that have not";
        let rows = [
            ("cluster", "name", "it tells this cluster from others"),
            ("cluster", "domain", "it is in every pod's resolver and every service account's token"),
            ("network", "engine", SPLIT),
            ("network", "pods", "running pods and their nodes keep the addresses that they have"),
            ("network", "services", "Services keep the addresses that they have"),
            ("network.flannel", "backend", SPLIT),
            ("network.calico", "datastore", "the old one has every pod's address and policy"),
            ("network.calico", "encapsulation", "Calico reads it only when it makes its first pool"),
        ];
        let (recorded, wanted) = (json!(self), json!(wanted));
        Error::all(rows.into_iter().filter_map(|(table, key, why)| {
            let (old, new) = recorded[key].as_str().zip(wanted[key].as_str()).filter(|(old, new)| old != new)?;
            let error = Error::failed(format!("{table}.{key} is {new} in the inventory and {old} in the cluster"))
                .evidence(format!("it cannot change on a live cluster: {why}"));
            Some(error.help("put it back, or check that these are the right masters"))
        }))
    }
}
