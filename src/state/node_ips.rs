//! Chooses a host's node address in each of the cluster's families.

use std::net::IpAddr;

use super::record::Record;
use crate::error::{Error, Result};
use crate::family::{Family, PerFamily};
use crate::inventory::{Host, Network};
use crate::names::HostName;
use crate::probe::Facts;

pub(super) fn choose(
    name: &HostName,
    host: &Host,
    (facts, is_node): (&Facts, bool),
    network: &Network,
    record: Option<&Record>,
) -> Result<PerFamily<IpAddr>> {
    // An inventory that has other families than its cluster is refused later, with the real reason.
    let families = record.map_or(network.families(), |record| record.settings.pods.families());
    let recorded = record.and_then(|record| record.hosts.get(name)).map(|recorded| recorded.node_ips);
    let choice = Choice { host, facts, network, recorded, is_node };
    // The family about which most is known leads, and the other one's address is looked for on the same interface.
    let is_dialled = |family| facts.dialled_addresses.iter().any(|address| Family::of(*address) == family);
    let leading = families.iter().min_by_key(|family| (!choice.is_narrowed(*family), !is_dialled(*family)));
    let first = choice.among(leading.unwrap_or(families.primary()), None)?;
    families.try_map(|family| if family == Family::of(first) { Ok(first) } else { choice.among(family, Some(first)) })
}

struct Choice<'a> {
    host: &'a Host,
    facts: &'a Facts,
    network: &'a Network,
    recorded: Option<PerFamily<IpAddr>>,
    is_node: bool,
}

impl Choice<'_> {
    fn wanted(&self, family: Family) -> (Option<IpAddr>, Option<ipnet::IpNet>) {
        (self.host.node_ips.and_then(|it| it.of(family)), self.network.nodes.and_then(|it| it.of(family)))
    }

    fn is_narrowed(&self, family: Family) -> bool {
        self.wanted(family) != (None, None)
    }

    /// Whether a host that lacks a recorded address has lost it, and has not moved to one of `candidates`. It then keeps
    /// that address, so that one host's trouble stops no command. A node that still has its address of the other family
    /// has stayed where it was, and what a router has given it besides is no replacement.
    fn has_only_lost_it(&self, candidates: &[IpAddr]) -> bool {
        let has_stayed = self.recorded.is_some_and(|all| all.iter().any(|it| self.facts.addresses.contains(&it)));
        let is_dialled = candidates.iter().any(|address| self.facts.dialled_addresses.contains(address));
        candidates.is_empty() || (self.is_node && has_stayed && !is_dialled)
    }

    /// Chooses among the addresses that the inventory allows: the recorded one; or else, of those on the interface of
    /// `beside` if there are any, the one that SSH dialled, the only one, or the only static one.
    fn among(&self, family: Family, beside: Option<IpAddr>) -> Result<IpAddr> {
        let Self { facts, network, .. } = self;
        let (wanted, nodes) = self.wanted(family);
        let is_allowed = |address: &IpAddr| {
            !(network.pods.contains(address) || network.services.contains(address))
                && wanted.is_none_or(|wanted| wanted == *address)
                && nodes.is_none_or(|nodes| nodes.contains(address))
        };
        let own = || facts.addresses.iter().copied().filter(|address| Family::of(*address) == family);
        let mut candidates = Vec::from_iter(own().filter(is_allowed));
        let recorded = self.recorded.and_then(|recorded| recorded.of(family)).filter(is_allowed);
        if let Some(recorded) = recorded.filter(|it| candidates.contains(it) || self.has_only_lost_it(&candidates)) {
            return Ok(recorded);
        }
        let interface = |address| facts.route_to(address).map(|route| &route.interface);
        let preferences: [&dyn Fn(&IpAddr) -> bool; 3] = [
            &|address| beside.is_some_and(|beside| interface(beside) == interface(*address)),
            &|address| facts.dialled_addresses.contains(address),
            &|address| !facts.learned_addresses.contains(address),
        ];
        for is_preferred in preferences {
            if candidates.iter().any(is_preferred) {
                candidates.retain(is_preferred);
            }
        }
        // A name may stand for several of the host's addresses, and any of them reaches it.
        let chosen =
            candidates.first().filter(|first| candidates.len() == 1 || facts.dialled_addresses.contains(first));
        chosen.copied().ok_or_else(|| {
            let which = if network.families() == Family::V4.into() { String::new() } else { format!("{family} ") };
            let message = match (wanted, nodes) {
                (Some(wanted), _) => format!("it does not have the node_ip {wanted}"),
                (None, Some(nodes)) if candidates.is_empty() => format!("it has no address in {nodes}"),
                _ if candidates.is_empty() => format!("it has no {family} address outside the pod and service ranges"),
                _ => format!("it is not clear which {which}address cluster traffic should use"),
            };
            let has_none = own().all(|address| network.pods.contains(&address));
            let shown = facts.addresses.iter().filter(|address| has_none || Family::of(**address) == family);
            let help = match has_none {
                true => {
                    format!("give it an {family} address, or before the first `up` choose other `pods` under [network]")
                }
                false => "set `node_ip` on the host, or `nodes` under [network]".to_owned(),
            };
            let shown = Vec::from_iter(shown.map(IpAddr::to_string)).join(", ");
            Error::failed(message).evidence(format!("its addresses: {shown}")).help(help)
        })
    }
}
