//! Files and folders on this machine, and the checks that every file passes.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::time::{Instant, SystemTime};

use insta::assert_snapshot;

use super::*;

#[tokio::test]
async fn files_in_a_folder_are_used_in_place_and_bin_wins() {
    let laptop = Laptop::new();
    let program = laptop.write("dist/usr/bin/etcd", amd64("etcd"));
    laptop.write("dist/etc/default/etcd", "ETCD_NAME=");
    laptop.write("dist/etcdctl-3.5", amd64("etcdctl"));
    symlink("etcdctl-3.5", laptop.path("dist/etcdctl")).unwrap();
    symlink("usr/bin", laptop.path("dist/bin")).unwrap();
    symlink("..", laptop.path("dist/usr/loop")).unwrap();

    let resolver = laptop.open().unwrap();
    let wants = [want("etcd", "", path("dist"), &["etcd", "etcdctl"])];
    let files = resolver.resolve(&wants).await.unwrap().remove(0);
    assert_eq!(files["etcdctl"], blob_of(&amd64("etcdctl")));
    let obtained = resolver.obtain(&files["etcd"].digest).await.unwrap();
    assert_eq!(obtained.canonicalize().unwrap(), program.canonicalize().unwrap());
    assert!(!laptop.cache().exists());
}

#[tokio::test]
async fn placeholders_are_filled_in_for_each_architecture() {
    let laptop = Laptop::new();
    for arch in [Amd64, Arm64] {
        for file in ["etcd", "etcdctl"] {
            laptop.write(&format!("3.5.16/{file}.{arch}"), elf(arch, file));
        }
    }
    let etcd = want("etcd", "3.5.16", path("{version}/{file}.{arch}"), &["etcd", "etcdctl"]);
    for arch in [Amd64, Arm64] {
        let files = laptop.fetch(&on(arch, &etcd)).await.unwrap();
        assert_eq!(files, [elf(arch, "etcd"), elf(arch, "etcdctl")]);
    }
}

#[tokio::test]
async fn hyperkube_stands_in_for_separate_programs() {
    let laptop = Laptop::new();
    let hyperkube = amd64("hyperkube");
    laptop.write("one/hyperkube", &hyperkube);
    laptop.write("renamed", &hyperkube);
    laptop.write("one.tgz", Tar::default().file("a/hyperkube", &hyperkube).gzip());
    laptop.write("both/hyperkube", "#!/bin/sh\n");
    laptop.write("both/kubectl", amd64("kubectl"));
    laptop.write("both/kubelet", amd64("kubelet"));
    let from = |source| want("kubernetes", "1.16.4", path(source), &["kubectl", "kubelet"]);

    for source in ["one", "renamed", "one.tgz"] {
        let files = laptop.fetch(&from(source)).await.unwrap();
        assert_eq!(files, [hyperkube.clone(), hyperkube.clone()], "{source}");
    }
    let files = laptop.fetch(&from("both")).await.unwrap();
    assert_eq!(files, [amd64("kubectl"), amd64("kubelet")]);
    let more = want("kubernetes", "1.18.8", path("both"), &["kube-proxy", "kubelet"]);
    assert!(laptop.refusal(&more).await.contains("both has no kube-proxy"));
}

#[tokio::test]
async fn programs_for_other_platforms_and_things_that_are_not_programs_are_refused() {
    let laptop = Laptop::new();
    let mut windows = b"MZ".to_vec();
    windows.resize(60, 0);
    windows.extend(b"\x40\0\0\0PE\0\0");
    let mut refusals = Vec::new();
    for (name, content) in [
        ("arm", elf(Arm64, "")),
        ("mac", b"\xcf\xfa\xed\xfe".to_vec()),
        ("windows", windows),
        ("page", b"\n<!DOCTYPE html>".to_vec()),
        ("empty", Vec::new()),
        ("short", b"\x7fELF\x02\x01".to_vec()),
    ] {
        laptop.write(name, content);
        refusals.push(laptop.refusal(&want("runc", "", path(name), &["runc"])).await);
        let own = laptop.fetch(&want("mine", "", path(name), &["data"])).await;
        assert_eq!(own.is_ok(), ["page", "empty", "short"].contains(&name), "{name}");
    }
    assert_snapshot!(refusals.join("\n\n"));
    laptop.write("script", "#!/bin/sh\n");
    let script = laptop.fetch(&want("runc", "", path("script"), &["runc"])).await;
    assert_eq!(script.unwrap(), [b"#!/bin/sh\n"]);
}

#[tokio::test]
async fn every_mistake_in_the_sources_is_reported_at_once() {
    let laptop = Laptop::new();
    laptop.write("two/a/bin/runc", amd64("a"));
    laptop.write("two/b/bin/runc", amd64("b"));
    laptop.write("etcd", amd64("etcd"));
    let both = ["etcd", "etcdctl"];
    let url = |text: &str| Source::Url(text.to_owned());
    let image = |text: &str| Source::Image(text.to_owned());
    let wants = [
        want("runc", "1.0.0", path("nowhere"), &["runc"]),
        want("runc", "1.0.1", path("two"), &["runc"]),
        want("runc", "", path("runc-{version}"), &["runc"]),
        want("etcd", "3.5.0", path("two"), &both),
        want("etcd", "3.5.1", path("etcd"), &both),
        with_sha256(&want("etcd", "3.5.2", path("two"), &both), b""),
        with_sha256(&want("etcd", "3.5.3", path("{file}"), &both), b""),
        with_sha256(&want("etcd", "3.5.4", path("etcd"), &["etcd"]), b""),
        with_sha256(&want("etcd", "3.5.5", image("localhost:1/etcd:3"), &both), b""),
        want("etcd", "3.5.6", image(&format!("http://me:{SECRET}@localhost/etcd")), &both),
        want("etcd", "3.5.7", url(&format!("http://me:{SECRET}/x@localhost/etcd")), &both),
        want("etcd", "3.5.8", url("file:///etcd"), &both),
        want("mine", "1.0.0", Source::Mirror("http://localhost:1".into()), &["mine"]),
    ];
    let error = laptop.open().unwrap().resolve(&wants).await.unwrap_err();
    assert_eq!(error.others.len() + 1, wants.len());
    assert_snapshot!(error);
}

#[tokio::test]
async fn a_file_taken_as_it_is_gets_no_pin_and_no_check() {
    let laptop = Laptop::new();
    let content = Tar::default().file("runc", elf(Arm64, "")).plain();
    let file = laptop.write("dist/images.tar", &content);
    let resolver = laptop.open().unwrap();
    let blob = resolver.resolve_file(Path::new("dist/images.tar")).await.unwrap();
    assert_eq!(blob, blob_of(&content));
    assert_eq!(resolver.obtain(&blob.digest).await.unwrap(), file);
    assert!(!resolver.save_lock().unwrap());

    fs::write(&file, "other").unwrap();
    let changed = resolver.obtain(&blob.digest).await.unwrap_err();
    assert!(changed.message.ends_with("changed while kpush was running"));
    let folder = resolver.resolve_file(Path::new("dist")).await.unwrap_err();
    assert_eq!(folder.message, "dist: cannot read it: not a regular file");
    let unknown = resolver.obtain(&Digest::of("unknown")).await.unwrap_err();
    assert!(unknown.message.contains("is not in the cache"));
}

#[tokio::test]
async fn a_large_file_is_hashed_again_only_when_it_has_been_touched() {
    let laptop = Laptop::new();
    let file = laptop.write("big", vec![1; 1 << 20]);
    let hash = async || laptop.open().unwrap().resolve_file(&file).await.unwrap().digest;
    // A file gets its memo only once the clock has moved on from its last change.
    let start = Instant::now();
    while laptop.cached_with_memos().is_empty() {
        assert_eq!(hash().await, Digest::of(vec![1; 1 << 20]));
        assert!(start.elapsed() < Duration::from_secs(10));
    }

    // A false digest is written into the memo. Getting it back proves that the file was not read again.
    let (memo, planted) = (laptop.cached_with_memos().remove(0), Digest::of("planted"));
    let text = fs::read_to_string(&memo).unwrap();
    fs::write(&memo, text.replace(hash().await.as_str(), planted.as_str())).unwrap();
    assert_eq!(hash().await, planted);

    // The file is rewritten with the same size, inode and mtime, so only its ctime shows the change.
    let modified = file.metadata().unwrap().modified().unwrap();
    let mut open = fs::File::options().write(true).open(&file).unwrap();
    open.write_all(&vec![2; 1 << 20]).unwrap();
    open.set_modified(modified).unwrap();
    assert_eq!(hash().await, Digest::of(vec![2; 1 << 20]));
}

#[tokio::test]
async fn what_a_killed_run_left_is_swept_and_a_live_one_is_spared() {
    let laptop = Laptop::new();
    let old = laptop.write("../cache/tmp/kpush-old", "");
    let live = laptop.write("../cache/tmp/kpush-live", "");
    let file = fs::File::options().write(true).open(&old).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    laptop.write("runc.tar", Tar::default().file("runc", amd64("")).plain());
    laptop.pin(&want("runc", "", path("runc.tar"), &["runc"])).await;
    assert_eq!((old.exists(), live.exists()), (false, true));
}

#[test]
fn the_cache_is_where_the_environment_says() {
    let root = |variables: &[(&str, &str)]| {
        crate::artifact::cache::root(|name| {
            let found = variables.iter().find(|(key, _)| *key == name);
            found.map(|(_, value)| OsString::from(value))
        })
    };
    let all = [("KPUSH_CACHE", "/k"), ("XDG_CACHE_HOME", "/x"), ("HOME", "/h")];
    assert_eq!(root(&all), Some("/k".into()));
    assert_eq!(root(&all[1..]), Some("/x/kpush".into()));
    let unusable = [("KPUSH_CACHE", ""), ("XDG_CACHE_HOME", "x"), ("HOME", "/h")];
    assert_eq!(root(&unusable), Some("/h/.cache/kpush".into()));
    assert_eq!(root(&[]), None);
}
