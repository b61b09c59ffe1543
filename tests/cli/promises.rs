//! What followed the docs of the release e6d2fc7 keeps working.
//!
//! `released/` is a snapshot of that release, and is never edited: to make a test here pass, bring back what went.
//! Anything may be added to kpush. The JSON of commands that need a cluster is compared by the lab's `released::`.

use std::collections::BTreeSet;
use std::fs;

use assert_cmd::cargo::cargo_bin_cmd;
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use crate::fields;
use crate::folder::Folder;

static RELEASED: Dir = include_dir!("$CARGO_MANIFEST_DIR/tests/cli/released");

fn released(name: &str) -> &'static str {
    RELEASED.get_file(name).and_then(|file| file.contents_utf8()).expect(name)
}

fn lines(name: &str) -> BTreeSet<String> {
    released(name).lines().map(str::to_owned).collect()
}

/// An inventory with playbooks that use every documented key, and a template that uses every documented name.
fn released_folder() -> Folder {
    let names =
        ["kpush.toml", "dist/exporter", "playbooks/exporter.toml", "playbooks/selectors.toml", "templates/exporter.j2"];
    let folder = Folder::with(&names.map(|name| (name, released(&format!("folder/{name}")))));
    let list = r#"[{"RepoTags":["registry.example/pause:1"]}]"#;
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(list.len() as u64);
    archive.append_data(&mut header, "manifest.json", list.as_bytes()).expect("a member");
    fs::write(folder.path("dist/images.tar"), archive.into_inner().expect("an archive")).expect("a file");
    folder
}

/// The result of a command with `--json`, which a command line that cannot be parsed does not have.
fn result(folder: &Folder, variables: &[(&str, &str)], arguments: &str) -> Result<Value, String> {
    let mut command = cargo_bin_cmd!("kpush");
    command.current_dir(folder.path("")).env_clear().env("HOME", folder.path("")).envs(variables.iter().copied());
    let output = command.arg("--json").args(arguments.split(' ')).output().expect("a run of kpush");
    serde_json::from_slice(&output.stdout)
        .map_err(|_| format!("kpush {arguments}: {}", String::from_utf8_lossy(&output.stderr)))
}

/// With no inventory, no command gets as far as a host.
#[test]
fn every_command_and_flag_is_still_understood() {
    let run = |line: &str| result(&Folder::with(&[]), &[], line).map(|result| result["format"].clone());
    for line in released("commands.txt").lines() {
        assert_eq!(run(line), Ok(json!(1)), "{line}");
    }
    assert!(run("up --no-such-flag").is_err() && run("render").is_err());
    for flag in ["-h", "--help", "-V", "--version", "help up"] {
        assert!(Folder::with(&[]).kpush(flag, 0).contains("kpush"), "{flag}");
    }
}

#[test]
fn the_variables_still_stand_for_their_flags() {
    let folder = released_folder();
    for (variable, command) in [("KPUSH_INVENTORY", "validate"), ("KPUSH_BUNDLE", "fetch")] {
        let error = result(&folder, &[(variable, "elsewhere")], command).unwrap()["error"].to_string();
        assert!(error.contains("elsewhere"), "{variable}: {error}");
    }
}

/// Each key under `node` of the schema, with each type and choice that it takes. `*` is a name of the user's.
fn keys(path: &str, node: &Value) -> BTreeSet<String> {
    let list = |name: &str| node[name].as_array().cloned().unwrap_or_else(|| vec![node[name].clone()]);
    let words = |name: &str| list(name).into_iter().filter_map(|word| word.as_str().map(str::to_owned));
    let mut found = BTreeSet::from_iter(words("type").map(|kind| format!("{path} {kind}")));
    found.extend(words("enum").map(|choice| format!("{path} = {choice}")));
    found.extend(words("required").map(|key| format!("{path}.{key} required")));
    let named = node["properties"].as_object().into_iter().flatten().map(|(key, inner)| (format!(".{key}"), inner));
    let forms = node["anyOf"].as_array().into_iter().flatten().map(|form| (String::new(), form));
    let others = [(".*".to_owned(), &node["additionalProperties"]), ("[]".to_owned(), &node["items"])];
    for (step, inner) in named.chain(forms).chain(others).filter(|(_, inner)| inner.is_object()) {
        found.extend(keys(&format!("{path}{step}"), inner));
    }
    found
}

/// Another test holds the schema to the parser's own keys and choices.
#[test]
fn every_inventory_key_and_choice_is_still_known_and_no_other_is_required() {
    let schema = &result(&Folder::with(&[]), &[], "schema").unwrap()["schema"];
    let (before, now) = (lines("inventory-keys.txt"), &keys("", schema) | &keys("", &schema["else"]));
    let gone = before.difference(&now).filter(|key| !key.ends_with(" required"));
    assert_eq!(Vec::from_iter(gone), [""; 0], "these have gone");

    let table = |key: &str| Some(format!("{} object", key.strip_suffix(" required")?.rsplit_once('.')?.0));
    let demanded = now.difference(&before).filter(|key| table(key).is_some_and(|table| before.contains(&table)));
    assert_eq!(Vec::from_iter(demanded), [""; 0], "older inventories lack these");
}

#[test]
fn the_example_inventories_are_still_valid() {
    let examples = RELEASED.get_dir("examples").unwrap();
    assert_eq!(examples.files().count(), 7);
    for example in examples.files() {
        Folder::with(&[("kpush.toml", example.contents_utf8().unwrap())]).kpush("validate", 0);
    }
}

#[test]
fn every_playbook_key_and_template_name_still_means_the_same() {
    let folder = released_folder();
    for phase in "host pki binaries cni runtime etcd control-plane node network addons custom".split(' ') {
        folder.write(&format!("playbooks/my-{phase}.toml"), &format!("phase = \"{phase}\"\nmodules = [\"dummy\"]\n"));
    }
    folder.kpush("render --out out --only exporter", 0);
    assert_eq!(folder.read("out/w1/etc/default/exporter"), released("rendered.txt"));
}

#[test]
fn every_json_field_of_the_offline_commands_is_still_there() {
    let folder = released_folder();
    let commands = [
        ("init", "init -i new.toml"),
        ("validate", "validate"),
        ("failure", "validate -i absent.toml"),
        ("completions", "completions bash"),
        ("render", "render --out rendered"),
        ("fetch", "fetch --out fetched"),
        ("bundle", "bundle --out a.bundle"),
    ];
    let now = commands.iter().flat_map(|(name, line)| fields::of(name, &result(&folder, &[], line).unwrap()));
    assert_eq!(fields::gone(&lines("json-fields.txt"), &now.collect()), [""; 0]);
}

#[test]
fn a_field_that_goes_or_changes_its_type_is_noticed_and_a_new_one_is_not() {
    let before = fields::of("", &json!({ "hosts": [{ "name": "m1", "pool": null }], "notes": ["a"] }));
    let gone = |now: Value| fields::gone(&before, &fields::of("", &now));
    assert_eq!(gone(json!({ "hosts": [{ "name": "m1", "pool": "web", "new": 1 }], "notes": [] })), [""; 0]);
    assert_eq!(gone(json!({ "hosts": [{ "name": 1 }], "notes": [] })), [".hosts[].name string", ".hosts[].pool null"]);
    assert_eq!(gone(json!({ "hosts": [] })), [".hosts[].name string", ".hosts[].pool null", ".notes array"]);
}
