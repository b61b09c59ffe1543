//! Issues a kubeconfig, signed locally with the authority that the masters hold. It changes no host and takes no lock,
//! although an administrator's credential gets its binding in the API.

pub mod merge;

use std::time::Duration;

use time::OffsetDateTime;

use crate::components::apiserver::{self, API_PORT};
use crate::components::vip;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::family::bracketed;
use crate::host::{ClusterReader, HostReader, Writer};
use crate::inventory::{HostId, Inventory, Role};
use crate::names::Digest;
use crate::pipeline::{Commands, ProbeResults};
use crate::pki::keys::random;
use crate::pki::kubeconfig::{ADMINS, Holder};
use crate::plan::{ApiAction, Applying, Dependents, Scope};
use crate::playbook::release::Release;
use crate::probe::search::Search;
use crate::project::Project;
use crate::state::credentials::{Credential, has_passed, timestamp};
use crate::state::identify;
use crate::state::record::Record;

pub struct Order {
    pub holder: Holder,
    pub server: Option<String>,
    /// Who issues it.
    pub operator: String,
}

/// A new kubeconfig and the name of its context. Has no `Debug`, as it holds a private key.
pub struct Issued {
    pub kubeconfig: String,
    pub context: String,
    /// The authorities by which an earlier kubeconfig of this cluster is known.
    pub lineage: Vec<String>,
    /// The binding that it got, if it is an administrator's.
    pub bound: Option<Bound>,
}

pub struct Bound {
    pub credential: Credential,
    /// The ids of the same user's other valid credentials.
    pub earlier: Vec<String>,
    master: HostId,
}

/// Fails as `Locked` if an administrator cannot be bound while another run is at work, which may be restarting the API.
pub async fn kubeconfig(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader + Writer),
    Order { holder, server, operator }: &Order,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Issued> {
    let inventory = &project.inventory;
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (keys, record) = probed.existing()?;
    let (mut holder, mut bound) = (holder.clone(), None);
    if holder.is_in(ADMINS) {
        let credential = Credential {
            id: hex::encode(random::<6>()?),
            user: Some(holder.user.clone()),
            issued_by: Some(operator.clone()),
            issued: Some(timestamp(now)),
            expires: Some(timestamp(now + holder.life)),
            epoch: record.epoch,
            authority: Some(Digest::of(keys.for_people().certificate).to_string()),
        };
        holder.groups.iter_mut().filter(|group| *group == ADMINS).for_each(|group| *group = credential.group());
        bound = Some(bind(inventory, fleet, &probed, credential, now).await?);
    }
    let server = match server {
        Some(server) => server.clone(),
        None if inventory.cluster.api_endpoint.is_some() => apiserver::url(inventory),
        None => match floating(inventory, &probed, events) {
            Some(url) => url,
            None => address(inventory, &probed, record, bound.as_ref().map(|bound| bound.master))?,
        },
    };
    let cluster = &record.settings.name;
    let kubeconfig = holder.kubeconfig(keys, cluster, &server, now)?;
    Ok(Issued { kubeconfig, context: holder.context(cluster), lineage: keys.lineage(), bound })
}

/// The URL of the floating address, unless the masters do not have it yet.
fn floating(inventory: &Inventory, probed: &ProbeResults, events: &Events) -> Option<String> {
    let address = inventory.cluster.api_vip?;
    let is_installed = probed.states.values().flatten().any(|state| state.floats(address));
    if !is_installed {
        events.warn(format!(
            "no master has the floating address {address} yet, so this names one master; `kpush up` adds it"
        ));
    }
    is_installed.then(|| vip::url(address))
}

/// The URL of the `proven` master's API server, or else of the healthiest master that answered.
fn address(inventory: &Inventory, probed: &ProbeResults, record: &Record, proven: Option<HostId>) -> Result<String> {
    let members = identify(inventory, &probed.states, Some(record))?;
    let best = proven.or_else(|| probed.best_master(inventory));
    let is_current = |state| !probed.stored.supersedes(state);
    let masters = members.iter().filter(|it| it.host.role == Role::Master && it.state.is_some_and(is_current));
    let recorded = masters.filter_map(|member| Some((member.id, &record.hosts.get(&member.name)?.dialled)));
    let (_, host) = recorded.min_by_key(|(id, _)| Some(*id) != best).ok_or_else(|| {
        Error::failed("no master of the cluster answered").help("see `kpush status`, or name a server with --server")
    })?;
    Ok(format!("https://{}:{API_PORT}", bracketed(host)))
}

/// Makes the credential's binding through the first master that can, and deletes the bindings of expired ones.
async fn bind(
    inventory: &Inventory,
    fleet: &(impl ClusterReader + HostReader + Writer),
    probed: &ProbeResults,
    credential: Credential,
    now: OffsetDateTime,
) -> Result<Bound> {
    let apply = ApiAction::Apply {
        objects: vec![credential.binding()],
        server_side: Release::of(&inventory.cluster.kubernetes).server_side_apply,
        how: Applying::Merge,
        diff: None,
        timeout: Duration::ZERO,
    };
    let why = "an administrator's credential needs a binding, and no API server took it";
    let is_busy = probed.states.values().flatten().any(|state| state.lease.as_ref().is_some_and(|lease| lease.live));
    let mut error =
        if is_busy { Error::locked(format!("{why} while another run is at work")) } else { Error::failed(why) };
    for master in probed.able_masters(inventory) {
        if let Err(cause) = fleet.call_unlocked(master, &apply).await {
            error = error.evidence(cause.at(inventory.host(master).label()).to_string());
            continue;
        }
        // The credential is good whether or not the tidying works, and the next one to be issued tries again.
        let all = Credential::all_in(&fleet.search(master, &Search::Bindings).await.unwrap_or_default());
        let now = probed.earliest(inventory, fleet, now).await;
        let (expired, valid): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| has_passed(it.expires.as_deref(), now));
        for credential in expired {
            Bound { credential, earlier: Vec::new(), master }.withdraw(fleet).await.ok();
        }
        let keys = probed.existing()?.0;
        let is_earlier = |it: &Credential| it.user == credential.user && it.id != credential.id && !it.is_void(keys);
        let earlier = valid.into_iter().filter(is_earlier);
        return Ok(Bound { earlier: earlier.map(|it| it.id).collect(), credential, master });
    }
    Err(probed.with_causes(
        error.help(
            "`kpush status` shows what is wrong; `kpush kubeconfig --break-glass` needs no API, and lasts an hour",
        ),
    ))
}

impl Bound {
    /// Deletes the binding of a credential that nobody can use, so that no revocation has to be recorded.
    pub async fn withdraw(&self, fleet: &impl Writer) -> Result<()> {
        fleet.call_unlocked(self.master, &ApiAction::Prune(self.credential.object_name(), Dependents::Deleted)).await
    }
}
