//! Bundles: made on one laptop, and used on another that has no source, cache or lock.

use std::collections::BTreeSet;

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::images::{Image, cni, index, oci_layout};
use super::registry::scripted;
use super::server::Server;
use super::*;
use crate::artifact::{ImageNeeds, Index, Locking, Packages, Sourcing};
use crate::inventory::Access;

/// A bundle of format 1, which later releases must keep reading. Never regenerate it.
const FORMAT_1: &[u8] = include_bytes!("format-1.bundle");
const PRELOAD: &str = "dist/images.tar";

fn needs<'a>(images: &[&str], arches: &[Arch], preload: &'a [PathBuf]) -> ImageNeeds<'a> {
    let images = images.iter().map(|image| (*image).to_owned()).collect();
    ImageNeeds { images, arches: arches.iter().copied().collect(), preload }
}

impl Laptop {
    async fn with_bundle(&self, bytes: &[u8], locking: Locking) -> Result<Resolver> {
        let sourcing = Sourcing { bundle: Some(self.write("a.bundle", bytes)), locking };
        self.open()?.under(&sourcing, &Access::default()).await
    }

    async fn pack(&self, wants: &[Want], needs: &ImageNeeds<'_>) -> Result<(Index, Vec<u8>)> {
        let resolver = self.open()?;
        resolver.resolve(wants).await?;
        for path in needs.preload {
            resolver.resolve_file(path).await?;
        }
        let packages = Packages { apt: BTreeSet::from(["curl".to_owned()]), dnf: BTreeSet::new() };
        let (index, _) = resolver.pack(needs, packages, &self.path("out.bundle")).await?;
        Ok((index, fs::read(self.path("out.bundle")).unwrap()))
    }

    fn said<T>(&self, result: Result<T>) -> String {
        result.err().expect("it was accepted").to_string().replace(self.path("").to_str().unwrap(), "")
    }
}

fn members(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let member = |entry: std::io::Result<tar::Entry<'_, &[u8]>>| {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        std::io::copy(&mut entry, &mut content).unwrap();
        (entry.path().unwrap().display().to_string(), content)
    };
    tar::Archive::new(archive).entries().unwrap().map(member).collect()
}

fn runc() -> Want {
    want("runc", "1.5.1", path("dist/runc"), &["runc"])
}

#[tokio::test]
async fn a_bundle_of_format_1_is_still_read() {
    let laptop = Laptop::new();
    let resolver = laptop.with_bundle(FORMAT_1, Locking::Update).await.unwrap();
    let read = async |blob: &Blob| fs::read(resolver.obtain(&blob.digest).await.unwrap()).unwrap();
    assert_eq!(read(&resolver.resolve(&[runc()]).await.unwrap()[0]["runc"]).await, amd64("runc"));
    assert!(
        members(&read(&resolver.resolve_file(Path::new(PRELOAD)).await.unwrap()).await).contains_key("manifest.json")
    );
    let [(name, archive)] = &resolver.bundled_images(Amd64)[..] else { panic!("not one image") };
    assert!(members(&read(archive).await).contains_key("oci-layout"));
    resolver.check_bundled(&needs(&[name, "busybox:1"], &[Amd64], &[PRELOAD.into()])).unwrap();
}

#[tokio::test]
async fn downloads_and_images_cross_the_gap_and_nothing_is_asked_of_their_servers() {
    let images = [Amd64, Arm64].map(|arch| Image::hyperkube(arch, "hyperkube"));
    let (server, _) = scripted(&images[0]).await;
    server.serve("/v2/hyperkube/manifests/v1", index(&images));
    for image in &images {
        server.serve(&format!("/v2/hyperkube/manifests/sha256:{}", Digest::of(image.manifest())), image.manifest());
        image
            .blobs()
            .iter()
            .for_each(|blob| server.serve(&format!("/v2/hyperkube/blobs/sha256:{}", Digest::of(blob)), blob));
    }
    server.serve("/runc", amd64("runc"));
    let name = format!("{}/hyperkube:v1", server.address);
    let url = Source::Url(format!("http://{}/runc?key={SECRET}", server.address));
    let wants = [want("runc", "1.5.1", url, &["runc"]), cni(&name)];
    let needs = needs(&[&name], &[Amd64, Arm64], &[]);

    let online = Laptop::new();
    let (_, bundle) = online.pack(&wants, &needs).await.unwrap();
    assert!(!String::from_utf8_lossy(&bundle).contains(SECRET));
    // The pin outranks a tag that has moved, so the same inventory gives the same bytes.
    server.serve("/v2/hyperkube/manifests/v1", Image::hyperkube(Amd64, "another").manifest());
    server.serve(&format!("/v2/hyperkube/manifests/sha256:{}", Digest::of(index(&images))), index(&images));
    assert!(online.pack(&wants, &needs).await.unwrap().1 == bundle);
    server.requests();

    let offline = Laptop::new();
    let resolver = offline.with_bundle(&bundle, Locking::Update).await.unwrap();
    let read = async |blob: &Blob| fs::read(resolver.obtain(&blob.digest).await.unwrap()).unwrap();
    let files = resolver.resolve(&wants).await.unwrap();
    assert_eq!([read(&files[0]["runc"]).await, read(&files[1]["bridge"]).await], [amd64("runc"), amd64("bridge")]);
    resolver.check_bundled(&needs).unwrap();
    for image in &images {
        let archive = members(&read(&resolver.bundled_images(image.arch)[0].1).await);
        let json = |name: &str| serde_json::from_slice::<Value>(&archive[name]).unwrap();
        let member = |path: &Value| archive[&path.as_str().unwrap().replace("sha256:", "blobs/sha256/")].clone();
        let (oci, saved) = (&json("index.json")["manifests"][0], &json("manifest.json")[0]);
        assert_eq!(
            (&oci["annotations"]["io.containerd.image.name"], &saved["RepoTags"]),
            (&json!(name), &json!([name]))
        );
        assert_eq!(member(&oci["digest"]), image.manifest());
        assert_eq!(Vec::from([&saved["Config"], &saved["Layers"][0], &saved["Layers"][1]].map(member)), image.blobs());
    }
    assert!(resolver.save_lock().unwrap());
    assert!(offline.lock().lines().all(|line| online.lock().contains(line)));
    assert_eq!(server.requests(), [""; 0]);
    drop(resolver);
    assert_eq!(offline.cached(), Vec::<PathBuf>::new());
}

#[tokio::test]
async fn what_a_preloaded_archive_holds_is_not_pulled() {
    let (laptop, server) = (Laptop::new(), Server::start().await);
    let name = |rest: &str| format!("{}/{rest}", server.address);
    let oci = json!({ "manifests": [{ "annotations": { "io.containerd.image.name": name("a:1") } }] });
    let saved = json!([{ "RepoTags": [name("b:latest")] }, { "RepoTags": null }]);
    laptop.write("a.tar", oci_layout(&[]).file("index.json", oci.to_string()).plain());
    laptop.write("b.tgz", Tar::default().file("./manifest.json", saved.to_string()).gzip());
    let preload = ["a.tar".into(), "b.tgz".into()];
    let (index, _) = laptop.pack(&[], &needs(&[&name("a:1"), &name("b")], &[Amd64], &preload)).await.unwrap();
    assert_eq!((index.images.len(), index.files.len(), server.requests().len()), (0, 2, 0));

    let before = fs::read(laptop.path("out.bundle")).unwrap();
    assert!(laptop.said(laptop.pack(&[], &needs(&[&name("a:2")], &[Amd64], &preload)).await).contains("/a:2 (amd64)"));
    assert!(fs::read(laptop.path("out.bundle")).unwrap() == before);
}

#[tokio::test]
async fn no_byte_that_matters_can_change_or_go_unnoticed() {
    let laptop = Laptop::new();
    let whole = members(FORMAT_1);
    let end = FORMAT_1.len() - 1024;
    for at in (0..end).step_by(61) {
        let mut altered = FORMAT_1.to_vec();
        altered[at] ^= 1;
        // A change may go unnoticed only if it leaves the index and the files intact, as one in tar's padding does.
        for bytes in [&altered[..], &FORMAT_1[..at]] {
            let matters = |(name, _): &(String, Vec<u8>)| name != "bundle.json.sha256";
            if laptop.with_bundle(bytes, Locking::Update).await.is_ok() {
                assert!(
                    members(bytes).into_iter().filter(matters).eq(whole.clone().into_iter().filter(matters)),
                    "{at}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_bundle_that_is_damaged_newer_incomplete_or_stale_is_refused() {
    let laptop = Laptop::new();
    let edited = |old: &[u8], new: &[u8]| {
        let at = FORMAT_1.windows(old.len()).position(|window| window == old).unwrap();
        [&FORMAT_1[..at], new, &FORMAT_1[at + new.len()..]].concat()
    };
    let mut refusals = Vec::new();
    for bytes in [
        gzip(FORMAT_1),
        edited(b"\"format\": 1", b"\"format\": 2"),
        edited(b"1.5.1", b"1.5.2"),
        edited(b"\x7fELF", b"\x7fELG"),
        FORMAT_1[..FORMAT_1.len() - 2000].to_vec(),
    ] {
        refusals.push(laptop.said(laptop.with_bundle(&bytes, Locking::Update).await));
    }

    let resolver = laptop.with_bundle(FORMAT_1, Locking::Update).await.unwrap();
    for want in [on(Arm64, &runc()), with_sha256(&runc(), b"another")] {
        refusals.push(laptop.said(resolver.resolve(&[want]).await));
    }
    refusals.push(laptop.said(resolver.check_bundled(&needs(&["busybox:1"], &[Amd64], &[]))));
    laptop.write(PRELOAD, "newer");
    refusals.push(laptop.said(resolver.resolve_file(Path::new(PRELOAD)).await));
    let resolver = laptop.with_bundle(FORMAT_1, Locking::Refuse).await.unwrap();
    refusals.push(laptop.said(resolver.resolve(&[runc()]).await));

    laptop.write("dist/runc", amd64("another"));
    laptop.pin(&runc()).await;
    let resolver = laptop.with_bundle(FORMAT_1, Locking::Update).await.unwrap();
    refusals.push(laptop.said(resolver.resolve(&[runc()]).await));
    assert_snapshot!(refusals.join("\n\n"));
}
