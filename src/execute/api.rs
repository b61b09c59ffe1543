//! The steps that go through the Kubernetes API: calls, which any master may make, and waits for objects.

use std::cell::Cell;
use std::time::Duration;

use super::drain::Stragglers;
use super::gate::{self, Deadline};
use super::{Executor, apply};
use crate::error::{Error, Kind, Result};
use crate::host::Fleet;
use crate::interrupt::Interrupt;
use crate::inventory::HostId;
use crate::names::HostName;
use crate::plan::{ApiAction, Log};
use crate::probe::authority::Awaited;
use crate::probe::cluster::{Api, Question, items};
use crate::probe::objects::ObjectName;
use crate::probe::search::Search;

/// How long the API, or a guard's condition, may take to come back.
pub const GRACE: Duration = Duration::from_secs(90);

impl<F: Fleet> Executor<'_, F> {
    /// Performs an API action through the masters in turn, and retries passing failures until the deadline.
    pub(super) async fn call(&self, action: &ApiAction, interrupt: &Interrupt) -> Result<()> {
        let grace = GRACE.max(self.plan.gate_timeout.unwrap_or_default());
        let deadline = Deadline::new(match action {
            ApiAction::Drain { timeout, .. } | ApiAction::Evict { timeout, .. } => *timeout,
            ApiAction::Apply { timeout, .. } => grace.max(*timeout),
            // Allow longer, since a learner must copy the whole database before it can be promoted.
            ApiAction::Promote { .. } => grace.max(GRACE * 6),
            _ => grace,
        })
        .until(interrupt);
        let mut last = Error::failed("no master answered");
        // The first failure often has the cause, and later ones only its consequences, so the error shows both.
        let mut first: Option<(&HostName, Error)> = None;
        let jobs_sent = Cell::new(false);
        let mut stragglers = Stragglers::default();
        for master in self.plan.masters.iter().cycle() {
            let place = self.plan.id_of(master)?;
            let outcome = async {
                self.held_lock.secure(place).await?;
                apply::call(self.fleet, place, action, &jobs_sent, self.events).await
            };
            match outcome.await {
                // Another run has this master's lease. Go on with the others, unless all are lost.
                Err(error) if error.kind == Kind::Locked => {
                    self.held_lock.lose(place, &error);
                    last = error.at(master);
                    if self
                        .plan
                        .masters
                        .iter()
                        .all(|name| self.plan.id_of(name).is_ok_and(|at| self.held_lock.is_lost(at)))
                    {
                        break;
                    }
                }
                Err(error) if error.kind == Kind::Unreachable => {
                    if let ApiAction::Drain { node, .. } = action {
                        stragglers = self.stragglers(place, node).await.unwrap_or(stragglers);
                        if stragglers.have_all_ended() {
                            for line in stragglers.finalizers() {
                                self.events.warn(format!("{node}: {line}; the drain does not wait for them"));
                            }
                            return Ok(());
                        }
                    }
                    let (asked, earliest) = first.get_or_insert_with(|| (master, error.clone()));
                    last = Error { help: error.help.clone(), ..deadline.exhausted() };
                    if *earliest != error {
                        last = with_try(last, &format!("first try, on {asked}"), earliest);
                    }
                    last = with_try(last, &format!("last try, on {master}"), &error);
                }
                outcome => return outcome,
            }
            if !deadline.again().await {
                break;
            }
        }
        Err(stragglers.explain(last))
    }

    pub(super) async fn api(&self) -> Result<Api, String> {
        for master in &self.plan.masters {
            let state = async { self.fleet.observe(self.plan.id_of(master)?, &Question::default()).await }.await;
            if let Some(api) = state.ok().and_then(|state| state.api) {
                return Ok(api);
            }
        }
        Err("no API server answers".to_owned())
    }

    pub(super) fn masters(&self) -> Vec<HostId> {
        self.plan.masters.iter().filter_map(|name| self.plan.id_of(name).ok()).collect()
    }

    pub(super) async fn await_objects(
        &self,
        objects: &[ObjectName],
        limit: Duration,
        log: Log,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let stalled = Cell::new(None);
        let Err(error) = until(limit, interrupt, async || self.unready(objects, &stalled).await).await else {
            return Ok(());
        };
        Err(match stalled.get().filter(|_| !interrupt.is_requested()) {
            Some(name) => gate::with_events(self.fleet, &self.masters(), name, log, error).await,
            None => error,
        })
    }

    /// Fails with the reason why the first of `objects` that is not ready is not. Sets `stalled` to the last existing
    /// object that it looked at, so that the caller can fetch that one's events.
    async fn unready<'a>(
        &self,
        objects: &'a [ObjectName],
        stalled: &Cell<Option<&'a ObjectName>>,
    ) -> Result<(), String> {
        let kinds = objects.iter().map(|name| name.kind.clone()).collect();
        for master in &self.plan.masters {
            let Ok(live) = async { self.fleet.objects(self.plan.id_of(master)?, &kinds).await }.await else { continue };
            return objects.iter().try_for_each(|name| match name.find(&live) {
                Some(object) => {
                    stalled.set(Some(name));
                    object.unready.as_ref().map_or(Ok(()), |how| Err(format!("{name} {how}{}", hint(name))))
                }
                None => Err(format!("{name} does not exist")),
            });
        }
        Err("no API server answers".to_owned())
    }

    pub(super) async fn await_state(&self, awaited: &Awaited, limit: Duration, interrupt: &Interrupt) -> Result<()> {
        let holds = async || {
            for master in self.masters() {
                let Ok(found) = self.fleet.search(master, &awaited.search()).await else { continue };
                return awaited.lack(&found).map_or(Ok(()), Err);
            }
            Err("no API server answers".to_owned())
        };
        until(limit, interrupt, holds).await.map_err(|error| error.help("mend that, and run the command again"))
    }

    pub(super) async fn await_gone(
        &self,
        objects: &[ObjectName],
        limit: Duration,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let search = Search::Named(objects.iter().cloned().collect());
        let gone = async || {
            for master in self.masters() {
                let Ok(found) = self.fleet.search(master, &search).await else { continue };
                let Some((name, object)) = found.first_key_value() else { return Ok(()) };
                let finalizers = items(&object.body["metadata"]["finalizers"]).iter().filter_map(|it| it.as_str());
                return Err(format!(
                    "{name} is still there, with the finalizers: {}",
                    Vec::from_iter(finalizers).join(", ")
                ));
            }
            Err("no API server answers".to_owned())
        };
        let help = "mend the controller that clears them, or remove them with `kubectl edit`; then run this again";
        until(limit, interrupt, gone).await.map_err(|error| error.help(help))
    }
}

/// Adds to `error` what one try of an API action failed with.
fn with_try(error: Error, label: &str, tried: &Error) -> Error {
    error.evidence(format!("{label}: {}", tried.message)).evidence(tried.evidence.join("\n"))
}

pub async fn until(
    limit: Duration,
    interrupt: &Interrupt,
    condition: impl AsyncFn() -> Result<(), String>,
) -> Result<()> {
    let deadline = Deadline::new(limit).until(interrupt);
    loop {
        let Err(why) = condition().await else {
            return Ok(());
        };
        if !deadline.again().await {
            return Err(deadline.exhausted().evidence(format!("last seen: {why}")));
        }
    }
}

/// Where to read why a workload's pods are not available.
fn hint(name: &ObjectName) -> String {
    let (namespace, kind) = (name.namespace.as_deref().unwrap_or("default"), name.kind.to_lowercase());
    if name.runs_pods() { format!("; see `kubectl -n {namespace} logs {kind}/{}`", name.name) } else { String::new() }
}
