//! Checks host keys against ssh_config's `RevokedHostKeys`. A list has one public key on each line, or is in OpenSSH's
//! binary format (KRL).
//!
//! As in OpenSSH, a list that cannot be read to its end refuses every host.

use std::fs;
use std::path::Path;

use russh::keys::{Certificate, PublicKey};
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::{output_tail, run_key_program};
use crate::error::{Error, Result};

const KRL_MAGIC: &[u8] = b"SSHKRL\n\0";

/// Whether `list` revokes a host's key, its certificate or the authority that signed that.
pub async fn lists(list: &Path, key: &PublicKey, certificate: Option<&Certificate>) -> Result<bool> {
    let verdict = match fs::read(list) {
        Ok(bytes) if bytes.starts_with(KRL_MAGIC) => in_krl(list, key, certificate).await,
        Ok(bytes) => in_text(&String::from_utf8_lossy(&bytes), key, certificate),
        Err(error) => Err(error.to_string()),
    };
    verdict.map_err(|reason| {
        Error::failed(format!("cannot read the revoked host keys in {}", list.display()))
            .evidence(reason)
            .help("no host is trusted without that list: mend it, or `RevokedHostKeys` in the SSH configuration")
    })
}

fn in_text(text: &str, key: &PublicKey, certificate: Option<&Certificate>) -> Result<bool, String> {
    let presented = [Some(key.key_data()), certificate.map(Certificate::signature_key)];
    for (index, line) in text.lines().enumerate() {
        let words = Vec::from_iter(line.split_ascii_whitespace().take(2)).join(" ");
        if words.is_empty() || words.starts_with('#') {
            continue;
        }
        // A certificate in the list revokes the key that it certifies.
        let listed = (Certificate::from_openssh(&words).map(|signed| signed.public_key().clone()))
            .or_else(|_| PublicKey::from_openssh(&words).map(|plain| plain.key_data().clone()))
            .map_err(|_| format!("line {} is not a public key", index + 1))?;
        if presented.contains(&Some(&listed)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Asks `ssh-keygen` about a KRL, because that format can revoke by key, hash, serial number, identity or authority,
/// and `ssh-keygen` implements them all.
async fn in_krl(list: &Path, key: &PublicKey, certificate: Option<&Certificate>) -> Result<bool, String> {
    let line = certificate.map_or_else(|| key.to_openssh(), Certificate::to_openssh);
    let file = NamedTempFile::with_prefix("kpush-host-key-").map_err(|error| error.to_string())?;
    fs::write(&file, line.map_err(|error| error.to_string())?).map_err(|error| error.to_string())?;
    let output = run_key_program(Command::new("ssh-keygen").args(["-Q", "-f"]).args([list, file.path()])).await;
    let output = output.map_err(|error| format!("ssh-keygen: {error}"))?;
    match output.status.code() {
        Some(0) => Ok(false),
        Some(1) => Ok(true),
        _ => Err(output_tail(&output.stderr)),
    }
}
