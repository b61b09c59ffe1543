//! `init` and `validate`

use insta::assert_snapshot;
use serde_json::Value;

use crate::folder::{Folder, INVENTORY};

#[test]
fn what_init_writes_is_valid_and_is_never_overwritten() {
    let folder = Folder::with(&[]);
    let hosts = "--master m1=198.51.100.11,m2=198.51.100.12 --worker ops@198.51.100.21";
    let session = [
        folder.kpush("validate", 2),
        folder.kpush("init", 0),
        folder.kpush("validate", 0),
        folder.kpush("init --name other", 1),
        folder.kpush(&format!("init -i two.toml --name two --kubernetes 1.16.4 {hosts}"), 0),
        folder.kpush("validate -i two.toml", 0),
    ];
    assert_snapshot!(session.join("\n"));
    assert!(!folder.read("kpush.toml").contains("\"other\""));
}

#[test]
fn init_draws_another_id_for_each_cluster() {
    let ids = [(); 2].map(|()| {
        let folder = Folder::with(&[]);
        folder.kpush("init", 0);
        let written: toml::Table = folder.read("kpush.toml").parse().unwrap();
        written["cluster"]["id"].as_str().unwrap().to_owned()
    });
    assert!(
        ids.iter().all(|id| id.len() == 6 && id.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9'))),
        "{ids:?}"
    );
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn init_writes_nothing_that_would_not_load() {
    let folder = Folder::with(&[]);
    assert_snapshot!(folder.kpush("init --kubernetes 1.22.0", 2) + &folder.kpush("init --master a=b=c", 2));
    assert!(!folder.path("kpush.toml").exists());
}

#[test]
fn json_is_the_resolved_inventory_or_the_error() {
    let folder = Folder::with(&[("kpush.toml", INVENTORY), ("bad.toml", &INVENTORY.replace("engine", "egnine"))]);
    let json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let (good, bad) = (json(folder.kpush("validate --json", 0)), json(folder.kpush("validate --json -i bad.toml", 2)));
    assert_snapshot!(format!("{good:#}\n{bad:#}"));
}

fn with_config(lines: &str) -> Folder {
    Folder::with(&[("kpush.toml", &format!("{INVENTORY}{lines}\n"))])
}

#[test]
fn a_near_miss_of_a_configuration_key_is_refused_with_that_key() {
    for (line, meant) in [
        ("kubelet.config.kubeReserverd.cpu = '1'", "kubeReserved"),
        ("kubelet.config.maxpods = 1", "maxPods"),
        ("kubelet.config.image-gc-high-threshold-percent = 1", "imageGCHighThresholdPercent"),
        ("kubelet.config.authentication.webhook.enable = true", "authentication.webhook.enabled"),
        ("kubelet.config.reservedMemory = [{ numanode = 0 }]", "reservedMemory.numaNode"),
        ("kube-proxy.config.ipvs.strictArp = true", "ipvs.strictARP"),
    ] {
        let said = with_config(&format!("components.{line}")).kpush("validate", 2);
        assert!(said.contains(&format!("did you mean `{meant}`?")), "{said}");
    }
}

#[test]
fn any_other_key_that_would_do_nothing_gets_a_warning() {
    let known =
        "components.kubelet.config = { maxPods = 1, featureGates.Any = true, evictionHard.'memory.available' = '1Mi' }";
    assert!(!with_config(known).kpush("validate", 0).contains("stderr"));
    let said =
        with_config("components.kubelet.config = { novelty.a = 1, tlsCurvePreferences = [] }").kpush("validate", 0);
    assert!(said.contains("`novelty`, which kpush does not know") && !said.contains("novelty.a"), "{said}");
    assert!(said.contains("`tlsCurvePreferences`, which kubelet 1.34.3 does not have"), "{said}");
}

#[test]
fn a_selector_that_no_host_has_the_labels_for_is_a_warning() {
    let inventory = format!("{INVENTORY}labels.tier = 'web'\n");
    for (key, warns) in [("tier", false), ("teir", true)] {
        let playbook = format!("on.labels = '{key}=web'\nusers = [{{ name = 'alice' }}]");
        let folder = Folder::with(&[("kpush.toml", &inventory), ("playbooks/team.toml", &playbook)]);
        assert_eq!(folder.kpush("validate", 0).contains("playbooks/team.toml is for no host"), warns);
    }
}
