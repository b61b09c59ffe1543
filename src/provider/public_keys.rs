//! Finds the public keys that may log in to a new machine. No message quotes a file, which could be a private key.

use std::io::Read as _;
use std::path::{Path, PathBuf};

use russh::keys::{PrivateKey, PublicKey};

use crate::error::{Error, Result};
use crate::inventory::{MAX_BYTES, MachineGroup, Provider, decode};

/// The keys that kpush, like ssh, offers when none is named.
const USUAL: [&str; 3] = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"];

/// The keys, as lines of `authorized_keys`. Only a `command` may go without, since its script can bring its own.
pub fn read(group: &MachineGroup, folder: &Path) -> Result<Vec<String>> {
    let keys = match (&group.machines.public_key, &group.ssh.key) {
        (Some(file), _) => in_file(&locate(folder, file)).map_err(|error| error.at(file.display()))?,
        (None, Some(private)) => public_half(&locate(folder, private)),
        (None, None) => USUAL.iter().flat_map(|private| public_half(&locate(folder, private.as_ref()))).collect(),
    };
    if keys.is_empty() && group.machines.provider != Provider::Command {
        return Err(Error::input("there is no public key with which to log in to new machines")
            .help("under `machines`, set `public_key` to a file of public keys; `ssh-add -L` prints the agent's"));
    }
    Ok(keys)
}

fn locate(folder: &Path, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
    in_home.map_or_else(|| folder.join(path), |(rest, home)| home.join(rest))
}

fn text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64).read_to_end(&mut bytes));
    read.map_err(|error| Error::input(format!("cannot read it: {error}")))?;
    decode(&bytes, "it")
}

fn in_file(path: &Path) -> Result<Vec<String>> {
    let help = "name a file with a public key on each line, such as id_ed25519.pub";
    let text = text(path)?;
    if text.contains("PRIVATE KEY") {
        return Err(Error::input("this is a private key, which no machine may get").help(help));
    }
    let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let keys = lines.map(|(line, number)| match PublicKey::from_openssh(line) {
        Ok(_) => Ok(line.to_owned()),
        Err(_) => Err(Error::input(format!("line {number} is not a public key")).help(help)),
    });
    let keys = keys.collect::<Result<Vec<_>>>()?;
    if keys.is_empty() { Err(Error::input("it has no key").help(help)) } else { Ok(keys) }
}

/// Looks beside the key, and then in it. OpenSSH's format has the public half in the clear, and a key that only the
/// agent holds is named by its public half.
fn public_half(private: &Path) -> Vec<String> {
    let within = || PrivateKey::from_openssh(text(private).ok()?).ok()?.public_key().to_openssh().ok();
    let in_files = in_file(&private.with_added_extension("pub")).or_else(|_| in_file(private));
    in_files.unwrap_or_else(|_| Vec::from_iter(within()))
}
