//! Compares the packages, kernel modules, sysctls and swap that a playbook needs with what the host has. No package or
//! module is ever removed.

use crate::components::kubelet::swap_off;
use crate::error::{Error, Result};
use crate::inventory::Host;
use crate::plan::HostAction;
use crate::playbook::{Ensure, Package, Playbook};
use crate::probe::{HostState, PackageManager};

/// The actions that give the host what the playbook needs, each with its reason, in the order in which they must run.
pub fn compare(playbook: &Playbook, host: &Host, state: &HostState) -> Result<Vec<(HostAction, String)>> {
    let mut actions = Vec::from_iter(packages(playbook, state)?);
    for module in playbook.modules.iter().filter(|module| !state.modules.contains(*module)) {
        actions.push((HostAction::Module(module.clone()), "it is not loaded".to_owned()));
    }
    for (key, value) in &playbook.sysctls {
        let reason = match state.sysctls.get(key) {
            Some(live) if live.split_whitespace().eq(value.split_whitespace()) => continue,
            Some(live) => format!("it is {live}"),
            None => "it is not there yet".to_owned(),
        };
        let (key, value) = (key.clone(), value.clone());
        actions.push((HostAction::Sysctl { key, value }, reason));
    }
    if playbook.ensures(Ensure::SwapOff) && state.swap_on && swap_off(host) {
        actions.push((HostAction::SwapOff, "the kubelet does not start with swap on".to_owned()));
    }
    Ok(actions)
}

/// The action that installs the playbook's missing packages, if any. Fails if they are needed on a host with neither
/// apt nor dnf.
pub fn packages(playbook: &Playbook, state: &HostState) -> Result<Option<(HostAction, String)>> {
    let has_program =
        |package: &Package| package.program.as_ref().is_some_and(|program| state.commands.contains(program));
    let lacking: Vec<&Package> = playbook.packages.iter().filter(|package| !has_program(package)).collect();
    let Some(manager) = state.facts.package_manager else {
        let names: Vec<&str> = lacking
            .iter()
            .filter_map(|package| package.program.as_deref().or(package.apt.as_deref()).or(package.dnf.as_deref()))
            .collect();
        if names.is_empty() {
            return Ok(None);
        }
        return Err(Error::failed(format!("it needs {}, and has neither apt nor dnf", names.join(", ")))
            .help("install them by hand"));
    };
    let names = lacking.into_iter().filter_map(|package| match manager {
        PackageManager::Apt => package.apt.clone(),
        PackageManager::Dnf => package.dnf.clone(),
    });
    let names: Vec<String> = names.filter(|name| !state.packages.contains(name)).collect();
    Ok((!names.is_empty()).then(|| (HostAction::Packages { manager, names }, "not installed".to_owned())))
}
