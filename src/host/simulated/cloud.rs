//! A simulated provider. As in a cloud, a machine is made and then switched on, takes a while to start, and gets the
//! lowest address that is free.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::margins::Margins;
use super::{Breach, Done, Machine, Simulated, World};
use crate::error::{Error, Result};
use crate::host::Provision;
use crate::host::fleet::FirstBoot;
use crate::inventory::{HostId, Inventory, MachineGroup};
use crate::probe::Facts;
use crate::provider::Listed;

/// How long a machine takes until its sshd answers, and again until cloud-init has finished.
const BOOT: Duration = Duration::from_secs(5);

/// A machine as the provider knows it.
#[derive(Clone)]
pub struct Instance {
    pub mark: String,
    /// Its address, and when it was switched on. None while it is half made.
    pub started: Option<(String, Instant)>,
}

/// A part of the provider's work that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    List,
    Create,
    /// The second half of a creation.
    SwitchOn,
    Delete,
    /// The answer to a deletion that has taken place.
    ConfirmDeletion,
}

/// How well the provider works.
#[derive(Clone, Default)]
pub struct Provider {
    /// The call that fails once, and how many of its kind succeed before that.
    pub failure: Option<(Call, u8)>,
    /// How old a list is when it arrives.
    pub delay: Duration,
}

impl Provider {
    fn attempt(&mut self, call: Call) -> Result<()> {
        let Some((_, left)) = self.failure.take_if(|(failing, _)| *failing == call) else { return Ok(()) };
        self.failure = left.checked_sub(1).map(|left| (call, left));
        if left == 0 { Err(Error::failed("the provider is busy").help("run the command again")) } else { Ok(()) }
    }
}

impl World {
    /// Takes a machine away with its disk, and frees its address. Its Node stays.
    pub fn lose_machine(&mut self, name: &str) {
        if let Some((address, _)) = self.cloud.remove(name).and_then(|instance| instance.started) {
            let nothing = Machine::bare(Facts::placeholder("", address.parse().unwrap()));
            self.machines.insert(address, Machine { on: false, ..nothing });
        }
        self.api.nodes.get_mut(name).into_iter().for_each(|node| node.ready = false);
    }

    /// Whether a new machine at this address has no sshd yet.
    pub(super) fn is_starting(&self, address: &str) -> bool {
        self.cloud.values().filter_map(|it| it.started.as_ref()).any(|(own, at)| own == address && at.elapsed() < BOOT)
    }

    fn switch_on(&mut self, name: &str) {
        let used =
            |address: &String| self.cloud.values().any(|it| it.started.as_ref().is_some_and(|(own, _)| own == address));
        let address = (100..250).map(|last| format!("198.51.100.{last}")).find(|address| !used(address)).unwrap();
        let facts = Facts { cgroup_v2: true, ..Facts::placeholder(name, address.parse().unwrap()) };
        self.machines.insert(address.clone(), Machine::bare(facts));
        self.cloud.get_mut(name).unwrap().started = Some((address, Instant::now()));
    }
}

impl Simulated<'_> {
    /// Logs what the provider has just done to a machine, and tells the witness.
    fn tell(&self, world: &mut World, (verb, name): (&str, &str), breaches: Vec<Breach>) {
        let line = format!("cloud: {verb} {name}");
        world.log.push(line.clone());
        match &self.witness {
            Some(witness) => witness(world, Done { hostname: name.to_owned(), line, breaches }),
            None => assert!(breaches.is_empty(), "after `{line}`: {breaches:?}"),
        }
    }
}

impl Provision for Simulated<'_> {
    async fn list(&self, _: &MachineGroup, _: &str) -> Result<Vec<Listed>> {
        let (listed, delay) = {
            let mut world = self.world.borrow_mut();
            world.catch_up();
            world.provider.attempt(Call::List)?;
            let listed = world.cloud.iter().map(|(name, instance)| Listed {
                name: name.clone(),
                mark: Some(instance.mark.clone()),
                address: instance.started.as_ref().map(|(own, _)| own.clone()).filter(|own| world.machines[own].on),
                ..Listed::default()
            });
            (listed.collect(), world.provider.delay)
        };
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        Ok(listed)
    }

    async fn create(&self, _: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        self.count(|| {
            let mut world = self.world.borrow_mut();
            world.provider.attempt(Call::Create)?;
            if !world.cloud.contains_key(name) {
                world.cloud.insert(name.to_owned(), Instance { mark: mark.to_owned(), started: None });
                self.tell(&mut world, ("create", name), Vec::new());
            }
            let is_strange = world.cloud.get(name).is_some_and(|made| made.mark != mark);
            if is_strange { Err(Error::failed("it has another mark")) } else { Ok(()) }
        })
        .await?;
        self.count(|| {
            let mut world = self.world.borrow_mut();
            world.provider.attempt(Call::SwitchOn)?;
            match world.cloud.get(name).ok_or_else(|| Error::failed("there is no such machine"))?.started.clone() {
                None => world.switch_on(name),
                Some((address, _)) if !world.machines[&address].on => world.at(&address).back_at = Some(Instant::now()),
                Some(_) => {}
            }
            Ok(())
        })
        .await
    }

    async fn delete(&self, _: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        self.count(|| {
            let mut world = self.world.borrow_mut();
            world.catch_up();
            world.provider.attempt(Call::Delete)?;
            let Some(instance) = world.cloud.get(name).cloned() else { return Ok(()) };
            if instance.mark != mark {
                return Err(Error::failed("it has another mark"));
            }
            let address = instance.started.map(|(address, _)| address);
            let before = address.map(|address| (Margins::of(&world, &self.inventory, &address), address));
            world.lose_machine(name);
            let breaches = before.map(|(before, address)| before.breaches(&mut world, &self.inventory, &address, None));
            self.tell(&mut world, ("delete", name), breaches.unwrap_or_default());
            world.provider.attempt(Call::ConfirmDeletion)
        })
        .await
    }

    async fn dial(&self, inventory: &Inventory, _: &BTreeSet<HostId>) -> Self {
        Self { command: Rc::clone(&self.command), ..self.reconnect(inventory) }
    }

    async fn first_boot(&self, host: HostId) -> Result<FirstBoot> {
        let (world, address) = self.reach(host)?;
        let mut started = world.cloud.values().filter_map(|it| it.started.as_ref());
        Ok(if started.any(|(own, at)| own == address && at.elapsed() < BOOT * 2) {
            FirstBoot::Running
        } else {
            FirstBoot::Done
        })
    }
}
