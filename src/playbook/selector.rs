//! Decides which hosts a playbook or one of its entries is for, and narrows a playbook to one host. The inventory alone
//! decides this, never the state of a host.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use super::labels::LabelSelector;
use super::release::{Generation, Release};
use super::{File, OnChange, Origin, Playbook, pods};
use crate::family::Family;
use crate::inventory::{ControlPlane, Engine, Host, Inventory, Role, Runtime, Schedule, Source};
use crate::names::HostName;

/// The API servers' file of static tokens: its name among the files that kpush generates, and its path on a master.
pub const TOKENS_FILE: &str = "known_tokens.csv";
pub const TOKENS_PATH: &str = "/etc/kubernetes/known_tokens.csv";

/// The `on` table of a playbook or an entry. A host matches if every key that is set holds for it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    pub role: Option<AnyOf<Role>>,
    pub pool: Option<AnyOf<String>>,
    pub host: Option<AnyOf<HostName>>,
    pub runtime: Option<AnyOf<Runtime>>,
    #[serde(default)]
    pub labels: LabelSelector,
    /// What holds the runtime's containers: `containerd` or `docker`.
    pub daemon: Option<Runtime>,
    pub engine: Option<Engine>,
    /// A family of addresses that the cluster has, alone or beside the other.
    pub family: Option<Family>,
    pub balancer: Option<Balancer>,
    pub control_plane: Option<ControlPlane>,
    pub generation: Option<Generation>,
    pub addon: Option<Addon>,
    /// An artifact that kpush installs, as opposed to one that is left to the host.
    pub supplied: Option<String>,
}

/// One value or a list of them.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyOf<T>(pub Vec<T>);

impl<'de, T: DeserializeOwned> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let values = match toml::Value::deserialize(input)? {
            toml::Value::Array(values) => values,
            value => vec![value],
        };
        let parsed =
            values.into_iter().map(|value| value.try_into().map_err(|error| D::Error::custom(error.message())));
        parsed.collect::<Result<_, _>>().map(Self)
    }
}

fn accepts<T: PartialEq>(wanted: &Option<AnyOf<T>>, value: Option<&T>) -> bool {
    wanted.as_ref().is_none_or(|wanted| value.is_some_and(|value| wanted.0.contains(value)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Balancer {
    Haproxy,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Addon {
    ApiVip,
    Backup,
    Coredns,
    Crictl,
    Dashboard,
    Helm,
    Ingress,
    KubeProxy,
    LoadBalancer,
    MetricsServer,
    Policy,
    Storage,
    Virtlet,
}

/// Whether kpush installs `artifact` itself.
pub fn supplied(inventory: &Inventory, artifact: &str) -> bool {
    let named = inventory.artifacts.get(artifact);
    named.is_none_or(|artifact| artifact.source != Source::Host)
}

/// Whether hosts get crictl. No cluster needs it, so unless the inventory names it, it is installed only where it is
/// pinned already or the download is likely to work.
pub fn gets_crictl(inventory: &Inventory) -> bool {
    if inventory.artifacts.contains_key("crictl") {
        return supplied(inventory, "crictl");
    }
    let is_pinned = |artifact: &str| inventory.pinned.iter().any(|pin| pin.split(' ').next() == Some(artifact));
    // crictl and etcd both come from GitHub, so if etcd is downloaded from upstream, crictl can be too.
    let is_at_hand = inventory.artifacts.get("etcd").is_none_or(|etcd| etcd.source == Source::Upstream);
    is_pinned("crictl") || (is_at_hand && !inventory.is_bundled && !is_pinned("kubernetes"))
}

impl Selector {
    pub fn matches(&self, inventory: &Inventory, host: &Host) -> bool {
        let balancer = match inventory.cluster.api_endpoint {
            Some(_) => Balancer::External,
            None => Balancer::Haproxy,
        };
        let generation = Release::of(&inventory.cluster.kubernetes).generation;
        let is_on = |name: &str| inventory.addons.built_in.contains_key(name);
        accepts(&self.role, Some(&host.role))
            && accepts(&self.pool, host.pool.as_ref())
            && accepts(&self.host, host.name.as_ref())
            && accepts(&self.runtime, Some(&host.runtime))
            && self.labels.matches(&host.labels)
            && self.daemon.is_none_or(|daemon| daemon.image_store() == host.runtime.image_store())
            && self.engine.is_none_or(|engine| engine == inventory.network.engine)
            && self.family.is_none_or(|family| inventory.network.families().has(family))
            && self.balancer.is_none_or(|wanted| wanted == balancer)
            && self.control_plane.is_none_or(|wanted| wanted == inventory.cluster.control_plane)
            && self.generation.is_none_or(|wanted| wanted == generation)
            && self.addon.is_none_or(|addon| match addon {
                Addon::ApiVip => inventory.cluster.api_vip.is_some(),
                Addon::Backup => inventory.backup.schedule != Schedule::Off,
                Addon::Coredns => inventory.addons.coredns,
                Addon::Crictl => gets_crictl(inventory),
                Addon::Dashboard => is_on("dashboard"),
                Addon::Helm => inventory.addons.charts().next().is_some(),
                Addon::Ingress => is_on("ingress"),
                Addon::LoadBalancer => is_on("load-balancer"),
                Addon::MetricsServer => is_on("metrics-server"),
                Addon::Storage => is_on("storage"),
                Addon::KubeProxy => inventory.network.kube_proxy,
                Addon::Policy => inventory.network.wants_policy(),
                Addon::Virtlet => inventory.addons.virtlet,
            })
            && self.supplied.as_ref().is_none_or(|name| supplied(inventory, name))
    }
}

/// The family that one of the built-in playbooks' sysctls is about, if it is about one.
fn family_of_sysctl(key: &str) -> Option<Family> {
    key.split(['.', '-']).find_map(|word| match word {
        "ipv4" | "iptables" => Some(Family::V4),
        "ipv6" | "ip6tables" => Some(Family::V6),
        _ => None,
    })
}

impl Playbook {
    /// This playbook with only the entries that are for `host`, and with the files that its masks,
    /// versions, modules and sysctls imply. None if the playbook is not for that host.
    pub fn on_host(&self, inventory: &Inventory, host: &Host) -> Option<Self> {
        if self.is_of_cluster() || !self.on.matches(inventory, host) {
            return None;
        }
        let mut own = self.clone();
        own.packages.retain(|entry| entry.on.matches(inventory, host));
        own.artifacts.retain(|entry| entry.on.matches(inventory, host));
        own.files.retain(|entry| entry.on.matches(inventory, host));
        own.units.retain(|entry| entry.on.matches(inventory, host));
        own.users.retain(|entry| entry.on.matches(inventory, host));
        own.directories.retain(|entry| entry.on.matches(inventory, host));
        own.commands.retain(|entry| entry.on.matches(inventory, host));
        if self.origin == Origin::BuiltIn {
            own.sysctls
                .retain(|key, _| family_of_sysctl(key).is_none_or(|family| inventory.network.families().has(family)));
        }
        // A file that is meant for a component restarts it in either form.
        if inventory.cluster.control_plane == ControlPlane::StaticPods {
            for unit in own.files.iter_mut().flat_map(|file| file.units.iter_mut().flatten()) {
                if let Some(component) = unit.strip_suffix(".service").filter(|name| pods::COMPONENTS.contains(name)) {
                    *unit = pods::unit(component);
                }
            }
        }
        own.directories.sort_by(|a, b| a.path.cmp(&b.path));

        let implied = |path: String| File { path, change: OnChange::None, ..File::default() };
        own.masked = own.units.extract_if(.., |unit| unit.masked).map(|unit| unit.name).collect();
        let mask = |unit| File { link: Some("/dev/null".to_owned()), ..implied(format!("/etc/systemd/system/{unit}")) };
        own.files.extend(own.masked.iter().map(mask));
        // A priority above 1000 keeps apt, and unattended upgrades with it, on the version.
        let pins = own.packages.iter().filter_map(|package| package.apt.as_ref().zip(package.version.as_ref()));
        let pins =
            Vec::from_iter(pins.map(|(name, it)| format!("Package: {name}\nPin: version {it}\nPin-Priority: 1001\n")));
        if !pins.is_empty() {
            let path = format!("/etc/apt/preferences.d/kpush-{}.pref", self.name);
            own.files.push(File { content: Some(pins.join("\n")), needs_apt: true, ..implied(path) });
        }
        let mut imply = |path: String, content: String| {
            own.files.push(File { content: Some(content), ..implied(path) });
        };
        if !self.modules.is_empty() {
            let path = format!("/etc/modules-load.d/kpush-{}.conf", self.name);
            imply(path, self.modules.join("\n") + "\n");
        }
        if !own.sysctls.is_empty() {
            // The last file by name wins at boot, and `zz` sorts after every numbered one.
            let path = format!("/etc/sysctl.d/zz-kpush-{}.conf", self.name);
            let lines = own.sysctls.iter().map(|(key, value)| format!("{key} = {value}\n"));
            imply(path, lines.collect());
        }
        Some(own)
    }
}
