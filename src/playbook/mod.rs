//! Playbooks and templates: the built-in ones, and the user's on top of them.
//! A `Library` has been checked against its inventory and is in running order.

mod addons;
pub mod builtin;
mod check;
mod labels;
mod model;
mod order;
pub mod pods;
pub mod release;
mod selector;

use std::collections::BTreeMap;

pub use addons::{AddonFiles, HELM_PLAYBOOK, outside_name, shown_name};
pub use model::*;
pub use selector::{Selector, TOKENS_FILE, TOKENS_PATH, gets_crictl, supplied};

use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory, before_any_password, check_tokens, url};

/// All of a project's playbooks, in running order, and its templates.
#[derive(Clone, Debug)]
pub struct Library {
    pub playbooks: Vec<Playbook>,
    pub templates: BTreeMap<String, String>,
    /// The user's files that take the place of built-in ones.
    pub replacements: Vec<String>,
    pub add_ensured: AddEnsured,
}

/// A function that adds to one host's playbook the files that its `ensure` stands for. It is passed in because only
/// `components` knows those files, and this module may not import it.
pub type AddEnsured = fn(&mut Playbook, &Inventory, &Host);

impl Library {
    /// Builds and checks the library. `playbooks` and `templates` are the user's, as text by name.
    pub fn new(
        inventory: &Inventory,
        playbooks: &BTreeMap<String, String>,
        templates: BTreeMap<String, String>,
        addons: &AddonFiles,
        add_ensured: AddEnsured,
    ) -> Result<Self> {
        let mut replacements = Vec::new();
        let mut texts: BTreeMap<&str, (&str, Origin)> =
            builtin::playbooks().map(|(name, text)| (name, (text, Origin::BuiltIn))).collect();
        for (name, text) in playbooks {
            let origin = if texts.contains_key(name.as_str()) {
                replacements.push(format!("playbooks/{name}.toml"));
                Origin::Replacement
            } else {
                Origin::User
            };
            texts.insert(name, (text, origin));
        }
        let mut all_templates: BTreeMap<String, String> =
            builtin::templates().map(|(name, text)| (name.to_owned(), text.to_owned())).collect();
        for (name, text) in templates {
            if all_templates.insert(name.clone(), text).is_some() {
                replacements.push(format!("templates/{name}"));
            }
        }

        let parsed = texts.into_iter().map(|(name, (text, origin))| Ok(Playbook { origin, ..parse(name, text)? }));
        let mut parsed = Error::gather(parsed)?;
        parsed.extend(addons::playbooks(inventory, addons, &parsed)?);
        all_templates.extend(parsed.iter_mut().flat_map(take_command_templates));
        let of_addons = addons.values().flatten().filter(|(name, _)| name.ends_with(".j2"));
        all_templates.extend(of_addons.map(|(name, text)| (name.clone(), text.clone())));
        let library = Self { playbooks: order::sort(parsed)?, templates: all_templates, replacements, add_ensured };
        check::library(&library, inventory)?;
        Ok(library)
    }

    pub fn get(&self, name: &str) -> Option<&Playbook> {
        self.playbooks.iter().find(|playbook| playbook.name == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.playbooks.iter().map(|playbook| playbook.name.as_str())
    }

    /// The artifacts that playbooks take files from, with repeats.
    pub fn artifacts(&self) -> impl Iterator<Item = &str> {
        self.playbooks.iter().flat_map(Playbook::artifact_names)
    }

    /// What `host` should have, in running order.
    pub fn on_host(&self, inventory: &Inventory, host: &Host) -> Vec<Playbook> {
        let mut all = Vec::from_iter(self.playbooks.iter().filter_map(|playbook| playbook.on_host(inventory, host)));
        all.iter_mut().for_each(|playbook| (self.add_ensured)(playbook, inventory, host));
        hand_over_inputs(&mut all);
        let (modest, others): (Vec<_>, Vec<_>) = all.iter_mut().partition(|playbook| playbook.gives_way);
        for playbook in modest {
            let is_taken = |path: &str| others.iter().any(|other| other.has(path));
            playbook.files.retain(|file| !is_taken(&file.path));
            playbook
                .units
                .retain(|unit| others.iter().all(|it| !it.runs(&unit.name) && !it.masked.contains(&unit.name)));
            playbook.artifacts.retain(|program| !is_taken(&program.path) && !self.is_users(&program.artifact));
        }
        all
    }

    /// A question for each command that is no template, and names one of a template's values as if it were.
    pub fn doubts(&self) -> Vec<String> {
        let names_a_value = |text: &String| {
            let starts = ["host.", "vars.", "cluster.", "network.", "secrets.", "hosts", "masters"];
            text.split("{{").skip(1).any(|rest| starts.iter().any(|start| rest.trim_start().starts_with(start)))
        };
        let doubts = self.playbooks.iter().flat_map(|playbook| {
            let numbered = (1..).zip(&playbook.commands);
            numbered.filter(|(_, it)| it.template.is_none() && it.texts().any(names_a_value)).map(|(number, _)| {
                format!(
                    "playbooks/{}.toml: command {number} runs with its {{{{ }}}} as typed; did you mean `template = true`? \
                     If not, set it to false",
                    playbook.name
                )
            })
        });
        doubts.collect()
    }

    /// Whether a playbook that the user wrote takes a program from this artifact.
    fn is_users(&self, artifact: &str) -> bool {
        let written =
            self.playbooks.iter().filter(|playbook| playbook.origin != Origin::BuiltIn && !playbook.gives_way);
        written.flat_map(|playbook| &playbook.artifacts).any(|program| program.artifact == artifact)
    }
}

/// Moves each file that names another playbook's unit into that playbook. The file is then written before the unit
/// starts, a change to it restarts the unit through its gate, and an undo puts the two back together.
fn hand_over_inputs(playbooks: &mut [Playbook]) {
    for giver in 0..playbooks.len() {
        for file in std::mem::take(&mut playbooks[giver].files) {
            let unit = file.units.iter().flatten().next().filter(|unit| !playbooks[giver].runs(unit));
            let taker = unit.and_then(|unit| playbooks.iter().position(|playbook| playbook.runs(unit)));
            playbooks[taker.unwrap_or(giver)].files.push(file);
        }
    }
}

/// Puts a template's name in the place of each text of the playbook's commands that is one, and returns those templates.
fn take_command_templates(playbook: &mut Playbook) -> Vec<(String, String)> {
    let mut templates = Vec::new();
    for (number, command) in (1..).zip(&mut playbook.commands).filter(|(_, command)| command.is_template()) {
        for (key, text) in command.check.iter_mut().map(|text| ("check", text)).chain([("run", &mut command.run)]) {
            let name = format!("../playbooks/{}.toml: `{key}` of command {number}", playbook.name);
            templates.push((name.clone(), std::mem::replace(text, name)));
        }
    }
    templates
}

fn parse(name: &str, text: &str) -> Result<Playbook> {
    check_tokens(text, &format!("playbooks/{name}.toml"))?;
    let playbook: Playbook = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let index = before.matches('\n').count();
        Error::input(format!("playbooks/{name}.toml:{}: {}", index + 1, url::hidden(error.message().trim())))
            .evidence(before_any_password(text.lines().nth(index).unwrap_or_default()))
    })?;
    Ok(Playbook { name: name.to_owned(), ..playbook })
}
