//! etcd's data and membership, through a master's own etcdctl. A change of members looks first, so that it can
//! be repeated, and each failure is worth another try: etcd refuses for some seconds after any change.

use super::request::{Master, again, succeeded};
use super::script::{WRITE_SH, under};
use crate::error::{Error, Result};
use crate::names::{Blob, Digest, HostName, quote};
use crate::observe::cluster::EtcdMember;
use crate::plan::{DataAction, Seed};

pub const RECOVERY_SH: &str = include_str!("recovery.sh");

/// How much of a snapshot one request brings back.
pub const PIECE: u64 = 4 << 20;

async fn member(master: &Master<'_>, arguments: &str) -> Result<Vec<u8>> {
    let script = format!("check_etcd >&2 && etcd_client member {arguments}\n");
    succeeded(master.run(&script, &[]).await?).map_err(again)
}

async fn find(master: &Master<'_>, wanted: impl Fn(&EtcdMember) -> bool) -> Result<Option<EtcdMember>> {
    let members = EtcdMember::list(&String::from_utf8_lossy(&member(master, "list -w json").await?), None);
    Ok(members.ok_or_else(|| Error::unreachable("cannot read etcd's members"))?.into_iter().find(wanted))
}

pub async fn add_learner(master: &Master<'_>, name: &HostName, peer_url: &str) -> Result<()> {
    if find(master, |member| member.peer_url == peer_url).await?.is_none() {
        member(master, &format!("add {name} --learner --peer-urls {}", quote(peer_url))).await?;
    }
    Ok(())
}

pub async fn promote(master: &Master<'_>, peer_url: &str) -> Result<()> {
    match find(master, |member| member.peer_url == peer_url).await? {
        Some(found) if found.learner => member(master, &format!("promote {:x}", found.id)).await.map(drop),
        Some(_) => Ok(()),
        None => Err(Error::unreachable(format!("etcd has no member at {peer_url}"))),
    }
}

pub async fn remove(master: &Master<'_>, id: u64) -> Result<()> {
    if find(master, |member| member.id == id).await?.is_some() {
        member(master, &format!("remove {id:x}")).await?;
    }
    Ok(())
}

/// The call of recovery.sh that does this.
pub fn data_command(action: &DataAction) -> Vec<String> {
    let words = |words: &[&str]| words.iter().map(|word| (*word).to_owned()).collect();
    match action {
        DataAction::Save(path) => words(&["save_snapshot", path]),
        DataAction::Unpack { tool, name, peer_url, peers, token, bump } => {
            let tool = tool.as_ref().map_or("", Digest::as_str);
            words(&["unpack_snapshot", tool, name.as_str(), peer_url, peers, token, &bump.to_string()])
        }
        DataAction::Supersede => words(&["supersede_etcd"]),
        DataAction::Plant => words(&["plant_etcd"]),
    }
}

/// The script that takes a backup on its standard input.
pub fn upload_script(lease: &str, seed: &Seed) -> String {
    let (offset, Blob { size, digest }) = (seed.offset, &seed.blob);
    format!("{}{WRITE_SH}{RECOVERY_SH}receive_snapshot {offset} {size} {digest}\n", under(lease))
}

pub fn download_script(path: &str, piece: u64) -> String {
    format!("{RECOVERY_SH}read_piece {} {piece} {PIECE}\n", quote(path))
}
