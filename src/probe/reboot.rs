//! What a host remembers of the last `kpush reboot` that reached it, so that a rerun goes on from there.

use serde::{Deserialize, Serialize};

use super::{HostState, read_stored};
use crate::error::Result;
use crate::names::Digest;

pub const PATH: &str = "/var/lib/kpush/reboot.json";
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub format: u32,
    pub round: Round,
    /// The host's boot id when its turn came.
    pub boot: String,
    pub stage: Stage,
}

/// One `kpush reboot`, with the reruns that finish it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    /// Higher than that of any round before it.
    pub number: u64,
    /// In seconds since the epoch.
    pub began: i64,
    /// Of the command, the limit and the condition.
    pub request: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// It is drained, and any command has run.
    Prepared,
    Done,
    /// So is every other host. One host's word for this is enough.
    Closed,
}

impl Mark {
    pub fn on(state: &HostState) -> Result<Option<Self>> {
        state.content(PATH).map(|bytes| read_stored(PATH, bytes, FORMAT)).transpose()
    }
}
