//! Turns consecutive host actions into one script, so that they cost one round trip and not one for each file. The
//! script checks the lease before its first action, and stops at the first that fails.

use super::etcdctl::{RECOVERY_SH, data_command};
use crate::components::versions::core_of;
use crate::components::{etcd, kubelet, network, proxy};
use crate::names::{Digest, command_line, quote};
use crate::plan::{HostAction, NewUser, Remains, Shell, SpaceAction, Verb};
use crate::playbook::pods;
use crate::probe::accounts::Permissions;
use crate::probe::{ETCD_BOOTSTRAP_PATH, PackageManager, READ_SH, STAMPS_FOLDER, markers, to_stored};

pub const WRITE_SH: &str =
    concat!(include_str!("write.sh"), include_str!("units.sh"), include_str!("store.sh"), include_str!("packages.sh"));

pub const WIPE_SH: &str = include_str!("wipe.sh");

pub const SPACE_SH: &str = include_str!("space.sh");

const PODS_SH: &str = include_str!("pods.sh");

const ACCOUNTS_SH: &str = include_str!("accounts.sh");

pub const LEASE_SH: &str = include_str!("lease.sh");

/// The start of a script, which exits if another lease than this one is on the host.
pub fn under(lease: &str) -> String {
    format!("{READ_SH}{LEASE_SH}check_lease {}\n", quote(lease))
}

/// The script that performs `actions` under the lease, and the file contents that go to its standard input.
pub fn batch(lease: &str, actions: &[&HostAction]) -> (String, Vec<u8>) {
    let wipes = actions.iter().filter_map(|action| match action {
        HostAction::Wipe(remains) => Some(wipe_functions(*remains)),
        HostAction::DropServiceRules => Some(proxy::RULES_SH),
        _ => None,
    });
    let more = wipes
        .fold(None, |script: Option<String>, own| Some(script.unwrap_or(WIPE_SH.to_owned()) + own))
        .unwrap_or_default();
    let space = if actions.iter().any(|action| matches!(action, HostAction::Space(_))) { SPACE_SH } else { "" };
    let is_of_accounts = |action: &&HostAction| {
        use HostAction::{Directory, DropDirectory, DropUser, User};
        matches!(action, User { .. } | DropUser { .. } | Directory(..) | DropDirectory(_))
    };
    let accounts = if actions.iter().any(is_of_accounts) { ACCOUNTS_SH } else { "" };
    let is_of_pods = |action: &&HostAction| match action {
        HostAction::Unit(_, unit) => pods::is_pod(unit),
        _ => matches!(action, HostAction::Pull(_) | HostAction::Halt),
    };
    let pods = if actions.iter().any(is_of_pods) { PODS_SH } else { "" };
    let mut script = format!(
        "{READ_SH}{LEASE_SH}{WRITE_SH}{RECOVERY_SH}{space}{accounts}{pods}{more}lock_writes\nbefore_writes {}\n",
        quote(lease)
    );
    let mut input = Vec::new();
    for (number, action) in actions.iter().enumerate() {
        for command in commands(action, &mut input) {
            script += &format!("step {number} {}\n", command_line(command));
        }
    }
    (script, input)
}

/// The shell functions that a wipe needs beside those of wipe.sh. Each component has its own.
fn wipe_functions(remains: Remains) -> &'static str {
    match remains {
        Remains::Pods => kubelet::WIPE_SH,
        Remains::Etcd => etcd::WIPE_SH,
        Remains::Network { engine, .. } => network::of(engine).wipe_script(),
        Remains::Keys | Remains::State => "",
    }
}

/// From a failed script's standard error: the index of the action that failed, and what that action printed.
pub fn failure(stderr: &str) -> (usize, &str) {
    let last = stderr.rsplit_once("\n@@step ").and_then(|(_, rest)| rest.split_once('\n'));
    last.and_then(|(number, said)| Some((number.parse().ok()?, said))).unwrap_or((0, stderr))
}

/// The shell commands for one action, each as its words. Any file content is appended to `input`.
fn commands(action: &HostAction, input: &mut Vec<u8>) -> Vec<Vec<String>> {
    fn call<'a>(fixed: &[&str], more: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        fixed.iter().map(|word| (*word).to_owned()).chain(more.into_iter().cloned()).collect()
    }
    let plain = |words: &[&str]| call(words, []);
    let mut send_bytes = |bytes: &[u8]| {
        input.extend(bytes);
        bytes.len().to_string()
    };
    let mut send = |text: &str| send_bytes(text.as_bytes());
    let or_blank = |text: &Option<String>| text.clone().unwrap_or_default();
    let command = match action {
        HostAction::Packages { manager: PackageManager::Apt, names } => call(&["install_with_apt"], names),
        HostAction::Packages { manager: PackageManager::Dnf, names } => {
            call(&["install_with_dnf"], &Vec::from_iter(names.iter().map(|name| name.replace('=', "-"))))
        }
        HostAction::User { name, account, leave, new } => {
            let (uid, home, shell) = (account.uid.map(|uid| uid.to_string()), &account.home, or_blank(&account.shell));
            let kind = new.map(|new| if new == NewUser::Service { "service" } else { "person" });
            let add = kind.map(|kind| plain(&["add_user", name, kind, &or_blank(&uid), &or_blank(home)]));
            let join = Vec::from_iter(account.groups.iter().cloned()).join(",");
            return add.into_iter().chain([call(&["change_user", name, &shell, &join], leave)]).collect();
        }
        HostAction::DropUser { name, insists } => plain(&["drop_user", name, &insists.to_string()]),
        HostAction::Directory(path, Permissions { mode, owner }) => {
            plain(&["put_directory", path, &or_blank(&mode.map(|mode| format!("{mode:05o}"))), &or_blank(owner)])
        }
        HostAction::DropDirectory(path) => plain(&["drop_directory", path]),
        HostAction::Link { path, target } => plain(&["put_link", path, target]),
        HostAction::Delete(path) => plain(&["rm", "-f", "--", path]),
        HostAction::Module(name) => plain(&["modprobe", name]),
        HostAction::Sysctl { key, value } => plain(&["set_sysctl", &key.replace('.', "/"), value]),
        HostAction::SwapOff => plain(&["swapoff", "--all"]),
        HostAction::Archive { to, paths } => call(&["archive", to], paths),
        HostAction::Preserve(paths) => call(&["preserve"], paths),
        HostAction::Keep { playbook, paths, afresh, units } => {
            let forget = afresh.then(|| plain(&["forget", playbook]));
            let units = Vec::from_iter(units.iter().filter(|unit| !pods::is_pod(unit)));
            let note = (!units.is_empty()).then(|| call(&["note_units"], units));
            return forget.into_iter().chain(note).chain([call(&["keep", playbook], paths)]).collect();
        }
        HostAction::Restore { playbook, blocks } => {
            let [begin, end] = markers(playbook);
            call(&["restore", playbook, &begin, &end], blocks)
        }
        HostAction::Stamp { playbook, stamp } => {
            let path = format!("{STAMPS_FOLDER}/{playbook}.json");
            let write = match stamp {
                Some(stamp) => plain(&["put_file", &path, "600", "root:root", &send(&to_stored(stamp.as_ref()))]),
                None => plain(&["rm", "-f", &path]),
            };
            // Drop the files kept for an undo once the stamp is no longer pending: they are useless, and can be keys.
            let forget = stamp.as_ref().is_none_or(|stamp| !stamp.pending).then(|| plain(&["forget", playbook]));
            return [write].into_iter().chain(forget).collect();
        }
        HostAction::Record { path, content } => plain(&["put_file", path, "600", "root:root", &send(&content.text)]),
        HostAction::Write { path, content, mode, owner, .. } => {
            plain(&["put_file", path, &format!("{mode:05o}"), owner, &send_bytes(&content.bytes())])
        }
        HostAction::Block { path, playbook, content, .. } => {
            let [begin, end] = markers(playbook);
            let block = content.as_ref().map(|content| format!("{begin}\n{}{end}\n", content.text));
            plain(&["put_block", path, &begin, &end, &send(&block.unwrap_or_default())])
        }
        HostAction::Chmod { path, mode, owner } => plain(&["set_mode", path, &format!("{mode:05o}"), owner]),
        HostAction::Install { path, digest } => plain(&["install_program", path, digest.as_str()]),
        HostAction::Verify { name, digest, version } => {
            plain(&["verify_version", digest.as_str(), name, &core_of(version)])
        }
        HostAction::Remove(path) => plain(&["remove", path]),
        HostAction::Run(Shell { command, timeout, may_fail }) => {
            let seconds = timeout.map(|limit| limit.as_secs().to_string());
            call(&[if *may_fail { "try_command" } else { "run_command" }, command], &seconds)
        }
        HostAction::DaemonReload => plain(&["systemctl", "daemon-reload"]),
        HostAction::LoadUnits(units) => call(&["load_units"], units),
        HostAction::LoadImage { store, digest, .. } => plain(&["load_image", store, digest.as_str()]),
        HostAction::Purge(daemon) => plain(&["purge", daemon]),
        HostAction::DropServiceRules => plain(&["drop_service_rules"]),
        HostAction::Pull(image) => plain(&["pull_image", image]),
        HostAction::Unit(verb, unit) if let Some(component) = pods::component_of(unit) => match verb {
            Verb::Enable => return Vec::new(),
            Verb::Start | Verb::Restart | Verb::Reload => plain(&["start_pod", component]),
            Verb::Stop => plain(&["stop_pod", component]),
        },
        HostAction::GiveBack(_, unit) if pods::is_pod(unit) => return Vec::new(),
        HostAction::Unit(Verb::Enable, unit) => plain(&["enable_unit", unit]),
        HostAction::Unit(Verb::Start | Verb::Restart, unit) => plain(&["start_unit", unit]),
        HostAction::Unit(Verb::Reload, unit) => plain(&["systemctl", "reload", "--", unit]),
        HostAction::Unit(Verb::Stop, unit) => plain(&["stop_unit", unit]),
        HostAction::SetAsideEtcd => plain(&["set_aside_etcd"]),
        HostAction::Data(action) => data_command(action),
        HostAction::Space(SpaceAction::Compact) => plain(&["compact_etcd"]),
        HostAction::Space(SpaceAction::Defragment) => plain(&["defragment_etcd"]),
        HostAction::Space(SpaceAction::Verify) => plain(&["verify_under_quota"]),
        HostAction::Space(SpaceAction::Disarm) => plain(&["clear_space_alarm"]),
        HostAction::HandOver(_) => plain(&["tell_keepalived", "hand_over"]),
        HostAction::StandBy(_) => plain(&["tell_keepalived", "stand_by"]),
        HostAction::Halt => return vec![plain(&["halt_api_server"]), plain(&["halt_pod", "kube-apiserver"])],
        HostAction::Wipe(Remains::Keys) => plain(&["wipe_keys"]),
        HostAction::Wipe(Remains::Pods) => plain(&["wipe_pods"]),
        HostAction::Wipe(Remains::Network { pods, .. }) => {
            call(&["wipe_network"], &Vec::from_iter(pods.iter().map(|range| range.to_string())))
        }
        HostAction::Wipe(Remains::Etcd) => plain(&["wipe_etcd", "/var/lib/etcd", ETCD_BOOTSTRAP_PATH]),
        HostAction::Wipe(Remains::State) => plain(&["wipe_state"]),
        HostAction::GiveBack(verb, unit) => plain(&["give_back", unit, verb.name()]),
        HostAction::Discard(digests) => call(&["discard"], &Vec::from_iter(digests.iter().map(Digest::to_string))),
        HostAction::Reboot => plain(&["reboot_host"]),
    };
    vec![command]
}
