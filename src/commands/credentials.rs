//! Lists administrators' credentials, from their bindings in the API and the revocations in the record.

use serde::Serialize;
use time::OffsetDateTime;

use crate::error::Result;
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::pipeline::{Operation, Options, ProbeResults};
use crate::plan::Scope;
use crate::project::Project;
use crate::state::credentials::{Credential, has_passed};

/// The result of `kpush credentials`.
#[derive(Serialize)]
pub struct Listing {
    pub credentials: Vec<Listed>,
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub credential: Credential,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has been revoked, and still works, since its binding is there.
    Revoking,
    Valid,
    Expired,
    Revoked,
}

pub async fn list(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    now: OffsetDateTime,
    events: &Events,
) -> Result<Listing> {
    let probed = ProbeResults::take_serving(project, fleet, &Scope::none(), events).await?;
    let (revoked, now) = (&probed.existing()?.1.revoked, probed.earliest(&project.inventory, fleet, now).await);
    let bound = Credential::all_in(&probed.bindings(&project.inventory, fleet).await?);
    let gone = revoked.by_id.iter().filter(|(id, _)| bound.iter().all(|it| it.id != **id)).map(|(id, it)| {
        let (id, user, expires) = (id.clone(), it.user.clone(), it.expires.clone());
        Listed { credential: Credential { id, user, expires, ..Credential::default() }, state: State::Revoked }
    });
    let mut credentials = Vec::from_iter(gone);
    credentials.extend(bound.into_iter().map(|credential| {
        let state = match () {
            () if has_passed(credential.expires.as_deref(), now) => State::Expired,
            () if revoked.cover(&credential) => State::Revoking,
            () => State::Valid,
        };
        Listed { credential, state }
    }));
    credentials.sort_by_key(|it| (it.state, it.credential.user.clone(), it.credential.issued.clone()));
    Ok(Listing { credentials })
}

/// The options of `credentials revoke`, for these ids and users.
pub fn revocation(words: Vec<String>) -> Options {
    Options { operation: Operation::Revoke(words), ..Options::default() }
}
