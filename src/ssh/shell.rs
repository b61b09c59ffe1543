//! Starts a root shell on a host, and exchanges requests with it in the format that `serve.sh` describes.
//!
//! A request consumes the shell and hands it back only when both ends are known to be idle, so
//! an error, a timeout or a dropped future can never leave half a frame for the next request.

use std::io::BufRead as _;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt as _;
use russh::client::Msg;
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use secrecy::{ExposeSecret as _, SecretString};
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::input::Input;
use super::longest::Longest;
use super::prompts::{Attempt, NoPassword, Prompts};
use super::{Output, output_tail};
use crate::error::{Error, Result};

const LOGIN: &str = include_str!("login.sh");
const SERVE: &str = include_str!("serve.sh");
const ROOT: &[u8] = b"\x1ekpush-root ";
const SUDO_PROMPT: &[u8] = b"kpush-sudo-prompt";
const NO_SUDO: &str = "kpush-no-sudo";

pub const MAX_OUTPUT: usize = 64 << 20;
/// The time limit for each step of starting a shell. It is long because start-up files, PAM and sudo can all be slow.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for the "idle" line after a script's exit status. It follows at once, unless the script started a
/// daemon that keeps the script's output pipes open.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Shell {
    writer: Arc<ChannelWriteHalf<Msg>>,
    reader: Reader<ChannelReadHalf>,
    connection: Arc<Connection>,
    longest: Longest,
    needed_password: bool,
    last_used: Instant,
}

/// The connection may stay open for another shell, and a script that waits for the rest of its input must still end.
impl Drop for Shell {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let writer = Arc::clone(&self.writer);
            runtime.spawn(async move { writer.close().await });
        }
    }
}

impl Shell {
    pub async fn start(
        connection: Arc<Connection>,
        endpoint: &Endpoint,
        prompts: &Prompts,
        sudo_password: Option<&SecretString>,
    ) -> Result<Self> {
        let channel = match step(connection.handle.channel_open_session()).await? {
            Ok(channel) => channel,
            Err(russh::Error::ChannelOpenFailure(_)) => {
                return Err(Error::failed("sshd refused to open a session")
                    .help("set `MaxSessions` to at least 1 in the host's sshd_config"));
            }
            Err(_) => return Err(broken()),
        };
        let (channel, writer) = channel.split();
        // sshd hands this command to the user's login shell. A bare path works in all of them, csh included.
        writer.exec(true, "/bin/sh").await.map_err(|_| broken())?;
        let reader = Reader::new(channel, MAX_OUTPUT);
        let (writer, longest, last_used) = (Arc::new(writer), Longest::default(), Instant::now());
        let mut shell = Self { writer, reader, connection, longest, needed_password: false, last_used };
        shell.become_root(endpoint, prompts, sudo_password).await?;
        shell.send(format!("{}\n{SERVE}", SERVE.len())).await?;
        Ok(shell)
    }

    /// Sends text to the shell. A failed write is ignored, because the next read fails too and can tell why.
    async fn send(&self, text: String) -> Result<()> {
        step(self.writer.data_bytes(text)).await.map(drop)
    }

    async fn become_root(
        &mut self,
        endpoint: &Endpoint,
        prompts: &Prompts,
        given: Option<&SecretString>,
    ) -> Result<()> {
        let user = &endpoint.user;
        self.send(LOGIN.into()).await?;
        let mut sent: Option<Attempt> = None;
        loop {
            match (step(self.reader.root_or_prompt()).await?, sent.take()) {
                (Ok(Login::Root), attempt) => {
                    attempt.into_iter().for_each(Attempt::accepted);
                    return Ok(());
                }
                (Ok(Login::Logged), attempt) => {
                    let tag = if attempt.is_some() { "PASSWD" } else { "NOPASSWD" };
                    attempt.into_iter().for_each(Attempt::accepted);
                    return Err(logged(user, tag));
                }
                (Ok(Login::Prompt), None) => {
                    let prompt = format!("sudo password for {user}");
                    let attempt = prompts.password(prompt, given, endpoint.address()).await;
                    let attempt = attempt.map_err(|reason| no_password(reason, user))?;
                    let secret = attempt.secret.expose_secret();
                    // After a line break, sudo would read the rest as a second try, or the root shell would run it.
                    if secret.contains(['\n', '\r']) {
                        return Err(Error::failed("the sudo password holds a line break")
                            .help("remove it from KPUSH_SUDO_PASSWORD"));
                    }
                    self.send(format!("{secret}\n")).await?;
                    (sent, self.needed_password) = (Some(attempt), true);
                }
                (Ok(Login::Prompt), Some(attempt)) => {
                    attempt.refused().await;
                    return Err(wrong_password(user));
                }
                // With `passwd_tries=1` sudo gives up and does not ask again.
                (Err(End::Closed), Some(attempt)) if self.reader.said("incorrect password") => {
                    attempt.refused().await;
                    return Err(wrong_password(user));
                }
                (Err(end), _) => return Err(self.reader.no_root(end, user)),
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    /// The connection, if another shell may be started on it. A password for sudo may be good for one use only.
    pub fn for_another(&self) -> Weak<Connection> {
        if self.needed_password { Weak::new() } else { Arc::downgrade(&self.connection) }
    }

    pub fn is_on(&self, connection: &Arc<Connection>) -> bool {
        Arc::ptr_eq(&self.connection, connection)
    }

    pub fn idle_for(&self) -> Duration {
        self.last_used.elapsed()
    }

    /// How long sshd takes to answer a message that gives it no work.
    pub async fn round_trip(&self) -> Result<Duration> {
        let began = Instant::now();
        match timeout(START_TIMEOUT, self.connection.handle.send_ping()).await {
            Ok(Ok(())) => Ok(began.elapsed()),
            _ => Err(broken()),
        }
    }

    /// Runs `script` with `input` as its standard input. `moved` is called with the number of its bytes sent so far.
    pub async fn request(mut self, script: &str, input: Input<'_>, moved: impl Fn(u64)) -> Result<(Output, Finished)> {
        let Input { size, mut pieces } = input;
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| Error::failed("this machine gives no random numbers"))?;
        let mark = hex::encode(random);
        let marker = format!("\x1e{mark} ");
        // `serve.sh` reads the script with `$(...)`, which strips trailing newlines. A final `#` protects them.
        let script = format!("{script}\n#").into_bytes();
        let known = self.longest.known_of(&script);
        let head = [format!("{mark} {known} {} {size}\n", script.len()).as_bytes(), &script[known..]].concat();
        drop(script);

        let Self { writer, reader, .. } = &mut self;
        let write = async {
            let mut sent = 0;
            let mut open = writer.data_bytes(head).await.is_ok();
            while open && let Some(piece) = pieces.next().await {
                let piece = match piece {
                    Ok(piece) => piece,
                    Err(error) => return error,
                };
                sent += piece.stands_for;
                open = writer.data_bytes(piece.bytes).await.is_ok();
                moved(sent);
            }
            // The writer never finishes by itself, because only the reader can tell that the script or the connection
            // has ended.
            std::future::pending().await
        };
        let answer = tokio::select! {
            biased;
            error = write => return Err(error),
            answer = reader.answer(marker.as_bytes()) => answer,
        };
        match answer {
            Ok(output) => Ok((output, Finished { shell: self, marker })),
            Err(End::Overflow) => Err(Error::failed(format!("a command printed more than {} MB", MAX_OUTPUT >> 20))
                .help("make it print less, or send its output to a file on the host")),
            // The error leaves out the script's output, which would not explain a lost connection and may hold secrets.
            Err(End::Closed | End::Broken) => Err(broken()
                .evidence(self.connection.disconnect_reason().unwrap_or_default())
                .evidence("the command may still be running on the host")),
        }
    }
}

/// A shell whose script has exited.
pub struct Finished {
    shell: Shell,
    marker: String,
}

impl Finished {
    /// Returns the shell for the next request, unless the script left a process running that could still write into
    /// that request's output.
    pub async fn reuse(mut self) -> Option<Shell> {
        let idle = format!("{}idle\n", self.marker);
        let reader = &mut self.shell.reader;
        let wait = async {
            reader.until(Pipe::Stdout, idle.as_bytes()).await?;
            reader.until(Pipe::Stderr, idle.as_bytes()).await
        };
        timeout(IDLE_TIMEOUT, wait).await.ok()?.ok()?;
        self.shell.last_used = Instant::now();
        Some(self.shell)
    }
}

enum Pipe {
    Stdout,
    Stderr,
}

enum Login {
    Root,
    /// The shell is root, but sudo relays its input or output, which sudo does only in order to log them.
    Logged,
    Prompt,
}

/// Why there is nothing more to read.
enum End {
    /// The shell exited.
    Closed,
    Broken,
    Overflow,
}

/// Where a shell's output comes from. Tests put a list of messages in the place of the SSH channel.
trait Messages {
    async fn next_message(&mut self) -> Option<ChannelMsg>;
}

impl Messages for ChannelReadHalf {
    async fn next_message(&mut self) -> Option<ChannelMsg> {
        self.wait().await
    }
}

struct Reader<C> {
    channel: C,
    /// The most bytes that one script may print, on both pipes together.
    limit: usize,
    stdout: Buffer,
    stderr: Buffer,
}

impl<C: Messages> Reader<C> {
    fn new(channel: C, limit: usize) -> Self {
        Self { channel, limit, stdout: Buffer::default(), stderr: Buffer::default() }
    }

    /// Takes one more message, unless the buffers already hold more than `room` bytes.
    async fn receive(&mut self, room: usize) -> Result<(), End> {
        // The extra 256 bytes leave room for the markers, which do not count as the script's output.
        if self.stdout.bytes.len() + self.stderr.bytes.len() > room + 256 {
            return Err(End::Overflow);
        }
        match self.channel.next_message().await {
            Some(ChannelMsg::Data { data }) => self.stdout.bytes.extend_from_slice(&data),
            Some(ChannelMsg::ExtendedData { data, .. }) => {
                self.stderr.bytes.extend_from_slice(&data);
            }
            Some(ChannelMsg::Close | ChannelMsg::Failure) => return Err(End::Closed),
            Some(_) => {}
            None => return Err(End::Broken),
        }
        Ok(())
    }

    async fn until(&mut self, pipe: Pipe, marker: &[u8]) -> Result<Vec<u8>, End> {
        self.until_within(self.limit, pipe, marker).await
    }

    async fn until_within(&mut self, room: usize, pipe: Pipe, marker: &[u8]) -> Result<Vec<u8>, End> {
        loop {
            let buffer = match pipe {
                Pipe::Stdout => &mut self.stdout,
                Pipe::Stderr => &mut self.stderr,
            };
            if let Some(before) = buffer.take_until(marker) {
                return Ok(before);
            }
            self.receive(room).await?;
        }
    }

    async fn root_or_prompt(&mut self) -> Result<Login, End> {
        loop {
            if self.stdout.take_until(ROOT).is_some() {
                self.stderr.searched = 0;
                if self.until(Pipe::Stdout, b"\n").await? != b"direct" {
                    return Ok(Login::Logged);
                }
                // Output before the greetings comes from a login banner or a start-up file, and is discarded.
                return self.until(Pipe::Stderr, ROOT).await.map(|_| Login::Root);
            }
            if self.stderr.take_until(SUDO_PROMPT).is_some() {
                return Ok(Login::Prompt);
            }
            self.receive(self.limit).await?;
        }
    }

    async fn answer(&mut self, marker: &[u8]) -> Result<Output, End> {
        let stdout = self.until(Pipe::Stdout, marker).await?;
        // The standard output has left its buffer, but it still counts against the limit.
        let room = self.limit.checked_sub(stdout.len()).ok_or(End::Overflow)?;
        let status = self.until_within(room, Pipe::Stdout, b"\n").await?;
        let status = String::from_utf8_lossy(&status).parse().map_err(|_| End::Broken)?;
        let stderr = self.until_within(room, Pipe::Stderr, marker).await?;
        if stderr.len() > room {
            return Err(End::Overflow);
        }
        Ok(Output { status, stdout, stderr: String::from_utf8_lossy(&stderr).into_owned() })
    }

    fn said(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.stderr.bytes).contains(text)
    }

    fn no_root(&self, end: End, user: &str) -> Error {
        if matches!(end, End::Broken) {
            return broken();
        }
        if self.said(NO_SUDO) {
            return Error::failed(format!("{user} is not root, and sudo is not installed"))
                .help("install sudo on the host, or set `user = \"root\"` under [ssh]");
        }
        let error = if self.said("must have a tty") {
            Error::failed("sudo insists on a terminal")
                .help(format!("add `Defaults:{user} !requiretty` to the host's sudoers with `visudo`"))
        } else {
            Error::failed(format!("cannot get a root shell as {user}"))
                .help(format!("{user} needs a login shell, and sudo's permission to run /bin/sh"))
        };
        error.evidence(output_tail(&self.stdout.bytes)).evidence(output_tail(&self.stderr.bytes))
    }
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    /// The offset up to which `bytes` has been searched for the current marker, so that no byte is scanned twice.
    searched: usize,
}

impl Buffer {
    /// Removes everything up to the end of `marker`, and returns what came before it.
    fn take_until(&mut self, marker: &[u8]) -> Option<Vec<u8>> {
        let mut rest = &self.bytes[self.searched..];
        while rest.len() >= marker.len() {
            let candidate = self.bytes.len() - rest.len();
            if rest.starts_with(marker) {
                let after = self.bytes.split_off(candidate + marker.len());
                self.bytes.truncate(candidate);
                self.searched = 0;
                return Some(std::mem::replace(&mut self.bytes, after));
            }
            // `skip_until` jumps to the next possible start of the marker with memchr, which is faster than a loop.
            let mut ahead = &rest[1..];
            let skipped = ahead.skip_until(marker[0]).ok()?;
            rest = &rest[skipped.max(1)..];
        }
        self.searched = self.bytes.len() - rest.len();
        None
    }
}

async fn step<T>(work: impl Future<Output = T>) -> Result<T> {
    timeout(START_TIMEOUT, work).await.map_err(|_| {
        let seconds = START_TIMEOUT.as_secs();
        Error::unreachable(format!("no shell started within {seconds}s"))
            .help("check the host's load, and that no start-up file waits for input")
    })
}

fn broken() -> Error {
    Error::unreachable("the connection broke").help("check the host and the network, then run kpush again")
}

/// The error for a sudo that logs. It suggests a tagged rule on the last line of sudoers, because tags override every
/// `Defaults` line and the last matching rule overrides the others.
fn logged(user: &str, password_tag: &str) -> Error {
    let plain = user.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    // sudoers takes a name in capitals for an alias, unless it is quoted.
    let name = if plain && user.contains(char::is_lowercase) { user.to_owned() } else { format!("\"{user}\"") };
    Error::failed(format!(
        "sudo logs the input or output of {user}'s commands, so its log would hold the cluster's keys"
    ))
    .evidence("no secret was sent to the host or read from it")
    .help(format!(
        "make `{name} ALL=(root) {password_tag}:NOLOG_INPUT:NOLOG_OUTPUT: /bin/sh` the last line \
             of the host's sudoers with `visudo`, or log in as root"
    ))
}

fn wrong_password(user: &str) -> Error {
    Error::failed(format!("sudo refused the password of {user}"))
        .help("run kpush again with the right one, typed or in KPUSH_SUDO_PASSWORD")
}

fn no_password(reason: NoPassword, user: &str) -> Error {
    match reason {
        NoPassword::NotGiven => Error::failed(format!("sudo wants the password of {user}"))
            .help("set KPUSH_SUDO_PASSWORD, run kpush on a terminal, or allow sudo with NOPASSWD"),
        NoPassword::RefusedBy(host) => {
            wrong_password(user).evidence(format!("{host} refused it, so it was not tried again"))
        }
    }
}

#[cfg(test)]
mod fuzz_tests;

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    impl<I: Iterator<Item = ChannelMsg>> Messages for std::iter::Fuse<I> {
        async fn next_message(&mut self) -> Option<ChannelMsg> {
            self.next()
        }
    }

    #[test]
    fn the_limit_covers_both_pipes_even_when_one_has_ended() {
        let overflows = |out: usize, errors: usize| {
            let messages = [
                ChannelMsg::Data { data: format!("{}\x1eEND 0\n", "o".repeat(out)).into() },
                ChannelMsg::ExtendedData { data: format!("{}\x1eEND ", "e".repeat(errors)).into(), ext: 1 },
            ];
            matches!(block_on(Reader::new(messages.into_iter().fuse(), 1000).answer(b"\x1eEND ")), Err(End::Overflow))
        };
        assert!(!overflows(1000, 0) && !overflows(500, 500) && !overflows(0, 1000));
        assert!(overflows(1001, 0) && overflows(500, 501) && overflows(1000, 1000));
    }

    #[test]
    fn a_marker_is_found_however_the_bytes_are_split() {
        let stream = b"\x1e\x1eEN one \x1eE\x1eEND two";
        for size in 1..=stream.len() {
            let mut buffer = Buffer::default();
            let mut found = Vec::new();
            for chunk in stream.chunks(size) {
                buffer.bytes.extend_from_slice(chunk);
                found.extend(buffer.take_until(b"\x1eEND"));
            }
            assert_eq!(found, [b"\x1e\x1eEN one \x1eE"], "in chunks of {size}");
            assert_eq!(buffer.bytes, b" two");
        }
    }
}
