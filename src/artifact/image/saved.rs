//! Finds the layers in an image archive: an OCI layout, or what `docker save` writes.
//!
//! The archive must hold exactly one image for the architecture, and each layer is verified.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::manifest::{self, Document, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Platform, blob_path};
use crate::artifact::archive::{self, Contents, MAX_BYTES, Whiteouts};
use crate::artifact::cache::{Cache, Item};
use crate::artifact::hashes;
use crate::artifact::part::Part;
use crate::error::{Error, Result};
use crate::names::Digest;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    layers: Vec<String>,
}

#[derive(Deserialize)]
struct DockerConfig {
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<Digest>,
}

struct Saved<'a> {
    part: &'a Part,
    contents: Contents<'a>,
    /// The layers of each image for the wanted architecture, keyed by the digest of its configuration so that an image
    /// with two tags counts once.
    images: BTreeMap<Digest, Vec<Item>>,
    others: Vec<Platform>,
}

/// Returns the verified layers, lowest first, of the archive's one image for the part's architecture.
pub fn saved_layers(part: &Part, item: &Item, cache: &Cache) -> Result<Vec<Item>> {
    let not_an_image = || {
        Error::input(format!("{} is not an image archive", part.shown))
            .evidence("expected: a tar archive with index.json (OCI) or manifest.json (docker save)")
            .help("for a program or an archive of programs, use `path`")
    };
    if !archive::is_tar(&item.path) {
        return Err(not_an_image());
    }
    // Every member is extracted, because the manifests may come after the layers that they name.
    let contents = Contents::scan(part, vec![item.clone()], Whiteouts::Ignore, cache, |_| true)?;
    let mut saved = Saved { part, contents, images: BTreeMap::new(), others: Vec::new() };
    if saved.contents.tree.file("index.json").is_some() {
        let index = saved.member("index.json")?;
        saved.read_oci(&index, 0)?;
    } else if saved.contents.tree.file("manifest.json").is_some() {
        saved.read_docker()?;
    } else {
        return Err(not_an_image());
    }
    let count = saved.images.len();
    match saved.images.into_values().next() {
        Some(layers) if count == 1 => Ok(layers),
        Some(_) => {
            let message = format!("{} has {count} images for this architecture", part.shown);
            Err(Error::input(message).help("save the one image by itself"))
        }
        None => Err(manifest::wrong_platform(part, saved.others)),
    }
}

impl Saved<'_> {
    fn read_oci(&mut self, document: &Item, depth: usize) -> Result<()> {
        match self.parse(document)? {
            Document::Index { .. } if depth == MAX_INDEX_DEPTH => {
                return Err(manifest::malformed(self.part, "its indexes nest too deeply"));
            }
            Document::Index { mut manifests } => {
                manifests.sort_by(|a, b| a.digest.cmp(&b.digest));
                manifests.dedup_by(|a, b| a.digest == b.digest);
                for entry in manifests {
                    match entry.platform {
                        Some(other) if !other.suits(self.part.key.arch) => self.others.push(other),
                        // An entry may have no manifest: `docker save` writes the whole index, but only the platforms
                        // that were pulled.
                        Some(_) if self.contents.tree.file(&blob_path(&entry.digest)).is_none() => {}
                        _ => {
                            let inner = self.blob("a manifest", &entry.digest)?;
                            self.read_oci(&inner, depth + 1)?;
                        }
                    }
                }
            }
            Document::Image { config, layers } => {
                let item = self.blob("the configuration", &config.digest)?;
                if self.suits(&item)? {
                    let layers = layers.iter().map(|layer| self.blob("a layer", &layer.digest));
                    let layers = layers.collect::<Result<_>>()?;
                    self.images.insert(config.digest, layers);
                }
            }
        }
        Ok(())
    }

    fn read_docker(&mut self) -> Result<()> {
        let list = self.member("manifest.json")?;
        for image in self.parse::<Vec<DockerImage>>(&list)? {
            let config = self.member(&image.config)?;
            if !self.suits(&config)? {
                continue;
            }
            let digests = self.parse::<DockerConfig>(&config)?.rootfs.diff_ids;
            if digests.len() != image.layers.len() {
                let reason = "its manifest and its configuration list different layers";
                return Err(manifest::malformed(self.part, reason));
            }
            let mut layers = Vec::new();
            for (path, digest) in image.layers.iter().zip(&digests) {
                let layer = self.member(path)?;
                // The configuration lists digests of uncompressed layers, and some tools save layers compressed.
                if layer.blob.digest != *digest {
                    let plain = archive::decompress(&layer.path)
                        .and_then(|reader| hashes::copy(reader.take(MAX_BYTES), io::sink()))
                        .map_err(|error| manifest::malformed(self.part, error))?;
                    manifest::verify(self.part, "a layer", digest, &plain.digest)?;
                }
                layers.push(layer);
            }
            self.images.insert(config.blob.digest, layers);
        }
        Ok(())
    }

    fn suits(&mut self, config: &Item) -> Result<bool> {
        let platform: Platform = self.parse(config)?;
        let suits = platform.suits(self.part.key.arch);
        if !suits {
            self.others.push(platform);
        }
        Ok(suits)
    }

    fn member(&mut self, path: &str) -> Result<Item> {
        let item = self.contents.load([path])?.into_values().next();
        item.ok_or_else(|| manifest::malformed(self.part, format!("it lacks {path:?}")))
    }

    fn blob(&mut self, what: &str, digest: &Digest) -> Result<Item> {
        let item = self.member(&blob_path(digest))?;
        manifest::verify(self.part, what, digest, &item.blob.digest)?;
        Ok(item)
    }

    fn parse<T: DeserializeOwned>(&self, item: &Item) -> Result<T> {
        if item.blob.size > MAX_DOCUMENT_BYTES {
            return Err(manifest::malformed(self.part, "a document in it is too long"));
        }
        let bytes = std::fs::read(&item.path).map_err(|e| manifest::malformed(self.part, e))?;
        manifest::parse(self.part, &bytes)
    }
}
