//! What keeps a machine from being deleted.

use serde_json::json;

use super::{Fixture, Given, Verb, full};
use crate::host::simulated::Instance;
use crate::pipeline::membership::{self, IfUnreachable};
use crate::plan::Flag;
use crate::probe::workloads::{Volume, Workloads};

fn bind_a_volume(fixture: &mut Fixture, node: &str) {
    let terms = vec![json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [full(node)] }] })];
    fixture.world.workloads.volumes.push(Volume { name: "db".into(), claim: "shop/db".into(), terms });
}

#[tokio::test(start_paused = true)]
async fn a_lower_count_or_a_dropped_pool_in_a_stale_folder_deletes_nothing() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.replace("count = 2", "count = 0");
    assert!(fixture.succeed(Verb::Up).await.plan.notes.concat().contains("none is deleted"));
    fixture.replace("machines = { provider = \"command\", command = [\"cloud\"], count = 0 }", "hosts = []");
    assert!(fixture.succeed(Verb::Up).await.plan.notes.concat().contains("which has no `machines` now"));
    assert_eq!((fixture.cloud().as_str(), fixture.story().as_str()), ("masters-1 web-1 web-2", ""));

    fixture.succeed(Verb::Destroy).await;
    assert_eq!(fixture.cloud(), "");
}

#[tokio::test(start_paused = true)]
async fn a_local_volume_needs_its_flag_before_anything_is_made_or_deleted() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    bind_a_volume(&mut fixture, "web-2");
    for verb in [Verb::Scale("web", 1), Verb::Replace("web"), Verb::Destroy] {
        assert!(fixture.refuse(verb).await.contains("--delete-data PersistentVolume/db"), "{verb:?}");
    }
    fixture.switch_off("web-2");
    fixture.world.api.nodes.remove(&full("web-2"));
    assert!(fixture.refuse(Verb::Scale("web", 1)).await.contains("--delete-data PersistentVolume/db"));

    let given = Given { losses: vec![(Flag::DeleteData, "pv/db")], ..Given::default() };
    fixture.succeed_with(Verb::Scale("web", 1), &given).await;
    fixture.assert_is("masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn a_ready_node_that_does_not_answer_is_not_taken_for_dead() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.world.host(&full("web-2")).sshd_down = true;
    for verb in [Verb::Scale("web", 1), Verb::Replace("web-2")] {
        assert!(fixture.refuse(verb).await.contains("--untrusted web-2"), "{verb:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn strangers_are_left_alone() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    let own = fixture.world.cloud[&full("web-1")].mark.clone();
    let strangers = [("web-2", String::new()), ("web-3", own.replace("ab12", "cd34")), ("web-9", own)];
    for (name, mark) in strangers {
        fixture.world.cloud.insert(full(name), Instance { mark, started: None });
    }
    assert!(fixture.fail_with(Verb::Scale("web", 2), &Given::default()).await.contains("another mark"));
    fixture.succeed(Verb::Destroy).await;
    assert_eq!(fixture.cloud(), "web-2 web-3 web-9");
}

#[tokio::test(start_paused = true)]
async fn machines_that_never_joined_go_first_and_need_no_drain() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    assert!(fixture.give(Verb::Scale("web", 3), &Given { kill: Some(2), ..Given::default() }).await.is_none());
    fixture.succeed(Verb::Scale("web", 1)).await;
    assert_eq!(fixture.story(), "cloud: create web-2\ncloud: create web-3\ncloud: delete web-2\ncloud: delete web-3");
    fixture.assert_is("masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn remove_node_deletes_the_machine_and_lowers_the_count_once() {
    let mut fixture = Fixture::with_machines(1, 3).made().await;
    fixture.world.departing.insert(full("web-1"));
    for _ in 0..2 {
        let (project, events) = (fixture.listed().await.unwrap(), crate::event::Events::discard());
        let fleet = crate::host::simulated::Simulated::connect(&mut fixture.world, &project.inventory);
        let mut options = crate::pipeline::Options::default();
        let shrunk;
        (shrunk, options.overrides.leaving) =
            membership::leaving(&project, &fleet, &[full("web-1")], IfUnreachable::Refuse, &events).await.unwrap();
        let prepared = crate::pipeline::prepare(&shrunk, &fleet, &options, fixture.today, &events).await.unwrap();
        prepared.execute(&shrunk, &fleet, &events).await.unwrap();
        drop(fleet);
        fixture.assert_is("masters-1 web-2 web-3").await;
    }
}

#[tokio::test(start_paused = true)]
async fn destroy_wipes_typed_hosts_and_is_refused_while_one_is_unlisted() {
    let fixture = Fixture::with_machines(1, 1);
    fixture.set("pools.web", "hosts = [\"w1=198.51.100.21\"]");
    let mut fixture = fixture.made().await;
    let whole = fixture.inventory();
    fixture.replace("hosts = [\"w1=198.51.100.21\"]", "");
    assert!(fixture.refuse(Verb::Destroy).await.contains("the live host w1"));

    fixture.write("kpush.toml", whole);
    fixture.world.departing.insert("w1".into());
    fixture.succeed(Verb::Destroy).await;
    assert!(fixture.cloud().is_empty() && fixture.did("wipe").contains(&"w1: wipe kpush's own state"));
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_retains_its_data_needs_the_flag_without_a_claim() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [full("web-2")] }] });
    let volume = |name: &str, policy: &str| {
        let affinity = json!({ "required": { "nodeSelectorTerms": [term] } });
        let spec = json!({ "persistentVolumeReclaimPolicy": policy, "nodeAffinity": affinity });
        json!({ "kind": "PersistentVolume", "metadata": { "name": name }, "spec": spec, "status": { "phase": "Released" } })
    };
    let listed = json!({ "items": [volume("kept", "Retain"), volume("scratch", "Delete")] });
    fixture.world.workloads = Workloads::parse(listed.to_string().as_bytes()).unwrap();
    assert!(fixture.refuse(Verb::Scale("web", 1)).await.ends_with("pass --delete-data PersistentVolume/kept"));
}

#[tokio::test(start_paused = true)]
async fn a_dead_machine_beyond_the_count_gets_no_successor() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.replace("count = 2", "count = 1");
    fixture.switch_off("web-1");
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    fixture.succeed(Verb::Replace("web-1")).await;
    fixture.assert_is("masters-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_does_not_grow_past_an_unfinished_replacement() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    assert!(fixture.give(Verb::Replace("web"), &Given { kill: Some(2), ..Given::default() }).await.is_none());
    assert!(fixture.refuse(Verb::Scale("web", 2)).await.contains("run `kpush replace web-1` first"));
}

#[tokio::test(start_paused = true)]
async fn a_machine_of_a_pool_that_was_renamed_is_named_and_removed_as_a_machine() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.replace("[pools.web]", "[pools.www]");
    assert!(fixture.shown(Verb::Up).await.notes.concat().contains("`kpush remove-node test-ab12-web-1` deletes it"));
    let (project, events) = (fixture.listed().await.unwrap(), crate::event::Events::discard());
    let fleet = crate::host::simulated::Simulated::connect(&mut fixture.world, &project.inventory);
    let (shrunk, _) =
        membership::leaving(&project, &fleet, &[full("web-1")], IfUnreachable::Refuse, &events).await.unwrap();
    let host = shrunk.inventory.hosts.iter().find(|host| host.label() == full("web-1")).unwrap();
    assert_eq!((host.machine.is_some(), host.ssh.user.as_deref()), (true, Some("kpush")));
}

#[tokio::test(start_paused = true)]
async fn no_pool_grows_past_the_pod_network() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    assert!(fixture.refuse(Verb::Scale("web", 300)).await.contains("each host needs a /24"));
}
