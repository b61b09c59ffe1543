//! What each action does to the simulated world. It must behave as write.sh and kubectl.rs do, refusals included.

use super::process::version_of;
use super::{File, Machine, World};
use crate::error::{Error, Result};
use crate::names::{Digest, HostName};
use crate::plan::{ApiAction, HostAction, Verb, node_patch};
use crate::probe::cluster::{Cordon, Node};
use crate::probe::{ETCD_DATA_PATH, PackageManager, STAMPS_FOLDER, markers, to_stored};

fn require(condition: bool, otherwise: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::failed("exit status 1").evidence(otherwise)) }
}

/// What comes before the playbook's block, what is in it, and what comes after it.
fn around_block<'a>(text: &'a str, playbook: &str) -> Option<[&'a str; 3]> {
    let [begin, end] = markers(playbook).map(|line| line + "\n");
    let (before, rest) = text.split_once(&begin)?;
    rest.split_once(&end).map(|(inside, after)| [before, inside, after])
}

impl World {
    pub(super) fn change(&mut self, address: &str, action: &HostAction) -> Result<()> {
        let now = self.now;
        let machine = self.at(address);
        match action {
            HostAction::Packages { manager, names } => {
                require(machine.facts.package_manager == Some(*manager), "command not found")?;
                machine.packages.extend(names.iter().cloned());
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
            HostAction::Sysctl { key, value } => {
                require(!key.starts_with("net.bridge.") || machine.modules.contains("br_netfilter"), "no such key")?;
                machine.sysctls.insert(key.clone(), value.clone());
            }
            HostAction::SwapOff => machine.swap_on = false,
            HostAction::Preserve(paths) => {
                machine.originals.extend(paths.iter().map(|path| (path.clone(), machine.files[path].clone())));
            }
            HostAction::Keep { playbook, paths, afresh, units } => {
                units.iter().for_each(|unit| machine.note(unit));
                let kept = machine.kept.entry(playbook.clone()).or_default();
                kept.retain(|_, _| !afresh);
                for path in paths {
                    kept.entry(path.clone()).or_insert_with(|| machine.files.get(path).cloned());
                }
            }
            HostAction::Restore { playbook, blocks } => {
                for (path, file) in machine.kept.remove(playbook).into_iter().flatten() {
                    if !blocks.contains(&path) {
                        machine.put(&path, file);
                        continue;
                    }
                    let block = file.as_ref().and_then(|file| around_block(&file.text, playbook));
                    machine.put_block(&path, playbook, block.map(|[_, inside, _]| inside));
                    if file.is_none() && machine.files[&path].text.is_empty() {
                        machine.put(&path, None);
                    }
                }
            }
            HostAction::Stamp { playbook, stamp } => {
                let file = stamp.as_ref().map(|stamp| File::new(to_stored(stamp), 0o600));
                machine.put(&format!("{STAMPS_FOLDER}/{playbook}.json"), file);
                if stamp.as_ref().is_none_or(|stamp| !stamp.pending) {
                    machine.kept.remove(playbook);
                    if playbook == "kubelet" {
                        machine.has_served = stamp.is_some();
                    }
                }
            }
            HostAction::Record { path, content } => machine.put(path, Some(File::new(&*content.text, 0o600))),
            HostAction::Write { path, content, mode, owner, .. } => {
                machine.put(path, Some(File { text: content.text.to_string(), mode: *mode, owner: owner.clone() }));
            }
            HostAction::Block { path, playbook, content, .. } => {
                machine.put_block(path, playbook, content.as_ref().map(|content| &*content.text));
            }
            HostAction::Chmod { path, mode, owner } => {
                let file = machine.files.get_mut(path).unwrap();
                (file.mode, file.owner) = (*mode, owner.clone());
            }
            HostAction::Install { path, digest } => machine.put(path, Some(File::new(machine.stored(digest)?, 0o755))),
            HostAction::Verify { digest, version, .. } => {
                let said = version_of(&machine.stored(digest)?).to_owned();
                require(said == version.to_string(), &format!("it says that it is {said}"))?;
            }
            HostAction::Remove(path) => {
                let original = machine.originals.get(path).cloned();
                machine.put(path, original);
            }
            HostAction::Run(commands) => {
                for command in commands.split(" && ") {
                    match command.split(' ').collect::<Vec<_>>()[..] {
                        ["touch", path] => machine.write(path, ""),
                        ["systemctl", "stop", unit] => machine.stop(unit),
                        _ => require(false, "command not found")?,
                    }
                }
            }
            HostAction::DaemonReload | HostAction::LoadUnits(_) => {
                let texts: Vec<_> = machine.units.keys().map(|name| machine.unit_file(name)).collect();
                machine.units.values_mut().zip(texts).for_each(|(unit, text)| unit.loaded = text);
            }
            HostAction::LoadImage { store, digest, .. } => {
                machine.stored(digest)?;
                require(machine.process(&format!("{store}.service")).is_some(), "cannot connect to the daemon")?;
            }
            HostAction::Purge(_) => machine.stop("kubelet.service"),
            HostAction::Unit(Verb::Enable, unit) => machine.enable(unit)?,
            HostAction::Unit(Verb::Start | Verb::Restart, unit) => self.start(address, unit, now)?,
            HostAction::Unit(Verb::Reload, unit) => machine.reload(unit, now)?,
            HostAction::Unit(Verb::Stop, unit) => drop(machine.units.remove(unit)),
            HostAction::SetAsideEtcd => machine.put(ETCD_DATA_PATH, None),
            HostAction::Data(action) => self.change_data(address, action)?,
            HostAction::Space(action) => self.change_space(address, *action)?,
            HostAction::Halt => machine.stop("kube-apiserver.service"),
            HostAction::Wipe(remains) => machine.wipe(*remains),
            HostAction::GiveBack(verb, unit) => machine.give_back(*verb, unit, now)?,
            HostAction::Discard(digests) => machine.store.retain(|digest, _| !digests.contains(digest)),
            HostAction::Reboot => machine.shut_down(now),
        }
        Ok(())
    }

    pub(super) fn call(&mut self, address: &str, action: &ApiAction) -> Result<()> {
        self.need_api(address)?;
        match action {
            ApiAction::Apply { objects, .. } => objects.iter().for_each(|object| self.put_object(object)),
            ApiAction::DropKeys(name, keys) => {
                let data = self.api.objects.get_mut(name).unwrap().body["data"].as_object_mut();
                data.into_iter().for_each(|data| data.retain(|key, _| !keys.contains(key)));
            }
            ApiAction::DeleteNode(name) => drop(self.api.nodes.remove(name.as_str())),
            ApiAction::AddLearner { .. } | ApiAction::Promote { .. } | ApiAction::RemoveMember { .. } => {
                self.reconfigure(action)?
            }
            ApiAction::Prune(name, dependents) => self.delete_object(name, dependents),
            ApiAction::Node { name, wanted } => {
                let node = self.node(name)?;
                let Some(patch) = node_patch(node, wanted) else { return Ok(()) };
                for (key, value) in patch["metadata"]["labels"].as_object().unwrap() {
                    match value.as_str() {
                        Some(value) => node.labels.insert(key.clone(), value.to_owned()),
                        None => node.labels.remove(key),
                    };
                }
                (node.taints, node.owned) = (patch["spec"]["taints"].as_array().unwrap().clone(), wanted.clone());
            }
            ApiAction::Cordon(name) => drop(self.node(name)?.cordon.get_or_insert(Cordon::Kpush)),
            ApiAction::Uncordon(name) => drop(self.node(name)?.cordon.take_if(|cordon| *cordon == Cordon::Kpush)),
            ApiAction::Drain { node, override_budgets, .. } => {
                // kubectl cordons what it drains, and leaves no mark.
                self.node(node)?.cordon.get_or_insert(Cordon::Operator);
                let (pods, budgets) = (&mut self.workloads.pods, &self.workloads.budgets);
                let mut stuck = budgets.iter().filter(|budget| budget.is_stuck() && !override_budgets);
                if stuck.any(|budget| pods.iter().any(|p| p.node == node.as_str() && p.budgets.contains(&budget.name)))
                {
                    return Err(Error::unreachable("an eviction would violate a disruption budget"));
                }
                pods.retain(|pod| pod.node != node.as_str());
            }
        }
        Ok(())
    }

    fn node(&mut self, name: &HostName) -> Result<&mut Node> {
        self.api.nodes.get_mut(name.as_str()).ok_or_else(|| Error::unreachable(format!("nodes \"{name}\" not found")))
    }
}

impl Machine {
    fn put(&mut self, path: &str, file: Option<File>) {
        match file {
            Some(file) => self.files.insert(path.to_owned(), file),
            None => self.files.remove(path),
        };
    }

    fn put_block(&mut self, path: &str, playbook: &str, content: Option<&str>) {
        let [begin, end] = markers(playbook).map(|line| line + "\n");
        let old = self.files.get(path).map(|file| file.text.clone()).unwrap_or_default();
        let [before, _, after] = around_block(&old, playbook).unwrap_or([&old, "", ""]);
        let block = content.map(|text| format!("{begin}{text}{end}")).unwrap_or_default();
        self.write(path, format!("{before}{block}{after}"));
    }

    fn stored(&self, digest: &Digest) -> Result<String> {
        self.store.get(digest).cloned().ok_or_else(|| Error::failed("the store does not have it"))
    }
}
