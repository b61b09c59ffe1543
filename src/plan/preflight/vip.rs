//! Finds what would keep the floating address from working, or would make it take another machine's traffic.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{CheckedHost, Finding, Preflight, Weight};
use crate::components::vip::link_of;
use crate::error::Error;
use crate::family::Family;
use crate::inventory::{Concern, Role};
use crate::probe::conditions::Firewall;
use crate::probe::vip::PLAYBOOK;

const HELP: &str = "set cluster.api_vip to a free address of a network that all masters are on";

impl CheckedHost<'_> {
    fn gets_vip(&self) -> bool {
        self.playbooks.iter().any(|playbook| playbook.name == PLAYBOOK)
    }
}

pub(super) fn findings(preflight: &Preflight<'_>) -> Vec<Finding> {
    let masters = Vec::from_iter(preflight.checked_hosts.iter().filter(|checked| checked.gets_vip()));
    let Some((vip, first)) = preflight.inventory.cluster.api_vip.zip(masters.first()) else { return Vec::new() };
    // No host can be left out to make the address right.
    let of_all = |checked: &CheckedHost<'_>, error: Error| Finding {
        newcomers: Default::default(),
        ..checked.finding(Weight::Refusal, error)
    };
    let mut findings = Vec::new();
    for checked in preflight.checked_hosts.iter().filter(|checked| !checked.state.floats(vip)) {
        if checked.state.facts.addresses.contains(&vip) {
            findings.push(of_all(checked, Error::failed(format!("{vip}, the api_vip, is its own address")).help(HELP)));
        }
    }
    for member in preflight.members.iter().filter(|member| member.state.is_none()) {
        if member.node_ips.iter().any(|address| address == vip) {
            let error = Error::failed(format!("{vip}, the api_vip, is its node address")).help(HELP);
            findings.push(Finding { place: Some(member.name.to_string()), ..of_all(first, error) });
        }
    }
    for checked in masters {
        let weight = Weight::refusal_if(checked.state.installed_vip() != Some(vip));
        findings.extend(network(checked, vip).map(|error| checked.finding(weight, error)));
        findings.extend(firewall(preflight, checked, vip));
    }
    findings
}

fn network(checked: &CheckedHost<'_>, vip: IpAddr) -> Option<Error> {
    let facts = &checked.state.facts;
    let error = match link_of(facts, vip).map(|route| route.to) {
        None => {
            let own = facts.addresses.iter().filter_map(|address| link_of(facts, *address));
            let own = own.filter(|route| route.interface != "cni0");
            let own =
                Vec::from_iter(BTreeSet::from_iter(own.map(|route| format!("{} on {}", route.to, route.interface))));
            let error = Error::failed(format!("{vip}, the api_vip, is on none of its networks"));
            if own.is_empty() { error } else { error.evidence(format!("its networks: {}", own.join(", "))) }
        }
        Some(range) if vip == range.network() || (vip.is_ipv4() && vip == range.broadcast()) => {
            Error::failed(format!("{vip}, the api_vip, stands for the whole network {range}"))
        }
        Some(_) if facts.routes.iter().any(|route| route.via == Some(vip)) => {
            Error::failed(format!("{vip}, the api_vip, is its gateway"))
        }
        Some(_) => return None,
    };
    Some(error.help(HELP))
}

fn firewall(preflight: &Preflight<'_>, checked: &CheckedHost<'_>, vip: IpAddr) -> Option<Finding> {
    let conditions = &checked.state.conditions;
    let firewall = conditions.firewall.filter(|_| !conditions.allows_vrrp)?;
    let others = preflight.members.iter().filter(|other| other.host.role == Role::Master && other.id != checked.id);
    let is_dropped = |peer: &IpAddr| conditions.trusted.iter().all(|range| !range.contains(&IpNet::from(*peer)));
    let dropped = Vec::from_iter(others.filter_map(|other| other.node_ips.of(Family::of(vip))).filter(is_dropped));
    let (name, command) = match firewall {
        _ if dropped.is_empty() => return None,
        Firewall::Ufw => ("ufw", Vec::from_iter(dropped.iter().map(|it| format!("ufw allow from {it}"))).join(" && ")),
        Firewall::Firewalld => {
            ("firewalld", "firewall-cmd --permanent --add-protocol=vrrp && firewall-cmd --reload".to_owned())
        }
    };
    let error = Error::failed(format!("{name} drops the other masters' VRRP, so it would take {vip} beside them"));
    // A cluster that has the address already must stay manageable, unless a master is about to join it unheard.
    let is_new = |it: &CheckedHost<'_>| it.gets_vip() && it.state.installed_vip() != Some(vip);
    let weight = Weight::refusal_if(preflight.checked_hosts.iter().any(is_new));
    checked.concern(Concern::Firewall, weight, error.help(format!("run `{command}` on it")))
}

/// The master that is to ask whether anything has the address, with that address. None if the run starts no keepalived,
/// or if the address is known to be the cluster's.
pub fn vip_asker<'a>(preflight: &Preflight<'a>) -> Option<(&'a CheckedHost<'a>, IpAddr)> {
    let (vip, hosts) = (preflight.inventory.cluster.api_vip?, preflight.checked_hosts);
    let is_settled =
        hosts.iter().any(|it| it.state.running_vip() == Some(vip) || it.state.facts.addresses.contains(&vip));
    let can_ask = |checked: &&CheckedHost<'_>| {
        checked.gets_vip() && checked.is_enabled(Concern::Vip) && network(checked, vip).is_none()
    };
    hosts.iter().find(can_ask).filter(|_| !is_settled).map(|checked| (checked, vip))
}

/// The finding for an address at which something answered the `asker`, which `said` so.
pub fn vip_in_use(asker: &CheckedHost<'_>, vip: IpAddr, said: &str) -> Option<Finding> {
    let error = Error::failed(format!("{vip}, the api_vip, is in use by something that is no listed master"))
        .evidence(said)
        .help("choose a free address, or take it from what has it; a rehearsal of a restore needs its own, or none");
    asker.concern(Concern::Vip, Weight::Refusal, error).map(|it| Finding { newcomers: Default::default(), ..it })
}
