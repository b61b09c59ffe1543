//! Questions for the operator: one at a time, and each password only once.
//!
//! A password is tried on one host before any other gets it, and a host that refused it never
//! sees it again, so a slip of the finger cannot lock an account.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use secrecy::SecretString;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use super::{Prompter, lock};

pub struct Prompts {
    prompter: Option<Arc<Mutex<Arc<dyn Prompter>>>>,
    passwords: Mutex<HashMap<String, Arc<Turn<Password>>>>,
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

/// A password on its way to one host. Say how it went with `accepted` or `refused`.
pub struct Attempt {
    pub secret: SecretString,
    host: String,
    password: Arc<Turn<Password>>,
    /// Keeps other hosts waiting until the password has worked once.
    alone: Option<OwnedMutexGuard<Password>>,
}

impl Prompts {
    pub fn new(prompter: Option<Arc<dyn Prompter>>) -> Self {
        Self { prompter: prompter.map(|prompter| Arc::new(Mutex::new(prompter))), passwords: Mutex::default() }
    }

    /// None without a terminal.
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

    /// The password that `prompt` asks for, or `given` in its place.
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
            alone: (!state.proven).then_some(state),
        })
    }
}

impl Attempt {
    pub fn accepted(self) {
        if let Some(mut state) = self.alone {
            state.proven = true;
        }
    }

    pub async fn refused(self) {
        let mut state = match self.alone {
            Some(state) => state,
            None => self.password.lock_owned().await,
        };
        state.refused_by.insert(self.host);
    }
}
