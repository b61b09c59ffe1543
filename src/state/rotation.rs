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
    /// In the stage `Wait`, the Unix time since which no master has used the old key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<i64>,
}

/// The stages, in their order. One begins only when every master has been seen to have finished the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Trust,
    Switch,
    /// A pause, which `--finish` ends. A key that only the masters use needs none.
    Wait,
    Drop,
}

impl Rotation {
    pub fn at(key: KeyName, stage: Stage) -> Self {
        Self { key, stage, since: None }
    }

    /// The rotation that is under way, from the keys and what the record says.
    pub fn of(keys: &Keys, recorded: Option<Self>) -> Option<Self> {
        let Some(spare) = &keys.rotated.spare else { return recorded.map(|it| Self::at(it.key, Stage::Drop)) };
        if spare.generation > keys.generation(spare.key) {
            return Some(Self::at(spare.key, Stage::Trust));
        }
        recorded
            .filter(|it| it.key == spare.key && it.stage == Stage::Wait)
            .or(Some(Self::at(spare.key, Stage::Switch)))
    }

    /// The stage's name and purpose, as a clause.
    pub fn describe(self) -> String {
        let stage = match self.stage {
            Stage::Trust => "`trust`, in which the masters learn to accept the new key",
            Stage::Switch => "`switch`, in which the masters begin to use the new key",
            Stage::Wait => "`wait`, in which tokens of the old key are still accepted",
            Stage::Drop => "`drop`, in which the masters forget the old key",
        };
        format!("the rotation of the {} is in the stage {stage}", self.key)
    }

    /// The command that goes on from this stage.
    pub fn command(self) -> String {
        format!("`kpush rotate {}{}`", self.key, if self.stage == Stage::Wait { " --finish" } else { "" })
    }
}
