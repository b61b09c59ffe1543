//! Turns `stable` or a minor version into an exact Kubernetes release, by reading upstream's release markers, such as
//! `stable.txt`.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use semver::Version;

use super::cache::{self, Cache};
use super::download::{Downloader, ExpectedDigest, RequestPolicy, Timeouts};
use crate::components::downloads::KUBERNETES_ORIGIN;
use crate::error::{Error, Result};
use crate::event::Events;
use crate::inventory::{self, Access, Source, url};
use crate::playbook::release::newest_known;

/// The time limits are short, because a marker is one line and kpush can fall back on the newest release that it knows.
const SHORT_TIMEOUTS: Timeouts =
    Timeouts { connect: Duration::from_secs(3), read: Duration::from_secs(5), retry_delay: Duration::ZERO };

/// A version as the command line gives it.
#[derive(Clone, Debug)]
pub enum Wish {
    Exact(Version),
    /// The newest release of this minor version of Kubernetes, or the newest of all for `None`.
    Newest(Option<u64>),
}

impl FromStr for Wish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.trim().trim_start_matches(['v', 'V']);
        match bare.strip_prefix("1.").and_then(|minor| minor.parse().ok()) {
            Some(minor) => Ok(Self::Newest(Some(minor))),
            None if bare.eq_ignore_ascii_case("stable") => Ok(Self::Newest(None)),
            None => inventory::parse_version(text).map(Self::Exact),
        }
    }
}

impl Wish {
    /// Returns the exact version. `source` is the source of the `kubernetes` artifact, or `None` if nothing may be
    /// downloaded.
    pub async fn resolve(self, source: Option<&Source>, access: &Access, events: &Events) -> Result<Version> {
        let minor = match self {
            Self::Exact(version) => return Ok(version),
            Self::Newest(minor) => minor,
        };
        let from_marker = match source {
            Some(source) => from_marker(minor, source, access, events).await,
            None => Err(Error::failed("a run with a bundle downloads nothing")),
        };
        from_marker.or_else(|error| {
            let Some(known) = newest_known(minor) else {
                return Err(error.help("check the minor, or name an exact release"));
            };
            events.warn(format!("{}; taking {known}, the newest that this kpush knows", error.message));
            Ok(known)
        })
    }
}

async fn from_marker(minor: Option<u64>, source: &Source, access: &Access, events: &Events) -> Result<Version> {
    let (owner, origin) = match source {
        Source::Mirror(origin) => ("kubernetes", origin.as_str()),
        _ => (Access::MIRROR, access.mirror.as_deref().unwrap_or(KUBERNETES_ORIGIN)),
    };
    let name = minor.map_or("stable.txt".to_owned(), |minor| format!("stable-1.{minor}.txt"));
    let mut marker = Url::parse(origin).map_err(|error| Error::input(format!("bad URL: {error}")))?;
    marker.set_path(&format!("{}/release/{name}", marker.path().trim_end_matches('/')));

    let cache = Arc::new(Cache::new(cache::root(|name| std::env::var_os(name))));
    let policy = RequestPolicy::of(access, Some(&(owner.to_owned(), url::server(origin))), ExpectedDigest::Unknown);
    let text = Downloader::new(cache, SHORT_TIMEOUTS, events.clone()).text(&marker, policy).await?;
    let fits = |version: &Version| version.pre.is_empty() && minor.is_none_or(|minor| version.minor == minor);
    (inventory::parse_version(&text).ok().filter(fits))
        .ok_or_else(|| Error::failed(format!("{name} on {} does not name such a release", url::server(origin))))
}
