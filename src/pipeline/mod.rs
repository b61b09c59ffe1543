//! The one path of every command that changes hosts: probe, observe the cluster, resolve artifacts, decide, render,
//! plan, execute. `prepare` only reads hosts, and `Prepared::execute` writes to them only while it holds the lock.

pub mod addons;
mod adoption;
pub mod artifacts;
pub mod converge;
mod credentials;
pub mod distrust;
pub mod encryption;
mod expect;
pub mod held;
mod hosts_block;
pub mod local;
pub mod lock;
pub mod losses;
pub mod machines;
mod maintenance;
pub mod manifests;
pub mod membership;
pub mod objects;
pub mod operations;
pub mod playbooks;
mod pod_security;
pub mod policies;
pub mod preflight;
pub mod probe;
mod profile;
pub mod restore;
pub mod reverts;
pub mod rotation;
pub mod runs;
pub mod secrets;
pub mod stages;
pub mod unlisted;
mod vip;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use expect::Approvals;
pub use expect::unexpected;
pub use operations::Operation;
pub use probe::{Commands, ProbeResults};
use time::OffsetDateTime;

use crate::artifact::Resolver;
use crate::backup::archive;
use crate::decide::Overrides;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::lease::{self, HeldLock, Leased};
use crate::execute::{Distribution, Executor};
use crate::host::{ClusterReader, Fleet, HostReader};
use crate::inventory::HostId;
use crate::names::HostName;
use crate::plan::{AllowedLosses, Drain, Flag, Intent, Plan, Restarts, RunOptions, Scope, WithoutFlag};
use crate::probe::Lease;
use crate::project::Project;
use crate::render::placeholder::Secrets;
use crate::state::record::Build;
use crate::timeline::Spent;

/// What a command asks of a run. The default is a plain `kpush up`.
#[derive(Clone, Default)]
pub struct Options {
    pub operation: Operation,
    pub scope: Scope,
    pub overrides: Overrides,
    pub allowed: AllowedLosses,
    pub without_flag: WithoutFlag,
    pub drain: Drain,
    pub commands: Commands,
    pub intent: Intent,
    pub restarts: Restarts,
    /// The hosts that go first: those being added, or those that `watch` saw boot.
    pub newcomers: BTreeSet<HostId>,
    /// For a rollback: an artifact and its recorded build, which needs no source and no download.
    pub rollback: Option<(String, Build)>,
    /// For a restore: the backup being restored.
    pub backup: Option<Arc<archive::Backup>>,
    pub blocked: Blocked,
}

/// What becomes of a plan that may not run now.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Blocked {
    #[default]
    Refused,
    /// It is returned with its blockers, to be shown.
    Shown,
}

impl Options {
    /// The losses that the flags agree to, and those of the hosts that the command removes.
    fn allowed_losses(&self) -> AllowedLosses {
        let mut allowed = self.allowed.clone();
        allowed.grant(Flag::Command, &self.overrides.leaving);
        if let Drain::Evict(eviction) = self.drain {
            allowed.grant(Flag::UnmanagedPods, eviction.unmanaged_pods.then_some(""));
            allowed.grant(Flag::EmptyDirData, eviction.empty_dirs.then_some(""));
        }
        allowed
    }

    /// The options that the planner reads. Removals, the inventory's edit and the restore are left for the caller to
    /// set.
    fn changes_only_keys(&self) -> bool {
        self.intent == Intent::Renew || matches!(self.operation, Operation::Rotate(..))
    }

    fn for_planner(&self) -> RunOptions<'_> {
        static NOBODY: BTreeSet<HostName> = BTreeSet::new();
        let Self { scope, drain, intent, restarts, newcomers, .. } = self;
        RunOptions {
            scope,
            drain: *drain,
            intent: *intent,
            restarts: *restarts,
            only_keys: self.changes_only_keys(),
            newcomers,
            removals: &[],
            edit: None,
            restore: None,
            returning: None,
            changing_pool: &NOBODY,
            takeover: None,
        }
    }
}

/// A plan, with everything that is needed to execute it.
#[derive(Default)]
pub struct Prepared {
    pub plan: Plan,
    /// The hosts within the scope that did not answer or were left out, and so are not in the plan.
    pub silent: Vec<Error>,
    /// Whether a host was left out for a fault that can be mended without a reboot or an edit of the inventory.
    pub has_unfit: bool,
    pub has_maintenance: bool,
    /// Whether the command has more plans to run, as a rotation may.
    pub progress: rotation::Progress,
    /// The source of the artifacts that the plan stages, or None for an operation that stages none.
    resolver: Option<Resolver>,
    leased: Vec<Leased>,
    /// The lease that the run holds from an earlier plan.
    held: Option<Lease>,
    allowed: AllowedLosses,
    approvals: Approvals,
    /// The secrets in hosts' files, which no error may quote.
    secrets: Secrets,
    /// The backup that is being restored, whose log of runs new masters lack.
    backup: Option<Arc<archive::Backup>>,
}

/// Plans the operation that `options` names. It changes nothing on any host.
pub async fn prepare(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    // The large futures are boxed, since every caller would otherwise hold them on its stack.
    let mut prepared = match &options.operation {
        Operation::Converge => Box::pin(converge::converge(project, fleet, options, now, events)).await,
        Operation::Renew => Box::pin(converge::renew(project, fleet, options, now, events)).await,
        Operation::Rotate(request) => Box::pin(rotation::rotate(project, fleet, options, *request, now, events)).await,
        Operation::Reboot(request) => operations::reboot(project, fleet, options, request, now, events).await,
        Operation::Maintenance(host) => operations::maintenance(project, fleet, options, host, events).await,
        Operation::Revoke(words) => operations::revoke(project, fleet, options, words, now, events).await,
        Operation::Defrag => operations::defrag(project, fleet, options, events).await,
        Operation::Reset => operations::reset(project, fleet, events).await,
    }?;
    if options.blocked == Blocked::Refused {
        prepared.check_blockers()?;
    }
    prepared.allowed = options.allowed_losses();
    prepared.backup.clone_from(&options.backup);
    if matches!(options.operation, Operation::Reset) {
        prepared.allowed.grant(Flag::Command, prepared.plan.host_ids.keys());
    }
    // As a note of the plan, this goes wherever the digest goes: into JSON and a pull request's comment too.
    let mut commands = project.playbooks.values().flatten().flat_map(|playbook| &playbook.commands);
    if options.commands == Commands::Skip && commands.any(|command| command.check.is_some()) {
        let note =
            "--no-checks leaves out the commands whose checks fail, so `kpush up --expect` may refuse this digest";
        prepared.plan.notes.insert(0, note.to_owned());
    }
    Ok(prepared)
}

impl Prepared {
    /// Fails if another run was writing while this plan was made. An empty plan needs no lease.
    pub fn check_lock(&self) -> Result<()> {
        if self.plan.is_empty() { Ok(()) } else { lease::check_free(&self.leased) }
    }

    /// Fails with the first of the plan's blockers. Later ones may only follow from it.
    pub fn check_blockers(&self) -> Result<()> {
        self.plan.blockers.first().cloned().map_or(Ok(()), Err)
    }

    /// Fails if the plan destroys anything that neither a flag nor the command names.
    pub fn check_losses(&self) -> Result<()> {
        self.plan.check_losses(&self.allowed)
    }

    /// Checks the plan's losses, takes the lock, runs the plan and releases the lock.
    pub async fn execute(&self, project: &Project, fleet: &impl Fleet, events: &Events) -> Result<()> {
        self.execute_then(project, fleet, events, async |_| Ok(())).await
    }

    /// Like `execute`, but does `next` before it releases the lock.
    pub async fn execute_then<F: Fleet>(
        &self,
        project: &Project,
        fleet: &F,
        events: &Events,
        next: impl AsyncFnOnce(&HeldLock<'_, F>) -> Result<()>,
    ) -> Result<()> {
        self.check_blockers()?;
        self.check_losses()?;
        self.check_lock()?;
        events.timeline.begin("fetching artifacts", Spent::Transfer);
        // Every artifact is at hand and verified before the first host changes.
        let files = match &self.resolver {
            Some(resolver) => artifacts::staged(resolver, &self.plan).await?,
            None => BTreeMap::new(),
        };
        events.timeline.begin("taking the lock", Spent::Work);
        let (plan, distribution) = (&self.plan, Distribution::new(fleet, &self.plan, events));
        let log = runs::under_lock(&project.inventory, fleet, &self.leased, events);
        self.backup.iter().for_each(|backup| log.inherit(&backup.runs));
        let held_lock = &HeldLock::new(fleet, &self.leased, self.held.clone().unwrap_or_else(lock::this_run), &log);
        let executor = Executor {
            fleet,
            plan,
            files: &files,
            distribution,
            project,
            held_lock,
            events,
            cordoned: Default::default(),
            listing: Default::default(),
        };
        let mut until_released = Some(events.interrupt.heed());
        let work = async {
            self.approvals.around(fleet, &self.leased, project, events, executor.execute()).await?;
            // What comes next heeds a signal itself while it writes, and may ask a question before that.
            until_released = None;
            let outcome = next(held_lock).await;
            until_released = Some(events.interrupt.heed());
            outcome
        };
        held_lock.during(work).await.map_err(|error| playbooks::without_secrets(error, &self.secrets))
    }

    /// Makes this a plan that runs under a lock which the run holds already, and which it keeps afterwards.
    pub fn within(&mut self, held_lock: &HeldLock<'_, impl Fleet>) {
        for host in self.leased.iter_mut().filter(|host| held_lock.has(host.id)) {
            (host.seen, host.is_kept) = (Some(Lease { live: false, ..held_lock.lease().clone() }), true);
        }
        self.held = Some(held_lock.lease().clone());
    }
}
