//! Short ways to write the actions that cases are made of. The playbook is `p` unless another is named.

use std::collections::BTreeSet;

use crate::host::contract_tests::stand_ins::{DAEMON, daemon};
use crate::names::Digest;
use crate::plan::{HostAction, Verb};
use crate::probe::stamp::Stamp;
use crate::render::{Content, Visibility};

pub const A: &str = "/srv/contract/a";
pub const B: &str = "/srv/contract/b";
pub const ONE: &str = "one.service";
pub const TWO: &str = "two.service";

pub fn set(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|name| (*name).to_owned()).collect()
}

fn content(text: &str) -> Content {
    Content { text: text.into(), visibility: Visibility::Shown }
}

pub fn write(path: &str, text: &str) -> HostAction {
    write_as(path, text, 0o644, "root:root")
}

pub fn write_as(path: &str, text: &str, mode: u32, owner: &str) -> HostAction {
    HostAction::Write { path: path.to_owned(), content: content(text), mode, owner: owner.to_owned(), diff: None }
}

pub fn record(path: &'static str, text: &str) -> HostAction {
    HostAction::Record { path, content: content(text) }
}

pub fn chmod(path: &str, mode: u32, owner: &str) -> HostAction {
    HostAction::Chmod { path: path.to_owned(), mode, owner: owner.to_owned() }
}

pub fn remove(path: &str) -> HostAction {
    HostAction::Remove(path.to_owned())
}

pub fn block(path: &str, playbook: &str, text: Option<&str>) -> HostAction {
    HostAction::Block { path: path.to_owned(), playbook: playbook.to_owned(), content: text.map(content), diff: None }
}

pub fn preserve(path: &str) -> HostAction {
    HostAction::Preserve(set(&[path]))
}

pub fn keep(paths: &[&str]) -> HostAction {
    HostAction::Keep { playbook: "p".to_owned(), paths: set(paths), afresh: false, units: set(&[]) }
}

pub fn keep_afresh(paths: &[&str]) -> HostAction {
    HostAction::Keep { playbook: "p".to_owned(), paths: set(paths), afresh: true, units: set(&[]) }
}

pub fn note(units: &[&str]) -> HostAction {
    HostAction::Keep { playbook: "p".to_owned(), paths: set(&[]), afresh: true, units: set(units) }
}

pub fn restore(blocks: &[&str]) -> HostAction {
    HostAction::Restore { playbook: "p".to_owned(), blocks: set(blocks) }
}

pub fn stamp(playbook: &str, stamp: Option<Stamp>) -> HostAction {
    HostAction::Stamp { playbook: playbook.to_owned(), stamp: stamp.map(Into::into) }
}

pub fn install(path: &str, program: &str) -> HostAction {
    HostAction::Install { path: path.to_owned(), digest: Digest::of(program) }
}

pub fn run(command: &str) -> HostAction {
    HostAction::Run(command.into())
}

/// Writes the stand-in daemon. Every case with units does, since `clean` looks for units only if it is there.
pub fn write_daemon() -> HostAction {
    write_as(DAEMON, &daemon("1.2.3"), 0o755, "root:root")
}

pub fn unit_path(name: &str) -> String {
    format!("/etc/systemd/system/{name}")
}

pub fn define(name: &str, text: &str) -> HostAction {
    write(&unit_path(name), text)
}

pub fn unit(verb: Verb, name: &str) -> HostAction {
    HostAction::Unit(verb, name.to_owned())
}

pub fn give_back(verb: Verb, name: &str) -> HostAction {
    HostAction::GiveBack(verb, name.to_owned())
}
