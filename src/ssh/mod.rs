//! Root shells on hosts, over SSH. Only this module knows russh.
//!
//! Nothing is sent to a host before its key is verified, and no request is ever sent twice.
//! No request crosses a sudo that logs.
//! An error is `Unreachable` only when a host did not answer or its connection broke.

mod agents;
mod auth;
mod config;
mod connection;
mod dialer;
mod endpoint;
mod identity;
mod key_rules;
mod known_hosts;
mod known_hosts_command;
mod laptop;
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
use crate::inventory::Ssh;
use crate::mutex::lock;

/// Asks the operator. Calls may block, and come one at a time.
pub trait Prompter: Send + Sync {
    fn confirm(&self, question: &str) -> bool;
    fn secret(&self, prompt: &str) -> Option<SecretString>;
}

#[derive(Clone, Debug)]
pub struct Target {
    pub address: String,
    pub ssh: Ssh,
}

/// What a script left behind. It has no `Debug`, because output may hold secrets.
#[cfg_attr(test, derive(Debug))]
pub struct Output {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// Runs one of the operator's programs that have a say in a host's key. Few run at once, since each takes open files.
async fn consult(command: &mut Command) -> io::Result<process::Output> {
    static TURNS: Semaphore = Semaphore::const_new(16);
    let _turn = TURNS.acquire().await;
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    tokio::time::timeout(Duration::from_secs(30), output).await?
}

/// The end of what a remote program said, without the control characters that steer a terminal.
fn last_words(bytes: &[u8]) -> String {
    let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(2000)..]);
    let lines: Vec<&str> = tail.lines().collect();
    lines[lines.len().saturating_sub(10)..].join("\n").replace(|c: char| c.is_control() && c != '\n', " ")
}
