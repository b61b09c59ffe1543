//! The stages that `pipeline` puts in order. None of them changes a host.

use std::collections::{BTreeMap, BTreeSet};

use time::OffsetDateTime;

use super::project::Selected;
use super::reverts::Reverts;
use super::supply::{self, Supplies};
use super::{
    Options, Prepared, Project, Survey, access, encryption, lock, membership, objects, policies, preflight, recovery,
    secrets, unlisted,
};
use crate::artifact::Resolver;
use crate::compile::{self, Compiled, Inputs, Materials, Resolved};
use crate::error::Result;
use crate::event::Events;
use crate::execute::Fleet;
use crate::observe::cluster::{Api, ClusterState};
use crate::observe::objects::{KINDS, ObjectName, Objects};
use crate::plan::{self, Intent, Manifests, Permits, Plan, Restarts, Scene, Seed, Site, Unasked};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, Origin, Playbook};
use crate::settle::pki::{self, Renewal};
use crate::settle::record::Record;
use crate::settle::{self, Member, Settled, versions};

pub(super) struct Probed {
    /// As of the epoch that the run is for.
    pub survey: Survey,
    /// The snapshot, if that epoch begins with this run.
    seed: Option<Seed>,
}

/// A run whose hosts have passed preflight, with what its scope leaves of them and of the playbooks.
pub(super) struct Run<'a> {
    project: &'a Project,
    options: &'a Options,
    probed: &'a Probed,
    /// The hosts that stay, whatever the scope.
    pub members: Vec<Member<'a>>,
    leaving: Vec<Member<'a>>,
    selected: Selected<'a>,
    /// Whether any playbook within the scope needs the cluster's record or keys.
    needs_cluster: bool,
    now: OffsetDateTime,
}

pub(super) async fn probe(
    project: &Project,
    fleet: &impl Fleet,
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Probed> {
    options.scope.check_only(&project.library)?;
    let mut survey = Survey::take_for_preflight(project, fleet, &options.scope, options.commands, events).await?;
    if let Some(backup) = &options.backup {
        let left_out = unlisted::check_restore(project, fleet, &survey, &backup.record).await?;
        for name in left_out.iter().filter(|name| backup.record.hosts.keys().all(|saved| saved.as_str() != *name)) {
            events.warn(format!("{name} became a master after the backup, and is not listed; keep it switched off"));
        }
    }
    let seed = recovery::enter_epoch(project, &mut survey, options, now)?;
    if options.backup.is_none() {
        unlisted::spare_workers(project, fleet, &mut survey).await;
    }
    Ok(Probed { survey, seed })
}

impl<'a> Run<'a> {
    pub async fn select(
        project: &'a Project,
        fleet: &impl Fleet,
        options: &'a Options,
        probed: &'a Probed,
        now: OffsetDateTime,
        events: &Events,
    ) -> Result<Self> {
        let Project { inventory, library, templates, .. } = project;
        let (scope, survey) = (&options.scope, &probed.survey);
        let needs_cluster =
            library.playbooks.iter().any(|playbook| scope.has_playbook(playbook) && templates.needs_cluster(playbook));
        let claims = if needs_cluster { survey.memory.check_claims(inventory, &survey.states) } else { Ok(()) };
        let claims = claims.map_err(|error| survey.with_causes(error));
        let mut members = preflight::members(project, fleet, options, survey, claims, now, events).await?;

        let mut selected = project.select(scope, &members)?;
        let leaving: Vec<Member<'_>> =
            members.extract_if(.., |member| options.consent.leaving.contains(&member.name)).collect();
        selected.playbooks.retain(|index, _| leaving.iter().all(|member| member.index != *index));
        if options.intent == Intent::Add {
            membership::check_newcomers(project, options, survey)?;
        }
        membership::check_readmission(project, options, survey)?;
        Ok(Self { project, options, probed, members, leaving, selected, needs_cluster, now })
    }

    /// The cluster, with kpush's objects of every kind that it has ever applied.
    pub async fn observe(&self, fleet: &impl Fleet) -> Result<ClusterState> {
        // A user's playbook needs no record, but its turns on nodes still go by the Nodes and etcd's leader.
        if !self.needs_cluster && !self.members.iter().filter_map(|member| member.state).any(|state| state.is_node()) {
            return Ok(ClusterState::default());
        }
        let (project, survey) = (self.project, &self.probed.survey);
        let mut cluster = survey.cluster(project, fleet).await;
        let kinds = self.old_record().map(|record| &record.kinds).filter(|kinds| !kinds.is_empty());
        if let (Some(api), Some(kinds), Some(master)) = (&mut cluster.api, kinds, cluster.master) {
            objects::list(fleet, master, kinds, api).await;
        }
        Ok(cluster)
    }

    /// Adds what the manifests would overwrite, and what might go with the objects that they no longer have.
    pub async fn look_around(&self, fleet: &impl Fleet, compiled: &Compiled, cluster: &mut ClusterState) -> Result<()> {
        let Some((api, master)) = cluster.api.as_mut().zip(cluster.master) else {
            return Ok(());
        };
        objects::find_namesakes(fleet, master, &compiled.manifests, api).await;
        api.around.against_dns = policies::against_dns(fleet, master, &compiled.manifests, api).await?;
        if !api.around.against_dns.is_empty() && self.unasked() == Unasked::Refused {
            return Err(policies::refusal(&api.around.against_dns));
        }
        let stale = self.stale(compiled, api);
        if !stale.is_empty() {
            let kinds = self.old_record().map(|record| record.kinds.clone()).unwrap_or_default();
            api.around.dependents = objects::dependents(fleet, master, &stale, &kinds).await?;
        }
        Ok(())
    }

    pub async fn resolve(&self, resolver: &Resolver) -> Result<Supplies> {
        Supplies::resolve(self.project, resolver, self.options, self.old_record(), &self.members, &self.selected).await
    }

    /// None when the playbooks need no cluster.
    pub fn settle(&self, supplies: &Supplies) -> Result<Option<Settled>> {
        if !self.needs_cluster {
            return Ok(None);
        }
        let Self { project, options, members, .. } = self;
        let mut consent = options.consent.clone();
        if options.intent == Intent::Add {
            let newcomers = members.iter().filter(|member| options.newcomers.contains(&member.index));
            consent.readmitted.extend(newcomers.map(|member| member.name.clone()));
        }
        let (memory, builds) = (&self.probed.survey.memory, &supplies.builds);
        settle::settle(&project.inventory, &project.library, members, memory, builds, &consent, self.now).map(Some)
    }

    /// It comes with a note for each token or password that is not available, and one if policies will not be enforced.
    pub fn compile(
        &self,
        settled: Option<&Settled>,
        supplies: &Supplies,
        renewal: Renewal,
    ) -> Result<(Compiled, Vec<String>)> {
        let Self { project, members, selected, .. } = self;
        let ensured = |what: Ensure| selected.playbooks.values().flatten().any(|playbook| playbook.ensures(what));
        let mut materials = settled.map(|settled| self.materials(settled, renewal)).transpose()?.unwrap_or_default();
        let (mut documents, mut notes) = (supplies.documents.clone(), Vec::new());
        if let Some(settled) = settled.filter(|_| ensured(Ensure::Tokens)) {
            let memory = &self.probed.survey.memory;
            let carried = encryption::carried(self.probed.seed.as_ref(), memory, members)?;
            notes = secrets::add_tokens(project, members, settled, carried.as_ref(), self.unasked(), &mut materials)?;
            // A renewal leaves that file as it is, and must work whatever the masters have in it.
            if renewal == Renewal::Due {
                encryption::keep_keys(members.iter().chain(&self.leaving), memory, carried.as_ref(), &mut materials)?;
            }
        }
        if ensured(Ensure::CalicoTls) || documents.contains_key(versions::CALICO) {
            documents.extend(secrets::add_calico_tls(project, &mut materials)?);
        }
        notes.extend(settled.and_then(|settled| policies::left_out(&project.inventory, &settled.record)));
        let (access, kept) = access::with_masters_logins(project, members);
        notes.extend(kept);
        let inputs = Inputs {
            inventory: &project.inventory,
            access: &access,
            templates: &project.templates,
            documents: &documents,
            members,
            record: self.target(settled),
            resolved: Some(Resolved { materials: &materials, builds: &supplies.builds, images: &supplies.images }),
        };
        Ok((compile::compile(&inputs, &selected.playbooks, &selected.manifests)?, notes))
    }

    /// Refuses a bundle that would leave a host to pull an image.
    pub fn check_bundled(&self, resolver: &Resolver, settled: Option<&Settled>, compiled: &Compiled) -> Result<()> {
        let arches = self.members.iter().map(|member| member.arch);
        resolver.check_bundled(&supply::image_needs(self.project, self.target(settled), &compiled.manifests, arches))
    }

    /// `notes` come before the planner's own.
    pub fn plan(
        &self,
        mut settled: Option<Settled>,
        compiled: &Compiled,
        cluster: &ClusterState,
        mut notes: Vec<String>,
    ) -> Result<Plan> {
        let Self { project, options, probed, members, leaving, .. } = self;
        let old_record = self.old_record();
        let reverts = settled.as_ref().and_then(|settled| self.reverts(settled, compiled, cluster));
        if let Some(settled) = &mut settled {
            if let Some(reverts) = reverts.as_ref().filter(|reverts| reverts.history != settled.record.history) {
                settled.record.revision += u64::from(old_record == Some(&settled.record));
                settled.record.history = reverts.history.clone();
            }
            let objects = compiled.manifests.iter().flat_map(|manifest| &manifest.objects);
            let kinds = objects.map(|object| ObjectName::of(object).kind);
            settled.amend(old_record, kinds.filter(|kind| !KINDS.contains(&kind.as_str())), cluster);
        }
        let scene = Scene {
            inventory: &project.inventory,
            library: &project.library,
            release: Release::of(&project.inventory.cluster.kubernetes),
            members,
            sites: &sites(project, options, members, compiled),
            cluster,
            settled: settled.as_ref(),
            scope: &options.scope,
            drain: options.drain,
            intent: options.intent,
            restarts: options.restarts,
            newcomers: &options.newcomers,
            departures: &membership::departures(project, options, leaving, old_record),
            edit: project.edit(),
            seed: probed.seed.as_ref(),
        };
        let none = BTreeMap::new();
        let manifests = Manifests {
            all: &compiled.manifests,
            secrets: reverts.as_ref().map_or(&none, |reverts| &reverts.secrets),
            permits: &options.permits,
            unasked: self.unasked(),
        };
        let mut plan = plan::plan(&scene, &manifests).map_err(|error| probed.survey.with_causes(error))?;
        reverts.iter().for_each(|reverts| reverts.mark_tokens(&mut plan));
        notes.extend(cluster.api.as_ref().and_then(objects::note));
        plan.notes = [project.notes(), notes, strays(project, options, members, old_record), plan.notes].concat();
        Ok(plan)
    }

    pub fn prepared(&self, plan: Plan, resolver: Resolver) -> Prepared {
        let survey = &self.probed.survey;
        let silent = survey.silent.iter().filter(|(index, _)| self.in_scope(*index));
        Prepared {
            plan,
            silent: silent.map(|(_, error)| error.clone()).collect(),
            resolver: Some(resolver),
            leased: lock::hosts(self.project, survey, |index| self.needs_cluster || self.in_scope(index)),
            permits: Permits::default(),
        }
    }

    /// Only a command that takes the flags can be refused for want of one.
    fn unasked(&self) -> Unasked {
        let Options { restarts, backup, intent, unasked, .. } = self.options;
        let takes_none = *restarts == Restarts::Deferred || backup.is_some() || *intent == Intent::Renew;
        if takes_none { Unasked::LeftOut } else { *unasked }
    }

    /// The objects that this run may prune.
    fn stale(&self, compiled: &Compiled, api: &Api) -> Objects {
        let Options { restarts, scope, permits, .. } = self.options;
        if *restarts == Restarts::Deferred || !api.around.unread.is_empty() {
            return Objects::new();
        }
        plan::stale(&self.project.library, scope, permits, &compiled.manifests, &api.objects)
    }

    /// None for a renewal, which changes no token and no Secret.
    fn reverts(&self, settled: &Settled, compiled: &Compiled, cluster: &ClusterState) -> Option<Reverts> {
        if self.options.intent == Intent::Renew {
            return None;
        }
        let (api, unasked) = (cluster.api.as_ref(), self.unasked());
        let mut reverts = Reverts::new(settled, self.options.restarts);
        reverts.judge_tokens(self.project, &self.members, compiled);
        reverts.judge_secrets(&compiled.manifests, api, unasked);
        if let Some(api) = api.filter(|api| api.around.unread.is_empty() && unasked == Unasked::Refused) {
            reverts.revoke(&self.stale(compiled, api));
            if self.options.scope.is_whole() {
                reverts.revoke_vanished(&compiled.manifests, &api.objects);
            }
        }
        Some(reverts)
    }

    fn in_scope(&self, index: usize) -> bool {
        self.selected.playbooks.contains_key(&index)
    }

    fn old_record(&self) -> Option<&'a Record> {
        self.probed.survey.memory.record.as_ref()
    }

    /// The record that files are made from.
    fn target<'s>(&'s self, settled: Option<&'s Settled>) -> Option<&'s Record> {
        settled.map(|settled| &settled.target).or(self.old_record())
    }

    fn materials(&self, Settled { keys, record, .. }: &Settled, renewal: Renewal) -> Result<Materials> {
        let cluster = &self.project.inventory.cluster;
        let chosen = self.members.iter().filter(|member| self.in_scope(member.index));
        let answered = chosen.filter_map(|member| Some((&member.name, member.state?)));
        answered
            .map(|(name, state)| {
                Ok((name.clone(), pki::materials(keys, record, cluster, name, state, renewal, self.now)?))
            })
            .collect()
    }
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
