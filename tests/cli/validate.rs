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
