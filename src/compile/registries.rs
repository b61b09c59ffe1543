//! The content of a runtime's files that holds authorities, passwords or the cluster's ranges.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use secrecy::ExposeSecret as _;
use serde_json::{Map, Value, json};

use super::Inputs;
use super::desired::configure;
use crate::error::{Error, Result};
use crate::inventory::{Credentials, Inventory, Proxy};
use crate::playbook::RegistryFile;
use crate::settle::Member;

/// `text` is what the file has without this.
pub fn render(file: &RegistryFile, text: &str, inputs: &Inputs<'_>, member: &Member<'_>) -> Result<String> {
    let access = inputs.access;
    // Each reader has its own name for Docker Hub.
    let logins = |hub: &str, entry: fn(String) -> Value| {
        Error::all(access.logins.values().filter_map(|login| login.as_ref().err().cloned()))?;
        let name = |name: &str| if name == "docker.io" { hub } else { name }.to_owned();
        let logins = access.logins.iter().map(|(registry, login)| Ok((name(registry), entry(basic(&login.clone()?)))));
        logins.collect::<Result<Map<String, Value>>>()
    };
    match file {
        RegistryFile::Authority(registry) => access.authorities[registry].clone(),
        RegistryFile::ContainerdLogins => {
            let configs = logins("registry-1.docker.io", |auth| json!({ "auth": { "auth": auth } }))?;
            let plugins = json!({ "io.containerd.grpc.v1.cri": { "registry": { "configs": configs } } });
            configure("config.toml", text, Map::from_iter([("plugins".to_owned(), plugins)])).map_err(Error::input)
        }
        RegistryFile::KubeletLogins => {
            let auths = logins("https://index.docker.io/v1/", |auth| json!({ "auth": auth }))?;
            Ok(format!("{:#}\n", json!({ "auths": auths })))
        }
        RegistryFile::Proxy => {
            let login = access.proxy.clone().transpose()?;
            let proxy = inputs.inventory.images.proxy.as_ref();
            Ok(proxy.map(|proxy| environment(proxy, login.as_ref(), inputs.inventory, member)).unwrap_or_default())
        }
    }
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
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    text.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") }).collect()
}

/// No value can hold a space, a quote or a backslash, so none needs quoting.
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

/// Ranges and never other hosts, since a list that grew with the cluster would restart every runtime for each new node.
fn no_proxy(proxy: &Proxy, inventory: &Inventory, member: &Member<'_>) -> Vec<String> {
    let Inventory { cluster, network, .. } = inventory;
    let route = member.state.and_then(|state| state.facts.route_to(member.node_ip));
    let subnet = route.filter(|route| route.via.is_none() && route.to.prefix_len() > 0).map(|route| route.to);
    let nodes = network.nodes.or(subnet).map_or_else(|| member.node_ip.to_string(), |range| range.to_string());
    let mut list = Vec::from(["localhost", "127.0.0.0/8", "::1", ".svc"].map(str::to_owned));
    list.extend([format!(".{}", cluster.domain), network.pods.to_string(), network.services.to_string(), nodes]);
    list.extend(cluster.api_endpoint.iter().map(|endpoint| endpoint.host.clone()));
    list.extend(proxy.no_proxy.iter().cloned());
    list
}
