//! Plans one stage of a rotation. The next stage is planned only when a fresh probe of every master leaves nothing to do
//! for the present one, so no two masters are ever more than one stage apart.

use std::time::{Duration, UNIX_EPOCH};

use rcgen::KeyPair;
use time::OffsetDateTime;

use super::artifacts::{self, ResolvedArtifacts};
use super::stages::{self, Run};
use super::{Operation, Options, Prepared};
use crate::components::network;
use crate::decide::Decided;
use crate::decide::rotation::{check_masters, check_ownership};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::{ClusterReader, HostReader};
use crate::inventory::Role;
use crate::pki::keys::Keys;
use crate::pki::leaf::Renewal;
use crate::pki::rotation::KeyName;
use crate::plan::operations::rotation::{lose_with_keys, rewrite_first};
use crate::plan::{Action, Drain, Flag, Loss, Scope, Surveys};
use crate::probe::cluster::ClusterState;
use crate::probe::search::Search;
use crate::probe::tokens;
use crate::project::Project;
use crate::render::rotation::{API_SERVER, AUTHORITIES, CONTROLLER_MANAGER, is_rotated, unit_path};
use crate::state::rotation::{Rotation, Stage};

/// How far the operator asks a rotation to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// Begins or resumes it, as far as its pause if it has one.
    ToPause,
    /// Takes one that is under way to its end, and begins none.
    Finish,
}

/// What a plan does for its rotation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    /// It gives the masters what they lack of the present stage.
    CatchesUp,
    Advances,
    /// The command has nothing to do after it.
    #[default]
    Ends,
}

impl Options {
    pub fn rotating(key: KeyName, extent: Extent) -> Self {
        let only = [AUTHORITIES, API_SERVER, CONTROLLER_MANAGER].into_iter().map(str::to_owned).collect();
        let scope = Scope { only, ..Scope::default() };
        Self { operation: Operation::Rotate(key, extent), scope, drain: Drain::Skip, ..Self::default() }
    }
}

pub async fn rotate(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    (key, extent): (KeyName, Extent),
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let start = stages::probe(project, fleet, options, now, events).await?;
    let (keys, record) = start.probed.existing()?;
    let present = Rotation::of(keys, record.rotation);
    if let Some(other) = present.filter(|it| it.key != key) {
        return Err(Error::failed(other.describe()).help(format!("finish that first, with {}", other.command())));
    }
    let mut run = Run::select(project, fleet, options, &start, now, events).await?;
    let cluster = run.observe(fleet).await?;
    check_masters(&project.inventory, (&start.probed.stored, record), &run.members, &cluster)
        .map_err(|error| start.probed.with_causes(error))?;
    run.members.retain(|member| record.hosts.contains_key(&member.name));
    for member in run.members.iter().filter(|member| member.host.role == Role::Master) {
        let Some(state) = member.state else { continue };
        let units = [API_SERVER, CONTROLLER_MANAGER].map(|name| state.text(&unit_path(name)).unwrap_or_default());
        check_ownership(key, keys, state, units).map_err(|error| error.at(&member.name))?;
    }

    events.status("planning");
    let resolved = ResolvedArtifacts::recorded(project, record);
    let decide = || run.decide(&resolved)?.ok_or_else(|| Error::failed("the masters' playbooks use no keys"));
    let plan_for = async |decided: Decided| {
        let (mut rendered, _) = run.render(Some(&decided), &resolved, Renewal::Due).await?;
        rendered.keep_all_but(&run.members, is_rotated);
        rendered.name_signing_keys(&decided.keys, &run.members);
        let notes = run.complete_hosts(fleet, &mut rendered).await?;
        Ok::<_, Error>((run.plan(Some(decided), &rendered, (&cluster, &Surveys::new()), notes)?, rendered))
    };
    let (mut plan, mut rendered) = plan_for(decide()?).await?;
    let is_held = match present {
        None => extent == Extent::Finish,
        Some(rotation) => rotation.stage == Stage::Wait && extent == Extent::ToPause,
    };
    let (mut reached, mut progress) = (present, if is_held { Progress::Ends } else { Progress::CatchesUp });
    if !is_held && plan.is_empty() && plan.blockers.is_empty() {
        let mut next = decide()?;
        next.advance(key, now)?;
        reached = next.record.rotation;
        (plan, rendered) = plan_for(next).await?;
        progress = match reached.map(|it| it.stage) {
            None => Progress::Ends,
            Some(Stage::Wait) if extent == Extent::ToPause => Progress::Ends,
            Some(_) => Progress::Advances,
        };
    }

    plan.notes.extend(note(key, present, reached, extent));
    match reached.map(|it| (it.stage, key)) {
        Some((Stage::Drop, KeyName::EncryptionKey)) if progress == Progress::Advances => rewrite_first(&mut plan, keys),
        Some((Stage::Drop, KeyName::ServiceAccountKey)) if progress == Progress::Advances => {
            let holders = old_tokens(fleet, &cluster, keys, present, now).await?;
            lose_with_keys(&mut plan, holders.into_iter().map(|what| Loss::unnamed(Flag::InvalidateTokens, what)));
        }
        Some((Stage::Wait, _)) if progress == Progress::Ends => {
            plan.notes.extend(old_tokens(fleet, &cluster, keys, reached, now).await?);
        }
        _ => {}
    }
    let stages = plan.steps().any(|step| matches!(step.action, Action::Stage { .. }));
    let resolver = if stages { Some(artifacts::resolver(project, events).await?) } else { None };
    // Every master has answered, and a silent worker misses nothing.
    Ok(Prepared { progress, silent: Vec::new(), ..run.prepared(plan, &rendered, resolver) })
}

/// Tells the operator which stage the plan is of, and what follows it.
fn note(key: KeyName, present: Option<Rotation>, reached: Option<Rotation>, extent: Extent) -> Option<String> {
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
        (Stage::Wait, _) if extent == Extent::ToPause => "; once none is in use, run the command with --finish",
        _ => "",
    };
    Some(format!("{}{next}", rotation.describe()))
}

/// A line for each pod and Secret that may have a token of the spare key, in a rotation that is `waiting`.
async fn old_tokens(
    fleet: &impl ClusterReader,
    cluster: &ClusterState,
    keys: &Keys,
    waiting: Option<Rotation>,
    now: OffsetDateTime,
) -> Result<Vec<String>> {
    let Some(spare) = &keys.rotated.spare else { return Ok(Vec::new()) };
    let master = cluster.master.ok_or_else(|| {
        Error::failed("no API server answers, so kpush cannot tell what has tokens of the old key")
            .help("`kpush status` shows what is wrong")
    })?;
    let holders = fleet.search(master, &Search::TokenHolders).await?;
    let since = waiting.and_then(|it| it.since).unwrap_or(now.unix_timestamp());
    let since = UNIX_EPOCH + Duration::from_secs(since.clamp(0, u32::MAX.into()).unsigned_abs());
    let fetchers = Vec::from_iter(network::all().filter_map(|engine| engine.token_fetcher()));
    Ok(tokens::of_old_key(&holders, &fetchers, KeyPair::from_pem(&spare.secret)?.public_key_raw(), since, now.into()))
}
