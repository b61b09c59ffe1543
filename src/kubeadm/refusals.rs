//! Refuses the kubeadm clusters that kpush cannot adopt safely, whatever the inventory says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rcgen::{KeyPair, PublicKeyData as _};
use x509_parser::pem::Pem;

use super::host::{Pod, release};
use super::{API_SERVER, CONTROLLER_MANAGER, ETCD, Host, KEY_PATHS, SCHEDULER};
use crate::components::apiserver::API_PORT;
use crate::components::etcd::peer_url;
use crate::components::pods::copied_manifest;
use crate::error::{Error, Result, some};
use crate::playbook::release::OLDEST;
use crate::probe::HostState;
use crate::probe::cluster::{EtcdMember, Node};

const ETCD_FOLDER: &str = "/var/lib/etcd";
const SOCKETS: [&str; 2] = ["/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock"];

/// Fails with every reason against adopting these hosts, each given with its Node's name. The probe of a master must
/// have read `KEY_PATHS`.
pub fn of_cluster(hosts: &[(&str, &Host<'_>)], nodes: &BTreeMap<String, Node>) -> Result<()> {
    let masters = Vec::from_iter(hosts.iter().filter(|(_, host)| !host.pods.is_empty()));
    let of_masters =
        masters.iter().flat_map(|(name, host)| of_master(host).into_iter().map(move |error| (name, error)));
    let of_runtimes = hosts.iter().filter_map(|(name, host)| Some((name, runtime(host, nodes.get(*name))?)));
    let mut errors = Vec::from_iter(Error::on_hosts(of_masters.chain(of_runtimes)).err());
    for path in KEY_PATHS {
        let mut copies = masters.iter().filter_map(|(name, host)| Some((name, first_block(host.state, path)?)));
        let first = copies.next();
        if let Some(((one, _), (other, _))) =
            first.clone().zip(copies.find(|it| Some(&it.1) != first.as_ref().map(|it| &it.1)))
        {
            let error = Error::failed(format!("{one} and {other} differ in {path}"));
            errors.push(error.help("finish or undo the change of that key, so that all masters have the same"));
        }
    }
    errors.extend(minors(hosts, nodes));
    Error::all(errors)
}

/// Refuses an etcd whose members are not exactly the masters, which are given with their node addresses.
pub fn of_members(masters: &[(&str, IpAddr)], members: &[EtcdMember]) -> Result<()> {
    let outside = members.iter().filter(|member| masters.iter().all(|(_, ip)| peer_url(*ip) != member.peer_url));
    let outside = outside.map(|member| {
        Error::failed(format!("etcd's member {} is at {}, which is no master's", member.label(), member.peer_url)).help(
            "kpush runs etcd on the masters, at their node addresses: list that host as a master with this `node_ip`, \
             or remove the member",
        )
    });
    let has_vote = |ip: IpAddr| members.iter().any(|member| member.peer_url == peer_url(ip) && !member.learner);
    let voteless = masters.iter().filter(|(_, ip)| !has_vote(*ip)).map(|(name, ip)| {
        Error::failed(format!("{name}: etcd has no voting member at {}", peer_url(*ip)))
            .help("finish the master's `kubeadm join`, or give it the `node_ip` by which etcd knows it")
    });
    Error::all(outside.chain(voteless))
}

fn of_master(host: &Host<'_>) -> Vec<Error> {
    let lacking = [API_SERVER, CONTROLLER_MANAGER, SCHEDULER].into_iter().filter(|name| !host.pods.contains_key(name));
    let mut errors = Vec::from_iter(lacking.map(|name| {
        Error::failed(format!("it runs part of the control plane, and has no {}", super::manifest_path(name)))
            .help("kpush runs etcd and the whole control plane on every master; put the manifest back")
    }));
    errors.extend(copied_manifest(&host.state.facts));
    let api_server = host.pods.get(API_SERVER);
    let pairs = KEY_PATHS.chunks(2).filter(|pair| host.pods.contains_key(ETCD) || !pair[0].contains("/etcd/"));
    errors.extend(pairs.filter_map(|pair| key_fault(host.state, pair[0], pair[1])));
    errors.extend(match host.pods.get(ETCD) {
        Some(etcd) => etcd_folder(etcd),
        None => {
            let servers = api_server.and_then(|pod| pod.flag("etcd-servers")).unwrap_or_default();
            let error = Error::failed("its etcd is no static pod: it runs outside the masters, or as a host service");
            Some(error.evidence(format!("its API server uses {servers}")).help(
                "kpush adopts only an etcd that kubeadm runs on each master; under Kubespray, that is \
                 `etcd_deployment_type: kubeadm`",
            ))
        }
    });
    let port = API_PORT.to_string();
    for (flag, usual) in [("secure-port", port.as_str()), ("etcd-prefix", "/registry"), ("etcd-servers-overrides", "")]
    {
        if let Some(value) = api_server.and_then(|pod| pod.flag(flag)).filter(|value| *value != usual) {
            let error = Error::failed(format!("its API server has --{flag}={value}, which kpush cannot keep"));
            errors.push(error.help("build a new cluster, and move the workloads"));
        }
    }
    errors
}

fn etcd_folder(etcd: &Pod) -> Option<Error> {
    let data = etcd.flag("data-dir").and_then(|folder| etcd.on_host(folder.trim_end_matches('/')));
    let elsewhere =
        etcd.flag("wal-dir").or((data.as_deref() != Some(ETCD_FOLDER)).then(|| data.as_deref().unwrap_or("its pod")))?;
    Some(
        Error::failed(format!("its etcd has data in {elsewhere}, and kpush's would look only in {ETCD_FOLDER}"))
            .help(format!("move the data to {ETCD_FOLDER} or mount it there, one master at a time")),
    )
}

fn blocks(state: &HostState, path: &str) -> Vec<Pem> {
    Pem::iter_from_buffer(state.content(path).unwrap_or_default()).map_while(Result::ok).collect()
}

fn first_block(state: &HostState, path: &str) -> Option<Vec<u8>> {
    blocks(state, path).into_iter().next().map(|block| block.contents)
}

/// What is wrong with a certificate or a public key, and the private key that should belong to it.
fn key_fault(state: &HostState, public_path: &str, key_path: &str) -> Option<Error> {
    let Some(key) = state.text(key_path) else {
        let error = Error::failed(format!("the key {key_path} is missing"));
        return Some(error.help("kpush signs with it from the masters; copy it there from wherever it is kept"));
    };
    let Ok(key) = KeyPair::from_pem(key) else {
        return Some(Error::failed(format!("{key_path} is no RSA or ECDSA key that kpush can sign with")));
    };
    let public = match &blocks(state, public_path)[..] {
        [only] => only.parse_x509().map_or(only.contents.clone(), |it| it.public_key().raw.to_vec()),
        all => {
            let error = Error::failed(format!("{public_path} has {} entries, and kpush keeps exactly one", all.len()));
            return Some(error.help("finish any rotation, and leave in that file only the one that signs"));
        }
    };
    (public != key.subject_public_key_info())
        .then(|| Error::failed(format!("{key_path} is not the key of {public_path}")))
}

fn runtime(host: &Host<'_>, node: Option<&Node>) -> Option<Error> {
    let reported = node.map(|node| node.runtime.as_str()).filter(|it| !it.is_empty() && !it.starts_with("containerd:"));
    let socket = host.kubelet_setting("container-runtime-endpoint", "containerRuntimeEndpoint");
    let socket = socket.filter(|it| !it.is_empty() && !SOCKETS.contains(&it.trim_start_matches("unix://")));
    let error = Error::failed(format!("its runtime is {}, which kpush does not manage there", reported.or(socket)?));
    Some(error.help(format!("move the node to containerd at {} first", SOCKETS[0])))
}

/// Refuses kubelets and control planes of more than one minor, or of one that kpush does not run as static pods.
fn minors(hosts: &[(&str, &Host<'_>)], nodes: &BTreeMap<String, Node>) -> Vec<Error> {
    let (mut errors, mut by_minor) = (Vec::new(), [BTreeMap::new(), BTreeMap::new()]);
    let kubelets = nodes.iter().map(|(name, node)| (name.as_str(), "kubelet", &node.version, release(&node.version)));
    let pods = hosts.iter().flat_map(|(name, host)| {
        host.pods.iter().map(move |(component, pod)| (*name, *component, &pod.image, pod.version()))
    });
    for (name, component, said, version) in kubelets.chain(pods) {
        match version {
            Some(version) => {
                let users: &mut BTreeSet<String> =
                    by_minor[usize::from(component == ETCD)].entry((version.major, version.minor)).or_default();
                users.insert(format!("{component} on {name}"));
            }
            None => errors.push(Error::failed(format!("{name}: {said:?} names no release of {component}"))),
        }
    }
    for (what, minors) in ["Kubernetes", "etcd"].into_iter().zip(&by_minor).filter(|(_, minors)| minors.len() > 1) {
        let lines = minors.iter().map(|((major, minor), users)| {
            format!("{major}.{minor}: {}", some(&Vec::from_iter(users.iter().cloned())))
        });
        let error = lines.fold(Error::failed(format!("the cluster has mixed minors of {what}")), Error::evidence);
        errors.push(error.help("finish the upgrade with kubeadm first"));
    }
    if let Some((major, minor)) = by_minor[0].keys().next_back().filter(|newest| **newest < (1, OLDEST)) {
        let error = Error::failed(format!("Kubernetes {major}.{minor} is too old to adopt"));
        errors.push(error.help(format!("upgrade it to 1.{OLDEST} with kubeadm first")));
    }
    errors
}
