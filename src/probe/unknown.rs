//! Keeps the keys of a stored file that this kpush does not know. A newer kpush may have added them, so they are
//! written back unchanged.

use serde_json::Value;

/// The unknown keys of a JSON object and of the objects inside it. It is a tree, because a path for each key would take
/// memory that grows with the square of the file's size.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unknown {
    own: Vec<(String, Value)>,
    /// The known keys under which there are unknown ones.
    inside: Vec<(String, Unknown)>,
}

impl Unknown {
    /// The keys that `stored` has and `known` lacks, where `known` is the same file as this kpush would write it.
    pub fn between(stored: &Value, known: &Value) -> Self {
        let mut found = Self::default();
        for (key, value) in stored.as_object().into_iter().flatten().filter(|_| known.is_object()) {
            match known.get(key).map(|known| Self::between(value, known)) {
                Some(inside) if inside == Self::default() => {}
                Some(inside) => found.inside.push((key.clone(), inside)),
                None => found.own.push((key.clone(), value.clone())),
            }
        }
        found
    }

    /// Adds the unknown keys to `file`. A key is dropped if its object has gone, as that of a removed host has.
    pub fn put_back(&self, file: &mut Value) {
        let Some(object) = file.as_object_mut() else { return };
        for (key, value) in &self.own {
            object.entry(key).or_insert_with(|| value.clone());
        }
        for (key, inside) in &self.inside {
            object.get_mut(key).into_iter().for_each(|child| inside.put_back(child));
        }
    }
}

/// Makes a stored type keep the keys that it does not know. The type derives its own form with
/// `#[serde(remote = "Self")]`, and has a field `#[serde(skip)] unknown: Unknown`.
macro_rules! keeps_unknown_keys {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, output: S) -> std::result::Result<S::Ok, S::Error> {
                if self.unknown == Default::default() {
                    return Self::serialize(self, output);
                }
                let mut file =
                    Self::serialize(self, serde_json::value::Serializer).map_err(serde::ser::Error::custom)?;
                self.unknown.put_back(&mut file);
                file.serialize(output)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                let stored = serde_json::Value::deserialize(input)?;
                let read = Self::deserialize(&stored).map_err(serde::de::Error::custom)?;
                let known = Self::serialize(&read, serde_json::value::Serializer).map_err(serde::de::Error::custom)?;
                Ok(Self { unknown: $crate::probe::unknown::Unknown::between(&stored, &known), ..read })
            }
        }
    };
}

pub(crate) use keeps_unknown_keys;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_name_is_held_once_for_all_the_unknown_keys_under_it() {
        let name = "n".repeat(10_000);
        let keys = Value::from_iter((0..1000).map(|number| (number.to_string(), json!(number))));
        let (stored, mut known) = (json!({ "components": { &name: keys } }), json!({ "components": { &name: {} } }));
        let unknown = Unknown::between(&stored, &known);
        assert_eq!(format!("{unknown:?}").matches(&name).count(), 1);
        unknown.put_back(&mut known);
        assert_eq!(known, stored);
    }
}
