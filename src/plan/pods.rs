//! Plans what static pods need before they can start: their images, and a kubelet. A kubelet usually follows the API
//! servers, and goes ahead of them only on a master where it could not start a pod as it is.

use std::collections::BTreeSet;

use super::diff::change::{Change, Impact, stepper};
use super::diff::units;
use super::graph::Graph;
use super::rollout::duty::Duty;
use super::{Action, ClusterView, Gate, HostAction, Part, RunOptions, Step, TargetHost, Turn, Verb};
use crate::components::kubelet;
use crate::components::pods::copied_manifest;
use crate::components::runtime::holds_containers;
use crate::error::{Error, Result};
use crate::kubeadm::takeover::is_untaken;
use crate::pki::leaf::{EXPIRED, FOREIGN, SUPERSEDED};
use crate::playbook::{Ensure, NODE_ROLLOUT, Origin, Phase, Playbook, pods};
use crate::probe::health::Check;
use crate::render::Desired;

pub const KUBELET: &str = "kubelet.service";

/// The image that the playbook's pod should run, and the one that its source on the host names.
fn images<'a>(target: &TargetHost<'a>, desired: &'a Desired) -> Option<(&'a str, Option<&'a str>)> {
    let path = pods::source_path(desired.playbook.pod()?);
    let wanted = pods::image_in(&desired.files.iter().find(|file| file.path == path)?.content.text)?;
    Some((wanted, target.state.text(&path).and_then(pods::image_in)))
}

impl Change {
    /// Notes the image that the playbook's pod is about to be started on. Another image counts as another build.
    pub(super) fn note_image(&mut self, target: &TargetHost<'_>, desired: &Desired) {
        let Some((name, (wanted, had))) = desired.playbook.pod().zip(images(target, desired)) else { return };
        if had != Some(wanted) {
            self.swaps.insert(pods::artifact_of(name).0.to_owned());
        }
        let live = target.state.health.unit(&pods::unit(name));
        let is_in_use = live.active == "active" && live.image.as_deref() == Some(wanted);
        self.pulls = (self.starts_a_pod() && !is_in_use).then(|| wanted.to_owned());
    }

    /// Another build of the kubelet may replace every static pod, which one of another minor does. So its change is
    /// guarded as a restart of etcd and the API server, and its gate waits until it has no pod left to replace.
    pub(super) fn expect_new_pods(&mut self, cluster: &ClusterView<'_>, target: &TargetHost<'_>) {
        let is_replaced = is_kubelets(&self.playbook) && self.good.is_some() && !self.swaps.is_empty();
        // A kubelet that goes ahead of the pods cannot wait for them, and one that takes over from kubeadm's keeps them.
        if !is_replaced || !has_pods(target) || lacks_kubelet(cluster, target) || is_untaken(target.state) {
            return;
        }
        self.downs.extend([Duty::Etcd, Duty::ApiServer]);
        if let Some(gate) = &mut self.gate {
            gate.checks.insert(Check::KeepsPods(kubelet::endpoint(target.member.host, target.member.node_ip())));
        }
    }

    /// Whether `expect_new_pods` found that the change may replace the master's pods.
    pub(super) fn replaces_pods(&self) -> bool {
        self.gate.iter().flat_map(|gate| &gate.checks).any(|check| matches!(check, Check::KeepsPods(_)))
    }

    fn starts_a_pod(&self) -> bool {
        self.touched.iter().any(|(verb, unit)| *verb != Verb::Stop && pods::is_pod(unit))
    }

    fn pull(&self) -> Option<Step> {
        let reason = "unless the host has it, and before anything stops";
        Some(Step::new(&self.playbook.name, Phase::Binaries, HostAction::Pull(self.pulls.clone()?), reason))
    }
}

fn has_pods(target: &TargetHost<'_>) -> bool {
    target.playbooks.iter().any(|playbook| playbook.pod().is_some())
}

fn is_kubelets(playbook: &Playbook) -> bool {
    playbook.ensures(Ensure::Node)
}

/// Whether the host's playbooks that `which` picks had their units up and passed their checks at the probe.
fn works(cluster: &ClusterView<'_>, target: &TargetHost<'_>, which: fn(&Playbook) -> bool) -> bool {
    target.playbooks.iter().filter(|playbook| which(playbook)).all(|playbook| {
        playbook.units.iter().all(|unit| target.state.health.unit(&unit.name).is_active())
            && units::is_well(&cluster.release, target, playbook)
    })
}

/// Whether the master's pods must wait for its runtime and its kubelet. A kubelet that runs on a certificate which is no
/// good may not start again, and replacing a pod without an API takes that.
fn lacks_kubelet(cluster: &ClusterView<'_>, target: &TargetHost<'_>) -> bool {
    let files = target.desired.iter().filter(|it| is_kubelets(&it.playbook)).flat_map(|desired| &desired.files);
    let is_refused = cluster.observed.api.is_none()
        && files.filter_map(|file| file.renewed).any(|why| [EXPIRED, FOREIGN, SUPERSEDED].contains(&why));
    has_pods(target)
        && (is_refused || !works(cluster, target, is_kubelets) || !works(cluster, target, holds_containers))
}

/// Refuses to start a pod on a master that will have nothing to run it with.
pub fn check(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &[Change]) -> Result<()> {
    let at = |error: Error| Err(error.at(&target.member.name));
    let touches_a_pod = changes.iter().flat_map(|change| &change.touched).any(|(_, unit)| pods::is_pod(unit));
    if let Some(error) = copied_manifest(&target.state.facts).filter(|_| touches_a_pod) {
        return at(error);
    }
    if !changes.iter().any(Change::starts_a_pod) {
        return Ok(());
    }
    if target.retiring.iter().any(|it| holds_containers(it)) {
        return at(Error::failed("it cannot get static pods and another runtime in one run")
            .help("change its runtime first, with `control_plane = \"services\"`"));
    }
    let stays_down = |which| !works(cluster, target, which) && changes.iter().all(|it| !which(&it.playbook));
    if stays_down(is_kubelets) || stays_down(holds_containers) {
        return at(Error::failed(
            "its static pods need its kubelet and its runtime, and this run leaves one of them down",
        )
        .help("run `kpush up` without --only"));
    }
    Ok(())
}

/// Moves the pulls of a master whose runtime works into its staging, which all that stops anything waits for. Image
/// archives are then loaded there too, since they may have what would be pulled.
pub fn pull_while_staging(cluster: &ClusterView<'_>, target: &TargetHost<'_>, changes: &mut [Change]) {
    if changes.iter().all(|change| change.pulls.is_none()) || !works(cluster, target, holds_containers) {
        return;
    }
    for change in changes {
        let loads = |step: &mut Step| matches!(step.action, Action::Host(HostAction::LoadImage { .. }));
        change.staging = change.work.extract_if(.., loads).collect();
        change.staging.extend(change.pull());
        change.pulls = None;
    }
}

/// The names of the playbooks that the host's kubelet comes after, with its own, but for those that wait for the API.
fn before_kubelet<'a>(cluster: &ClusterView<'a>) -> BTreeSet<&'a str> {
    let mut names = BTreeSet::new();
    // The library is in running order, so a playbook is seen before those that it comes after.
    for playbook in cluster.library.playbooks.iter().rev() {
        if is_kubelets(playbook) || names.contains(playbook.name.as_str()) {
            names.insert(playbook.name.as_str());
            names.extend(playbook.after.iter().map(String::as_str));
        }
    }
    let mut late: BTreeSet<&str> = pods::COMPONENTS.into();
    for playbook in cluster.library.playbooks.iter().filter(|playbook| !is_kubelets(playbook)) {
        if playbook.after.iter().chain(&playbook.after_masters).any(|name| late.contains(name.as_str())) {
            late.insert(&playbook.name);
        }
    }
    &names - &late
}

/// Takes out of a kubelet's change what needs the API, which is the wait for its Node and so the end of its stamp.
/// That rest keeps the kubelet's usual place in the plan.
fn split_off_node(cluster: &ClusterView<'_>, target: &TargetHost<'_>, change: &mut Change) -> Change {
    let mut rest = Change::empty(cluster, target, &change.playbook, Vec::new());
    (rest.gate, rest.resumes) = (change.gate.clone(), false);
    (rest.seal, rest.swaps) = (std::mem::take(&mut change.seal), std::mem::take(&mut change.swaps));
    change.gate = change.gate.take().map(|gate| Gate { node: None, ..gate });
    rest
}

/// Plans the kubelet of each master that `now` accepts and that lacks one, with all that it comes after, and then the
/// pulls that had to wait for the runtime. Those masters' pods wait for these turns.
pub fn start_kubelets(
    cluster: &ClusterView<'_>,
    run: &RunOptions<'_>,
    graph: &mut Graph,
    changes: &mut [Vec<Change>],
    now: impl Fn(&TargetHost<'_>) -> bool,
) -> Result<()> {
    let is_due = |target: &TargetHost<'_>| now(target) && lacks_kubelet(cluster, target);
    if !cluster.masters().any(is_due) {
        return Ok(());
    }
    let (names, mut early) = (before_kubelet(cluster), Vec::new());
    for (target, changes) in cluster.targets.iter().zip(&mut *changes) {
        let is_early = |it: &mut Change| is_due(target) && !it.retires && names.contains(it.playbook.name.as_str());
        let mut own = Vec::from_iter(changes.extract_if(.., is_early));
        for change in own.iter_mut().filter(|it| it.playbook.rollout() == NODE_ROLLOUT) {
            if change.playbook.origin != Origin::User {
                // The node is out of service as it is, and a turn in a batch would wait for its Node.
                (change.impact, change.stops, change.resumes) = (Impact::None, false, false);
            }
            if is_kubelets(&change.playbook) {
                changes.push(split_off_node(cluster, target, change));
            }
        }
        early.push(own);
    }
    super::add_rollouts(cluster, run, graph, &mut early, |_, _| true)?;

    for (target, changes) in cluster.masters().zip(changes).filter(|(target, _)| is_due(target)) {
        let host = &target.member.name;
        let mut needs = BTreeSet::from_iter(names.iter().filter_map(|name| graph.turn_of(host, name)));
        let pulls = Vec::from_iter(changes.iter().filter_map(Change::pull));
        if !pulls.is_empty() {
            let turn = Turn { host: Some(host.clone()), needs, parts: vec![Part::plain(pulls)], ..Turn::default() };
            needs = BTreeSet::from([graph.plan.push(turn)]);
        }
        graph.before_pods.insert(host.clone(), needs);
    }
    Ok(())
}

/// The steps after a founder's first start as a pod. The kubelet starts a pod again as it was, so one that kept the
/// bootstrap settings would found a second cluster if it ever lost its data.
pub fn after_founding(cluster: &ClusterView<'_>, target: &TargetHost<'_>, playbook: &Playbook) -> Vec<Step> {
    let Some(unit) = playbook.pod().map(pods::unit) else { return Vec::new() };
    let gate = Gate { units: [(unit.clone(), None)].into(), ..units::base_gate(cluster, target, playbook) };
    let actions = [
        (Action::Gate(gate), "etcd must have its first quorum"),
        (HostAction::Unit(Verb::Restart, unit).into(), "without the settings that found a cluster"),
    ];
    actions.into_iter().map(|(action, reason)| stepper(playbook)((action, reason.to_owned()))).collect()
}
