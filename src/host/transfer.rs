//! The requests that put an artifact into a real host's store, and share the store with peers. Each checks the lease.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use super::fleet::{Offer, Pulled};
use super::request::{LOCKED, READ_TIMEOUT, WRITE_TIMEOUT, succeeded};
use super::script::{self, LEASE_SH, WRITE_SH};
use crate::error::{Error, Kind, Result};
use crate::names::{Blob, quote};
use crate::probe::READ_SH;
use crate::ssh::{Output, Session};

pub const SHARE_SH: &str = include_str!("share.sh");

/// The size from which a transfer is resumed. Sending a smaller artifact again is as quick as asking what has arrived.
const WORTH_RESUMING: u64 = 1 << 20;
/// The exit status with which `pull` in store.sh says that the host has no curl, or no room.
const UNABLE: i32 = 127;

/// One host's artifact store, with the id of the lease under which it is written.
pub struct Store<'a> {
    pub session: &'a Session,
    pub lease: String,
}

/// Like `succeeded`, for a script that begins by checking the lease.
fn succeeded_under_lease(output: Output) -> Result<Vec<u8>> {
    if output.status == LOCKED { Err(Error::locked(output.stderr.trim())) } else { succeeded(output) }
}

impl Store<'_> {
    fn script(&self, command: &str) -> String {
        // The functions are in the order of a write's, so that a shell that has had one of the two knows them.
        format!("{READ_SH}{LEASE_SH}{WRITE_SH}check_lease {}\n{command}\n", quote(&self.lease))
    }

    /// How much of the artifact the host has already. Fails if it has no room for the whole.
    async fn arrived(&self, blob: &Blob) -> Result<u64> {
        if blob.size < WORTH_RESUMING {
            return Ok(0);
        }
        let script = self.script(&format!("before_upload {} {}", blob.digest, blob.size));
        let output = self.session.run_transfer(&script, READ_TIMEOUT).await?;
        let count = String::from_utf8_lossy(&succeeded_under_lease(output)?).trim().parse();
        Ok(count.ok().filter(|count| *count <= blob.size).unwrap_or(0))
    }

    /// Uploads `file`, resuming from what an earlier transfer left. It reconnects for as long as each try gets further.
    pub async fn upload(&self, file: &Path, blob: &Blob, progress: &(dyn Fn(u64) + Send + Sync)) -> Result<()> {
        let mut offset = self.arrived(blob).await?;
        let mut furthest = offset;
        loop {
            let script = self.script(&format!("stage {} {} {offset}", blob.digest, blob.size));
            let sent = self.session.run_with_file(&script, file, offset, progress).await;
            offset = match sent.and_then(succeeded_under_lease) {
                Ok(_) => return Ok(()),
                Err(error) if error.kind == Kind::Unreachable => match self.arrived(blob).await {
                    Ok(further) if further > furthest => further,
                    _ => return Err(error),
                },
                // The part that was resumed from may be corrupt, as after a power cut, so start again from zero.
                Err(error) if offset > 0 && error.kind != Kind::Locked => 0,
                Err(error) => return Err(error),
            };
            furthest = furthest.max(offset);
        }
    }

    pub async fn pull(&self, own: IpAddr, peer: SocketAddr, blob: &Blob) -> Result<Pulled> {
        let script = self.script(&format!("pull {} {} {own} {}", blob.digest, blob.size, quote(&peer.to_string())));
        let output = self.session.run_transfer(&script, WRITE_TIMEOUT).await?;
        Ok(match output.status {
            0 => Pulled::Whole,
            UNABLE => Pulled::Unable,
            LOCKED => return Err(Error::locked(output.stderr.trim())),
            _ => Pulled::Failed(output.stderr.lines().next().unwrap_or_default().to_owned()),
        })
    }

    pub async fn share(&self, offer: Option<&Offer<'_>>) -> Result<()> {
        fn words<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
            quote(&Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(" "))
        }
        let (command, input) = match offer {
            Some(Offer { address, peers, digests }) => (
                format!("open_share {} {} {} {}", quote(&self.lease), words([address]), words(*peers), words(*digests)),
                format!("{READ_SH}{SHARE_SH}\"$@\"\n"),
            ),
            None => ("close_share".to_owned(), String::new()),
        };
        let script = format!("{}{SHARE_SH}{command}\n", script::under(&self.lease));
        succeeded_under_lease(self.session.run(&script, input.as_bytes(), READ_TIMEOUT).await?).map(drop)
    }
}
