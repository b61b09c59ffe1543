//! Changes etcd's data and membership through a master's own etcdctl. A change of membership reads the member list
//! first, so it is safe to repeat. Its failures are all retried, as etcd refuses for some seconds after any change.

use super::Transfers;
use super::request::{Master, WRITE_TIMEOUT, again, succeeded};
use super::script::WRITE_SH;
use crate::error::{Error, Result};
use crate::names::{Digest, HostName, quote};
use crate::plan::operations::backups;
use crate::plan::{DataAction, RestoreSource, Source};
use crate::probe::cluster::EtcdMember;

pub const RECOVERY_SH: &str = include_str!("recovery.sh");

/// How many bytes of a snapshot one request carries.
pub const PIECE: u64 = 4 << 20;

async fn member(master: &Master<'_>, arguments: &str) -> Result<Vec<u8>> {
    let script = format!("check_etcd >&2 && etcd_client member {arguments}\n");
    succeeded(master.run(&script, &[]).await?).map_err(again)
}

async fn members(master: &Master<'_>) -> Result<Vec<EtcdMember>> {
    let members = EtcdMember::list(&String::from_utf8_lossy(&member(master, "list -w json").await?), None);
    members.ok_or_else(|| Error::unreachable("cannot read etcd's members"))
}

async fn find(master: &Master<'_>, wanted: impl Fn(&EtcdMember) -> bool) -> Result<Option<EtcdMember>> {
    Ok(members(master).await?.into_iter().find(wanted))
}

/// Gives etcd's only member this peer URL.
pub async fn readdress(master: &Master<'_>, peer_url: &str) -> Result<()> {
    match &members(master).await?[..] {
        [only] if only.peer_url == peer_url => Ok(()),
        [only] => member(master, &format!("update {:x} --peer-urls {}", only.id, quote(peer_url))).await.map(drop),
        several => Err(Error::failed(format!("etcd has {} members, and the cluster has one master", several.len()))
            .help("take out the others with `etcdctl member remove` on the master, and run `kpush up` again")),
    }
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

/// The words of the call to a function in recovery.sh that performs `action`.
pub fn data_command(action: &DataAction) -> Vec<String> {
    let words = |words: &[&str]| words.iter().map(|word| (*word).to_owned()).collect();
    match action {
        DataAction::Save(path) => words(&["save_snapshot", path]),
        DataAction::Copy(path) => words(&["copy_snapshot", path]),
        DataAction::Drop(path) => words(&["drop_snapshot", path]),
        DataAction::Keep(name) => words(&["keep_backup", name]),
        DataAction::Refresh(name) => words(&["keep_backup", name, "replace"]),
        DataAction::Adopt(name) => words(&["adopt_backup", name]),
        DataAction::Prune(name) => words(&["prune_backup", name]),
        DataAction::Unpack { tool, name, peer_url, peers, token, bump } => {
            let tool = tool.as_ref().map_or("", Digest::as_str);
            words(&["unpack_snapshot", tool, name.as_str(), peer_url, peers, token, &bump.to_string()])
        }
        DataAction::Supersede => words(&["supersede_etcd"]),
        DataAction::InstallData => words(&["plant_etcd"]),
    }
}

/// Sends the snapshot a piece at a time, so that it is never on this machine's disk in the clear.
pub async fn upload(fleet: &impl Transfers, master: &Master<'_>, restore: &RestoreSource) -> Result<()> {
    let run = async |call: &str, input: &[u8]| {
        let script = format!("{}{WRITE_SH}{RECOVERY_SH}{call}\n", master.preamble);
        succeeded(master.session.run(&script, input, WRITE_TIMEOUT).await?).map(drop)
    };
    let send = async |file: &str, offset: u64, piece: &[u8]| {
        run(&format!("receive_piece {file} {offset} {}", piece.len()), piece).await
    };
    run("begin_upload", &[]).await?;
    if let Source::Master { id, host, name } = &restore.source {
        for file in backups::COMPANIONS {
            let piece = fleet.download(*id, &backups::path(name, file), 0).await;
            send(file, 0, &piece.map_err(|error| error.at(host))?).await?;
        }
    }
    for offset in (0..restore.blob.size).step_by(PIECE as usize) {
        send("upload", offset, &piece_at(fleet, restore, offset).await?).await?;
    }
    run(&format!("end_upload {}", restore.blob.digest), &[]).await.map_err(|error| suspect(&restore.source, error))
}

/// The piece of the snapshot that starts at `offset`.
pub async fn piece_at(fleet: &impl Transfers, restore: &RestoreSource, offset: u64) -> Result<Vec<u8>> {
    match &restore.source {
        Source::File(file) => (file.read(offset, PIECE.min(restore.blob.size - offset)))
            .map_err(|error| Error::failed(format!("cannot read the backup: {error}"))),
        Source::Master { id, host, name } => {
            let path = backups::path(name, backups::SNAPSHOT);
            let piece = fleet.download(*id, &path, offset / PIECE).await.map_err(|error| error.at(host))?;
            // The size comes from the master's index. If that is damaged, asking for every piece might never end.
            if piece.is_empty() {
                let error = Error::failed(format!("the snapshot of {name} is shorter than the index of backups says"));
                return Err(suspect(&restore.source, error));
            }
            Ok(piece)
        }
    }
}

/// Adds to `error` that a master's copy may be at fault, if the snapshot comes from one.
fn suspect(source: &Source, error: Error) -> Error {
    match source {
        Source::Master { host, name, .. } => {
            error.evidence(format!("the copy on {host} may be damaged; `{name}@HOST` names another master's"))
        }
        Source::File(_) => error,
    }
}

pub fn download_script(path: &str, piece: u64) -> String {
    format!("{RECOVERY_SH}read_piece {} {piece} {PIECE}\n", quote(path))
}
