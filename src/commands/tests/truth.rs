//! kpush reports only what it has observed, and does not lose what it could not read or does not understand.

use serde_json::{Value, json};

use super::backups;
use super::fixture::{Command, Fixture, up, up_within};
use crate::error::Error;
use crate::probe::cluster::Node;
use crate::probe::{KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, to_stored};

fn edit_records(fixture: &mut Fixture, edit: impl Fn(&mut Value)) {
    for file in fixture.world.machines.values_mut().filter_map(|machine| machine.files.get_mut(RECORD_PATH)) {
        let mut record = serde_json::from_str(&file.text).unwrap();
        edit(&mut record);
        file.text = to_stored(&record);
    }
}

#[tokio::test(start_paused = true)]
async fn status_is_healthy_only_if_the_cluster_is() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    assert_eq!(fixture.problems().await, [""; 0]);
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    type Case = (&'static str, fn(&mut Fixture));
    let cases: [Case; 7] = [
        ("w2 is in the cluster and not in the inventory", |fixture| fixture.replace("\"w2=198.51.100.22\",", "")),
        ("m3 is no listed master, and counts towards the quorum", |fixture| {
            fixture.replace("\"m3=198.51.100.13\",", "");
            fixture.world.host("m3").on = false;
        }),
        ("the Node other is not", |fixture| drop(fixture.world.api.nodes.insert("other".into(), Node::default()))),
        ("etcd is full", |fixture| fixture.world.faults.etcd_alarms.push("NOSPACE".into())),
        ("no DNS pod", |fixture| fixture.world.api.objects.retain(|name, _| name.name != "coredns")),
        ("no DNS pod", |fixture| {
            fixture.world.api.objects.values_mut().for_each(|object| object.body["spec"]["replicas"] = json!(0));
        }),
        ("w1: its pod network has not passed", |fixture| {
            edit_records(fixture, |record| record["unchecked"] = json!(["w1"]))
        }),
    ];
    for (expected, arrange) in cases {
        arrange(&mut fixture);
        let problems = fixture.problems().await;
        assert!(problems.iter().any(|problem| problem.contains(expected)), "no {expected:?} in {problems:?}");
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
    }
    fixture.replace("\"w2=198.51.100.22\",", "");
    assert_eq!(fixture.plan(&up()).await.unlisted, ["w2".parse().unwrap()]);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_whose_playbook_failed_is_not_healthy() {
    let mut fixture = Fixture::new(1, 1);
    fixture.write("playbooks/driver.toml", "commands = [{ check = 'test -e /driver', run = 'install-it' }]");
    fixture.world.machines.values_mut().for_each(|machine| machine.write("/driver", ""));
    fixture.converge().await;
    assert!(fixture.failure(&Command::Add(vec!["w2=198.51.100.22".into()])).await.contains("install-it"));
    let problems = fixture.problems().await;
    assert!(problems.iter().any(|problem| problem.starts_with("w2: ") && problem.contains("driver")), "{problems:?}");
}

#[tokio::test(start_paused = true)]
async fn the_next_master_is_asked_when_one_cannot_tell() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    fixture.world.faults.unobservant.push("m1".into());
    assert_eq!(fixture.problems().await, [""; 0]);
    fixture.world.host("w2").stop("kubelet.service");
    fixture.append("[components.kubelet]\nflags = { v = 2 }");
    assert!(fixture.refusal(&up_within("w1", "")).await.contains("out already: w2"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_to_programs_of_another_version_changes_nothing() {
    let mut fixture = Fixture::new(1, 1);
    fixture.replace("kubernetes-{version}-{arch}", "kubernetes-1.34.3-{arch}");
    fixture.converge().await;
    let (inventory, record) = (fixture.inventory(), fixture.record());
    assert!(fixture.refusal(&Command::Upgrade("kubernetes", "1.35.0")).await.contains("it says that it is 1.34.3"));
    assert_eq!((fixture.inventory(), fixture.record()), (inventory, record));

    // The files are new this time, and still not the release that was asked for.
    fixture.publish("kubernetes", "1.34.4", "");
    fixture.replace("kubernetes-1.34.3-", "kubernetes-1.34.4-");
    fixture.world.log.clear();
    assert!(fixture.failure(&Command::Upgrade("kubernetes", "1.35.0")).await.contains("it says that it is 1.34.4"));
    assert_eq!(fixture.did("install restart cordon"), [""; 0]);
    assert_eq!(fixture.record().components["kubernetes"].current.label(), "1.34.3");
}

#[tokio::test(start_paused = true)]
async fn a_program_that_cannot_tell_gets_no_new_version_for_the_same_files() {
    let mut fixture = Fixture::new(1, 0);
    fixture.replace("cni-plugins-{version}-", "cni-plugins-1.9.1-");
    fixture.converge().await;
    assert!(fixture.refusal(&Command::Upgrade("cni-plugins", "1.9.2")).await.contains("holds the very files"));
}

#[tokio::test(start_paused = true)]
async fn a_version_that_was_recorded_wrongly_is_shown_and_can_be_corrected() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    edit_records(&mut fixture, |record| record["components"]["kubernetes"]["current"]["version"] = json!("1.35.0"));
    let problems = fixture.problems().await;
    assert!(problems.contains(&"w1: kubelet.service says that it is 1.34.3, and was installed as 1.35.0".to_owned()));
    fixture.converge().await;
    assert_eq!((fixture.problems().await.len(), fixture.did("restart").len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn one_masters_damaged_copies_stop_nothing_and_are_written_again() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let world = fixture.world.clone();
    for path in [RECORD_PATH, KEYS_PATH, MEMBERSHIP_PATH] {
        fixture.world = world.clone();
        let whole = fixture.world.host("m1").files[path].clone();
        fixture.world.host("m1").files.get_mut(path).unwrap().text.truncate(20);
        assert_eq!(fixture.problems().await, [format!("m1: {path} is damaged; `kpush up` writes it again")]);
        backups::take(&mut fixture, &path.replace('/', "-")).await.unwrap();
        fixture.converge().await;
        assert!(fixture.world.host("m1").files[path] == whole && fixture.did("restart").is_empty());
    }
    fixture.world.host("m1").write("/var/lib/kpush/stamps/etcd.json", "");
    fixture.converge().await;
    assert_eq!(fixture.did("restart"), ["m1: restart etcd.service"]);
}

#[tokio::test(start_paused = true)]
async fn keys_of_the_record_that_this_kpush_does_not_know_are_kept() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let pointers = ["", "/settings", "/hosts/w1", "/components/etcd/current"];
    edit_records(&mut fixture, |record| {
        pointers.iter().for_each(|at| record.pointer_mut(at).unwrap()["later"] = json!([1]))
    });
    fixture.assert_converged().await;
    fixture.run(&Command::Add(vec!["w3=198.51.100.23".into()])).await;
    let record: Value = serde_json::from_str(&fixture.world.host("m1").files[RECORD_PATH].text).unwrap();
    assert!(record["hosts"]["w3"].is_object());
    assert_eq!(pointers.map(|at| record.pointer(at).unwrap()["later"].clone()), [(); 4].map(|()| json!([1])));
}

#[tokio::test(start_paused = true)]
async fn a_part_done_upgrade_of_programs_that_no_unit_runs_is_not_healthy() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.publish("cni-plugins", "1.9.2", "");
    fixture.replace("cni-plugins = { version = \"1.9.1\"", "cni-plugins = { version = \"1.9.2\"");
    fixture.run(&up_within("m1", "")).await;
    assert!(fixture.problems().await[0].contains("is of cni-plugins 1.9.1, and the cluster's is 1.9.2"));
    fixture.converge().await;
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn lost_routes_masquerading_and_forwarding_show_in_status_until_up_mends_them() {
    type Fault = fn(&mut crate::host::simulated::Machine);
    let faults: [(&str, Fault); 3] = [
        ("the route to m1's pods is missing", |host| host.facts.routes.clear()),
        ("the rule that masquerades pods' traffic is missing", |host| host.masquerades.clear()),
        ("ip_forward is 0", |host| drop(host.sysctls.insert("net.ipv4.ip_forward".to_owned(), "0".to_owned()))),
    ];
    let mut fixture = Fixture::new(1, 1).installed().await;
    for (problem, plant) in faults {
        plant(fixture.world.host("w1"));
        assert!(fixture.problems().await[0].contains(problem));
        fixture.converge().await;
        assert!(fixture.problems().await.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_has_missed_two_upgrades_of_programs_that_no_unit_runs_is_not_healthy() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    for (old, new) in [("1.9.1", "1.9.2"), ("1.9.2", "1.9.3")] {
        fixture.publish("cni-plugins", new, "");
        let entry = |version: &str| format!("cni-plugins = {{ version = \"{version}\"");
        fixture.replace(&entry(old), &entry(new));
        fixture.run(&up_within("m1", "")).await;
    }
    let problem = &fixture.problems().await[0];
    assert!(
        problem.starts_with("w1: /opt/cni/bin/") && problem.ends_with("is 1.9.3; `kpush up` installs that"),
        "{problem}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_apply_that_keeps_failing_shows_its_first_error_as_well_as_its_last() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.world.api.objects.retain(|name, _| !name.kind.starts_with("ClusterRoleBinding"));
    let said = ["etcdserver: request timed out", "connection refused"];
    fixture.world.faults.failed_applies = said.map(|words| Error::unreachable("exit status 1").evidence(words)).into();
    let failure = fixture.failure(&up_within("", "access")).await;
    assert!(failure.contains("ClusterRoleBinding") && said.iter().all(|words| failure.contains(words)), "{failure}");
}
