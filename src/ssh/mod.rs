//! Opens root shells on hosts over SSH, and runs scripts in them. No other module uses russh.
//!
//! Nothing is sent to a host before its key is verified. A request is never sent twice, since the first may have run.
//! Requests carry the cluster's keys, so a host is refused if its sudo logs input or output. An error is `Unreachable`
//! only when a host did not answer or its connection broke.

mod agents;
mod auth;
mod config;
mod connection;
mod dialer;
mod endpoint;
#[cfg(test)]
mod fuzz_tests;
mod identity;
mod input;
mod key_rules;
mod known_hosts;
mod known_hosts_command;
mod laptop;
mod longest;
mod prompts;
mod revoked;
mod session;
mod shell;
#[cfg(test)]
mod tests;
mod trust;

use std::io;
use std::process::{self, Stdio};
use std::time::Duration;

use secrecy::SecretString;
use tokio::process::Command;
use tokio::sync::Semaphore;

pub use self::agents::keys_in_agent;
pub use self::dialer::Dialer;
pub use self::session::Session;
pub use self::shell::MAX_OUTPUT;
use crate::inventory::{Machine, Ssh};
use crate::mutex::lock;
pub use laptop::account;

/// Puts questions to the operator. A call may block, and kpush never makes two at once.
pub trait Prompter: Send + Sync {
    fn confirm(&self, question: &str) -> bool;
    fn secret(&self, prompt: &str) -> Option<SecretString>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub address: String,
    pub ssh: Ssh,
    /// If kpush has made the host: what its provider says of its host key.
    pub machine: Option<Machine>,
}

/// The exit status and output of a script. It has no `Debug` outside tests, because output may hold secrets.
#[cfg_attr(test, derive(Debug))]
pub struct Output {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// Runs a local program that helps to verify a host key: a `KnownHostsCommand`, or `ssh-keygen` for a revocation list.
/// Only a few run at once, since each takes open files and there may be hundreds of hosts.
async fn run_key_program(command: &mut Command) -> io::Result<process::Output> {
    static PERMITS: Semaphore = Semaphore::const_new(16);
    let _permit = PERMITS.acquire().await;
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    tokio::time::timeout(Duration::from_secs(30), output).await?
}

/// Returns the last lines of a program's output for an error message, without control characters, which could take over
/// the operator's terminal.
pub fn output_tail(bytes: &[u8]) -> String {
    let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(2000)..]);
    let lines: Vec<&str> = tail.lines().collect();
    lines[lines.len().saturating_sub(10)..].join("\n").replace(|c: char| c.is_control() && c != '\n', " ")
}
