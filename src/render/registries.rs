//! Renders the runtime's files that hold registries' authorities, passwords or proxy settings, and reads logins back
//! from them. Templates never see the passwords.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use secrecy::ExposeSecret as _;
use serde_json::{Map, Value, json};

use super::Inputs;
use super::desired::configure;
use crate::components::runtime;
use crate::error::{Error, Result};
use crate::family::Family;
use crate::inventory::{Credentials, Inventory, LazyLogin, Proxy};
use crate::playbook::RegistryFile;
use crate::probe::HostState;
use crate::state::Member;

/// The names under which containerd and the kubelet each look up the login for Docker Hub.
const CONTAINERDS_HUB: &str = "registry-1.docker.io";
const KUBELETS_HUB: &str = "https://index.docker.io/v1/";
/// The characters to percent-encode: all but those that mean nothing special in a URL.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The content of a registry file. `text` is its content so far, into which containerd's logins are merged.
pub fn render(file: &RegistryFile, text: &str, inputs: &Inputs<'_>, member: &Member<'_>) -> Result<String> {
    let access = inputs.access;
    let logins = |hub: &str, entry: fn(String) -> Value| {
        Error::all(access.logins.values().filter_map(|login| login.at_hand().err()))?;
        let name = |name: &str| known_as(name, hub).to_owned();
        let logins =
            access.logins.iter().map(|(registry, login)| Ok((name(registry), entry(basic(&login.at_hand()?)))));
        logins.collect::<Result<Map<String, Value>>>()
    };
    match file {
        RegistryFile::Authority(registry) => access.authorities[registry].clone(),
        RegistryFile::ContainerdLogins => {
            let configs = logins(CONTAINERDS_HUB, |auth| json!({ "auth": { "auth": auth } }))?;
            let plugins = json!({ "io.containerd.grpc.v1.cri": { "registry": { "configs": configs } } });
            configure("config.toml", text, Map::from_iter([("plugins".to_owned(), plugins)])).map_err(Error::input)
        }
        RegistryFile::KubeletLogins => {
            let auths = logins(KUBELETS_HUB, |auth| json!({ "auth": auth }))?;
            Ok(format!("{:#}\n", json!({ "auths": auths })))
        }
        RegistryFile::Proxy => {
            let login = access.proxy.as_ref().map(LazyLogin::at_hand).transpose()?;
            let proxy = inputs.inventory.images.proxy.as_ref();
            Ok(proxy.map(|proxy| environment(proxy, login.as_ref(), inputs.inventory, member)).unwrap_or_default())
        }
    }
}

/// The login that `render` has written on a host: for this registry or, with none, for the proxy.
pub fn login_on(state: &HostState, registry: Option<&str>) -> Option<Credentials> {
    let Some(registry) = registry else {
        let file = runtime::image_stores().find_map(|it| state.text(&format!("/etc/{it}/kpush-proxy.env")))?;
        let (user, password) = file.split_once("://")?.1.lines().next()?.split_once('@')?.0.split_once(':')?;
        let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        return Some(Credentials { user: plain(user), password: plain(password).into() });
    };
    let of_containerd = || {
        let file: Value = toml::from_str(state.text("/etc/containerd/config.toml")?).ok()?;
        let mut plugins = file["plugins"].as_object()?.values();
        let name = known_as(registry, CONTAINERDS_HUB);
        plugins.find_map(|plugin| Some(plugin["registry"]["configs"][name]["auth"]["auth"].as_str()?.to_owned()))
    };
    let of_kubelet = || {
        let file: Value = serde_json::from_str(state.text("/var/lib/kubelet/config.json")?).ok()?;
        Some(file["auths"][known_as(registry, KUBELETS_HUB)]["auth"].as_str()?.to_owned())
    };
    let login = String::from_utf8(STANDARD.decode(of_containerd().or_else(of_kubelet)?).ok()?).ok()?;
    login.split_once(':').map(|(user, password)| Credentials { user: user.to_owned(), password: password.into() })
}

fn known_as<'a>(registry: &'a str, hub: &'a str) -> &'a str {
    if registry == "docker.io" { hub } else { registry }
}

/// Every form in which a password is written to a host.
pub fn spellings(login: &Credentials) -> [String; 3] {
    let password = login.password.expose_secret();
    [basic(login), percent_encoded(password), password.to_owned()]
}

fn basic(login: &Credentials) -> String {
    STANDARD.encode(format!("{}:{}", login.user, login.password.expose_secret()))
}

fn percent_encoded(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

/// The proxy's environment file. No value can hold a space, a quote or a backslash, so none needs quoting.
fn environment(proxy: &Proxy, login: Option<&Credentials>, inventory: &Inventory, member: &Member<'_>) -> String {
    let url = login.map_or_else(
        || proxy.url.clone(),
        |Credentials { user, password }| {
            let login = format!("://{}:{}@", percent_encoded(user), percent_encoded(password.expose_secret()));
            proxy.url.replacen("://", &login, 1)
        },
    );
    format!("HTTP_PROXY={url}\nHTTPS_PROXY={url}\nNO_PROXY={}\n", no_proxy(proxy, inventory, member).join(","))
}

/// The entries of NO_PROXY. Other hosts appear only as ranges, since a list that grew with the cluster would restart
/// every runtime for each new node.
fn no_proxy(proxy: &Proxy, inventory: &Inventory, member: &Member<'_>) -> Vec<String> {
    let Inventory { cluster, network, .. } = inventory;
    let nodes = member.node_ips.iter().map(|own| {
        let route = member.state.and_then(|state| state.facts.route_to(own));
        let subnet = route.filter(|route| route.via.is_none() && route.to.prefix_len() > 0).map(|route| route.to);
        let listed = network.nodes.and_then(|nodes| nodes.of(Family::of(own)));
        listed.or(subnet).map_or_else(|| own.to_string(), |range| range.to_string())
    });
    let mut list = Vec::from(["localhost", "127.0.0.0/8", "::1", ".svc"].map(str::to_owned));
    list.extend([format!(".{}", cluster.domain), network.pods.to_string(), network.services.to_string()]);
    list.extend(nodes);
    list.extend(cluster.api_endpoint.iter().map(|endpoint| endpoint.host.clone()));
    list.extend(proxy.no_proxy.iter().cloned());
    list
}
