//! Remembers the values that static tokens and Secrets have had, so that a stale checkout cannot bring one back.
//!
//! A value is noted as earlier before it is replaced, and counts as returning only if the cluster no longer has it. So
//! after a run that stopped halfway, neither retrying it nor keeping the old value counts as a return.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use crate::pki::keys::Keys;

/// How many earlier values are kept: of all tokens together, and of each Secret.
const EARLIER: usize = 256;
/// How many Secrets are remembered after their deletion.
const DELETED: usize = 256;

/// A digest of a value, which tells nothing to whoever lacks the cluster's keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark(String);

/// The marks of a set of values, each with the name of its token or its key in a Secret.
pub type Named = BTreeMap<Mark, String>;

/// The past values of the cluster's tokens and Secrets, as the record keeps them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// The values of all tokens. They share one history, as a token is no less revoked under another name.
    pub tokens: Values,
    /// Each Secret's values, by `NAMESPACE/NAME`, with the Secret that changed last at the end.
    secrets: Vec<(String, Values)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Values {
    /// The values that the last run set out to install.
    pub current: Named,
    /// The values that have been replaced, the oldest first.
    pub earlier: Vec<Mark>,
}

/// Makes the marks of values, with an HMAC key taken from the cluster's keys.
pub struct Marker(hmac::Key);

impl Marker {
    pub fn new(keys: &Keys) -> Self {
        // HMAC hashes a key that is longer than its block, so the first signing key's digest gives the same marks as it did.
        let first = keys.rotated.first_signing_key.as_ref().and_then(|digest| hex::decode(digest.as_str()).ok());
        Self(hmac::Key::new(hmac::HMAC_SHA256, first.as_deref().unwrap_or(keys.service_accounts.as_bytes())))
    }

    pub fn token(&self, value: &str) -> Mark {
        self.mark(&["token", value])
    }

    pub fn secret(&self, name: &str, key: &str, value: &str) -> Mark {
        self.mark(&["secret", name, key, value])
    }

    fn mark(&self, parts: &[&str]) -> Mark {
        Mark(hex::encode(&hmac::sign(&self.0, parts.join("\0").as_bytes()).as_ref()[..8]))
    }
}

impl Values {
    /// The names of the `wanted` values that are earlier ones, and that the cluster does not hold.
    pub fn returning<'a>(&self, wanted: &'a Named, held: &Named) -> BTreeSet<&'a String> {
        let returns = |mark: &Mark| self.earlier.contains(mark) && !held.contains_key(mark);
        wanted.iter().filter(|(mark, _)| returns(mark)).map(|(_, name)| name).collect()
    }

    /// The history once the cluster has gone from `live`, as far as that is known, to `wanted`.
    pub fn advanced(&self, wanted: Named, live: &Named) -> Self {
        // If a name keeps its live value, the last run's value never arrived. It is not retired, and may be tried
        // again.
        let stays = |name: &String| wanted.iter().any(|(mark, known)| known == name && live.contains_key(mark));
        let planned = self.current.iter().filter(|(_, name)| !stays(name)).map(|(mark, _)| mark);
        let mut earlier = self.earlier.clone();
        for mark in planned.chain(live.keys()) {
            if !earlier.contains(mark) {
                earlier.push(mark.clone());
            }
        }
        earlier.retain(|mark| !wanted.contains_key(mark));
        earlier.drain(..earlier.len().saturating_sub(EARLIER));
        Self { current: wanted, earlier }
    }

    /// Adds the values that `other` has retired to this one's earlier values.
    fn absorb(&mut self, other: &Self) {
        let unknown = Vec::from_iter(other.earlier.iter().filter(|mark| !self.earlier.contains(mark)).cloned());
        self.current.retain(|mark, _| !unknown.contains(mark));
        self.earlier.extend(unknown);
        self.earlier.drain(..self.earlier.len().saturating_sub(EARLIER));
    }
}

impl History {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Merges in another record's history, where either may be the newer. A value that either has retired stays so.
    pub fn absorb(&mut self, other: &Self) {
        self.tokens.absorb(&other.tokens);
        for (name, theirs) in &other.secrets {
            let mut values = self.of_secret(name);
            values.absorb(theirs);
            self.set_secret(name, values);
        }
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.secrets.iter().map(|(name, _)| name)
    }

    pub fn of_secret(&self, name: &str) -> Values {
        self.secrets.iter().find(|(known, _)| known == name).map(|(_, values)| values.clone()).unwrap_or_default()
    }

    pub fn set_secret(&mut self, name: &str, values: Values) {
        if self.of_secret(name) == values {
            return;
        }
        self.secrets.retain(|(known, _)| known != name);
        self.secrets.push((name.to_owned(), values));
        let deleted = Vec::from_iter((0..self.secrets.len()).filter(|at| self.secrets[*at].1.current.is_empty()));
        if deleted.len() > DELETED {
            self.secrets.remove(deleted[0]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_values_and_deleted_secrets_are_kept() {
        let value = |number: usize| Named::from([(Mark(number.to_string()), "key".to_owned())]);
        let mut history = History::default();
        history.set_secret("kept", Values::default().advanced(value(0), &Named::new()));
        for number in 1..1000 {
            history.tokens = history.tokens.advanced(value(number), &value(number - 1));
            history.set_secret(&number.to_string(), Values::default().advanced(Named::new(), &value(number)));
        }
        assert_eq!((history.tokens.earlier.len(), history.secrets().count()), (EARLIER, DELETED + 1));
        assert_eq!(history.tokens.returning(&value(998), &value(999)).len(), 1);
        assert_eq!([history.of_secret("kept").current.len(), history.of_secret("999").earlier.len()], [1, 1]);
    }
}
