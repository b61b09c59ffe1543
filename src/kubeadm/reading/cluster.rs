//! Reads what holds for the cluster as a whole: its name, versions, images, ranges, endpoint and certificate names.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use semver::Version;
use serde_json::{Value, json};

use super::{Draft, Found, Member, addresses, proxy};
use crate::components::apiserver::API_PORT;
use crate::error::{Error, Result};
use crate::family::{Family, PerFamily, bracketed, nth_address};
use crate::kubeadm::host::release;
use crate::kubeadm::{API_SERVER, CONTROLLER_MANAGER, ETCD};
use crate::names::is_dns_label;
use crate::pki::leaf::names_in;
use crate::probe::cluster::text;

pub const CERTIFICATE_PATH: &str = "/etc/kubernetes/pki/apiserver.crt";
pub const HOSTS_PATH: &str = "/etc/hosts";
const UPSTREAM: &str = "registry.k8s.io";
/// Ranges that can stand for the pods' in a cluster that names none.
const SPARE_RANGES: [&str; 6] =
    ["10.244.0.0/16", "100.64.0.0/16", "172.30.0.0/16", "198.18.0.0/16", "fd00:10:244::/56", "fd6b:7075:7368::/56"];

/// What the rest of the translation compares settings with.
pub struct Basics {
    pub name: String,
    pub domain: String,
    pub pods: PerFamily<IpNet>,
    /// The address at which kpush has pods ask for names.
    pub dns: Option<IpAddr>,
}

pub fn read(found: &Found<'_>, draft: &mut Draft) -> Result<Basics> {
    let first = found.first();
    let stored = found.object("ConfigMap", "kubeadm-config")["data"]["ClusterConfiguration"].as_str();
    let stored: Value = stored.and_then(|text| serde_saphyr::from_str(text).ok()).unwrap_or_default();
    let services = ranges(first.flag(API_SERVER, "service-cluster-ip-range")).ok_or_else(|| {
        Error::failed(format!("{}: its API server has no valid --service-cluster-ip-range", first.name))
            .help("give it the range that the cluster's Services have")
    })?;
    let domain = first.host.kubelet_setting("cluster-domain", "clusterDomain").filter(|domain| !domain.is_empty());
    let basics = Basics {
        name: name(first.flag(CONTROLLER_MANAGER, "cluster-name").unwrap_or_default()),
        domain: domain.unwrap_or("cluster.local").trim_end_matches('.').to_lowercase(),
        pods: pods(found, &stored, services, draft)?,
        dns: nth_address(services.primary(), 10),
    };
    let listed = |ranges: PerFamily<IpNet>| match ranges.to_vec()[..] {
        [only] => json!(only),
        _ => json!(ranges.to_vec()),
    };
    draft.inventory["network"] = json!({ "engine": "none", "pods": listed(basics.pods), "services": listed(services) });
    draft.inventory["cluster"] =
        json!({ "name": basics.name, "domain": basics.domain, "control_plane": "static-pods" });
    versions(found, draft)?;
    draft.report.keeps.add(format!("the domain {} and the Services' range {services}", basics.domain));

    let mut given = BTreeSet::from(["localhost", "127.0.0.1", "kubernetes", "kubernetes.default"].map(str::to_owned));
    given.extend(["kubernetes.default.svc".to_owned(), format!("kubernetes.default.svc.{}", basics.domain)]);
    given.extend(services.iter().filter_map(|range| nth_address(range, 1)).map(|first| first.to_string()));
    given.extend(endpoint(found, &text(&stored["controlPlaneEndpoint"]), draft));
    certificate_names(found, &given, draft)?;
    Ok(basics)
}

/// The nearest name that an inventory takes.
fn name(theirs: &str) -> String {
    let plain = theirs.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c), "-");
    let name = plain[..plain.len().min(63)].trim_matches(['-', '_', '.']);
    if name.is_empty() { "kubernetes" } else { name }.to_owned()
}

pub fn ranges(text: Option<&str>) -> Option<PerFamily<IpNet>> {
    let all = text?.split(',').map(|range| range.trim().parse().ok().as_ref().map(IpNet::trunc));
    PerFamily::new(all.collect::<Option<Vec<_>>>()?)
}

fn pods(found: &Found<'_>, stored: &Value, services: PerFamily<IpNet>, draft: &mut Draft) -> Result<PerFamily<IpNet>> {
    let named = ranges(found.first().flag(CONTROLLER_MANAGER, "cluster-cidr"))
        .or_else(|| ranges(proxy::config(found)?["clusterCIDR"].as_str()))
        .or_else(|| ranges(stored["networking"]["podSubnet"].as_str()));
    if let Some(pods) = named {
        draft.report.keeps.add(format!("the pods' range {pods}"));
        return Ok(pods);
    }
    let facts = found.members.iter().map(|member| &member.host.state.facts);
    let routed = facts.flat_map(|facts| {
        let routes = facts.routes.iter().map(|route| route.to).filter(|to| to.prefix_len() > 1);
        routes.chain(facts.addresses.iter().copied().map(IpNet::from))
    });
    let taken = BTreeSet::from_iter(routed.chain(services.iter()));
    let is_free = |spare: &IpNet| taken.iter().all(|other| !spare.contains(other) && !other.contains(spare));
    let spare = services.families().try_map(|family| {
        let spares = SPARE_RANGES.iter().filter_map(|range| range.parse().ok());
        spares.filter(is_free).find(|spare| Family::of(*spare) == family).ok_or_else(|| {
            Error::failed("the cluster names no range for its pods, and kpush found none free to stand for it")
                .help("set `networking.podSubnet` in the ConfigMap kube-system/kubeadm-config")
        })
    })?;
    let text =
        format!("the cluster names no range for pods, so `network.pods` has {spare}, from which nothing is given");
    draft.report.keeps.add(text);
    Ok(spare)
}

/// Takes the newest patch release that any host has, so that nothing goes back.
fn versions(found: &Found<'_>, draft: &mut Draft) -> Result<()> {
    let newest = |component: &str| -> Result<(Version, &str)> {
        let pods = found.masters().filter_map(|master| master.host.pods.get(component));
        let newest = pods.filter_map(|pod| Some((pod.version()?, pod.image.as_str()))).max();
        newest.ok_or_else(|| Error::failed(format!("no master's image names a release of {component}")))
    };
    let ((kubernetes, image), (etcd, etcd_image)) = (newest(API_SERVER)?, newest(ETCD)?);
    let kubelet = |member: &Member<'_>| release(&text(&member.node["status"]["nodeInfo"]["kubeletVersion"]));
    let kubernetes = found.members.iter().filter_map(kubelet).fold(kubernetes, Version::max);
    let repository = image.rsplit_once('/').map_or(UPSTREAM, |(repository, _)| repository);
    draft.inventory["cluster"]["kubernetes"] = json!(kubernetes);
    draft.inventory["artifacts"] = json!({
        "containerd": "host", "runc": "host", "cni-plugins": "host", "crictl": "host", "etcd": { "version": etcd },
    });
    draft
        .report
        .keeps
        .add(format!("Kubernetes {kubernetes} and etcd {etcd} as static pods, with images from {repository}"));
    if repository != UPSTREAM {
        draft.inventory["images"]["control_plane"] = json!(repository);
        let text = format!("kpush's test pods pull a busybox from {UPSTREAM}; if nodes cannot, set `images.check`");
        draft.report.changes.add(text);
    }
    if etcd_image != format!("{repository}/etcd:{etcd}-0") {
        draft.inventory["images"]["etcd"] = json!(etcd_image);
        draft
            .report
            .keeps
            .add(format!("etcd's image {etcd_image}, as `images.etcd`; change that when you upgrade etcd"));
    }
    for member in found.members {
        for (component, pod) in &member.host.pods {
            let wanted = format!("{repository}/{component}:v{kubernetes}");
            let wanted = if *component == ETCD { etcd_image } else { &wanted };
            if pod.image != wanted {
                draft.report.changes.add_on(member.name, format!("{component} goes from {} to {wanted}", pod.image));
            }
        }
        if let Some(kubelet) = kubelet(member).filter(|kubelet| *kubelet != kubernetes) {
            draft.report.changes.add_on(member.name, format!("the kubelet goes from {kubelet} to {kubernetes}"));
        }
    }
    Ok(())
}

/// Carries the control plane's endpoint over, unless it is one master's. Returns its name if it is carried over.
fn endpoint(found: &Found<'_>, stored: &str, draft: &mut Draft) -> Option<String> {
    let (name, port) = match stored.rsplit_once(':').filter(|_| stored.parse::<IpAddr>().is_err()) {
        Some((name, port)) if !port.ends_with(']') => (name, port.to_owned()),
        _ => (stored, API_PORT.to_string()),
    };
    let name = name.trim_matches(['[', ']']).to_lowercase();
    // A name that /etc/hosts gives to one master is that master's.
    let lines = found.first().host.state.lines(HOSTS_PATH).filter_map(|line| line.split('#').next());
    let listed = lines.map(str::split_whitespace).filter_map(|mut words| {
        let address = words.next()?;
        words.any(|word| word.eq_ignore_ascii_case(&name)).then(|| address.parse().ok())?
    });
    let resolved: BTreeSet<IpAddr> = name.parse().ok().into_iter().chain(listed).collect();
    let is_its = |master: &&Member<'_>| {
        let own = ["InternalIP", "ExternalIP"].map(|kind| addresses(master.node, kind)).concat();
        let is_own = |address: &IpAddr| own.contains(address) || master.advertised() == Some(*address);
        name == master.name || (!resolved.is_empty() && resolved.iter().all(is_own))
    };
    let balancer = "hosts reach the API through kpush's balancer on each of them, which needs the package haproxy";
    if let Some(master) = found.masters().find(is_its) {
        let text = format!("{balancer}, as {stored} is only {}; your kubeconfigs still go there", master.name);
        draft.report.changes.add(text);
        return None;
    }
    if name.is_empty() || name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        draft.report.changes.add(balancer);
        return None;
    }
    let endpoint = format!("{}:{port}", bracketed(&name));
    draft.report.keeps.add(format!("the API's endpoint {endpoint}; whatever serves it stays yours"));
    draft.inventory["cluster"]["api_endpoint"] = json!(endpoint);
    Some(name)
}

fn certificate_names(found: &Found<'_>, given: &BTreeSet<String>, draft: &mut Draft) -> Result<()> {
    let mut more = BTreeSet::new();
    for master in found.masters() {
        let names = master.host.state.content(CERTIFICATE_PATH).and_then(names_in).ok_or_else(|| {
            Error::failed(format!("{}: {CERTIFICATE_PATH} is missing or is no certificate", master.name))
                .help("make it again with `kubeadm init phase certs apiserver`")
        })?;
        let own = [master.name.to_owned(), master.advertised().map(|it| it.to_string()).unwrap_or_default()];
        for name in names.iter().map(|name| name.to_lowercase()).filter(|it| !given.contains(it) && !own.contains(it)) {
            let labels = name.strip_prefix("*.").unwrap_or(&name).trim_end_matches('.');
            if name.parse::<IpAddr>().is_ok() || labels.split('.').all(is_dns_label) {
                more.insert(name);
            } else {
                let text = format!("{name:?} in the API's certificate, which is no DNS name");
                draft.report.cannot_carry_over.add_on(master.name, text);
            }
        }
    }
    if !more.is_empty() {
        draft.inventory["cluster"]["cert_sans"] = json!(more);
        draft.report.keeps.add(format!("the API certificate's names {}", Vec::from_iter(more).join(", ")));
    }
    Ok(())
}
