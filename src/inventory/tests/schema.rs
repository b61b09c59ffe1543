//! Checks that each table and choice in the schema is read with the same keys and words. The reader lists the ones that
//! it takes when it meets an unknown one.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::refuse;
use crate::inventory::schema;

const UNKNOWN: &str = "qqqqqqqqqqqq";

/// Compares each table and choice under `node`. `place` puts a value where `node` is in an inventory.
fn compare(node: &Value, place: &dyn Fn(Value) -> Value, compared: &mut usize) {
    let mut listed = |value: Value, lead: &str| -> BTreeSet<String> {
        let error = refuse(toml::to_string(&place(value)).unwrap());
        let mut errors = std::iter::once(&error).chain(&error.others).filter(|error| error.message.contains(UNKNOWN));
        let help = errors.next().and_then(|error| error.help.clone()).unwrap_or_else(|| panic!("{error}"));
        *compared += 1;
        help.trim_start_matches(lead).trim_start_matches("choose from ").split(", ").map(str::to_owned).collect()
    };
    let properties = node["properties"].as_object().cloned().unwrap_or_default();
    if node["additionalProperties"] == false {
        assert_eq!(listed(json!({ UNKNOWN: 1 }), "the keys here are "), properties.keys().cloned().collect());
    }
    if let Some(words) = node["enum"].as_array().filter(|words| words.len() > 1) {
        assert_eq!(listed(json!(UNKNOWN), ""), words.iter().map(|word| word.as_str().unwrap().to_owned()).collect());
    }
    let own = node["additionalProperties"].is_object().then(|| ("a".to_owned(), node["additionalProperties"].clone()));
    for (key, inner) in properties.into_iter().chain(own) {
        compare(&inner, &|value| place(json!({ &key: value })), compared);
    }
    if node["items"].is_object() {
        compare(&node["items"], &|value| place(json!([value])), compared);
    }
    node["anyOf"].as_array().into_iter().flatten().for_each(|form| compare(form, place, compared));
}

#[test]
fn the_schema_has_the_parsers_keys_and_choices() {
    let mut compared = 0;
    compare(&schema(), &|value| value, &mut compared);
    assert!(compared > 50, "{compared}");
}
