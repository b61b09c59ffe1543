//! The probe's parsers: what was written is what is read, and no answer makes them panic.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::process::Command;

use ipnet::Ipv4Net;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use super::cluster::ClusterState;
use super::conditions::{CONDITIONS_SH, Conditions, Firewall, SeLinux};
use super::health::{Check, HealthRequest};
use super::sections::Sections;
use super::stamp::Stamp;
use super::workloads::Workloads;
use super::{HostState, READ_SH, Request, Resolver, is_damaged, read_stored};
use crate::names::seeded;

const FACTS: &str = "\n@@facts\nhostname m1\narch x86_64\nsystemd 252 (252.38-1)\nmtu:eth0 1450\n";

const ANSWER: &str = "\n@@lease-of-kpush\nid live ops since noon\n@@resolvers\n/etc/resolv.conf 192.0.2.53\n\
    @@routes\neth0\t007100CB\t00000000\t0001\t0\t0\t0\t00FFFFFF\n@@addresses\n  |-- 203.0.113.11\n     /32 host LOCAL\n\
    @@conditions\nclock 1800000000\nmemory 2000000\ndisk 1000 9000 4096 /var/lib\nfirewall ufw\ntrusts 10.0.0.0/8\n\
    @@listeners\ntcp 2379 0100007F LISTEN users:((\"etcd\",pid=7,fd=3))\n@@sysctls\n==> net/ipv4/ip_forward <==\n1\n\
    @@store\n12 zz\n@@programs\n81ed zz 12 /usr/local/bin/etcd\n@@units\nId=etcd.service\nNRestarts=2\nMainPID=7\n\
    @@checks\n0 7 refused\n@@files\n81a4 root:root 3 /etc/hosts\n\n@@contents\nabc";

fn parse(sections: &str) -> HostState {
    Request::default().parse(format!("{FACTS}{sections}\n@@contents\n").as_bytes()).unwrap()
}

/// Runs `script` in an empty scratch folder, and returns its standard output.
fn sh(script: &str) -> String {
    let (folder, script) = (TempDir::new().unwrap(), format!("{READ_SH}{CONDITIONS_SH}STATE=.\n{script}"));
    let output = Command::new("sh").args(["-c", &script]).current_dir(&folder).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

fn conditions(output: &str) -> Conditions {
    Conditions::parse(&Sections::new(output.as_bytes()))
}

fn as_proc_has_it(octets: &[u8]) -> String {
    octets.as_chunks::<4>().0.iter().map(|word| format!("{:08X}", u32::from_le_bytes(*word))).collect()
}

#[test]
fn pods_never_get_a_loopback_resolver() {
    const RESOLVED: &str = "/run/systemd/resolve/resolv.conf";
    let cases = [
        (
            "/etc/resolv.conf 192.0.2.53\n/run/systemd/resolve/resolv.conf 192.0.2.1",
            Resolver::Usable("/etc/resolv.conf"),
        ),
        ("/etc/resolv.conf 127.0.0.53\n/run/systemd/resolve/resolv.conf fe80::1%2", Resolver::Usable(RESOLVED)),
        ("/etc/resolv.conf 127.0.0.53\n/run/systemd/resolve/resolv.conf", Resolver::Empty(RESOLVED)),
        ("/etc/resolv.conf ::1\n/run/dnsmasq/resolv.conf 192.0.2.1", Resolver::Usable("/run/dnsmasq/resolv.conf")),
        ("/etc/resolv.conf 127.0.0.53\n/run/systemd/resolve/resolv.conf 127.0.0.1", Resolver::Loopback),
        ("/etc/resolv.conf 192.0.2.53 127.0.1.1", Resolver::Loopback),
        ("/etc/resolv.conf 0.0.0.0", Resolver::Loopback),
        ("", Resolver::Empty("/etc/resolv.conf")),
    ];
    for (files, resolver) in cases {
        assert_eq!(parse(&format!("@@resolvers\n{files}")).facts.resolver, resolver, "{files}");
    }
    let file = r"printf '#nameserver ::1\n\nnameserver\t192.0.2.1 # a\nnameserver 192.0.2.2' >a";
    assert_eq!(sh(&format!("{file}; show_resolvers none a")), "\n@@resolvers\n\na 192.0.2.1 192.0.2.2");
}

#[test]
fn real_listeners_are_found_until_their_playbook_has_a_stamp() {
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (tcp_port, udp_port) = (tcp.local_addr().unwrap().port(), udp.local_addr().unwrap().port());
    let ask = format!("show_listeners a:tcp:{tcp_port} b:udp:{udp_port}");
    let ports = |script: &str| {
        let found = conditions(&sh(script)).listeners.into_iter();
        Vec::from_iter(found.filter(|found| found.address == Ipv4Addr::LOCALHOST).map(|found| found.port.to_string()))
    };
    assert_eq!(ports(&ask), [format!("{tcp_port}/tcp"), format!("{udp_port}/udp")]);
    assert_eq!(ports(&format!("mkdir stamps; : >stamps/a.json; {ask}")), [format!("{udp_port}/udp")]);
}

#[test]
fn a_containerd_that_is_there_already_is_read_for_its_folders_and_its_users() {
    let config =
        r#"printf '%s\n' '#state = "/x"' ' root="/srv/my data" # moved' '[plugins.a]' 'state = "/y"' >config.toml"#;
    let tasks = "mkdir -p io.containerd.runtime.v2.task/moby/one io.containerd.runtime.v2.task/idle";
    let seen = conditions(&sh(&format!("{config}\n{tasks}\nsection conditions; show_containerd . .")));
    assert_eq!(Vec::from_iter(seen.containerd_folders), [("root".to_owned(), "/srv/my data".to_owned())]);
    assert_eq!(Vec::from_iter(seen.containerd_users), ["moby"]);
}

#[test]
fn drop_ins_that_turn_off_containerds_cri_plugin_are_found() {
    let seen = conditions(&sh(r#"mkdir conf.d
        echo 'disabled_plugins = ["cri"]' >conf.d/a.toml
        printf '%s\n' 'disabled_plugins = [' ' "zfs",' " 'io.containerd.grpc.v1.cri'," ']' >conf.d/b.toml
        printf '%s\n' '# disabled_plugins = ["cri"]' 'disabled_plugins = []' '[plugins."io.containerd.cri.v1"]' >conf.d/c.toml
        section conditions; show_containerd . ."#));
    assert_eq!(Vec::from_iter(seen.containerd_without_cri), ["./conf.d/a.toml", "./conf.d/b.toml"]);
}

#[test]
fn another_etcds_data_is_told_from_kpushs_own() {
    let seen = conditions(&sh("mkdir default lost+found removed-1; section conditions; show_foreign_etcd_data ."));
    assert_eq!(Vec::from_iter(seen.foreign_etcd_data), ["./default"]);
}

/// The test writes files in each firewall's real format, and replaces the firewalls' programs with stand-ins.
#[test]
fn firewalls_are_read_from_their_files() {
    let firewalld = r#"mkdir -p firewalld/zones; systemctl() { :; }
        printf '<zone target="ACCEPT">\n  <source address="10.244.0.0/16"/>\n</zone>\n' >firewalld/zones/trusted.xml"#;
    let ufw = r"mkdir ufw default; ufw() { :; }; echo ENABLED=yes >ufw/ufw.conf
        printf -- '-A ufw-user-input -s %s -j %s\n' 10.0.0.0/8 DROP 10.244.0.0/16 ACCEPT >ufw/user.rules";
    let cases = [
        (firewalld, ":", Some(Firewall::Firewalld), "10.244.0.0/16"),
        (firewalld, "rm -r firewalld/zones", Some(Firewall::Firewalld), ""),
        (firewalld, "echo DefaultZone=trusted >firewalld/firewalld.conf", Some(Firewall::Firewalld), "0.0.0.0/0"),
        (firewalld, "systemctl() { false; }", None, ""),
        (ufw, ":", Some(Firewall::Ufw), "10.244.0.0/16"),
        (ufw, r#"echo 'DEFAULT_INPUT_POLICY="ACCEPT"' >default/ufw"#, Some(Firewall::Ufw), "0.0.0.0/0"),
        (ufw, "echo ENABLED=no >ufw/ufw.conf", None, ""),
    ];
    for (files, change, firewall, trusted) in cases {
        let seen = conditions(&sh(&format!("{files}\n{change}\nsection conditions; show_firewall .")));
        assert_eq!((seen.firewall, seen.trusted.first().copied()), (firewall, trusted.parse().ok()), "{change}");
    }
}

#[test]
fn firewalls_and_name_servers_are_read_in_ipv6() {
    let ufw = r"mkdir ufw default; ufw() { :; }; echo ENABLED=yes >ufw/ufw.conf; echo IPV6=yes >default/ufw
        echo '-A ufw6-user-input -s fd00:10:244::/56 -j ACCEPT' >ufw/user6.rules";
    let firewalld = r#"mkdir -p firewalld/zones; systemctl() { :; }
        echo '<source address="FD00:10:244::/56"/>' >firewalld/zones/trusted.xml"#;
    let cases = [(ufw, ":", false), (ufw, "echo IPV6=no >default/ufw", true), (firewalld, ":", false)];
    for (files, change, drops) in cases {
        let seen = conditions(&sh(&format!("{files}\n{change}\nsection conditions; show_firewall .")));
        assert_eq!((seen.trusted, seen.firewall_drops_ipv6), (vec!["fd00:10:244::/56".parse().unwrap()], drops));
    }
    let seen = conditions(&sh("printf 'nameserver %s\\n' fe80::1%eth0 ::ffff:192.0.2.1 >r; show_resolvers r"));
    assert_eq!(Vec::from_iter(seen.name_servers["r"].iter().map(IpAddr::to_string)), ["fe80::1", "192.0.2.1"]);
}

#[test]
fn a_firewall_lets_vrrp_in_by_its_protocol_or_by_one_address() {
    let ufw = "mkdir ufw; ufw() { :; }; echo ENABLED=yes >ufw/ufw.conf; rule() { echo \"$1\" >ufw/user.rules; }";
    let firewalld = "mkdir -p firewalld/zones; systemctl() { :; }; rule() { echo \"$1\" >firewalld/zones/public.xml; }";
    let cases = [
        (ufw, "-A ufw-user-input -p 112 -j ACCEPT", true, ""),
        (ufw, "-A ufw-user-input -s 198.51.100.12 -j ACCEPT", false, "198.51.100.12/32"),
        (firewalld, r#"<protocol value="vrrp"/>"#, true, ""),
        (firewalld, r#"<port port="112" protocol="tcp"/>"#, false, ""),
    ];
    for (files, rule, allows, trusted) in cases {
        let seen = conditions(&sh(&format!("{files}\nrule '{rule}'\nsection conditions; show_firewall .")));
        assert_eq!((seen.allows_vrrp, seen.trusted.first().copied()), (allows, trusted.parse().ok()), "{rule}");
    }
}

#[test]
fn selinux_is_read_with_its_boolean_for_haproxy() {
    let read = |enforce: u8, any: u8| {
        conditions(&format!("\n@@conditions\nselinux:enforce {enforce}\nselinux:haproxy_connect_any {any}\n")).selinux
    };
    assert_eq!(
        [read(0, 0), read(1, 0), read(1, 1)],
        [SeLinux::NotEnforcing, SeLinux::ConfinesHaproxy, SeLinux::Enforcing]
    );
}

#[test]
fn a_stored_file_is_either_newer_or_damaged() {
    for (text, newer) in [(r#"{"format":2}"#, true), (r#"{"format":4294967296}"#, true), ("[2]", false), ("{}", false)]
    {
        let error = read_stored::<Stamp>("stamp", text.as_bytes(), 1).unwrap_err();
        assert_eq!(error.message.contains("has format"), newer, "{error}");
        assert_eq!(is_damaged::<Stamp>(Some(text.as_bytes()), 1), !newer, "{text}");
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn files_arrive_whatever_they_hold(
        files in btree_map("/[a-z @=]{0,6}[a-z]", vec(prop_oneof![
            vec(any::<u8>(), 0..9),
            Just(b"\n@@contents\n".to_vec()),
            Just(b"\n@@facts\narch mips\n".to_vec()),
        ], 0..4).prop_map(|pieces| pieces.concat()), 0..4),
    ) {
        let listing: String = files.iter().map(|(path, bytes)| format!("81a4 root:root {} {path}\n", bytes.len())).collect();
        let mut answer = format!("{FACTS}@@files\n{listing}\n@@contents\n").into_bytes();
        answer.extend(files.values().flatten());
        let state = Request::default().parse(&answer).unwrap();
        prop_assert!(state.files.iter().map(|(path, file)| (path, file.content.as_ref().unwrap())).eq(&files));
        answer.pop();
        prop_assert!(Request::default().parse(&answer).is_err());
    }

    #[test]
    fn routes_and_listeners_are_read_as_the_kernel_writes_them(
        to in any::<Ipv4Addr>(), length in 0..=32u8, via in any::<Ipv4Addr>(), six in any::<Ipv6Addr>(), port in any::<u16>(),
    ) {
        let to = Ipv4Net::new(to, length).unwrap().trunc();
        let [net, gateway, mask] = [to.addr(), via, to.netmask()].map(|address| as_proc_has_it(&address.octets()));
        let state = parse(&format!(
            "@@routes\neth0\t{net}\t{gateway}\t0003\t0\t0\t0\t{mask}\n@@listeners\ntcp {port} {gateway} \nudp {port} {} ",
            as_proc_has_it(&six.octets()),
        ));
        let route = &state.facts.routes[0];
        prop_assert_eq!((route.to, route.via.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), route.mtu), (to.into(), via.into(), Some(1450)));
        let listeners = state.conditions.listeners.iter().map(|listener| (listener.address, listener.port.number));
        prop_assert_eq!(Vec::from_iter(listeners), [(IpAddr::from(via), port), (six.to_canonical(), port)]);
    }

    #[test]
    fn a_damaged_answer_is_read_or_refused(
        damage in vec((any::<Index>(), 0..6usize, "([ \t\n@=:/é\"(-]|[0-9A-F]{1,9}|9{20}){0,3}"), 0..5),
    ) {
        let health = HealthRequest { units: ["etcd.service".to_owned()].into(), checks: [Check::Etcd].into(), node: None };
        let mut answer = format!("{FACTS}{ANSWER}").into_bytes();
        for (place, length, insert) in &damage {
            let start = place.index(answer.len());
            answer.splice(start..answer.len().min(start + length), insert.bytes());
        }
        match (Request { health, ..Request::default() }).parse(&answer) {
            Ok(state) => prop_assert!(state.content("/etc/hosts").is_none_or(|content| answer.ends_with(content))),
            Err(error) => prop_assert!(!damage.is_empty(), "{error}"),
        }
        prop_assert!(ClusterState::parse(&Default::default(), &answer).0.api.is_none());
        prop_assert!(Workloads::parse(&answer).is_err());
    }
}
