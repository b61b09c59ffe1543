//! Downloads, from a loopback server that is laid out as upstream is.

use futures::future::join_all;
use insta::assert_snapshot;
use sha2::{Digest as _, Sha512};

use super::server::{Reply, Server};
use super::*;
use crate::artifact::part;

const ETCD: &str = "/etcd-io/etcd/releases/download/v3.5.16";
const RUNC: &str = "/opencontainers/runc/releases/download/v1.2.3";

/// Every built-in artifact, with the files that `upstream` serves for it.
fn built_in(source: &Source) -> Vec<Want> {
    let one = |name, version, files: &[&str]| want(name, version, source.clone(), files);
    vec![
        one("kubernetes", "1.34.3", &["kubectl", "kubelet"]),
        one("kubernetes", "1.15.4", &["kubelet"]),
        one("etcd", "3.5.16", &["etcd", "etcdctl"]),
        one("containerd", "2.1.4", &["containerd", "ctr"]),
        one("runc", "1.2.3", &["runc"]),
        one("cni-plugins", "1.9.1", &["bridge", "loopback"]),
        one("cri-dockerd", "0.4.3", &["cri-dockerd"]),
        one("criproxy", "0.14.0", &["criproxy"]),
    ]
}

async fn upstream() -> (Server, Source) {
    let server = Server::start().await;
    let (mut etcd_sums, mut runc_sums) = (String::new(), String::new());
    for arch in [Amd64, Arm64] {
        let serve = |folder: &str, name: &str, body: Vec<u8>| {
            server.serve(&format!("{folder}/{name}"), &body);
            format!("{}  {name}\n", Digest::of(body))
        };
        let tar = |folder: &str, files: &[&str]| {
            let add = |tar: Tar, file: &&str| tar.file(&format!("{folder}/{file}"), elf(arch, file));
            files.iter().fold(Tar::default().folder(folder), add).gzip()
        };
        for file in ["kubectl", "kubelet"] {
            let path = format!("/release/v1.34.3/bin/linux/{arch}/{file}");
            server.serve(&path, elf(arch, file));
            server.serve(&format!("{path}.sha256"), Digest::of(elf(arch, file)).as_str());
        }
        let path = format!("/release/v1.15.4/bin/linux/{arch}/kubelet");
        let sha512 = hex::encode(Sha512::digest(elf(arch, "kubelet")));
        server.serve(&path, elf(arch, "kubelet"));
        server.serve(&format!("{path}.sha512"), sha512 + "\n");

        let name = format!("etcd-v3.5.16-linux-{arch}");
        let etcd = tar(&name, &["etcd", "etcdctl", "etcdutl"]);
        etcd_sums += &serve(ETCD, &format!("{name}.tar.gz"), etcd);
        runc_sums += &serve(RUNC, &format!("runc.{arch}"), elf(arch, "runc"));

        let folder = "/containerd/containerd/releases/download/v2.1.4";
        let name = format!("containerd-static-2.1.4-linux-{arch}.tar.gz");
        let sum = serve(folder, &name, tar("bin", &["containerd", "ctr"]));
        server.serve(&format!("{folder}/{name}.sha256sum"), sum);

        let folder = "/containernetworking/plugins/releases/download/v1.9.1";
        let name = format!("cni-plugins-linux-{arch}-v1.9.1.tgz");
        let sum = serve(folder, &name, tar(".", &["bridge", "loopback"]));
        server.serve(&format!("{folder}/{name}.sha256"), sum);

        let folder = "/Mirantis/cri-dockerd/releases/download/v0.4.3";
        let name = format!("cri-dockerd-0.4.3.{arch}.tgz");
        serve(folder, &name, tar("cri-dockerd", &["cri-dockerd"]));
    }
    server.serve(&format!("{ETCD}/SHA256SUMS"), etcd_sums);
    server.serve(
        &format!("{RUNC}/runc.sha256sum"),
        format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{runc_sums}-----BEGIN PGP SIGNATURE-----\n"),
    );
    server.serve("/mirantis/criproxy/releases/download/v0.14.0/criproxy", amd64("criproxy"));
    let mirror = Source::Mirror(server.url("/"));
    (server, mirror)
}

fn criproxy(url: String) -> Want {
    want("criproxy", "0.14.0", Source::Url(url), &["criproxy"])
}

#[test]
fn upstream_addresses_are_the_published_ones() {
    // Splitting only works out addresses; nothing is contacted.
    let mut wants = built_in(&Source::Upstream);
    wants.push(on(Arm64, &wants[7]));
    wants.push(built_in(&Source::Mirror("https://mirror.example/gh/".into())).remove(4));
    let lines = wants.iter().flat_map(|want| match part::split(want, Path::new(""), None) {
        Ok(parts) => parts.into_iter().map(|part| part.shown).collect(),
        Err(error) => vec![error.to_string()],
    });
    assert_snapshot!(Vec::from_iter(lines).join("\n"));
}

#[tokio::test]
async fn both_architectures_are_pinned_in_one_run_and_then_need_no_network() {
    let ((server, mirror), laptop) = (upstream().await, Laptop::new());
    let mut wants = built_in(&mirror);
    wants.extend(built_in(&mirror)[..7].iter().map(|want| on(Arm64, want)));
    let first = laptop.open().unwrap();
    let resolved = first.resolve(&wants).await.unwrap();
    assert!(first.save_lock().unwrap());

    laptop.forget_cache();
    server.requests();
    let second = laptop.open().unwrap();
    assert_eq!(second.resolve(&wants).await.unwrap(), resolved);
    assert!(!second.save_lock().unwrap());
    assert!(server.requests().is_empty() && !laptop.cache().exists());

    for (want, files) in wants.iter().zip(&resolved) {
        assert!(files.keys().eq(&want.files));
        for (name, blob) in files {
            let path = second.obtain(&blob.digest).await.unwrap();
            assert_eq!(fs::read(path).unwrap(), elf(want.arch, name));
        }
    }
}

#[tokio::test]
async fn many_hosts_and_a_further_file_cost_one_download() {
    let ((server, mirror), laptop) = (upstream().await, Laptop::new());
    let wants = [want("etcd", "3.5.16", mirror.clone(), &["etcd", "etcdctl"])];
    let files = laptop.pin(&wants[0]).await;
    laptop.forget_cache();
    server.requests();

    let resolver = laptop.open().unwrap();
    resolver.resolve(&wants).await.unwrap();
    let blobs = files.values().cycle().take(10);
    let paths = join_all(blobs.map(|blob| resolver.obtain(&blob.digest))).await;
    assert!(paths.iter().all(Result::is_ok));
    let further = laptop.fetch(&want("etcd", "3.5.16", mirror, &["etcdutl"])).await;
    assert_eq!(further.unwrap(), [amd64("etcdutl")]);
    assert_eq!(server.requests().len(), 1);
    assert_eq!(laptop.lock().matches("size = ").count(), 3);
}

#[tokio::test]
async fn an_earlier_version_keeps_its_pin_and_a_moved_source_gets_a_new_one() {
    let (server, laptop) = (Server::start().await, Laptop::new());
    let from = |version, path| want("criproxy", version, Source::Url(server.url(path)), &["criproxy"]);
    for (version, template, path) in
        [("0.13.0", "/{version}", "/0.13.0"), ("0.14.0", "/{version}", "/0.14.0"), ("0.14.0", "/moved", "/moved")]
    {
        server.serve(path, amd64(path));
        assert_eq!(laptop.fetch(&from(version, template)).await.unwrap(), [amd64(path)]);
    }
    server.requests();
    assert_eq!(laptop.fetch(&from("0.13.0", "/{version}")).await.unwrap(), [amd64("/0.13.0")]);
    assert!(server.requests().is_empty());
}

#[tokio::test]
async fn a_damaged_cache_entry_is_fetched_again() {
    let (server, laptop) = (Server::start().await, Laptop::new());
    server.serve("/criproxy", amd64("good"));
    let want = criproxy(server.url("/criproxy"));
    laptop.pin(&want).await;
    fs::write(&laptop.cached()[0], amd64("evil")).unwrap();
    assert_eq!(laptop.fetch(&want).await.unwrap(), [amd64("good")]);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_can_share_a_cache() {
    let (server, laptop) = (Server::start().await, Laptop::new());
    let program = amd64(&"x".repeat(2 << 20));
    server.serve("/criproxy", &program);
    let want = criproxy(server.url("/criproxy"));
    for files in join_all((0..3).map(|_| laptop.fetch(&want))).await {
        assert!(files.unwrap() == [program.clone()]);
    }
    assert_eq!(laptop.cached().len(), 1);
}

#[tokio::test]
async fn bad_downloads_are_refused_and_leave_nothing_in_the_cache() {
    let ((server, mirror), laptop) = (upstream().await, Laptop::new());
    let from = |name, version, file| want(name, version, mirror.clone(), &[file]);
    server.serve("/replaced", amd64("old"));
    laptop.pin(&criproxy(server.url("/replaced"))).await;
    laptop.forget_cache();
    let lock = laptop.lock();

    server.serve("/replaced", amd64("new"));
    server.serve(&format!("{RUNC}/runc.amd64"), amd64("altered"));
    server.serve("/release/v1.15.4/bin/linux/amd64/kubelet", amd64("altered"));
    server.serve(&format!("{ETCD}/SHA256SUMS"), "<html>Sign in</html>");
    server.serve("/page", "<html>Sign in</html>");
    server.serve("/arm", Tar::default().file("criproxy", elf(Arm64, "")).gzip());
    server.script("/loop", [Reply::Status(302, "location: /loop".into())]);
    server.script("/busy", [Reply::Status(503, "retry-after: 1".into())]);
    let mut refusals = Vec::new();
    for want in [
        from("runc", "1.2.3", "runc"),
        from("kubernetes", "1.15.4", "kubelet"),
        from("etcd", "3.5.16", "etcd"),
        from("containerd", "9.9.9", "ctr"),
        criproxy(server.url("/replaced")),
        with_sha256(&criproxy(server.url("/replaced")), b"other"),
        criproxy(server.url("/page")),
        criproxy(server.url("/arm")),
        criproxy(server.url("/loop")),
        criproxy(server.url("/busy")),
    ] {
        refusals.push(laptop.refusal(&want).await);
        assert_eq!(laptop.cached(), [] as [PathBuf; 0]);
    }
    assert_snapshot!(refusals.join("\n\n"));
    assert_eq!(laptop.lock(), lock);
}

#[tokio::test]
async fn a_rate_limit_is_waited_out_or_named() {
    let (server, laptop) = (Server::start().await, Laptop::new());
    let limited = |seconds: u32| Reply::Status(429, format!("retry-after: {seconds}"));
    server.script("/soon", [Reply::Status(500, "a: b".into()), limited(1), Reply::Body(amd64("whole"))]);
    let began = std::time::Instant::now();
    assert_eq!(laptop.fetch(&criproxy(server.url("/soon"))).await.unwrap(), [amd64("whole")]);
    assert!(began.elapsed().as_secs() >= 1);

    server.script("/late", [limited(3600)]);
    server.requests();
    let refusal = laptop.refusal(&criproxy(server.url("/late"))).await.to_string();
    assert!(refusal.contains("rate limit") && refusal.contains("try again in 1h"), "{refusal}");
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn broken_connections_are_retried_and_refusals_are_not() {
    let (server, laptop) = (Server::start().await, Laptop::new());
    let busy = Reply::Status(503, "retry-after: 1".into());
    server.script("/flaky", [Reply::Cut, busy, Reply::Body(amd64("whole"))]);
    let files = laptop.fetch(&criproxy(server.url("/flaky"))).await;
    assert_eq!(files.unwrap(), [amd64("whole")]);
    let last = Event::Transfer { host: None, what: "criproxy 0.14.0 (amd64)".to_owned(), done: 25, total: Some(25) };
    assert_eq!(laptop.events.lock().unwrap().last(), Some(&last));

    server.script("/cut", [Reply::Cut]);
    for (path, attempts) in [("/cut", 3), ("/absent", 1)] {
        server.requests();
        laptop.refusal(&criproxy(server.url(path))).await;
        assert_eq!(server.requests().len(), attempts);
    }
}

#[tokio::test]
async fn a_download_that_makes_no_progress_is_given_up() {
    let (server, mut laptop) = (Server::start().await, Laptop::new());
    laptop.timeouts.read = Duration::from_millis(100);
    server.script("/stall", [Reply::Stall]);
    let refusal = laptop.refusal(&criproxy(server.url("/stall"))).await;
    assert!(refusal.contains("last of 3 attempts: timed out"), "{refusal}");
    assert_eq!(laptop.cached(), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn a_query_reaches_its_server_and_nothing_else() {
    let (server, storage, laptop) = (Server::start().await, Server::start().await, Laptop::new());
    let location = format!("location: {}", storage.url("/signed"));
    server.script("/get", [Reply::Status(302, location)]);
    server.script("/cut", [Reply::Cut]);
    storage.serve("/signed", amd64("one"));
    let private = |path: &str, id: u8| criproxy(format!("http://{}{path}?id={id}&token={SECRET}", server.address));
    assert_eq!(laptop.fetch(&private("/get", 1)).await.unwrap(), [amd64("one")]);
    let (sent, passed_on) = (server.requests().remove(0), storage.requests().remove(0));
    assert!(sent.contains(SECRET));
    assert!(!passed_on.contains(SECRET));

    // A URL that differs only in its query is another source, and must not get the first one's pin.
    storage.serve("/signed", amd64("two"));
    assert_eq!(laptop.fetch(&private("/get", 2)).await.unwrap(), [amd64("two")]);
    for path in ["/cut", "/absent"] {
        assert!(laptop.refusal(&private(path, 1)).await.contains(&format!("http://SERVER{path}")));
    }
    let kept = format!("{} {:?}", laptop.lock(), laptop.events.lock().unwrap());
    assert!(!kept.contains(SECRET), "{kept}");
}
