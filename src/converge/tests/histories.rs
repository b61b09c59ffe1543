//! Masters that disagree about the cluster's history. The simulator has one etcd, so here they disagree by
//! their records and their data; two that serve at once are in the lab's scenarios.

use std::collections::BTreeSet;

use insta::assert_snapshot;

use super::backups;
use super::restores::{back_up, object, replace_masters};
use super::rig::{Command, Rig, up, up_with};
use crate::converge::Errand;
use crate::observe::{ETCD_DATA_PATH, MEMBERSHIP_PATH};
use crate::plan::reboot::{Request, When};
use crate::plan::{Flag, Restarts};

const SPARE: &str = "m9=198.51.100.19";

/// Production, and a spare host on which a restore of it was once rehearsed.
async fn after_a_rehearsal(masters: usize, workers: usize) -> Rig {
    let mut rig = Rig::new(masters, workers).installed().await;
    let (restore, real, inventory) = (back_up(&mut rig).await, rig.world.clone(), rig.inventory());
    replace_masters(&mut rig, &[("m9", 19)]);
    rig.world.machines.values_mut().for_each(|machine| machine.on = machine.facts.hostname == "m9");
    rig.run(&restore).await;
    let spare = rig.world.host("m9").clone();
    rig.world = real;
    rig.world.machines.insert("198.51.100.19".to_owned(), spare);
    rig.world.etcd.outage = false;
    rig.write("kpush.toml", inventory);
    rig
}

/// Three masters, of which m1 has the disk that it had when it was the only one.
async fn with_an_old_disk() -> Rig {
    let mut rig = Rig::new(1, 1).installed().await;
    let old = rig.world.host("m1").clone();
    rig.run(&Command::Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    *rig.world.host("m1") = old;
    rig.world.log.clear();
    rig
}

#[tokio::test(start_paused = true)]
async fn a_rehearsal_never_outranks_production_and_joins_only_by_discard() {
    let mut rig = after_a_rehearsal(3, 0).await;
    let (add, inventory) = (Command::Add(vec![SPARE.into()]), rig.inventory());
    let mut said = vec![rig.refusal(&add).await];
    assert_eq!(rig.refusal(&add.clone().with(Flag::Discard, "m1")).await, said[0]);

    rig.replace("\"m1=", &format!("\"{SPARE}\", \"m1="));
    said.push(rig.refusal(&up()).await);
    said.push(rig.refusal(&up().with(Flag::Discard, "m9").with(Flag::Discard, "m2")).await);
    assert_snapshot!(said.join("\n\n"));
    // An outage of production is no reason to prefer the rehearsal either.
    let world = rig.world.clone();
    ["m2", "m3"].into_iter().for_each(|master| rig.world.host(master).on = false);
    assert!(rig.refusal(&up()).await.contains("the masters disagree"));

    rig.world = world;
    rig.write("kpush.toml", inventory);
    rig.run(&add.with(Flag::Discard, "m9")).await;
    rig.converge().await;
    assert!(rig.did("stop set-aside").iter().all(|line| line.starts_with("m9: ")));
    assert_eq!(Vec::from_iter(&rig.world.etcd.members), ["m1", "m2", "m3", "m9"]);
    assert!(rig.world.api.objects.contains_key(&object("after").0) && rig.record().epoch == 1);
}

#[tokio::test(start_paused = true)]
async fn a_rehearsal_without_its_data_or_as_a_worker_is_refused_too() {
    let mut rig = after_a_rehearsal(1, 1).await;
    let as_worker = rig.inventory().replace("\"w1=", &format!("\"{SPARE}\", \"w1="));
    rig.world.host("m9").files.remove(ETCD_DATA_PATH);
    assert!(rig.refusal(&Command::Add(vec![SPARE.into()])).await.contains("m9 holds another history"));
    rig.write("kpush.toml", as_worker);
    assert!(rig.refusal(&up()).await.contains("if that restore was a rehearsal"));
}

#[tokio::test(start_paused = true)]
async fn a_rehearsal_takes_no_worker_while_productions_only_master_is_silent_or_unlisted() {
    let mut rig = after_a_rehearsal(1, 1).await;
    let (production, worker) = (rig.inventory(), rig.world.host("w1").files.clone());
    rig.world.host("m1").on = false;
    assert!(rig.refusal(&Command::Add(vec![SPARE.into()])).await.contains("none of the cluster's masters answered"));

    rig.replace("\"m1=", &format!("\"{SPARE}\", \"m1="));
    let mut left_out = rig.prepare(&up()).await.unwrap();
    assert!(left_out.1.silent[1].message.ends_with("it is from before a restore, and m1 may hold its history"));

    rig.world.host("m1").on = true;
    rig.write("kpush.toml", production.replace("m1=198.51.100.11", SPARE));
    left_out = rig.prepare(&up()).await.unwrap();
    assert!(left_out.1.silent[0].message.ends_with("it is from before a restore, and still follows m1"));
    assert!(left_out.1.plan.turns.iter().all(|turn| turn.host.as_ref().is_none_or(|host| host.as_str() != "w1")));
    assert_eq!(rig.world.host("w1").files, worker);
}

#[tokio::test(start_paused = true)]
async fn a_rehearsal_is_reset_although_productions_kubelets_answer_it() {
    let mut rig = after_a_rehearsal(1, 1).await;
    rig.replace("m1=198.51.100.11", SPARE);
    rig.replace("\"w1=198.51.100.21\",", "");
    for stopped in ["kube-scheduler.service", "kube-apiserver.service"] {
        rig.world.host("m9").stop(stopped);
        let plan = rig.plan(&up_with(|options| options.errand = Errand::Reset)).await;
        assert!(plan.notes[0].starts_with("this destroys the cluster test on m9: "));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_over_masters_that_disagree_keeps_each_side_under_its_own_name() {
    let mut rig = Rig::new(1, 1).installed().await;
    let (restore, old) = (back_up(&mut rig).await, rig.world.host("m1").clone());
    rig.run(&Command::Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    *rig.world.host("m1") = old;
    assert!(rig.plan(&restore).await.notes.iter().any(|note| note.ends_with("discarded-m1, discarded-m2")));
    rig.run(&restore).await;
    let kept = BTreeSet::from_iter(rig.did("back-up"));
    assert_eq!(
        Vec::from_iter(kept),
        ["m1: back-up discarded-m1", "m2: back-up discarded-m2", "m3: back-up discarded-m2"]
    );
    rig.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn the_side_that_stays_says_which_release_wrote_its_data() {
    let rig = Rig::new(1, 0);
    rig.take_containerd_2();
    let mut rig = rig.installed().await;
    let old = rig.world.host("m1").clone();
    rig.run(&Command::Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    for version in ["1.35.0", "1.36.0"] {
        rig.publish("kubernetes", version, "");
        rig.run(&Command::Upgrade("kubernetes", version)).await;
    }
    *rig.world.host("m1") = old;
    let refusal = rig.refusal(&up().with(Flag::Discard, "m2")).await;
    assert!(refusal.contains("1.34.3") && refusal.contains("1.36.0"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn an_old_disk_stops_every_command_that_writes_until_a_person_picks() {
    let mut rig = with_an_old_disk().await;
    let said = rig.refusal(&up()).await;
    assert_snapshot!(said);
    let reboot = Errand::Reboot(Request { command: None, when: When::Always });
    for command in [
        up_with(|options| options.restarts = Restarts::Deferred),
        up_with(|options| options.errand = reboot),
        up_with(|options| options.errand = Errand::Renew),
        Command::Add(vec!["w2=198.51.100.22".into()]),
        up().with(Flag::Discard, "w1"),
    ] {
        assert_eq!(rig.refusal(&command).await, said);
    }
    assert_eq!(backups::take(&mut rig, "backup").await.err().unwrap().to_string(), said);
    assert!(rig.problems().await[0].starts_with("the masters disagree"));

    rig.run(&up().with(Flag::Discard, "m1")).await;
    assert!(rig.did("stop set-aside").iter().all(|line| line.starts_with("m1: ")));
    assert_eq!(rig.did("back-up set-aside")[..2], ["m1: back-up discarded-m1", "m1: set-aside any old etcd data"]);
    rig.assert_converged().await;
    assert_eq!(rig.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_discard_that_is_killed_anywhere_is_finished_by_the_same_command() {
    let mut rig = with_an_old_disk().await;
    let discard = up().with(Flag::Discard, "m1");
    let (prepared, world) = (rig.prepare(&discard).await.unwrap(), rig.world.clone());
    for count in 1.. {
        rig.world = world.clone();
        if rig.execute(&prepared, count).await.is_some() {
            return assert!(count > 10, "only {count} actions");
        }
        println!("killed after `{}`", rig.world.log.last().unwrap());
        rig.run(&discard).await;
        rig.assert_converged().await;
        assert!(rig.did("set-aside").iter().all(|line| line.starts_with("m1: ")));
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_disk_that_boots_first_is_no_majority() {
    let mut rig = with_an_old_disk().await;
    ["m2", "m3"].into_iter().for_each(|master| rig.world.host(master).on = false);
    assert!(rig.refusal(&up()).await.contains("only 1 of 3 answered"));
    assert_eq!(backups::take(&mut rig, "backup").await.unwrap().unheard, ["m2", "m3"]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_lies_stops_no_run_and_steers_none() {
    let mut rig = Rig::new(1, 2).installed().await;
    let (joined, id) = (rig.world.host("w1").files[MEMBERSHIP_PATH].text.clone(), rig.record().id);
    rig.world.host("w1").write(MEMBERSHIP_PATH, joined.replacen('{', "{\"epoch\": 18446744073709551615,", 1));
    rig.converge().await;
    assert_eq!(rig.did("write stop restart"), [format!("w1: write {MEMBERSHIP_PATH}")]);

    rig.write("playbooks/motd.toml", "files = [{ path = '/etc/motd', content = 'hello' }]");
    let world = rig.world.clone();
    for lie in [joined.replace(&id, "other"), joined.replace("w1", "m1"), joined.replace(": 1", ": 99")] {
        rig.world = world.clone();
        rig.world.host("w1").write(MEMBERSHIP_PATH, lie);
        assert_eq!(rig.prepare(&up()).await.unwrap().1.silent.len(), 1);
        rig.run(&up()).await;
        assert_eq!(
            ["m1", "w1", "w2"].map(|host| rig.world.host(host).files.contains_key("/etc/motd")),
            [true, false, true]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_removed_as_dead_comes_back_with_no_flag() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.world.host("m3").on = false;
    rig.run(&Command::Remove(vec!["m3".into()], crate::converge::membership::Silence::Dead)).await;
    rig.world.host("m3").on = true;
    rig.world.departing.clear();
    rig.run(&Command::Add(vec!["m3=198.51.100.13".into()])).await;
    assert_eq!(Vec::from_iter(&rig.world.etcd.members), ["m1", "m2", "m3"]);
}
