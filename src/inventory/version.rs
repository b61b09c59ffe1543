//! Sets a component's version and source in the text of an inventory, for `kpush upgrade`. Only the inventory's own file is
//! edited, since an included one may be another cluster's too.

use std::collections::BTreeMap;

use semver::Version;
use toml_edit::{DocumentMut, InlineTable, Item};

use super::artifacts::SourceKeys;
use super::edit::{edit, editable, replace, respace, section, set, table_of_group, written_key};
use super::include::OWN;
use super::keys::Keys;
use super::reader::Node;
use super::{Files, Inventory, Login, Source, typed};
use crate::error::{Error, Result};

/// For each of some pools, the Kubernetes release to hold it at, or None to let it follow the cluster.
pub type Holds = BTreeMap<String, Option<Version>>;

/// Returns the files with `component` at `version`, and from `source` if one is given. The old `sha256` is removed if
/// the version or the source changes, and the old login and `ca` are removed if the server changes.
pub fn with_version(
    original: &Files,
    component: &str,
    version: &Version,
    source: Option<&Source>,
    holds: &Holds,
) -> Result<Files> {
    let inventory = typed(original)?;
    let listed = inventory.artifacts.get(component);
    let current = listed.map(|artifact| &artifact.source);
    let is_kubernetes = component == "kubernetes";
    if !is_kubernetes && source.or(current) == Some(&Source::Host) {
        let cause = format!("{component} is \"host\", so kpush does not choose its version");
        let help = "upgrade it on the hosts, or name a source with `--from`";
        return Err(Error::input(cause).at(original.own.name()).help(help));
    }
    let old =
        if is_kubernetes { Some(&inventory.cluster.kubernetes) } else { listed.and_then(|it| it.version.as_ref()) };
    let is_new = old != Some(version);

    // What an included file already says is not copied, so that it stays shared.
    let (is_shared, shares_build) = original.read(|document| {
        let entry = entry(document, component);
        let shared = Vec::from_iter(entry.iter().flat_map(Node::layers).filter(|layer| layer.rank() != OWN));
        Some((!shared.is_empty(), shared.iter().any(|layer| layer.get("version").or(layer.get("sha256")).is_some())))
    })?;
    let source = source.filter(|source| !is_shared || current != Some(source));

    let mut saved = original.clone();
    edit(&mut saved, OWN, |text| {
        let mut document = editable(text)?;
        if is_kubernetes && is_new {
            set(section(&mut document, "cluster"), "kubernetes", version.to_string());
        }
        set_holds(&mut document, &inventory, holds);
        let written = written_key(document.get("artifacts"), component);
        // The Kubernetes version belongs in [cluster]. It is added under [artifacts] only to replace an included build.
        let needs_version = is_new && (!is_kubernetes || shares_build);
        if written.is_some() || source.is_some() || needs_version {
            let item = &mut section(&mut document, "artifacts")[written.as_deref().unwrap_or(component)];
            edit_artifact(item, needs_version, version, source);
            if is_new || source.or(current) != current {
                remove(item, "sha256");
            }
            if source.or(current).and_then(Source::server) != current.and_then(Source::server) {
                Login::names().into_iter().chain(["ca"]).for_each(|key| remove(item, key));
            }
        }
        Ok(document.to_string())
    })?;
    check_overridden(&saved, component, source, holds)?;
    Ok(saved)
}

fn entry<'a>(document: &Node<'a>, component: &str) -> Option<Node<'a>> {
    document.get("artifacts")?.get_named(component)
}

fn set_holds(document: &mut DocumentMut, inventory: &Inventory, holds: &Holds) {
    for (pool, held) in holds.iter().filter(|(pool, _)| inventory.pools.contains_key(*pool)) {
        match (held, written_key(document.get("pools"), pool)) {
            (Some(held), _) => set(table_of_group(document, Some(pool)), "kubernetes", held.to_string()),
            (None, Some(key)) => remove(&mut document["pools"][&key], "kubernetes"),
            (None, None) => {}
        }
    }
}

/// Checks the edited files. The inventory can replace a key of an included file but not remove it, so this refuses an
/// edit that needs one to be gone.
fn check_overridden(saved: &Files, component: &str, source: Option<&Source>, holds: &Holds) -> Result<()> {
    let inventory = typed(saved)?;
    let is_overridden = inventory.artifacts.get(component).map(|artifact| &artifact.source) == source;
    saved.read(|document| {
        let freed = holds.iter().filter(|(_, held)| held.is_none());
        let held = freed.filter_map(|(pool, _)| document.get("pools")?.get_named(pool)?.get("kubernetes"));
        let entry = entry(document, component).filter(|_| source.is_some() && !is_overridden);
        let sources = SourceKeys::names().into_iter().filter_map(|key| entry.as_ref()?.get(key));
        for node in held.chain(sources) {
            let help = "move the key into each inventory that needs it, then run the command again";
            node.refuse("this upgrade must remove the key, and other clusters may share this file", help);
        }
        Some(())
    })
}

fn edit_artifact(item: &mut Item, needs_version: bool, version: &Version, source: Option<&Source>) {
    let entry = match source {
        None if item.is_str() => return,
        Some(Source::Host) => return replace(item, "host".into()),
        None | Some(Source::Upstream) => None,
        Some(Source::Path(path)) => Some(("path", path.to_string_lossy().into_owned())),
        Some(Source::Url(url)) => Some(("url", url.clone())),
        Some(Source::Image(image)) => Some(("image", image.clone())),
        Some(Source::Mirror(origin)) => Some(("mirror", origin.clone())),
    };
    if !item.is_table_like() {
        replace(item, InlineTable::new().into());
    }
    if needs_version || item.get("version").is_some() {
        set(item, "version", version.to_string());
    }
    if source.is_some() {
        let kept = entry.as_ref().map(|(key, _)| *key);
        for key in SourceKeys::names().into_iter().filter(|key| Some(*key) != kept) {
            remove(item, key);
        }
    }
    if let Some((key, text)) = entry {
        set(item, key, text);
    }
}

fn remove(table: &mut Item, key: &str) {
    if table.as_table_like_mut().and_then(|table| table.remove(key)).is_some() {
        respace(table);
    }
}
