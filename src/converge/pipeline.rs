//! From probes to a plan, for the runs that make the hosts match the inventory.

use std::collections::BTreeSet;

use time::OffsetDateTime;

use super::{
    Options, Prepared, Project, Survey, certificates, check_drains, lock, manifests, membership, preflight, recovery,
    secrets, supply,
};
use crate::compile::{self, Compiled, Inputs, Materials, Resolved};
use crate::error::Result;
use crate::event::Events;
use crate::execute::Fleet;
use crate::observe::cluster::ClusterState;
use crate::observe::objects::{KINDS, ObjectName};
use crate::plan::{self, Intent, Restarts, Scene, Site};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, Origin, Playbook};
use crate::settle::record::Record;
use crate::settle::{self, Member, Settled, pki, versions};

pub(super) async fn converge(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Prepared> {
    let Project { inventory, library, templates, .. } = project;
    let scope = &options.scope;
    scope.check_only(library)?;
    let mut survey = Survey::take_for_preflight(project, fleet, scope, options.commands, events).await?;
    let seed = recovery::enter_epoch(project, &mut survey, options, now)?;
    let old_record = survey.memory.record.as_ref();
    let needs_cluster =
        library.playbooks.iter().any(|playbook| scope.has_playbook(playbook) && templates.needs_cluster(playbook));
    let claims = if needs_cluster { survey.memory.check_claims(inventory, &survey.states) } else { Ok(()) };
    let claims = claims.map_err(|error| survey.with_causes(error));
    let mut members = preflight::members(project, fleet, options, &survey, claims, now, events).await?;
    let mut selected = project.select(scope, &members)?;
    let leaving: Vec<Member<'_>> =
        members.extract_if(.., |member| options.consent.leaving.contains(&member.name)).collect();
    selected.playbooks.retain(|index, _| leaving.iter().all(|member| member.index != *index));
    if options.intent == Intent::Renew {
        members.retain(|member| old_record.is_some_and(|record| record.hosts.contains_key(&member.name)));
    }
    let mut consent = options.consent.clone();
    if options.intent == Intent::Add {
        membership::check_newcomers(options, &survey)?;
        consent.readmitted.extend(
            members.iter().filter(|member| options.newcomers.contains(&member.index)).map(|member| member.name.clone()),
        );
    }
    let in_scope = |index: &usize| selected.playbooks.contains_key(index);

    events.status("resolving artifacts");
    let resolver = supply::resolver(project, events).await?;
    let chosen = || selected.playbooks.values().flatten();
    let mut artifacts: BTreeSet<&str> =
        chosen().flat_map(|playbook| &playbook.artifacts).map(|program| program.artifact.as_str()).collect();
    artifacts.retain(|name| options.restore.as_ref().is_none_or(|(restored, _)| restored != name));
    artifacts.retain(|_| options.intent != Intent::Renew);
    // Where nothing may restart, new hosts get what the others run.
    let held_back = |name: &str| {
        versions::held_back(inventory, old_record, name).filter(|_| options.restarts == Restarts::Deferred)
    };
    let artifact = |name: &str| held_back(name).unwrap_or_else(|| versions::artifact(inventory, old_record, name));
    let arches = members.iter().map(|member| (member.index, member.arch));
    let wants = manifests::wants(project, &selected.manifests, artifact);
    let (cluster, fetched, builds, images) = tokio::join!(
        async { if needs_cluster { observe(project, fleet, &survey).await } else { Ok(ClusterState::default()) } },
        manifests::builds(&resolver, &wants),
        supply::builds(project, &resolver, artifact, arches, |name| artifacts.contains(name)),
        async {
            if chosen().any(|playbook| playbook.ensures(Ensure::Images)) {
                supply::images(project, &resolver).await
            } else {
                Ok(compile::Archives::new())
            }
        },
    );
    let (cluster, fetched, mut builds, images) = (cluster?, fetched?, builds?, images?);
    let mut documents = manifests::documents(project, &resolver, &fetched).await?;
    // An add-on has no version for the record to keep.
    builds.extend(fetched.into_iter().filter(|(name, _)| library.artifacts().any(|known| known == name)));
    builds.extend(options.restore.clone());
    if options.intent == Intent::Renew {
        builds = certificates::recorded_builds(&survey)?;
    }

    events.status("planning");
    let mut settled = needs_cluster
        .then(|| settle::settle(inventory, library, &members, &survey.memory, &builds, &consent, now))
        .transpose()?;
    let mut materials =
        materials(project, options, settled.as_ref(), members.iter().filter(|member| in_scope(&member.index)), now)?;
    let mut notes = project.notes();
    if chosen().any(|playbook| playbook.ensures(Ensure::Tokens)) {
        notes.extend(secrets::add_tokens(project, &members, &mut materials)?);
    }
    if chosen().any(|playbook| playbook.ensures(Ensure::CalicoTls)) || documents.contains_key(versions::CALICO) {
        documents.extend(secrets::add_calico_tls(project, &mut materials)?);
    }
    let inputs = Inputs {
        inventory,
        access: &project.access,
        templates,
        documents: &documents,
        members: &members,
        record: settled.as_ref().map(|settled| &settled.target).or(old_record),
        resolved: Some(Resolved { materials: &materials, builds: &builds, images: &images }),
    };
    let mut compiled = compile::compile(&inputs, &selected.playbooks, &selected.manifests)?;
    if options.intent == Intent::Renew {
        compiled.keep_all_but_certificates(&members);
    }
    let arches = members.iter().map(|member| member.arch);
    resolver.check_bundled(&supply::image_needs(project, inputs.record, &compiled.manifests, arches))?;
    if let Some(settled) = &mut settled {
        let objects = compiled.manifests.iter().flat_map(|manifest| &manifest.objects);
        let kinds = objects.map(|object| ObjectName::of(object).kind).filter(|kind| !KINDS.contains(&kind.as_str()));
        settled.amend(old_record, kinds, &cluster);
    }
    let scene = Scene {
        inventory,
        library,
        release: Release::of(&inventory.cluster.kubernetes),
        members: &members,
        sites: &sites(project, options, &members, &compiled),
        cluster: &cluster,
        settled: settled.as_ref(),
        scope,
        drain: options.drain,
        intent: options.intent,
        restarts: options.restarts,
        newcomers: &options.newcomers,
        departures: &membership::departures(project, options, &leaving, old_record),
        edit: project.edit(),
        seed: seed.as_ref(),
    };
    let mut plan = plan::plan(&scene, &compiled.manifests).map_err(|error| survey.with_causes(error))?;
    plan.notes.splice(0..0, notes.into_iter().chain(strays(project, options, &members, old_record)));
    if options.intent != Intent::Renew {
        plan.notes.extend(certificates::warnings(&survey, &members, now));
    }

    let waiting = artifacts.iter().filter(|name| held_back(name).is_some());
    plan.notes.extend(waiting.map(|name| {
        format!("{name} stays at the cluster's version; `kpush up` or --converge-all moves it to the inventory's")
    }));

    check_drains(project, fleet, &survey, &plan, options.drain).await?;
    preflight::name_lock_holders(fleet, &plan, events).await;
    resolver.save_lock()?;
    let silent = survey.silent.iter().filter(|(index, _)| in_scope(index)).map(|(_, error)| error.clone()).collect();
    let leased = lock::hosts(project, &survey, |index| needs_cluster || in_scope(&index));
    Ok(Prepared { plan, silent, resolver: Some(resolver), leased })
}

/// The cluster, with kpush's objects of every kind that it has ever applied.
async fn observe(project: &Project, fleet: &impl Fleet, survey: &Survey) -> Result<ClusterState> {
    let mut cluster = survey.cluster(project, fleet).await;
    let kinds = survey.memory.record.as_ref().map(|record| &record.kinds).filter(|kinds| !kinds.is_empty());
    if let (Some(api), Some(kinds), Some(master)) = (&mut cluster.api, kinds, survey.best_master(project)) {
        api.objects.extend(fleet.objects(master, kinds).await.map_err(|error| error.at("listing the add-ons"))?);
    }
    Ok(cluster)
}

fn materials<'a>(
    project: &Project,
    options: &Options,
    settled: Option<&Settled>,
    members: impl Iterator<Item = &'a Member<'a>>,
    now: OffsetDateTime,
) -> Result<Materials> {
    let Some(Settled { keys, record, .. }) = settled else {
        return Ok(Materials::new());
    };
    let renewal = if options.intent == Intent::Renew { pki::Renewal::All } else { pki::Renewal::Due };
    let answered = members.filter_map(|member| Some((&member.name, member.state?)));
    answered
        .map(|(name, state)| {
            Ok((name.clone(), pki::materials(keys, record, &project.inventory.cluster, name, state, renewal, now)?))
        })
        .collect()
}

fn sites<'a>(
    project: &'a Project,
    options: &Options,
    members: &'a [Member<'a>],
    compiled: &'a Compiled,
) -> Vec<Site<'a>> {
    let unknown = options.consent.dropped_playbooks.iter().filter(|name| project.library.get(name).is_none());
    let dropped: Vec<Playbook> =
        unknown.map(|name| Playbook { name: name.clone(), origin: Origin::User, ..Playbook::default() }).collect();
    let site = |member: &'a Member<'a>| {
        let (state, playbooks, desired) =
            (member.state?, &project.playbooks[member.index], compiled.hosts.get(&member.name));
        let retires = |playbook: &&Playbook| {
            desired.is_some()
                && state.stamps.contains_key(&playbook.name)
                && playbooks.iter().all(|own| own.name != playbook.name)
        };
        let known = project.library.playbooks.iter().filter(|playbook| options.scope.has_playbook(playbook));
        Some(Site {
            member,
            state,
            playbooks,
            desired: desired.map_or(&[], Vec::as_slice),
            retiring: known.chain(&dropped).filter(retires).cloned().collect(),
        })
    };
    members.iter().filter_map(site).collect()
}

/// What the cluster has and the folder does not. It is reported, and never wiped.
fn strays(project: &Project, options: &Options, members: &[Member<'_>], record: Option<&Record>) -> Vec<String> {
    let listed: BTreeSet<_> = members.iter().map(|member| &member.name).collect();
    let hosts = record
        .iter()
        .filter(|record| record.founded)
        .flat_map(|record| record.hosts.keys())
        .filter(|name| !listed.contains(name) && !options.consent.leaving.contains(*name));
    let stamps = members.iter().filter_map(|member| member.state).flat_map(|state| state.stamps.keys());
    let playbooks: BTreeSet<&String> = stamps
        .filter(|name| project.library.get(name).is_none() && !options.consent.dropped_playbooks.contains(*name))
        .collect();
    hosts
        .map(|name| {
            format!(
                "{name} is in the cluster and not in the inventory, so it is left as it is; see `kpush remove-node`"
            )
        })
        .chain(playbooks.iter().map(|name| {
            format!("hosts have the playbook {name}, which is not in playbooks/; --drop-playbook {name} removes it")
        }))
        .collect()
}
