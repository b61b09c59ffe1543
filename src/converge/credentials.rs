//! A kubeconfig, signed on the spot with the authority that the masters hold.

use time::OffsetDateTime;

use super::{Commands, Project, Survey};
use crate::compile::api_server;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::Fleet;
use crate::plan::Scope;
use crate::settle::pki::{self, Holder};
use crate::settle::roster;

/// Has no `Debug`, as it holds a key.
pub struct Issued {
    pub kubeconfig: String,
    pub context: String,
}

pub async fn kubeconfig(
    project: &Project,
    fleet: &impl Fleet,
    holder: &Holder,
    server: Option<String>,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Issued> {
    let survey = Survey::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (keys, record) = survey.existing()?;
    let server = match server {
        Some(server) => server,
        None if project.inventory.cluster.api_endpoint.is_some() => api_server(&project.inventory),
        None => {
            let members = roster(&project.inventory, &survey.states, Some(record))?;
            let best = survey.best_master(project);
            let master = members
                .iter()
                .find(|member| Some(member.index) == best)
                .and_then(|member| record.hosts.get(&member.name));
            let host = &master
                .ok_or_else(|| {
                    Error::failed("no master is healthy").help("see `kpush status`, or name a server with --server")
                })?
                .dialled;
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            format!("https://{host}:{}", pki::API_PORT)
        }
    };
    let cluster = &record.settings.name;
    Ok(Issued { kubeconfig: holder.kubeconfig(keys, cluster, &server, now)?, context: holder.context(cluster) })
}
