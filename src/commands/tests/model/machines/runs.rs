//! Gives one command, with its kill and its fault, and checks each of its actions as it is done.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::time::Instant;

use super::faults;
use super::promises::{self, Ledger};
use super::script::{Act, Moment, Run};
use crate::commands::machines::{self, Conditions, Halt};
use crate::commands::tests::fixture::{Command, end_maintenance, start_maintenance};
use crate::commands::tests::machines::full;
use crate::commands::tests::model::folder::Folder;
use crate::commands::tests::model::promises::{Kept, margins_held};
use crate::commands::tests::model::runs::{Flags, Report};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::Provision as _;
use crate::host::simulated::{Done, Simulated, World};
use crate::pipeline::membership::IfUnreachable;
use crate::pipeline::{Options, Prepared};
use crate::plan::{Flag, Plan, Restarts, WithoutFlag};
use crate::project::Project;

/// The actions that a transcript shows have one of these in their lines.
const NOTABLE: [&str; 7] =
    ["cloud: ", "api: drain", "delete Node", "etcd member", "start kubelet", "own state", "record.json"];

/// What the commands of one step share.
#[derive(Default)]
pub struct Scene {
    pub ledger: RefCell<Ledger>,
    pub last_fault: Cell<Option<Instant>>,
    /// The first promise that an action broke.
    pub broken: RefCell<Option<String>>,
    /// Whether `destroy` has deleted a master, after which the cluster is owed nothing.
    pub is_doomed: Cell<bool>,
    pub transcript: RefCell<String>,
}

/// What a command left on the operator's screen.
#[derive(Default)]
pub struct Answer {
    /// Its errors and notes.
    pub said: String,
    pub has_succeeded: bool,
    pub was_empty: bool,
}

/// One command, and who gives it.
pub struct Operator<'a> {
    pub run: Run,
    pub flags: Flags,
    pub folder: &'a Folder,
    pub scene: &'a Scene,
    pub today: time::OffsetDateTime,
    /// Whether it waits for the lock.
    pub waits: bool,
    pub report: RefCell<Report>,
}

impl<'a> Operator<'a> {
    pub async fn give(&'a self, hosts: &Simulated<'a>, inventory: &crate::inventory::Inventory) -> Answer {
        let fleet = hosts.reconnect(inventory);
        let kill = fleet.kill_switch();
        let fleet = fleet.with_witness(move |world, done| {
            self.witness(world, done);
            self.run.kill.iter().filter(|moment| self.is_at(moment)).for_each(|_| kill());
        });
        // The other family pairs each action with its guard. Here any fault since the command began excuses an outage.
        self.report.borrow_mut().guards.push((Instant::now(), String::new()));
        let answer = match fleet.kill_after(usize::MAX, Box::pin(self.command(&fleet))).await {
            Some(Ok((plan, silent))) => {
                let notes = plan.notes.iter().map(|note| format!("note: {note}\n"));
                let said = silent.iter().map(|error| format!("{error}\n")).chain(notes).collect();
                Answer { said, has_succeeded: true, was_empty: plan.is_empty() && silent.is_empty() }
            }
            Some(Err(error)) => Answer { said: format!("{error}\n"), ..Answer::default() },
            None => Answer { said: "killed\n".to_owned(), ..Answer::default() },
        };
        let end = if answer.has_succeeded { "done\n" } else { "" };
        *self.scene.transcript.borrow_mut() += &format!("{:?}: {end}{}", self.run.act, answer.said);
        answer
    }

    /// The simulator's promises: the quorum, the API and the data.
    pub fn margins_held(&self) -> Kept {
        if self.scene.is_doomed.get() { Ok(()) } else { margins_held(&self.report.borrow(), &[].into(), false) }
    }

    fn is_at(&self, Moment(cue, later): &Moment) -> bool {
        let actions = &self.report.borrow().actions;
        let cued = actions.iter().position(|(_, done)| done.line.contains(cue));
        cued.is_some_and(|cued| cued + usize::from(*later) + 1 == actions.len())
    }

    fn witness(&self, world: &mut World, done: Done) {
        let Scene { ledger, last_fault, broken, is_doomed, transcript } = self.scene;
        if NOTABLE.iter().any(|words| done.line.contains(words)) {
            *transcript.borrow_mut() += &format!("  {} {}\n", if self.waits { "|" } else { " " }, done.line);
        }
        if done.line.contains("record.json") {
            let removed = promises::record(world).map(|record| record.removed).unwrap_or_default();
            world.barred = removed.iter().map(ToString::to_string).collect();
        }
        if let Err(promise) = ledger.borrow_mut().check(world, &done, (&self.run.act, &self.flags)) {
            broken.borrow_mut().get_or_insert(promise);
        }
        if self.run.act == Act::Destroy && done.hostname.contains("masters") {
            is_doomed.set(true);
        }
        let mut report = self.report.borrow_mut();
        report.faults.push(last_fault.get());
        report.actions.push((Instant::now(), done));
        if report.actions.len().is_multiple_of(8) {
            world.client_writes();
        }
        drop(report);
        if let Some((_, fault)) = self.run.fault.as_ref().filter(|(moment, _)| self.is_at(moment)) {
            *transcript.borrow_mut() += &format!("    # {fault:?}\n");
            faults::apply(world, fault);
            last_fault.set(Some(Instant::now()));
            ledger.borrow_mut().is_blind |= format!("{fault:?}").contains("masters");
        }
    }

    /// Runs the command as its file in `cli` would. Returns what it did, and why it left hosts out.
    async fn command(&self, hosts: &Simulated<'a>) -> Result<(Plan, Vec<Error>)> {
        let project = hosts.relist(&self.folder.project()?).await?;
        let fleet = hosts.dial(&project.inventory, &[].into()).await;
        let remove = |names: &str, silence| Command::Remove(names.split(' ').map(full).collect(), silence);
        let command = match &self.run.act {
            Act::Remove(name) if !self.flags.has(Flag::Untrusted) => remove(name, IfUnreachable::Refuse),
            Act::Remove(name) | Act::RemoveDead(name) => remove(name, IfUnreachable::Dead),
            Act::StartMaintenance(name) => start_maintenance(&full(name)),
            Act::EndMaintenance(name) => end_maintenance(&full(name)),
            _ => return self.of_several_plans(project, fleet).await,
        };
        project.check_masters()?;
        let command = self.flags.losses.iter().fold(command, |it, (flag, name)| it.with(*flag, name));
        let (project, prepared) = command.prepare(project, &fleet, self.today).await?;
        if !prepared.plan.is_empty() {
            prepared.execute(&project, &fleet.dial(&project.inventory, &[].into()).await, &Events::discard()).await?;
        }
        Ok((prepared.plan, prepared.silent))
    }

    async fn of_several_plans(&self, project: Project, fleet: Simulated<'a>) -> Result<(Plan, Vec<Error>)> {
        let mut options = match self.run.act {
            Act::Up | Act::Destroy => Options::default(),
            _ => Options { restarts: Restarts::Deferred, without_flag: WithoutFlag::LeftOut, ..Options::default() },
        };
        self.flags.losses.iter().for_each(|(flag, name)| options.allowed.grant(*flag, [name]));
        options.overrides.readmitted.extend(self.flags.readmitted.iter().map(|name| name.parse().unwrap()));
        let conditions = Conditions {
            options,
            expect: None,
            approve: Some(&|_: &Prepared| Ok(())),
            lock_timeout: Duration::from_secs(if self.waits { 120 } else { 0 }),
            now: &|| self.today,
            events: &Events::discard(),
        };
        let run = machines::Run::new(project, fleet, &conditions);
        let outcome = match &self.run.act {
            Act::Watch => Box::pin(run.follow()).await,
            Act::Scale(group, count) => Box::pin(run.scale(group, *count)).await,
            Act::Replace(what) => Box::pin(run.replace(&full(what))).await,
            Act::Destroy => Box::pin(run.destroy()).await,
            _ => Box::pin(run.up()).await,
        };
        match outcome {
            Ok(report) => Ok((report.plan, report.silent)),
            Err(Halt::Failed(error)) => Err(error),
            Err(Halt::Shown(_)) => unreachable!("every plan is approved"),
        }
    }
}
