//! The operator's keys, in files and in the agent, and the order in which a host is offered them.
//!
//! A file is read once and unlocked at most once, however many hosts use it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{self, Certificate, HashAlg, PrivateKey, PublicKey};
use russh::{AgentAuthError, Signer};
use secrecy::{ExposeSecret as _, SecretString};
use tokio::sync::{OnceCell, Semaphore};

use super::endpoint::Endpoint;
use super::prompts::Prompts;
use super::{agents, lock};
use crate::error::{Error, Result};

/// A key or a certificate with which kpush can try to log in.
#[derive(Clone)]
pub struct Identity {
    /// The public key. It is unknown only for an encrypted PEM file with no `.pub` file beside it.
    pub public: Option<PublicKey>,
    pub certificate: Option<Certificate>,
    pub holder: Holder,
}

#[derive(Clone)]
pub enum Holder {
    Agent(Arc<Agent>),
    File(Arc<KeyFile>),
}

impl Identity {
    pub fn describe(&self) -> String {
        let kind = self.certificate.as_ref().map_or("key", |_| "certificate");
        match (&self.holder, &self.public) {
            (Holder::File(file), _) => format!("{kind} {}", file.path.display()),
            (Holder::Agent(_), Some(key)) => {
                format!("agent {kind} {}", key.fingerprint(HashAlg::Sha256))
            }
            (Holder::Agent(_), None) => format!("agent {kind}"),
        }
    }

    fn is(&self, key: Option<&PublicKey>) -> bool {
        let both = self.public.as_ref().zip(key);
        both.is_some_and(|(own, other)| own.key_data() == other.key_data())
    }
}

#[derive(Default)]
pub struct Keyring {
    files: Mutex<HashMap<PathBuf, Result<Arc<KeyFile>, String>>>,
    agents: Mutex<HashMap<PathBuf, Arc<Agent>>>,
}

impl Keyring {
    /// Lists the identities to offer a host, in order. The reason why a key file or the agent was left out is added to
    /// `notes`.
    pub async fn identities(&self, endpoint: &Endpoint, notes: &mut Vec<String>) -> Result<Vec<Identity>> {
        let mut in_agent = match &endpoint.agent {
            Some(socket) => self.agent(socket).identities(notes).await,
            None => Vec::new(),
        };
        let mut files = Vec::new();
        if let Some(path) = &endpoint.key {
            files.push(self.file(path).map_err(|reason| {
                Error::failed(format!("cannot read the SSH key {}", path.display()))
                    .evidence(reason)
                    .help("point `key` at a private key, or remove it to use the agent")
            })?);
        }
        let usual = endpoint.identity_files.iter();
        for path in usual.filter(|path| Some(*path) != endpoint.key.as_ref() && path.exists()) {
            match self.file(path) {
                Ok(file) => files.push(file),
                Err(reason) => notes.push(format!("{}: {reason}", path.display())),
            }
        }

        // sshd allows only a few tries, so keys that the configuration names come before the agent's other keys. Files
        // that need a passphrase come last, except for the key that the inventory names.
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for file in &files {
            let held: Vec<_> = in_agent.extract_if(.., |identity| identity.is(file.public.as_ref())).collect();
            let ready = file.is_unlocked() || Some(&file.path) == endpoint.key.as_ref();
            if !held.is_empty() {
                first.extend(held);
            } else if ready {
                first.push(file.identity());
            } else {
                last.push(file.identity());
            }
        }
        if !endpoint.identities_only {
            first.extend(in_agent);
        }
        first.extend(last);

        let beside = files.iter().map(|file| suffixed(&file.path, "-cert.pub"));
        let certificates: Vec<_> = (endpoint.certificate_files.iter().cloned().chain(beside))
            .filter_map(|path| keys::load_openssh_certificate(path).ok())
            .collect();
        Ok(with_certificates(first, &certificates))
    }

    fn file(&self, path: &Path) -> Result<Arc<KeyFile>, String> {
        lock(&self.files).entry(path.to_owned()).or_insert_with(|| KeyFile::read(path).map(Arc::new)).clone()
    }

    fn agent(&self, socket: &Path) -> Arc<Agent> {
        let mut agents = lock(&self.agents);
        Arc::clone(agents.entry(socket.to_owned()).or_insert_with(|| {
            Arc::new(Agent { socket: socket.to_owned(), listed: OnceCell::new(), connections: Semaphore::new(4) })
        }))
    }
}

/// Puts each certificate in front of the key that it certifies.
fn with_certificates(plain: Vec<Identity>, certificates: &[Certificate]) -> Vec<Identity> {
    let mut all = Vec::new();
    for identity in plain {
        for certificate in certificates {
            let key = PublicKey::from(certificate.public_key().clone());
            if identity.certificate.is_none() && identity.is(Some(&key)) {
                all.push(Identity { certificate: Some(certificate.clone()), ..identity.clone() });
            }
        }
        all.push(identity);
    }
    all
}

fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub struct KeyFile {
    path: PathBuf,
    text: SecretString,
    public: Option<PublicKey>,
    private: OnceCell<Result<Arc<PrivateKey>, String>>,
}

impl KeyFile {
    fn read(path: &Path) -> Result<Self, String> {
        let secret = SecretString::from(fs::read_to_string(path).map_err(|e| e.to_string())?);
        let text = secret.expose_secret();
        let agent_only = |reason: &str| Some(Err(format!("{reason}; load it with `ssh-add`")));
        let (public, private) = if let Ok(public) = PublicKey::from_openssh(text.trim()) {
            (Some(public), agent_only("this is only the public half"))
        } else if let Ok(key) = PrivateKey::from_openssh(text)
            && (key.is_encrypted() || key.algorithm().as_str().starts_with("sk-"))
        {
            let on_token = key.algorithm().as_str().starts_with("sk-");
            let private = agent_only("it is on a security key").filter(|_| on_token);
            (Some(key.public_key().clone()), private)
        } else if text.contains("ENCRYPTED") {
            (keys::load_public_key(suffixed(path, ".pub")).ok(), None)
        } else {
            let key = keys::decode_secret_key(text, None).map_err(|error| error.to_string())?;
            (Some(key.public_key().clone()), Some(Ok(Arc::new(key))))
        };
        Ok(Self { path: path.to_owned(), text: secret, public, private: OnceCell::new_with(private) })
    }

    fn identity(self: &Arc<Self>) -> Identity {
        Identity { public: self.public.clone(), certificate: None, holder: Holder::File(Arc::clone(self)) }
    }

    pub fn is_unlocked(&self) -> bool {
        matches!(self.private.get(), Some(Ok(_)))
    }

    /// Returns the private key, asking for its passphrase on first use, or else the reason why it cannot be used.
    pub async fn unlock(&self, prompts: &Prompts) -> Result<Arc<PrivateKey>, String> {
        let ask = || async {
            // A passphrase is checked locally and cannot lock an account, so unlike a password it gets three tries.
            for again in ["", "Wrong passphrase. ", "Wrong passphrase. "] {
                let prompt = format!("{again}Passphrase for {}", self.path.display());
                let Some(passphrase) = prompts.secret(prompt).await else {
                    return Err("it needs a passphrase; load it with `ssh-add`".to_owned());
                };
                let text = self.text.clone();
                let decrypt = move || keys::decode_secret_key(text.expose_secret(), Some(passphrase.expose_secret()));
                if let Ok(Ok(key)) = tokio::task::spawn_blocking(decrypt).await {
                    return Ok(Arc::new(key));
                }
            }
            Err("the passphrase was wrong".to_owned())
        };
        self.private.get_or_init(ask).await.clone()
    }
}

pub struct Agent {
    socket: PathBuf,
    listed: OnceCell<Result<Vec<AgentIdentity>, String>>,
    /// Limits the connections to the agent, because hundreds of hosts logging in at once would overflow its backlog.
    connections: Semaphore,
}

impl Agent {
    async fn identities(self: Arc<Self>, notes: &mut Vec<String>) -> Vec<Identity> {
        let list = || async { agents::identities(&self.socket).await.map_err(|error| error.to_string()) };
        let identity = |listed: &AgentIdentity| Identity {
            public: Some(listed.public_key().into_owned()),
            certificate: match listed {
                AgentIdentity::Certificate { certificate, .. } => Some(certificate.clone()),
                AgentIdentity::PublicKey { .. } => None,
            },
            holder: Holder::Agent(Arc::clone(&self)),
        };
        match self.listed.get_or_init(list).await {
            Ok(listed) => listed.iter().map(identity).collect(),
            Err(reason) => {
                notes.push(format!("the agent at {}: {reason}", self.socket.display()));
                Vec::new()
            }
        }
    }
}

impl Signer for Holder {
    type Error = AgentAuthError;

    /// Signs with the agent, and deliberately fails for a key file. A signature is requested only once the host has
    /// said that it would accept the key, so the caller learns that before it asks the operator for a passphrase.
    async fn auth_sign(
        &mut self,
        identity: &AgentIdentity,
        hash: Option<HashAlg>,
        message: Vec<u8>,
    ) -> Result<Vec<u8>, AgentAuthError> {
        let Self::Agent(agent) = self else {
            return Err(keys::Error::KeyIsEncrypted.into());
        };
        let _permit = agent.connections.acquire().await;
        let mut client = AgentClient::connect_uds(&agent.socket).await?;
        // The agent may hold the key without the certificate, which came from a file, so the key is named as the agent
        // listed it.
        let listed = agent.listed.get().into_iter().flatten().flatten();
        let key = identity.public_key();
        let held = { listed }.find(|held| held.public_key().key_data() == key.key_data());
        client.auth_sign(held.unwrap_or(identity), hash, message).await
    }
}
