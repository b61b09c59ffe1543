//! Compares the packages, kernel modules, sysctls and swap that a playbook needs with what the host has. No package or
//! module is ever removed.

use crate::components::kubelet::swap_off;
use crate::error::{Error, Result};
use crate::inventory::Host;
use crate::plan::HostAction;
use crate::playbook::{Ensure, Package, Playbook};
use crate::probe::{HostState, PackageManager};

/// The actions that give the running kernel what the playbook needs, each with its reason, in their order.
pub fn kernel(playbook: &Playbook, host: &Host, state: &HostState) -> Vec<(HostAction, String)> {
    let mut actions = Vec::new();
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
    actions
}

fn name_for(package: &Package, manager: PackageManager) -> Option<&String> {
    match manager {
        PackageManager::Apt => package.apt.as_ref(),
        PackageManager::Dnf => package.dnf.as_ref(),
    }
}

/// Whether an installed version is the package's. dnf's may be given without its release.
fn is_wanted(package: &Package, manager: PackageManager, installed: &str) -> bool {
    package.version.as_ref().is_none_or(|wanted| match wanted.strip_suffix('*') {
        Some(start) => installed.starts_with(start),
        None if manager == PackageManager::Dnf => {
            let wanted = wanted.split_once(':').map_or(wanted.as_str(), |(_epoch, rest)| rest);
            installed == wanted || installed.rsplit_once('-').is_some_and(|(version, _)| version == wanted)
        }
        None => installed == wanted,
    })
}

/// The action that goes back to the installed versions of the packages that the playbook wants in others, if it has any.
pub fn replaced_packages(playbook: &Playbook, state: &HostState) -> Option<HostAction> {
    let manager = state.facts.package_manager?;
    let replaced = |package: &Package| {
        let (name, installed) = state.packages.get_key_value(name_for(package, manager)?)?;
        (!is_wanted(package, manager, installed)).then(|| format!("{name}={installed}"))
    };
    let names = Vec::from_iter(playbook.packages.iter().filter_map(replaced));
    (!names.is_empty()).then_some(HostAction::Packages { manager, names })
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
    let due = |package: &Package| {
        let name = name_for(package, manager)?;
        let is_due = state.packages.get(name).is_none_or(|installed| !is_wanted(package, manager, installed));
        is_due.then(|| package.version.as_ref().map_or(name.clone(), |version| format!("{name}={version}")))
    };
    let mut names = Vec::from_iter(lacking.into_iter().filter_map(due));
    // One package may bring several programs, as that of iptables does.
    names.dedup();
    let reason = match replaced_packages(playbook, state) {
        Some(HostAction::Packages { names, .. }) => format!("it has {}", names.join(", ")),
        _ => "not installed".to_owned(),
    };
    Ok((!names.is_empty()).then_some((HostAction::Packages { manager, names }, reason)))
}
