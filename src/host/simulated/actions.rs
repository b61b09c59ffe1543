//! What each action does to the simulated world. It must behave as write.sh and kubectl.rs do, refusals included.
//! `contract_tests` compares the actions on hosts with a real host.

use tokio::time::Instant;

use super::accounts::LINK;
use super::process::version_of;
use super::{File, Machine, World};
use crate::components::versions::core_of;
use crate::error::{Error, Result};
use crate::inventory::overlay;
use crate::names::{Digest, HostName};
use crate::plan::{ApiAction, Applying, DataAction, HostAction, Remains, Verb, node_patch};
use crate::playbook::pods;
use crate::probe::cluster::{Cordon, HookMark, Node};
use crate::probe::health::Check;
use crate::probe::releases::HELM_MANAGER;
use crate::probe::search::FIELD_MANAGER;
use crate::probe::{PackageManager, Route, STAMPS_FOLDER, to_stored};

const MEMBER: &str = "/var/lib/etcd/member/";
/// The folders of /proc/sys. The simulator takes any key in them to exist.
const SYSCTL_FOLDERS: [&str; 8] = ["abi", "debug", "dev", "fs", "kernel", "net", "user", "vm"];

pub(super) fn require(condition: bool, otherwise: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::failed("exit status 1").evidence(otherwise)) }
}

fn relabel(node: &mut Node, patch: &serde_json::Value) {
    for (key, value) in patch["metadata"]["labels"].as_object().unwrap() {
        match value.as_str() {
            Some(value) => node.labels.insert(key.clone(), value.to_owned()),
            None => node.labels.remove(key),
        };
    }
}

impl World {
    pub(super) fn change(&mut self, address: &str, action: &HostAction) -> Result<()> {
        let now = self.now;
        let machine = self.at(address);
        machine.has_state_folder = !matches!(action, HostAction::Wipe(Remains::State));
        match action {
            HostAction::Packages { manager, names } => {
                require(machine.facts.package_manager == Some(*manager), "command not found")?;
                let versioned = names.iter().map(|name| name.split_once('=').unwrap_or((name, "1.0")));
                machine.packages.extend(versioned.map(|(name, it)| (name.to_owned(), it.replace('*', "0"))));
                if names.iter().any(|name| name == "docker.io" || name == "/usr/bin/dockerd") {
                    machine.write("/lib/systemd/system/docker.service", "ExecStart=/usr/bin/dockerd\n");
                    // Debian starts what it installs.
                    if *manager == PackageManager::Apt {
                        machine.load("docker.service")?.enabled = true;
                        machine.start("docker.service", now)?;
                    }
                }
            }
            HostAction::Module(name) => drop(machine.modules.insert(name.clone())),
            HostAction::Sysctl { key, value } => machine.set_sysctl(key, value)?,
            HostAction::SwapOff => machine.swap_on = false,
            HostAction::Preserve(paths) => {
                for path in paths {
                    machine.originals.remove(path);
                    machine.originals.insert(path.clone(), machine.existing(path)?);
                }
            }
            HostAction::Archive { to, paths } => {
                let is_chosen =
                    |path: &&String| paths.iter().any(|it| *path == it || path.starts_with(&format!("{it}/")));
                let listing = String::from_iter(machine.files.keys().filter(is_chosen).map(|path| format!("{path}\n")));
                machine.put(to, machine.get(to)?.or(Some(File::new(listing, 0o600))))?;
            }
            HostAction::Keep { playbook, paths, afresh, units } => {
                units.iter().for_each(|unit| machine.note(unit, now));
                machine.kept.entry(playbook.clone()).or_default().retain(|_, _| !afresh);
                for path in paths {
                    let file = machine.get(path)?;
                    machine.kept.entry(playbook.clone()).or_default().entry(path.clone()).or_insert(file);
                }
            }
            HostAction::Restore { playbook, blocks } => {
                for (path, file) in machine.kept.get(playbook).cloned().into_iter().flatten() {
                    match blocks.contains(&path) {
                        true => machine.restore_block(&path, playbook, file.as_ref())?,
                        false => machine.put(&path, file)?,
                    }
                }
                machine.kept.remove(playbook);
            }
            HostAction::Stamp { playbook, stamp } => {
                let file = stamp.as_ref().map(|stamp| File::new(to_stored(stamp.as_ref()), 0o600));
                machine.put(&format!("{STAMPS_FOLDER}/{playbook}.json"), file)?;
                if stamp.as_ref().is_none_or(|stamp| !stamp.pending) {
                    machine.kept.remove(playbook);
                    if playbook == "kubelet" {
                        machine.has_served = stamp.is_some();
                    }
                }
            }
            HostAction::Record { path, content } => machine.put(path, Some(File::new(&*content.text, 0o600)))?,
            HostAction::Write { path, content, mode, owner, .. } => {
                machine.put(path, Some(File { text: content.text.to_string(), mode: *mode, owner: owner.clone() }))?;
            }
            HostAction::Block { path, playbook, content, .. } => {
                machine.put_block(path, playbook, content.as_ref().map(|content| &*content.text))?;
            }
            HostAction::Chmod { path, mode, owner } => {
                machine.put(path, Some(File { mode: *mode, owner: owner.clone(), ..machine.existing(path)? }))?;
            }
            HostAction::Install { path, digest } => {
                machine.put(path, Some(File::new(machine.stored(digest)?, 0o755)))?
            }
            HostAction::Verify { digest, version, .. } => {
                // A program that reports no version passes.
                let said = version_of(&machine.stored(digest)?).parse().map(|said| core_of(&said));
                if let Some(said) = said.ok().filter(|said| said != "0.0.0") {
                    require(said == core_of(version), &format!("it says that it is {said}"))?;
                }
            }
            HostAction::Remove(path) => machine.give_up(path)?,
            HostAction::Run(shell) => {
                let outcome = shell.command.split(" && ").try_for_each(|command| machine.run(command));
                outcome.or_else(|error| if shell.may_fail { Ok(()) } else { Err(error) })?;
            }
            HostAction::User { name, account, leave, new } => machine.put_user(name, account, leave, *new)?,
            HostAction::DropUser { name, .. } => machine.drop_user(name),
            HostAction::Directory(path, permissions) => machine.put_directory(path, permissions)?,
            HostAction::DropDirectory(path) => machine.drop_directory(path),
            HostAction::Link { path, target } => machine.put(path, Some(File::new(target, LINK)))?,
            HostAction::Delete(path) => machine.put(path, None)?,
            HostAction::DaemonReload => machine.daemon_reload(),
            HostAction::LoadUnits(units) => machine.load_units(units),
            HostAction::LoadImage { store, digest, .. } => {
                machine.stored(digest)?;
                require(machine.process(&format!("{store}.service")).is_some(), "cannot connect to the daemon")?;
            }
            HostAction::DropServiceRules => {
                require(machine.process("kube-proxy.service").is_none(), "kube-proxy has written them again")?
            }
            HostAction::Purge(daemon) => machine.purge(daemon, now),
            HostAction::Pull(image) => self.pull(address, image)?,
            HostAction::Unit(verb, unit) if let Some(component) = pods::component_of(unit) => match verb {
                Verb::Enable => {}
                Verb::Start | Verb::Restart | Verb::Reload => self.start_pod(address, component)?,
                Verb::Stop => machine.stop_pod(component),
            },
            HostAction::Unit(Verb::Enable, unit) => machine.enable(unit)?,
            HostAction::Unit(Verb::Start | Verb::Restart, unit) => {
                self.start(address, unit, now)?;
                let failed = self.at(address).process(unit).is_some_and(|process| process.fails_to_start());
                require(!failed, &format!("Job for {unit} failed."))?;
            }
            HostAction::Unit(Verb::Reload, unit) => machine.reload(unit, now)?,
            HostAction::Unit(Verb::Stop, unit) => machine.retire(unit),
            HostAction::SetAsideEtcd => machine.remove_all(&[MEMBER]),
            HostAction::Data(action) => {
                machine.check_data(action)?;
                self.change_data(address, action)?;
                if matches!(action, DataAction::Supersede) {
                    self.at(address).remove_all(&[MEMBER]);
                }
            }
            HostAction::HandOver(_) => machine.yields_until = Some(now + super::YIELD),
            HostAction::StandBy(_) => machine.yields_until = None,
            HostAction::Halt => {
                machine.halt("kube-apiserver.service");
                if machine.files.contains_key(&pods::source_path("kube-apiserver")) {
                    machine.stop_pod("kube-apiserver");
                }
            }
            HostAction::Wipe(remains) => machine.wipe(*remains)?,
            HostAction::Space(action) => self.change_space(address, *action)?,
            HostAction::GiveBack(verb, unit) => machine.give_back(*verb, unit, now)?,
            HostAction::Discard(digests) => machine.store.retain(|digest, _| !digests.contains(digest)),
            HostAction::Reboot => machine.shut_down(now),
        }
        Ok(())
    }

    pub(super) fn call(&mut self, address: &str, action: &ApiAction) -> Result<()> {
        let changes_members = matches!(
            action,
            ApiAction::AddLearner { .. }
                | ApiAction::Promote { .. }
                | ApiAction::ReaddressMember { .. }
                | ApiAction::RemoveMember { .. }
        );
        if !changes_members {
            self.need_api(address)?;
        } else if !self.passes(&self.machines[address], &Check::Etcd) {
            return Err(Error::unreachable("context deadline exceeded"));
        }
        if changes_members && self.is_fork(&self.machines[address]) {
            self.adopt_fork(address);
        }
        self.through(address, |world| world.change_api(action))
    }

    fn change_api(&mut self, action: &ApiAction) -> Result<()> {
        match action {
            ApiAction::Apply { .. } if !self.faults.failed_applies.is_empty() => return self.faults.fail_apply(),
            ApiAction::Apply { objects, how, .. } => {
                for object in objects {
                    self.refusal_of(object).map_or(Ok(()), |why| require(false, &why))?;
                    self.apply_object(object, if *how == Applying::AsHelm { HELM_MANAGER } else { FIELD_MANAGER });
                }
            }
            ApiAction::Patch(name, patch) if name.kind == "Node" => {
                relabel(self.node(&name.name.parse().unwrap())?, patch);
            }
            ApiAction::Patch(name, patch) => overlay(&mut self.api.objects.get_mut(name).unwrap().body, patch.clone()),
            ApiAction::DropKeys(name, keys) => {
                let data = self.api.objects.get_mut(name).unwrap().body["data"].as_object_mut();
                data.into_iter().for_each(|data| data.retain(|key, _| !keys.contains(key)));
            }
            ApiAction::RewriteSecrets { .. } if !self.faults.failed_applies.is_empty() => {
                return self.faults.fail_apply();
            }
            ApiAction::RewriteSecrets { prefix } => self.secret_prefixes = [prefix.clone()].into(),
            ApiAction::Evict { pod, .. } => self.evict(pod)?,
            ApiAction::Unbind { revoked, .. } => {
                for credential in revoked.still_bound(&self.api.objects) {
                    self.api.objects.remove(&credential.object_name());
                }
            }
            ApiAction::DeleteNode(name) => drop(self.api.nodes.remove(name.as_str())),
            ApiAction::RestartPod { node, .. } => drop(self.node(node)?),
            ApiAction::AddLearner { .. }
            | ApiAction::Promote { .. }
            | ApiAction::ReaddressMember { .. }
            | ApiAction::RemoveMember { .. } => self.reconfigure(action)?,
            ApiAction::Prune(name, dependents) => self.delete_object(name, dependents),
            ApiAction::Node { name, wanted } => {
                let node = self.node(name)?;
                let Some(patch) = node_patch(node, wanted) else { return Ok(()) };
                relabel(node, &patch);
                (node.taints, node.owned) = (patch["spec"]["taints"].as_array().unwrap().clone(), wanted.clone());
            }
            ApiAction::Cordon(name) => drop(self.node(name)?.cordon.get_or_insert(Cordon::Kpush)),
            ApiAction::Uncordon(name) => drop(self.node(name)?.cordon.take_if(|cordon| *cordon == Cordon::Kpush)),
            ApiAction::OweHooks(name) => self.node(name)?.hooks.iter_mut().for_each(|mark| mark.ready = false),
            ApiAction::MarkHooks { node, pool } => {
                self.node(node)?.hooks = Some(HookMark { pool: pool.clone(), ready: true })
            }
            ApiAction::Drain { node, override_budgets, .. } => {
                // kubectl cordons what it drains, and leaves no mark.
                self.node(node)?.cordon.get_or_insert(Cordon::Operator);
                let (pods, budgets) = (&mut self.workloads.pods, &self.workloads.budgets);
                let mut stuck = budgets.iter().filter(|budget| budget.is_stuck() && !override_budgets);
                if stuck.any(|budget| pods.iter().any(|p| p.node == node.as_str() && p.budgets.contains(&budget.name)))
                {
                    return Err(Error::unreachable("an eviction would violate a disruption budget"));
                }
                pods.retain(|pod| pod.node != node.as_str() || !pod.finalizers.is_empty());
                if pods.iter().any(|pod| pod.node == node.as_str()) {
                    return Err(Error::unreachable("global timeout reached"));
                }
            }
        }
        Ok(())
    }

    fn node(&mut self, name: &HostName) -> Result<&mut Node> {
        self.api.nodes.get_mut(name.as_str()).ok_or_else(|| Error::unreachable(format!("nodes \"{name}\" not found")))
    }
}

impl Machine {
    fn existing(&self, path: &str) -> Result<File> {
        self.get(path)?.ok_or_else(|| Error::failed("exit status 1").evidence("No such file or directory"))
    }

    fn set_sysctl(&mut self, key: &str, value: &str) -> Result<()> {
        require(key.split_once('.').is_some_and(|(folder, _)| SYSCTL_FOLDERS.contains(&folder)), "no such key")?;
        require(!key.starts_with("net.bridge.") || self.modules.contains("br_netfilter"), "no such key")?;
        let is_number = |text: &str| text.parse::<i128>().is_ok();
        require(is_number(value) || self.sysctls.get(key).is_none_or(|old| !is_number(old)), "Invalid argument")?;
        self.sysctls.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    /// Runs one of the few commands that tests use. Any other is not found.
    fn run(&mut self, command: &str) -> Result<()> {
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["touch", path] => self.put(path, self.get(path)?.or(Some(File::new("", 0o644))))?,
            ["cp", from, to] => self.put(to, self.get(from)?)?,
            // It stands in for a checker that prints the file that it refuses.
            ["refuse", path] => {
                let text = self.get(path)?.map(|file| file.text).unwrap_or_default();
                return Err(Error::failed("exit status 1").evidence(text));
            }
            ["systemctl", "stop", unit] => {
                require(self.process(unit).is_some() || self.unit_file(unit).is_some(), "Unit not loaded.")?;
                self.stop(unit);
            }
            ["systemctl", "mask", unit] => self.units.entry(unit.to_owned()).or_default().masked = true,
            ["ip", "route", "add", to, "via", via] | ["ip", "route", "add", to, "via", via, "dev", _] => {
                self.facts.routes.push(Route::new(to.parse().unwrap(), via.parse().ok()));
            }
            _ => require(false, "command not found")?,
        }
        Ok(())
    }

    /// Only the runtime's daemon can remove its containers, so a purge starts it. If that fails, there are none.
    fn purge(&mut self, daemon: &str, now: Instant) {
        self.stop("kubelet.service");
        if self.ensure_started(&format!("{daemon}.service"), now).is_ok() {
            self.remove_all(&["/var/lib/cni/networks/kpush/"]);
            self.units.retain(|unit, _| daemon != "containerd" || !pods::is_pod(unit));
        }
    }

    /// Fails as a host does if the action lacks what an earlier step should have left.
    fn check_data(&self, action: &DataAction) -> Result<()> {
        let needed = match action {
            DataAction::Adopt(_) | DataAction::Unpack { .. } => "/var/lib/etcd/restore/",
            DataAction::InstallData => "/var/lib/etcd/restore/data",
            _ => return Ok(()),
        };
        require(self.has_any(needed), &format!("{needed}: No such file or directory"))
    }

    fn stored(&self, digest: &Digest) -> Result<String> {
        self.store.get(digest).cloned().ok_or_else(|| Error::failed("the store does not have it"))
    }
}
