//! Lists the keys and certificates in an SSH agent.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::{Buf as _, Bytes};
use russh::keys::agent::AgentIdentity;
use russh::keys::{Algorithm, Certificate, PublicKey};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::UnixStream;

const LIST_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_IDENTITIES: u8 = 11;
const IDENTITIES_ANSWER: u8 = 12;
/// The largest message that OpenSSH's agent protocol allows.
const MAX_BYTES: u32 = 256 << 10;

/// Lists the agent's identities, skipping key types that kpush does not know. russh's own listing is not used, because
/// a single unknown type makes all of it fail.
pub async fn identities(socket: &Path) -> io::Result<Vec<AgentIdentity>> {
    let ask = async {
        let mut agent = UnixStream::connect(socket).await?;
        agent.write_all(&[0, 0, 0, 1, REQUEST_IDENTITIES]).await?;
        let mut answer = vec![0; agent.read_u32().await?.min(MAX_BYTES) as usize];
        agent.read_exact(&mut answer).await?;
        parse(answer.into()).ok_or_else(|| io::Error::other("its answer is no list of keys"))
    };
    tokio::time::timeout(LIST_TIMEOUT, ask).await.map_err(|_| io::Error::other("no answer"))?
}

fn parse(mut answer: Bytes) -> Option<Vec<AgentIdentity>> {
    answer.try_get_u8().ok().filter(|kind| *kind == IDENTITIES_ANSWER)?;
    let count = answer.try_get_u32().ok()?;
    let mut field = || {
        let length = answer.try_get_u32().ok()? as usize;
        (length <= answer.len()).then(|| answer.split_to(length))
    };
    let mut identities = Vec::new();
    for _ in 0..count {
        let (blob, comment) = (field()?, String::from_utf8_lossy(&field()?).into_owned());
        identities.extend(match Certificate::from_bytes(&blob) {
            Ok(certificate) => Some(AgentIdentity::Certificate { certificate, comment }),
            Err(_) => PublicKey::from_bytes(&blob).ok().map(|key| AgentIdentity::PublicKey { key, comment }),
        });
    }
    identities.retain(|identity| !matches!(identity.public_key().algorithm(), Algorithm::Other(_)));
    Some(identities)
}

/// Lists the agent's public keys as "TYPE BASE64", without comments. The list is empty if the agent does not answer.
pub async fn keys_in_agent(socket: &Path) -> Vec<String> {
    let listed = identities(socket).await.unwrap_or_default();
    let lines = listed.iter().filter_map(|identity| identity.public_key().to_openssh().ok());
    lines.map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(parts: &[&[u8]]) -> Vec<u8> {
        parts.iter().flat_map(|part| [&u32::try_from(part.len()).unwrap().to_be_bytes(), *part].concat()).collect()
    }

    #[test]
    fn a_key_of_an_unknown_kind_hides_no_other() {
        let [future, private] = [&b"ssh-future"[..], b"ssh-own@example.org"].map(|kind| fields(&[kind, b"key"]));
        let known = fields(&[b"ssh-ed25519", &[0x58, 0x66].into_iter().chain([0x66; 30]).collect::<Vec<u8>>()]);
        let listed = fields(&[&future, b"first", &private, b"second", &known, b"third \xff"]);
        let answer = Bytes::from([&[IDENTITIES_ANSWER, 0, 0, 0, 3], &listed[..]].concat());
        let kinds = Vec::from_iter(parse(answer.clone()).unwrap().iter().map(|it| it.public_key().algorithm()));
        assert_eq!(kinds, [Algorithm::Ed25519]);
        assert!(parse(answer.slice(..answer.len() - 1)).is_none());
    }
}
