//! Damages JSON so that it stays JSON. Edits of its bytes would seldom get past the syntax to kpush's own code.

use proptest::sample::Index;
use serde_json::{Value, json};

/// `text` on one line with the value at `place` changed in the way that `way` picks, or None if it is not JSON.
pub fn damaged(text: &[u8], place: Index, way: usize) -> Option<Vec<u8>> {
    let mut whole: Value = serde_json::from_slice(text).ok()?;
    let mut pointers = Vec::new();
    list(&whole, String::new(), &mut pointers);
    let value = whole.pointer_mut(&pointers[place.index(pointers.len())])?;
    let old = value.take();
    *value = match (way % 20, old) {
        (0..=2, Value::Object(mut keys)) => {
            keys.insert("added-later".to_owned(), json!({ "by": ["a newer kpush"] }));
            keys.into()
        }
        (3..=4, Value::Object(keys)) => keys.into_iter().skip(1).collect(),
        (5, Value::Object(keys)) => keys.into_iter().map(|(key, value)| (key.to_uppercase(), value)).collect(),
        (6, Value::Object(keys)) => keys.into_iter().map(|(_, value)| value).collect(),
        (0..=6, Value::Array(items)) => items.iter().cycle().take(30).cloned().collect(),
        (0..=3, Value::String(text)) => format!("{text}İ\u{1b}/ @").into(),
        (4..=6, Value::String(text)) => text.chars().cycle().take(3000).collect::<String>().into(),
        (0..=6, Value::Bool(flag)) => (!flag).into(),
        (0..=7, _) => u64::MAX.into(),
        (8, _) => i64::MIN.into(),
        (9, _) => 0.into(),
        (10, _) => 0.5.into(),
        (11, _) => "".into(),
        (12, _) => true.into(),
        (13, _) => json!([]),
        (14, _) => json!({}),
        (15, old) => json!([old]),
        (16, old) => old.to_string().into(),
        (17, old) => (0..120).fold(old, |inner, _| Value::Array(vec![inner])),
        _ => Value::Null,
    };
    Some(format!("{whole}\n").into_bytes())
}

/// Adds the JSON pointers of `value` and of all that is inside it.
fn list(value: &Value, pointer: String, found: &mut Vec<String>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        list(inner, format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), found);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        list(inner, format!("{pointer}/{index}"), found);
    }
    found.push(pointer);
}
