//! The model test's scripts about the machines that kpush makes. Their hosts come and go, and a command is several
//! plans, so they are a family of their own. At the end the faults go, and an operator who only follows kpush's advice
//! must reach just the machines that the inventory asks for, and an empty plan.

mod advice;
mod draw;
mod faults;
mod promises;
mod runs;
mod script;

use std::collections::BTreeSet;
use std::time::Duration;

use advice::Order;
use promises::{GROUPS, STRANGERS};
use runs::{Answer, Operator, Scene};
use script::{Act, Fault, Run, Script, Start, Step};
use tokio::time::sleep;

use super::folder::Folder;
use super::promises::Kept;
use super::runs::Flags;
use super::seeds::{self, Family};
use super::{PATIENCE, PAUSE};
use crate::commands::tests::fixture::Fixture;
use crate::commands::tests::machines::{PREFIX, full};
use crate::host::simulated::{Instance, Simulated, World};
use crate::inventory::Inventory;

/// One script as it runs.
struct Trial {
    world: World,
    today: time::OffsetDateTime,
    folder: Folder,
    colleagues: Folder,
    scene: Scene,
    /// The operator's last command, and what it said.
    last: (Order, String),
}

impl Family for Trial {
    type Start = Start;
    type Step = Step;
    type Cluster = Fixture;

    fn draw(seed: u64) -> Script {
        draw::script(seed)
    }

    async fn install(start: Start) -> Fixture {
        let mut fixture = match start {
            Start::OneMaster => Fixture::with_machines(1, 2).made().await,
            Start::ThreeMasters => Fixture::with_machines(3, 1).made().await,
            Start::Nothing => Fixture::with_machines(1, 1),
        };
        // One is another cluster's, and one is a copy of a machine of this cluster, with that machine's mark.
        for (name, mark) in STRANGERS.into_iter().zip(["cd34/web/98", "ab12/web/1"]) {
            let mark = format!("kpush/1/test/{mark}/1/0a1b2c3d/0/9f8e7d6c5b4a");
            fixture.world.cloud.insert(full(name), Instance { mark, started: None });
        }
        // A list that takes time lets another run in between a command's plans.
        fixture.world.provider.delay = Duration::from_millis(2500);
        fixture
    }

    fn simpler(step: &Step) -> Vec<Step> {
        step.each_without_a_part()
    }

    fn begin(fixture: &Fixture) -> Self {
        Self {
            world: fixture.world.clone(),
            today: fixture.today,
            folder: Folder::copy_of(&fixture.path("")),
            colleagues: Folder::copy_of(&fixture.path("")),
            scene: Scene::default(),
            last: Default::default(),
        }
    }

    async fn play(&mut self, steps: &[Step]) -> Kept {
        for step in steps {
            match step {
                Step::Run(run) => drop(self.run(run, Flags::default()).await?),
                Step::Fault(fault) => faults::apply(&mut self.world, fault),
                Step::Stale(group, count) => {
                    let edited =
                        self.colleagues.project().and_then(|it| it.with_counts(&[(group.clone(), *count)].into()));
                    edited.iter().for_each(|project| project.save().unwrap());
                }
                Step::Advice => {
                    if let Some(order) = advice::remedies(&self.last.1, &self.last.0).into_iter().next() {
                        self.give(order).await?;
                    }
                }
            }
            sleep(PAUSE).await;
            self.world.client_writes();
            // The simulator has no room for a second cluster.
            if self.scene.is_doomed.get() {
                break;
            }
        }
        self.recover().await
    }

    fn transcript(self) -> String {
        self.scene.transcript.take().replace(PREFIX, "")
    }
}

impl Trial {
    async fn give(&mut self, (act, flags): Order) -> Result<Answer, String> {
        self.run(&Run { act, ..Run::default() }, flags).await
    }

    /// Gives a command and its rival, and checks the promises.
    async fn run(&mut self, run: &Run, flags: Flags) -> Result<Answer, String> {
        let inventories = [&self.folder, &self.colleagues].map(|folder| folder.inventory().unwrap());
        self.open(run, &inventories);
        *self.scene.transcript.get_mut() += &format!("$ {:?} {:?} {:?}\n", run.act, flags.losses, flags.readmitted);
        let (own, other) = if run.stale { (&self.colleagues, &self.folder) } else { (&self.folder, &self.colleagues) };
        let (scene, today, inventory) = (&self.scene, self.today, &inventories[0]);
        let operator = |run, flags, folder, waits| Operator {
            run,
            flags,
            folder,
            scene,
            today,
            waits,
            report: Default::default(),
        };
        let own = operator(run.clone(), flags.clone(), own, false);
        // A command that waited out a `destroy` would found a second cluster.
        let rival = run.rival.clone().filter(|(_, act)| ![act, &run.act].contains(&&Act::Destroy));
        let rival =
            rival.map(|(delay, act)| (delay, operator(Run { act, ..Run::default() }, Flags::default(), other, true)));
        let answer = {
            let hosts = Simulated::connect(&mut self.world, inventory);
            let rivalling = async {
                if let Some((delay, rival)) = &rival {
                    sleep(Duration::from_secs((*delay).into())).await;
                    rival.give(&hosts, inventory).await;
                }
            };
            tokio::join!(biased; own.give(&hosts, inventory), rivalling).0
        };
        scene.broken.take().map_or(Ok(()), Err)?;
        rival.iter().map(|(_, rival)| rival).chain([&own]).try_for_each(Operator::margins_held)?;
        if !run.stale {
            self.last = ((run.act.clone(), flags), answer.said.clone());
        }
        Ok(answer)
    }

    /// Works out what a step's commands may do. The `inventories` are the operator's and the colleague's.
    fn open(&mut self, run: &Run, inventories: &[Inventory; 2]) {
        let world = &mut self.world;
        world.catch_up();
        let rival = run.rival.iter().map(|(_, act)| (act, !run.stale));
        let commands = Vec::from_iter(rival.chain([(&run.act, run.stale)]));
        let asked = |group: &str| {
            let counts = commands.iter().map(|(act, stale)| match act {
                Act::Scale(scaled, count) if scaled == group => *count,
                _ => inventories[usize::from(*stale)].machines[group].machines.count,
            });
            counts.max().unwrap()
        };
        let ledger = self.scene.ledger.get_mut();
        ledger.open(world, asked);
        let is_undisturbed = matches!(run, Run { act: Act::Replace(_), fault: None, rival: None, .. });
        ledger.floor = is_undisturbed.then(|| promises::capacity(world));
        // No budget applies to workers that are given up, and any may be. A replacement is held to its floor instead.
        let gives_up = commands.iter().any(|(act, _)| !matches!(act, Act::Up | Act::Watch | Act::EndMaintenance(_)));
        world.departing = (1..30).filter(|_| gives_up).map(|index| full(&format!("web-{index}"))).collect();
    }

    /// Ends all faults, and follows advice until `up` has nothing to do and advises nothing. A cluster that `destroy` has
    /// taken a master from can only be destroyed.
    async fn recover(&mut self) -> Kept {
        faults::apply(&mut self.world, &Fault::Calm);
        *self.scene.transcript.get_mut() += "# The faults are gone.\n";
        let goal: Order = (if self.scene.is_doomed.get() { Act::Destroy } else { Act::Up }, Flags::default());
        // The operator tries each piece of advice once until something changes. When the last error has none left, they
        // go back to what an earlier one advised.
        let (mut tried, mut untried, mut headline) = (Vec::new(), vec![goal.clone()], String::new());
        for _ in 0..PATIENCE {
            sleep(PAUSE * 5).await;
            untried.retain(|order| !tried.contains(order));
            let Some(order) = untried.pop() else { break };
            let actions = self.world.log.len();
            let answer = self.give(order.clone()).await?;
            let remedies = advice::remedies(&answer.said, &order);
            if order.0 == Act::Destroy && answer.has_succeeded {
                let left = BTreeSet::from_iter(GROUPS.iter().flat_map(|group| promises::machines(&self.world, group)));
                return if left.is_empty() { Ok(()) } else { Err(format!("a leak: `destroy` has left {left:?}")) };
            }
            if order == goal && answer.was_empty && remedies.is_empty() {
                return promises::is_as_asked(&self.world, &self.folder.inventory().unwrap());
            }
            if order == goal {
                headline = answer.said.lines().next().unwrap_or_default().replace(PREFIX, "");
            }
            if self.world.log.len() > actions || (answer.has_succeeded && !answer.was_empty && order != goal) {
                (tried, untried) = (Vec::new(), vec![goal.clone()]);
            } else {
                tried.push(order.clone());
            }
            // What another command notes on its way, `up` says again if it still holds.
            if order == goal || !answer.has_succeeded {
                untried.extend(remedies.into_iter().rev());
            }
        }
        Err(format!("a dead end: {headline}"))
    }
}

#[test]
fn every_promise_holds_for_every_seed() {
    let (transcripts, is_ci) = seeds::run::<Trial>(0..10);
    let [made, deleted, kills] = ["cloud: create", "cloud: delete", "killed"].map(|it| transcripts.matches(it).count());
    println!("{made} machines were made and {deleted} deleted, and {kills} commands were killed");
    assert!(!is_ci || (made > 3 && deleted > 3 && kills > 1), "most commands got nowhere");
}

#[test]
fn every_promise_holds_for_the_kept_scripts() {
    seeds::run_kept::<Trial>("machines/cases");
}
