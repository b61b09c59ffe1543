//! What a host remembers of one playbook: what it owns, and what its units were last started on.
//! A stamp is written before the first change, so a run that stops leaves a note of what it owes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{is_damaged, read_stored};
use crate::error::Result;
use crate::names::Digest;

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub format: u32,
    /// The generation has not passed its gate yet.
    pub pending: bool,
    /// While pending, this has the paths of both the old generation and the new.
    pub owns: Contents,
    /// While pending, the last generation that passed. Its changed files are kept on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_good: Option<Contents>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Contents {
    pub files: BTreeSet<String>,
    pub blocks: BTreeSet<String>,
    /// The digests of the programs among `files`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub programs: BTreeSet<Digest>,
    pub units: BTreeMap<String, Fingerprints>,
    /// Each loaded archive, as `docker:DIGEST` or `containerd-pinned:DIGEST`.
    pub images: BTreeSet<String>,
}

/// Of the inputs that need a restart, and of those that need a reload. None means that one is owed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprints {
    pub restart: Option<Digest>,
    pub reload: Option<Digest>,
}

impl Stamp {
    /// A damaged stamp counts as one that has passed its gate and knows nothing, so that `up` restarts its
    /// units with all the care that a serving host gets, and writes it again.
    pub fn read(path: &str, bytes: &[u8]) -> Result<Self> {
        if is_damaged::<Self>(Some(bytes), FORMAT) {
            Ok(Self::proven(Contents::default()))
        } else {
            read_stored(path, bytes, FORMAT)
        }
    }

    pub fn proven(owns: Contents) -> Self {
        Self { format: FORMAT, pending: false, owns, last_good: None }
    }

    pub fn pending(owns: Contents, last_good: Option<Contents>) -> Self {
        Self { format: FORMAT, pending: true, owns, last_good }
    }

    /// The generation to go back to, if any ever passed its gate.
    pub fn good(&self) -> Option<&Contents> {
        if self.pending { self.last_good.as_ref() } else { Some(&self.owns) }
    }
}
