//! The simulated keepalived. A master that is fit takes the floating address unless it hears a holder or finds a
//! stranger there, and keeps it for as long as it stays fit.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use super::{Machine, World};
use crate::probe::RECORD_PATH;
use crate::probe::vip::{CONFIG_PATH, UNIT, address_in, peers_in};

/// How long a hand-over lasts if nothing ends it, as in templates/kpush-keepalived.sh.
pub const YIELD: Duration = Duration::from_secs(30);
/// The number by which `dropped_ports` has VRRP, which is that of its protocol.
pub const VRRP: u16 = 112;

impl Machine {
    /// The address that its keepalived was started for.
    pub fn running_vip(&self) -> Option<IpAddr> {
        address_in(&self.process(UNIT)?.unit_text)
    }

    fn has_peer(&self, other: &Self) -> bool {
        let config = self.process(UNIT).and_then(|process| process.inputs.get(CONFIG_PATH));
        config.is_some_and(|config| peers_in(config).any(|peer| other.facts.addresses.contains(&peer)))
    }

    fn hears(&self, other: &Self) -> bool {
        self.has_peer(other) && other.has_peer(self) && !self.dropped_ports.contains(&VRRP)
    }

    fn is_in_maintenance(&self) -> bool {
        let record = self.files.get(RECORD_PATH).and_then(|file| serde_json::from_str(&file.text).ok());
        record.is_some_and(|record: serde_json::Value| {
            record["maintenance"].as_array().is_some_and(|names| names.iter().any(|name| *name == self.facts.hostname))
        })
    }
}

impl World {
    /// The address that the machine may hold now.
    fn fit_for(&self, machine: &Machine) -> Option<IpAddr> {
        machine.running_vip().filter(|_| {
            self.answers(machine, UNIT)
                && machine.yields_until.is_none_or(|until| until <= self.now)
                && self.serves_api(machine)
                && !machine.is_in_maintenance()
        })
    }

    /// Moves each floating address to where VRRP would have it by now.
    pub(super) fn float(&mut self) {
        let takes_part = |machine: &Machine| machine.held_vip.is_some() || machine.running_vip().is_some();
        let mut places = Vec::from_iter(self.machines.iter().filter(|it| takes_part(it.1)).map(|it| it.0.clone()));
        // Holders go first, so that an address that is given up is taken in the same round.
        places.sort_by_key(|place| self.machines[place].held_vip.is_none());
        for place in places {
            let machine = &self.machines[&place];
            let is_taken = |vip: &IpAddr| {
                let mut others = self.machines.iter().filter(|(other, _)| **other != place);
                let is_stranger = |other| machine.held_vip.is_none() && !machine.has_peer(other);
                others.any(|(_, it)| it.on && it.held_vip == Some(*vip) && (machine.hears(it) || is_stranger(it)))
            };
            let held = self.fit_for(machine).filter(|vip| !is_taken(vip));
            let machine = self.at(&place);
            machine.facts.addresses.retain(|address| Some(*address) != machine.held_vip);
            machine.facts.addresses.extend(held);
            machine.held_vip = held;
        }
    }

    /// The names of the machines that hold a floating address.
    pub fn holders(&self) -> BTreeSet<&str> {
        let holders = self.machines.values().filter(|machine| machine.on && machine.held_vip.is_some());
        holders.map(|machine| machine.facts.hostname.as_str()).collect()
    }

    /// Whether the machine holds an address that another could take from it.
    pub(super) fn could_hand_over(&self, place: &str) -> bool {
        let machine = &self.machines[place];
        let is_fit = |other: &Machine| other.held_vip.is_none() && self.fit_for(other) == machine.held_vip;
        machine.held_vip.is_some() && self.machines.values().any(|other| is_fit(other) && other.hears(machine))
    }
}
