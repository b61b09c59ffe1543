//! What a stale or partial checkout may not do to the cluster's objects and tokens without a flag.

use std::sync::Arc;

use serde_json::{Value, json};

use super::backups;
use super::fixture::{Command, Fixture, up, up_with};
use crate::commands::restore;
use crate::plan::{Flag, Restarts, WithoutFlag};
use crate::playbook::TOKENS_PATH;
use crate::probe::RECORD_PATH;
use crate::probe::objects::ObjectName;
use crate::ui::{self, Detail};

const SHOP: &str = "[addons]\nshop.path = 'shop'\n";
const TOKEN: &str = "[tokens]\nci.file = 'ci.token'\n";

/// A bare object in the namespace `shop`. `kind` is written as kubectl takes it: `Deployment.apps`.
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

fn stock(fixture: &Fixture, objects: &[Value]) {
    let items = [&[object("ConfigMap", "sign")], objects].concat();
    fixture.write("shop/all.json", json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
}

async fn shop(objects: &[Value]) -> Fixture {
    let fixture = Fixture::new(1, 0);
    stock(&fixture, objects);
    fixture.append(SHOP);
    fixture.installed().await
}

/// The names of the objects in the namespace `shop`, in the order of their kinds.
fn left(fixture: &Fixture) -> Vec<&str> {
    let names = fixture.world.api.objects.keys().filter(|name| name.namespace.as_deref() == Some("shop"));
    names.map(|name| name.name.as_str()).collect()
}

fn code(fixture: &Fixture) -> String {
    crate::render::secret::values(&fixture.world.api.objects[&ObjectName::of(&secret(""))].body)["code"].clone()
}

fn permitted(grants: &[(Flag, &str)]) -> Command {
    up_with(|options| grants.iter().for_each(|(flag, names)| options.allowed.grant(*flag, names.split(','))))
}

fn revert() -> Command {
    permitted(&[(Flag::Revert, "")])
}

/// The runs that `watch` makes, without and with `--converge-all`.
fn converge_flags() -> [Command; 2] {
    [Restarts::Deferred, Restarts::Allowed]
        .map(|restarts| up_with(|options| (options.restarts, options.without_flag) = (restarts, WithoutFlag::LeftOut)))
}

async fn assert_only_reported(fixture: &mut Fixture) {
    for command in converge_flags() {
        let plan = fixture.plan(&command).await;
        assert!(plan.notes.iter().any(|note| note.starts_with("shop ")), "{:?}", plan.notes);
        assert!(plan.steps().all(|step| step.playbook == "record"));
        fixture.run(&command).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_add_on_and_each_holder_of_data_go_only_by_name_and_take_no_claim_along() {
    let data = [object("StatefulSet.apps", "db"), object("Shelf.shop.test", "first"), secret("a")];
    let mut fixture = shop(&data).await;
    fixture.world.put_object(&owned(object("PersistentVolumeClaim", "db-0"), "StatefulSet shop/db"));
    fixture.replace(SHOP, "");
    let refusal = fixture.refusal(&up()).await;
    let flags = "--delete-data Secret/safe --delete-data Shelf/first --delete-data StatefulSet/db --drop-addon shop";
    assert!(refusal.ends_with(flags), "{refusal}");
    assert_only_reported(&mut fixture).await;

    let (addon, data) =
        ((Flag::DropAddon, "shop"), (Flag::DeleteData, "secret/safe,Shelf/shop/first,StatefulSet.apps/db"));
    assert!(fixture.refusal(&permitted(&[data])).await.ends_with("pass --drop-addon shop"));
    assert!(fixture.refusal(&permitted(&[addon])).await.contains("--delete-data StatefulSet/db"));
    fixture.run(&permitted(&[addon, data])).await;
    assert_eq!(left(&fixture), ["db-0"]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_deployment_leaves_its_manifest_freely_unless_it_owns_a_claim() {
    let mut fixture = shop(&[object("Deployment.apps", "till"), object("Deployment.apps", "cache")]).await;
    fixture.world.put_object(&owned(object("ReplicaSet.apps", "till-1"), "Deployment shop/till"));
    fixture.world.put_object(&owned(object("ConfigMap", "between"), "Deployment shop/cache"));
    fixture.world.put_object(&owned(object("PersistentVolumeClaim", "warm"), "ConfigMap shop/between"));
    stock(&fixture, &[object("Deployment.apps", "cache")]);
    fixture.converge().await;
    assert_eq!(left(&fixture), ["between", "sign", "cache", "warm"]);

    stock(&fixture, &[]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data Deployment/cache"));
    fixture.run(&permitted(&[(Flag::DeleteData, "Deployment/cache")])).await;
    assert_eq!(left(&fixture), ["between", "sign", "warm"]);
}

#[tokio::test(start_paused = true)]
async fn a_config_map_leaves_its_manifest_freely_unless_others_wrote_to_it() {
    let mut fixture = shop(&[object("ConfigMap", "ours"), object("ConfigMap", "shared")]).await;
    for (name, writers) in [("ours", vec!["kpush"]), ("shared", vec!["kpush", "kubectl-edit"])] {
        let live = fixture.world.api.objects.get_mut(&ObjectName::of(&object("ConfigMap", name))).unwrap();
        live.body["metadata"]["managedFields"] = writers.iter().map(|name| json!({ "manager": name })).collect();
    }
    stock(&fixture, &[]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data ConfigMap/shared"));
    fixture.run(&permitted(&[(Flag::DeleteData, "ConfigMap/shared")])).await;
    assert_eq!(left(&fixture), ["sign"]);
}

#[tokio::test(start_paused = true)]
async fn on_a_legacy_release_the_last_applied_copy_shows_others_keys() {
    let applied = |name| with(object("ConfigMap", name), "data", json!({ "ours": "1" }));
    let fixture = Fixture::legacy(1, 0);
    stock(&fixture, &[applied("ours"), applied("shared")]);
    fixture.append(SHOP);
    let mut fixture = fixture.installed().await;
    for (name, data) in [("ours", json!({ "ours": "1" })), ("shared", json!({ "ours": "1", "theirs": "2" }))] {
        let live = &mut fixture.world.api.objects.get_mut(&ObjectName::of(&applied(name))).unwrap().body;
        live["metadata"]["annotations"][crate::render::secret::LAST_APPLIED] = json!(applied(name).to_string());
        live["data"] = data;
    }
    stock(&fixture, &[]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data ConfigMap/shared"));
}

#[tokio::test(start_paused = true)]
async fn a_namespace_stays_in_silence_and_goes_only_with_all_of_its_data_named() {
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shop" } });
    let mut fixture = shop(&[namespace.clone(), object("PersistentVolumeClaim", "stock")]).await;
    fixture.world.put_object(&secret("theirs"));
    stock(&fixture, &[]);
    fixture.assert_converged().await;
    let named = permitted(&[(Flag::DeleteData, "Namespace/shop")]);
    assert_eq!(
        fixture.plan(&named).await.notes,
        ["Namespace shop stays, as the inventory still has ConfigMap shop/sign"]
    );

    fixture.replace(SHOP, "");
    fixture.run(&permitted(&[(Flag::DropAddon, "shop")])).await;
    fixture.assert_converged().await;
    assert!(
        fixture.refusal(&named).await.ends_with("--delete-data PersistentVolumeClaim/stock --delete-data Secret/safe")
    );
    fixture.run(&permitted(&[(Flag::DeleteData, "Namespace/shop,PersistentVolumeClaim/stock,Secret/safe")])).await;
    assert!(left(&fixture).is_empty() && !fixture.world.api.objects.contains_key(&ObjectName::of(&namespace)));
}

#[tokio::test(start_paused = true)]
async fn a_stateful_set_that_would_delete_claims_by_shrinking_must_be_named() {
    let set = |replicas: u8| {
        let spec = json!({ "replicas": replicas, "persistentVolumeClaimRetentionPolicy": { "whenScaled": "Delete" } });
        with(object("StatefulSet.apps", "db"), "spec", spec)
    };
    let mut fixture = shop(&[set(2)]).await;
    stock(&fixture, &[set(3)]);
    fixture.converge().await;
    stock(&fixture, &[set(2)]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data StatefulSet/db"));

    fixture.world.host("m1").stop("kube-apiserver.service");
    fixture.world.etcd.outage = true;
    assert!(fixture.failure(&up()).await.ends_with("`kpush up --delete-data StatefulSet/db`"));
    let set = fixture.world.api.objects.iter().find(|(name, _)| name.name == "db");
    assert_eq!(set.unwrap().1.body["spec"]["replicas"], 3);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_leads_nowhere_is_an_error() {
    let mut fixture = shop(&[]).await;
    for link in ["shop/database", "templates"] {
        std::os::unix::fs::symlink("../elsewhere/absent", fixture.path(link)).unwrap();
        let refusal = fixture.refusal(&up()).await;
        assert!(refusal.contains(&format!("cannot read {link}")) && refusal.contains("is a link to"), "{refusal}");
        std::fs::remove_file(fixture.path(link)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_pruned_or_overwritten_while_a_kind_cannot_be_listed() {
    let mut fixture = shop(&[object("Shelf.shop.test", "first"), object("Deployment.apps", "till")]).await;
    fixture.world.faults.unreadable_kind = Some("Shelf.shop.test".to_owned());
    stock(&fixture, &[object("Shelf.shop.test", "second")]);
    let notes = fixture.plan(&up()).await.notes.join("\n");
    assert!(notes.contains("the API did not list Shelf.shop.test, so nothing is pruned"), "{notes}");
    assert!(fixture.refusal(&up()).await.contains("the conversion webhook failed"));

    stock(&fixture, &[]);
    fixture.world.faults.unreadable_kind = None;
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data Shelf/first"));
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_not_kpushs_is_overwritten_only_by_name_and_adopted_if_it_is_the_same() {
    let mut fixture = shop(&[]).await;
    let mut theirs = with(object("Secret", "safe"), "data", json!({ "code": "dGhlaXJz" }));
    let copy = json!({ "kubectl.kubernetes.io/last-applied-configuration": "theirs", "some.tool/original": "theirs" });
    theirs["metadata"]["annotations"] = copy.clone();
    fixture.world.put_object(&theirs);
    let mut ours = secret("marker");
    ours["metadata"]["annotations"] = serde_json::from_str(&copy.to_string().replace("theirs", "marker")).unwrap();
    stock(&fixture, &[ours]);

    let plan = fixture.plan(&up()).await;
    let text = ui::plan::text(&plan, Detail::Verbose);
    assert!(text.contains("one that kpush did not make") && text.contains("+  code (changed)"), "{text}");
    let shown = serde_json::to_string(&plan.view()).unwrap();
    assert!(["theirs", "dGhlaXJz", "marker", "bWFya2Vy"].iter().all(|value| !shown.contains(value)), "{shown}");
    assert!(fixture.refusal(&up()).await.ends_with("pass --take-over Secret/safe"));
    assert_only_reported(&mut fixture).await;
    assert_eq!(code(&fixture), "dGhlaXJz");

    let before = fixture.world.clone();
    for name in ["safe", "Secret/safe", "shop"] {
        fixture.world = before.clone();
        fixture.run(&permitted(&[(Flag::TakeOver, name)])).await;
        assert_eq!(code(&fixture), "bWFya2Vy");
        fixture.assert_converged().await;
    }
    fixture.world = before;
    stock(&fixture, &[secret("theirs")]);
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_of_an_add_on_that_the_checkout_lacks_is_not_overwritten() {
    let mut fixture = shop(&[secret("a")]).await;
    fixture.replace("shop.path", "store.path");
    stock(&fixture, &[secret("b")]);
    assert!(fixture.refusal(&up()).await.contains("Secret shop/safe, which is of the add-on shop"));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_first_mends_the_api_looks_before_it_writes() {
    let mut fixture = shop(&[]).await;
    fixture.world.host("m1").stop("kube-apiserver.service");
    fixture.converge().await;
    assert_eq!(fixture.did("apply"), [""; 0]);

    fixture.world.put_object(&secret("theirs"));
    stock(&fixture, &[secret("ours")]);
    fixture.world.host("m1").stop("kube-apiserver.service");
    let failure = fixture.failure(&up()).await;
    assert!(failure.contains("`kpush up --take-over Secret/safe`"), "{failure}");
    assert_eq!(code(&fixture), "dGhlaXJz");
    fixture.run(&permitted(&[(Flag::TakeOver, "Secret/safe")])).await;
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_goes_back_to_an_earlier_value_only_by_revert() {
    let mut fixture = shop(&[secret("marker")]).await;
    stock(&fixture, &[secret("new")]);
    fixture.converge().await;
    let record = &fixture.world.host("m1").files[RECORD_PATH].text;
    assert!(record.contains("shop/safe") && !record.contains("marker") && !record.contains("bWFya2Vy"));

    // The old value is recognised even in base64 under `data`, and beside a new key.
    stock(&fixture, &[with(object("Secret", "safe"), "data", json!({ "code": "bWFya2Vy", "more": "eA==" }))]);
    let refusal = fixture.refusal(&up()).await;
    assert!(refusal.contains("Secret shop/safe goes back to an earlier value of code\n"), "{refusal}");
    assert_only_reported(&mut fixture).await;
    assert!(fixture.refusal(&up()).await.ends_with("pass --revert"));
    fixture.run(&revert()).await;
    fixture.assert_converged().await;

    stock(&fixture, &[]);
    fixture.run(&permitted(&[(Flag::DeleteData, "Secret/safe")])).await;
    fixture.assert_converged().await;
    stock(&fixture, &[secret("marker")]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_key_leaves_a_secret_only_by_name() {
    let mut fixture = shop(&[with(secret("a"), "data", json!({ "colleagues": "eA==" }))]).await;
    stock(&fixture, &[secret("a")]);
    let refusal = fixture.refusal(&up()).await;
    assert!(refusal.contains("colleagues in Secret shop/safe, which the manifest no longer has"), "{refusal}");
    assert_only_reported(&mut fixture).await;
    assert!(fixture.refusal(&up()).await.ends_with("pass --delete-data Secret/safe"));
    fixture.run(&permitted(&[(Flag::DeleteData, "Secret/safe")])).await;
    fixture.assert_converged().await;

    // A key that a controller filled in is not kpush's to drop.
    fixture.world.api.objects.get_mut(&ObjectName::of(&secret(""))).unwrap().body["data"]["theirs"] = json!("eA==");
    stock(&fixture, &[secret("b")]);
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_value_that_was_rotated_with_kubectl_is_not_put_back_by_another_edit() {
    let mut fixture = shop(&[secret("old")]).await;
    fixture.world.api.objects.get_mut(&ObjectName::of(&secret(""))).unwrap().body["stringData"]["code"] =
        json!("rotated");
    fixture.assert_converged().await;
    stock(&fixture, &[with(secret("old"), "type", json!("Opaque"))]);
    assert!(fixture.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_token_that_was_replaced_or_revoked_returns_only_by_revert() {
    let mut fixture = Fixture::new(1, 0);
    fixture.append(TOKEN);
    fixture.write("ci.token", "marker");
    assert_eq!(fixture.plan(&up()).await.digest(), fixture.plan(&up()).await.digest());
    fixture.converge().await;
    fixture.write("ci.token", "second");
    fixture.converge().await;
    assert!(!fixture.world.host("m1").files[RECORD_PATH].text.contains("marker"));

    fixture.write("ci.token", "marker");
    assert!(fixture.refusal(&up()).await.ends_with("pass --revert"));
    fixture.run(&Command::Add(vec!["m2=198.51.100.12".to_owned()])).await;
    assert_eq!(fixture.world.host("m2").files[TOKENS_PATH].text, "second,ci,ci\n");
    fixture.run(&revert()).await;
    fixture.assert_converged().await;

    fixture.replace(TOKEN, "");
    fixture.converge().await;
    fixture.append(&TOKEN.replace("ci.file", "other.file"));
    assert!(
        fixture.refusal(&up()).await.contains("the token of other goes back to a value that was replaced or revoked")
    );
}

#[tokio::test(start_paused = true)]
async fn a_restore_does_not_bring_back_a_token_that_was_replaced_since_the_backup() {
    let fixture = Fixture::new(1, 0);
    fixture.append(TOKEN);
    fixture.write("ci.token", "old");
    let mut fixture = fixture.installed().await;
    backups::take(&mut fixture, "backup").await.unwrap();
    fixture.write("ci.token", "new");
    fixture.converge().await;

    fixture.write("ci.token", "old");
    fixture.world.etcd.outage = true;
    fixture
        .run(&Command::Up(Box::new(restore::options(Arc::new(backups::open(&fixture.path("backup")).unwrap())))))
        .await;
    assert_eq!(fixture.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
    assert!(fixture.refusal(&up()).await.ends_with("pass --revert"));
}

#[tokio::test(start_paused = true)]
async fn a_restore_onto_an_old_disk_revives_no_token_and_an_upgrade_none_either() {
    let fixture = Fixture::new(1, 0);
    fixture.append(TOKEN);
    fixture.write("ci.token", "old");
    let mut fixture = fixture.installed().await;
    let old = fixture.world.host("m1").clone();
    fixture.write("ci.token", "new");
    fixture.converge().await;
    backups::take(&mut fixture, "backup").await.unwrap();

    *fixture.world.host("m1") = old;
    fixture.write("ci.token", "old");
    fixture.world.etcd.outage = true;
    fixture
        .run(&Command::Up(Box::new(restore::options(Arc::new(backups::open(&fixture.path("backup")).unwrap())))))
        .await;
    assert_eq!(fixture.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
    fixture.publish("kubernetes", "1.34.4", "");
    fixture.run(&Command::Upgrade("kubernetes", "1.34.4")).await;
    assert_eq!(fixture.world.host("m1").files[TOKENS_PATH].text, "new,ci,ci\n");
}

#[tokio::test(start_paused = true)]
async fn a_rotation_that_is_killed_or_undone_needs_no_flag_to_go_on() {
    let mut fixture = shop(&[secret("old")]).await;
    let rotate = |fixture: &Fixture, value: &str| {
        fixture.write("ci.token", value);
        stock(fixture, &[secret(value)]);
    };
    fixture.append(TOKEN);
    rotate(&fixture, "old");
    fixture.converge().await;
    let before = fixture.world.clone();
    rotate(&fixture, "new");
    let prepared = fixture.prepare(&up()).await.unwrap();
    let mut actions = 1;
    while fixture.execute(&prepared, actions).await.is_none() {
        fixture.converge().await;
        assert_eq!(code(&fixture), "bmV3");
        (fixture.world, actions) = (before.clone(), actions + 1);
    }
    assert!(actions > 4);

    // Kill the run when only the record has changed. The operator then keeps the old values, and later tries again.
    fixture.world = before;
    assert!(fixture.execute(&prepared, 1).await.is_none());
    for value in ["old", "new"] {
        rotate(&fixture, value);
        fixture.converge().await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_mistake_in_a_secret_shows_its_value() {
    let mut fixture = shop(&[]).await;
    for (file, values) in [
        ("a.yaml", "stringData: { pin: 73195 }"),
        ("a.yaml", "data: { pin: [73195] }"),
        ("a.yaml", "stringData: '73195'"),
        ("a.yaml", "stringData: { pin: 73195e45 }"),
        ("a.yaml", "stringData: { pin: *73195 }"),
        ("a.yaml.j2", "stringData: { pin: '73195', more: {{ vars.absent }} }"),
    ] {
        let file = format!("shop/{file}");
        fixture.write(&file, format!("apiVersion: v1\nkind: Secret\nmetadata: {{ name: safe }}\n{values}\n"));
        let refusal = fixture.refusal(&up()).await;
        assert!(refusal.contains(&file) && !refusal.contains("73195"), "{refusal}");
        std::fs::remove_file(fixture.path(&file)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn coredns_that_is_scaled_to_nothing_is_mended_by_any_run() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    for command in converge_flags().into_iter().chain([up()]) {
        let deployment = fixture.world.api.objects.iter_mut().find(|(name, _)| name.kind == "Deployment.apps");
        deployment.unwrap().1.body["spec"]["replicas"] = json!(0);
        fixture.world.log.clear();
        fixture.run(&command).await;
        assert_eq!(fixture.world.log, ["api: apply Deployment kube-system/coredns"]);
        fixture.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_built_in_corefile_does_not_replace_one_that_was_edited_by_hand() {
    // A user's template stands in for the built-in one of an earlier kpush.
    let built_in = include_str!("../../../templates/coredns.yaml.j2");
    for is_edited in [false, true] {
        let fixture = Fixture::new(1, 0);
        fixture.write("templates/coredns.yaml.j2", built_in.replace("ttl 30", "ttl 5"));
        let mut fixture = fixture.installed().await;
        std::fs::remove_file(fixture.path("templates/coredns.yaml.j2")).unwrap();
        if is_edited {
            let corefile = fixture.world.api.objects.iter_mut().find(|(name, _)| name.kind == "ConfigMap");
            corefile.unwrap().1.body["data"]["Corefile"] = json!("corp.example { forward . 192.0.2.53 }");
            let refusal = fixture.refusal(&up()).await;
            assert!(refusal.contains("edited by hand") && refusal.contains("--take-over"), "{refusal}");
        }
        fixture.run(&if is_edited { up().with(Flag::TakeOver, "coredns") } else { up() }).await;
        assert_eq!(fixture.world.log[1], "api: apply ConfigMap kube-system/coredns, Deployment kube-system/coredns");
    }
}
