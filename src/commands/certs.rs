//! Lists the cluster's certificates, and renews them in a run that needs no API and no artifact.

use std::time::SystemTime;

use serde::Serialize;
use time::OffsetDateTime;

use crate::error::Result;
use crate::event::Events;
use crate::host::HostReader;
use crate::pipeline::{Operation, Options, ProbeResults};
use crate::pki::expiry::{self, Certificate};
use crate::pki::rotation::KeyName;
use crate::plan::{Drain, Intent, Scope};
use crate::playbook::{File, Library, Playbook};
use crate::probe::PKI_FOLDER;
use crate::project::Project;
use crate::state::identify;

/// The result of `kpush certs`.
#[derive(Serialize)]
pub struct Listing {
    pub certificates: Vec<Listed>,
    pub warnings: Vec<String>,
    pub unreachable: Vec<String>,
}

/// One certificate in the listing.
#[derive(Serialize)]
pub struct Listed {
    /// The host that has the certificate, or None for an authority, which is the same everywhere.
    pub host: Option<String>,
    pub path: String,
    /// The certificate's subject. Like `expires` and `days_left`, it is None if the file is missing or no certificate.
    pub subject: Option<String>,
    pub expires: Option<String>,
    /// Whole days until the certificate expires, and below zero once it has.
    pub days_left: Option<i64>,
    /// Whether the certificate cannot be read, has expired, or is in its last days.
    pub needs_attention: bool,
}

impl Listing {
    pub fn is_well(&self) -> bool {
        self.unreachable.is_empty() && self.certificates.iter().all(|listed| !listed.needs_attention)
    }
}

fn leaves(playbook: &Playbook) -> impl Iterator<Item = &File> {
    let is_leaf = |name: &str| name.ends_with(".crt") && !name.ends_with("ca.crt");
    playbook.files.iter().filter(move |file| file.pki.as_deref().is_some_and(is_leaf))
}

fn scope(library: &Library) -> Scope {
    let playbooks = library.playbooks.iter().filter(|playbook| leaves(playbook).next().is_some());
    Scope { only: playbooks.map(|playbook| playbook.name.clone()).collect(), ..Scope::default() }
}

pub async fn list(project: &Project, fleet: &impl HostReader, now: OffsetDateTime, events: &Events) -> Result<Listing> {
    let probed = ProbeResults::take_serving(project, fleet, &scope(&project.library), events).await?;
    let (keys, record) = probed.existing()?;
    let members = identify(&project.inventory, &probed.states, Some(record))?;
    let listed = |host: Option<String>, path: String, certificate: Option<Certificate>| {
        let end = certificate.as_ref().map(|certificate| certificate.expires);
        let text = |end: OffsetDateTime| {
            humantime::format_rfc3339_seconds(SystemTime::from(end.max(OffsetDateTime::UNIX_EPOCH))).to_string()
        };
        Listed {
            host,
            needs_attention: certificate.as_ref().is_none_or(|certificate| certificate.is_ending(&path, now)),
            path,
            subject: certificate.map(|certificate| certificate.subject),
            expires: end.map(text),
            days_left: end.map(|end| (end - now).whole_seconds().div_euclid(24 * 60 * 60)),
        }
    };
    let mut certificates: Vec<Listed> =
        expiry::authorities(keys).map(|(name, read)| listed(None, format!("{PKI_FOLDER}/{name}"), read)).collect();
    // During a rotation, each of those files has a second authority.
    for ((name, _), key) in expiry::authorities(keys).zip(KeyName::Authorities.parts()) {
        let spare = keys.rotated.spares.get(&key).map(|spare| Certificate::read(spare.certificate.as_bytes()));
        certificates.extend(spare.map(|read| listed(None, format!("{PKI_FOLDER}/{name}"), read)));
    }
    for member in members.iter().filter(|member| record.hosts.contains_key(&member.name)) {
        let Some(state) = member.state else { continue };
        certificates.extend(project.playbooks[member.id].iter().flat_map(|it| leaves(it)).map(|file| {
            let path = expiry::in_use(state, &file.path);
            listed(Some(member.name.to_string()), path.to_owned(), state.content(path).and_then(Certificate::read))
        }));
    }
    let unreachable = probed.missed().map(|(_, error)| error.message.clone()).collect();
    let warnings = probed.expiry_warnings(&members, now).into_iter().chain(probed.maintenance_notes()).collect();
    Ok(Listing { certificates, warnings, unreachable })
}

/// The options of `certs renew`.
pub fn renewal(library: &Library) -> Options {
    Options {
        operation: Operation::Renew,
        scope: scope(library),
        intent: Intent::Renew,
        drain: Drain::Skip,
        ..Options::default()
    }
}
