//! What a drain may destroy, and what it must leave as the operator had it.

use super::deployment::{self, pinned};
use crate::harness::release::Release;
use crate::harness::site::Site;

pub fn no_drain_leaves_pods_running(site: &Site) {
    deployment::bare_pod(site, "stayer", &pinned(site, "w1"));
    let container = "docker ps --quiet --no-trunc --filter label=io.kubernetes.pod.name=stayer";
    let before = site.lab.host("w1").sh(container);
    assert_eq!(before.lines().count(), 2, "a sandbox and a web server: {before}");

    let release = Release::criproxy(site);
    site.kpush(&format!("{} --no-drain", release.upgrade())).exits(0);
    release.assert_rolled_out(site, &site.lab.hosts);
    assert_eq!(site.lab.host("w1").sh(container), before);
    assert_eq!(site.kubectl().attempt("exec stayer -- hostname").text(), "stayer");
    deployment::clear(site);
}
