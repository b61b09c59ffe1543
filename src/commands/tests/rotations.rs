//! Rotations of keys. After every action, each API server must accept all that any master writes or signs with.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use rcgen::{KeyPair, SigningKey as _};
use serde_json::{Value, json};

use super::authorities::distrusted;
use super::fixture::Command::{self, Add};
use super::fixture::{Fixture, end_maintenance, start_maintenance, up, up_within};
use super::kept::from_master;
use super::restores::{back_up, replace_masters};
use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::simulated::{Simulated, World};
use crate::pipeline::rotation::{Extent, Pods, Progress, Request};
use crate::pki::keys::Keys;
use crate::pki::rotation::KeyName::{self, EncryptionKey, ServiceAccountKey};
use crate::plan::Flag;
use crate::probe::{KEYS_PATH, read_stored, tokens};
use crate::state::encryption::{self, PATH};
use crate::state::rotation::Stage;
use crate::state::secret_history::Marker;

const API_SERVER: &str = "kube-apiserver.service";
const SIGNS: &str = "/etc/kubernetes/pki/sa.key";
const VERIFIES: &str = "/etc/kubernetes/pki/sa.pub";

pub fn rotate(key: KeyName) -> Command {
    Command::Rotate(Request { key, extent: Extent::ToPause, pods: Pods::Listed })
}

pub fn finish(key: KeyName) -> Command {
    Command::Rotate(Request { key, extent: Extent::Finish, pods: Pods::Listed })
}

pub fn keys(fixture: &mut Fixture, master: &str) -> Keys {
    serde_json::from_str(&fixture.world.host(master).files[KEYS_PATH].text).unwrap()
}

/// What each running process of `unit` read from `path`.
fn read_by<'a>(world: &'a World, unit: &str, path: &str) -> Vec<&'a String> {
    let processes = world.machines.values().filter(|it| it.on).filter_map(|machine| machine.process(unit));
    processes.map(|process| &process.inputs[path]).collect()
}

/// The prefixes of the values that an `encryption.yaml` decrypts, beginning with the one that it writes.
fn prefixes(file: &str) -> Vec<String> {
    let file: Value = serde_json::from_str(file).unwrap();
    let keys = file["resources"][0]["providers"][0]["secretbox"]["keys"].as_array().unwrap();
    keys.iter().map(|key| format!("k8s:enc:secretbox:v1:{}:", key["name"].as_str().unwrap())).collect()
}

/// Has every API server store a Secret, and asserts that all can read what is stored and verify what is signed.
fn use_keys(world: &mut World, after: &str) {
    let files = Vec::from_iter(read_by(world, API_SERVER, PATH).into_iter().map(|file| prefixes(file)));
    world.secret_prefixes.extend(files.iter().map(|file| file[0].clone()));
    assert!(files.iter().all(|file| world.secret_prefixes.iter().all(|it| file.contains(it))), "after {after}");
    let signers = [API_SERVER, "kube-controller-manager.service"].map(|unit| read_by(world, unit, SIGNS));
    let verifiers = read_by(world, API_SERVER, VERIFIES);
    // Parsing a key is slow, and needless while all have the same files.
    let signers = BTreeSet::from_iter(signers.concat());
    if signers.len() > 1 || BTreeSet::from_iter(&verifiers).len() > 1 {
        for public in signers.iter().map(|key| KeyPair::from_pem(key).unwrap().public_key_pem()) {
            assert!(verifiers.iter().all(|file| file.contains(&public)), "after {after}");
        }
    }
}

/// Runs one plan of `command`, and kills it after `actions`. Returns None if it was killed.
pub async fn stage(fixture: &mut Fixture, command: &Command, actions: usize) -> Option<Result<Progress>> {
    let (project, prepared) = fixture.prepare(command).await.unwrap_or_else(|error| panic!("{error}"));
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory).with_witness(|world, done| {
        assert!(done.breaches.is_empty(), "after {}: {:?}", done.line, done.breaches);
        if done.line.contains("start kube-") || done.line.contains("rewrite") {
            use_keys(world, &done.line);
        }
        if done.line.contains("start ") && [".service", ".pod"].iter().any(|kind| done.line.ends_with(kind)) {
            assert_eq!(distrusted(world), None, "after {}", done.line);
        }
    });
    let outcome = fleet.kill_after(actions, prepared.execute(&project, &fleet, &Events::discard())).await?;
    Some(outcome.map(|()| prepared.progress))
}

pub async fn one(fixture: &mut Fixture, command: &Command) -> Progress {
    stage(fixture, command, usize::MAX).await.unwrap().unwrap_or_else(|error| panic!("{error}"))
}

pub async fn all(fixture: &mut Fixture, command: &Command) {
    for _ in 0..6 {
        if one(fixture, command).await == Progress::Ends {
            return;
        }
    }
    panic!("the rotation does not end");
}

/// Asserts that the cluster is at rest, and that its masters run on this generation of the key and no other.
async fn assert_only(fixture: &mut Fixture, key: KeyName, generation: u32) {
    fixture.assert_converged().await;
    let keys = keys(fixture, "m1");
    assert_eq!((keys.generation(key), keys.accepted(key).len(), fixture.record().rotation), (generation, 1, None));
    let public = KeyPair::from_pem(&keys.service_accounts).unwrap().public_key_pem();
    for (path, text) in [(PATH, encryption::own_file(&keys)), (VERIFIES, public), (SIGNS, keys.service_accounts)] {
        assert!(read_by(&fixture.world, API_SERVER, path).iter().all(|read| **read == text), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_stage_is_killed_and_the_rotation_is_finished() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    let first = keys(&mut fixture, "m1");
    assert!(first.format == 1 && !fixture.world.host("m1").files[KEYS_PATH].text.contains("rotated"));
    use_keys(&mut fixture.world, "the install");
    let (trust, switch, wait, drop) = (Some(Stage::Trust), Some(Stage::Switch), Some(Stage::Wait), Some(Stage::Drop));
    let rotations =
        [(EncryptionKey, &[trust, switch, drop, None][..]), (ServiceAccountKey, &[trust, switch, wait, drop, None])];
    for (key, stages) in rotations {
        for &reached in stages {
            // The first kill leaves one master with what the others lack. Before a drop, the rewrite is an action too.
            let command = if reached == trust { rotate(key) } else { finish(key) };
            assert!(stage(&mut fixture, &command, 1 + usize::from(reached == drop)).await.is_none());
            // The second falls among the restarts, in the stages that have any.
            let is_killed = stage(&mut fixture, &finish(key), 15).await.is_none();
            assert_eq!(is_killed, reached.is_some() && reached != wait, "{key} {reached:?}");
            if is_killed {
                one(&mut fixture, &if reached == switch { up() } else { finish(key) }).await;
            }
            assert_eq!(fixture.record().rotation.map(|it| it.stage), reached);
        }
        assert_only(&mut fixture, key, 2).await;
    }
    let last = keys(&mut fixture, "m1");
    assert_eq!(fixture.world.secret_prefixes, [encryption::stored_prefix(&last)].into());
    assert_eq!(Marker::new(&first).token("a"), Marker::new(&last).token("a"));
    let stored = fixture.world.host("m1").files[KEYS_PATH].text.clone();
    assert!(!stored.contains(&first.encryption) && !stored.contains(first.service_accounts.lines().nth(5).unwrap()));
    assert!(read_stored::<Value>(KEYS_PATH, stored.as_bytes(), 1).is_err());
}

#[tokio::test(start_paused = true)]
async fn no_stage_begins_without_every_master_and_one_that_joins_is_included() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    let command = rotate(EncryptionKey);
    one(&mut fixture, &command).await;
    assert_eq!(fixture.status().await.rotation.map(|it| it.stage), Some(Stage::Trust));
    assert!(fixture.refusal(&rotate(ServiceAccountKey)).await.contains("with `kpush rotate encryption-key`"));

    // Only the keys of the switch are written, and then m3 goes away.
    assert!(stage(&mut fixture, &command, 3).await.is_none());
    fixture.world.host("m3").sshd_down = true;
    assert!(fixture.refusal(&command).await.contains("m3 did not answer"));
    fixture.world.host("m3").sshd_down = false;
    fixture.run(&start_maintenance("m3")).await;
    assert!(fixture.refusal(&command).await.contains("m3 is in maintenance"));
    fixture.run(&end_maintenance("m3")).await;
    one(&mut fixture, &Add(vec!["m4=198.51.100.14".into()])).await;
    assert_eq!(one(&mut fixture, &command).await, Progress::CatchesUp);

    fixture.world.faults.failed_applies = vec![Error::failed("a webhook refuses")];
    assert!(fixture.refusal(&command).await.contains("a webhook refuses"));
    fixture.world.faults.failed_applies.clear();
    all(&mut fixture, &command).await;
    assert_only(&mut fixture, EncryptionKey, 2).await;
    assert_eq!(read_by(&fixture.world, API_SERVER, PATH).len(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_operators_keys_resources_and_flags_stop_the_rotation_and_are_kept() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let command = rotate(EncryptionKey);
    one(&mut fixture, &command).await;
    one(&mut fixture, &command).await;
    let own = fixture.world.host("m1").files[PATH].text.clone();
    let added = own.replace("\"keys\": [", "\"keys\": [{ \"name\": \"mine\", \"secret\": \"bWluZQ==\" },");
    for edited in [added, own.replace("\"secrets\"", "\"secrets\", \"configmaps\"")] {
        fixture.world.host("m1").write(PATH, &edited);
        assert!(fixture.refusal(&command).await.contains("that kpush did not put there"));
        fixture.converge().await;
        assert_eq!(fixture.world.host("m1").files[PATH].text, edited);
    }
    fixture.world.host("m1").write(PATH, own);
    fixture.append("[components.kube-apiserver]\nflags = { encryption-provider-config = \"/etc/other.yaml\" }");
    fixture.converge().await;
    assert!(fixture.refusal(&command).await.contains("does not set --encryption-provider-config"));
}

#[tokio::test(start_paused = true)]
async fn the_signing_key_is_kept_while_a_pod_or_a_secret_may_have_its_tokens() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let token_of = |keys: Keys| {
        let signature = KeyPair::from_pem(&keys.service_accounts).unwrap().sign(b"head.claims").unwrap();
        STANDARD.encode(format!("head.claims.{}", URL_SAFE_NO_PAD.encode(signature)))
    };
    let old = token_of(keys(&mut fixture, "m1"));
    // A run that leaves out the key files must not pass for the restart that reads them.
    assert!(stage(&mut fixture, &rotate(ServiceAccountKey), 2).await.is_none());
    assert!(fixture.plan(&up_within("", "kube-apiserver")).await.is_empty());
    all(&mut fixture, &rotate(ServiceAccountKey)).await;
    fixture.assert_converged().await;

    let new = token_of(keys(&mut fixture, "m1"));
    let [early, late] = [-60, 60].map(|seconds| fixture.today + time::Duration::seconds(seconds));
    let [early, late] = [early, late].map(|time| humantime::format_rfc3339_seconds(SystemTime::from(time)));
    let listed = format!(
        "Pod\ta\thourly\t{early}\t3607\nPod\ta\tweekly\t{early}\t600 604800\nPod\ta\tlate\t{late}\t3607\n\
         Pod\ta\tnone\t{early}\t\nSecret\ta\told\t{early}\t{old}\nSecret\ta\tnew\t{early}\t{new}\n"
    );
    tokens::parse(&listed).iter().for_each(|object| fixture.world.put_object(object));
    let named = |said: &str| {
        let names = ["hourly", "weekly", "late", "none", "old", "new"].into_iter();
        json!(Vec::from_iter(names.filter(|name| said.contains(&format!("a/{name} ")))))
    };
    let paused = fixture.plan(&rotate(ServiceAccountKey)).await;
    assert!(paused.is_empty());
    assert_eq!(named(&paused.notes.join("\n")), json!(["hourly", "weekly", "old"]));
    for (hours, holders) in
        [(0, json!(["hourly", "weekly", "old"])), (1, json!(["weekly", "old"])), (24, json!(["old"]))]
    {
        fixture.today += Duration::from_secs(hours * 3600);
        let said = fixture.refusal(&finish(ServiceAccountKey)).await;
        assert!(said.contains("--invalidate-tokens"));
        assert_eq!(named(&said), holders);
    }
    all(&mut fixture, &finish(ServiceAccountKey).with(Flag::InvalidateTokens, "")).await;
    assert_only(&mut fixture, ServiceAccountKey, 2).await;
}

#[tokio::test(start_paused = true)]
async fn an_earlier_backup_needs_its_flag_and_its_restore_can_be_undone() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let restore = back_up(&mut fixture).await;
    all(&mut fixture, &rotate(EncryptionKey)).await;
    let said = fixture.refusal(&restore).await;
    assert!(said.contains("the rotation of the encryption-key") && said.contains("--old-keys"), "{said}");
    let restore = restore.with(Flag::OldKeys, "");

    // Killed between the keys and the record, the master has the backup's keys and nothing that says so.
    let (rotated, prepared) = (fixture.world.clone(), fixture.prepare(&restore).await.unwrap());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let written = fixture.world.log[rotated.log.len()..].iter().position(|line| line.ends_with(KEYS_PATH)).unwrap();
    fixture.world = rotated;
    assert!(fixture.execute(&prepared, written + 1).await.is_none());
    assert!(fixture.refusal(&up()).await.contains("run `kpush restore` again"));
    fixture.run(&restore).await;
    assert_only(&mut fixture, EncryptionKey, 1).await;

    let undo = from_master(&mut fixture, "before-restore-1").await;
    fixture.run(&undo).await;
    assert_only(&mut fixture, EncryptionKey, 2).await;
    all(&mut fixture, &rotate(EncryptionKey)).await;
    assert_only(&mut fixture, EncryptionKey, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_the_middle_of_a_rotation_goes_on_from_there_on_a_bare_master() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let command = rotate(EncryptionKey);
    one(&mut fixture, &command).await;
    one(&mut fixture, &command).await;
    let restore = back_up(&mut fixture).await;
    replace_masters(&mut fixture, &[("m9", 19)]);
    fixture.run(&restore).await;
    assert_eq!(prefixes(read_by(&fixture.world, API_SERVER, PATH)[0]).len(), 2);
    all(&mut fixture, &command).await;
    let prefix = encryption::stored_prefix(&keys(&mut fixture, "m9"));
    assert!(prefix.contains(":key2-"));
    assert_eq!(prefixes(read_by(&fixture.world, API_SERVER, PATH)[0]), [prefix]);
}

#[tokio::test(start_paused = true)]
async fn a_master_on_a_disk_from_before_the_rotation_gets_the_new_key() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let old = fixture.world.image_of("m1");
    fixture.run(&Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    all(&mut fixture, &rotate(EncryptionKey)).await;
    *fixture.world.host("m1") = old;
    fixture.run(&up().with(Flag::Discard, "m1")).await;
    assert_only(&mut fixture, EncryptionKey, 2).await;
}
