//! Renders one playbook for one host: every file's content, and a fingerprint of every unit's inputs. A file that holds
//! a secret is never left open to the host's other users.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};

use super::context::Context;
use super::{Inputs, component_files, pki_files, placeholder, registries};
use crate::components::kubelet;
use crate::components::profile;
use crate::components::runtime::containerd;
use crate::error::{Error, Result};
use crate::inventory::{Profile, overlay};
use crate::names::{Blob, Digest};
use crate::playbook::{Command, Ensure, File, OnChange, Playbook, Unit, shown_name, supplied};
use crate::probe::PackageManager;
use crate::probe::health::Check;
use crate::probe::stamp::{Contents, Fingerprints, Trigger};
use crate::state::Member;
use crate::text::Text;

/// What one playbook should put on one host.
#[derive(Clone, Debug)]
pub struct Desired {
    pub playbook: Arc<Playbook>,
    pub files: Vec<DesiredFile>,
    pub programs: Vec<Program>,
    pub units: Vec<DesiredUnit>,
    pub commands: Vec<DesiredCommand>,
    /// The image archives to load, each with its name, by the key under which the stamp notes it.
    pub images: BTreeMap<String, (String, Blob)>,
}

#[derive(Clone, Debug)]
pub struct DesiredFile {
    pub path: String,
    pub content: Content,
    pub mode: u32,
    pub owner: String,
    pub form: Form,
    /// Why the certificate in this file was newly issued, or None if it was not.
    pub renewed: Option<&'static str>,
}

/// What kpush puts at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Whole,
    Block,
    /// A symbolic link, whose target is the content.
    Link,
    Absent,
}

/// A command with its texts rendered.
#[derive(Clone, Debug)]
pub struct DesiredCommand {
    pub command: Command,
    /// Whether its check has been seen to fail.
    pub fails: bool,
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
    /// Bytes that are no text, which the content holds in base64. Like a secret otherwise.
    Binary,
}

impl Content {
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match self.visibility {
            Visibility::Binary => STANDARD.decode(self.text.as_bytes()).unwrap_or_default().into(),
            _ => self.text.as_bytes().into(),
        }
    }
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
    pub fn new(inputs: &Inputs<'_>, member: &Member<'_>, playbook: &Arc<Playbook>, context: &Context) -> Result<Self> {
        let mut own = Playbook::clone(playbook);
        let has_apt = member.state.is_some_and(|state| state.facts.package_manager == Some(PackageManager::Apt));
        own.files.retain(|file| has_apt || !file.needs_apt);
        let stamp = member.state.and_then(|state| state.stamps.get(&playbook.name));
        let is_adopted = stamp.is_some_and(|stamp| stamp.owns.files.contains(kubelet::KUBEADM_DROP_IN));
        own.files.extend((is_adopted && playbook.ensures(Ensure::Node)).then(kubelet::kubeadm_mask));
        let at = |error: Error| error.at(format!("playbooks/{}.toml", playbook.name));
        let files = own.files.iter_mut().map(|file| {
            let text = written(inputs, file, context).map_err(|mut error| {
                // The evidence is a line of the template, which may hold the secret itself.
                error.evidence.retain(|_| !(file.is_components && file.secret));
                error
            })?;
            file.secret |= file.template.is_some() && placeholder::is_in(&text);
            if file.is_components {
                file.secret |= component_files::has_private_key(&text);
                component_files::check(inputs.inventory, member.host, file, &text)?;
            }
            check_private(file).map_err(at)?;
            render(inputs, member, file, text)
        });
        let commands = playbook.commands.iter().map(|command| render_command(inputs, member, command, context));
        let mut desired = Self {
            files: files.collect::<Result<_>>()?,
            commands: commands.collect::<Result<_>>()?,
            playbook: if own == **playbook { Arc::clone(playbook) } else { Arc::new(own) },
            programs: Vec::new(),
            units: Vec::new(),
            images: BTreeMap::new(),
        };
        if let Some(resolved) = inputs.resolved {
            for program in playbook.artifacts.iter().filter(|program| supplied(inputs.inventory, &program.artifact)) {
                let (artifact, file) = (&program.artifact, program.file());
                let build = resolved.build(inputs.inventory, member.host, artifact);
                let Some((build, blob)) =
                    build.and_then(|build| Some((build, build.files.get(&member.arch)?.get(file)?)))
                else {
                    return Err(Error::failed(format!(
                        "the chosen build of {artifact} has no {file} for {}",
                        member.arch
                    ))
                    .help(format!(
                        "it was recorded before {file} was asked for; take that out of the inventory for this run"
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
        desired.fingerprint();
        Ok(desired)
    }

    /// Works out the units' fingerprints, which must be done again whenever a file's content is changed.
    pub fn fingerprint(&mut self) {
        self.units = self.playbook.units.iter().map(|unit| self.unit(unit)).collect();
    }

    /// The contents that may have a secret's placeholder, which are those of secret templates.
    pub fn secret_texts(&mut self) -> impl Iterator<Item = &mut Text> {
        let files = self.playbook.files.iter().zip(&mut self.files);
        files.filter(|(file, _)| file.secret && file.template.is_some()).map(|(_, file)| &mut file.content.text)
    }

    /// The trigger of a command that follows any of this host's files.
    pub fn trigger(&self, command: &Command) -> Option<Trigger> {
        let files = self.files.iter().map(|file| (&file.path, file.content.text.digest()));
        let all = files.chain(self.programs.iter().map(|program| (&program.path, &program.blob.digest)));
        let read = BTreeMap::from_iter(all.filter(|(path, _)| command.on_change.contains(*path)));
        let inputs = Some(Digest::of(serde_json::json!(read).to_string()));
        (!read.is_empty()).then(|| Trigger {
            paths: read.into_keys().cloned().collect(),
            inputs,
            timeout: command.timeout,
        })
    }

    /// Fingerprints a unit's inputs: the files that it reads, and the playbook's programs.
    fn unit(&self, unit: &Unit) -> DesiredUnit {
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

    /// What the stamp says once all of this has passed its gate. The planner adds what depends on how the host was
    /// before: its users, directories and absent files.
    pub fn contents(&self) -> Contents {
        let paths = |form: Form| self.files.iter().filter(move |file| file.form == form).map(|file| file.path.clone());
        let programs = self.programs.iter().map(|program| program.path.clone());
        let trigger = |it: &DesiredCommand| Some((it.command.run.clone(), self.trigger(&it.command)?));
        Contents {
            files: paths(Form::Whole).chain(paths(Form::Link)).chain(programs).collect(),
            blocks: paths(Form::Block).collect(),
            masked: self.playbook.masked.clone(),
            triggers: self.commands.iter().filter_map(trigger).collect(),
            disrupts: self.playbook.disrupts,
            programs: self.programs.iter().map(|program| program.blob.digest.clone()).collect(),
            units: self.units.iter().map(|unit| (unit.name.clone(), unit.fingerprints.clone())).collect(),
            images: self.images.keys().cloned().collect(),
            ..Contents::default()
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

fn render_command(
    inputs: &Inputs<'_>,
    member: &Member<'_>,
    command: &Command,
    context: &Context,
) -> Result<DesiredCommand> {
    let mut command = command.clone();
    if command.is_template() {
        for text in command.check.iter_mut().chain([&mut command.run]) {
            let rendered = inputs.templates.render(text, context)?;
            if placeholder::is_in(&rendered) {
                let error = Error::input("a secret cannot go into a command, which plans and process lists show");
                return Err(error.at(shown_name(text)).help("put it in a file, and have the command read that"));
            }
            *text = rendered.to_string();
        }
    }
    let check = command.check.clone().map(Check::Command);
    let fails = check.zip(member.state).is_some_and(|(check, state)| !state.health.passes(&check));
    Ok(DesiredCommand { command, fails })
}

/// The file's content as the playbook gives it, before any secret, key or setting goes in.
fn written(inputs: &Inputs<'_>, file: &File, context: &Context) -> Result<Text> {
    let declared = &inputs.inventory.secrets;
    if let Some(template) = &file.template {
        let text = inputs.templates.render(template, context)?;
        if placeholder::is_in(&text) && placeholder::is_damaged(&Value::from(&*text), declared.keys()) {
            return Err(Error::input("a secret takes no filter but `json`").at(shown_name(template)));
        }
        return Ok(text);
    }
    let content = file.content.as_deref().unwrap_or_default();
    if let Some((_, name)) = placeholder::named(content).find(|(_, name)| declared.contains_key(*name)) {
        let error = Error::input(format!("its `content` has {{{{ secrets.{name} }}}}, and is no template"));
        return Err(error.at(&file.path).help("move it into a `template`"));
    }
    Ok(match (&file.source, str::from_utf8(&file.bytes)) {
        (Some(_), Ok(text)) => text.into(),
        (Some(_), Err(_)) => STANDARD.encode(&file.bytes).into(),
        (None, _) => file.link.as_deref().unwrap_or(content).into(),
    })
}

fn render(inputs: &Inputs<'_>, member: &Member<'_>, file: &File, written: Text) -> Result<DesiredFile> {
    let mode = file.mode.unwrap_or(if is_private(file) { 0o600 } else { 0o644 });
    let is_hidden = file.pki.is_none() && (file.secret || mode & 0o004 == 0);
    // What the profile closes is no secret, so plans go on showing it.
    let is_closed = inputs.inventory.cluster.profile == Profile::Hardened && profile::closes(&file.path);
    let mode = if is_closed && file.mode.is_none() && !is_private(file) { profile::CLOSED_MODE } else { mode };
    let withheld = inputs.resolved.is_none() && is_hidden;
    let visibility = match &file.pki {
        Some(_) => Visibility::Generated,
        None if !withheld && str::from_utf8(&file.bytes).is_err() => Visibility::Binary,
        // A file that the host's other users may not read is not shown in a plan either.
        None if is_hidden => Visibility::Secret,
        None => Visibility::Shown,
    };
    let mut renewed = None;
    let mut text: Text = match (&file.pki, inputs.resolved) {
        (Some(name), Some(resolved)) => {
            let pki_file = resolved.pki_files.get(&member.name).and_then(|files| files.get(name));
            let pki_file = pki_file
                .ok_or_else(|| Error::input(format!("{}: this host may not have the pki file {name:?}", file.path)))?;
            renewed = pki_file.renewed;
            pki_file.text.as_str().into()
        }
        (Some(name), None) => format!("placeholder for {name}\n").into(),
        (None, _) => written,
    };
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
    let release = || {
        let stated = member.host.components.get("containerd").and_then(|own| own.config_version);
        inputs.version_of("containerd").or_else(|| stated.map(containerd::config::first_release_with))
    };
    if let Some(release) = is_containerds.then(release).flatten() {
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
        form: match file {
            File { block: true, .. } => Form::Block,
            File { link: Some(_), .. } => Form::Link,
            File { absent: true, .. } => Form::Absent,
            _ => Form::Whole,
        },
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
