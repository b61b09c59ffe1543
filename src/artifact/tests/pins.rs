//! What `kpush.lock` remembers, and what it refuses.

use insta::assert_snapshot;

use super::*;

/// Every later release must go on reading this file. Never edit it; add another.
const FORMAT_1: &str = include_str!("format-1.lock");

fn format_1_wants() -> [Want; 3] {
    [
        want("etcd", "3.5.16", path("dist/etcd-{arch}.tar"), &["etcd", "etcdctl"]),
        on(Arm64, &want("my.tool", "", path("dist/\"odd\" name"), &["tool.sh"])),
        want("runc", "1.2.3", path("dist/runc"), &["runc"]),
    ]
}

#[tokio::test]
async fn format_1_is_read_without_sources_or_a_cache() {
    let laptop = Laptop::new();
    laptop.write("kpush.lock", FORMAT_1);
    let resolver = laptop.open().unwrap();
    let files = resolver.resolve(&format_1_wants()).await.unwrap();
    assert_eq!(files[0]["etcdctl"], blob_of(&amd64("etcdctl")));
    assert_eq!(files[1]["tool.sh"], blob_of(b"tool"));
    assert_eq!(files[2]["runc"], blob_of(&amd64("runc")));
    assert!(!resolver.save_lock().unwrap());
    assert!(!laptop.cache().exists());
    let missing = resolver.obtain(&files[2]["runc"].digest).await.unwrap_err();
    assert_eq!(missing.message, "runc 1.2.3 (amd64): dist/runc does not exist");
}

#[tokio::test]
async fn the_lock_is_written_the_same_in_any_order() {
    let laptop = Laptop::new();
    let etcd = Tar::default().file("etcd", amd64("etcd")).file("etcdctl", amd64("etcdctl"));
    laptop.write("dist/etcd-amd64.tar", etcd.plain());
    laptop.write("dist/\"odd\" name", "tool");
    laptop.write("dist/runc", amd64("runc"));
    for want in format_1_wants().iter().rev() {
        laptop.pin(want).await;
    }
    assert_eq!(laptop.lock(), FORMAT_1);
}

#[tokio::test]
async fn a_lock_that_cannot_be_understood_is_refused_and_left_alone() {
    let laptop = Laptop::new();
    laptop.write("runc", amd64("runc"));
    let runc = want("runc", "", path("runc"), &["runc"]);
    let earlier = laptop.open().unwrap();
    earlier.resolve(std::slice::from_ref(&runc)).await.unwrap();
    let mut refusals = Vec::new();
    for text in [
        "format = 2\npin = \"of another shape\"\n".to_owned(),
        "format = 1\n<<<<<<< HEAD\n".to_owned(),
        FORMAT_1.replace("arm64", "mips"),
        FORMAT_1.to_owned() + &FORMAT_1[FORMAT_1.rfind("[[pin]]").unwrap()..],
    ] {
        laptop.write("kpush.lock", &text);
        refusals.push(laptop.refusal(&runc).await);
        assert!(earlier.save_lock().is_err());
        assert_eq!(laptop.lock(), text);
    }
    assert_snapshot!(refusals.join("\n\n"));
}

#[tokio::test]
async fn a_changed_local_source_is_refused_until_it_is_repinned() {
    let laptop = Laptop::new();
    let place = |text| {
        laptop.write("file", amd64(text));
        laptop.write("folder/runc", amd64(text));
        laptop.write("archive", Tar::default().file("runc", amd64(text)).plain());
    };
    let wants = ["file", "folder", "archive"].map(|name| want("runc", "", path(name), &["runc"]));
    place("old");
    for want in &wants {
        laptop.pin(want).await;
    }
    place("newer");
    let resolver = laptop.open().unwrap();
    assert_snapshot!(resolver.resolve(&wants).await.unwrap_err());
    assert!(!resolver.save_lock().unwrap());

    resolver.unpin("runc");
    resolver.resolve(&wants).await.unwrap();
    assert!(resolver.save_lock().unwrap());
    for want in &wants {
        assert_eq!(laptop.fetch(want).await.unwrap(), [amd64("newer")]);
    }
}

#[tokio::test]
async fn a_file_that_changes_after_it_was_resolved_is_not_handed_out() {
    let laptop = Laptop::new();
    laptop.write("runc", amd64("old"));
    let resolver = laptop.open().unwrap();
    let files = resolver.resolve(&[want("runc", "", path("runc"), &["runc"])]).await.unwrap();
    laptop.write("runc", amd64("newer"));
    let error = resolver.obtain(&files[0]["runc"].digest).await.unwrap_err();
    assert!(error.message.ends_with("runc does not match its pin in kpush.lock"));
}

#[tokio::test]
async fn a_pinned_file_may_be_gone_from_its_folder() {
    let laptop = Laptop::new();
    let file = laptop.write("dist/runc", amd64("runc"));
    let runc = want("runc", "", path("dist"), &["runc"]);
    let pinned = laptop.pin(&runc).await;
    fs::remove_file(file).unwrap();
    assert_eq!(laptop.pin(&runc).await, pinned);
    assert!(laptop.refusal(&runc).await.contains("dist has no runc"));
}

#[tokio::test]
async fn the_inventorys_digest_outranks_the_pin() {
    let laptop = Laptop::new();
    let tar = |text| Tar::default().file("etcd", amd64(text)).file("etcdctl", amd64(text)).plain();
    laptop.write("etcd.tar", tar("old"));
    laptop.pin(&want("etcd", "", path("etcd.tar"), &["etcd", "etcdctl"])).await;
    laptop.write("etcd.tar", tar("new"));
    let etcd = with_sha256(&want("etcd", "", path("etcd.tar"), &["etcd"]), &tar("new"));
    assert_eq!(laptop.fetch(&etcd).await.unwrap(), [amd64("new")]);
    assert!(!laptop.lock().contains(Digest::of(amd64("old")).as_str()));
}

#[tokio::test]
async fn two_runs_at_once_keep_each_others_pins() {
    let laptop = Laptop::new();
    laptop.write("program", amd64(""));
    let runs = ["runc", "criproxy"].map(|name| (name, laptop.open().unwrap()));
    for (name, resolver) in runs {
        resolver.resolve(&[want(name, "", path("program"), &[name])]).await.unwrap();
        assert!(resolver.save_lock().unwrap());
        assert!(!resolver.save_lock().unwrap());
    }
    assert_eq!(laptop.lock().matches("[[pin]]").count(), 2);

    let resolver = laptop.open().unwrap();
    resolver.unpin("runc");
    assert!(resolver.save_lock().unwrap());
    assert!(laptop.lock().contains("criproxy") && !laptop.lock().contains("runc"));
}
