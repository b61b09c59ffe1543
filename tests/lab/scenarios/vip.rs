//! The floating address, as a client outside the cluster sees it.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use super::availability::await_masters;
use crate::harness::background::Background;
use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::lab::{Host, program};
use crate::harness::site::Site;
use crate::harness::wait;

const UNIT: &str = "kpush-keepalived";

/// A free address of the network on which the operator reaches the hosts.
fn vip(site: &Site) -> &'static str {
    if site.lab.hosts[0].address.contains(':') { "2001:db8:113::200" } else { "203.0.113.200" }
}

fn url(site: &Site) -> String {
    let vip = vip(site);
    if vip.contains(':') { format!("https://[{vip}]:6443") } else { format!("https://{vip}:6443") }
}

pub fn set(site: &Site) {
    site.inventory.set("cluster.api_vip", &format!("{:?}", vip(site)));
}

pub fn start_a_minor_behind(site: &Site) {
    set(site);
    site.inventory.set("cluster.kubernetes", r#""1.33.4""#);
    site.inventory.set("artifacts.kubernetes", &format!("{{ path = {:?} }}", program("kubernetes", "1.33.4")));
    site.inventory.hasten_rollouts();
}

fn has(site: &Site, host: &Host) -> bool {
    host.attempt(&format!("ip -o address show to {}", vip(site))).result().is_ok_and(|said| !said.is_empty())
}

fn holder(site: &Site) -> &Host {
    wait::until("one master holds the address", || {
        match Vec::from_iter(site.lab.masters().filter(|master| has(site, master)))[..] {
            [holder] => Ok(holder),
            ref all => Err(format!("{} do", all.len())),
        }
    })
}

#[track_caller]
fn assert_status_names(site: &Site, holder: &Host) {
    let status = wait::until("the cluster is healthy", || site.kpush("status --json").result());
    let status: serde_json::Value = serde_json::from_str(&status).expect("JSON");
    assert_eq!(status["api_vip"], json!({ "address": vip(site), "holders": [holder.name] }));
}

fn seat(site: &Site, program: &str) -> Command {
    let mut command = site.lab.operator(3600, &site.home, program);
    command.current_dir(&site.home);
    command
}

/// A client that keeps writing through the address, with one retry for each write.
struct Client<'a> {
    site: &'a Site,
    writes: Background,
}

impl<'a> Client<'a> {
    /// `patience` is the seconds that each try may take.
    fn start(site: &'a Site, patience: u32) -> Self {
        site.kubectl().apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "floating" } }));
        for (file, parts) in [("floating-ca.crt", "ca.crt"), ("floating.pem", "admin.crt admin.key")] {
            let text = holder(site).sh(&format!("cd /etc/kubernetes/pki; cat {parts}"));
            fs::write(site.home.join(file), text).expect("a written file");
        }
        let arguments = ["-c", include_str!("vip_writer.sh"), "writer", &url(site), &patience.to_string()];
        let client = Self { site, writes: Background::start(seat(site, "bash").args(arguments)) };
        client.await_next();
        client
    }

    fn await_next(&self) {
        let count = || self.writes.output().lines().filter(|line| !line.contains("failed")).count();
        let before = count();
        wait::until("a write is acknowledged", || (count() > before).then_some(()).ok_or(self.writes.output()));
    }

    /// A watch that has had its first event, and to which nothing more will be sent.
    fn watch(&self) -> Background {
        let url = format!("{}/api/v1/namespaces?watch=true&fieldSelector=metadata.name=floating", url(self.site));
        let options = "--silent --globoff --no-buffer --no-keepalive --cacert floating-ca.crt --cert floating.pem";
        let watch = Background::start(seat(self.site, "curl").args(options.split(' ')).arg(url));
        wait::until("the watch is open", || watch.output().contains("ADDED").then_some(()).ok_or(watch.errors()));
        watch
    }

    /// Checks that every acknowledged write is stored. Returns the writes that failed twice, and the longest time between
    /// two that were acknowledged.
    fn finish(self) -> (Vec<String>, f64) {
        self.await_next();
        let log = self.writes.finish();
        let (failed, acknowledged): (Vec<&str>, Vec<&str>) = log.lines().partition(|line| line.contains("failed"));
        let stored = wait::until("the writes are listed", || self.site.kubectl().list("configmaps -n floating"));
        let stored = BTreeSet::from_iter(stored.iter().map(|object| text(object, "/metadata/name")));
        let lost = acknowledged.iter().filter(|line| line.rsplit(' ').next().is_none_or(|name| !stored.contains(name)));
        assert_eq!(Vec::from_iter(lost), [&""; 0], "writes were lost");
        let times = Vec::from_iter(acknowledged.iter().filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()));
        let gap = times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
        print!("({} writes, {} retried, longest gap {gap:.1} s) ", times.len(), log.matches(" second ").count());
        (failed.into_iter().map(str::to_owned).collect(), gap)
    }

    #[track_caller]
    fn finish_without_a_failure(self) {
        assert_eq!(self.finish().0, [""; 0], "these writes failed twice");
    }
}

#[track_caller]
fn assert_ends_soon(mut watch: Background) {
    let began = Instant::now();
    wait::until("the watch has ended", || watch.has_ended().then_some(()).ok_or("it is open".to_owned()));
    assert!(began.elapsed() < Duration::from_secs(10), "a connection to the old holder hung for {:?}", began.elapsed());
}

fn gain(site: &Site, flags: &str) {
    set(site);
    site.kpush(&format!("up --yes {flags}")).exits(0);
    assert_status_names(site, holder(site));
    let file = site.home.join("floating.kubeconfig");
    site.kpush(&format!("kubeconfig --user floats --merge {}", file.display())).exits(0);
    assert!(fs::read_to_string(&file).expect("a kubeconfig").contains(&url(site)));
    let mut kubectl = site.lab.operator(20, &site.home, site.kubectl().program);
    Outcome::of("kubectl", kubectl.arg("--kubeconfig").arg(&file).args(["get", "--raw", "/readyz"])).exits(0);
    fs::remove_file(file).expect("a file to remove");
}

fn lose(site: &Site, flags: &str) {
    site.inventory.unset("cluster.api_vip");
    let warning = format!("{} stops working", url(site));
    assert!(site.kpush(&format!("plan --json {flags}")).exits(0).json()["notes"].to_string().contains(&warning));
    site.kpush(&format!("up --yes {flags}")).exits(0);
    for master in site.lab.masters() {
        assert!(!has(site, master), "{} still has the address", master.name);
        master.sh("! pgrep -x keepalived && test ! -e /etc/keepalived/kpush.conf");
    }
    site.assert_converged(flags);
}

/// The saved kubeconfig names the only master, so any restart of its API server would end the watch.
pub fn comes_and_goes_beside_the_saved_kubeconfig(site: &Site, flags: &str) {
    let mut watch = site.kubectl().background("get --raw /api/v1/namespaces?watch=true&timeoutSeconds=1800");
    wait::until("the watch is open", || watch.output().contains("ADDED").then_some(()).ok_or(watch.errors()));
    for change in [gain, lose] {
        change(site, flags);
        site.kubectl().attempt("get secrets").exits(0);
        watch.assert_running();
    }
}

pub fn a_floating_address_is_gained_leaves_a_stopped_api_server_and_is_lost(site: &Site) {
    let neighbour = |verb| Outcome::of("ip", seat(site, "ip").args(["address", verb, vip(site), "dev", "public"]));
    neighbour("add").exits(0);
    set(site);
    site.kpush("plan").exits(1).says(&["is in use by something that is no listed master", "02:00:00:00:00:01"]);
    neighbour("delete").exits(0);
    gain(site, "");

    let (first, client) = (holder(site), Client::start(site, 10));
    let watch = client.watch();
    first.sh("systemctl stop kube-apiserver");
    assert_ends_soon(watch);
    let second = holder(site);
    assert_ne!(second.name, first.name);
    client.await_next();
    first.sh("systemctl start kube-apiserver");
    client.finish_without_a_failure();
    assert_status_names(site, second);
    lose(site, "");
}

pub fn writes_go_on_after_a_power_cut_and_a_killed_keepalived(site: &Site) {
    let (first, client) = (holder(site), Client::start(site, 1));
    site.lab.call("off", &[&first.name]);
    client.await_next();
    let second = holder(site);
    site.lab.call("on", &[&first.name]);
    client.finish();
    await_masters(site);
    wait::until_equal("the master stands by", "BACKUP", || first.attempt(&format!("cat /run/{UNIT}/state")).result());
    assert_status_names(site, second);

    let client = Client::start(site, 10);
    let watch = client.watch();
    second.sh(&format!("systemctl kill --signal KILL {UNIT}"));
    assert_ends_soon(watch);
    client.finish();
    assert_status_names(site, holder(site));
    site.assert_converged("");
}

pub fn a_floating_address_is_lost_and_gained_with_new_certificates(site: &Site) {
    lose(site, "");
    gain(site, "");
    // Of two sources, IPv6 prefers the one that shares more bits with the destination.
    let said = holder(site).sh("ip route get 2001:db8:113::201");
    assert!(!said.contains(vip(site)), "it is the source of the holder's own connections: {said}");
    site.assert_converged("");
}

pub fn no_write_fails_in_an_upgrade(site: &Site) {
    let client = Client::start(site, 10);
    let release = program("kubernetes", "1.34.3");
    site.kpush(&format!("upgrade kubernetes --to 1.34.3 --from {} --yes", release.display())).exits(0);
    site.inventory.set("components.etcd.flags.log-level", r#""warn""#);
    site.kpush("up --yes").exits(0).says(&["hand-over"]);
    client.finish_without_a_failure();
    assert_eq!(site.kubectl().attempt("get --raw /version").json()["minor"], "34");
    site.assert_converged("");
}

pub fn no_write_fails_in_a_reboot_of_all_masters(site: &Site) {
    let (boots, client) = (Vec::from_iter(site.lab.masters().map(Host::boot_id)), Client::start(site, 10));
    site.kpush("reboot --yes").exits(0);
    client.finish_without_a_failure();
    assert!(site.lab.masters().all(|master| !boots.contains(&master.boot_id())));
    await_masters(site);
    assert_status_names(site, holder(site));
    site.assert_converged("");
}

pub fn no_write_fails_as_the_holder_rests_leaves_and_joins(site: &Site) {
    let (first, client) = (holder(site), Client::start(site, 10));
    site.kpush(&format!("maintenance start {} --yes", first.name)).exits(0);
    // Only the record may keep it out from here on.
    first.sh(&format!("rm /run/{UNIT}/yield"));
    first.attempt(&format!("/usr/libexec/keepalived/kpush.sh check /readyz {}", first.name)).exits(1);
    site.kpush(&format!("maintenance end {} --yes", first.name)).exits(0);
    first.sh(&format!("/usr/libexec/keepalived/kpush.sh check /readyz {}", first.name));

    let second = holder(site);
    assert_ne!(second.name, first.name);
    site.kpush(&format!("remove-node {} --yes", second.name)).exits(0);
    assert!(!has(site, second));
    let third = holder(site);
    let started = third.property(UNIT, "InvocationID");
    site.kpush(&format!("add-node {}={} --master --yes", second.name, second.address)).exits(0);
    client.finish_without_a_failure();
    assert_status_names(site, third);
    assert_eq!(third.property(UNIT, "InvocationID"), started);
    site.assert_converged("");
}

pub fn a_master_that_hears_no_vrrp_is_not_left_holding_it(site: &Site) {
    let holder = holder(site);
    let deaf = site.lab.masters().find(|master| master.name != holder.name).expect("another master");
    let firewall = if vip(site).contains(':') { "ip6tables" } else { "iptables" };
    deaf.sh(&format!("{firewall} -I INPUT -p 112 -j DROP"));
    wait::until("both hold it", || has(site, deaf).then_some(()).ok_or("one does".to_owned()));
    // A holder that still hears the other gives way to it, if that has the higher priority.
    holder.sh(&format!("{firewall} -I INPUT -p 112 -j DROP"));
    wait::until("status says so", || {
        let status = site.kpush("status").stdout;
        status.contains("each hold the floating address").then_some(()).ok_or(status)
    });
    deaf.sh(&format!("systemctl stop {UNIT}"));
    site.kpush("up").exits(1).says(&["each hold it", "VRRP"]);
    assert!(!has(site, deaf));
    [holder, deaf].into_iter().for_each(|master| drop(master.sh(&format!("{firewall} -D INPUT -p 112 -j DROP"))));
    site.kpush("up").exits(0);
    assert_status_names(site, self::holder(site));
    site.assert_converged("");
}
