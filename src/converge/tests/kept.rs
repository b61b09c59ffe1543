//! The backups that masters keep unasked, and going back to one.

use std::sync::Arc;

use insta::assert_snapshot;

use super::restores::{back_up, object, record, replace_masters};
use super::rig::Command::{self, Add, Remove, Upgrade};
use super::rig::{Rig, up};
use crate::converge::archive::Backup;
use crate::converge::membership::Silence;
use crate::converge::{kept, recovery};
use crate::error::Result;
use crate::event::Events;
use crate::execute::simulated::{CRASHES, Simulated};
use crate::plan::backups::INDEX_PATH;
use crate::plan::{Action, Flag, Source};

async fn open(rig: &mut Rig, name: &str) -> Result<Backup> {
    let project = rig.project();
    kept::open(&project, &Simulated::connect(&mut rig.world, &project.inventory), name, &Events::discard()).await
}

pub async fn from_master(rig: &mut Rig, name: &str) -> Command {
    rig.world.etcd.outage = true;
    Command::Up(Box::new(recovery::options(Arc::new(open(rig, name).await.unwrap_or_else(|error| panic!("{error}"))))))
}

async fn restore(rig: &mut Rig, name: &str) {
    let command = from_master(rig, name).await;
    rig.run(&command).await;
    rig.assert_converged().await;
}

fn has(rig: &Rig, name: &str) -> bool {
    rig.world.api.objects.contains_key(&object(name).0)
}

fn names_on(rig: &mut Rig, master: &str) -> Vec<String> {
    let index = rig.world.host(master).files.get(INDEX_PATH).map(|file| file.text.clone()).unwrap_or_default();
    index.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_undone_by_a_second_restore_and_that_by_a_third() {
    let mut rig = Rig::new(3, 1).installed().await;
    let first = back_up(&mut rig).await;
    rig.today += time::Duration::days(30);
    rig.run(&first).await;
    let order = rig.did("back-up halt");
    assert!(order[..3].iter().all(|line| line.ends_with("back-up before-restore-1")), "{order:?}");
    assert!(!has(&rig, "after"));
    rig.world.api.objects.extend([object("between")]);
    let (epoch, raised) = (rig.record().epoch, rig.record().raised);

    let undo = from_master(&mut rig, "before-restore-1").await;
    let plan = rig.plan(&undo).await;
    assert!(plan.steps().any(|step| matches!(&step.action, Action::Upload(seed) if seed.bump > raised)));
    rig.run(&undo).await;
    assert!(has(&rig, "after") && !has(&rig, "between"));

    restore(&mut rig, &format!("before-restore-{epoch}")).await;
    assert!(!has(&rig, "after") && has(&rig, "between"));
    assert_snapshot!(open(&mut rig, "before").await.err().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_is_killed_anywhere_and_run_again_can_still_be_undone() {
    let mut rig = Rig::new(2, 0).installed().await;
    let first = back_up(&mut rig).await;
    let (prepared, world) = (rig.prepare(&first).await.unwrap(), rig.world.clone());
    rig.execute(&prepared, usize::MAX).await.unwrap().unwrap();
    let served = rig.world.log.iter().position(|line| line.ends_with("start kube-apiserver.service")).unwrap();
    for count in (1..served).step_by(3) {
        rig.world = world.clone();
        assert!(rig.execute(&prepared, count).await.is_none());
        rig.run(&first).await;
        restore(&mut rig, "before-restore-1").await;
        assert!(has(&rig, "after"), "killed after action {count}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_fails_names_the_way_back() {
    let mut rig = Rig::new(1, 0).installed().await;
    let (first, inventory) = (back_up(&mut rig).await, rig.inventory());
    rig.append(&format!("[components.kube-apiserver]\nflags = {{ bad = \"{CRASHES}\" }}"));
    let failure = rig.failure(&first).await;
    assert!(failure.contains("`kpush restore --from-master before-restore-1` undoes it"), "{failure}");
    rig.write("kpush.toml", inventory);
    restore(&mut rig, "before-restore-1").await;
    assert!(has(&rig, "after"));
}

#[tokio::test(start_paused = true)]
async fn a_failed_minor_upgrade_is_undone_by_a_restore_whatever_was_tried_since() {
    let mut rig = Rig::new(3, 1).installed().await;
    rig.world.api.objects.extend([object("before")]);
    let versions = ["1.35.0", "1.35.0", "1.35.1", "1.35.2", "1.35.3", "1.35.4"];
    versions.into_iter().for_each(|version| rig.publish("kubernetes", version, CRASHES));
    // The first run is killed once the record has its attempt, and before any host has the release.
    let prepared = rig.prepare(&Upgrade("kubernetes", "1.35.0")).await.unwrap();
    let world = rig.world.clone();
    for count in 1.. {
        rig.world = world.clone();
        assert!(rig.execute(&prepared, count).await.is_none());
        if rig.record().components["kubernetes"].attempt.is_some() {
            break;
        }
    }
    for version in versions {
        let failure = rig.failure(&Upgrade("kubernetes", version)).await;
        assert!(failure.contains("`kpush restore --from-master before-kubernetes-1.35.0`"), "{failure}");
        rig.world.api.objects.extend([object("after")]);
    }
    let names = names_on(&mut rig, "m2");
    assert!(names.contains(&"before-kubernetes-1.35.4".into()) && !names.contains(&"before-kubernetes-1.35.1".into()));

    restore(&mut rig, "before-kubernetes-1.35.0").await;
    assert!(has(&rig, "before") && !has(&rig, "after"));
    assert_eq!(rig.running("kube-apiserver"), ["1.34.3"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_stale_members_copy_is_not_taken_and_copies_that_cannot_be_compared_are_shown() {
    let mut rig = Rig::new(3, 0).installed().await;
    let (first, world) = (back_up(&mut rig).await, rig.world.clone());
    let source = async |rig: &mut Rig, name: &str| match open(rig, name).await.unwrap().source {
        Source::Master { host, .. } => host,
        Source::File(_) => panic!("a file"),
    };
    for stale in ["m1", "m3"] {
        rig.world = world.clone();
        rig.world.host(stale).stop("etcd.service");
        rig.run(&first).await;
        assert_eq!(names_on(&mut rig, stale), ["before-restore-1"]);
        assert_ne!(source(&mut rig, "before-restore-1").await, stale);
    }

    rig.world = world;
    ["m1", "m2", "m3"].into_iter().for_each(|master| rig.world.host(master).stop("etcd.service"));
    rig.run(&first).await;
    assert_snapshot!(open(&mut rig, "before-restore-1").await.err().unwrap());
    assert_eq!(source(&mut rig, "before-restore-1@m2").await, "m2");
}

#[tokio::test(start_paused = true)]
async fn a_backup_outlives_every_master_that_took_it() {
    let mut rig = Rig::new(1, 1).installed().await;
    let first = back_up(&mut rig).await;
    rig.run(&first).await;
    rig.run(&Add(vec!["m2=198.51.100.12".into(), "m3=198.51.100.13".into()])).await;
    rig.run(&Remove(vec!["m1".into()], Silence::Refuse)).await;
    assert_eq!(["m1", "m2", "m3"].map(|master| names_on(&mut rig, master).len()), [0, 1, 1]);
    restore(&mut rig, "before-restore-1").await;
    assert!(has(&rig, "after"));
}

#[tokio::test(start_paused = true)]
async fn a_master_that_was_left_out_of_a_restore_keeps_its_data_as_a_backup() {
    let mut rig = Rig::new(1, 1).installed().await;
    let first = back_up(&mut rig).await;
    replace_masters(&mut rig, &[("m9", 19)]);
    rig.run(&first).await;
    rig.world.host("m1").on = true;
    rig.replace("\"m9=", "\"m1=198.51.100.11\", \"m9=");
    rig.run(&up().with(Flag::Discard, "m1")).await;
    assert!(!has(&rig, "after") && record(&mut rig).masters().count() == 2);
    restore(&mut rig, "discarded-m1").await;
    assert!(has(&rig, "after"));
}
