//! Runs a program that the inventory names, on the operator's machine, for what it prints.

use std::ffi::OsStr;
use std::io::{Seek as _, Write as _};
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt as _};
use tokio::process::Command;

use crate::error::{Error, Result};
use crate::inventory::MAX_BYTES;

/// How long a program may take, which is enough for a person to unlock their password manager.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What a program is run for, with its input.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// What it prints.
    Output(&'a str),
    /// What it does. Its output is dropped, so a daemon that it starts may keep that open.
    Effect(&'a str),
}

/// Runs `words` in `folder`, with no shell and no input. Fails if it cannot start, does not end, or prints too much.
pub async fn run(words: &[impl AsRef<OsStr>], variables: &[(&str, &str)], folder: &Path) -> Result<Output> {
    run_for(Purpose::Output(""), PATIENCE, words, variables, folder).await
}

/// As [`run`], with a purpose and a time limit of the caller's.
pub async fn run_for(
    purpose: Purpose<'_>,
    limit: Duration,
    words: &[impl AsRef<OsStr>],
    variables: &[(&str, &str)],
    folder: &Path,
) -> Result<Output> {
    let failed = |error| Error::input(format!("cannot run it: {error}"));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables.iter().copied()).current_dir(folder);
    let (input, output) = match purpose {
        Purpose::Output(input) => (input, Stdio::piped()),
        Purpose::Effect(input) => (input, Stdio::null()),
    };
    command.stdin(if input.is_empty() { Stdio::null() } else { whole(input).map_err(failed)?.into() }).stdout(output);
    let mut child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().map_err(failed)?;
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take().expect("it is piped"));
    let run = async {
        // An agent that the program leaves running may keep its standard error open, so nothing waits for the end of that.
        let mut complaints = Vec::new();
        let listen = async {
            stderr.take(MAX_BYTES as u64).read_to_end(&mut complaints).await?;
            std::future::pending().await
        };
        let finish = async { std::io::Result::Ok((bounded(stdout).await?, child.wait().await?)) };
        let (stdout, status) = tokio::select! { biased; failed = listen => failed, ended = finish => ended }?;
        Ok(Output { status, stdout, stderr: complaints })
    };
    let late = |_| Error::input(format!("it did not end within {}", humantime::format_duration(limit)));
    let output = tokio::time::timeout(limit, run).await.map_err(late)?.map_err(failed)?;
    if output.stdout.len() > MAX_BYTES {
        return Err(Error::input(format!("what it prints is over the limit of {} MB", MAX_BYTES >> 20)));
    }
    Ok(output)
}

/// The input as a file without a name. Through a pipe, a program that outlives a killed kpush could get half of it.
fn whole(input: &str) -> std::io::Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes())?;
    file.rewind().map(|()| file)
}

async fn bounded(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let Some(pipe) = pipe else { return Ok(bytes) };
    pipe.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).await.map(|_| bytes)
}
