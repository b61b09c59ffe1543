//! Builds the parts of the JSON Schema that `kpush schema` prints for editors.
//!
//! The schema describes the usual spelling of each value. The reader accepts more, and checks what a schema cannot.

use serde_json::{Map, Value, json};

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

/// Takes the required keys out of `schema` and its tables, and returns a schema of only those, if there are any. A list's
/// items keep theirs.
pub(super) fn take_required(schema: &mut Value) -> Option<Value> {
    let schema = schema.as_object_mut()?;
    let mut taken = Map::new();
    let required = schema.remove("required").filter(|keys| *keys != json!([]));
    taken.extend(required.map(|keys| ("required".to_owned(), keys)));
    let others = schema.get_mut("additionalProperties").and_then(take_required);
    // A key that is left out of `properties` would count among the others.
    let named = schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten();
    let named = Map::from_iter(named.filter_map(|(key, inner)| {
        Some((key.clone(), take_required(inner).or(others.as_ref().map(|_| Value::Bool(true)))?))
    }));
    let forms = schema.get_mut("anyOf").and_then(Value::as_array_mut).into_iter().flatten();
    let forms = Vec::from_iter(forms.filter_map(take_required));
    taken.extend((!named.is_empty()).then(|| ("properties".to_owned(), named.into())));
    taken.extend(others.map(|others| ("additionalProperties".to_owned(), others)));
    taken.extend((!forms.is_empty()).then(|| ("anyOf".to_owned(), forms.into())));
    (!taken.is_empty()).then(|| taken.into())
}
