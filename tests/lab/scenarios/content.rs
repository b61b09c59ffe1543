//! What the inventory puts into a cluster, and takes out again: add-ons, labels, taints and tokens.

use serde_json::json;

use super::workload::web_server;
use crate::harness::background::Background;
use crate::harness::kubectl::text;
use crate::harness::lab::script;
use crate::harness::site::Site;
use crate::harness::wait;

const KINDS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: shelves.shop.kpush.test }
spec:
  group: shop.kpush.test
  scope: Namespaced
  names: { kind: Shelf, plural: shelves }
  versions: [{ name: v1, served: true, storage: true, schema: { openAPIV3Schema: { type: object } } }]
---
{ apiVersion: v1, kind: Namespace, metadata: { name: shop } }
";

/// It comes before the file with its kind and its namespace.
const STOCK: &str = "
{ apiVersion: shop.kpush.test/v1, kind: Shelf, metadata: { name: {{ vars.shelf }}, namespace: shop } }
---
{ apiVersion: v1, kind: ConfigMap, metadata: { name: sign }, data: { text: {{ vars.shelf | json }} } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: stock, namespace: shop }
spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Mi } } }
";

pub fn an_add_on_is_added_changed_and_removed(site: &Site) {
    let (kubectl, inventory) = (site.kubectl(), &site.inventory);
    let names = |what: &str| kubectl.attempt(&format!("get {what} -o name")).text().replace('\n', " ");
    let labels = json!({ "app": "till" });
    let till = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": "till", "namespace": "shop" },
        "spec": { "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": web_server(site) } },
    });
    inventory.write("served/till.json", &till.to_string());
    let mut server = site.lab.operator(600, &site.home, format!("{}/bin/busybox", script(&["rootfs"]).text()));
    server.args(["httpd", "-f", "-p", "127.0.0.1:8000", "-h"]).arg(inventory.folder.join("served"));
    let server = Background::start(&mut server);

    inventory.write("shop/1.yaml.j2", STOCK);
    inventory.write("shop/2.yaml", KINDS);
    inventory.set("vars.shelf", r#""first""#);
    inventory.set("addons.shop", r#"{ path = "shop" }"#);
    inventory.set("addons.till", r#"{ url = "http://127.0.0.1:8000/till.json" }"#);
    wait::until("the manifest is served and pinned", || site.kpush("plan --only till").result());
    drop(server);
    site.kpush("up").exits(0);
    assert_eq!(kubectl.get("-n shop deployment till").expect("the Deployment")["status"]["availableReplicas"], 1);
    site.assert_converged("");

    // The user's own: one beside the add-on's, and a copy of one with all of its labels and annotations.
    kubectl.apply(&json!({ "apiVersion": "shop.kpush.test/v1", "kind": "Shelf", "metadata": { "name": "mine", "namespace": "shop" } }));
    let sign = kubectl.get("configmap sign").expect("the ConfigMap")["metadata"].take();
    let metadata =
        json!({ "name": "sign", "namespace": "shop", "labels": sign["labels"], "annotations": sign["annotations"] });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata }));

    inventory.set("vars.shelf", r#""second""#);
    let plan = site.plan("");
    assert!(text(plan.step("- apply Shelf shop/second, ConfigMap sign"), "/diff").contains("+  text: second"));
    site.kpush("up --yes").exits(1).says(&["Shelf shop/first", "--delete-data Shelf/first"]);
    site.kpush("up --delete-data Shelf/first").exits(1).says(&["prune", "Shelf shop/first", "--yes"]);
    site.kpush("up --yes --delete-data Shelf/first").exits(0);
    // It goes once the garbage collector has learnt of the new kind, and has released what it owns.
    wait::until_equal("the first shelf is gone", "shelf.shop.kpush.test/mine shelf.shop.kpush.test/second", || {
        Ok(names("-n shop shelves"))
    });
    assert_eq!(kubectl.get("configmap sign").expect("the ConfigMap")["data"]["text"], "second");

    inventory.unset("addons.shop");
    inventory.unset("addons.till");
    site.kpush("up --yes --drop-addon shop,till --delete-data Shelf/second").exits(0);
    assert_eq!(names("configmap sign --ignore-not-found"), "");
    assert_eq!(names("-n shop configmap sign"), "configmap/sign");
    wait::until_equal(
        "only the user's own and the claim are left",
        "shelf.shop.kpush.test/mine persistentvolumeclaim/stock",
        || Ok(names("-n shop shelves,deployments,pvc")),
    );
    site.assert_converged("");

    let crd = "up --yes --delete-data CustomResourceDefinition/shelves.shop.kpush.test";
    site.kpush(crd).exits(1).says(&["--delete-data Shelf/mine"]);
    site.kpush(&format!("{crd},Shelf/mine")).exits(0);
    wait::until_equal("the CRD is gone", "", || Ok(names("crd shelves.shop.kpush.test --ignore-not-found")));
    site.assert_converged("");
}

/// The lab has no storage, so a pod would wait for its claim for ever. The scenario scales it up after `up`.
const DATABASE: &str = "
{ apiVersion: v1, kind: Namespace, metadata: { name: depot } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: db, namespace: depot }
spec:
  replicas: 0
  selector: { matchLabels: { app: db } }
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Delete }
  template: { metadata: { labels: { app: db } }, spec: { containers: [{ name: db, image: none }] } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Mi } } }
";

pub fn a_stale_checkout_loses_no_data(site: &Site) {
    let (kubectl, inventory) = (site.kubectl(), &site.inventory);
    let names =
        |what: &str| kubectl.attempt(&format!("-n depot get {what} -o name")).result().map(|it| it.replace('\n', " "));
    let login = |fields: &str| {
        let secret =
            format!("{{ apiVersion: v1, kind: Secret, metadata: {{ name: login, namespace: depot }}, {fields} }}");
        inventory.write("depot/login.yaml", &secret);
    };
    let password = || kubectl.get("-n depot secret login").expect("the Secret")["data"]["password"].take();
    inventory.write("depot/db.yaml", DATABASE);
    inventory.set("addons.depot", r#"{ path = "depot" }"#);
    site.kpush("up").exits(0);

    inventory
        .write("depot/notes.yaml", "{ apiVersion: v1, kind: ConfigMap, metadata: { name: notes, namespace: depot } }");
    site.kpush("up").exits(0);
    kubectl.attempt(r#"-n depot patch configmap notes --patch {"data":{"theirs":"kept"}}"#).exits(0);
    inventory.remove("depot/notes.yaml");
    site.kpush("up --yes").exits(1).says(&["others have written", "--delete-data ConfigMap/notes"]);
    site.kpush("up --yes --delete-data ConfigMap/notes").exits(0);

    kubectl.attempt("-n depot create secret generic login --from-literal=password=by-hand").exits(0);
    login("stringData: { password: marker-one }");
    let plan = site.kpush("plan").exits(0).to_string();
    assert!(plan.contains("kpush did not make") && plan.contains("password (changed)"), "{plan}");
    assert!(["by-hand", "YnktaGFuZA", "marker", "bWFya2Vy"].iter().all(|value| !plan.contains(value)), "{plan}");
    site.kpush("up --yes").exits(1).says(&["--take-over Secret/login"]);
    assert_eq!(password(), "YnktaGFuZA==");
    site.kpush("up --take-over login --yes").exits(0);
    login("stringData: { password: marker-one, colleagues: marker-other }");
    site.kpush("up").exits(0);
    login("stringData: { password: marker-one }");
    site.kpush("up --yes").exits(1).says(&["colleagues in Secret depot/login", "--delete-data Secret/login"]);
    site.kpush("up --yes --delete-data Secret/login").exits(0);
    assert!(kubectl.get("-n depot secret login").expect("the Secret")["data"]["colleagues"].is_null());
    login("immutable: true, stringData: { password: marker-two }");
    site.kpush("up").exits(0);
    login("stringData: { password: marker-one }");
    site.kpush("up --yes").exits(1).says(&["Secret depot/login goes back", "--revert"]);
    // An immutable Secret would have to be deleted and made again.
    let refused = site.kpush("up --yes --revert").exits(1).says(&["--delete-data Secret/login"]);
    assert!(!refused.to_string().contains("marker") && !refused.to_string().contains("bWFya2Vy"), "{refused}");
    assert_eq!(password(), "bWFya2VyLXR3bw==");

    kubectl.attempt("-n depot scale statefulset db --replicas=1").exits(0);
    wait::until_equal("the StatefulSet owns its claim", "StatefulSet", || {
        Ok(text(&kubectl.get("-n depot pvc data-db-0")?, "/metadata/ownerReferences/0/kind").to_owned())
    });
    inventory.remove("depot/login.yaml");
    site.kpush("up --yes").exits(1).says(&["--delete-data Secret/login"]);
    inventory.unset("addons.depot");
    site.kpush("up --yes").exits(1).says(&["--drop-addon depot", "PersistentVolumeClaim depot/data-db-0"]);
    site.kpush("up --yes --drop-addon depot").exits(1).says(&["--delete-data StatefulSet/db"]);
    const ALL: &str = "statefulsets,pods,secrets,pvc";
    assert_eq!(
        names(ALL).expect("a list"),
        "statefulset.apps/db pod/db-0 secret/login persistentvolumeclaim/data-db-0"
    );

    site.kpush("up --yes --drop-addon depot --delete-data StatefulSet/db,Secret/login").exits(0);
    wait::until_equal("only the claim is left", "persistentvolumeclaim/data-db-0", || names(ALL));
    let claim = kubectl.get("-n depot pvc data-db-0").expect("the claim")["metadata"].take();
    assert!(claim["ownerReferences"].is_null() && claim["deletionTimestamp"].is_null(), "{claim}");
    site.assert_converged("");

    site.kpush("up --yes --delete-data Namespace/depot").exits(1).says(&["PersistentVolumeClaim/data-db-0"]);
    site.kpush("up --yes --delete-data Namespace/depot,PersistentVolumeClaim/data-db-0").exits(0);
    wait::until_equal("the namespace is gone", "", || names("namespace depot --ignore-not-found"));
    site.assert_converged("");
}

pub fn coredns_with_no_pod_is_mended(site: &Site) {
    let kubectl = site.kubectl();
    let nowhere = r#"{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null},"template":{"spec":{"nodeSelector":{"no":"node"}}}}}"#;
    for edit in ["scale deployment coredns --replicas=0".to_owned(), format!("patch deployment coredns -p {nowhere}")] {
        kubectl.attempt(&format!("-n kube-system {edit}")).exits(0);
        let available =
            || Ok(kubectl.get("-n kube-system deployment coredns")?["status"]["availableReplicas"].to_string());
        wait::until_equal("CoreDNS has no pod", "null", available);
        site.plan("").step("- apply Deployment kube-system/coredns");
        site.kpush("up").exits(0);
        assert_eq!(available(), Ok("1".to_owned()));
        site.assert_converged("");
    }
}

pub fn a_pod_that_does_not_start_is_shown_with_its_events(site: &Site) {
    let built_in = include_str!("../../../templates/coredns.yaml.j2");
    site.inventory.set("rollout.gate_timeout", r#""10s""#);
    for (old, new, said) in [
        ("/etc/coredns/Corefile", "/missing", ["log: coredns-", "open /missing"]),
        ("configMap: { name: coredns }", "configMap: { name: absent }", ["event: coredns-", "\"absent\" not found"]),
    ] {
        site.inventory.write("templates/coredns.yaml.j2", &built_in.replace(old, new));
        site.kpush("up --yes").exits(1).says(&said);
    }
    site.inventory.unset("rollout.gate_timeout");
    site.inventory.remove("templates/coredns.yaml.j2");
    site.kpush("up --yes").exits(0);
    site.assert_converged("");
}

/// The extension server is a stand-in: socat, which takes only the front proxy's certificate, before a script.
pub fn an_add_on_can_extend_the_api(site: &Site) {
    let m1 = site.lab.host("m1");
    m1.write("/run/extension.sh", include_str!("extension.sh"));
    m1.sh("cd /etc/kubernetes/pki; systemd-run --unit extension --collect --same-dir socat \
           OPENSSL-LISTEN:8443,fork,reuseaddr,cert=kubelet.crt,key=kubelet.key,cafile=front-proxy-ca.crt \
           'EXEC:bash /run/extension.sh'");
    let metadata = json!({ "name": "extension", "namespace": "kube-system" });
    let spec = json!({
        "group": "extension.kpush.test", "version": "v1", "service": metadata, "insecureSkipTLSVerify": true,
        "groupPriorityMinimum": 100, "versionPriority": 100,
    });
    let items = json!([
        { "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "ports": [{ "port": 443 }] } },
        { "apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [{ "addresses": [{ "ip": m1.node_ip }], "ports": [{ "port": 8443 }] }] },
        { "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": { "name": "v1.extension.kpush.test" }, "spec": spec },
    ]);
    site.inventory.write("extension.json", &json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
    site.inventory.set("addons.extension", r#"{ path = "extension.json" }"#);
    site.kpush("up").exits(0);
    let answer = site.kubectl().attempt("get --raw /apis/extension.kpush.test/v1").exits(0).json();
    let user = site.kubectl().attempt("auth whoami -o jsonpath={.status.userInfo.username}").text();
    assert_eq!(answer["caller"], user);

    site.inventory.unset("addons.extension");
    site.kpush("up --yes --drop-addon extension").exits(0);
    site.kubectl().attempt("get apiservice v1.extension.kpush.test").exits(1).says(&["NotFound"]);
    m1.sh("systemctl stop extension");
}

pub fn labels_and_taints_follow_the_inventory(site: &Site) {
    const ROLE: &str = "node-role.kubernetes.io/edge";
    let kubectl = site.kubectl();
    kubectl.attempt("label node m1 theirs=yes").exits(0);
    kubectl.attempt("taint node m1 theirs:PreferNoSchedule").exits(0);
    let kubelet = site.lab.host("m1").property("kubelet", "InvocationID");
    for value in [Some("a"), Some("b"), None] {
        let labels = value.map(|value| format!(r#"rack = "{value}", "{ROLE}" = """#));
        site.inventory.set("masters.labels", &format!("{{ {} }}", labels.unwrap_or_default()));
        let taints = Vec::from_iter(value.map(|value| format!("rack={value}:PreferNoSchedule")));
        site.inventory.set("masters.taints", &format!("{taints:?}"));
        site.kpush("up").exits(0);

        let node = kubectl.get("node m1").expect("the Node");
        let labels = &node["metadata"]["labels"];
        assert_eq!(
            [&labels["rack"], &labels[ROLE], &labels["theirs"]],
            [&json!(value), &json!(value.and(Some(""))), &json!("yes")]
        );
        let ours = value.map(|value| json!({ "key": "rack", "value": value, "effect": "PreferNoSchedule" }));
        let expected = [json!({ "key": "theirs", "effect": "PreferNoSchedule" })].into_iter().chain(ours);
        assert_eq!(node["spec"]["taints"], json!(Vec::from_iter(expected)));
    }
    assert_eq!(site.lab.host("m1").property("kubelet", "InvocationID"), kubelet);
    kubectl.attempt("taint node m1 theirs-").exits(0);
}

pub fn a_token_authenticates_until_it_is_removed(site: &Site) {
    const TOKEN: &str = "6d61726b65722d746f6b656e";
    let m1 = site.lab.host("m1");
    let who = || {
        m1.sh(&format!(
            r#"curl -sS --http1.1 --cacert /etc/kubernetes/pki/ca.crt -H 'Authorization: Bearer {TOKEN}' \
               --json '{{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}}' \
               https://127.0.0.1:6443/apis/authentication.k8s.io/v1/selfsubjectreviews | tr -d ' \n'"#
        ))
    };
    site.inventory.set("tokens.monitoring", r#"{ env = "MONITORING_TOKEN", groups = ["system:monitoring"] }"#);
    let run = site.kpush_with(&format!("MONITORING_TOKEN={TOKEN}"), "up --yes -v").exits(0);
    assert!(!run.to_string().contains(TOKEN));
    assert!(who().contains(r#""username":"monitoring","uid":"monitoring","groups":["system:monitoring""#), "{}", who());
    assert_eq!(m1.sh("stat -c %a /etc/kubernetes/known_tokens.csv"), "600");
    site.kpush("plan --exit-code").exits(0).says(&["$MONITORING_TOKEN is absent or empty", "stays as it is"]);

    site.inventory.unset("tokens.monitoring");
    site.kpush("up --yes").exits(0);
    assert!(who().contains(r#""reason":"Unauthorized""#), "{}", who());
    assert_eq!(m1.sh(&format!("grep -rl {TOKEN} /etc/kubernetes /var/lib/kpush --exclude-dir store || true")), "");

    site.inventory.set("tokens.monitoring", r#"{ env = "MONITORING_TOKEN" }"#);
    site.kpush_with(&format!("MONITORING_TOKEN={TOKEN}"), "up --yes").exits(1).says(&["revoked", "--revert"]);
    site.inventory.unset("tokens.monitoring");
}

pub fn a_static_pod_runs(site: &Site) {
    const PATH: &str = "/etc/kubernetes/manifests/own.json";
    let metadata = json!({ "name": "own", "labels": { "app": "static" } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": web_server(site) });
    site.lab.host("m1").write(PATH, &pod.to_string());
    assert_eq!(site.kubectl().await_pods("-l app=static")[0]["metadata"]["name"], "own-m1");
    site.assert_converged("");
    site.lab.host("m1").sh(&format!("rm {PATH}"));
}
