//! Restores: in place, onto other hosts, killed anywhere, and with hosts that were away coming back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use insta::assert_snapshot;

use super::backups;
use super::fixture::{Command, Fixture, up};
use crate::commands::restore;
use crate::host::simulated::CRASHES;
use crate::probe::objects::{Object, ObjectName};
use crate::probe::{ETCD_DATA_PATH, KEYS_PATH, RECORD_PATH, Route};
use crate::state::record::Record;
use crate::ui::{self, Detail};

pub fn object(name: &str) -> (ObjectName, Object) {
    let json = serde_json::json!({ "kind": "Namespace", "metadata": { "name": name } });
    (ObjectName::of(&json), Object::from_json(&json))
}

/// Takes a backup that has the Namespace `before`, then creates `after`. Returns the command that restores it.
pub async fn back_up(fixture: &mut Fixture) -> Command {
    fixture.world.api.objects.extend([object("before")]);
    backups::take(fixture, "backup").await.unwrap();
    fixture.world.api.objects.extend([object("after")]);
    fixture.world.log.clear();
    fixture.world.etcd.outage = true;
    Command::Up(Box::new(restore::options(Arc::new(backups::open(&fixture.path("backup")).unwrap()))))
}

/// Switches the masters off and lists new ones instead, each given as a name and the last byte of its address.
pub fn replace_masters(fixture: &mut Fixture, masters: &[(&str, u8)]) {
    let old = fixture.inventory();
    let (start, rest) = old.split_once("[masters]\nhosts = [").unwrap();
    let list: String = masters.iter().map(|(name, last)| format!("\"{name}=198.51.100.{last}\", ")).collect();
    fixture.write("kpush.toml", format!("{start}[masters]\nhosts = [{list}]{}", rest.split_once(']').unwrap().1));
    fixture.world.machines.values_mut().for_each(|machine| machine.on &= !machine.facts.hostname.starts_with('m'));
    masters.iter().for_each(|(_, last)| drop(fixture.world.machines.remove(&format!("198.51.100.{last}"))));
    fixture.world.provide(&fixture.project().inventory);
}

pub fn record(fixture: &mut Fixture) -> Record {
    let master = &fixture.world.machines[&fixture.project().inventory.hosts[0].address];
    serde_json::from_str(&master.files[RECORD_PATH].text).unwrap()
}

/// Asserts that the cluster has the backup's data and the inventory's hosts, and that nothing runs on older files.
pub async fn assert_restored(fixture: &mut Fixture) {
    fixture.assert_converged().await;
    let objects = &fixture.world.api.objects;
    assert!(objects.contains_key(&object("before").0) && !objects.contains_key(&object("after").0));
    let (record, hosts) = (record(fixture), fixture.project().inventory.hosts);
    assert!(record.epoch > 1 && record.founded && record.restoring.is_none());
    assert!(record.masters().map(|(name, _)| name.as_str()).eq(&fixture.world.etcd.members));
    let names = BTreeSet::from_iter(hosts.iter().map(|host| host.name.as_ref().unwrap().as_str()));
    let ready = fixture.world.api.nodes.iter().map(|(name, node)| if node.ready { name.as_str() } else { "not ready" });
    assert_eq!(BTreeSet::from_iter(ready), names);
    for machine in hosts.iter().map(|host| &fixture.world.machines[&host.address]) {
        assert!(machine.files.keys().all(|path| !path.contains("/restore/")));
        for (unit, certificate) in [("kubelet.service", "kubelet-client"), ("kube-proxy.service", "kube-proxy")] {
            let pem = &machine.process(unit).unwrap().inputs[&format!("/etc/kubernetes/pki/{certificate}.crt")];
            let der = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap().1.contents;
            assert!(String::from_utf8_lossy(&der).contains(&format!("kpush-epoch-{}", record.epoch)), "{unit}");
        }
    }
}

fn set_aside(fixture: &mut Fixture, master: &str) -> Vec<String> {
    let files = fixture.world.host(master).files.iter();
    files.filter(|(path, _)| path.contains("/etcd/superseded-")).map(|(_, data)| data.text.clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn in_place_everything_is_unpacked_before_anything_stops() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    let (restore, keys) = (back_up(&mut fixture).await, fixture.world.host("m1").files[KEYS_PATH].clone());
    assert!(fixture.plan(&restore).await.disrupts());
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    let order = fixture.did("unpack stop plant");
    let mut verbs: Vec<&str> = order.iter().map(|line| line.split(' ').nth(1).unwrap()).collect();
    verbs.dedup();
    assert_eq!(verbs, ["unpack", "stop", "plant"]);
    assert_eq!(fixture.did("drain cordon stage"), [""; 0]);
    assert!(fixture.world.host("m1").files[KEYS_PATH] == keys);
    assert_eq!(["m1", "m2", "m3"].map(|master| set_aside(&mut fixture, master).len()), [1; 3]);

    let epoch = record(&mut fixture).epoch;
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    assert!(record(&mut fixture).epoch > epoch);
}

#[tokio::test(start_paused = true)]
async fn the_plan_of_a_restore() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let restore = back_up(&mut fixture).await;
    let plan = fixture.plan(&restore).await;
    let text = ui::plan::text(&plan, Detail::Normal);
    let lines = text.lines().take_while(|line| !line.contains("[control-plane]"));
    assert_snapshot!(Vec::from_iter(plan.notes.iter().map(String::as_str).chain(lines)).join("\n"));
}

#[tokio::test(start_paused = true)]
async fn onto_other_names_other_addresses_and_another_number_of_masters() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    let (restore, ranges) = (back_up(&mut fixture).await, fixture.record().hosts);
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    let choices: [&[(&str, u8)]; 3] =
        [&[("m1", 11), ("m2", 12), ("m3", 13)], &[("m2", 11), ("m7", 12), ("m1", 17)], &[("m9", 19)]];
    for masters in choices {
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
        replace_masters(&mut fixture, masters);
        fixture.run(&restore).await;
        assert_restored(&mut fixture).await;
        let mut kept = record(&mut fixture).hosts.into_iter().filter(|(name, _)| ranges.contains_key(name));
        assert!(kept.all(|(name, host)| host.pod_ranges == ranges[&name].pod_ranges));
    }
}

#[tokio::test(start_paused = true)]
async fn workers_that_came_and_went_since_the_backup_keep_their_ranges() {
    let mut fixture = Fixture::new(1, 3).installed().await;
    let restore = back_up(&mut fixture).await;
    fixture.run(&Command::Remove(vec!["w2".into()], crate::pipeline::membership::IfUnreachable::Refuse)).await;
    for host in ["w9=198.51.100.29", "w8=198.51.100.28", "w7=198.51.100.27"] {
        fixture.run(&Command::Add(vec![host.into()])).await;
    }
    let (hosts, world) = (fixture.record().hosts, fixture.world.clone());
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    assert_eq!(fixture.record().hosts, hosts);

    // With the old master gone, only the hosts know their pod ranges, from the routes to their bridges.
    fixture.world = world;
    for (name, host) in &hosts {
        fixture.world.host(name.as_str()).facts.routes.push(Route::new(host.pod_ranges.primary(), None));
    }
    replace_masters(&mut fixture, &[("m1", 11)]);
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    assert_eq!(fixture.record().hosts, hosts);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_was_away_is_restarted_by_the_next_up() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let restore = back_up(&mut fixture).await;
    replace_masters(&mut fixture, &[("m9", 19)]);
    fixture.world.host("w2").on = false;
    fixture.run(&restore).await;
    fixture.world.host("w2").on = true;
    fixture.world.log.clear();
    fixture.run(&up()).await;
    assert_eq!(fixture.did("restart"), ["w2: restart kubelet.service", "w2: restart kube-proxy.service"]);
    assert_restored(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn an_old_master_that_comes_back_is_stopped_and_joins_with_nothing() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let (restore, stale) = (back_up(&mut fixture).await, fixture.inventory());
    replace_masters(&mut fixture, &[("m7", 17), ("m8", 18), ("m9", 19)]);
    fixture.run(&restore).await;
    fixture.world.etcd.outage = false;
    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).on = true);

    let current = fixture.inventory();
    fixture.write("kpush.toml", stale);
    let refusal = fixture.refusal(&up()).await;
    assert!(refusal.starts_with("error: w1: this host has been through a restore"), "{refusal}");
    assert!(
        fixture.problems().await.iter().any(|problem| problem.starts_with("w1: this host has been through a restore"))
    );

    // List the old master first, where it would be the first to be asked about the cluster.
    fixture.write("kpush.toml", current.replace("\"m7=", "\"m1=198.51.100.11\", \"m7="));
    fixture.world.log.clear();
    assert!(fixture.plan(&up()).await.disrupts());
    fixture.converge().await;
    let steps = fixture.did("stop set-aside record join");
    let at = |line: &str| steps.iter().position(|step| *step == line).unwrap();
    assert!(at("m1: stop etcd.service") < at("m1: record /var/lib/kpush/record.json"));
    assert!(steps.iter().all(|step| step.starts_with("m1: ") || step.contains(" record ") || step.contains(" join ")));
    assert_eq!(set_aside(&mut fixture, "m1"), [""]);
    assert_eq!(fixture.world.host("m1").files[ETCD_DATA_PATH].text.clone(), fixture.world.etcd.token);
    assert_eq!(Vec::from_iter(&fixture.world.etcd.members), ["m1", "m7", "m8", "m9"]);
}

#[tokio::test(start_paused = true)]
async fn a_drill_on_a_spare_host_cannot_stop_the_real_masters() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let (restore, real, inventory) = (back_up(&mut fixture).await, fixture.world.clone(), fixture.inventory());
    replace_masters(&mut fixture, &[("m9", 19)]);
    fixture.world.host("w1").on = false;
    fixture.attempt(&restore).await.unwrap();
    let spare = fixture.world.host("m9").clone();
    fixture.world = real;
    fixture.world.machines.insert("198.51.100.19".to_owned(), spare);
    fixture.write("kpush.toml", inventory);
    assert_snapshot!(fixture.refusal(&Command::Add(vec!["m9=198.51.100.19".into()])).await);
}

#[tokio::test(start_paused = true)]
async fn etcd_3_6_is_restored_by_an_etcdutl_that_is_never_installed() {
    let mut fixture = Fixture::new(1, 0);
    fixture.publish("etcd", "3.6.14", "");
    fixture.replace("3.5.32", "3.6.14");
    fixture.converge().await;
    assert!(std::fs::read_to_string(fixture.path("kpush.lock")).unwrap().contains("etcdutl"));
    let restore = back_up(&mut fixture).await;
    fixture.run(&restore).await;
    assert_eq!(fixture.did("stage"), ["m1: stage etcdutl"]);
    assert_restored(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_before_an_upgrade_takes_the_old_release_back() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let (restore, inventory) = (back_up(&mut fixture).await, fixture.inventory());
    fixture.publish("kubernetes", "1.35.0", "");
    fixture.run(&Command::Upgrade("kubernetes", "1.35.0")).await;
    assert_snapshot!(fixture.refusal(&restore).await);
    fixture.write("kpush.toml", inventory);
    fixture.run(&restore).await;
    assert_restored(&mut fixture).await;
    assert_eq!([fixture.running("kube-apiserver"), fixture.running("kubelet")].concat(), ["1.34.3"; 3]);
}

#[tokio::test(start_paused = true)]
async fn what_is_refused_and_what_fails_stops_nothing() {
    let mut fixture = Fixture::new(3, 1).installed().await;
    let (restore, id) = (back_up(&mut fixture).await, fixture.record().id);
    let (world, inventory, mut said) = (fixture.world.clone(), fixture.inventory(), Vec::new());
    let cases: [fn(&mut Fixture, &str); 4] = [
        |fixture, _| fixture.world.host("m3").on = false,
        |fixture, id| {
            let files = fixture.world.machines.values_mut().flat_map(|machine| machine.files.values_mut());
            files.for_each(|file| file.text = file.text.replace(id, "other"));
        },
        |fixture, _| fixture.set("network", "pods = \"10.32.0.0/16\""),
        |fixture, _| {
            let record = fixture.world.host("m2").files.get_mut(RECORD_PATH).unwrap();
            record.text = record.text.replace("\"format\": 2", "\"format\": 3");
        },
    ];
    for arrange in cases {
        arrange(&mut fixture, &id);
        said.push(fixture.refusal(&restore).await.replace(&id, "[id]"));
        fixture.world = world.clone();
        fixture.write("kpush.toml", &inventory);
    }
    assert_snapshot!(said.join("\n\n"));

    fixture.world.host("m3").store.values_mut().for_each(|program| *program += CRASHES);
    assert!(fixture.failure(&restore).await.contains("m3: restore: unpack"));
    assert!(fixture.world.log.iter().all(|line| line.ends_with("etcd's snapshot")), "{:?}", fixture.world.log);
    fixture.assert_converged().await;
}

/// Kills the restore after every `stride` actions, short of its last, and runs it again.
async fn kill_everywhere(mut fixture: Fixture, restore: Command, stride: usize) {
    let (prepared, world) = (fixture.prepare(&restore).await.unwrap(), fixture.world.clone());
    let had_data = |fixture: &mut Fixture| {
        fixture.world.machines.values().any(|machine| machine.on && machine.files.contains_key(ETCD_DATA_PATH))
    };
    let in_place = had_data(&mut fixture);
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let (actions, hosts) = (fixture.world.log.len(), record(&mut fixture).hosts);
    for count in (1..actions).step_by(stride) {
        fixture.world = world.clone();
        assert!(fixture.execute(&prepared, count).await.is_none());
        // This output is shown if the test fails.
        println!("killed after action {count}, `{}`", fixture.world.log.last().unwrap());
        tokio::time::sleep(Duration::from_secs(if count % 2 == 0 { 0 } else { 60 })).await;
        let served = fixture.world.log.iter().any(|line| line.ends_with(": start kube-apiserver.service"));
        if served {
            fixture.world.api.objects.extend([object("since")]);
        } else if fixture.did("record").iter().any(|line| line.ends_with(RECORD_PATH))
            && fixture.did("plant").is_empty()
        {
            assert!(fixture.refusal(&up()).await.contains("`kpush restore FILE`"));
        }
        fixture.run(&restore).await;
        assert_restored(&mut fixture).await;
        assert_eq!(record(&mut fixture).hosts, hosts);
        assert_eq!(fixture.world.api.objects.contains_key(&object("since").0), served, "a write was lost");
        assert!(!in_place || set_aside(&mut fixture, "m1").contains(&String::new()), "the old data is gone");
    }
}

#[tokio::test(start_paused = true)]
async fn killed_anywhere_in_place() {
    let mut fixture = Fixture::new(2, 0).installed().await;
    let restore = back_up(&mut fixture).await;
    kill_everywhere(fixture, restore, 1).await;
}

#[tokio::test(start_paused = true)]
async fn killed_on_a_new_master() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let restore = back_up(&mut fixture).await;
    replace_masters(&mut fixture, &[("m9", 19)]);
    kill_everywhere(fixture, restore, 5).await;
}
