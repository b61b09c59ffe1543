//! Issues a kubeconfig, signed locally with the authority that the masters hold. It changes no host.

pub mod merge;

use time::OffsetDateTime;

use crate::components::apiserver::{self, API_PORT};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::pipeline::{Commands, ProbeResults};
use crate::pki::kubeconfig::Holder;
use crate::plan::Scope;
use crate::project::Project;
use crate::state::identify;

/// A new kubeconfig and the name of its context. Has no `Debug`, as it holds a private key.
pub struct Issued {
    pub kubeconfig: String,
    pub context: String,
    /// The authorities by which an earlier kubeconfig of this cluster is known.
    pub lineage: Vec<String>,
}

pub async fn kubeconfig(
    project: &Project,
    fleet: &impl HostReader,
    holder: &Holder,
    server: Option<String>,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Issued> {
    let probed = ProbeResults::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (keys, record) = probed.existing()?;
    let server = match server {
        Some(server) => server,
        None if project.inventory.cluster.api_endpoint.is_some() => apiserver::url(&project.inventory),
        None => {
            let members = identify(&project.inventory, &probed.states, Some(record))?;
            let best = probed.best_master(&project.inventory);
            let master =
                members.iter().find(|member| Some(member.id) == best).and_then(|member| record.hosts.get(&member.name));
            let host = &master
                .ok_or_else(|| {
                    Error::failed("no master is healthy").help("see `kpush status`, or name a server with --server")
                })?
                .dialled;
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            format!("https://{host}:{}", API_PORT)
        }
    };
    let cluster = &record.settings.name;
    Ok(Issued {
        kubeconfig: holder.kubeconfig(keys, cluster, &server, now)?,
        context: holder.context(cluster),
        lineage: keys.lineage(),
    })
}
