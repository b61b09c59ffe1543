//! What runtimes are told of mirrors, authorities, logins and the proxy.

use insta::assert_snapshot;

use super::fixture::{Fixture, up, up_within};
use crate::ui::{self, Detail};

const SETTINGS: &str = r#"[images]
mirrors = { "docker.io" = "https://Mirror.example:5000/v2/hub", "corp.example" = "http://cache.example" }
registries."mirror.example:5000" = { ca = "ca.pem", user = "robot", password = { file = "password" } }
registries."corp.example".ca = "ca.pem"
registries."docker.io" = { user = "hub", password = { file = "password" } }
proxy = { url = "http://proxy.example:3128", no_proxy = [".corp.example"], user = "a@b", password.file = "password" }"#;

/// A fixture in which `m1` runs containerd and `w1` Docker, and the PEM of the registry's authority.
fn fixture() -> (Fixture, String) {
    let fixture = Fixture::of("1.34.3", "docker", 1, 1);
    let authority = rcgen::generate_simple_self_signed(Vec::new()).unwrap().cert.pem();
    fixture.write("ca.pem", authority.replace('\n', "\r\n"));
    fixture.write("password", "marker \"p@ss\"\r\n");
    fixture.append(SETTINGS);
    (fixture, authority)
}

#[tokio::test(start_paused = true)]
async fn each_runtime_gets_its_own_files_and_no_plan_shows_a_password() {
    let (mut fixture, authority) = fixture();
    let mut plans = vec![fixture.plan(&up()).await];
    fixture.converge().await;
    let mut shown = String::new();
    for host in ["m1", "w1"] {
        let parts = ["/containerd/", "/docker/", "kpush-proxy", "config.json"];
        let files =
            fixture.world.host(host).files.iter().filter(|(path, _)| parts.iter().any(|part| path.contains(part)));
        for (path, file) in files.filter(|(path, _)| !path.starts_with("/var/lib/kpush")) {
            shown += &format!("# {host}:{path} {:o}\n{}\n", file.mode, file.text.replace(&authority, "AUTHORITY\n"));
        }
    }
    assert_snapshot!(shown);

    fixture.write("password", "marker two");
    plans.push(fixture.plan(&up()).await);
    fixture.replace(SETTINGS, "");
    plans.push(fixture.plan(&up()).await);
    for plan in plans {
        let text = ui::plan::text(&plan, Detail::Verbose) + &serde_json::to_string(&plan.view()).unwrap();
        assert!(text.contains("kpush-proxy.env"), "{text}");
        // The second string is how "robot:marker" starts in base64.
        assert!(!text.contains("marker") && !text.contains("cm9ib3Q6bWFya2Vy"), "{text}");
    }
    fixture.converge().await;
    let mut files = fixture.world.machines.values().flat_map(|machine| machine.files.values());
    assert!(files.all(|file| !file.text.contains("marker") && !file.text.contains("cm9ib3Q6bWFya2Vy")));
}

#[tokio::test(start_paused = true)]
async fn a_new_node_changes_no_other_nodes_proxy() {
    let mut fixture = fixture().0.installed().await;
    fixture.replace("  \"w1=", "  \"w2=198.51.100.22\",\n  \"w1=");
    fixture.world.provide(&fixture.project().inventory);
    fixture.run(&up()).await;
    let restarts = fixture.did("restart").join("\n");
    assert!(!restarts.contains("docker") && !restarts.contains("containerd"), "{restarts}");
}

#[tokio::test(start_paused = true)]
async fn a_missing_password_stops_only_the_runs_that_need_it() {
    let mut fixture = fixture().0.installed().await;
    fixture.write("password", "");
    let plan = fixture.plan(&up()).await;
    let kept = plan.notes.iter().filter(|note| note.ends_with("so the password stays as the masters have it"));
    assert!(plan.is_empty() && kept.count() == 3, "{:?}", plan.notes);

    // With other user names, the passwords that the masters have can no longer stand in.
    fixture.replace("\"robot\"", "\"other\"");
    fixture.replace("\"hub\"", "\"other\"");
    fixture.replace("{ file = \"password\" } }", "{ env = \"KPUSH_TEST_NEVER_SET\" } }");
    fixture.write("password", "\n");
    fixture.write("ca.pem", rcgen::KeyPair::generate().unwrap().serialize_pem());
    assert!(fixture.plan(&up_within("", "etcd")).await.is_empty());
    assert!(fixture.refusal(&up()).await.contains("password"));
    fixture.replace("ca = \"ca.pem\", ", "");
    let error = fixture.refusal(&up_within("w1", "")).await;
    assert!(error.contains("ca.pem must hold PEM certificates and nothing else"), "{error}");
    let error = fixture.refusal(&up_within("m1", "")).await;
    assert!(error.contains("$KPUSH_TEST_NEVER_SET is not set") && error.contains("password is empty"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn commands_give_passwords_and_tokens_and_run_only_when_those_are_needed() {
    let fixture = fixture().0;
    fixture.append("[tokens]\nci.file = 'token'");
    fixture.write("token", "0123abcd\n");
    let mut fixture = fixture.installed().await;
    let command = |name: &str| format!("command = ['sh', '-c', 'echo {name} >>ran; cat {name}']");
    let inventory = fixture.inventory().replace("file = \"password\"", &command("password"));
    fixture.write("kpush.toml", inventory.replace("file = 'token'", &command("token")));
    // A paused clock would jump to a command's time limit.
    tokio::time::resume();

    assert!(fixture.plan(&up_within("", "etcd")).await.is_empty());
    assert!(!fixture.path("ran").exists());
    let plan = fixture.plan(&up()).await;
    assert!(plan.is_empty() && plan.notes.iter().all(|note| !note.contains("stays")), "{:?}", plan.notes);
    assert_eq!(std::fs::read_to_string(fixture.path("ran")).unwrap(), "token\npassword\npassword\npassword\n");

    ["password", "token"].into_iter().for_each(|name| fixture.write(name, "marker-two"));
    let text = ui::plan::text(&fixture.plan(&up()).await, Detail::Verbose);
    assert!(
        text.contains("known_tokens.csv") && text.contains("kpush-proxy.env") && !text.contains("marker"),
        "{text}"
    );

    ["password", "token"].into_iter().for_each(|name| std::fs::remove_file(fixture.path(name)).unwrap());
    let plan = fixture.plan(&up()).await;
    let kept = plan.notes.iter().filter(|note| note.contains("ended with exit status: 1") && note.contains("stays"));
    assert!(plan.is_empty() && kept.count() == 4, "{:?}", plan.notes);
}
