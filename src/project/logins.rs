//! Reads the certificate authorities and passwords that an inventory points to. No message quotes either.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use x509_parser::pem::Pem;

use super::{Project, folder, secrets};
use crate::error::{Error, Result};
use crate::inventory::{Access, ByHost, Credentials, Inventory, LazyLogin, Login, Mirror, Role, Secret, url};
use crate::playbook::{Playbook, RegistryFile};
use crate::render::login_on;
use crate::state::Member;

/// Reads every authority and login. One that cannot be read is kept as an error, to fail only a run that needs it.
pub fn read(inventory: &Inventory, folder: &Path) -> Access {
    let (images, mut access) = (&inventory.images, Access::default());
    let artifacts = (inventory.artifacts.iter())
        .filter_map(|(name, it)| Some(("artifacts", name, it.source.server()?, &it.login, &it.ca)));
    let addons = (inventory.addons.own.iter())
        .filter_map(|it| Some(("addons", &it.name, url::server(it.source.download()?), &it.login, &it.ca)));
    for (table, name, server, login, ca) in artifacts.chain(addons) {
        let (key, place) = (|| (name.clone(), server.clone()), format!("{table}.{name}"));
        let pem = |path: &PathBuf| authority(path, folder).map_err(|error| error.at(format!("{place}.ca")));
        access.downloads.extend(login.iter().map(|login| (key(), credentials(login, folder, &place))));
        access.download_authorities.extend(ca.iter().map(|path| (key(), pem(path))));
    }
    if let Some(Mirror { url, ca, login }) = &inventory.mirror {
        let key = || (Access::MIRROR.to_owned(), url::server(url));
        let pem = |path: &PathBuf| authority(path, folder).map_err(|error| error.at("mirror.ca"));
        access.download_authorities.extend(ca.iter().map(|path| (key(), pem(path))));
        access.downloads.extend(login.iter().map(|login| (key(), credentials(login, folder, "mirror"))));
        access.mirror = Some(url.clone());
    }
    for (name, registry) in &images.registries {
        let place = format!("images.registries.{name:?}");
        if let Some(path) = &registry.ca {
            let pem = authority(path, folder).map_err(|error| error.at(format!("{place}.ca")));
            access.authorities.insert(name.clone(), pem);
        }
        access.logins.extend(registry.login.iter().map(|login| (name.clone(), credentials(login, folder, &place))));
    }
    let login = images.proxy.as_ref().and_then(|proxy| proxy.login.as_ref());
    Access { proxy: login.map(|login| credentials(login, folder, "images.proxy")), ..access }
}

/// Runs the commands for the passwords that these playbooks put on hosts. It runs one at a time, as each may ask a person
/// to unlock something. A failure stays in its login.
pub async fn ask_for(access: &Access, playbooks: &ByHost<Vec<Arc<Playbook>>>) {
    let files = playbooks.values().flatten().flat_map(|playbook| &playbook.files);
    let has = |wanted: RegistryFile| files.clone().any(|file| file.registry.as_ref() == Some(&wanted));
    let has_logins = has(RegistryFile::ContainerdLogins) || has(RegistryFile::KubeletLogins);
    let proxy = access.proxy.as_ref().filter(|_| has(RegistryFile::Proxy));
    for login in access.logins.values().filter(|_| has_logins).chain(proxy) {
        drop(login.get().await);
    }
}

/// The project's logins, where a registry or proxy password that cannot be read is replaced by the one that a master
/// has for the same user, with a note for each. No worker is asked, as it could then choose every other host's login.
pub fn with_masters_logins(project: &Project, members: &[Member<'_>]) -> (Access, Vec<String>) {
    let (images, mut access, mut notes) = (&project.inventory.images, project.access.clone(), Vec::new());
    let masters = members.iter().filter(|member| member.host.role == Role::Master).filter_map(|member| member.state);
    let mut fill = |slot: &mut LazyLogin, registry: Option<&str>, wanted: Option<&Login>| {
        let Some(Err(error)) = slot.known() else { return };
        let mut found = masters.clone().filter_map(|state| login_on(state, registry));
        if let Some(login) = found.find(|login| wanted.is_some_and(|wanted| wanted.user == login.user)) {
            notes.push(format!("{}, so the password stays as the masters have it", error.message));
            *slot = LazyLogin::now(Ok(login));
        }
    };
    for (name, slot) in &mut access.logins {
        fill(slot, Some(name), images.registries[name].login.as_ref());
    }
    if let Some((slot, proxy)) = access.proxy.as_mut().zip(images.proxy.as_ref()) {
        fill(slot, None, proxy.login.as_ref());
    }
    (access, notes)
}

fn authority(path: &Path, folder: &Path) -> Result<String> {
    let text = folder::text(&folder::locate(folder, path))?;
    let is_certificate = |pem: Pem| pem.label == "CERTIFICATE" && pem.parse_x509().is_ok();
    let blocks = Vec::from_iter(Pem::iter_from_buffer(text.as_bytes()).map(|pem| pem.is_ok_and(is_certificate)));
    if blocks.is_empty() || blocks.contains(&false) {
        return Err(Error::input(format!("{} must hold PEM certificates and nothing else", path.display()))
            .help("leave any key out of it"));
    }
    Ok(text)
}

/// A variable or a file is read at once. A command runs only when something asks for the login.
fn credentials(login: &Login, folder: &Path, place: &str) -> LazyLogin {
    let (Login { user, password }, place) = (login.clone(), format!("{place}.password"));
    let finish = move |password: Result<String>| {
        let password = password.map_err(|error| error.at(place))?;
        Ok(Credentials { user, password: password.trim_end_matches('\n').into() })
    };
    if let Secret::Stored(source) = &password {
        return LazyLogin::now(finish(secrets::stored(source, folder)));
    }
    let folder = folder.to_owned();
    LazyLogin::later(async move { finish(secrets::read(&password, &folder).await) })
}
