//! Reads a host's addresses and routes, in both families. They come from /proc, because a bare host may have no `ip`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::sections::Sections;

// The kernel's flags of an IPv6 address.
const TEMPORARY: u32 = 0x01;
const DUPLICATE: u32 = 0x08;
const PERMANENT: u32 = 0x80;

// The kernel's flags of an IPv6 route.
const REJECT: u32 = 0x0200;
const ANYCAST: u32 = 0x0010_0000;
const CACHED: u32 = 0x0100_0000;
const LOCAL: u32 = 0x8000_0000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub interface: String,
    pub mtu: Option<u32>,
}

impl Route {
    /// A route whose interface is not known.
    #[cfg(test)]
    pub fn new(to: IpNet, via: Option<IpAddr>) -> Self {
        Self { to, via, interface: String::new(), mtu: None }
    }

    /// The narrowest of `routes` that leads to `address`.
    pub fn best<'a>(routes: impl IntoIterator<Item = &'a Self>, address: IpAddr) -> Option<&'a Self> {
        let matching = routes.into_iter().filter(|route| route.to.contains(&address));
        matching.min_by_key(|route| std::cmp::Reverse(route.to.prefix_len()))
    }
}

/// The addresses at which other hosts can reach this one for good: not loopback, link-local or temporary ones.
pub(super) fn own(sections: &Sections<'_>) -> BTreeSet<IpAddr> {
    let mut found = BTreeSet::from_iter(own_ipv6(sections).map(|(address, _)| address));
    let mut leaf: Option<Ipv4Addr> = None;
    for line in sections.lines("addresses").map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            leaf = address.parse().ok();
        } else if line == "/32 host LOCAL" {
            found.extend(leaf.filter(|address| !address.is_loopback() && !address.is_link_local()).map(IpAddr::V4));
        }
    }
    found
}

/// The IPv6 addresses that have a lifetime, as those from router advertisements and DHCP do.
pub(super) fn learned(sections: &Sections<'_>) -> BTreeSet<IpAddr> {
    own_ipv6(sections).filter(|(_, flags)| flags & PERMANENT == 0).map(|(address, _)| address).collect()
}

/// Parses /proc/net/if_inet6 into addresses and their flags.
fn own_ipv6<'a>(sections: &'a Sections<'_>) -> impl Iterator<Item = (IpAddr, u32)> + 'a {
    sections.lines("addresses6").filter_map(|line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (address, flags) = (ipv6(fields.first()?)?, number(fields.get(4)?)?);
        let is_reachable = !address.is_loopback() && !address.is_unicast_link_local();
        (is_reachable && flags & (TEMPORARY | DUPLICATE) == 0).then_some((address.into(), flags))
    })
}

/// The host's routes. `mtu` gives an interface's MTU.
pub(super) fn routes(sections: &Sections<'_>, mtu: impl Fn(&str) -> Option<u32>) -> Vec<Route> {
    let all = sections.lines("routes").filter_map(ipv4_route).chain(sections.lines("routes6").filter_map(ipv6_route));
    all.map(|route| Route { mtu: mtu(&route.interface), ..route }).collect()
}

/// Parses one line of /proc/net/route, whose numbers are little-endian on both supported architectures.
fn ipv4_route(line: &str) -> Option<Route> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let address = |index: usize| Some(Ipv4Addr::from(number(fields.get(index)?)?.to_le_bytes()));
    Some(Route {
        to: Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?.into(),
        via: address(2).filter(|gateway| !gateway.is_unspecified()).map(IpAddr::V4),
        interface: fields[0].to_owned(),
        mtu: None,
    })
}

/// Parses one line of /proc/net/ipv6_route. That file also lists what IPv4 keeps in its local table, which is left out.
fn ipv6_route(line: &str) -> Option<Route> {
    let [to, length, _, _, via, _, _, _, flags, interface] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let to = Ipv6Net::new(ipv6(to)?, u8::from_str_radix(length, 16).ok()?).ok()?;
    let is_link_only = to.addr().is_multicast() || to.addr().is_unicast_link_local() || to.addr().is_loopback();
    (!is_link_only && number(flags)? & (REJECT | ANYCAST | CACHED | LOCAL) == 0).then(|| Route {
        to: to.into(),
        via: ipv6(via).filter(|gateway| !gateway.is_unspecified()).map(IpAddr::V6),
        interface: interface.to_owned(),
        mtu: None,
    })
}

fn number(hex: &str) -> Option<u32> {
    u32::from_str_radix(hex, 16).ok()
}

fn ipv6(hex: &str) -> Option<Ipv6Addr> {
    u128::from_str_radix(hex, 16).ok().map(Ipv6Addr::from_bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBED: &str = "\n@@addresses6
00000000000000000000000000000001 01 80 10 80       lo
fe80000000000000000000fffe00010b 02 40 20 80     eth0
20010db8000100000000000000000011 02 40 00 80     eth0
20010db800010000000000fffe00010b 02 40 00 00     eth0
20010db8000100005f2c81d4a09b33e7 02 40 00 01     eth0
20010db8000100000000000000000099 02 40 00 c8     eth0
@@routes6
20010db8000100000000000000000000 40 00000000000000000000000000000000 00 00000000000000000000000000000000 00000100 00000002 00000000 00000001 eth0
fe800000000000000000000000000000 40 00000000000000000000000000000000 00 00000000000000000000000000000000 00000100 00000001 00000000 00000001 eth0
00000000000000000000000000000000 00 00000000000000000000000000000000 00 fe800000000000000000000000000001 00000400 00000001 00000000 00450003 eth0
20010db8000100000000000000000011 80 00000000000000000000000000000000 00 00000000000000000000000000000000 00000000 00000003 00000000 80200001 eth0
ff000000000000000000000000000000 08 00000000000000000000000000000000 00 00000000000000000000000000000000 00000100 00000004 00000000 00000001 eth0
00000000000000000000000000000000 00 00000000000000000000000000000000 00 00000000000000000000000000000000 ffffffff 00000001 00000000 00200200 lo
";

    #[test]
    fn only_lasting_addresses_and_real_routes_are_read() {
        let sections = Sections::new(PROBED.as_bytes());
        let text = |addresses: BTreeSet<IpAddr>| Vec::from_iter(addresses.iter().map(IpAddr::to_string));
        assert_eq!(text(own(&sections)), ["2001:db8:1::11", "2001:db8:1::ff:fe00:10b"]);
        assert_eq!(text(learned(&sections)), ["2001:db8:1::ff:fe00:10b"]);
        let shown = |route: &Route| format!("{} {:?} {} {:?}", route.to, route.via, route.interface, route.mtu);
        assert_eq!(
            Vec::from_iter(routes(&sections, |_| Some(9000)).iter().map(shown)),
            ["2001:db8:1::/64 None eth0 Some(9000)", "::/0 Some(fe80::1) eth0 Some(9000)"]
        );
    }
}
