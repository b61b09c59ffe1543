//! Waits until a host passes a gate. A gate that fails reports the last fault that it saw, and gives up early on a unit
//! that keeps dying.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Kind, Result};
use crate::host::{ClusterReader, HostReader};
use crate::interrupt::Interrupt;
use crate::inventory::HostId;
use crate::plan::{Action, Gate, HostAction, Log, Step, Verb};
use crate::playbook::pods;
use crate::probe::cluster::Readiness;
use crate::probe::health::{Check, Health, HealthRequest};
use crate::probe::objects::ObjectName;

/// A unit that systemd or the kubelet has restarted this many times counts as crash-looping.
const CRASHES: u32 = 3;

/// A time limit for retrying something, which also spaces out the tries.
pub struct Deadline {
    began: Instant,
    limit: Duration,
    interrupt: Interrupt,
}

impl Deadline {
    pub fn new(limit: Duration) -> Self {
        Self { began: Instant::now(), limit, interrupt: Interrupt::default() }
    }

    /// Makes the deadline also end as soon as `interrupt` is requested.
    pub fn until(self, interrupt: &Interrupt) -> Self {
        Self { interrupt: interrupt.clone(), ..self }
    }

    /// Pauses before the next try, for longer as time goes by. Returns false, without pausing, once the time is up.
    pub async fn again(&self) -> bool {
        let waited = self.began.elapsed();
        if waited >= self.limit || self.interrupt.is_requested() {
            return false;
        }
        tokio::time::sleep((waited / 8).clamp(Duration::from_millis(200), Duration::from_secs(1))).await;
        true
    }

    pub fn exhausted(&self) -> Error {
        Error::failed(format!("not within {}", humantime::format_duration(self.limit)))
    }
}

/// A reason why a gate does not pass yet.
struct Fault {
    what: String,
    /// The unit whose journal is likeliest to say why.
    unit: Option<String>,
    /// Waiting longer will not help.
    fatal: bool,
}

/// Polls the host until the gate's conditions have held for `gate.hold`. Fails at the timeout, or on a fatal fault.
/// `just_done` has the steps that ran immediately before the gate.
pub async fn pass(
    fleet: &impl HostReader,
    host: HostId,
    gate: &Gate,
    just_done: &[Step],
    interrupt: &Interrupt,
) -> Result<()> {
    let question = HealthRequest {
        units: gate.units.keys().cloned().collect(),
        checks: gate.checks.clone(),
        node: gate.node.clone(),
    };
    let deadline = Deadline::new(gate.timeout + gate.hold).until(interrupt);
    let mut first_restarts = new_pods(just_done.iter().map(|step| &step.action));
    // Since when the gate has been met, and each unit's invocation id then. A restart begins the hold again.
    let mut well: Option<(Instant, Vec<String>)> = None;
    let mut last: Option<Fault> = None;
    loop {
        match fleet.health(host, &question).await {
            Ok(health) => match judge(gate, &health, &mut first_restarts) {
                Some(fault) => (well, last) = (None, Some(fault)),
                None => {
                    let starts: Vec<String> = health.units.values().map(|unit| unit.invocation.clone()).collect();
                    let since =
                        well.filter(|(_, known)| *known == starts).map_or_else(Instant::now, |(since, _)| since);
                    // A unit with no process has nothing that could still die.
                    let at_rest = gate.node.is_none() && health.units.values().all(|unit| unit.sub != "running");
                    if at_rest || since.elapsed() >= gate.hold {
                        return Ok(());
                    }
                    well = Some((since, starts));
                }
            },
            Err(error) => {
                // A refused login is not tried again, since repeated failures get an address banned.
                let fatal = gate.checks.contains(&Check::Login) && error.kind != Kind::Unreachable;
                let (what, unit) = (error.message, None);
                (well, last) = (None, Some(Fault { what, unit, fatal }));
            }
        }
        if last.as_ref().is_some_and(|fault| fault.fatal) || !deadline.again().await {
            break;
        }
    }

    let mut error = match &last {
        Some(fault) if fault.fatal => Error::failed(&fault.what),
        Some(fault) => Deadline::new(gate.timeout).exhausted().evidence(format!("last seen: {}", fault.what)),
        None => Deadline::new(gate.timeout).exhausted(),
    };
    if let Some(unit) = last.and_then(|fault| fault.unit) {
        error = with_journal(fleet, host, &unit, error).await;
    }
    Err(error)
}

/// Adds the unit's last log lines to `error`, if they can be read.
pub async fn with_journal(fleet: &impl HostReader, host: HostId, unit: &str, error: Error) -> Error {
    let journal = fleet.journal(host, unit).await.unwrap_or_default();
    with_lines(error, "journal: ", &journal)
}

/// Adds the object's warning events, and its pod's log if `log` allows, to `error`. Asks each of `masters` in turn
/// until one answers.
pub async fn with_events(
    fleet: &impl ClusterReader,
    masters: &[HostId],
    name: &ObjectName,
    log: Log,
    error: Error,
) -> Error {
    for master in masters {
        if let Ok(said) = fleet.explain(*master, name, log).await {
            return with_lines(error, "", &said);
        }
    }
    error
}

fn with_lines(error: Error, label: &str, text: &str) -> Error {
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    lines.fold(error, |error, line| error.evidence(format!("{label}{}", String::from_iter(line.chars().take(300)))))
}

/// The static pods that these actions started, each with the restart count that it began with. A pod's quick restarts
/// may be over before its gate begins, and the kubelet waits so long before the later ones that the gate would time out.
fn new_pods<'a>(actions: impl Iterator<Item = &'a Action>) -> BTreeMap<String, u32> {
    let started = actions.filter_map(|action| match action {
        Action::Host(HostAction::Unit(Verb::Start | Verb::Restart | Verb::Reload, unit)) => Some(unit),
        _ => None,
    });
    started.filter(|unit| pods::is_pod(unit)).map(|unit| (unit.clone(), 0)).collect()
}

/// The worst fault in one health report, or None if the gate is met. A unit that `first_restarts` lacks gets its restart
/// count from this report, so that older restarts do not count as crashes.
fn judge(gate: &Gate, health: &Health, first_restarts: &mut BTreeMap<String, u32>) -> Option<Fault> {
    let mut faults = Vec::new();
    for (name, program) in &gate.units {
        let unit = health.unit(name);
        let crashes = unit.restarts.saturating_sub(*first_restarts.entry(name.clone()).or_insert(unit.restarts));
        let (what, fatal) = if crashes >= CRASHES {
            let keeper = if pods::is_pod(name) { "the kubelet" } else { "systemd" };
            (format!("{name} keeps dying: {keeper} has restarted it {} times", unit.restarts), true)
        } else if unit.active == "failed" {
            (format!("{name} has failed"), true)
        } else if unit.active != "active" {
            (format!("{name} is {} ({})", unit.active, unit.sub), false)
        } else if program.is_some() && unit.running != *program {
            (format!("{name} is not running the new program"), false)
        } else {
            continue;
        };
        let unit = Some(name.clone());
        faults.push(Fault { what, unit, fatal });
    }
    // `max_by_key` picks the last of equals, so reversing gives the first fatal fault, or else the first fault.
    if let Some(fault) = faults.into_iter().rev().max_by_key(|fault| fault.fatal) {
        return Some(fault);
    }
    if let Some((check, said)) = health.failures.first_key_value() {
        return Some(Fault { what: format!("{check}: {said}"), unit: gate.units.keys().next().cloned(), fatal: false });
    }
    node_fault(health, gate.node.as_ref()?.wanted).map(|what| Fault {
        what,
        unit: Some("kubelet.service".to_owned()),
        fatal: false,
    })
}

fn node_fault(health: &Health, wanted: Readiness) -> Option<String> {
    let node = match health.node.as_ref()? {
        Ok(node) => node,
        Err(why) => return Some(format!("its Node cannot be read: {why}")),
    };
    if let Some(lack) = node.lack(wanted) {
        return Some(lack);
    }
    // Both times are by the host's own clock. A Ready from before the restart proves nothing.
    let started = health.units.values().map(|unit| &unit.started).max()?;
    let heard = health.lease_renewed.iter().chain([&node.heartbeat]).any(|time| time >= started);
    (!heard).then(|| "its kubelet has not reported since the restart".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::health::UnitState;

    /// The report at which a gate gives up on `unit`, if it does, when each report has the next of `restarts`.
    fn gives_up_at(unit: &str, before: &[(Verb, &str)], restarts: &[u32]) -> Option<u32> {
        let gate = Gate { units: [(unit.to_owned(), None)].into(), ..Gate::default() };
        let before = Vec::from_iter(before.iter().map(|(verb, unit)| HostAction::Unit(*verb, unit.to_string()).into()));
        let mut first_restarts = new_pods(before.iter());
        restarts.iter().copied().find(|restarts| {
            let state = UnitState { active: "activating".into(), restarts: *restarts, ..UnitState::default() };
            let health = Health { units: [(unit.to_owned(), state)].into(), ..Health::default() };
            judge(&gate, &health, &mut first_restarts).unwrap().fatal
        })
    }

    #[test]
    fn a_new_pods_crashes_count_although_they_came_before_its_gate() {
        for verb in [Verb::Start, Verb::Restart] {
            assert_eq!(gives_up_at("etcd.pod", &[(verb, "etcd.pod")], &[2, 3, 4]), Some(3));
        }
    }

    #[test]
    fn the_earlier_restarts_of_anything_else_do_not_count() {
        let restarts = [7, 8, 9, 10];
        assert_eq!(gives_up_at("etcd.pod", &[], &restarts), Some(10));
        assert_eq!(gives_up_at("etcd.pod", &[(Verb::Restart, "kube-apiserver.pod")], &restarts), Some(10));
        assert_eq!(gives_up_at("etcd.service", &[(Verb::Reload, "etcd.service")], &restarts), Some(10));
    }
}
