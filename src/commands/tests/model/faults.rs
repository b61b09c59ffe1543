//! What a script's faults and mistakes do to the simulated hosts, and how they are put right.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::script::{Fault, Host};
use super::starts::addresses_at;
use super::starts::bare;
use crate::host::simulated::{Machine, World};

/// What is not in the world: copies of disks, and the hosts whose addresses a stranger has.
pub struct Shelf {
    pub images: BTreeMap<Host, Machine>,
    pub stranger: Machine,
    pub displaced: Option<(Host, Machine)>,
    /// When the last fault came. An outage is not kpush's doing if a fault came after its guard had looked.
    pub last_fault: Option<Instant>,
}

fn find(world: &mut World, host: Host) -> Option<&mut Machine> {
    world.machines.values_mut().find(|machine| machine.facts.hostname == host.name())
}

/// Puts a machine that is off at an address, and lets it boot.
fn boot_at(world: &mut World, address: &str, mut machine: Machine) {
    machine.facts.addresses = addresses_at(address);
    machine.shut_down(Instant::now());
    world.machines.insert(address.to_owned(), machine);
}

/// The host's address, if it still has its own. The simulator names a Node after its machine and not as kpush does, so a
/// bare machine must never get another host's address.
fn own_address(world: &World, host: Host) -> Option<String> {
    Some(host.address()).filter(|address| world.machines[address].facts.hostname == host.name())
}

impl Shelf {
    pub fn apply(&mut self, world: &mut World, fault: Fault) {
        world.catch_up();
        self.last_fault = Some(Instant::now());
        self.strike(world, fault);
        world.catch_up();
    }

    /// Returns None if the fault has nothing to act on.
    fn strike(&mut self, world: &mut World, fault: Fault) -> Option<()> {
        let now = Instant::now();
        match fault {
            Fault::Refuse(host, seconds) => {
                let machine = find(world, host)?;
                (machine.sshd_down, machine.sshd_back_at) = (true, Some(now + Duration::from_secs(seconds.into())));
            }
            Fault::Off(host) => {
                let machine = find(world, host)?;
                machine.shut_down(now);
                machine.back_at = None;
            }
            Fault::PowerCut(host) => find(world, host)?.shut_down(now),
            Fault::Stop(host, service) => {
                let (machine, unit) = (find(world, host)?, format!("{}.service", service.name()));
                match machine.units.contains_key(&format!("{}.pod", service.name())) {
                    true => machine.stop_pod(service.name()),
                    false => machine.units.get_mut(&unit)?.process = None,
                }
            }
            Fault::Blind(host) => world.faults.unobservant.push(host.name()),
            Fault::Isolate(host) => drop(world.faults.isolated.insert(host.name())),
            Fault::HelmDies => world.helm.dies = true,
            Fault::Calm => calm(world),
            Fault::Image(host) => {
                find(world, host)?;
                self.images.insert(host, world.image_of(&host.name()));
            }
            Fault::OldDisk(host) => boot_at(world, &own_address(world, host)?, self.images.get(&host)?.clone()),
            Fault::Reinstall(host) => boot_at(world, &own_address(world, host)?, bare(host)),
            Fault::SwapAddresses(one, other) => {
                let [first, second] = [own_address(world, one)?, own_address(world, other)?];
                [&first, &second].iter().all(|address| world.machines[*address].has_served).then_some(())?;
                let machines = [&first, &second].map(|address| world.machines[address].clone());
                [second, first].iter().zip(machines).for_each(|(address, machine)| boot_at(world, address, machine));
            }
            Fault::Stranger(host) => {
                let address = own_address(world, host).filter(|_| self.displaced.is_none())?;
                self.displaced = Some((host, world.machines[&address].clone()));
                boot_at(world, &address, self.stranger.clone());
            }
        }
        Some(())
    }

    /// Ends every fault, and gives each host its own address again. What a mistake did to a disk stays.
    pub fn heal(&mut self, world: &mut World) {
        world.catch_up();
        let mut machines = Vec::from_iter(std::mem::take(&mut world.machines));
        machines.extend(self.displaced.take().map(|(_, machine)| (String::new(), machine)));
        for (address, machine) in machines {
            match Host::named(&machine.facts.hostname).map(Host::address) {
                Some(own) if own == address => drop(world.machines.insert(own, machine)),
                Some(own) => boot_at(world, &own, machine),
                None => {}
            }
        }
        calm(world);
    }
}

fn calm(world: &mut World) {
    world.faults = Default::default();
    world.helm.dies = false;
    for machine in world.machines.values_mut() {
        machine.sshd_down = false;
        if !machine.on {
            machine.back_at.get_or_insert(Instant::now());
        }
    }
}
