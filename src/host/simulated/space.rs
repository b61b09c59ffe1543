//! Simulates the room that etcd takes, as space.sh changes it.

use std::collections::BTreeMap;

use super::{Machine, World};
use crate::error::{Error, Result};
use crate::plan::SpaceAction;
use crate::probe::cluster::SPACE_ALARM;
use crate::probe::etcd::Space;
use crate::probe::health::Check;

const DEFAULT_QUOTA: u64 = 2 << 30;

/// The bytes in etcd's databases. The members share their data and its history, and each has its own free pages.
#[derive(Clone, Default)]
pub struct Databases {
    pub data: u64,
    pub history: u64,
    /// Each member's free bytes, by hostname.
    pub free: BTreeMap<String, u64>,
}

impl World {
    /// What the machine's member reports, with the quota that it was started with. None if it does not answer.
    pub(super) fn space_on(&self, machine: &Machine) -> Option<Space> {
        let process = machine.process("etcd.service").filter(|process| process.answers(self.now))?;
        let flag = process.unit_text.split_whitespace().find_map(|word| word.strip_prefix("--quota-backend-bytes="));
        let in_use_bytes = self.databases.data + self.databases.history;
        Some(Space {
            size_bytes: in_use_bytes + self.databases.free.get(&machine.facts.hostname).unwrap_or(&0),
            in_use_bytes,
            quota_bytes: flag.map_or(Some(DEFAULT_QUOTA), |bytes| bytes.parse().ok()),
        })
    }

    pub(super) fn change_space(&mut self, address: &str, action: SpaceAction) -> Result<()> {
        let refuse = |why: &str| Err(Error::failed("exit status 1").evidence(why));
        let machine = &self.machines[address];
        let Some(space) = self.space_on(machine).filter(|_| self.passes(machine, &Check::Etcd)) else {
            return refuse("context deadline exceeded");
        };
        match action {
            SpaceAction::Compact => {
                let history = std::mem::take(&mut self.databases.history);
                for member in &self.etcd.members {
                    *self.databases.free.entry(member.clone()).or_default() += history;
                }
            }
            SpaceAction::Defragment => {
                self.databases.free.remove(&machine.facts.hostname);
            }
            SpaceAction::Verify if space.quota_bytes.is_some_and(|quota| space.size_bytes >= quota) => {
                return refuse("raise quota-backend-bytes");
            }
            SpaceAction::Verify => {}
            SpaceAction::Disarm if self.faults.etcd_alarms.iter().any(|alarm| alarm != SPACE_ALARM) => {
                return refuse("etcd has another alarm");
            }
            SpaceAction::Disarm => self.faults.etcd_alarms.clear(),
        }
        Ok(())
    }
}
