//! `kpush etcd defrag`, and what `status` says of etcd's size. The world checks the quorum at each defragmentation.

use insta::assert_snapshot;

use super::fixture::{Command, Fixture, up, up_with};
use crate::pipeline::Operation;
use crate::ui::{self, Detail};

const MEGABYTE: u64 = 1_000_000;

fn defrag() -> Command {
    up_with(|options| options.operation = Operation::Defrag)
}

/// A cluster whose etcd has reached its quota, mostly with history.
async fn full(masters: usize) -> Fixture {
    let mut fixture = Fixture::new(masters, 0).installed().await;
    (fixture.world.databases.data, fixture.world.databases.history) = (200 * MEGABYTE, 1950 * MEGABYTE);
    fixture.world.faults.etcd_alarms.push("NOSPACE".into());
    fixture
}

async fn sizes(fixture: &mut Fixture) -> Vec<u64> {
    fixture.status().await.etcd_members.iter().map(|member| member.space.size_bytes / MEGABYTE).collect()
}

#[tokio::test(start_paused = true)]
async fn a_full_etcd_is_compacted_and_defragmented_with_the_leader_last() {
    let mut fixture = full(3).await;
    fixture.world.etcd.leader = Some("m2".into());
    assert_eq!(fixture.problems().await, ["etcd is full, and takes no writes; run `kpush etcd defrag`"]);
    let plan = fixture.plan(&defrag()).await;
    assert!(plan.disrupts());
    assert_snapshot!(ui::plan::text(&plan, Detail::Normal));
    fixture.world.databases.history += MEGABYTE;
    assert_eq!(fixture.plan(&defrag()).await.digest(), plan.digest());

    fixture.run(&defrag()).await;
    let done =
        Vec::from_iter(fixture.did("compact defragment disarm").iter().filter_map(|it| it.split(" etcd").next()));
    assert_eq!(
        done,
        ["m1: compact", "m1: defragment", "m3: defragment", "m2: defragment", "m1: disarm any space alarm"]
    );
    assert_eq!(sizes(&mut fixture).await, [200; 3]);
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn status_warns_long_before_the_quota() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    fixture.world.databases.data = 300 * MEGABYTE;
    fixture.world.databases.free.extend([("m1".into(), 1200 * MEGABYTE), ("m2".into(), 1210 * MEGABYTE)]);
    let mut status = fixture.status().await;
    status.warnings.retain(|warning| warning.contains("etcd"));
    assert_snapshot!(ui::status::text(&status, ui::Fit::Whole));

    fixture.world.databases.data = 1600 * MEGABYTE;
    let warnings = fixture.status().await.warnings;
    assert_eq!(warnings.iter().filter(|warning| warning.ends_with("raise quota-backend-bytes")).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_alarm_stays_until_the_quota_is_raised_above_the_data() {
    let mut fixture = full(3).await;
    fixture.world.databases.data = 2200 * MEGABYTE;
    assert!(fixture.failure(&defrag()).await.contains("quota-backend-bytes"));
    assert_eq!(sizes(&mut fixture).await, [2200; 3]);
    assert_eq!(fixture.world.faults.etcd_alarms, ["NOSPACE"]);

    fixture.append("[components.etcd]\nflags = { quota-backend-bytes = 4294967296 }");
    fixture.converge().await;
    fixture.run(&defrag()).await;
    assert_eq!(fixture.problems().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn no_member_pauses_unless_the_others_have_a_quorum() {
    let mut fixture = Fixture::new(3, 0).installed().await;
    let (prepared, world) = (fixture.prepare(&defrag()).await.unwrap(), fixture.world.clone());
    fixture.world.host("m3").stop("etcd.service");
    let mut errors = vec![fixture.refusal(&defrag()).await];
    errors.push(fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap_err().to_string());
    assert_eq!(fixture.did("defragment disarm"), [""; 0]);

    fixture.world.host("m2").stop("etcd.service");
    errors.push(fixture.refusal(&defrag()).await);
    fixture.world = world;
    fixture.world.faults.etcd_alarms.push("CORRUPT".into());
    errors.push(fixture.refusal(&defrag()).await);
    assert_snapshot!(errors.join("\n\n"));
}

#[tokio::test(start_paused = true)]
async fn one_or_two_masters_pause_the_api_and_say_so() {
    for masters in [1, 2] {
        let mut fixture = full(masters).await;
        assert!(fixture.plan(&defrag()).await.notes.iter().any(|note| note.contains("the API pauses")));
        fixture.run(&defrag()).await;
        assert_eq!(sizes(&mut fixture).await, vec![200; masters]);
        assert_eq!(fixture.problems().await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_etcd_is_mended_with_a_member_down() {
    for masters in [3, 5] {
        let mut fixture = full(masters).await;
        fixture.world.host("m3").stop("etcd.service");
        let (_, prepared) = fixture.prepare(&defrag()).await.unwrap();
        assert!(matches!(&prepared.silent[..], [error] if error.message.starts_with("m3: ")));
        let notes = prepared.plan.notes.join("\n");
        assert!(notes.contains("again when m3 is back") && notes.contains("API pauses") == (masters == 3), "{notes}");
        fixture.run(&defrag()).await;
        assert_eq!(sizes(&mut fixture).await, vec![200; masters - 1]);
        assert_eq!(fixture.world.faults.etcd_alarms, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_would_stop_all_writes_is_refused() {
    let fixture = Fixture::new(1, 0);
    fixture.append("[components.etcd]\nflags = { quota-backend-bytes = 4294967296 }");
    let mut fixture = fixture.installed().await;
    fixture.world.databases.data = 3000 * MEGABYTE;
    let inventory = fixture.inventory();
    for (flags, error) in [
        ("quota-backend-bytes = 2900000000", "with a quota of 2900.0 MB, etcd would take no more writes"),
        ("log-level = 'warn'", "with a quota of 2147.5 MB, etcd would take no more writes"),
        ("quota-backend-bytes = '8GB'", "write it in bytes"),
    ] {
        fixture.write("kpush.toml", inventory.replace("quota-backend-bytes = 4294967296", flags));
        assert!(fixture.refusal(&up()).await.contains(error), "{flags}");
    }
    fixture.write("kpush.toml", inventory.replace("4294967296", "3500000000") + "\n[backup]\nmax_size = '1GB'");
    let warning = "scheduled backups will fail: etcd takes 3000.0 MB, and backup.max_size allows 1000.0 MB".to_owned();
    assert!(fixture.plan(&up()).await.notes.contains(&warning) && fixture.status().await.warnings.contains(&warning));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_killed_anywhere_is_finished_by_the_next() {
    let mut fixture = full(3).await;
    let (prepared, world) = (fixture.prepare(&defrag()).await.unwrap(), fixture.world.clone());
    // One compaction, three defragmentations and three verifications come before the alarm is cleared.
    for count in 1..=7 {
        fixture.world = world.clone();
        assert!(fixture.execute(&prepared, count).await.is_none());
        assert_eq!(fixture.world.faults.etcd_alarms, ["NOSPACE"], "killed after action {count}");
        fixture.run(&defrag()).await;
        assert_eq!(sizes(&mut fixture).await, [200; 3]);
        assert_eq!(fixture.world.faults.etcd_alarms, [""; 0]);
    }
}
