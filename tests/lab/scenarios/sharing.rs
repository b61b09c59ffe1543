//! Artifacts that pass between hosts, and uploads that break.

use std::fs;

use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

const SIZE: u64 = 30_000_000;
const UP: &str = "up --only tool --lock-timeout 2m";
const CLEAR: &str = "rm -rf /opt/tool /var/lib/kpush";

/// Stands in for curl, and holds a pull until the scenario lets it go.
const SLOW_CURL: &str = r"#!/bin/sh
case $* in *:11260/*) touch /run/pulling && until [ -e /run/go ]; do sleep 0.1; done ;; esac
exit 7
";

/// Stands in for `tee`, and once ends the SSH connection 20 MB into an upload.
const HANG_UP: &str = r#"#!/bin/sh
rm /usr/local/bin/tee
head -c 20000000 | /usr/bin/tee "$1"
process=$$
until [ "$(cat /proc/$process/comm)" = sshd ]; do read -r _ _ _ process _ </proc/$process/stat; done
kill -KILL $process
"#;

/// What has left the operator's seat.
fn sent(site: &Site) -> u64 {
    let table = site.lab.call("run", &["cat", "/proc/net/dev"]);
    let row = table.lines().find(|row| row.trim().starts_with("public:")).expect("the bridge");
    row.split_whitespace().nth(9).and_then(|bytes| bytes.parse().ok()).expect("its bytes")
}

/// Installs the tool afresh. Returns how many times its size was sent, and kpush's progress.
fn install(site: &Site, flags: &str) -> (f64, String) {
    site.lab.hosts.iter().for_each(|host| drop(host.sh(CLEAR)));
    let before = sent(site);
    let outcome = site.kpush(&format!("{UP} {flags}")).exits(0);
    ((sent(site) - before) as f64 / SIZE as f64, outcome.stderr)
}

fn remains(host: &Host) -> String {
    host.sh("ss -Hltn sport = 11260; systemctl list-units --all --plain --no-legend '*kpush*'; find /run -path '*kpush?share*'")
}

fn stand_in(host: &Host, program: &str, text: &str) {
    host.write(&format!("/usr/local/bin/{program}"), text);
    host.sh(&format!("chmod 755 /usr/local/bin/{program}"));
}

pub fn an_artifact_leaves_the_laptop_once(site: &Site) {
    let (hosts, content) = (&site.lab.hosts, Vec::from_iter((0..SIZE).map(|place| (place % 251) as u8)));
    fs::write(site.inventory.folder.join("tool"), content).expect("an artifact");
    site.inventory.write("playbooks/tool.toml", "artifacts = [{ artifact = 'tool', path = '/opt/tool' }]");
    site.inventory.set("artifacts.tool", "{ path = 'tool', public = true }");

    let (times, _) = install(site, "");
    assert!((1.0..1.1).contains(&times), "it was sent {times} times");
    site.assert_converged("--only tool");
    hosts.iter().for_each(|host| assert_eq!(remains(host), ""));

    hosts.iter().for_each(|host| drop(host.sh("iptables -A INPUT -p tcp --dport 11260 -j DROP")));
    let (times, said) = install(site, "");
    assert!((3.0..3.3).contains(&times) && said.contains("so more is uploaded"), "{times} times, with\n{said}");
    hosts.iter().for_each(|host| drop(host.sh("iptables -F INPUT")));

    stand_in(site.lab.host("w1"), "tee", HANG_UP);
    let (times, _) = install(site, "--limit w1");
    assert!(!site.lab.host("w1").exists("/usr/local/bin/tee"), "the upload was not broken");
    assert!((1.0..1.4).contains(&times), "it was sent {times} times");
    site.assert_converged("--only tool --limit w1");

    a_killed_run_leaves_no_socket(site);
}

/// w1 has the tool, and the others are about to fetch it.
fn a_killed_run_leaves_no_socket(site: &Site) {
    let [m1, w1, w2] = ["m1", "w1", "w2"].map(|name| site.lab.host(name));
    [m1, w2].iter().for_each(|host| stand_in(host, "curl", SLOW_CURL));
    let run = site.kpush_in_background(UP);
    wait::until("a host is fetching", || m1.exists("/run/pulling").then_some(()).ok_or(run.errors()));

    let digest = w1.sh("ls /var/lib/kpush/store");
    let ask = format!(
        "exec 3<>/dev/tcp/{}/11260; printf 'GET /{digest}/0 HTTP/1.0\\r\\n\\r\\n' >&3; head -c 15 <&3 || true",
        w1.node_ip
    );
    assert_eq!(m1.sh(&ask), "HTTP/1.0 200 OK");
    assert_eq!(site.lab.call("run", &["bash", "-c", &format!("trap '' PIPE; {ask}")]), "", "a stranger was answered");

    run.kill();
    wait::until("the socket has gone", || Some(remains(w1)).filter(|left| !left.is_empty()).map_or(Ok(()), Err));
    [m1, w2].iter().for_each(|host| drop(host.sh("touch /run/go; rm /usr/local/bin/curl")));
    site.kpush(UP).exits(0);
    site.assert_converged("--only tool");
}
