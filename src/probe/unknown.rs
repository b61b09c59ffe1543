//! Keeps the keys of a stored file that this kpush does not know. A newer kpush may have added them, so they are
//! written back unchanged.

use serde_json::Value;

/// A file's unknown keys, each as the path of the JSON object that it is in, its name and its value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unknown(Vec<(Vec<String>, String, Value)>);

impl Unknown {
    /// The keys that `stored` has and `known` lacks, where `known` is the same file as this kpush would write it.
    pub fn between(stored: &Value, known: &Value) -> Self {
        let mut found = Vec::new();
        let mut open = vec![(Vec::new(), stored, known)];
        while let Some((path, stored, known)) = open.pop() {
            for (key, value) in stored.as_object().into_iter().flatten().filter(|_| known.is_object()) {
                match known.get(key) {
                    Some(known) => open.push(([&path[..], std::slice::from_ref(key)].concat(), value, known)),
                    None => found.push((path.clone(), key.clone(), value.clone())),
                }
            }
        }
        Self(found)
    }

    /// Adds the unknown keys to `file`. A key is dropped if its object has gone, as that of a removed host has.
    pub fn put_back(&self, file: &mut Value) {
        for (path, key, value) in &self.0 {
            let parent = path.iter().try_fold(&mut *file, |parent, key| parent.get_mut(key));
            if let Some(object) = parent.and_then(Value::as_object_mut) {
                object.entry(key).or_insert_with(|| value.clone());
            }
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
