//! Checks the keys in the kubelet's and kube-proxy's `config`, since both programs ignore a key that they do not know.
//!
//! The lists in `config_keys/` have the JSON names of `KubeletConfiguration` (k8s.io/kubelet, v1beta1) and
//! `KubeProxyConfiguration` (k8s.io/kube-proxy, v1alpha1), from each release's branch. A key may be followed by the
//! first of kpush's supported minor releases that has it, and then by the last.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::inventory::Inventory;

const LISTS: [(&str, &str); 2] =
    [("kubelet", include_str!("config_keys/kubelet.txt")), ("kube-proxy", include_str!("config_keys/kube-proxy.txt"))];

/// The known keys of each table, by the table's dotted path. Each key has the minor releases that accept it.
type Known = BTreeMap<&'static str, BTreeMap<&'static str, RangeInclusive<u64>>>;

fn known(list: &'static str) -> Known {
    let mut known = Known::new();
    for line in list.lines() {
        let mut words = line.split(' ');
        let path = words.next().unwrap_or_default();
        let mut minor = |otherwise| words.next().and_then(|word| word.parse().ok()).unwrap_or(otherwise);
        let (table, key) = path.rsplit_once('.').unwrap_or(("", path));
        known.entry(table).or_default().insert(key, minor(0)..=minor(u64::MAX));
    }
    known
}

/// Refuses each key that looks like a misspelling of a known one. Returns warnings for other keys that may do nothing:
/// those are not errors, since a newer Kubernetes may know more than these lists.
pub fn check_config_keys(inventory: &Inventory) -> Result<Vec<String>> {
    let version = &inventory.cluster.kubernetes;
    let (mut errors, mut warnings) = (Vec::new(), Vec::new());
    for (component, list) in LISTS {
        let (known, mut written) = (known(list), BTreeSet::new());
        for config in inventory.hosts.iter().filter_map(|host| host.components.get(component)) {
            config.config.iter().for_each(|(key, value)| collect(&known, "", key, value, &mut written));
        }
        for (table, key) in written {
            let (keys, path) = (&known[table], joined(table, &key.escape_debug().take(100).collect::<String>()));
            let sets = format!("[components.{component}] sets `{path}`");
            match (keys.get(key), near_miss(key, keys.keys().copied())) {
                (Some(minors), _) if minors.contains(&version.minor) => {}
                (Some(_), _) => warnings.push(format!("{sets}, which {component} {version} does not have and ignores")),
                (None, Some(meant)) => errors.push(
                    Error::input(format!("{sets}, which {component} does not know and would ignore"))
                        .about(format!("components.{component}.config.{path}"))
                        .help(format!("did you mean `{}`?", joined(table, meant))),
                ),
                (None, None) => warnings.push(format!("{sets}, which kpush does not know; {component} may ignore it")),
            }
        }
    }
    Error::all(errors).map(|()| warnings)
}

fn joined(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}

/// Adds `key`, and the keys nested under it, to `written`. It does not descend into a table that lists no keys, such as
/// `featureGates`, since that takes any.
fn collect<'a>(
    known: &Known,
    table: &'static str,
    key: &'a str,
    value: &'a Value,
    written: &mut BTreeSet<(&'static str, &'a str)>,
) {
    written.insert((table, key));
    let Some((inner, _)) = known.get_key_value(joined(table, key).as_str()).filter(|_| !key.is_empty()) else {
        return;
    };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    for (key, value) in items.iter().filter_map(Value::as_object).flatten() {
        collect(known, inner, key, value, written);
    }
}

/// The known key that differs from `typed` only in case, dashes and at most two letters, if there is one. A looser
/// match could take a key that a later release adds for a typo.
fn near_miss<'k>(typed: &str, keys: impl Iterator<Item = &'k str>) -> Option<&'k str> {
    let plain = |key: &str| key.replace(['-', '_'], "").to_lowercase();
    let typed = plain(typed);
    let close = keys.filter(|key| key.len().abs_diff(typed.len()) <= 2).filter_map(|key| {
        let distance = strsim::damerau_levenshtein(&typed, &plain(key));
        (distance <= if key.len() < 10 { 1 } else { 2 }).then_some((distance, key))
    });
    close.min().map(|(_, key)| key)
}
