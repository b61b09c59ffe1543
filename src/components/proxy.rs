//! kube-proxy's modes: which releases have each, and what a host needs for it. `proxy.sh` removes the rules of the
//! modes that a host has left.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::inventory::{Host, Inventory};
use crate::playbook::release::{Generation, Release};
use crate::playbook::{Origin, Package, Playbook, Service};
use crate::probe::HostState;

pub const RULES_SH: &str = include_str!("proxy.sh");

const NAME: &str = "kube-proxy";
const CONFIG_PATH: &str = "/etc/kubernetes/kube-proxy.yaml";
/// The first minor in which the mode `nftables` needs no feature gate.
const NFTABLES_BY_DEFAULT: u64 = 31;
const NFTABLES_GATE: &str = "NFTablesProxyMode";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

impl Mode {
    fn named(name: &str) -> Self {
        match name {
            "ipvs" => Self::Ipvs,
            "nftables" => Self::Nftables,
            _ => Self::Iptables,
        }
    }

    /// The mode that the inventory gives this host.
    pub fn of(host: &Host) -> Self {
        Self::named(setting(host, "mode").and_then(Value::as_str).unwrap_or_default())
    }

    /// The mode in kube-proxy's file on the host, if it has that file.
    pub fn on(state: &HostState) -> Option<Self> {
        let name = state.text(CONFIG_PATH)?.lines().find_map(|line| line.strip_prefix("mode:"));
        Some(Self::named(name.unwrap_or_default().trim().trim_matches(['"', '\''])))
    }

    /// The kernel module that it needs, beyond those of every node.
    pub fn module(self) -> Option<&'static str> {
        match self {
            Self::Iptables => None,
            Self::Ipvs => Some("ip_vs"),
            Self::Nftables => Some("nf_tables"),
        }
    }

    /// The program that kube-proxy runs in this mode beside iptables, and its package.
    fn program(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Iptables => None,
            Self::Ipvs => Some(("ipset", "ipset")),
            Self::Nftables => Some(("nft", "nftables")),
        }
    }
}

fn setting<'a>(host: &'a Host, key: &str) -> Option<&'a Value> {
    host.components.get(NAME)?.config.get(key)
}

/// Whether this is kube-proxy's playbook, or the user's replacement of it.
pub fn is_its(playbook: &Playbook) -> bool {
    playbook.origin != Origin::User && playbook.gate.check == Some(Service::KubeProxy)
}

/// Adds to one host's playbook what its mode needs. The module is not listed for the boot, as the kernel loads it on
/// first use; loading it in the plan stops a switch before the old mode's rules have gone.
pub fn add(playbook: &mut Playbook, host: &Host) {
    if !is_its(playbook) {
        return;
    }
    let mode = Mode::of(host);
    playbook.modules.extend(mode.module().map(str::to_owned));
    playbook.packages.extend(mode.program().map(|(program, name)| {
        let name = Some(name.to_owned());
        Package { program: Some(program.to_owned()), apt: name.clone(), dnf: name, ..Package::default() }
    }));
}

/// Refuses a mode that a host's kube-proxy does not have, since it would not start.
pub fn check(inventory: &Inventory) -> Result<()> {
    let mut errors = Vec::new();
    for host in inventory.hosts.iter().filter(|_| inventory.network.kube_proxy) {
        let error = check_mode(inventory, host).err().map(|error| error.about("components.kube-proxy.config.mode"));
        errors.extend(error.filter(|error| !errors.contains(error)));
    }
    Error::all(errors)
}

fn check_mode(inventory: &Inventory, host: &Host) -> Result<()> {
    let Some(value) = setting(host, "mode").filter(|value| *value != "") else { return Ok(()) };
    let version = inventory.kubernetes_of(host);
    let is_legacy = Release::of(version).generation == Generation::Legacy;
    let gate = setting(host, "featureGates").and_then(|gates| gates[NFTABLES_GATE].as_bool());
    match value.as_str() {
        Some("iptables" | "ipvs") => Ok(()),
        Some("userspace") if is_legacy => Ok(()),
        Some("nftables") if is_legacy => Err(Error::input(format!("kube-proxy {version} has no mode `nftables`"))
            .help(format!("use `iptables`, or Kubernetes 1.{NFTABLES_BY_DEFAULT} or later"))),
        Some("nftables") if !gate.unwrap_or(version.minor >= NFTABLES_BY_DEFAULT) => Err(Error::input(format!(
            "kube-proxy {version} has the mode `nftables` only with the feature gate {NFTABLES_GATE}"
        ))
        .help(format!("set `featureGates.{NFTABLES_GATE} = true` beside `mode`, or use `iptables`"))),
        Some("nftables") => Ok(()),
        other => {
            let typed = other.map_or_else(|| value.to_string(), |text| text.escape_debug().to_string());
            Err(Error::unknown("mode of kube-proxy", &typed, ["iptables", "ipvs", "nftables"]))
        }
    }
}

/// A warning if the inventory gives the mode as a flag, which kube-proxy ignores beside its configuration file.
pub fn ignored_flag(inventory: &Inventory) -> Option<String> {
    let mut components = inventory.hosts.iter().filter_map(|host| host.components.get(NAME));
    components.any(|component| component.flags.contains_key("proxy-mode")).then(|| {
        format!("[components.{NAME}] sets the flag `proxy-mode`, which {NAME} ignores; set `config.mode` instead")
    })
}
