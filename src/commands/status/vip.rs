//! Finds which masters hold the floating address. Exactly one must, and all must be ready to.

use std::net::IpAddr;

use serde::Serialize;

use crate::inventory::Role;
use crate::probe::vip::UNIT;
use crate::state::Member;

#[derive(Serialize)]
pub struct Vip {
    pub address: IpAddr,
    pub holders: Vec<String>,
    /// Whether any master that answered has been set up for the address.
    #[serde(skip)]
    is_installed: bool,
}

impl Vip {
    pub fn of(address: IpAddr, members: &[Member<'_>]) -> Self {
        let answered = || members.iter().filter_map(|member| Some((&member.name, member.state?)));
        Self {
            address,
            holders: answered().filter(|(_, it)| it.holds(address)).map(|(name, _)| name.to_string()).collect(),
            is_installed: answered().any(|(_, state)| state.floats(address)),
        }
    }

    pub fn problem(&self) -> Option<String> {
        let address = self.address;
        Some(match self.holders.as_slice() {
            [_] => return None,
            [] if !self.is_installed => format!("no master has the floating address {address} yet; `kpush up` adds it"),
            [] => format!(
                "no master that answered holds the floating address {address}; see `journalctl -u {UNIT}` on them"
            ),
            all => format!(
                "{} each hold the floating address {address}; let IP protocol 112, VRRP, pass between the masters",
                all.join(" and ")
            ),
        })
    }
}

/// A problem for each master that is set up for another address than the inventory's, which is `wanted`, or for none
/// while others have that one.
pub fn out_of_step(wanted: Option<IpAddr>, members: &[Member<'_>]) -> Vec<String> {
    let masters = members.iter().filter(|member| member.host.role == Role::Master);
    let own = |master: &Member<'_>| master.state.map(|state| state.running_vip().or(state.installed_vip()));
    let is_begun = masters.clone().any(|master| own(master) == Some(wanted));
    let problem = |master: &Member<'_>| {
        let what = match (own(master)?, wanted) {
            (Some(other), _) if Some(other) != wanted => {
                format!("has the floating address {other}, and the inventory does not")
            }
            (None, Some(wanted)) if is_begun => format!("cannot take over the floating address {wanted}"),
            _ => return None,
        };
        Some(format!("{} {what}; see `kpush plan`", master.name))
    };
    masters.clone().filter_map(problem).collect()
}
