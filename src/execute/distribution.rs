//! Chooses how each artifact reaches a host's store. A public artifact is uploaded from this machine once, and hosts
//! pass it on. A failed transfer between hosts never fails the run: it falls back to a direct upload.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use futures::future::join_all;
use tokio::sync::{Mutex, Notify, OnceCell, Semaphore};

use crate::error::{Error, Result};
use crate::event::Events;
use crate::host::Transfers;
use crate::host::fleet::{Offer, Pulled};
use crate::names::{Blob, Digest, HostName};
use crate::plan::Plan;

/// The TCP port on which a host shares its store with the run's other hosts.
const PORT: u16 = 11260;
/// How many uploads run at once: enough to fill an uplink, and no more, as each holds some megabytes of buffers.
const UPLOADS: usize = 8;
/// How many peers one host serves at once. A few are enough, since each of them soon serves others.
const SLOTS: usize = 2;
/// After this many sources have failed a receiver, it gets direct uploads. So does every host once this many sources
/// have failed and none has delivered, since the network is then the likely fault.
const MAX_FAILURES: usize = 2;

enum Route<'a> {
    /// An upload outside the sharing: this host waits for no peer, and no peer waits for it.
    Direct,
    /// The upload of the first copy, which other hosts wait for and then pull from this one.
    Seed,
    From(&'a HostName),
}

#[derive(Default)]
struct State<'a> {
    /// For each artifact, the hosts that have it, in the order in which they got it.
    holders: BTreeMap<&'a Digest, Vec<&'a HostName>>,
    /// The artifacts whose first copy is being uploaded now.
    seeding: BTreeSet<&'a Digest>,
    /// How many peers each source is serving now.
    load: BTreeMap<&'a HostName, usize>,
    /// The sources that have delivered at least once.
    proven: BTreeSet<&'a HostName>,
    /// The sources that have only ever failed, and so are not asked again.
    failed_sources: BTreeSet<&'a HostName>,
    /// For each receiver, the sources that have failed it.
    failed: BTreeMap<&'a HostName, Vec<&'a HostName>>,
    /// The hosts that cannot pull at all, such as those without curl.
    unable: BTreeSet<&'a HostName>,
}

impl<'a> State<'a> {
    /// The route by which `host` should get the artifact, or None while it must wait for a source to be free.
    fn choose(&mut self, host: &HostName, digest: &'a Digest) -> Option<Route<'a>> {
        let failed = self.failed.get(host).map_or(&[][..], Vec::as_slice);
        let hopeless = self.proven.is_empty() && self.failed_sources.len() >= MAX_FAILURES;
        if hopeless || failed.len() >= MAX_FAILURES || self.unable.contains(host) {
            return Some(Route::Direct);
        }
        let holders = self.holders.get(digest).into_iter().flatten().copied();
        let mut usable =
            holders.filter(|holder| !self.failed_sources.contains(holder) && !failed.contains(holder)).peekable();
        if usable.peek().is_none() {
            return self.seeding.insert(digest).then_some(Route::Seed);
        }
        // Take the earliest holder that has a free slot, so that few hosts need to open a socket.
        let source = usable.find(|holder| self.load.get(holder).is_none_or(|load| *load < SLOTS))?;
        *self.load.entry(source).or_default() += 1;
        Some(Route::From(source))
    }
}

/// The artifact transfers of one run: which hosts have what, and which are serving their peers.
pub struct Distribution<'a, F> {
    fleet: &'a F,
    plan: &'a Plan,
    events: &'a Events,
    peers: BTreeSet<IpAddr>,
    digests: BTreeSet<Digest>,
    state: RefCell<State<'a>>,
    changed: Notify,
    finished: Notify,
    uploads: Semaphore,
    /// For each artifact, the queue of hosts that wait for a route to it, so that a change wakes only the first.
    queues: BTreeMap<&'a Digest, Mutex<()>>,
    /// For each host, the outcome of opening its socket, once that has been tried.
    shares: BTreeMap<&'a HostName, OnceCell<Result<()>>>,
}

impl<'a, F: Transfers> Distribution<'a, F> {
    pub fn new(fleet: &'a F, plan: &'a Plan, events: &'a Events) -> Self {
        let shared = &plan.sharing.holders;
        let holders = shared.iter().map(|(digest, holders)| (digest, holders.iter().collect())).collect();
        Self {
            fleet,
            plan,
            events,
            peers: plan.sharing.addresses.values().copied().collect(),
            digests: shared.keys().cloned().collect(),
            state: RefCell::new(State { holders, ..State::default() }),
            changed: Notify::new(),
            finished: Notify::new(),
            uploads: Semaphore::new(UPLOADS),
            queues: shared.keys().map(|digest| (digest, Mutex::default())).collect(),
            shares: plan.sharing.addresses.keys().map(|host| (host, OnceCell::new())).collect(),
        }
    }

    /// Puts an artifact into the host's store, from a peer or by uploading `file`. `progress` is told how many of the
    /// artifact's bytes the host has.
    pub async fn stage(
        &self,
        host: &HostName,
        blob: &Blob,
        file: &Path,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<()> {
        let upload = async || {
            let _slot = self.uploads.acquire().await;
            self.heed_interrupt()?;
            self.fleet.stage(self.plan.id_of(host)?, file, blob, progress).await
        };
        let known = self.shares.get_key_value(host).zip(self.queues.get_key_value(&blob.digest));
        let Some(((&host, _), (&digest, queue))) = known else {
            return upload().await;
        };
        let outcome = loop {
            match self.route(host, digest, queue).await? {
                Route::Direct => break upload().await,
                Route::Seed => {
                    // Open the socket first: on a host with only one shell, that could later queue behind a long upload.
                    let _ = self.open(host).await;
                    let outcome = upload().await;
                    self.update(|state| state.seeding.remove(digest));
                    break outcome;
                }
                Route::From(source) if self.pull(host, source, blob).await => {
                    progress(blob.size);
                    break Ok(());
                }
                Route::From(_) => {}
            }
        };
        outcome.inspect(|()| self.update(|state| state.holders.entry(digest).or_default().push(host)))
    }

    /// Says that no host will ask for another artifact.
    pub fn finish(&self) {
        self.finished.notify_one();
    }

    /// Waits for `finish`, and then closes every socket that was opened. A failure is ignored, since a host closes its
    /// own socket when the run's lease ends.
    pub async fn close_when_finished(&self) {
        self.finished.notified().await;
        let open = self.shares.iter().filter(|(_, share)| matches!(share.get(), Some(Ok(()))));
        join_all(open.map(async |(host, _)| self.fleet.share(self.plan.id_of(host)?, None).await)).await;
    }

    fn update<T>(&self, change: impl FnOnce(&mut State<'a>) -> T) -> T {
        self.changed.notify_waiters();
        change(&mut self.state.borrow_mut())
    }

    fn heed_interrupt(&self) -> Result<()> {
        if self.events.interrupt.is_requested() { Err(Error::failed("interrupted")) } else { Ok(()) }
    }

    async fn route(&self, host: &HostName, digest: &'a Digest, queue: &Mutex<()>) -> Result<Route<'a>> {
        let _first = queue.lock().await;
        loop {
            self.heed_interrupt()?;
            let route = self.state.borrow_mut().choose(host, digest);
            match route {
                Some(route) => return Ok(route),
                None => self.changed.notified().await,
            }
        }
    }

    fn socket(&self, host: &HostName) -> SocketAddr {
        SocketAddr::new(self.plan.sharing.addresses[host], PORT)
    }

    async fn open(&self, host: &HostName) -> Result<()> {
        let offer = Offer { address: self.socket(host), peers: &self.peers, digests: &self.digests };
        let open = async || self.fleet.share(self.plan.id_of(host)?, Some(&offer)).await;
        self.shares[host].get_or_init(open).await.clone()
    }

    /// Has `host` pull the artifact from `source`, and notes how that went. Returns whether the host has it now.
    async fn pull(&self, host: &'a HostName, source: &'a HostName, blob: &Blob) -> bool {
        let pulled = match self.open(source).await {
            Ok(()) => {
                let own = self.socket(host).ip();
                async { self.fleet.pull(self.plan.id_of(host)?, own, self.socket(source), blob).await }.await
            }
            Err(error) => Ok(Pulled::Failed(format!("its socket did not open: {}", error.evidence.join("; ")))),
        };
        self.update(|state| {
            *state.load.entry(source).or_default() -= 1;
            match &pulled {
                Ok(Pulled::Whole) => {
                    state.proven.insert(source);
                    state.failed_sources.remove(source);
                }
                Ok(Pulled::Failed(why)) => {
                    state.failed.entry(host).or_default().push(source);
                    if !state.proven.contains(source) && state.failed_sources.insert(source) {
                        let socket = self.socket(source);
                        self.events.warn(format!(
                            "{host} got no artifact from {source} at {socket}, so more is uploaded: {why}"
                        ));
                    }
                }
                // The fault is the receiver's own. It gets a direct upload next, which reports any real error.
                Ok(Pulled::Unable) | Err(_) => drop(state.unable.insert(host)),
            }
        });
        matches!(pulled, Ok(Pulled::Whole))
    }
}
