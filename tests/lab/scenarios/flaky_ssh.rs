//! Rolled changes, some of them bad, while SSH to the masters comes and goes.

use std::thread::sleep;
use std::time::Duration;

use proptest::prelude::RngExt as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::writer::Writer;
use crate::harness::command::Outcome;
use crate::harness::site::Site;
use crate::harness::wait;

const REFUSALS: usize = 20;
const REFUSAL: &str = "INPUT -p tcp --dport 22 -j REJECT --reject-with tcp-reset";
/// Each is a component, a flag, and whether the component takes that flag.
const CHANGES: [(&str, &str, bool); 4] = [
    ("kube-apiserver", "audit-log-maxage", true),
    ("etcd", "no-such-flag", false),
    ("etcd", "max-snapshots", true),
    ("kube-apiserver", "no-such-flag", false),
];

/// A master that has a change which has not passed its gate must be named as such, and only then may it have a bad flag.
fn assert_accounted_for(site: &Site, outcome: &Outcome) {
    for master in site.lab.masters() {
        let has = |pattern: &str, files: &str| master.attempt(&format!("grep -qs {pattern} {files}")).code == Some(0);
        let is_changed = has("'\"pending\": true'", "/var/lib/kpush/stamps/*.json")
            || has("no-such-flag", "/etc/systemd/system/{etcd,kube-apiserver}.service");
        let names_it = |line: &str| line.contains("left changed") && line.contains(&master.name);
        let is_named = outcome.code == Some(1) && outcome.stderr.lines().any(names_it);
        assert!(!is_changed || is_named, "{} was left changed by {outcome}", master.name);
    }
}

/// `KPUSH_LAB_SEED` draws other moments. The sleeps here are the faults themselves, and wait for nothing.
pub fn refused_ssh_loses_no_write_and_hides_no_changed_host(site: &Site) {
    let seed: u64 = std::env::var("KPUSH_LAB_SEED").map_or(0, |seed| seed.parse().expect("a number"));
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let (masters, writer) = (Vec::from_iter(site.lab.masters()), Writer::start(site, site.lab.host("w1")));
    let (mut refusals, mut endings) = (0, Vec::new());
    for (round, (component, flag, is_good)) in CHANGES.into_iter().cycle().enumerate() {
        let key = format!("components.{component}.flags.{flag}");
        site.inventory.set(&key, &(round + 6).to_string());
        let mut run = site.kpush_in_background("up --yes");
        while refusals < REFUSALS {
            sleep(Duration::from_millis(random.random_range(0..9000)));
            if run.has_ended() {
                break;
            }
            let master = masters[random.random_range(0..masters.len())];
            master.sh(&format!("iptables -I {REFUSAL}; sleep 2; iptables -D {REFUSAL}"));
            refusals += 1;
        }
        let outcome = run.end();
        assert_accounted_for(site, &outcome);
        endings.push(match outcome.code {
            Some(0) if is_good => "converged",
            Some(1) if outcome.stderr.contains("left changed") => "named",
            Some(1) if outcome.stderr.contains("is back on what it had before") => "undone",
            Some(1 | 4) => "stopped or left a host out",
            _ => panic!("unexpected {outcome}"),
        });

        if !is_good {
            site.inventory.unset(&key);
        }
        if outcome.code != Some(0) {
            wait::until("the next run finishes", || site.kpush("up --yes --lock-timeout 2m").result());
        }
        site.assert_converged("");
        if refusals == REFUSALS {
            break;
        }
    }
    print!("({}) ", endings.join(", "));
    writer.finish_and_check(site);
}
