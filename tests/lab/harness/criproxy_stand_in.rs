//! A stand-in for criproxy, which is not packaged. It takes criproxy's flags and forwards bytes from
//! `--listen` to the first socket of `--connect`. It reads no CRI, and so routes nothing.
//!
//! This is a program of its own, which rustc compiles without dependencies. A release is the program
//! with a label appended, and three labels make it misbehave.

use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{env, fs, io, process, thread};

pub const EXITS: &str = "exits-at-once";
pub const HANGS: &str = "never-answers";
pub const DIES: &str = "dies-soon";

/// How long the release that dies soon serves.
const LIFETIME: Duration = Duration::from_secs(3);

fn flag(name: &str) -> io::Result<String> {
    let prefix = format!("{name}=");
    let value = env::args().find_map(|word| Some(word.trim_start_matches('-').strip_prefix(&prefix)?.to_owned()));
    value.ok_or_else(|| io::Error::other(format!("no --{name}")))
}

fn give_up(label: &str) -> ! {
    eprintln!("criproxy stand-in: this release is {label}");
    process::exit(1)
}

fn pump(mut from: UnixStream, mut to: UnixStream) {
    // However one direction ends, the other ends with it.
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}

fn forward(client: UnixStream, backend: &str) -> io::Result<()> {
    let server = UnixStream::connect(backend)?;
    for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        thread::spawn(move || pump(from, to));
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let program = fs::read("/proc/self/exe")?;
    let is = |label: &str| program.ends_with(label.as_bytes());
    if is(EXITS) {
        give_up(EXITS);
    }
    if is(DIES) {
        thread::spawn(|| {
            thread::sleep(LIFETIME);
            give_up(DIES)
        });
    }

    let (socket, backends) = (flag("listen")?, flag("connect")?);
    let backend = backends.split(',').next().unwrap_or_default();
    if fs::exists(&socket)? {
        fs::remove_file(&socket)?;
    }
    let mut unanswered = Vec::new();
    for client in UnixListener::bind(&socket)?.incoming() {
        if is(HANGS) {
            unanswered.push(client?);
        } else if let Err(error) = forward(client?, backend) {
            eprintln!("criproxy stand-in: {backend}: {error}");
        }
    }
    Ok(())
}
