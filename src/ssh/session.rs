//! Runs requests on one host: one at a time, and one transfer beside that. A request that fails is never repeated,
//! because its command may still be running after the connection is lost. The next request reconnects.

use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Notify, OnceCell};

use super::connection::{ConnectError, Connection};
use super::endpoint::Endpoint;
use super::input::Input;
use super::shell::Shell;
use super::{Dialer, Output, lock};
use crate::error::{Error, Result};
use crate::timeline::in_queue;

/// Uploads are compressed from this round trip on. A host that is closer is most likely on a network that carries bytes
/// faster than it could unpack them.
const FAR: Duration = Duration::from_millis(8);
/// An upload fails after this long without progress. Its script has the same time to finish after the last byte.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The second shell gets no heartbeats, so after this long sshd's `ChannelTimeout` may have ended it, and it is replaced.
const MAX_IDLE: Duration = Duration::from_secs(5);

pub struct Session {
    dialer: Dialer,
    endpoint: Endpoint,
    /// The idle shell. It is `None` after a request that did not end cleanly, and the next request then opens a new
    /// one.
    shell: Mutex<Option<Shell>>,
    /// The idle shell for transfers, so that a gate or a write does not queue behind one.
    second_shell: Mutex<Option<Shell>>,
    /// The connection of `shell`, unless it cannot have a second.
    connection: std::sync::Mutex<Weak<Connection>>,
    is_far: OnceCell<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Requests,
    Transfers,
}

impl Session {
    pub(super) fn new(dialer: Dialer, endpoint: Endpoint, shell: Shell) -> Self {
        let (connection, shell) = (shell.for_another().into(), Mutex::new(Some(shell)));
        Self { dialer, endpoint, shell, second_shell: Mutex::default(), connection, is_far: OnceCell::new() }
    }

    /// The name or address that was dialled, after ssh_config's aliases.
    pub fn hostname(&self) -> &str {
        &self.endpoint.hostname
    }

    pub fn user(&self) -> &str {
        &self.endpoint.user
    }

    /// The agent's socket and the key files that the login could use.
    pub fn key_places(&self) -> (Option<PathBuf>, Vec<PathBuf>) {
        let Endpoint { agent, key, identity_files, .. } = &self.endpoint;
        (agent.clone(), key.iter().chain(identity_files).cloned().collect())
    }

    /// Runs `script` as root with `input` as its standard input. The timeout starts once earlier requests to this host
    /// have finished, and includes any time spent reconnecting.
    pub async fn run(&self, script: &str, input: &[u8], timeout: Duration) -> Result<Output> {
        self.run_in(Queue::Requests, script, input, timeout).await
    }

    /// Like `run`, for a script that is part of a transfer.
    pub async fn run_transfer(&self, script: &str, timeout: Duration) -> Result<Output> {
        self.run_in(Queue::Transfers, script, &[], timeout).await
    }

    async fn run_in(&self, queue: Queue, script: &str, input: &[u8], timeout: Duration) -> Result<Output> {
        check(script)?;
        let (mut slot, queue) = self.wait_in(queue).await;
        let request = async {
            let shell = self.open_shell(queue, slot.take()).await?;
            shell.request(script, Input::of(input), drop).await
        };
        let (output, finished) = tokio::time::timeout(timeout, request).await.map_err(|_| {
            let timeout = humantime::format_duration(timeout);
            timed_out(format!("a command did not finish within {timeout}"))
        })??;
        *slot = finished.reuse().await;
        Ok(output)
    }

    /// Like `run_transfer`, with a file from `offset` on as the input. `progress` is called with the position reached
    /// in the file.
    pub async fn run_with_file(
        &self,
        script: &str,
        input: &Path,
        offset: u64,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<Output> {
        check(script)?;
        let (mut slot, queue) = self.wait_in(Queue::Transfers).await;
        let shell = self.open_shell(queue, slot.take()).await?;
        let input = Input::of_file(input, offset, self.is_far(&shell).await?).await?;
        let movement = Notify::new();
        let moved = |sent| {
            movement.notify_one();
            progress(offset + sent);
        };
        let stalled = async {
            while (tokio::time::timeout(STALL_TIMEOUT, movement.notified()).await).is_ok() {}
            timed_out(format!("an upload made no progress for {}s", STALL_TIMEOUT.as_secs()))
        };
        let (output, finished) = tokio::select! {
            answer = shell.request(script, input, moved) => answer?,
            error = stalled => return Err(error),
        };
        *slot = finished.reuse().await;
        Ok(output)
    }

    /// Logs in on a new connection, and closes that again. The session's own stays open.
    pub async fn try_login(&self) -> Result<()> {
        self.dialer.shell(&self.endpoint).await.map(drop).map_err(ConnectError::into_error)
    }

    /// A busy host may be late with any one answer, so it is far only if three in a row are.
    async fn is_far(&self, shell: &Shell) -> Result<bool> {
        let measure = async || {
            for _ in 0..3 {
                if shell.round_trip().await? < FAR {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        self.is_far.get_or_try_init(measure).await.copied()
    }

    /// Waits for the earlier requests of the queue. Returns its shell's place, and the queue that was used: transfers go
    /// with the other requests while there can be no second shell, as when sshd's `MaxSessions` is 1.
    async fn wait_in(&self, queue: Queue) -> (MutexGuard<'_, Option<Shell>>, Queue) {
        if queue == Queue::Transfers {
            let mut slot = self.second_shell.lock().await;
            let connection = lock(&self.connection).upgrade().filter(|connection| !connection.is_closed());
            let idle = slot.take();
            if let Some(connection) = connection {
                *slot = match idle.filter(|shell| shell.is_on(&connection) && shell.idle_for() < MAX_IDLE) {
                    None => self.dialer.shell_on(connection, &self.endpoint).await.ok(),
                    idle => idle,
                };
                if slot.is_some() {
                    return (slot, queue);
                }
                *lock(&self.connection) = Weak::new();
            }
        }
        (in_queue(self.shell.lock()).await, Queue::Requests)
    }

    async fn open_shell(&self, queue: Queue, shell: Option<Shell>) -> Result<Shell> {
        if let Some(shell) = shell.filter(|shell| queue == Queue::Transfers || !shell.is_closed()) {
            return Ok(shell);
        }
        let shell = self.dialer.shell(&self.endpoint).await.map_err(ConnectError::into_error)?;
        *lock(&self.connection) = shell.for_another();
        Ok(shell)
    }
}

fn check(script: &str) -> Result<()> {
    if script.contains('\0') {
        return Err(Error::failed("a script holds a NUL byte, which no shell can read"));
    }
    Ok(())
}

fn timed_out(message: String) -> Error {
    Error::unreachable(message)
        .evidence("the command may still be running on the host")
        .help("check the host and the network, then run kpush again")
}
