//! Supports clusters without internet access: packs what has been resolved into a bundle, and answers from a bundle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;

use super::bundle::{self, Bundle, Index, Packages, PackedArtifact, PackedFile, PackedImage};
use super::cache::Item;
use super::lock::{Key, Pin, Pinned};
use super::part::{Location, Part};
use super::{Origin, Resolver, blocking, image};
use crate::error::{Error, Result};
use crate::mutex;
use crate::names::{Arch, Blob};

/// The name under which `kpush.lock` pins container images.
pub const IMAGES: &str = "images";
const MANIFEST: &str = "manifest";

/// The container images that a cluster runs.
pub struct ImageNeeds<'a> {
    pub images: BTreeSet<String>,
    pub arches: BTreeSet<Arch>,
    /// The image archives that hosts preload. An image that is in one of them is not pulled.
    pub preload: &'a [PathBuf],
}

impl ImageNeeds<'_> {
    /// Returns a part for each image and architecture, except for images in the preloaded archives among `files`.
    fn parts(&self, files: &[PackedFile]) -> Result<Vec<Part>> {
        let preloaded = files.iter().filter(|file| self.preload.contains(&file.path)).flat_map(|file| &file.images);
        let preloaded: BTreeSet<&String> = preloaded.collect();
        let references = Error::gather(self.images.iter().map(|text| image::canonical(text)))?;
        let mut references = BTreeMap::from_iter(references.into_iter().map(|image| (image.whole(), image)));
        references.retain(|name, _| !preloaded.contains(name));
        let part = |(name, reference): (&String, &oci_client::Reference), arch: &Arch| Part {
            key: Key { artifact: IMAGES.to_owned(), version: None, source: format!("image {name}"), arch: *arch },
            location: Location::Registry(reference.clone()),
            shown: name.clone(),
            files: BTreeSet::from([MANIFEST.to_owned()]),
            per_file: false,
            sha256: None,
            server: None,
        };
        Ok(references.iter().flat_map(|image| self.arches.iter().map(move |arch| part(image, arch))).collect())
    }
}

impl Resolver {
    /// Writes a bundle to `out`, with every file resolved so far and the images in `needs`. Returns its index and its
    /// size.
    pub async fn pack(&self, needs: &ImageNeeds<'_>, packages: Packages, out: &Path) -> Result<(Index, u64)> {
        let origins = mutex::lock(&self.origins).clone();
        let paths = Error::gather(join_all(origins.keys().map(|digest| self.obtain(digest))).await)?;
        let mut sources: BTreeMap<_, _> = origins.keys().cloned().zip(paths).collect();

        let (mut pins, mut files) = (BTreeMap::<Key, Pin>::new(), Vec::new());
        for origin in origins.into_values().flatten() {
            match origin {
                Origin::Part(part, mut pin) => {
                    pin.retain(|name, _| part.files.contains(name));
                    pins.entry(part.key.clone()).or_default().extend(pin);
                }
                Origin::File(path, content) => {
                    let images = match needs.preload.contains(&path) {
                        true => names(&path, sources[&content.digest].clone()).await?,
                        false => BTreeSet::new(),
                    };
                    files.push(PackedFile { path, content, images });
                }
            }
        }
        let parts = needs.parts(&files)?;
        let (images, archives): (Vec<_>, Vec<_>) =
            Error::gather(join_all(parts.iter().map(|part| self.whole_image(part))).await)?.into_iter().unzip();
        sources.extend(archives.iter().map(|item| (item.blob.digest.clone(), item.path.clone())));
        self.save_lock()?;

        let artifacts = pins.into_iter().map(|(key, files)| PackedArtifact::new(key, files)).collect();
        let (index, out) = (Index { artifacts, images, files, packages }, out.to_owned());
        blocking(move || match bundle::write(&out, &index, &sources) {
            Ok(size) => Ok((index, size)),
            Err(error) => Err(Error::failed(format!("cannot write {}: {error}", out.display()))),
        })
        .await
    }

    async fn whole_image(&self, part: &Part) -> Result<(PackedImage, Item)> {
        let pin = mutex::lock(&self.lock).pin(&part.key);
        let pinned = pin.get(MANIFEST).map(|pinned| &pinned.sha256);
        let pull = async {
            if pinned.is_none() {
                mutex::lock(&self.lock).may_change()?;
            }
            self.reader.whole_image(part, pinned).await
        };
        let (manifest, item) = pull.await.map_err(|error| error.at(format!("{} ({})", part.shown, part.key.arch)))?;
        let pinned = Pinned { sha256: manifest.digest.clone(), size: manifest.size, from: None };
        mutex::lock(&self.lock).update(&part.key, &Pin::new(), &Pin::from([(MANIFEST.to_owned(), pinned)]));
        Ok((PackedImage { image: part.shown.clone(), arch: part.key.arch, manifest, archive: item.blob.clone() }, item))
    }

    /// Lists the bundle's images for one architecture, each with its name. The list is empty without a bundle.
    pub fn bundled_images(&self, arch: Arch) -> Vec<(String, Blob)> {
        let images = self.bundle.iter().flat_map(|bundle| &bundle.index.images).filter(|image| image.arch == arch);
        images.map(|image| (image.image.clone(), image.archive.clone())).collect()
    }

    /// Refuses a bundle that would leave a host to pull an image.
    pub fn check_bundled(&self, needs: &ImageNeeds<'_>) -> Result<()> {
        let Some(bundle) = &self.bundle else {
            return Ok(());
        };
        let fault = |part: Part| {
            let (name, arch) = (&part.shown, part.key.arch);
            let pin = mutex::lock(&self.lock).pin(&part.key);
            match bundle.index.images.iter().find(|packed| packed.image == *name && packed.arch == arch) {
                None => Some(bundle.lacks(format!("the image {name} for {arch}"))),
                Some(packed) => (pin.get(MANIFEST).is_some_and(|pinned| pinned.blob() != packed.manifest))
                    .then(|| bundle.differs(name, "its pin in kpush.lock")),
            }
        };
        Error::all(needs.parts(&bundle.index.files)?.into_iter().filter_map(fault))
    }

    /// Looks up one of the inventory's local files in the bundle. The lock does not pin such files, so a stale bundle
    /// is detected by comparing with the local file, if that exists.
    pub(super) async fn bundled_file(&self, bundle: &Arc<Bundle>, path: &Path) -> Result<Blob> {
        let shown = path.display().to_string();
        let packed = bundle.index.files.iter().find(|file| file.path == path).ok_or_else(|| bundle.lacks(&shown))?;
        match self.reader.hash(&self.folder.join(path)).await {
            Ok(local) if local != packed.content => Err(bundle.differs(&shown, "the file of that name")),
            _ => Ok(packed.content.clone()),
        }
    }
}

async fn names(shown: &Path, path: PathBuf) -> Result<BTreeSet<String>> {
    let refusal = Error::input(format!("{} is not an image archive", shown.display()))
        .help("`images.preload` takes what `docker save` or `ctr images export` writes");
    blocking(move || image::names(&path).map_err(|_| refusal)).await
}
