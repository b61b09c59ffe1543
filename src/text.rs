//! Shared text, for content that many hosts have alike, such as the list of all hosts. It is held and hashed once, or a
//! plan would grow with the square of the number of hosts.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use serde::{Serialize, Serializer};

use crate::mutex::lock;
use crate::names::Digest;

/// The size from which equal texts share one allocation, even if they were made separately.
const LARGE: usize = 2 << 10;

/// The latest large text of each length, which a new text is compared with in order to share it.
static LATEST: Mutex<BTreeMap<usize, Weak<Inner>>> = Mutex::new(BTreeMap::new());

/// An immutable string that is cheap to clone and caches its digest.
#[derive(Clone, Default)]
pub struct Text(Arc<Inner>);

#[derive(Default)]
struct Inner {
    text: Box<str>,
    digest: OnceLock<Digest>,
}

impl Text {
    pub fn digest(&self) -> &Digest {
        self.0.digest.get_or_init(|| Digest::of(self.as_bytes()))
    }

    pub fn is_large(&self) -> bool {
        self.len() >= LARGE
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        let new = || Arc::new(Inner { text: text.into(), digest: OnceLock::new() });
        let Some(mut latest) = (text.len() >= LARGE).then(|| lock(&LATEST)) else {
            return Self(new());
        };
        let slot = latest.entry(text.len()).or_default();
        let inner = slot.upgrade().filter(|known| *known.text == *text).unwrap_or_else(new);
        *slot = Arc::downgrade(&inner);
        Self(inner)
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0.text
    }
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || **self == **other
    }
}

impl Eq for Text {}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_texts_are_shared() {
        let [a, again, b] = ["a", "a", "b"].map(|letter| Text::from(letter.repeat(LARGE + 7)));
        assert!(Arc::ptr_eq(&a.0, &again.0));
        assert!(a != b && a.digest() != b.digest() && b.starts_with('b'));
    }
}
