//! What an earlier kpush stored on hosts keeps opening. The files in format-1/ are never edited.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::observe::stamp::{self, Stamp};
use crate::observe::stored;
use crate::settle::record::{self, Membership, Record};

/// Later formats may add keys.
fn includes(whole: &Value, part: &Value) -> bool {
    match part.as_object() {
        Some(keys) => keys.iter().all(|(key, value)| includes(&whole[key], value)),
        None => whole == part,
    }
}

fn opens_with_nothing_lost<T: Serialize + DeserializeOwned>(text: &str, format: u32) {
    let opened = serde_json::to_value(stored::<T>("the fixture", text.as_bytes(), format).unwrap()).unwrap();
    assert!(includes(&opened, &serde_json::from_str(text).unwrap()), "{opened:#}");
}

#[test]
fn format_1_keeps_opening() {
    opens_with_nothing_lost::<Record>(include_str!("format-1/record.json"), record::FORMAT);
    opens_with_nothing_lost::<Membership>(include_str!("format-1/membership.json"), record::FORMAT);
    opens_with_nothing_lost::<Stamp>(include_str!("format-1/stamp.json"), stamp::FORMAT);
}
