//! A simulated `Fleet`: a stand-in for hosts, systemd, etcd and the API, for tests on tokio's paused clock. It answers
//! only what it is asked, and panics at any action that costs the quorum or the API, or exceeds a budget.

mod accounts;
mod actions;
mod cloud;
mod dns;
mod etcd;
mod files;
mod helm;
mod hooks;
mod machine;
mod margins;
mod objects;
mod pods;
mod process;
mod replica;
mod space;
mod static_pods;
mod systemd;
mod vip;
mod world;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

pub use cloud::{Call, Instance};
pub use machine::{File, Machine};
pub use margins::Breach;
use margins::Margins;
pub use process::{CRASHES, DIES_LATER, HANGS};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::Instant;
pub use vip::{VRRP, YIELD};
pub use world::{World, twin};

use super::fleet::{Claim, Offer, Pulled, no_address, overtaken};
use super::helm::{HelmJob, HelmState};
use super::network_check::{CheckAnswer, CheckStep};
use super::proof::ProofStep;
use super::{ClusterReader, HostReader, Transfers, Writer};
use crate::error::{Error, Result};
use crate::inventory::{HostId, Inventory};
use crate::names::{Blob, Digest};
use crate::plan::{Action, ApiAction, Applying, HelmAction, HookRun, HostAction, Install, Log, RestoreSource};
use crate::probe::cluster::{Api, ClusterState, Question};
use crate::probe::health::{Check, Health, HealthRequest};
use crate::probe::objects::{KINDS, ObjectName, Objects};
use crate::probe::search::Search;
use crate::probe::workloads::{Wanted, Workloads};
use crate::probe::{HostState, Lease, Request};
use crate::render::chart::Chart;

/// How long each action takes. It is not zero, so that the turns of a run interleave.
const MOMENT: Duration = Duration::from_millis(10);

/// How long a lease lasts without being renewed, as in probe/read.sh.
const LEASE_LIFE: Duration = Duration::from_secs(60);

/// An action that has just been done.
pub struct Done {
    pub hostname: String,
    /// Its line in the world's log.
    pub line: String,
    pub breaches: Vec<Breach>,
}

type Witness<'a> = Rc<dyn Fn(&mut World, Done) + 'a>;

/// One command's connections to a world.
pub struct Simulated<'a> {
    world: Rc<RefCell<&'a mut World>>,
    inventory: Inventory,
    /// Told of each action. With none, an action that breaks a promise panics.
    witness: Option<Witness<'a>>,
    command: Rc<Command>,
}

/// What all the connections of one command share.
struct Command {
    /// How many more actions run before the kill.
    left: Cell<usize>,
    killed: Notify,
    /// The id of the lease that this command took last.
    lease: RefCell<String>,
}

impl<'a> Simulated<'a> {
    pub fn connect(world: &'a mut World, inventory: &Inventory) -> Self {
        Self::new(Rc::new(RefCell::new(world)), inventory, None)
    }

    /// New connections to the same world, with the same witness.
    pub fn reconnect(&self, inventory: &Inventory) -> Self {
        Self::new(Rc::clone(&self.world), inventory, self.witness.clone())
    }

    pub fn with_witness(self, witness: impl Fn(&mut World, Done) + 'a) -> Self {
        Self { witness: Some(Rc::new(witness)), ..self }
    }

    fn new(world: Rc<RefCell<&'a mut World>>, inventory: &Inventory, witness: Option<Witness<'a>>) -> Self {
        world.borrow_mut().provide(inventory);
        let (left, killed, lease) = (Cell::new(usize::MAX), Notify::new(), RefCell::default());
        Self { world, inventory: inventory.clone(), witness, command: Rc::new(Command { left, killed, lease }) }
    }

    /// For a test that looks at the world, or changes it, while a command runs.
    pub fn meanwhile<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        act(&mut self.world.borrow_mut())
    }

    /// Ends this command's leases, as real hosts do when a killed command's connections close.
    fn hang_up(&self) {
        let mut world = self.world.borrow_mut();
        let leases = world.machines.values_mut().filter_map(|machine| machine.lease.as_mut());
        leases.filter(|lease| lease.id == *self.command.lease.borrow()).for_each(|lease| lease.live = false);
    }

    /// Drops `run` once it has done this many actions, as a kill would. Returns its result, or None if it was killed.
    pub async fn kill_after<T>(&self, actions: usize, run: impl Future<Output = T>) -> Option<T> {
        self.command.left.set(actions);
        tokio::select! {
            biased;
            () = self.command.killed.notified() => {
                self.hang_up();
                None
            }
            outcome = run => Some(outcome),
        }
    }

    /// A switch for the witness, which makes the action that it is being told of the last before `kill_after` kills.
    pub fn kill_switch(&self) -> impl Fn() + use<> {
        let command = Rc::clone(&self.command);
        move || command.left.set(1)
    }

    fn reach(&self, host: HostId) -> Result<(RefMut<'_, &'a mut World>, &str)> {
        let (mut world, address) = (self.world.borrow_mut(), &self.inventory.host(host).address);
        let made = self.inventory.host(host).machine.as_ref();
        world.catch_up();
        match world.machines.get(address).ok_or_else(no_address)? {
            _ if world.is_starting(address) => Err(Error::unreachable("connection refused")),
            Machine { on: false, .. } => Err(Error::unreachable("no route to host")),
            // A list that has grown old may give the address of a machine that has gone.
            Machine { facts, .. } if made.is_some_and(|made| made.name.as_str() != facts.hostname) => {
                Err(Error::failed("its host key has changed").help("run the command again"))
            }
            Machine { sshd_down: true, .. } => Err(Error::unreachable("connection refused")),
            _ => Ok((world, address)),
        }
    }

    async fn act(
        &self,
        host: HostId,
        action: Action,
        apply: impl FnOnce(&mut World, &str) -> Result<()>,
    ) -> Result<()> {
        self.count(|| self.act_now(host, &action, apply)).await
    }

    /// Does an action that takes a moment.
    async fn count(&self, act: impl FnOnce() -> Result<()>) -> Result<()> {
        tokio::time::sleep(MOMENT).await;
        self.unless_killed(act).await
    }

    /// Does one action and counts it. Never returns once the run has been killed.
    async fn unless_killed(&self, act: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.command.left.get() == 0 {
            return std::future::pending().await;
        }
        let outcome = act();
        self.command.left.set(self.command.left.get() - 1);
        if self.command.left.get() == 0 {
            self.command.killed.notify_one();
            return std::future::pending().await;
        }
        outcome
    }

    async fn keep(&self, host: HostId, blob: &Blob, label: &str, text: String) -> Result<()> {
        assert_eq!(Digest::of(&text), blob.digest);
        self.act(host, Action::Stage { blob: blob.clone(), label: label.to_owned() }, |world, address| {
            world.at(address).store.insert(blob.digest.clone(), text);
            Ok(())
        })
        .await
    }

    fn act_now(&self, host: HostId, action: &Action, apply: impl FnOnce(&mut World, &str) -> Result<()>) -> Result<()> {
        let (mut world, address) = self.reach(host)?;
        world.machines[address].check_lease(&self.command.lease.borrow())?;
        let (before, hostname) =
            (Margins::of(&world, &self.inventory, address), world.at(address).facts.hostname.clone());
        apply(&mut world, address)?;
        world.float();
        let (verb, target) = action.describe();
        let line = format!(
            "{}: {verb} {target}",
            if matches!(action, Action::Api(_) | Action::Helm(_)) { "api" } else { &hostname }
        );
        let breaches = before.breaches(&mut world, &self.inventory, address, Some(action));
        world.log.push(line.clone());
        let Some(witness) = &self.witness else {
            assert!(breaches.is_empty(), "after `{line}`: {breaches:?}");
            return Ok(());
        };
        // If the witness takes the host away, the action has been done and its answer is lost.
        let answered = |world: &World| world.machines[address].on && !world.machines[address].sshd_down;
        let had_answer = answered(&world);
        witness(&mut world, Done { hostname, line, breaches });
        if had_answer && !answered(&world) { Err(Error::unreachable("the connection broke")) } else { Ok(()) }
    }
}

impl HostReader for Simulated<'_> {
    async fn probe(&self, host: HostId, request: &Request) -> Result<HostState> {
        let (world, address) = self.reach(host)?;
        let machine = &world.machines[address];
        let mut state = machine.probe(request, world.health(machine, &request.health))?;
        let sent = state.blocks.keys().filter(|(path, _)| path == "/etc/hosts").count();
        world.blocks_sent.set(world.blocks_sent.get() + sent);
        if request.etcd {
            state.etcd = world.etcd_view(address);
            state.etcd.lost_backups = world.machines[address].lost_backups();
        }
        Ok(state)
    }

    async fn health(&self, host: HostId, question: &HealthRequest) -> Result<Health> {
        let (world, address) = self.reach(host)?;
        Ok(world.health(&world.machines[address], question))
    }

    async fn journal(&self, host: HostId, unit: &str) -> Result<String> {
        let (world, address) = self.reach(host)?;
        Ok(world.machines[address].process(unit).map(|process| process.journal.clone()).unwrap_or_default())
    }
}

impl ClusterReader for Simulated<'_> {
    async fn observe(&self, master: HostId, question: &Question) -> Result<ClusterState> {
        let (mut world, address) = self.reach(master)?;
        let releases = question.releases.then(|| world.through(address, |world| world.releases()));
        let machine = &world.machines[address];
        let mut api = Api { releases, ..world.api_of(machine).clone() };
        if world.faults.unreadable_kind.as_ref().is_some_and(|kind| question.more_kinds.contains(kind)) {
            api.around.unread.clone_from(&question.more_kinds);
        }
        let mut objects = std::mem::take(&mut api.objects);
        let is_listed = |kind: &String| KINDS.contains(&kind.as_str()) || question.more_kinds.contains(kind);
        objects.retain(|name, it| is_listed(&name.kind) && !api.around.unread.contains(&name.kind) && it.is_own());
        api.add(objects);
        Ok(ClusterState {
            etcd: world.passes(machine, &Check::Etcd).then(|| world.members_seen_from(address)),
            api: (world.serves_api(machine) && !world.faults.unobservant.contains(&machine.facts.hostname))
                .then_some(api),
            alarms: world.faults.etcd_alarms.clone(),
            master: None,
        })
    }

    async fn objects(&self, master: HostId, kinds: &BTreeSet<String>) -> Result<Objects> {
        let (mut world, address) = self.reach(master)?;
        world.need_kubectl(address)?;
        world.through(address, |world| world.own_objects(kinds))
    }

    async fn search(&self, master: HostId, search: &Search) -> Result<Objects> {
        let (mut world, address) = self.reach(master)?;
        world.need_kubectl(address)?;
        world.through(address, |world| world.search(search))
    }

    async fn immutable(
        &self,
        master: HostId,
        objects: &[Value],
        _: bool,
        _: Applying,
    ) -> Result<BTreeMap<ObjectName, String>> {
        let (mut world, address) = self.reach(master)?;
        world.need_kubectl(address)?;
        let refused =
            |object| Some((ObjectName::of(object), world.through(address, |world| world.refusal_of(object))?));
        Ok(objects.iter().filter_map(refused).collect())
    }

    /// Of all the rules, only the one against the host's network is known here.
    async fn violations(&self, master: HostId, templates: &[Value]) -> Result<Vec<Option<String>>> {
        let verdict =
            |it: &Value| (it["spec"]["hostNetwork"] == true).then(|| "host namespaces (hostNetwork=true)".into());
        self.reach(master).map(|_| templates.iter().map(verdict).collect())
    }

    async fn render_chart(&self, master: HostId, chart: &Chart, _: bool) -> Result<Result<Vec<Value>, String>> {
        let (mut world, address) = self.reach(master)?;
        assert_ne!(world.helm_state(address), HelmState::Absent);
        world.need_kubectl(address).map(|()| world.render_chart(chart))
    }

    async fn helm_state(&self, master: HostId) -> Result<HelmState> {
        self.reach(master).map(|(world, address)| world.helm_state(address))
    }

    async fn workloads(&self, master: HostId, wanted: Wanted<'_>) -> Result<Workloads> {
        let (world, address) = self.reach(master)?;
        let mut workloads = world.workloads.clone();
        workloads.pods.retain(|pod| match wanted {
            Wanted::PodsOn(nodes) | Wanted::PodsOnMany(nodes) => nodes.contains(&pod.node.as_str()),
            Wanted::AllPodsOn(node) => pod.node == node,
            Wanted::Volumes => false,
        });
        world.need_kubectl(address).map(|()| workloads)
    }

    async fn explain(&self, master: HostId, name: &ObjectName, log: Log) -> Result<String> {
        drop(self.reach(master)?);
        Ok(format!("event: about {}\n{}", name.kind, if log == Log::Shown { "log: of its pod" } else { "" }))
    }
}

impl Transfers for Simulated<'_> {
    async fn stage(
        &self,
        host: HostId,
        file: &Path,
        blob: &Blob,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<()> {
        let text = std::fs::read_to_string(file).unwrap();
        progress(blob.size);
        self.keep(host, blob, file.file_name().unwrap().to_str().unwrap(), text).await?;
        self.world.borrow_mut().uploaded += blob.size;
        Ok(())
    }

    async fn share(&self, host: HostId, offer: Option<&Offer<'_>>) -> Result<()> {
        let (mut world, address) = self.reach(host)?;
        world.machines[address].check_lease(&self.command.lease.borrow())?;
        world.at(address).share = offer.map(|offer| (offer.peers.clone(), offer.digests.clone()));
        Ok(())
    }

    async fn pull(&self, host: HostId, own: IpAddr, peer: SocketAddr, blob: &Blob) -> Result<Pulled> {
        let served = {
            let (world, address) = self.reach(host)?;
            if !world.machines[address].commands.contains("curl") {
                return Ok(Pulled::Unable);
            }
            world.machines[&peer.ip().to_string()].serve(own, peer.port(), &blob.digest)
        };
        match served {
            Some(text) => self.keep(host, blob, "from a peer", text).await.map(|()| Pulled::Whole),
            None => Ok(Pulled::Failed("no answer".to_owned())),
        }
    }

    async fn upload(&self, master: HostId, restore: &RestoreSource) -> Result<()> {
        self.act(master, Action::Upload(Box::new(restore.clone())), |world, address| {
            world.receive_snapshot(address, restore)
        })
        .await
    }

    async fn download(&self, host: HostId, path: &str, piece: u64) -> Result<Vec<u8>> {
        let (world, address) = self.reach(host)?;
        Ok(etcd::piece_of_snapshot(&world.machines[address].files[path].text, piece))
    }
}

impl Writer for Simulated<'_> {
    async fn lease(&self, host: HostId, claim: Claim<'_>) -> Result<()> {
        if let Claim::Take { run, .. } = claim {
            self.command.lease.replace(run.id.clone());
        }
        let (mut world, address) = self.reach(host)?;
        let machine = world.at(address);
        let found = machine.lease.as_ref().map(|lease| lease.id.as_str());
        machine.lease = match claim {
            Claim::Take { run, seen } if found == seen || found == Some(&run.id) => Some(run.clone()),
            Claim::Take { .. } => return Err(overtaken(machine.lease.as_ref())),
            Claim::Renew(run) | Claim::Release(run) => {
                machine.check_lease(&run.id)?;
                Some(Lease { live: matches!(claim, Claim::Renew(_)), ..run.clone() })
            }
            Claim::Break => {
                found.map(|id| Lease { id: format!("broken-{id}"), holder: "kpush unlock".to_owned(), live: false })
            }
        };
        if let Claim::Take { run, .. } | Claim::Renew(run) = claim {
            machine.lease_expires = Some((run.id.clone(), Instant::now() + LEASE_LIFE));
        }
        Ok(())
    }

    async fn lease_and_log(&self, master: HostId, claim: Claim<'_>, lines: &str) -> Result<Vec<u8>> {
        if !matches!(claim, Claim::Take { .. }) {
            self.log(master, lines).await?;
            return self.lease(master, claim).await.map(|()| Vec::new());
        }
        self.lease(master, claim).await?;
        let (mut world, address) = self.reach(master)?;
        world.at(address).add_runs(lines);
        Ok(world.at(address).runs.clone())
    }

    async fn log(&self, master: HostId, lines: &str) -> Result<()> {
        let (mut world, address) = self.reach(master)?;
        let machine = world.at(address);
        if machine.has_state_folder {
            machine.add_runs(lines)
        } else {
            machine.runs.clear()
        }
        Ok(())
    }

    fn login(&self, host: HostId) -> Option<String> {
        Some(self.inventory.host(host).ssh.user.clone().unwrap_or_else(|| "root".to_owned()))
    }

    async fn change(&self, host: HostId, actions: &[&HostAction]) -> Result<(), (usize, Error)> {
        for (place, action) in actions.iter().enumerate() {
            let done = self.act(host, (*action).clone().into(), |world, address| world.change(address, action));
            done.await.map_err(|error| (place, error))?;
        }
        Ok(())
    }

    async fn call(&self, master: HostId, action: &ApiAction) -> Result<()> {
        self.act(master, action.clone().into(), |world, address| world.call(address, action)).await
    }

    async fn call_unlocked(&self, master: HostId, action: &ApiAction) -> Result<()> {
        let (mut world, address) = self.reach(master)?;
        world.call(address, action)
    }

    async fn host_hook(&self, host: HostId, _: &str, run: &HookRun) -> Result<()> {
        self.act(host, Action::Hook(Box::new(run.clone())), |world, _| world.run_hook(run)).await
    }

    async fn local_hook(&self, _: &[String], run: &HookRun, _: &Path) -> Result<()> {
        self.act_locally(run).await
    }

    async fn start_helm(&self, master: HostId, id: &str, job: &HelmJob<'_>) -> Result<()> {
        let action = match *job {
            HelmJob::Uninstall { release, timeout } => HelmAction::Uninstall { release: release.clone(), timeout },
            HelmJob::Install { install, history, .. } => {
                HelmAction::Install(Box::new(Install { history: history.clone(), ..install.clone() }))
            }
        };
        self.act(master, Action::Helm(action), |world, address| world.run_helm(address, id, job)).await
    }

    /// Proofs need real programs, so none passes here.
    async fn prove(&self, _: HostId, _: &str, _: ProofStep<'_>) -> Result<String> {
        Err(Error::failed("the simulator runs no add-on"))
    }

    async fn network_check(&self, master: HostId, _: &str, ask: CheckStep<'_>) -> Result<CheckAnswer> {
        let (mut world, address) = self.reach(master)?;
        world.need_kubectl(address).map(|()| world.network_check(ask))
    }
}
