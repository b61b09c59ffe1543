//! Runs the steps of one turn, and its planned undo if they fail. An interrupt, or the loss of the lock, ends a turn
//! before its next step. But a turn that has begun to change something in service runs to its end or its undo.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::api::{GRACE, until};
use super::lease::HeldLock;
use super::shared_read::SharedRead;
use super::{Distribution, critical_path, dns_gate, gate, network_check, reboot};
use crate::error::{Code, Error, Kind, Result, first_line};
use crate::event::{Event, Events, Progress};
use crate::host::Fleet;
use crate::interrupt::Interrupt;
use crate::inventory::HostId;
use crate::names::{Blob, Digest, HostName};
use crate::plan::{Action, ApiAction, Guard, HostAction, Plan, Recovery, Step, Turn};
use crate::probe::cluster::Api;
use crate::probe::health::{Check, HealthRequest};
use crate::project::Project;
use crate::timeline::{Mark, Spent, count_queueing};

/// How long two masters may both have the floating address. If they hear each other, one gives way within a second.
const TWO_HOLDERS: Duration = Duration::from_secs(10);

/// Everything that is needed to run one plan.
pub struct Executor<'a, F> {
    pub fleet: &'a F,
    pub plan: &'a Plan,
    /// The local file of each artifact that the plan stages.
    pub files: &'a BTreeMap<Digest, PathBuf>,
    pub distribution: Distribution<'a, F>,
    pub project: &'a Project,
    pub held_lock: &'a HeldLock<'a, F>,
    pub events: &'a Events,
    /// The nodes that this run may have cordoned, and has not uncordoned or deleted since.
    pub cordoned: RefCell<BTreeSet<HostName>>,
    /// What pools' guards read from the API.
    pub listing: SharedRead<Result<Rc<Api>, String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward,
    Undo,
}

/// Why a turn did not reach its end.
pub enum Stop {
    /// An interrupt or the loss of the lock stopped the turn, with this many of its steps done.
    Interrupted(usize),
    Failed(Error),
}

/// How far a turn has got.
struct TurnProgress {
    direction: Direction,
    done: usize,
    /// The interrupt that can end the turn early. Once the turn must finish, this is one that nobody can request.
    interrupt: Interrupt,
    /// The turn disrupts a service or has an undo, so it must not stop halfway once it has begun to change the host.
    delicate: bool,
    /// The turn now goes on to its end, or its undo's, even if the run loses its majority of the masters.
    seen_through: bool,
    /// The host may have been changed, and has not been put back.
    changed: bool,
    /// A playbook's own command may have run, which no undo can take back.
    commanded: bool,
    /// When each of its requests and waits began.
    marks: Vec<Mark>,
}

impl TurnProgress {
    fn new(direction: Direction, interrupt: Interrupt, delicate: bool) -> Self {
        let seen_through = direction == Direction::Undo;
        Self {
            direction,
            done: 0,
            interrupt,
            delicate,
            seen_through,
            changed: false,
            commanded: false,
            marks: Vec::new(),
        }
    }
}

/// How a turn ended.
pub struct Ending {
    pub outcome: Result<(), Stop>,
    /// The turn left its host changed, with a gate that has not passed.
    pub ungated: bool,
    pub marks: Vec<Mark>,
}

/// Whether a host is as able to serve after this action as it was before.
fn only_prepares(action: &Action) -> bool {
    matches!(
        action,
        Action::Guard(_)
            | Action::Hook(_)
            | Action::Api(ApiAction::Cordon(_) | ApiAction::OweHooks(_) | ApiAction::Drain { .. })
            | Action::Host(HostAction::Run(_) | HostAction::Record { .. })
    )
}

impl<F: Fleet> Executor<'_, F> {
    pub async fn turn(&self, turn: &Turn) -> Ending {
        let mut course = TurnProgress::new(Direction::Forward, self.events.interrupt.clone(), turn.disrupts);
        let outcome = self.parts(turn, &mut course).await;
        let gates_left = turn.steps().skip(course.done).any(|step| matches!(step.action, Action::Gate(_)));
        Ending { ungated: outcome.is_err() && course.changed && gates_left, outcome, marks: course.marks }
    }

    fn must_stop(&self, course: &TurnProgress) -> bool {
        course.interrupt.is_requested() || (!course.seen_through && self.held_lock.ended().is_some())
    }

    /// Waits until the turn may begin: the run must hold the leases of a majority of the masters, and that of the
    /// turn's host if the turn writes to it.
    async fn begin(&self, turn: &Turn, course: &TurnProgress) -> Result<(), Stop> {
        self.held_lock.await_majority(&course.interrupt).await;
        if self.must_stop(course) {
            return Err(Stop::Interrupted(0));
        }
        let writes = |step: &Step| {
            matches!(step.action, Action::Host(_) | Action::Stage { .. } | Action::Upload(_) | Action::Reboot { .. })
        };
        let Some(host) = turn.host.as_ref().filter(|_| turn.steps().any(writes)) else {
            return Ok(());
        };
        let secured = async { self.held_lock.secure(self.plan.id_of(host)?).await }.await;
        secured.map_err(|error| Stop::Failed(Error { kind: Kind::Failed, ..error.at(host) }))
    }

    async fn parts(&self, turn: &Turn, course: &mut TurnProgress) -> Result<(), Stop> {
        if turn.is_barrier() {
            return Ok(());
        }
        let name = turn.host.as_ref().map_or("the cluster", HostName::as_str);
        let wait = Mark::now(turn.host.as_ref(), "the lock", Spent::Waiting);
        let begun = self.begin(turn, course).await;
        course.marks.extend((wait.at.elapsed() >= critical_path::NOTABLE_WAIT).then_some(wait));
        begun?;
        for part in &turn.parts {
            let before = course.done;
            course.delicate |= matches!(part.on_failure, Recovery::Undo(_));
            let mut outcome = self.steps(turn, &part.steps, course).await;
            // A stop between two parts undoes the part that just ended, so that a drained node is uncordoned.
            if outcome.is_ok() && self.must_stop(course) && course.done < turn.steps().count() {
                outcome = Err(Stop::Interrupted(course.done));
            }
            let error = match (outcome, &part.on_failure) {
                (Ok(()), _) => continue,
                (Err(Stop::Interrupted(done)), Recovery::Undo(steps)) if done > before => {
                    self.undo(turn, steps, &mut course.marks).await.map_err(|error| Stop::Failed(error.at(name)))?;
                    return Err(Stop::Interrupted(before));
                }
                (Err(Stop::Interrupted(done)), _) => return Err(Stop::Interrupted(done)),
                (Err(Stop::Failed(error)), _) => Error { kind: Kind::Failed, ..error.at(name) },
            };
            return Err(Stop::Failed(match &part.on_failure {
                Recovery::None => error,
                Recovery::Unsafe(why) => error.evidence(format!("{name} was not rolled back: {why}")),
                Recovery::Undo(steps) => match self.undo(turn, steps, &mut course.marks).await {
                    Ok(()) if course.commanded => {
                        error.evidence(format!("{name} is back on the files that it had; a command has no undo"))
                    }
                    Ok(()) => {
                        course.changed = false;
                        error.evidence(format!("{name} is back on what it had before"))
                    }
                    Err(second) => error
                        .evidence(format!("{name} could not be rolled back: {}", second.message))
                        .evidence(second.evidence.join("\n")),
                },
            }));
        }
        Ok(())
    }

    async fn undo(&self, turn: &Turn, steps: &[Step], marks: &mut Vec<Mark>) -> Result<()> {
        let mut course = TurnProgress::new(Direction::Undo, Interrupt::default(), true);
        let outcome = self.steps(turn, steps, &mut course).await;
        marks.append(&mut course.marks);
        match outcome {
            Err(Stop::Failed(error)) => Err(Error { kind: Kind::Failed, ..error }),
            Ok(()) | Err(Stop::Interrupted(_)) => Ok(()),
        }
    }

    async fn steps(&self, turn: &Turn, steps: &[Step], course: &mut TurnProgress) -> Result<(), Stop> {
        let direction = course.direction;
        let report = |step: &Step, state: Progress| {
            let (action, target) = step.action.describe();
            self.events.send(Event::Step {
                host: turn.host.clone(),
                phase: step.phase.name(),
                playbook: step.playbook.clone(),
                action,
                target,
                state,
                undo: direction == Direction::Undo,
                bookkeeping: step.action.is_bookkeeping(),
            });
        };
        let mut previous: &[Step] = &[];
        for run in steps.chunk_by(|a, b| matches!((&a.action, &b.action), (Action::Host(_), Action::Host(_)))) {
            if self.must_stop(course) {
                return Err(Stop::Interrupted(course.done));
            }
            if course.delicate && !run.iter().all(|step| only_prepares(&step.action)) {
                (course.interrupt, course.seen_through) = (Interrupt::default(), true);
            }
            report(run.iter().rfind(|step| !step.action.is_bookkeeping()).unwrap_or(&run[0]), Progress::Started);
            let began = Instant::now();
            let (outcome, queued) =
                count_queueing(self.run(turn.host.as_ref(), run, previous, &course.interrupt)).await;
            previous = run;
            if self.events.timeline.is_on() {
                course.marks.extend(critical_path::marks(turn, run, direction == Direction::Undo, began, queued));
            }
            let done = outcome.as_ref().map_or_else(|(place, _)| (*place).min(run.len() - 1), |()| run.len());
            run[..done].iter().for_each(|step| report(step, Progress::Done));
            course.done += done;
            // Which steps may have had an effect? Any, if the connection broke; otherwise those up to the one that
            // failed, or only those before it if the lease refused the request.
            let begun = match &outcome {
                Err((_, error)) if error.kind == Kind::Unreachable => run,
                Err((_, error)) if error.kind == Kind::Locked => &run[..done],
                _ => &run[..run.len().min(done + 1)],
            };
            for step in begun.iter().filter(|step| !step.action.is_bookkeeping()) {
                course.changed |= matches!(step.action, Action::Host(_) | Action::Reboot { .. });
                course.commanded |= matches!(step.action, Action::Host(HostAction::Run(_)));
            }
            if let Err((_, error)) = outcome {
                let step = &run[done];
                let waits = matches!(
                    step.action,
                    Action::Gate(_)
                        | Action::Guard(_)
                        | Action::Await { .. }
                        | Action::AwaitGone { .. }
                        | Action::Until { .. }
                        | Action::DnsGate(_)
                        | Action::Api(_)
                        | Action::Machine(_)
                        | Action::Stage { .. }
                );
                if waits && course.interrupt.is_requested() {
                    return Err(Stop::Interrupted(course.done));
                }
                report(step, Progress::Failed);
                let (action, target) = step.action.describe();
                let code = match step.action {
                    _ if error.kind == Kind::Locked => Code::Locked,
                    Action::Gate(_) | Action::Await { .. } | Action::Until { .. } | Action::DnsGate(_) => {
                        Code::GateFailed
                    }
                    Action::Guard(_) => Code::NoRoom,
                    _ => Code::StepFailed,
                };
                return Err(Stop::Failed(error.code(code).at(format!(
                    "{}: {action} {}",
                    step.playbook,
                    first_line(&target)
                ))));
            }
        }
        Ok(())
    }

    /// Performs `run`, which is one step, or several host steps that go in one request. `previous` is the run before it.
    /// An error comes with the index in `run` of the step that failed.
    async fn run(
        &self,
        host: Option<&HostName>,
        run: &[Step],
        previous: &[Step],
        interrupt: &Interrupt,
    ) -> Result<(), (usize, Error)> {
        let first = |error: Error| (0, error);
        let name = || host.ok_or_else(|| first(Error::failed("the step has no host")));
        let here = || self.plan.id_of(name()?).map_err(first);
        match &run[0].action {
            Action::Host(_) => return self.change(here()?, run).await,
            Action::Stage { blob, label } => self.stage(name()?, blob, label).await,
            Action::Upload(restore) => self.fleet.upload(here()?, restore).await,
            Action::NetworkCheck(test) => {
                Error::all(network_check::run(self.fleet, &self.masters(), test).await.faults)
            }
            Action::Gate(gate) => {
                // A turn of the whole cluster has no host, so a gate for a Node runs on that node.
                let place = gate
                    .node
                    .as_ref()
                    .filter(|_| host.is_none())
                    .map_or_else(here, |node| self.plan.id_of(&node.name).map_err(first))?;
                tokio::select! {
                    biased;
                    outcome = gate::pass(self.fleet, place, gate, previous, interrupt) => outcome,
                    // Stop if another run takes the host: whatever the gate saw next could be that run's doing.
                    error = self.held_lock.loss_of(place) => Err(error),
                }
            }
            Action::Api(action) => {
                if let ApiAction::Cordon(node) = action {
                    self.cordoned.borrow_mut().insert(node.clone());
                }
                let outcome = self.call(action, interrupt).await;
                if let (ApiAction::Uncordon(node) | ApiAction::DeleteNode(node), Ok(())) = (action, &outcome) {
                    self.cordoned.borrow_mut().remove(node);
                }
                outcome
            }
            Action::Guard(guard @ Guard::OneHolder { .. }) => {
                until(TWO_HOLDERS, interrupt, async || self.objection(host, guard).await).await.map_err(|error| {
                    error
                        .help("let IP protocol 112, VRRP, pass between the masters' node addresses, and run this again")
                })
            }
            Action::Guard(guard) => until(GRACE, interrupt, async || self.objection(host, guard).await).await,
            Action::Await { objects, timeout, log } => self.await_objects(objects, *timeout, *log, interrupt).await,
            Action::AwaitGone { objects, timeout } => self.await_gone(objects, *timeout, interrupt).await,
            Action::Until { awaited, timeout } => self.await_state(awaited, *timeout, interrupt).await,
            Action::DnsGate(gate) => dns_gate::pass(self.fleet, &self.masters(), gate, interrupt).await,
            Action::Helm(action) => self.helm(action, interrupt).await,
            Action::Machine(action) => self.machine(action, interrupt).await,
            Action::Hook(run) => self.hook(run).await,
            Action::Reboot { boot, when, timeout } => {
                reboot::reboot(self.fleet, here()?, boot.clone(), *when, *timeout).await.map(|outcome| {
                    if let (reboot::Outcome::NotRequired, Some(host)) = (outcome, host) {
                        self.events.warn(format!("{host} needs no reboot, and gets none"));
                    }
                })
            }
            Action::SaveInventory => self.project.save(),
        }
        .map_err(first)
    }

    async fn change(&self, host: HostId, run: &[Step]) -> Result<(), (usize, Error)> {
        let actions: Vec<&HostAction> = (run.iter())
            .filter_map(|step| match &step.action {
                Action::Host(action) => Some(action),
                _ => None,
            })
            .collect();
        let Err((place, error)) = self.fleet.change(host, &actions).await else {
            return Ok(());
        };
        if error.kind == Kind::Locked {
            self.held_lock.lose(host, &error);
        }
        match actions.get(place) {
            Some(HostAction::Unit(_, unit)) if error.kind == Kind::Failed => {
                Err((place, gate::with_journal(self.fleet, host, unit, error).await))
            }
            _ => Err((place, error)),
        }
    }

    async fn stage(&self, host: &HostName, blob: &Blob, label: &str) -> Result<()> {
        let file = self.files.get(&blob.digest).ok_or_else(|| Error::failed("the artifact was not fetched"))?;
        let events = self.events;
        let progress = |done: u64| {
            events.send(Event::Transfer {
                host: Some(host.clone()),
                what: label.to_owned(),
                done,
                total: Some(blob.size),
            });
        };
        self.distribution.stage(host, blob, file, &progress).await
    }

    /// Checks a guard once. Fails, naming the hosts, while more are out than it can spare, or two hold one address.
    async fn objection(&self, host: Option<&HostName>, guard: &Guard) -> Result<(), String> {
        let (out, spare): (Vec<&str>, usize) = match guard {
            Guard::Masters { others, check, need } => {
                let question = HealthRequest { checks: [check.clone()].into(), ..HealthRequest::default() };
                let answers = join_all(
                    others.iter().map(|master| async { self.fleet.health(self.plan.id_of(master)?, &question).await }),
                )
                .await;
                let unwell = others
                    .iter()
                    .zip(answers)
                    .filter(|(_, answer)| !answer.as_ref().is_ok_and(|health| health.passes(check)));
                (unwell.map(|(master, _)| master.as_str()).collect(), others.len().saturating_sub(*need))
            }
            Guard::OneHolder { masters, address } => {
                let question = &HealthRequest { checks: [Check::Holds(*address)].into(), ..HealthRequest::default() };
                let holds = async |master| self.fleet.health(self.plan.id_of(master)?, question).await;
                let answers = masters.iter().zip(join_all(masters.iter().map(holds)).await);
                let holders = answers.filter(|(_, answer)| answer.as_ref().is_ok_and(|it| it.failures.is_empty()));
                return match Vec::from_iter(holders.map(|(master, _)| master.as_str()))[..] {
                    [] | [_] => Ok(()),
                    ref all => Err(format!("{} each hold it", all.join(" and "))),
                };
            }
            Guard::Pool { members, batch, spare, .. } => {
                let api = self.listing.fresh(async { self.api().await.map(Rc::new) }).await?;
                let is_out = |name: &HostName| api.nodes.get(name.as_str()).is_none_or(|node| node.is_out());
                // A node that is out already costs its pool nothing more, and its turn may be what mends it.
                if host.is_some_and(is_out) {
                    return Ok(());
                }
                let out = members.iter().filter(|name| !batch.contains(name) && is_out(name));
                (out.map(HostName::as_str).collect(), *spare)
            }
        };
        if out.len() <= spare {
            Ok(())
        } else {
            Err(format!("it is not safe to go on while these are out: {}", out.join(", ")))
        }
    }
}
