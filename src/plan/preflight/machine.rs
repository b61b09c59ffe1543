//! Finds what a host itself lacks: programs, memory, disk space and kernel features. Each host is judged by its own
//! probe results alone.

use super::{CheckedHost, Finding, Preflight, Weight, proxy};
use crate::components::proxy::Mode;
use crate::error::Error;
use crate::inventory::{Concern, Role, RuntimeHandler};
use crate::plan::diff::system;
use crate::playbook::release::Release;
use crate::playbook::{Ensure, Origin, Service, supplied};
use crate::probe::conditions::SeLinux;
use crate::probe::health::Check;
use crate::probe::{PackageManager, TWO_GIGABYTES};

const MIB: u64 = 1 << 20;
const WORKER_MEMORY: u64 = 400;
/// The free space that a host needs, in bytes: enough for a master's programs and etcd's first logs.
const FREE_DISK: u64 = 1024 * MIB;
/// The folders of programs that are run by name. If the host provides such a program, it may be anywhere on the PATH.
const COMMAND_FOLDERS: [&str; 2] = ["/usr/local/bin/", "/usr/local/libexec/kpush/"];
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// A refusal for each program that a playbook needs and kpush cannot install. No run could succeed without it, so even
/// a host that is already a node is refused.
pub(super) fn missing_programs(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    let (commands, mut errors) = (&checked.state.commands, Vec::new());
    for playbook in &checked.playbooks {
        errors.extend(system::packages(playbook, checked.state).err());
        for program in playbook.artifacts.iter().filter(|program| !supplied(preflight.inventory, &program.artifact)) {
            let (artifact, file) = (&program.artifact, program.file());
            let is_command = COMMAND_FOLDERS.iter().any(|folder| program.path.starts_with(folder));
            let on_path = is_command && commands.contains(file);
            if !on_path && !commands.contains(&program.path) {
                errors.push(
                    Error::failed(format!("the inventory leaves {artifact} to the host, which has no {file}"))
                        .help(format!("install it, or remove `{artifact} = \"host\"` from [artifacts]")),
                );
            }
        }
    }
    errors.dedup();
    errors.into_iter().map(|error| checked.finding(Weight::Refusal, error)).collect()
}

pub(super) fn findings(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Vec<Finding> {
    let checks = [systemd, memory, store, eviction, modules, controllers, selinux];
    let found = checks.iter().filter_map(|check| check(checked));
    found.chain(cgroup_version(preflight, checked)).chain(handlers(checked)).collect()
}

/// A finding for each runtime handler whose program is missing, since a RuntimeClass would send pods to a node that
/// cannot start them.
fn handlers(checked: &CheckedHost<'_>) -> Vec<Finding> {
    let (state, playbooks) = (checked.state, || checked.playbooks.iter());
    // The user's packages and commands may install the program, so with any of those the finding is only a warning.
    let may_come = playbooks().any(|it| it.origin == Origin::User && it.packages.len() + it.commands.len() > 0);
    let finding = |(name, RuntimeHandler { binary }): (&String, &RuntimeHandler)| {
        let is_new = !state.text("/etc/containerd/config.toml").is_some_and(|file| file.contains(binary));
        let error = Error::failed(format!("it has no {binary}, which the runtime handler {name} runs"))
            .help("install it, by hand or with a playbook");
        let is_missing = !state.commands.contains(binary) && !playbooks().any(|it| it.has(binary));
        checked.concern(Concern::Handlers, Weight::refusal_if(is_new && !may_come), error).filter(|_| is_missing)
    };
    checked.host.runtime_handlers.iter().filter(|_| checked.gets(Ensure::Registries)).filter_map(finding).collect()
}

fn systemd(checked: &CheckedHost<'_>) -> Option<Finding> {
    let version = checked.state.facts.systemd;
    let error = Error::failed(format!("it has systemd {version}, and kpush's units need 244"))
        .help("use a newer release of the distribution");
    (version < 244 && checked.gets(Ensure::PodRoutes)).then(|| checked.finding(checked.weight(), error))
}

fn memory(checked: &CheckedHost<'_>) -> Option<Finding> {
    let (role, least) = match checked.host.role {
        Role::Master => ("master", TWO_GIGABYTES),
        Role::Worker => ("worker", WORKER_MEMORY),
    };
    let memory = checked.state.facts.memory.filter(|memory| *memory < least)?;
    let error = Error::failed(format!("it has {memory} MiB of memory, and a {role} needs {least}"));
    checked.concern(Concern::Memory, checked.weight(), error.help("give it more"))
}

/// The weight of a finding about disk space. It is only a warning once the host has artifacts or is a node, since
/// kpush's own files may be what took the space.
fn room_weight(checked: &CheckedHost<'_>) -> Weight {
    Weight::refusal_if(checked.state.store.is_empty() && !checked.state.is_node())
}

fn store(checked: &CheckedHost<'_>) -> Option<Finding> {
    let disk = checked.state.conditions.disks.first().filter(|disk| disk.free < FREE_DISK)?;
    let message = format!("{} has {} MiB free, and a node needs {}", disk.folder, disk.free / MIB, FREE_DISK / MIB);
    checked.concern(Concern::Disk, room_weight(checked), Error::failed(message).help("make room"))
}

fn eviction(checked: &CheckedHost<'_>) -> Option<Finding> {
    let by_default = checked.host.kubelet_setting("evictionHard").is_none() && store(checked).is_none();
    // The kubelet's own thresholds: 15% must be free where the images are, and 10% in its own folder.
    let disks = checked.state.conditions.disks.iter().rev();
    let limits = disks.clone().nth(1).map(|images| (images, 85)).into_iter().chain(disks.take(1).map(|own| (own, 90)));
    let (disk, limit) =
        limits.filter(|_| by_default).find(|(disk, limit)| disk.free < disk.size / 100 * (100 - limit))?;
    let error = Error::failed(format!("{} is over {limit}% full, at which the kubelet evicts pods", disk.folder))
        .help("make room, or set `evictionHard` in the kubelet's config");
    checked.concern(Concern::Disk, room_weight(checked), error)
}

fn modules(checked: &CheckedHost<'_>) -> Option<Finding> {
    let missing = Vec::from_iter(checked.state.conditions.unloadable.iter().map(String::as_str));
    let install = match checked.state.facts.package_manager {
        Some(PackageManager::Dnf) => "run `dnf install kernel-modules-extra-$(uname -r)` on it",
        Some(PackageManager::Apt) => "install the kernel's extra modules, on Ubuntu `linux-modules-extra-$(uname -r)`",
        None => "install the kernel's extra modules",
    };
    let error = Error::failed(format!("its kernel cannot load {}", missing.join(", ")))
        .help(format!("{install}, or reboot it if its kernel has been upgraded"));
    let blocks_switch = proxy::new_mode(checked).and_then(Mode::module).is_some_and(|name| missing.contains(&name));
    let weight = if blocks_switch { Weight::Refusal } else { checked.weight() };
    checked.concern(Concern::Kernel, weight, error).filter(|_| !missing.is_empty())
}

fn controllers(checked: &CheckedHost<'_>) -> Option<Finding> {
    let enabled = &checked.state.conditions.cgroup_controllers;
    let missing: Vec<&str> = CONTROLLERS.into_iter().filter(|name| !enabled.contains(*name)).collect();
    let error = Error::failed(format!("its kernel has no cgroup controller for {}", missing.join(", ")))
        .help("remove `cgroup_disable` from its command line, or on a Raspberry Pi add `cgroup_enable=memory`");
    checked.concern(Concern::Kernel, checked.weight(), error).filter(|_| !enabled.is_empty() && !missing.is_empty())
}

fn selinux(checked: &CheckedHost<'_>) -> Option<Finding> {
    let balanced = checked.playbooks.iter().any(|playbook| playbook.gate.check == Some(Service::Balancer));
    let (weight, error) = match checked.state.conditions.selinux {
        SeLinux::ConfinesHaproxy if balanced => (
            checked.weight(),
            Error::failed("SELinux keeps HAProxy from the API's ports")
                .help("run `setsebool -P haproxy_connect_any 1` on it"),
        ),
        SeLinux::Enforcing | SeLinux::ConfinesHaproxy if !checked.state.is_node() => (
            Weight::Warning,
            Error::failed("SELinux is enforcing, under which kpush is untested")
                .help("if a service does not start, look at `ausearch -m avc`"),
        ),
        _ => return None,
    };
    checked.concern(Concern::Selinux, weight, error)
}

fn cgroup_version(preflight: &Preflight<'_>, checked: &CheckedHost<'_>) -> Option<Finding> {
    let (release, v2) = (Release::of(preflight.inventory.kubernetes_of(checked.host)), checked.state.facts.cgroup_v2);
    let error = if !checked.gets(Ensure::Node) {
        return None;
    } else if v2 && !release.cgroup_v2 {
        Error::failed("it has cgroup v2, which a legacy kubelet cannot use")
            .help("boot it with systemd.unified_cgroup_hierarchy=0")
    } else if !v2 && release.refuses_cgroup_v1 && checked.host.kubelet_setting("failCgroupV1") != Some(&false.into()) {
        Error::failed("it has cgroup v1, which this kubelet refuses")
            .help("boot it with cgroup v2, or set `failCgroupV1 = false` in the kubelet's config")
    } else {
        return None;
    };
    // Refuse on a node whose kubelet works, since this run would break it. Any other node is broken already.
    let kubelets = checked.playbooks.iter().filter(|playbook| playbook.ensures(Ensure::Node));
    let mut checks = kubelets.flat_map(|playbook| Check::of_gate(&playbook.gate, &release));
    let works = checks.all(|check| checked.state.health.passes(&check));
    Some(checked.finding(Weight::refusal_if(works || !checked.state.is_node()), error))
}
