//! What kpush refuses before its first step, and the words in which it does.

use insta::assert_snapshot;

use super::rig::{Command, Rig, up, up_within};
use crate::observe::{ETCD_DATA_PATH, KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, Route};

/// A title, and what makes it so.
type Case = (&'static str, fn(&mut Rig));

/// Each case starts from the rig as it is now.
async fn refusals(rig: &mut Rig, command: &Command, cases: &[Case]) -> String {
    let (world, inventory, mut text) = (rig.world.clone(), rig.inventory(), String::new());
    let id = rig.world.host("m1").files.contains_key(RECORD_PATH).then(|| rig.record().id);
    for (title, arrange) in cases {
        arrange(rig);
        text += &format!("# {title}\n{}\n\n", rig.refusal(command).await);
        rig.world = world.clone();
        rig.write("kpush.toml", &inventory);
    }
    id.map_or(text.clone(), |id| text.replace(&id, "[id]"))
}

fn on_masters(rig: &mut Rig, remove: &str) {
    ["m1", "m2", "m3"].into_iter().for_each(|master| drop(rig.world.host(master).files.remove(remove)));
}

/// Gives a host's files the id of another cluster, which sorts after any real one.
fn estrange(rig: &mut Rig, host: &str) {
    let id = rig.record().id;
    rig.world.host(host).files.values_mut().for_each(|file| file.text = file.text.replace(&id, "zzzz"));
}

#[tokio::test(start_paused = true)]
async fn of_bare_hosts() {
    let cases: &[Case] = &[
        ("a master is off", |rig| rig.world.host("m2").on = false),
        ("another installer's node", |rig| rig.world.host("w1").write("/etc/kubernetes/kubelet.conf", "")),
        ("no package manager", |rig| rig.world.host("w1").facts.package_manager = None),
        ("a router between hosts", |rig| {
            let route = Route { to: "0.0.0.0/0".parse().unwrap(), via: "198.51.100.1".parse().ok(), mtu: None };
            rig.world.host("w1").facts.routes.push(route);
        }),
        ("a program is left to hosts that lack it", |rig| {
            rig.replace("{ version = \"1.5.1\", path = \"dist/runc-{version}-{arch}\" }", "\"host\"");
            for host in ["m1", "m2", "m3"] {
                rig.world.host(host).commands.insert("runc".to_owned());
            }
        }),
        ("cgroup v1 under a new kubelet", |rig| {
            rig.publish("kubernetes", "1.35.0", "");
            rig.replace("1.34.3", "1.35.0");
            rig.world.host("w1").facts.cgroup_v2 = false;
        }),
        ("cgroup v2 under a legacy kubelet", |rig| {
            rig.publish("kubernetes", "1.16.4", "");
            rig.replace("1.34.3", "1.16.4");
            ["m1", "m2", "m3"].into_iter().for_each(|host| rig.world.host(host).facts.cgroup_v2 = false);
        }),
        ("a hostname that is another host's name", |rig| {
            rig.replace("w1=", "");
            rig.world.host("w1").facts.hostname = "m1".to_owned();
        }),
        ("a hostname that cannot name a node", |rig| {
            rig.replace("w1=", "");
            rig.world.host("w1").facts.hostname = "web_1".to_owned();
        }),
        ("one machine at two addresses", |rig| {
            rig.world.host("w1").facts.addresses = rig.world.host("m1").facts.addresses.clone();
        }),
        ("two addresses, and SSH uses neither", |rig| {
            rig.world.host("w1").facts.addresses = ["192.0.2.1", "203.0.113.1"].map(|a| a.parse().unwrap()).into();
        }),
        ("no address in the nodes' range", |rig| rig.set("network", "nodes = \"198.51.100.0/28\"")),
        ("a node_ip that the host does not have", |rig| {
            rig.replace("\"w1=198.51.100.21\"", "{ address = \"198.51.100.21\", node_ip = \"192.0.2.1\" }");
        }),
    ];
    let mut rig = Rig::new(3, 1);
    let text = refusals(&mut rig, &up(), cases).await;
    assert_snapshot!(text + &refusals(&mut rig, &up_within("m1", ""), &[("--limit m1", |_| ())]).await);
}

#[tokio::test(start_paused = true)]
async fn of_an_inventory_that_does_not_fit_the_cluster() {
    let cases: &[Case] = &[
        ("another name and pod range", |rig| {
            rig.replace("\"test\"", "\"other\"");
            rig.set("network", "pods = \"10.200.0.0/16\"");
        }),
        ("a master becomes a worker", |rig| {
            rig.replace("\"m1=198.51.100.11\",", "");
            rig.replace("\"w1=", "\"m1=198.51.100.11\", \"w1=");
        }),
        ("a renamed node", |rig| rig.replace("w1=", "web1=")),
        ("a reinstalled host under a new name", |rig| {
            rig.world.machines.remove("198.51.100.21");
            rig.replace("w1=", "web1=");
        }),
        ("a master with a new address", |rig| {
            rig.world.host("m3").facts.addresses = ["198.51.100.14".parse().unwrap()].into();
        }),
        ("a master of another cluster", |rig| estrange(rig, "m3")),
        ("a worker of another cluster", |rig| {
            rig.world.host("w1").write(MEMBERSHIP_PATH, r#"{"format":1,"id":"zzzz","cluster":"test","host":"w7"}"#);
            rig.replace("w1=", "w7=");
        }),
    ];
    assert_snapshot!(refusals(&mut Rig::new(3, 2).installed().await, &up(), cases).await);
}

#[tokio::test(start_paused = true)]
async fn of_a_damaged_cluster() {
    let cases: &[Case] = &[
        ("no master has the keys", |rig| on_masters(rig, KEYS_PATH)),
        ("no master has the record", |rig| on_masters(rig, RECORD_PATH)),
        ("every master has lost etcd's data", |rig| on_masters(rig, ETCD_DATA_PATH)),
        ("every master is reinstalled", |rig| rig.world.machines.retain(|_, host| host.facts.hostname == "w1")),
        ("etcd must restart while a master is off", |rig| {
            rig.world.host("m3").on = false;
            rig.append("[components.etcd]\nflags = { log-level = \"warn\" }");
        }),
        ("a pool's budget is used up", |rig| {
            rig.world.host("w2").on = false;
            rig.append("[components.kubelet]\nflags = { v = 2 }");
        }),
        ("a drain with no API", |rig| {
            ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("kube-apiserver.service"));
            rig.publish("containerd", "1.7.30", "");
            rig.replace("1.7.29", "1.7.30");
        }),
    ];
    let mut rig = Rig::new(3, 2).installed().await;
    let text = refusals(&mut rig, &up(), cases).await;
    let runtime: Case = ("a change of runtime with --only", |rig| rig.replace("\"containerd\"", "\"docker\""));
    assert_snapshot!(text + &refusals(&mut rig, &up_within("w1", "runtime"), &[runtime]).await);
}

#[tokio::test(start_paused = true)]
async fn of_what_a_newer_kpush_stored() {
    fn raise(rig: &mut Rig, path: &str) {
        let file = rig.world.host("m1").files.get_mut(path).unwrap();
        file.text = file.text.replacen("\"format\": ", "\"format\": 9", 1);
    }
    let cases: &[Case] = &[
        ("the record", |rig| raise(rig, RECORD_PATH)),
        ("the keys", |rig| raise(rig, KEYS_PATH)),
        ("a membership", |rig| raise(rig, MEMBERSHIP_PATH)),
        ("a stamp", |rig| raise(rig, "/var/lib/kpush/stamps/etcd.json")),
    ];
    assert_snapshot!(refusals(&mut Rig::new(1, 0).installed().await, &up(), cases).await);
}
