//! The inventory's folder, read and checked: the inventory, and the playbooks and templates beside it. An edit stays in
//! memory until `save`, which refuses a file that has changed since it was read.

mod charts;
mod component_files;
mod files;
pub mod folder;
pub mod logins;
mod machines;
pub mod secrets;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use component_files::ComponentFiles;
use folder::{addon_files, texts};
use semver::Version;

use crate::artifact::Sourcing;
use crate::components;
use crate::components::check::{check_inventory, check_protected_flags};
use crate::error::{Error, Result};
use crate::inventory::{
    self, Access, ByHost, ChartPlace, Files, Holds, Host, HostId, Inventory, Newcomers, Role, Source, Sourced,
};
use crate::names::Digest;
use crate::plan::{Edit, Scope};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Ensure, Library, Playbook, gets_crictl, pods};
use crate::render::chart::Archive;
use crate::render::{Documents, Templates, check_config_keys};
use crate::state::Member;

/// An inventory with everything that was loaded from its folder.
pub struct Project {
    pub file: PathBuf,
    /// The inventory's folder, where relative paths start.
    pub folder: PathBuf,
    pub inventory: Inventory,
    pub access: Access,
    pub sourcing: Sourcing,
    pub library: Library,
    pub templates: Templates,
    /// The add-ons' files that are not templates, and the inventory's Corefile.
    pub documents: Documents,
    /// Each chart that is a folder, packed, by its add-on's name.
    pub charts: BTreeMap<String, Archive>,
    /// The files that the inventory lists for components.
    pub component_files: ComponentFiles,
    /// The playbooks that each host should have.
    pub playbooks: ByHost<Vec<Arc<Playbook>>>,
    /// A digest of the inventory, its includes, its sources' hosts, playbooks, templates and add-ons as they were read, by which `watch` notices edits.
    pub digest: Digest,
    /// The same without what sources and providers list.
    pub files_digest: Digest,
    /// Warnings about settings that may have no effect.
    warnings: Vec<String>,
    /// The inventory and the files that it includes, as they were read.
    original: Files,
    /// The hosts that its sources listed then.
    sourced: Sourced,
    /// An edit that has not been saved yet, with the files' new content.
    edit: Option<(Edit, Files)>,
}

/// The playbooks that `--limit` and `--only` select.
pub struct Selected<'a> {
    /// The selected playbooks of each host within the scope.
    pub playbooks: ByHost<Vec<Arc<Playbook>>>,
    /// The selected playbooks that apply manifests to the cluster as a whole.
    pub manifests: Vec<&'a Playbook>,
}

fn folder_of(file: &Path) -> PathBuf {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned()
}

impl Project {
    /// Reads the inventory, asks its sources for their hosts, and reads the rest of its folder. Its machines are stand-ins
    /// until `with_machines` has asked the providers.
    pub async fn open(file: &Path, sourcing: Sourcing) -> Result<Self> {
        let (files, typed) = files::open(file)?;
        if typed.sources.is_empty() && typed.machines.is_empty() {
            return Self::around(typed, file, (files, Sourced::default()), None, sourcing);
        }
        // A source's own path may be the mistake, and this says more than its failure would.
        files::check_paths(&files)?;
        let mut sourced = sources::read(&typed, &folder_of(file)).await?;
        machines::add_stand_ins(&typed, &mut sourced)?;
        Self::new(file, (files, sourced), None, sourcing)
    }

    /// Like `open`, for an inventory that has no sources.
    #[cfg(test)]
    pub fn load(file: &Path, sourcing: Sourcing) -> Result<Self> {
        let (files, typed) = files::open(file)?;
        Self::around(typed, file, (files, Sourced::default()), None, sourcing)
    }

    fn new(
        file: &Path,
        (original, sourced): (Files, Sourced),
        edit: Option<(Edit, Files)>,
        sourcing: Sourcing,
    ) -> Result<Self> {
        let files = edit.as_ref().map_or(&original, |(_, edited)| edited);
        let inventory = inventory::parse_with(files, &sourced)?;
        Self::around(inventory, file, (original, sourced), edit, sourcing)
    }

    /// Checks an inventory that has been parsed, and reads the rest of its folder.
    fn around(
        mut inventory: Inventory,
        file: &Path,
        (original, sourced): (Files, Sourced),
        edit: Option<(Edit, Files)>,
        sourcing: Sourcing,
    ) -> Result<Self> {
        let current = edit.as_ref().map_or(&original, |(_, edited)| edited);
        let supported = |key: &str, version| Release::check(version).map_err(|error| error.about(key));
        let mut held = inventory.pools.iter().filter_map(|(name, pool)| Some((name, pool.kubernetes.as_ref()?)));
        let mut warnings = supported("cluster.kubernetes", &inventory.cluster.kubernetes)
            .and_then(|()| held.try_for_each(|(name, held)| supported(&format!("pools.{name}.kubernetes"), held)))
            .and_then(|()| check_protected_flags(&inventory))
            .and_then(|()| check_config_keys(&inventory))
            .map_err(|error| current.blame(error))?;
        warnings.extend(files::check_paths(current)?);
        warnings.extend(components::apiserver::unrestricted_nodes(&inventory));
        warnings.extend(components::proxy::ignored_flag(&inventory));
        warnings.extend(components::vip::unserved_port(&inventory));

        let folder = folder_of(file);
        (inventory.pinned, inventory.is_bundled) = (sourcing.pinned(&folder), sourcing.bundle.is_some());
        let written = texts(&folder.join("playbooks"), &|_| true)?.into_iter();
        let own = written.filter_map(|(name, text)| Some((name.strip_suffix(".toml")?.to_owned(), text))).collect();
        let templates = texts(&folder.join("templates"), &|_| true)?;
        let addons = addon_files(&inventory, &folder)?;
        let mut charts = BTreeMap::new();
        for (addon, chart) in inventory.addons.charts() {
            let ChartPlace::Folder(path) = &chart.place else { continue };
            let packed = charts::pack(&folder::locate(&folder, path));
            charts.insert(addon.name.clone(), packed.map_err(|error| error.at(format!("the add-on {}", addon.name)))?);
        }
        let packed = Vec::from_iter(charts.values().map(|archive| &archive.digest));
        let texts = serde_json::json!([original.digest(), own, templates, addons, packed]);
        let mut library = Library::new(&inventory, &own, templates, &addons, components::add_ensured_files)?;
        let mut sources = folder::read_sources(&mut library, &folder)?;
        let component_files = ComponentFiles::read(&inventory, &folder).map_err(|error| current.blame(error))?;
        sources.extend(component_files.digests());
        library.templates.extend(component_files.templates());
        let files_digest = Digest::of(format!("{texts}{sources:?}"));
        let digest = Digest::of(format!("{files_digest}{sourced:?}"));
        check_inventory(&library, &inventory).map_err(|error| current.blame(error))?;
        let plain = addons.into_values().flatten().filter(|(name, _)| !name.ends_with(".j2"));
        Ok(Self {
            file: file.to_owned(),
            access: logins::read(&inventory, &folder),
            sourcing,
            folder,
            templates: Templates::new(&library)?,
            documents: plain.chain(component_files.corefile(&inventory)).collect(),
            charts,
            playbooks: shared(
                inventory.hosts.iter().map(|host| (host.id(), component_files.fill(library.on_host(&inventory, host)))),
            ),
            component_files,
            inventory,
            library,
            digest,
            files_digest,
            warnings,
            original,
            sourced,
            edit,
        })
    }

    /// This project with another version of one artifact. The file changes only when `save` is called.
    pub fn with_version(
        &self,
        artifact: &str,
        version: &Version,
        source: Option<&Source>,
        holds: &Holds,
    ) -> Result<Self> {
        let edited = inventory::with_version(&self.original, artifact, version, source, holds)?;
        self.edited(Edit::Version(artifact.to_owned()), edited)
    }

    /// This project with more hosts, and the ids of those hosts.
    pub fn with_hosts(&self, newcomers: &Newcomers) -> Result<(Self, BTreeSet<HostId>)> {
        let (edited, places) = inventory::with_hosts(&self.original, newcomers)?;
        let grown = self.edited(Edit::HostsAdded, edited)?;
        let ids = grown.typed_hosts().filter(|(place, _)| places.contains(place)).map(|(_, host)| host.id()).collect();
        Ok((grown, ids))
    }

    /// This project with a `save` that removes these hosts. They stay in `inventory`, as the run must still reach them.
    pub fn without_hosts(&self, ids: &BTreeSet<HostId>) -> Result<Self> {
        let mut masters = self.inventory.hosts.iter().filter(|host| host.role == Role::Master);
        if masters.clone().any(|host| host.source.is_some()) && masters.all(|host| ids.contains(&host.id())) {
            return Err(Error::input("the last master cannot be removed").help("add another master first"));
        }
        let places = &self.typed_hosts().filter(|(_, host)| ids.contains(&host.id())).map(|(place, _)| place).collect();
        let edited = inventory::without_hosts(&self.original, places)?;
        let edit = self.edited(Edit::HostsRemoved, edited)?.edit;
        Ok(Self { edit, ..self.unedited()? })
    }

    /// This project with `machines.count` set for each of these groups. An earlier edit stays, and keeps its kind.
    pub fn with_counts(&self, counts: &BTreeMap<String, usize>) -> Result<Self> {
        let (kind, file) = self.edit.clone().unwrap_or_else(|| (Edit::Count, self.original.clone()));
        let file = inventory::with_counts(&file, counts)?;
        // The inventory is not read again from the edit, which lacks the hosts that are leaving or unlisted.
        let mut inventory = self.inventory.clone();
        for (name, group) in &mut inventory.machines {
            group.machines.count = counts.get(name).copied().unwrap_or(group.machines.count);
        }
        let edit = (file != self.original).then_some((kind, file));
        Self::around(inventory, &self.file, (self.original.clone(), self.sourced.clone()), edit, self.sourcing.clone())
    }

    /// The hosts that are typed in the file, each with the index by which an edit of the file knows it.
    fn typed_hosts(&self) -> impl Iterator<Item = (usize, &Host)> {
        self.inventory.hosts.iter().filter(|host| host.source.is_none()).enumerate()
    }

    /// This project with extra hosts for this run only. They are not in what `save` writes.
    pub fn with_unlisted(&self, unlisted: &[Newcomers]) -> Result<Self> {
        let listed = |file: Files, unlisted_entry| inventory::with_hosts(&file, unlisted_entry).map(|(file, _)| file);
        let file = unlisted.iter().try_fold(self.original.clone(), listed)?;
        Ok(Self { edit: self.edit.clone(), ..self.edited(Edit::HostsAdded, file)? })
    }

    /// A copy of the project as it was loaded, without any edit.
    pub fn unedited(&self) -> Result<Self> {
        Self::new(&self.file, (self.original.clone(), self.sourced.clone()), None, self.sourcing.clone())
    }

    /// The project as it is on the disk once `save` has been called.
    pub fn saved(&self) -> Result<Self> {
        let current = self.with_sourced(self.sourced.clone())?;
        match current.edit {
            Some((_, edited)) => Self::new(&self.file, (edited, current.sourced), None, current.sourcing),
            None => Ok(current),
        }
    }

    /// Fails if somebody has edited the inventory since it was read, as another `kpush scale` does.
    pub fn check_current(&self) -> Result<()> {
        files::check_unchanged(&self.original).map_err(|error| error.help("look at it, and run the command again"))
    }

    /// This project with other lists of hosts. It is an error if the folder has been edited, as nobody approved that.
    fn with_sourced(&self, sourced: Sourced) -> Result<Self> {
        let again = Self::new(&self.file, (self.original.clone(), sourced), self.edit.clone(), self.sourcing.clone())?;
        if again.files_digest != self.files_digest {
            return Err(Error::failed("a playbook, a template or an add-on was changed during the run")
                .help("run the command again: it goes on from where this run stopped"));
        }
        Ok(again)
    }

    fn edited(&self, edit: Edit, file: Files) -> Result<Self> {
        Self::new(
            &self.file,
            (self.original.clone(), self.sourced.clone()),
            (file != self.original).then_some((edit, file)),
            self.sourcing.clone(),
        )
    }

    /// Reads a text file that the inventory names.
    pub fn text(&self, path: &Path) -> Result<String> {
        folder::text(&folder::locate(&self.folder, path))
    }

    pub fn edit(&self) -> Option<&Edit> {
        self.edit.as_ref().map(|(edit, _)| edit)
    }

    /// Writes the edited inventory, if there is an edit. Fails if one of its files has changed since it was read.
    pub fn save(&self) -> Result<()> {
        self.edit.as_ref().map_or(Ok(()), |(_, edited)| files::save(&self.original, edited))
    }

    /// The paths of the files that the inventory includes, in its order.
    pub fn included(&self) -> impl Iterator<Item = &Path> {
        self.original.included.iter().map(|file| file.path.as_path())
    }

    /// The playbooks that install something from `artifact` on some host. If a static pod has its version, they include
    /// the one that loads archives, which may have the pod's image.
    pub fn playbooks_with(&self, artifact: &str) -> BTreeSet<String> {
        let all = || self.playbooks.values().flatten().map(Arc::as_ref);
        let is_its_pod = |playbook: &Playbook| playbook.pod().is_some_and(|name| pods::artifact_of(name).0 == artifact);
        let has_pod = all().any(is_its_pod);
        let using = all().filter(|playbook| {
            playbook.artifacts.iter().any(|program| program.artifact == artifact)
                || is_its_pod(playbook)
                || (has_pod && playbook.ensures(Ensure::Images))
        });
        using.map(|playbook| playbook.name.clone()).collect()
    }

    /// The hosts and playbooks within `scope`. `members` give the names of the hosts that the inventory leaves unnamed.
    pub fn select(&self, scope: &Scope, members: &[Member<'_>]) -> Result<Selected<'_>> {
        let inventory = &self.inventory;
        let names = ByHost::from_iter(members.iter().map(|member| (member.id, &member.name)));
        let hosts = Vec::from_iter(
            inventory.hosts.iter().map(|host| (host, names.get(host.id()).copied().or(host.name.as_ref()))),
        );
        scope.check_only(&self.library)?;
        scope.check_limit(&hosts)?;
        let chosen = hosts.iter().filter(|(host, name)| scope.has_host(host, *name));
        let own =
            |id: HostId| self.playbooks[id].iter().filter(|playbook| scope.has_playbook(playbook)).cloned().collect();
        let mut manifests = self.manifests();
        manifests.retain(|playbook| scope.has_cluster_playbook(playbook));
        Ok(Selected { playbooks: chosen.map(|(host, _)| (host.id(), own(host.id()))).collect(), manifests })
    }

    /// The playbooks of the cluster as a whole that the inventory switches on.
    pub fn manifests(&self) -> Vec<&Playbook> {
        let inventory = &self.inventory;
        let switched_on = |playbook: &&Playbook| {
            playbook.is_of_cluster() && inventory.hosts.iter().any(|host| playbook.on.matches(inventory, host))
        };
        self.library.playbooks.iter().filter(switched_on).collect()
    }

    /// Notes for the operator about the folder itself, such as replaced built-in files and unsupported releases.
    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<String> =
            self.library.replacements.iter().map(|path| format!("{path} replaces the built-in one")).collect();
        let templates = &self.library.templates;
        let is_unused = |name: &&String| {
            name.ends_with(".flags.j2")
                && templates
                    .values()
                    .all(|text| !text.contains(&format!("\"{name}")) && !text.contains(&format!("'{name}")))
                && self.library.playbooks.iter().flat_map(Playbook::templates).all(|used| used != *name)
        };
        let unused = templates.keys().filter(is_unused);
        notes.extend(unused.map(|name| format!("templates/{name} is not used; name it as its component is named")));
        notes.extend(self.warnings.iter().cloned().chain(self.library.doubts()));
        // A pool or a host that does not exist is an error, but no label can be known to be a mistake.
        let is_used = |it: &Playbook| self.playbooks.values().flatten().any(|own| own.name == it.name);
        let unused = self.library.playbooks.iter().filter(|it| !it.on.labels.is_empty() && !is_used(it));
        notes.extend(unused.map(|it| format!("playbooks/{}.toml is for no host; see the labels in its `on`", it.name)));
        let version = &self.inventory.cluster.kubernetes;
        if Release::of(version).generation == Generation::Legacy {
            notes.push(format!("Kubernetes {version} is long out of support and gets no security fixes"));
        }
        notes.extend(Release::of(version).too_new_warning());
        if !gets_crictl(&self.inventory) && !self.inventory.artifacts.contains_key("crictl") {
            notes.push(
                "crictl is left out, as this folder has no source for it; under [artifacts], `crictl = {}` downloads \
                 it and `crictl = \"host\"` does without"
                    .to_owned(),
            );
        }
        let edited = self.edit.iter().flat_map(|(_, edited)| edited.included.iter().zip(&self.original.included));
        let edited = edited.filter(|(new, old)| new != old).map(|(file, _)| file.name());
        notes.extend(edited.map(|name| format!("{name} lists these hosts, so it is edited, for all that include it")));
        // When hosts are leaving, what counts is the inventory as it will be saved.
        let saved = self.edit.as_ref().and_then(|(_, file)| inventory::parse_with(file, &self.sourced).ok());
        let hosts = &saved.as_ref().unwrap_or(&self.inventory).hosts;
        let masters = hosts.iter().filter(|host| host.role == Role::Master).count();
        if masters > 0 && masters % 2 == 0 {
            notes.push(format!("{masters} masters survive no more failures than {} would", masters - 1));
        }
        notes
    }
}

/// Lets each host share a playbook with the host before it, if they have it alike, as the hosts of a pool mostly do.
fn shared(hosts: impl Iterator<Item = (HostId, Vec<Playbook>)>) -> ByHost<Vec<Arc<Playbook>>> {
    let mut latest: BTreeMap<String, Arc<Playbook>> = BTreeMap::new();
    let mut share = |playbook: Playbook| match latest.get(&playbook.name) {
        Some(known) if **known == playbook => Arc::clone(known),
        _ => Arc::clone(latest.entry(playbook.name.clone()).insert_entry(Arc::new(playbook)).get()),
    };
    // Collecting from `into_iter` would keep the playbooks' own allocation, which is far larger.
    hosts.map(|(id, mut playbooks)| (id, playbooks.drain(..).map(&mut share).collect())).collect()
}
