//! What a stale or partial checkout may not do to the cluster's objects and tokens without a flag.

use std::sync::Arc;

use serde_json::{Value, json};

use super::backups;
use super::rig::{Command, Rig, up, up_with};
use crate::converge::recovery;
use crate::observe::RECORD_PATH;
use crate::observe::objects::ObjectName;
use crate::plan::{Flag, Restarts, Unasked};
use crate::playbook::TOKENS_PATH;
use crate::ui::{self, Detail};

const SHOP: &str = "[addons]\nshop.path = 'shop'\n";
const TOKEN: &str = "[tokens]\nci.file = 'ci.token'\n";

/// `kind` is written as kubectl takes it: `Deployment.apps`.
fn object(kind: &str, name: &str) -> Value {
    let (kind, version) = kind.split_once('.').map_or((kind, "v1".to_owned()), |(kind, it)| (kind, format!("{it}/v1")));
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name, "namespace": "shop" } })
}

fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

fn secret(code: &str) -> Value {
    with(object("Secret", "safe"), "stringData", json!({ "code": code }))
}

fn owned(mut object: Value, owner: &str) -> Value {
    object["metadata"]["ownerReferences"] = json!([{ "uid": owner }]);
    object
}

fn stock(rig: &Rig, objects: &[Value]) {
    let items = [&[object("ConfigMap", "sign")], objects].concat();
    rig.write("shop/all.json", json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
}

async fn shop(objects: &[Value]) -> Rig {
    let rig = Rig::new(1, 0);
    stock(&rig, objects);
    rig.append(SHOP);
    rig.installed().await
}

/// The names of the objects in the namespace `shop`, in the order of their kinds.
fn left(rig: &Rig) -> Vec<&str> {
    let names = rig.world.api.objects.keys().filter(|name| name.namespace.as_deref() == Some("shop"));
    names.map(|name| name.name.as_str()).collect()
}

fn code(rig: &Rig) -> String {
    crate::compile::secret::values(&rig.world.api.objects[&ObjectName::of(&secret(""))].body)["code"].clone()
}

fn permitted(grants: &[(Flag, &str)]) -> Command {
    up_with(|options| grants.iter().for_each(|(flag, names)| options.permits.grant(*flag, names.split(','))))
}

fn revert() -> Command {
    permitted(&[(Flag::Revert, "")])
}

/// As `watch` runs, with and without `--converge-all`.
fn bystanders() -> [Command; 2] {
    [Restarts::Deferred, Restarts::Allowed]
        .map(|restarts| up_with(|options| (options.restarts, options.unasked) = (restarts, Unasked::LeftOut)))
}

async fn assert_only_reported(rig: &mut Rig) {
    for command in bystanders() {
        let plan = rig.plan(&command).await;
        assert!(plan.notes.iter().any(|note| note.starts_with("shop ")), "{:?}", plan.notes);
        assert!(plan.steps().all(|step| step.playbook == "record"));
        rig.run(&command).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_on_and_each_holder_of_data_go_only_by_name_and_take_no_claim_along() {
    let data = [object("StatefulSet.apps", "db"), object("Shelf.shop.test", "first"), secret("a")];
    let mut rig = shop(&data).await;
    rig.world.put_object(&owned(object("PersistentVolumeClaim", "db-0"), "StatefulSet shop/db"));
    rig.replace(SHOP, "");
    let refusal = rig.refusal(&up()).await;
    let flags = "--delete-data Secret/safe --delete-data Shelf/first --delete-data StatefulSet/db --drop-addon shop";
    assert!(refusal.ends_with(flags), "{refusal}");
    assert_only_reported(&mut rig).await;

    let (addon, data) =
        ((Flag::DropAddon, "shop"), (Flag::DeleteData, "secret/safe,Shelf/shop/first,StatefulSet.apps/db"));
    assert!(rig.refusal(&permitted(&[data])).await.ends_with("pass --drop-addon shop"));
    assert!(rig.refusal(&permitted(&[addon])).await.contains("--delete-data StatefulSet/db"));
    rig.run(&permitted(&[addon, data])).await;
    assert_eq!(left(&rig), ["db-0"]);
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_deployment_leaves_its_manifest_freely_unless_it_owns_a_claim() {
    let mut rig = shop(&[object("Deployment.apps", "till"), object("Deployment.apps", "cache")]).await;
    rig.world.put_object(&owned(object("ReplicaSet.apps", "till-1"), "Deployment shop/till"));
    rig.world.put_object(&owned(object("ConfigMap", "between"), "Deployment shop/cache"));
    rig.world.put_object(&owned(object("PersistentVolumeClaim", "warm"), "ConfigMap shop/between"));
    stock(&rig, &[object("Deployment.apps", "cache")]);
    rig.converge().await;
    assert_eq!(left(&rig), ["between", "sign", "cache", "warm"]);

    stock(&rig, &[]);
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data Deployment/cache"));
    rig.run(&permitted(&[(Flag::DeleteData, "Deployment/cache")])).await;
    assert_eq!(left(&rig), ["between", "sign", "warm"]);
}

#[tokio::test(start_paused = true)]
async fn a_config_map_leaves_its_manifest_freely_unless_others_wrote_to_it() {
    let mut rig = shop(&[object("ConfigMap", "ours"), object("ConfigMap", "shared")]).await;
    for (name, writers) in [("ours", vec!["kpush"]), ("shared", vec!["kpush", "kubectl-edit"])] {
        let live = rig.world.api.objects.get_mut(&ObjectName::of(&object("ConfigMap", name))).unwrap();
        live.body["metadata"]["managedFields"] = writers.iter().map(|name| json!({ "manager": name })).collect();
    }
    stock(&rig, &[]);
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data ConfigMap/shared"));
    rig.run(&permitted(&[(Flag::DeleteData, "ConfigMap/shared")])).await;
    assert_eq!(left(&rig), ["sign"]);
}

#[tokio::test(start_paused = true)]
async fn on_a_legacy_release_the_last_applied_copy_shows_others_keys() {
    let applied = |name| with(object("ConfigMap", name), "data", json!({ "ours": "1" }));
    let rig = Rig::legacy(1, 0);
    stock(&rig, &[applied("ours"), applied("shared")]);
    rig.append(SHOP);
    let mut rig = rig.installed().await;
    for (name, data) in [("ours", json!({ "ours": "1" })), ("shared", json!({ "ours": "1", "theirs": "2" }))] {
        let live = &mut rig.world.api.objects.get_mut(&ObjectName::of(&applied(name))).unwrap().body;
        live["metadata"]["annotations"][crate::compile::secret::LAST_APPLIED] = json!(applied(name).to_string());
        live["data"] = data;
    }
    stock(&rig, &[]);
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data ConfigMap/shared"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_stays_in_silence_and_goes_only_with_all_of_its_data_named() {
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shop" } });
    let mut rig = shop(&[namespace.clone(), object("PersistentVolumeClaim", "stock")]).await;
    rig.world.put_object(&secret("theirs"));
    stock(&rig, &[]);
    rig.assert_converged().await;
    let named = permitted(&[(Flag::DeleteData, "Namespace/shop")]);
    assert_eq!(rig.plan(&named).await.notes, ["Namespace shop stays, as the inventory still has ConfigMap shop/sign"]);

    rig.replace(SHOP, "");
    rig.run(&permitted(&[(Flag::DropAddon, "shop")])).await;
    rig.assert_converged().await;
    assert!(rig.refusal(&named).await.ends_with("--delete-data PersistentVolumeClaim/stock --delete-data Secret/safe"));
    rig.run(&permitted(&[(Flag::DeleteData, "Namespace/shop,PersistentVolumeClaim/stock,Secret/safe")])).await;
    assert!(left(&rig).is_empty() && !rig.world.api.objects.contains_key(&ObjectName::of(&namespace)));
}

#[tokio::test(start_paused = true)]
async fn a_stateful_set_that_would_delete_claims_by_shrinking_must_be_named() {
    let set = |replicas: u8| {
        let spec = json!({ "replicas": replicas, "persistentVolumeClaimRetentionPolicy": { "whenScaled": "Delete" } });
        with(object("StatefulSet.apps", "db"), "spec", spec)
    };
    let mut rig = shop(&[set(2)]).await;
    stock(&rig, &[set(3)]);
    rig.converge().await;
    stock(&rig, &[set(2)]);
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data StatefulSet/db"));

    rig.world.host("m1").stop("kube-apiserver.service");
    rig.world.etcd.outage = true;
    assert!(rig.failure(&up()).await.ends_with("`kpush up --delete-data StatefulSet/db`"));
    let set = rig.world.api.objects.iter().find(|(name, _)| name.name == "db");
    assert_eq!(set.unwrap().1.body["spec"]["replicas"], 3);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_leads_nowhere_is_an_error() {
    let mut rig = shop(&[]).await;
    for link in ["shop/database", "templates"] {
        std::os::unix::fs::symlink("../elsewhere/absent", rig.path(link)).unwrap();
        let refusal = rig.refusal(&up()).await;
        assert!(refusal.contains(&format!("cannot read {link}")) && refusal.contains("is a link to"), "{refusal}");
        std::fs::remove_file(rig.path(link)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_pruned_or_overwritten_while_a_kind_cannot_be_listed() {
    let mut rig = shop(&[object("Shelf.shop.test", "first"), object("Deployment.apps", "till")]).await;
    rig.world.faults.unreadable_kind = Some("Shelf.shop.test".to_owned());
    stock(&rig, &[object("Shelf.shop.test", "second")]);
    let notes = rig.plan(&up()).await.notes.join("\n");
    assert!(notes.contains("the API did not list Shelf.shop.test, so nothing is pruned"), "{notes}");
    assert!(rig.refusal(&up()).await.contains("the conversion webhook failed"));

    stock(&rig, &[]);
    rig.world.faults.unreadable_kind = None;
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data Shelf/first"));
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_not_kpushs_is_overwritten_only_by_name_and_adopted_if_it_is_the_same() {
    let mut rig = shop(&[]).await;
    let mut theirs = with(object("Secret", "safe"), "data", json!({ "code": "dGhlaXJz" }));
    let copy = json!({ "kubectl.kubernetes.io/last-applied-configuration": "theirs", "some.tool/original": "theirs" });
    theirs["metadata"]["annotations"] = copy.clone();
    rig.world.put_object(&theirs);
    let mut ours = secret("marker");
    ours["metadata"]["annotations"] = serde_json::from_str(&copy.to_string().replace("theirs", "marker")).unwrap();
    stock(&rig, &[ours]);

    let plan = rig.plan(&up()).await;
    let text = ui::plan::text(&plan, Detail::Verbose);
    assert!(text.contains("one that kpush did not make") && text.contains("+  code (changed)"), "{text}");
    let shown = serde_json::to_string(&plan.view()).unwrap();
    assert!(["theirs", "dGhlaXJz", "marker", "bWFya2Vy"].iter().all(|value| !shown.contains(value)), "{shown}");
    assert!(rig.refusal(&up()).await.ends_with("pass --take-over Secret/safe"));
    assert_only_reported(&mut rig).await;
    assert_eq!(code(&rig), "dGhlaXJz");

    let before = rig.world.clone();
    for name in ["safe", "Secret/safe", "shop"] {
        rig.world = before.clone();
        rig.run(&permitted(&[(Flag::TakeOver, name)])).await;
        assert_eq!(code(&rig), "bWFya2Vy");
        rig.assert_converged().await;
    }
    rig.world = before;
    stock(&rig, &[secret("theirs")]);
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_of_an_add_on_that_the_checkout_lacks_is_not_overwritten() {
    let mut rig = shop(&[secret("a")]).await;
    rig.replace("shop.path", "store.path");
    stock(&rig, &[secret("b")]);
    assert!(rig.refusal(&up()).await.contains("Secret shop/safe, which is of the add-on shop"));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_first_mends_the_api_looks_before_it_writes() {
    let mut rig = shop(&[]).await;
    rig.world.host("m1").stop("kube-apiserver.service");
    rig.converge().await;
    assert_eq!(rig.did("apply"), [""; 0]);

    rig.world.put_object(&secret("theirs"));
    stock(&rig, &[secret("ours")]);
    rig.world.host("m1").stop("kube-apiserver.service");
    let failure = rig.failure(&up()).await;
    assert!(failure.contains("`kpush up --take-over Secret/safe`"), "{failure}");
    assert_eq!(code(&rig), "dGhlaXJz");
    rig.run(&permitted(&[(Flag::TakeOver, "Secret/safe")])).await;
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_goes_back_to_an_earlier_value_only_by_revert() {
    let mut rig = shop(&[secret("marker")]).await;
    stock(&rig, &[secret("new")]);
    rig.converge().await;
    let record = &rig.world.host("m1").files[RECORD_PATH].text;
    assert!(record.contains("shop/safe") && !record.contains("marker") && !record.contains("bWFya2Vy"));

    // Neither another spelling nor another key hides the old value.
    stock(&rig, &[with(object("Secret", "safe"), "data", json!({ "code": "bWFya2Vy", "more": "eA==" }))]);
    let refusal = rig.refusal(&up()).await;
    assert!(refusal.contains("Secret shop/safe goes back to an earlier value of code\n"), "{refusal}");
    assert_only_reported(&mut rig).await;
    assert!(rig.refusal(&up()).await.ends_with("pass --revert"));
    rig.run(&revert()).await;
    rig.assert_converged().await;

    stock(&rig, &[]);
    rig.run(&permitted(&[(Flag::DeleteData, "Secret/safe")])).await;
    rig.assert_converged().await;
    stock(&rig, &[secret("marker")]);
    assert!(rig.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_key_leaves_a_secret_only_by_name() {
    let mut rig = shop(&[with(secret("a"), "data", json!({ "colleagues": "eA==" }))]).await;
    stock(&rig, &[secret("a")]);
    let refusal = rig.refusal(&up()).await;
    assert!(refusal.contains("colleagues in Secret shop/safe, which the manifest no longer has"), "{refusal}");
    assert_only_reported(&mut rig).await;
    assert!(rig.refusal(&up()).await.ends_with("pass --delete-data Secret/safe"));
    rig.run(&permitted(&[(Flag::DeleteData, "Secret/safe")])).await;
    rig.assert_converged().await;

    // A key that a controller filled in is not kpush's to drop.
    rig.world.api.objects.get_mut(&ObjectName::of(&secret(""))).unwrap().body["data"]["theirs"] = json!("eA==");
    stock(&rig, &[secret("b")]);
    rig.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_value_that_was_rotated_with_kubectl_is_not_put_back_by_another_edit() {
    let mut rig = shop(&[secret("old")]).await;
    rig.world.api.objects.get_mut(&ObjectName::of(&secret(""))).unwrap().body["stringData"]["code"] = json!("rotated");
    rig.assert_converged().await;
    stock(&rig, &[with(secret("old"), "type", json!("Opaque"))]);
    assert!(rig.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_token_that_was_replaced_or_revoked_returns_only_by_revert() {
    let mut rig = Rig::new(1, 0);
    rig.append(TOKEN);
    rig.write("ci.token", "marker");
    assert_eq!(rig.plan(&up()).await.view().digest, rig.plan(&up()).await.view().digest);
    rig.converge().await;
    rig.write("ci.token", "second");
    rig.converge().await;
    assert!(!rig.world.host("m1").files[RECORD_PATH].text.contains("marker"));

    rig.write("ci.token", "marker");
    assert!(rig.refusal(&up()).await.ends_with("pass --revert"));
    rig.run(&Command::Add(vec!["m2=198.51.100.12".to_owned()])).await;
    assert_eq!(rig.world.host("m2").files[TOKENS_PATH].text, "second,ci,ci\n");
    rig.run(&revert()).await;
    rig.assert_converged().await;

    rig.replace(TOKEN, "");
    rig.converge().await;
    rig.append(&TOKEN.replace("ci.file", "other.file"));
    assert!(rig.refusal(&up()).await.contains("the token of other goes back to a value that was replaced or revoked"));
}

#[tokio::test(start_paused = true)]
async fn a_restore_does_not_bring_back_a_token_that_was_replaced_since_the_backup() {
    let rig = Rig::new(1, 0);
    rig.append(TOKEN);
    rig.write("ci.token", "old");
    let mut rig = rig.installed().await;
    backups::take(&mut rig, "backup").await.unwrap();
    rig.write("ci.token", "new");
    rig.converge().await;

    rig.write("ci.token", "old");
    rig.world.etcd.outage = true;
    rig.run(&Command::Up(Box::new(recovery::options(Arc::new(backups::open(&rig.path("backup")).unwrap()))))).await;
    assert_eq!(rig.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
    assert!(rig.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_restore_onto_an_old_disk_revives_no_token_and_an_upgrade_none_either() {
    let rig = Rig::new(1, 0);
    rig.append(TOKEN);
    rig.write("ci.token", "old");
    let mut rig = rig.installed().await;
    let old = rig.world.host("m1").clone();
    rig.write("ci.token", "new");
    rig.converge().await;
    backups::take(&mut rig, "backup").await.unwrap();

    *rig.world.host("m1") = old;
    rig.write("ci.token", "old");
    rig.world.etcd.outage = true;
    rig.run(&Command::Up(Box::new(recovery::options(Arc::new(backups::open(&rig.path("backup")).unwrap()))))).await;
    assert_eq!(rig.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
    rig.publish("kubernetes", "1.34.4", "");
    rig.run(&Command::Upgrade("kubernetes", "1.34.4")).await;
    assert_eq!(rig.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
}

#[tokio::test(start_paused = true)]
async fn a_rotation_that_is_killed_or_undone_needs_no_flag_to_go_on() {
    let mut rig = shop(&[secret("old")]).await;
    let rotate = |rig: &Rig, value: &str| {
        rig.write("ci.token", value);
        stock(rig, &[secret(value)]);
    };
    rig.append(TOKEN);
    rotate(&rig, "old");
    rig.converge().await;
    let before = rig.world.clone();
    rotate(&rig, "new");
    let prepared = rig.prepare(&up()).await.unwrap();
    let mut actions = 1;
    while rig.execute(&prepared, actions).await.is_none() {
        rig.converge().await;
        assert_eq!(code(&rig), "bmV3");
        (rig.world, actions) = (before.clone(), actions + 1);
    }
    assert!(actions > 4);

    // Only the record has changed. The operator stays with the old values for a while, and then tries again.
    rig.world = before;
    assert!(rig.execute(&prepared, 1).await.is_none());
    for value in ["old", "new"] {
        rotate(&rig, value);
        rig.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_mistake_in_a_secret_shows_its_value() {
    let mut rig = shop(&[]).await;
    for (file, values) in [
        ("a.yaml", "stringData: { pin: 73195 }"),
        ("a.yaml", "data: { pin: [73195] }"),
        ("a.yaml", "stringData: '73195'"),
        ("a.yaml", "stringData: { pin: 73195e4567 }"),
        ("a.yaml", "stringData: { pin: *73195 }"),
        ("a.yaml.j2", "stringData: { pin: '73195', more: {{ vars.absent }} }"),
    ] {
        let file = format!("shop/{file}");
        rig.write(&file, format!("apiVersion: v1\nkind: Secret\nmetadata: {{ name: safe }}\n{values}\n"));
        let refusal = rig.refusal(&up()).await;
        assert!(refusal.contains(&file) && !refusal.contains("73195"), "{refusal}");
        std::fs::remove_file(rig.path(&file)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn coredns_that_is_scaled_to_nothing_is_mended_by_any_run() {
    let mut rig = Rig::new(1, 0).installed().await;
    for command in bystanders().into_iter().chain([up()]) {
        let deployment = rig.world.api.objects.iter_mut().find(|(name, _)| name.kind == "Deployment.apps");
        deployment.unwrap().1.body["spec"]["replicas"] = json!(0);
        rig.world.log.clear();
        rig.run(&command).await;
        assert_eq!(rig.world.log, ["api: apply Deployment kube-system/coredns"]);
        rig.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_built_in_corefile_does_not_replace_one_that_was_edited_by_hand() {
    // A template of the operator's stands in for an earlier kpush's.
    let built_in = include_str!("../../../templates/coredns.yaml.j2");
    for is_edited in [false, true] {
        let rig = Rig::new(1, 0);
        rig.write("templates/coredns.yaml.j2", built_in.replace("ttl 30", "ttl 5"));
        let mut rig = rig.installed().await;
        std::fs::remove_file(rig.path("templates/coredns.yaml.j2")).unwrap();
        if is_edited {
            let corefile = rig.world.api.objects.iter_mut().find(|(name, _)| name.kind == "ConfigMap");
            corefile.unwrap().1.body["data"]["Corefile"] = json!("corp.example { forward . 192.0.2.53 }");
            let refusal = rig.refusal(&up()).await;
            assert!(refusal.contains("edited by hand") && refusal.contains("--take-over"), "{refusal}");
        }
        rig.run(&if is_edited { up().with(Flag::TakeOver, "coredns") } else { up() }).await;
        assert_eq!(rig.world.log, ["api: apply ConfigMap kube-system/coredns"]);
    }
}
