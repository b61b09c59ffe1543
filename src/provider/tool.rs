//! Runs a provider's program with the group's variables. No error that leaves here holds a password.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::inventory::MachineGroup;
use crate::passwords::Passwords;
use crate::program::{self, PATIENCE, Purpose};
use crate::ssh::output_tail;

pub struct Tool<'a> {
    pub group: &'a MachineGroup,
    folder: &'a Path,
    passwords: Passwords,
}

impl<'a> Tool<'a> {
    pub fn new(group: &'a MachineGroup, folder: &'a Path) -> Self {
        Self { group, folder, passwords: Passwords::among(&group.machines.env) }
    }

    /// A variable as the program gets it, unless it is empty.
    pub fn variable(&self, name: &str) -> Option<String> {
        let value = self.group.machines.env.get(name).cloned().or_else(|| std::env::var(name).ok());
        value.filter(|value| !value.is_empty())
    }

    /// Runs the program for the JSON that it prints.
    pub async fn ask<T: DeserializeOwned>(&self, words: &[&str], variables: &[(&str, &str)]) -> Result<T> {
        let printed = self.run(Purpose::Output(""), PATIENCE, words, variables).await?;
        self.parse(words[0], &printed)
    }

    pub fn parse<T: DeserializeOwned>(&self, program: &str, printed: &[u8]) -> Result<T> {
        serde_json::from_slice(printed).map_err(|error| {
            let error = self.passwords.hide(&error.to_string());
            Error::failed(format!("{program}: what it prints is not the JSON that kpush expects: {error}"))
        })
    }

    /// Runs the program for what it does. The caller limits the time.
    pub async fn tell(&self, words: &[&str], variables: &[(&str, &str)], input: &str) -> Result<()> {
        self.run(Purpose::Effect(input), Duration::MAX, words, variables).await.map(drop)
    }

    pub async fn run(
        &self,
        purpose: Purpose<'_>,
        limit: Duration,
        words: &[&str],
        variables: &[(&str, &str)],
    ) -> Result<Vec<u8>> {
        let of_group = self.group.machines.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let variables = Vec::from_iter(of_group.chain(variables.iter().copied()));
        let ran = program::run_for(purpose, limit, words, &variables, self.folder).await;
        let output = ran.map_err(|error| Error::failed(error.message).at(words[0]))?;
        if !output.status.success() {
            // Hiding comes first, since the tail could begin in the middle of a password.
            let complaints = self.passwords.hide(&String::from_utf8_lossy(&output.stderr));
            let error = Error::failed(format!("{}: it ended with {}", words[0], output.status));
            return Err(error.evidence(output_tail(complaints.as_bytes())));
        }
        Ok(output.stdout)
    }
}
