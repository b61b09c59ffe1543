//! Gives a run the secrets that only masters and backups have: encryption keys, and a restore's tokens.

use std::collections::BTreeMap;

use crate::compile::Materials;
use crate::error::Result;
use crate::inventory::Role;
use crate::plan::Seed;
use crate::settle::Member;
use crate::settle::carried::Carried;
use crate::settle::encryption::{self, FILE, PATH};
use crate::settle::memory::Memory;

/// What the restore that this run begins or finishes brings with it.
pub(super) fn carried(seed: Option<&Seed>, memory: &Memory, members: &[Member<'_>]) -> Result<Option<Carried>> {
    if let Some(seed) = seed {
        return Ok(Some(seed.carried.clone()));
    }
    let restoring = memory.record.as_ref().is_some_and(|record| record.restoring.is_some());
    let masters = members.iter().filter(|member| restoring && member.host.role == Role::Master);
    let mut current = masters.filter_map(|member| member.state).filter(|state| !memory.supersedes(state));
    current.find_map(|state| Carried::on(state).transpose()).transpose()
}

/// Replaces the `encryption.yaml` that kpush makes wherever that would drop a key.
pub(super) fn keep_keys<'a>(
    hosts: impl Iterator<Item = &'a Member<'a>>,
    memory: &Memory,
    carried: Option<&Carried>,
    materials: &mut Materials,
) -> Result<()> {
    let masters = hosts.filter(|member| member.host.role == Role::Master);
    // A master that was left out of a restore has the keys of other data, and its own backup keeps them.
    let found: BTreeMap<_, _> = masters
        .filter_map(|member| Some((&member.name, member.state?)))
        .filter(|(_, state)| carried.is_some() || !memory.supersedes(state))
        .filter_map(|(name, state)| Some((name, state.text(PATH)?)))
        .collect();
    for (name, files) in materials {
        if let Some(file) = files.get_mut(FILE) {
            file.text = encryption::settle(name, &file.text, &found, carried)?;
        }
    }
    Ok(())
}
