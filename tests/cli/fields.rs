//! The fields of JSON results, to tell when one has gone. The lab's scenarios use this file too.

use std::collections::BTreeSet;

use serde_json::Value;

/// Each field as its path and type, such as `status.hosts[].ready boolean`.
pub fn of(path: &str, value: &Value) -> BTreeSet<String> {
    let (kind, mut fields) = match value {
        Value::Null => ("null", BTreeSet::new()),
        Value::Bool(_) => ("boolean", BTreeSet::new()),
        Value::Number(_) => ("number", BTreeSet::new()),
        Value::String(_) => ("string", BTreeSet::new()),
        Value::Array(items) => ("array", items.iter().flat_map(|item| of(&format!("{path}[]"), item)).collect()),
        Value::Object(map) => {
            ("object", map.iter().flat_map(|(key, item)| of(&format!("{path}.{key}"), item)).collect())
        }
    };
    fields.insert(format!("{path} {kind}"));
    fields
}

/// The fields of `before` that `now` lacks, or has with another type. Null passes for any type, and a list
/// of plain values, such as notes, may be empty.
pub fn gone(before: &BTreeSet<String>, now: &BTreeSet<String>) -> Vec<String> {
    let is_gone = |field: &&String| {
        let (path, kind) = field.rsplit_once(' ').expect("a path and a type");
        let kinds = Vec::from_iter(now.iter().filter_map(|field| field.strip_prefix(path)?.strip_prefix(' ')));
        match kinds[..] {
            [] => !path.ends_with("[]"),
            ["null"] => false,
            _ => kind != "null" && !kinds.contains(&kind),
        }
    };
    before.iter().filter(is_gone).cloned().collect()
}
