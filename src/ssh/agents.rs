//! What an SSH agent holds, for those who must know whether a key is only there.

use std::path::Path;
use std::time::Duration;

use russh::keys::agent::client::AgentClient;

/// Each public key as its type and its base64, without a comment. An agent that does not answer holds none.
pub async fn keys_in_agent(socket: &Path) -> Vec<String> {
    let request = async { AgentClient::connect_uds(socket).await?.request_identities().await };
    let listed = tokio::time::timeout(Duration::from_secs(10), request).await.into_iter().flatten().flatten();
    let lines = listed.filter_map(|identity| identity.public_key().to_openssh().ok());
    lines.map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")).collect()
}
