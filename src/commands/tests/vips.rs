//! The floating address. At every action, the world checks that a holder has handed it over before it is interrupted.

use std::net::IpAddr;
use std::time::Duration;

use insta::assert_snapshot;
use tokio::time::sleep;

use super::credentials::issue;
use super::fixture::Command::{self, Add, Remove, Upgrade};
use super::fixture::{Fixture, end_maintenance, start_maintenance, up, up_with, up_within};
use super::reboots::reboot;
use super::restores::{back_up, replace_masters};
use crate::host::simulated::{CRASHES, Machine, VRRP, YIELD};
use crate::pipeline::Operation;
use crate::pipeline::membership::IfUnreachable;
use crate::pki::kubeconfig::Holder;
use crate::plan::Restarts;
use crate::probe::conditions::Firewall;
use crate::probe::vip::{CONFIG_PATH, UNIT, peers_in};
use crate::probe::{Facts, Route};
use crate::ui::{self, Fit};

const VIP: &str = "198.51.100.100";
const KEY: &str = "api_vip = \"198.51.100.100\"";

/// The route of the network that the simulated hosts share.
pub fn link() -> Route {
    Route { to: "198.51.100.0/25".parse().unwrap(), via: None, mtu: None, interface: "ens3".to_owned() }
}

fn plug_in(fixture: &mut Fixture) {
    let lacks_it = |machine: &&mut Machine| !machine.facts.routes.contains(&link());
    fixture.world.machines.values_mut().filter(lacks_it).for_each(|machine| machine.facts.routes.push(link()));
}

/// Bare hosts on one network, with a spare master m4.
fn without_vip(masters: usize, workers: usize) -> Fixture {
    let mut fixture = Fixture::new(masters, workers);
    let spare = Machine::bare(Facts::placeholder("m4", "198.51.100.14".parse().unwrap()));
    fixture.world.machines.insert("198.51.100.14".to_owned(), spare);
    plug_in(&mut fixture);
    fixture
}

fn with_vip(masters: usize, workers: usize) -> Fixture {
    let fixture = without_vip(masters, workers);
    fixture.set("cluster", KEY);
    fixture
}

fn watch() -> Command {
    up_with(|options| options.restarts = Restarts::Deferred)
}

fn holders(fixture: &mut Fixture) -> Vec<String> {
    fixture.world.catch_up();
    fixture.world.holders().into_iter().map(str::to_owned).collect()
}

fn holder(fixture: &mut Fixture) -> String {
    let [holder] = holders(fixture).try_into().unwrap();
    holder
}

fn peers(fixture: &mut Fixture, name: &str) -> Vec<String> {
    let config = &fixture.world.host(name).process(UNIT).unwrap().inputs[CONFIG_PATH];
    peers_in(config).map(|peer| peer.to_string().replace("198.51.100.1", "m")).collect()
}

async fn server(fixture: &mut Fixture) -> String {
    let kubeconfig = issue(fixture, Holder::admin("ann")).await.unwrap().kubeconfig;
    let parsed: serde_json::Value = serde_saphyr::from_str(&kubeconfig).unwrap();
    parsed["clusters"][0]["cluster"]["server"].as_str().unwrap().to_owned()
}

#[tokio::test(start_paused = true)]
async fn a_running_cluster_gains_changes_and_loses_it() {
    let mut fixture = without_vip(3, 1).installed().await;
    fixture.set("cluster", KEY);
    assert_eq!(server(&mut fixture).await, "https://198.51.100.11:6443");
    assert!(fixture.problems().await[0].ends_with("yet; `kpush up` adds it"));
    assert!(!fixture.plan(&up()).await.disrupts());
    fixture.converge().await;
    assert_eq!(server(&mut fixture).await, format!("https://{VIP}:6443"));
    let (status, name) = (fixture.status().await, holder(&mut fixture));
    assert!(status.healthy && ui::status::text(&status, Fit::Screen).contains(&format!("{name} holds the floating")));
    assert_snapshot!(fixture.world.host("m2").files[CONFIG_PATH].text);

    for (old, new, lost) in [(VIP, "198.51.100.101", VIP), ("api_vip", "# api_vip", "198.51.100.101")] {
        fixture.replace(old, new);
        // Neither `watch` nor a run of the API servers alone may end an address without asking.
        assert!(fixture.plan(&watch()).await.is_empty());
        assert!(fixture.plan(&up_within("", "kube-apiserver")).await.disrupts());
        let plan = fixture.plan(&up()).await;
        assert!(plan.disrupts() && plan.notes.concat().contains(&format!("names https://{lost}:6443 stops working")));
        fixture.converge().await;
        let lost: IpAddr = lost.parse().unwrap();
        assert!(fixture.world.machines.values().all(|machine| !machine.facts.addresses.contains(&lost)));
        assert_eq!(fixture.problems().await, [""; 0]);
    }
    assert!(fixture.world.machines.values().all(|machine| !machine.files.contains_key(CONFIG_PATH)));
    assert!(fixture.did("restart").iter().all(|line| line.ends_with(UNIT)));
}

#[tokio::test(start_paused = true)]
async fn status_names_the_masters_that_are_out_of_step() {
    let mut fixture = without_vip(3, 0).installed().await;
    let bare = fixture.world.host("m3").clone();
    fixture.set("cluster", KEY);
    fixture.converge().await;
    fixture.replace("api_vip", "# api_vip");
    let kept = |name| format!("{name} has the floating address {VIP}, and the inventory does not; see `kpush plan`");
    assert_eq!(fixture.problems().await, ["m1", "m2", "m3"].map(kept));
    let renew = super::certificates::renew(&fixture);
    assert!(fixture.refusal(&renew).await.contains("new certificates would end it"));
    assert!(fixture.plan(&watch()).await.notes.concat().contains("would take the floating address from m1, m2, m3"));

    fixture.replace("# api_vip", "api_vip");
    *fixture.world.host("m3") = bare;
    let unable = format!("m3 cannot take over the floating address {VIP}; see `kpush plan`");
    assert!(fixture.problems().await.contains(&unable));
}

#[tokio::test(start_paused = true)]
async fn api_servers_restart_for_it_on_legacy_kubernetes_or_with_another_change() {
    let changes = [("1.16.4", "docker", ""), ("1.34.3", "containerd", "cert_sans = ['k8s.example']")];
    for (kubernetes, runtime, more) in changes {
        let mut fixture = Fixture::of(kubernetes, runtime, 1, 1);
        plug_in(&mut fixture);
        let mut fixture = fixture.installed().await;
        fixture.set("cluster", &format!("{KEY}\n{more}"));
        let watched = fixture.plan(&watch()).await;
        assert!(watched.is_empty() && watched.notes.concat().contains("m1 cannot hold"), "{:?}", watched.notes);
        fixture.converge().await;
        assert_eq!(fixture.did("restart"), ["m1: restart kube-apiserver.service"]);
        assert_eq!(holder(&mut fixture), "m1");
    }
}

#[tokio::test(start_paused = true)]
async fn an_api_endpoint_may_name_it_and_stays_the_default() {
    let fixture = with_vip(1, 1);
    fixture.set("cluster", "api_endpoint = \"k8s.example\"");
    let mut fixture = fixture.installed().await;
    assert_eq!((holder(&mut fixture), server(&mut fixture).await), ("m1".into(), "https://k8s.example:6443".into()));

    let mut fixture = with_vip(1, 1);
    fixture.set("cluster", &format!("api_endpoint = \"{VIP}\""));
    fixture.converge().await;
    let at = |line: &str| fixture.world.log.iter().position(|done| done == line).unwrap();
    assert!(at("m1: start kpush-keepalived.service") < at("w1: start kubelet.service"));
    let warns = |fixture: &Fixture| fixture.project().notes().concat().contains("needs a proxy of your own");
    assert!(!warns(&fixture));
    fixture.replace(&format!("api_endpoint = \"{VIP}"), &format!("api_endpoint = \"{VIP}:8443"));
    assert!(warns(&fixture));
}

#[tokio::test(start_paused = true)]
async fn it_cannot_go_while_hosts_reach_the_api_through_it() {
    for name in [VIP, "floating.example"] {
        let (fixture, endpoint) = (with_vip(1, 1), format!("api_endpoint = \"{name}\""));
        fixture.set("cluster", &endpoint);
        let mut fixture = fixture.installed().await;
        let written = fixture.inventory();
        for edited in [written.replace(KEY, ""), written.replace(KEY, "").replace(&endpoint, "")] {
            fixture.write("kpush.toml", edited);
            assert!(fixture.refusal(&up()).await.contains(&format!("their api_endpoint is {name}")));
        }
        fixture.write("kpush.toml", written.replace(&endpoint, "api_endpoint = \"gone.example\""));
        assert!(fixture.problems().await.concat().contains("m1 cannot reach the API at the api_endpoint https://gone"));
        fixture.replace("api_endpoint", "# api_endpoint");
        fixture.converge().await;
        fixture.replace(KEY, "");
        fixture.converge().await;
        assert_eq!(holders(&mut fixture), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_handed_over_before_each_restart_reboot_and_undo() {
    let mut fixture = with_vip(3, 0).installed().await;
    fixture.publish("etcd", "3.5.33", "");
    fixture.publish("kubernetes", "1.34.4", "");
    let defrag = up_with(|options| options.operation = Operation::Defrag);
    for command in [Upgrade("etcd", "3.5.33"), Upgrade("kubernetes", "1.34.4"), reboot("", None), defrag] {
        fixture.world.log.clear();
        fixture.run(&command).await;
        assert_eq!((fixture.did("hand-over").len(), fixture.did("stand-by").len()), (3, 3));
        assert_eq!(fixture.problems().await, [""; 0]);
    }
    fixture.append(&format!("[components.kube-apiserver]\nflags = {{ v = \"{CRASHES}\" }}"));
    assert!(fixture.failure(&up()).await.contains("m1 is back on what it had before"));
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_killed_after_a_hand_over_leaves_the_master_fit_again() {
    let mut fixture = with_vip(3, 0).installed().await;
    let name = holder(&mut fixture);
    let (prepared, before) = (fixture.prepare(&reboot(&name, None)).await.unwrap(), fixture.world.clone());
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let actions = fixture.world.log.iter().position(|line| line.contains("hand-over")).unwrap() + 1;
    fixture.world = before;
    assert!(fixture.execute(&prepared, actions).await.is_none());
    assert_ne!(holder(&mut fixture), name);

    sleep(YIELD).await;
    assert_ne!(holder(&mut fixture), name, "a master that comes back takes nothing");
    let others = fixture.world.machines.values_mut().filter(|machine| machine.facts.hostname != name);
    others.for_each(|machine| machine.stop("kube-apiserver.service"));
    assert_eq!(holder(&mut fixture), name);
}

#[tokio::test(start_paused = true)]
async fn a_master_in_maintenance_does_not_hold_it() {
    let mut fixture = with_vip(3, 0).installed().await;
    let name = holder(&mut fixture);
    fixture.run(&start_maintenance(&name)).await;
    assert_eq!(fixture.did("hand-over"), [format!("{name}: hand-over {VIP}")]);
    sleep(YIELD).await;
    assert_ne!(holder(&mut fixture), name);
    assert_eq!(fixture.problems().await, [""; 0]);
    fixture.run(&end_maintenance(&name)).await;
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn peers_follow_the_masters_by_reload() {
    let mut fixture = with_vip(1, 1).installed().await;
    fixture.run(&Add(vec!["m4=198.51.100.14".to_owned()])).await;
    let of_keepalived = |fixture: &Fixture| {
        Vec::from_iter(
            fixture.did("start restart reload").into_iter().filter(|it| it.ends_with(UNIT)).map(str::to_owned),
        )
    };
    assert_eq!(of_keepalived(&fixture), [format!("m1: reload {UNIT}"), format!("m4: start {UNIT}")]);
    assert_eq!((holder(&mut fixture), peers(&mut fixture, "m1")), ("m1".to_owned(), vec!["m4".to_owned()]));

    fixture.world.log.clear();
    fixture.run(&Remove(vec!["m1".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(
        fixture.did("hand-over expel"),
        [format!("m1: hand-over {VIP}"), "api: expel etcd member m1".to_owned()]
    );
    assert_eq!(of_keepalived(&fixture), [format!("m4: reload {UNIT}")]);
    assert_eq!(holder(&mut fixture), "m4");
    fixture.assert_converged().await;

    fixture.world.etcd.outage = true;
    fixture.run(&up_with(|options| options.operation = Operation::Reset)).await;
    assert_eq!(holders(&mut fixture), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_new_master_waits_until_all_others_know_it() {
    let mut fixture = with_vip(3, 0).installed().await;
    fixture.replace("\"m3=198.51.100.13\",", "\"m3=198.51.100.13\", \"m4=198.51.100.14\",");
    for (command, is_silent) in [(up_within("m2,m3,m4", ""), false), (up(), true)] {
        fixture.world.host("m1").sshd_down = is_silent;
        let notes = fixture.plan(&command).await.notes.concat();
        assert!(notes.contains("m4 cannot hold 198.51.100.100 until a `kpush up` reaches m1 too"), "{notes}");
        fixture.run(&command).await;
        assert!(fixture.world.host("m4").process(UNIT).is_none());
    }
    fixture.world.host("m1").sshd_down = false;
    fixture.converge().await;
    assert_eq!((holders(&mut fixture).len(), peers(&mut fixture, "m1").len()), (1, 3));
}

#[tokio::test(start_paused = true)]
async fn a_master_that_has_lost_its_network_holds_up_no_run() {
    let mut fixture = with_vip(1, 0).installed().await;
    fixture.world.host("m1").facts.routes.retain(|route| *route != link());
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn masters_that_cannot_hear_each_other_are_not_left_with_it_together() {
    let mut fixture = without_vip(3, 0).installed().await;
    fixture.set("cluster", KEY);
    fixture.world.machines.values_mut().for_each(|machine| machine.dropped_ports.extend([VRRP]));
    assert!(fixture.failure(&up()).await.contains("let IP protocol 112, VRRP, pass"));
    assert!(holders(&mut fixture).len() <= 1);

    fixture.world.machines.values_mut().for_each(|machine| machine.dropped_ports.clear());
    fixture.converge().await;
    fixture.world.machines.values_mut().for_each(|machine| machine.dropped_ports.extend([VRRP]));
    assert!(fixture.problems().await[0].starts_with("m1 and m2 and m3 each hold"));
    fixture.world.machines.values_mut().for_each(|machine| machine.stop(UNIT));
    assert!(fixture.problems().await[0].starts_with("no master that answered holds"));
}

#[tokio::test(start_paused = true)]
async fn it_is_never_taken_for_a_nodes_own() {
    // Behind a NAT, a host's node address is its only one.
    let mut fixture = with_vip(1, 0);
    fixture.world.host("m1").facts.dialled_addresses.clear();
    let mut fixture = fixture.installed().await;
    fixture.replace(KEY, "");
    let before = fixture.inventory();
    fixture
        .replace("\"m1=198.51.100.11\"", &format!("{{ name = 'm1', address = '198.51.100.11', node_ip = '{VIP}' }}"));
    assert!(fixture.refusal(&up()).await.contains("it does not have the node_ip"));
    fixture.write("kpush.toml", before);

    fixture.world.host("m1").facts.dialled_addresses.insert(VIP.parse().unwrap());
    assert!(fixture.refusal(&up()).await.contains("SSH reaches it at 198.51.100.100, which floats"));
    fixture.world.host("m1").facts.dialled_addresses.clear();
    fixture.converge().await;
}

#[tokio::test(start_paused = true)]
async fn a_rehearsal_does_not_take_it_and_a_real_restore_does() {
    let mut fixture = with_vip(1, 0).installed().await;
    let restore = back_up(&mut fixture).await;
    fixture.run(&restore).await;
    assert_eq!(holder(&mut fixture), "m1");

    fixture.today += Duration::from_secs(60);
    replace_masters(&mut fixture, &[("m9", 19)]);
    plug_in(&mut fixture);
    fixture.world.host("m1").on = true;
    assert!(fixture.refusal(&restore).await.contains("a rehearsal of a restore needs its own, or none"));
    fixture.world.host("m1").on = false;
    fixture.run(&restore).await;
    fixture.world.host("m1").on = true;
    sleep(Duration::from_secs(10)).await;
    assert_eq!(holder(&mut fixture), "m9");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_cannot_work_is_refused() {
    let mut said = Vec::new();
    let addresses = ["192.0.2.10", "198.51.100.127", "198.51.100.14", "198.51.100.21", "10.96.0.9", "10.244.3.3"];
    for address in addresses.into_iter().chain(["2001:db8::10", "224.0.0.18", "198.51.100.100/25", "k8s.example"]) {
        let mut fixture = without_vip(2, 1);
        fixture.set("cluster", &format!("api_vip = \"{address}\""));
        said.push(fixture.refusal(&up()).await);
    }
    let mistakes: [fn(&mut Fixture); 6] = [
        |fixture| fixture.world.host("m2").facts.routes.clear(),
        |fixture| fixture.world.host("w1").facts.addresses.extend(VIP.parse::<IpAddr>()),
        |fixture| {
            let default = Route { to: "0.0.0.0/0".parse().unwrap(), via: VIP.parse().ok(), ..link() };
            fixture.world.host("m1").facts.routes.push(default);
        },
        |fixture| fixture.append("[addons]\nload-balancer = { addresses = [\"198.51.100.90-198.51.100.110\"] }"),
        |fixture| fixture.world.host("m1").conditions.firewall = Some(Firewall::Ufw),
        |fixture| fixture.world.host("m2").conditions.firewall = Some(Firewall::Firewalld),
    ];
    for mistake in mistakes {
        let mut fixture = with_vip(2, 1);
        mistake(&mut fixture);
        said.push(fixture.refusal(&up()).await);
    }
    assert_snapshot!(said.join("\n\n"));
}
