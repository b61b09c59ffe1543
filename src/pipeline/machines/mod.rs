//! Plans what is done to machines. A machine that does not exist cannot be probed, so making it is a plan of its own,
//! which holds the masters' lock as any other does.

pub mod approval;
mod destroy;
pub mod replacement;
mod strays;

use std::collections::BTreeSet;

pub use destroy::destroy;
use futures::future::join_all;

use super::{Commands, Options, Prepared, ProbeResults, lock, losses};
use crate::error::{Code, Error, Result};
use crate::event::Events;
use crate::host::Fleet;
use crate::host::fleet::FirstBoot;
use crate::inventory::{Host, HostId, MASTERS, Machine, Mark, Role, machines::key};
use crate::names::HostName;
use crate::plan::operations::machines::{self, Census, Seat};
use crate::plan::{Flag, Plan, Scope, record};
use crate::probe::HostState;
use crate::probe::cluster::ClusterState;
use crate::project::Project;
use crate::provider;
use crate::state::record::Record;

/// Fails if machines have come or gone. They were listed before the probe read the leases, so a run that ended in between
/// shows only here.
pub async fn check_listing(project: &Project, fleet: &impl Fleet) -> Result<()> {
    let again = fleet.relist(project).await?;
    if again.inventory.made.keys().eq(project.inventory.made.keys()) {
        return Ok(());
    }
    Err(Error::locked("machines have come or gone since this command began").help("run it again"))
}

/// What the hosts say about the cluster that the machines are for.
pub struct Survey<'a> {
    project: &'a Project,
    /// An error if no host could be read, or None if there are no hosts.
    probed: Option<Result<ProbeResults>>,
}

impl<'a> Survey<'a> {
    pub async fn take(project: &'a Project, fleet: &impl Fleet, events: &Events) -> Self {
        let (scope, has_hosts) = (Scope::none(), !project.inventory.hosts.is_empty());
        let probed = ProbeResults::take_for_preflight(project, fleet, &scope, Commands::Skip, events);
        Self { project, probed: if has_hosts { Some(probed.await) } else { None } }
    }

    fn probed(&self) -> Option<&ProbeResults> {
        self.probed.as_ref()?.as_ref().ok()
    }

    pub fn record(&self) -> Option<&Record> {
        self.probed()?.stored.record.as_ref()
    }

    pub fn census(&self) -> Census<'_> {
        Census { inventory: &self.project.inventory, record: self.record() }
    }

    fn host(&self, name: &HostName) -> Option<&Host> {
        self.project.inventory.hosts.iter().find(|host| host.name.as_ref() == Some(name))
    }

    fn state(&self, host: &Host) -> Option<&HostState> {
        self.probed()?.states[host.id()].as_ref()
    }

    fn masters(&self) -> impl Iterator<Item = &Host> {
        self.project.inventory.hosts.iter().filter(|host| host.role == Role::Master)
    }

    pub async fn cluster(&self, fleet: &impl Fleet) -> ClusterState {
        match self.probed() {
            Some(probed) => probed.cluster(&self.project.inventory, fleet).await,
            None => ClusterState::default(),
        }
    }

    /// Fails unless it is known which names the cluster has: a majority of the masters answered with its record, or all
    /// answered and have none.
    pub fn check_known(&self) -> Result<()> {
        let Some(probed) = self.probed.as_ref().filter(|_| self.masters().next().is_some()) else { return Ok(()) };
        let probed = probed.as_ref().map_err(Clone::clone)?;
        // A new machine is no master until it has joined.
        let counts = |host: &&Host| host.machine.is_none() || self.record().is_none_or(|it| it.name_of(host).is_some());
        let recorded =
            self.record().map_or(0, |it| it.masters().filter(|(name, _)| !it.leaving.contains(*name)).count());
        let all = self.masters().filter(counts).count().max(recorded);
        let answered = self.masters().filter(counts).filter_map(|host| self.state(host)).count();
        if answered < all && (self.record().is_none() || answered * 2 <= all) {
            Error::all(probed.refusals())?;
            let error = Error::failed(format!(
                "machines are changed only under the masters' lock, and {answered} of {all} answered"
            ));
            return Err(probed.with_causes(error.code(Code::NoMajority).help(
                "bring the others back; one that is gone for good is taken out with `kpush remove-node --dead`",
            )));
        }
        probed.check_agreement()?;
        probed.stored.check_claims(&self.project.inventory, &probed.states)
    }

    /// A host that is a node although no master has a record, which shows that there has been a cluster.
    fn headless_node(&self) -> Option<&Host> {
        let mut hosts = self.project.inventory.hosts.iter().filter(|_| self.record().is_none());
        hosts.find(|host| self.state(host).is_some_and(HostState::is_node))
    }

    /// Fails if a master is out. etcd would take no new member, and a machine that waits to be one holds up every `up`.
    fn check_etcd_is_whole(&self) -> Result<()> {
        let seats = self.census().seats(MASTERS).into_iter().filter(|seat| seat.has_joined && !seat.is_going);
        Error::all(seats.filter_map(|Seat { name, .. }| {
            let (state, help) = match self.host(name).and_then(|host| self.state(host)) {
                _ if self.census().is_resting(name) => {
                    ("is in maintenance", format!("run `kpush maintenance end {name}` first"))
                }
                None => {
                    ("does not answer", format!("bring it back or, if it is gone for good, run `kpush replace {name}`"))
                }
                Some(_) => return None,
            };
            Some(
                Error::failed(format!("no master is made while {name} {state}, since it could not join etcd"))
                    .help(help),
            )
        }))
    }

    /// Fails if some hosts are nodes and no master knows their cluster. New masters would be of no use to them.
    pub fn check_not_headless(&self) -> Result<()> {
        let Some(node) = self.headless_node() else { return Ok(()) };
        Err(Error::failed("it is a node of a cluster, and no master has that cluster's record").at(node.label()).help(
            "check where the masters' provider looks; if they are lost, run `kpush up --only machines`, then `kpush restore FILE`",
        ))
    }

    /// The machines that are not in the cluster yet, and that `wanted` accepts, if they have not finished starting.
    async fn starting(&self, fleet: &impl Fleet, wanted: impl Fn(&Mark) -> bool) -> Vec<&Machine> {
        let seats = self.census().all_seats().into_iter().filter(|seat| !seat.has_joined);
        let asked = seats.filter_map(|seat| seat.machine).filter(|it| wanted(&it.mark)).map(async |machine| {
            let answer = fleet.first_boot(self.host(&machine.name)?.id()).await;
            (!matches!(answer, Ok(FirstBoot::Done))).then_some(machine)
        });
        join_all(asked).await.into_iter().flatten().collect()
    }

    /// The plan that waits for the masters' machines, if they may only be silent because a run that made them was killed.
    /// What else there is to make can be told once they answer.
    pub async fn first_start(&self, fleet: &impl Fleet) -> Option<Prepared> {
        if self.record().is_some() || self.headless_node().is_some() {
            return None;
        }
        let starting = self.starting(fleet, |mark| mark.group == MASTERS).await;
        let mut plan = Plan::default();
        machines::add_creations(&mut plan, (&self.project.inventory, ""), (&[], &starting), &BTreeSet::new());
        let silent = match self.probed.as_ref()? {
            Ok(probed) => probed.silent.iter().map(|(_, error)| error.clone()).collect(),
            Err(error) => [error].into_iter().chain(&error.others).cloned().collect(),
        };
        (!plan.is_empty()).then(|| Prepared { plan, silent, ..Prepared::default() })
    }

    /// Plans to make the machines with the `new` marks, and to wait for those that `awaits` accepts and that an earlier
    /// run has made. The plan is empty if there is neither.
    pub async fn growth(&self, fleet: &impl Fleet, new: &[Mark], awaits: impl Fn(&Mark) -> bool) -> Result<Prepared> {
        let Project { inventory, folder, files_digest, .. } = self.project;
        // Without the record, a node that is switched off would pass for a machine that has never started.
        let starting = if self.check_known().is_ok() { self.starting(fleet, awaits).await } else { Vec::new() };
        if new.is_empty() && starting.is_empty() {
            return Ok(Prepared::default());
        }
        self.check_known()?;
        if new.iter().any(|mark| mark.group == MASTERS) {
            self.check_etcd_is_whole()?;
        }
        for group in BTreeSet::from_iter(new.iter().map(|mark| &mark.group)) {
            provider::check(&inventory.machines[group], folder).map_err(|error| error.at(key(group)))?;
        }
        let mut plan = Plan::default();
        let saved = self.project.edit().map(|_| record::save(&mut plan, BTreeSet::new(), "it has the new count"));
        machines::add_creations(
            &mut plan,
            (inventory, files_digest.as_str()),
            (new, &starting),
            &saved.into_iter().collect(),
        );
        self.prepared(fleet, plan, &Options::default()).await
    }

    /// Plans to delete machines that the cluster has never had.
    pub async fn discard(&self, fleet: &impl Fleet, seats: &[Seat<'_>], options: &Options) -> Result<Prepared> {
        self.check_known()?;
        // Without the record, one node among the hosts shows that those which do not answer may be nodes too.
        let is_record_lost = self.headless_node().is_some();
        Error::all(seats.iter().filter_map(|seat| {
            self.state(self.host(seat.name)?).map_or(is_record_lost, HostState::is_node).then_some(())?;
            let error =
                Error::failed("it may be a node of a cluster that no master knows, so its data cannot be checked");
            Some(
                error.at(seat.name).help("`kpush restore` brings the cluster back, and `kpush destroy` deletes it all"),
            )
        }))?;
        let mut plan = Plan::default();
        self.project.edit().map(|_| record::save(&mut plan, BTreeSet::new(), "it has the new count"));
        machines::add_deletions(&mut plan, seats.iter().filter_map(|seat| seat.machine), "it is not in the cluster");
        if self.record().is_none() {
            plan.notes.push(
                "there is no cluster to ask, so kpush cannot tell what an earlier one has left on these disks"
                    .to_owned(),
            );
        }
        losses::add(fleet, &self.cluster(fleet).await, &mut plan, options.drain, &BTreeSet::new()).await?;
        let mut prepared = self.prepared(fleet, plan, options).await?;
        prepared.allowed.grant(Flag::Command, seats.iter().map(|seat| seat.name));
        Ok(prepared)
    }

    /// The plan, to be run under the masters' lock.
    async fn prepared(&self, fleet: &impl Fleet, plan: Plan, options: &Options) -> Result<Prepared> {
        let inventory = &self.project.inventory;
        if self.record().is_some() {
            check_listing(self.project, fleet).await?;
        }
        let masters = BTreeSet::<HostId>::from_iter(self.masters().map(Host::id));
        let leased = self.probed().map(|probed| lock::hosts(inventory, probed, |host| masters.contains(&host.id())));
        Ok(Prepared {
            plan,
            leased: leased.unwrap_or_default(),
            allowed: options.allowed_losses(),
            ..Prepared::default()
        })
    }
}
