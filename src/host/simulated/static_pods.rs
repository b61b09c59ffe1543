//! A simulated host's static pods: what pods.sh does with them, and what a kubelet does with its folder of manifests.

use tokio::time::Instant;

use super::actions::require;
use super::process::Process;
use super::{File, Machine, World};
use crate::error::Result;
use crate::playbook::pods::{self, COMPONENTS, LIVE_FOLDER};
use crate::probe::health::UnitState;
use crate::probe::{ETCD_BOOTSTRAP_PATH, ETCD_DATA_PATH};

/// What a start adds to a manifest comes after this.
const MARK: &str = "# started ";
const FOUNDING: &str = "to found a cluster";

fn live_path(component: &str) -> String {
    format!("{LIVE_FOLDER}/{component}.yaml")
}

impl Machine {
    pub(super) fn live_manifest(&self, component: &str) -> Option<&str> {
        self.files.get(&live_path(component)).map(|file| file.text.as_str())
    }

    fn runs_static_pods(&self, now: Instant) -> bool {
        ["kubelet.service", "containerd.service"].iter().all(|it| self.process(it).is_some_and(|it| it.answers(now)))
    }

    /// The process that the live manifest gives. A stand-in image of etcd or the API server is as good or bad as the
    /// program that the host has of the same release.
    pub(super) fn pod_process(&self, component: &str, now: Instant) -> Option<Process> {
        let manifest = self.live_manifest(component)?;
        let program = match component {
            "etcd" | "kube-apiserver" => format!("/usr/local/libexec/kpush/{}", pods::artifact_of(component).1),
            _ => String::new(),
        };
        let mut process = Process::start(&format!("{manifest}{program}\n"), &self.files, now);
        process.unit_text = manifest.to_owned();
        Some(process)
    }

    fn publish(&mut self, component: &str, start: usize) -> Result<()> {
        let mut text = self.files.get(&pods::source_path(component)).map(|it| it.text.clone()).unwrap_or_default();
        require(!text.is_empty(), "its source is missing")?;
        if text.contains("KPUSH_START") {
            text += &format!("{MARK}{start}\n");
            let is_first = component == "etcd" && !self.files.contains_key(ETCD_DATA_PATH);
            if let Some(settings) = self.files.get(ETCD_BOOTSTRAP_PATH).filter(|_| is_first) {
                let aim = if settings.text.contains("STATE=new") { FOUNDING } else { "to join" };
                text += &format!("# with {ETCD_BOOTSTRAP_PATH} {aim}\n");
            }
        }
        self.files.insert(live_path(component), File::new(text, 0o600));
        Ok(())
    }

    /// Whether the machine's etcd runs on the settings that found a cluster.
    pub(super) fn is_founding(&self) -> bool {
        self.live_manifest("etcd").is_some_and(|manifest| manifest.contains(FOUNDING))
    }

    pub fn stop_pod(&mut self, component: &str) {
        self.files.remove(&live_path(component));
        self.units.remove(&pods::unit(component));
    }

    /// Makes `state`, which is that of the pod's process, say what show_pods would.
    pub(super) fn describe_pod(&self, component: &str, state: UnitState) -> UnitState {
        let (live, process) = (self.live_manifest(component), self.process(&pods::unit(component)));
        let source = self.files.get(&pods::source_path(component)).map(|file| file.text.as_str());
        let is_former = state.is_active() && process.map(|it| it.unit_text.as_str()) != live;
        let has_founded = component == "etcd" && self.is_founding() && self.files.contains_key(ETCD_DATA_PATH);
        let active = match live {
            _ if is_former => "reloading",
            None => "inactive",
            Some(_) if state.is_active() => "active",
            Some(_) => "activating",
        };
        UnitState {
            active: active.to_owned(),
            disabled: false,
            started: String::new(),
            image: live.and_then(pods::image_in).map(str::to_owned),
            stale: is_former || has_founded || live.is_some_and(|live| live.split(MARK).next() != source),
            ..state
        }
    }
}

impl World {
    pub(super) fn start_pod(&mut self, address: &str, component: &str) -> Result<()> {
        let (now, start, machine) = (self.now, self.log.len(), self.at(address));
        machine.publish(component, start)?;
        if machine.runs_static_pods(now) { self.start(address, &pods::unit(component), now) } else { Ok(()) }
    }

    pub(super) fn pull(&self, address: &str, image: &str) -> Result<()> {
        require(self.machines[address].process("containerd.service").is_some(), "cannot connect to the daemon")?;
        require(self.faults.missing_image.as_deref() != Some(image), &format!("{image} could not be pulled"))
    }

    /// Does what the machine's kubelet would have done by now. Without one, pods run on, and none starts.
    pub(super) fn sync_pods(&mut self, address: &str) {
        for component in COMPONENTS {
            let (now, unit, machine) = (self.now, pods::unit(component), self.at(address));
            let (live, process) = (machine.live_manifest(component), machine.process(&unit));
            if !machine.runs_static_pods(now) {
                if process.is_some_and(|process| !process.is_alive(now)) {
                    machine.stop(&unit);
                }
            } else if live.is_none() {
                machine.stop(&unit);
            } else if process.map(|process| process.unit_text.as_str()) != live {
                self.start(address, &unit, now).unwrap();
            }
        }
    }
}
