//! What kpush refuses before its first step, and the words in which it does.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_within};
use crate::probe::{ETCD_DATA_PATH, KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, Route};

/// A case's title, and the function that sets it up.
type Case = (&'static str, fn(&mut Fixture));

/// The refusal of `command` in each case, under the case's title. Each starts from the fixture as it is now.
async fn refusals(fixture: &mut Fixture, command: &Command, cases: &[Case]) -> String {
    let (world, inventory, mut text) = (fixture.world.clone(), fixture.inventory(), String::new());
    let id = fixture.world.host("m1").files.contains_key(RECORD_PATH).then(|| fixture.record().id);
    for (title, arrange) in cases {
        arrange(fixture);
        text += &format!("# {title}\n{}\n\n", fixture.refusal(command).await);
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
    }
    id.map_or(text.clone(), |id| text.replace(&id, "[id]"))
}

fn on_masters(fixture: &mut Fixture, remove: &str) {
    ["m1", "m2", "m3"].into_iter().for_each(|master| drop(fixture.world.host(master).files.remove(remove)));
}

/// Gives a host's files the id of another cluster, which sorts after any real one.
fn give_foreign_id(fixture: &mut Fixture, host: &str) {
    let id = fixture.record().id;
    fixture.world.host(host).files.values_mut().for_each(|file| file.text = file.text.replace(&id, "zzzz"));
}

#[tokio::test(start_paused = true)]
async fn of_bare_hosts() {
    let cases: &[Case] = &[
        ("a master is off", |fixture| fixture.world.host("m2").on = false),
        ("another installer's node", |fixture| fixture.world.host("w1").write("/etc/kubernetes/kubelet.conf", "")),
        ("no package manager", |fixture| fixture.world.host("w1").facts.package_manager = None),
        ("a router between hosts", |fixture| {
            let route = Route::new("0.0.0.0/0".parse().unwrap(), "198.51.100.1".parse().ok());
            fixture.world.host("w1").facts.routes.push(route);
        }),
        ("a program is left to hosts that lack it", |fixture| {
            fixture.replace("{ version = \"1.5.1\", path = \"dist/runc-{version}-{arch}\" }", "\"host\"");
            for host in ["m1", "m2", "m3"] {
                fixture.world.host(host).commands.insert("runc".to_owned());
            }
        }),
        ("cgroup v1 under a new kubelet", |fixture| {
            fixture.publish("kubernetes", "1.35.0", "");
            fixture.replace("1.34.3", "1.35.0");
            fixture.world.host("w1").facts.cgroup_v2 = false;
        }),
        ("cgroup v2 under a legacy kubelet", |fixture| {
            fixture.publish("kubernetes", "1.16.4", "");
            fixture.replace("1.34.3", "1.16.4");
            ["m1", "m2", "m3"].into_iter().for_each(|host| fixture.world.host(host).facts.cgroup_v2 = false);
        }),
        ("a hostname that is another host's name", |fixture| {
            fixture.replace("w1=", "");
            fixture.world.host("w1").facts.hostname = "m1".to_owned();
        }),
        ("a hostname that cannot name a node", |fixture| {
            fixture.replace("w1=", "");
            fixture.world.host("w1").facts.hostname = "web_1".to_owned();
        }),
        ("one machine at two addresses", |fixture| {
            fixture.world.host("w1").facts.addresses = fixture.world.host("m1").facts.addresses.clone();
        }),
        ("two addresses, and SSH uses neither", |fixture| {
            fixture.world.host("w1").facts.addresses = ["192.0.2.1", "203.0.113.1"].map(|a| a.parse().unwrap()).into();
        }),
        ("no address in the nodes' range", |fixture| fixture.set("network", "nodes = \"198.51.100.0/28\"")),
        ("a node_ip that the host does not have", |fixture| {
            fixture.replace("\"w1=198.51.100.21\"", "{ address = \"198.51.100.21\", node_ip = \"192.0.2.1\" }");
        }),
    ];
    let mut fixture = Fixture::new(3, 1);
    let text = refusals(&mut fixture, &up(), cases).await;
    assert_snapshot!(text + &refusals(&mut fixture, &up_within("m1", ""), &[("--limit m1", |_| ())]).await);
}

#[tokio::test(start_paused = true)]
async fn of_an_inventory_that_does_not_fit_the_cluster() {
    let cases: &[Case] = &[
        ("another name and pod range", |fixture| {
            fixture.replace("\"test\"", "\"other\"");
            fixture.set("network", "pods = \"10.200.0.0/16\"");
        }),
        ("a master becomes a worker", |fixture| {
            fixture.replace("\"m1=198.51.100.11\",", "");
            fixture.replace("\"w1=", "\"m1=198.51.100.11\", \"w1=");
        }),
        ("a renamed node", |fixture| fixture.replace("w1=", "web1=")),
        ("a reinstalled host under a new name", |fixture| {
            fixture.world.machines.remove("198.51.100.21");
            fixture.replace("w1=", "web1=");
        }),
        ("a master with a new address", |fixture| {
            fixture.world.host("m3").facts.addresses = ["198.51.100.14".parse().unwrap()].into();
        }),
        ("a master of another cluster", |fixture| give_foreign_id(fixture, "m3")),
        ("a worker of another cluster", |fixture| {
            fixture.world.host("w1").write(MEMBERSHIP_PATH, r#"{"format":1,"id":"zzzz","cluster":"test","host":"w7"}"#);
            fixture.replace("w1=", "w7=");
        }),
    ];
    assert_snapshot!(refusals(&mut Fixture::new(3, 2).installed().await, &up(), cases).await);
}

#[tokio::test(start_paused = true)]
async fn of_a_damaged_cluster() {
    let cases: &[Case] = &[
        ("no master has the keys", |fixture| on_masters(fixture, KEYS_PATH)),
        ("no master has the record", |fixture| on_masters(fixture, RECORD_PATH)),
        ("every master has lost etcd's data", |fixture| on_masters(fixture, ETCD_DATA_PATH)),
        ("every master is reinstalled", |fixture| fixture.world.machines.retain(|_, host| host.facts.hostname == "w1")),
        ("etcd must restart while a master is off", |fixture| {
            fixture.world.host("m3").on = false;
            fixture.append("[components.etcd]\nflags = { log-level = \"warn\" }");
        }),
        ("a pool's budget is used up", |fixture| {
            fixture.world.host("w2").on = false;
            fixture.append("[components.kubelet]\nflags = { v = 2 }");
        }),
        ("a drain with no API", |fixture| {
            ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("kube-apiserver.service"));
            fixture.publish("containerd", "1.7.30", "");
            fixture.replace("1.7.29", "1.7.30");
        }),
    ];
    let mut fixture = Fixture::new(3, 2).installed().await;
    let text = refusals(&mut fixture, &up(), cases).await;
    let runtime: Case = ("a change of runtime with --only", |fixture| fixture.replace("\"containerd\"", "\"docker\""));
    assert_snapshot!(text + &refusals(&mut fixture, &up_within("w1", "runtime"), &[runtime]).await);
}

#[tokio::test(start_paused = true)]
async fn of_what_a_newer_kpush_stored() {
    fn raise(fixture: &mut Fixture, path: &str) {
        let file = fixture.world.host("m1").files.get_mut(path).unwrap();
        file.text = file.text.replacen("\"format\": ", "\"format\": 9", 1);
    }
    let cases: &[Case] = &[
        ("the record", |fixture| raise(fixture, RECORD_PATH)),
        ("the keys", |fixture| raise(fixture, KEYS_PATH)),
        ("a membership", |fixture| raise(fixture, MEMBERSHIP_PATH)),
        ("a stamp", |fixture| raise(fixture, "/var/lib/kpush/stamps/etcd.json")),
    ];
    assert_snapshot!(refusals(&mut Fixture::new(1, 0).installed().await, &up(), cases).await);
}
