//! The hardened profile: what blocks the switch to it, what the operator's own settings replace, and the way back.

use serde_json::{Value, json};

use super::fixture::{Command, Fixture, up};
use super::restores::back_up;
use crate::commands::certs;
use crate::components::profile::ADMISSION_PATH;
use crate::plan::Flag;
use crate::ui::{self, Detail};

const HARDENED: &str = "profile = 'hardened'";
const API_UNIT: &str = "/etc/systemd/system/kube-apiserver.service";

/// An object of `kind` whose pods the simulated API would refuse.
fn lax(kind: &str, namespace: &str, name: &str) -> Value {
    let pod = json!({ "spec": { "hostNetwork": true } });
    let (version, spec) = match kind {
        "Pod" => ("v1", pod["spec"].clone()),
        "ReplicationController" => ("v1", json!({ "template": pod })),
        "CronJob" => ("batch/v1", json!({ "jobTemplate": { "spec": { "template": pod } } })),
        "Job" => ("batch/v1", json!({ "template": pod })),
        _ => ("apps/v1", json!({ "replicas": 0, "template": pod })),
    };
    json!({ "apiVersion": version, "kind": kind, "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_workload_blocks_the_switch_until_its_namespace_has_a_level() {
    let kinds =
        ["Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob", "ReplicationController"];
    let mut fixture = Fixture::new(3, 1).installed().await;
    kinds.iter().for_each(|kind| fixture.world.put_object(&lax(kind, "shop", "named")));
    let (mut ended, mut revision) = (lax("Pod", "other", "spared"), lax("ReplicaSet", "other", "spared"));
    ended["status"]["phase"] = json!("Succeeded");
    revision["metadata"]["ownerReferences"] = json!([{ "uid": "a mended Deployment" }]);
    [ended, revision, lax("Pod", "kube-system", "spared")].iter().for_each(|it| fixture.world.put_object(it));

    fixture.set("cluster", HARDENED);
    let error = fixture.refusal(&up()).await;
    assert_eq!(error.matches("shop/named: host namespaces\n").count(), kinds.len(), "{error}");
    // A renewal meanwhile must not make it look as if the switch had been made.
    fixture.run(&Command::Up(Box::new(certs::renewal(&fixture.project().library)))).await;
    assert_eq!(fixture.refusal(&up()).await, error);
    assert!(error.contains("kubectl label namespace shop pod-security") && !error.contains("spared"), "{error}");

    let metadata = json!({ "name": "shop", "labels": { "pod-security.kubernetes.io/enforce": "privileged" } });
    fixture.world.put_object(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }));
    fixture.converge().await;
    assert!(fixture.world.host("m3").files.contains_key(ADMISSION_PATH));

    // Once the switch is made, no pod holds up a change, and a closed file's diff is still shown.
    fixture.world.put_object(&lax("Pod", "other", "late"));
    fixture.append("[components.kube-apiserver.flags]\nv = 7");
    let plan = fixture.plan(&up()).await;
    assert!(plan.blockers.is_empty() && ui::plan::text(&plan, Detail::Verbose).contains("--v=7"));
}

#[tokio::test(start_paused = true)]
async fn the_way_back_leaves_the_files_of_a_default_cluster() {
    let files = |fixture: &mut Fixture| {
        let own = fixture.world.host("m1").files.iter().filter(|(path, _)| !path.starts_with("/var/lib/"));
        Vec::from_iter(own.map(|(path, file)| (path.clone(), file.mode, file.text.clone())))
    };
    let mut fixture = Fixture::new(1, 1).installed().await;
    let before = files(&mut fixture);
    fixture.set("cluster", HARDENED);
    fixture.converge().await;
    assert_eq!(fixture.world.host("m1").files[API_UNIT].mode, 0o400);
    fixture.replace(HARDENED, "");
    assert!(fixture.refusal(&up()).await.contains("the hardened profile, with its Pod Security"));
    let (inventory, joining) = (fixture.inventory(), Command::Add(vec!["m2=198.51.100.12".into()]));
    assert!(fixture.refusal(&joining).await.contains("the inventory does not") && fixture.inventory() == inventory);
    fixture.run(&up().with(Flag::Revert, "")).await;
    fixture.assert_converged().await;
    assert!(files(&mut fixture) == before);

    let restore = back_up(&mut fixture).await;
    fixture.set("cluster", HARDENED);
    fixture.run(&restore).await;
    assert!(fixture.world.host("m1").files.contains_key(ADMISSION_PATH));
}

#[tokio::test(start_paused = true)]
async fn the_operators_files_and_flags_take_the_place_of_the_profiles() {
    let fixture = Fixture::new(1, 0);
    fixture.set("cluster", HARDENED);
    fixture.append("[components.kube-apiserver]\nfiles.admission-control-config-file = 'own.yaml'");
    fixture.append("flags = { oidc-client-id = 'shop', audit-log-maxage = 90 }");
    fixture.write("own.yaml", "plugins: []");
    let mut fixture = fixture.installed().await;
    let files = &fixture.world.host("m1").files;
    let unit = &files[API_UNIT].text;
    assert!(unit.contains("--audit-log-maxage=90") && unit.contains("--audit-policy-file="), "{unit}");
    for gone in ["--audit-log-maxage=30", "--authentication-config", "EventRateLimit", ADMISSION_PATH] {
        assert!(!unit.contains(gone) && !files.contains_key(gone), "{gone} in {unit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_profile_that_could_apply_only_in_part_is_refused() {
    let mut legacy = Fixture::legacy(1, 1);
    legacy.set("cluster", HARDENED);
    assert!(legacy.refusal(&up()).await.contains("needs a current Kubernetes, not 1.16.4"));

    let mut forked = Fixture::new(1, 0);
    forked.set("cluster", HARDENED);
    forked.write("templates/kubelet.yaml.j2", "kind: KubeletConfiguration\n");
    assert!(forked.refusal(&up()).await.contains("templates/kubelet.yaml.j2 lacks the part of the hardened profile"));
}
