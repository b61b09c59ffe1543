//! What distributions do by themselves, and text that means something to a shell or to systemd.

use std::process::Command;

use proptest::collection::vec;
use proptest::strategy::{Strategy as _, ValueTree as _};
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::harness::command::Outcome;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

fn enable(host: &Host, unit: &str, settings: &str) {
    let text = format!("{settings}\nType=oneshot\n[Install]\nWantedBy=multi-user.target\n");
    host.write(&format!("/etc/systemd/system/{unit}.service"), &text);
    host.sh(&format!("systemctl --quiet enable {unit}"));
}

/// networkd, iptables and Perl are real. cloud-init is a stand-in, and so is swap, which is a file in /run.
pub fn a_hosts_habits_undo_nothing(site: &Site) {
    let [w1, w2] = ["w1", "w2"].map(|name| site.lab.host(name));
    w1.sh(
        "iptables -A FORWARD -s 192.0.2.1 -j DROP; iptables -A FORWARD -m comment --comment 'the \"rest\"' -j REJECT",
    );
    site.kpush("up --only host,routes").exits(0);

    let forward = "iptables -S FORWARD | awk 'NR > 1 { print $3, $NF }'";
    let ahead_of_the_last = "-s DROP\n-s ACCEPT\n-d ACCEPT\n-m icmp-port-unreachable";
    assert_eq!(w1.sh(forward), ahead_of_the_last);
    assert_eq!(w1.sh(&format!("systemctl reload kpush-routes; {forward}")), ahead_of_the_last);
    let overtaken = format!("iptables -I FORWARD -j DROP; systemctl reload kpush-routes; {forward}");
    assert_eq!(w1.sh(&overtaken), "-s ACCEPT\n-d ACCEPT\n-j DROP\n-s DROP\n-m icmp-port-unreachable");

    // networkd manages no link here, so its log must tell whether it takes charge of the routes, as on w2 it does.
    w2.sh("rm /etc/systemd/networkd.conf.d/kpush.conf");
    for (host, takes_charge) in [(w1, false), (w2, true)] {
        host.sh("systemctl set-environment SYSTEMD_LOG_LEVEL=debug; systemctl start systemd-networkd");
        let log = wait::until("networkd has looked around", || {
            let log = host.sh("journalctl --unit systemd-networkd --output cat");
            if log.contains("Enumeration completed") { Ok(log) } else { Err(log) }
        });
        let taken = log.lines().any(|line| line.contains("new foreign route") && line.contains("dst: 10.244."));
        assert_eq!(taken, takes_charge, "on {}: {log}", host.name);
    }

    let spared = w1.sh(r#"perl -le 'do "/etc/needrestart/conf.d/kpush.conf" or $@ and die $@;
        for $unit (@ARGV) { print $unit if grep { $unit =~ $_ and !$nrconf{override_rc}{$_} } keys %{$nrconf{override_rc}} }' \
        {etcd,kubelet,kube-apiserver,containerd,kpush-haproxy,ssh,my-etcd}.service | sed s/.service// | xargs"#);
    assert_eq!(spared, "etcd kubelet kube-apiserver containerd kpush-haproxy");

    let block = w1.sh("sed -n '/^# BEGIN kpush/,$p' /etc/hosts");
    assert!(block.contains(" m1\n"), "{block}");
    enable(w1, "cloud-init-local", "[Service]\nExecStart=sh -c 'echo 127.0.0.1 localhost >/etc/hosts'");
    enable(w1, "late-swap", "[Unit]\nAfter=kpush-routes.service\n[Service]\nExecStart=touch /run/swap /run/was-on");
    w1.sh(r"printf '#!/bin/sh\nrm /run/swap\n' >/usr/local/sbin/swapoff; chmod 755 /usr/local/sbin/swapoff");
    site.lab.call("reboot", &["w1"]);
    wait::until("the boot has ended", || w1.attempt("systemctl is-active kpush-boot").result());
    assert_eq!((w1.exists("/run/was-on"), w1.exists("/run/swap")), (true, false));
    assert_eq!(w1.sh("systemctl restart kpush-boot; cat /etc/hosts"), format!("127.0.0.1 localhost\n{block}"));
    site.assert_converged("--only host,routes --limit w1");
}

const ODD: &str = "([ \t\r\n'\"\\\\$%`;&#*@!~=:,{}\\[\\]-]|[\u{1}-\u{1f}\u{7f}-\u{a0}\u{2028}\u{feff}]|[\\p{L}\\p{S}\\p{Z}\\p{Cf}]|[0-9]|\\$HOME|\\$\\{HOME\\}|%n){0,8}";

const PLAYBOOK: &str = r#"on = { host = "w1" }
files = [
  { path = "/etc/odd.sh", template = "odd.sh.j2" },
  { path = "/etc/odd.yaml", template = "odd.yaml.j2" },
  { path = "/etc/systemd/system/odd.service", template = "odd.service.j2" },
]
units = [{ name = "odd.service" }]
gate = { hold = "0s" }
"#;

const SCRIPT: &str = r#"printf '%s\0' "$@" >/run/from-unit
printf '%s\0'{% for text in vars.texts %} {{ text | shell }}{% endfor %} >/run/from-shell
"#;

const UNIT: &str = "[Service]\r
Type=oneshot\r
RemainAfterExit=yes\r
ExecStart=/bin/sh /etc/odd.sh{% for text in vars.texts %} {{ text | unit }}{% endfor +%}\r
[Install]\r
WantedBy=multi-user.target\r
";

const YAML: &str = "apiVersion: a/v1\nkind: A\ntexts:\n{% for text in vars.texts %}\n- {{ text | json }}\n{% endfor %}";

/// The `texts` of a YAML file, as Kubernetes' own parser reads them.
fn as_kubernetes_reads(site: &Site, yaml: &str) -> Value {
    site.inventory.write("read.yaml", &format!("{yaml}\nmetadata: {{ name: a }}\n"));
    let mut kubectl = Command::new(crate::harness::lab::program("kubernetes", "1.34.3").join("kubectl"));
    kubectl
        .args(["label", "--local", "--output=json", "a=b", "--filename"])
        .arg(site.inventory.folder.join("read.yaml"));
    Outcome::of("kubectl label", &mut kubectl).exits(0).json()["texts"].take()
}

#[track_caller]
fn assert_intact(way: &str, arrived: &Value, texts: &[String]) {
    let spoilt = texts.iter().enumerate().find(|(place, text)| arrived[place] != **text);
    assert_eq!(spoilt.map(|(place, text)| (text, &arrived[place])), None, "through {way}");
    assert_eq!(arrived.as_array().map(Vec::len), Some(texts.len()), "through {way}");
}

pub fn text_stays_text_in_units_shells_and_yaml(site: &Site) {
    let mut texts = vec(ODD, 600).new_tree(&mut TestRunner::deterministic()).expect("some texts").current();
    let words =
        ["", ";", "\\;", "yes", "No", "y", "on", "~", "null", "1e3", "0o17", "017", "1_000", "0b1", "1:30", "<<"];
    texts.extend(words.map(str::to_owned));
    // Every character is escaped, as the inventory has one line for each key.
    let escaped = texts.iter().map(|text| String::from_iter(text.chars().map(|c| format!("\\U{:08x}", u32::from(c)))));
    let list = format!("[{}]", String::from_iter(escaped.map(|text| format!("\"{text}\","))));
    site.inventory.set("vars.texts", &list);
    site.inventory.set("components.kubelet.config.texts", &list);
    site.inventory.write("playbooks/odd.toml", PLAYBOOK);
    for (name, text) in [("odd.sh", SCRIPT), ("odd.service", UNIT), ("odd.yaml", YAML)] {
        site.inventory.write(&format!("templates/{name}.j2"), text);
    }
    site.kpush("up --only odd").exits(0);

    let w1 = site.lab.host("w1");
    for path in ["/run/from-unit", "/run/from-shell"] {
        let arrived = w1.attempt(&format!("cat {path}")).exits(0).stdout;
        assert_intact(path, &json!(Vec::from_iter(arrived.split_terminator('\0'))), &texts);
    }
    assert_intact("the filter json", &as_kubernetes_reads(site, &w1.sh("cat /etc/odd.yaml")), &texts);
    site.kpush("render --out rendered --limit w1 --only kubelet").exits(0);
    let config = std::fs::read_to_string(site.inventory.folder.join("rendered/w1/etc/kubernetes/kubelet.yaml"));
    assert_intact("a component's config", &as_kubernetes_reads(site, &config.expect("a rendered file")), &texts);
}

pub fn routes_heal_and_a_default_proxy_gets_no_traffic(site: &Site) {
    let (m1, w1) = (site.lab.host("m1"), site.lab.host("w1"));
    let state = "ip route show root 10.244.0.0/16 | grep via || true; iptables -t nat -S | grep kpush || true; sysctl -n net.ipv4.ip_forward";
    let sound = w1.sh(state);
    let system =
        "sed -i '1i net.ipv4.ip_forward=0' /etc/sysctl.conf; sysctl -q --system; sysctl -n net.ipv4.ip_forward";
    assert_eq!(w1.sh(system), "1");
    w1.sh("ip route show root 10.244.0.0/16 | grep via | while read -r range _; do ip route del $range; done
        iptables -t nat -D POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -m comment --comment kpush -j MASQUERADE
        sysctl -q net.ipv4.ip_forward=0");
    assert!(sound.contains("via") && sound.contains("MASQUERADE"), "{sound}");
    wait::until_equal("the host has mended itself", &sound, || Ok(w1.sh(state)));

    let state = "iptables -t nat -S OUTPUT | grep KUBE-SERVICES || true; cat /proc/sys/net/ipv4/conf/eth0/forwarding";
    let sound = w1.sh(state);
    w1.sh("iptables -t nat -F OUTPUT; echo 0 >/proc/sys/net/ipv4/conf/eth0/forwarding");
    assert!(sound.contains("KUBE-SERVICES"), "{sound}");
    wait::until_equal("Services and forwarding are back", &sound, || Ok(w1.sh(state)));

    m1.sh("systemctl set-environment HTTPS_PROXY=http://127.0.0.1:9");
    m1.restart_api_server();
    m1.sh("systemctl unset-environment HTTPS_PROXY");
    // The API server fetches this from the kubelet, as it does a pod's log.
    let through_the_api = || site.kubectl().attempt("get --raw /api/v1/nodes/w1/proxy/healthz").result();
    wait::until_equal("the API server reaches the kubelet", "ok", through_the_api);
    wait::until("the cluster is healthy", || site.kpush("status").result());
    site.kubectl().await_cluster();
}
