//! Renders one playbook for one host: every file's content, and a fingerprint of every unit's inputs. A file that holds
//! a secret is never left open to the host's other users.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::{Map, Value};

use super::context::Context;
use super::{Inputs, pki_files, registries};
use crate::components::runtime::containerd;
use crate::error::{Error, Result};
use crate::inventory::overlay;
use crate::names::{Blob, Digest};
use crate::playbook::{Ensure, File, OnChange, Playbook, Unit, supplied};
use crate::probe::stamp::{Contents, Fingerprints};
use crate::state::Member;
use crate::text::Text;

/// What one playbook should put on one host.
#[derive(Clone, Debug)]
pub struct Desired {
    pub playbook: Playbook,
    pub files: Vec<DesiredFile>,
    pub programs: Vec<Program>,
    pub units: Vec<DesiredUnit>,
    /// The image archives to load, each with its name, by the key under which the stamp notes it.
    pub images: BTreeMap<String, (String, Blob)>,
}

#[derive(Clone, Debug)]
pub struct DesiredFile {
    pub path: String,
    pub content: Content,
    pub mode: u32,
    pub owner: String,
    pub block: bool,
    /// Why the certificate in this file was newly issued, or None if it was not.
    pub renewed: Option<&'static str>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Content {
    pub text: Text,
    pub visibility: Visibility,
}

/// Whether a plan may show a file's content, and whether the content counts towards the plan's digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Shown,
    /// The user's secret: never shown, but part of the plan's digest.
    Secret,
    /// Made from randomness or the time: neither shown nor part of the digest.
    Generated,
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Content({:?})", self.visibility)
    }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub path: String,
    pub artifact: String,
    /// The program's name and version for messages, such as `kubelet 1.34.3`.
    pub label: String,
    pub blob: Blob,
}

#[derive(Clone, Debug)]
pub struct DesiredUnit {
    pub name: String,
    /// The digest of the program that the unit's main process must be running.
    pub program: Option<Digest>,
    pub restarts_for: BTreeSet<String>,
    pub reloads_for: BTreeSet<String>,
    pub fingerprints: Fingerprints,
}

impl Desired {
    pub fn new(inputs: &Inputs<'_>, member: &Member<'_>, playbook: &Playbook, context: &Context) -> Result<Self> {
        let files = playbook.files.iter().map(|file| {
            check_private(file).map_err(|error| error.at(format!("playbooks/{}.toml", playbook.name)))?;
            render(inputs, member, file, context)
        });
        let mut desired = Self {
            playbook: playbook.clone(),
            files: files.collect::<Result<_>>()?,
            programs: Vec::new(),
            units: Vec::new(),
            images: BTreeMap::new(),
        };
        if let Some(resolved) = inputs.resolved {
            for program in playbook.artifacts.iter().filter(|program| supplied(inputs.inventory, &program.artifact)) {
                let (artifact, file) = (&program.artifact, program.file());
                let build = resolved.builds.get(artifact);
                let Some((build, blob)) =
                    build.and_then(|build| Some((build, build.files.get(&member.arch)?.get(file)?)))
                else {
                    return Err(Error::failed(format!(
                        "the chosen build of {artifact} has no {file} for {}",
                        member.arch
                    )));
                };
                desired.programs.push(Program {
                    path: program.path.clone(),
                    artifact: artifact.clone(),
                    label: build
                        .version
                        .as_ref()
                        .map_or_else(|| file.to_owned(), |version| format!("{file} {version}")),
                    blob: blob.clone(),
                });
            }
            if playbook.ensures(Ensure::Images) {
                // An earlier kpush noted unpinned images under plain `containerd`. The new key has them loaded again.
                let store = member.host.runtime.image_store().replace("containerd", "containerd-pinned");
                desired.images = (resolved.images.get(&member.arch).into_iter().flatten())
                    .map(|image| (format!("{store}:{}", image.1.digest), image.clone()))
                    .collect();
            }
        }
        desired.units = playbook.units.iter().map(|unit| desired.unit(unit)).collect();
        Ok(desired)
    }

    /// Fingerprints a unit's inputs: the files that it reads, and the playbook's programs.
    pub fn unit(&self, unit: &Unit) -> DesiredUnit {
        let inputs = |change: OnChange| {
            let files = self.playbook.files.iter().zip(&self.files);
            let read = files.filter(|(file, _)| file.change == change && self.reads(unit, file));
            let mut digests: BTreeMap<String, Digest> =
                read.map(|(_, file)| (file.path.clone(), file.content.text.digest().clone())).collect();
            if change == OnChange::Restart {
                digests.extend(self.programs.iter().map(|program| (program.path.clone(), program.blob.digest.clone())));
            }
            let listing: String = digests.iter().map(|(path, digest)| format!("{digest} {path}\n")).collect();
            (digests.into_keys().collect(), Some(Digest::of(listing)))
        };
        let ((restarts_for, restart), (reloads_for, reload)) = (inputs(OnChange::Restart), inputs(OnChange::Reload));
        let program = self.programs.iter().find(|program| Some(&program.path) == unit.program.as_ref());
        DesiredUnit {
            name: unit.name.clone(),
            program: program.map(|program| program.blob.digest.clone()),
            restarts_for,
            reloads_for,
            fingerprints: Fingerprints { restart, reload },
        }
    }

    /// Whether `file` is an input of `unit`. A file without a `units` list is an input of all of its playbook's units,
    /// except that a unit file or drop-in is an input only of the unit that it defines.
    fn reads(&self, unit: &Unit, file: &File) -> bool {
        if let Some(units) = &file.units {
            return units.contains(&unit.name);
        }
        let first_part = file.path.strip_prefix("/etc/systemd/system/").and_then(|rest| rest.split('/').next());
        let defined = first_part.map(|part| part.trim_end_matches(".d"));
        match defined.filter(|name| self.playbook.units.iter().any(|own| own.name == *name)) {
            Some(name) => name == unit.name,
            None => true,
        }
    }

    /// What the stamp says once all of this has passed its gate.
    pub fn contents(&self) -> Contents {
        let paths =
            |block: bool| self.files.iter().filter(move |file| file.block == block).map(|file| file.path.clone());
        Contents {
            files: paths(false).chain(self.programs.iter().map(|program| program.path.clone())).collect(),
            blocks: paths(true).collect(),
            programs: self.programs.iter().map(|program| program.blob.digest.clone()).collect(),
            units: self.units.iter().map(|unit| (unit.name.clone(), unit.fingerprints.clone())).collect(),
            images: self.images.keys().cloned().collect(),
        }
    }
}

fn is_private(file: &File) -> bool {
    file.secret || file.pki.as_deref().is_some_and(pki_files::is_private)
}

/// Refuses a secret file that the host's other users could read. This is not among the checks in playbook/check.rs,
/// since a registry's login can make a file secret after those have run.
fn check_private(file: &File) -> Result<()> {
    let (why, help) = match file.mode {
        _ if !is_private(file) => return Ok(()),
        _ if file.block => (
            "a block leaves its file's mode as it is".to_owned(),
            "put the secret into a whole file of its own, and refer to that from the block",
        ),
        Some(mode) if mode & 0o006 != 0 => (
            format!("mode {mode:04o} opens it to every user of the host"),
            "remove `mode`, or give its reader access with `owner` and mode = \"0640\"",
        ),
        _ => return Ok(()),
    };
    Err(Error::input(format!("{} holds a secret, but {why}", file.path)).help(help))
}

fn render(inputs: &Inputs<'_>, member: &Member<'_>, file: &File, context: &Context) -> Result<DesiredFile> {
    let mode = file.mode.unwrap_or(if is_private(file) { 0o600 } else { 0o644 });
    let visibility = match &file.pki {
        Some(_) => Visibility::Generated,
        // A file that the host's other users may not read is not shown in a plan either.
        None if file.secret || mode & 0o004 == 0 => Visibility::Secret,
        None => Visibility::Shown,
    };
    let mut renewed = None;
    let mut text: Text = match (&file.pki, &file.template, inputs.resolved) {
        (Some(name), _, Some(resolved)) => {
            let pki_file = resolved.pki_files.get(&member.name).and_then(|files| files.get(name));
            let pki_file = pki_file
                .ok_or_else(|| Error::input(format!("{}: this host may not have the pki file {name:?}", file.path)))?;
            renewed = pki_file.renewed;
            pki_file.text.as_str().into()
        }
        (Some(name), _, None) => format!("placeholder for {name}\n").into(),
        (None, Some(template), _) => inputs.templates.render(template, context)?,
        (None, None, _) => file.content.as_deref().unwrap_or_default().into(),
    };
    let withheld = inputs.resolved.is_none() && visibility == Visibility::Secret;
    if withheld {
        text = "placeholder for a secret\n".into();
    } else if let Some(name) = &file.config {
        let config = member.host.components.get(name).map(|component| component.config.clone());
        text = configure(&file.path, &text, config.unwrap_or_default())
            .map_err(|why| Error::input(format!("{}: {why}", file.path)))?
            .into();
    }
    if let Some(registry) = file.registry.as_ref().filter(|_| !withheld) {
        text = registries::render(registry, &text, inputs, member)?.into();
    }
    let is_containerds = file.config.as_deref() == Some("containerd") && !withheld;
    if let Some(release) = is_containerds.then(|| inputs.version_of("containerd")).flatten() {
        text =
            containerd::config::in_version_of(&release, &text).map_err(|why| Error::input(why).at(&file.path))?.into();
    }
    if file.block && !text.is_empty() && !text.ends_with('\n') {
        text = format!("{text}\n").into();
    }
    Ok(DesiredFile {
        path: file.path.clone(),
        content: Content { text, visibility },
        mode,
        owner: file.owner.clone().unwrap_or_else(|| "root:root".to_owned()),
        block: file.block,
        renewed,
    })
}

/// Merges the operator's `config` into a rendered file, which is TOML if `path` ends in `.toml` and otherwise YAML.
pub fn configure(path: &str, text: &str, config: Map<String, Value>) -> Result<String, String> {
    if path.ends_with(".toml") {
        let mut document: Value = toml::from_str(text).map_err(|error| error.to_string())?;
        overlay(&mut document, config.into());
        toml::to_string(&document).map_err(|error| error.to_string())
    } else {
        let mut document: Value = serde_saphyr::from_str(text).map_err(|error| error.to_string())?;
        overlay(&mut document, config.into());
        serde_saphyr::to_string(&document).map_err(|error| error.to_string())
    }
}
