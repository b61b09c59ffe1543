//! Opens sessions to hosts, and holds what they share: configuration, keys, known hosts, bastions and the operator's
//! answers to prompts.
//!
//! All hosts behind a bastion share one connection to it. Unknown host keys are collected, so that the operator
//! confirms them together.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, join_all};

use super::config::Config;
use super::connection::{ConnectError, Connection};
use super::endpoint::{Endpoint, Via};
use super::identity::Keyring;
use super::laptop::Laptop;
use super::prompts::Prompts;
use super::shell::Shell;
use super::trust::{Trust, UnknownKey};
use super::{Prompter, Session, Target, auth, lock};
use crate::error::{Error, Result};
use crate::event::Events;

/// The waits before each new try at a host that hung up during the handshake.
const BACKOFF_MS: [u64; 4] = [100, 200, 400, 800];

const OPEN_FILES: u64 = 32_768;

#[derive(Clone)]
pub struct Dialer(Arc<Inner>);

struct Inner {
    laptop: Laptop,
    config: Config,
    trust: Arc<Trust>,
    keyring: Keyring,
    prompts: Prompts,
    bastions: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Bastion>>>>,
}

enum Bastion {
    Untried,
    Open(Arc<Connection>),
    Failed(Instant, ConnectError),
}

impl Dialer {
    /// Without a `prompter`, the operator is never asked anything. Relative paths in a target are resolved against
    /// `folder`.
    pub fn new(prompter: Option<Arc<dyn Prompter>>, folder: PathBuf, events: Events) -> Self {
        // Each host takes a socket, and macOS allows only 256 open files by default. If the limit cannot be raised,
        // `dial` reports it when it is reached.
        let _ = rlimit::increase_nofile_limit(OPEN_FILES);
        Self::on(Laptop::current(folder), prompter, events)
    }

    pub(super) fn on(laptop: Laptop, prompter: Option<Arc<dyn Prompter>>, events: Events) -> Self {
        Self(Arc::new(Inner {
            config: Config::new(&laptop, events.clone()),
            laptop,
            trust: Arc::new(Trust::new(events)),
            keyring: Keyring::default(),
            prompts: Prompts::new(prompter),
            bastions: Mutex::default(),
        }))
    }

    /// Connects in parallel. The results are in the order of `targets`.
    pub async fn connect_all(&self, targets: &[Target]) -> Vec<Result<Session>> {
        let Inner { laptop, config, .. } = &*self.0;
        let resolve = |target| Endpoint::resolve(target, laptop, config);
        let endpoints = join_all(targets.iter().map(resolve)).await;
        let open = |index: usize| {
            let endpoint = &endpoints[index];
            async move { self.shell(endpoint.as_ref().map_err(Error::clone)?).await }
        };
        let mut shells = join_all((0..targets.len()).map(open)).await;

        // This is a loop because the keys of hosts behind a bastion are seen only once the bastion's own key is
        // trusted.
        loop {
            let (mut waiting, mut unknown_keys) = (Vec::new(), Vec::new());
            for (index, shell) in shells.iter().enumerate() {
                if let Err(ConnectError::Unknown(unknown)) = shell {
                    waiting.push(index);
                    if !unknown_keys.contains(&**unknown) {
                        unknown_keys.push(UnknownKey::clone(unknown));
                    }
                }
            }
            if waiting.is_empty() {
                break;
            }
            let Some(trusted) = self.0.prompts.confirm(question(&unknown_keys)).await else {
                break;
            };
            let mut again = Vec::new();
            for index in waiting {
                if let Err(ConnectError::Unknown(unknown)) = &shells[index] {
                    let verdict = match trusted {
                        true => self.0.trust.accept(unknown),
                        false => Err(unknown.refusal("check the fingerprint, then accept it")),
                    };
                    match verdict {
                        Ok(()) => again.push(index),
                        Err(error) => shells[index] = Err(error.into()),
                    }
                }
            }
            let opened = join_all(again.iter().copied().map(open)).await;
            for (index, shell) in again.into_iter().zip(opened) {
                shells[index] = shell;
            }
        }

        let session = |(endpoint, shell): (Result<Endpoint>, Result<Shell, ConnectError>)| {
            let shell = shell.map_err(ConnectError::into_error)?;
            Ok(Session::new(self.clone(), endpoint?, shell))
        };
        endpoints.into_iter().zip(shells).map(session).collect()
    }

    pub(super) async fn shell(&self, endpoint: &Endpoint) -> Result<Shell, ConnectError> {
        Ok(self.shell_on(Arc::new(self.connect(endpoint).await?), endpoint).await?)
    }

    pub(super) async fn shell_on(&self, connection: Arc<Connection>, endpoint: &Endpoint) -> Result<Shell> {
        Shell::start(connection, endpoint, &self.0.prompts, self.0.laptop.sudo_password.as_ref()).await
    }

    fn connect<'a>(&'a self, endpoint: &'a Endpoint) -> BoxFuture<'a, Result<Connection, ConnectError>> {
        Box::pin(async move {
            let mut backoff = BACKOFF_MS.into_iter();
            let mut connection = loop {
                let bastion = match &endpoint.via {
                    Via::Jump(bastion) => Some(self.bastion(bastion).await?),
                    Via::Direct | Via::Command(_) => None,
                };
                let opened = Connection::open(endpoint, bastion, &self.0.trust).await;
                match (opened, backoff.next()) {
                    (Err(ConnectError::Dropped(_)), Some(wait)) => {
                        tokio::time::sleep(Duration::from_millis(wait)).await;
                    }
                    (opened, _) => break opened?,
                }
            };
            auth::log_in(&mut connection, endpoint, &self.0.keyring, &self.0.prompts).await?;
            Ok(connection)
        })
    }

    async fn bastion(&self, endpoint: &Endpoint) -> Result<Arc<Connection>, ConnectError> {
        let asked = Instant::now();
        let slot = Arc::clone(
            lock(&self.0.bastions).entry(endpoint.route()).or_insert_with(|| Arc::new(Bastion::Untried.into())),
        );
        let mut bastion = slot.lock().await;
        match &*bastion {
            Bastion::Open(connection) if !connection.is_closed() => {
                return Ok(Arc::clone(connection));
            }
            // Hosts that were waiting while an attempt on the bastion failed share that failure, so that they do not
            // each wait for a timeout of their own.
            Bastion::Failed(when, failure) if *when >= asked => return Err(failure.clone()),
            _ => {}
        }
        let place = format!("bastion {}", endpoint.hostname);
        let opened =
            (self.connect(endpoint).await.map(Arc::new)).map_err(|failure| failure.map(|error| error.at(place)));
        *bastion = match &opened {
            Ok(connection) => Bastion::Open(Arc::clone(connection)),
            Err(failure) => Bastion::Failed(Instant::now(), failure.clone()),
        };
        opened
    }
}

fn question(unknown_keys: &[UnknownKey]) -> String {
    let line = |unknown: &UnknownKey| format!("  {}\n", unknown.describe());
    let lines: String = unknown_keys.iter().map(line).collect();
    match unknown_keys {
        [_] => format!("This host key is not known yet:\n{lines}Trust it?"),
        _ => format!("These host keys are not known yet:\n{lines}Trust them?"),
    }
}
