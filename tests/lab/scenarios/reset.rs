//! `kpush reset` gives hosts back as they were, with all that their owner had on them.

use std::collections::BTreeSet;
use std::fs;

use super::{deployment, lock, workload};
use crate::harness::lab::Host;
use crate::harness::site::Site;

/// Some of it is where kpush works, or is named like what kpush removes.
const OWN_THINGS: &str = "
echo '192.0.2.7 mine' >>/etc/hosts
mkdir -p /etc/kubernetes/manifests /etc/cni/net.d /opt/cni/bin /var/lib/cni/networks/mine /etc/containerd
for file in /etc/kubernetes/manifests/.mine /etc/cni/net.d/README /opt/cni/bin/mine /usr/local/bin/mine \
  /var/lib/cni/networks/mine/lock /etc/containerd/config.toml; do echo '# mine' >>$file; done
iptables -N MY-KUBE-RULES
iptables -A MY-KUBE-RULES -s 192.0.2.7 -m comment --comment 'not KUBE-anything' -j DROP
iptables -A INPUT -m comment --comment kpush-admins -j MY-KUBE-RULES
iptables -t nat -A POSTROUTING -s 192.0.2.0/24 -j MASQUERADE
ip link add mine type bridge
ip route add blackhole 192.0.2.128/25
";

fn belongings(host: &Host) -> String {
    host.sh(include_str!("belongings.sh"))
}

/// Before kpush first runs. The master has a containerd that is running, and the worker one that is not.
pub fn move_in(site: &Site) {
    site.lab.host("m1").sh("systemctl --quiet enable --now containerd");
    for host in &site.lab.hosts {
        host.sh(OWN_THINGS);
        fs::write(site.lab.folder.join(format!("{}.before", host.name)), belongings(host)).expect("a saved list");
    }
}

fn assert_as_before(site: &Site) {
    for host in &site.lab.hosts {
        let before = fs::read_to_string(site.lab.folder.join(format!("{}.before", host.name))).expect("the saved list");
        assert_same(host, &before, &belongings(host));
    }
}

fn assert_same(host: &Host, before: &str, after: &str) {
    let [before, after]: [BTreeSet<&str>; 2] = [before, after].map(|list| list.lines().collect());
    assert!(before.iter().any(|line| line.contains("MY-KUBE-RULES")) && before.contains("192.0.2.7 mine"));
    assert!(after == before, "{} has {:#?}, and lacks {:#?}", host.name, &after - &before, &before - &after);
}

/// The last `up` is two that start together, on hosts that have been shown to be bare again.
pub fn reset_leaves_only_the_owners_things_and_up_builds_anew(site: &Site) {
    let mut spec = deployment::pinned(site, "w1");
    spec["containers"][0]["ports"] = serde_json::json!([{ "containerPort": 8080, "hostPort": 8080 }]);
    deployment::bare_pod(site, "doomed", &spec);
    let authority = || site.lab.host("w1").sh("cat /etc/kubernetes/pki/ca.crt");
    let first = authority();
    site.kpush("reset").exits(1).says(&["this destroys the cluster lab on m1, w1", "--yes"]);
    site.assert_converged("");

    site.kpush("reset --yes").exits(0);
    assert_as_before(site);
    assert_eq!(site.kpush("reset --json").exits(0).json()["changed"], false);

    let inventory = site.inventory.text();
    site.inventory.set("components.etcd.flags.no-such-flag", "true");
    site.kpush("up").exits(1).says(&["m1: etcd: "]);
    site.kpush("reset --yes").exits(0);
    assert_as_before(site);

    site.inventory.write("kpush.toml", &inventory);
    lock::of_two_runs_started_together_one_proceeds(site);
    site.save_kubeconfig();
    site.kubectl().await_cluster();
    workload::exercise(site, "anew");
    assert_ne!(authority(), first);
}

/// Stand-ins, made by hand, for what each network's pods leave on a node.
const LEFTOVERS: [(&str, &str); 2] = [
    (
        "flannel",
        "for link in flannel.1 flannel-wg cni0; do ip link add $link type bridge; done
         ip route add blackhole 10.244.1.0/24
         iptables -t nat -N FLANNEL-POSTRTG
         iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 -m comment --comment 'flanneld masq' -j MASQUERADE
         iptables -t nat -A POSTROUTING -m comment --comment 'flanneld masq' -j FLANNEL-POSTRTG
         mkdir -p /run/flannel /var/lib/cni/flannel /var/lib/cni/networks/kpush; touch /run/flannel/subnet.env",
    ),
    (
        "calico",
        "ip link add vxlan.calico type bridge; ip link add cali0123456789a type veth peer name cali0123456789b
         ip address add 10.244.7.1/32 dev tunl0; ip route add blackhole 10.244.7.0/26
         for table in filter raw; do
           iptables -t $table -N cali-OUTPUT; iptables -t $table -N cali-to-host; iptables -t $table -A cali-OUTPUT -g cali-to-host
           iptables -t $table -A OUTPUT -m comment --comment cali:tVnHkvAo15HuiPy0 -j cali-OUTPUT
         done
         iptables -A FORWARD -m comment --comment cali:S93h -m comment --comment 'Policy explicitly accepted packet.' \\
           -m mark --mark 0x10000/0x10000 -j ACCEPT
         mkdir -p /run/calico/cgroup /var/lib/calico /var/log/calico/cni /etc/cni/net.d/calico-tls
         mount -t tmpfs stand-in /run/calico/cgroup
         touch /etc/cni/net.d/{10-calico.conflist,calico-kubeconfig} /opt/cni/bin/calico{,-ipam} /var/lib/calico/nodename",
    ),
];

/// Runs kpush's own shell functions on a host, with no cluster.
pub fn a_networks_leftovers_go_only_with_that_network(site: &Site) {
    let functions = [
        include_str!("../../../src/probe/read.sh"),
        include_str!("../../../src/host/write.sh"),
        include_str!("../../../src/host/wipe.sh"),
    ];
    let w1 = site.lab.host("w1");
    w1.write("/tmp/functions.sh", &functions.concat());
    w1.write("/tmp/none.sh", "");
    w1.write("/tmp/routes.sh", include_str!("../../../src/components/network/routes.sh"));
    w1.write("/tmp/flannel.sh", include_str!("../../../src/components/network/flannel.sh"));
    w1.write("/tmp/calico.sh", include_str!("../../../src/components/network/calico/wipe.sh"));
    let wipe = |engine: &str| {
        w1.sh(&format!("sh -c '. /tmp/functions.sh && . /tmp/{engine}.sh && wipe_network 10.244.0.0/16'"))
    };
    let look =
        || belongings(w1) + "\n" + &w1.sh("ip -o -4 address; ls -d /run/flannel /run/calico 2>/dev/null || true");
    w1.sh("ip link show tunl0 || ip link add tunl0 type bridge; ip address add 192.0.2.9/32 dev tunl0");
    let clean = look();
    for (engine, leftovers) in LEFTOVERS {
        w1.sh(leftovers);
        let littered = look();
        wipe("none");
        assert!(littered != clean && look() == littered, "a network that is not kpush's must stay");
        for _ in 0..2 {
            wipe(engine);
            assert_same(w1, &clean, &look());
        }
    }
}
