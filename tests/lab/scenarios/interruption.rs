//! Runs that are killed, interrupted, cut off or out of disk leave nothing that the next run cannot finish.

use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::lock;
use super::workload;
use crate::harness::background::Background;
use crate::harness::site::Site;
use crate::harness::wait;

const KILLS: u64 = 10;
const SEED: u64 = 2017;

/// Its gate keeps every run from ending by itself, however late a busy machine delivers the kill.
const HOLD: &str = r#"
after = ["kube-proxy"]
on = { role = "worker" }
gate = { http = "http://127.0.0.1:10248/healthz", hold = "1h" }
units = [{ name = "ssh.service" }]
"#;

/// The progress of a run with `--json`. Its last line may be half written.
fn events(run: &Background) -> Vec<Value> {
    run.errors().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Waits until about `share` of the run's steps are done, or it can get no further. Returns the last of them.
fn await_share(run: &mut Background, share: f64) -> String {
    loop {
        run.assert_running();
        let events = events(run);
        let planned =
            events.iter().find(|event| event["event"] == "begin").and_then(|begin| begin["hosts"].as_object());
        let planned = planned.map(|hosts| hosts.values().filter_map(Value::as_f64).sum::<f64>());
        let done: Vec<&Value> = events.iter().filter(|event| event["state"] == "done").collect();
        let held = events.iter().any(|event| event["playbook"] == "hold" && event["action"] == "gate");
        if held || planned.is_some_and(|planned| done.len() as f64 > planned * share) {
            let say = |step: &&Value| format!("{} {} {}", step["host"], step["action"], step["target"]);
            let last = done.last().map(say).unwrap_or_default().replace('"', "");
            return format!("{} of {} steps, after {last}", done.len(), planned.unwrap_or_default());
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn authority(site: &Site) -> Option<String> {
    site.lab.host("m1").attempt("sha256sum </var/lib/kpush/keys.json").result().ok()
}

fn assert_works_under(site: &Site, first: Option<String>, namespace: &str) {
    assert!(first.is_some() && authority(site) == first, "the keys have been replaced");
    let keys = site.lab.host("m1").sh("cat /var/lib/kpush/keys.json");
    for host in &site.lab.hosts {
        let certificate = host.sh("cat /etc/kubernetes/pki/ca.crt").replace('\n', "\\n");
        assert!(keys.contains(&certificate), "{} trusts another authority", host.name);
        assert_eq!(host.sh("find /var/lib/kpush /etc /usr/local /opt -name '.upload.*' -o -name '*.kpush-new'"), "");
    }
    site.save_kubeconfig();
    site.kubectl().await_cluster();
    workload::exercise(site, namespace);
    site.assert_converged("");
}

/// Each kill is of the rerun that follows the last, at a seeded share of what that rerun has left to do.
pub fn a_first_install_survives_ten_kills(site: &Site) {
    site.inventory.write("playbooks/hold.toml", HOLD);
    let (mut random, mut first) = (SEED, None);
    for left in (1..=KILLS).rev() {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let share = (random >> 40) as f64 / f64::from(1 << 24) / (left + 1) as f64;
        let mut run = site.kpush_in_background("up --json --yes --lock-timeout 5m");
        let place = await_share(&mut run, share);
        run.kill();
        eprintln!("killed at {place}");
        first = first.or_else(|| authority(site));
    }
    site.inventory.write("playbooks/hold.toml", &HOLD.replace("1h", "1s"));
    site.kpush("up --yes --lock-timeout 5m").exits(0);
    assert_works_under(site, first, "survivors");
}

/// Stands in for `tee` on a host, and pulls the cable once 20 MB of an upload have been written.
const CABLE_PULLER: &str = r#"#!/bin/sh
{
  head -c 20000000
  if [ "$(stat -c %s "$1")" -gt 19000000 ]; then ip link set eth0 down; fi
  cat
} | /usr/bin/tee "$1"
"#;

pub fn a_link_that_is_lost_in_mid_upload_leaves_no_half_file(site: &Site) {
    let (w1, first) = (site.lab.host("w1"), authority(site));
    site.lab.call("wipe", &["w1"]);
    site.lab.call("on", &["w1"]);
    let route = w1.sh("systemctl is-system-running --wait >/dev/null; ip route show default");
    w1.write("/usr/local/bin/tee", CABLE_PULLER);
    w1.sh("chmod 755 /usr/local/bin/tee");
    // The silence is noticed in ten seconds, and not in a minute.
    let config = site.home.join(".ssh/config");
    fs::create_dir_all(site.home.join(".ssh")).expect("a folder");
    fs::write(&config, format!("Host {}\nServerAliveInterval 3\nConnectTimeout 10\n", w1.address)).expect("a file");

    site.kpush("up --yes").exits(1).says(&["w1: ", " stage ", "the connection broke"]);
    assert_ne!(w1.sh("find /var/lib/kpush/store -name '.upload.*' -size +18M"), "", "no upload was cut off");
    w1.sh(r"cd /var/lib/kpush/store; for name in *; do echo $name\ \ $name; done | sha256sum --check");
    assert!(!w1.exists("/usr/local/bin/kubelet"));

    fs::remove_file(config).expect("the file");
    w1.sh(&format!("rm /usr/local/bin/tee; ip link set eth0 up; ip route replace {route}"));
    // The host has not heard that the first run is gone, and would keep its lease for up to a minute.
    site.kpush("unlock").exits(0);
    site.kpush("up --yes").exits(0);
    assert_works_under(site, first, "reconnected");
}

pub fn a_full_disk_leaves_live_files_whole(site: &Site) {
    let playbook = |text: &str| {
        let files = format!("{{ path = '/small/whole', content = '{text}' }}");
        site.inventory.write("playbooks/whole.toml", &format!("on = {{ role = 'worker' }}\nfiles = [{files}]"));
        let files = format!("{{ path = '/small/shared', content = '{text}', block = true }}");
        site.inventory.write("playbooks/shared.toml", &format!("on = {{ role = 'worker' }}\nfiles = [{files}]"));
    };
    let (w1, up) = (site.lab.host("w1"), "up --only whole,shared");
    w1.sh("mkdir /small; mount -t tmpfs -o size=256k small /small; echo mine >/small/shared");
    playbook("old");
    site.kpush(up).exits(0);

    // There is room for a part of either file.
    let look = "cat /small/whole /small/shared; ls -A /small";
    w1.sh("head -c 232k /dev/zero >/small/filler");
    let before = w1.sh(look);
    playbook(&"new ".repeat(10_000));
    site.kpush(up).exits(1).says(&["write /small/whole", "write /small/shared", "No space left on device"]);
    assert!(w1.sh(look) == before, "a file has changed: {}", w1.sh("ls -lA /small"));

    w1.sh("rm /small/filler");
    site.kpush(up).exits(0);
    site.assert_converged("--only whole,shared");
}

fn await_words(run: &Background, words: &str) {
    wait::until(&format!("kpush says {words:?}"), || run.errors().contains(words).then_some(()).ok_or(run.errors()));
}

pub fn a_signal_lets_steps_end_and_a_second_does_not(site: &Site) {
    let (up, hosts) = ("up --only slow,then", &site.lab.hosts);
    lock::write_slow_and_then(site);
    let run = site.kpush_in_background(up);
    lock::await_marks(site);
    run.signal("INT");
    await_words(&run, "interrupt again to leave at once");
    lock::let_go(site);
    run.end().exits(1).says(&["interrupted, with these steps left", "w1: write /etc/then", "run the command again"]);
    for host in hosts {
        assert!(!host.exists("/etc/then"));
        assert_eq!(host.sh("cut -d' ' -f2 /run/kpush/lease; rm /run/go /run/marks"), "0", "the lease is not released");
    }

    let run = site.kpush_in_background(up);
    lock::await_marks(site);
    run.signal("TERM");
    await_words(&run, "interrupt again to leave at once");
    // One that follows within a moment is taken for an echo of the first.
    wait::until("it has left", || run.signal("INT").then(|| "it is running".to_owned()).map_or(Ok(()), Err));
    run.end().exits(130);
    lock::let_go(site);
    site.kpush(&format!("{up} --lock-timeout 5m")).exits(0);
    assert!(hosts.iter().all(|host| host.exists("/etc/then")));
}

pub fn watch_stops_as_up_does(site: &Site) {
    lock::write_slow_and_then(site);
    let watch = site.kpush_in_background("watch --interval 1s --converge-all");
    // On nodes the command is a rollout, and w1 is its canary.
    wait::until_equal("the command runs", "ran", || site.lab.host("w1").attempt("cat /run/marks").result());
    watch.signal("TERM");
    await_words(&watch, "interrupt again to leave at once");
    lock::let_go(site);
    watch.end().exits(1).says(&["interrupted, with these steps left", "w1: write /etc/then"]);

    let watch = site.kpush_in_background("watch --interval 1s");
    wait::until("watch has converged", || watch.output().contains("Done").then_some(()).ok_or(watch.errors()));
    watch.signal("TERM");
    watch.end().exits(0);
    lock::drop_slow_and_then(site);
}
