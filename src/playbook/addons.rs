//! Turns the user's add-ons into playbooks. Each runs after the one that the inventory lists before it.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Gate, Origin, Phase, Playbook};
use crate::error::{Error, Result};
use crate::inventory::{AddonSource, Inventory};

/// For each add-on with a path, the text of each file under its `outside_name`.
pub type AddonFiles = BTreeMap<String, BTreeMap<String, String>>;

/// The template name of a file elsewhere in the project folder. Names are relative to `templates/`, hence the `../`.
pub fn outside_name(path: &Path) -> String {
    format!("../{}", path.display())
}

/// Where the operator finds the template or manifest of this name.
pub fn shown_name(name: &str) -> String {
    name.strip_prefix("../").map_or_else(|| format!("templates/{name}"), str::to_owned)
}

pub(super) fn playbooks(inventory: &Inventory, files: &AddonFiles, others: &[Playbook]) -> Result<Vec<Playbook>> {
    let mut after: Vec<String> =
        others.iter().filter(|playbook| playbook.is_of_cluster()).map(|playbook| playbook.name.clone()).collect();
    let is_taken = |name: &str| {
        let mut artifacts = others.iter().flat_map(|playbook| &playbook.artifacts);
        Phase::NAMES.contains(&name)
            || others.iter().any(|playbook| playbook.name == name)
            || artifacts.any(|program| program.artifact == name)
    };
    let addons = &inventory.addons.own;
    Error::all(addons.iter().filter(|addon| is_taken(&addon.name)).map(|addon| {
        Error::input(format!("the add-on {} has the name of a playbook, a phase or an artifact", addon.name))
            .help(format!("call it something else, such as `my-{}`", addon.name))
    }))?;
    let playbooks = addons.iter().map(|addon| Playbook {
        name: addon.name.clone(),
        origin: Origin::Addon,
        phase: Phase::Addons,
        after: std::mem::replace(&mut after, vec![addon.name.clone()]),
        manifests: files.get(&addon.name).into_iter().flat_map(BTreeMap::keys).cloned().collect(),
        fetched: matches!(addon.source, AddonSource::Url { .. }).then(|| addon.name.clone()),
        gate: Gate { timeout: addon.timeout, ..Gate::default() },
        ..Playbook::default()
    });
    Ok(playbooks.collect())
}
