//! Judges what was read of a cluster by the CIS Kubernetes Benchmark. What could not be read is unknown, and never passes.

mod controls;
mod policies;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use controls::CONTROLS;
use rules::{Files, Want};
use serde::Serialize;

use crate::probe::security::{Policies, Process, Program, Running};

/// The version of the benchmark whose numbers the controls have.
pub const VERSION: &str = "1.11";

/// From best to worst. A control has the worst status of its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    Manual,
    Unknown,
    Fail,
}

pub struct Host {
    pub name: String,
    /// The programs that the host should run. Any other is judged only if it does run.
    pub expected: BTreeSet<Program>,
    /// What runs, or else why the host could not be read.
    pub running: Result<Running, String>,
}

/// How one control came out.
#[derive(Serialize)]
pub struct Judged {
    pub id: &'static str,
    pub title: &'static str,
    pub status: Status,
    pub findings: Vec<Finding>,
    /// Why a person must judge it.
    pub reason: Option<&'static str>,
    /// The inventory's key, or else the command, that mends it.
    pub mend: Option<String>,
}

/// What was seen alike on some hosts or, with no hosts, in the API.
#[derive(Serialize)]
pub struct Finding {
    pub status: Status,
    pub hosts: Vec<String>,
    pub seen: String,
}

struct Control {
    id: &'static str,
    title: &'static str,
    test: Test,
    mend: Mend,
    /// Why falling short is for a person to judge, and not a failure.
    reason: Option<&'static str>,
}

enum Test {
    /// The files have no permission beyond these.
    Mode(Program, Files, u32),
    Owner(Program, Files, &'static str),
    /// Each of these flags of the running process.
    Flags(Program, &'static [&'static str], Want),
    /// Each of these keys of the kubelet's live configuration.
    Live(&'static [&'static str], Want),
    Host(Program, fn(&Running, &Process) -> Verdict),
    /// Each API server holds pods to this Pod Security level.
    Admits(policies::Level),
    Api(fn(&Policies) -> Verdict),
    /// A test of the API that shows only the worst case. It fails if not met, and is otherwise left to a person.
    Refutes(fn(&Policies) -> Verdict),
    /// Nothing that can be read decides it.
    Person,
}

enum Mend {
    Hardened,
    /// kpush's default passes, so a flag in the inventory or a change by hand is at fault.
    Default,
    Other(&'static str),
    Nothing,
}

/// Whether a test is met and what was seen, or else why it could not be made.
type Verdict = Result<(bool, String), String>;

pub fn judge(hosts: &[Host], api: &Policies) -> Vec<Judged> {
    CONTROLS.iter().filter_map(|control| control.judge(hosts, api)).collect()
}

impl Control {
    /// None if the control is about a program that the cluster does without.
    fn judge(&self, hosts: &[Host], api: &Policies) -> Option<Judged> {
        let mut alike: BTreeMap<(Status, String), Vec<String>> = BTreeMap::new();
        if let Test::Api(test) | Test::Refutes(test) = self.test {
            alike.insert(self.status(test(api)), Vec::new());
        }
        for host in hosts {
            if let Some(verdict) = self.test.on(host, api) {
                alike.entry(self.status(verdict)).or_default().push(host.name.clone());
            }
        }
        let findings = alike.into_iter().rev().map(|((status, seen), hosts)| Finding { status, hosts, seen });
        let findings = Vec::from_iter(findings);
        let status = if matches!(self.test, Test::Person) { Status::Manual } else { findings.first()?.status };
        let falls_short = matches!(status, Status::Fail | Status::Manual);
        let has_fault = falls_short && (status == Status::Fail || !matches!(self.test, Test::Refutes(_)));
        let (reason, mend) = (self.reason.filter(|_| status == Status::Manual), self.mend().filter(|_| has_fault));
        Some(Judged { id: self.id, title: self.title, status, findings, reason, mend })
    }

    fn status(&self, verdict: Verdict) -> (Status, String) {
        match verdict {
            Ok((is_met, seen)) if matches!(self.test, Test::Refutes(_)) => {
                (if is_met { Status::Manual } else { Status::Fail }, seen)
            }
            Ok((true, seen)) => (Status::Pass, seen),
            Ok((false, seen)) if self.reason.is_some() => (Status::Manual, seen),
            Ok((false, seen)) => (Status::Fail, seen),
            Err(why) => (Status::Unknown, why),
        }
    }

    fn mend(&self) -> Option<String> {
        Some(match (&self.mend, &self.test) {
            (Mend::Nothing, _) => return None,
            (Mend::Other(text), _) => (*text).to_owned(),
            (Mend::Hardened, Test::Admits(_)) => {
                "`cluster.profile = \"hardened\"`, with no namespace at a lower level, then `kpush up`".to_owned()
            }
            (Mend::Hardened, _) => {
                "`cluster.profile = \"hardened\"`, with no override of it, then `kpush up`".to_owned()
            }
            (Mend::Default, Test::Mode(..) | Test::Owner(..)) => {
                "`kpush up` for kpush's own files; chmod or chown for others".to_owned()
            }
            (Mend::Default, test) => {
                format!("take any override out of `components.{}`, then `kpush up`", test.program()?.name())
            }
        })
    }
}

impl Test {
    fn program(&self) -> Option<Program> {
        match self {
            Self::Mode(it, ..) | Self::Owner(it, ..) | Self::Flags(it, ..) | Self::Host(it, _) => Some(*it),
            Self::Live(..) => Some(Program::Kubelet),
            Self::Admits(_) => Some(Program::ApiServer),
            Self::Api(_) | Self::Refutes(_) | Self::Person => None,
        }
    }

    /// None if the test is not about this host.
    fn on(&self, host: &Host, api: &Policies) -> Option<Verdict> {
        let program = self.program()?;
        let found = host.running.as_ref().and_then(|running| Ok((running, running.processes[&program].as_ref()?)));
        let (running, process) = match found {
            Ok(found) => found,
            Err(why) => return host.expected.contains(&program).then(|| Err(why.clone())),
        };
        Some(match self {
            Self::Mode(_, files, most) => rules::mode(running, files.of(running, program, process), *most),
            Self::Owner(_, files, owner) => rules::owner(running, files.of(running, program, process), owner),
            Self::Flags(_, names, want) => rules::flags(process, names, want),
            Self::Live(keys, want) => rules::live(running, keys, want),
            Self::Host(_, test) => test(running, process),
            Self::Admits(level) => policies::admits(running, process, api, *level),
            Self::Api(_) | Self::Refutes(_) | Self::Person => return None,
        })
    }
}

/// The first few of a list that can be as long as the cluster is large.
fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 8;
    let names = Vec::from_iter(names.into_iter().map(|name| name.to_string()));
    match names.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..SHOWN].join(", ")),
    }
}
