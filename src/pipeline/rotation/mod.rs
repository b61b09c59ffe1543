//! Plans one stage of a rotation. The next stage is planned only when a fresh probe leaves nothing to do for the present
//! one, so no two hosts are ever more than one stage apart.

mod holders;

use holders::Holders;
use time::OffsetDateTime;

use super::artifacts::{self, ResolvedArtifacts};
use super::stages::{self, Run};
use super::vip;
use super::{Operation, Options, Prepared};
use crate::decide::Decided;
use crate::decide::rotation::{check_hosts, check_ownership};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::pki::leaf::Renewal;
use crate::pki::rotation::KeyName;
use crate::plan::operations::rotation::{
    await_publication, lose_with_keys, rewrite_first, spare_other_masters, withdraw_first,
};
use crate::plan::{Action, Drain, Flag, Loss, Scope, Surveys};
use crate::playbook::Library;
use crate::playbook::release::Release;
use crate::project::Project;
use crate::render::rotation::{concerns, is_rotated};
use crate::state::rotation::{Rotation, Stage};

/// What the operator asks of a rotation.
#[derive(Clone, Copy)]
pub struct Request {
    pub key: KeyName,
    pub extent: Extent,
    pub pods: Pods,
}

/// How far a rotation is to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// Begins or resumes it, as far as its pause if it has one.
    ToPause,
    /// Takes one that is under way to its end, and begins none.
    Finish,
}

/// What becomes, during the pause, of the pods that may trust only the old authority.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pods {
    Listed,
    Restarted,
}

/// What a plan does for its rotation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    /// It gives the hosts what they lack of the present stage.
    CatchesUp,
    Advances,
    /// The command has nothing to do after it.
    #[default]
    Ends,
}

impl Options {
    pub fn rotating(library: &Library, request: Request) -> Self {
        let concerned = library.playbooks.iter().filter(|playbook| concerns(request.key, playbook));
        let scope = Scope { only: concerned.map(|playbook| playbook.name.clone()).collect(), ..Scope::default() };
        Self { operation: Operation::Rotate(request), scope, drain: Drain::Skip, ..Self::default() }
    }
}

pub async fn rotate(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    request: Request,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let Request { key, extent, pods } = request;
    let start = stages::probe(project, fleet, options, now, events).await?;
    let (keys, record) = start.probed.existing()?;
    let present = Rotation::of(keys, record.rotation);
    check_request(request, present)?;
    let mut run = Run::select(project, fleet, options, &start, now, events).await?;
    let cluster = run.observe(fleet).await?;
    check_hosts(key, &project.inventory, (&start.probed.stored, record), &run.members, &cluster)
        .map_err(|error| start.probed.with_causes(error))?;
    run.members.retain(|member| record.hosts.contains_key(&member.name));
    for (member, state) in run.members.iter().filter_map(|member| Some((member, member.state?))) {
        check_ownership(key, keys, state).map_err(|error| error.at(&member.name))?;
        let is_dropped = |name: &&String| project.playbooks[member.id].iter().all(|own| own.name != **name);
        if let Some(name) = options.scope.only.iter().filter(is_dropped).find(|name| state.stamps.contains_key(*name)) {
            let error = Error::failed(format!("it has {name}, which the inventory no longer gives it"));
            return Err(error.at(&member.name).help("that would be left with the old key; run `kpush up` first"));
        }
    }

    events.status("planning");
    if key.is_authority() {
        vip::check_kept(&project.inventory, &run.members)?;
    }
    let resolved = ResolvedArtifacts::recorded(project, record);
    let holders = Holders { fleet, cluster: &cluster, inventory: &project.inventory, allowed: &options.allowed };
    let decide = || run.decide(&resolved)?.ok_or_else(|| Error::failed("the masters' playbooks use no keys"));
    let plan_for = async |decided: Decided| {
        let (mut rendered, _) = run.render(Some(&decided), &resolved, Renewal::Due).await?;
        rendered.keep_all_but(&run.members, |file| is_rotated(key, file));
        rendered.name_generations(&decided.keys, &run.members);
        let notes = run.complete_hosts(fleet, &mut rendered).await?;
        let (stage, unpublished) = (decided.record.rotation, holders.unpublished(&decided).await?);
        let mut plan = run.plan(Some(decided), &rendered, (&cluster, &Surveys::new()), notes)?;
        spare_other_masters(&mut plan);
        unpublished.into_iter().for_each(|awaited| await_publication(&mut plan, awaited));
        if let Some(paused) = stage.filter(|it| present == Some(*it) && pods == Pods::Restarted) {
            holders.restart_pods(&mut plan, paused).await?;
        }
        Ok::<_, Error>((plan, rendered))
    };
    let (mut plan, mut rendered) = plan_for(decide()?).await?;
    let is_held = match present {
        None => extent == Extent::Finish,
        Some(rotation) => rotation.stage == Stage::Wait && extent == Extent::ToPause,
    };
    let (mut reached, mut progress) = (present, if is_held { Progress::Ends } else { Progress::CatchesUp });
    if !is_held && plan.is_empty() && plan.blockers.is_empty() {
        // Pods' times come from the API servers, so the pause is dated by a master's clock.
        let clock = cluster.master.and_then(|id| start.probed.states[id].as_ref()?.conditions.clock);
        let mut next = decide()?;
        next.advance(key, now, clock.unwrap_or(now.unix_timestamp()))?;
        reached = next.record.rotation;
        (plan, rendered) = plan_for(next).await?;
        progress = match reached.map(|it| it.stage) {
            None => Progress::Ends,
            Some(Stage::Wait) if extent == Extent::ToPause && pods == Pods::Listed => Progress::Ends,
            Some(_) => Progress::Advances,
        };
    }

    plan.notes.extend(note(request, present, reached));
    let left = present.filter(|_| reached != present);
    match (left.map(|it| it.stage), reached) {
        (Some(Stage::Switch), _) if key == KeyName::EncryptionKey => rewrite_first(&mut plan, keys),
        (Some(Stage::Wait), _) => {
            let flag = if key.is_authority() { Flag::IgnorePods } else { Flag::InvalidateTokens };
            let lines = holders.of_old(keys, left, now).await?;
            plan.notes.extend(holders.people(keys, record).await?);
            lose_with_keys(&mut plan, lines.into_iter().map(|what| Loss::unnamed(flag, what)));
        }
        (Some(Stage::Drop), _) if key.is_authority() && key != KeyName::EtcdAuthority => {
            withdraw_first(&mut plan, &Release::of(&project.inventory.cluster.kubernetes));
        }
        (_, Some(paused)) if paused.stage == Stage::Wait && progress == Progress::Ends => {
            plan.notes.extend(holders.notes(keys, paused, pods, now).await?);
            plan.notes.extend(holders.people(keys, record).await?);
        }
        _ => {}
    }
    let stages = plan.steps().any(|step| matches!(step.action, Action::Stage { .. }));
    let resolver = if stages { Some(artifacts::resolver(project, events).await?) } else { None };
    // Every host that needs the key has answered, or is in maintenance and catches up as that ends.
    Ok(Prepared { progress, silent: Vec::new(), ..run.prepared(plan, &rendered, resolver) })
}

/// Refuses a second rotation beside the `present` one, a `--finish` that would leave clients no pause, and a flag that
/// must not begin one.
fn check_request(request: Request, present: Option<Rotation>) -> Result<()> {
    match present {
        Some(other) if other.key != request.key => {
            Err(Error::failed(other.describe()).help(format!("finish that first, with {}", other.command())))
        }
        Some(own) if own.key.is_authority() && own.stage == Stage::Trust && request.extent == Extent::Finish => {
            Err(Error::failed(format!("{}, so no client has had a chance to prepare", own.describe()))
                .help(format!("bring it to its pause first, with {}", own.command())))
        }
        None if request.pods == Pods::Restarted && request.extent == Extent::ToPause => {
            Err(Error::failed("--restart-pods is for the pause of a rotation, and none is under way")
                .help("begin one without that flag; outside a rotation, `kubectl rollout restart` replaces pods"))
        }
        _ => Ok(()),
    }
}

/// Tells the operator which stage the plan is of, and what follows it.
fn note(Request { key, extent, .. }: Request, present: Option<Rotation>, reached: Option<Rotation>) -> Option<String> {
    let Some(rotation) = reached else {
        return match (present, extent) {
            (Some(_), _) => Some(format!(
                "this ends the rotation of the {key}; earlier backups still hold the old key, so take a new one"
            )),
            (None, Extent::Finish) => Some(format!("no rotation of the {key} is under way")),
            (None, Extent::ToPause) => None,
        };
    };
    let next = match (rotation.stage, key) {
        (Stage::Trust, KeyName::EncryptionKey) => {
            "; `switch` and `drop` follow, and each restarts the API servers in turn"
        }
        (Stage::Trust, KeyName::ServiceAccountKey) => "; `switch` follows, and restarts the API servers in turn again",
        (Stage::Trust, _) => "; a pause follows",
        (Stage::Switch, _) if key.has(KeyName::KubernetesAuthority) => {
            "; kubeconfigs from before the pause stop working, and `drop` follows with another round of restarts"
        }
        (Stage::Switch, _) if key.is_authority() => "; `drop` follows, with another round of restarts",
        (Stage::Wait, KeyName::ServiceAccountKey) if extent == Extent::ToPause => {
            "; once none is in use, run the command with --finish"
        }
        (Stage::Wait, _) if extent == Extent::ToPause => "; once every client does too, run the command with --finish",
        _ => "",
    };
    Some(format!("{}{next}", rotation.describe()))
}
