//! The fleet of real hosts, each behind one SSH session.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::script::{self, WRITE_SH};
use super::{Fleet, kubectl};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::Inventory;
use crate::names::{Digest, quote};
use crate::observe::cluster::ClusterState;
use crate::observe::health::{Health, Question};
use crate::observe::workloads::Workloads;
use crate::observe::{HostState, READ_SH, Request};
use crate::plan::{ApiAction, HostAction};
use crate::ssh::{Dialer, Output, Prompter, Session, Target};

pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// Long enough for apt to wait for its lock and then download. A dead host is noticed sooner, by keepalives.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct Remote {
    sessions: Vec<Result<Session>>,
}

/// The end of what a command said, which is where its error is.
pub(super) fn last_lines(text: &str) -> String {
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(8)..].join("\n")
}

pub(super) fn succeeded(output: Output) -> Result<Vec<u8>> {
    match output.status {
        0 => Ok(output.stdout),
        status => Err(Error::failed(format!("exit status {status}")).evidence(last_lines(&output.stderr))),
    }
}

impl Remote {
    /// A host that cannot be reached keeps its error, and gives it to whoever asks for that host.
    pub async fn connect(
        inventory: &Inventory,
        folder: PathBuf,
        prompter: Option<Arc<dyn Prompter>>,
        events: &Events,
    ) -> Self {
        let targets: Vec<Target> = (inventory.hosts.iter())
            .map(|host| Target { address: host.address.clone(), ssh: host.ssh.clone() })
            .collect();
        events.status("connecting");
        Self { sessions: Dialer::new(prompter, folder, events.clone()).connect_all(&targets).await }
    }

    fn session(&self, host: usize) -> Result<&Session> {
        self.sessions[host].as_ref().map_err(Clone::clone)
    }

    async fn read(&self, host: usize, script: &str) -> Result<Output> {
        self.session(host)?.run(script, &[], READ_TIMEOUT).await
    }
}

impl Fleet for Remote {
    async fn probe(&self, host: usize, request: &Request) -> Result<HostState> {
        let dialled = self.session(host)?.hostname();
        // Behind a bastion the name may mean nothing here. It is only a hint for the node address.
        let lookup = tokio::time::timeout(Duration::from_secs(3), tokio::net::lookup_host((dialled, 0)));
        let script = request.script();
        let (output, addresses) = tokio::join!(self.read(host, &script), lookup);
        let output = output?;
        let mut state = request.parse(&output.stdout).map_err(|error| error.evidence(last_lines(&output.stderr)))?;
        state.facts.dialled = dialled.to_owned();
        let addresses = addresses.into_iter().flatten().flatten();
        state.facts.dialled_addresses = addresses
            .filter_map(|address| match address.ip() {
                std::net::IpAddr::V4(address) => Some(address),
                std::net::IpAddr::V6(_) => None,
            })
            .collect();
        Ok(state)
    }

    async fn health(&self, host: usize, question: &Question) -> Result<Health> {
        question.parse(&self.read(host, &format!("{READ_SH}{}", question.script())).await?.stdout)
    }

    async fn journal(&self, host: usize, unit: &str) -> Result<String> {
        let script = format!("journalctl --quiet --no-pager --output cat --lines 15 --unit {}", quote(unit));
        Ok(String::from_utf8_lossy(&succeeded(self.read(host, &script).await?)?).into_owned())
    }

    async fn observe(&self, master: usize) -> Result<ClusterState> {
        Ok(ClusterState::parse(&self.read(master, &ClusterState::script()).await?.stdout))
    }

    async fn workloads(&self, master: usize) -> Result<Workloads> {
        Workloads::parse(&succeeded(self.read(master, &Workloads::script()).await?)?)
    }

    async fn stage(
        &self,
        host: usize,
        file: &Path,
        digest: &Digest,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<()> {
        let script = format!("{READ_SH}{WRITE_SH}stage {digest}\n");
        succeeded(self.session(host)?.run_with_file(&script, file, progress).await?).map(drop)
    }

    async fn change(&self, host: usize, actions: &[&HostAction]) -> Result<(), (usize, Error)> {
        let (script, input) = script::batch(actions);
        let run = async { self.session(host)?.run(&script, &input, WRITE_TIMEOUT).await };
        let output = run.await.map_err(|error| (0, error))?;
        if output.status == 0 {
            return Ok(());
        }
        let (place, said) = script::failure(&output.stderr);
        Err((place, Error::failed(format!("exit status {}", output.status)).evidence(last_lines(said))))
    }

    async fn call(&self, master: usize, action: &ApiAction) -> Result<()> {
        kubectl::call(self.session(master)?, action).await
    }
}
