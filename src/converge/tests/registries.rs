//! What runtimes are told of mirrors, authorities, logins and the proxy.

use insta::assert_snapshot;

use super::rig::{Rig, up, up_within};
use crate::ui::{self, Detail};

const SETTINGS: &str = r#"[images]
mirrors = { "docker.io" = "https://Mirror.example:5000/v2/hub", "corp.example" = "http://cache.example" }
registries."mirror.example:5000" = { ca = "ca.pem", user = "robot", password = { file = "password" } }
registries."corp.example".ca = "ca.pem"
registries."docker.io" = { user = "hub", password = { file = "password" } }
proxy = { url = "http://proxy.example:3128", no_proxy = [".corp.example"], user = "a@b", password.file = "password" }"#;

/// `m1` runs containerd, and `w1` Docker.
fn rig() -> (Rig, String) {
    let rig = Rig::of("1.34.3", "docker", 1, 1);
    let authority = rcgen::generate_simple_self_signed(Vec::new()).unwrap().cert.pem();
    rig.write("ca.pem", authority.replace('\n', "\r\n"));
    rig.write("password", "marker \"p@ss\"\r\n");
    rig.append(SETTINGS);
    (rig, authority)
}

#[tokio::test(start_paused = true)]
async fn each_runtime_gets_its_own_files_and_no_plan_shows_a_password() {
    let (mut rig, authority) = rig();
    let mut plans = vec![rig.plan(&up()).await];
    rig.converge().await;
    let mut shown = String::new();
    for host in ["m1", "w1"] {
        let parts = ["/containerd/", "/docker/", "kpush-proxy", "config.json"];
        let files = rig.world.host(host).files.iter().filter(|(path, _)| parts.iter().any(|part| path.contains(part)));
        for (path, file) in files.filter(|(path, _)| !path.starts_with("/var/lib/kpush")) {
            shown += &format!("# {host}:{path} {:o}\n{}\n", file.mode, file.text.replace(&authority, "AUTHORITY\n"));
        }
    }
    assert_snapshot!(shown);

    rig.write("password", "marker two");
    plans.push(rig.plan(&up()).await);
    rig.replace(SETTINGS, "");
    plans.push(rig.plan(&up()).await);
    for plan in plans {
        let text = ui::plan::text(&plan, Detail::Verbose) + &serde_json::to_string(&plan.view()).unwrap();
        assert!(text.contains("kpush-proxy.env"), "{text}");
        // The second is how "robot:marker" starts in base64.
        assert!(!text.contains("marker") && !text.contains("cm9ib3Q6bWFya2Vy"), "{text}");
    }
    rig.converge().await;
    let mut files = rig.world.machines.values().flat_map(|machine| machine.files.values());
    assert!(files.all(|file| !file.text.contains("marker") && !file.text.contains("cm9ib3Q6bWFya2Vy")));
}

#[tokio::test(start_paused = true)]
async fn a_new_node_changes_no_other_nodes_proxy() {
    let mut rig = rig().0.installed().await;
    rig.replace("  \"w1=", "  \"w2=198.51.100.22\",\n  \"w1=");
    rig.world.provide(&rig.project().inventory);
    rig.run(&up()).await;
    let restarts = rig.did("restart").join("\n");
    assert!(!restarts.contains("docker") && !restarts.contains("containerd"), "{restarts}");
}

#[tokio::test(start_paused = true)]
async fn a_missing_password_stops_only_the_runs_that_need_it() {
    let mut rig = rig().0.installed().await;
    rig.write("password", "");
    let plan = rig.plan(&up()).await;
    let kept = plan.notes.iter().filter(|note| note.ends_with("so the password stays as the masters have it"));
    assert!(plan.is_empty() && kept.count() == 3, "{:?}", plan.notes);

    // What the masters have is another user's.
    rig.replace("\"robot\"", "\"other\"");
    rig.replace("\"hub\"", "\"other\"");
    rig.replace("{ file = \"password\" } }", "{ env = \"KPUSH_TEST_NEVER_SET\" } }");
    rig.write("password", "\n");
    rig.write("ca.pem", rcgen::KeyPair::generate().unwrap().serialize_pem());
    assert!(rig.plan(&up_within("", "etcd")).await.is_empty());
    assert!(rig.refusal(&up()).await.contains("password"));
    rig.replace("ca = \"ca.pem\", ", "");
    let error = rig.refusal(&up_within("w1", "")).await;
    assert!(error.contains("ca.pem must hold PEM certificates and nothing else"), "{error}");
    let error = rig.refusal(&up_within("m1", "")).await;
    assert!(error.contains("$KPUSH_TEST_NEVER_SET is not set") && error.contains("password is empty"), "{error}");
}
