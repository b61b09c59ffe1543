//! Tests extraction from tar archives, including damaged and malicious ones.

use insta::assert_snapshot;

use super::*;

fn runc(source: &str) -> Want {
    want("runc", "", path(source), &["runc"])
}

#[tokio::test]
async fn an_archive_is_told_by_its_content() {
    let laptop = Laptop::new();
    let tar = Tar::default().folder("./runc/").file("./runc/runc", amd64("runc")).plain();
    let two_streams = [gzip(&tar[..700]), gzip(&tar[700..])].concat();
    let zstd = zstd::encode_all(&tar[..], 1).unwrap();
    for (name, content) in [("a", gzip(&tar)), ("b", two_streams), ("c", zstd), ("d.gz", tar)] {
        laptop.write(name, content);
        assert_eq!(laptop.fetch(&runc(name)).await.unwrap(), [amd64("runc")], "{name}");
    }
}

#[tokio::test]
async fn links_lead_to_members_of_other_names() {
    let laptop = Laptop::new();
    let tar = Tar::default()
        .symlink("bin/etcd", "../libexec/server")
        .file("libexec/server", amd64("server"))
        .file("libexec/client", amd64("client"))
        .hard_link("bin/etcdctl", "./libexec/client")
        .file("doc/etcd", "a manual");
    laptop.write("etcd.tgz", tar.gzip());
    let files = laptop.fetch(&want("etcd", "", path("etcd.tgz"), &["etcd", "etcdctl"])).await;
    assert_eq!(files.unwrap(), [amd64("server"), amd64("client")]);
    assert_eq!(laptop.cached().len(), 2);
}

#[tokio::test]
async fn a_full_release_is_read_from_its_server_tarball() {
    let laptop = Laptop::new();
    let mut release = Tar::default().file("kubernetes/client/bin/kubectl", b"\xcf\xfa\xed\xfe");
    for arch in [Amd64, Arm64] {
        let server = Tar::default()
            .file("kubernetes/server/bin/hyperkube", elf(arch, "hyperkube"))
            .file("kubernetes/server/bin/kubectl", elf(arch, "kubectl"))
            .file("kubernetes/server/bin/kubelet", elf(arch, "kubelet"));
        let name = format!("kubernetes/server/kubernetes-server-linux-{arch}.tar.gz");
        release = release.file(&name, server.gzip());
    }
    laptop.write("kubernetes.tar.gz", release.gzip());
    let both = want("kubernetes", "1.16.4", path("kubernetes.tar.gz"), &["kubectl", "kubelet"]);
    for arch in [Amd64, Arm64] {
        let files = laptop.fetch(&on(arch, &both)).await.unwrap();
        assert_eq!(files, [elf(arch, "kubectl"), elf(arch, "kubelet")]);
    }
}

#[tokio::test]
async fn a_users_own_tarball_can_be_had_whole() {
    let laptop = Laptop::new();
    let tar = Tar::default().file("index.html", "<p>").gzip();
    laptop.write("site.tgz", &tar);
    let from = |file| want("site", "", path("site.tgz"), &[file]);
    assert_eq!(laptop.fetch(&from("site.tgz")).await.unwrap(), [tar]);
    assert_eq!(laptop.fetch(&from("index.html")).await.unwrap(), [b"<p>"]);
}

#[tokio::test]
async fn members_neither_write_nor_read_outside_the_archive() {
    let laptop = Laptop::new();
    let outside = laptop.write("x", amd64("outside"));
    let folder = laptop.path("");
    let tar = Tar::default()
        .file("../../site/x", "overwritten")
        .file(outside.to_str().unwrap(), "overwritten")
        .symlink("door", folder.to_str().unwrap())
        .file("door/x", "overwritten")
        .file("../../site/runc", amd64("runc"));
    laptop.write("writes.tar", tar.plain());
    assert_eq!(laptop.fetch(&runc("writes.tar")).await.unwrap(), [amd64("runc")]);
    assert_eq!(fs::read(&outside).unwrap(), amd64("outside"));
    assert!(!laptop.path("runc").exists());

    let tar = Tar::default()
        .symlink("a/runc", outside.to_str().unwrap())
        .hard_link("b/runc", outside.to_str().unwrap())
        .symlink("c/runc", "../../x")
        .symlink("d/runc", "runc");
    laptop.write("reads.tar", tar.plain());
    assert!(laptop.refusal(&runc("reads.tar")).await.contains("reads.tar has no runc"));
}

#[tokio::test]
async fn bad_archives_are_refused_and_leave_nothing_in_the_cache() {
    let laptop = Laptop::new();
    let good = || Tar::default().file("bin/runc", amd64(&"runc".repeat(500)));
    let mut bad_checksum = good().gzip();
    let at = bad_checksum.len() - 8;
    bad_checksum[at] ^= 1;
    let long = vec![b'a'; 2 << 20];
    let long_name = good().member(EntryType::GNULongName, "././@LongLink", "", 2 << 20, &long);
    let mut refusals = Vec::new();
    for (name, content) in [
        ("cut", good().plain()[..1000].to_vec()),
        ("checksum", bad_checksum),
        ("huge", good().member(EntryType::Regular, "x", "", 17 << 30, b"").gzip()),
        ("long-name", long_name.file("x", "").plain()),
        ("twice", good().file("old/bin/runc", amd64("old")).gzip()),
        ("arm", Tar::default().file("runc", elf(Arm64, "")).gzip()),
        ("no-tar", gzip(&amd64("runc"))),
    ] {
        laptop.write(name, content);
        refusals.push(laptop.refusal(&runc(name)).await);
        assert_eq!(laptop.cached(), [] as [PathBuf; 0], "{name}");
    }
    assert_snapshot!(refusals.join("\n\n"));
}
