//! Takes settings apart: what several hosts share, what is left of one, and what must not be written down.

use serde_json::{Map, Value};

use super::report::Report;
use crate::inventory::url;
use crate::names::is_word;

/// What all of these tables have alike, at any depth.
pub fn shared<'a>(mut tables: impl Iterator<Item = &'a Value>) -> Value {
    let first = tables.next().cloned().unwrap_or_else(|| Map::new().into());
    tables.fold(first, |shared, next| overlap(shared, next).unwrap_or_else(|| Map::new().into()))
}

fn overlap(one: Value, other: &Value) -> Option<Value> {
    match one {
        _ if one == *other => Some(one),
        Value::Object(entries) => {
            let both = entries.into_iter().filter_map(|(key, value)| {
                let value = overlap(value, other.get(&key)?)?;
                Some((key, value))
            });
            Some(Map::from_iter(both)).filter(|both| !both.is_empty()).map(Value::Object)
        }
        _ => None,
    }
}

/// The table without what `base` has alike, so that merging the result into `base` gives all of it back.
pub fn beyond(table: &Value, base: &Value) -> Value {
    let rest = entries(table).filter_map(|(key, value)| match base.get(key) {
        Some(same) if same == value => None,
        Some(inner) if inner.is_object() && value.is_object() => {
            Some((key.clone(), beyond(value, inner))).filter(|(_, rest)| !is_empty(rest))
        }
        _ => Some((key.clone(), value.clone())),
    });
    Value::Object(rest.collect())
}

pub fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

pub fn is_empty(table: &Value) -> bool {
    table.is_null() || table.as_object().is_some_and(Map::is_empty)
}

/// The table without its own entries that are null or empty tables.
pub fn without_empty(mut table: Value) -> Value {
    table.as_object_mut().into_iter().for_each(|entries| entries.retain(|_, value| !is_empty(value)));
    table
}

/// Removes, at any depth, the entries that `goes` picks by their key and value, and then the tables that this empties.
pub fn prune(table: &mut Value, goes: &mut impl FnMut(&str, &Value) -> bool) {
    let Some(entries) = table.as_object_mut() else { return };
    entries.retain(|key, value| {
        if value.is_null() || goes(key, value) {
            return false;
        }
        let was_empty = is_empty(value);
        prune(value, goes);
        was_empty || !is_empty(value)
    });
}

/// Takes the value at this path out, and any table that it leaves empty.
pub fn take(table: &mut Value, path: &[&str]) -> Option<Value> {
    let (key, rest) = path.split_first()?;
    let entries = table.as_object_mut()?;
    if rest.is_empty() {
        return entries.remove(*key);
    }
    let taken = take(entries.get_mut(*key)?, rest);
    entries.retain(|name, value| name != key || !is_empty(value));
    taken
}

/// Whether a setting may hold a password, going by its name and by the URLs in it.
fn is_secret(key: &str, value: &Value) -> bool {
    const ENDINGS: [&str; 6] = ["password", "secret", "token", "urlheader", "url-header", "apikey"];
    let key = key.to_lowercase();
    let is_named = ["auth", "header", "headers"].contains(&&*key) || ENDINGS.iter().any(|ending| key.ends_with(ending));
    let is_set = !is_empty(value) && *value != "" && !value.is_boolean();
    is_set && (is_named || (!value.is_object() && !url::secret_parts(&value.to_string()).is_empty()))
}

/// Takes whatever may hold a password out of a component's settings, and reports it by its name.
pub fn drop_secrets(settings: &mut Value, (host, component): (&str, &str), report: &mut Report) {
    prune(settings, &mut |key, value| {
        let is_secret = is_secret(key, value) || !url::secret_parts(key).is_empty();
        if is_secret {
            let text = format!("{component}'s `{key}`, which may hold a password; an inventory is no place for one");
            report.cannot_carry_over.add_on(host, text);
        }
        is_secret
    });
}

/// The one value that an inventory can give a flag. What that loses is reported.
pub fn one_value(
    name: &str,
    values: &[String],
    (host, component): (&str, &str),
    report: &mut Report,
) -> Option<String> {
    /// The flags that add up when they are repeated, and take commas as well.
    const LISTS: [&str; 10] = [
        "allowed-unsafe-sysctls",
        "api-audiences",
        "controllers",
        "disable-admission-plugins",
        "enable-admission-plugins",
        "feature-gates",
        "oidc-signing-algs",
        "requestheader-allowed-names",
        "runtime-config",
        "tls-cipher-suites",
    ];
    let lost = &mut report.cannot_carry_over;
    if !is_word(name, "-_.") || values.iter().any(|value| value.contains(char::is_control) || value.contains("$(")) {
        lost.add_on(host, format!("{component}'s --{name}, which has a variable or an unprintable character"));
        return None;
    }
    if LISTS.contains(&name) {
        return Some(values.join(","));
    }
    let (value, count) = (values.last()?, values.len());
    if name == "service-account-issuer" && count > 1 {
        lost.add_on(
            host,
            format!("{count} issuers of tokens: `kpush up --adopt` refuses until only the first is left"),
        );
        return values.first().cloned();
    }
    if values.iter().any(|other| other != value) {
        lost.add_on(host, format!("{component}'s --{name} is given {count} times; only the last is kept"));
    }
    Some(value.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::inventory::overlay;

    #[test]
    fn what_is_shared_and_what_is_left_add_up_to_each_table() {
        let tables = [
            json!({ "a": { "same": 1, "own": 1, "empty": {} }, "list": [1], "b": { "x": 1 } }),
            json!({ "a": { "same": 1, "own": 2, "empty": { "x": 1 } }, "list": [1, 2], "b": { "y": 1 } }),
        ];
        let base = shared(tables.iter());
        assert_eq!(base, json!({ "a": { "same": 1 } }));
        for table in &tables {
            let mut merged = base.clone();
            overlay(&mut merged, beyond(table, &base));
            assert_eq!(merged, *table);
        }
    }
}
