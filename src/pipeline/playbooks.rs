//! Gives hosts' rendered playbooks what no template may see or can know: the secrets, and the results of the checks that
//! are templates themselves.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use secrecy::ExposeSecret as _;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::host::HostReader;
use crate::plan::WithoutFlag;
use crate::playbook::Origin;
use crate::probe::health::{Check, HealthRequest};
use crate::project::{Project, secrets};
use crate::render::component_files::secret_words;
use crate::render::placeholder::{self, Secrets};
use crate::render::{Desired, DesiredCommand, Rendered};
use crate::state::Member;

/// No entry of `[secrets]` can have this name. It sorts after theirs, so they are blanked whole before any word is.
const IN_FILES: &str = "~files";

/// Reads the secrets that hosts' files use, and puts them in. A command that is about something else leaves out a user's
/// playbook whose secret it cannot read, and gets a note.
pub async fn add_secrets(project: &Project, rendered: &mut Rendered, without_flag: WithoutFlag) -> Result<Vec<String>> {
    rendered.revealed = of_component_files(rendered);
    let declared = &project.inventory.secrets;
    if declared.is_empty() {
        return Ok(Vec::new());
    }
    let used = |desired: &mut Desired| {
        BTreeSet::from_iter(
            desired.secret_texts().flat_map(|it| placeholder::used(&Value::from(&**it), declared.keys())),
        )
    };
    let mut read = BTreeMap::new();
    for name in BTreeSet::from_iter(rendered.hosts.values_mut().flatten().flat_map(used)) {
        let value = secrets::read(&declared[name], &project.folder).await;
        read.insert(name, value.map_err(|error| error.at(format!("secrets.{name}"))));
    }
    let (mut notes, mut errors) = (BTreeSet::new(), Vec::new());
    for all in rendered.hosts.values_mut() {
        all.retain_mut(|desired| {
            let own = used(desired).into_iter().map(|name| Ok((name.clone(), read[name].clone()?.into())));
            match own.collect::<Result<Secrets>>() {
                Ok(secrets) => reveal(desired, &secrets),
                // No host can do without a built-in playbook, which has the secret if one of its units reads the file.
                Err(error) if without_flag == WithoutFlag::LeftOut && desired.playbook.origin == Origin::User => {
                    notes.insert(format!("{} is left as it is: {}", desired.playbook.name, error.message));
                    return false;
                }
                Err(error) => errors.push(Err::<(), _>(error)),
            }
            true
        });
    }
    rendered.revealed.extend(read.into_iter().filter_map(|(name, value)| Some((name.clone(), value.ok()?.into()))));
    Error::gather(errors).map(|_| notes.into_iter().collect())
}

/// The words of the components' secret files, one to a line, under the name `IN_FILES`.
fn of_component_files(rendered: &Rendered) -> Secrets {
    let files = rendered.hosts.values().flatten().flat_map(|desired| desired.playbook.files.iter().zip(&desired.files));
    let secret = files.filter(|(file, _)| file.is_components && file.secret);
    let texts = Vec::from_iter(BTreeSet::from_iter(secret.map(|(_, file)| &*file.content.text))).join("\n");
    Secrets::from_iter((!texts.is_empty()).then(|| (IN_FILES.to_owned(), secret_words(&texts).join("\n").into())))
}

/// The error with each secret's name in the place of its value. A command or a service that fails often prints the line
/// of its configuration that it did not like.
pub fn without_secrets(mut error: Error, secrets: &Secrets) -> Error {
    for (name, value) in secrets {
        let value = value.expose_secret();
        let quoted = Value::from(value).to_string();
        let spellings = [&quoted[1..quoted.len() - 1]].into_iter().chain(value.lines().map(str::trim));
        let label = if name == IN_FILES { "[redacted]".to_owned() } else { format!("[secrets.{name}]") };
        for spelling in spellings.filter(|spelling| !spelling.is_empty()) {
            error.evidence.iter_mut().for_each(|line| *line = line.replace(spelling, &label));
        }
    }
    error.others = error.others.into_iter().map(|other| without_secrets(other, secrets)).collect();
    error
}

fn reveal(desired: &mut Desired, secrets: &Secrets) {
    if secrets.is_empty() {
        return;
    }
    for text in desired.secret_texts() {
        let mut value = Value::from(&**text);
        placeholder::fill(&mut value, secrets);
        *text = value.as_str().unwrap_or_default().into();
    }
    desired.fingerprint();
}

/// Runs the checks that are templates, in one request to each host that has any.
pub async fn run_checks(fleet: &impl HostReader, members: &[Member<'_>], rendered: &mut Rendered) -> Result<()> {
    let ids = BTreeMap::from_iter(members.iter().map(|member| (&member.name, member.id)));
    let check = |it: &DesiredCommand| it.command.check.clone().filter(|_| it.command.is_template()).map(Check::Command);
    let asked = rendered.hosts.iter_mut().map(async |(name, all)| {
        let checks = BTreeSet::from_iter(all.iter().flat_map(|desired| &desired.commands).filter_map(check));
        if checks.is_empty() {
            return Ok(());
        }
        let health = fleet.health(ids[name], &HealthRequest { checks, ..HealthRequest::default() }).await;
        let health = health.map_err(|error| error.at(name))?;
        for command in all.iter_mut().flat_map(|desired| &mut desired.commands) {
            command.fails |= check(command).is_some_and(|check| !health.passes(&check));
        }
        Ok(())
    });
    Error::gather(join_all(asked).await).map(drop)
}
