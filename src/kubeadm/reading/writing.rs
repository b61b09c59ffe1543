//! Writes a draft as TOML. Every key and value is quoted by the TOML library, so no host's text can become syntax.

use serde_json::Value;
use toml_edit::Key;

use super::values::entries;

/// The tables in their order, each with its comment. `artifacts` is last, so that sources can be appended.
const TABLES: [(&str, &str); 10] = [
    ("cluster", ""),
    ("network", ""),
    ("ssh", "# ~/.ssh/config fills in whatever is not set here.\n"),
    ("masters", ""),
    ("pools", ""),
    ("dns", ""),
    ("addons", ""),
    ("images", ""),
    ("components", "# What the cluster has now, where kpush would set something else.\n"),
    ("artifacts", "# What is \"host\" stays as the hosts have it.\n"),
];
const FIRST_KEYS: [&str; 5] = ["name", "address", "node_ip", "kubernetes", "path"];

pub fn toml(inventory: &Value) -> String {
    let mut text = String::new();
    for (name, comment) in TABLES.into_iter().filter(|(name, _)| entries(&inventory[name]).next().is_some()) {
        let mut own = String::new();
        table(&mut own, name, &inventory[name]);
        text += &format!("\n{comment}{}", own.trim_start());
    }
    text
}

fn table(text: &mut String, path: &str, value: &Value) {
    let is_a_file = |key: &str| path.ends_with(".files") || key == "password";
    let (tables, plain): (Vec<_>, Vec<_>) = ordered(value).partition(|(key, it)| it.is_object() && !is_a_file(key));
    if !plain.is_empty() || tables.is_empty() {
        *text += &format!("\n[{path}]\n");
    }
    for (key, value) in plain {
        let written = match value.as_array().filter(|items| items.iter().any(Value::is_object)) {
            Some(items) => format!("[\n{}]", String::from_iter(items.iter().map(|it| format!("  {},\n", inline(it))))),
            None => inline(value),
        };
        *text += &format!("{} = {written}\n", Key::new(key));
    }
    for (key, value) in tables {
        table(text, &format!("{path}.{}", Key::new(key)), value);
    }
}

fn ordered(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let mut all = Vec::from_iter(entries(table).filter(|(_, value)| !value.is_null()));
    all.sort_by_key(|(key, _)| FIRST_KEYS.iter().position(|first| first == key).unwrap_or(FIRST_KEYS.len()));
    all.into_iter()
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => toml_edit::Value::from(text).to_string(),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().filter(|item| !item.is_null()).map(inline)).join(", "))
        }
        Value::Object(_) => {
            let pairs = ordered(value).map(|(key, value)| format!(" {} = {}", Key::new(key), inline(value)));
            format!("{{{} }}", Vec::from_iter(pairs).join(","))
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_reads_back_as_itself() {
        let odd = "a\"'''\n[hooks]\nx = \"\\ \u{1b}[2J\u{7f} # é";
        let config = json!({ odd: { odd: odd, "empty": {} }, "list": [{ odd: [odd, 1.5, true] }], "none": [] });
        let inventory = json!({ "components": { "kubelet": { "config": config } } });
        let text = toml(&inventory);
        assert_eq!(::toml::from_str::<Value>(&text).unwrap(), inventory);
        assert!(!text.contains('\u{1b}'));
    }
}
