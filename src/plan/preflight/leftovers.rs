//! Finds what earlier use has left on a host that would interfere with kpush's services. It is only reported, never
//! removed.

use super::{CheckedHost, Finding, Preflight};
use crate::components::{network, runtime};
use crate::error::Error;
use crate::inventory::Concern;
use crate::names::quote;
use crate::playbook::{Ensure, Origin, Phase};
use crate::probe::drop_ins::DropIn;

const CNI_FOLDER: &str = "/etc/cni/net.d/";

pub(super) fn findings(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    let errors = [drop_ins(checked), cni_files(preflight, checked), bridge(preflight, checked), masked(checked)];
    let errors = errors.into_iter().flatten().chain(running_services(checked)).chain(etcd_data(checked));
    let errors = errors.chain(read_only(checked)).chain(runtimes(preflight, checked));
    errors.filter_map(|error| checked.concern(Concern::Leftovers, checked.weight(), error)).collect()
}

/// An error for each foreign drop-in that would change how a unit starts on a joining host. On a node, the plan and
/// `kpush status` report drop-ins instead.
fn drop_ins(checked: &CheckedHost<'_>) -> Vec<Error> {
    let foreign =
        checked.state.foreign_drop_ins(&checked.playbooks).filter(|it| it.changes_start && checked.is_joining());
    let error = |DropIn { unit, path, .. }: &DropIn| {
        Error::failed(format!("{path} would change how {unit} starts"))
            .help(format!("remove the package that has it, run `rm {}` on it, or put it in a playbook", quote(path)))
    };
    foreign.map(error).collect()
}

/// An error for each foreign CNI configuration that sorts before kpush's, since the runtime uses the first by name.
fn cni_files(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Error> {
    let written = || checked.playbooks.iter().flat_map(|playbook| &playbook.files).map(|file| file.path.as_str());
    let of_pods = network::of(preflight.inventory.network.engine).own_cni_file();
    let Some(own) = written().filter(|path| path.starts_with(CNI_FOLDER)).chain(of_pods).min() else {
        return Vec::new();
    };
    let is_stamped = |path: &String| checked.state.stamps.values().any(|stamp| stamp.owns.files.contains(path));
    // Nodes are exempt: there, such a file usually belongs to a plugin that the operator put in front, such as Multus.
    let found = checked.state.conditions.cni_files.iter().filter(|_| checked.is_joining());
    let error = |path: &String| {
        Error::failed(format!("{path} sorts before {own}, so pods would get its network"))
            .help(format!("run `mv {} /root` on it", quote(path)))
    };
    found.filter(|path| path.as_str() < own && !is_stamped(path)).map(error).collect()
}

/// An error if `cni0` has an address outside the pod range, since the bridge plugin does not renumber a bridge. An
/// address inside the range is caught by the check for overlapping routes.
fn bridge(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Error> {
    let network = &preflight.inventory.network;
    let is_bridged = network::of(network.engine).is_bridged();
    let foreign = checked.state.conditions.bridge.filter(|address| is_bridged && !network.pods.contains(address));
    Vec::from_iter(foreign.map(|address| {
        Error::failed(format!("its bridge cni0 has the address {address}, so no pod would start"))
            .help("run `ip link delete cni0` on it")
    }))
}

fn masked(checked: &CheckedHost<'_>) -> Vec<Error> {
    let names = checked.playbooks.iter().flat_map(|playbook| &playbook.units).map(|unit| &unit.name);
    let error = |name: &String| {
        Error::failed(format!("{name} is masked")).help(format!(
            "run `{}` on it",
            format_args!("systemctl unmask {0}; systemctl unmask --runtime {0}", quote(name))
        ))
    };
    names.filter(|name| checked.state.health.units.get(*name).is_some_and(|unit| unit.masked)).map(error).collect()
}

fn read_only(checked: &CheckedHost<'_>) -> Option<Error> {
    let folders = Vec::from_iter(checked.state.conditions.read_only.iter().map(String::as_str));
    let error = Error::failed(format!("root cannot write in {}", folders.join(", ")));
    (!folders.is_empty()).then(|| error.help("make that writable, as `mount -o remount,rw` or `chattr -i` does"))
}

fn runtimes(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Error> {
    let of_playbook =
        |name| runtime::all().flat_map(move |it| it.conflicts(name, preflight.inventory, checked.host, checked.state));
    checked.playbooks.iter().flat_map(|playbook| of_playbook(&playbook.name)).collect()
}

/// Finds services that run under a name which kpush is about to give to its own, such as a distribution's etcd.
/// A container runtime is meant to be taken over, and `runtimes` checks that doing so is safe.
fn running_services(checked: &CheckedHost<'_>) -> Vec<Error> {
    let new = checked.playbooks.iter().filter(|playbook| {
        playbook.origin != Origin::User
            && playbook.phase != Phase::Runtime
            && !checked.state.stamps.contains_key(&playbook.name)
    });
    let names = new.flat_map(|playbook| playbook.defined_units()).map(|unit| &unit.name);
    let error = |name: &String| {
        Error::failed(format!("{name} is running, and kpush would replace it with its own"))
            .help(format!("if nothing needs it, run `systemctl disable --now {}` on it", quote(name)))
    };
    names.filter(|name| checked.is_joining() && checked.state.health.unit(name).is_active()).map(error).collect()
}

fn etcd_data(checked: &CheckedHost<'_>) -> Vec<Error> {
    let error = |path: &String| {
        Error::failed(format!("{path} is in the folder that kpush's etcd will use"))
            .help(format!("stop whatever uses it, and run `mv {} /root` on it", quote(path)))
    };
    checked.state.conditions.foreign_etcd_data.iter().filter(|_| checked.gets(Ensure::EtcdMember)).map(error).collect()
}
