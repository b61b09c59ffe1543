//! Logs in to a verified host: keys and certificates first, then a password, tried once.

use std::time::Duration;

use russh::client::{AuthResult, KeyboardInteractiveAuthResponse as Dialogue};
use russh::keys::{HashAlg, PrivateKeyWithHashAlg};
use russh::{AgentAuthError, MethodKind, MethodSet};
use secrecy::ExposeSecret as _;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::identity::{Holder, Identity, Keyring};
use super::prompts::{NoPassword, Prompts};
use crate::error::{Error, Result};

/// The time limit for each login request. It allows for a slow directory service behind PAM, or for the operator to
/// touch a security key.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn log_in(
    connection: &mut Connection,
    endpoint: &Endpoint,
    keyring: &Keyring,
    prompts: &Prompts,
) -> Result<()> {
    let mut notes = Vec::new();
    let identities = keyring.identities(endpoint, &mut notes).await?;
    let mut login = Login { connection, endpoint, prompts, notes, methods: None };
    let error = match login.try_all(&identities).await {
        Ok(true) => return Ok(()),
        Ok(false) => None,
        Err(error) => Some(error),
    };
    // A host hangs up, with a reason, on a client that has offered too many keys.
    match (login.connection.disconnect_reason(), error) {
        (Some(reason), _) => login.notes.push(format!("the host hung up: {reason}")),
        (None, Some(error)) => return Err(error),
        (None, None) => {}
    }
    if identities.is_empty() {
        let note = "no key was found in the inventory, the agent or ~/.ssh";
        login.notes.push(note.to_owned());
    }
    if let Some(methods) = &login.methods {
        let names: Vec<&str> = methods.iter().map(Into::into).collect();
        let note = format!("the host accepts: {}", names.join(", "));
        login.notes.push(note);
    }
    let Endpoint { user, .. } = endpoint;
    Err(Error::failed(format!("cannot log in to {} as {user}", endpoint.address()))
        .evidence(login.notes.join("\n"))
        .help("set `user` and `key` under [ssh], or load the right key with `ssh-add`"))
}

struct Login<'a> {
    connection: &'a mut Connection,
    endpoint: &'a Endpoint,
    prompts: &'a Prompts,
    /// Each credential that was tried and its outcome, for the error message if none works.
    notes: Vec<String>,
    /// The login methods that the host offered in its latest refusal, or `None` before the first.
    methods: Option<MethodSet>,
}

impl Login<'_> {
    async fn try_all(&mut self, identities: &[Identity]) -> Result<bool> {
        for identity in identities {
            if self.allows(MethodKind::PublicKey)
                && let Some(result) = self.offer(identity).await?
                && self.record(&identity.describe(), result)?
            {
                return Ok(true);
            }
        }
        if self.methods.is_none() {
            let none = self.connection.handle.authenticate_none(&self.endpoint.user);
            let result = answer(none).await?.map_err(broken)?;
            if self.record("no credentials", result)? {
                return Ok(true);
            }
        }
        self.password().await
    }

    fn allows(&self, method: MethodKind) -> bool {
        let methods = self.methods.as_ref();
        methods.is_none_or(|methods| methods.contains(&method))
    }

    /// Notes the outcome of one attempt, and returns whether the login is complete.
    fn record(&mut self, what: &str, result: AuthResult) -> Result<bool> {
        let AuthResult::Failure { remaining_methods, partial_success } = result else {
            return Ok(true);
        };
        // russh reports a closed connection as a refusal with no methods left.
        if remaining_methods.is_empty() && self.connection.is_closed() {
            return Err(broken(russh::Error::Disconnect));
        }
        self.notes.push(match partial_success {
            true => format!("{what}: accepted, but the host wants more"),
            false => format!("{what}: refused"),
        });
        self.methods = Some(remaining_methods);
        Ok(false)
    }

    /// Offers one key or certificate to the host. Returns `None` if the key could not be used for signing.
    async fn offer(&mut self, identity: &Identity) -> Result<Option<AuthResult>> {
        let public = identity.public.as_ref();
        let hash = match public.is_none_or(|key| key.algorithm().is_rsa()) {
            true => self.rsa_hash().await?,
            false => None,
        };
        let (handle, user) = (&mut self.connection.handle, &self.endpoint.user);
        let unlocked = matches!(&identity.holder, Holder::File(file) if file.is_unlocked());
        if let Some(key) = public.filter(|_| !unlocked) {
            let signer = &mut identity.holder.clone();
            let result = match identity.certificate.clone() {
                Some(signed) => answer(handle.authenticate_certificate_with(user, signed, hash, signer)).await?,
                None => {
                    let key = key.clone();
                    answer(handle.authenticate_publickey_with(user, key, hash, signer)).await?
                }
            };
            match (result, &identity.holder) {
                (Ok(result), _) => return Ok(Some(result)),
                (Err(AgentAuthError::Send(_)), _) => return Err(broken(russh::Error::Disconnect)),
                (Err(error), Holder::Agent(_)) => {
                    self.notes.push(format!("{}: {error}", identity.describe()));
                }
                (Err(_), Holder::File(_)) => {}
            }
        }
        let Holder::File(file) = &identity.holder else {
            return Ok(None);
        };
        let key = match file.unlock(self.prompts).await {
            Ok(key) => PrivateKeyWithHashAlg::new(key, hash),
            Err(reason) => {
                self.notes.push(format!("{}: {reason}", identity.describe()));
                return Ok(None);
            }
        };
        let result = match identity.certificate.clone() {
            Some(signed) => answer(handle.authenticate_openssh_cert(user, key, signed)).await?,
            None => answer(handle.authenticate_publickey(user, key)).await?,
        };
        result.map(Some).map_err(broken)
    }

    async fn rsa_hash(&self) -> Result<Option<HashAlg>> {
        let best = answer(self.connection.handle.best_supported_rsa_hash()).await?;
        Ok(best.map_err(broken)?.unwrap_or(Some(HashAlg::Sha256)))
    }

    async fn password(&mut self) -> Result<bool> {
        let plain = self.allows(MethodKind::Password);
        if !plain && !self.allows(MethodKind::KeyboardInteractive) {
            return Ok(false);
        }
        let prompt = format!("SSH password for {}", self.endpoint.user);
        let attempt = match (self.prompts.password(prompt, None, self.endpoint.address())).await {
            Ok(attempt) => attempt,
            Err(reason) => {
                self.notes.push(match reason {
                    NoPassword::NotGiven => "password: none was typed on a terminal".to_owned(),
                    NoPassword::RefusedBy(host) => format!("password: already refused by {host}"),
                });
                return Ok(false);
            }
        };
        let secret = attempt.secret.expose_secret();
        let result = if plain {
            let handle = &mut self.connection.handle;
            let login = handle.authenticate_password(&self.endpoint.user, secret);
            Some(answer(login).await?.map_err(broken)?)
        } else {
            self.keyboard_interactive(secret).await?
        };
        if result.as_ref().is_some_and(AuthResult::success) {
            attempt.accepted();
            return Ok(true);
        }
        attempt.refused().await;
        result.map_or(Ok(false), |result| self.record("password", result))
    }

    /// Logs in by the keyboard-interactive method. Returns `None` if the host asks for anything but one password.
    async fn keyboard_interactive(&mut self, secret: &str) -> Result<Option<AuthResult>> {
        let handle = &mut self.connection.handle;
        let start = handle.authenticate_keyboard_interactive_start(&self.endpoint.user, None);
        let mut reply = answer(start).await?.map_err(broken)?;
        let mut unsent = Some(secret.to_owned());
        // One password can take several rounds, because PAM adds some that have no question.
        for _ in 0..8 {
            let responses = match reply {
                Dialogue::Success => return Ok(Some(AuthResult::Success)),
                Dialogue::Failure { remaining_methods, partial_success } => {
                    return Ok(Some(AuthResult::Failure { remaining_methods, partial_success }));
                }
                Dialogue::InfoRequest { prompts, .. } => match (&prompts[..], &unsent) {
                    ([], _) => Vec::new(),
                    ([question], Some(_)) if !question.echo => unsent.take().into_iter().collect(),
                    _ => break,
                },
            };
            let respond = handle.authenticate_keyboard_interactive_respond(responses);
            reply = answer(respond).await?.map_err(broken)?;
        }
        let note = "the host asks for more than a password, which kpush cannot answer";
        self.notes.push(note.to_owned());
        Ok(None)
    }
}

async fn answer<T>(request: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(LOGIN_TIMEOUT, request).await.map_err(|_| {
        Error::unreachable(format!("no answer to a login within {}s", LOGIN_TIMEOUT.as_secs()))
            .help("check the host's load, and whether your agent is waiting for you")
    })
}

fn broken(error: russh::Error) -> Error {
    Error::unreachable("the connection broke during login")
        .evidence(error.to_string())
        .help("see sshd's log on the host")
}
