//! Works out the change that gives a host what one playbook wants. The playbook's stamp is marked pending before any file
//! is written, so that a later run can finish or undo the change.

use std::collections::BTreeSet;

use super::change::{Change, Handover, Impact, is_unit_file, stamp, stepper};
use super::leftovers::Leftovers;
use super::units::{self, Owed};
use super::{accounts, commands, disruption, files, nodes, system};
use crate::error::Result;
use crate::names::{Blob, Digest};
use crate::plan::etcd::{self, EtcdStatus};
use crate::plan::rollout::duty::{self, Duties, Duty};
use crate::plan::{ClusterView, HostAction, Intent, RunOptions, Shell, TargetHost, Verb, pods, vip};
use crate::playbook::pods::is_pod;
use crate::playbook::{Disruption, Ensure, Origin, Playbook};
use crate::probe::stamp::{Contents, Stamp};
use crate::probe::{ETCD_BOOTSTRAP_PATH, KUBELET_JOINING_PATH};
use crate::render::{Desired, Form};

impl Change {
    /// The change that gives the host `desired`, or None if the host has all of it and is healthy.
    pub fn converge(
        cluster: &ClusterView<'_>,
        run: &RunOptions<'_>,
        target: &TargetHost<'_>,
        desired: &Desired,
        diffs: &mut files::Diffs,
    ) -> Result<Option<Self>> {
        let (playbook, state) = (&desired.playbook, target.state);
        let (mut new, old) = (desired.contents(), state.stamps.get(&playbook.name));
        let owned = old.map(|stamp| stamp.owns.clone()).unwrap_or_default();
        let pending = old.is_some_and(|stamp| stamp.pending);

        let files = files::compare(desired, state, diffs)?;
        // A path that must be absent becomes the playbook's only once it has deleted something there.
        let absent = desired.files.iter().filter(|file| file.form == Form::Absent).map(|file| &file.path);
        new.files.extend(absent.filter(|path| files.changed.contains(*path) || target.stamped(path)).cloned());
        let made = accounts::compare(playbook, target, &owned, &mut new).map_err(|error| error.at(&playbook.name))?;
        let droppable = if run.only_keys { &Contents::default() } else { &owned };
        if run.only_keys {
            new.files.extend(owned.files.iter().cloned());
            new.blocks.extend(owned.blocks.iter().cloned());
            new.masked.extend(owned.masked.iter().cloned());
            new.units = owned.units.clone().into_iter().chain(new.units).collect();
            accounts::absorb(&mut new, &owned);
        }
        let unclaimed = accounts::unclaimed(droppable, target);
        let leftovers = Leftovers::of(droppable, target, &new);
        let mut changed = files.changed;
        changed.extend(leftovers.files.iter().chain(&leftovers.blocks).cloned());
        let is_etcd = playbook.ensures(Ensure::EtcdMember);
        let etcd_status = if is_etcd { etcd::etcd_status(cluster, target) } else { EtcdStatus::Member };
        if is_etcd {
            etcd::check_quota(target, desired)?;
        }
        let admission = etcd::admission(cluster, run, target, desired, etcd_status)?;
        let mut owed = match etcd_status {
            EtcdStatus::Founder | EtcdStatus::Joiner => units::afresh(desired),
            EtcdStatus::Member | EtcdStatus::Learner => units::compare(cluster, target, desired, &changed),
        };
        // A pod starts at boot for as long as it is started.
        owed.retain(|owed| owed.verb != Verb::Enable || !is_pod(&owed.unit));
        if vip::takes_certificate_live(cluster, run, (target, desired), &changed) {
            owed.retain(|owed| owed.verb != Verb::Restart || owed.stale_program);
        }
        let images: Vec<&(String, Blob)> =
            desired.images.iter().filter(|(key, _)| !owned.images.contains(*key)).map(|(_, image)| image).collect();
        if images.is_empty() {
            // Keep the loaded images in the stamp: those from a bundle are still there in a run without the bundle.
            new.images.clone_from(&owned.images);
        }

        // A renewal skips commands, since they need room in a budget and new certificates must not wait for that.
        let renews = run.intent == Intent::Renew;
        let mut commands = commands::due(desired, &owned, &changed);
        commands.extend(commands::for_removed(&owned, &(&leftovers.files | &leftovers.blocks), &commands));
        if renews {
            (commands, new.triggers) = (Vec::new(), owned.triggers.clone());
        }
        let (packages, old_packages) = (system::packages(playbook, state)?, system::replaced_packages(playbook, state));
        let masking = Vec::from_iter(playbook.masked.iter().filter(|unit| !state.health.unit(unit).is_down()));
        let mut touched = leftovers.touched();
        touched.extend(masking.iter().map(|unit| (Verb::Stop, (*unit).clone())));
        touched.extend(owed.iter().filter(|owed| owed.verb != Verb::Enable).map(|owed| (owed.verb, owed.unit.clone())));
        let is_felt = !changed.is_empty()
            || !commands.is_empty()
            || packages.is_some()
            || owned.owes_reboot
            || (playbook.disrupts == Some(Disruption::Drain) && touched.iter().any(|(verb, _)| *verb != Verb::Start));
        let disruption = playbook.disrupts.filter(|_| is_felt && !renews);
        let reboots = disruption == Some(Disruption::Reboot);

        let (mut work, mut after_reboot) = (Vec::from_iter(packages), Vec::new());
        if reboots { &mut after_reboot } else { &mut work }.extend(system::kernel(playbook, target.member.host, state));
        let makes = !made.is_empty();
        work.extend(made);
        work.extend(leftovers.actions(playbook, "the playbook no longer has it"));
        work.extend(masking.iter().map(|it| (HostAction::Unit(Verb::Stop, (*it).clone()), "it is masked".to_owned())));
        work.extend(files.actions);
        let joining = nodes::joining(cluster, target, playbook);
        let first_start = match is_etcd {
            true => (!admission.before.is_empty() || target.has(ETCD_BOOTSTRAP_PATH)).then_some(ETCD_BOOTSTRAP_PATH),
            false => joining.is_some().then_some(KUBELET_JOINING_PATH),
        };
        work.extend(joining);
        if changed.iter().any(|path| is_unit_file(path)) || (pending && (!owed.is_empty() || !owned.masked.is_empty()))
        {
            let new_units = only_new_units(target, playbook, &changed).filter(|_| !pending);
            let action = new_units.map_or(HostAction::DaemonReload, HostAction::LoadUnits);
            work.push((action, "a unit file has changed".to_owned()));
        }
        work.extend(leftovers.give_back());
        // A pending stamp may mean that an earlier run stopped after a command, so the host's gates are still owed. A
        // package's scripts may restart anything too, as its version changes.
        let commanded =
            !commands.is_empty() || old_packages.is_some() || (pending && !renews && !playbook.commands.is_empty());
        let mut owing = owing(&owned, &new, &owed, &commands);
        owing.owes_reboot = reboots;
        work.extend(commands.into_iter().map(|(shell, reason)| (HostAction::Run(shell), reason)));
        work.extend(images.iter().map(|(label, blob)| {
            let (store, digest, label) = (target.member.host.runtime.image_store(), blob.digest.clone(), label.clone());
            (HostAction::LoadImage { store, digest, label }, "it has not been loaded".to_owned())
        }));
        for Owed { verb, unit, reason, .. } in owed.iter().filter(|owed| !reboots || owed.verb != Verb::Reload) {
            let actions = if reboots && *verb != Verb::Enable { &mut after_reboot } else { &mut work };
            actions.push((HostAction::Unit(*verb, unit.clone()), reason.clone()));
        }

        let mut change = Self::empty(cluster, target, playbook, touched);
        disruption.into_iter().for_each(|disruption| change.disrupt(cluster, target, disruption));
        change.gate = units::gate(cluster, target, desired, &change.touched, change.impact, pending || reboots);
        change.etcd_status = etcd_status;
        if commanded {
            change.expose(duty::of_host(cluster, target), Duty::Node.is_served(cluster, target) || !target.is_node());
        }
        if etcd_status != EtcdStatus::Member {
            // An etcd member without a vote serves nobody, and has no good state for an undo to return to.
            (change.impact, change.good, change.resumes) = (Impact::None, None, false);
            (change.stops, change.exposed) = (false, Duties::new());
        }
        change.adopt(target, &owned, &new);
        let taken_on: BTreeSet<String> =
            new.units.keys().chain(&new.masked).filter(|unit| !target.runs_for_kpush(unit)).cloned().collect();
        change.plan_undo(&owing, &changed, old_packages);

        let mut begin = Vec::new();
        let mut seal = Vec::from_iter(
            first_start.map(|path| (HostAction::Remove(path.to_owned()), "it was only for the first start".to_owned())),
        );
        // Users and directories go last, when nothing can use them or need them for an undo any more.
        let released = accounts::back_to(&unclaimed, &Contents::default(), true);
        seal.extend(released.into_iter().map(|action| (action, "the playbook no longer has it".to_owned())));
        let originals = originals(target, playbook, &new, &changed);
        let takes_on = !originals.is_empty() || !taken_on.is_empty();
        let acts = !changed.is_empty()
            || !change.touched.is_empty()
            || !images.is_empty()
            || !change.exposed.is_empty()
            || commanded
            || makes
            || disruption.is_some()
            || takes_on;
        if acts {
            if !originals.is_empty() {
                begin.push((HostAction::Preserve(originals), "it was there before kpush".to_owned()));
            }
            let note =
                |owns: Contents, reason| stamp(playbook, Some(Stamp::pending(owns, change.good.clone())), reason);
            begin.push(note(owing.clone(), "what is about to change"));
            if reboots {
                let rebooted = Contents { owes_reboot: false, triggers: new.triggers.clone(), ..owing.clone() };
                after_reboot.insert(0, note(rebooted, "it has rebooted"));
            }
            if change.gate.is_some() {
                let mut ungated = new.clone();
                accounts::absorb(&mut ungated, &owing);
                if reboots { &mut after_reboot } else { &mut work }.push(note(ungated, "only the gate is left"));
            }
        }
        if acts || pending || owned != new {
            seal.push(stamp(playbook, Some(Stamp::proven(new)), "the host is up to date"));
        }
        if work.is_empty() && seal.is_empty() && change.gate.is_none() && etcd_status == EtcdStatus::Member {
            return Ok(None);
        }

        change.note_artifacts(desired, &changed, &images, &owed);
        change.note_image(target, desired);
        change.expect_new_pods(cluster, target);
        let mut change = change.with_steps(target, changed, taken_on, begin, work, seal);
        if reboots {
            let mut steps = disruption::reboot_steps(cluster, target, playbook);
            // The note of the reboot goes ahead of the gates, which may take long.
            let mut after = after_reboot.into_iter().map(stepper(playbook));
            steps.splice(1..1, after.next());
            change.work.extend(steps.into_iter().chain(after));
        }
        change.work.splice(0..0, admission.before.into_iter().map(stepper(playbook)));
        change.work.extend(admission.after.into_iter().map(stepper(playbook)));
        if etcd_status == EtcdStatus::Founder && run.restore.is_none() {
            change.work.extend(pods::after_founding(cluster, target, playbook));
        }
        Ok(Some(change))
    }

    /// Notes the blocks and the units that are new since the playbook last passed its gate, which an undo gives back.
    fn adopt(&mut self, target: &TargetHost<'_>, owned: &Contents, new: &Contents) {
        self.blocks.extend(new.blocks.difference(&owned.files).cloned());
        self.blocks.retain(|path| !new.files.contains(path));
        let is_adopted = |unit: &&String| {
            let others = target
                .state
                .stamps
                .iter()
                .filter(|(name, _)| **name != self.playbook.name)
                .map(|(_, stamp)| &stamp.owns);
            others.chain(&self.good).all(|owns| !owns.units.contains_key(*unit))
        };
        self.adopted = new.units.keys().filter(is_adopted).map(|unit| Handover::new(unit, new)).collect();
        let is_newly_masked = |unit: &&String| self.good.as_ref().is_none_or(|good| !good.masked.contains(*unit));
        self.adopted.extend(new.masked.iter().filter(is_newly_masked).map(|unit| Handover::new(unit, new)));
    }

    /// Notes the artifacts that the change needs in the store, and those of which the host gets a new build.
    fn note_artifacts(
        &mut self,
        desired: &Desired,
        changed: &BTreeSet<String>,
        images: &[&(String, Blob)],
        owed: &[Owed],
    ) {
        let installed = desired.programs.iter().filter(|program| changed.contains(&program.path));
        self.blobs = installed.map(|program| (program.blob.clone(), program.label.clone())).collect();
        self.blobs.extend(images.iter().map(|(label, blob)| (blob.clone(), label.clone())));
        let stale = owed.iter().any(|owed| owed.stale_program);
        let unproven = |digest: &Digest| self.good.as_ref().is_some_and(|good| !good.programs.contains(digest));
        let swapped = desired
            .programs
            .iter()
            .filter(|program| stale || unproven(&program.blob.digest) || changed.contains(&program.path));
        self.swaps = swapped.map(|program| program.artifact.clone()).collect();
    }
}

/// The files that were on the host before kpush, and that the playbook now takes over.
fn originals(
    target: &TargetHost<'_>,
    playbook: &Playbook,
    new: &Contents,
    changed: &BTreeSet<String>,
) -> BTreeSet<String> {
    let exists = |path: &String| target.has(path) || target.state.links.contains_key(path);
    let foreign = |path: &&String| new.files.contains(*path) && exists(path) && !target.stamped(path);
    // A user's playbook preserves an existing file even if its content is right already, since the file is the
    // host's own and may be a link.
    let overlaid = if playbook.origin == Origin::User { &new.files } else { changed };
    overlaid.iter().filter(foreign).cloned().collect()
}

/// The units whose files are among `changed`, if every one is the playbook's own and had no file before. Otherwise
/// None, which means that systemd needs a full daemon-reload.
fn only_new_units(
    target: &TargetHost<'_>,
    playbook: &Playbook,
    changed: &BTreeSet<String>,
) -> Option<BTreeSet<String>> {
    let new_unit = |path: &String| {
        let name = path.strip_prefix("/etc/systemd/system/").filter(|_| !target.has(path))?;
        playbook.units.iter().map(|unit| &unit.name).find(|own| *own == name).cloned()
    };
    changed.iter().filter(|path| is_unit_file(path)).map(new_unit).collect()
}

/// The contents of a stamp while its change is under way. They own the files and blocks of both `old` and `new`, and
/// have no fingerprint for a unit that owes a restart or a reload, or for a command that is due.
fn owing(old: &Contents, new: &Contents, owed: &[Owed], commands: &[(Shell, String)]) -> Contents {
    let mut both = old.clone();
    both.files.extend(new.files.iter().cloned());
    both.blocks.extend(new.blocks.iter().cloned());
    both.masked.extend(new.masked.iter().cloned());
    both.disrupts = both.disrupts.max(new.disrupts);
    accounts::absorb(&mut both, new);
    for (command, trigger) in new.triggers.iter().filter(|(it, _)| commands.iter().any(|(due, _)| due.command == **it))
    {
        let known = both.triggers.entry(command.clone()).or_insert_with(|| trigger.clone());
        known.paths.extend(trigger.paths.iter().cloned());
        known.inputs = None;
    }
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
