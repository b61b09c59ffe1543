//! Builds the parts of the JSON Schema that `kpush schema` prints for editors.
//!
//! The schema describes the usual spelling of each value. The reader accepts more, and checks what a schema cannot.

use serde_json::{Value, json};

use super::keys::{Declaration, Keys};

pub(super) fn typed(kind: impl Into<Value>, description: &str) -> Value {
    json!({ "type": kind.into(), "description": description })
}

pub(super) fn text(description: &str) -> Value {
    typed("string", description)
}

pub(super) fn choice(description: &str, words: &[&str]) -> Value {
    json!({ "description": description, "enum": words })
}

pub(super) fn list(description: &str, each: Value) -> Value {
    json!({ "type": "array", "description": description, "items": each })
}

pub(super) fn texts(description: &str) -> Value {
    list(description, json!({ "type": "string" }))
}

pub(super) fn table<K: Keys>(description: &str) -> Value {
    table_of(description, K::declarations())
}

pub(super) fn table_of(description: &str, keys: &[Declaration]) -> Value {
    let required: Vec<_> = keys.iter().filter(|key| key.is_required).map(|key| key.name).collect();
    let properties: Value = keys.iter().map(|key| (key.name, key.schema.clone())).collect();
    json!({
        "type": "object",
        "description": description,
        "required": required,
        "properties": properties,
        "additionalProperties": false,
    })
}

/// A table whose keys the operator chooses.
pub(super) fn named(description: &str, each: Value) -> Value {
    json!({ "type": "object", "description": description, "additionalProperties": each })
}

pub(super) fn either(description: &str, alternatives: [Value; 2]) -> Value {
    json!({ "description": description, "anyOf": alternatives })
}
