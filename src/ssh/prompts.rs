//! Asks the operator one question at a time, and asks for each password only once in a run.
//!
//! A password must work on one host before the others get it, and is never sent again to a host that refused it. That
//! way a typing mistake cannot lock an account.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use secrecy::SecretString;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::{Prompter, lock};

pub struct Prompts {
    prompter: Option<Arc<Mutex<Arc<dyn Prompter>>>>,
    passwords: Mutex<HashMap<String, Arc<AsyncMutex<Password>>>>,
}

#[derive(Default)]
struct Password {
    asked: bool,
    secret: Option<SecretString>,
    proven: bool,
    refused_by: HashSet<String>,
}

pub enum NoPassword {
    NotGiven,
    RefusedBy(String),
}

/// One try of a password on one host. The caller must report the outcome with `accepted` or `refused`.
pub struct Attempt {
    pub secret: SecretString,
    host: String,
    password: Arc<AsyncMutex<Password>>,
    /// Held while the password has not yet worked anywhere, so that other hosts wait for the outcome of this try.
    exclusive: Option<OwnedMutexGuard<Password>>,
}

impl Prompts {
    pub fn new(prompter: Option<Arc<dyn Prompter>>) -> Self {
        Self { prompter: prompter.map(|prompter| Arc::new(Mutex::new(prompter))), passwords: Mutex::default() }
    }

    /// Asks on a blocking thread. Returns `None` if there is no terminal to ask on.
    async fn ask<T: Send + 'static>(&self, ask: impl FnOnce(&dyn Prompter) -> T + Send + 'static) -> Option<T> {
        let prompter = self.prompter.clone()?;
        let answer = tokio::task::spawn_blocking(move || ask(lock(&prompter).as_ref()));
        answer.await.ok()
    }

    pub async fn confirm(&self, question: String) -> Option<bool> {
        self.ask(move |prompter| prompter.confirm(&question)).await
    }

    pub async fn secret(&self, prompt: String) -> Option<SecretString> {
        self.ask(move |prompter| prompter.secret(&prompt)).await?
    }

    /// Starts a try on `host` with the password `given`, or else with the one that the operator types at `prompt`.
    /// Hosts with the same prompt share the password.
    pub async fn password(
        &self,
        prompt: String,
        given: Option<&SecretString>,
        host: String,
    ) -> Result<Attempt, NoPassword> {
        let password = Arc::clone(lock(&self.passwords).entry(prompt.clone()).or_default());
        let mut state = Arc::clone(&password).lock_owned().await;
        if !state.asked {
            state.secret = match given {
                Some(secret) => Some(secret.clone()),
                None => self.secret(prompt).await,
            };
            state.asked = true;
        }
        let refuser = match state.proven {
            true => state.refused_by.get(&host),
            false => state.refused_by.iter().next(),
        };
        if let Some(refuser) = refuser {
            return Err(NoPassword::RefusedBy(refuser.clone()));
        }
        Ok(Attempt {
            secret: state.secret.clone().ok_or(NoPassword::NotGiven)?,
            host,
            password,
            exclusive: (!state.proven).then_some(state),
        })
    }
}

impl Attempt {
    pub fn accepted(self) {
        if let Some(mut state) = self.exclusive {
            state.proven = true;
        }
    }

    pub async fn refused(self) {
        let mut state = match self.exclusive {
            Some(state) => state,
            None => self.password.lock_owned().await,
        };
        state.refused_by.insert(self.host);
    }
}
