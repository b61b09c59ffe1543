//! Reads what `up --adopt` needs beyond the probe, refuses what cannot be adopted, and has the later stages see
//! kubeadm's hosts as kpush's.

use std::collections::{BTreeMap, BTreeSet};

use time::OffsetDateTime;

use super::{Options, ProbeResults};
use crate::error::{Error, Result};
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{HostId, Inventory, Role};
use crate::kubeadm::takeover::{self, ARCHIVE_PATH, Proxy, Takeover, is_untaken, is_untouched};
use crate::kubeadm::{Host, KEY_PATHS, agreement, refusals};
use crate::names::HostName;
use crate::pki::keys::Keys;
use crate::plan::diff::dns;
use crate::plan::{Flag, Loss, Plan};
use crate::probe::authority::Reader;
use crate::probe::cluster::ClusterState;
use crate::probe::objects::ObjectName;
use crate::probe::search::Search;
use crate::probe::{HostState, Request};
use crate::project::Project;
use crate::render::Rendered;
use crate::state::record::Adoption;
use crate::state::{Member, encryption, identify};

/// An untouched host of kubeadm's.
struct Found<'a> {
    member: &'a Member<'a>,
    host: Host<'a>,
}

/// Returns what this run takes over, or None if it is no adoption or all hosts are kpush's already. `probed` is changed
/// to how the hosts will look just before their turns.
pub async fn enter(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    probed: &mut ProbeResults,
    now: OffsetDateTime,
) -> Result<Option<Takeover>> {
    let (inventory, is_first) = (&project.inventory, probed.stored.record.is_none());
    if options.backup.is_some() {
        return check_restore(probed).map(|()| None);
    }
    if !options.overrides.adopt {
        return probed.stored.check_adopted().map(|()| None);
    }
    if !is_first && !probed.stored.has_kubeadm_hosts() {
        return Ok(None);
    }
    // The backup from before an adoption has no host of kubeadm's to be restored onto.
    if is_first || has_untaken(probed) {
        agreement::of_settings(inventory)?;
    }
    Error::all(probed.refusals())?;
    let members = identify(inventory, &probed.states, probed.stored.record.as_ref())?;
    let is_beginning = members.iter().filter_map(|member| member.state).all(is_untouched);
    if is_beginning {
        check_beginning(inventory, options, probed, &members)?;
    }
    let found = read(&members)?;
    let cluster = probed.cluster(inventory, fleet).await;
    check_cluster(inventory, (&members, &found), &cluster, is_beginning)?;

    let keys = match (&probed.stored.keys, found.iter().find(|it| it.member.host.role == Role::Master)) {
        (Some(keys), _) => keys.clone(),
        (None, Some(master)) if is_first => takeover::keys(master.host.state, now)?,
        (None, _) => return probed.stored.check_claims(inventory, &probed.states).map(|()| None),
    };
    let mut untouched = BTreeMap::new();
    for Found { member, host } in &found {
        let encryption = async {
            check_authority(host, &keys)?;
            for trusted in agreement::Trusted::all(member, host) {
                trusted.check(host, read_file(fleet, member, &trusted.path).await?.content(&trusted.path))?;
            }
            encryption_of(fleet, member, host, &keys).await
        };
        let encryption = encryption.await.map_err(|error| error.at(&member.name))?;
        untouched.insert(member.id, takeover::preparations(host, encryption));
    }
    let (proxy, dns) = futures::try_join!(proxy(inventory, fleet, &cluster), dns_pods(inventory, fleet, &cluster))?;
    let listed = BTreeSet::from_iter(members.iter().map(|member| member.name.clone()));

    forget_departed(probed, &listed, &cluster);
    probed.stored.keys = Some(keys);
    for (id, state) in probed.states.iter_mut() {
        if let Some(state) = state.as_mut().filter(|state| is_untaken(state)) {
            takeover::assume(state, &project.playbooks[id], untouched.get(&id).map_or(&[], Vec::as_slice));
        }
    }
    Ok(Some(Takeover { untouched, is_beginning, proxy, dns }))
}

/// Until a host has changed, nothing is lost by waiting: so all must answer, and a master must be there to save etcd.
fn check_beginning(
    inventory: &Inventory,
    options: &Options,
    probed: &ProbeResults,
    members: &[Member<'_>],
) -> Result<()> {
    if !probed.silent.is_empty() {
        let error = Error::failed("an adoption begins only when every host answers");
        return Err(
            probed.with_causes(error.help("bring the host back, or delete its Node and take it out of the inventory"))
        );
    }
    let mut masters = members.iter().filter(|member| member.host.role == Role::Master);
    let is_saved = masters.any(|master| options.scope.has_host(master.host, Some(&master.name)));
    if !is_saved {
        let error = Error::input("the first run of an adoption saves etcd, and --limit leaves out every master");
        return Err(error.help(format!("add a master to it, such as {}", inventory.hosts[0].label())));
    }
    Ok(())
}

/// Reads the untouched hosts. Fails if a host is neither kubeadm's nor kpush's.
fn read<'a>(members: &'a [Member<'a>]) -> Result<Vec<Found<'a>>> {
    let nothing = Error::failed("kubeadm has not joined it to a cluster, so there is nothing to adopt")
        .help("check its address; a new host is added once the adoption has ended, and a new cluster needs no --adopt");
    let (mut found, mut faults) = (Vec::new(), Vec::new());
    for member in members {
        let Some(state) = member.state.filter(|state| is_untouched(state) || !state.is_node()) else { continue };
        let host = Host::read(state).and_then(|host| host.ok_or_else(|| nothing.clone()));
        match host.and_then(|host| agreement::of_role(member.host.role, &host).map(|()| host)) {
            Ok(host) => found.push(Found { member, host }),
            Err(error) => faults.push((&member.name, error)),
        }
    }
    Error::on_hosts(faults).map(|()| found)
}

/// Applies every refusal that needs no rendering. A run that resumes goes on without etcd or the API, which it may have
/// to bring back itself.
fn check_cluster(
    inventory: &Inventory,
    (members, found): (&[Member<'_>], &[Found<'_>]),
    cluster: &ClusterState,
    is_beginning: bool,
) -> Result<()> {
    let (none, hosts) = (BTreeMap::new(), Vec::from_iter(found.iter().map(|it| (it.member.name.as_str(), &it.host))));
    refusals::of_cluster(&hosts, cluster.api.as_ref().map_or(&none, |api| &api.nodes))?;
    if is_beginning && (cluster.api.is_none() || cluster.etcd.is_none()) {
        let what = if cluster.api.is_none() { "the API" } else { "etcd's members" };
        return Err(Error::failed(format!("no master could read {what}")).help(
            "on a master, `kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes` must work, and curl too; \
             `kubeadm certs renew all` mends expired certificates",
        ));
    }
    cluster.api.iter().try_for_each(|api| agreement::of_nodes(inventory, members, &api.nodes))?;
    let masters = members.iter().filter(|member| member.host.role == Role::Master);
    let masters = Vec::from_iter(masters.map(|member| (member.name.as_str(), member.node_ip())));
    cluster.etcd.iter().try_for_each(|etcd| refusals::of_members(&masters, etcd))
}

fn check_authority(host: &Host<'_>, keys: &Keys) -> Result<()> {
    if host.state.text(KEY_PATHS[0]).is_some_and(|own| own.trim() == keys.kubernetes.certificate.trim()) {
        return Ok(());
    }
    Err(Error::failed(format!("its {} is not the cluster's authority", KEY_PATHS[0])).help(
        "check its address; if kubeadm has made the cluster anew since an adoption began, delete /var/lib/kpush on every host",
    ))
}

async fn read_file(fleet: &impl HostReader, member: &Member<'_>, path: &str) -> Result<HostState> {
    fleet.probe(member.id, &Request { files: [path.to_owned()].into(), ..Request::default() }).await
}

/// What a master's `encryption.yaml` must begin as: its API server's own file, or else one that encrypts nothing yet.
async fn encryption_of(
    fleet: &impl HostReader,
    member: &Member<'_>,
    host: &Host<'_>,
    keys: &Keys,
) -> Result<Option<String>> {
    let Some(path) = takeover::encryption_path(host)? else {
        return Ok((member.host.role == Role::Master).then(|| encryption::reading_file(keys)));
    };
    let state = read_file(fleet, member, &path).await?;
    let text = state.text(&path).filter(|text| encryption::is_readable(text)).ok_or_else(|| {
        Error::failed(format!("{path}, by which its API server encrypts, is missing or cannot be read"))
            .help("put it back before that API server restarts, or stored Secrets cannot be read")
    })?;
    Ok(Some(text.to_owned()))
}

async fn proxy(inventory: &Inventory, fleet: &impl ClusterReader, cluster: &ClusterState) -> Result<Proxy> {
    if !inventory.network.kube_proxy {
        return Ok(Proxy::NotTaken);
    }
    // Only a run that resumes gets here without the API, and the DaemonSet was dealt with before the first host.
    let Some(master) = cluster.master else { return Ok(Proxy::OnLabelled) };
    let found = fleet.search(master, &Search::Named([Proxy::name()].into())).await?;
    Ok(found.values().next().map_or(Proxy::NotTaken, |daemon_set| Proxy::of(&daemon_set.body)))
}

async fn dns_pods(inventory: &Inventory, fleet: &impl ClusterReader, cluster: &ClusterState) -> Result<Vec<Reader>> {
    let Some(master) = cluster.master.filter(|_| inventory.addons.coredns) else { return Ok(Vec::new()) };
    let mut pods = Reader::all(&fleet.search(master, &Search::AuthorityReaders(Some("kube-system".to_owned()))).await?);
    // A Deployment's pod is named after it, with the hash of its template and an ending of its own.
    pods.retain(|pod| pod.serves && pod.name.name.rsplitn(3, '-').nth(2) == Some("coredns"));
    Ok(pods)
}

/// Takes out of the record the hosts that are neither listed nor Nodes any more, since no removal can run yet.
fn forget_departed(probed: &mut ProbeResults, listed: &BTreeSet<HostName>, cluster: &ClusterState) {
    let Some((record, api)) = probed.stored.record.as_mut().zip(cluster.api.as_ref()) else { return };
    let before = record.hosts.len();
    record.hosts.retain(|name, host| {
        listed.contains(name)
            || api.nodes.contains_key(name.as_str())
            || (host.role == Role::Master && cluster.etcd.is_none())
    });
    record.revision += u64::from(record.hosts.len() != before);
}

/// Refuses files that would change what an untouched host's pods or clients rely on.
pub fn check_files(takeover: &Takeover, members: &[Member<'_>], rendered: &Rendered) -> Result<()> {
    let is_untouched = |id: HostId| takeover.untouched.contains_key(&id);
    let hosts = members.iter().filter(|member| is_untouched(member.id));
    let hosts = hosts.filter_map(|it| Some((it, Host::read(it.state?).ok()??, rendered.hosts.get(&it.name)?)));
    Error::on_hosts(hosts.flat_map(|(member, host, desired)| {
        agreement::of_files(member, &host, desired).into_iter().map(|error| (&member.name, error))
    }))
}

/// Lets the plan take over CoreDNS's objects without a flag, provided that it keeps the Corefile.
pub fn allow_dns(plan: &mut Plan, rendered: &Rendered, cluster: &ClusterState) {
    let objects = rendered.manifests.iter().filter(|it| it.playbook.name == dns::PLAYBOOK).flat_map(|it| &it.objects);
    let mut corefiles = objects.filter_map(|object| {
        let live = cluster.api.as_ref()?.live(&ObjectName::of(object))?;
        object["data"]["Corefile"].as_str().zip(live.body["data"]["Corefile"].as_str())
    });
    let what =
        "CoreDNS's Corefile, which is not the inventory's (to keep it, put it in the file that dns.corefile names)";
    let is_kept = corefiles.all(|(new, old)| new.trim_end() == old.trim_end());
    let mut loss = (!is_kept).then(|| Loss::new(Flag::TakeOver, dns::PLAYBOOK, what));
    let steps = plan.turns.iter_mut().flat_map(|turn| &mut turn.parts).flat_map(|part| &mut part.steps);
    for step in steps.filter(|step| step.playbook == dns::PLAYBOOK) {
        if step.losses.extract_if(.., |loss| loss.flag == Flag::TakeOver).count() > 0 {
            step.losses.extend(loss.take());
        }
    }
}

fn has_untaken(probed: &ProbeResults) -> bool {
    probed.stored.has_kubeadm_hosts() && probed.states.values().flatten().any(is_untaken)
}

fn check_restore(probed: &ProbeResults) -> Result<()> {
    if !has_untaken(probed) {
        return Ok(());
    }
    Err(Error::failed(format!("{}, and kpush cannot restore hosts that are still kubeadm's", Adoption::UNFINISHED))
        .help(format!("{} first, or restore onto reinstalled hosts", Adoption::ADVICE)))
}

/// Refuses a reset that the operator may take for a way back to kubeadm.
pub fn check_reset(probed: &ProbeResults) -> Result<()> {
    if !has_untaken(probed) {
        return Ok(());
    }
    Err(Error::failed(format!("{}, and a reset would destroy it, not give it back to kubeadm", Adoption::UNFINISHED))
        .help(format!("{}; each host has kubeadm's files in {ARCHIVE_PATH}", Adoption::ADVICE)))
}
