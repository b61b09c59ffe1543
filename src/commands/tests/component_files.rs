//! The operator's files for components: how they arrive, change, are undone and leave.

use std::fs;

use super::backups::take;
use super::fixture::{Fixture, up};
use crate::host::simulated::CRASHES;
use crate::pipeline::secrets;
use crate::ui::{self, Detail};

const PATH: &str = "/etc/kubernetes/files/kube-apiserver/tracing-config-file";

fn with_file(masters: usize, entry: &str, text: &str) -> Fixture {
    let fixture = Fixture::new(masters, 0);
    fixture.append(&format!("[components.kube-apiserver.files]\ntracing-config-file = {entry}"));
    fixture.write("own.yaml", text);
    fixture
}

/// What each master's API server read when it started.
fn in_force(fixture: &Fixture) -> Vec<&str> {
    let processes = fixture.world.machines.values().filter_map(|machine| machine.process("kube-apiserver.service"));
    processes.map(|process| process.inputs.get(PATH).map_or("", String::as_str)).collect()
}

/// The host of each write of the file, and of each restart, in order.
fn turns(fixture: &Fixture) -> Vec<&str> {
    let lines = fixture.did("write restart").into_iter();
    lines.filter(|line| line.contains(PATH) || line.contains(" restart ")).map(|line| &line[..2]).collect()
}

#[tokio::test(start_paused = true)]
async fn a_file_reaches_one_master_at_a_time_and_a_bad_one_is_undone() {
    let mut fixture = with_file(3, "'own.yaml'", "first").installed().await;
    assert_eq!(in_force(&fixture), ["first"; 3]);

    fixture.write("own.yaml", "second");
    fixture.converge().await;
    assert_eq!(turns(&fixture), ["m1", "m1", "m2", "m2", "m3", "m3"]);
    assert_eq!(in_force(&fixture), ["second"; 3]);

    fixture.world.log.clear();
    fixture.write("own.yaml", CRASHES);
    let error = fixture.failure(&up()).await;
    assert!(error.contains("m1 is back on what it had before") && error.contains(CRASHES), "{error}");
    assert!(turns(&fixture).iter().all(|host| *host == "m1"), "{:?}", fixture.world.log);
    assert_eq!(in_force(&fixture), ["second"; 3]);
    assert_eq!(fixture.world.host("m1").files[PATH].text, "second");

    fixture.replace("tracing-config-file = 'own.yaml'", "");
    fixture.converge().await;
    assert_eq!(in_force(&fixture), [""; 3]);
    assert!(fixture.world.machines.values().all(|machine| !machine.files.contains_key(PATH)));
}

#[tokio::test(start_paused = true)]
async fn a_bad_new_file_goes_with_its_flag() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let inventory = fixture.inventory();
    fixture.append("[components.kube-apiserver.files]\ntracing-config-file = 'own.yaml'");
    fixture.write("own.yaml", CRASHES);
    assert!(fixture.failure(&up()).await.contains("m1 is back on what it had before"));
    assert!(!fixture.world.host("m1").files.contains_key(PATH));
    fixture.write("kpush.toml", inventory);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_file_is_private_and_in_no_plan_journal_or_diagnosis() {
    let mut fixture = with_file(1, "{ path = 'own.yaml', secret = true }", "word: first-marker").installed().await;
    assert_eq!(fixture.world.host("m1").files[PATH].mode, 0o600);
    assert!(secrets::readable(&fixture.project()).any(|word| word == "first-marker"));

    fixture.write("own.yaml", format!("word: {CRASHES}"));
    let plan = ui::plan::text(&fixture.plan(&up()).await, Detail::Verbose);
    assert!(plan.contains(PATH) && !plan.contains("marker") && !plan.contains(CRASHES), "{plan}");
    let error = fixture.failure(&up()).await;
    assert!(error.contains("fatal: found [redacted]") && !error.contains(CRASHES), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_template_takes_a_secret_and_counts_in_the_digest_and_the_backup() {
    let fixture = with_file(1, "'own.j2'\n[secrets]\nword.file = 'own.yaml'", "marker\n");
    fixture.write("own.j2", "first");
    let before = fixture.project().digest;
    fixture.write("own.j2", "{{ host.name }} {{ secrets.word }}");
    assert_ne!(fixture.project().digest, before);

    let mut fixture = fixture.installed().await;
    assert_eq!(in_force(&fixture), ["m1 marker"]);
    assert_eq!(fixture.world.host("m1").files[PATH].mode, 0o600);
    take(&mut fixture, "b.tar").await.unwrap();
    tar::Archive::new(fs::File::open(fixture.path("b.tar")).unwrap()).unpack(fixture.path("out")).unwrap();
    assert_eq!(fs::read(fixture.path("out/inventory/own.j2")).unwrap(), fs::read(fixture.path("own.j2")).unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_underscore_gets_no_flag_past_the_rules_for_it() {
    for (line, said) in [
        ("files.audit_webhook_config_file = 'kpush.toml'", "write `audit-webhook-config-file`"),
        ("flags.secure_port = 8443", "secure-port"),
    ] {
        let mut fixture = Fixture::new(1, 0);
        fixture.append(&format!("[components.kube-apiserver]\n{line}"));
        assert!(fixture.refusal(&up()).await.contains(said), "{line}");
    }
}
