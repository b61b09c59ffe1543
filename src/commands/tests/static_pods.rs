//! A control plane of static pods, through all that a control plane of services goes through.

use std::collections::BTreeSet;

use insta::assert_snapshot;

use super::fixture::Command::{Add, Remove, Rollback, Upgrade};
use super::fixture::{Fixture, up, up_within};
use super::restores::{assert_restored, back_up, replace_masters};
use super::rotations::{all, finish, rotate};
use crate::host::simulated::CRASHES;
use crate::pipeline::artifacts::image_needs;
use crate::pipeline::membership::IfUnreachable;
use crate::pki::rotation::KeyName::{Authorities, EncryptionKey};
use crate::plan::pods::KUBELET;
use crate::plan::{Action, Guard, HostAction, Recovery, Step, Verb};
use crate::playbook::pods::{self, COMPONENTS};
use crate::probe::health::Check;

const PODS: &str = "control_plane = \"static-pods\"";
const LIVE_API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

fn bare(masters: usize, workers: usize) -> Fixture {
    let fixture = Fixture::new(masters, workers);
    fixture.set("cluster", PODS);
    fixture
}

/// The tag of the image that each master's pod runs.
fn tags<'a>(fixture: &'a Fixture, component: &str) -> Vec<&'a str> {
    let processes = fixture.world.machines.values().filter_map(|machine| machine.process(&pods::unit(component)));
    processes.map(|process| pods::image_in(&process.unit_text).unwrap().rsplit(':').next().unwrap()).collect()
}

fn place(fixture: &Fixture, line: &str) -> usize {
    fixture.world.log.iter().position(|it| it == line).unwrap_or_else(|| panic!("no {line:?}"))
}

#[tokio::test(start_paused = true)]
async fn an_install_starts_kubelets_first_and_leaves_no_founder_able_to_found_again() {
    let mut fixture = bare(3, 1);
    fixture.converge().await;
    assert_eq!(fixture.problems().await, [""; 0]);
    let order = ["start kubelet.service", "start etcd.pod", "restart etcd.pod", "start kube-apiserver.pod"];
    assert!(order.map(|step| place(&fixture, &format!("m2: {step}"))).is_sorted());
    let files = &fixture.world.host("m2").files;
    assert!(COMPONENTS.iter().all(|name| !files.contains_key(&format!("/usr/local/bin/{name}"))));
    assert!(!files["/etc/kubernetes/manifests/etcd.yaml"].text.contains("bootstrap.env"));
    assert!(!files["/usr/local/libexec/kpush/scheduled-backup.sh"].text.contains("etcd.service"));
    assert_snapshot!(
        ["etcd", "kube-scheduler"].map(|name| files[&pods::source_path(name)].text.as_str()).join("---\n")
    );
}

#[tokio::test(start_paused = true)]
async fn an_install_that_is_killed_anywhere_is_finished_by_the_next() {
    for actions in (1..).step_by(53) {
        let mut fixture = bare(3, 0);
        let prepared = fixture.prepare(&up()).await.unwrap();
        if fixture.execute(&prepared, actions).await.is_some() {
            break;
        }
        fixture.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flag_stays_text_and_its_file_is_mounted() {
    let fixture = bare(1, 0);
    fixture.append(
        "[components.kube-apiserver.flags]\noidc-ca-file = '/etc/own/ca.crt'\noidc-client-id = '$(HOME) \"a\": #b'",
    );
    let mut fixture = fixture.installed().await;
    let pod: serde_json::Value = serde_saphyr::from_str(&fixture.world.host("m1").files[LIVE_API_SERVER].text).unwrap();
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["command"].as_array().unwrap().last().unwrap(), "--oidc-client-id=$$(HOME) \"a\": #b");
    let mounts = container["volumeMounts"].as_array().unwrap();
    let has = |path: &str| mounts.iter().any(|mount| mount["mountPath"] == path);
    assert!(has("/etc/own/ca.crt") && has("/etc/kubernetes/pki/sa.key"));
    assert!(!has("/etc/kubernetes/pki") && !has("/etc/kubernetes/pki/ca.key"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_pulls_everywhere_before_anything_stops_and_moves_kubelets_last() {
    let mut fixture = bare(3, 1).installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    fixture.world.faults.missing_image = Some("registry.k8s.io/kube-scheduler:v1.35.0".to_owned());
    assert!(fixture.failure(&Upgrade("kubernetes", "1.35.0")).await.contains("could not be pulled"));
    assert_eq!(fixture.did("restart stop cordon"), [""; 0]);

    fixture.world.faults.missing_image = None;
    fixture.world.log.clear();
    fixture.run(&Upgrade("kubernetes", "1.35.0")).await;
    fixture.assert_converged().await;
    assert_eq!(fixture.problems().await, [""; 0]);
    assert_eq!(tags(&fixture, "kube-scheduler"), ["v1.35.0"; 3]);
    assert_snapshot!(fixture.did("back-up pull restart").join("\n"));
    assert!(fixture.refusal(&Rollback("kubernetes")).await.contains("cannot go back"));
}

#[tokio::test(start_paused = true)]
async fn a_masters_new_kubelet_is_guarded_and_gated_as_the_pods_that_it_replaces() {
    let mut fixture = bare(3, 1).installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    let plan = fixture.plan(&Upgrade("kubernetes", "1.35.0")).await;
    let restarts =
        |it: &Step| matches!(&it.action, Action::Host(HostAction::Unit(Verb::Restart, unit)) if unit == KUBELET);
    let turns = plan.turns.iter().filter(|turn| turn.steps().any(restarts));
    let care = turns.map(|turn| {
        let (mut guarded, mut gated) = (BTreeSet::new(), BTreeSet::new());
        for step in turn.steps() {
            match &step.action {
                Action::Guard(Guard::Masters { check, .. }) => guarded.extend([check]),
                Action::Gate(gate) => gated.extend(&gate.checks),
                _ => {}
            }
        }
        let both = [Check::Etcd, Check::ApiServer { path: "/readyz" }];
        let waits = gated.iter().any(|check| matches!(check, Check::KeepsPods(_)));
        (turn.host.as_ref().unwrap().as_str(), both.iter().all(|it| guarded.contains(it) && gated.contains(it)), waits)
    });
    // The etcd leader, which is m1, goes last.
    assert_eq!(
        Vec::from_iter(care),
        [("w1", false, false), ("m2", true, true), ("m3", true, true), ("m1", true, true)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_kubelet_is_asked_for_its_pods_where_it_serves() {
    for (settings, expected) in [
        ("config = { port = 10350 }", "198.51.100.11:10350"),
        ("config = { port = 10350, address = '0.0.0.0' }\nflags = { port = 10450 }", "198.51.100.11:10450"),
        ("flags = { address = '192.0.2.7' }", "192.0.2.7:10250"),
    ] {
        let mut fixture = bare(1, 0);
        fixture.append(&format!("[components.kubelet]\n{settings}"));
        fixture.converge().await;
        fixture.publish("kubernetes", "1.35.0", "");
        let plan = fixture.plan(&Upgrade("kubernetes", "1.35.0")).await;
        let asks = Check::KeepsPods(expected.parse().unwrap());
        let mut steps = plan.turns.iter().flat_map(|turn| turn.steps());
        assert!(steps.any(|it| matches!(&it.action, Action::Gate(gate) if gate.checks.contains(&asks))), "{settings}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_masters_outage_is_put_down_to_its_kubelet() {
    let mut fixture = bare(1, 0).installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    let notes = fixture.plan(&Upgrade("kubernetes", "1.35.0")).await.notes.join("\n");
    assert!(notes.contains("while the kubelet with its static pods restarts") && !notes.contains("proxy"), "{notes}");
}

#[tokio::test(start_paused = true)]
async fn the_undo_of_etcd_restarts_the_api_server_and_waits_for_it() {
    let mut fixture = bare(1, 0).installed().await;
    fixture.append(&format!("[components.etcd.flags]\nbad = '{CRASHES}'"));
    let plan = fixture.plan(&up()).await;
    let undo = plan.turns.iter().flat_map(|turn| &turn.parts).find_map(|part| match &part.on_failure {
        Recovery::Undo(steps) => steps.last_chunk(),
        _ => None,
    });
    let ready = Check::ApiServer { path: "/readyz" };
    let [restart, gate] = undo.unwrap();
    assert!(matches!(&restart.action, Action::Host(HostAction::Unit(Verb::Restart, it)) if it == "kube-apiserver.pod"));
    assert!(matches!(&gate.action, Action::Gate(gate) if gate.checks.contains(&ready)));
    assert!(fixture.failure(&up()).await.contains("m1 is back on what it had before"));
}

#[tokio::test(start_paused = true)]
async fn no_scope_gets_around_the_skew_or_the_backup() {
    let mut fixture = bare(3, 0).installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    fixture.replace("1.34.3", "1.35.0");
    assert!(fixture.refusal(&up_within("", "kube-scheduler")).await.contains("must not reach the older API server"));
    fixture.run(&up_within("", "kube-apiserver")).await;
    assert_eq!(fixture.did("back-up").len(), 3);
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_patch_is_undone_or_rolled_back_and_a_failed_minor_is_not() {
    let mut fixture = bare(3, 0).installed().await;
    fixture.publish("kubernetes", "1.34.4", CRASHES);
    assert!(fixture.failure(&Upgrade("kubernetes", "1.34.4")).await.contains("m1 is back on what it had before"));
    fixture.assert_converged().await;

    fixture.publish("etcd", "3.5.33", "");
    fixture.run(&Upgrade("etcd", "3.5.33")).await;
    assert_eq!(tags(&fixture, "etcd"), ["3.5.33-0"; 3]);
    fixture.run(&Rollback("etcd")).await;
    assert_eq!(tags(&fixture, "etcd"), ["3.5.32-0"; 3]);

    fixture.publish("kubernetes", "1.35.0", CRASHES);
    assert!(
        fixture.failure(&Upgrade("kubernetes", "1.35.0")).await.contains("may already have changed the stored data")
    );
    assert_eq!(tags(&fixture, "kube-apiserver"), ["v1.35.0", "v1.34.3", "v1.34.3"]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_flag_is_undone_on_the_first_master() {
    let mut fixture = bare(3, 0).installed().await;
    let inventory = fixture.inventory();
    fixture.append(&format!("[components.kube-apiserver.flags]\nbad = '{CRASHES}'"));
    let failure = fixture.failure(&up()).await;
    assert!(failure.contains("kube-apiserver.pod keeps dying: the kubelet has restarted it"), "{failure}");
    assert_eq!(fixture.did("restart"), ["m1: restart kube-apiserver.pod"; 2]);
    fixture.write("kpush.toml", inventory);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_was_edited_or_removed_is_published_again_under_a_guard() {
    let mut fixture = bare(3, 0).installed().await;
    fixture.world.host("m2").files.get_mut(LIVE_API_SERVER).unwrap().text.insert_str(0, "# mine\n");
    assert!(fixture.problems().await.concat().contains("m2: kube-apiserver.pod is not as kpush published it"));
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["m2: restart kube-apiserver.pod"]);

    // With its kubelet down, the member goes on serving, and the quorum needs it.
    fixture.world.host("m2").stop("kubelet.service");
    fixture.world.host("m2").files.remove("/etc/kubernetes/manifests/etcd.yaml");
    fixture.world.host("m3").on = false;
    assert!(fixture.refusal(&up()).await.contains("m2: restarting etcd needs 2 other healthy masters"));
    fixture.world.host("m3").on = true;
    assert!(fixture.refusal(&up_within("", "etcd")).await.contains("this run leaves one of them down"));
}

#[tokio::test(start_paused = true)]
async fn masters_join_and_leave() {
    let mut fixture = bare(1, 1).installed().await;
    fixture.run(&Add(vec!["m2=198.51.100.12".to_owned(), "m3=198.51.100.13".to_owned()])).await;
    assert_eq!(fixture.world.etcd.members.len(), 3);
    assert!(!fixture.did("restart").concat().contains("etcd.pod"));
    fixture.converge().await;
    fixture.run(&Remove(vec!["m1".to_owned()], IfUnreachable::Refuse)).await;
    assert!(fixture.world.host("m1").files.keys().all(|path| !path.starts_with("/etc/kubernetes/")));
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_finished_after_a_kill_and_works_on_a_new_master() {
    let mut fixture = bare(3, 1).installed().await;
    let restore = back_up(&mut fixture).await;
    let (prepared, world) = (fixture.prepare(&restore).await.unwrap(), fixture.world.clone());
    for actions in (10..).step_by(41) {
        fixture.world = world.clone();
        let outcome = fixture.execute(&prepared, actions).await;
        if outcome.is_none() {
            fixture.run(&restore).await;
        }
        assert_restored(&mut fixture).await;
        if outcome.is_some() {
            break;
        }
    }
    fixture.world = world;
    replace_masters(&mut fixture, &[("m9", 19)]);
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn pods_are_started_again_for_rotated_keys() {
    let mut fixture = bare(3, 0).installed().await;
    all(&mut fixture, &rotate(EncryptionKey)).await;
    all(&mut fixture, &rotate(Authorities)).await;
    all(&mut fixture, &finish(Authorities)).await;
    fixture.assert_converged().await;
    for unit in COMPONENTS.map(pods::unit) {
        let process = fixture.world.host("m2").process(&unit).unwrap().clone();
        let mut keys = process.inputs.iter().filter(|(path, _)| path.contains("/pki/")).peekable();
        assert!(keys.peek().is_some() && keys.all(|(path, read)| fixture.world.host("m2").files[path].text == *read));
    }

    fixture.append("[components.kube-apiserver.flags]\nclient-ca-file = '/etc/own.crt'");
    fixture.converge().await;
    let refusal = fixture.refusal(&rotate(Authorities)).await;
    assert!(refusal.contains("/etc/kubernetes/pods/kube-apiserver.yaml does not set --client-ca-file"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn the_form_changes_both_ways_one_master_at_a_time() {
    let mut fixture = bare(3, 1).installed().await;
    fixture.world.client_writes();
    fixture.replace(PODS, "control_plane = \"services\"");
    fixture.converge().await;
    assert_eq!(fixture.running("etcd"), ["3.5.32"; 3]);
    assert!(fixture.world.host("m1").files.keys().all(|it| !it.contains("/manifests/") && !it.contains("/pods/")));

    fixture.replace("control_plane = \"services\"", PODS);
    fixture.converge().await;
    assert_eq!(tags(&fixture, "kube-apiserver"), ["v1.34.3"; 3]);
    assert_eq!(fixture.did("cordon join"), [""; 0]);
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_fails_gives_way_to_the_pod_again() {
    let mut fixture = bare(3, 0).installed().await;
    let inventory = fixture.inventory();
    fixture.replace(PODS, "");
    fixture.append(&format!("[components.etcd.flags]\nbad = '{CRASHES}'"));
    assert!(fixture.failure(&up()).await.contains("is back on what it had before"));
    fixture.write("kpush.toml", inventory);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_bundle_needs_the_pods_images() {
    let fixture = bare(1, 0);
    fixture.append("[images]\ncontrol_plane = 'registry.example/k8s'\netcd = 'registry.example/own:v3.5.32'");
    let mut fixture = fixture.installed().await;
    let (project, record) = (fixture.project(), fixture.record());
    let images = image_needs(&project.inventory, Some(&record), [].iter(), []).images;
    assert!(images.contains("registry.example/k8s/kube-scheduler:v1.34.3"), "{images:?}");
    assert!(images.contains("registry.example/own:v3.5.32"), "{images:?}");
}

#[tokio::test(start_paused = true)]
async fn what_static_pods_cannot_have_is_refused() {
    let mut fixture = bare(1, 0);
    let (inventory, mut errors) = (fixture.inventory(), Vec::new());
    for (old, new) in [
        ("1.34.3", "1.16.4"),
        ("[masters]", "[masters]\nruntime = 'docker'"),
        ("[masters]", "[components.kubelet.config]\nstaticPodPath = '/etc/own'\n[masters]"),
        ("[masters]", "[images]\netcd = 'registry.example/etcd:3.5.16-0'\n[masters]"),
        ("[masters]", "[images]\ncontrol_plane = 'registry.example/kube-apiserver:v1.34.3'\n[masters]"),
        ("version = \"3.5.32\", path = \"dist/etcd-{version}-", "path = \"dist/etcd-3.5.32-"),
    ] {
        fixture.replace(old, new);
        errors.push(fixture.refusal(&up()).await);
        fixture.write("kpush.toml", &inventory);
    }
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_copy_in_the_kubelets_folder_stops_a_restart_and_a_change_of_form() {
    let mut fixture = bare(1, 0).installed().await;
    fixture.world.host("m1").facts.manifest_copies.push(format!("{LIVE_API_SERVER}.bak"));
    fixture.assert_converged().await;
    assert!(fixture.problems().await.concat().contains("kube-apiserver.yaml.bak"));
    let inventory = fixture.inventory();
    fixture.append("[components.kube-apiserver]\nflags = { event-ttl = \"2h\" }");
    assert!(fixture.refusal(&up()).await.contains("kube-apiserver.yaml.bak"));
    fixture.write("kpush.toml", inventory.replace(PODS, ""));
    assert!(fixture.refusal(&up()).await.contains("kube-apiserver.yaml.bak"));
}
