//! What other commands make of a change to the machines that has stopped halfway, or of a machine that is lost.

use super::{Fixture, Given, Verb, full};
use crate::commands::tests::fixture::{Command, start_maintenance};
use crate::host::simulated::{Call, Simulated};
use crate::pipeline::membership::IfUnreachable;

async fn run(fixture: &mut Fixture, command: Command) {
    let project = fixture.listed().await.unwrap();
    let hosts = Simulated::connect(&mut fixture.world, &project.inventory);
    let prepared = command.prepare(project, &hosts, fixture.today).await.unwrap();
    drop(hosts);
    fixture.execute(&prepared, usize::MAX).await.unwrap().unwrap();
}

/// Kills the command as soon as it has deleted a Node.
async fn stop_in_the_removal(fixture: &mut Fixture, verb: Verb) {
    let (world, inventory) = (fixture.world.clone(), fixture.inventory());
    fixture.succeed(verb).await;
    let kill = fixture.world.log.iter().position(|line| line.contains("delete Node")).map(|place| place + 1);
    fixture.world = world;
    fixture.write("kpush.toml", inventory);
    assert!(fixture.give(verb, &Given { kill, ..Given::default() }).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn up_makes_no_machine_for_one_whose_removal_may_be_taken_back() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    stop_in_the_removal(&mut fixture, Verb::Scale("web", 1)).await;
    assert!(fixture.refuse(Verb::Up).await.contains("the removal of web-2 has not finished"));

    fixture.world.host(&full("web-2")).shut_down(tokio::time::Instant::now());
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    fixture.succeed_with(Verb::Up, &Given { readmitted: Some("web-2"), ..Given::default() }).await;
    fixture.assert_is("masters-1 web-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn finishing_a_removal_by_replace_makes_no_more_than_the_count() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.world.provider.failure = Some((Call::Delete, 0));
    fixture.fail_with(Verb::Scale("web", 1), &Given::default()).await;
    let left_out = fixture.succeed(Verb::Up).await.silent;
    assert!(left_out[0].to_string().contains(&format!("`kpush replace {}` deletes it", full("web-2"))));
    fixture.succeed(Verb::Replace("web-2")).await;
    fixture.assert_is("masters-1 web-1").await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_machine_is_replaced_although_a_new_one_has_its_address() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    fixture.world.lose_machine(&full("web-1"));
    assert!(fixture.fail_with(Verb::Scale("web", 2), &Given::default()).await.contains("`kpush replace web-1`"));
    fixture.succeed(Verb::Replace("web-1")).await;
    fixture.assert_is("masters-1 web-2 web-3").await;
}

#[tokio::test(start_paused = true)]
async fn remove_node_lowers_the_count_once_although_another_machine_is_lost() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.world.lose_machine(&full("web-2"));
    for _ in 0..2 {
        run(&mut fixture, Command::Remove(vec![full("web-1")], IfUnreachable::Refuse)).await;
        assert_eq!(fixture.project().inventory.machines["web"].machines.count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn scaling_down_brings_in_the_new_machines_that_stay() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    assert!(fixture.give(Verb::Scale("web", 3), &Given { kill: Some(2), ..Given::default() }).await.is_none());
    fixture.succeed(Verb::Scale("web", 2)).await;
    fixture.assert_is("masters-1 web-1 web-2").await;
}

#[tokio::test(start_paused = true)]
async fn without_the_masters_a_node_that_is_off_does_not_pass_for_one_that_never_joined() {
    let mut fixture = Fixture::with_machines(1, 2).made().await;
    fixture.world.lose_machine(&full("masters-1"));
    fixture.switch_off("web-2");
    assert!(fixture.refuse(Verb::Scale("web", 1)).await.contains("its data cannot be checked"));
}

#[tokio::test(start_paused = true)]
async fn no_master_is_made_that_etcd_would_not_take() {
    let mut fixture = Fixture::with_machines(3, 1).made().await;
    run(&mut fixture, start_maintenance(&full("masters-2"))).await;
    assert!(fixture.refuse(Verb::Replace("masters-1")).await.contains("`kpush maintenance end masters-2`"));
    fixture.succeed(Verb::Replace("masters-2")).await;
    fixture.assert_is("masters-1 masters-3 masters-4 web-1").await;

    fixture.world.lose_machine(&full("masters-3"));
    assert!(fixture.refuse(Verb::Scale("masters", 5)).await.contains("`kpush replace masters-3`"));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_was_used_while_the_operator_was_asked_does_not_come_again() {
    let mut fixture = Fixture::with_machines(1, 1).made().await;
    let earlier = fixture.world.clone();
    fixture.succeed(Verb::Scale("web", 2)).await;
    fixture.succeed(Verb::Scale("web", 1)).await;
    let given = Given { meanwhile: Some(std::mem::replace(&mut fixture.world, earlier)), ..Given::default() };
    assert!(
        fixture.fail_with(Verb::Replace("web"), &given).await.contains("web-2 was to be made, and has come and gone")
    );
    fixture.assert_is("masters-1 web-1").await;
}
