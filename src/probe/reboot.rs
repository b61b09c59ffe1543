//! The file in which a host notes the last `kpush reboot` that reached it, so that a rerun goes on from there.

use serde::{Deserialize, Serialize};

use super::{HostState, read_stored};
use crate::error::Result;
use crate::names::Digest;

pub const PATH: &str = "/var/lib/kpush/reboot.json";
pub const FORMAT: u32 = 1;

/// How far one host has got in a round of reboots.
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
    /// The round's number, which is higher than that of any round before it.
    pub number: u64,
    /// When the round began, in seconds since 1970.
    pub began: i64,
    /// A digest of what was asked for: the command, the limit and the condition.
    pub request: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// The host is drained, and the operator's command, if any, has run.
    Prepared,
    Done,
    /// Every host of the round is done. Finding this on one host is enough to know that.
    Closed,
}

impl Mark {
    pub fn on(state: &HostState) -> Result<Option<Self>> {
        state.content(PATH).map(|bytes| read_stored(PATH, bytes, FORMAT)).transpose()
    }
}
