//! Charts, against the simulator's stand-in for Helm.

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::fixture::{Command, Fixture, up, up_within};
use crate::host::simulated::CRASHES;
use crate::plan::Flag;
use crate::probe::releases::ReleaseName;
use crate::render::chart::Installed;
use crate::ui::{self, Detail};

const TEMPLATE: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: { name: till, annotations: { rolled: {{ random }} } }
spec: { replicas: {{ Values.tills }}, selector: {{ Values.selector | default('a') }}, url: 'db://{{ Values.login }}@db' }
---
apiVersion: v1
kind: Secret
metadata: { name: safe }
stringData: { code: {{ Values.code | default(random) }} }
{% for claim in Values.claims %}
---
{ apiVersion: v1, kind: PersistentVolumeClaim, metadata: { name: {{ claim }} } }
{% endfor %}
";
const SHOP: &str = "[addons.shop]\nchart = 'shop'\nnamespace = 'mall'\nvalues = ['values.yaml', { tills = 1 }]\n";
const VALUES: &str = "{ tills: 9, code: fixed, login: nobody, claims: [stock] }";

fn with_chart(masters: usize) -> Fixture {
    let fixture = Fixture::new(masters, 0);
    fixture.write("shop/Chart.yaml", "name: shop");
    fixture.write("shop/templates/all.yaml", TEMPLATE);
    fixture.write("values.yaml", VALUES);
    fixture.append(SHOP);
    fixture
}

fn release() -> ReleaseName {
    ReleaseName { namespace: "mall".to_owned(), name: "shop".to_owned() }
}

fn names(fixture: &Fixture) -> Vec<&str> {
    let names = fixture.world.api.objects.keys().filter(|name| name.namespace.as_deref() == Some("mall"));
    names.map(|name| name.name.as_str()).filter(|name| !name.starts_with("sh.helm")).collect()
}

fn object<'a>(fixture: &'a mut Fixture, name: &str) -> &'a mut Value {
    &mut fixture.world.api.objects.iter_mut().find(|(known, _)| known.name == name).unwrap().1.body
}

async fn plan_text(fixture: &mut Fixture) -> String {
    ui::plan::text(&fixture.plan(&up()).await, Detail::Normal).split("Plan digest").next().unwrap().to_owned()
}

#[tokio::test(start_paused = true)]
async fn a_chart_is_installed_upgraded_and_removed() {
    let mut fixture = with_chart(1).installed().await;
    assert_eq!(names(&fixture), ["till", "stock", "safe"]);
    fixture.replace("tills = 1", "tills = 2");
    let upgrade = plan_text(&mut fixture).await;
    assert_eq!(fixture.plan(&up()).await.digest(), fixture.plan(&up()).await.digest());
    fixture.converge().await;
    assert_eq!(object(&mut fixture, "till")["spec"]["replicas"], 2);

    fixture.replace(&SHOP.replace("tills = 1", "tills = 2"), "");
    let (removal, dropped) = (plan_text(&mut fixture).await, up().with(Flag::DropAddon, "shop"));
    assert!(
        fixture.refusal(&dropped).await.contains("--delete-data PersistentVolumeClaim/stock --delete-data Secret/safe")
    );
    fixture
        .run(&dropped.with(Flag::DeleteData, "PersistentVolumeClaim/stock").with(Flag::DeleteData, "Secret/safe"))
        .await;
    fixture.assert_converged().await;
    assert!(names(&fixture).is_empty() && fixture.world.releases().is_empty());
    assert_snapshot!([upgrade, removal].join("\n"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_needs_a_flag_to_drop_a_claim_or_to_draw_a_password_anew() {
    let fixture = with_chart(1);
    fixture.write("values.yaml", VALUES.replace("code: fixed, ", ""));
    let mut fixture = fixture.installed().await;
    fixture.write("values.yaml", "{ login: nobody, claims: [] }");
    let error = fixture.refusal(&up()).await;
    assert!(error.contains("code in Secret mall/safe, which the chart drops or draws anew"), "{error}");
    assert!(error.contains("--delete-data PersistentVolumeClaim/stock") && !error.contains("drawn"), "{error}");

    // A join is about something else, and neither fails on the change nor makes it.
    fixture.append("[pools.web]\nhosts = []");
    fixture.run(&Command::Add(vec!["w1=198.51.100.21".to_owned()])).await;
    assert_eq!(names(&fixture), ["till", "stock", "safe"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_upgrade_is_rolled_back_and_keeps_the_claim_that_it_made() {
    let mut fixture = with_chart(1).installed().await;
    fixture.write("values.yaml", VALUES.replace("nobody", CRASHES).replace("stock", "stock, fresh"));
    assert!(fixture.failure(&up()).await.contains("the release mall/shop is back on what it had before"));
    assert_eq!(object(&mut fixture, "till")["spec"]["url"], "db://nobody@db");
    assert_eq!(names(&fixture), ["till", "fresh", "stock", "safe"]);
    fixture.write("values.yaml", VALUES);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_release_that_was_left_pending_or_failed_is_recovered() {
    for first_install in [true, false] {
        let mut fixture = with_chart(3);
        if !first_install {
            fixture.converge().await;
            fixture.replace("tills = 1", "tills = 2");
        }
        fixture.world.helm.dies = true;
        assert!(fixture.failure(&up()).await.contains("Helm was stopped before its end"));
        assert!(fixture.problems().await.concat().contains("of the release mall/shop is pending"));
        fixture.converge().await;
        assert_eq!(fixture.problems().await, [""; 0]);
    }
    let mut fixture = with_chart(1);
    fixture.write("values.yaml", VALUES.replace("nobody", CRASHES));
    assert!(fixture.failure(&up()).await.contains("has no good revision to go back to"));
    fixture.write("values.yaml", VALUES);
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_release_from_elsewhere_needs_take_over_and_loses_nothing_unseen() {
    let fixture = with_chart(1);
    fixture.replace(SHOP, "");
    let mut fixture = fixture.installed().await;
    let claim = json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "old", "namespace": "mall" } });
    fixture.world.put_object(&release().marked(claim.clone()));
    fixture.world.store_revision(
        &release(),
        1,
        "deployed",
        json!({}),
        &Installed { objects: vec![claim], values: json!({}) },
    );
    fixture.assert_converged().await;

    fixture.append(SHOP);
    assert!(fixture.refusal(&up()).await.contains("--take-over shop"));
    // No master had Helm when this was planned, so only the step can find the loss.
    let taken = up().with(Flag::TakeOver, "shop");
    assert!(fixture.failure(&taken).await.contains("PersistentVolumeClaim mall/old"));
    assert!(fixture.refusal(&taken).await.contains("--delete-data PersistentVolumeClaim/old"));
    assert_eq!(names(&fixture), ["old"]);
    fixture.run(&taken.with(Flag::DeleteData, "PersistentVolumeClaim/old")).await;
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn no_secret_in_the_values_is_printed_even_after_it_has_left_them() {
    let fixture = with_chart(1);
    fixture.replace("tills = 1", "tills = 1, login = '{{ secrets.db }}'");
    fixture.append("[secrets]\ndb.file = 'db.txt'");
    fixture.write("db.txt", "marker-one\n");
    let mut fixture = fixture.installed().await;
    assert_eq!(object(&mut fixture, "till")["spec"]["url"], "db://marker-one@db");
    fixture.write("db.txt", "marker-two\n");
    let rotation = plan_text(&mut fixture).await;
    assert!(rotation.contains("url: (secret, changed)") && !rotation.contains("marker"), "{rotation}");

    std::fs::remove_file(fixture.path("db.txt")).unwrap();
    assert!(fixture.refusal(&up()).await.contains("secrets.db: cannot read"));
    fixture.run(&up_within("", "coredns")).await;
    fixture.replace(", login = '{{ secrets.db }}'", "");
    assert!(!plan_text(&mut fixture).await.contains("marker"));
}

#[tokio::test(start_paused = true)]
async fn an_edit_is_mentioned_or_put_back_and_an_immutable_field_is_replaced() {
    let mut fixture = with_chart(1).installed().await;
    object(&mut fixture, "till")["spec"]["replicas"] = json!(7);
    fixture.assert_converged().await;
    assert!(
        fixture
            .status()
            .await
            .warnings
            .concat()
            .contains("Deployment mall/till has been edited in spec.replicas; that stays")
    );
    fixture.set("addons.shop", "reconcile = true");
    fixture.converge().await;
    assert_eq!((object(&mut fixture, "till")["spec"]["replicas"].as_u64(), fixture.did("upgrade").len()), (Some(1), 0));

    fixture.replace("tills = 1", "tills = 1, selector = 'b'");
    assert!(fixture.plan(&up()).await.disrupts());
    fixture.converge().await;
    assert_eq!(fixture.did("prune upgrade"), ["api: prune Deployment mall/till", "api: upgrade release mall/shop"]);
}

#[tokio::test(start_paused = true)]
async fn manifests_become_a_chart_and_keep_their_objects() {
    let mut fixture = with_chart(1).installed().await;
    let claim = "{ apiVersion: v1, kind: Secret, metadata: { name: ads }, stringData: { a: b } }";
    fixture.write("ads.yaml", claim);
    fixture.append("[addons.ads]\npath = 'ads.yaml'\nnamespace = 'mall'");
    fixture.converge().await;
    fixture.write("ads/Chart.yaml", "name: ads");
    fixture.write("ads/templates/all.yaml", claim);
    fixture.replace("path = 'ads.yaml'", "chart = 'ads'");
    fixture.converge().await;
    assert_eq!(fixture.did("prune"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_chart_that_is_the_network_comes_before_dns() {
    let mut fixture = with_chart(1);
    fixture.replace("engine = \"routes\"", "engine = \"none\"");
    fixture.set("addons.shop", "network = true");
    let plan = fixture.plan(&up()).await;
    let turn_of =
        |playbook: &str| plan.turns.iter().position(|turn| turn.steps().any(|step| step.playbook == playbook));
    assert!(plan.turns[turn_of("coredns").unwrap()].needs.contains(&turn_of("shop").unwrap()));
    assert!(!plan.notes.concat().contains("NotReady"));
}

#[tokio::test(start_paused = true)]
async fn mistakes_in_charts() {
    let mut fixture = with_chart(1).installed().await;
    let (inventory, mut errors) = (fixture.inventory(), Vec::new());
    for (old, new) in [
        ("chart = 'shop'", "chart = 'bitnami/redis'"),
        ("chart = 'shop'", "chart = 'redis'\nrepo = 'https://charts.example'"),
        ("chart = 'shop'", "chart = 'redis'\nrepo = 'https://charts.example'\nversion = '^1.2'"),
        ("chart = 'shop'", "chart = 'oci://registry.example/redis:1.2.3'\nversion = '1.2.3'"),
        ("chart = 'shop'", "chart = 'shop'\nversion = '1.2.3'"),
        ("chart = 'shop'", "path = 'shop'"),
        ("[addons.shop]", "[addons.my_shop]"),
        ("[addons.shop]", "[addons.shop]\nnetwork = true"),
        ("'values.yaml'", "'absent.yaml'"),
        ("tills = 1", "tills = '{{ secrets.tills }}'"),
        ("[addons.shop]", "[secrets]\ndb = 'marker'\n[addons.shop]"),
        ("[addons.shop]", "[addons]\nload-balancer = true\nstorge = true\n[addons.shop]"),
    ] {
        fixture.write("kpush.toml", inventory.replace(old, new));
        errors.push(fixture.refusal(&up()).await);
    }
    assert!(!errors.concat().contains("marker"));
    assert_snapshot!(errors.join("\n\n"));
}

const SAFE: &str = "{ apiVersion: v1, kind: Secret, metadata: { name: moving }, stringData: { a: b } }";
const SIGN: &str = "{ apiVersion: v1, kind: ConfigMap, metadata: { name: sign }, data: { a: b } }";

/// Writes an add-on's objects, both as a chart in `NAME` and as manifests in `NAME.yaml`.
fn write_objects(fixture: &Fixture, name: &str, objects: &[&str]) {
    let own = format!("{{ apiVersion: v1, kind: ConfigMap, metadata: {{ name: of-{name} }} }}");
    let text = [objects, &[&own]].concat().join("\n---\n");
    fixture.write(&format!("{name}/Chart.yaml"), format!("name: {name}"));
    fixture.write(&format!("{name}/templates/all.yaml"), &text);
    fixture.write(&format!("{name}.yaml"), &text);
}

fn entry(name: &str, kind: &str) -> String {
    let ending = if kind == "path" { ".yaml" } else { "" };
    format!("[addons.{name}]\n{kind} = '{name}{ending}'\nnamespace = 'mall'\n")
}

#[tokio::test(start_paused = true)]
async fn an_object_moves_between_add_ons_of_any_kind_and_order_and_is_never_in_two() {
    for [giver, taker] in [["chart", "chart"], ["chart", "path"], ["path", "chart"]] {
        for [from, to] in [["a", "b"], ["b", "a"]] {
            let mut fixture = with_chart(1).installed().await;
            write_objects(&fixture, from, &[SAFE, SIGN]);
            write_objects(&fixture, to, &[]);
            let mut entries = [entry(from, giver), entry(to, taker)];
            entries.sort();
            fixture.append(&entries.concat());
            fixture.converge().await;

            write_objects(&fixture, to, &[SAFE, SIGN]);
            let error = fixture.refusal(&up().with(Flag::TakeOver, to)).await;
            assert!(error.contains("Secret mall/moving is in") && error.contains("and again in"), "{error}");
            write_objects(&fixture, from, &[]);
            fixture.run(&up().with(Flag::TakeOver, to)).await;
            fixture.assert_converged().await;
            assert!(["moving", "sign"].iter().all(|it| names(&fixture).contains(it)), "{giver} {from} to {taker}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_chart_becomes_manifests_with_no_loss_and_no_secret_shown() {
    let fixture = with_chart(1);
    write_objects(
        &fixture,
        "a",
        &[SAFE, &SIGN.replace("a: b", "a: '{{ Values.word }}'"), &SIGN.replace("sign", "old")],
    );
    fixture.append(&format!(
        "[secrets]\nword.file = 'word'\n{}values.word = '{{{{ secrets.word }}}}'",
        entry("a", "chart")
    ));
    fixture.write("word", "marker");
    let mut fixture = fixture.installed().await;

    write_objects(&fixture, "a", &[SAFE, SIGN]);
    fixture.replace("values.word = '{{ secrets.word }}'", "");
    fixture.replace("chart = 'a'", "path = 'a.yaml'");
    let plan = plan_text(&mut fixture).await;
    assert!(!plan.contains("marker") && !plan.contains("--delete-data") && !plan.contains("--take-over"), "{plan}");
    fixture.run(&up().with(Flag::DropAddon, "a")).await;
    fixture.assert_converged().await;
    assert_eq!(names(&fixture), ["of-a", "sign", "till", "stock", "moving", "safe"]);
    assert_eq!(fixture.world.releases().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_takes_no_secret_back_to_an_earlier_value_without_revert() {
    let mut fixture = with_chart(1).installed().await;
    fixture.write("values.yaml", VALUES.replace("fixed", "rotated"));
    fixture.converge().await;
    fixture.write("values.yaml", VALUES);
    assert!(fixture.refusal(&up()).await.contains("Secret mall/safe goes back to an earlier value of code"));
    fixture.run(&up().with(Flag::Revert, "")).await;
    fixture.assert_converged().await;

    object(&mut fixture, "safe")["data"]["code"] = json!("YnkgaGFuZA==");
    object(&mut fixture, "till")["spec"]["url"] = json!("edited");
    fixture.replace("tills = 1", "tills = 2");
    assert!(plan_text(&mut fixture).await.contains("-  url: edited"));
    assert!(fixture.refusal(&up()).await.contains("--revert"));
}

#[tokio::test(start_paused = true)]
async fn a_revision_that_was_made_or_uninstalled_by_hand_is_noticed() {
    for (status, said) in [("deployed", "was made by hand"), ("uninstalled", "is not installed")] {
        let mut fixture = with_chart(1).installed().await;
        let labels = fixture.world.api.objects[&release().secret(1)].body["metadata"]["labels"].clone();
        fixture.world.store_revision(&release(), 2, status, labels, &Installed::default());
        assert!(fixture.status().await.warnings.concat().contains(said));
        fixture.run(&up()).await;
        assert!(fixture.world.releases()[&release()].last().is_some_and(|last| last.number == 3 && !last.is_by_hand));
        fixture.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_add_on_cannot_make_a_chart_delete_what_the_plan_did_not_show() {
    let fixture = with_chart(1);
    write_objects(&fixture, "a", &[]);
    write_objects(&fixture, "b", &[&format!("{{% if 'sign' not in names %}}{SAFE}{{% endif %}}")]);
    fixture.append(&(entry("a", "path") + &entry("b", "chart")));
    let mut fixture = fixture.installed().await;
    write_objects(&fixture, "a", &[SIGN]);
    fixture.append("values.changed = true");
    assert!(fixture.failure(&up()).await.contains("Secret mall/moving"));
    assert!(fixture.refusal(&up()).await.contains("--delete-data Secret/moving"));
}

#[tokio::test(start_paused = true)]
async fn an_add_on_with_no_pod_is_a_problem_and_a_forgotten_ending_an_error() {
    let mut fixture = with_chart(1).installed().await;
    fixture.world.host("m1").units.get_mut("kubelet.service").unwrap().process = None;
    assert!(fixture.problems().await.concat().contains("shop: Deployment mall/till has no replica available"));

    fixture.append("[secrets]\nword.file = 'word'");
    fixture.write("values.yaml", "code: '{{ secrets.word }}'");
    assert!(fixture.refusal(&up()).await.contains("values.yaml: it has {{ secrets.word }}, and is no template"));
}
