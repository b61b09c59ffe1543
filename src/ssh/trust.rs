//! Decides whether a host's key is trusted. A changed or revoked key is refused under every policy.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::endpoint::Endpoint;
use super::key_rules::KeyRules;
use super::known_hosts::{Entry, KnownHosts, Marker, wildcard};
use super::known_hosts_command::{self, KnownHostsCommand};
use super::{lock, revoked};
use crate::error::{Code, Error, Result};
use crate::event::Events;
use crate::inventory::HostKeys;
use crate::names::quote;

/// What stands for the file of a key that a provider gave.
const PROVIDER: &str = "its provider";

/// A host key that is not trusted yet, but is neither revoked nor in conflict with a known key.
#[derive(Clone, Debug, PartialEq)]
pub struct UnknownKey {
    pub name: String,
    pub key: PublicKey,
    /// The known_hosts file to which the key is written if it is accepted.
    file: PathBuf,
}

impl UnknownKey {
    pub fn describe(&self) -> String {
        format!("{} {}", self.name, describe(&self.key))
    }

    pub fn refusal(&self, help: &str) -> Error {
        Error::failed(format!("the host key of {} is not known", self.name))
            .code(Code::HostKey)
            .evidence(self.describe())
            .help(help)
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

    pub async fn expect(&self, endpoint: &Endpoint) -> Result<Expected> {
        let mut expected = self.read(endpoint)?;
        if let Some(command) = &expected.command {
            expected.hints.extend(command.ask(None).await?);
        }
        Ok(expected)
    }

    fn read(&self, endpoint: &Endpoint) -> Result<Expected> {
        // With `UserKnownHostsFile none`, accepted keys are filed under /dev/null, so that they still last for the run.
        let own = endpoint.known_hosts.first();
        let file = own.map_or(Path::new("/dev/null"), PathBuf::as_path);
        let others = endpoint.known_hosts.iter().skip(1);
        let others = others.chain(&endpoint.global_known_hosts);
        let mut files = lock(&self.files);
        let (mut entries, mut portless) = (Vec::new(), Vec::new());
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
            portless.extend(known.find(&endpoint.principal).cloned());
        }
        if let Some(keys) = &endpoint.provided_keys {
            // An earlier machine may have had this one's address, so only authorities and revocations count for that.
            entries.extend(portless.drain(..).filter(|entry| entry.marker != Marker::Plain));
            if !keys.is_empty() {
                entries.retain(|entry| entry.marker == Marker::Revoked);
                entries.extend(provided(keys)?);
            }
        }
        Ok(Expected {
            name: endpoint.known_as.clone(),
            principal: endpoint.principal.clone(),
            policy: endpoint.host_keys,
            file: file.to_owned(),
            hints: if entries.is_empty() { portless.clone() } else { Vec::new() },
            entries,
            portless,
            command: endpoint.known_hosts_command.clone(),
            revoked: endpoint.revoked.clone(),
            rules: endpoint.key_rules.clone(),
        })
    }

    /// Records the key, unless another connection has recorded one for that name meanwhile.
    pub fn accept(&self, unknown: &UnknownKey) -> Result<()> {
        let UnknownKey { name, key, file } = unknown;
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

/// Everything that known_hosts and ssh_config say about one host's key, gathered before the handshake.
pub struct Expected {
    name: String,
    principal: String,
    pub policy: HostKeys,
    file: PathBuf,
    entries: Vec<Entry>,
    /// The known_hosts entries for the host's name without a port, which are a fallback if `entries` has no key.
    portless: Vec<Entry>,
    command: Option<KnownHostsCommand>,
    /// Entries that suggest which key types to ask the host for, such as what `KnownHostsCommand` prints before the
    /// handshake. Being here does not make a key trusted.
    hints: Vec<Entry>,
    revoked: Vec<PathBuf>,
    rules: KeyRules,
}

impl Expected {
    fn marked(&self, marker: Marker) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter();
        entries.filter(move |entry| entry.marker == marker)
    }

    fn listed(&self, marker: Marker, key: &PublicKey) -> Option<&Entry> {
        self.marked(marker).find(|entry| entry.key.key_data() == key.key_data())
    }

    /// Chooses which of `algorithms` to ask the host for, as certificates and as plain keys. The types of its known
    /// keys come first.
    pub fn wanted(&self, algorithms: &[Algorithm]) -> (Vec<Algorithm>, Vec<Algorithm>) {
        let candidates = |marker| self.entries.iter().chain(&self.hints).filter(move |entry| entry.marker == marker);
        let knows = |algorithm: &Algorithm| {
            candidates(Marker::Plain).any(|entry| {
                let known = entry.key.algorithm();
                known == *algorithm || (known.is_rsa() && algorithm.clone().is_rsa())
            })
        };
        let mut certified = algorithms.to_vec();
        certified.sort_by_key(|algorithm| !knows(algorithm));
        let mut plain = certified.clone();
        plain.retain(|algorithm| self.rules.allows(algorithm.as_str()));
        certified.retain(|algorithm| self.rules.allows(&algorithm.to_certificate_type()));
        if candidates(Marker::Authority).next().is_none() && !plain.is_empty() {
            // With no authority to trust, a certificate is asked for only because a revocation list may name it. It
            // must then be of a known key's type: the handshake prefers certificates, and one of another type would
            // look like a changed key.
            let unknown = candidates(Marker::Plain).next().is_none();
            certified.retain(|algorithm| !self.revoked.is_empty() && (unknown || knows(algorithm)));
        }
        (certified, plain)
    }

    /// Returns `None` if the presented key is trusted, and the key if it is merely unknown. A key that is revoked, weak
    /// or changed is an error.
    pub async fn verify(&mut self, presented: &PublicKeyOrCertificate) -> Result<Option<UnknownKey>> {
        let (key, certificate) = match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
            PublicKeyOrCertificate::Certificate(signed) => (signed.public_key(), Some(signed)),
        };
        let key = PublicKey::from(key.clone());
        for list in &self.revoked {
            if revoked::lists(list, &key, certificate).await? {
                return Err(self.revocation(format!("{} by {}", describe(&key), list.display())));
            }
        }
        if let Some(flaw) = self.rules.weakness(&key) {
            return Err(Error::failed(format!("the host key of {} is too weak", self.name))
                .evidence(flaw)
                .help("give the host a new key"));
        }
        if let Some(command) = &self.command {
            self.entries.extend(command.ask(Some(&key)).await?);
        }
        let Some(unknown) = self.look_up(key.clone(), certificate)? else { return Ok(None) };
        // As in OpenSSH, a key that is known under the host's name without a port is trusted on any port.
        std::mem::swap(&mut self.entries, &mut self.portless);
        let has_moved = matches!(self.look_up(key, certificate), Ok(None));
        std::mem::swap(&mut self.entries, &mut self.portless);
        Ok((!has_moved).then_some(unknown))
    }

    fn revocation(&self, evidence: String) -> Error {
        Error::failed(format!("the host key of {} is revoked", self.name))
            .code(Code::HostKey)
            .evidence(evidence)
            .help("give the host a new key; kpush never uses a revoked one")
    }

    fn look_up(&self, key: PublicKey, certificate: Option<&Certificate>) -> Result<Option<UnknownKey>> {
        let signer = certificate.map(|signed| PublicKey::from(signed.signature_key().clone()));
        for key in signer.iter().chain([&key]) {
            if let Some(entry) = self.listed(Marker::Revoked, key) {
                return Err(self.revocation(format!("{} at {}", describe(key), place(entry))));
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
        // The host was asked for the types of its known keys first, so a key of another type also counts as a change.
        if let Some(entry) = self.marked(Marker::Plain).next() {
            return Err(changed(&self.name, &key, entry));
        }
        Ok(Some(UnknownKey { name: self.name.clone(), key, file: self.file.clone() }))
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
        } else if let Some(flaw) = self.rules.signature_flaw(certificate) {
            flaw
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

/// A provider's keys as entries. Those of a type that kpush does not know are skipped.
fn provided(keys: &[String]) -> Result<Vec<Entry>> {
    let entry = |(line, text): (usize, &String)| {
        Some(Entry { marker: Marker::Plain, key: text.trim().parse().ok()?, file: PROVIDER.into(), line })
    };
    Some(Vec::from_iter((1..).zip(keys).filter_map(entry))).filter(|entries| !entries.is_empty()).ok_or_else(|| {
        Error::failed("none of the host keys that its provider gives can be read")
            .code(Code::HostKey)
            .help("have the provider give each as `TYPE BASE64`")
    })
}

fn changed(name: &str, key: &PublicKey, entry: &Entry) -> Error {
    let remedy = if entry.file == Path::new(known_hosts_command::KEYWORD) {
        "correct the source of that command's keys".to_owned()
    } else if entry.file == Path::new(PROVIDER) {
        "have its provider list the new key".to_owned()
    } else {
        format!("run `ssh-keygen -R {} -f {}`", quote(name), quote(&entry.file.to_string_lossy()))
    };
    Error::failed(format!("the host key of {name} has changed"))
        .code(Code::HostKey)
        .evidence(format!("offered:  {}", describe(key)))
        .evidence(format!("expected: {} at {}", describe(&entry.key), place(entry)))
        .help(format!("someone may be intercepting the connection; if the host was reinstalled, {remedy}"))
}

fn describe(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}

fn place(entry: &Entry) -> String {
    format!("{}:{}", entry.file.display(), entry.line)
}
