//! Hosts with as much wrong as the lab allows, and one report of it all.

use crate::harness::site::Site;
use crate::harness::snapshot::Snapshot;

/// Hosts share the machine's clock, memory and kernel, so `date` and two files in /proc are stand-ins, as is ufw.
pub fn every_finding_is_in_one_report_and_no_host_changes(site: &Site) {
    let [m1, w1, w2] = ["m1", "w1", "w2"].map(|name| site.lab.host(name));
    m1.sh(r"systemd-run --quiet socat TCP4-LISTEN:2379,fork /dev/null
        systemd-run --quiet socat TCP4-LISTEN:10259,bind=127.0.0.2,fork /dev/null
        until [ $(ss -Hltn | grep -c -e :2379 -e :10259) = 2 ]; do sleep 0.1; done
        echo 'MemTotal: 1048576 kB' >/run/meminfo && mount --bind /run/meminfo /proc/meminfo
        iptables -A INPUT -p tcp --dport 6443 -j DROP");
    m1.sh(r"mkdir -p /etc/cni/net.d /opt/cni /usr/lib/systemd/system/kubelet.service.d
        touch /etc/cni/net.d/{10-containerd-net.conflist,87-podman.conflist,00-README}
        printf '[Service]\nExecStart=\n' >/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
        ip link add cni0 type bridge && ip address add 10.88.0.1/16 dev cni0
        systemctl -q mask kube-proxy.service && mount -t tmpfs -o ro locked /opt/cni");
    w1.sh(r#"ip route add 10.244.7.0/24 dev eth0
        echo 'nameserver 127.0.0.1' >/etc/resolv.conf
        mount -t tmpfs -o size=1m full /var/lib/kubelet && head -c 1000k /dev/zero >/var/lib/kubelet/ballast
        printf '#!/bin/sh\nexec /bin/date -d "10 minutes" "$@"\n' >/usr/local/bin/date && chmod 755 /usr/local/bin/date
        mkdir -p /etc/ufw && echo ENABLED=yes >/etc/ufw/ufw.conf && ln -s /bin/false /usr/local/sbin/ufw
        iptables -A INPUT -p tcp --dport 10250 -j REJECT --reject-with icmp-host-prohibited
        list=/sys/fs/cgroup/cgroup.controllers; [ -e $list ] || list=/proc/cgroups
        sed -E 's/^memory\t.*//; s/ memory//' $list >/run/controllers && mount --bind /run/controllers $list"#);
    w2.sh(&format!(
        "mkdir /etc/kubernetes && touch /etc/kubernetes/kubelet.conf
        ip address add 203.0.113.99/24 dev eth0
        ip route add {} via 203.0.113.1",
        w1.node_ip
    ));
    let workers = format!(r#"["w1={}", "w2={}", "again=203.0.113.99"]"#, w1.address, w2.address);
    site.inventory.set("pools.web.hosts", &workers);
    site.inventory.set("ssh.host_keys", r#""accept-new""#);
    let text = site.inventory.text();
    let lines = text.lines().filter(|line| !line.contains("evictionHard"));
    site.inventory.write("kpush.toml", &Vec::from_iter(lines).join("\n"));
    site.inventory.write("playbooks/host.toml", "phase = 'host'\nmodules = ['overlay', 'no_such_module']");

    let before = Snapshot::take(&site.lab);
    let outcome = site.kpush("up").exits(1).says(&[
        "m1: socat (pid ",
        ") listens on 2379/tcp, which etcd needs",
        "m1: it has 1024 MiB of memory",
        "m1: /etc/cni/net.d/10-containerd-net.conflist sorts before /etc/cni/net.d/10-kpush.conflist",
        "m1: /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf would change how kubelet.service starts",
        "m1: its bridge cni0 has the address 10.88.0.1/16",
        "m1: kube-proxy.service is masked",
        "m1: root cannot write in /opt/cni\n",
        "m1: other hosts cannot reach it on 6443/tcp\n  6443/tcp from w1, w2, again: no answer",
        "m1, w1, w2, again: its kernel cannot load no_such_module\n",
        "w1: its route to 10.244.7.0/24 overlaps network.pods",
        "w1: its /etc/resolv.conf names a server on loopback",
        "/var/lib/kubelet is over 90% full",
        "w1: its clock is ",
        "w1: ufw is on",
        "w1: other hosts cannot reach it on 10250/tcp",
        "run `ufw allow 10250/tcp` on it",
        "w1: its kernel has no cgroup controller for memory\n",
        "w2: this host is part of a cluster that kpush did not install",
        "w2, again: it reaches w1 at ",
        "again: it is the same machine as w2",
    ]);
    let count = |start: &str| outcome.stderr.lines().filter(|line| line.starts_with(start)).count();
    assert_eq!(count("error: "), count("help: "), "a finding has no remedy in {outcome}");
    assert!(!outcome.stderr.contains("10259") && !outcome.stderr.contains("w2: other hosts"), "{outcome}");
    assert!(!outcome.stderr.contains("podman") && !outcome.stderr.contains("README"), "{outcome}");
    before.assert_unchanged(&site.lab);
}

/// w2 lets datagrams in and sends no refusal, so from outside it looks just like w1, which drops them.
pub fn a_blocked_udp_port_is_told_from_a_silent_one(site: &Site) {
    site.inventory.set("network.engine", r#""flannel""#);
    site.lab.host("w1").sh("iptables -A INPUT -p udp --dport 8472 -j DROP");
    site.lab.host("w2").sh("iptables -A OUTPUT -p icmp -j DROP");
    let finding = "w1: other hosts cannot reach it on 8472/udp\n  8472/udp from m1: datagrams do not arrive";
    let outcome = site.kpush("plan").exits(1).says(&[finding]);
    assert_eq!(outcome.stderr.matches("error: ").count(), 1, "{outcome}");
}
