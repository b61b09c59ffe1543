//! A simulated host's systemd, and what units.sh does with it.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::Machine;
use super::actions::require;
use super::machine::UNIT_FOLDERS;
use super::process::{Process, is_shorthand};
use crate::error::{Error, Result};
use crate::plan::Verb;
use crate::playbook::pods;

#[derive(Clone, Default)]
pub struct Unit {
    pub enabled: bool,
    pub masked: bool,
    /// The unit file as systemd last read it.
    pub loaded: Option<String>,
    pub process: Option<Process>,
    /// Its last process failed or was killed, and nothing has reset that since.
    failed: bool,
}

impl Unit {
    /// Whether systemd holds on to what it read. It forgets any other unit, and reads its file again at the next use.
    fn is_held(&self) -> bool {
        self.enabled || self.failed || self.process.is_some()
    }
}

/// Whether a unit has no `[Install]`, so that it can be neither enabled nor disabled.
fn is_static(unit_text: &str) -> bool {
    !is_shorthand(unit_text) && !unit_text.contains("[Install]")
}

impl Machine {
    /// The unit's process. A component of the control plane goes by its service's name in either form.
    pub fn process(&self, unit: &str) -> Option<&Process> {
        self.own_process(unit).or_else(|| self.own_process(&pods::unit(unit.strip_suffix(".service")?)))
    }

    pub(super) fn own_process(&self, unit: &str) -> Option<&Process> {
        self.units.get(unit)?.process.as_ref().filter(|_| self.on)
    }

    pub(super) fn etcd_process(&mut self) -> &mut Process {
        let mut units = self.units.iter_mut().filter(|(name, _)| ["etcd.service", "etcd.pod"].contains(&name.as_str()));
        units.find_map(|(_, unit)| unit.process.as_mut()).unwrap()
    }

    pub fn unit_file(&self, unit: &str) -> Option<String> {
        UNIT_FOLDERS.iter().find_map(|folder| Some(self.files.get(&format!("{folder}/{unit}"))?.text.clone()))
    }

    /// The unit's ActiveState and SubState.
    pub(super) fn activity(&self, name: &str, now: Instant) -> (&'static str, &'static str) {
        match self.own_process(name) {
            Some(process) => process.activity(now),
            None if self.units.get(name).is_some_and(|unit| unit.failed) => ("failed", "failed"),
            None => ("inactive", "dead"),
        }
    }

    fn is_down(&self, name: &str, now: Instant) -> bool {
        matches!(self.activity(name, now).0, "inactive" | "failed")
    }

    pub fn is_masked(&self, name: &str) -> bool {
        self.units.get(name).is_some_and(|unit| unit.masked)
            || self.link_at(&format!("{}/{name}", UNIT_FOLDERS[0])) == Some("/dev/null")
    }

    pub(super) fn is_disabled(&self, name: &str) -> bool {
        let enabled = self.units.get(name).is_some_and(|unit| unit.enabled);
        self.is_masked(name) || self.unit_file(name).is_none_or(|text| !enabled && !is_static(&text))
    }

    /// The unit, read from its file unless systemd has it already.
    pub fn load(&mut self, name: &str) -> Result<&mut Unit> {
        require(!self.is_masked(name), &format!("Unit {name} is masked."))?;
        let held = self.units.get(name).filter(|unit| unit.is_held()).and_then(|unit| unit.loaded.clone());
        let text = held.or_else(|| self.unit_file(name));
        let text = text.ok_or_else(|| Error::failed(format!("Unit {name} not found.")))?;
        let unit = self.units.entry(name.to_owned()).or_default();
        unit.loaded = Some(text);
        Ok(unit)
    }

    pub(super) fn daemon_reload(&mut self) {
        let texts: Vec<_> = self.units.keys().map(|name| self.unit_file(name)).collect();
        self.units.values_mut().zip(texts).for_each(|(unit, text)| unit.loaded = text);
    }

    /// Reloads systemd only if it would not otherwise use these units' files in /etc.
    pub(super) fn load_units(&mut self, names: &BTreeSet<String>) {
        let is_current = |name: &String| {
            let held = self.units.get(name).filter(|unit| unit.is_held());
            let file = self.files.get(&format!("{}/{name}", UNIT_FOLDERS[0]));
            file.is_some_and(|file| held.is_none_or(|unit| unit.loaded.as_ref() == Some(&file.text)))
        };
        if !names.iter().all(is_current) {
            self.daemon_reload();
        }
    }

    pub fn start(&mut self, name: &str, now: Instant) -> Result<&mut Process> {
        if let Some(component) = pods::component_of(name) {
            let process = self.pod_process(component, now).ok_or_else(|| Error::failed("it has no manifest"))?;
            return Ok(self.units.entry(name.to_owned()).or_default().process.insert(process));
        }
        let text = self.load(name)?.loaded.clone().unwrap();
        let process = Process::start(&text, &self.files, now);
        self.read_routes(&process);
        let unit = self.load(name)?;
        unit.failed = false;
        Ok(unit.process.insert(process))
    }

    /// Starts a unit that is down, and leaves alone one that is not.
    pub(super) fn ensure_started(&mut self, name: &str, now: Instant) -> Result<()> {
        if self.is_down(name, now) { self.start(name, now).map(drop) } else { Ok(()) }
    }

    pub fn reload(&mut self, name: &str, now: Instant) -> Result<()> {
        let text = self.load(name)?.loaded.clone().unwrap();
        require(is_shorthand(&text) || text.contains("\nExecReload="), "Job type reload is not applicable")?;
        let old = self.process(name).filter(|process| process.is_alive(now));
        let old = old.ok_or_else(|| Error::failed(format!("{name} is not active, cannot reload.")))?;
        let new = Process::start(&old.unit_text, &self.files, old.since);
        if new.dies() {
            return Err(Error::failed(format!("Job for {name} failed.")));
        }
        self.read_routes(&new);
        self.load(name)?.process.as_mut().unwrap().inputs = new.inputs;
        Ok(())
    }

    pub fn stop(&mut self, name: &str) {
        if let Some(unit) = self.units.get_mut(name) {
            unit.process = None;
        }
    }

    /// Kills the unit's process while the unit is being stopped, which systemd counts as a failure.
    pub(super) fn halt(&mut self, name: &str) {
        if let Some(unit) = self.units.get_mut(name) {
            unit.failed |= unit.process.take().is_some();
        }
    }

    /// Stops and disables a unit, even one that has lost its file. Disabling a file reloads systemd.
    pub(super) fn retire(&mut self, name: &str) {
        if self.units.remove(name).is_some_and(|unit| unit.masked) {
            self.units.entry(name.to_owned()).or_default().masked = true;
        }
        if self.unit_file(name).is_some() {
            self.daemon_reload();
        }
    }

    pub fn enable(&mut self, name: &str) -> Result<()> {
        let text = self.unit_file(name).ok_or_else(|| Error::failed(format!("Unit {name} not found.")))?;
        self.load(name)?.enabled = !is_static(&text);
        Ok(())
    }

    pub(super) fn note(&mut self, name: &str, now: Instant) {
        let enabled = self.units.get(name).is_some_and(|unit| unit.enabled);
        self.noted.insert(name.to_owned(), (enabled, !self.is_down(name, now)));
    }

    pub(super) fn give_back(&mut self, verb: Verb, name: &str, now: Instant) -> Result<()> {
        let (enabled, ran) = self.noted.get(name).copied().unwrap_or((true, true));
        if self.load(name).is_err() {
            return Ok(());
        }
        if !(enabled || ran) {
            self.retire(name);
            return Ok(());
        }
        self.enable(name)?;
        self.daemon_reload();
        let unit = self.load(name)?;
        (unit.enabled, unit.failed) = (unit.enabled && enabled, false);
        match (ran, verb) {
            (false, _) => self.stop(name),
            (true, Verb::Restart) => drop(self.start(name, now)?),
            (true, _) => self.ensure_started(name, now)?,
        }
        Ok(())
    }

    /// Ends every process, and has systemd forget all that it had read.
    pub(super) fn end_units(&mut self) {
        self.units.values_mut().for_each(|unit| (unit.loaded, unit.process, unit.failed) = (None, None, false));
    }
}
