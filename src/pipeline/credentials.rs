//! Reads what a plan must know about administrators' credentials, and keeps revoked bindings out of the manifests.

use time::OffsetDateTime;

use super::ProbeResults;
use crate::error::{Error, Result};
use crate::host::{ClusterReader, HostReader};
use crate::inventory::Inventory;
use crate::probe::Request;
use crate::probe::objects::Objects;
use crate::probe::search::Search;
use crate::render::Manifest;
use crate::state::credentials::{Credential, Revocations};

impl ProbeResults {
    /// Every ClusterRoleBinding, from the first master that can tell.
    pub async fn bindings(&self, inventory: &Inventory, fleet: &impl ClusterReader) -> Result<Objects> {
        let mut error = Error::failed("no API server answers, and administrators' credentials are bindings in the API");
        for master in self.able_masters(inventory) {
            match fleet.search(master, &Search::Bindings).await {
                Ok(bindings) => return Ok(bindings),
                Err(cause) => error = error.evidence(cause.at(inventory.host(master).label()).to_string()),
            }
        }
        Err(self.with_causes(error.help("mend the control plane first, with `kpush up --only etcd,control-plane`")))
    }

    /// The time by the slower of the operator's clock and a master's, so that one wrong clock cannot make a valid
    /// credential pass for expired. If no master can tell, it is a time at which none has expired.
    pub async fn earliest(
        &self,
        inventory: &Inventory,
        fleet: &impl HostReader,
        now: OffsetDateTime,
    ) -> OffsetDateTime {
        let request = Request { conditions: Some(Default::default()), ..Request::default() };
        let clock = async { fleet.probe(self.best_master(inventory)?, &request).await.ok()?.conditions.clock }.await;
        let theirs = clock.and_then(|clock| OffsetDateTime::from_unix_timestamp(clock).ok());
        theirs.map_or(OffsetDateTime::UNIX_EPOCH, |theirs| theirs.min(now))
    }
}

/// Takes revoked bindings out of the manifests, with a note for each. A copy of the first release's `access.yaml.j2` has one.
pub fn leave_out(revoked: &Revocations, manifests: &mut [Manifest]) -> Vec<String> {
    let mut notes = Vec::new();
    for Manifest { playbook, objects, .. } in manifests {
        objects.retain(|object| {
            let Some(credential) = Credential::of(object).filter(|it| revoked.cover(it)) else { return true };
            notes.push(format!(
                "{} has {}, which is revoked, and so is left out",
                playbook.name,
                credential.object_name()
            ));
            false
        });
    }
    notes
}
