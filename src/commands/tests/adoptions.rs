//! `up --adopt`, on a stand-in for kubeadm's cluster.

use insta::assert_snapshot;
use serde_json::json;

use super::fixture::Command::{Add, Remove, Upgrade};
use super::fixture::{Fixture, start_maintenance, up, up_with};
use super::kept::from_master;
use super::kubeadm::{adopt, adopt_within, cluster, is_kubeadms, misunderstanding, own_files, settle};
use super::restores::object;
use crate::components::kubelet::KUBEADM_DROP_IN;
use crate::host::simulated::{CRASHES, World};
use crate::kubeadm::takeover::{ARCHIVE_PATH, BACKUP, PROXY, Proxy};
use crate::kubeadm::{KEY_PATHS, manifest_path};
use crate::pipeline::Operation;
use crate::pipeline::membership::IfUnreachable;
use crate::plan::{Action, ApiAction, Flag, HostAction, Verb};
use crate::state::encryption;
use crate::state::record::Adoption;

const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

/// Runs the plans of `up --adopt` as the command does, after which an ordinary `up` must have nothing to do.
async fn finish(fixture: &mut Fixture) {
    while fixture.plan(&adopt()).await.has_sequel {
        fixture.run(&adopt()).await;
        assert_eq!(misunderstanding(&fixture.world), None);
    }
    fixture.run(&adopt()).await;
    fixture.assert_converged().await;
    assert_eq!((fixture.record().adoption, fixture.problems().await), (None, vec![]));
}

fn edit(world: &mut World, host: &str, path: &str, old: &str, new: &str) {
    let file = world.host(host).files.get_mut(path).unwrap();
    assert!(file.text.contains(old), "{path} has no {old}");
    file.text = file.text.replace(old, new);
}

/// Has the master's API server encrypt by this file, which has another path in its pod.
fn encrypt(world: &mut World, master: &str, file: &str) {
    world.host(master).write("/etc/own/keys.yaml", file);
    edit(world, master, API_SERVER, "volumeMounts:", "volumeMounts:\n        - { name: own, mountPath: /own }");
    edit(world, master, API_SERVER, "volumes:", "volumes:\n    - { name: own, hostPath: { path: /etc/own } }");
    let flag = "--encryption-provider-config=/own/keys.yaml";
    edit(world, master, API_SERVER, "--profiling=false", flag);
}

#[tokio::test(start_paused = true)]
async fn the_keys_and_the_members_stay_and_nothing_is_drained() {
    let mut fixture = cluster(3, 2).await;
    let kept = |world: &mut World| (KEY_PATHS.map(|path| world.host("m2").files[path].text.clone()), world.etcd.list());
    let before = kept(&mut fixture.world);
    let plan = fixture.plan(&adopt()).await;
    assert!(plan.disrupts() && !plan.interrupts_api);
    assert_eq!(plan.digest(), fixture.plan(&adopt()).await.digest());

    fixture.run(&adopt()).await;
    let first_restart = fixture.world.log.iter().position(|line| line.contains(": restart ")).unwrap();
    let saved =
        fixture.world.log[..first_restart].iter().filter(|it| it.contains(ARCHIVE_PATH) || it.contains("back-up"));
    assert_eq!(saved.count(), 5 + 3);
    assert!(fixture.world.secret_prefixes.is_empty() && !fixture.world.api.objects.contains_key(&Proxy::name()));
    assert!(!fixture.world.host("m1").files[API_SERVER].text.contains("kubelet-certificate-authority"));

    finish(&mut fixture).await;
    assert_eq!((kept(&mut fixture.world).0, kept(&mut fixture.world).1.len()), (before.0, before.1.len()));
    assert_eq!(fixture.did("cordon drain expel join purge"), [""; 0]);
    assert_eq!(Vec::from_iter(&fixture.world.secret_prefixes), ["k8s:enc:secretbox:v1:key1:"]);
    assert!(fixture.world.host("m1").files[API_SERVER].text.contains("kubelet-certificate-authority"));
    assert!(fixture.world.machines.values().all(|it| !is_kubeadms(it) && it.files.contains_key(KUBEADM_DROP_IN)));
    assert!(fixture.plan(&adopt()).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn afterwards_it_is_an_ordinary_cluster_and_a_master_that_leaves_keeps_no_key() {
    let mut fixture = cluster(3, 1).await;
    finish(&mut fixture).await;
    fixture.publish("kubernetes", "1.35.0", "");
    fixture.run(&Upgrade("kubernetes", "1.35.0")).await;
    let mut newcomer = fixture.world.host("w1").clone();
    fixture.run(&Remove(vec!["m1".to_owned()], IfUnreachable::Refuse)).await;
    let left = Vec::from_iter(fixture.world.host("m1").files.keys().filter(|path| path.contains("kube")));
    assert_eq!(left, ["/lib/systemd/system/kubelet.service"]);
    assert_eq!(fixture.world.host("m1").files["/etc/containerd/config.toml"].text, "version = 2\n");

    newcomer.files.retain(|path, _| path.contains("/lib/systemd/system/containerd") || path.contains("/cni/"));
    (newcomer.facts.hostname, newcomer.facts.addresses) = ("w2".to_owned(), [[198, 51, 100, 22].into()].into());
    (newcomer.units, newcomer.has_served, newcomer.lease) = Default::default();
    fixture.world.machines.insert("198.51.100.22".to_owned(), newcomer);
    fixture.run(&Add(vec!["w2=198.51.100.22".to_owned()])).await;
    assert!(!fixture.world.host("w2").files.contains_key(KUBEADM_DROP_IN));
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn the_backup_from_before_is_restored_and_adopted_again() {
    let mut fixture = cluster(1, 1).await;
    fixture.run(&adopt_within("m1")).await;
    let restore = from_master(&mut fixture, BACKUP).await;
    assert!(fixture.refusal(&restore).await.contains("still kubeadm's"));
    finish(&mut fixture).await;
    fixture.world.api.objects.extend([object("after")]);

    assert!(fixture.plan(&restore).await.steps().all(|step| step.playbook != "coredns"));
    fixture.run(&restore).await;
    assert!(!fixture.world.api.objects.contains_key(&object("after").0));
    assert!(fixture.world.has_daemon_pod(PROXY, "w1") && fixture.refusal(&up()).await.contains("kpush up --adopt"));
    finish(&mut fixture).await;
    assert!(!fixture.world.has_daemon_pod(PROXY, "w1"));
}

#[tokio::test(start_paused = true)]
async fn dns_keeps_a_pod_outside_the_host_that_has_its_turn() {
    let mut fixture = cluster(1, 2).await;
    let mut outline = async |pods: &[(&str, &str)]| {
        fixture.world.api.objects.retain(|name, _| name.kind != "Pod");
        for (name, node) in pods {
            let metadata = json!({ "name": name, "namespace": "kube-system" });
            let facts = json!({ "uid": name, "node": node, "ready": "", "kind": "ReplicaSet", "owner": "dns" });
            fixture
                .world
                .put_object(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "facts": facts }));
        }
        let (plan, mut words) = (fixture.plan(&adopt()).await, Vec::new());
        for turn in &plan.turns {
            words.extend(turn.steps().filter_map(|step| match &step.action {
                Action::Api(ApiAction::Evict { pod, .. }) => Some(pod.name.as_str()),
                Action::Until { .. } => Some("wait"),
                Action::Host(HostAction::Unit(Verb::Restart, unit)) if unit == "kubelet.service" => {
                    turn.host.as_ref().map(|host| host.as_str())
                }
                _ => None,
            }));
        }
        words.join(" ")
    };
    let together = [("coredns-5d-a", "m1"), ("coredns-5d-b", "m1"), ("coredns-autoscaler-7f-c", "w1")];
    assert_eq!(outline(&together).await, "coredns-5d-b wait w1 w2 wait m1 wait");
    assert_eq!(outline(&[("coredns-5d-a", "m1"), ("coredns-5d-b", "w2")]).await, "w1 wait w2 wait wait m1 wait");
    assert_eq!(outline(&together[..1]).await, "w1 w2 m1");
    outline(&together).await;
    finish(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn one_master_is_told_of_both_outages() {
    let mut fixture = cluster(1, 1).await;
    let plan = fixture.plan(&adopt()).await;
    assert!(plan.interrupts_api);
    assert_snapshot!(plan.notes.join("\n"));
    finish(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn a_master_that_fails_goes_back_to_kubeadms_files() {
    for component in ["kubelet", "etcd", "kube-apiserver", PROXY] {
        let mut fixture = cluster(3, 0).await;
        fixture.run(&adopt_within("m1")).await;
        let (before, inventory) = (own_files(fixture.world.host("m2")), fixture.inventory());
        fixture.append(&format!("[components.{component}]\nflags = {{ bad = \"{CRASHES}\" }}"));
        let error = fixture.failure(&adopt_within("m2")).await;
        assert!(error.contains("is back on what it had before"), "{error}");
        assert_eq!(own_files(fixture.world.host("m2")), before, "{component}");
        assert!(
            is_kubeadms(fixture.world.host("m2"))
                && fixture.world.answers(&fixture.world.machines["198.51.100.12"], "kube-apiserver.pod")
        );
        let has_pod = ["m1", "m2", "m3"].map(|node| fixture.world.has_daemon_pod(PROXY, node));
        assert_eq!(has_pod, [false, true, true]);

        fixture.write("kpush.toml", inventory);
        finish(&mut fixture).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_killed_anywhere_is_finished_by_the_next() {
    let mut fixture = cluster(1, 1).await;
    for stride in [13, 5] {
        let (prepared, world) = (fixture.prepare(&adopt()).await.unwrap(), fixture.world.clone());
        for actions in (1..).step_by(stride) {
            fixture.world = world.clone();
            if let Some(outcome) = fixture.execute(&prepared, actions).await {
                outcome.unwrap();
                break;
            }
            println!("killed after `{}`", fixture.world.log.last().unwrap());
            finish(&mut fixture).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_master_is_mended_first_after_a_kill_that_left_no_api() {
    let mut fixture = cluster(1, 1).await;
    let inventory = fixture.inventory();
    fixture.append(&format!("[components.kube-apiserver]\nflags = {{ bad = \"{CRASHES}\" }}"));
    let (prepared, world) = (fixture.prepare(&adopt_within("m1")).await.unwrap(), fixture.world.clone());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err();
    let actions = fixture.world.log.iter().position(|line| line == "m1: restart kube-apiserver.pod").unwrap() + 1;
    fixture.world = world;
    assert!(fixture.execute(&prepared, actions).await.is_none());
    settle(&mut fixture.world).await;
    assert!(!fixture.world.has_api());
    fixture.write("kpush.toml", inventory);
    finish(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_encrypts_keeps_its_own_file() {
    let mut fixture = cluster(1, 0).await;
    let theirs = "resources: [{ resources: [secrets], providers: [{ aescbc: { keys: [{ name: a, secret: b }] } }] }]\n";
    encrypt(&mut fixture.world, "m1", theirs);
    settle(&mut fixture.world).await;
    finish(&mut fixture).await;
    assert_eq!(fixture.world.host("m1").files[encryption::PATH].text, theirs);
    assert_eq!(fixture.did("rewrite"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_stale_file_of_keys_is_not_taken_into_use() {
    let mut fixture = cluster(3, 0).await;
    let stale = "resources: [{ resources: [secrets], providers: [{ aescbc: { keys: [{ name: a, secret: b }] } }] }]\n";
    fixture.world.host("m1").write(encryption::PATH, stale);
    fixture.run(&adopt_within("m1")).await;
    assert!(!fixture.world.host("m1").files[encryption::PATH].text.contains("aescbc"));
}

#[tokio::test(start_paused = true)]
async fn midway_other_commands_wait_and_a_dead_host_can_be_given_up() {
    let mut fixture = cluster(1, 2).await;
    fixture.run(&adopt_within("m1,w1")).await;
    assert_eq!(fixture.record().adoption, Some(Adoption::Hosts));
    let reset = up_with(|options| options.operation = Operation::Reset);
    for command in [up(), reset, start_maintenance("w1"), Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)] {
        assert!(fixture.refusal(&command).await.contains("kpush up --adopt"));
    }
    let problems = fixture.problems().await;
    assert!(problems[0].contains("kpush up --adopt"));
    assert_eq!(Vec::from_iter(problems.iter().filter(|it| it.starts_with("w2"))), ["w2: it is still kubeadm's"]);

    fixture.world.host("w2").on = false;
    assert!(!fixture.plan(&adopt()).await.has_sequel);
    fixture.replace("  \"w2=198.51.100.22\",\n", "");
    assert!(fixture.refusal(&adopt()).await.contains("kubectl delete node w2"));
    fixture.world.api.nodes.remove("w2");
    finish(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn another_corefile_needs_the_flag() {
    let mut fixture = cluster(1, 0).await;
    fixture.append("[dns]\nupstreams = [\"192.0.2.53\"]");
    assert!(fixture.refusal(&adopt()).await.contains("--take-over coredns"));
    fixture.run(&adopt().with(Flag::TakeOver, "coredns")).await;
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_adopted_is_refused_before_any_change() {
    let faults: &[fn(&mut Fixture)] = &[
        |it| drop(it.world.host("m2").files.remove(&manifest_path("etcd"))),
        |it| edit(&mut it.world, "m2", &manifest_path("etcd"), "=/var/lib/etcd", "=/var/lib/etcd/main"),
        |it| it.world.host("m2").facts.manifest_copies.push(format!("{API_SERVER}.bak")),
        |it| drop(it.world.host("m2").files.remove(KEY_PATHS[1])),
        |it| {
            let other = it.world.host("m2").files[KEY_PATHS[3]].text.clone();
            it.world.host("m2").write(KEY_PATHS[1], other);
        },
        |it| it.world.api.nodes.get_mut("w1").unwrap().version = "v1.33.4".to_owned(),
        |it| it.world.api.nodes.get_mut("w1").unwrap().runtime = "cri-o://1.34.0".to_owned(),
        |it| {
            it.world.host("m2").write("/etc/more.pub", "another key");
            edit(&mut it.world, "m2", API_SERVER, "--profiling=false", "--service-account-key-file=/etc/more.pub");
        },
        |it| {
            let providers = "[{ kms: { name: a, endpoint: 'unix:///run/kms/socket' } }]";
            for master in ["m1", "m2", "m3"] {
                encrypt(
                    &mut it.world,
                    master,
                    &format!("resources: [{{ resources: [secrets], providers: {providers} }}]"),
                );
            }
        },
        |it| it.world.host("w1").on = false,
        |it| it.replace("control_plane = \"static-pods\"", ""),
        |it| it.append("[components.containerd.config]\nroot = \"/data\""),
        |it| it.world.host("w1").write("/etc/containerd/config.toml", "plugins.cri.containerd.snapshotter = 'zfs'"),
        |it| it.replace("w1=", "w9="),
        |it| it.replace("  \"m3=198.51.100.13\",\n", ""),
        |it| it.replace("kubernetes = \"1.34.3\"", "kubernetes = \"1.35.0\""),
        |it| it.set("cluster", "domain = \"other.local\""),
        |it| it.set("network", "services = \"10.32.0.0/16\""),
        |it| it.append("[components.kubelet]\nconfig = { cgroupDriver = \"cgroupfs\", maxPods = 20 }"),
        |it| {
            it.world.machines.values_mut().for_each(|machine| machine.files.retain(|path, _| !path.contains("kubeadm")))
        },
    ];
    let mut fixture = cluster(3, 1).await;
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    let mut said = vec![fixture.refusal(&up()).await, fixture.refusal(&adopt_within("w1")).await];
    for fault in faults {
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
        fault(&mut fixture);
        settle(&mut fixture.world).await;
        said.push(fixture.refusal(&adopt()).await);
    }
    assert_snapshot!(said.join("\n\n"));
}
