//! A restore is an ordinary run, planned from the backup's memory and from masters that are about to be stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use time::OffsetDateTime;

use super::archive::{Backup, taken_at};
use super::{Options, Project, Survey};
use crate::error::{Error, Result};
use crate::inventory::{Host, Role};
use crate::observe::health::Check;
use crate::plan::{Drain, Flag, Intent, Seed};
use crate::playbook::release::Release;
use crate::settle::epoch;
use crate::settle::history::{self, Side};
use crate::settle::memory::{Memory, record_on};

/// Far more than a cluster writes, so that the revision passes those of the lost history and of earlier restores.
const BUMP: u64 = 1_000_000_000;
const BUMP_A_SECOND: u64 = 10_000;

/// The options of `restore`. There is no API to drain through when its plan is made.
pub fn options(backup: Arc<Backup>) -> Options {
    Options { backup: Some(backup), drain: Drain::Skip, ..Options::default() }
}

/// Gives `survey` the epoch that the run is for. Returns the snapshot, if that epoch begins with this run.
pub(super) fn enter_epoch(
    project: &Project,
    survey: &mut Survey,
    options: &Options,
    now: OffsetDateTime,
) -> Result<Option<Seed>> {
    let inventory = &project.inventory;
    let mut seed = None;
    match options.backup.as_deref() {
        Some(backup) => match epoch::under_way(&survey.memory, &survey.states, &backup.snapshot.digest) {
            Some(record) => survey.memory.record = Some(record),
            None => seed = Some(begin(project, survey, options, backup, now)?),
        },
        None => follow_one_history(project, survey, options)?,
    }
    let checks = [Check::Etcd, Check::api_server(&Release::of(&inventory.cluster.kubernetes))];
    let masters =
        inventory.hosts.iter().zip(&mut survey.states).enumerate().filter(|(_, (host, _))| host.role == Role::Master);
    for (index, state) in masters.filter_map(|(index, (_, state))| Some((index, state.as_mut()?))) {
        if seed.is_some() || survey.memory.supersedes(state) || survey.memory.given_up.contains_key(&index) {
            epoch::foresee_stop(state, checks.clone());
        }
    }
    Ok(seed)
}

/// Where the masters disagree, makes `survey` go by the side that the operator keeps, or else refuses.
fn follow_one_history(project: &Project, survey: &mut Survey, options: &Options) -> Result<()> {
    epoch::check(&survey.memory, &survey.sides)?;
    let newcomers = if options.intent == Intent::Add { options.newcomers.clone() } else { BTreeSet::new() };
    let is_discarded = |name: &str| options.permits.has(Flag::Discard, name);
    let Some((kept, given_up)) = history::choose(&survey.sides, is_discarded, &newcomers)? else { return Ok(()) };
    let mut memory = Memory::gather(&project.inventory, &survey.states, kept.epoch)?;
    memory.given_up = masters_of(&given_up);
    memory.discarded_epochs.extend(given_up.iter().map(|side| side.epoch).filter(|epoch| *epoch > kept.epoch));
    // The newest record may be of a side that is given up. It knows the hosts best, and nothing of the data that stays.
    let own = kept.hosts.keys().filter_map(|index| record_on(survey.states[*index].as_ref()?).ok()?);
    if let Some((record, own)) = memory.record.as_mut().zip(own.max_by_key(|record| record.revision)) {
        let newest = record.clone();
        epoch::take_data_versions(record, &own);
        record.history.absorb(&own.history);
        record.revision += u64::from(*record != newest);
    }
    survey.memory = memory;
    Ok(())
}

/// Each master of these sides, by its place in the inventory, with all the names of its side.
fn masters_of(sides: &[&Side]) -> BTreeMap<usize, Vec<String>> {
    let masters = sides.iter().flat_map(|side| side.hosts.keys().map(move |index| (*index, side)));
    masters.map(|(index, side)| (index, side.hosts.values().cloned().collect())).collect()
}

fn begin(
    project: &Project,
    survey: &mut Survey,
    options: &Options,
    backup: &Backup,
    now: OffsetDateTime,
) -> Result<Seed> {
    let (inventory, live) = (&project.inventory, &survey.memory);
    let silent =
        survey.silent.iter().map(|(place, _)| &inventory.hosts[*place]).filter(|host| host.role == Role::Master);
    let silent: Vec<String> = silent.map(Host::label).collect();
    if !silent.is_empty() {
        let error =
            Error::failed(format!("a restore needs every listed master, and {} did not answer", silent.join(", ")));
        return Err(survey.with_causes(error.help("list only the masters that the restored cluster is to have")));
    }
    let ids = live.keys.iter().map(|keys| &keys.id).chain(live.record.iter().map(|record| &record.id));
    if let Some(id) = ids.into_iter().find(|id| **id != backup.keys.id) {
        return Err(Error::failed("the masters belong to another cluster than the backup")
            .evidence(format!(
                "the masters have id {id}\nthe backup, of {}, has id {}",
                backup.manifest.cluster, backup.keys.id
            ))
            .help("check the file and the inventory; to restore onto these hosts, wipe them first"));
    }
    let saved = (&backup.keys, &backup.record, &backup.snapshot.digest);
    let mut record = epoch::begin(inventory, &survey.states, live.record.as_ref(), saved, &options.consent, now)?;
    let age = now.unix_timestamp().unsigned_abs().saturating_sub(taken_at(&backup.manifest).unwrap_or(u64::MAX));
    // Clients have also seen what the restores since the backup added, as when this one undoes the last.
    let bump = BUMP + age * BUMP_A_SECOND + record.raised.saturating_sub(backup.record.raised);
    record.raised = backup.record.raised + bump;
    // Where the masters disagree, no one backup undoes the restore, so each side keeps its own.
    let given_up = masters_of(&history::rivals(&survey.sides));
    if let Some(restoring) = record.restoring.as_mut().filter(|_| !given_up.is_empty()) {
        restoring.kept = None;
    }
    survey.memory = Memory { record: Some(record), keys: Some(backup.keys.clone()), given_up, ..Memory::default() };

    Ok(Seed {
        source: backup.source.clone(),
        blob: backup.snapshot.clone(),
        taken: backup.manifest.taken.clone(),
        bump,
        carried: backup.carried.clone(),
    })
}
