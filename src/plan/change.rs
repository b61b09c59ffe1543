//! All that one playbook needs on one host, in the pieces that a turn is put together from.

use std::collections::BTreeSet;

use super::etcd::{self, Standing};
use super::step::{Action, Gate, HostAction, Step, Verb};
use super::units::{self, Owed};
use super::{Scene, Site, api, files, system};
use crate::compile::Desired;
use crate::error::Result;
use crate::names::{Blob, Digest};
use crate::observe::stamp::{Fingerprints, Generation, Stamp};
use crate::observe::{ETCD_BOOTSTRAP_PATH, KUBELET_JOINING_PATH};
use crate::playbook::{Ensure, Playbook, Service};

pub struct Change {
    pub playbook: Playbook,
    /// Notes on the host what is about to happen. In a shared turn, all of these come first.
    pub begin: Vec<Step>,
    pub work: Vec<Step>,
    pub gate: Option<Gate>,
    /// Runs once every gate of the turn has passed.
    pub seal: Vec<Step>,
    pub impact: Impact,
    /// The generation that an undo goes back to.
    pub good: Option<Generation>,
    /// The units that it starts, restarts, reloads or stops.
    pub touched: Vec<(Verb, String)>,
    /// What it needs in the host's store, each with its label.
    pub blobs: Vec<(Blob, String)>,
    /// The artifacts that it moves the host to.
    pub swaps: BTreeSet<String>,
    /// The playbook is no longer for this host.
    pub retires: bool,
    /// An earlier run began this and did not finish.
    pub resumes: bool,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// Nothing that runs is stopped.
    None,
    /// It stops something that runs but is not well.
    Broken,
    Serving,
}

/// Makes steps that all belong to one playbook.
pub fn stepper<A: Into<Action>>(playbook: &Playbook) -> impl Fn((A, String)) -> Step {
    |(action, reason)| Step::new(&playbook.name, playbook.phase, action, reason)
}

pub fn stamp(playbook: &Playbook, stamp: Option<Stamp>, reason: &str) -> (HostAction, String) {
    let playbook = playbook.name.clone();
    (HostAction::Stamp { playbook, stamp }, reason.to_owned())
}

/// Whether this is the playbook of a daemon that `HostAction::Purge` can empty.
pub fn holds_containers(playbook: &Playbook) -> bool {
    matches!(playbook.name.as_str(), "containerd" | "docker")
}

fn is_unit_file(path: &str) -> bool {
    path.contains("/systemd/system/")
}

/// The units whose files are among `changed`, provided that each is the playbook's own and had no file before.
fn only_new_units(site: &Site<'_>, playbook: &Playbook, changed: &BTreeSet<String>) -> Option<BTreeSet<String>> {
    let new_unit = |path: &String| {
        let name = path.strip_prefix("/etc/systemd/system/").filter(|_| !site.has(path))?;
        playbook.units.iter().map(|unit| &unit.name).find(|own| *own == name).cloned()
    };
    changed.iter().filter(|path| is_unit_file(path)).map(new_unit).collect()
}

impl Change {
    /// None when the host has all of `desired` and is well.
    pub fn converge(
        scene: &Scene<'_>,
        site: &Site<'_>,
        desired: &Desired,
        diffs: &mut files::Diffs,
    ) -> Result<Option<Self>> {
        let (playbook, state) = (&desired.playbook, site.state);
        let (mut new, old) = (desired.generation(), state.stamps.get(&playbook.name));
        let owned = old.map(|stamp| stamp.owns.clone()).unwrap_or_default();
        let pending = old.is_some_and(|stamp| stamp.pending);

        let files = files::compare(desired, state, diffs);
        let leftovers = Leftovers::of(&owned, site, &new);
        let mut changed = files.changed;
        changed.extend(leftovers.files.iter().chain(&leftovers.blocks).cloned());
        let is_etcd = playbook.ensures(Ensure::EtcdMember);
        let standing = if is_etcd { etcd::standing(scene, site) } else { Standing::Member };
        let admission = etcd::admission(scene, site, desired, standing)?;
        let owed = match standing {
            Standing::Founder | Standing::Joiner => units::afresh(desired),
            Standing::Member | Standing::Learner => units::compare(scene, site, desired, &changed),
        };
        let images: Vec<&(String, Blob)> =
            desired.images.iter().filter(|(key, _)| !owned.images.contains(*key)).map(|(_, image)| image).collect();
        if images.is_empty() {
            // What a bundle brought is still there for a run without it.
            new.images.clone_from(&owned.images);
        }

        let mut work = system::compare(playbook, site.member.host, state)?;
        work.extend(leftovers.actions(playbook, "the playbook no longer has it"));
        work.extend(files.actions);
        let joining = api::joining(scene, site, playbook);
        let first_start = match is_etcd {
            true => (!admission.before.is_empty() || site.has(ETCD_BOOTSTRAP_PATH)).then_some(ETCD_BOOTSTRAP_PATH),
            false => joining.is_some().then_some(KUBELET_JOINING_PATH),
        };
        work.extend(joining);
        if changed.iter().any(|path| is_unit_file(path)) || (pending && !owed.is_empty()) {
            let new_units = only_new_units(site, playbook, &changed).filter(|_| !pending);
            let action = new_units.map_or(HostAction::DaemonReload, HostAction::LoadUnits);
            work.push((action, "a unit file has changed".to_owned()));
        }
        work.extend(units::commands(playbook, state));
        work.extend(images.iter().map(|(label, blob)| {
            let (store, digest, label) = (site.member.host.runtime.image_store(), blob.digest.clone(), label.clone());
            (HostAction::LoadImage { store, digest, label }, "it has not been loaded".to_owned())
        }));
        work.extend(owed.iter().map(|owed| (HostAction::Unit(owed.verb, owed.unit.clone()), owed.reason.clone())));

        let mut touched: Vec<(Verb, String)> = leftovers.units.iter().map(|unit| (Verb::Stop, unit.clone())).collect();
        touched.extend(owed.iter().filter(|owed| owed.verb != Verb::Enable).map(|owed| (owed.verb, owed.unit.clone())));
        let impact = units::impact(scene, site, playbook, &touched);
        let gate = units::gate(scene, site, desired, &touched, impact, pending);
        let mut change = Self::empty(playbook, old, impact, touched);
        (change.gate, change.standing) = (gate, standing);
        if standing != Standing::Member {
            // What has no vote serves nobody, and has nothing to go back to.
            (change.impact, change.good, change.resumes) = (Impact::None, None, false);
        }

        let mut begin = Vec::new();
        let mut seal = Vec::from_iter(
            first_start.map(|path| (HostAction::Remove(path.to_owned()), "it was only for the first start".to_owned())),
        );
        let acts = !changed.is_empty() || !change.touched.is_empty() || !images.is_empty();
        if acts {
            let foreign = |path: &&String| {
                !owned.files.contains(*path) && !new.blocks.contains(*path) && site.has(path) && !site.stamped(path)
            };
            let originals: BTreeSet<String> = changed.iter().filter(foreign).cloned().collect();
            if !originals.is_empty() {
                begin.push((HostAction::Preserve(originals), "it was there before kpush".to_owned()));
            }
            begin.push(stamp(
                playbook,
                Some(Stamp::pending(owing(&owned, &new, &owed), change.good.clone())),
                "what is about to change",
            ));
            if change.gate.is_some() {
                work.push(stamp(
                    playbook,
                    Some(Stamp::pending(new.clone(), change.good.clone())),
                    "only the gate is left",
                ));
            }
        }
        if acts || pending || owned != new {
            seal.push(stamp(playbook, Some(Stamp::proven(new)), "the host has this generation"));
        }
        if work.is_empty() && seal.is_empty() && change.gate.is_none() && standing == Standing::Member {
            return Ok(None);
        }

        let installed = desired.programs.iter().filter(|program| changed.contains(&program.path));
        change.blobs = installed.map(|program| (program.blob.clone(), program.label.clone())).collect();
        change.blobs.extend(images.iter().map(|(label, blob)| (blob.clone(), label.clone())));
        let stale = owed.iter().any(|owed| owed.stale_program);
        let unproven = |digest: &Digest| change.good.as_ref().is_some_and(|good| !good.programs.contains(digest));
        let swapped = desired
            .programs
            .iter()
            .filter(|program| stale || unproven(&program.blob.digest) || changed.contains(&program.path));
        change.swaps = swapped.map(|program| program.artifact.clone()).collect();
        let mut change = change.with_steps(changed, begin, work, seal);
        change.work.splice(0..0, admission.before.into_iter().map(stepper(playbook)));
        change.work.extend(admission.after.into_iter().map(stepper(playbook)));
        Ok(Some(change))
    }

    /// Removes all that a stamp owns.
    pub fn retire(scene: &Scene<'_>, site: &Site<'_>, playbook: &Playbook, old: &Stamp) -> Self {
        let leftovers = Leftovers::of(&old.owns, site, &Generation::default());
        let touched: Vec<(Verb, String)> = leftovers.units.iter().map(|unit| (Verb::Stop, unit.clone())).collect();
        let mut change = Self::empty(playbook, Some(old), units::impact(scene, site, playbook, &touched), touched);
        change.retires = true;

        let mut owing = old.owns.clone();
        owing.units.values_mut().for_each(|fingerprints| *fingerprints = Fingerprints::default());
        let begin = vec![stamp(playbook, Some(Stamp::pending(owing, change.good.clone())), "what is about to change")];
        let mut work = Vec::new();
        if holds_containers(playbook) {
            work.push((
                HostAction::Purge(playbook.name.clone()),
                "nothing else would stop the kubelet's containers in it".to_owned(),
            ));
        }
        work.extend(leftovers.actions(playbook, "this host no longer has the playbook"));
        if leftovers.files.iter().any(|path| is_unit_file(path)) {
            work.push((HostAction::DaemonReload, "a unit file has gone".to_owned()));
        }
        let seal = vec![stamp(playbook, None, "nothing of the playbook is left")];
        change.with_steps(&leftovers.files | &leftovers.blocks, begin, work, seal)
    }

    pub fn retires_balancer(&self) -> bool {
        self.retires && self.playbook.gate.check == Some(Service::Balancer)
    }

    fn empty(playbook: &Playbook, old: Option<&Stamp>, impact: Impact, touched: Vec<(Verb, String)>) -> Self {
        Self {
            playbook: playbook.clone(),
            begin: Vec::new(),
            work: Vec::new(),
            gate: None,
            seal: Vec::new(),
            impact,
            good: old.and_then(Stamp::good).cloned(),
            touched,
            blobs: Vec::new(),
            swaps: BTreeSet::new(),
            retires: false,
            resumes: old.is_some_and(|stamp| stamp.pending && stamp.last_good.is_some()),
            standing: Standing::Member,
        }
    }

    fn with_steps(
        mut self,
        changed: BTreeSet<String>,
        mut begin: Vec<(HostAction, String)>,
        work: Vec<(HostAction, String)>,
        seal: Vec<(HostAction, String)>,
    ) -> Self {
        if !begin.is_empty() {
            let keep = HostAction::Keep { playbook: self.playbook.name.clone(), paths: changed, afresh: !self.resumes };
            begin.insert(0, (keep, "what an undo would put back".to_owned()));
        }
        let steps = |actions: Vec<(HostAction, String)>| actions.into_iter().map(stepper(&self.playbook)).collect();
        (self.begin, self.work, self.seal) = (steps(begin), steps(work), steps(seal));
        self
    }
}

/// Owns the paths and units of both generations, and has no fingerprint where a restart or reload is owed.
fn owing(old: &Generation, new: &Generation, owed: &[Owed]) -> Generation {
    let mut both = old.clone();
    both.files.extend(new.files.iter().cloned());
    both.blocks.extend(new.blocks.iter().cloned());
    for owed in owed {
        let fingerprints = both.units.entry(owed.unit.clone()).or_default();
        match owed.verb {
            Verb::Start | Verb::Restart => fingerprints.restart = None,
            Verb::Reload => fingerprints.reload = None,
            Verb::Enable | Verb::Stop => {}
        }
    }
    both
}

/// What a stamp owns and no playbook wants any more.
struct Leftovers {
    units: BTreeSet<String>,
    files: BTreeSet<String>,
    blocks: BTreeSet<String>,
}

impl Leftovers {
    fn of(owned: &Generation, site: &Site<'_>, new: &Generation) -> Self {
        let unwanted = |thing: &&String| !site.claims(thing);
        Self {
            units: owned.units.keys().filter(unwanted).cloned().collect(),
            files: owned.files.iter().filter(unwanted).cloned().collect(),
            blocks: &owned.blocks - &new.blocks,
        }
    }

    fn actions(&self, playbook: &Playbook, reason: &str) -> Vec<(HostAction, String)> {
        let stops = self.units.iter().map(|unit| HostAction::Unit(Verb::Stop, unit.clone()));
        let blocks = self.blocks.iter().map(|path| HostAction::Block {
            path: path.clone(),
            playbook: playbook.name.clone(),
            content: None,
            diff: None,
        });
        let actions = stops.chain(self.files.iter().cloned().map(HostAction::Remove)).chain(blocks);
        actions.map(|action| (action, reason.to_owned())).collect()
    }
}
