//! Writes whole images as archives that a container runtime can load, and lists the images in such archives.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read as _, Write};
use std::path::Path;

use oci_client::Reference;
use serde_json::{Value, json};

use super::manifest::{MAX_DOCUMENT_BYTES, blob_path};
use super::registry::Pulled;
use crate::artifact::archive::{self, MAX_BYTES};
use crate::artifact::tarball::Tarball;
use crate::error::{Error, Result};
use crate::names::Digest;

/// The annotation by which containerd names what it imports.
const NAME: &str = "io.containerd.image.name";

/// Parses an image reference into the form that a runtime looks up: with its registry, and with a digest or else a tag.
pub fn canonical(text: &str) -> Result<Reference> {
    let reference: Reference = text.parse().map_err(|_| Error::input(format!("{text:?} is not an image reference")))?;
    Ok(reference.digest().map_or_else(|| reference.clone(), |digest| reference.clone_with_digest(digest.to_owned())))
}

/// Writes an archive that both runtimes can load: an OCI layout for containerd, with the `manifest.json` that Docker
/// reads.
pub fn write(reference: &Reference, image: &Pulled, writer: impl Write) -> io::Result<()> {
    let (name, digest) = (reference.whole(), Digest::of(&image.manifest));
    let stated = serde_json::from_slice::<Value>(&image.manifest)?["mediaType"].take();
    let descriptor = json!({
        "mediaType": stated.as_str().unwrap_or("application/vnd.oci.image.manifest.v1+json"),
        "digest": format!("sha256:{digest}"),
        "size": image.manifest.len(),
        "annotations": { NAME: name },
    });
    let saved = json!([{
        "Config": blob_path(&image.config.blob.digest),
        "RepoTags": Vec::from_iter(reference.tag().map(|_| &name)),
        "Layers": Vec::from_iter(image.layers.iter().map(|layer| blob_path(&layer.blob.digest))),
    }]);

    let mut tarball = Tarball(writer);
    tarball.bytes("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    tarball.bytes("index.json", json!({ "schemaVersion": 2, "manifests": [descriptor] }).to_string())?;
    tarball.bytes("manifest.json", saved.to_string())?;
    tarball.bytes(&blob_path(&digest), &image.manifest)?;
    let items: BTreeMap<_, _> =
        image.layers.iter().chain([&image.config]).map(|item| (&item.blob, &item.path)).collect();
    for (blob, source) in items {
        tarball.file(&blob_path(&blob.digest), blob, source)?;
    }
    tarball.finish()
}

/// The canonical names of the images in an archive.
pub fn names(path: &Path) -> io::Result<BTreeSet<String>> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut names = Vec::new();
    let mut archive = tar::Archive::new(archive::decompress(path)?.take(MAX_BYTES));
    for entry in archive.entries()?.raw(true) {
        let entry = entry?;
        let member = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let document = || serde_json::from_reader::<_, Value>(io::BufReader::new(entry.take(MAX_DOCUMENT_BYTES)));
        match member.trim_start_matches("./") {
            "manifest.json" => names.extend(list(&document()?).iter().flat_map(|image| list(&image["RepoTags"]))),
            "index.json" => {
                for image in list(&document()?["manifests"]) {
                    let annotations = &image["annotations"];
                    // OCI's own annotation often holds only a tag, so it is used only if it looks like a full image
                    // name.
                    let whole = annotations.get("org.opencontainers.image.ref.name");
                    let whole = whole.filter(|name| name.as_str().is_some_and(|name| name.contains('/')));
                    names.extend(annotations.get(NAME).or(whole).cloned());
                }
            }
            _ => {}
        }
    }
    Ok(names.iter().filter_map(|name| Some(canonical(name.as_str()?).ok()?.whole())).collect())
}
