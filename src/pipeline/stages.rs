//! The stages of planning a run, which `converge` calls in order. None of them changes a host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use time::OffsetDateTime;

use super::artifacts::{self, ResolvedArtifacts};
use super::reverts::Reverts;
use super::{
    Commands, Options, Prepared, ProbeResults, addons, adoption, credentials, encryption, lock, membership, objects,
    playbooks, policies, preflight, restore, secrets, unlisted,
};
use crate::artifact::Resolver;
use crate::decide::{self, Decided};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::execute::survey;
use crate::host::{ClusterReader, HostReader};
use crate::inventory::{Host, HostId, Role};
use crate::kubeadm::takeover::Takeover;
use crate::names::HostName;
use crate::pki::leaf::Renewal;
use crate::plan::diff::prune;
use crate::plan::operations::credentials::is_enforced;
use crate::plan::operations::rotation::undo_rotations;
use crate::plan::{
    self, Action, AllowedLosses, ClusterView, Intent, Manifests, Plan, Restarts, RestoreSource, RunOptions, Surveys,
    TargetHost, WithoutFlag,
};
use crate::playbook::release::Release;
use crate::playbook::{Ensure, HELM_PLAYBOOK, Library, Origin, Playbook};
use crate::probe::cluster::{Api, ClusterState};
use crate::probe::objects::{KINDS, ObjectName, Objects};
use crate::project::{Project, Selected, logins};
use crate::render::{self, Inputs, PkiFiles, Rendered, Resolved, pki_files};
use crate::state::Member;
use crate::state::record::Record;

/// What the probe stage found, from which the later stages work.
pub struct Start {
    /// The probe results, as the hosts will look once a restore begins or discarded masters are stopped.
    pub probed: ProbeResults,
    /// The snapshot to restore, if a restore begins with this run.
    restore: Option<RestoreSource>,
    /// The host whose maintenance this run ends.
    returning: Option<HostName>,
    /// What this run takes over from kubeadm.
    pub takeover: Option<Takeover>,
}

/// A run whose hosts have passed preflight, with the hosts and playbooks that its scope selects.
pub struct Run<'a> {
    project: &'a Project,
    options: &'a Options,
    start: &'a Start,
    /// Every host that is not being removed, within the scope or not.
    pub members: Vec<Member<'a>>,
    leaving: Vec<Member<'a>>,
    /// The hosts that preflight has left out, once for each reason. They count as hosts that did not answer.
    unfit: Vec<(HostId, Error)>,
    selected: Selected<'a>,
    /// Whether any playbook within the scope needs the cluster's record or keys.
    needs_cluster: bool,
    now: OffsetDateTime,
}

/// Probes the hosts, chooses the run's epoch, and guards against taking hosts from masters that are not listed.
pub async fn probe(
    project: &Project,
    fleet: &(impl ClusterReader + HostReader),
    options: &Options,
    now: OffsetDateTime,
    events: &Events,
) -> Result<Start> {
    options.scope.check_only(&project.library)?;
    let mut probed = ProbeResults::take_for_preflight(project, fleet, &options.scope, options.commands, events).await?;
    let takeover = Box::pin(adoption::enter(project, fleet, options, &mut probed, now)).await?;
    let returning = options.scope.limit.first().filter(|_| options.intent == Intent::EndMaintenance);
    let returning = returning.map(|word| probed.returning(&project.inventory, word)).transpose()?;
    if options.backup.is_none() {
        let is_meant = |name: &HostName| returning.as_ref() == Some(name) || options.overrides.leaving.contains(name);
        probed.spare_maintenance(&project.inventory, is_meant);
        probed.spare_strays(&project.inventory, &options.overrides);
    }
    let mut bindings = None;
    if let Some(backup) = &options.backup {
        bindings = probed.bindings(&project.inventory, fleet).await.ok();
        let left_out = unlisted::check_restore(&project.inventory, fleet, &probed, &backup.record).await?;
        for name in left_out.iter().filter(|name| backup.record.hosts.keys().all(|saved| saved.as_str() != *name)) {
            events.warn(format!("{name} became a master after the backup, and is not listed; keep it switched off"));
        }
    }
    let restore = restore::enter_epoch(&project.inventory, &mut probed, (options, bindings.as_ref()), now)?;
    if options.backup.is_none() {
        unlisted::check_move(&project.inventory, fleet, &probed).await?;
        unlisted::spare_workers(&project.inventory, fleet, &mut probed).await;
    }
    Ok(Start { probed, restore, returning, takeover })
}

impl<'a> Run<'a> {
    /// Runs preflight, names the hosts, and applies `--limit` and `--only`.
    pub async fn select(
        project: &'a Project,
        fleet: &impl HostReader,
        options: &'a Options,
        start: &'a Start,
        now: OffsetDateTime,
        events: &Events,
    ) -> Result<Self> {
        let Project { inventory, library, templates, .. } = project;
        let (scope, probed) = (&options.scope, &start.probed);
        let needs_cluster =
            library.playbooks.iter().any(|playbook| scope.has_playbook(playbook) && templates.needs_cluster(playbook));
        let claims = if needs_cluster { probed.stored.check_claims(inventory, &probed.states) } else { Ok(()) };
        let claims = claims.map_err(|error| probed.with_causes(error));
        let preflight::Judged { mut members, unfit } =
            preflight::members(project, fleet, options, probed, claims, now, events).await?;

        let mut selected = project.select(scope, &members)?;
        members.retain_mut(|member| {
            if unfit.iter().all(|(id, _)| *id != member.id) {
                return true;
            }
            let recorded = probed.stored.record.as_ref().and_then(|record| record.hosts.get(&member.name));
            recorded.map(|old| (member.state, member.node_ips, member.arch) = (None, old.node_ips, old.arch)).is_some()
        });
        let leaving: Vec<Member<'_>> =
            members.extract_if(.., |member| options.overrides.leaving.contains(&member.name)).collect();
        leaving.iter().for_each(|member| selected.playbooks.remove(member.id));
        if options.intent == Intent::Add {
            membership::check_newcomers(&project.inventory, options, probed)?;
        }
        membership::check_readmission(&project.library, options, probed)?;
        Ok(Self { project, options, start, members, leaving, unfit, selected, needs_cluster, now })
    }

    /// Reads the cluster's state, with kpush's objects of every kind that it has ever applied.
    pub async fn observe(&self, fleet: &impl ClusterReader) -> Result<ClusterState> {
        // A user's playbook needs no record, but rolling it out on nodes still needs the Nodes and etcd's leader.
        if !self.needs_cluster && !self.members.iter().filter_map(|member| member.state).any(|state| state.is_node()) {
            return Ok(ClusterState::default());
        }
        let inventory = &self.project.inventory;
        let has_addons = self.selected.manifests.iter().any(|playbook| playbook.addon().is_some());
        let mut cluster = self.start.probed.cluster_with_addons(inventory, fleet, has_addons).await;
        // Only a cluster that has revoked a credential pays for this request.
        let has_revoked = self.old_record().is_some_and(|record| !record.revoked.is_empty());
        let is_enforced = has_revoked && is_enforced(&self.project.library, &self.options.scope);
        if let Some(api) = cluster.api.as_mut().filter(|_| is_enforced) {
            api.around.bindings = self.start.probed.bindings(inventory, fleet).await.ok();
        }
        Ok(cluster)
    }

    /// Gives the hosts' playbooks their secrets, and runs the checks that had to be rendered first. Returns a note for each
    /// playbook that has to be left out.
    pub async fn complete_hosts(&self, fleet: &impl HostReader, rendered: &mut Rendered) -> Result<Vec<String>> {
        if self.options.commands == Commands::Check {
            playbooks::run_checks(fleet, &self.members, rendered).await?;
        }
        playbooks::add_secrets(self.project, rendered, self.without_flag()).await
    }

    /// Gives the add-ons their secrets and their charts. One that has to be left out is hidden from the planner, in the
    /// cluster too, and gets a note.
    pub async fn complete(
        &self,
        resolver: &Resolver,
        rendered: &mut Rendered,
        cluster: &mut ClusterState,
    ) -> Result<Vec<String>> {
        addons::add_archives(self.project, resolver, &mut rendered.manifests).await?;
        let left_out = addons::add_secrets(self.project, &mut rendered.manifests, self.without_flag()).await?;
        if let Some(api) = &mut cluster.api {
            api.objects.retain(|_, object| left_out.iter().all(|(name, _)| *name != object.playbook));
        }
        Ok(left_out.into_iter().map(|(_, note)| note).collect())
    }

    /// Adds to `cluster` the objects that the manifests would overwrite or replace, and those that a deletion might take
    /// along. Returns the releases that may change. Fails if a NetworkPolicy would block CoreDNS's new port.
    pub async fn read_neighbours(
        &self,
        fleet: &impl ClusterReader,
        rendered: &Rendered,
        cluster: &mut ClusterState,
    ) -> Result<Surveys> {
        let Some((api, master)) = cluster.api.as_mut().zip(cluster.master) else {
            return Ok(Surveys::new());
        };
        let (Options { scope, restarts, .. }, manifests) = (self.options, &rendered.manifests);
        objects::find_namesakes(fleet, master, manifests, api).await;
        api.around.against_dns = policies::against_dns(fleet, master, manifests, api).await?;
        if !api.around.against_dns.is_empty() && self.without_flag() == WithoutFlag::Refused {
            return Err(policies::refusal(&api.around.against_dns));
        }
        if *restarts == Restarts::Allowed {
            let server_side = Release::of(&self.project.inventory.cluster.kubernetes).server_side_apply;
            objects::find_immutable(fleet, master, manifests, server_side, api).await?;
        }
        let stale = self.stale(rendered, api);
        if !stale.is_empty() || !api.around.immutable.is_empty() {
            let kinds = self.old_record().map(|record| record.kinds.clone()).unwrap_or_default();
            api.around.dependents = survey::dependents(fleet, master, &stale, &kinds).await?;
        }
        addons::surveys(self.project, fleet, (master, api), manifests, (scope, *restarts)).await
    }

    pub async fn resolve(&self, resolver: &Resolver) -> Result<ResolvedArtifacts> {
        ResolvedArtifacts::resolve(
            self.project,
            resolver,
            self.options,
            self.old_record(),
            &self.members,
            &self.selected,
        )
        .await
    }

    /// Decides the next record and the keys. None when no selected playbook needs a cluster.
    pub fn decide(&self, resolved: &ResolvedArtifacts) -> Result<Option<Decided>> {
        if !self.needs_cluster {
            return Ok(None);
        }
        let Self { project, options, members, .. } = self;
        unlisted::check_founding(&project.inventory, &self.start.probed)?;
        let mut overrides = options.overrides.clone();
        if options.intent == Intent::Add {
            let newcomers = members.iter().filter(|member| options.newcomers.contains(&member.id));
            overrides.readmitted.extend(newcomers.map(|member| member.name.clone()));
        }
        let (stored, builds) = (&self.start.probed.stored, (&resolved.builds, &resolved.held));
        decide::decide(&project.inventory, &project.library, members, stored, builds, &overrides, self.now).map(Some)
    }

    /// Renders the hosts' files and the manifests. Also returns a note for each token or password that is not
    /// available, and one if policies will not be enforced.
    pub async fn render(
        &self,
        decided: Option<&Decided>,
        resolved: &ResolvedArtifacts,
        renewal: Renewal,
    ) -> Result<(Rendered, Vec<String>)> {
        let Self { project, members, selected, .. } = self;
        let ensured = |what: Ensure| selected.playbooks.values().flatten().any(|playbook| playbook.ensures(what));
        let mut pki_files = decided.map(|decided| self.pki_files(decided, renewal)).transpose()?.unwrap_or_default();
        let (mut documents, mut notes) = (resolved.documents.clone(), Vec::new());
        if let Some(decided) = decided.filter(|_| ensured(Ensure::Tokens)) {
            let stored = &self.start.probed.stored;
            let backup_secrets = encryption::backup_secrets(self.start.restore.as_ref(), stored, members)?;
            notes = secrets::add_tokens(
                project,
                members,
                decided,
                backup_secrets.as_ref(),
                self.without_flag(),
                &mut pki_files,
            )
            .await?;
            // A renewal does not touch `encryption.yaml`, and must work even if the masters' copies differ.
            if renewal == Renewal::Due {
                encryption::keep_keys(
                    members.iter().chain(&self.leaving),
                    (stored, &decided.keys, decided.record.has_kubeadm_hosts()),
                    backup_secrets.as_ref(),
                    &mut pki_files,
                )?;
            }
        }
        if ensured(Ensure::NetworkTls) || documents.contains_key(project.inventory.network.engine.name()) {
            documents.extend(secrets::add_network_tls(project, &mut pki_files)?);
        }
        notes.extend(decided.and_then(|decided| policies::left_out(&project.inventory, &decided.record)));
        logins::ask_for(&project.access, &selected.playbooks).await;
        let (access, kept) = logins::with_masters_logins(project, members);
        notes.extend(kept);
        let inputs = Inputs {
            inventory: &project.inventory,
            access: &access,
            templates: &project.templates,
            documents: &documents,
            members,
            record: self.target(decided),
            resolved: Some(Resolved {
                pki_files: &pki_files,
                builds: &resolved.builds,
                held: &resolved.held,
                images: &resolved.images,
            }),
        };
        let mut rendered = render::render(&inputs, &selected.playbooks, &selected.manifests)?;
        decided.iter().for_each(|decided| rendered.name_generations(&decided.keys, members));
        if let Some(record) = self.target(decided) {
            notes.extend(credentials::leave_out(&record.revoked, &mut rendered.manifests));
        }
        Ok((rendered, notes))
    }

    /// Refuses a bundle that would leave a host to pull an image.
    pub fn check_bundled(
        &self,
        resolver: &Resolver,
        decided: Option<&Decided>,
        rendered: &Rendered,
        surveys: &Surveys,
    ) -> Result<()> {
        let arches = self.members.iter().map(|member| member.arch);
        resolver.check_bundled(&artifacts::image_needs(
            &self.project.inventory,
            self.target(decided),
            (rendered.manifests.iter().flat_map(|manifest| &manifest.objects))
                .chain(surveys.values().flat_map(|survey| survey.rendered.iter().flatten())),
            arches,
        ))
    }

    /// Plans the steps that take the hosts to what was rendered. `notes` are shown before the planner's own.
    pub fn plan(
        &self,
        mut decided: Option<Decided>,
        rendered: &Rendered,
        (cluster, surveys): (&ClusterState, &Surveys),
        mut notes: Vec<String>,
    ) -> Result<Plan> {
        let Self { project, options, start, members, leaving, .. } = self;
        let old_record = self.old_record();
        let reverts = decided.as_ref().and_then(|decided| self.reverts(decided, rendered, (cluster, surveys)));
        if let Some(decided) = &mut decided {
            if let Some(reverts) = reverts.as_ref().filter(|reverts| reverts.history != decided.record.history) {
                decided.record.revision += u64::from(old_record == Some(&decided.record));
                decided.record.history = reverts.history.clone();
            }
            let objects = rendered.manifests.iter().flat_map(|manifest| &manifest.objects);
            let kinds = objects.map(|object| ObjectName::of(object).kind);
            decided.amend(old_record, kinds.filter(|kind| !KINDS.contains(&kind.as_str())), cluster);
        }
        let mut dropped = options.overrides.dropped_playbooks.clone();
        let dropped_earlier = decided.iter().filter(|_| options.scope.only.is_empty() && options.backup.is_none());
        dropped.extend(dropped_earlier.flat_map(|decided| decided.record.dropped_playbooks.clone()));
        let targets = targets(project, (options, &dropped), members, rendered);
        let view = ClusterView {
            decided: decided.as_ref(),
            ..ClusterView::new(&project.inventory, &project.library, members, &targets, cluster)
        };
        let run = RunOptions {
            removals: &membership::removals(&project.library, options, leaving, old_record),
            edit: project.edit(),
            restore: start.restore.as_ref(),
            returning: start.returning.as_ref(),
            takeover: start.takeover.as_ref(),
            changing_pool: &match &decided {
                Some(decided) => decided.record.changing_pool.clone(),
                None => old_record.map(|record| decide::hosts::changing_pool(record, members)).unwrap_or_default(),
            },
            ..options.for_planner()
        };
        let none = BTreeMap::new();
        let manifests = Manifests {
            all: &rendered.manifests,
            secrets: reverts.as_ref().map_or(&none, |reverts| &reverts.secrets),
            surveys,
            allowed: &options.allowed,
            without_flag: self.without_flag(),
        };
        let explain = |error| start.probed.explain_refusal(&project.inventory, &options.overrides.leaving, error);
        let mut plan = plan::plan(&view, &run, &manifests).map_err(explain)?;
        plan.blockers = plan.blockers.into_iter().map(explain).collect();
        if let Some(record) = old_record.filter(|_| decided.is_none() && start.probed.sides.len() <= 1) {
            plan::record::note_playbooks(&view, record, &mut plan);
        }
        reverts.iter().for_each(|reverts| reverts.mark_tokens(&mut plan));
        undo_rotations(&mut plan, &start.probed.stored.unrotated);
        notes.extend(cluster.api.as_ref().and_then(objects::note).into_iter().chain(start.probed.maintenance_notes()));
        plan.notes =
            [project.notes(), notes, strays(&project.library, (options, &dropped), members, old_record), plan.notes]
                .concat();
        Ok(plan)
    }

    pub fn prepared(&self, plan: Plan, rendered: &Rendered, resolver: Option<Resolver>) -> Prepared {
        let (inventory, probed) = (&self.project.inventory, &self.start.probed);
        let silent = probed.missed().chain(&self.unfit).filter(|(id, _)| self.in_scope(*id));
        let uses_masters = plan.steps().any(|step| step.playbook == "record" || matches!(step.action, Action::Api(_)));
        // An unfit master is leased all the same, since the lock needs a majority of the listed masters.
        let is_leased = |host: &Host| match (host.role, host.id()) {
            (Role::Master, id) => self.needs_cluster || self.in_scope(id) || uses_masters,
            (Role::Worker, id) => {
                (self.needs_cluster || self.in_scope(id)) && self.unfit.iter().all(|(it, _)| *it != id)
            }
        };
        Prepared {
            plan,
            silent: silent.map(|(_, error)| error.clone()).collect(),
            progress: Default::default(),
            has_unfit: !self.unfit.is_empty() || !probed.distrusted.is_empty(),
            has_maintenance: !probed.in_maintenance.is_empty(),
            resolver,
            leased: lock::hosts(inventory, probed, is_leased),
            held: None,
            allowed: AllowedLosses::default(),
            approvals: super::Approvals::found(inventory, probed),
            secrets: rendered.revealed.clone(),
            backup: None,
        }
    }

    /// What to do with a change that needs a flag. A command that takes no such flag leaves it out instead of failing.
    fn without_flag(&self) -> WithoutFlag {
        let Options { restarts, backup, without_flag, .. } = self.options;
        let takes_none = *restarts == Restarts::Deferred || backup.is_some() || self.options.changes_only_keys();
        if takes_none { WithoutFlag::LeftOut } else { *without_flag }
    }

    /// The objects that this run may prune.
    fn stale(&self, rendered: &Rendered, api: &Api) -> Objects {
        let Options { restarts, scope, allowed, .. } = self.options;
        if *restarts == Restarts::Deferred || !api.around.unread.is_empty() {
            return Objects::new();
        }
        prune::stale(&self.project.inventory, &self.project.library, scope, allowed, &rendered.manifests, &api.objects)
    }

    /// Compares the run's tokens and Secrets with their history. None for a run that changes neither.
    fn reverts(
        &self,
        decided: &Decided,
        rendered: &Rendered,
        (cluster, surveys): (&ClusterState, &Surveys),
    ) -> Option<Reverts> {
        if self.options.changes_only_keys() {
            return None;
        }
        let (api, without_flag) = (cluster.api.as_ref(), self.without_flag());
        let mut reverts = Reverts::new(decided, self.options.restarts);
        reverts.judge_tokens(&self.project.inventory, &self.members, rendered);
        reverts.judge_secrets(&rendered.manifests, api, without_flag);
        reverts.judge_charts(surveys, without_flag);
        if let Some(api) = api.filter(|api| api.around.unread.is_empty() && without_flag == WithoutFlag::Refused) {
            reverts.revoke(&self.stale(rendered, api));
            if self.options.scope.is_whole() {
                reverts.revoke_vanished(&rendered.manifests, &api.objects);
            }
        }
        Some(reverts)
    }

    fn in_scope(&self, id: HostId) -> bool {
        self.selected.playbooks.has(id)
    }

    fn old_record(&self) -> Option<&'a Record> {
        self.start.probed.stored.record.as_ref()
    }

    /// The record that files are rendered from: the decided one without the leaving hosts, or else the stored one.
    fn target<'s>(&'s self, decided: Option<&'s Decided>) -> Option<&'s Record> {
        decided.map(|decided| &decided.after_removals).or(self.old_record())
    }

    fn pki_files(&self, Decided { keys, record, .. }: &Decided, renewal: Renewal) -> Result<PkiFiles> {
        let cluster = &self.project.inventory.cluster;
        let chosen = self.members.iter().filter(|member| self.in_scope(member.id));
        let answered = chosen.filter_map(|member| Some((&member.name, member.state?)));
        answered
            .map(|(name, state)| {
                Ok((name.clone(), pki_files::pki_files(keys, record, cluster, name, state, renewal, self.now)?))
            })
            .collect()
    }
}

fn targets<'a>(
    project: &'a Project,
    (options, dropped): (&Options, &BTreeSet<String>),
    members: &'a [Member<'a>],
    rendered: &'a Rendered,
) -> Vec<TargetHost<'a>> {
    let unknown = dropped.iter().filter(|name| project.library.get(name).is_none());
    let dropped: Vec<Playbook> =
        unknown.map(|name| Playbook { name: name.clone(), origin: Origin::User, ..Playbook::default() }).collect();
    let target = |member: &'a Member<'a>| {
        let (state, playbooks, desired) =
            (member.state?, &project.playbooks[member.id], rendered.hosts.get(&member.name));
        let retires = |playbook: &&Playbook| {
            desired.is_some()
                && !options.changes_only_keys()
                && playbook.name != HELM_PLAYBOOK
                && state.stamps.contains_key(&playbook.name)
                && playbooks.iter().all(|own| own.name != playbook.name)
        };
        let known = project.library.playbooks.iter().filter(|playbook| options.scope.has_playbook(playbook));
        Some(TargetHost {
            member,
            state,
            playbooks,
            desired: desired.map_or(&[], Vec::as_slice),
            retiring: known.chain(&dropped).filter(retires).cloned().map(Arc::new).collect(),
        })
    };
    members.iter().filter_map(target).collect()
}

/// A note for each host or playbook that the cluster has and the folder lacks. These are reported, and never wiped.
fn strays(
    library: &Library,
    (options, dropped): (&Options, &BTreeSet<String>),
    members: &[Member<'_>],
    record: Option<&Record>,
) -> Vec<String> {
    let listed: BTreeSet<_> = members.iter().map(|member| &member.name).collect();
    let hosts = record
        .iter()
        .filter(|record| record.founded)
        .flat_map(|record| record.hosts.keys())
        .filter(|name| !listed.contains(name) && !options.overrides.leaving.contains(*name));
    let stamps = members.iter().filter_map(|member| member.state).flat_map(|state| state.stamps.keys());
    let playbooks: BTreeSet<&String> =
        stamps.filter(|name| library.get(name).is_none() && !dropped.contains(*name)).collect();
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
