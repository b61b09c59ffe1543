//! Runs the preflight checks, and puts all that is wrong with the hosts into one report. Beyond the probe it asks only
//! whether joining hosts can reach their peers, whether a new floating address is free and who holds the package lock, so
//! a converged cluster is asked nothing.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use time::OffsetDateTime;

use super::{Options, ProbeResults};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::HostReader;
use crate::inventory::{Host, HostId};
use crate::plan::preflight::{self, CheckedHost, Dial, Finding, Preflight};
use crate::plan::{Action, HostAction, Intent, Plan};
use crate::probe::health::{Check, HealthRequest};
use crate::project::Project;
use crate::state::other_installers::KUBEADM_TRACE;
use crate::state::{Member, identify_each};

/// How many connections one request has a host try. Each is a process on that host.
const DIALS_AT_ONCE: usize = 100;

/// The hosts as preflight has judged them.
pub struct Judged<'a> {
    /// Every host that could be given a name and a node address, even if it is unfit.
    pub members: Vec<Member<'a>>,
    /// The hosts that cannot join and that the run goes on without, once for each reason.
    pub unfit: Vec<(HostId, Error)>,
}

/// Returns the hosts with their names and node addresses, or fails with everything that preflight refuses. `claims` is
/// the result of `StoredState::check_claims`, whose errors join the same report.
pub async fn members<'a>(
    project: &'a Project,
    fleet: &impl HostReader,
    options: &Options,
    probed: &'a ProbeResults,
    claims: Result<()>,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Judged<'a>> {
    let inventory = &project.inventory;
    let (members, unplaced) = identify_each(inventory, &probed.states, probed.stored.record.as_ref());
    let mut errors = probed.refusals();
    // A master that refused kpush has not shown what it holds, so errors about what the masters lack would mislead.
    if let Some(mut first) = claims.err().filter(|_| !probed.master_refused(&project.inventory)) {
        let others = std::mem::take(&mut first.others);
        // `check_claims` and `identify_each` both read a host's membership file, so report a damaged one only once.
        errors.extend([first].into_iter().chain(others).filter(|error| !unplaced.contains(error)));
    }
    errors.extend(unplaced);

    let leaves = |member: &Member<'_>| options.overrides.leaving.contains(&member.name);
    let by_id: BTreeMap<HostId, &Member<'_>> = members.iter().map(|member| (member.id, member)).collect();
    // Advice to clear such a host's ports and units would break the cluster that it belongs to.
    let refuses_kubeadm = !options.overrides.adopt && !errors.is_empty();
    let checked = |host: &'a Host| {
        let (id, member) = (host.id(), by_id.get(&host.id()).copied());
        let state = probed.states[id].as_ref().filter(|_| !member.is_some_and(leaves))?;
        if refuses_kubeadm && state.files.contains_key(KUBEADM_TRACE) {
            return None;
        }
        let selected = options.scope.has_host(host, member.map(|member| &member.name).or(host.name.as_ref()));
        let playbooks = project.playbooks[id].iter().filter(|it| selected && options.scope.has_playbook(it));
        let answered_after = probed.answered_after[id];
        Some(CheckedHost { id, host, state, member, playbooks: playbooks.cloned().collect(), answered_after })
    };
    let checked_hosts: Vec<CheckedHost<'_>> = inventory.hosts.iter().filter_map(checked).collect();
    let staying: Vec<Member<'_>> = members.iter().filter(|member| !leaves(member)).cloned().collect();
    let preflight = Preflight { inventory, checked_hosts: &checked_hosts, members: &staying, now };

    let mut findings = preflight.findings();
    let (failed_dials, vip_in_use) = tokio::join!(dial(fleet, &preflight), ask_vip(fleet, &preflight));
    findings.extend(preflight::blocked(&preflight, &failed_dials).into_iter().chain(vip_in_use));
    // A restore needs all of its hosts, and a run that fails anyway should report everything.
    let record = probed.stored.record.as_ref().filter(|_| errors.is_empty() && options.backup.is_none());
    let required = if options.intent == Intent::Add { options.newcomers.clone() } else { BTreeSet::new() };
    let unfit = record.map(|record| preflight::leave_out(&preflight, record, &required, &mut findings));
    preflight::report(errors, findings, |warning| events.warn(warning))?;
    Ok(Judged { members, unfit: unfit.unwrap_or_default() })
}

/// Has a master ask its network whether the floating address is free, before any keepalived takes it.
async fn ask_vip(fleet: &impl HostReader, preflight: &Preflight<'_>) -> Option<Finding> {
    let (asker, vip) = preflight::vip_asker(preflight)?;
    let question = HealthRequest { checks: [Check::Vacant(vip)].into(), ..HealthRequest::default() };
    let (_, said) = fleet.health(asker.id, &question).await.ok()?.failures.pop_first()?;
    preflight::vip_in_use(asker, vip, &said)
}

/// Has hosts try to connect to their peers, and returns each attempt that failed, with why. A host that cannot be asked
/// reports no failure.
async fn dial(fleet: &impl HostReader, preflight: &Preflight<'_>) -> Vec<(Dial, String)> {
    let dials = Vec::from_iter(preflight::dials(preflight));
    let batches = dials.chunk_by(|a, b| a.from == b.from).flat_map(|own| own.chunks(DIALS_AT_ONCE));
    let ask = async |host: usize, checks: BTreeSet<Check>| {
        let question = HealthRequest { checks, ..HealthRequest::default() };
        fleet.health(preflight.checked_hosts[host].id, &question).await.ok().map(|health| health.failures)
    };
    let try_batch = async |batch: &[Dial]| {
        let Some(failures) = ask(batch[0].from, batch.iter().map(Dial::call).collect()).await else {
            return Vec::new();
        };
        let outcomes = batch.iter().map(async |dial| {
            let why = match (dial.receipt(), failures.get(&dial.call())) {
                (None, why) => why?.clone(),
                // The caller could not send, which says nothing about the port.
                (Some(_), Some(_)) => return None,
                (Some(receipt), None) => ask(dial.to, [receipt.clone()].into()).await?.remove(&receipt)?,
            };
            Some((*dial, why))
        });
        join_all(outcomes).await.into_iter().flatten().collect()
    };
    join_all(batches.map(try_batch)).await.concat()
}

/// Warns of each process that holds the package lock where the plan installs packages. The step would otherwise wait
/// for it in silence.
pub async fn name_lock_holders(fleet: &impl HostReader, plan: &Plan, events: &Events) {
    let installing = plan
        .turns
        .iter()
        .filter(|turn| turn.steps().any(|step| matches!(step.action, Action::Host(HostAction::Packages { .. }))));
    let hosts: BTreeSet<_> = installing.filter_map(|turn| plan.host_ids.get_key_value(turn.host.as_ref()?)).collect();
    let question = &HealthRequest { checks: [Check::PackageLock].into(), ..HealthRequest::default() };
    let asked = hosts.into_iter().map(|(name, id)| async move {
        for holder in fleet.health(*id, question).await.unwrap_or_default().failures.values() {
            events.warn(format!("{name}: {holder}; installing packages waits up to 10 minutes for it"));
        }
    });
    join_all(asked).await;
}
