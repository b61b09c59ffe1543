//! What kpush reports was observed, and what it could not observe or does not know is not lost.

use serde_json::{Value, json};

use super::backups;
use super::rig::{Command, Rig, up, up_within};
use crate::observe::cluster::Node;
use crate::observe::{KEYS_PATH, MEMBERSHIP_PATH, RECORD_PATH, to_stored};

fn edit_records(rig: &mut Rig, edit: impl Fn(&mut Value)) {
    for file in rig.world.machines.values_mut().filter_map(|machine| machine.files.get_mut(RECORD_PATH)) {
        let mut record = serde_json::from_str(&file.text).unwrap();
        edit(&mut record);
        file.text = to_stored(&record);
    }
}

#[tokio::test(start_paused = true)]
async fn status_is_healthy_only_if_the_cluster_is() {
    let mut rig = Rig::new(3, 2).installed().await;
    assert_eq!(rig.problems().await, [""; 0]);
    let (world, inventory) = (rig.world.clone(), rig.inventory());
    type Case = (&'static str, fn(&mut Rig));
    let cases: [Case; 7] = [
        ("w2 is in the cluster and not in the inventory", |rig| rig.replace("\"w2=198.51.100.22\",", "")),
        ("m3 is no listed master, and counts towards the quorum", |rig| {
            rig.replace("\"m3=198.51.100.13\",", "");
            rig.world.host("m3").on = false;
        }),
        ("the Node other is not", |rig| drop(rig.world.api.nodes.insert("other".into(), Node::default()))),
        ("etcd is full", |rig| rig.world.faults.etcd_alarms.push("NOSPACE".into())),
        ("no DNS pod", |rig| rig.world.api.objects.retain(|name, _| name.name != "coredns")),
        ("no DNS pod", |rig| {
            rig.world.api.objects.values_mut().for_each(|object| object.body["spec"]["replicas"] = json!(0));
        }),
        ("w1: its pod network has not passed", |rig| edit_records(rig, |record| record["unchecked"] = json!(["w1"]))),
    ];
    for (expected, arrange) in cases {
        arrange(&mut rig);
        let problems = rig.problems().await;
        assert!(problems.iter().any(|problem| problem.contains(expected)), "no {expected:?} in {problems:?}");
        rig.world = world.clone();
        rig.write("kpush.toml", &inventory);
    }
    rig.replace("\"w2=198.51.100.22\",", "");
    assert_eq!(rig.plan(&up()).await.unlisted, ["w2".parse().unwrap()]);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_whose_playbook_failed_is_not_healthy() {
    let mut rig = Rig::new(1, 1);
    rig.write("playbooks/driver.toml", "commands = [{ check = 'test -e /driver', run = 'install-it' }]");
    rig.world.machines.values_mut().for_each(|machine| machine.write("/driver", ""));
    rig.converge().await;
    assert!(rig.failure(&Command::Add(vec!["w2=198.51.100.22".into()])).await.contains("install-it"));
    let problems = rig.problems().await;
    assert!(problems.iter().any(|problem| problem.starts_with("w2: ") && problem.contains("driver")), "{problems:?}");
}

#[tokio::test(start_paused = true)]
async fn the_next_master_is_asked_when_one_cannot_tell() {
    let mut rig = Rig::new(3, 2).installed().await;
    rig.world.faults.unobservant.push("m1".into());
    assert_eq!(rig.problems().await, [""; 0]);
    rig.world.host("w2").stop("kubelet.service");
    rig.append("[components.kubelet]\nflags = { v = 2 }");
    assert!(rig.refusal(&up_within("w1", "")).await.contains("out already: w2"));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_to_programs_of_another_version_changes_nothing() {
    let mut rig = Rig::new(1, 1);
    rig.replace("kubernetes-{version}-{arch}", "kubernetes-1.34.3-{arch}");
    rig.converge().await;
    let (inventory, record) = (rig.inventory(), rig.record());
    assert!(rig.refusal(&Command::Upgrade("kubernetes", "1.35.0")).await.contains("it says that it is 1.34.3"));
    assert_eq!((rig.inventory(), rig.record()), (inventory, record));

    // The files are new this time, and still not the release that was asked for.
    rig.publish("kubernetes", "1.34.4", "");
    rig.replace("kubernetes-1.34.3-", "kubernetes-1.34.4-");
    rig.world.log.clear();
    assert!(rig.failure(&Command::Upgrade("kubernetes", "1.35.0")).await.contains("it says that it is 1.34.4"));
    assert_eq!(rig.did("install restart cordon"), [""; 0]);
    assert_eq!(rig.record().components["kubernetes"].current.label(), "1.34.3");
}

#[tokio::test(start_paused = true)]
async fn a_program_that_cannot_tell_gets_no_new_version_for_the_same_files() {
    let mut rig = Rig::new(1, 0);
    rig.replace("cni-plugins-{version}-", "cni-plugins-1.9.1-");
    rig.converge().await;
    assert!(rig.refusal(&Command::Upgrade("cni-plugins", "1.9.2")).await.contains("holds the very files"));
}

#[tokio::test(start_paused = true)]
async fn a_version_that_was_recorded_wrongly_is_shown_and_can_be_corrected() {
    let mut rig = Rig::new(1, 1).installed().await;
    edit_records(&mut rig, |record| record["components"]["kubernetes"]["current"]["version"] = json!("1.35.0"));
    let problems = rig.problems().await;
    assert!(problems.contains(&"w1: kubelet.service says that it is 1.34.3, and was installed as 1.35.0".to_owned()));
    rig.converge().await;
    assert_eq!((rig.problems().await.len(), rig.did("restart").len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn one_masters_damaged_copies_stop_nothing_and_are_written_again() {
    let mut rig = Rig::new(3, 1).installed().await;
    let world = rig.world.clone();
    for path in [RECORD_PATH, KEYS_PATH, MEMBERSHIP_PATH] {
        rig.world = world.clone();
        let whole = rig.world.host("m1").files[path].clone();
        rig.world.host("m1").files.get_mut(path).unwrap().text.truncate(20);
        assert_eq!(rig.problems().await, [format!("m1: {path} is damaged; `kpush up` writes it again")]);
        backups::take(&mut rig, &path.replace('/', "-")).await.unwrap();
        rig.converge().await;
        assert!(rig.world.host("m1").files[path] == whole && rig.did("restart").is_empty());
    }
    rig.world.host("m1").write("/var/lib/kpush/stamps/etcd.json", "");
    rig.converge().await;
    assert_eq!(rig.did("restart"), ["m1: restart etcd.service"]);
}

#[tokio::test(start_paused = true)]
async fn keys_of_the_record_that_this_kpush_does_not_know_are_kept() {
    let mut rig = Rig::new(1, 2).installed().await;
    let pointers = ["", "/settings", "/hosts/w1", "/components/etcd/current"];
    edit_records(&mut rig, |record| {
        pointers.iter().for_each(|at| record.pointer_mut(at).unwrap()["later"] = json!([1]))
    });
    rig.assert_converged().await;
    rig.run(&Command::Add(vec!["w3=198.51.100.23".into()])).await;
    let record: Value = serde_json::from_str(&rig.world.host("m1").files[RECORD_PATH].text).unwrap();
    assert!(record["hosts"]["w3"].is_object());
    assert_eq!(pointers.map(|at| record.pointer(at).unwrap()["later"].clone()), [(); 4].map(|()| json!([1])));
}

#[tokio::test(start_paused = true)]
async fn a_part_done_upgrade_of_programs_that_no_unit_runs_is_not_healthy() {
    let mut rig = Rig::new(1, 1).installed().await;
    rig.publish("cni-plugins", "1.9.2", "");
    rig.replace("cni-plugins = { version = \"1.9.1\"", "cni-plugins = { version = \"1.9.2\"");
    rig.run(&up_within("m1", "")).await;
    assert!(rig.problems().await[0].ends_with("is of cni-plugins 1.9.1, and the cluster's is 1.9.2"));
    rig.converge().await;
    assert_eq!(rig.problems().await, [""; 0]);
}
