//! The stage of a rotation, as the record has it. A master gets its keys before its record, so where a killed run has
//! left the two apart, the keys decide.

use serde::{Deserialize, Serialize};

use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName;

/// A rotation that has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    pub key: KeyName,
    pub stage: Stage,
    /// In the stage `Wait`, the Unix time at which it began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<i64>,
}

/// The stages. One begins only when every host has been seen to have finished the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Trust,
    Switch,
    /// A pause, which `--finish` ends. An authority's comes before `Switch`, while clients learn to trust the new one. The
    /// signing key's comes after it, while old tokens run out. The encryption key needs none.
    Wait,
    Drop,
}

impl Rotation {
    pub fn at(key: KeyName, stage: Stage) -> Self {
        Self { key, stage, since: None }
    }

    /// The rotation that is under way, from the keys and what the record says.
    pub fn of(keys: &Keys, recorded: Option<Self>) -> Option<Self> {
        let spares = &keys.rotated.spares;
        let Some((first, spare)) = spares.first_key_value() else {
            return recorded.map(|it| Self::at(it.key, Stage::Drop));
        };
        let (key, since) = (if spares.len() > 1 { KeyName::Authorities } else { *first }, keys.rotated.trusted_since);
        if spare.generation > keys.generation(*first) {
            return Some(Self { key, stage: if since.is_some() { Stage::Wait } else { Stage::Trust }, since });
        }
        let waits = |it: &Self| it.key == key && it.stage == Stage::Wait && !key.is_authority();
        recorded.filter(waits).or(Some(Self::at(key, Stage::Switch)))
    }

    /// The stage's name and purpose, as a clause.
    pub fn describe(self) -> String {
        let stage = match (self.stage, self.key.is_authority()) {
            (Stage::Trust, false) => "`trust`, in which the masters learn to accept the new key",
            (Stage::Trust, true) => "`trust`, in which the hosts learn to trust the new authority",
            (Stage::Switch, false) => "`switch`, in which the masters begin to use the new key",
            (Stage::Switch, true) => "`switch`, in which the hosts get certificates from the new authority",
            (Stage::Wait, false) => "`wait`, in which tokens of the old key are still accepted",
            (Stage::Wait, true) => "`wait`, in which the hosts trust both the old and the new authority",
            (Stage::Drop, false) => "`drop`, in which the masters forget the old key",
            (Stage::Drop, true) => "`drop`, in which the hosts stop trusting the old authority",
        };
        format!("the rotation of the {} is in the stage {stage}", self.key)
    }

    /// The command that goes on from this stage.
    pub fn command(self) -> String {
        let is_past_pause = match self.stage {
            Stage::Trust => false,
            Stage::Switch => self.key.is_authority(),
            Stage::Wait => true,
            Stage::Drop => self.key != KeyName::EncryptionKey,
        };
        format!("`kpush rotate {}{}`", self.key.arguments(), if is_past_pause { " --finish" } else { "" })
    }
}
