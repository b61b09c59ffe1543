//! A simulated provider. As in a cloud, a machine is made and then switched on, takes a while to start, and gets the
//! lowest address that is free.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Machine, Simulated, World};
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

impl World {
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

impl Provision for Simulated<'_> {
    async fn list(&self, _: &MachineGroup, _: &str) -> Result<Vec<Listed>> {
        let world = self.world.borrow();
        let listed = world.cloud.iter().map(|(name, instance)| Listed {
            name: name.clone(),
            mark: Some(instance.mark.clone()),
            address: instance.started.as_ref().map(|(own, _)| own.clone()).filter(|own| world.machines[own].on),
            ..Listed::default()
        });
        Ok(listed.collect())
    }

    async fn create(&self, _: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        self.count(|| {
            let mut world = self.world.borrow_mut();
            if !world.cloud.contains_key(name) {
                world.log.push(format!("cloud: create {name}"));
            }
            let made = world.cloud.entry(name.to_owned()).or_insert(Instance { mark: mark.to_owned(), started: None });
            if made.mark == mark { Ok(()) } else { Err(Error::failed("it has another mark")) }
        })
        .await?;
        self.count(|| {
            let mut world = self.world.borrow_mut();
            if world.cloud[name].started.is_none() {
                world.switch_on(name);
            }
            Ok(())
        })
        .await
    }

    async fn delete(&self, _: &MachineGroup, name: &str, mark: &str) -> Result<()> {
        self.count(|| {
            let mut world = self.world.borrow_mut();
            let Some(instance) = world.cloud.remove(name) else { return Ok(()) };
            assert_eq!(instance.mark, mark);
            if let Some((address, _)) = instance.started {
                let facts = world.machines[&address].facts.clone();
                world.machines.insert(address, Machine { on: false, ..Machine::bare(facts) });
            }
            world.log.push(format!("cloud: delete {name}"));
            Ok(())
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
