//! The lab's own promises, on which the other scenarios and the machine's safety rest.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::lab::script;
use crate::harness::site::Site;
use crate::harness::snapshot::{Snapshot, set};

pub fn hosts_are_cut_off_from_the_machine(site: &Site) {
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    for key in ["vm/overcommit_memory", "kernel/panic", "kernel/keys/root_maxkeys", "fs/inotify/max_user_watches"] {
        assert_eq!(m1.sh(&format!("stat --file-system --format %T /proc/sys/{key}")), "tmpfs", "{key}");
    }
    assert_eq!(m1.sh("tail -n +2 /proc/swaps; find /dev -type b"), "");
    const SYS_MODULE: u64 = 1 << 16;
    let bounding = m1.sh("awk '/^CapBnd/ { print $2 }' /proc/1/status");
    assert_eq!(u64::from_str_radix(&bounding, 16).expect("a mask") & SYS_MODULE, 0);

    // The hosts' gateway knows the public network and no other, and forwards nothing.
    let routes = site.lab.call("run", &["ip", "route"]);
    assert!(routes.lines().count() == 1 && routes.contains(" dev public "), "{routes}");
    assert_eq!(site.lab.call("run", &["cat", "/proc/sys/net/ipv4/ip_forward"]), "0");

    let greeting = |address: &str| m1.attempt(&format!("timeout 2 bash -c 'head -c 3 </dev/tcp/{address}/22'"));
    assert_eq!(greeting(&w1.node_ip).text(), "SSH");
    assert_eq!(greeting(&w1.address).stdout, "");

    let key = "cat /etc/ssh/ssh_host_*.pub";
    assert_ne!(m1.sh(key), w1.sh(key));
}

pub fn disks_outlast_power_cuts_and_reboots(site: &Site) {
    let w1 = site.lab.host("w1");
    w1.write("/root/note", "kept");
    for verbs in [&["off", "on"][..], &["reboot"]] {
        let boot = w1.boot_id();
        w1.sh("ip route add blackhole 192.0.2.0/24");
        for verb in verbs {
            site.lab.call(verb, &["w1"]);
        }
        assert_ne!(w1.boot_id(), boot);
        assert_eq!(w1.sh("cat /root/note; ip route show type blackhole"), "kept");
    }
    site.lab.call("wipe", &["w1"]);
    w1.attempt("true").exits(1);
    site.lab.call("on", &["w1"]);
    assert!(!w1.exists("/root/note"));
}

pub fn snapshots_see_changes(site: &Site) {
    let before = Snapshot::take(&site.lab);
    before.assert_unchanged(&site.lab);
    site.lab.host("m1").sh("cp -p /etc/hosts /run/hosts; cp -p /run/hosts /etc/hosts; systemctl reload ssh");
    site.lab.host("w1").sh("chmod 600 /etc/issue; systemctl restart ssh; sysctl net.ipv4.ip_forward=1");
    let expected =
        ["m1 file /etc/hosts", "m1 unit ssh", "w1 file /etc/issue", "w1 unit ssh", "w1 sysctl net.ipv4.ip_forward"];
    assert_eq!(before.changes(&site.lab), set(expected));
}

pub fn a_dead_owners_lab_is_swept(site: &Site) {
    let mut owner = Command::new("cat").stdin(Stdio::piped()).spawn().expect("a process to own the lab");
    let name = format!("orphan-{}", owner.id());
    let folder = script(&["create", &name, "--owner", &owner.id().to_string()]).text();
    script(&["add", &name, "m1"]).exits(0);
    script(&["on", &name, "m1"]).exits(0);
    let cgroups = std::fs::read_to_string(format!("{folder}/hosts/m1/cgroups")).expect("a list of cgroups");
    let remaining = || cgroups.lines().filter(|path| Path::new(path).exists()).count();

    script(&["sweep"]).exits(0);
    script(&["exec", &name, "m1", "true"]).exits(0);
    assert_ne!(remaining(), 0);

    owner.wait().expect("an owner that ends with its input");
    script(&["sweep"]).exits(0);
    assert!(!Path::new(&folder).exists());
    assert_eq!(remaining(), 0);
    assert_eq!(site.lab.host("m1").sh("hostname"), "m1", "a host of the same name in another lab");
}
