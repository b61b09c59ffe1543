//! ssh_config's `KnownHostsCommand`, a program that prints more lines of known_hosts.
//!
//! Those lines may revoke or contradict a key, so a host is refused when the program fails.

use std::path::Path;

use russh::keys::{HashAlg, PublicKey, PublicKeyBase64 as _};
use tokio::process::Command;

use super::known_hosts::{Entry, KnownHosts};
use super::{output_tail, run_key_program};
use crate::error::{Error, Result};

/// Takes the place of a file's path in entries that came from the command.
pub const KEYWORD: &str = "KnownHostsCommand";

#[derive(Clone)]
pub struct KnownHostsCommand {
    /// The program and its arguments. `%%` and the tokens that describe the host's key are left for `ask` to expand.
    words: Vec<String>,
    /// The host's name in known_hosts.
    name: String,
}

impl KnownHostsCommand {
    /// Splits `line` into words and then expands each with `fill`, so that a value with spaces stays one argument.
    pub fn new(line: &str, name: &str, fill: impl Fn(&str) -> String) -> Self {
        Self { words: split(line).iter().map(|word| fill(word)).collect(), name: name.to_owned() }
    }

    /// Runs the command, and returns its entries for this host. Like `ssh`, kpush runs it once before the handshake and
    /// again with the key that the host presents.
    pub async fn ask(&self, key: Option<&PublicKey>) -> Result<Vec<Entry>> {
        let of_key = |describe: fn(&PublicKey) -> String| key.map_or_else(|| "NONE".to_owned(), describe);
        let tokens = [
            ("%I", if key.is_some() { "HOSTNAME" } else { "ORDER" }.to_owned()),
            ("%f", of_key(|key| key.fingerprint(HashAlg::Sha256).to_string())),
            ("%t", of_key(|key| key.algorithm().to_string())),
            ("%K", of_key(PublicKey::public_key_base64)),
            ("%H", self.name.clone()),
        ];
        let fill = |part: &str| tokens.iter().fold(part.to_owned(), |text, (token, value)| text.replace(token, value));
        let mut words = self.words.iter().map(|word| Vec::from_iter(word.split("%%").map(fill)).join("%"));
        let program = words.next().unwrap_or_default();
        let evidence = match run_key_program(Command::new(&program).args(words)).await {
            Ok(output) if output.status.success() => {
                return Ok(KnownHosts::parse(Path::new(KEYWORD), &output.stdout).find(&self.name).cloned().collect());
            }
            Ok(output) => format!("{program}: {}\n{}", output.status, output_tail(&output.stderr)),
            Err(error) => format!("{program}: {error}"),
        };
        Err(Error::failed(format!("the {KEYWORD} failed for {}", self.name))
            .evidence(evidence)
            .help("no host is trusted without its answer: mend it, or the SSH configuration"))
    }
}

/// Splits a command line as OpenSSH does, without a shell. Single and double quotes group words, and a backslash
/// escapes a quote, a backslash or an unquoted space.
fn split(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut chars = line.chars().peekable();
    while let Some(char) = chars.next() {
        match (char, quote) {
            (' ' | '\t', None) => words.extend(word.take()),
            ('\\', _) => {
                let escaped = chars.next_if(|next| "'\"\\".contains(*next) || (*next == ' ' && quote.is_none()));
                word.get_or_insert_default().push(escaped.unwrap_or(char));
            }
            ('\'' | '"', None) => {
                quote = Some(char);
                word.get_or_insert_default();
            }
            _ if quote == Some(char) => quote = None,
            _ => word.get_or_insert_default().push(char),
        }
    }
    words.extend(word);
    words
}
