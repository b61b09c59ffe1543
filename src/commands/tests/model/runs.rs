//! Gives a script's commands, with their faults, kills and rivals, and notes all that each one did.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::faults::Shelf;
use super::folder::Folder;
use super::script::{Act, Fault, Release, Run};
use super::{Trial, promises};
use crate::backup::archive::Backup;
use crate::backup::cipher::Cipher;
use crate::backup::output::BackupOutput;
use crate::commands::tests::fixture::{Command, end_maintenance, start_maintenance, up_with};
use crate::commands::tests::{backups, rotations};
use crate::commands::{backup, certs, credentials, restore};
use crate::error::{Error, Result};
use crate::event::{Event, Events, Progress};
use crate::host::simulated::{Done, Simulated, World};
use crate::pipeline::membership::IfUnreachable;
use crate::pipeline::{Operation, Options, lock, rotation};
use crate::plan::operations::reboot::{Request, When};
use crate::plan::{Flag, Restarts, Scope, WithoutFlag};
use crate::project::Project;

const NAP: Duration = Duration::from_secs(100);

/// The flags that the operator has added on an error's advice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags {
    pub losses: Vec<(Flag, String)>,
    pub dropped_playbooks: Vec<String>,
    pub readmitted: Vec<String>,
    pub allow_downgrade: bool,
}

/// All that is known of one command once it has ended.
#[derive(Default)]
pub struct Report {
    pub act: Act,
    pub flags: Flags,
    /// None if it was killed.
    pub outcome: Option<Result<()>>,
    /// Whether it made a plan with nothing to do, for every host.
    pub was_empty: bool,
    /// Whether no earlier run had left anything half done, or any host in maintenance.
    pub found_all_well: bool,
    /// Its actions, each with its time.
    pub actions: Vec<(Instant, Done)>,
    /// For each action, when the last fault before it came.
    pub faults: Vec<Option<Instant>>,
    /// The guards that passed, each with its host. A host that is down needs none, so for it the plan counts as one.
    pub guards: Vec<(Instant, String)>,
}

/// One command, and who gives it.
struct Operator<'a> {
    run: &'a Run,
    folder: &'a Folder,
    report: &'a RefCell<Report>,
    shelf: &'a RefCell<Shelf>,
    backup: &'a RefCell<Option<Arc<Backup>>>,
    today: time::OffsetDateTime,
}

impl Flags {
    pub fn has(&self, flag: Flag) -> bool {
        self.losses.iter().any(|(given, _)| *given == flag)
    }
}

impl Trial {
    /// Returns the report of the command, and then that of its rival.
    pub async fn give(&mut self, run: &Run, flags: &Flags) -> Vec<Report> {
        let rival = run.rival.map(|(delay, act)| (Duration::from_secs(delay.into()), Run { act, ..Run::default() }));
        let own_report = RefCell::new(Report { act: run.act, flags: flags.clone(), ..Report::default() });
        let rivals_report = RefCell::new(Report { act: run.rival.unwrap_or_default().1, ..Report::default() });
        let (own_folder, rivals_folder) =
            if run.stale { (&self.colleagues, &self.folder) } else { (&self.folder, &self.colleagues) };
        let (shelf, backup, today) = (&self.shelf, &self.backup, self.today);
        let own = Operator { run, folder: own_folder, report: &own_report, shelf, backup, today };
        let other = rival
            .as_ref()
            .map(|(delay, run)| (*delay, Operator { run, folder: rivals_folder, report: &rivals_report, ..own }));
        {
            let hosts = Simulated::connect(&mut self.world, &self.inventory);
            let rivalling = async {
                if let Some((delay, operator)) = &other {
                    sleep(*delay).await;
                    operator.give(&hosts).await;
                }
            };
            tokio::join!(biased; own.give(&hosts), rivalling);
        }
        [Some(own_report.take()), rival.is_some().then(|| rivals_report.take())].into_iter().flatten().collect()
    }
}

impl<'a> Operator<'a> {
    async fn give(&'a self, hosts: &Simulated<'a>) {
        let guards = Arc::new(Mutex::new(Vec::new()));
        let noted = Arc::clone(&guards);
        let events = Events::new(move |event| {
            if let Event::Step { host: Some(host), action: "guard", state: Progress::Done, .. } = event {
                noted.lock().unwrap().push((Instant::now(), host.to_string()));
            }
        });
        let mut command = pin!(self.command(hosts, &events));
        let awake_for = self.run.nap.map_or(Duration::MAX, |tenths| Duration::from_millis(100 * u64::from(tenths) + 5));
        let outcome = match timeout(awake_for, &mut command).await {
            Ok(outcome) => outcome,
            Err(_) => {
                sleep(NAP).await;
                command.await
            }
        };
        let mut report = self.report.borrow_mut();
        report.outcome = outcome.transpose();
        report.guards.append(&mut guards.lock().unwrap());
    }

    /// Returns None if the command was killed.
    async fn command(&'a self, hosts: &Simulated<'a>, events: &Events) -> Result<Option<()>> {
        let project = self.folder.project()?;
        let Some(command) = self.plan_for(&project)? else {
            return self.without_a_plan(&project, &hosts.reconnect(&project.inventory), events).await.map(Some);
        };
        let command = self.report.borrow().flags.losses.iter().fold(command, |it, (flag, name)| it.with(*flag, name));
        // Like the command line, it plans a rotation's stages in a row. Every other command has one plan.
        let mut last = None;
        loop {
            match Box::pin(self.carry_out(&command, hosts, events)).await? {
                None => return Ok(None),
                Some(rotation::Progress::Ends) => return Ok(Some(())),
                now @ Some(rotation::Progress::CatchesUp) if now == last => return Err(Error::failed("no progress")),
                now => last = now,
            }
        }
    }

    /// Makes the command's next plan and executes it. Returns None if it was killed.
    async fn carry_out(
        &'a self,
        command: &Command,
        hosts: &Simulated<'a>,
        events: &Events,
    ) -> Result<Option<rotation::Progress>> {
        let (project, prepared) = command.prepare(self.folder.project()?, hosts, self.today).await?;
        let earlier = self.report.borrow().actions.len();
        self.report.borrow_mut().was_empty = prepared.plan.is_empty() && prepared.silent.is_empty();
        // Like the command line, it also says why hosts were left out.
        let with_left_out = |outcome: Result<()>| {
            Error::all(outcome.err().into_iter().chain(prepared.silent.clone())).map(|()| prepared.progress)
        };
        if prepared.plan.is_empty() {
            return with_left_out(Ok(())).map(Some);
        }
        let fleet = hosts.reconnect(&project.inventory).with_witness(|world, done| self.witness(world, done));
        fleet.meanwhile(|world| {
            if let Act::Add(host) = self.run.act {
                world.barred.remove(&host.name());
            }
            world.barred.retain(|name| !self.report.borrow().flags.readmitted.contains(name));
            self.report.borrow_mut().found_all_well =
                promises::half_done(world).is_empty() && promises::in_maintenance(world).is_empty();
            self.report.borrow_mut().guards.extend(promises::masters_down(world).map(|name| (Instant::now(), name)));
            if earlier == 0 {
                self.strike(world, 0);
            }
        });
        let kill = self.run.kill.map_or(usize::MAX, |actions| usize::from(actions).saturating_sub(earlier) + 1);
        let outcome = fleet.kill_after(kill, prepared.execute(&project, &fleet, events)).await;
        outcome.map(with_left_out).transpose()
    }

    fn witness(&self, world: &mut World, done: Done) {
        let mut report = self.report.borrow_mut();
        report.faults.push(self.shelf.borrow().last_fault);
        report.actions.push((Instant::now(), done));
        if report.actions.len().is_multiple_of(8) {
            world.client_writes();
        }
        self.strike(world, report.actions.len());
    }

    fn strike(&self, world: &mut World, actions: usize) {
        let due = self.run.faults.iter().filter(|(moment, _)| usize::from(*moment) == actions);
        due.for_each(|(_, fault): &(u8, Fault)| self.shelf.borrow_mut().apply(world, *fault));
    }

    /// The command as the fixture takes it, or None for one that makes no plan.
    fn plan_for(&self, project: &Project) -> Result<Option<Command>> {
        let with = |options: Options| Command::Up(Box::new(options));
        let flags = self.report.borrow().flags.clone();
        let readmitted = || flags.readmitted.iter().map(|name| name.parse().unwrap()).collect();
        let up = |scope: Scope| {
            up_with(|options| {
                options.scope = scope;
                options.overrides.dropped_playbooks.extend(flags.dropped_playbooks);
                options.overrides.readmitted = readmitted();
                options.overrides.downgrade = flags.allow_downgrade.into();
            })
        };
        Ok(Some(match self.run.act {
            Act::Up => up(Scope::default()),
            Act::Limit(host) => up(Scope { limit: [host.name()].into(), ..Scope::default() }),
            Act::ControlPlane => {
                up(Scope { only: ["etcd", "control-plane"].map(String::from).into(), ..Scope::default() })
            }
            Act::Watch => {
                with(Options { restarts: Restarts::Deferred, without_flag: WithoutFlag::LeftOut, ..Options::default() })
            }
            Act::Add(host) => Command::Add(vec![host.entry()]),
            Act::Remove(host) => Command::Remove(vec![host.name()], IfUnreachable::Refuse),
            Act::RemoveDead(host) => Command::Remove(vec![host.name()], IfUnreachable::Dead),
            Act::Upgrade(release) => Command::Upgrade(release.details().0, release.details().1),
            Act::UpgradeWithin(host) => {
                let limit = if host.name().starts_with('m') { "masters" } else { "web" };
                Command::UpgradeWithin(Release::KubernetesMinor.details().1, limit)
            }
            Act::StartMaintenance(host) => start_maintenance(&host.name()),
            Act::EndMaintenance(host) => end_maintenance(&host.name()),
            Act::Rollback => Command::Rollback("containerd"),
            Act::Reboot => {
                up_with(|it| it.operation = Operation::Reboot(Request { command: None, when: When::Always }))
            }
            Act::Defrag => up_with(|options| options.operation = Operation::Defrag),
            Act::Rotate(key) => rotations::rotate(key),
            Act::Finish(key) => rotations::finish(key),
            Act::Revoke => with(credentials::revocation(vec!["shared".to_owned()])),
            Act::Renew => with(certs::renewal(&project.library)),
            Act::Restore => {
                let mut options =
                    restore::options(self.backup.borrow().clone().ok_or_else(|| Error::input("no backup"))?);
                options.overrides.readmitted = readmitted();
                with(options)
            }
            Act::Backup | Act::Unlock => return Ok(None),
        }))
    }

    async fn without_a_plan(&self, project: &Project, fleet: &Simulated<'_>, events: &Events) -> Result<()> {
        if self.run.act == Act::Unlock {
            return lock::unlock(project, fleet, events).await.map(drop);
        }
        let file = tempfile::tempdir().unwrap();
        let path = file.path().join("backup");
        backup::take(project, fleet, (BackupOutput::create(&path)?, &Cipher::Unencrypted), self.today, events).await?;
        self.backup.replace(Some(Arc::new(backups::open(&path).expect("a backup that was taken opens"))));
        Ok(())
    }
}
