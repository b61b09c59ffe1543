//! Draws a script about machines from a seed. Most of a script is about one group, so that its commands meet.

use proptest::prelude::RngExt as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::script::{Act, Fault, Moment, Run, Script, Start, Step};
use crate::commands::tests::model::draw::Rolls;
use crate::host::simulated::Call;
use crate::inventory::MASTERS;

struct Dice {
    random: TestRng,
    group: &'static str,
}

impl Rolls for Dice {
    fn random(&mut self) -> &mut TestRng {
        &mut self.random
    }
}

impl Dice {
    fn group(&mut self) -> String {
        if self.chance(80) { self.group } else { self.pick(&[MASTERS, "web"]) }.to_owned()
    }

    /// Mostly one that the cluster begins with, or the first to be made after those.
    fn machine(&mut self) -> String {
        format!("{}-{}", self.group(), self.pick(&[1, 1, 1, 2, 2, 2, 3, 3, 3, 4]))
    }

    fn count(&mut self) -> (String, usize) {
        let group = self.group();
        let count = if group == MASTERS { self.pick(&[1, 1, 2, 3, 3]) } else { self.pick(&[0, 1, 1, 2, 3, 3]) };
        (group, count)
    }

    fn act(&mut self) -> Act {
        match self.random.random_range(0..24) {
            0..3 => Act::Up,
            3 => Act::Watch,
            4..10 => {
                let (group, count) = self.count();
                Act::Scale(group, count)
            }
            10..15 => Act::Replace(self.machine()),
            15..18 => Act::Replace(self.group()),
            18..20 => Act::Remove(self.machine()),
            20 => Act::RemoveDead(self.machine()),
            21 => Act::Destroy,
            _ => Act::StartMaintenance(self.machine()),
        }
    }

    /// A moment that this command is likely to reach.
    fn moment(&mut self, act: &Act) -> Moment {
        const GROWING: [&str; 5] = ["cloud: create", "cloud: create", "record", "start kubelet", ""];
        const SHRINKING: [&str; 5] = ["api: drain", "record", "delete Node", "kpush's own state", "cloud: delete"];
        let cues = match act {
            Act::Up | Act::Watch => GROWING,
            Act::Remove(_) | Act::RemoveDead(_) => SHRINKING,
            Act::Destroy => ["cloud: delete"; 5],
            Act::Scale(what, _) | Act::Replace(what) if what.starts_with(MASTERS) && self.chance(40) => {
                ["etcd member"; 5]
            }
            _ => self.pick(&[GROWING, SHRINKING]),
        };
        let most = self.pick(&[0, 2, 4, 4, 20, 150]);
        Moment(self.pick(&cues).to_owned(), self.random.random_range(0..=most))
    }

    fn fault(&mut self) -> Fault {
        const CALLS: [Call; 5] = [Call::List, Call::Create, Call::SwitchOn, Call::Delete, Call::ConfirmDeletion];
        match self.random.random_range(0..11) {
            0..2 => Fault::Off(self.machine()),
            2..4 => Fault::NoSshd(self.machine()),
            4..7 => Fault::Vanish(self.machine()),
            7 => Fault::Volume(self.machine()),
            _ => match self.pick(&CALLS) {
                Call::List => Fault::Provider(Call::List, self.random.random_range(0..16)),
                call => Fault::Provider(call, self.pick(&[0, 0, 1])),
            },
        }
    }
}

pub fn script(seed: u64) -> Script {
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let dice = &mut Dice { random, group: "web" };
    let start = if dice.chance(8) { Start::Nothing } else { dice.pick(&[Start::OneMaster, Start::ThreeMasters]) };
    if dice.chance(if start == Start::ThreeMasters { 75 } else { 25 }) {
        dice.group = MASTERS;
    }
    let [during, rivals, stale] = [50, 60, 50].map(|percent| if dice.chance(35) { percent } else { 0 });

    let mut steps = Vec::new();
    let mut act = if start == Start::Nothing { Act::Up } else { dice.act() };
    for _ in 0..dice.pick(&[2, 2, 3, 3, 4]) {
        steps.extend((0..dice.pick(&[0, 0, 1, 1, 2])).map(|_| Step::Fault(dice.fault())));
        steps.extend(dice.maybe(stale, Dice::count).map(|(group, count)| Step::Stale(group, count)));
        let fault = dice.maybe(during, |dice| (dice.moment(&act), dice.fault()));
        steps.push(Step::Run(Run {
            stale: dice.chance(stale),
            kill: dice.maybe(65, |dice| dice.moment(&act)),
            // No plan can foresee a volume that is bound while it runs.
            fault: fault.filter(|(_, fault)| !matches!(fault, Fault::Volume(_))),
            rival: dice.maybe(rivals, |dice| (dice.pick(&[0, 0, 1, 3, 12, 30]), dice.act())),
            act: act.clone(),
        }));
        steps.extend(dice.maybe(25, |_| Step::Advice));
        steps.extend(dice.maybe(20, |_| Step::Fault(Fault::Calm)));
        if dice.chance(75) {
            act = dice.act();
        }
    }
    Script { start, steps }
}
