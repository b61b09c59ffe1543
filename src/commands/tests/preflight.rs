//! Each preflight finding, its message, and which runs it stops. `Fixture::refusal` proves that no host was touched.

use std::sync::{Arc, Mutex};

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_within};
use crate::error::Error;
use crate::event::{Event, Events};
use crate::family::Family;
use crate::host::simulated::{Machine, Simulated};
use crate::pipeline::membership::IfUnreachable;
use crate::pipeline::{self, Options};
use crate::probe::conditions::{Disk, Firewall, Listener, Port, SeLinux};
use crate::probe::drop_ins::DropIn;
use crate::probe::{Resolver, Route};

const GIB: u64 = 1 << 30;

/// A fault: the inventory key that switches its check off, if there is one, and a function that gives a host the fault.
type Fault = (&'static str, fn(&mut Machine));

const FAULTS: [Fault; 27] = [
    ("clock", |host| host.conditions.clock = host.conditions.clock.map(|time| time - 95)),
    ("memory", |host| host.facts.memory = Some(256)),
    ("disk", |host| host.conditions.disks = vec![disk(GIB / 2, 4 * GIB)]),
    ("disk", |host| host.conditions.disks = vec![disk(9 * GIB, 100 * GIB)]),
    ("disk", |host| host.conditions.disks = vec![disk(14 * GIB, 100 * GIB); 3]),
    ("leftovers", |host| host.conditions.cni_files = ["/etc/cni/net.d/10-containerd-net.conflist".to_owned()].into()),
    ("leftovers", |host| host.conditions.bridge = "10.88.0.1/16".parse().ok()),
    ("leftovers", |host| host.conditions.read_only = ["/usr/local/bin".to_owned()].into()),
    ("leftovers", |host| {
        let path = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf".to_owned();
        host.drop_ins = vec![DropIn { unit: "kubelet.service".to_owned(), path, changes_start: true }];
    }),
    ("leftovers", |host| host.units.entry("containerd.service".to_owned()).or_default().masked = true),
    ("leftovers", |host| {
        host.conditions.containerd_folders = [("root".to_owned(), "/srv/containerd".to_owned())].into()
    }),
    ("leftovers", |host| host.conditions.containerd_users = ["k8s.io", "moby"].map(str::to_owned).into()),
    ("leftovers", |host| host.conditions.containerd_without_cri = ["/etc/containerd/conf.d/a.toml".to_owned()].into()),
    ("kernel", |host| host.conditions.unloadable = ["br_netfilter".to_owned()].into()),
    ("kernel", |host| host.conditions.cgroup_controllers = ["cpu", "cpuset", "pids"].map(str::to_owned).into()),
    ("selinux", |host| host.conditions.selinux = SeLinux::ConfinesHaproxy),
    ("ranges", |host| host.facts.routes.push(route("10.100.0.0/16", Some("198.51.100.1")))),
    ("ranges", |host| host.facts.routes.push(route("10.128.0.0/9", None))),
    ("firewall", |host| host.conditions.firewall = Some(Firewall::Ufw)),
    ("firewall", |host| host.conditions.firewall = Some(Firewall::Firewalld)),
    ("firewall", |host| {
        host.facts.routes.push(route("198.51.100.0/24", None));
        host.conditions.firewall = Some(Firewall::Firewalld);
        host.conditions.trusted = vec!["10.244.0.0/16".parse().unwrap()];
    }),
    ("firewall", |host| host.dropped_ports = [10250].into()),
    ("ports", |host| host.conditions.listeners.push(listener("::", 10250))),
    ("", |host| host.facts.resolver = Resolver::Loopback),
    ("", |host| host.facts.resolver = Resolver::Empty("/etc/resolv.conf")),
    ("", |host| host.facts.systemd = 239),
    ("", |host| host.facts.routes.push(route("198.51.100.0/28", Some("198.51.100.20")))),
];

fn disk(free: u64, size: u64) -> Disk {
    Disk { folder: "/var/lib".to_owned(), free, size }
}

fn route(to: &str, via: Option<&str>) -> Route {
    Route::new(to.parse().unwrap(), via.map(|via| via.parse().unwrap()))
}

fn listener(address: &str, port: u16) -> Listener {
    Listener { port: Port::tcp(port), address: address.parse().unwrap(), holder: Some("nginx (pid 812)".to_owned()) }
}

/// Bare hosts whose clocks are right.
fn fixture(masters: usize, workers: usize) -> Fixture {
    let mut fixture = Fixture::new(masters, workers);
    fixture.world.machines.values_mut().for_each(|host| host.conditions.clock = Some(fixture.today.unix_timestamp()));
    fixture
}

/// The warnings of an `up` that must not be refused.
async fn warnings(fixture: &mut Fixture) -> Vec<String> {
    let heard = Arc::<Mutex<Vec<String>>>::default();
    let events = Events::new({
        let heard = Arc::clone(&heard);
        move |event| {
            if let Event::Warning { message } = event {
                heard.lock().unwrap().push(message);
            }
        }
    });
    let project = fixture.project();
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let prepared = pipeline::prepare(&project, &fleet, &Options::default(), fixture.today, &events).await;
    prepared.unwrap_or_else(|error| panic!("{error}"));
    heard.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn each_finding_refuses_a_bare_host_and_only_its_own_key_lifts_it() {
    let (mut fixture, mut text) = (fixture(1, 2), String::new());
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    for (key, plant) in FAULTS {
        plant(fixture.world.host("w1"));
        let refusal = fixture.refusal(&up()).await;
        let others = FAULTS.iter().map(|(other, _)| *other).filter(|other| !other.is_empty() && *other != key);
        let others: std::collections::BTreeSet<_> = others.map(|other| format!("{other} = false\n")).collect();
        fixture.append(&format!("[preflight]\n{}", String::from_iter(others)));
        assert_eq!(fixture.refusal(&up()).await, refusal);
        if !key.is_empty() {
            fixture.replace(
                "\"w1=198.51.100.21\"",
                &format!("{{ name = 'w1', address = '198.51.100.21', preflight.{key} = false }}"),
            );
            assert_eq!(warnings(&mut fixture).await, [""; 0]);
        }
        text += &format!("{refusal}\n\n");
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
    }
    assert_snapshot!(text);
}

#[tokio::test(start_paused = true)]
async fn all_that_is_wrong_is_in_one_report() {
    let mut fixture = fixture(3, 5);
    fixture.today += time::Duration::hours(26);
    for master in ["m1", "m2", "m3"] {
        fixture.world.host(master).facts.memory = Some(1024);
    }
    fixture.world.host("m1").conditions.listeners = vec![listener("127.0.0.1", 2379), listener("192.0.2.9", 6443)];
    let m2 = fixture.world.host("m2");
    (m2.dropped_ports, m2.conditions.firewall) = ([2380, 6443, 10250].into(), Some(Firewall::Firewalld));
    fixture.world.host("w1").refusal = Some(Error::failed("systemd is not running"));
    fixture.world.host("w2").write("/var/lib/rancher/k3s/agent/etc", "");
    fixture.world.host("w2").facts.package_manager = None;
    let w3 = fixture.world.host("w3");
    w3.facts.addresses = ["192.0.2.1", "203.0.113.1"].map(|address| address.parse().unwrap()).into();
    w3.facts.routes.push(route("10.244.3.0/24", None));
    for twin in ["w4", "w5"] {
        let host = fixture.world.host(twin);
        host.facts.addresses = ["198.51.100.24", "198.51.100.25"].map(|address| address.parse().unwrap()).into();
        host.conditions.boot_id = Some("one boot".to_owned());
    }
    assert_snapshot!(fixture.refusal(&up()).await);
}

#[tokio::test(start_paused = true)]
async fn each_engine_has_its_own_needs() {
    let mut fixture = fixture(1, 1);
    let host = fixture.world.host("w1");
    host.facts.routes.push(route("0.0.0.0/0", Some("198.51.100.1")));
    host.dropped_ports.insert(179);
    host.conditions.listeners = vec![Listener { port: Port { number: 8472, protocol: "udp" }, ..listener("::", 0) }];
    let inventory = fixture.inventory();
    for (engine, finding) in [
        ("'flannel'", "w1: nginx (pid 812) listens on 8472/udp, which the pod network needs"),
        ("'flannel'\nflannel.backend = 'host-gw'", "through a router, and flannel's host-gw needs one layer-2 segment"),
        ("'calico'\ncalico.encapsulation = 'ipip'", "w1: other hosts cannot reach it on 179/tcp"),
    ] {
        fixture.write("kpush.toml", inventory.replace("\"routes\"", engine));
        let refusal = fixture.refusal(&up()).await;
        assert!(refusal.contains(finding) && refusal.matches("error: ").count() == 1, "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_master_that_refuses_the_login_is_not_also_called_silent() {
    let mut fixture = fixture(1, 1);
    fixture.world.host("m1").refusal = Some(Error::failed("its host key has changed"));
    assert_eq!(fixture.refusal(&up()).await, "error: m1: its host key has changed");
}

#[tokio::test(start_paused = true)]
async fn what_only_looks_wrong_is_no_finding() {
    let mut fixture = fixture(1, 1);
    fixture.today += time::Duration::minutes(50);
    fixture.append("[components.kubelet]\nconfig = { resolvConf = '/etc/pods.conf', evictionHard = {}, port = 10251 }");
    fixture.append("[components.containerd]\nconfig.root = '/srv/containerd'");
    let host = fixture.world.host("w1");
    host.conditions.clock = host.conditions.clock.map(|time| time + 25);
    host.conditions.disks = vec![disk(9 * GIB, 100 * GIB)];
    host.conditions.listeners = vec![listener("192.0.2.9", 10256), listener("::", 2379), listener("::", 10250)];
    (host.conditions.firewall, host.conditions.trusted) = (Some(Firewall::Ufw), vec!["10.0.0.0/8".parse().unwrap()]);
    let folders = [("root", "/srv/containerd/"), ("state", "/run/containerd")];
    host.conditions.containerd_folders = folders.map(|(key, folder)| (key.to_owned(), folder.to_owned())).into();
    host.facts.resolver = Resolver::Loopback;
    host.facts.routes = vec![route("10.0.0.0/8", Some("198.51.100.1")), route("0.0.0.0/1", None)];
    assert_eq!(warnings(&mut fixture).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn clones_selinux_and_a_held_package_lock_are_only_warnings() {
    let mut fixture = fixture(1, 10);
    for host in fixture.world.machines.values_mut() {
        (host.conditions.machine_id, host.conditions.selinux) = (Some("image".to_owned()), SeLinux::Enforcing);
    }
    fixture.world.host("w2").package_lock_held = true;
    assert_snapshot!(warnings(&mut fixture).await.join("\n"));
}

#[tokio::test(start_paused = true)]
async fn a_running_cluster_is_warned_and_stays_manageable_but_a_newcomer_is_refused() {
    let mut fixture = fixture(1, 2).installed().await;
    assert_eq!(warnings(&mut fixture).await, [""; 0]);
    let healthy = fixture.world.clone();
    for (key, plant) in FAULTS {
        plant(fixture.world.host("w1"));
        let host = fixture.world.host("w1");
        // A running node gets no warning about ports: its own services hold them, and no peer is asked to dial it.
        let is_of_ports = !host.dropped_ports.is_empty() || !host.conditions.listeners.is_empty();
        // Nor is it warned about drop-ins and CNI files, which are the operator's business once it has joined.
        let expected = usize::from(!is_of_ports && host.drop_ins.is_empty() && host.conditions.cni_files.is_empty());
        assert_eq!(warnings(&mut fixture).await.len(), expected, "{key}");
        fixture.world = healthy.clone();
    }

    fixture.today += time::Duration::days(2);
    FAULTS.iter().for_each(|(_, plant)| plant(fixture.world.host("w1")));
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    // Preflight lets a masked unit pass too, but systemd refuses to enable it.
    assert!(fixture.failure(&up()).await.contains("containerd.service is masked"));
    fixture.world.host("w1").units.get_mut("containerd.service").unwrap().masked = false;
    fixture.converge().await;
    fixture.run(&Command::Remove(vec!["w1".to_owned()], IfUnreachable::Refuse)).await;

    let (inventory, add) = (fixture.inventory(), Command::Add(vec!["w1=198.51.100.21".to_owned()]));
    assert!(fixture.refusal(&add).await.contains("w1: it has 256 MiB of memory"));
    assert_eq!(fixture.inventory(), inventory);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_that_would_break_a_working_kubelet_is_refused_all_the_same() {
    let mut fixture = fixture(1, 0);
    fixture.world.host("m1").facts.cgroup_v2 = false;
    let mut fixture = fixture.installed().await;
    fixture.publish("kubernetes", "1.35.0", "");
    assert!(fixture.refusal(&Command::Upgrade("kubernetes", "1.35.0")).await.contains("m1: it has cgroup v1"));
}

#[tokio::test(start_paused = true)]
async fn a_half_installed_host_is_not_refused_for_what_kpush_put_there() {
    let mut fixture = fixture(1, 1);
    fixture.run(&up_within("", "host,pki,etcd,network")).await;
    let host = fixture.world.host("m1");
    assert!(!host.facts.routes.is_empty() && !host.store.is_empty());
    host.conditions.listeners = vec![listener("127.0.0.1", 2379)];
    host.conditions.disks = vec![disk(GIB / 2, 4 * GIB)];
    assert_eq!(warnings(&mut fixture).await.len(), 1);

    fixture.world.host("m1").conditions.listeners.push(listener("0.0.0.0", 6443));
    assert!(fixture.refusal(&up()).await.starts_with("error: m1: nginx (pid 812) listens on 6443/tcp"));
}

#[tokio::test(start_paused = true)]
async fn findings_stop_neither_a_users_playbook_nor_a_run_that_leaves_the_host_out() {
    let mut fixture = fixture(1, 2);
    FAULTS.iter().for_each(|(_, plant)| plant(fixture.world.host("w1")));
    fixture.write("playbooks/motd.toml", "[[files]]\npath = '/etc/motd'\ncontent = 'hello'");
    fixture.run(&up_within("", "motd")).await;
    assert_eq!(fixture.world.host("w1").files["/etc/motd"].text, "hello");
    fixture.run(&up_within("masters,w2", "")).await;
    assert!(fixture.refusal(&up_within("w1", "")).await.contains("w1: its clock is 1m 33s behind"));
}

#[tokio::test(start_paused = true)]
async fn the_kubelet_gets_the_resolver_behind_a_local_cache() {
    let mut fixture = fixture(1, 0);
    fixture.world.host("m1").facts.resolver = Resolver::Usable("/run/dnsmasq/resolv.conf");
    fixture.converge().await;
    let config = &fixture.world.host("m1").files["/etc/kubernetes/kubelet.yaml"].text;
    assert!(config.contains("resolvConf: /run/dnsmasq/resolv.conf\n"), "{config}");
}

#[tokio::test(start_paused = true)]
async fn carriage_returns_in_a_users_files_never_reach_a_unit() {
    let mut fixture = fixture(1, 0);
    let file = |name: &str| format!("[[files]]\r\npath = '/etc/systemd/system/{name}.service'\r\n");
    let (a, b) = (file("a"), file("b"));
    fixture.write(
        "playbooks/app.toml",
        format!("{a}template = 'a.j2'\r\n{b}content = '''\r\n[Service]\r\nUser=app\r\n'''\r\n"),
    );
    fixture.write("templates/a.j2", "\u{feff}[Service]\r\n{% include 'user.j2' %}\r\n");
    fixture
        .write("templates/user.j2", Vec::from_iter("\u{feff}User=app\r\n".encode_utf16().flat_map(u16::to_le_bytes)));
    fixture.run(&up_within("", "app")).await;
    for name in ["a", "b"] {
        assert_eq!(fixture.world.host("m1").unit_file(&format!("{name}.service")).unwrap(), "[Service]\nUser=app\n");
    }
}

#[tokio::test(start_paused = true)]
async fn a_master_with_an_etcd_of_its_own_is_refused() {
    let mut fixture = fixture(1, 0);
    let host = fixture.world.host("m1");
    host.write("/lib/systemd/system/etcd.service", "[Service]\nExecStart=/usr/bin/etcd\n");
    host.start("etcd.service", tokio::time::Instant::now()).unwrap();
    host.conditions.foreign_etcd_data = ["/var/lib/etcd/default".to_owned()].into();
    let refusal = fixture.refusal(&up()).await;
    assert!(
        refusal.contains("etcd.service is running") && refusal.contains("/var/lib/etcd/default is in"),
        "{refusal}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_blocked_udp_port_of_the_pod_network_is_found_on_a_worker_and_on_the_only_master() {
    let mut fixture = fixture(1, 1);
    fixture.replace("\"routes\"", "\"flannel\"");
    fixture.world.machines.values_mut().for_each(|host| host.conditions.unheard_datagrams = [(Family::V4, 7)].into());
    for (host, caller) in [("w1", "m1"), ("m1", "w1")] {
        fixture.world.host(host).dropped_ports = [8472].into();
        let refusal = fixture.refusal(&up()).await;
        let finding = format!("error: {host}: other hosts cannot reach it on 8472/udp\n  8472/udp from {caller}: ");
        assert!(refusal.starts_with(&finding), "{refusal}");
        fixture.world.host(host).dropped_ports.clear();
    }
    assert_eq!(warnings(&mut fixture).await, [""; 0]);
}
