//! The one converging path, for every command: probe, observe, settle, resolve, compile, plan, execute.

mod access;
pub mod archive;
pub mod backup;
pub mod bundle;
pub mod certificates;
pub mod check;
pub mod cipher;
pub mod credentials;
pub mod diagnose;
mod distrust;
pub mod draft;
mod encryption;
mod errands;
pub mod exec;
pub mod fetch;
mod folder;
pub mod kept;
pub mod lock;
mod losses;
mod manifests;
pub mod membership;
pub mod merge;
mod objects;
pub mod offline;
mod pipeline;
mod policies;
mod preflight;
mod project;
pub mod reactor;
pub mod recovery;
mod redact;
mod reverts;
mod secrets;
mod soundness;
mod stages;
pub mod status;
mod supply;
mod survey;
#[cfg(test)]
mod tests;
mod unlisted;
pub mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use time::OffsetDateTime;

pub use errands::Errand;
pub use project::Project;
pub use survey::{Commands, Survey};

use crate::artifact::Resolver;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::lease::{self, Leased, Tenure};
use crate::execute::{Executor, Fleet, Spread};
use crate::plan::{Drain, Flag, Intent, Permits, Plan, Restarts, Scope, Unasked};
use crate::settle::Consent;
use crate::settle::record::Build;

#[derive(Clone, Default)]
pub struct Options {
    pub errand: Errand,
    pub scope: Scope,
    pub consent: Consent,
    pub permits: Permits,
    pub unasked: Unasked,
    pub drain: Drain,
    pub commands: Commands,
    pub intent: Intent,
    pub restarts: Restarts,
    /// The hosts that go first, by their place in the inventory.
    pub newcomers: BTreeSet<usize>,
    /// For a rollback: an artifact and its recorded build, which needs no source and no download.
    pub rollback: Option<(String, Build)>,
    /// For a restore.
    pub backup: Option<Arc<archive::Backup>>,
}

pub struct Prepared {
    pub plan: Plan,
    /// The hosts within the scope that did not answer, and so are not in the plan.
    pub silent: Vec<Error>,
    /// None for an errand that stages nothing.
    resolver: Option<Resolver>,
    leased: Vec<Leased>,
    permits: Permits,
}

/// Makes the plan. It changes nothing on any host.
pub async fn prepare(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let mut prepared = match &options.errand {
        Errand::Converge => pipeline::converge(project, fleet, options, now, events).await,
        Errand::Renew => pipeline::renew(project, fleet, options, now, events).await,
        Errand::Reboot(request) => errands::reboot(project, fleet, options, request, now, events).await,
        Errand::Reset => errands::reset(project, fleet, options, events).await,
    }?;
    prepared.permits = options.permits.clone();
    prepared.permits.grant(Flag::Command, &options.consent.leaving);
    if let Drain::Evict(eviction) = options.drain {
        prepared.permits.grant(Flag::UnmanagedPods, eviction.unmanaged_pods.then_some(""));
        prepared.permits.grant(Flag::EmptyDirData, eviction.empty_dirs.then_some(""));
    }
    if matches!(options.errand, Errand::Reset) {
        prepared.permits.grant(Flag::Command, prepared.plan.places.keys());
    }
    Ok(prepared)
}

impl Prepared {
    /// Fails if another run was writing while this plan was made. An empty plan needs no lease.
    pub fn check_lock(&self) -> Result<()> {
        if self.plan.is_empty() { Ok(()) } else { lease::check_free(&self.leased) }
    }

    /// Fails if the plan destroys anything that neither a flag nor the command names.
    pub fn check_losses(&self) -> Result<()> {
        self.plan.check_losses(&self.permits)
    }

    pub async fn execute(&self, project: &Project, fleet: &impl Fleet, events: &Events) -> Result<()> {
        self.check_losses()?;
        self.check_lock()?;
        // Every artifact is at hand and verified before the first host changes.
        let files = match &self.resolver {
            Some(resolver) => supply::staged(resolver, &self.plan).await?,
            None => BTreeMap::new(),
        };
        let (plan, spread) = (&self.plan, Spread::new(fleet, &self.plan, events));
        let (tenure, save_inventory) = (&Tenure::new(fleet, &self.leased, lock::this_run()), &|| project.save());
        let executor = Executor { fleet, plan, files: &files, spread, save_inventory, tenure, events };
        let _until_released = events.interrupt.heed();
        tenure.during(executor.execute()).await
    }
}
