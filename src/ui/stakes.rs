//! Says in one sentence what a plan puts at stake, for the question before it runs.

use std::collections::BTreeSet;

use super::summary::some_of;
use crate::plan::{Action, ApiAction, Flag, HostAction, MachineAction, Plan, Remains, Step, Turn, Verb};

/// The worst comes first: what is lost, whether the API goes away, and which hosts lose their pods.
pub fn sentence(plan: &Plan) -> String {
    let steps = || plan.turns.iter().flat_map(|turn| turn.steps().map(move |step| (turn, step)));
    let hosts = |accepts: fn(&Action) -> bool| {
        let chosen = steps().filter(|(turn, step): &(&Turn, &Step)| turn.disrupts && accepts(&step.action));
        BTreeSet::from_iter(chosen.filter_map(|(turn, _)| Some(turn.host.as_ref()?.as_str())))
    };
    let wiped = hosts(|action| matches!(action, Action::Host(HostAction::Wipe(Remains::State))));
    let losses = steps().filter(|(_, step)| !matches!(step.action, Action::Host(HostAction::Wipe(_))));
    let losses = losses.flat_map(|(_, step)| {
        step.losses.iter().filter(|loss| loss.flag != Flag::Command || !matches!(step.action, Action::Machine(_)))
    });
    let losses = BTreeSet::from_iter(losses.map(|loss| loss.what.as_str()));
    let deleted = hosts(|action| matches!(action, Action::Machine(MachineAction::Delete(_))));
    let expelled = BTreeSet::from_iter(steps().filter_map(|(_, step)| match &step.action {
        Action::Api(ApiAction::RemoveMember { name, .. }) => Some(name.as_str()),
        _ => None,
    }));
    let left = plan.masters.len();
    let redundancy = match left.saturating_sub(1) / 2 {
        0 => "no master may fail".to_owned(),
        spare => format!("{spare} of {left} masters may fail"),
    };
    let rebooted = hosts(|action| matches!(action, Action::Reboot { .. }));
    let restarted = hosts(|action| matches!(action, Action::Host(HostAction::Unit(Verb::Restart | Verb::Stop, _))));
    let commanded = hosts(|action| matches!(action, Action::Host(HostAction::Run(_))));
    let users = BTreeSet::from_iter(steps().filter_map(|(_, step)| match &step.action {
        Action::Host(HostAction::DropUser { name, .. }) if wiped.is_empty() => Some(name.as_str()),
        _ => None,
    }));
    let revoked = steps().find_map(|(turn, step)| match &step.action {
        Action::Api(ApiAction::Unbind { what, .. }) if turn.disrupts => Some(format!("revokes {what} for good")),
        _ => None,
    });
    let deletes = steps().any(|(_, step)| matches!(step.action, Action::Api(ApiAction::Prune(..)) | Action::Helm(_)));

    let named = |words: &str, names: BTreeSet<&str>| (!names.is_empty()).then(|| format!("{words} {}", some_of(names)));
    let stakes = [
        named("deletes, with their disks, the machines", deleted.clone()),
        named("wipes", &wiped - &deleted),
        losses.first().map(|first| match losses.len() {
            1 => format!("destroys {first}"),
            count => format!("destroys {first} and {} more", count - 1),
        }),
        plan.interrupts_api.then(|| "takes the API away for a while".to_owned()),
        named("takes out of etcd", expelled).map(|words| format!("{words}, after which {redundancy}")),
        named("deletes the accounts", users),
        revoked,
        named("drains", plan.drained()),
        named("reboots", rebooted.clone()),
        named("restarts or stops services on", &(&restarted - &wiped) - &rebooted),
        named("runs your commands on", &commanded - &wiped),
        (deletes && losses.is_empty()).then(|| "deletes or replaces objects in the cluster".to_owned()),
    ];
    match Vec::from_iter(stakes.into_iter().flatten()).join("; ").as_str() {
        "" => "This restarts or removes things that are serving.".to_owned(),
        all => format!("This {}.", super::printable(all)),
    }
}
