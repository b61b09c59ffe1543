//! The built-in add-ons. Traefik is real. metrics-server and the volume provisioner are not packaged, and run only where a
//! variable names a build of them. For all else, the API must accept the objects.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::families::bracketed;
use super::growth::listed;
use super::workload::web_server;
use crate::harness::command::Outcome;
use crate::harness::lab::{program, script};
use crate::harness::release::real;
use crate::harness::site::Site;
use crate::harness::wait;

/// Switches an add-on on, with an image that holds nothing but this program.
fn switch_on(site: &Site, addon: &str, name: &str, program: &Path) {
    let archive = script(&["image", name, &program.to_string_lossy()]).text();
    let loaded = site.inventory.text();
    let list = loaded.lines().find_map(|line| line.strip_prefix("images.preload = [")).expect("a list of images");
    site.inventory.set("images.preload", &format!("[{archive:?}, {list}"));
    site.inventory.set(&format!("addons.{addon}.image"), &format!(r#""kpush.test/{name}:lab""#));
    site.kpush("up --yes").exits(0);
    site.assert_converged("");
}

fn switch_off(site: &Site, addon: &str) {
    site.inventory.unset(&format!("addons.{addon}.image"));
    site.kpush("up --yes").exits(0);
}

pub fn a_request_reaches_a_pod_through_traefik(site: &Site) {
    switch_on(site, "ingress", "traefik", &program("traefik", "3.7.1").join("traefik"));
    let (kubectl, metadata) = (site.kubectl(), json!({ "name": "site", "labels": { "app": "site" } }));
    let backend = json!({ "service": { "name": "site", "port": { "number": 8080 } } });
    let rule = json!({ "host": "site.test", "http": { "paths": [{ "path": "/", "pathType": "Prefix", "backend": backend }] } });
    for (version, kind, spec) in [
        ("v1", "Pod", web_server(site)),
        ("v1", "Service", json!({ "selector": { "app": "site" }, "ports": [{ "port": 8080 }] })),
        ("networking.k8s.io/v1", "Ingress", json!({ "rules": [rule] })),
    ] {
        kubectl.apply(&json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }));
    }
    let node = bracketed(&listed(site).last().expect("a node").address);
    wait::until_equal("the operator gets the pod's page", "site", || {
        let mut curl = site.lab.operator(10, &site.home, "curl");
        curl.args(["-sS", "--noproxy", "*", "-H", "Host: site.test", &format!("http://{node}/")]);
        Outcome::of("curl", &mut curl).result()
    });
    site.kpush("check").exits(0).prints(&["ok: ingress"]);
    kubectl.attempt("delete pod,service,ingress site --wait=false").exits(0);
    switch_off(site, "ingress");
}

pub fn the_api_accepts_every_built_in_add_on(site: &Site) {
    let inventory = &site.inventory;
    let before = inventory.text();
    // Without MetalLB's own manifest there is no CRD for its two objects.
    let metallb = real("KPUSH_TEST_METALLB");
    for name in ["metrics-server", "storage", "ingress", "dashboard"] {
        inventory.set(&format!("addons.{name}"), "true");
    }
    match &metallb {
        Some(path) => {
            let has_ipv6 = site.lab.hosts[0].address.contains(':');
            let range = if has_ipv6 { "2001:db8:113::f0/124" } else { "203.0.113.240/28" };
            inventory.set("addons.load-balancer.addresses", &format!("[{range:?}]"));
            inventory.set("artifacts.metallb.path", &format!("{path:?}"));
        }
        None => println!("skipped MetalLB: KPUSH_TEST_METALLB names no metallb-native.yaml"),
    }
    let out = site.lab.folder.join("built-ins");
    site.kpush(&format!("render --only addons --out {}", out.display())).exits(0);
    inventory.write("kpush.toml", &before);
    let files =
        fs::read_dir(out.join("_cluster")).expect("rendered objects").map(|entry| entry.expect("a file").path());
    let files = Vec::from_iter(files.filter(|path| path.to_string_lossy().contains("/addon.")));
    assert_eq!(files.len(), 4 + usize::from(metallb.is_some()));
    for file in files {
        // Namespaces and CRDs are really made, since a dry run of the rest needs them.
        let text = fs::read_to_string(&file).expect("a manifest");
        let is_ground =
            |it: &&str| it.contains("\nkind: Namespace\n") || it.contains("\nkind: CustomResourceDefinition\n");
        let ground = file.with_extension("ground");
        fs::write(
            &ground,
            Vec::from_iter(text.split("\n---\n").filter(is_ground)).join("\n---\n").replace("kpush/playbook", "test"),
        )
        .expect("a written file");
        if fs::metadata(&ground).expect("the file").len() > 0 {
            site.kubectl().attempt(&format!("apply --server-side --force-conflicts -f {}", ground.display())).exits(0);
        }
        let dry_run = format!(
            "apply --server-side --force-conflicts --dry-run=server --warnings-as-errors -f {}",
            file.display()
        );
        wait::until("the API accepts the add-on", || site.kubectl().attempt(&dry_run).result());
    }
}

pub fn lacks_programs() -> Option<String> {
    let lacking = ["KPUSH_TEST_METRICS_SERVER", "KPUSH_TEST_LOCAL_PATH"].into_iter().find(|name| real(name).is_none());
    lacking.map(|name| format!("{name} names no program"))
}

pub fn kubectl_top_answers(site: &Site) {
    switch_on(site, "metrics-server", "metrics-server", &real("KPUSH_TEST_METRICS_SERVER").expect("the program"));
    site.kpush("check").exits(0).prints(&["ok: metrics-server"]);
    site.kubectl().attempt("top nodes").exits(0).prints(&["m1"]);
    switch_off(site, "metrics-server");
}

pub fn a_claim_is_bound_and_keeps_its_data_across_a_reboot(site: &Site) {
    switch_on(site, "storage", "local-path-provisioner", &real("KPUSH_TEST_LOCAL_PATH").expect("the program"));
    site.kpush("check").exits(0).prints(&["ok: storage"]);
    let kubectl = site.kubectl();
    let spec = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Mi" } } });
    kubectl.apply(
        &json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "data" }, "spec": spec }),
    );
    let run = |name: &str, script: &str| {
        let mounts = json!([{ "name": "data", "mountPath": "/data" }]);
        let image = site.inventory.string("images.check");
        let container =
            json!({ "name": name, "image": image, "command": ["sh", "-c", script], "volumeMounts": mounts });
        let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
        let spec = json!({ "restartPolicy": "Never", "containers": [container], "volumes": volumes });
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }));
        wait::until_equal("the pod prints the data", "kept", || kubectl.attempt(&format!("logs {name}")).result());
    };
    run("writer", "echo kept | tee /data/file");
    site.lab.call("reboot", &["m1"]);
    kubectl.await_cluster();
    run("reader", "cat /data/file");
}
