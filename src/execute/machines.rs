//! Makes and deletes machines, and waits for new ones to start.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::Executor;
use super::gate::Deadline;
use crate::error::{Code, Error, Kind, Result};
use crate::host::Fleet;
use crate::host::fleet::FirstBoot;
use crate::interrupt::Interrupt;
use crate::inventory::{Host, Inventory, Mark};
use crate::names::HostName;
use crate::plan::MachineAction;

/// How long a machine may refuse the login. sshd can be up before cloud-init has made the user, but not for long.
const REFUSING: Duration = Duration::from_secs(90);
/// The pause after a refusal, so that the tries do not get the operator's address banned.
const AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// How many listings in a row may fail before the wait does.
const FAILED_LISTINGS: usize = 5;

/// How to get rid of a machine that does not start.
fn remedy(name: &HostName) -> String {
    format!(
        "make it anew with `kpush replace {name}`; for a master of a cluster that is not installed yet, use `kpush destroy`"
    )
}

impl<F: Fleet> Executor<'_, F> {
    pub(super) async fn machine(&self, action: &MachineAction, interrupt: &Interrupt) -> Result<()> {
        let inventory = &self.project.inventory;
        match action {
            MachineAction::Create { name, mark, .. } => self.create(name, mark).await,
            MachineAction::Await { names, timeout } => self.await_start(names.clone(), *timeout, interrupt).await,
            MachineAction::Delete(machine) => {
                let host = inventory.hosts.iter().find(|host| host.name.as_ref() == Some(&machine.name));
                let (group, mark) = (&inventory.machines[&machine.listed_by], machine.mark.to_string());
                self.held_lock.give_up(host.map(Host::id), self.fleet.delete(group, machine.name.as_str(), &mark)).await
            }
        }
    }

    async fn create(&self, name: &HostName, mark: &Mark) -> Result<()> {
        let group = &self.project.inventory.machines[&mark.group];
        let Err(error) = self.fleet.create(group, name.as_str(), &mark.to_string()).await else { return Ok(()) };
        // Another run, or what a killed one left running, may have just made it, with a mark from its own plan.
        let listed = self.fleet.relist(self.project).await;
        match listed.ok().and_then(|mut listed| listed.inventory.made.remove(name)) {
            Some(made) if made.mark != *mark => self.fleet.create(group, name.as_str(), &made.mark.to_string()).await,
            _ => Err(error),
        }
    }

    async fn await_start(
        &self,
        mut waiting: BTreeSet<HostName>,
        timeout: Duration,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let deadline = Deadline::new(timeout).until(interrupt);
        let (mut refusing, mut failed_listings) = (BTreeMap::new(), 0);
        loop {
            let answers = match self.ask_machines(&waiting).await {
                Ok(answers) => answers,
                Err(_) if failed_listings < FAILED_LISTINGS && deadline.again().await => {
                    failed_listings += 1;
                    continue;
                }
                Err(error) => return Err(error),
            };
            let (mut last_seen, mut pause) = (Vec::new(), Duration::ZERO);
            failed_listings = 0;
            for (name, answer) in answers {
                let help = format!("mend it and run the command again, or {}", remedy(&name));
                match answer {
                    Ok(FirstBoot::Done) => drop(waiting.remove(&name)),
                    Ok(FirstBoot::Running) => last_seen.push(format!("{name}: cloud-init has not finished")),
                    Ok(FirstBoot::Failed(report)) => {
                        return Err(Error::failed("cloud-init has failed").at(name).evidence(report).help(help));
                    }
                    Err(error) if error.kind == Kind::Unreachable => last_seen.push(error.at(name).message),
                    Err(error) => {
                        let since = *refusing.entry(name.clone()).or_insert_with(Instant::now);
                        if error.code == Code::HostKey || error.kind == Kind::Input || since.elapsed() >= REFUSING {
                            return Err(error.at(name));
                        }
                        last_seen.push(error.at(name).message);
                        pause = AFTER_REFUSAL;
                    }
                }
            }
            let Some(first) = waiting.first() else { return Ok(()) };
            if !deadline.again().await {
                let help = format!("run the command again to wait longer, or {}", remedy(first));
                return Err(deadline.exhausted().evidence(last_seen.join("\n")).help(help));
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Lists the machines, and asks each of these how far it has started.
    async fn ask_machines(&self, names: &BTreeSet<HostName>) -> Result<Vec<(HostName, Result<FirstBoot>)>> {
        let listed = self.fleet.relist(self.project).await?.inventory;
        let mut hosts = listed.hosts.clone();
        hosts.retain(|host| host.name.as_ref().is_some_and(|name| names.contains(name)));
        let ids = BTreeMap::from_iter(hosts.iter().map(|host| (host.name.clone(), host.id())));
        let again = hosts.iter().map(Host::id).collect();
        let fleet = self.fleet.dial(&Inventory { hosts, ..listed }, &again).await;
        let ask = async |name: &HostName| match ids.get(&Some(name.clone())) {
            Some(id) => (name.clone(), fleet.first_boot(*id).await),
            None => (name.clone(), Err(Error::unreachable("its provider does not list it with its mark"))),
        };
        Ok(join_all(names.iter().map(ask)).await)
    }
}
