//! The model test. A seed draws a script of commands, faults and people's mistakes, which runs on simulated hosts.
//! After each step, what is in `promises` must hold. At the end the faults go, and an operator who only follows the
//! errors' advice must reach an empty plan and a healthy cluster.
//!
//! `KPUSH_MODEL_SEEDS=1000..5000` runs other seeds than the few in CI. A failure is shrunk and printed as a script.
//! `KPUSH_MODEL_SCRIPT=FILE` runs one script and shows all that happens. Put it in cases/ once its fault is mended.
//!
//! These scripts are about typed hosts. `machines` has a family about the machines that kpush makes, and `adoption` one
//! about kubeadm's clusters.

mod adoption;
mod advice;
mod draw;
mod faults;
mod folder;
mod machines;
mod promises;
mod runs;
mod script;
mod seeds;
mod starts;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use advice::Remedy;
use faults::Shelf;
use folder::Folder;
use promises::Kept;
use runs::{Flags, Report};
use script::{Act, Edit, Fault, Run, Script, Start, Step};
use seeds::Family;
use starts::Cluster;
use tokio::time::sleep;

use crate::backup::archive::Backup;
use crate::commands::status;
use crate::event::Events;
use crate::host::simulated::{Machine, Simulated, World};
use crate::inventory::{Inventory, Role};
use crate::plan::{Flag, Scope};
use crate::probe::RECORD_PATH;
use crate::state::record::Record;

/// Longer than a host takes to boot and its services to start.
const PAUSE: Duration = Duration::from_secs(15);
/// How many commands the operator gives, at most, to get the cluster well again.
const PATIENCE: usize = 20;

/// The actions that a transcript shows have one of these in their lines.
const NOTABLE: [&str; 8] = ["api: ", ": start ", ": restart ", "stop etcd", "etcd data", "wipe ", "reboot", ": run "];

/// One script as it runs.
struct Trial {
    world: World,
    /// The inventory that the cluster began with.
    inventory: Inventory,
    today: time::OffsetDateTime,
    folder: Folder,
    colleagues: Folder,
    shelf: RefCell<Shelf>,
    backup: RefCell<Option<Arc<Backup>>>,
    /// The operator's last command, with its flags, and its error if it had one.
    last: (Act, Flags, Option<String>),
    /// A restore has begun, and no `up` has found every host converged since. Until then, hosts restart outside their budgets.
    is_restoring: bool,
    /// Each command and what it said, for the report of a failure.
    transcript: String,
}

impl Family for Trial {
    type Step = Step;
    type Start = Start;
    type Cluster = Cluster;

    fn draw(seed: u64) -> Script {
        draw::script(seed)
    }

    async fn install(start: Start) -> Cluster {
        starts::install(start).await
    }

    fn simpler(step: &Step) -> Vec<Step> {
        step.each_without_a_part()
    }

    fn begin(cluster: &Cluster) -> Self {
        let Cluster { fixture, backup, images, stranger } = cluster;
        let shelf = Shelf { images: images.clone(), stranger: stranger.clone(), displaced: None, last_fault: None };
        Self {
            world: fixture.world.clone(),
            inventory: fixture.project().inventory,
            today: fixture.today,
            folder: Folder::copy_of(&fixture.path("")),
            colleagues: Folder::copy_of(&fixture.path("")),
            shelf: RefCell::new(shelf),
            backup: RefCell::new(backup.clone()),
            last: Default::default(),
            is_restoring: false,
            transcript: String::new(),
        }
    }

    async fn play(&mut self, steps: &[Step]) -> Kept {
        for step in steps {
            match step {
                Step::Run(run) => {
                    run.edit.into_iter().for_each(|edit| self.folder.edit(edit));
                    self.run(run, Flags::default()).await?;
                }
                Step::Edit(edit) => self.folder.edit(*edit),
                Step::Fault(fault) => self.shelf.get_mut().apply(&mut self.world, *fault),
                Step::Advice => {
                    let said = self.last.2.clone().unwrap_or_default();
                    if let Some(remedy) = advice::remedies(&said, &self.last.1).into_iter().next() {
                        self.follow(remedy).await?;
                    }
                }
                Step::Pull => self.colleagues = Folder::copy_of(&self.folder.path("")),
            }
            sleep(PAUSE).await;
            self.world.client_writes();
            // Only a cluster that is ill can be called healthy wrongly.
            let is_ill = |inventory| promises::illness(&self.world, &inventory).is_some();
            if !matches!(step, Step::Edit(_) | Step::Pull) && self.folder.inventory().is_ok_and(is_ill) {
                self.status().await?;
            }
        }
        self.recover().await
    }

    fn transcript(self) -> String {
        self.transcript
    }
}

impl Trial {
    /// Gives a command, and checks the promises that are about commands. Returns whether its plan was empty.
    async fn run(&mut self, run: &Run, flags: Flags) -> Result<bool, String> {
        self.world.catch_up();
        // A restore's epoch comes from the date, so no two commands may have the same.
        self.today += Duration::from_secs(1);
        let (own, other) = if run.stale { (&self.colleagues, &self.folder) } else { (&self.folder, &self.colleagues) };
        if run.act != Act::Restore && self.is_forgotten(own, |machine, _| machine.on && !machine.sshd_down) {
            return Ok(false);
        }
        // The workers may have gone silent by the time that the rival probes them.
        let rival = run.rival.filter(|_| !self.is_forgotten(other, |_, role| role == Role::Master));
        let run = &Run { rival, ..run.clone() };
        let (objects, half_done) = (promises::objects_with_data(&self.world), promises::half_done(&self.world));
        let had_two_holders = promises::has_two_holders(&self.world);
        let reports = self.give(run, &flags).await;
        self.note(&reports);
        let restores = reports.iter().any(|report| report.act == Act::Restore && !report.actions.is_empty());
        for report in &reports {
            promises::margins_held(report, &self.world.departing, self.is_restoring || restores)?;
        }
        if promises::has_two_holders(&self.world) && !had_two_holders {
            return Err(format!("two holders: {:?} have the floating address", self.world.holders()));
        }
        promises::objects_stayed(&objects, &self.world, &reports)?;
        promises::stranger_was_left_alone(&reports)?;
        promises::one_run_wrote(&reports)?;
        promises::changed_hosts_were_named(&half_done, &self.world, &reports)?;

        if reports.iter().any(|report| report.gives_up_history() && !report.actions.is_empty()) {
            self.world.acknowledged.clear();
        }
        self.is_restoring &= !(run.act == Act::Up && reports[0].was_empty);
        self.is_restoring |= restores;
        self.follow_the_record();
        if !run.stale {
            self.last = (run.act, flags, reports[0].error());
        }
        Ok(reports[0].was_empty)
    }

    fn is_forgotten(&self, folder: &Folder, counts: impl Fn(&Machine, Role) -> bool) -> bool {
        folder.inventory().is_ok_and(|inventory| promises::is_forgotten(&self.world, &inventory, counts))
    }

    fn note(&mut self, reports: &[Report]) {
        for report in reports {
            self.transcript +=
                &format!("$ {:?} {:?}\n", report.act, Some(&report.flags).filter(|it| **it != Flags::default()));
            let lines = report.actions.iter().map(|(_, done)| &done.line);
            let is_notable = |line: &&String| {
                !line.contains(" /") && !line.contains(": stamp ") && NOTABLE.iter().any(|words| line.contains(words))
            };
            lines.filter(is_notable).for_each(|line| self.transcript += &format!("    {line}\n"));
            self.transcript +=
                &report.outcome.as_ref().map_or("killed".to_owned(), |_| report.error().unwrap_or("done".to_owned()));
            self.transcript += "\n";
        }
    }

    /// The simulated API has no admission policies, so the hosts that it refuses are taken from the newest record.
    fn follow_the_record(&mut self) {
        let members = self.world.machines.values().filter(|machine| self.world.is_member(machine));
        let records =
            members.filter_map(|machine| serde_json::from_str::<Record>(&machine.files.get(RECORD_PATH)?.text).ok());
        let newest = records.max_by_key(|record| (record.epoch, record.revision));
        let names = |hosts: fn(&Record) -> &BTreeSet<_>| {
            BTreeSet::from_iter(newest.iter().flat_map(hosts).map(crate::names::HostName::to_string))
        };
        self.world.barred = names(|record| &record.removed);
        self.world.departing = &self.world.barred | &names(|record| &record.leaving);
    }

    /// Runs `status`, which may call the cluster healthy only if it is. Returns what it says if it does not, or if a
    /// host is still in maintenance.
    async fn status(&mut self) -> Result<Option<String>, String> {
        let Ok(project) = self.folder.project() else { return Ok(Some("the inventory does not load".to_owned())) };
        let fleet = Simulated::connect(&mut self.world, &project.inventory);
        let status = status::status(&project, &fleet, &Scope::default(), self.today, &Events::discard()).await;
        drop(fleet);
        match (status, promises::illness(&self.world, &project.inventory)) {
            (Ok(status), Some(illness)) if status.healthy => {
                Err(format!("a false status: it is healthy, but {illness}"))
            }
            (Ok(status), _) if status.healthy && status.hosts.iter().all(|host| !host.maintenance) => Ok(None),
            (Ok(status), _) => {
                let of_hosts =
                    status.hosts.iter().flat_map(|host| host.problems.iter().map(|it| format!("{}: {it}", host.name)));
                let problems = status.problems.iter().chain(&status.warnings).cloned().chain(of_hosts);
                Ok(Some(problems.map(|problem| format!("error: {problem}\n")).collect()))
            }
            (Err(error), _) => Ok(Some(error.to_string())),
        }
    }

    async fn follow(&mut self, remedy: Remedy) -> Kept {
        let (mut act, mut flags, _) = self.last.clone();
        self.transcript += &format!("# {remedy:?}\n");
        match remedy {
            Remedy::Flags(more) => {
                // `add-node` takes --discard, `restore` --old-keys and `remove-node` --untrusted. The others are flags of `up`.
                let is_own = |(flag, _): &(Flag, String)| {
                    matches!(
                        (act, flag),
                        (Act::Add(_), Flag::Discard)
                            | (Act::Restore, Flag::OldKeys)
                            | (Act::Remove(_) | Act::RemoveDead(_), Flag::Untrusted)
                    )
                };
                let only_own = more
                    == Flags {
                        losses: more.losses.iter().filter(|it| is_own(it)).cloned().collect(),
                        ..Flags::default()
                    };
                let only_readmits = more == Flags { readmitted: more.readmitted.clone(), ..Flags::default() };
                let takes_them =
                    matches!(act, Act::Limit(_) | Act::ControlPlane) || (act == Act::Restore && only_readmits);
                (act, flags) = (if only_own || takes_them { act } else { Act::Up }, more);
            }
            Remedy::Give(other) => (act, flags) = (other, Flags::default()),
            Remedy::Again => sleep(Duration::from_secs(70)).await,
            Remedy::List(host) => self.folder.list(host),
            Remedy::Unlist(host) => self.folder.edit(Edit::Unlist(host)),
            Remedy::SetVersion(artifact, version) => self.folder.set_version(&artifact, &version),
            Remedy::Reinstall(host) => {
                self.shelf.get_mut().apply(&mut self.world, Fault::Reinstall(host));
                sleep(PAUSE).await;
            }
        }
        self.run(&Run { act, ..Run::default() }, flags).await.map(drop)
    }

    /// Ends all faults, and follows advice until `up` has nothing to do and `status` is healthy.
    async fn recover(&mut self) -> Kept {
        self.shelf.get_mut().heal(&mut self.world);
        self.folder.correct_mistakes();
        self.transcript += "# The faults are gone.\n";
        self.last.2 = None;
        // The operator tries each piece of advice once for each error and command. When the last error has none left,
        // they go back to what an earlier one advised.
        let (mut tried, mut untried) = (Vec::new(), Vec::new());
        let mut headline = String::new();
        for _ in 0..PATIENCE {
            sleep(PAUSE * 5).await;
            // No advice can help once mistakes have wiped every trace of the cluster, or its quorum with no backup taken.
            let has_no_backup = self.last.2.as_deref() == Some("error: no backup") && !self.world.has_quorum();
            let is_past = self.folder.inventory().is_ok_and(|it| promises::is_all_in_the_past(&self.world, &it));
            if has_no_backup || is_past || self.is_forgotten(&self.folder, |_, _| true) {
                return Ok(());
            }
            if self.last.2.is_none() && self.run(&Run::default(), Flags::default()).await? {
                self.last.2 = self.status().await?;
                let Some(said) = &self.last.2 else {
                    let inventory = self.folder.inventory().unwrap();
                    promises::services_trust_each_other(&self.world, &inventory)?;
                    promises::the_address_floats(&self.world, &inventory)?;
                    return promises::no_host_was_forgotten(&self.world, &inventory);
                };
                self.transcript += &format!(
                    "$ Status
{said}"
                );
            }
            let (act, flags, Some(said)) = self.last.clone() else { continue };
            // A count of restarts that has grown makes no new error.
            headline =
                said.lines().next().and_then(|line| line.split(": systemd has").next()).unwrap_or_default().to_owned();
            let remedies = advice::remedies(&said, &flags).into_iter().rev();
            untried.extend(remedies.map(|remedy| (headline.clone(), act, flags.clone(), remedy)));
            untried.retain(|advice| !tried.contains(advice));
            let Some(advice) = untried.pop() else { break };
            tried.push(advice.clone());
            self.last = (advice.1, advice.2, None);
            self.follow(advice.3).await?;
            // What failed before a restore, or before a master was mended, may work after it.
            match (self.last.0, &self.last.2) {
                (Act::Restore, None) => tried.retain(|advice| advice.3 == Remedy::Give(Act::Restore)),
                (Act::Limit(_) | Act::EndMaintenance(_), None) => tried.retain(|advice| {
                    !matches!(advice.3, Remedy::Flags(_) | Remedy::Give(Act::EndMaintenance(_)))
                        || advice.3 == Remedy::Give(self.last.0)
                }),
                _ => {}
            }
        }
        Err(format!("a dead end: {headline}"))
    }
}

#[test]
fn every_promise_holds_for_every_seed() {
    let (transcripts, is_ci) = seeds::run::<Trial>(0..60);
    let changes = transcripts.matches("service\ndone\n").count() + transcripts.matches(".pod\ndone\n").count();
    let undos = transcripts.matches("is back on what it had before").count();
    println!("{changes} rollouts were finished, and {undos} were undone");
    assert!(!is_ci || (changes > 10 && undos > 1), "most commands got nowhere");
}

#[test]
fn every_promise_holds_for_the_kept_cases() {
    seeds::run_kept::<Trial>("cases");
}
