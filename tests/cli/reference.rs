//! docs/reference.md is what `--help` says, and shells get completions.

use std::fs;

use crate::folder::Folder;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");

fn sections(folder: &Folder, command: &str, page: &mut String) {
    let help = folder.kpush(format!("{command} --help").trim(), 0);
    let own = if command.is_empty() { &help } else { help.split("\nGlobal options:").next().unwrap_or(&help) };
    let lines: Vec<&str> = own.trim().lines().map(str::trim_end).collect();
    *page += &format!("\n## `{}`\n\n```text\n{}\n```\n", format!("kpush {command}").trim(), lines.join("\n"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|name| !["", "help"].contains(name)) {
        sections(folder, format!("{command} {name}").trim(), page);
    }
}

#[test]
fn the_reference_is_current() {
    let mut page = "# Command reference\n\nThis is the output of `--help`. Every command takes the global options. \
                    [Commands](commands.md) has exit statuses and JSON.\n"
        .to_owned();
    sections(&Folder::with(&[]), "", &mut page);
    assert!(page.contains("## `kpush add-node`"));
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(PAGE, &page).expect("a written page");
    }
    assert!(fs::read_to_string(PAGE).is_ok_and(|saved| saved == page), "run this test with INSTA_UPDATE=always");
}

#[test]
fn completions_and_manual_pages_know_the_commands() {
    let folder = Folder::with(&[]);
    for shell in ["bash", "zsh", "fish"] {
        assert!(folder.kpush(&format!("completions {shell}"), 0).contains("converge-all"), "{shell}");
    }
    folder.kpush("manual man", 0);
    assert!(folder.read("man/kpush.1").contains(r"kpush\-add\-node(1)"));
    assert!(folder.read("man/kpush-up.1").contains(r"\-\-expect"));
}
