//! An administrator's kubeconfig, signed on the spot with the authority that the masters hold.

use time::OffsetDateTime;

use super::{Commands, Project, Survey};
use crate::compile::api_server;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::Fleet;
use crate::plan::Scope;
use crate::settle::{pki, roster};

pub async fn kubeconfig(
    project: &Project,
    fleet: &impl Fleet,
    server: Option<String>,
    now: OffsetDateTime,
    events: &Events,
) -> Result<String> {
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
    pki::administrator(keys, &record.settings.name, &server, now)
}
