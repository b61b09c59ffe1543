//! Decides whether a host's key is believed. A changed or revoked key is refused under every policy.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::endpoint::Endpoint;
use super::known_hosts::{Entry, KnownHosts, Marker, wildcard};
use super::lock;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::HostKeys;
use crate::names::quote;

/// A key that nothing speaks for or against.
#[derive(Clone, Debug, PartialEq)]
pub struct Stranger {
    pub name: String,
    pub key: PublicKey,
    /// Where it would be recorded.
    file: PathBuf,
}

impl Stranger {
    pub fn describe(&self) -> String {
        format!("{} {}", self.name, describe(&self.key))
    }

    pub fn refusal(&self, help: &str) -> Error {
        Error::failed(format!("the host key of {} is not known", self.name)).evidence(self.describe()).help(help)
    }
}

/// The known_hosts files, each read once.
pub struct Trust {
    files: Mutex<HashMap<PathBuf, KnownHosts>>,
    events: Events,
}

impl Trust {
    pub fn new(events: Events) -> Self {
        Self { files: Mutex::default(), events }
    }

    pub fn expect(&self, endpoint: &Endpoint) -> Result<Expected> {
        // With `UserKnownHostsFile none`, an accepted key still has to last for the run.
        let own = endpoint.known_hosts.first();
        let file = own.map_or(Path::new("/dev/null"), PathBuf::as_path);
        let others = endpoint.known_hosts.iter().skip(1);
        let others = others.chain(&endpoint.global_known_hosts);
        let mut files = lock(&self.files);
        let mut entries = Vec::new();
        for path in std::iter::once(file).chain(others.map(PathBuf::as_path)) {
            let known = match files.entry(path.to_owned()) {
                Slot::Occupied(slot) => slot.into_mut(),
                Slot::Vacant(slot) => slot.insert(KnownHosts::read(path).map_err(|error| {
                    Error::failed(format!("cannot read {}", path.display()))
                        .evidence(error.to_string())
                        .help("kpush needs that file to verify host keys: make it readable")
                })?),
            };
            entries.extend(known.find(&endpoint.known_as).cloned());
        }
        Ok(Expected {
            name: endpoint.known_as.clone(),
            principal: endpoint.principal.clone(),
            policy: endpoint.host_keys,
            file: file.to_owned(),
            entries,
        })
    }

    /// Records the key, unless another connection has recorded one for that name meanwhile.
    pub fn accept(&self, stranger: &Stranger) -> Result<()> {
        let Stranger { name, key, file } = stranger;
        let mut files = lock(&self.files);
        let known = files.entry(file.clone()).or_insert_with(|| KnownHosts::empty(file));
        let recorded = known.find(name).find(|entry| entry.marker == Marker::Plain);
        match recorded.cloned() {
            Some(entry) if entry.key.key_data() == key.key_data() => {}
            Some(entry) => return Err(changed(name, key, &entry)),
            None => {
                if let Err(error) = known.add(name, key) {
                    self.events.warn(format!("cannot record the host key of {name} in {}: {error}", file.display()));
                }
            }
        }
        Ok(())
    }
}

/// What the files say about one host.
pub struct Expected {
    name: String,
    principal: String,
    pub policy: HostKeys,
    file: PathBuf,
    entries: Vec<Entry>,
}

impl Expected {
    fn marked(&self, marker: Marker) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter();
        entries.filter(move |entry| entry.marker == marker)
    }

    fn listed(&self, marker: Marker, key: &PublicKey) -> Option<&Entry> {
        self.marked(marker).find(|entry| entry.key.key_data() == key.key_data())
    }

    pub fn has_authority(&self) -> bool {
        self.marked(Marker::Authority).next().is_some()
    }

    pub fn knows(&self, algorithm: &Algorithm) -> bool {
        self.marked(Marker::Plain).any(|entry| {
            let known = entry.key.algorithm();
            known == *algorithm || (known.is_rsa() && algorithm.clone().is_rsa())
        })
    }

    /// Succeeds with nothing if the key is believed.
    pub fn judge(&self, presented: &PublicKeyOrCertificate) -> Result<Option<Stranger>> {
        let (key, certificate) = match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
            PublicKeyOrCertificate::Certificate(signed) => (signed.public_key(), Some(signed)),
        };
        let key = PublicKey::from(key.clone());
        let signer = certificate.map(|signed| PublicKey::from(signed.signature_key().clone()));
        for key in signer.iter().chain([&key]) {
            if let Some(entry) = self.listed(Marker::Revoked, key) {
                return Err(Error::failed(format!("the host key of {} is revoked", self.name))
                    .evidence(format!("{} at {}", describe(key), place(entry)))
                    .help("give the host a new key; kpush never uses a revoked one"));
            }
        }
        if self.listed(Marker::Plain, &key).is_some() {
            return Ok(None);
        }
        if let Some((certificate, signer)) = certificate.zip(signer)
            && self.listed(Marker::Authority, &signer).is_some()
        {
            return self.check_certificate(certificate, &signer).map(|()| None);
        }
        // Known types were offered first, so a key of another type is a change too.
        if let Some(entry) = self.marked(Marker::Plain).next() {
            return Err(changed(&self.name, &key, entry));
        }
        Ok(Some(Stranger { name: self.name.clone(), key, file: self.file.clone() }))
    }

    fn check_certificate(&self, certificate: &Certificate, signer: &PublicKey) -> Result<()> {
        let principals = certificate.valid_principals();
        let names_host = |name: &String| wildcard(&name.to_lowercase(), &self.principal);
        let authority = signer.fingerprint(HashAlg::Sha256);
        let flaw = if !certificate.cert_type().is_host() {
            "it is a user's certificate".to_owned()
        } else if !certificate.critical_options().is_empty() {
            "it has critical options".to_owned()
        } else if !principals.is_empty() && !principals.iter().any(names_host) {
            format!("it is for {principals:?}, not for {}", self.principal)
        } else if certificate.validate([&authority]).is_err() {
            "it has expired, is not yet valid, or is badly signed".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::failed(format!("the host certificate of {} is not valid", self.name))
            .evidence(flaw)
            .help("sign the host's key again, or add that key to known_hosts"))
    }
}

fn changed(name: &str, key: &PublicKey, entry: &Entry) -> Error {
    Error::failed(format!("the host key of {name} has changed"))
        .evidence(format!("offered:  {}", describe(key)))
        .evidence(format!("expected: {} at {}", describe(&entry.key), place(entry)))
        .help(format!(
            "someone may be intercepting the connection; if the host was reinstalled, \
             run `ssh-keygen -R {} -f {}`",
            quote(name),
            quote(&entry.file.to_string_lossy())
        ))
}

fn describe(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}

fn place(entry: &Entry) -> String {
    format!("{}:{}", entry.file.display(), entry.line)
}
