//! Reads the files that the inventory lists for components, and its Corefile, each once however many hosts have it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::folder;
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::names::Digest;
use crate::playbook::{Playbook, outside_name};
use crate::probe::TEXT_LIMIT;
use crate::render::component_files::has_private_key;

/// The text of each file, by its path as the inventory has it. It is UTF-8 with `\n`, however it was saved.
pub struct ComponentFiles(BTreeMap<PathBuf, Bytes>);

impl ComponentFiles {
    pub fn read(inventory: &Inventory, folder: &Path) -> Result<Self> {
        let mut listed = BTreeMap::new();
        for (name, component) in inventory.hosts.iter().flat_map(|host| &host.components) {
            listed.extend(component.files.iter().map(|(key, file)| (&file.path, Some((name, key)))));
        }
        listed.extend(inventory.dns.corefile.iter().map(|path| (path, None)));
        let texts = listed.into_iter().map(|(path, place)| {
            let key = place.map_or("dns.corefile".to_owned(), |(name, key)| format!("components.{name}.files.{key}"));
            let text = text(&folder::locate(folder, path)).map_err(|error| error.at(&key).about(&key))?;
            Ok((path.clone(), Bytes::from(text)))
        });
        Ok(Self(Error::gather(texts)?.into_iter().collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PathBuf, &Bytes)> {
        self.0.iter()
    }

    /// The inventory's Corefile as a document, if it names one.
    pub fn corefile(&self, inventory: &Inventory) -> Option<(String, String)> {
        let (path, text) = self.0.get_key_value(inventory.dns.corefile.as_ref()?)?;
        Some((outside_name(path), String::from_utf8_lossy(text).into_owned()))
    }

    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.0.values().map(Digest::of)
    }

    /// Those that are templates, by their names in the library.
    pub fn templates(&self) -> impl Iterator<Item = (String, String)> {
        let templates = self.iter().filter(|(path, _)| path.extension().is_some_and(|ending| ending == "j2"));
        templates.map(|(path, text)| (outside_name(path), String::from_utf8_lossy(text).into_owned()))
    }

    /// Gives each component's file among one host's playbooks its text. One that holds a private key becomes secret.
    pub fn fill(&self, mut playbooks: Vec<Playbook>) -> Vec<Playbook> {
        for file in playbooks.iter_mut().flat_map(|playbook| &mut playbook.files).filter(|file| file.is_components) {
            let path = file.source.as_deref().or_else(|| file.template.as_deref()?.strip_prefix("../"));
            file.bytes = path.and_then(|path| self.0.get(Path::new(path))).cloned().unwrap_or_default();
            file.secret |= has_private_key(&String::from_utf8_lossy(&file.bytes));
        }
        playbooks
    }
}

fn text(path: &Path) -> Result<String> {
    match folder::text(path)? {
        text if text.trim().is_empty() => Err(Error::input(format!("{} is empty", path.display()))),
        text if text.len() > TEXT_LIMIT => {
            Err(Error::input(format!("{} is over the limit of {} MB", path.display(), TEXT_LIMIT >> 20)))
        }
        text => Ok(text),
    }
}
