//! Debian 13 hosts with firewalld or ufw, sudo-rs, uutils, and an sshd that has only FIPS algorithms.

use std::fs;

use super::airgap::{SUDO_PASSWORD, give_ops_a_password};
use super::check::assert_healthy;
use super::{topology, workload};
use crate::harness::command::Outcome;
use crate::harness::site::Site;
use crate::harness::wait;

const FIREWALLS: [(&str, &str); 3] = [("m1", "firewalld"), ("w1", "ufw"), ("w2", "firewalld")];

pub fn prepare(site: &Site) {
    topology::bring_own_runtime_and_use_sudo(site);
    let names = FIREWALLS.map(|(name, _)| name);
    site.lab.call("harden", &names);
    site.lab.call("on", &names);

    let (key, known_hosts) = (site.lab.folder.join("id_ecdsa"), site.lab.folder.join("known_ecdsa"));
    site.lab.call("run", &["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", &key.to_string_lossy()]);
    let (public, mut known) = (fs::read_to_string(key.with_extension("pub")).expect("a key"), String::new());
    for (name, firewall) in FIREWALLS {
        let host = site.lab.host(name);
        host.sh("systemctl is-system-running --wait");
        give_ops_a_password(host);
        Outcome::of("harden.sh", host.command(120, include_str!("harden.sh")).args([firewall, &public])).exits(0);
        assert!(host.sh("sudo --version 2>&1").contains("sudo-rs") && !host.sh("dd --version").contains("Free Soft"));
        known += &format!("{} {}\n", host.address, host.sh("cat /etc/ssh/ssh_host_ecdsa_key.pub"));
    }
    fs::write(&known_hosts, known).expect("a written file");
    site.inventory.set("ssh.key", &format!("{key:?}"));
    site.inventory.set("ssh.known_hosts", &format!("{known_hosts:?}"));
    site.export("KPUSH_SUDO_PASSWORD", SUDO_PASSWORD);
}

/// Runs each command that a refusal advises, on the hosts that it names.
fn follow_advice(site: &Site, refusal: &Outcome) {
    for finding in refusal.stderr.split("error: ").skip(1) {
        let (hosts, _) = finding.split_once(": ").expect("hosts");
        let advice = finding.split_once("help: run `").and_then(|(_, rest)| rest.split_once('`'));
        let (command, _) = advice.unwrap_or_else(|| panic!("no command in {finding}"));
        for name in hosts.split(", ") {
            site.lab.host(name).sh(command);
        }
    }
}

pub fn preflights_own_advice_leads_to_a_cluster(site: &Site) {
    follow_advice(site, &site.kpush("up").exits(1).says(&["ufw is on", "firewalld is on", "6443/tcp"]));
    site.install();
    site.assert_converged("");
    assert_healthy(site);

    site.lab.host("w1").sh("ufw reload");
    site.lab.host("w2").sh("firewall-cmd --reload");
    wait::until("the hosts have mended themselves", || site.kpush("check --timeout 5s").result());
    workload::exercise(site, "workload");

    site.kpush("reset --yes").exits(0);
    assert_eq!(site.lab.host("w2").sh("firewall-cmd --state; ls /etc/haproxy | grep kpush || true"), "running");
}
