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

/// What makes the holders of kubeadm's `admin.conf` administrators, in an adopted cluster.
const KUBEADMS_BINDING: &str = "kubeadm:cluster-admins";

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
    /// The authority that signed it has been replaced.
    Void,
    Revoked,
}

pub async fn list(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    now: OffsetDateTime,
    events: &Events,
) -> Result<Listing> {
    let probed = ProbeResults::take_serving(project, fleet, &Scope::none(), events).await?;
    let (keys, record) = probed.existing()?;
    let (revoked, now) = (&record.revoked, probed.earliest(&project.inventory, fleet, now).await);
    let bindings = probed.bindings(&project.inventory, fleet).await?;
    if bindings.keys().any(|binding| binding.name == KUBEADMS_BINDING) {
        events.warn(format!(
            "copies of kubeadm's admin.conf are not listed, and work until the ClusterRoleBinding {KUBEADMS_BINDING} is \
             deleted; those of its super-admin.conf, until `kpush rotate authority`"
        ));
    }
    let bound = Credential::all_in(&bindings);
    let gone = revoked.by_id.iter().filter(|(id, _)| bound.iter().all(|it| it.id != **id)).map(|(id, it)| {
        let (id, user, expires) = (id.clone(), it.user.clone(), it.expires.clone());
        Listed { credential: Credential { id, user, expires, ..Credential::default() }, state: State::Revoked }
    });
    let mut credentials = Vec::from_iter(gone);
    credentials.extend(bound.into_iter().map(|credential| {
        let state = match () {
            () if has_passed(credential.expires.as_deref(), now) => State::Expired,
            () if revoked.cover(&credential) => State::Revoking,
            () if credential.is_void(keys) => State::Void,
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
