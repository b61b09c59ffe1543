//! Rolling out criproxy: good releases, bad ones, a run that is killed, and the way back.

use std::fs;

use serde_json::json;

use super::deployment::{self, is_out, nodes_out};
use super::workload;
use crate::harness::criproxy_stand_in::{DIES, EXITS, HANGS};
use crate::harness::kubectl::text;
use crate::harness::release::{self, Release, recorded_version, running_digest};
use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;
use crate::harness::wait;
use crate::harness::watch::{Moment, Watch};

fn digests(site: &Site) -> Vec<String> {
    site.lab.hosts.iter().map(|host| running_digest(host, "criproxy").expect("a running criproxy")).collect()
}

pub fn an_upgrade_keeps_within_budgets(site: &Site) {
    let kubectl = site.kubectl();
    deployment::deploy(site, "shop", 3, &workload::web_server(site));
    deployment::protect(site, "shop", 2);
    let available = |moment: &Moment| moment["shop"]["status"]["availableReplicas"].as_u64().unwrap_or(0);
    let out = |moment: &Moment| moment.values().filter(|node| is_out(node)).count();

    // With two nodes draining at once, only the disruption budget keeps the replicas up.
    let mut replicas = Watch::start(&kubectl, "deployment shop", 1);
    let mut nodes = Watch::start(&kubectl, "nodes", site.lab.hosts.len());
    let release = Release::criproxy(site);
    site.kpush(&release.upgrade()).exits(0);
    assert_eq!(nodes_out(site), [""; 0]);

    let fewest = replicas.until(|moment| available(moment) == 3).iter().map(available).min();
    assert_eq!(fewest, Some(2), "the fewest available replicas");
    let moments = nodes.until(|moment| out(moment) == 0);
    assert_eq!(moments.iter().map(out).max(), Some(2), "the most nodes out at once");
    let canary_is_out = |moment: &&Moment| moment.get("w1").is_some_and(is_out);
    assert_eq!(moments.iter().filter(canary_is_out).map(out).max(), Some(1), "the canary goes alone");
    release.assert_rolled_out(site, &site.lab.hosts);
    deployment::clear(site);
}

pub fn bad_releases_stop_at_the_canary(site: &Site) {
    let (version, programs) = (recorded_version(site, "criproxy"), digests(site));
    // Only the release that never answers runs into the time limit.
    for (fault, limit, evidence) in [(EXITS, "3m", EXITS), (HANGS, "25s", "got no answer"), (DIES, "3m", DIES)] {
        site.inventory.set("rollout.gate_timeout", &format!("{limit:?}"));
        let (inventory, before) = (site.inventory.text(), Snapshot::take(&site.lab));
        site.kpush(&Release::bad_criproxy(site, fault).upgrade()).exits(1).says(&[
            evidence,
            "w1 is back on what it had before",
            &format!("criproxy {version} runs on m1, w1, w2, w3"),
        ]);

        assert_eq!(site.inventory.text(), inventory, "after {fault}");
        let changes = before.visible_changes(&site.lab);
        assert!(changes.contains("w1 unit criproxy"), "{fault} was never started: {changes:#?}");
        assert!(changes.iter().all(|change| change.starts_with("w1 ")), "{fault} went further: {changes:#?}");
        assert_eq!(digests(site), programs, "after {fault}");
        assert_eq!(nodes_out(site), [""; 0], "after {fault}");
        assert_eq!(recorded_version(site, "criproxy"), version, "after {fault}");
    }
    site.inventory.hasten_rollouts();
    site.assert_converged("");
    deployment::bare_pod(site, "afterwards", &deployment::pinned(site, "w1"));
    assert_eq!(site.kubectl().attempt("exec afterwards -- hostname").text(), "afterwards");
    deployment::clear(site);
}

/// Each run is held at the point where it is to be killed, so that no timing decides the test.
pub fn a_killed_rollout_is_shown_and_finished(site: &Site) {
    let (kubectl, old, release) = (site.kubectl(), recorded_version(site, "criproxy"), Release::criproxy(site));
    site.inventory.set("pools.web.max_unavailable", "1");

    // In the drain of w2, which cannot end while a pod there has a finalizer.
    let pods = deployment::deploy(site, "slow", 1, &deployment::pinned(site, "w2"));
    let pod = format!("pod {}", text(&pods[0], "/metadata/name"));
    let set_finalizers = |list| {
        let patch = json!({ "metadata": { "finalizers": list } });
        kubectl.attempt(&format!("patch {pod} --type=merge --patch {patch}")).exits(0);
    };
    set_finalizers(json!(["kpush.test/hold"]));
    let mut run = site.kpush_in_background(&release.upgrade());
    wait::until("w2 is being drained", || {
        run.assert_running();
        kubectl.get(&pod)?["metadata"].get("deletionTimestamp").map(drop).ok_or("its pod is not evicted".to_owned())
    });
    run.kill();
    assert_eq!(nodes_out(site), ["w2"]);

    let status = site.kpush("status --json").exits(4).json();
    assert_eq!(status["rollouts"], json!({ "criproxy": { &old: ["m1", "w2", "w3"], &release.version: ["w1"] } }));
    let printed = site.kpush("status").exits(4);
    for part in ["criproxy is part done", &format!("criproxy {} runs on w1\n", release.version), "Ready,cordoned"] {
        assert!(printed.stdout.contains(part), "expected {part:?} from {printed}");
    }
    set_finalizers(json!(null));

    // In the gate of w2, after the swap.
    site.inventory.set("rollout.hold", r#""1h""#);
    let mut run = site.kpush_in_background(&release.upgrade());
    wait::until("w2 runs the new release", || {
        run.assert_running();
        release.runs_on(site.lab.host("w2")).then_some(()).ok_or("the old one".to_owned())
    });
    run.kill();
    assert_eq!(nodes_out(site), ["w2"]);

    site.inventory.hasten_rollouts();
    site.inventory.set("pools.web.max_unavailable", "2");
    let canary = site.lab.host("w1").property("criproxy", "InvocationID");
    site.kpush(&release.upgrade()).exits(0);
    assert_eq!(nodes_out(site), [""; 0]);
    assert_eq!(site.lab.host("w1").property("criproxy", "InvocationID"), canary, "w1 had a second turn");
    release.assert_rolled_out(site, &site.lab.hosts);
    deployment::clear(site);
}

pub fn no_drain_leaves_pods_and_a_rollback_needs_no_source(site: &Site) {
    deployment::bare_pod(site, "stayer", &deployment::pinned(site, "w1"));
    let containers =
        || site.lab.host("w1").sh("docker ps --quiet --no-trunc --filter label=io.kubernetes.pod.name=stayer");
    let before = containers();
    assert_eq!(before.lines().count(), 2, "a sandbox and a web server: {before}");

    let (version, programs) = (recorded_version(site, "criproxy"), digests(site));
    let (entry, release) = (site.inventory.string("artifacts.criproxy"), Release::criproxy(site));
    site.kpush(&format!("{} --limit w1,w2 --no-drain", release.upgrade())).exits(0);
    let upgraded: Vec<_> = site.lab.hosts.iter().filter(|host| release.runs_on(host)).map(|host| &host.name).collect();
    assert_eq!(upgraded, ["w1", "w2"]);
    assert_eq!(containers(), before);
    assert_eq!(site.kubectl().attempt("exec stayer -- hostname").text(), "stayer");
    deployment::clear(site);

    fs::remove_dir_all(release::folder(site, "criproxy", &version)).expect("the old release");
    fs::remove_dir_all(site.home.join(".cache/kpush")).expect("kpush's cache");
    site.kpush("rollback criproxy --yes").exits(0);
    assert_eq!(digests(site), programs);
    assert_eq!(nodes_out(site), [""; 0]);
    assert_eq!(site.inventory.string("artifacts.criproxy"), entry);
    assert_eq!(recorded_version(site, "criproxy"), version);
    site.assert_converged("");
}
