//! Changes to etcd's membership, made by a master's own etcdctl. Each looks first, so that it can
//! be repeated, and each failure is worth another try: etcd refuses for some seconds after any change.

use super::remote::{Master, again, succeeded};
use crate::error::{Error, Result};
use crate::names::{HostName, quote};
use crate::observe::cluster::EtcdMember;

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
