//! The model test's family of adoptions. Runs of `up --adopt` are narrowed, killed or given a bad flag, and hosts fail
//! between them. No action may cost the quorum, or do what a host of kubeadm's would not understand. At the end the
//! faults go, and the command must finish the adoption.

use std::cell::RefCell;
use std::collections::BTreeMap;

use proptest::test_runner::{RngAlgorithm, TestRng};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use tokio::time::sleep;

use super::draw::Rolls;
use super::faults::Shelf;
use super::folder::Folder;
use super::promises::{self, Kept};
use super::script::{Fault, Host, Service};
use super::seeds::{self, Family, Script};
use super::{PAUSE, starts};
use crate::commands::tests::fixture::Fixture;
use crate::commands::tests::kubeadm::{self, adopt_within, misunderstanding};
use crate::event::Events;
use crate::host::simulated::{Breach, CRASHES, Simulated, World};

/// How many masters the cluster has, beside w1.
type Masters = usize;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    Adopt(Run),
    Fault(Fault),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Run {
    limit: Option<Host>,
    /// It is killed after this many actions.
    kill: Option<usize>,
    /// The inventory gives this service a flag that it crashes on.
    breaks: Option<Service>,
}

struct Dice(TestRng);

impl Rolls for Dice {
    fn random(&mut self) -> &mut TestRng {
        &mut self.0
    }
}

struct Trial {
    world: World,
    today: OffsetDateTime,
    folder: Folder,
    shelf: Shelf,
    transcript: String,
}

impl Family for Trial {
    type Start = Masters;
    type Step = Step;
    type Cluster = Fixture;

    fn draw(seed: u64) -> Script<Masters, Step> {
        let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)));
        let start = dice.pick(&[1, 3, 3]);
        let hosts = &[Host::W1, Host::M1, Host::M2, Host::M3][..=start];
        let step = |_| {
            let (host, service) = (dice.pick(hosts), dice.pick(&[Service::Etcd, Service::ApiServer, Service::Kubelet]));
            if dice.chance(30) {
                let stop = Fault::Stop(host, Service::Kubelet);
                return Step::Fault(dice.pick(&[Fault::Off(host), Fault::PowerCut(host), stop, Fault::Calm]));
            }
            let kill = dice.pick(&Vec::from_iter(1..130 * hosts.len()));
            let (limit, breaks) = (dice.chance(25).then_some(host), dice.chance(30).then_some(service));
            Step::Adopt(Run { limit, kill: dice.chance(80).then_some(kill), breaks })
        };
        Script { start, steps: (0..5).map(step).collect() }
    }

    async fn install(masters: Masters) -> Fixture {
        kubeadm::cluster(masters, 1).await
    }

    fn simpler(step: &Step) -> Vec<Step> {
        let Step::Adopt(run) = *step else { return Vec::new() };
        let runs = [Run { limit: None, ..run }, Run { kill: None, ..run }, Run { breaks: None, ..run }];
        runs.into_iter().filter(|it| *it != run).map(Step::Adopt).collect()
    }

    fn begin(fixture: &Fixture) -> Self {
        let stranger = starts::bare(Host::M9);
        Self {
            world: fixture.world.clone(),
            today: fixture.today,
            folder: Folder::copy_of(&fixture.path("")),
            shelf: Shelf { images: BTreeMap::new(), stranger, displaced: None, last_fault: None },
            transcript: String::new(),
        }
    }

    async fn play(&mut self, steps: &[Step]) -> Kept {
        for step in steps {
            match step {
                Step::Adopt(run) => drop(self.adopt(*run).await?),
                Step::Fault(fault) => self.shelf.apply(&mut self.world, *fault),
            }
            sleep(PAUSE).await;
            self.world.client_writes();
        }
        self.shelf.heal(&mut self.world);
        for _ in 0..6 {
            sleep(PAUSE * 5).await;
            if self.adopt(Run::default()).await? {
                let illness = promises::illness(&self.world, &self.folder.inventory().unwrap());
                return illness.map_or(Ok(()), |illness| Err(format!("an empty plan, but {illness}")));
            }
            // A kubelet that was stopped before its host's turn is its owner's to start.
            let hosts =
                Vec::from_iter(self.world.machines.values().filter(|it| it.process("kubelet.service").is_none()));
            for host in Vec::from_iter(hosts.iter().filter_map(|it| Host::named(&it.facts.hostname))) {
                self.shelf.apply(&mut self.world, Fault::PowerCut(host));
            }
        }
        Err("a dead end: the adoption does not end".to_owned())
    }

    fn transcript(self) -> String {
        self.transcript
    }
}

impl Trial {
    /// Runs one plan of `up --adopt`, and returns whether it was empty.
    async fn adopt(&mut self, run: Run) -> Result<bool, String> {
        let path = self.folder.path("kpush.toml");
        let inventory = std::fs::read_to_string(&path).unwrap();
        let flag = run.breaks.map(|it| format!("[components.{}]\nflags.bad = \"{CRASHES}\"\n", it.name()));
        std::fs::write(&path, inventory.clone() + &flag.unwrap_or_default()).unwrap();
        let project = self.folder.project().unwrap();
        std::fs::write(&path, inventory).unwrap();

        let broken = RefCell::new(None);
        let hosts = Simulated::connect(&mut self.world, &project.inventory).with_witness(|world, done| {
            let breach = done.breaches.iter().find(|it| !matches!(it, Breach::MastersOut)).map(|it| format!("{it:?}"));
            let drains = done.line.contains(": drain ").then_some("a node is drained");
            if let Some(what) = breach.or(misunderstanding(world).or(drains).map(str::to_owned)) {
                broken.borrow_mut().get_or_insert(format!("{what}, after `{}`", done.line));
            }
        });
        let command = adopt_within(&run.limit.map(Host::name).unwrap_or_default());
        let whole = async {
            let (project, prepared) = command.prepare(project, &hosts, self.today).await?;
            prepared.execute(&project, &hosts, &Events::discard()).await.map(|()| prepared.plan.is_empty())
        };
        let outcome = hosts.kill_after(run.kill.unwrap_or(usize::MAX), whole).await;
        drop(hosts);
        let said = match &outcome {
            None => format!("killed after `{}`", self.world.log.last().unwrap()),
            Some(Err(error)) => error.to_string(),
            Some(Ok(_)) => "done".to_owned(),
        };
        self.transcript += &format!("$ {}\n{said}\n", serde_json::json!(run));
        broken.into_inner().map_or(Ok(matches!(outcome, Some(Ok(true)))), Err)
    }
}

#[test]
fn an_adoption_keeps_its_promises_for_every_seed() {
    let (transcripts, is_ci) = seeds::run::<Trial>(0..8);
    assert!(!is_ci || transcripts.contains("killed after"), "no run was killed");
}
