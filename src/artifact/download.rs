//! Streams downloads into the cache's staging folder, with progress, time limits and retries.
//!
//! Every wait has a time limit, and no message holds a URL's password or query. Plain HTTP is allowed only on loopback
//! or when the file's digest is already known. A login is sent only to the server that it is for.

use std::io::{self, Read};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt};
use reqwest::header::{LOCATION, RETRY_AFTER};
use reqwest::{Certificate, Client, Response, StatusCode, Url, redirect};
use secrecy::ExposeSecret as _;
use tokio::sync::{OnceCell, mpsc};

use super::archive::MAX_BYTES;
use super::blocking;
use super::cache::{Cache, Item};
use super::part::public;
use crate::error::{Error, Result};
use crate::event::{Event, Events};
use crate::inventory::{Access, Credentials, LazyLogin};
use crate::names::Digest;
use crate::timeline::Spent;

pub const USER_AGENT: &str = concat!("kpush/", env!("CARGO_PKG_VERSION"));
const ATTEMPTS: u32 = 3;
const LONGEST_WAIT: Duration = Duration::from_mins(1);
const MAX_REDIRECTS: usize = 10;
const MAX_TEXT_BYTES: usize = 1 << 20;
const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub connect: Duration,
    /// How long a connection may go without delivering any data.
    pub read: Duration,
    /// The wait before the second attempt. The third waits twice as long.
    pub retry_delay: Duration,
}

impl Timeouts {
    pub const DEFAULT: Self =
        Self { connect: Duration::from_secs(15), read: Duration::from_secs(30), retry_delay: Duration::from_secs(1) };
}

/// Whether the inventory or the lock gives the digest that a download must have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpectedDigest {
    Known,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct RequestPolicy<'a> {
    pub digest: ExpectedDigest,
    /// The server's login. If it could not be read, the error is kept here, and fails only a request that needs the
    /// login.
    pub login: Option<&'a LazyLogin>,
    /// PEM certificates to trust besides the system's, for this download and wherever it redirects.
    pub authority: Option<&'a Result<String>>,
}

impl<'a> RequestPolicy<'a> {
    /// Looks up the login and the certificate authority that `access` has for `server`.
    pub fn of(access: &'a Access, server: Option<&(String, String)>, digest: ExpectedDigest) -> Self {
        let login = server.and_then(|server| access.downloads.get(server));
        Self { digest, login, authority: server.and_then(|server| access.download_authorities.get(server)) }
    }

    /// Refuses plain HTTP over a network when no digest is known, since anyone on the way could replace the content.
    /// `url` is either `first` or an address that `first` redirects to.
    pub fn allow(&self, first: &Url, url: &Url) -> Result<()> {
        if url.scheme() == "https" || is_loopback(url) || self.digest == ExpectedDigest::Known {
            return Ok(());
        }
        let shown = public(first.as_str());
        let how = if url == first { "is" } else { "redirects to" };
        Err(Error::input(format!("{shown} {how} plain HTTP, and has no `sha256` and no pin in kpush.lock"))
            .evidence(format!("anyone on the way to {} could replace it", url.host_str().unwrap_or_default()))
            .help("use https://, give the `sha256` if the source is one file, or name a local copy with `path`"))
    }
}

/// Why an attempt failed.
pub enum Failure {
    /// The connection broke, or the server or a gateway had a passing fault, so another attempt is worthwhile.
    Broken(String),
    /// The server's rate limit is reached. It may have said how long to wait.
    Limited(Option<Duration>),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Failure {
    pub fn of_request(shown: &str, error: &reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::Broken("timed out".to_owned())
        } else if let Some(help) = advice_on_certificate(&cause(error)) {
            Error::failed(format!("cannot download {shown}: {}", cause(error))).help(help).into()
        } else if error.is_redirect() || error.is_builder() {
            Error::failed(format!("cannot download {shown}: {}", cause(error))).into()
        } else {
            Self::Broken(cause(error))
        }
    }

    fn of_response(shown: &str, response: &Response) -> Self {
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        match Self::of_status(shown, response.status()) {
            Self::Limited(_) => Self::Limited(seconds.map(Duration::from_secs)),
            failure => failure,
        }
    }

    pub fn of_status(shown: &str, status: StatusCode) -> Self {
        let help = match status.as_u16() {
            429 => return Self::Limited(None),
            500 | 502..=504 => return Self::Broken(format!("HTTP {status}")),
            401 | 403 => "check the credentials",
            404 => "check the version and the address",
            _ => "try again later, or name another source under [artifacts]",
        };
        let error = Error::failed(format!("cannot download {shown}: HTTP {status}"));
        error.help(help).into()
    }
}

/// Returns advice if `cause` says that the server's certificate was refused. Such a failure is not worth retrying.
fn advice_on_certificate(cause: &str) -> Option<&'static str> {
    let reason = cause.strip_prefix("invalid peer certificate")?;
    Some(if reason.contains("CaUsedAsEndEntity") {
        "the server shows an authority's certificate as its own; give it one with CA:FALSE, and name its signer as `ca`"
    } else if reason.contains("UnknownIssuer") {
        "name the server's authority as `ca`, beside its URL or under [images.registries]"
    } else {
        "check the server's certificate, the name in the address, and this machine's clock"
    })
}

/// Returns the innermost cause of an error. It says the most, and it leaves out the URL, which may hold secrets.
pub fn cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    text.split(" for url (").next().unwrap_or_default().to_owned()
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub struct Downloader {
    pub timeouts: Timeouts,
    cache: Arc<Cache>,
    events: Events,
    /// The HTTP clients are made on first use, because making one reads all of the system's certificates.
    proxied: OnceCell<Client>,
    direct: OnceCell<Client>,
}

impl Downloader {
    pub fn new(cache: Arc<Cache>, timeouts: Timeouts, events: Events) -> Self {
        Self { timeouts, cache, events, proxied: OnceCell::new(), direct: OnceCell::new() }
    }

    pub async fn cached(&self, digest: &Digest) -> Result<Option<Item>> {
        let (cache, digest) = (self.cache.clone(), digest.clone());
        blocking(move || Ok(cache.get(&digest))).await
    }

    pub async fn keep(&self, item: Item) -> Result<Item> {
        let cache = self.cache.clone();
        blocking(move || cache.keep(&item)).await
    }

    /// Downloads `url` to a temporary file in the cache. The caller must verify it before keeping it.
    pub async fn file(&self, url: &Url, policy: RequestPolicy<'_>, title: &str) -> Result<Item> {
        let shown = &public(url.as_str());
        self.retry(shown, || async move {
            let response = self.get(url, policy, shown).await?;
            let total = response.content_length();
            let body = response.bytes_stream();
            let body = body.map(|piece| piece.map_err(|e| Failure::of_request(shown, &e)));
            self.receive(title, total, body).await
        })
        .await
    }

    pub async fn text(&self, url: &Url, policy: RequestPolicy<'_>) -> Result<String> {
        let shown = &public(url.as_str());
        self.retry(shown, || async move {
            let (mut response, mut text) = (self.get(url, policy, shown).await?, Vec::new());
            let broken = |error| Failure::of_request(shown, &error);
            while let Some(piece) = response.chunk().await.map_err(broken)? {
                text.extend_from_slice(&piece);
                if text.len() > MAX_TEXT_BYTES {
                    return Err(Error::failed(format!("{shown} is too long for a checksum")).into());
                }
            }
            Ok(String::from_utf8_lossy(&text).into_owned())
        })
        .await
    }

    pub async fn retry<T, F>(&self, shown: &str, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut made = 0;
        loop {
            made += 1;
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Broken(reason)) if made == ATTEMPTS => {
                    return Err(Error::failed(format!("cannot download {shown}"))
                        .evidence(format!("last of {ATTEMPTS} attempts: {reason}"))
                        .help("check the network and HTTPS_PROXY, or name another source under [artifacts]"));
                }
                Err(Failure::Limited(wait)) if made == ATTEMPTS || wait > Some(LONGEST_WAIT) => {
                    let when =
                        wait.map_or("later".to_owned(), |wait| format!("in {}", humantime::format_duration(wait)));
                    return Err(Error::failed(format!("cannot download {shown}: the server's rate limit is reached"))
                        .help(format!("try again {when}, log in for a higher limit, or use a mirror")));
                }
                Err(Failure::Limited(Some(wait))) => tokio::time::sleep(wait).await,
                Err(Failure::Broken(_) | Failure::Limited(None)) => {
                    tokio::time::sleep(self.timeouts.retry_delay * made).await
                }
            }
        }
    }

    /// Writes `body` to a temporary file in the cache, and reports progress. Hashing and writing happen on a blocking
    /// thread.
    pub async fn receive(
        &self,
        title: &str,
        total: Option<u64>,
        body: impl Stream<Item = Result<Bytes, Failure>>,
    ) -> Result<Item, Failure> {
        self.events.timeline.begin("fetching artifacts", Spent::Transfer);
        let report = |done, total| {
            self.events.send(Event::Transfer { host: None, what: title.to_owned(), done, total });
        };
        let (sender, pieces) = mpsc::channel(16);
        let cache = self.cache.clone();
        let writing = blocking(move || {
            let staged = cache.stage(Incoming(pieces, Bytes::new()))?;
            staged.map_err(|error| Error::failed(error.to_string()))
        });
        let reading = async move {
            let (mut body, mut done, mut reported) = (pin!(body), 0, Instant::now());
            report(0, total);
            while let Some(piece) = body.next().await {
                let piece = piece?;
                done += piece.len() as u64;
                if done > MAX_BYTES {
                    let message = format!("the download is over {} GiB", MAX_BYTES >> 30);
                    return Err(Failure::Final(Error::failed(message)));
                }
                if sender.send(piece).await.is_err() {
                    // The writer has failed, and will say why.
                    break;
                }
                if reported.elapsed() >= REPORT_EVERY && Some(done) != total {
                    report(done, total);
                    reported = Instant::now();
                }
            }
            Ok(())
        };
        let (item, read) = tokio::join!(writing, reading);
        read?;
        let item = item?;
        report(item.blob.size, Some(item.blob.size));
        Ok(item)
    }

    /// Sends a GET request. Redirects are followed here and not by the client, because the rule on plain HTTP, the
    /// login and the proxy must be decided again for each address.
    async fn get(&self, first: &Url, policy: RequestPolicy<'_>, shown: &str) -> Result<Response, Failure> {
        let refuse = |why: &str| Failure::Final(Error::failed(format!("cannot download {shown}: {why}")));
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            policy.allow(first, &url)?;
            let mut request = self.client(&url, policy.authority.cloned().transpose()?).await?.get(url.clone());
            if let Some(login) = policy.login.filter(|_| url.origin() == first.origin()) {
                let Credentials { user, password } = login.get().await?;
                request = request.basic_auth(user, Some(password.expose_secret()));
            }
            let response = request.send().await.map_err(|error| Failure::of_request(shown, &error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(str::from_utf8(location.as_bytes()).ok()?).ok()) {
                Some(next) if url.scheme() == "https" && next.scheme() != "https" => {
                    return Err(refuse("it redirects from HTTPS to plain HTTP"));
                }
                Some(next) => url = next,
                None if response.status() == StatusCode::OK => return Ok(response),
                None => return Err(Failure::of_response(shown, &response)),
            }
        }
        Err(refuse("too many redirects"))
    }

    async fn client(&self, url: &Url, authority: Option<String>) -> Result<Client> {
        let builder = Client::builder()
            .user_agent(USER_AGENT)
            .connect_timeout(self.timeouts.connect)
            .read_timeout(self.timeouts.read)
            .redirect(redirect::Policy::none());
        // Loopback addresses bypass the proxy, which would connect to its own machine instead of this one.
        let (cell, builder) =
            if is_loopback(url) { (&self.direct, builder.no_proxy()) } else { (&self.proxied, builder) };
        let failed = |error| Error::failed(format!("cannot set up HTTP: {}", cause(&error)));
        let Some(pem) = authority else {
            return cell.get_or_try_init(|| blocking(move || builder.build().map_err(failed))).await.cloned();
        };
        let certificates = Certificate::from_pem_bundle(pem.as_bytes()).map_err(failed)?;
        blocking(move || builder.tls_certs_merge(certificates).build().map_err(failed)).await
    }
}

/// Lets a blocking thread read a download. It holds the channel of chunks, and the unread rest of the current chunk.
struct Incoming(mpsc::Receiver<Bytes>, Bytes);

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            match self.0.blocking_recv() {
                Some(piece) => self.1 = piece,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.1.len());
        self.1.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}
