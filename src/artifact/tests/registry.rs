//! Pulls from Debian's `docker-registry`, and from a scripted server for tokens and faults.

use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use insta::assert_snapshot;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::images::{INDEX, Image, MANIFEST, cni, index, kubernetes};
use super::server::{Reply, Server};
use super::*;

/// An htpasswd file for the user `me`, whose password is `SECRET`.
const HTPASSWD: &str = "me:$2b$04$abcdefghijklmnopqrstuurYGGRDpBvFWhP13iH1EqddlZNQgEKRe\n";

struct Registry {
    address: String,
    client: reqwest::Client,
    process: Child,
    _folder: TempDir,
}

impl Registry {
    async fn start() -> Option<Self> {
        let folder = TempDir::new().unwrap();
        let config = json!({
            "version": "0.1",
            "http": { "addr": "127.0.0.1:0" },
            "storage": { "filesystem": { "rootdirectory": folder.path().join("data") } },
            "auth": { "htpasswd": { "realm": "test", "path": folder.path().join("htpasswd") } },
        });
        fs::write(folder.path().join("htpasswd"), HTPASSWD).unwrap();
        fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let spawned = Command::new("docker-registry")
            .arg("serve")
            .arg(folder.path().join("config.yml"))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut process = match spawned {
            Ok(process) => process,
            Err(error) => {
                let reason = format!("docker-registry cannot be run: {error}");
                assert!(std::env::var_os("CI").is_none(), "{reason}");
                // This writes to stderr directly, because the test harness hides what a passing test prints.
                writeln!(std::io::stderr(), "skipped pulling from a registry: {reason}").unwrap();
                return None;
            }
        };
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        let listening = async {
            loop {
                let line = log.next_line().await.unwrap().expect("the registry exited");
                if let Some((_, rest)) = line.split_once("listening on ") {
                    break rest.split('"').next().unwrap().to_owned();
                }
            }
        };
        let address = tokio::time::timeout(Duration::from_secs(60), listening).await.unwrap();
        tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
        Some(Self { address, client: reqwest::Client::builder().no_proxy().build().unwrap(), process, _folder: folder })
    }

    async fn push(&self, tag: &str, images: &[Image]) {
        let base = format!("http://{}/v2/hyperkube", self.address);
        let send = async |request: reqwest::RequestBuilder| {
            let response = request.basic_auth("me", Some(SECRET)).send().await.unwrap();
            response.error_for_status().unwrap()
        };
        let put = |name: &str, media_type: &str, body: Vec<u8>| {
            let request = self.client.put(format!("{base}/manifests/{name}"));
            send(request.header("content-type", media_type).body(body))
        };
        for image in images {
            for blob in image.blobs() {
                let upload = send(self.client.post(format!("{base}/blobs/uploads/"))).await;
                let location = upload.headers()["location"].to_str().unwrap();
                let url = format!("{location}&digest=sha256:{}", Digest::of(&blob));
                send(self.client.put(url).body(blob)).await;
            }
            put(&format!("{tag}-{}", image.arch), MANIFEST, image.manifest()).await;
        }
        put(tag, INDEX, index(images)).await;
    }
}

fn log_in(laptop: &Laptop, registry: &str, password: &str) {
    let auth = STANDARD.encode(format!("me:{password}"));
    let config = json!({ "auths": { registry: { "auth": auth } } });
    laptop.write("docker.json", config.to_string());
}

#[tokio::test]
async fn a_real_registry_serves_both_architectures_and_the_pin_outranks_the_tag() {
    let Some(mut registry) = Registry::start().await else {
        return;
    };
    let laptop = Laptop::new();
    let images = [Amd64, Arm64].map(|arch| Image::hyperkube(arch, "first"));
    registry.push("v1.16.4", &images).await;
    let name = |rest: &str| format!("{}/hyperkube{rest}", registry.address);
    let (tag, by_digest) = (name(":v1.16.4"), name(&format!("@sha256:{}", Digest::of(index(&images)))));

    let mut refusals = vec![laptop.refusal(&kubernetes(&tag)).await];
    log_in(&laptop, &registry.address, "wrong");
    refusals.push(laptop.refusal(&kubernetes(&tag)).await);
    log_in(&laptop, &registry.address, SECRET);
    refusals.push(laptop.refusal(&kubernetes(&name(":absent"))).await);
    refusals.push(laptop.refusal(&kubernetes(&name(":v1.16.4-arm64"))).await);

    let wants = [Amd64, Arm64].map(|arch| [on(arch, &kubernetes(&tag)), on(arch, &cni(&tag))]);
    let resolver = laptop.open().unwrap();
    let files = resolver.resolve(wants.as_flattened()).await.unwrap();
    resolver.save_lock().unwrap();
    for (arch, files) in [Amd64, Arm64].into_iter().zip(files.chunks(2)) {
        assert_eq!(files[0]["kubelet"], blob_of(&elf(arch, "first")));
        assert_eq!(files[0]["kube-proxy"], files[0]["kubelet"]);
        assert_eq!(files[1]["bridge"], blob_of(&elf(arch, "bridge")));
    }

    registry.push("v1.16.4", &[Image::hyperkube(Amd64, "second")]).await;
    laptop.forget_cache();
    for image in [&tag, &by_digest, &name(":v{version}-{arch}")] {
        let files = laptop.fetch(&on(Arm64, &kubernetes(image))).await.unwrap();
        assert_eq!(files[0], elf(Arm64, "first"));
    }
    let resolver = laptop.open().unwrap();
    resolver.unpin("kubernetes");
    let moved = resolver.resolve(&[kubernetes(&tag)]).await.unwrap();
    assert_eq!(moved[0]["kubelet"], blob_of(&amd64("second")));
    let unpinned = want("kubernetes", "1.16.5", Source::Image(tag.clone()), &["kubelet"]);
    refusals.push(laptop.refusal(&on(Arm64, &unpinned)).await);
    assert_snapshot!(refusals.join("\n\n"));

    registry.process.kill().await.unwrap();
    laptop.forget_cache();
    assert_eq!(laptop.pin(&kubernetes(&tag)).await, files[0]);
    assert!(!laptop.lock().contains(SECRET));
}

/// Starts a scripted registry that requires a token. Returns it with the URL path of its image's top layer.
pub async fn scripted(image: &Image) -> (Server, String) {
    let server = Server::start().await;
    let realm = server.url("/token");
    let challenge = format!("www-authenticate: Bearer realm=\"{realm}\",service=\"test\"");
    server.script("/v2/", [Reply::Status(401, challenge)]);
    server.serve("/token", r#"{"token":"granted"}"#);
    server.serve("/v2/hyperkube/manifests/v1", image.manifest());
    let mut path = String::new();
    for blob in image.blobs() {
        path = format!("/v2/hyperkube/blobs/sha256:{}", Digest::of(&blob));
        server.serve(&path, blob);
    }
    (server, path)
}

#[tokio::test]
async fn credentials_buy_a_token_and_a_broken_layer_is_fetched_again() {
    let (image, laptop) = (Image::hyperkube(Amd64, "hyperkube"), Laptop::new());
    let (server, layer) = scripted(&image).await;
    server.script(&layer, [Reply::Cut, Reply::Body(image.blobs().remove(2))]);
    log_in(&laptop, &server.address, SECRET);
    let files = laptop.fetch(&kubernetes(&format!("{}/hyperkube:v1", server.address))).await;
    assert_eq!(files.unwrap()[0], amd64("hyperkube"));

    let basic = format!("Basic {}", STANDARD.encode(format!("me:{SECRET}")));
    let requests = server.requests();
    assert_eq!(requests.iter().filter(|head| head.contains(&layer)).count(), 2);
    for head in requests {
        assert_eq!(head.contains(&basic), head.starts_with("GET /token"), "{head}");
        assert_eq!(head.contains("Bearer granted"), head.starts_with("GET /v2/hyperkube"), "{head}");
    }
}

#[tokio::test]
async fn what_a_registry_alters_is_refused_and_not_kept() {
    let (image, laptop) = (Image::hyperkube(Amd64, "hyperkube"), Laptop::new());
    let (server, layer) = scripted(&image).await;
    let tagged = kubernetes(&format!("{}/hyperkube:v1", server.address));
    server.serve(&layer, "altered");
    let refusal = laptop.refusal(&tagged).await;
    assert!(refusal.contains("a layer of SERVER/hyperkube:v1 is damaged"), "{refusal}");
    assert!(laptop.cached().iter().all(|file| fs::read(file).unwrap() != b"altered"));

    server.script(&layer, [Reply::Status(307, format!("location: /gone?signature={SECRET}"))]);
    assert!(laptop.refusal(&tagged).await.contains("HTTP 404"));

    let digest = format!("sha256:{}", Digest::of("another manifest"));
    server.serve(&format!("/v2/hyperkube/manifests/{digest}"), image.manifest());
    let refusal = laptop.refusal(&kubernetes(&format!("{}/hyperkube@{digest}", server.address))).await;
    assert!(refusal.contains(Digest::of(image.manifest()).as_str()), "{refusal}");
}
