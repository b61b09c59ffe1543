//! Draws a script from a seed.
//!
//! Dangerous faults need several particular things to meet, which is rare when each step is drawn from everything. So
//! a seed first picks a few kinds of command, edit and fault, and one service, and then draws its steps from only those.

use proptest::prelude::RngExt as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::script::{Act, Edit, Fault, Host, Quality, Release, Run, Script, Service, Start, Step};
use crate::pki::rotation::KeyName;

/// A way to draw one kind of value. A kind that is listed twice is twice as likely.
type Kind<T> = fn(&mut Dice) -> T;

const ACTS: &[Kind<Act>] = &[
    |_| Act::Up,
    |_| Act::Up,
    |_| Act::Up,
    |dice| Act::Limit(dice.host()),
    |dice| Act::Limit(dice.host()),
    |_| Act::Watch,
    |dice| Act::Add(dice.pick(&Host::ALL)),
    |dice| Act::Add(dice.pick(&[Host::M2, Host::M4, Host::M9])),
    |dice| Act::Remove(dice.host()),
    |dice| Act::RemoveDead(dice.host()),
    |dice| Act::Upgrade(dice.pick(&Release::ALL)),
    |dice| dice.pick(&[Act::Upgrade(Release::Containerd), Act::Rollback]),
    |dice| dice.pick(&[Act::Reboot, Act::Renew, Act::Defrag, Act::Revoke]),
    |dice| dice.pick(&[Act::Backup, Act::Restore]),
    |dice| dice.pick(&[Act::Up, Act::Unlock]),
];

const WINDOW_ACTS: &[Kind<Act>] = &[
    |dice| Act::StartMaintenance(dice.host()),
    |dice| Act::StartMaintenance(dice.host()),
    |dice| Act::EndMaintenance(dice.host()),
    |dice| Act::UpgradeWithin(dice.host()),
];

const ROTATION_ACTS: &[Kind<Act>] = &[
    |dice| Act::Rotate(dice.key),
    |dice| Act::Rotate(dice.key),
    |dice| Act::Finish(dice.key),
    |dice| dice.pick(&[Act::Backup, Act::Restore]),
];

const EDITS: &[Kind<Edit>] = &[
    |dice| Edit::Flag(dice.service, dice.quality()),
    |dice| Edit::Flag(dice.service, dice.quality()),
    |dice| Edit::Flag(dice.service, dice.quality()),
    |dice| Edit::Flag(dice.any_service(), dice.quality()),
    |dice| Edit::SharedRollout(dice.service),
    |dice| Edit::Input(dice.service, dice.quality()),
    |dice| {
        let daemon = Edit::Daemon(dice.quality());
        dice.pick(&[daemon, Edit::Command, Edit::DeletePlaybooks])
    },
    |dice| dice.pick(&[Edit::Addon(0), Edit::Addon(1), Edit::HalfAddon, Edit::DeleteAddon]),
    |dice| {
        let unlist = Edit::Unlist(dice.host());
        dice.pick(&[unlist, Edit::Budget(1), Edit::Budget(2)])
    },
];

const CHART_EDITS: &[Kind<Edit>] = &[
    |dice| Edit::Chart(dice.quality()),
    |dice| Edit::Chart(dice.quality()),
    |dice| dice.pick(&[Edit::ChartWithoutClaim, Edit::DeleteAddon]),
];

const DRIVER_EDITS: &[Kind<Edit>] =
    &[|dice| Edit::Driver(dice.quality()), |dice| Edit::Driver(dice.quality()), |_| Edit::DeletePlaybooks];

const FAULTS: &[Kind<Fault>] = &[
    |dice| Fault::Refuse(dice.host(), dice.pick(&[2, 2, 20, 200])),
    |dice| Fault::Off(dice.host()),
    |dice| Fault::PowerCut(dice.host()),
    |dice| Fault::Stop(dice.host(), dice.service),
    |dice| Fault::Blind(dice.master()),
    |dice| Fault::Isolate(dice.master()),
];

/// People's mistakes take longer than a run does, so they come only between runs.
const MISTAKES: &[Kind<Fault>] = &[
    |dice| Fault::OldDisk(dice.master()),
    |dice| {
        let host = dice.host();
        dice.pick(&[Fault::Image(host), Fault::OldDisk(host)])
    },
    |dice| Fault::Reinstall(dice.host()),
    |dice| Fault::SwapAddresses(dice.host(), dice.host()),
    |dice| Fault::Stranger(dice.host()),
];

/// The draws that each family's dice are made of.
pub trait Rolls {
    fn random(&mut self) -> &mut TestRng;

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random().random_range(0..values.len())]
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.random().random_ratio(percent, 100)
    }

    fn maybe<T>(&mut self, percent: u32, draw: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(percent).then(|| draw(self))
    }
}

struct Dice {
    random: TestRng,
    start: Start,
    /// The service that most of this script's edits and faults are about.
    service: Service,
    /// The key that it rotates, if it does.
    key: KeyName,
}

impl Rolls for Dice {
    fn random(&mut self) -> &mut TestRng {
        &mut self.random
    }
}

impl Dice {
    /// One to three of `kinds`.
    fn some_of<T>(&mut self, kinds: &[Kind<T>]) -> Vec<Kind<T>> {
        (0..self.pick(&[1, 2, 2, 3])).map(|_| self.pick(kinds)).collect()
    }

    fn one_of<T>(&mut self, kinds: &[Kind<T>]) -> T {
        self.pick(kinds)(self)
    }

    /// Mostly one of the hosts that the cluster begins with, and mostly a worker if the script is about kubelets.
    fn host(&mut self) -> Host {
        let workers = if self.service == Service::Kubelet { 70 } else { 20 };
        let start = self.start;
        match start {
            _ if self.chance(10) => self.pick(&Host::ALL),
            Start::OneMaster | Start::Grown | Start::StaticPods | Start::Bare if self.chance(workers) => {
                self.pick(&[Host::W1, Host::W2])
            }
            _ => self.master(),
        }
    }

    /// The first master is the likeliest, since it is the one that kpush asks first.
    fn master(&mut self) -> Host {
        let start = self.start;
        match start {
            Start::OneMaster | Start::Bare if self.chance(80) => Host::M1,
            _ => self.pick(&[Host::M1, Host::M1, Host::M2, Host::M3]),
        }
    }

    fn any_service(&mut self) -> Service {
        self.pick(&[Service::Etcd, Service::ApiServer, Service::Kubelet])
    }

    fn quality(&mut self) -> Quality {
        self.pick(&[Quality::Good(1), Quality::Good(2), Quality::Good(3), Quality::Crashes, Quality::Hangs])
    }

    /// A number of actions. Most runs have few, and an install has hundreds.
    fn moment(&mut self) -> u8 {
        let most = self.pick(&[0, 8, 24, 24, 255]);
        self.random.random_range(0..=most)
    }
}

pub fn script(seed: u64) -> Script {
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let dice = &mut Dice { random, start: Start::Bare, service: Service::Etcd, key: KeyName::Authorities };
    dice.service = dice.any_service();
    if dice.chance(94) {
        dice.start = dice.pick(&[Start::OneMaster, Start::ThreeMasters, Start::Grown]);
    }
    if seed % 7 == 4 {
        dice.start = Start::StaticPods;
    }
    let (mut acts, mut edits, mut faults, mistakes) =
        (dice.some_of(ACTS), dice.some_of(EDITS), dice.some_of(FAULTS), dice.some_of(MISTAKES));
    // A chart has something to lose only once an earlier step has installed it, so some scripts are all about one.
    if seed % 8 == 7 {
        edits = CHART_EDITS.to_vec();
        faults.push(|_| Fault::HelmDies);
    }
    if seed % 8 == 3 {
        edits.extend(DRIVER_EDITS);
    }
    if seed % 8 == 5 {
        acts.extend(WINDOW_ACTS);
        edits.push(|dice| Edit::ChangePool(dice.pick(&[Host::W1, Host::W2])));
    }
    if seed % 8 == 6 {
        edits.push(|dice| Edit::Vip(dice.pick(&[None, Some(100), Some(100), Some(101)])));
        acts.push(|dice| dice.pick(&[Act::Reboot, Act::Add(Host::M4), Act::StartMaintenance(Host::M1)]));
    }
    if seed % 8 == 1 {
        acts.extend(ROTATION_ACTS);
        let keys = [KeyName::EncryptionKey, KeyName::ServiceAccountKey, KeyName::EtcdAuthority, KeyName::Authorities];
        dice.key = dice.pick(&keys);
    }
    let [during, kills, naps, rivals, stale, errs] =
        [60, 40, 40, 50, 30, 30].map(|percent| if dice.chance(40) { percent } else { 0 });

    let run = |dice: &mut Dice| Run {
        act: dice.one_of(&acts),
        edit: dice.maybe(70, |dice| dice.one_of(&edits)),
        stale: dice.chance(stale),
        faults: (0..2).filter_map(|_| dice.maybe(during, |dice| (dice.moment(), dice.one_of(&faults)))).collect(),
        kill: dice.maybe(kills, Dice::moment),
        nap: dice.maybe(naps, |dice| dice.random.random_range(0..60)),
        // Two restores at once would each be owed nothing by the other, so the colleague gives none.
        rival: dice
            .maybe(rivals, |dice| (dice.pick(&[0, 1, 3, 70, 90]), dice.one_of(&acts)))
            .filter(|(_, act)| *act != Act::Restore),
    };
    let mut steps = if seed.is_multiple_of(3) { vec![Step::Edit(Edit::Hooks), Step::Pull] } else { Vec::new() };
    if seed % 8 == 6 {
        steps.extend([Step::Run(Run { edit: Some(Edit::Vip(Some(100))), ..Run::default() }), Step::Pull]);
    }
    for _ in 0..dice.pick(&[1, 2, 2, 3, 4]) {
        for _ in 0..dice.pick(&[0, 1, 2, 2]) {
            steps.push(Step::Fault(if dice.chance(errs) { dice.one_of(&mistakes) } else { dice.one_of(&faults) }));
        }
        steps.push(Step::Run(run(dice)));
        steps.extend(dice.maybe(30, |_| Step::Advice));
        steps.extend(dice.maybe(30, |_| Step::Fault(Fault::Calm)));
        steps.extend(dice.maybe(15, |dice| Step::Edit(dice.one_of(&edits))));
        steps.extend(dice.maybe(15, |_| Step::Pull));
    }
    Script { start: dice.start, steps }
}
