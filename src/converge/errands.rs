//! The runs that make nothing match the inventory: they settle and compile nothing, and are
//! otherwise planned, approved, locked and executed as any other.

use futures::future::join_all;
use time::OffsetDateTime;

use super::{Commands, Options, Prepared, Project, Survey, lock, losses, membership, unlisted};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::Fleet;
use crate::observe::cluster::ClusterState;
use crate::observe::health::{Check, Question};
use crate::plan::reboot::{self, Request, When};
use crate::plan::{Permits, Plan, Scene, Scope, Site, reset};
use crate::playbook::release::Release;
use crate::settle::memory::membership_of;
use crate::settle::{Member, Settled, roster};

#[derive(Clone, Default)]
pub enum Errand {
    #[default]
    Converge,
    Renew,
    Reboot(Request),
    Reset,
}

pub(super) async fn reboot(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    request: &Request,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let survey = Survey::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    let (keys, record) = survey.existing()?;
    survey.check_agreement()?;
    survey.memory.check_claims(&project.inventory, &survey.states)?;
    let members = roster(&project.inventory, &survey.states, Some(record))?;
    let selected = project.select(&options.scope, &members)?.playbooks;
    let sites: Vec<Site<'_>> = members.iter().filter_map(|member| site(project, member)).collect();
    let targets: Vec<&Site<'_>> = sites.iter().filter(|site| selected.contains_key(&site.member.index)).collect();

    let question = Question { checks: [Check::NeedsNoReboot].into(), ..Question::default() };
    let is_spared = async |site: &&Site<'_>| match (request.when, &request.command) {
        (When::Required, None) => match fleet.health(site.member.index, &question).await {
            Ok(health) => Ok(health.passes(&Check::NeedsNoReboot)),
            Err(error) => Err(error.at(&site.member.name)),
        },
        // What a command calls for is known only after it has run.
        _ => Ok(false),
    };
    let spared = Error::gather(join_all(targets.iter().map(is_spared)).await)?;
    let targets: Vec<reboot::Target<'_>> =
        targets.into_iter().zip(spared).map(|(site, spared)| reboot::Target { site, spared }).collect();

    events.status("planning");
    let settled = Settled::unchanged(keys, record);
    let cluster = survey.cluster(project, fleet).await;
    let scene = Scene { settled: Some(&settled), ..scene(project, options, &members, &sites, &cluster) };
    let mut plan = reboot::plan(&scene, &targets, request, now).map_err(|error| survey.with_causes(error))?;
    losses::add(fleet, &cluster, &mut plan, options.drain, &options.consent.leaving).await?;
    Ok(prepared(project, &survey, plan, |place| selected.contains_key(&place)))
}

pub(super) async fn reset(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    events: &Events,
) -> Result<Prepared> {
    let survey = Survey::take(project, fleet, &Scope::none(), Commands::Skip, events).await?;
    check_owners(project, &survey)?;
    let record = survey.memory.record.as_ref();
    let members = roster(&project.inventory, &survey.states, record)?;
    unlisted::check_reset(project, fleet, &survey, &members).await?;
    let sites: Vec<Site<'_>> = members.iter().filter_map(|member| membership::forsaken(project, member)).collect();
    let plan = reset::plan(&scene(project, options, &members, &sites, &ClusterState::default()), record);
    Ok(prepared(project, &survey, plan, |_| true))
}

/// One wrong address must not cost another cluster a host. Once the masters are wiped, only the name is left to go by.
fn check_owners(project: &Project, survey: &Survey) -> Result<()> {
    let (name, memory) = (&project.inventory.cluster.name, &survey.memory);
    let refusal = |whose: String| {
        Error::failed(whose)
            .help("check the addresses and `name` under [cluster]: `kpush reset` wipes only that cluster")
    };
    if let Some(record) = memory.record.as_ref().filter(|record| record.settings.name != *name) {
        return Err(refusal(format!("the masters have the cluster {}, and not {name}", record.settings.name)));
    }
    let distrusted = survey.silent.iter().filter(|(index, _)| survey.distrusted.contains(index));
    let mut errors = Vec::from_iter(distrusted.map(|(_, error)| error.clone()));
    for (host, state) in project.inventory.hosts.iter().zip(&survey.states) {
        let Some(joined) = state.as_ref().map(membership_of).transpose().map_err(|e| e.at(host.label()))?.flatten()
        else {
            continue;
        };
        if joined.cluster != *name || memory.keys.as_ref().is_some_and(|keys| keys.id != joined.id) {
            let whose = format!("this host belongs to another cluster: {} with id {}", joined.cluster, joined.id);
            errors.push(refusal(whose).at(host.label()));
        }
    }
    Error::all(errors)
}

fn site<'a>(project: &'a Project, member: &'a Member<'a>) -> Option<Site<'a>> {
    let playbooks = &project.playbooks[member.index];
    Some(Site { member, state: member.state?, playbooks, desired: &[], retiring: Vec::new() })
}

fn scene<'a>(
    project: &'a Project,
    options: &'a Options,
    members: &'a [Member<'a>],
    sites: &'a [Site<'a>],
    cluster: &'a ClusterState,
) -> Scene<'a> {
    Scene {
        inventory: &project.inventory,
        library: &project.library,
        release: Release::of(&project.inventory.cluster.kubernetes),
        members,
        sites,
        cluster,
        settled: None,
        scope: &options.scope,
        drain: options.drain,
        intent: options.intent,
        restarts: options.restarts,
        newcomers: &options.newcomers,
        departures: &[],
        edit: None,
        seed: None,
    }
}

fn prepared(project: &Project, survey: &Survey, plan: Plan, in_scope: impl Fn(usize) -> bool) -> Prepared {
    Prepared {
        plan,
        silent: survey.silent.iter().filter(|(place, _)| in_scope(*place)).map(|(_, error)| error.clone()).collect(),
        resolver: None,
        leased: lock::hosts(project, survey, |_| true),
        permits: Permits::default(),
    }
}
