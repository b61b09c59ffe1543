//! `hooks`: the operator's commands that run before a node is drained, and once it is Ready again.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::keys::{Keys, Section, keys, section};
use super::parsers::{self, Checked, not_a};
use super::reader::{Node, Table};
use super::root::RootKeys;
use super::rules::{Rule, table, text};
use super::settings::Settings;
use super::{Role, rollout, schema, secrets};

const FORMS: &str = "write { local = [\"PROGRAM\", \"ARGUMENT\"] } or { host = \"SHELL TEXT\" }";
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

section! {
    /// A key that is None is inherited, and an empty list switches the inherited hooks off.
    #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
    pub struct Hooks {
        before_drain: Option<Vec<Hook>> = one_or_more("What runs before a node is drained").optional(),
        after_ready: Option<Vec<Hook>> = one_or_more("What runs once a node is Ready, new or again").optional(),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Hook {
    #[serde(flatten)]
    pub command: HookCommand,
    #[serde(serialize_with = "rollout::duration")]
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HookCommand {
    /// A program and its arguments. It runs on the operator's machine, in the inventory's folder, with no shell.
    Local(Vec<String>),
    /// Shell text that runs on the host, as root.
    Host(String),
}

/// When a hook runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    BeforeDrain,
    AfterReady,
}

impl Moment {
    pub fn key(self) -> &'static str {
        match self {
            Self::BeforeDrain => "before_drain",
            Self::AfterReady => "after_ready",
        }
    }
}

impl Hooks {
    pub(super) fn rule() -> Rule<Self> {
        table("Commands around a drain, for outside balancers and storage").or(Self::default())
    }

    pub fn at(&self, moment: Moment) -> &[Hook] {
        let hooks = if moment == Moment::BeforeDrain { &self.before_drain } else { &self.after_ready };
        hooks.as_deref().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.at(Moment::BeforeDrain).is_empty() && self.at(Moment::AfterReady).is_empty()
    }

    pub(super) fn overridden_by(self, narrower: Self) -> Self {
        Self {
            before_drain: narrower.before_drain.or(self.before_drain),
            after_ready: narrower.after_ready.or(self.after_ready),
        }
    }

    /// Refuses these hooks of a host that a source lists. A list of hosts is data, and may not name programs to run.
    pub(super) fn refuse_from_source(&self, entry: &Node) {
        if *self != Self::default() {
            entry.refuse("a source may not give a host `hooks`", "set them in the inventory, for the host's pool");
        }
    }
}

keys! {
    struct HookKeys {
        local: Vec<String> =
            Rule::new(schema::texts("A program on this machine, and its arguments"), secrets::command),
        host: String = text("Shell text that runs on the host, as root", shell_text),
        timeout: Duration = text("How long it may take; \"5m\" by default", parsers::timeout).or(DEFAULT_TIMEOUT),
    }
}

fn shell_text(text: &str) -> Checked<String> {
    if text.is_empty() { Err(not_a(text, "a command", FORMS)) } else { Ok(text.to_owned()) }
}

fn one_or_more(description: &str) -> Rule<Vec<Hook>> {
    let one = schema::table::<HookKeys>("One of local and host");
    let forms = [one.clone(), schema::list("Hooks that run in this order", one)];
    Rule::new(schema::either(description, forms), |node| Some(node.items().iter().filter_map(hook).collect()))
}

fn hook(node: &Node) -> Option<Hook> {
    if !node.value().is_table() {
        node.refuse("a hook must say where it runs", FORMS);
        return None;
    }
    let table = &HookKeys::open(node);
    let timeout = HookKeys::timeout().read(table);
    let command = match (HookKeys::local().node(table), HookKeys::host().node(table)) {
        (Some(_), None) => HookCommand::Local(HookKeys::local().read(table)?),
        (None, Some(_)) => HookCommand::Host(HookKeys::host().read(table)?),
        _ => {
            node.refuse("a hook needs exactly one of `local` and `host`", FORMS);
            return None;
        }
    };
    Some(Hook { command, timeout: timeout? })
}

/// The hooks that each level above the hosts sets. They serve a host whose entry is gone, or is in another pool now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupHooks {
    top: Hooks,
    masters: Hooks,
    pools: BTreeMap<String, Hooks>,
}

impl GroupHooks {
    pub(super) fn read(root: &Table) -> Self {
        let key = Settings::hooks();
        let of_group = |node: &Node| {
            let own = node.entries().into_iter().find(|(name, _)| *name == key.name);
            own.and_then(|(_, node)| Hooks::read(&Hooks::open(&node))).unwrap_or_default()
        };
        let pools = root.named(RootKeys::pools().name, parsers::name);
        Self {
            top: key.read(root).unwrap_or_default(),
            masters: RootKeys::masters().node(root).map(of_group).unwrap_or_default(),
            pools: pools.into_iter().map(|(name, node)| (name, of_group(&node))).collect(),
        }
    }

    /// The hooks of a host of this role and pool that has none of its own.
    pub fn of(&self, role: Role, pool: Option<&String>) -> Hooks {
        let levels = [(role == Role::Master).then_some(&self.masters), pool.and_then(|pool| self.pools.get(pool))];
        levels.into_iter().flatten().cloned().fold(self.top.clone(), Hooks::overridden_by)
    }
}
