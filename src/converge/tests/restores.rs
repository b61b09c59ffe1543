//! Restores: in place, onto other hosts, killed anywhere, and with hosts that were away coming back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use insta::assert_snapshot;

use super::backups;
use super::rig::{Command, Rig, up};
use crate::converge::recovery;
use crate::execute::simulated::CRASHES;
use crate::observe::Route;
use crate::observe::objects::{Object, ObjectName};
use crate::observe::{ETCD_DATA_PATH, KEYS_PATH, RECORD_PATH};
use crate::settle::record::Record;
use crate::ui::{self, Detail};

pub fn object(name: &str) -> (ObjectName, Object) {
    let json = serde_json::json!({ "kind": "Namespace", "metadata": { "name": name } });
    (ObjectName::of(&json), Object::from_json(&json))
}

/// Backs up with the Namespace `before`, makes `after`, and returns the restore.
pub async fn back_up(rig: &mut Rig) -> Command {
    rig.world.api.objects.extend([object("before")]);
    backups::take(rig, "backup").await.unwrap();
    rig.world.api.objects.extend([object("after")]);
    rig.world.log.clear();
    rig.world.etcd.outage = true;
    Command::Up(Box::new(recovery::options(Arc::new(backups::open(&rig.path("backup")).unwrap()))))
}

/// Switches the masters off, and lists these in their place.
pub fn replace_masters(rig: &mut Rig, masters: &[(&str, u8)]) {
    let old = rig.inventory();
    let (start, rest) = old.split_once("[masters]\nhosts = [").unwrap();
    let list: String = masters.iter().map(|(name, last)| format!("\"{name}=198.51.100.{last}\", ")).collect();
    rig.write("kpush.toml", format!("{start}[masters]\nhosts = [{list}]{}", rest.split_once(']').unwrap().1));
    rig.world.machines.values_mut().for_each(|machine| machine.on &= !machine.facts.hostname.starts_with('m'));
    masters.iter().for_each(|(_, last)| drop(rig.world.machines.remove(&format!("198.51.100.{last}"))));
    rig.world.provide(&rig.project().inventory);
}

pub fn record(rig: &mut Rig) -> Record {
    let master = &rig.world.machines[&rig.project().inventory.hosts[0].address];
    serde_json::from_str(&master.files[RECORD_PATH].text).unwrap()
}

/// The cluster has the backup's data and the inventory's hosts, and nothing runs on files from before.
async fn assert_restored(rig: &mut Rig) {
    rig.assert_converged().await;
    let objects = &rig.world.api.objects;
    assert!(objects.contains_key(&object("before").0) && !objects.contains_key(&object("after").0));
    let (record, hosts) = (record(rig), rig.project().inventory.hosts);
    assert!(record.epoch > 1 && record.founded && record.restoring.is_none());
    assert!(record.masters().map(|(name, _)| name.as_str()).eq(&rig.world.etcd.members));
    let names = BTreeSet::from_iter(hosts.iter().map(|host| host.name.as_ref().unwrap().as_str()));
    let ready = rig.world.api.nodes.iter().map(|(name, node)| if node.ready { name.as_str() } else { "not ready" });
    assert_eq!(BTreeSet::from_iter(ready), names);
    for machine in hosts.iter().map(|host| &rig.world.machines[&host.address]) {
        assert!(machine.files.keys().all(|path| !path.contains("/restore/")));
        for (unit, certificate) in [("kubelet.service", "kubelet-client"), ("kube-proxy.service", "kube-proxy")] {
            let pem = &machine.process(unit).unwrap().inputs[&format!("/etc/kubernetes/pki/{certificate}.crt")];
            let der = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap().1.contents;
            assert!(String::from_utf8_lossy(&der).contains(&format!("kpush-epoch-{}", record.epoch)), "{unit}");
        }
    }
}

fn set_aside(rig: &mut Rig, master: &str) -> Vec<String> {
    let files = rig.world.host(master).files.iter();
    files.filter(|(path, _)| path.contains("/etcd/superseded-")).map(|(_, data)| data.text.clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn in_place_everything_is_unpacked_before_anything_stops() {
    let mut rig = Rig::new(3, 2).installed().await;
    let (restore, keys) = (back_up(&mut rig).await, rig.world.host("m1").files[KEYS_PATH].clone());
    assert!(rig.plan(&restore).await.disrupts());
    rig.run(&restore).await;
    assert_restored(&mut rig).await;
    let order = rig.did("unpack stop plant");
    let mut verbs: Vec<&str> = order.iter().map(|line| line.split(' ').nth(1).unwrap()).collect();
    verbs.dedup();
    assert_eq!(verbs, ["unpack", "stop", "plant"]);
    assert_eq!(rig.did("drain cordon stage"), [""; 0]);
    assert!(rig.world.host("m1").files[KEYS_PATH] == keys);
    assert_eq!(["m1", "m2", "m3"].map(|master| set_aside(&mut rig, master).len()), [1; 3]);

    let epoch = record(&mut rig).epoch;
    rig.run(&restore).await;
    assert_restored(&mut rig).await;
    assert!(record(&mut rig).epoch > epoch);
}

#[tokio::test(start_paused = true)]
async fn the_plan_of_a_restore() {
    let mut rig = Rig::new(1, 1).installed().await;
    let restore = back_up(&mut rig).await;
    let plan = rig.plan(&restore).await;
    let text = ui::plan::text(&plan, Detail::Normal);
    let lines = text.lines().take_while(|line| !line.contains("[control-plane]"));
    assert_snapshot!(Vec::from_iter(plan.notes.iter().map(String::as_str).chain(lines)).join("\n"));
}

#[tokio::test(start_paused = true)]
async fn onto_other_names_other_addresses_and_another_number_of_masters() {
    let mut rig = Rig::new(3, 2).installed().await;
    let (restore, ranges) = (back_up(&mut rig).await, rig.record().hosts);
    let (world, inventory) = (rig.world.clone(), rig.inventory());
    let choices: [&[(&str, u8)]; 3] =
        [&[("m1", 11), ("m2", 12), ("m3", 13)], &[("m2", 11), ("m7", 12), ("m1", 17)], &[("m9", 19)]];
    for masters in choices {
        rig.world = world.clone();
        rig.write("kpush.toml", &inventory);
        replace_masters(&mut rig, masters);
        rig.run(&restore).await;
        assert_restored(&mut rig).await;
        let mut kept = record(&mut rig).hosts.into_iter().filter(|(name, _)| ranges.contains_key(name));
        assert!(kept.all(|(name, host)| host.pod_range == ranges[&name].pod_range));
    }
}

#[tokio::test(start_paused = true)]
async fn workers_that_came_and_went_since_the_backup_keep_their_ranges() {
    let mut rig = Rig::new(1, 3).installed().await;
    let restore = back_up(&mut rig).await;
    rig.run(&Command::Remove(vec!["w2".into()], crate::converge::membership::Silence::Refuse)).await;
    for host in ["w9=198.51.100.29", "w8=198.51.100.28", "w7=198.51.100.27"] {
        rig.run(&Command::Add(vec![host.into()])).await;
    }
    let (hosts, world) = (rig.record().hosts, rig.world.clone());
    rig.run(&restore).await;
    assert_restored(&mut rig).await;
    assert_eq!(rig.record().hosts, hosts);

    // Now only the hosts themselves know, each by the route to the bridge that its pods are on.
    rig.world = world;
    for (name, host) in &hosts {
        rig.world.host(name.as_str()).facts.routes.push(Route { to: host.pod_range, via: None, mtu: None });
    }
    replace_masters(&mut rig, &[("m1", 11)]);
    rig.run(&restore).await;
    assert_restored(&mut rig).await;
    assert_eq!(rig.record().hosts, hosts);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_was_away_is_restarted_by_the_next_up() {
    let mut rig = Rig::new(1, 2).installed().await;
    let restore = back_up(&mut rig).await;
    replace_masters(&mut rig, &[("m9", 19)]);
    rig.world.host("w2").on = false;
    rig.run(&restore).await;
    rig.world.host("w2").on = true;
    rig.world.log.clear();
    rig.run(&up()).await;
    assert_eq!(rig.did("restart"), ["w2: restart kubelet.service", "w2: restart kube-proxy.service"]);
    assert_restored(&mut rig).await;
}

#[tokio::test(start_paused = true)]
async fn an_old_master_that_comes_back_is_stopped_and_joins_with_nothing() {
    let mut rig = Rig::new(3, 1).installed().await;
    let (restore, stale) = (back_up(&mut rig).await, rig.inventory());
    replace_masters(&mut rig, &[("m7", 17), ("m8", 18), ("m9", 19)]);
    rig.run(&restore).await;
    rig.world.etcd.outage = false;
    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).on = true);

    let current = rig.inventory();
    rig.write("kpush.toml", stale);
    let refusal = rig.refusal(&up()).await;
    assert!(refusal.starts_with("error: w1: this host has been through a restore"), "{refusal}");
    assert!(rig.problems().await.iter().any(|problem| problem.starts_with("w1: this host has been through a restore")));

    // First in the list, where it would be asked first.
    rig.write("kpush.toml", current.replace("\"m7=", "\"m1=198.51.100.11\", \"m7="));
    rig.world.log.clear();
    assert!(rig.plan(&up()).await.disrupts());
    rig.converge().await;
    let steps = rig.did("stop set-aside record join");
    let at = |line: &str| steps.iter().position(|step| *step == line).unwrap();
    assert!(at("m1: stop etcd.service") < at("m1: record /var/lib/kpush/record.json"));
    assert!(steps.iter().all(|step| step.starts_with("m1: ") || step.contains(" record ") || step.contains(" join ")));
    assert_eq!(set_aside(&mut rig, "m1"), [""]);
    assert_eq!(rig.world.host("m1").files[ETCD_DATA_PATH].text.clone(), rig.world.etcd.token);
    assert_eq!(Vec::from_iter(&rig.world.etcd.members), ["m1", "m7", "m8", "m9"]);
}

#[tokio::test(start_paused = true)]
async fn a_drill_on_a_spare_host_cannot_stop_the_real_masters() {
    let mut rig = Rig::new(1, 1).installed().await;
    let (restore, real, inventory) = (back_up(&mut rig).await, rig.world.clone(), rig.inventory());
    replace_masters(&mut rig, &[("m9", 19)]);
    rig.world.host("w1").on = false;
    rig.attempt(&restore).await.unwrap();
    let spare = rig.world.host("m9").clone();
    rig.world = real;
    rig.world.machines.insert("198.51.100.19".to_owned(), spare);
    rig.write("kpush.toml", inventory);
    assert_snapshot!(rig.refusal(&Command::Add(vec!["m9=198.51.100.19".into()])).await);
}

#[tokio::test(start_paused = true)]
async fn etcd_3_6_is_restored_by_an_etcdutl_that_is_never_installed() {
    let mut rig = Rig::new(1, 0);
    rig.publish("etcd", "3.6.14", "");
    rig.replace("3.5.32", "3.6.14");
    rig.converge().await;
    assert!(std::fs::read_to_string(rig.path("kpush.lock")).unwrap().contains("etcdutl"));
    let restore = back_up(&mut rig).await;
    rig.run(&restore).await;
    assert_eq!(rig.did("stage"), ["m1: stage etcdutl"]);
    assert_restored(&mut rig).await;
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_before_an_upgrade_takes_the_old_release_back() {
    let mut rig = Rig::new(1, 1).installed().await;
    let (restore, inventory) = (back_up(&mut rig).await, rig.inventory());
    rig.publish("kubernetes", "1.35.0", "");
    rig.run(&Command::Upgrade("kubernetes", "1.35.0")).await;
    assert_snapshot!(rig.refusal(&restore).await);
    rig.write("kpush.toml", inventory);
    rig.run(&restore).await;
    assert_restored(&mut rig).await;
    assert_eq!([rig.running("kube-apiserver"), rig.running("kubelet")].concat(), ["1.34.3"; 3]);
}

#[tokio::test(start_paused = true)]
async fn what_is_refused_and_what_fails_stops_nothing() {
    let mut rig = Rig::new(3, 1).installed().await;
    let (restore, id) = (back_up(&mut rig).await, rig.record().id);
    let (world, inventory, mut said) = (rig.world.clone(), rig.inventory(), Vec::new());
    let cases: [fn(&mut Rig, &str); 4] = [
        |rig, _| rig.world.host("m3").on = false,
        |rig, id| {
            let files = rig.world.machines.values_mut().flat_map(|machine| machine.files.values_mut());
            files.for_each(|file| file.text = file.text.replace(id, "other"));
        },
        |rig, _| rig.set("network", "pods = \"10.32.0.0/16\""),
        |rig, _| {
            let record = rig.world.host("m2").files.get_mut(RECORD_PATH).unwrap();
            record.text = record.text.replace("\"format\": 2", "\"format\": 3");
        },
    ];
    for arrange in cases {
        arrange(&mut rig, &id);
        said.push(rig.refusal(&restore).await.replace(&id, "[id]"));
        rig.world = world.clone();
        rig.write("kpush.toml", &inventory);
    }
    assert_snapshot!(said.join("\n\n"));

    rig.world.host("m3").store.values_mut().for_each(|program| *program += CRASHES);
    assert!(rig.failure(&restore).await.contains("m3: restore: unpack"));
    assert!(rig.world.log.iter().all(|line| line.ends_with("etcd's snapshot")), "{:?}", rig.world.log);
    rig.assert_converged().await;
}

/// Kills the restore after every `stride` actions, short of its last, and runs it again.
async fn kill_everywhere(mut rig: Rig, restore: Command, stride: usize) {
    let (prepared, world) = (rig.prepare(&restore).await.unwrap(), rig.world.clone());
    let had_data = |rig: &mut Rig| {
        rig.world.machines.values().any(|machine| machine.on && machine.files.contains_key(ETCD_DATA_PATH))
    };
    let in_place = had_data(&mut rig);
    rig.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let (actions, hosts) = (rig.world.log.len(), record(&mut rig).hosts);
    for count in (1..actions).step_by(stride) {
        rig.world = world.clone();
        assert!(rig.execute(&prepared, count).await.is_none());
        // Shown on a failure.
        println!("killed after action {count}, `{}`", rig.world.log.last().unwrap());
        tokio::time::sleep(Duration::from_secs(if count % 2 == 0 { 0 } else { 60 })).await;
        let served = rig.world.log.iter().any(|line| line.ends_with(": start kube-apiserver.service"));
        if served {
            rig.world.api.objects.extend([object("since")]);
        } else if rig.did("record").iter().any(|line| line.ends_with(RECORD_PATH)) && rig.did("plant").is_empty() {
            assert!(rig.refusal(&up()).await.contains("`kpush restore FILE`"));
        }
        rig.run(&restore).await;
        assert_restored(&mut rig).await;
        assert_eq!(record(&mut rig).hosts, hosts);
        assert_eq!(rig.world.api.objects.contains_key(&object("since").0), served, "a write was lost");
        assert!(!in_place || set_aside(&mut rig, "m1").contains(&String::new()), "the old data is gone");
    }
}

#[tokio::test(start_paused = true)]
async fn killed_anywhere_in_place() {
    let mut rig = Rig::new(2, 0).installed().await;
    let restore = back_up(&mut rig).await;
    kill_everywhere(rig, restore, 1).await;
}

#[tokio::test(start_paused = true)]
async fn killed_on_a_new_master() {
    let mut rig = Rig::new(1, 1).installed().await;
    let restore = back_up(&mut rig).await;
    replace_masters(&mut rig, &[("m9", 19)]);
    kill_everywhere(rig, restore, 5).await;
}
