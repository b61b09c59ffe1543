//! Selects hosts by the labels that the inventory gives them, written as a table or as kubectl's `--selector`.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::selector::AnyOf;
use crate::names::is_word;

/// A host matches if all of the requirements hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LabelSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    /// None asks only whether the label is there.
    values: Option<Vec<String>>,
    is_negated: bool,
}

impl LabelSelector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            labels.get(key).is_some_and(|value| values.as_ref().is_none_or(|all| all.contains(value))) != *is_negated
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let mut is_inside = false;
        let parts = text.split(|next| {
            is_inside = (is_inside || next == '(') && next != ')';
            next == ',' && !is_inside
        });
        parts.map(|part| Requirement::parse(part.trim())).collect::<Option<_>>().map(Self)
    }
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        let (key, values, is_negated) = if let Some((head, list)) = text.split_once('(') {
            let [key, verb @ ("in" | "notin")] = Vec::from_iter(head.split_whitespace())[..] else { return None };
            (key, Some(Vec::from_iter(list.strip_suffix(')')?.split(','))), verb == "notin")
        } else if let Some((key, value)) = text.split_once("!=") {
            (key, Some(vec![value]), true)
        } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
            (key, Some(vec![value]), false)
        } else {
            (text.strip_prefix('!').unwrap_or(text), None, text.starts_with('!'))
        };
        let values = values.map(|values| Vec::from_iter(values.iter().map(|value| value.trim().to_owned())));
        let is_sound =
            is_word(key.trim(), "._/-") && values.iter().flatten().all(|it| it.is_empty() || is_word(it, "._-"));
        is_sound.then(|| Self { key: key.trim().to_owned(), values, is_negated })
    }
}

impl<'de> Deserialize<'de> for LabelSelector {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(input)? {
            toml::Value::String(text) => Self::parse(&text).ok_or_else(|| {
                D::Error::custom(format!("{text:?} is no label selector, such as \"gpu=true,zone in (a,b),!spot\""))
            }),
            table => {
                let table: BTreeMap<String, AnyOf<String>> = table.try_into().map_err(|_| {
                    D::Error::custom("`labels` takes a selector, or a table of texts with any dotted key in quotes")
                })?;
                let equal = |(key, values): (String, AnyOf<String>)| Requirement {
                    key,
                    values: Some(values.0),
                    is_negated: false,
                };
                Ok(Self(table.into_iter().map(equal).collect()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_means_what_it_does_to_kubectl() {
        let labels = BTreeMap::from([("a.io/gpu", "true"), ("zone", "a")].map(|(key, it)| (key.into(), it.into())));
        let matches = |text: &str| LabelSelector::parse(text).map(|selector| selector.matches(&labels));
        for text in ["a.io/gpu", "zone == a", "spot!=yes", "!spot, zone in (b, a),a.io/gpu=true", "spot notin (x)"] {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        for text in ["spot", "zone=", "zone!=a", "!zone", "zone notin (a,b)", "zone=a,spot in (x)"] {
            assert_eq!(matches(text), Some(false), "{text}");
        }
        for text in ["", "zone=a,", "zone a", "zone in a", "zone in (a", "zone>1", "!zone=a"] {
            assert_eq!(matches(text), None, "{text}");
        }
    }
}
