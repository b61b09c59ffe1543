//! Root shells on hosts, over SSH. Only this module knows russh.
//!
//! Nothing is sent to a host before its key is verified, and no request is ever sent twice.
//! An error is `Unreachable` only when a host did not answer or its connection broke.

mod agents;
mod auth;
mod config;
mod connection;
mod dialer;
mod endpoint;
mod identity;
mod known_hosts;
mod laptop;
mod prompts;
mod session;
mod shell;
#[cfg(test)]
mod tests;
mod trust;

use secrecy::SecretString;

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

/// The end of what a remote program said, without the control characters that steer a terminal.
fn last_words(bytes: &[u8]) -> String {
    let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(2000)..]);
    let lines: Vec<&str> = tail.lines().collect();
    lines[lines.len().saturating_sub(10)..].join("\n").replace(|c: char| c.is_control() && c != '\n', " ")
}
