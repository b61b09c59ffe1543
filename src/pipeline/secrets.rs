//! Reads the secrets that the inventory only points to: static tokens, and the TLS files of the pod network. A declared
//! token whose value cannot be had keeps the one that the masters have.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use super::reverts;
use crate::components::network;
use crate::decide::Decided;
use crate::error::{Error, Result};
use crate::inventory::{Role, Secret, SecretSource};
use crate::plan::WithoutFlag;
use crate::playbook::TOKENS_FILE;
use crate::project::{Project, folder};
use crate::render::component_files::secret_words;
use crate::render::pki_files::PkiFile;
use crate::render::{Documents, PkiFiles};
use crate::state::backup_secrets::BackupSecrets;
use crate::state::secret_history::{Marker, Named};
use crate::state::{Member, tokens};

/// Adds the pod network's TLS files to each host's `pki_files`, and returns them for use in the network's manifest.
pub fn add_network_tls(project: &Project, pki_files: &mut PkiFiles) -> Result<Documents> {
    let paths = network::of(project.inventory.network.engine).tls_files(&project.inventory.network).into_iter();
    let texts: Documents =
        paths.map(|(name, path)| Ok((name.to_owned(), project.text(path)?))).collect::<Result<_>>()?;
    for files in pki_files.values_mut() {
        files.extend(texts.iter().map(|(name, text)| (name.clone(), PkiFile { text: text.clone(), renewed: None })));
    }
    Ok(texts)
}

/// The secret's text, trimmed. Empty when its variable or file is absent.
fn read(project: &Project, source: &SecretSource) -> Result<String> {
    let text = match source {
        SecretSource::Env(variable) => std::env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned(),
        SecretSource::File(path) => match folder::locate(&project.folder, path).metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            _ => project.text(path)?,
        },
    };
    Ok(text.trim().to_owned())
}

/// Every token, stored secret and word of a secret file that can be read, for `diagnose` to redact. It includes tokens that a run would refuse as
/// malformed. A secret of several lines comes line by line, as a journal would have it.
pub fn readable(project: &Project) -> impl Iterator<Item = String> {
    let stored = project.inventory.secrets.values().filter_map(|secret| match secret {
        Secret::Stored(source) => crate::project::secrets::stored(source, &project.folder).ok(),
        Secret::Command(_) => None,
    });
    let lines = stored.flat_map(|text| Vec::from_iter(text.lines().map(|line| line.trim().to_owned())));
    let files = project.playbooks.values().flatten().flat_map(|playbook| &playbook.files);
    let files = BTreeSet::from_iter(files.filter(|file| file.is_components && file.secret).map(|file| &file.bytes[..]));
    let words = files.into_iter().flat_map(|bytes| secret_words(str::from_utf8(bytes).unwrap_or_default()));
    let tokens = project.inventory.tokens.values().filter_map(|token| match &token.source {
        Secret::Stored(source) => read(project, source).ok(),
        Secret::Command(_) => None,
    });
    tokens.chain(lines).chain(words.map(str::to_owned))
}

type ByToken<'a> = BTreeMap<&'a str, String>;

/// The tokens' values, and for each of the others why it has none. Fails on a malformed or duplicate value.
async fn available(project: &Project) -> Result<(ByToken<'_>, ByToken<'_>)> {
    let (mut values, mut absent) = (ByToken::new(), ByToken::new());
    for (name, token) in &project.inventory.tokens {
        let found = match &token.source {
            Secret::Stored(source) => Some(read(project, source)?)
                .filter(|value| !value.is_empty())
                .ok_or_else(|| format!("{source} is absent or empty")),
            command => crate::project::secrets::read(command, &project.folder).await.map_err(|error| error.message),
        };
        let value = match found {
            Ok(value) => value.trim().to_owned(),
            Err(why) => {
                absent.insert(name, why);
                continue;
            }
        };
        if !tokens::is_usable(&value) {
            return Err(Error::input(format!(
                "the token of {name} has a space, a second line, a comma, a quote or is not ASCII"
            ))
            .help("make one with `openssl rand -hex 32`"));
        }
        if let Some((other, _)) = values.iter().find(|(_, known)| **known == value) {
            return Err(Error::input(format!("{other} and {name} have the same token")).help("give each its own"));
        }
        values.insert(name, value);
    }
    Ok((values, absent))
}

/// Adds the static token file to each master's `pki_files`. Returns a note for each token whose value is absent or held
/// back.
pub async fn add_tokens(
    project: &Project,
    members: &[Member<'_>],
    decided: &Decided,
    backup_secrets: Option<&BackupSecrets>,
    without_flag: WithoutFlag,
    pki_files: &mut PkiFiles,
) -> Result<Vec<String>> {
    let (declared, (mut available, absent)) = (&project.inventory.tokens, available(project).await?);
    let marker = Marker::new(&decided.keys);
    // In a restore every master may have missed a revocation, so their files do not show what is in force.
    let in_force = if backup_secrets.is_some() { Named::new() } else { reverts::tokens_in_force(&marker, members) };
    let is_earlier = |value: &str| {
        let mark = marker.token(value);
        decided.record.history.tokens.earlier.contains(&mark) && !in_force.contains_key(&mark)
    };
    let held_back = available.extract_if(.., |_, value| without_flag == WithoutFlag::LeftOut && is_earlier(value));
    let mut notes = Vec::from_iter(
        held_back
            .map(|(name, _)| format!("the token of {name} is left as it is, as its change needs `kpush up --revert`")),
    );

    // A master that was away may still have a token that the others have given up.
    let masters = || members.iter().filter(|member| member.host.role == Role::Master);
    let on = |member: &Member<'_>, name: &str| {
        tokens::installed(member.state?, name).filter(|value| !is_earlier(value)).map(str::to_owned)
    };
    let on_any_master = |name: &str| {
        let from_backup = || backup_secrets?.token(name).filter(|value| !is_earlier(value)).map(str::to_owned);
        masters().find_map(|member| on(member, name)).or_else(from_backup)
    };
    for member in masters() {
        let Some(files) = pki_files.get_mut(&member.name) else { continue };
        let value =
            |name: &str| available.get(name).cloned().or_else(|| on(member, name)).or_else(|| on_any_master(name));
        files.insert(TOKENS_FILE.to_owned(), PkiFile { text: tokens::file(declared, value), renewed: None });
    }
    notes.extend(absent.into_iter().map(|(name, why)| {
        let outcome = if on_any_master(name).is_some() { "stays as it is" } else { "is not set" };
        format!("{why}, so the token of {name} {outcome}")
    }));
    Ok(notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_token_that_is_refused_keeps_none_from_being_blanked() {
        let folder = tempfile::tempdir().unwrap();
        let inventory = crate::inventory::starter(
            "test",
            "k3x9q2",
            (&crate::playbook::release::suggested(), crate::inventory::Profile::Default),
            &[],
            &[],
        ) + "[tokens]\nbad.file = 'bad'\ngood.file = 'good'\nunreadable.file = '.'\n[secrets]\nkey.file = 'key'\n";
        std::fs::write(folder.path().join("key"), "first\n second\n").unwrap();
        for (name, text) in [("kpush.toml", inventory.as_str()), ("bad", "a,b\n"), ("good", "0123abcd\n")] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let project = Project::load(&folder.path().join("kpush.toml"), Default::default()).unwrap();
        assert!(available(&project).await.is_err());
        assert_eq!(Vec::from_iter(readable(&project)), ["a,b", "0123abcd", "first", "second"]);
    }
}
