//! `kpush history`, on a host that kpush logs in to as `ops`.

use super::lock;
use crate::harness::site::Site;

const LOG: &str = "/var/lib/kpush/history";

pub fn history_shows_who_ran_what_and_how_it_ended(site: &Site) {
    let m1 = site.lab.host("m1");
    let before = m1.sh(&format!("cat {LOG}"));
    site.kpush("up").exits(0);
    assert_eq!(m1.sh(&format!("cat {LOG}")), before);
    assert_eq!(m1.sh(&format!("stat -c %a {LOG}")), "600");

    lock::write_slow_and_then(site);
    let killed = site.kpush_in_background("up --only slow --yes");
    lock::await_marks(site);
    killed.kill();
    lock::let_go(site);
    site.kpush_exec("", "TOKEN=hunter2 false").exits(1);
    site.kpush("unlock").exits(0);
    site.kpush("kubeconfig --user dev1").exits(0);
    lock::drop_slow_and_then(site);
    assert!(!m1.sh(&format!("cat {LOG}")).contains("hunter2"));

    m1.sh(&format!("printf '{{\"began\":\"torn' >>{LOG}"));
    let history = site.kpush("history --last 5 --json").exits(0).says(&["damaged lines"]).json();
    let runs = history["runs"].as_array().expect("runs");
    let shown = runs.iter().map(|run| ["login", "result", "command"].map(|key| run[key].as_str().unwrap_or_default()));
    let expected = [
        ["ops", "unfinished", "up --only slow --yes"],
        ["ops", "failed", "exec [redacted]"],
        ["ops", "succeeded", "unlock"],
        ["ops", "succeeded", "kubeconfig --user dev1"],
        ["ops", "succeeded", "up --drop-playbook slow,then --yes"],
    ];
    assert_eq!(Vec::from_iter(shown), expected);
    site.kpush("history").exits(0).prints(&["not finished  up --only slow --yes"]);
}
