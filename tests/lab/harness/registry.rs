//! Debian's `docker-registry` at the operator's seat, with the lab's images, a password and an
//! authority of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read as _, Write as _};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::background::Background;
use super::lab::script;
use super::site::Site;
use super::wait;

pub const ADDRESS: &str = "203.0.113.1:5000";
/// Its certificate has this name too, which nothing in a lab can resolve.
pub const ALIAS: &str = "registry.test:5000";
pub const USER: &str = "robot";
pub const PASSWORD: &str = r#"marker-registry "a" $b\c:d"#;
const PASSWORD_HASH: &str = "$2b$04$abcdefghijklmnopqrstuu9KtPtNB1q7ZzSJ4ckaKREKik9gWe/06";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Registry<'a>(pub &'a Site);

impl Registry<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.0.lab.folder.join("registry").join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().expect("a folder")).and_then(|()| fs::write(path, content)).expect(name);
    }

    /// Returns the authority's certificate.
    pub fn configure(&self) -> String {
        let key = || KeyPair::generate().expect("a key");
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "the lab's authority");
        let authority = CertifiedIssuer::self_signed(authority, key()).expect("an authority");
        let names = [ADDRESS, ALIAS].map(|name| name.trim_end_matches(":5000").to_owned());
        let key = key();
        let certificate = CertificateParams::new(names).and_then(|server| server.signed_by(&key, &authority));
        self.write("server.crt", certificate.expect("a certificate").pem());
        self.write("server.key", key.serialize_pem());
        self.write("htpasswd", format!("{USER}:{PASSWORD_HASH}\n"));
        let tls = json!({ "certificate": self.path("server.crt"), "key": self.path("server.key") });
        let config = json!({
            "version": "0.1",
            "http": { "addr": ":5000", "tls": tls },
            "storage": { "filesystem": { "rootdirectory": self.path("") } },
            "auth": { "htpasswd": { "realm": "lab", "path": self.path("htpasswd") } },
        });
        self.write("config.yml", config.to_string());
        authority.pem()
    }

    /// Gives it each of the lab's images, as `NAME:TAG` for each tag. Returns each name's digest.
    pub fn stock(&self, tags: &[&str]) -> BTreeMap<String, String> {
        self.stock_as(|name| (name.to_owned(), tags.to_vec()))
    }

    /// The same, under the repository and the tags that `place` gives each name.
    pub fn stock_as<'t>(&self, place: impl Fn(&str) -> (String, Vec<&'t str>)) -> BTreeMap<String, String> {
        self.stock_from(script(&["images"]).text().as_ref(), place)
    }

    /// The same for the images of another of the lab's archives.
    pub fn stock_from<'t>(
        &self,
        archive: &Path,
        place: impl Fn(&str) -> (String, Vec<&'t str>),
    ) -> BTreeMap<String, String> {
        let mut members = BTreeMap::new();
        let mut archive = tar::Archive::new(File::open(archive).expect("the lab's images"));
        for entry in archive.entries().expect("an archive") {
            let (mut entry, mut content) = (entry.expect("a member"), Vec::new());
            entry.read_to_end(&mut content).expect("its content");
            members.insert(String::from_utf8_lossy(&entry.path_bytes()).into_owned(), content);
        }
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).expect("JSON");
        let text = |value: &Value| value.as_str().expect("text").to_owned();
        let mut digests = BTreeMap::new();
        for image in parse(&members["manifest.json"]).as_array().expect("a list of images") {
            let (name, tags) = place(&text(&image["RepoTags"][0]).replace("kpush.test/", "").replace(":lab", ""));
            let (config, mut layer) =
                (&members[&text(&image["Config"])], GzEncoder::new(Vec::new(), Compression::none()));
            layer.write_all(&members[&text(&image["Layers"][0])]).expect("room");
            let manifest = json!({
                "schemaVersion": 2,
                "mediaType": MANIFEST,
                "config": self.store(&name, "application/vnd.oci.image.config.v1+json", config),
                "layers": [self.store(&name, "application/vnd.oci.image.layer.v1.tar+gzip", &layer.finish().expect("a layer"))],
            });
            let mut entry = self.store(&name, MANIFEST, manifest.to_string().as_bytes());
            entry["platform"] = json!({ "os": "linux", "architecture": parse(config)["architecture"] });
            let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [entry] });
            let digest = text(&self.store(&name, INDEX, index.to_string().as_bytes())["digest"]);
            for tag in tags {
                self.write(
                    &format!("docker/registry/v2/repositories/{name}/_manifests/tags/{tag}/current/link"),
                    &digest,
                );
            }
            digests.insert(name, digest);
        }
        digests
    }

    /// Gives it a chart's archive, as `helm push` would.
    pub fn stock_chart(&self, name: &str, version: &str, archive: &[u8]) {
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.store(name, "application/vnd.cncf.helm.config.v1+json", b"{}"),
            "layers": [self.store(name, "application/vnd.cncf.helm.chart.content.v1.tar+gzip", archive)],
        });
        let stored = self.store(name, MANIFEST, manifest.to_string().as_bytes());
        let link = format!("docker/registry/v2/repositories/{name}/_manifests/tags/{version}/current/link");
        self.write(&link, stored["digest"].as_str().expect("a digest"));
    }

    /// Writes straight into the registry's storage, and returns a descriptor.
    fn store(&self, name: &str, media_type: &str, content: &[u8]) -> Value {
        let hex = hex::encode(Sha256::digest(content));
        let kind = if [MANIFEST, INDEX].contains(&media_type) { "_manifests/revisions" } else { "_layers" };
        self.write(&format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]), content);
        self.write(
            &format!("docker/registry/v2/repositories/{name}/{kind}/sha256/{hex}/link"),
            format!("sha256:{hex}"),
        );
        json!({ "mediaType": media_type, "digest": format!("sha256:{hex}"), "size": content.len() })
    }

    /// It serves until the result is dropped. Its output is its log of requests.
    pub fn serve(&self) -> Background {
        let mut command = self.0.lab.operator(1800, &self.0.home, "docker-registry");
        let server = Background::start(command.arg("serve").arg(self.path("config.yml")));
        wait::until("the registry listens", || {
            let said = server.errors();
            if said.contains("listening on") { Ok(()) } else { Err(said) }
        });
        server
    }
}
