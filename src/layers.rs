//! Holds the source to the order of the modules in lib.rs.

use std::fs;
use std::path::Path;

use walkdir::WalkDir;

/// The path and the code of each source file that is not a test.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = WalkDir::new(&root).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file());
    let paths = files.map(|entry| entry.path().strip_prefix(&root).unwrap().to_str().unwrap().to_owned());
    let is_test = |path: &str| ["tests", "simulated/", "layers.rs"].iter().any(|part| path.contains(part));
    let code = |path: String| {
        let text = fs::read_to_string(root.join(&path)).unwrap();
        (path, text.split("\n#[cfg(test)]\nmod tests {").next().unwrap().to_owned())
    };
    paths.filter(|path| (path.ends_with(".rs") || path.ends_with(".sh")) && !is_test(path)).map(code).collect()
}

/// The modules, from the top down.
fn modules() -> Vec<&'static str> {
    include_str!("lib.rs").lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect()
}

/// A file's place in that order. lib.rs and main.rs have none.
fn level(path: &str) -> Option<usize> {
    modules().iter().position(|module| path.split(['/', '.']).next() == Some(module))
}

#[test]
fn no_import_goes_upward() {
    let mut upward = Vec::new();
    for (path, code) in sources() {
        let above = &modules()[..level(&path).unwrap_or(0)];
        let grouped = code.split("use crate::{").skip(1).flat_map(|rest| rest.split("};").next().unwrap().split(','));
        let imported = code.split("crate::").skip(1).chain(grouped);
        let names = imported.filter_map(|rest| rest.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next());
        upward.extend(names.filter(|name| above.contains(name)).map(|name| format!("{path} imports {name}")));
    }
    assert_eq!(upward, [""; 0]);
}

#[test]
fn nothing_from_the_planner_down_does_io_or_reads_a_clock() {
    let pure =
        sources().into_iter().filter(|(path, _)| level(path) >= level("plan") && level(path) <= level("inventory"));
    let signs = ["std::fs", "std::env", "std::process", "tokio::", "now_utc", "::now()"];
    let found = pure.filter(|(_, code)| signs.iter().any(|sign| code.contains(sign)));
    assert_eq!(Vec::from_iter(found.map(|(path, _)| path)), [""; 0]);
}

#[test]
fn only_its_own_module_and_the_declarations_of_its_keys_name_a_network() {
    let may_name = |path: &str| path.starts_with("components/network/") || path.starts_with("inventory/");
    let names_one = |code: &str| {
        let code = code.to_lowercase().replace(r#"#[serde(rename = "calico-tls")]"#, "");
        ["calico", "flannel", "engine::routes"].iter().any(|name| code.contains(name))
    };
    let found = sources().into_iter().filter(|(path, code)| !may_name(path) && names_one(code));
    assert_eq!(Vec::from_iter(found.map(|(path, _)| path)), [""; 0]);
}
