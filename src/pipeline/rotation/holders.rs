//! Asks the cluster what still depends on the old key during a rotation's pause, and what can be done about it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::KeyPair;
use time::OffsetDateTime;

use super::Pods;
use crate::components::network;
use crate::decide::Decided;
use crate::error::{Error, Result};
use crate::host::ClusterReader;
use crate::inventory::Inventory;
use crate::names::Digest;
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName::{EtcdAuthority, KubernetesAuthority, ServiceAccountKey};
use crate::plan::operations::rotation::restart_pods;
use crate::plan::{AllowedLosses, Flag, Plan};
use crate::playbook::release::Release;
use crate::probe::authority::{Awaited, Reader};
use crate::probe::cluster::ClusterState;
use crate::probe::objects::Objects;
use crate::probe::search::Search;
use crate::probe::tokens;
use crate::state::credentials::Credential;
use crate::state::record::Record;
use crate::state::rotation::{Rotation, Stage};

pub struct Holders<'a, F> {
    pub fleet: &'a F,
    pub cluster: &'a ClusterState,
    pub inventory: &'a Inventory,
    pub allowed: &'a AllowedLosses,
}

/// When the pause began.
fn since(paused: Rotation) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(paused.since.unwrap_or(i64::MAX).clamp(0, u32::MAX.into()).unsigned_abs())
}

impl<F: ClusterReader> Holders<'_, F> {
    async fn search(&self, search: &Search) -> Result<Objects> {
        let master = self.cluster.master.ok_or_else(|| {
            Error::failed("no API server answers, so kpush cannot tell what depends on the old key")
                .help("`kpush status` shows what is wrong, and `kpush up` mends what it can")
        })?;
        self.fleet.search(master, search).await
    }

    /// What the stage `trust` of the Kubernetes authority must wait for, unless new pods are handed the new one already.
    pub async fn unpublished(&self, decided: &Decided) -> Result<Option<Awaited>> {
        let trusts = decided.record.rotation.filter(|it| it.stage == Stage::Trust);
        let Some(new) = trusts.and(decided.keys.rotated.spares.get(&KubernetesAuthority)) else { return Ok(None) };
        let awaited = Awaited::Published(new.certificate.clone());
        let is_done = self.cluster.master.is_some() && awaited.lack(&self.search(&awaited.search()).await?).is_none();
        Ok((!is_done).then_some(awaited))
    }

    /// The cluster's pods, if `rotation` is in a pause that concerns them.
    async fn pods(&self, rotation: Rotation) -> Result<Vec<Reader>> {
        if rotation.stage != Stage::Wait || !rotation.key.has(KubernetesAuthority) {
            return Ok(Vec::new());
        }
        Ok(Reader::all(&self.search(&Search::AuthorityReaders(None)).await?))
    }

    /// Why `--restart-pods` leaves this pod alone, if it does.
    fn obstacle(&self, pod: &Reader) -> Option<&'static str> {
        match pod.owner.as_ref().map(|(kind, _)| kind.as_str()) {
            None | Some("Node") => Some("nothing would make it again, so replace it by hand"),
            Some("Job") => Some("it is a Job's, so let it end"),
            Some("ReplicaSet" | "ReplicationController" | "StatefulSet" | "DaemonSet") => {
                let loses = pod.has_empty_dir && !self.allowed.has(Flag::EmptyDirData, "");
                loses.then_some("it has an emptyDir, so --restart-pods needs --delete-emptydir-data")
            }
            Some(_) => Some("its controller may not make it again, so restart it in that one's own way"),
        }
    }

    /// Ends the plan with the restart of the pods that may trust only the old authority, and that can be restarted.
    pub async fn restart_pods(&self, plan: &mut Plan, paused: Rotation) -> Result<()> {
        let (all, since) = (self.pods(paused).await?, since(paused));
        let chosen = Vec::from_iter(all.iter().filter(|pod| pod.is_stale(since) && self.obstacle(pod).is_none()));
        let release = Release::of(&self.inventory.cluster.kubernetes);
        restart_pods(plan, (&chosen, &all, since), &release, self.inventory.rollout.drain_timeout);
        Ok(())
    }

    /// A line for each pod that may trust only the old authority. Those that this run restarts are left out.
    async fn stale_pods(&self, paused: Rotation, pods: Pods) -> Result<Vec<String>> {
        let line = |pod: &Reader| {
            let advice = self.obstacle(pod).or((pods == Pods::Listed).then_some("--restart-pods replaces it"))?;
            Some(format!("{} may trust only the old authority; {advice}", pod.name))
        };
        Ok(self.pods(paused).await?.iter().filter(|pod| pod.is_stale(since(paused))).filter_map(line).collect())
    }

    /// A line for each pod and Secret that the end of this pause could break.
    pub async fn of_old(&self, keys: &Keys, paused: Option<Rotation>, now: OffsetDateTime) -> Result<Vec<String>> {
        let Some(paused) = paused else { return Ok(Vec::new()) };
        let Some(old) = keys.rotated.spares.get(&ServiceAccountKey) else {
            return self.stale_pods(paused, Pods::Listed).await;
        };
        let (holders, old) = (self.search(&Search::TokenHolders).await?, KeyPair::from_pem(&old.secret)?);
        let fetchers = Vec::from_iter(network::all().filter_map(|engine| engine.token_fetcher()));
        Ok(tokens::of_old_key(&holders, &fetchers, old.public_key_raw(), since(paused), now.into()))
    }

    /// A line for each administrator who has no credential of the new Kubernetes authority yet.
    pub async fn people(&self, keys: &Keys, record: &Record) -> Result<Vec<String>> {
        let Some(new) = keys.rotated.spares.get(&KubernetesAuthority) else { return Ok(Vec::new()) };
        let mut all = Credential::all_in(&self.search(&Search::Bindings).await?);
        all.retain(|credential| !record.revoked.cover(credential) && !credential.is_void(keys));
        let new = Some(Digest::of(&new.certificate).to_string());
        let is_late = |own: &&Credential| !all.iter().any(|it| it.user == own.user && it.authority == new);
        let late = BTreeSet::from_iter(all.iter().filter(is_late).map(|it| it.user.clone().unwrap_or(it.label())));
        Ok(late.iter().map(|who| format!("{who} has no new kubeconfig, and is refused once --finish runs")).collect())
    }

    /// What the operator has to see to during the pause.
    pub async fn notes(&self, keys: &Keys, paused: Rotation, pods: Pods, now: OffsetDateTime) -> Result<Vec<String>> {
        if !paused.key.is_authority() {
            return self.of_old(keys, Some(paused), now).await;
        }
        let mut notes = self.stale_pods(paused, pods).await?;
        if paused.key.has(KubernetesAuthority) {
            let copies = self.search(&Search::AuthorityCopies).await?;
            notes.extend(copies.keys().filter(|name| name.kind == "Secret").map(|name| {
                format!("{name} is a token that never renews; whatever has a copy of it needs its new ca.crt")
            }));
            let people = "everyone needs a new kubeconfig now, which works during and after the rotation: \
                          `kpush kubeconfig --merge FILE`";
            notes.push(people.to_owned());
        }
        if paused.key.has(EtcdAuthority) {
            let clients = "any client of etcd that you gave a certificate needs the masters' new etcd/ca.crt now, \
                           and a new certificate after --finish";
            notes.push(clients.to_owned());
        }
        Ok(notes)
    }
}
