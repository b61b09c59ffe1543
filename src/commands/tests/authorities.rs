//! Rotations of the certificate authorities. After every start of a service, all that run must trust each other.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::credentials::admit;
use super::fixture::Command::{self, Add};
use super::fixture::{Fixture, end_maintenance, start_maintenance, up, up_within};
use super::restores::{back_up, replace_masters};
use super::rotations::{all, finish, keys, one, rotate, stage};
use crate::commands::certs;
use crate::host::simulated::World;
use crate::pipeline::rotation::{Extent, Pods, Request};
use crate::pki::leaf::is_signed_by;
use crate::pki::rotation::KeyName::{Authorities, EtcdAuthority, KubernetesAuthority};
use crate::plan::Flag;
use crate::probe::{KEYS_PATH, authority};
use crate::state::rotation::Stage;

const UNITS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];

/// The path and the text of each certificate file, as the running services read it.
fn in_use(world: &World) -> BTreeSet<(&str, &str)> {
    let running = world.machines.values().filter(|machine| machine.on);
    let processes =
        running.flat_map(|machine| UNITS.map(|unit| Some((unit, machine.process(&format!("{unit}.service"))?))));
    let files = processes.flatten().flat_map(|(unit, process)| process.inputs.iter().map(move |file| (unit, file)));
    // etcd's unit names the Kubernetes authority only for a check before its start.
    let kept = files.filter(|(unit, (path, _))| path.ends_with(".crt") && (*unit != "etcd" || path.contains("etcd")));
    kept.map(|(_, (path, text))| (path.as_str(), text.as_str())).collect()
}

/// A certificate that one running service presents and another would refuse, if there is any.
pub fn distrusted(world: &World) -> Option<String> {
    let family = |path: &str| ["etcd", "front-proxy"].into_iter().find(|word| path.contains(word));
    let is_bundle = |(path, _): &(&str, &str)| path.ends_with("ca.crt") && !path.contains("signing");
    let (bundles, presented): (Vec<_>, Vec<_>) = in_use(world).into_iter().partition(is_bundle);
    let refuses = |bundle: &str, leaf: &str| {
        !bundle.split_inclusive("-----END CERTIFICATE-----\n").any(|it| is_signed_by(leaf.as_bytes(), it.as_bytes()))
    };
    let mut pairs = presented.iter().flat_map(|leaf| bundles.iter().map(move |bundle| (leaf, bundle)));
    let (leaf, bundle) =
        pairs.find(|(leaf, bundle)| family(leaf.0) == family(bundle.0) && refuses(bundle.1, leaf.1))?;
    Some(format!("a service's {} does not vouch for another's {}", bundle.0, leaf.0))
}

fn private_keys(fixture: &Fixture) -> BTreeSet<String> {
    let files = fixture.world.machines.values().flat_map(|machine| &machine.files);
    let is_certified = |path: &str| path.ends_with(".key") && !path.ends_with("/sa.key");
    files.filter(|(path, _)| is_certified(path)).map(|(_, file)| file.text.clone()).collect()
}

fn restarting(extent: Extent) -> Command {
    Command::Rotate(Request { key: Authorities, extent, pods: Pods::Restarted })
}

#[tokio::test(start_paused = true)]
async fn each_stage_is_killed_and_nothing_of_the_old_authorities_is_left() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let (first, first_keys) = (keys(&mut fixture, "m1"), private_keys(&fixture));
    let listing = json!({ "namespace": "kube-system", "name": "extension-apiserver-authentication" });
    fixture.world.put_object(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": listing }));

    for reached in [Stage::Trust, Stage::Wait, Stage::Switch, Stage::Drop] {
        let is_early = matches!(reached, Stage::Trust | Stage::Wait);
        let command = if is_early { rotate(Authorities) } else { finish(Authorities) };
        // The first kill leaves one master with keys that the others lack, and the second falls among the restarts.
        assert!(stage(&mut fixture, &command, 1).await.is_none());
        assert_eq!(stage(&mut fixture, &command, 90).await.is_none(), reached != Stage::Wait);
        match reached {
            Stage::Trust => {
                assert!(fixture.refusal(&finish(Authorities)).await.contains("bring it to its pause first"));
                assert!(keys(&mut fixture, "m1").for_people() == first.kubernetes);
                one(&mut fixture, &command).await;
            }
            Stage::Wait => {
                assert!(keys(&mut fixture, "m1").for_people() != first.kubernetes);
                one(&mut fixture, &Add(vec!["w2=198.51.100.22".into()])).await;
            }
            Stage::Switch => drop(one(&mut fixture, &up()).await),
            Stage::Drop => drop(one(&mut fixture, &command).await),
        }
        assert_eq!(fixture.status().await.rotation.map(|it| it.stage), Some(reached));
    }
    all(&mut fixture, &finish(Authorities)).await;
    fixture.assert_converged().await;

    assert!(private_keys(&fixture).is_disjoint(&first_keys));
    let stored = fixture.world.host("m1").files[KEYS_PATH].text.clone();
    for old in [&first.kubernetes, &first.etcd, &first.front_proxy] {
        assert!(in_use(&fixture.world).iter().all(|(_, text)| !text.contains(&old.certificate)));
        assert!(!stored.contains(old.key.lines().nth(2).unwrap()));
    }
    assert!(keys(&mut fixture, "m1").lineage().contains(&first.kubernetes.certificate));
    assert!(fixture.world.api.objects.keys().all(|object| object.name != listing["name"]));
}

#[tokio::test(start_paused = true)]
async fn a_silent_worker_holds_up_only_the_authority_that_it_needs_and_catches_up_after_maintenance() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.world.host("w2").on = false;
    let said = fixture.refusal(&rotate(KubernetesAuthority)).await;
    assert!(said.contains("w2 did not answer") && said.contains("maintenance start"), "{said}");
    all(&mut fixture, &rotate(EtcdAuthority)).await;
    assert!(fixture.refusal(&finish(Authorities)).await.contains("`kpush rotate authority etcd --finish`"));
    all(&mut fixture, &finish(EtcdAuthority)).await;
    assert!(fixture.world.log.iter().all(|line| !line.starts_with("w1") && !line.contains("restart kubelet")));

    fixture.set("pools.web", "max_unavailable = 2");
    fixture.run(&start_maintenance("w2")).await;
    all(&mut fixture, &rotate(KubernetesAuthority)).await;
    all(&mut fixture, &finish(KubernetesAuthority)).await;
    fixture.world.host("w2").on = true;
    assert!(distrusted(&fixture.world).is_some());
    fixture.run(&end_maintenance("w2")).await;
    assert_eq!(distrusted(&fixture.world), None);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn the_pause_waits_for_the_clusters_copies_and_its_end_for_the_pods() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let put = |fixture: &mut Fixture, lines: &str| {
        authority::parse(lines).iter().for_each(|object| fixture.world.put_object(object));
    };
    put(&mut fixture, "ConfigMap shop kube-root-ca.crt authority=old\nSecret shop ci-token-1 authority=b2xk");
    assert!(fixture.refusal(&restarting(Extent::ToPause)).await.contains("none is under way"));
    admit(&mut fixture, "ann").await;
    admit(&mut fixture, "bob").await;
    // A run that leaves out the bundle must not pass for the restart that reads it.
    assert!(stage(&mut fixture, &rotate(Authorities), 2).await.is_none());
    assert!(fixture.plan(&up_within("", "kubelet")).await.is_empty());
    assert!(fixture.failure(&rotate(Authorities)).await.contains("has not updated ConfigMap shop/kube-root-ca.crt"));
    let bundle = keys(&mut fixture, "m1").trusted(KubernetesAuthority).concat();
    let encoded = bundle.replace('+', "%2B").replace(' ', "+").replace('\n', "%0A");
    put(&mut fixture, &format!("ConfigMap shop kube-root-ca.crt authority={encoded}"));
    all(&mut fixture, &rotate(Authorities)).await;

    let at =
        |seconds| humantime::format_rfc3339_seconds(SystemTime::from(fixture.today + time::Duration::seconds(seconds)));
    let (early, soon, late) = (at(-60), at(30), at(600));
    let old = format!("created={early} started={early} ready=");
    let pods = [
        format!("web-1 {old} reads= kind=ReplicaSet owner=web"),
        format!("web-2 created={early} started={soon} started={late} ready= reads= kind=ReplicaSet owner=web"),
        format!("stuck-1 {old} reads= kind=StatefulSet owner=db"),
        format!("stuck-2 {old} reads= kind=StatefulSet owner=db"),
        format!("guarded {old} reads= kind=ReplicaSet owner=cache"),
        format!("scratch {old} reads= scratch= kind=ReplicaSet owner=scratch"),
        format!("job {old} reads= kind=Job owner=job"),
        format!("bare {old} reads="),
        format!("tokenless {old} kind=ReplicaSet owner=quiet"),
        format!("young created={soon} started={soon} ready= reads= kind=ReplicaSet owner=young"),
        format!("restarted created={early} started={late} ready= reads= kind=ReplicaSet owner=restarted"),
    ];
    pods.iter().for_each(|pod| put(&mut fixture, &format!("Pod shop {pod}")));
    let named = |said: &str| {
        let names = pods.iter().filter_map(|pod| pod.split(' ').next());
        Vec::from_iter(names.filter(|name| said.contains(&format!("shop/{name} ")))).join(" ")
    };
    admit(&mut fixture, "bob").await;
    let paused = fixture.plan(&rotate(Authorities)).await;
    let notes = paused.notes.join("\n");
    assert!(notes.contains("ann has no new kubeconfig") && !notes.contains("bob has"), "{notes}");
    assert!(paused.is_empty() && notes.contains("Secret shop/ci-token-1") && notes.contains("kpush kubeconfig"));
    assert_eq!(named(&notes), "web-1 web-2 stuck-1 stuck-2 guarded scratch job bare");

    // A successor that is never Ready keeps the second pod in its place, in the next run too.
    for _ in 0..2 {
        fixture.today += Duration::from_secs(1);
        let said = fixture.failure(&restarting(Extent::ToPause)).await;
        assert!(said.contains("shop/stuck-1-new is not") && said.contains("disruption budget"), "{said}");
    }
    let said = fixture.refusal(&finish(Authorities)).await;
    assert!(said.contains("--ignore-pods") && said.contains("--delete-emptydir-data"), "{said}");
    assert_eq!(named(&said), "stuck-2 guarded scratch job bare");

    fixture.world.api.objects.retain(|object, _| !object.name.starts_with("stuck") && object.name != "guarded");
    let command = restarting(Extent::Finish).with(Flag::EmptyDirData, "");
    one(&mut fixture, &command).await;
    assert_eq!(named(&fixture.refusal(&command).await), "job bare");
    all(&mut fixture, &command.with(Flag::IgnorePods, "")).await;
    assert_eq!(fixture.record().rotation, None);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_backup_brings_the_old_authorities_back_with_its_flag() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let (first, restore) = (keys(&mut fixture, "m1"), back_up(&mut fixture).await);
    all(&mut fixture, &rotate(Authorities)).await;
    assert!(fixture.refusal(&restore).await.contains("the rotation of the authority kubernetes"));
    all(&mut fixture, &finish(Authorities)).await;
    let second = keys(&mut fixture, "m1").kubernetes.certificate;
    assert!(fixture.refusal(&restore).await.contains("the rotation of the authority etcd"));

    let (inventory, world) = (fixture.inventory(), fixture.world.clone());
    replace_masters(&mut fixture, &[("m9", 19)]);
    assert!(fixture.refusal(&restore).await.contains("--old-keys"));
    fixture.write("kpush.toml", inventory);
    fixture.world = world;

    fixture.run(&restore.with(Flag::OldKeys, "")).await;
    fixture.assert_converged().await;
    assert_eq!(distrusted(&fixture.world), None);
    assert_eq!(keys(&mut fixture, "m1").lineage(), [first.kubernetes.certificate, second]);
}

#[tokio::test(start_paused = true)]
async fn a_bundle_of_the_operators_own_stops_the_rotation() {
    let mut fixture = Fixture::new(1, 0);
    fixture.append("[components.kube-apiserver]\nflags = { client-ca-file = \"/etc/company/bundle.crt\" }");
    fixture.converge().await;
    assert!(fixture.refusal(&rotate(Authorities)).await.contains("does not set --client-ca-file"));
}

#[tokio::test(start_paused = true)]
async fn what_the_inventory_has_dropped_is_left_for_up_by_rotations_and_renewals() {
    const PATH: &str = "/etc/kubernetes/files/kube-apiserver/tracing-config-file";
    let mut fixture = Fixture::new(1, 0);
    let plain = fixture.inventory();
    fixture.write("own.yaml", "mine");
    fixture.append("[components.kube-apiserver.files]\ntracing-config-file = 'own.yaml'");
    fixture.converge().await;
    fixture.write("kpush.toml", plain);
    fixture.set("cluster", "api_endpoint = \"api.example.com:6443\"");

    assert!(fixture.refusal(&rotate(Authorities)).await.contains("it has haproxy, which the inventory no longer"));
    all(&mut fixture, &rotate(EtcdAuthority)).await;
    fixture.run(&Command::Up(Box::new(certs::renewal(&fixture.project().library)))).await;
    assert!(fixture.world.host("m1").files.contains_key(PATH));
    assert!(fixture.plan(&up()).await.steps().any(|step| step.action.describe() == ("remove", PATH.to_owned())));
}
