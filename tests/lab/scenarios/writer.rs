//! A client that keeps writing through a host's balancer, and afterwards looks for all that was acknowledged.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::background::Background;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

pub struct Writer(Background);

impl Writer {
    /// Returns once the first write has been acknowledged.
    pub fn start(site: &Site, host: &Host) -> Self {
        Self::start_with(site, host, site.lab.masters().find(|master| site.inventory.lists(master)).expect("a master"))
    }

    /// The same, with this master's credential.
    pub fn start_with(site: &Site, host: &Host, master: &Host) -> Self {
        Self::start_at(
            site,
            host,
            "https://127.0.0.1:6444",
            &master.sh("cd /etc/kubernetes/pki; cat admin.crt admin.key"),
        )
    }

    /// The same at another URL than the balancer's, with a certificate and its key.
    pub fn start_at(site: &Site, host: &Host, url: &str, credential: &str) -> Self {
        site.kubectl().apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "writes" } }));
        host.write("/run/writer.pem", credential);
        let writer = Self(Background::start(host.command(3600, include_str!("writer.sh")).arg(url)));
        writer.await_next();
        writer
    }

    pub fn await_next(&self) {
        let count = || self.0.output().lines().count();
        let before = count();
        wait::until("a write is acknowledged", || (count() > before).then_some(()).ok_or(format!("{before} writes")));
    }

    /// Every master that the inventory lists must have every acknowledged write.
    pub fn finish_and_check(self, site: &Site) {
        self.finish_and_check_besides(site, &BTreeSet::new());
    }

    /// The same, but for the writes that are `saved` elsewhere.
    pub fn finish_and_check_besides(self, site: &Site, saved: &BTreeSet<String>) {
        self.finish_and_check_on(site, site.lab.masters().filter(|master| site.inventory.lists(master)), saved);
    }

    pub fn finish_and_check_on<'a>(
        self,
        site: &Site,
        masters: impl Iterator<Item = &'a Host>,
        saved: &BTreeSet<String>,
    ) {
        self.await_next();
        let acknowledged = self.0.finish();
        for master in masters {
            let stored = site.kubectl().through(master).list("configmaps -n writes").expect("the writes");
            let stored: BTreeSet<_> = stored.iter().map(|object| text(object, "/metadata/name")).collect();
            let lost: Vec<_> =
                acknowledged.lines().filter(|name| !stored.contains(name) && !saved.contains(*name)).collect();
            assert!(lost.is_empty(), "{} lacks {lost:?}", master.name);
        }
        print!("({} writes) ", acknowledged.lines().count());
    }
}
