//! `up --expect` takes what is left of its plan, and nothing else. Each try is made from a new checkout of the folder.

use std::fs;
use std::time::Duration;

use insta::assert_snapshot;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::fixture::{Fixture, up, up_with, up_within};
use crate::error::{Code, Result};
use crate::event::Events;
use crate::host::simulated::{CRASHES, Simulated};
use crate::names::Digest;
use crate::pipeline::{self, Commands, Operation, Options, Prepared};
use crate::plan::{Drain, Eviction, Scope};
use crate::probe::workloads::Pod;
use crate::project::Project;
use crate::state::approval::PATH;
use crate::ui;

/// Plans `up --expect` in a copy of the folder, which lasts as long as the first of the returned values.
async fn prepare(fixture: &mut Fixture, digest: &Digest, options: &Options) -> Result<(TempDir, (Project, Prepared))> {
    let checkout = TempDir::new().unwrap();
    for entry in WalkDir::new(fixture.path("")).into_iter().map(Result::unwrap) {
        let copy = checkout.path().join(entry.relative_path());
        if entry.file_type().is_dir() { fs::create_dir_all(copy) } else { fs::copy(entry.path(), copy).map(drop) }
            .unwrap();
    }
    let (project, events) =
        (Project::load(&checkout.path().join("kpush.toml"), Default::default())?, Events::discard());
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let mut prepared = pipeline::prepare(&project, &fleet, options, fixture.today, &events).await?;
    prepared.expect(digest, &project, options, &events)?;
    Ok((checkout, (project, prepared)))
}

async fn attempt(fixture: &mut Fixture, digest: &Digest, options: &Options) -> Result<()> {
    let (_checkout, run) = prepare(fixture, digest, options).await?;
    if run.1.plan.is_empty() { Ok(()) } else { fixture.execute(&run, usize::MAX).await.unwrap() }
}

/// Approves the plan of `up`, and kills its run after so many actions.
async fn begin(fixture: &mut Fixture, options: &Options, actions: usize) -> Digest {
    let digest = fixture.plan(&up_with(|it| *it = options.clone())).await.digest();
    let (_checkout, run) = prepare(fixture, &digest, options).await.unwrap();
    assert!(fixture.execute(&run, actions).await.is_none());
    digest
}

/// What a refused retry says after the two digests.
async fn refusal(fixture: &mut Fixture, digest: &Digest, options: &Options) -> String {
    let error = prepare(fixture, digest, options).await.map(drop).expect_err("the retry was accepted");
    assert_eq!(error.code, Code::UnexpectedPlan, "{error}");
    error.evidence[2..].join("\n")
}

async fn retry_everywhere(fixture: Fixture, ends: Option<Code>) {
    retry_at(1, fixture, "", ends).await;
}

/// Kills the approved run of the playbooks in `only` after every `stride`th action in turn. Its retry must end with the
/// error `ends`, or with none.
async fn retry_at(stride: usize, mut fixture: Fixture, only: &str, ends: Option<Code>) {
    let scope = Scope { only: only.split_terminator(',').map(str::to_owned).collect(), ..Scope::default() };
    let (options, command) = (&Options { scope, ..Options::default() }, up_within("", only));
    let digest = fixture.plan(&command).await.digest();
    let (_checkout, run) = prepare(&mut fixture, &digest, options).await.unwrap();
    let world = fixture.world.clone();
    assert_eq!(fixture.execute(&run, usize::MAX).await.unwrap().err().map(|error| error.code), ends);
    let actions = fixture.world.log.len();
    assert!(actions > 10);
    for count in (1..=actions).step_by(stride) {
        fixture.world = world.clone();
        assert!(fixture.execute(&run, count).await.is_none());
        let place = format!("killed after action {count}, `{}`", fixture.world.log.last().unwrap());
        tokio::time::sleep(Duration::from_secs(if count % 2 == 0 { 0 } else { 60 })).await;
        // Some retries are themselves retried, after their success or their failed gate.
        for _ in 0..if count % 5 == 0 { 2 } else { 1 } {
            let mut outcome = attempt(&mut fixture, &digest, options).await;
            // No run can plan a drain while the only API server is still starting.
            if outcome.as_ref().is_err_and(|error| error.message.ends_with("no API server answers")) {
                tokio::time::sleep(Duration::from_secs(60)).await;
                outcome = attempt(&mut fixture, &digest, options).await;
            }
            assert_eq!(outcome.as_ref().err().map(|error| error.code), ends, "{place}: {outcome:#?}");
        }
    }
    assert_eq!(fixture.plan(&command).await.is_empty(), ends.is_none());
}

fn with_new_runtime(fixture: Fixture, marker: &str) -> Fixture {
    fixture.publish("containerd", "1.7.30", marker);
    fixture.replace("1.7.29", "1.7.30");
    fixture
}

#[tokio::test(start_paused = true)]
async fn a_first_install_is_retried() {
    retry_everywhere(Fixture::new(1, 0), None).await;
}

#[tokio::test(start_paused = true)]
async fn a_first_install_with_a_worker_is_retried() {
    retry_at(29, Fixture::new(1, 1), "", None).await;
}

#[tokio::test(start_paused = true)]
async fn the_founding_of_three_masters_is_retried() {
    retry_at(1, Fixture::new(3, 0), "pki,etcd", None).await;
}

#[tokio::test(start_paused = true)]
async fn two_new_members_of_etcd_are_retried() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.replace("100.11\",", "100.11\", 'm2=198.51.100.12', 'm3=198.51.100.13',");
    fixture.world.provide(&fixture.project().inventory);
    retry_at(1, fixture, "pki,etcd", None).await;
}

#[tokio::test(start_paused = true)]
async fn new_flags_on_three_masters_are_retried() {
    let fixture = Fixture::new(3, 0).installed().await;
    fixture.append("[components]\netcd.flags.log-level = 'warn'\nkube-apiserver.flags.event-ttl = '2h'");
    retry_everywhere(fixture, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_rollout_that_drains_is_retried() {
    retry_everywhere(with_new_runtime(Fixture::new(1, 1).installed().await, ""), None).await;
}

#[tokio::test(start_paused = true)]
async fn a_rollout_that_fails_its_gate_is_retried() {
    retry_everywhere(with_new_runtime(Fixture::new(1, 1).installed().await, CRASHES), Some(Code::GateFailed)).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_kubernetes_with_its_backup_is_retried() {
    let fixture = Fixture::new(1, 0).installed().await;
    fixture.publish("kubernetes", "1.34.4", "");
    fixture.replace("1.34.3", "1.34.4");
    retry_everywhere(fixture, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_playbook_that_reboots_an_add_on_and_a_chart_are_retried() {
    let fixture = Fixture::new(1, 0).installed().await;
    let playbook = "disrupts = 'reboot'\npackages = ['a', 'b']\nfiles = [{ path = '/etc/own', content = 'new' }]\n\
                    commands = [{ run = 'touch /etc/done', on_change = ['/etc/own'] }]";
    fixture.write("playbooks/own.toml", playbook);
    fixture.write("ads.yaml", "{ apiVersion: v1, kind: ConfigMap, metadata: { name: ads } }");
    fixture.write("shop/Chart.yaml", "name: shop");
    fixture.write("shop/templates/all.yaml", "{ apiVersion: v1, kind: ConfigMap, metadata: { name: till } }");
    fixture.append("[addons]\nads.path = 'ads.yaml'\nshop.chart = 'shop'");
    retry_everywhere(fixture, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_retry_with_anything_new_is_refused() {
    let mut fixture = with_new_runtime(Fixture::new(1, 2).installed().await, "");
    let options =
        Options { drain: Drain::Evict(Eviction { empty_dirs: true, ..Eviction::default() }), ..Options::default() };
    let digest = begin(&mut fixture, &options, 8).await;
    let (world, inventory, mut said) = (fixture.world.clone(), fixture.inventory(), Vec::new());

    fixture.append("[components.kubelet]\nflags.v = 2");
    said.push(refusal(&mut fixture, &digest, &options).await);
    fixture.write("kpush.toml", inventory);
    said.push(refusal(&mut fixture, &digest, &Options { drain: Drain::Skip, ..Options::default() }).await);

    fixture.world.host("w1").write("/etc/hosts", "");
    said.push(refusal(&mut fixture, &digest, &options).await);
    fixture.world = world.clone();
    fixture.world.workloads.pods.push(Pod { node: "w2".into(), managed: true, empty_dir: true, ..Pod::default() });
    said.push(refusal(&mut fixture, &digest, &options).await);
    fixture.world = world;
    assert_eq!(refusal(&mut fixture, &Digest::of("another plan"), &options).await, "");

    attempt(&mut fixture, &digest, &options).await.unwrap();
    fixture.world.host("w1").files.remove("/usr/local/bin/ctr");
    said.push(refusal(&mut fixture, &digest, &options).await);
    assert_snapshot!(said.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn approving_a_restart_approves_no_drain() {
    let mut fixture = with_new_runtime(Fixture::new(1, 1).installed().await, "");
    let undrained = fixture.plan(&up_with(|options| options.drain = Drain::Skip)).await;
    let drained = fixture.plan(&up()).await;
    let beyond = drained.beyond(&undrained.permits()).into_iter().map(|(_, step)| step.action.describe().0);
    assert_eq!(Vec::from_iter(beyond), ["cordon", "drain", "cordon", "drain"]);
}

#[tokio::test(start_paused = true)]
async fn a_run_from_other_files_withdraws_the_approval() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let playbook = |text: &str| format!("files = [{{ path = '/etc/own', content = '{text}' }}]");
    fixture.write("playbooks/own.toml", playbook("first"));
    let digest = begin(&mut fixture, &Options::default(), 2).await;
    assert!(fixture.world.host("m1").files.contains_key(PATH));
    fixture.write("playbooks/own.toml", playbook("second"));
    fixture.converge().await;
    fixture.write("playbooks/own.toml", playbook("first"));
    assert_eq!(refusal(&mut fixture, &digest, &Options::default()).await, "");
}

#[tokio::test(start_paused = true)]
async fn the_note_holds_only_digests_and_goes_with_a_reset() {
    let mut fixture = Fixture::new(1, 0);
    begin(&mut fixture, &Options::default(), 1).await;
    let mut note: serde_json::Value = serde_json::from_str(&fixture.world.host("m1").files[PATH].text).unwrap();
    let note = note.as_object_mut().unwrap();
    assert_eq!(note.remove("format").unwrap(), 1);
    let permits = note.remove("permits").unwrap();
    let mut texts = note.values().chain(permits.as_array().unwrap()).map(|it| it.as_str().unwrap());
    assert!(texts.all(|text| hex::decode(text).is_ok()));
    fixture.run(&up_with(|options| options.operation = Operation::Reset)).await;
    assert!(!fixture.world.host("m1").files.contains_key(PATH));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_note_permits_nothing_and_a_newer_one_is_left_alone() {
    let mut fixture = Fixture::new(1, 0);
    let digest = begin(&mut fixture, &Options::default(), 20).await;
    fixture.world.host("m1").write(PATH, "{");
    assert_eq!(refusal(&mut fixture, &digest, &Options::default()).await, "");
    fixture.world.host("m1").write(PATH, r#"{"format":2}"#);
    assert!(attempt(&mut fixture, &digest, &Options::default()).await.unwrap_err().message.contains("has format 2"));
    fixture.converge().await;
    assert_eq!(fixture.world.host("m1").files[PATH].text, r#"{"format":2}"#);
}

#[tokio::test(start_paused = true)]
async fn a_plan_without_the_checks_says_so_beside_its_digest() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let unchecked = up_with(|options| options.commands = Commands::Skip);
    let warns = |plan: &crate::plan::Plan| ui::markdown::text(plan, plan.notes.iter().cloned()).contains("--no-checks");
    assert!(!warns(&fixture.plan(&unchecked).await));
    fixture.write("playbooks/own.toml", "commands = [{ run = 'touch /etc/own', check = 'test -e /etc/own' }]");
    let (with, without) = (fixture.plan(&up()).await, fixture.plan(&unchecked).await);
    assert_ne!(with.digest(), without.digest());
    assert!(warns(&without) && !warns(&with));
}
