//! Reads a kubeadm cluster through one of its masters, and writes an inventory for it. It changes no host, overwrites no
//! file, and writes nothing unless the inventory loads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use serde::Serialize;
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::render;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::{ClusterReader, HostReader, Provision};
use crate::inventory::{self, Host, HostId, Inventory};
use crate::kubeadm::reading::{self, Draft, Found, Member, Report, addresses};
use crate::kubeadm::{self, refusals};
use crate::plan::Scope;
use crate::probe::cluster::{ClusterState, Question};
use crate::probe::objects::{ObjectName, Objects};
use crate::probe::search::Search;
use crate::probe::{HostState, MEMBERSHIP_PATH, Request};
use crate::project::Project;

const HEADER: &str =
    "# Read from a kubeadm cluster. Preview with `kpush plan --adopt`, then take over with `kpush up --adopt`.\n";

/// How to reach the cluster, and where the inventory goes.
pub struct Adoption {
    pub file: PathBuf,
    /// The master's `[USER@]ADDRESS[:PORT]`.
    pub master: String,
    /// The inventory's `[ssh]`, without the user and the port, which are the master's.
    pub ssh: Value,
    /// Where SSH goes for the Nodes that are not reached at their own addresses.
    pub addresses: BTreeMap<String, String>,
}

/// The result of `kpush adopt`.
#[derive(Debug, Serialize)]
pub struct Adopted {
    pub inventory: PathBuf,
    pub files: Vec<WrittenFile>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Debug, Serialize)]
pub struct WrittenFile {
    pub path: PathBuf,
    pub secret: bool,
}

/// A Node, and where SSH goes for it.
struct Listed {
    name: String,
    address: String,
    node: Value,
}

impl Adoption {
    /// An inventory of the master alone, to connect with. Fails if the result would overwrite something.
    pub fn first_inventory(&self) -> Result<Inventory> {
        for path in [self.file.clone(), self.folder()] {
            if path.symlink_metadata().is_ok() {
                return Err(exists(&path));
            }
        }
        let inventory = provisional(&self.ssh, &[&self.master])?;
        if inventory.hosts.len() > 1 {
            return Err(Error::input(format!("{:?} is more than one host", self.master)).help("name one master"));
        }
        Ok(inventory)
    }

    /// The folder of the inventory's files, which is named after it so that clusters can share a place.
    fn folder(&self) -> PathBuf {
        self.file.with_file_name(self.folder_name())
    }

    fn folder_name(&self) -> String {
        let stem = self.file.file_stem().unwrap_or_default().to_string_lossy();
        format!("{}-files", stem.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"))
    }

    /// `fleet` is connected to the host of `first`, which is the `first_inventory`.
    pub async fn run<F: HostReader + ClusterReader + Provision>(
        &self,
        (first, fleet): (&Inventory, &F),
        now: OffsetDateTime,
        events: &Events,
    ) -> Result<Adopted> {
        let master = &first.hosts[0];
        let paths = kubeadm::PATHS.into_iter().chain(reading::PATHS).chain([MEMBERSHIP_PATH]);
        let drop_ins = BTreeSet::from(["kubelet.service".to_owned()]);
        let of_workers = Request { files: paths.map(str::to_owned).collect(), drop_ins, ..Request::default() };
        let mut of_masters = of_workers.clone();
        of_masters.files.extend(kubeadm::KEY_PATHS.map(str::to_owned));

        events.status("reading the cluster");
        let read = async {
            let state = fleet.probe(master.id(), &of_workers).await?;
            if kubeadms(&state)?.pods.is_empty() {
                return Err(Error::failed("it is a worker").help("name one of the cluster's masters"));
            }
            Ok((read_cluster(fleet, master.id()).await?, state))
        };
        let ((cluster, objects), state) = read.await.map_err(|error| error.at(&master.address))?;
        let listed = self.list(&objects, master, &state)?;
        let mut ssh = self.ssh.clone();
        inventory::overlay(&mut ssh, json!({ "user": master.ssh.user, "port": master.ssh.port }));
        let all = provisional(&ssh, &Vec::from_iter(listed.iter().map(|it| it.address.as_str())))?;
        let fleet = fleet.dial(&all, &BTreeSet::new()).await;

        events.status("reading the hosts");
        let probes = listed.iter().zip(&all.hosts).map(|(listed, host)| probe(&fleet, (listed, host), &of_workers));
        let mut states = Error::gather(join_all(probes).await)?;
        let is_master = |state: &HostState| kubeadms(state).is_ok_and(|host| !host.pods.is_empty());
        // A file may name further files, so the masters are read until the translation has all that it looks for.
        let draft = loop {
            for ((listed, host), state) in listed.iter().zip(&all.hosts).zip(&mut states).filter(|it| is_master(it.1)) {
                *state = probe(&fleet, (listed, host), &of_masters).await?;
            }
            let members = Error::gather(listed.iter().zip(&states).map(|(Listed { name, address, node }, state)| {
                Ok(Member { name, address, node, host: kubeadms(state).map_err(|error| error.at(name))? })
            }))?;
            refuse(&members, &cluster)?;
            let draft = reading::translate(&Found { members: &members, objects: &objects }, &ssh, &self.folder_name())?;
            if draft.consulted.is_subset(&of_masters.files) {
                break draft;
            }
            of_masters.files.extend(draft.consulted);
        };
        self.write(draft, now).await
    }

    /// The Nodes, with the master's first.
    fn list(&self, objects: &Objects, master: &Host, state: &HostState) -> Result<Vec<Listed>> {
        let nodes = Vec::from_iter(objects.iter().filter(|(name, _)| name.kind == "Node"));
        let names = || nodes.iter().map(|(name, _)| name.name.as_str());
        let unknown = self.addresses.keys().filter(|given| names().all(|name| name != *given));
        Error::all(unknown.map(|given| Error::unknown("Node", given, names()).at("--host")))?;
        let mut own = nodes.iter().filter(|(_, node)| is_of(&node.body, state));
        let named = own.clone().find(|(name, _)| name.name.eq_ignore_ascii_case(&state.facts.hostname));
        let Some((own_name, own)) = named.or(own.next()) else {
            let error = Error::failed(format!("{}: no Node has any of its addresses", master.address));
            return Err(error.help("name a master whose kubelet has registered"));
        };
        // Whoever reaches one Node at its external address is likely to need that for the others too.
        let is_outside = addresses(&own.body, "ExternalIP").iter().any(|it| state.facts.dialled_addresses.contains(it));
        let kinds = if is_outside { ["ExternalIP", "InternalIP"] } else { ["InternalIP", "ExternalIP"] };
        let mut listed = Error::gather(nodes.iter().map(|(object, node)| {
            let (name, node) = (object.name.clone(), node.body.clone());
            let reported = kinds.iter().flat_map(|kind| addresses(&node, kind)).next().map(|it| it.to_string());
            let given = self.addresses.get(&name).or((object == own_name).then_some(&master.address)).cloned();
            let address = given.or(reported).ok_or_else(|| out_of_reach(Error::failed("it has no address"), &name))?;
            Ok(Listed { name, address, node })
        }))?;
        listed.sort_by_key(|it| it.name != own_name.name);
        Ok(listed)
    }

    /// Makes the folder under another name, loads it as any command would, and only then puts it in its place.
    async fn write(&self, draft: Draft, now: OffsetDateTime) -> Result<Adopted> {
        let unwritable = |error: io::Error| Error::failed(format!("cannot write {}: {error}", self.file.display()));
        let parent = self.file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let scratch = tempfile::Builder::new().prefix(".kpush-adopt").tempdir_in(parent).map_err(unwritable)?;
        let (trial, files) = (scratch.path().join("inventory.toml"), scratch.path().join(self.folder_name()));
        let text = format!("{HEADER}{}", reading::toml(&draft.inventory));
        let mut secrets = String::new();
        for (name, file) in &draft.files {
            create(&files.join(name), &file.text, if file.secret { 0o600 } else { 0o666 }).map_err(unwritable)?;
            secrets.extend(file.secret.then(|| format!("/{name}\n")));
        }
        if !secrets.is_empty() {
            create(&files.join(".gitignore"), &format!("# These hold secrets.\n{secrets}"), 0o666)
                .map_err(unwritable)?;
        }
        create(&trial, &text, 0o666).map_err(unwritable)?;
        let project = Project::open(&trial, Default::default()).await;
        let loaded = project.and_then(|it| render::rendered(&it, &Scope::default(), &it.documents, now).map(drop));
        loaded.map_err(|error| unfit(error, scratch.path()))?;

        let has_files = !draft.files.is_empty();
        if has_files {
            fs::rename(&files, self.folder()).map_err(unwritable)?;
        }
        if let Err(error) = create(&self.file, &text, 0o666) {
            has_files.then(|| fs::rename(self.folder(), &files));
            return Err(if error.kind() == io::ErrorKind::AlreadyExists {
                exists(&self.file)
            } else {
                unwritable(error)
            });
        }
        let files =
            draft.files.iter().map(|(name, it)| WrittenFile { path: self.folder().join(name), secret: it.secret });
        Ok(Adopted { inventory: self.file.clone(), files: files.collect(), report: draft.report })
    }
}

/// An inventory that says only how to reach these hosts.
fn provisional(ssh: &Value, hosts: &[&str]) -> Result<Inventory> {
    let tables = json!({
        "cluster": { "name": "kubeadm", "kubernetes": crate::playbook::release::suggested() },
        "network": { "engine": "none", "pods": "100.64.0.0/10" },
        "ssh": ssh,
        "masters": { "hosts": hosts, "schedulable": true },
    });
    inventory::parse(reading::toml(&tables).as_bytes(), "the hosts to read")
}

fn kubeadms(state: &HostState) -> Result<kubeadm::Host<'_>> {
    if state.files.contains_key(MEMBERSHIP_PATH) {
        return Err(Error::failed("kpush manages it already, or has begun to adopt it")
            .help("use the inventory that you have; `kpush up --adopt` finishes an adoption"));
    }
    kubeadm::Host::read(state)?.ok_or_else(|| {
        Error::failed(format!("kubeadm did not set it up: it has no {}", kubeadm::KUBELET_FLAGS_PATH))
            .help("kpush adopts only clusters whose every host has joined through kubeadm")
    })
}

/// etcd's members and the Nodes, and then the objects that the translation reads, with the Nodes whole.
async fn read_cluster(fleet: &impl ClusterReader, master: HostId) -> Result<(ClusterState, Objects)> {
    let cluster = fleet.observe(master, &Question::default()).await?;
    let api = cluster.api.as_ref().ok_or_else(|| {
        Error::failed("its API server does not answer on 127.0.0.1:6443, or not to /etc/kubernetes/admin.conf")
            .help("see that `kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes` works there, as root")
    })?;
    let nodes =
        api.nodes.keys().map(|name| ObjectName { kind: "Node".to_owned(), namespace: None, name: name.clone() });
    let objects = fleet.search(master, &Search::WithWriters(nodes.chain(reading::objects()).collect())).await?;
    Ok((cluster, objects))
}

fn is_of(node: &Value, state: &HostState) -> bool {
    addresses(node, "InternalIP").iter().any(|address| state.facts.addresses.contains(address))
}

/// A host that cannot be read stops the command, since an inventory without its settings would replace them.
async fn probe(fleet: &impl HostReader, (listed, host): (&Listed, &Host), request: &Request) -> Result<HostState> {
    let Listed { name, address, node } = listed;
    let state = fleet.probe(host.id(), request).await;
    let state = state.map_err(|error| out_of_reach(error.at(format!("cannot read it at {address}")), name))?;
    if !is_of(node, &state) {
        let error = Error::failed(format!("the host at {address} does not have this Node's address"));
        return Err(out_of_reach(error, name));
    }
    Ok(state)
}

fn out_of_reach(error: Error, name: &str) -> Error {
    let other =
        format!("say where SSH reaches it with `--host {name}=ADDRESS`, or delete its Node if it has gone for good");
    let help = error.help.as_ref().map_or(other.clone(), |own| format!("{own}; or {other}"));
    error.at(name).help(help)
}

fn refuse(members: &[Member<'_>], cluster: &ClusterState) -> Result<()> {
    let hosts = Vec::from_iter(members.iter().map(|member| (member.name, &member.host)));
    refusals::of_cluster(&hosts, &cluster.api.as_ref().map(|api| api.nodes.clone()).unwrap_or_default())?;
    Error::all(members.iter().filter_map(|member| {
        let (own, of_node) = (member.advertised()?, *addresses(member.node, "InternalIP").first()?);
        let error = Error::failed(format!("{}: its API server is at {own}, and its Node at {of_node}", member.name));
        (own != of_node)
            .then(|| error.help(format!("kpush has one address for both: give its kubelet --node-ip={own}")))
    }))?;
    let etcd = cluster.etcd.as_ref().ok_or_else(|| {
        Error::failed(format!("{}: its etcd does not list its members", members[0].name))
            .help("mend that member, or name another master")
    })?;
    refusals::of_members(&Vec::from_iter(members.iter().filter_map(|it| Some((it.name, it.advertised()?)))), etcd)
}

fn create(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}

fn exists(path: &Path) -> Error {
    Error::failed(format!("{} exists already", path.display())).help("move it, or choose another file with --inventory")
}

/// Words the errors of an inventory that did not load as the cluster's, since the operator has no such file.
fn unfit(mut error: Error, scratch: &Path) -> Error {
    let others = std::mem::take(&mut error.others);
    let lines = [error].into_iter().chain(others).flat_map(|error| [error.message].into_iter().chain(error.evidence));
    let lines = lines.map(|line| line.replace(&format!("{}/", scratch.display()), ""));
    lines
        .fold(
            Error::failed("the cluster has a setting that an inventory cannot hold, so none was written"),
            Error::evidence,
        )
        .help("change that setting in the cluster, and run the command again")
}
