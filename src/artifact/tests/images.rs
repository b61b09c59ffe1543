//! Tests extraction from image layers and from image archives.

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::*;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Image {
    pub arch: Arch,
    /// The image's layers as uncompressed tar archives, lowest first.
    pub layers: Vec<Vec<u8>>,
}

fn descriptor(media_type: &str, content: &[u8]) -> Value {
    let digest = format!("sha256:{}", Digest::of(content));
    json!({ "mediaType": media_type, "digest": digest, "size": content.len() })
}

impl Image {
    fn new(layers: impl IntoIterator<Item = Tar>) -> Self {
        Self { arch: Amd64, layers: layers.into_iter().map(Tar::plain).collect() }
    }

    /// Builds an image that is laid out like the real hyperkube, including Debian's unrelated files of the same names.
    pub fn hyperkube(arch: Arch, text: &str) -> Self {
        let base = Tar::default()
            .file("bin/bridge", elf(arch, "iproute2"))
            .file("etc/default/kube-proxy", "ARGS=")
            .file("opt/cni/bin/bridge", elf(arch, "bridge"));
        let top = Tar::default().file("hyperkube", elf(arch, text)).symlink("usr/local/bin/kubelet", "/hyperkube");
        Self { arch, ..Self::new([base, top]) }
    }

    fn config(&self) -> Vec<u8> {
        let ids = self.layers.iter().map(|layer| format!("sha256:{}", Digest::of(layer)));
        let rootfs = json!({ "type": "layers", "diff_ids": Vec::from_iter(ids) });
        let config = json!({ "os": "linux", "architecture": self.arch, "rootfs": rootfs });
        config.to_string().into_bytes()
    }

    /// The configuration, then the compressed layers.
    pub fn blobs(&self) -> Vec<Vec<u8>> {
        let layers = self.layers.iter().map(|layer| gzip(layer));
        [self.config()].into_iter().chain(layers).collect()
    }

    pub fn manifest(&self) -> Vec<u8> {
        let blobs = self.blobs();
        let layer = |blob: &Vec<u8>| descriptor("application/vnd.oci.image.layer.v1.tar+gzip", blob);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &blobs[0]),
            "layers": Vec::from_iter(blobs[1..].iter().map(layer)),
        });
        manifest.to_string().into_bytes()
    }
}

pub fn index(images: &[Image]) -> Vec<u8> {
    let manifests = Vec::from_iter(images.iter().map(|image| {
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["platform"] = json!({ "os": "linux", "architecture": image.arch });
        entry
    }));
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests });
    index.to_string().into_bytes()
}

pub fn oci_layout(images: &[Image]) -> Tar {
    let top = json!({ "schemaVersion": 2, "manifests": [descriptor(INDEX, &index(images))] });
    let blobs = images.iter().flat_map(|image| [image.blobs(), vec![image.manifest()]].concat());
    let add = |tar: Tar, blob| tar.file(&format!("blobs/sha256/{}", Digest::of(&blob)), blob);
    (blobs.chain([index(images)]).fold(Tar::default(), add)).file("index.json", top.to_string())
}

fn docker_save(image: &Image) -> Tar {
    let (mut tar, mut paths) = (Tar::default().file("config.json", image.config()), Vec::new());
    for (at, layer) in image.layers.iter().enumerate() {
        paths.push(format!("{at}/layer.tar"));
        tar = match image.layers[..at].iter().position(|earlier| earlier == layer) {
            Some(earlier) => tar.symlink(&paths[at], &format!("../{earlier}/layer.tar")),
            None => tar.file(&paths[at], layer),
        };
    }
    let list = json!([{ "Config": "config.json", "Layers": paths }]);
    tar.file("manifest.json", list.to_string())
}

pub fn kubernetes(image: &str) -> Want {
    want("kubernetes", "1.16.4", Source::Image(image.into()), &["kube-proxy", "kubelet"])
}

pub fn cni(image: &str) -> Want {
    want("cni-plugins", "", Source::Image(image.into()), &["bridge"])
}

#[tokio::test]
async fn hyperkube_and_its_plugins_come_out_of_each_kind_of_archive() {
    let laptop = Laptop::new();
    let images = [Amd64, Arm64].map(|arch| Image::hyperkube(arch, "hyperkube"));
    laptop.write("oci.tar", oci_layout(&images).plain());
    laptop.write("saved-amd64", docker_save(&images[0]).gzip());
    let compressed = docker_save(&images[1]).file("1/layer.tar", gzip(&images[1].layers[1]));
    laptop.write("saved-arm64", compressed.plain());
    for source in ["oci.tar", "saved-{arch}"] {
        for arch in [Amd64, Arm64] {
            let files = laptop.fetch(&on(arch, &kubernetes(source))).await.unwrap();
            assert_eq!(files, [elf(arch, "hyperkube"), elf(arch, "hyperkube")]);
            let files = laptop.fetch(&on(arch, &cni(source))).await.unwrap();
            assert_eq!(files, [elf(arch, "bridge")]);
        }
    }
    assert_eq!(laptop.cached().len(), 4);

    fs::remove_file(laptop.path("oci.tar")).unwrap();
    assert_eq!(laptop.fetch(&cni("oci.tar")).await.unwrap(), [amd64("bridge")]);
}

#[tokio::test]
async fn separate_programs_beat_the_wrapper_script() {
    let laptop = Laptop::new();
    let layer = Tar::default()
        .file("hyperkube", "#!/bin/sh\n")
        .file("usr/local/bin/kube-proxy", amd64("kube-proxy"))
        .file("usr/local/bin/kubelet", amd64("kubelet"))
        .file("opt/cni/bin/loopback", amd64("loopback"))
        .file("bin/bridge", amd64("iproute2"));
    laptop.write("1.18.tar", docker_save(&Image::new([layer])).plain());
    let files = laptop.fetch(&kubernetes("1.18.tar")).await.unwrap();
    assert_eq!(files, [amd64("kube-proxy"), amd64("kubelet")]);
    assert!(laptop.refusal(&cni("1.18.tar")).await.contains("has no bridge"));
}

#[tokio::test]
async fn a_file_is_what_a_container_would_see() {
    let tar = Tar::default;
    let old = || tar().file("a/b/tool", "old");
    let new = || tar().file("a/b/tool", "new");
    let linked = || tar().file("real", "old").hard_link("tool", "real");
    let through = || old().symlink("door", "a/b");
    let cases = [
        ("replaced", vec![old(), new()], Some("new")),
        ("a layer twice", vec![old(), new(), old()], Some("old")),
        ("folder listed again", vec![old(), tar().folder("a/b/")], Some("old")),
        ("whiteout", vec![old(), tar().file("a/b/.wh.tool", "")], None),
        ("whiteout of a folder", vec![old(), tar().file(".wh.a", "")], None),
        ("whiteout of a prefix", vec![old(), tar().file("a/b/.wh.to", "")], Some("old")),
        ("whiteout in its own layer", vec![old(), new().file("a/b/.wh.tool", "")], Some("new")),
        ("opaque", vec![old(), tar().file("a/.wh..wh..opq", "")], None),
        ("opaque at the root", vec![old(), tar().file("./.wh..wh..opq", "")], None),
        ("opaque after its files", vec![old(), new().file("a/.wh..wh..opq", "")], Some("new")),
        ("file over a folder", vec![old(), tar().file("a", "")], None),
        ("written through a link", vec![through(), tar().file("door/tool", "new")], Some("new")),
        ("opaque over a link", vec![through(), tar().folder("door").file("door/.wh..wh..opq", "")], Some("old")),
        ("hard link outlives", vec![linked(), tar().file(".wh.real", "")], Some("old")),
        ("hard link keeps content", vec![linked(), tar().file("real", "new")], Some("old")),
        ("hard link to a lower layer", vec![tar().file("real", "old"), tar().hard_link("tool", "real")], Some("old")),
        (
            "link to a later layer",
            vec![tar().symlink("x/tool", "../../../real"), tar().file("real", "new")],
            Some("new"),
        ),
        ("link loop", vec![tar().symlink("tool", "x").symlink("x", "/tool")], None),
    ];
    for (name, layers, expected) in cases {
        let laptop = Laptop::new();
        laptop.write("image.tar", docker_save(&Image::new(layers)).plain());
        let tool = want("mine", "", Source::Image("image.tar".into()), &["tool"]);
        match (laptop.fetch(&tool).await, expected) {
            (Ok(files), Some(content)) => assert_eq!(files, [content.as_bytes()], "{name}"),
            (Err(error), None) => {
                assert!(error.message.ends_with("has no tool"), "{name}: {error}")
            }
            (other, _) => panic!("{name}: {other:?}"),
        }
    }
}

#[tokio::test]
async fn bad_image_archives_are_refused() {
    let laptop = Laptop::new();
    let image = |arch| Image::hyperkube(arch, "hyperkube");
    let other = Image::hyperkube(Amd64, "other");
    let top_layer = format!("blobs/sha256/{}", Digest::of(&image(Amd64).blobs()[2]));
    let mut refusals = Vec::new();
    for (name, tar) in [
        ("programs.tar", Tar::default().file("hyperkube", amd64(""))),
        ("arm-oci.tar", oci_layout(&[image(Arm64)])),
        ("arm-saved.tar", docker_save(&image(Arm64))),
        ("altered-saved.tar", docker_save(&image(Amd64)).file("1/layer.tar", &other.layers[1])),
        ("altered-oci.tar", oci_layout(&[image(Amd64)]).file(&top_layer, &other.blobs()[2])),
        ("two.tar", oci_layout(&[image(Amd64), other])),
        ("partial.tar", docker_save(&image(Amd64)).symlink("0/layer.tar", "gone")),
        ("nonsense.tar", Tar::default().file("index.json", "{}")),
    ] {
        laptop.write(name, tar.plain());
        refusals.push(laptop.refusal(&kubernetes(name)).await);
        assert_eq!(laptop.cached(), [] as [PathBuf; 0], "{name}");
    }
    // Digests are masked, because compressed bytes may change with the compressor's version.
    insta::with_settings!({ filters => vec![("[0-9a-f]{64}", "DIGEST")] }, {
        assert_snapshot!(refusals.join("\n\n"));
    });
}
