//! Reads what a master does about the floating address. It goes by the master's own files and never by the inventory,
//! which may have lost the address or name another by now.

use std::net::IpAddr;

use super::HostState;
use crate::names::is_word;

pub const PLAYBOOK: &str = "api.vip";
pub const UNIT: &str = "kpush-keepalived.service";
pub const UNIT_PATH: &str = "/etc/systemd/system/kpush-keepalived.service";
pub const CONFIG_PATH: &str = "/etc/keepalived/kpush.conf";
/// Has the address that keepalived was started for, for as long as it runs.
pub const RUNNING_PATH: &str = "/run/kpush-keepalived/address";

/// The address that the text of keepalived's unit names.
pub fn address_in(unit: &str) -> Option<IpAddr> {
    unit.lines().filter(|line| line.starts_with("ExecStartPre=")).find_map(|line| line.rsplit(' ').next()?.parse().ok())
}

/// The addresses that keepalived's configuration has on lines of their own, which are its peers.
pub fn peers_in(config: &str) -> impl Iterator<Item = IpAddr> {
    config.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok())
}

impl HostState {
    /// The floating address that kpush's keepalived runs for on this host.
    pub fn running_vip(&self) -> Option<IpAddr> {
        self.text(RUNNING_PATH)?.trim().parse().ok()
    }

    /// The floating address that its next start will be for.
    pub fn installed_vip(&self) -> Option<IpAddr> {
        address_in(self.text(UNIT_PATH)?)
    }

    /// The interface on which its configuration puts that address.
    pub fn vip_interface(&self) -> Option<&str> {
        let mut words = self.text(CONFIG_PATH)?.split_whitespace().skip_while(|word| *word != "dev");
        words.nth(1).filter(|name| is_word(name, "._-"))
    }

    /// Whether the address floats, and so is not the host's own even while the host has it.
    pub fn floats(&self, address: IpAddr) -> bool {
        [self.running_vip(), self.installed_vip()].contains(&Some(address))
    }

    /// The name or address at which the host's kubelet looks for the API.
    pub fn api_host(&self) -> Option<&str> {
        let mut lines = self.text("/etc/kubernetes/kubelet.conf")?.lines();
        let (host, _) = lines.find_map(|line| line.trim().strip_prefix("server: https://"))?.rsplit_once(':')?;
        Some(host.trim_matches(['[', ']']))
    }

    pub fn holds(&self, vip: IpAddr) -> bool {
        self.floats(vip) && self.facts.addresses.contains(&vip)
    }
}
