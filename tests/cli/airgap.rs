//! `bundle`, `--locked` and the registries' keys. `exec` and `diagnose` get as far as a closed port on loopback.

use std::fs::{self, File};

use insta::assert_snapshot;

use crate::folder::{Folder, INVENTORY};

const SOURCES: &str = r#"
[artifacts]
kubernetes = "host"
containerd = "host"
cni-plugins = "host"
etcd = "host"
runc = { version = "1.5.1", path = "dist/runc" }

[images]
pause = "registry.example/pause:1"
check = "registry.example/pause:1"
coredns = "registry.example/coredns:latest"
preload = "dist/images.tar"
"#;

fn with_stand_ins() -> Folder {
    let folder = Folder::with(&[("kpush.toml", &format!("{INVENTORY}{SOURCES}")), ("dist/runc", "#!/bin/false\n")]);
    let list = r#"[{"RepoTags":["registry.example/pause:1","registry.example/coredns:latest"]}]"#;
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(list.len() as u64);
    archive.append_data(&mut header, "manifest.json", list.as_bytes()).expect("a member");
    fs::write(folder.path("dist/images.tar"), archive.into_inner().expect("an archive")).expect("a file");
    folder
}

#[test]
fn a_bundle_lists_what_it_has_and_what_hosts_need_and_then_replaces_the_sources() {
    let folder = with_stand_ins();
    assert_snapshot!(folder.kpush("bundle --out a.bundle", 0) + &folder.kpush("bundle --out a.bundle --json", 0));
    fs::remove_dir_all(folder.path("dist")).expect("no sources");
    folder.kpush("fetch --out out", 2);
    folder.kpush("fetch --out out --bundle a.bundle --locked", 0);
    assert_eq!(folder.read("out/amd64/runc/runc"), "#!/bin/false\n");
}

#[test]
fn locked_refuses_to_make_or_change_the_lock() {
    let folder = with_stand_ins();
    let mut refusals = vec![folder.kpush("fetch --locked", 1), folder.kpush("bundle --locked --out a.bundle", 1)];
    assert!(!folder.path("kpush.lock").exists() && !folder.path("a.bundle").exists());
    folder.kpush("fetch", 0);
    let lock = folder.read("kpush.lock");
    folder.kpush("bundle --locked --out a.bundle", 0);
    refusals.push(folder.kpush("fetch --locked --arch arm64", 1));
    refusals.push(folder.kpush("fetch --locked --repin runc", 2));
    assert_eq!(folder.read("kpush.lock"), lock);
    assert_snapshot!(refusals.join("\n"));
}

#[test]
fn a_password_in_the_inventory_is_refused_and_not_repeated() {
    let settings = r#"
[images]
mirrors."a.example" = "https://me:marker@mirror.example"
registries."b.example" = { user = "me", password = "marker" }
registries."c.example" = { user = "me", password = { env = "$marker" } }
registries."d.example" = { user = "me" }
proxy.url = "http://me:marker@proxy.example"
proxy.no_proxy = "a.example, b.example"
"#;
    let said = Folder::with(&[("kpush.toml", &format!("{INVENTORY}{settings}"))]).kpush("validate", 2);
    assert!(!said.contains("marker"), "{said}");
    assert_snapshot!(said);
}

#[test]
fn with_no_host_up_exec_fails_and_diagnose_still_writes_what_it_has() {
    // Bound while nothing listens, the port is closed and stays nobody else's.
    let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a port");
    let address = socket.local_addr().expect("its address").to_string();
    let masters =
        INVENTORY.split("[pools").next().unwrap_or_default().replace("198.51.100.11", &format!("ops@{address}"));
    let extras = "[vars]\nword = \"marker\"\n[artifacts]\nrunc.url = \"https://files.example/runc?marker\"\n";
    let folder = Folder::with(&[("kpush.toml", &format!("{masters}{extras}"))]);

    assert!(folder.kpush("exec -- true", 1).starts_with("m1: no answer\n"));
    assert!(folder.kpush("exec --limit m2 -- true", 2).contains("did you mean `m1`?"));
    assert!(folder.kpush("diagnose", 4).starts_with("Wrote kpush-diagnose.tar.gz, from 0 of 1 host."));
    let archive = flate2::read::GzDecoder::new(File::open(folder.path("kpush-diagnose.tar.gz")).expect("an archive"));
    tar::Archive::new(archive).unpack(folder.path("")).expect("its files");
    let inventory = folder.read("kpush-diagnose/inventory.json");
    assert!(inventory.contains("files.example/runc") && !inventory.contains("marker"), "{inventory}");
    assert!(folder.read("kpush-diagnose/status.json").contains("unreachable"));

    folder.kpush("diagnose", 4);
    assert!(folder.kpush("diagnose --out kpush.toml", 2).contains("kpush.toml exists, and is not an archive"));
    assert!(folder.kpush("bundle --out kpush-diagnose.tar.gz", 2).contains("exists, and is not a bundle"));
}
