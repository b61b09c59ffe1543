//! The user's add-ons and tokens.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with};
use crate::plan::Flag;
use crate::playbook::TOKENS_PATH;
use crate::ui::{self, Detail};

const SHOP: &str = "
apiVersion: shop.test/v1
kind: Shelf
metadata: { name: first, namespace: shop }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: till, namespace: shop }
spec: { replicas: {{ vars.tills }} }
---
apiVersion: v1
kind: Secret
metadata: { name: safe, namespace: shop }
stringData: { code: marker-{{ vars.tills }} }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: stock, namespace: shop }
";
const GROUND: &str = r#"{ "apiVersion": "v1", "kind": "List", "items": [
  { "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shop" } },
  { "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": { "name": "shelves.shop.test" } }
] }"#;
const ADDONS: &str = "[addons]\nshop.path = 'shop'\nadverts.path = 'adverts.yaml'\n";

async fn with_shop() -> Fixture {
    let fixture = Fixture::new(1, 0).installed().await;
    fixture.write("shop/a.yaml.j2", SHOP);
    fixture.write("shop/z/ground.json", GROUND);
    fixture.write("shop/logo.png", [0xff, 0xd8, 0xff]);
    fixture.write(
        "adverts.yaml",
        "{ apiVersion: v1, kind: ConfigMap, metadata: { name: ads }, data: { a: '{{ kept }}' } }",
    );
    fixture.append(&format!("[vars]\ntills = 2\n{ADDONS}"));
    fixture
}

#[tokio::test(start_paused = true)]
async fn an_add_on_is_added_changed_and_pruned() {
    let mut fixture = with_shop().await;
    let mut plans = Vec::new();
    for (old, new) in [("", ""), ("tills = 2", "tills = 3"), (ADDONS, "")] {
        fixture.replace(old, new);
        let text = ui::plan::text(&fixture.plan(&up()).await, Detail::Normal);
        plans.push(text.split("Plan digest").next().unwrap().to_owned());
        fixture
            .run(&up_with(|options| {
                options.allowed.grant(Flag::DropAddon, ["shop", "adverts"]);
                options.allowed.grant(Flag::DeleteData, ["Shelf/first", "Secret/safe"]);
            }))
            .await;
        fixture.assert_converged().await;
    }
    assert!(!plans.concat().contains("marker"));
    assert_snapshot!(plans.join("\n"));
    let left = fixture.world.api.objects.iter().filter(|(_, object)| object.playbook == "shop");
    assert_eq!(
        Vec::from_iter(left.map(|(name, _)| name.to_string())),
        ["CustomResourceDefinition shelves.shop.test", "Namespace shop", "PersistentVolumeClaim shop/stock"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_object_that_moves_to_another_add_on_is_never_deleted_and_a_join_changes_none() {
    let mut fixture = with_shop().await.installed().await;
    fixture.replace("shop.path", "store.path");
    fixture.append("[pools.web]\nhosts = []");
    let plan = fixture.plan(&Command::Add(vec!["w1=198.51.100.21".to_owned()])).await;
    assert!(plan.notes.iter().any(|note| note.starts_with("store has a change that may restart pods")));
    assert!(plan.steps().all(|step| step.playbook != "store" && step.playbook != "shop"));

    fixture.converge().await;
    assert_eq!(fixture.did("prune"), [""; 0]);
    assert!(fixture.world.api.objects.values().all(|object| object.playbook != "shop"));
}

#[tokio::test(start_paused = true)]
async fn mistakes_in_add_ons() {
    let mut fixture = with_shop().await;
    let mut errors = Vec::new();
    for text in [
        "",
        "kind: Secret\nstringData: { code: marker\n",
        "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization",
        "{ apiVersion: v1, kind: Secret, metadata: { name: safe, namespace: shop } }",
    ] {
        fixture.write("adverts.yaml", text);
        errors.push(fixture.refusal(&up()).await);
    }
    fixture.write("shop/a.yaml.j2", "{{ vars.tils }}");
    errors.push(fixture.refusal(&up()).await);
    for (old, new) in [("adverts.path", "etcd.path"), ("'shop'", "'absent'")] {
        fixture.replace(old, new);
        errors.push(fixture.refusal(&up()).await);
    }
    assert!(!errors.concat().contains("marker"));
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn a_token_that_is_unavailable_stays_and_one_that_is_undeclared_goes() {
    const TOKENS: &str =
        "[tokens]\nci.file = 'ci.token'\nwatcher = { file = 'w.token', user = 'a:b', groups = ['x', 'y'] }";
    let mut fixture = Fixture::new(1, 0).installed().await;
    let file = |fixture: &mut Fixture, host: &str| fixture.world.host(host).files.get(TOKENS_PATH).cloned();
    fixture.append(TOKENS);
    fixture.write("w.token", "marker\r\n");
    let plan = fixture.plan(&up()).await;
    assert_eq!(plan.notes[0], "ci.token is absent or empty, so the token of ci is not set");
    assert!(!serde_json::to_string(&plan.view()).unwrap().contains("marker"));
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["m1: restart kube-apiserver.service"]);
    let installed = file(&mut fixture, "m1").unwrap();
    assert_eq!((installed.text.as_str(), installed.mode), ("marker,a:b,watcher,\"x,y\"\n", 0o600));

    std::fs::remove_file(fixture.path("w.token")).unwrap();
    fixture.assert_converged().await;
    fixture.run(&Command::Add(vec!["m2=198.51.100.12".to_owned()])).await;
    assert_eq!(file(&mut fixture, "m2"), Some(installed));

    fixture.write("ci.token", "two words");
    assert!(!fixture.refusal(&up()).await.contains("words"));
    fixture.replace(TOKENS, "");
    fixture.converge().await;
    assert_eq!([file(&mut fixture, "m1"), file(&mut fixture, "m2")], [None, None]);
}
