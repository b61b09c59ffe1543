//! Pulls an image's layers from a registry into the cache.
//!
//! Everything is verified back to the first manifest's digest, which is what the lock pins. Only
//! a registry on loopback is spoken to in plain HTTP.

use std::path::Path;

use futures::{StreamExt, TryStreamExt, future, stream};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::{StatusCode, Url};
use secrecy::ExposeSecret as _;
use x509_parser::pem::Pem;

use super::credentials;
use super::manifest::{self, Descriptor, Document, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Platform};
use crate::artifact::blocking;
use crate::artifact::cache::Item;
use crate::artifact::download::{self, Downloader, Failure, Timeouts};
use crate::artifact::part::Part;
use crate::error::{Error, Result};
use crate::inventory::Access;
use crate::names::{Blob, Digest};

const LAYERS_AT_ONCE: usize = 3;
const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
const MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

struct Pull<'a> {
    part: &'a Part,
    reference: &'a Reference,
    downloader: &'a Downloader,
    client: Client,
    auth: RegistryAuth,
    /// Whether `auth` is the inventory's, and not Docker's.
    from_inventory: bool,
}

/// An image that was pulled for one architecture.
pub struct Pulled {
    /// The document that the image's name points at: its manifest, or an index of several architectures.
    pub named: Blob,
    pub manifest: Vec<u8>,
    pub config: Item,
    /// The image's layers, lowest first.
    pub layers: Vec<Item>,
}

/// Pulls the image for the part's architecture. If a digest is `pinned`, that is pulled, wherever the tag points now.
pub async fn pull(
    part: &Part,
    reference: &Reference,
    pinned: Option<&Digest>,
    access: &Access,
    docker_config: Option<&Path>,
    downloader: &Downloader,
) -> Result<Pulled> {
    let pull = Pull::open(part, reference, access, docker_config, downloader).await?;
    let written = reference.digest().map(str::parse::<Digest>).transpose();
    let written = written.map_err(Error::input)?;
    let document = pull.document(pinned.or(written.as_ref())).await?;
    let named = Blob { digest: Digest::of(&document), size: document.len() as u64 };
    let (manifest, config, layers) = pull.image(document).await?;
    let layers: Vec<_> = layers.iter().map(|layer| pull.layer(layer)).collect();
    let layers = stream::iter(layers).buffered(LAYERS_AT_ONCE);
    Ok(Pulled { named, manifest, config, layers: layers.try_collect().await? })
}

/// Pulls a Helm chart, and returns its manifest's digest and its archive.
pub async fn pull_chart(
    part: &Part,
    reference: &Reference,
    pinned: Option<&Digest>,
    access: &Access,
    docker_config: Option<&Path>,
    downloader: &Downloader,
) -> Result<(Digest, Item)> {
    let pull = Pull::open(part, reference, access, docker_config, downloader).await?;
    let document = pull.document(pinned).await?;
    let layers = match manifest::parse(part, &document)? {
        Document::Image { layers, .. } => layers,
        Document::Index { .. } => Vec::new(),
    };
    let Some(chart) = layers.iter().find(|layer| layer.media_type == CHART_LAYER) else {
        return Err(Error::input(format!("{} is not a Helm chart", part.shown)));
    };
    Ok((Digest::of(&document), pull.blob("layer", chart).await?))
}

fn is_loopback(registry: &str) -> bool {
    Url::parse(&format!("http://{registry}")).is_ok_and(|url| download::is_loopback(&url))
}

async fn client(registry: &str, authority: Option<String>, timeouts: Timeouts) -> Result<Client> {
    let certificates = authority.iter().flat_map(|text| Pem::iter_from_buffer(text.as_bytes()).flatten());
    let mut config = ClientConfig {
        extra_root_certificates: certificates
            .map(|pem| Certificate { encoding: CertificateEncoding::Der, data: pem.contents })
            .collect(),
        connect_timeout: Some(timeouts.connect),
        read_timeout: Some(timeouts.read),
        user_agent: download::USER_AGENT,
        ..ClientConfig::default()
    };
    if is_loopback(registry) {
        config.protocol = ClientProtocol::Http;
        // A registry on loopback must bypass the environment's proxy. The client ignores that proxy only when given
        // another, so it gets one from which every address is exempt.
        config.http_proxy = Some(format!("http://{registry}"));
        config.no_proxy = Some("*,0.0.0.0/0,::/0".to_owned());
    }
    let failed = |error| Error::failed(format!("cannot set up HTTP: {}", download::cause(&error)));
    blocking(move || Client::try_from(config).map_err(failed)).await
}

impl<'a> Pull<'a> {
    async fn open(
        part: &'a Part,
        reference: &'a Reference,
        access: &Access,
        docker_config: Option<&Path>,
        downloader: &'a Downloader,
    ) -> Result<Self> {
        let authority = access.authorities.get(reference.registry()).cloned().transpose()?;
        let login = match access.logins.get(reference.registry()) {
            Some(login) => Some(login.get().await?),
            None => None,
        };
        let pull = Self {
            part,
            reference,
            downloader,
            client: client(reference.resolve_registry(), authority, downloader.timeouts).await?,
            from_inventory: login.is_some(),
            auth: match login {
                Some(login) => RegistryAuth::Basic(login.user, login.password.expose_secret().to_owned()),
                None => credentials::find(docker_config, reference.registry()).await?,
            },
        };
        pull.sign_in().await.map(|()| pull)
    }

    async fn sign_in(&self) -> Result<()> {
        let attempt = || async move {
            let token = (self.client).auth(self.reference, &self.auth, RegistryOperation::Pull);
            token.await.map(drop).map_err(|error| self.failure(error))
        };
        self.downloader.retry(&self.part.shown, attempt).await
    }

    async fn document(&self, digest: Option<&Digest>) -> Result<Vec<u8>> {
        let reference = &match digest {
            Some(digest) => self.reference.clone_with_digest(format!("sha256:{digest}")),
            None => self.reference.clone(),
        };
        let attempt = || async move {
            let pulled = (self.client).pull_manifest_raw(reference, &self.auth, &MEDIA_TYPES);
            pulled.await.map_err(|error| self.failure(error))
        };
        let (bytes, _) = self.downloader.retry(&self.part.shown, attempt).await?;
        let seen = Digest::of(&bytes);
        manifest::verify(self.part, "a manifest", digest.unwrap_or(&seen), &seen)?;
        Ok(bytes.to_vec())
    }

    /// Follows indexes down to the manifest, configuration and layers for the part's architecture.
    async fn image(&self, mut document: Vec<u8>) -> Result<(Vec<u8>, Item, Vec<Descriptor>)> {
        let arch = self.part.key.arch;
        for _ in 0..=MAX_INDEX_DEPTH {
            match manifest::parse(self.part, &document)? {
                Document::Image { config, layers } => {
                    let config = self.blob("configuration", &config).await?;
                    let platform = self.platform(&config).await?;
                    if !platform.suits(arch) {
                        return Err(manifest::wrong_platform(self.part, [platform]));
                    }
                    return Ok((document, config, layers));
                }
                Document::Index { manifests } => {
                    let suits = |platform: &Platform| platform.suits(arch);
                    let entry = (manifests.iter())
                        .find(|entry| entry.platform.as_ref().is_some_and(suits))
                        .or_else(|| manifests.iter().find(|entry| entry.platform.is_none()));
                    let Some(entry) = entry else {
                        let seen = manifests.into_iter().filter_map(|entry| entry.platform);
                        return Err(manifest::wrong_platform(self.part, seen));
                    };
                    document = self.document(Some(&entry.digest)).await?;
                }
            }
        }
        Err(manifest::malformed(self.part, "its indexes nest too deeply"))
    }

    async fn platform(&self, item: &Item) -> Result<Platform> {
        if item.blob.size > MAX_DOCUMENT_BYTES {
            return Err(manifest::malformed(self.part, "its configuration is too long"));
        }
        let bytes = tokio::fs::read(&item.path).await;
        manifest::parse(self.part, &bytes.map_err(|e| manifest::malformed(self.part, e))?)
    }

    async fn layer(&self, layer: &Descriptor) -> Result<Item> {
        self.downloader.keep(self.blob("layer", layer).await?).await
    }

    async fn blob(&self, kind: &str, blob: &Descriptor) -> Result<Item> {
        if let Some(item) = self.downloader.cached(&blob.digest).await? {
            return Ok(item);
        }
        let title = &format!("{} {kind} {}", self.part.title(), blob.digest.short());
        let digest = &format!("sha256:{}", blob.digest);
        let attempt = || async move {
            // The blob is requested from the registry by its digest. A descriptor's own `urls` are ignored, since they
            // could lead anywhere.
            let body = self.client.pull_blob_stream(self.reference, digest.as_str());
            let body = body.await.map_err(|error| self.failure(error))?.stream;
            // After a digest mismatch the client yields errors forever. The stream is ended at the first one, and
            // `verify` below reports the mismatch in more detail.
            let body = body.scan((), |(), piece| {
                future::ready(match piece {
                    Ok(piece) => Some(Ok(piece)),
                    Err(error) => (error.get_ref().and_then(|inner| inner.downcast_ref()))
                        .map(|request| Err(Failure::of_request(&self.part.shown, request))),
                })
            });
            self.downloader.receive(title, Some(blob.size), body).await
        };
        let item = self.downloader.retry(&self.part.shown, attempt).await?;
        manifest::verify(self.part, &format!("a {kind}"), &blob.digest, &item.blob.digest)?;
        Ok(item)
    }

    /// Turns the client's error into one that is safe to show. Its own messages quote URLs, which after a redirect may
    /// carry a signature that grants access.
    fn failure(&self, error: OciDistributionError) -> Failure {
        let shown = &self.part.shown;
        let refused = || {
            let registry = self.reference.registry();
            let error = Error::failed(format!("{registry} refused access to {shown}"));
            if self.from_inventory {
                return error.help("check the image's name, and the `user` and `password` under [images.registries]");
            }
            let sent = match self.auth {
                RegistryAuth::Anonymous => "Docker's configuration has no credentials for it",
                _ => "kpush sent the credentials from Docker's configuration",
            };
            error.evidence(sent).help(format!("check the image's name, or run `docker login {registry}`"))
        };
        Failure::Final(match error {
            OciDistributionError::RequestError(error) => return Failure::of_request(shown, &error),
            OciDistributionError::ServerError { code, .. } => {
                let status = StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_REQUEST);
                return Failure::of_status(shown, status);
            }
            OciDistributionError::AuthenticationFailure(_) | OciDistributionError::UnauthorizedError { .. } => {
                refused()
            }
            OciDistributionError::RegistryError { envelope, .. } => {
                let has = |code| envelope.errors.iter().any(|error| error.code == code);
                if has(OciErrorCode::Denied) {
                    return refused().into();
                }
                if has(OciErrorCode::Toomanyrequests) {
                    return Failure::Limited(None);
                }
                let said = envelope.errors.iter().map(|error| error.message.as_str());
                Error::failed(format!("cannot pull {shown}"))
                    .evidence(format!("the registry says: {}", Vec::from_iter(said).join("; ")))
                    .help("check the image's name and tag")
            }
            other => Error::failed(format!("cannot pull {shown}: {}", download::cause(&other))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_loopback_registries_get_plain_http() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "[::1]:5000"] {
            assert!(is_loopback(registry), "{registry}");
        }
        for registry in ["localhost.example", "127.0.0.1.example:5000", "198.51.100.1:5000"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
