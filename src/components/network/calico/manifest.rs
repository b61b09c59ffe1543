//! Puts the inventory's values into Calico's own manifest. Each patch names its target by kind, name
//! and container, and a release that lacks one is refused, never half patched.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::{tls_files, uses_bgp};
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{Calico, Datastore, Encapsulation, Inventory, Network};

/// The variables that tell calico-node how to make its first IP pool, and how to spread routes.
pub fn environment(network: &Network, calico: &Calico) -> BTreeMap<&'static str, String> {
    let (vxlan, ipip) = match calico.encapsulation {
        Encapsulation::Vxlan => ("Always", "Never"),
        Encapsulation::VxlanCrossSubnet => ("CrossSubnet", "Never"),
        Encapsulation::Ipip => ("Never", "Always"),
        Encapsulation::IpipCrossSubnet => ("Never", "CrossSubnet"),
        Encapsulation::None => ("Never", "Never"),
    };
    let mut all = BTreeMap::from([(BACKEND, if uses_bgp(calico) { "bird" } else { "vxlan" }.to_owned())]);
    let mut set = |pairs: &[(&'static str, &str)]| all.extend(pairs.iter().map(|(name, it)| (*name, (*it).to_owned())));
    match network.pods.of(Family::V4) {
        Some(pods) => set(&[
            ("CALICO_IPV4POOL_CIDR", &pods.to_string()),
            ("CALICO_IPV4POOL_VXLAN", vxlan),
            ("CALICO_IPV4POOL_IPIP", ipip),
        ]),
        // BIRD's router id is otherwise the node's IPv4 address.
        None if uses_bgp(calico) => {
            set(&[("IP", "none"), ("CALICO_IPV4POOL_CIDR", "none"), ("CALICO_ROUTER_ID", "hash")]);
        }
        // Calico 3.32 reads CALICO_IPV6POOL_VXLAN only if it makes an IPv4 pool too, so it gets one that no node uses.
        None => set(&[
            ("IP", "none"),
            ("CALICO_IPV4POOL_CIDR", IDLE_POOL),
            ("CALICO_IPV4POOL_NODE_SELECTOR", "!all()"),
            ("CALICO_IPV4POOL_NAT_OUTGOING", "false"),
            ("CALICO_IPV4POOL_VXLAN", "Never"),
            ("CALICO_IPV4POOL_IPIP", "Never"),
        ]),
    }
    if let Some(pods) = network.pods.of(Family::V6) {
        set(&[
            ("IP6", "autodetect"),
            ("IP6_AUTODETECTION_METHOD", NODES_ADDRESS),
            ("CALICO_IPV6POOL_CIDR", &pods.to_string()),
            ("CALICO_IPV6POOL_VXLAN", vxlan),
            ("CALICO_IPV6POOL_NAT_OUTGOING", "true"),
            ("FELIX_IPV6SUPPORT", "true"),
            // The manifest passes the MTU on to the IPv4 tunnels alone.
            ("FELIX_VXLANMTUV6", &network.mtu.unwrap_or(0).to_string()),
        ]);
    }
    all
}

/// One block of a range that is reserved for documentation.
const IDLE_POOL: &str = "192.0.2.0/26";
/// Has Calico take the Node's address, which is the inventory's node_ip.
const NODES_ADDRESS: &str = "kubernetes-internal-ip";
const BACKEND: &str = "CALICO_NETWORKING_BACKEND";

fn missing(what: &str) -> Error {
    Error::input(format!("Calico's manifest has no {what}, so it cannot be patched"))
        .help("give `calico` under [artifacts] upstream's calico.yaml or, for the etcd datastore, calico-etcd.yaml")
}

fn object<'a>(objects: &'a mut [Value], kind: &str, name: &str) -> Result<&'a mut Value> {
    let found = objects.iter_mut().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.ok_or_else(|| missing(&format!("{kind} {name}")))
}

fn list<'a>(value: &'a mut Value, pointer: &str) -> Option<&'a mut Vec<Value>> {
    value.pointer_mut(pointer)?.as_array_mut()
}

pub fn patch(
    objects: &mut [Value],
    inventory: &Inventory,
    files: &BTreeMap<String, String>,
    calico: &Calico,
) -> Result<()> {
    let network = &inventory.network;
    let mut environment = environment(network, calico);
    environment.insert("IP_AUTODETECTION_METHOD", NODES_ADDRESS.to_owned());

    // An MTU of zero tells Calico to work it out.
    let mut settings = vec![("veth_mtu".to_owned(), network.mtu.unwrap_or(0).to_string())];
    settings.extend(environment.remove(BACKEND).map(|backend| ("calico_backend".to_owned(), backend)));
    if calico.datastore == Datastore::Etcd {
        settings.push(("etcd_endpoints".to_owned(), calico.etcd_endpoints.join(",")));
        settings.extend(tls_files(calico).map(|(name, _)| (name.replace('-', "_"), format!("/calico-secrets/{name}"))));
        let content = |name: &str| STANDARD.encode(files.get(name).map_or("", String::as_str));
        let files: BTreeMap<&str, String> = tls_files(calico).map(|(name, _)| (name, content(name))).collect();
        object(objects, "Secret", "calico-etcd-secrets")?["data"] = json!(files);
    }
    let config = object(objects, "ConfigMap", "calico-config")?;
    if calico.datastore == Datastore::Kubernetes && config.pointer("/data/etcd_endpoints").is_some() {
        return Err(missing("Kubernetes datastore"));
    }
    for (key, value) in settings {
        *config.pointer_mut(&format!("/data/{key}")).ok_or_else(|| missing(&format!("{key} in calico-config")))? =
            json!(value);
    }
    if network.families().has(Family::V6) {
        assign_ipv6(config, network)?;
    }
    // Pods read the ConfigMap and the Secret only as they start, so their digest goes into each pod template.
    let inputs_digest = objects.iter().filter(|object| object["kind"] == "ConfigMap" || object["kind"] == "Secret");
    let inputs_digest = crate::names::Digest::of(json!(Vec::from_iter(inputs_digest)).to_string());

    node(object(objects, "DaemonSet", "calico-node")?, environment, calico, network)?;
    for template in objects.iter_mut().filter_map(|object| object.pointer_mut("/spec/template")) {
        template["metadata"]["annotations"]["kpush/configuration"] = json!(inputs_digest);
        for pointer in ["/spec/initContainers", "/spec/containers"] {
            for image in list(template, pointer).into_iter().flatten().filter_map(|each| each.get_mut("image")) {
                mirror(image, &inventory.images.mirrors);
            }
        }
    }
    Ok(())
}

/// Has the CNI plugin give pods an address of each family. Its configuration is edited as text, because the
/// placeholders in it are no JSON.
fn assign_ipv6(config: &mut Value, network: &Network) -> Result<()> {
    const IPAM: &str = r#""type": "calico-ipam""#;
    let text = config["data"]["cni_network_config"].as_str().filter(|text| text.contains(IPAM));
    let text = text.ok_or_else(|| missing("calico-ipam in calico-config"))?;
    let has_ipv4 = network.families().has(Family::V4);
    let assigning = format!(r#"{IPAM}, "assign_ipv4": "{has_ipv4}", "assign_ipv6": "true""#);
    config["data"]["cni_network_config"] = json!(text.replace(IPAM, &assigning));
    Ok(())
}

/// The CNI plugins that the playbook `cni` installs, which Calico must not overwrite with its own copies. Of the
/// inventory's, only those that Calico has count, since a change to this list replaces its pods.
fn own_plugins(network: &Network) -> String {
    let added = ["bandwidth", "tuning"].into_iter().filter(|name| network.cni_plugins.iter().any(|it| it == name));
    Vec::from_iter(["bridge", "host-local", "loopback", "portmap"].into_iter().chain(added)).join(",")
}

fn node(daemon_set: &mut Value, environment: BTreeMap<&str, String>, calico: &Calico, network: &Network) -> Result<()> {
    let mut first = list(daemon_set, "/spec/template/spec/initContainers").into_iter().flatten();
    let installer =
        first.find(|container| container["name"] == "install-cni").ok_or_else(|| missing("container install-cni"))?;
    let mut variables = installer["env"].as_array().cloned().unwrap_or_default();
    variables.retain(|variable| variable["name"] != "SKIP_CNI_BINARIES");
    variables.push(json!({ "name": "SKIP_CNI_BINARIES", "value": own_plugins(network) }));
    installer["env"] = json!(variables);

    let mut containers = list(daemon_set, "/spec/template/spec/containers").into_iter().flatten();
    let container = containers
        .find(|container| container["name"] == "calico-node")
        .ok_or_else(|| missing("container calico-node"))?;
    let variables = list(container, "/env").ok_or_else(|| missing("environment for calico-node"))?;
    variables.retain(|variable| variable["name"].as_str().is_none_or(|name| !environment.contains_key(name)));
    variables.extend(environment.iter().map(|(name, value)| json!({ "name": name, "value": value })));
    // Each family has a BIRD of its own, and VXLAN needs none.
    let probes = [("livenessProbe", "-bird-live", "-bird6-live"), ("readinessProbe", "-bird-ready", "-bird6-ready")];
    for (probe, four, six) in probes {
        let Some(words) = list(container, &format!("/{probe}/exec/command")) else { continue };
        let has_bird = |family| uses_bgp(calico) && network.families().has(family);
        words.retain(|word| word != six && (word != four || has_bird(Family::V4)));
        words.extend(has_bird(Family::V6).then(|| json!(six)));
    }
    Ok(())
}

/// Renames an image to its registry's mirror, if that is a plain HTTPS host: an image's name can hold no other kind.
/// The runtime is told of every mirror anyway.
fn mirror(image: &mut Value, mirrors: &BTreeMap<String, String>) {
    let renamed = image.as_str().and_then(|name| {
        let (registry, rest) = name.split_once('/')?;
        let host = mirrors.get(registry)?.strip_prefix("https://").filter(|host| !host.contains(['/', '@']))?;
        Some(format!("{host}/{rest}"))
    });
    renamed.into_iter().for_each(|name| *image = json!(name));
}
